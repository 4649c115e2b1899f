"""Calls that every rank makes at once. Arguments and results travel over gloo."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from operator import attrgetter
from typing import Any, cast

import psutil
import torch.distributed as dist
from safetensors import SafetensorError

from ngu.config import Config
from ngu.engine import equip, load_model
from ngu.errors import NguError
from ngu.network import is_loopback, prepare_collectives
from ngu.rollout import Round
from ngu.sampler.embedded import EmbeddedSampler
from ngu.signals import STOP_SIGNALS
from ngu.workers.channel import facing

PATIENCE = timedelta(days=7)  # a follower waits through the first rank's generation and rewards
# These are raised outside collectives, so the ranks are still in step. Any other ends the job.
ORDERLY = (NguError, OSError)


class Member:
    """What one rank holds, and can be asked to do."""

    sees = staticmethod(os.path.exists)

    def load(self, *arguments: Any) -> None:
        """Apart from `equip`, so that a rank that cannot load leaves no other waiting."""
        self.model = load_model(*arguments)

    def equip(self, *arguments: Any) -> None:
        engine = equip(*arguments, self.model)  # type: ignore[call-arg]
        self.learner, self.sampler = engine.learner, cast(EmbeddedSampler, engine.sampler)
        self.contexts: list[AbstractContextManager[None]] = []

    def turn(self, rounds: list[Round]) -> list[Round]:
        for round_ in rounds:
            self.sampler.scheduler.add(round_)
        return self.sampler.turn(lambda: None)

    def restore(self, *snapshot: Any) -> list[Round]:
        self.sampler.restore(*snapshot)
        return self.sampler.rounds

    def enter(self, name: str, *arguments: Any) -> None:
        self.contexts.append(getattr(self.sampler, name)(*arguments))
        self.contexts[-1].__enter__()

    def leave(self) -> None:
        self.contexts.pop().__exit__(None, None, None)


class Team:
    def __init__(self) -> None:
        self.member, self.size = Member(), dist.get_world_size()
        self.in_step = True

    def call(self, name: str, *arguments: Any) -> list[Any]:
        """Call a method of every rank's `Member`, and return what each returns."""
        order = [(name, arguments)]
        return self._lead([None] * self.size, order)

    def call_each(self, name: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
        """The same, with other arguments for each rank."""
        return self._lead([(name, each) for each in arguments], [None])

    def follow(self) -> None:
        for number in STOP_SIGNALS:  # the first rank needs us in order to save
            signal.signal(number, signal.SIG_IGN)
        while order := self._exchange(None, [None]):
            dist.gather_object(self._obey(*order))

    def dismiss(self) -> None:
        if self.in_step:
            self._exchange([None] * self.size, [None])

    def _lead(self, each: list[Any], common: list[Any]) -> list[Any]:
        if not self.in_step:
            raise RuntimeError("an earlier call failed midway, so the ranks are out of step")
        self.in_step = False
        results: list[Any] = [None] * self.size
        dist.gather_object(self._obey(*self._exchange(each, common)), results)
        self.in_step = True
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def _exchange(self, each: list[Any] | None, common: list[Any]) -> Any:
        """This rank's own order, or else the common one. None dismisses."""
        own = [None]
        dist.scatter_object_list(own, each)
        if own[0] is None:
            dist.broadcast_object_list(common, 0)
        return own[0] or common[0]

    def _obey(self, name: str, arguments: tuple[Any, ...]) -> Any:
        try:
            return attrgetter(name)(self.member)(*arguments)
        except SafetensorError as error:  # which cannot be pickled
            return OSError(str(error))
        except ORDERLY as error:
            return error


@contextmanager
def join(config: Config) -> Iterator[Team]:
    prepare_collectives(config)
    face_first_rank()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    dist.init_process_group("gloo", timeout=PATIENCE)
    team = Team()
    try:
        yield team
    finally:
        if dist.get_rank() == 0:
            team.dismiss()
        if team.in_step:
            dist.destroy_process_group()


def face_first_rank() -> None:
    """Or gloo would listen at the host name's address, which many systems make a loopback one."""
    with suppress(KeyError, OSError):  # torch then says what is wrong, or gets there by IPv6
        ours = facing((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        for interface, addresses in psutil.net_if_addrs().items():
            if not is_loopback(ours) and any(entry.address == ours for entry in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _end_with(torchrun: int) -> None:
    """A torchrun that is killed leaves its ranks running."""
    while os.getppid() == torchrun:
        time.sleep(1)
    os._exit(1)

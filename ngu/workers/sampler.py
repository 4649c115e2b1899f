"""The sampler that drives vLLM workers, from an event loop on a thread of its own."""

import asyncio
import queue
import resource
import threading
import time
from collections import deque
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ngu.config import Config
from ngu.errors import NguError
from ngu.model.base import Model
from ngu.model.card import Card
from ngu.rollout import Round, Sampling, Source
from ngu.workers.client import RequestError, WorkerError
from ngu.workers.fleet import Fleet
from ngu.workers.servers import Worker

TURN_S = 0.005  # the longest that a turn waits for a round, and that a request waits to be seen


@dataclass
class Lane:
    """One caller's rounds: training's, or an evaluation's."""

    sampling: Sampling
    source: Source = lambda: None
    pulled: dict[Round, None] = field(default_factory=dict)  # an ordered set
    returned: deque[Round] = field(default_factory=deque)  # from failed workers; these go first
    finished: queue.SimpleQueue[Round] = field(default_factory=queue.SimpleQueue)


class VllmSampler:
    overlaps = True

    def __init__(self, config: Config, card: Card, workers: list[Worker], model: Model) -> None:
        self.config, self.lane = config, Lane(Sampling(config.temperature))
        self.fleet = Fleet(config, card, workers, model)
        self._changing = threading.Lock()  # held while the weights change, and while they are sent
        self._refused: str | None = None
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # each round holds a socket
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._loop, self._wake = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._loop.run_forever, name="driver", daemon=True)
        self._thread.start()

    def start(self, version: int, longest: int) -> None:
        self._submit(self.fleet.start(version, longest)).result()
        self._driving = self._submit(self._drive())

    @property
    def rounds(self) -> list[Round]:
        return list(self.lane.pulled)

    def turn(self, source: Source) -> list[Round]:
        """Workers go on pulling from `source` between turns."""
        lane, finished = self.lane, []
        lane.source = source
        self._loop.call_soon_threadsafe(self._wake.set)
        with suppress(queue.Empty):
            finished.append(lane.finished.get(timeout=TURN_S))
            while True:
                finished.append(lane.finished.get_nowait())
        for round_ in finished:
            del lane.pulled[round_]
        if not finished:  # so that no round is lost to an error
            self._check()
        return finished

    @contextmanager
    def new_weights(self, version: int) -> Iterator[None]:
        with self._changing:
            yield
            self._submit(self.fleet.publish(version)).result()

    @contextmanager
    def aside(self, sampling: Sampling) -> Iterator[None]:
        lane, self.lane = self.lane, Lane(sampling)
        try:
            yield
        finally:
            self.lane = lane

    def snapshot(self) -> tuple[dict[str, Any], Tensor]:
        return {}, torch.empty(0)  # so every outstanding round is requested again, once

    def restore(self, state: dict[str, Any], cache: Tensor, version: int) -> None:
        """`start` has sent that version, and workers take up no unfinished rounds."""

    def close(self) -> None:
        self._submit(self._stop()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _check(self) -> None:
        if self._driving.done():
            self._driving.result()  # raises
        if self._refused:
            raise NguError(self._refused)
        workers = self.fleet.workers
        if any(worker.serving for worker in workers) or not self._changing.acquire(blocking=False):
            return
        try:  # one that has come back need not wait for the next step
            self._submit(self.fleet.publish(self.fleet.version)).result()
        finally:
            self._changing.release()
        if not any(worker.serving for worker in workers):
            causes = "; ".join(f"{worker}: {worker.cause}" for worker in workers)
            raise NguError(f"no vLLM worker is left. {causes}")

    def _submit(self, work: Coroutine[Any, Any, None]) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    # On the event loop.

    async def _drive(self) -> None:
        await asyncio.gather(self._feed(), self.fleet.watch())

    async def _feed(self) -> None:
        while True:
            lane, workers = self.lane, self.fleet.workers
            serving = [worker for worker in workers if worker.serving and not worker.leaving]
            room = sum(self.config.worker_rounds - len(worker.tasks) for worker in serving)
            for _ in range(room):
                if not (round_ := lane.returned.popleft() if lane.returned else lane.source()):
                    break
                worker = self.choose(serving, round_)
                lane.pulled[round_] = None
                round_.worker, round_.started_s = worker.number, time.monotonic()
                work = self.fleet.generate(
                    worker, round_, self.config.max_new_tokens, lane.sampling
                )
                worker.tasks.add(task := asyncio.ensure_future(work))
                task.add_done_callback(partial(self._settle, worker, lane, round_))
            self._wake.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(TURN_S):
                    await self._wake.wait()

    def choose(self, serving: list[Worker], round_: Round) -> Worker:
        """The one that has the fewest, so that a slow one, or a long tail, holds nobody up."""
        return min(serving, key=lambda worker: len(worker.tasks))

    def _settle(self, worker: Worker, lane: Lane, round_: Round, task: asyncio.Task[None]) -> None:
        worker.tasks.remove(task)
        if task.cancelled():
            lane.returned.append(round_)
        elif isinstance(error := task.exception(), RequestError):
            self._refused = f"{worker} could not be given a round: {error}"
        elif error:
            lane.returned.append(round_)
            self.fleet.drop(worker, str(error) if isinstance(error, WorkerError) else repr(error))
        else:
            round_.finished_s = worker.progress_s = time.monotonic()
            lane.finished.put(round_)
        self._wake.set()

    async def _stop(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(worker.client.close() for worker in self.fleet.workers))
        self.fleet.sync.close()

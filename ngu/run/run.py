"""A run in progress: the parts that the loop drives, and one snapshot of them all."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ngu.errors import NguError
from ngu.rewards.fingerprint import PYTHON
from ngu.run.folder import checkpoints
from ngu.run.record import Record
from ngu.run.rig import Rig
from ngu.state import State

if TYPE_CHECKING:  # it takes seconds to import, which --help and a bad flag should not wait for
    from ngu.learner.learner import Learner

log = logging.getLogger(__name__)


@dataclass
class Run(Rig):
    folder: Path
    learner: "Learner"
    state: State
    record: Record
    thread: ThreadPoolExecutor

    def start[T](self, work: Callable[[], T]) -> Future[T]:
        """Run `work` on a thread if the sampler can go on meanwhile, and else at once."""
        if self.sampler.overlaps:
            return self.thread.submit(work)
        future: Future[T] = Future()
        future.set_result(work())
        return future

    def save(self) -> None:
        from ngu.run import checkpoint

        sampler, cache = self.sampler.snapshot()
        now_s = time.monotonic()
        state = {
            "settings": asdict(self.config),
            "data": self.data.fingerprint,
            "rewards": self.scorer.fingerprint,
            "python": PYTHON,
            "clock": {"saved_s": now_s, "wall_s": self.record.wall_s(now_s)},
            "logs": self.record.logs.sizes(),
            "loop": self.state.save(),
            "sampler": sampler,
        }
        step = self.state.version
        with self.record.span("save"):
            checkpoint.save_checkpoint(
                self.folder, step, self.learner, self.tokenizer, state, cache
            )
            checkpoint.prune(self.folder, self.config.keep_checkpoints)

    def save_on_the_way_out(self) -> None:
        """A failure here must not hide the reason for leaving."""
        log.info("Saving before stopping.")
        try:
            self.save()
        except (NguError, OSError) as error:
            log.warning(str(error))
        else:
            log.info(f"Saved step {self.state.version}. To go on: --resume --out {self.folder}")

    def finish(self) -> Path:
        from ngu.run import checkpoint

        checkpoint.prune(self.folder, self.config.keep_checkpoints)  # a kill may have cut it short
        path = checkpoints(self.folder)[-1]
        self.record.summary()
        if self.config.lora_rank:
            merged = checkpoint.export_merged(path, self.config.model, self.tokenizer)
            log.info(f"The merged model is in {merged}")
        log.info(f"The final checkpoint is {path}")
        return path

"""What it takes to draw samples and grade them, in training and in evaluation alike."""

import concurrent.futures
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ngu.config import Config
from ngu.difficulty import Difficulty
from ngu.errors import NguError
from ngu.problem import Problem
from ngu.rewards import Scorer, Scores
from ngu.rollout import Round, Sampler
from ngu.run.display import Display
from ngu.signals import StopRequest

if TYPE_CHECKING:  # it takes seconds to import, which --help and a bad flag should not wait for
    from ngu.data import Data

FIRST_FAILURES = 16  # a reward that fails on this many problems, and has scored none, is broken


@dataclass
class Rig:
    config: Config
    data: "Data"
    tokenizer: Any
    scorer: Scorer
    sampler: Sampler
    display: Display
    stop: StopRequest
    difficulty: Difficulty | None = field(default=None, kw_only=True)
    waited_s: float = field(default=0.0, kw_only=True)  # for rewards, since it was last reset
    failures: int | None = field(default=0, kw_only=True)  # None once a round has been scored

    def texts(self, round_: Round) -> list[str]:
        tokens = [sample.tokens for sample in round_.samples]
        # The Rust tokenizer is twice as fast alone as through its wrapper, and releases the GIL.
        core = getattr(self.tokenizer, "backend_tokenizer", None)
        decode = core.decode_batch if core else self.tokenizer.batch_decode
        return decode(tokens, skip_special_tokens=True)

    def score(self, problem: Problem, round_: Round) -> Future[Scores]:
        tokens = [sample.tokens for sample in round_.samples]
        return self.scorer.submit(problem, lambda: self.texts(round_), tokens, round_.version)

    def wait_for(self, future: Future[Scores], is_repeat: bool = False) -> Scores:
        """`is_repeat` marks more samples of the last problem."""
        while not future.done():
            self.stop.check()
            started_s = time.monotonic()
            concurrent.futures.wait([future], timeout=0.1)
            self.waited_s += time.monotonic() - started_s
        scores = future.result()
        if scores.error is None:
            self.failures = None
            return scores
        self.display.warn("reward", f"A reward failed, which voids its round: {scores.error}")
        if self.failures is not None and not is_repeat:
            self.failures += 1
            if self.failures >= FIRST_FAILURES:
                raise NguError(
                    f"none of the first {FIRST_FAILURES} problems got a score: {scores.error}"
                )
        return scores

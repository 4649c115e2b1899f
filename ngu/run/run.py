"""A run in progress: the parts that the loop drives, and the record that it leaves."""

import concurrent.futures
import logging
import time
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ngu.chain import Verdict, advantages
from ngu.config import Config
from ngu.errors import NguError
from ngu.problem import Problem
from ngu.rewards import Scorer, Scores
from ngu.rollout import Round, Sample
from ngu.run.display import Display
from ngu.run.folder import Logs
from ngu.run.signals import StopRequest
from ngu.run.trackers import Trackers
from ngu.state import State

if TYPE_CHECKING:  # these take seconds to import, which --help and a bad flag should not wait for
    from ngu.data import Data
    from ngu.learner.learner import Learner
    from ngu.sampler.embedded import EmbeddedSampler

log = logging.getLogger(__name__)


@dataclass
class Run:
    config: Config
    folder: Path
    data: "Data"
    tokenizer: Any
    scorer: Scorer
    sampler: "EmbeddedSampler"
    learner: "Learner"
    state: State
    logs: Logs
    trackers: Trackers
    display: Display
    stop: StopRequest
    origin_s: float | None  # when `wall_s` was 0, on the monotonic clock
    _last_step: tuple[float, int] = (0.0, 0)  # wall_s and sampled tokens
    _warned: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._last_step = (self.wall_s(time.monotonic()), self.state.sampled_tokens)

    def wall_s(self, moment_s: float) -> float:
        return 0.0 if self.origin_s is None else round(moment_s - self.origin_s, 6)

    def start_clock(self) -> None:
        if self.origin_s is None:
            self.origin_s = time.monotonic()

    def stop_if_asked(self) -> None:
        self.stop.check()

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)

    # Rewards

    def score(self, problem: Problem, round_: Round) -> Future[Scores]:
        tokens = [sample.tokens for sample in round_.samples]
        return self.scorer.submit(problem, self._texts(round_), tokens, round_.version)

    def wait_for(self, future: Future[Scores]) -> Scores:
        while not future.done():
            self.stop.check()
            concurrent.futures.wait([future], timeout=0.1)
        scores = future.result()
        if scores.error is not None and len(self._warned) < 10:
            self.warn(f"A reward failed, which voids its round: {scores.error}")
        return scores

    def _texts(self, round_: Round) -> list[str]:
        tokens = [sample.tokens for sample in round_.samples]
        return self.tokenizer.batch_decode(tokens, skip_special_tokens=True)

    # Logs

    def log_round(
        self, problem: Problem, round_: Round, scores: Scores, verdict: Verdict[Sample]
    ) -> None:
        record: dict[str, Any] = {
            "chain": round_.chain,
            "prompt": problem.row,
            "round": round_.number,
            "version": round_.version,
            "worker": round_.worker,
            "rewards": scores.rewards,
            "lengths": [len(sample.tokens) for sample in round_.samples],
            "queued_s": self.wall_s(round_.queued_s),
            "started_s": self.wall_s(round_.started_s),
            "finished_s": self.wall_s(round_.finished_s),
            "decision": verdict.decision,
            "reason": verdict.reason,
        }
        if group := verdict.group:
            rewards = [member.reward for member in group.members]
            values = advantages(rewards, group.baseline, group.mode, self.config.advantage_cap)
            record |= {"baseline": group.baseline, "advantages": values}
        self.logs.write("rounds", record)

        state, tally = self.state, self.state.since_step
        if tally.rounds == 1:  # one round a step, to read
            shown = {"step": state.version, "prompt": problem.prompt, "answer": str(problem.answer)}
            shown |= {"completions": self._texts(round_), "rewards": scores.rewards}
            self.logs.write("samples", shown)
        if tally.rounds % self.config.prompts_per_batch == 0 and (hint := tally.plateau()):
            self.warn(hint)
        self.display.status(
            f"step {state.version + 1}: {len(state.batch.groups)} groups from {tally.rounds} rounds"
        )

    def log_step(self, learner_metrics: dict[str, float]) -> None:
        state, wall_s = self.state, self.wall_s(time.monotonic())
        last_s, last_tokens = self._last_step
        self._last_step = (wall_s, state.sampled_tokens)
        metrics = {
            "step": state.version,
            "wall_s": wall_s,
            "sampled_tokens": state.sampled_tokens,
            "trained_tokens": state.trained_tokens,
            "tokens_per_s": (state.sampled_tokens - last_tokens) / (wall_s - last_s),
            **state.since_step.metrics(),
            **learner_metrics,
        }
        self.logs.write("metrics", metrics)
        self.logs.flush()
        self.trackers.log(state.version, metrics)
        self.display.step(metrics, self.config.steps)

    def has_evaluated(self) -> bool:
        return any(record["step"] == self.state.version for record in self.logs.evaluations)

    def log_evaluation(self, result: dict[str, Any]) -> None:
        record = {"step": self.state.version, **result}
        self.logs.add_evaluation(record)
        self.trackers.log(self.state.version, record, "eval/")
        self.display.evaluation(record)

    # Checkpoints

    def save(self) -> Path:
        from ngu.run import checkpoint

        sampler, cache = self.sampler.snapshot()
        now_s = time.monotonic()
        state = {
            "settings": asdict(self.config),
            "data": self.data.fingerprint,
            "rewards": self.scorer.fingerprint,
            "clock": {"saved_s": now_s, "wall_s": self.wall_s(now_s)},
            "logs": self.logs.sizes(),
            "loop": self.state.save(),
            "sampler": sampler,
        }
        step = self.state.version
        path = checkpoint.save_checkpoint(
            self.folder, step, self.learner, self.tokenizer, state, cache
        )
        checkpoint.prune(self.folder, self.config.keep_checkpoints)
        return path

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
        import torch

        from ngu.model.load import read_weights
        from ngu.run.checkpoint import export_merged

        path = self.folder / f"checkpoint-{self.state.version}"
        if len(self.logs.evaluations) > 1:
            self.display.before_and_after(self.logs.evaluations[0], self.logs.evaluations[-1])
        if self.config.lora_rank:
            base = read_weights(self.config.model, torch.float32, torch.device("cpu"))
            log.info(f"The merged model is in {export_merged(path, base, self.tokenizer)}")
        log.info(f"The final checkpoint is {path}")
        return path

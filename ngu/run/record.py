"""What a run says of itself: in its logs, to the trackers and on the display."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ngu.chain import Verdict, advantages, retry_chance
from ngu.config import Config
from ngu.problem import Problem, question
from ngu.rewards import Scores
from ngu.rollout import Round, Sample
from ngu.run.display import Display
from ngu.run.folder import Logs
from ngu.run.trackers import Trackers
from ngu.state import State
from ngu.tally import Tally

EXCERPT = 80  # characters from each end of a prompt


class Record:
    """Reads the loop's state and never changes it."""

    def __init__(
        self, config: Config, state: State, logs: Logs, trackers: Trackers, display: Display
    ) -> None:
        self.config, self.state = config, state
        self.logs, self.trackers, self.display = logs, trackers, display
        self._origin_s: float | None = None  # when `wall_s` was 0, on the monotonic clock
        self._last_step = (0.0, 0)  # wall_s and sampled tokens

    def start_clock(self, at_s: float = 0.0) -> None:
        if self._origin_s is None:
            self._origin_s = time.monotonic() - at_s
            self._last_step = (at_s, self.state.sampled_tokens)

    def wall_s(self, moment_s: float) -> float:
        return 0.0 if self._origin_s is None else round(moment_s - self._origin_s, 6)

    def event(self, kind: str, moment_s: float, **details: Any) -> None:
        """Any thread may call this."""
        self.logs.write("events", {"kind": kind, "at_s": self.wall_s(moment_s), **details})

    @contextmanager
    def span(self, kind: str) -> Iterator[None]:
        started_s = time.monotonic()
        yield
        if self._origin_s is not None:
            self.event(kind, started_s, for_s=round(time.monotonic() - started_s, 6))
            self.logs.flush()

    def gpus(self, readings: list[dict[str, Any]]) -> None:
        if self._origin_s is not None:
            for reading in readings:
                self.logs.write("gpus", {"at_s": self.wall_s(time.monotonic()), **reading})

    def round(
        self, problem: Problem, round_: Round, scores: Scores, verdict: Verdict[Sample]
    ) -> None:
        state, tally = self.state, self.state.batch.tally
        line: dict[str, Any] = {
            "step": state.target + 1,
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
            "judged_s": self.wall_s(time.monotonic()),
            "decision": verdict.decision,
            "reason": verdict.reason,
        }
        if group := verdict.group:
            rewards = [member.reward for member in group.members]
            values = advantages(rewards, group.baseline, group.mode, self.config.advantage_cap)
            line |= {"baseline": group.baseline, "advantages": values}
        if round_.number and verdict.decision != "retry":  # so that a profile can show it
            line["text"] = _excerpt(question(problem.prompt))
        self.logs.write("rounds", line)

        if tally.rounds % self.config.outstanding_rounds == 0 and (hint := tally.plateau()):
            self.display.warn("plateau", hint)
        self.display.status(
            f"step {state.target + 1}: {len(state.batch.groups)} groups from {tally.rounds} rounds"
        )

    def completions(self, problem: Problem, texts: list[str], scores: Scores) -> None:
        line = {
            "step": self.state.target + 1,
            "prompt": problem.prompt,
            "answer": problem.answer,
            "completions": texts,
            "rewards": scores.rewards,
        }
        self.logs.write("samples", line)

    def step(self, tally: Tally, learner_metrics: dict[str, float]) -> None:
        state, wall_s = self.state, self.wall_s(time.monotonic())
        last_s, last_tokens = self._last_step
        self._last_step = (wall_s, state.sampled_tokens)
        metrics = {
            "step": state.version,
            "wall_s": wall_s,
            "sampled_tokens": state.sampled_tokens,
            "trained_tokens": state.trained_tokens,
            "tokens_per_s": (state.sampled_tokens - last_tokens) / (wall_s - last_s),
            "retry_prob": retry_chance(self.config, state.failed_share),
            **tally.metrics(),
            **learner_metrics,
        }
        self.logs.write("metrics", metrics)
        self.logs.flush()
        self.trackers.log(state.version, metrics)
        self.display.step(metrics, self.config.steps)

    def has_evaluation(self) -> bool:
        return any(line["step"] == self.state.version for line in self.logs.evaluations)

    def evaluation(self, result: dict[str, Any]) -> None:
        line = {"step": self.state.version, **result}
        self.logs.add_evaluation(line)
        self.trackers.log(self.state.version, line, "eval/")
        self.display.evaluation(line)

    def summary(self) -> None:
        if len(evaluations := self.logs.evaluations) > 1:
            self.display.before_and_after(evaluations[0], evaluations[-1])


def _excerpt(text: str) -> str:
    short = text if len(text) <= 2 * EXCERPT else f"{text[:EXCERPT]} … {text[-EXCERPT:]}"
    return short.encode(errors="replace").decode()

"""The trainer's view of its rewards: submit a round, and get its scores later."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Self

from ngu.config import Config
from ngu.errors import NguError
from ngu.manufactoria import grade
from ngu.problem import Problem
from ngu.rewards.fingerprint import digest
from ngu.rewards.forms import GOLD_NAMES
from ngu.rewards.pool import Pool
from ngu.rewards.rounds import Scores, Submission
from ngu.rewards.sources import Function, source_of
from ngu.rewards.worker import Rubric


class Scorer:
    """Scores rounds in worker processes, with `functions` if given and else `config.reward`."""

    def __init__(
        self, config: Config, functions: Function | Sequence[Function | str] | None = None
    ) -> None:
        given = config.reward if functions is None else functions
        rewards = list(given) if isinstance(given, list | tuple) else [given]
        weights = list(config.reward_weights) or [1.0] * len(rewards)
        if not rewards:
            raise NguError("the list of reward functions is empty")
        if len(weights) != len(rewards):
            raise NguError(
                f"--reward-weights needs a weight for each reward: got {len(weights)} "
                f"for {len(rewards)}"
            )
        # A function of negative weight is a penalty, which a perfect answer does not incur.
        self.full_marks = config.max_reward or sum(weight for weight in weights if weight > 0)
        if not self.full_marks:
            raise NguError("no weight in --reward-weights is above 0: set --max-reward")
        sources = [source_of(reward) for reward in rewards]  # type: ignore[arg-type]
        rubric = Rubric(sources, weights, self.full_marks, config.reward_timeout_s, config.steps)
        self._pool = Pool(rubric, config.reward_workers or _default_workers())
        try:
            self._forms, code = self._pool.loaded.result()
        except BaseException:
            self.close()
            raise
        runs_tests = any(getattr(source, "place", None) == grade.__name__ for source in sources)
        is_maths = any(form.kind == "math" for form in self._forms)
        self.check_answer = grade.fault_in if runs_tests else _not_maths if is_maths else None
        self.needs_answer = runs_tests or any(
            form.kind == "math"
            or (form.kind != "trl" and (form.takes("ground_truth") or form.takes("ground_truths")))
            for form in self._forms
        )
        self.fingerprint = digest(code, weights, self.full_marks)

    def check(self, column_names: Iterable[str], has_answer: bool = True) -> None:
        """Refuse a function that requires an argument which this data does not give."""
        columns = dict.fromkeys(column_names)
        example = Submission("", None, columns, [""], [[]], 0)
        for form in self._forms:
            given = set(form.calls(example, 0, print)[0])
            if form.kind == "trl" and not has_answer:
                given -= set(GOLD_NAMES) - set(columns)
            if missing := sorted(form.required - given):
                gets = (
                    "prompts, completions, completion_ids and the data's columns "
                    f"({', '.join(columns) or 'none'})"
                    if form.kind == "trl"
                    else "only verl's four arguments; bind others with functools.partial"
                )
                raise NguError(
                    f"the reward {form.name} requires {', '.join(missing)}, but it gets {gets}"
                )

    def submit(
        self, problem: Problem, texts: Callable[[], list[str]], tokens: list[list[int]], step: int
    ) -> Future[Scores]:
        """Queue one round. `texts` is called on another thread, and `tokens` must not change."""

        def build() -> Submission:  # runs on the pool's threads, and sends only what may be read
            if all(form.kind == "math" for form in self._forms):
                return Submission("", problem.answer, {}, texts(), [], step)
            ids = tokens if any(form.takes("completion_ids") for form in self._forms) else []
            return Submission(
                problem.prompt, problem.answer, dict(problem.columns), texts(), ids, step
            )

        return self._pool.submit(build, len(tokens))

    def close(self) -> None:
        """End the workers now. Rounds that are not scored yet fail."""
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _not_maths(answer: Any) -> str | None:
    if isinstance(answer, dict) or (isinstance(answer, list) and isinstance(answer[0], dict)):
        return (
            "has objects for its gold answer, which the maths reward cannot grade. "
            "Set --reward, as to manufactoria for its tests"
        )
    return None


def _default_workers() -> int:
    return max(2, min(8, len(os.sched_getaffinity(0)) // 2))

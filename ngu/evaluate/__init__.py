"""Evaluation: a fixed number of samples for each problem, from one version, with no retries."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ngu.evaluate.summary import summarise
from ngu.problem import Problem
from ngu.run.measure import measure
from ngu.run.rig import Rig


def evaluate(rig: Rig) -> dict[str, Any]:
    """A line of eval.jsonl, but for its step."""
    problems: Sequence[Problem] = rig.data.eval
    difficulty, samples = rig.difficulty, rig.config.eval_samples
    if difficulty and difficulty.rule == "nearest":
        problems = [problem for problem in problems if problem.key in difficulty.buckets]
    # Every evaluation of a run uses the same seeds, so that less of a change is noise.
    outcomes = measure(rig, problems, samples, "eval")
    return summarise(outcomes, samples, difficulty) | {
        "samples": samples,
        "ungraded": len(problems) - len(outcomes),
        "overlap": rig.data.overlap,
        "outcomes": [asdict(outcome) for outcome in outcomes],
    }

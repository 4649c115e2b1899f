"""From problems' outcomes to pass@k, in all and by bucket. Pure."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from ngu.difficulty import Difficulty, Outcome


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that any of k samples passes. Unbiased, unlike 1 - (1 - rate)^k."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def by_bucket(
    outcomes: Sequence[Outcome], difficulty: Difficulty | None
) -> dict[str, list[Outcome]]:
    buckets = defaultdict(list)
    for outcome in outcomes:
        if outcome.label is not None:
            buckets[f"data: {outcome.label}" if difficulty else outcome.label].append(outcome)
        if difficulty and outcome.key in difficulty.buckets:
            buckets[difficulty.buckets[outcome.key]].append(outcome)
    return dict(sorted(buckets.items()))


def summarise(
    outcomes: Sequence[Outcome], samples: int, difficulty: Difficulty | None
) -> dict[str, Any]:
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    tests: dict[str, list[float]] = defaultdict(list)
    for outcome in outcomes:
        rates = [passed / len(outcome.passes) for passed in outcome.tests]
        if rates:
            tests["all"] += rates
        names = difficulty.test_buckets(outcome.key) if difficulty else []
        for name, rate in zip(names, rates, strict=False):
            tests[name].append(rate)
    result = _scores(outcomes, ks)
    result["buckets"] = {
        n: _scores(part, ks) for n, part in by_bucket(outcomes, difficulty).items()
    }
    if tests:
        result["tests"] = {
            name: {"tests": len(rates), "pass@1": fmean(rates)}
            for name, rates in sorted(tests.items())
        }
    return result


def _scores(outcomes: Sequence[Outcome], ks: list[int]) -> dict[str, Any]:
    """pass@k leaves out a problem with fewer than k graded samples."""
    counts = [(len(outcome.passes), outcome.passes.count("1")) for outcome in outcomes]
    return {
        "problems": len(outcomes),
        **{f"pass@{k}": _mean([pass_at(k, n, c) for n, c in counts if n >= k]) for k in ks},
        "reward": _mean([outcome.reward for outcome in outcomes]),
    }


def _mean(values: list[float]) -> float | None:
    return fmean(values) if values else None

"""Prompts without text: a pass rate, and the lengths of completions."""

import math
import random
from bisect import bisect
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ngu.analysis import closed_form
from ngu.analysis.stored import Rounds


class Workload(Protocol):
    def rate(self, rng: random.Random) -> float:
        """Draw a prompt's pass rate."""

    def lengths(self, rng: random.Random, rate: float, count: int) -> list[int]:
        """Draw a round's lengths."""


@dataclass(frozen=True)
class Described:
    """Equally common pass rates, and log-normal lengths."""

    rates: list[float]
    median: float
    spread: float  # the standard deviation of a length's logarithm
    longest: int

    def rate(self, rng: random.Random) -> float:
        return rng.choice(self.rates)

    def lengths(self, rng: random.Random, rate: float, count: int) -> list[int]:
        draws = [self.median * math.exp(rng.gauss(0, self.spread)) for _ in range(count)]
        return [min(max(round(draw), 1), self.longest) for draw in draws]


class Observed:
    """A run's pass rates. Lengths are whole rounds of its chains that may have had that rate."""

    def __init__(self, rounds: Rounds) -> None:
        firsts, passed, graded = rounds.successes
        posteriors, places = closed_form.fit_rates(passed, graded)
        rng, shares = np.random.default_rng(0), np.bincount(places)[:, None] * posteriors
        self.totals = shares.sum(0).cumsum().tolist()
        starts, self.rounds = rounds.sizes.cumsum() - rounds.sizes, {}
        for rate, chances in zip(closed_form.RATES.tolist(), posteriors.T, strict=True):
            weights = chances[places] + 1e-300
            chosen = rng.choice(firsts, 2000, p=weights / weights.sum())
            spans = zip(starts[chosen], (starts + rounds.sizes)[chosen], strict=True)
            self.rounds[rate] = [rounds.lengths[start:end].tolist() for start, end in spans]
        self.rates = list(self.rounds)

    def rate(self, rng: random.Random) -> float:
        return self.rates[
            bisect(self.totals, rng.random() * self.totals[-1], hi=len(self.rates) - 1)
        ]

    def lengths(self, rng: random.Random, rate: float, count: int) -> list[int]:
        lengths: list[int] = []
        while len(lengths) < count:
            lengths += rng.choice(self.rounds[rate])
        return lengths[:count]

"""The study's results: a line of JSON for each run, appended as it ends."""

import json
import threading
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.study.arms import SETTINGS

Result = dict[str, Any]


class Trial(NamedTuple):
    task: str  # sums, differences or smollm2
    regime: str  # pool or stream
    arm: str
    lr: float
    seed: int

    @property
    def size(self) -> str:
        return "smollm2" if self.task == "smollm2" else "tiny"

    @property
    def budget(self) -> int:
        return SETTINGS[self.size]["max_sampled_tokens"]


class Ledger:
    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        lines = path.read_text().splitlines() if path.exists() else []
        self.results = {trial_of(result): result for result in map(json.loads, lines)}

    def add(self, result: Result) -> None:
        with self._lock, self.path.open("a") as file:
            file.write(json.dumps(result, separators=(",", ":")) + "\n")
        self.results[trial_of(result)] = result


def trial_of(result: Result) -> Trial:
    return Trial(*(result[name] for name in Trial._fields))


def score(result: Result, name: str, at: float | None = None, axis: str = "tokens") -> float:
    """By default at the budget, which the last step overshoots. Linear between evaluations."""
    curve = result["curve"]
    return float(np.interp(trial_of(result).budget if at is None else at, curve[axis], curve[name]))

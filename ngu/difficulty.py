"""How hard each problem is for one model: measured once, cut into buckets, and shared by runs."""

import json
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ngu.errors import NguError

FORMAT = 1
TRAINING_SAMPLES = 32
QUARTILES = ("hardest", "harder", "easier", "easiest")
NEAREST = {"extra hard": 0.0, "hard": 0.05, "medium": 0.1, "easy": 0.25}
NEAREST_SIZE = 32
CURRICULUM = {8: 4, 4: 8, 2: 16, 0: 32}  # the least successes in 32 samples: K


@dataclass(frozen=True)
class Outcome:
    """What became of one problem's samples."""

    key: str  # the problem's
    passes: str  # 1 for each sample at full marks, and 0 for each other that was graded
    reward: float
    tests: list[int]  # how many samples passed each test, where the reward tells
    label: str | None  # from the data's bucket column

    @property
    def rate(self) -> float:
        return self.passes.count("1") / len(self.passes)


@dataclass(frozen=True)
class Difficulty:
    measured_with: str
    rule: str
    outcomes: dict[str, Outcome]  # these three are by problem key
    buckets: dict[str, str]
    quartiles: dict[str, str]

    @classmethod
    def of(cls, measured_with: str, rule: str, *sets: Sequence[Outcome]) -> "Difficulty":
        """Each set is cut up on its own. A problem in two keeps what it has in the later."""
        outcomes, buckets, quartiles = dict[str, Outcome](), dict[str, str](), dict[str, str]()
        for members in sets:
            outcomes |= {outcome.key: outcome for outcome in members}
            buckets |= RULES[rule](members)
            quartiles |= _quartiles(members)
        return cls(measured_with, rule, outcomes, buckets, quartiles)

    @classmethod
    def read(cls, path: Path) -> "Difficulty":
        try:
            saved = json.loads(path.read_bytes())
            if (version := saved.pop("format")) > FORMAT:
                raise NguError(f"{path} has format {version}, from a newer ngu: upgrade")
            outcomes = {outcome["key"]: Outcome(**outcome) for outcome in saved["outcomes"]}
            return cls(**saved | {"outcomes": outcomes})
        except OSError as error:
            raise NguError(f"cannot read --difficulty {path}: {error.strerror}") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise NguError(f"{path} is not a difficulty file of ngu: {error!r}") from error

    def to_json(self) -> str:
        outcomes = [asdict(outcome) for outcome in self.outcomes.values()]
        return json.dumps({"format": FORMAT, **vars(self), "outcomes": outcomes})

    def curriculum_samples(self, key: str) -> int:
        """K for a prompt. One that could not be graded counts as never solved."""
        successes = TRAINING_SAMPLES * self.outcomes[key].rate if key in self.outcomes else 0
        return next(k for least, k in CURRICULUM.items() if successes >= least)

    def test_buckets(self, key: str) -> list[str]:
        """For each test of a problem: hard if no sample passed it, and easy if all did."""
        if not (outcome := self.outcomes.get(key)):
            return []
        ends = {0: "hard", len(outcome.passes): "easy"}
        return [ends.get(passed, "medium") for passed in outcome.tests]


def bucket_order(name: str) -> tuple[int, str]:
    """Hardest first, then the data's own labels, and buckets of tests last."""
    known = ["all", *QUARTILES, *NEAREST]
    base = name.removesuffix(" tests")
    return (known.index(base) if base in known else len(known)) + 100 * (base != name), name


def parts(evaluation: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """An evaluation's scores by bucket, by bucket of tests and in all, each with its `size`."""
    buckets = {'"all"' if n == "all" else n: part for n, part in evaluation["buckets"].items()}
    tests = {f"{name} tests": part for name, part in evaluation.get("tests", {}).items()}
    found = sorted((buckets | tests).items(), key=lambda item: bucket_order(item[0]))
    return {
        name: part | {"size": part["problems" if "problems" in part else "tests"]}
        for name, part in (*found, ("all", evaluation))
    }


def _quartiles(outcomes: Sequence[Outcome]) -> dict[str, str]:
    """Equal rates share the quartile of their middle rank, but 0 and 1 are always at the ends."""
    rates = sorted(outcome.rate for outcome in outcomes)

    def place(rate: float) -> int:
        middle = (bisect_left(rates, rate) + bisect_right(rates, rate)) / 2
        return 3 * int(rate) if rate in (0, 1) else int(4 * middle / len(rates))

    return {outcome.key: QUARTILES[place(outcome.rate)] for outcome in outcomes}


def _nearest(outcomes: Sequence[Outcome]) -> dict[str, str]:
    """The paper's buckets for GSM8k. Most problems fall in none."""
    size = min(NEAREST_SIZE, max(len(outcomes) // len(NEAREST), 1))
    buckets: dict[str, str] = {}
    for name, rate in NEAREST.items():
        left = sorted((abs(o.rate - rate), o.key) for o in outcomes if o.key not in buckets)
        buckets |= {key: name for _, key in left[:size]}
    return buckets


def _halves(outcomes: Sequence[Outcome]) -> dict[str, str]:
    """The paper's buckets for DeepScaleR: never solved, and two halves of the rest of each set."""
    buckets = {outcome.key: "hard" for outcome in outcomes}
    sets = defaultdict(list)
    for outcome in sorted(outcomes, key=lambda o: (o.rate, o.key)):
        if outcome.rate:
            sets[outcome.label].append(outcome.key)
    for keys in sets.values():
        buckets |= {key: "medium" if i < len(keys) // 2 else "easy" for i, key in enumerate(keys)}
    return buckets


RULES: dict[str, Callable[[Sequence[Outcome]], dict[str, str]]] = {
    "quartiles": _quartiles,
    "nearest": _nearest,
    "halves": _halves,
}

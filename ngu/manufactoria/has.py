"""The HAS family: 874 problems that ask whether a tape holds a pattern, each with its tests.

The counts are the benchmark's. Its split and tapes are not public, so these are our own, and
scores compare with the paper's in kind only.
"""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path
from typing import Any, Literal

COLOURS = "RBYG"
HELD_OUT = 132
MOST_TESTS = 35
LEAST_OF_EACH = 3  # tests that accept, and tests that reject
FIXED_TAPES = ("", "R", "RB", "BR", "RBR", "BRB", "RRB", "BBR")


@dataclass(frozen=True)
class Has:
    kind: Literal["substring", "ordered", "count"]
    pattern: str  # for a count, each colour as often as it is needed

    def accepts(self, tape: str) -> bool:
        if self.kind == "substring":
            return self.pattern in tape
        if self.kind == "count":
            return Counter(self.pattern) <= Counter(tape)
        rest = iter(tape)
        return all(colour in rest for colour in self.pattern)

    @property
    def task(self) -> str:
        needs = " and ".join(f"at least {n} {c}" for c, n in Counter(self.pattern).items())
        holds = {
            "substring": f"{self.pattern} as an unbroken run",
            "ordered": f"{self.pattern} in that order, with or without other colours in between",
            "count": f"{needs}, in any order",
        }[self.kind]
        return f"Accept the tape if it contains {holds}, and reject it otherwise."

    def tests(self) -> list[dict[str, Any]]:
        """The predicate labels every tape, since one built as a near miss may be a hit."""
        tapes = _Tapes(f"{self.kind} {self.pattern}")
        short = _words(0, 2)
        built = getattr(tapes, f"for_{self.kind}")(self.pattern)
        chosen = dict.fromkeys([*FIXED_TAPES, *tapes.choices(short, k=5), *built])
        labels = {tape: self.accepts(tape) for tape in list(chosen)[:MOST_TESTS]}
        for wanted in (True, False):
            while list(labels.values()).count(wanted) < LEAST_OF_EACH:
                if self.accepts(tape := tapes.padding(1, 12)) == wanted:
                    labels[tape] = wanted
        return [
            {
                "input": tape,
                "expected_accepted": label,
                "check_output": False,
                "expected_output": "",
            }
            for tape, label in labels.items()
        ]


def family() -> list[Has]:
    counts = [
        "".join(colour * times for colour, times in zip(colours, numbers, strict=True))
        for size in (1, 2, 3)
        for colours in combinations(COLOURS, size)
        for numbers in product(range(1, 7), repeat=size)
        if sum(numbers) <= 6
    ]
    return [
        *(Has("substring", pattern) for pattern in _words(1, 4)),
        *(Has("ordered", pattern) for pattern in _words(1, 4)),
        *(Has("count", pattern) for pattern in counts),
    ]


def rows(*, held_out: bool) -> list[dict[str, Any]]:
    """The 742 training rows, or the 132 held-out ones. They are the same in every run."""
    problems, prompt = family(), Path(__file__).with_name("prompt.txt").read_text()
    random.Random(0).shuffle(problems)
    return [
        {"question": prompt + problem.task, "ground_truth": problem.tests(), "kind": problem.kind}
        for problem in (problems[:HELD_OUT] if held_out else problems[HELD_OUT:])
    ]


def _words(shortest: int, longest: int) -> list[str]:
    sizes = range(shortest, longest + 1)
    return ["".join(word) for size in sizes for word in product(COLOURS, repeat=size)]


class _Tapes(random.Random):
    """Hits and near misses for each kind of problem."""

    def padding(self, least: int = 1, most: int = 6, without: str = "") -> str:
        colours = [colour for colour in COLOURS if colour not in without]
        return "".join(self.choices(colours, k=self.randint(least, most))) if colours else ""

    def mixed(self, tape: str) -> str:
        return "".join(self.sample(tape, len(tape)))

    def placed(self, pattern: str) -> Iterator[str]:
        pad = self.padding
        yield from (pattern, pattern + pad(), pad() + pattern, pad(5, 8) + pattern + pad(5, 8))
        yield pattern + pad() + pattern
        yield "".join(colour + pad(1, 2) for colour in pattern)
        yield from (pattern[::-1], self.mixed(pattern), pad(without=pattern))

    def for_substring(self, pattern: str) -> Iterator[str]:
        pad, middle = self.padding, len(pattern) // 2
        yield from self.placed(pattern)
        yield from (pad() + pattern + pad(), pattern[:-1] + pattern + pattern[1:])
        yield from (pad() + pattern[:size] + pad() for size in range(1, len(pattern)))
        yield pattern[:middle] + pad(1, 1) + pattern[middle:]

    def for_ordered(self, pattern: str) -> Iterator[str]:
        pad, size = self.padding, len(pattern)
        yield from self.placed(pattern)
        yield from (pattern[:gap] + pad(1, 1) + pattern[gap:] for gap in range(1, size))
        yield from (pattern[:i] + pattern[i + 1 :] for i in (0, size // 2, size - 1))
        yield pad(10, 16, without=self.choice(pattern))

    def for_count(self, pattern: str) -> Iterator[str]:
        pad, named, size = self.padding, "".join(dict.fromkeys(pattern)), len(pattern)
        others, victim = pad(without=named), self.choice(named)
        all_short = "".join(colour * (pattern.count(colour) - 1) for colour in named)
        hits = [pattern, pattern + named, pattern + others]
        hits += [pattern + pad(length - size - 1, length - size + 1) for length in (12, 18)]
        misses = [pattern.replace(victim, ""), pattern.replace(victim, "", 1), all_short, ""]
        yield from map(self.mixed, [*hits, *(miss + others for miss in misses)])

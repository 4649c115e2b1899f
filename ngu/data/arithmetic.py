"""The built-in task: a ladder of sums, the same for every run so that seeds can be compared."""

import random
from typing import Any

# A rung's name: the values of its first operand and of its second.
RUNGS = {
    "1+1 digits": (range(10), range(10)),
    "2+1 digits": (range(10, 100), range(10)),
    "2+2 digits": (range(10, 100), range(10, 100)),
    "3+3 digits": (range(100, 1_000), range(100, 1_000)),
}
TRAIN_PER_RUNG = 300  # or all that the rung has left after the held-out ones
HELD_OUT = 128


def ladder(*, held_out: bool) -> list[dict[str, Any]]:
    """The training rows, or the held-out ones. No sum is in both."""
    reserved = HELD_OUT // len(RUNGS)
    rows = []
    for rung, (firsts, seconds) in RUNGS.items():
        pairs = range(len(firsts) * len(seconds))
        drawn = random.Random(rung).sample(pairs, min(len(pairs), reserved + TRAIN_PER_RUNG))
        for pair in drawn[:reserved] if held_out else drawn[reserved:]:
            a, b = firsts[pair // len(seconds)], seconds[pair % len(seconds)]
            question = f"What is {a} + {b}?"
            rows.append({"question": question, "answer": str(a + b), "rung": rung})
    return rows

"""Keeping evaluation apart from training: the hold-out, and overlap with a given set."""

import random

import numpy as np

from ngu.data.problems import Problems
from ngu.errors import NguError

MAX_HELD_OUT = 128


def subset(problems: Problems, size: int | None) -> Problems:
    """Not by the run's seed, so that runs can be compared."""
    if size is None or size >= len(problems):
        return problems
    return problems.select(sorted(random.Random(0).sample(range(len(problems)), size)))


def hold_out(problems: Problems, seed: int) -> tuple[Problems, Problems, str]:
    """Training problems, a seeded tenth of the distinct prompts to evaluate on, and a note."""
    firsts = np.sort(np.unique(problems.keys, return_index=True)[1])
    if len(firsts) == 1:
        note = "There is only one prompt, so none is held out. Give --eval-data to evaluate."
        return problems, problems[:0], note
    count = min(MAX_HELD_OUT, max(1, len(firsts) // 10))
    held = problems.select(firsts[sorted(random.Random(seed).sample(range(len(firsts)), count))])
    train = problems.select(~np.isin(problems.keys, held.keys))
    note = (
        f"Held out {count} of {len(firsts):,} prompts for evaluation, as there is no --eval-data."
    )
    if repeats := len(problems) - len(train) - count:
        note += f" Rows that repeat them are left out of training too: {repeats:,}."
    return train, held, note


def check_overlap(train: Problems, held: Problems, *, allowed: bool) -> tuple[int, list[str]]:
    """How many evaluation problems are trained on, and a note if any are."""
    shared = held.rows[np.isin(held.keys, train.keys)].tolist()
    if not shared:
        return 0, []
    copies = train.rows[np.isin(train.keys, held.keys)].tolist()
    note = (
        f"The evaluation overlaps the training data in {len(shared):,} of {len(held):,} problems: "
        f"{held.table.name}, {held.table.places(shared)} and "
        f"{train.table.name}, {train.table.places(copies)}."
    )
    if not allowed:
        raise NguError(f"{note} Remove them from one side, or pass --allow-overlap")
    return len(shared), [note]

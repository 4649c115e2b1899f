"""Cut a batch of groups into micro-batches. Only integers."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from statistics import median_low

import numpy as np

from ngu.batch import PromptGroup
from ngu.model.tree import shared_length
from ngu.rollout import Sample

# Attention keeps a copy of each sequence's keys and values, shared or not. For each token that
# takes at most this share of the memory that a computed token takes.
COPY_COST = 0.1
# Each piece of a split group computes the prompt again, so a micro-batch may grow to this many
# times the prompt's length to hold more of one.
PROMPTS_PER_PIECE = 8


@dataclass(frozen=True)
class Row:
    place: int  # among all samples of the batch, group after group
    sample: Sample
    inputs: np.ndarray  # the prompt, and the completion but for its last token


@dataclass
class MicroBatch:
    rows: list[Row]
    cost: float  # in computed tokens


def pack(groups: Sequence[PromptGroup], budget: int, most: int = 0) -> list[MicroBatch]:
    """Sort rows so that shared prefixes are adjacent, and split a group only if it is too large.

    A group with a long prompt may pass `budget`, up to `most`.
    """
    runs, place = [], 0
    for item in groups:
        prompt = np.array(item.prompt, np.int64)
        rows = []
        for member in item.group.members:
            inputs = np.concatenate([prompt, np.array(member.sample.tokens[:-1], np.int64)])
            rows.append(Row(place, member.sample, inputs))
            place += 1
        runs.append(sorted(rows, key=_order))

    batches = [MicroBatch([], 0)]
    for rows in sorted(runs, key=lambda run: _order(run[0])):
        last = batches[-1].rows[-1] if batches[-1].rows else None
        costs = _costs(last, rows)
        prompt_tokens = len(rows[0].inputs) + 1 - len(rows[0].sample.tokens)
        room = _room(prompt_tokens, budget, most)
        if last and sum(costs) <= room and batches[-1].cost + sum(costs) > budget:
            batches.append(MicroBatch([], 0))
            costs[0] = _cost(None, rows[0])
        for row, cost in zip(rows, costs, strict=True):
            if batches[-1].rows and batches[-1].cost + cost > room:
                batches.append(MicroBatch([], 0))
                cost = _cost(None, row)
            batches[-1].rows.append(row)
            batches[-1].cost += cost
    return batches


def deal(groups: Sequence[PromptGroup], budget: int, ranks: int, most: int = 0) -> list[MicroBatch]:
    """Micro-batches for ranks that work in step: as many for each, and all of about one cost.

    Some are empty if there are too few rows.
    """
    if ranks == 1:
        return pack(groups, budget, most)
    budget = _room(median_low(len(item.prompt) for item in groups), budget, most)
    rows = pack(groups, sys.maxsize)[0].rows
    costs = np.array(_costs(None, rows))
    middles = (costs.cumsum() - costs / 2) / costs.sum()
    for size in count(ranks * math.ceil(costs.sum() / (ranks * budget)), ranks):
        cuts = middles.searchsorted(np.linspace(0, 1, size + 1))
        if size >= len(rows):
            cuts = np.arange(size + 1)
        batches = [MicroBatch(rows[a:b], sum(_costs(None, rows[a:b]))) for a, b in pairwise(cuts)]
        if all(batch.cost <= budget or len(batch.rows) == 1 for batch in batches):
            break
    return batches


def _room(prompt_tokens: int, budget: int, most: int) -> int:
    return max(budget, min(PROMPTS_PER_PIECE * prompt_tokens, most))


def _costs(previous: Row | None, rows: list[Row]) -> list[float]:
    return [_cost(a, b) for a, b in zip([previous, *rows], rows, strict=False)]


def _order(row: Row) -> bytes:
    return row.inputs.tobytes()


def _cost(previous: Row | None, row: Row) -> float:
    shared = 0 if previous is None else shared_length(previous.inputs, row.inputs)
    return (1 + COPY_COST) * len(row.inputs) - shared

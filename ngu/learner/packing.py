"""Cut a batch of groups into micro-batches. Only integers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ngu.batch import PromptGroup
from ngu.model.tree import shared_length
from ngu.rollout import Sample

# Attention keeps a copy of each sequence's keys and values, shared or not. For each token that
# takes at most this share of the memory that a computed token takes.
COPY_COST = 0.1


@dataclass(frozen=True)
class Row:
    place: int  # among all samples of the batch, group after group
    sample: Sample
    inputs: np.ndarray  # the prompt, and the completion but for its last token


@dataclass
class MicroBatch:
    rows: list[Row]
    cost: float  # in computed tokens


def pack(groups: Sequence[PromptGroup], budget: int) -> list[MicroBatch]:
    """Sort rows so that shared prefixes are adjacent, and split a group only if it is too large."""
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
        costs = [_cost(a, b) for a, b in zip([last, *rows], rows, strict=False)]
        if last and sum(costs) <= budget < batches[-1].cost + sum(costs):
            batches.append(MicroBatch([], 0))
            costs[0] = _cost(None, rows[0])
        for row, cost in zip(rows, costs, strict=True):
            if batches[-1].rows and batches[-1].cost + cost > budget:
                batches.append(MicroBatch([], 0))
                cost = _cost(None, row)
            batches[-1].rows.append(row)
            batches[-1].cost += cost
    return batches


def _order(row: Row) -> bytes:
    return row.inputs.tobytes()


def _cost(previous: Row | None, row: Row) -> float:
    shared = 0 if previous is None else shared_length(previous.inputs, row.inputs)
    return (1 + COPY_COST) * len(row.inputs) - shared

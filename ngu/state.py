"""All that the loop remembers, in a form that a checkpoint can hold."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ngu.batch import Batch, PromptGroup
from ngu.chain import MOST_FAILED, Chain, Group, Scored
from ngu.rollout import Round, Sample
from ngu.tally import Tally


@dataclass
class State:
    version: int = 0  # optimiser steps taken
    next_chain: int = 0  # also the position in the data, as each chain draws one prompt
    # Each live chain has exactly one round outstanding. They stand in the order requested.
    chains: dict[int, Chain[Sample]] = field(default_factory=dict)
    turns: int = 0  # of the sampler
    scoring: deque[tuple[int, Round]] = field(default_factory=deque)  # with the turn that ended it
    batch: Batch = field(default_factory=Batch)
    closed: deque[Batch] = field(default_factory=deque)  # until their steps end; at most S + 1
    since_group: Tally = field(default_factory=Tally)
    failed_share: float = MOST_FAILED  # of recent first rounds; so `auto` starts with no retries
    sampled_tokens: int = 0  # these two count up to the last step
    trained_tokens: int = 0

    @property
    def target(self) -> int:
        """The version that will train on the batch being assembled."""
        return self.version + len(self.closed)

    def save(self) -> dict[str, Any]:
        """For `json.dumps` with `default=vars`, which is far faster than `asdict` on tokens."""
        queues = {"scoring": list(self.scoring), "closed": list(self.closed)}
        return vars(self) | queues | {"chains": list(self.chains.items())}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> "State":
        rebuilt: dict[str, Any] = {
            "chains": {number: _chain(**chain) for number, chain in saved["chains"]},
            "scoring": deque((turn, Round.restore(round_)) for turn, round_ in saved["scoring"]),
            "batch": _batch(**saved["batch"]),
            "closed": deque(_batch(**batch) for batch in saved["closed"]),
            "since_group": Tally(**saved["since_group"]),
        }
        return cls(**{**saved, **rebuilt})


def _members(saved: list[dict[str, Any]]) -> tuple[Scored[Sample], ...]:
    return tuple(Scored(Sample(**m["sample"]), m["reward"], m["version"]) for m in saved)


def _chain(history: list[dict[str, Any]], **rest: Any) -> Chain[Sample]:
    return Chain(history=_members(history), **rest)


def _group(members: list[dict[str, Any]], **rest: Any) -> Group[Sample]:
    return Group(_members(members), **rest)


def _batch(groups: list[dict[str, Any]], tally: dict[str, Any], **rest: Any) -> Batch:
    rebuilt = [PromptGroup(item["prompt"], _group(**item["group"])) for item in groups]
    return Batch(rebuilt, tally=Tally(**tally), **rest)

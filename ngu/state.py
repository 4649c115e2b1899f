"""All that the loop remembers, in a form that a checkpoint can hold."""

from collections import deque
from dataclasses import asdict, dataclass, field
from typing import Any

from ngu.batch import Batch, PromptGroup
from ngu.chain import Chain, Group, Scored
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
    since_step: Tally = field(default_factory=Tally)
    since_group: Tally = field(default_factory=Tally)
    sampled_tokens: int = 0
    trained_tokens: int = 0

    def save(self) -> dict[str, Any]:
        return vars(self) | {
            "chains": [[number, asdict(chain)] for number, chain in self.chains.items()],
            "scoring": [[turn, asdict(round_)] for turn, round_ in self.scoring],
            **{
                name: asdict(getattr(self, name)) for name in ("batch", "since_step", "since_group")
            },
        }

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> "State":
        def members(entries: list[dict[str, Any]]) -> tuple[Scored[Sample], ...]:
            return tuple(Scored(**e | {"sample": Sample(**e["sample"])}) for e in entries)

        def group(prompt: list[int], group: dict[str, Any]) -> PromptGroup:
            return PromptGroup(prompt, Group(**group | {"members": members(group["members"])}))

        chains = {n: Chain(**c | {"history": members(c["history"])}) for n, c in saved["chains"]}
        groups = [group(**entry) for entry in saved["batch"]["groups"]]
        rebuilt: dict[str, Any] = {
            "chains": chains,
            "scoring": deque((turn, Round.restore(round_)) for turn, round_ in saved["scoring"]),
            "batch": Batch(**saved["batch"] | {"groups": groups}),
            "since_step": Tally(**saved["since_step"]),
            "since_group": Tally(**saved["since_group"]),
        }
        return cls(**saved | rebuilt)

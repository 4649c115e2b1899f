"""All ranks' learners as one learner, and their embedded samplers as one sampler."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ngu.batch import PromptGroup
from ngu.config import Config
from ngu.engine import Engine
from ngu.errors import NguError
from ngu.learner.learner import Learner
from ngu.model.card import Card
from ngu.ranks.team import Team
from ngu.rollout import Round, Sampling, Source


def load_team_engine(
    team: Team, config: Config, card: Card, longest_prompt: int, checkpoint: Path | None
) -> Engine:
    with tempfile.NamedTemporaryFile(dir=config.out) as marker:
        if not all(team.call("sees", marker.name)):
            raise NguError(f"--out {config.out} must be on a disk that all nodes share")
    card = replace(card, tokenizer=None)
    team.call("load", config, card, longest_prompt, checkpoint)
    team.call("equip", config, card, longest_prompt)
    return Engine(TeamSampler(team) if team.member.sampler else None, TeamLearner(team))


class TeamLearner(Learner):
    """Every rank gets the whole batch, and computes its own share of the micro-batches."""

    def __init__(self, team: Team) -> None:
        self.team, self.weights = team, team.member.learner.weights

    def step(self, groups: Sequence[PromptGroup]) -> dict[str, float]:
        return self.team.call("learner.step", groups)[0]

    def save(self, folder: Path) -> None:
        self.team.call("learner.save", folder)

    def restore(self, folder: Path) -> None:
        self.team.call("learner.restore", folder)


class TeamSampler:
    """The ranks take each turn together, so a run can be repeated as on one device."""

    overlaps = False

    def __init__(self, team: Team) -> None:
        self.team = team
        self.held: list[dict[int, Round]] = [{} for _ in range(team.size)]  # by rank, then chain

    @property
    def rounds(self) -> list[Round]:
        return [round_ for held in self.held for round_ in held.values()]

    def turn(self, source: Source) -> list[Round]:
        rows = self.team.member.sampler.scheduler.limits.rows
        loads = [sum(len(round_.samples) for round_ in held.values()) for held in self.held]
        dealt: list[list[Round]] = [[] for _ in loads]
        while min(loads) < rows and (round_ := source()):
            round_.worker, round_.started_s = loads.index(min(loads)), time.monotonic()
            loads[round_.worker] += len(round_.samples)
            dealt[round_.worker].append(round_)
            self.held[round_.worker][round_.chain] = replace(round_)
        finished = []
        for rounds in self.team.call_each("turn", [(rounds,) for rounds in dealt]):
            for done in rounds:  # its times are from another node's clock, perhaps
                ours = self.held[done.worker].pop(done.chain)
                ours.samples, ours.version = done.samples, done.version
                ours.finished_s = time.monotonic()
                finished.append(ours)
        return finished

    @contextmanager
    def new_weights(self, version: int) -> Iterator[None]:
        self.team.call("enter", "new_weights", version)
        yield
        self.team.call("leave")

    @contextmanager
    def aside(self, sampling: Sampling) -> Iterator[None]:
        held, self.held = self.held, [{} for _ in self.held]
        self.team.call("enter", "aside", sampling)
        try:
            yield
        finally:
            self.held = held
            self.team.call("leave")

    def snapshot(self) -> tuple[dict[str, Any], Tensor]:
        states, caches = zip(*self.team.call("sampler.snapshot"), strict=True)
        for held, state in zip(self.held, states, strict=True):
            for saved in state["rounds"]:
                saved["started_s"] = held[saved["chain"]].started_s
        return {"ranks": states, "pages": [c.shape[2] for c in caches]}, torch.cat(caches, dim=2)

    def restore(self, state: dict[str, Any], cache: Tensor, version: int) -> None:
        parts: list[tuple[Any, ...]] = [({}, None, version)] * self.team.size
        if len(state.get("ranks", ())) == self.team.size:  # or else all is requested again
            pairs = zip(state["ranks"], cache.split(state["pages"], dim=2), strict=True)
            parts = [(saved, pages.clone(), version) for saved, pages in pairs]
        restored = self.team.call_each("restore", parts)
        self.held = [{round_.chain: replace(round_) for round_ in rounds} for rounds in restored]

"""The calling conventions of reward functions: which arguments each gets, in how many calls."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

from ngu.errors import NguError
from ngu.rewards.maths import math_reward
from ngu.rewards.rounds import Submission

Kind = Literal["math", "trl", "verl", "verl_batch"]

_MARKS: dict[str, Kind] = {"solution_str": "verl", "solution_strs": "verl_batch"}  # parameters
GOLD_NAMES = ("answer", "solution", "ground_truth")

_signature: Callable[..., inspect.Signature] = inspect.signature
if sys.version_info >= (3, 14):  # an annotation may name what only a type checker imports
    from annotationlib import Format

    _signature = functools.partial(_signature, annotation_format=Format.STRING)


@dataclass(frozen=True)
class Form:
    name: str
    kind: Kind
    required: frozenset[str]
    accepted: frozenset[str] | None  # None for a function with **kwargs

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Form":
        if function is math_reward:
            return cls("math", "math", frozenset(), None)
        inner = function
        while isinstance(inner, functools.partial):
            inner = inner.func
        name = getattr(inner, "__name__", type(inner).__name__)
        try:
            parameters = _signature(function).parameters.values()
        except (TypeError, ValueError) as error:
            raise NguError(f"the reward {name} is not a Python function: {error}") from error
        if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
            raise NguError(f"the reward {name} must take its arguments by keyword")
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        names = frozenset(p.name for p in named)
        return cls(
            name,
            next((kind for mark, kind in _MARKS.items() if mark in names), "trl"),
            frozenset(p.name for p in named if p.default is p.empty),
            None if any(p.kind is p.VAR_KEYWORD for p in parameters) else names,
        )

    def takes(self, name: str) -> bool:
        return self.kind != "math" and (self.accepted is None or name in self.accepted)

    def calls(
        self, round: Submission, max_steps: int, log_metric: Callable[[str, float], None]
    ) -> list[dict[str, Any]]:
        """The keyword arguments of each call that scoring `round` takes."""
        if self.kind == "math":
            return [{"completions": round.texts, "answer": [round.answer] * len(round.texts)}]
        if self.kind == "trl":
            offers = [_trl(round, max_steps, log_metric)]
        else:
            offers = [_verl(round, text) for text in round.texts]
            if self.kind == "verl_batch":
                offers = [{f"{key}s": [offer[key] for offer in offers] for key in offers[0]}]
        return [{key: value for key, value in offer.items() if self.takes(key)} for offer in offers]


def _trl(
    round: Submission, max_steps: int, log_metric: Callable[[str, float], None]
) -> dict[str, Any]:
    row = {**dict.fromkeys(GOLD_NAMES, round.answer), **round.columns, "prompts": round.prompt}
    for name in ("prompt", "completion"):
        row.pop(name, None)
    chat = not isinstance(round.prompt, str)
    return {
        **{name: [value] * len(round.texts) for name, value in row.items()},
        "completions": [[{"role": "assistant", "content": t}] if chat else t for t in round.texts],
        "completion_ids": round.token_ids,
        # A real TrainerState would cost each worker the import of torch.
        "trainer_state": SimpleNamespace(
            global_step=round.step,
            max_steps=max_steps,
            epoch=None,
            is_local_process_zero=True,
            is_world_process_zero=True,
        ),
        "log_metric": log_metric,
        "log_extra": lambda column, values: None,  # feeds TRL's table of completions
    }


def _verl(round: Submission, text: str) -> dict[str, Any]:
    # verl's scorers expect the gold as the file has it, which may be any structure.
    original = round.columns.get("reward_model")
    original = original if isinstance(original, dict) else {}
    extra = round.columns.get("extra_info") or {}
    if isinstance(extra, dict):
        extra = {"num_turns": None, "rollout_reward_scores": {}, **extra}
    return {
        "data_source": round.columns.get("data_source", ""),
        "solution_str": text,
        "ground_truth": original.get("ground_truth", round.answer),
        "extra_info": extra,
    }

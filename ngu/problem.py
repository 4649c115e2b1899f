"""One row of data, as the loop, the sampler and the rewards see it."""

import ast
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Problem:
    row: int  # its number among the source's data rows, from 0
    prompt: str | Messages  # what reward functions get as the prompt
    tokens: Sequence[int]  # the rendered prompt
    answer: Any  # the gold answer, or None where the data has none
    columns: Mapping[str, Any]  # the row's other columns, under their own names
    label: str | None = None  # from the bucket column; evaluations report each value apart

    @cached_property
    def key(self) -> str:
        """Names it in saved files, wherever it stands in the data."""
        text = json.dumps([question(self.prompt), self.answer], sort_keys=True, default=str)
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def question(prompt: str | Messages) -> str:
    """The same for a question as text or as chat, under any system message and any spacing."""
    if not isinstance(prompt, str):
        turns = [message for message in prompt if message["role"] != "system"] or prompt
        prompt = " ".join(message["content"] for message in turns)
    return " ".join(prompt.split())


def text_of(completion: str | Messages) -> str:
    return completion if isinstance(completion, str) else completion[-1].get("content") or ""


def structure(text: str) -> Any:
    """The list or dict that a CSV cell spells as JSON or, as pandas does, as Python."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text

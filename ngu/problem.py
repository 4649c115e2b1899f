"""One row of data, as the loop, the sampler and the rewards see it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Problem:
    row: int  # its number among the source's data rows, from 0
    prompt: str | Messages  # what reward functions get as the prompt
    tokens: Sequence[int]  # the rendered prompt
    answer: Any  # the gold answer, or None where the data has none
    columns: Mapping[str, Any]  # the row's other columns, under their own names
    bucket: str | None = None  # evaluations report each bucket apart

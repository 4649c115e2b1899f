"""What each row of a sampler's step attends to, in a paged KV cache.

B rows (one token each), Q query heads, K key-value heads, G = Q / K, D head size.

A row's context has two parts, its prompt and its completion, each in pages of its own. A *tile* is
a run of adjacent rows that read the same pages of one part: the samples of a prompt, or successive
tokens being prefilled. A *line* is one query head of one row.

    q      [B, Q, D]
    cache  [2 K, slots, D], keys then values; page p is slots [p * page_size, (p + 1) * page_size)
"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class AttentionRule:
    """How one layer turns dot products into attention scores."""

    scale: float
    window: int | None = None  # a token sees this many tokens, itself included
    cap: float | None = None


@dataclass(frozen=True)
class Part:
    lengths: Tensor  # [B], the keys of this part that each row sees; 0 for a row in no tile
    tiles: Tensor  # [B, 3]: first row, number of rows, and where its pages start in `pages`
    count: Tensor  # [1], the tiles in use
    tile_rows: int  # the most rows in a tile
    longest: int  # a bound on `lengths`


@dataclass(frozen=True)
class Context:
    prompt: Part
    completion: Part
    pages: Tensor  # int32
    page_size: int
    # For the twin, by window: its indices, worked out once for all layers.
    plans: dict[int | None, Any] = field(default_factory=dict, init=False, compare=False)


def tile_rows(heads_per_kv: int, lines: int = 64) -> int:
    """The rows whose queries fill so many lines. A Hopper matrix instruction has 64."""
    return max(lines // heads_per_kv, 1)

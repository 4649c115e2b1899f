"""Paged attention in PyTorch, for CPUs. `paged_context` defines the terms.

Keys that many lines read are gathered into dense batches. Keys that few lines read are left where
they are, and their scores form a sparse matrix of lines by slots, which is twice as fast.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ngu.kernels.paged_context import AttentionRule, Context, Part
from ngu.kernels.softmax import to_logits_torch

HIDDEN = -1e30  # the score of a key that a row may not see; finite, so that no row becomes NaN
# In dense scores, gathering a key costs as much as 4 rows do, and a further batch as 3,000.
COPY_IN_ROWS, BATCH_IN_SCORES = 4, 3000
BATCH_KEYS = 8192  # so that gathered keys and values stay in the processor's cache
# In sparse scores, a dense part costs 8 for each key, and 12,000 to start and to merge.
DENSE_KEY, DENSE_PART = 8, 12_000

# torch 2.11 gives the second although we opt out.
warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)", module=__name__)


@dataclass(frozen=True)
class _Dense:
    """N tiles of one part and of similar size, padded to R rows and L keys."""

    lines: Tensor  # [K N R G], into q as [B Q, D]; padding repeats a tile's last row
    pages: Tensor  # [2 K N L / page_size], into the cache as [pages of all heads, page_size D]
    bias: Tensor  # [1, N, R G, L], 0 or HIDDEN

    def attend(self, q: Tensor, cache: Tensor, rule: AttentionRule) -> tuple[Tensor, Tensor]:
        """For each of its lines, attention's output and the log-sum-exp of the scores."""
        (_, tiles, lines, keys), size = self.bias.shape, q.shape[1]
        page_size = len(cache) * tiles * keys // len(self.pages)
        pages = cache.view(-1, page_size * size).index_select(0, self.pages)
        k, v = pages.view(2, -1, tiles, keys, size).unbind()
        q = q.index_select(0, self.lines).view(-1, tiles, lines, size)
        if rule.cap is None:
            fused = torch._scaled_dot_product_flash_attention_for_cpu
            out, mass = fused(q, k, v, attn_mask=self.bias, scale=rule.scale)
        else:
            logits = to_logits_torch(q @ k.mT, rule.scale, rule.cap) + self.bias
            out, mass = logits.softmax(-1).to(v.dtype) @ v, logits.logsumexp(-1)
        return out.reshape(-1, size), mass.flatten()


class _Sparse:
    """Every line, with a list of the slots that it sees."""

    def __init__(self, lines: np.ndarray, rows: np.ndarray, slots: np.ndarray, width: int) -> None:
        """`lines` is [K, B, G]. Row `rows[i]` sees `slots[i]`, out of `width`."""
        kv_heads, count, group = lines.shape
        blind = np.flatnonzero(np.bincount(rows, minlength=count) == 0)  # each gets slot 0
        rows, slots = np.divmod(np.sort(np.r_[rows * width + slots, blind * width]), width)
        sizes = np.bincount(rows).repeat(group)
        firsts = rows.searchsorted(np.arange(count)).repeat(group)
        columns = slots[_ranges(firsts, sizes)] + width * np.arange(kv_heads)[:, None]
        self.sizes = np.tile(sizes, kv_heads)
        bounds = np.r_[0, self.sizes.cumsum()]
        self.lines, self.starts = torch.from_numpy(lines.ravel()), bounds[:-1]
        self.columns, self.offsets = map(torch.from_numpy, (columns.ravel(), self.starts))
        self.matrix = torch.sparse_csr_tensor(
            *(torch.from_numpy(bounds), self.columns, torch.zeros(columns.size).float()),
            size=(lines.size, kv_heads * width),
            check_invariants=False,
        )

    def attend(self, q: Tensor, cache: Tensor, rule: AttentionRule) -> tuple[Tensor, Tensor]:
        k, v = cache.view(2, -1, q.shape[1]).unbind()
        q = q.index_select(0, self.lines)
        torch.sparse.sampled_addmm(self.matrix, q, k.T, beta=0, out=self.matrix)
        weights = to_logits_torch(self.matrix.values(), rule.scale, rule.cap)
        # numpy, whose reductions over ragged lines are vectorised
        logits = weights.numpy()
        top = np.maximum.reduceat(logits, self.starts)
        logits -= top.repeat(self.sizes)
        total = np.add.reduceat(weights.exp_().numpy(), self.starts)
        out = F.embedding_bag(self.columns, v, self.offsets, mode="sum", per_sample_weights=weights)
        return torch.from_numpy(out.numpy() / total[:, None]), torch.from_numpy(top + np.log(total))


@dataclass(frozen=True)
class _Plan:
    batches: list[_Dense | _Sparse]
    sources: Tensor  # [1 or 2, B Q]: where each line's results are among those of the batches
    tilt: Tensor  # [B Q], infinite for a line that has only one result, towards that one


def _ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The ranges of these starts and sizes, end to end."""
    return np.arange(sizes.sum()) + (starts + sizes - sizes.cumsum()).repeat(sizes)


def _alike(rows: np.ndarray, spans: np.ndarray) -> Iterator[np.ndarray]:
    """Sets of tiles that waste less when padded to one size than a further batch would cost."""
    rest, weight = np.argsort(-spans, kind="stable"), rows + COPY_IN_ROWS
    while len(rest):
        keys = np.arange(1, len(rest) + 1) * spans[rest[0]]
        waste = keys * np.maximum.accumulate(weight[rest]) - (spans * weight)[rest].cumsum()
        count = max(((waste <= BATCH_IN_SCORES) & (keys <= BATCH_KEYS)).sum(), 1)
        yield rest[:count]
        rest = rest[count:]


class _Seen:
    """One part on the host. Row r sees its keys from `oldest[r]` up to `ends[r]`."""

    def __init__(self, context: Context, part: Part, window: int | None) -> None:
        self.pages, self.size = context.pages.numpy(), context.page_size
        self.tiles, self.ends = part.tiles[: int(part.count)].numpy(), part.lengths.numpy()
        self.spans = self.ends[self.tiles[:, 0] + self.tiles[:, 1] - 1]  # a last row sees the most
        self.oldest = np.zeros_like(self.ends)
        if window is not None:
            later = context.completion.lengths.numpy() * (part is context.prompt)
            self.oldest = (self.ends + later - window).clip(0, self.ends)

    def is_sparse(self, lines: np.ndarray) -> bool:
        kv_heads, _, group = lines.shape
        excess = group * (self.ends - self.oldest).sum() - DENSE_KEY * self.spans.sum()
        return bool(kv_heads * excess < DENSE_PART)

    def listed(self) -> np.ndarray:
        """[2, all that is seen]: rows and slots."""
        first, count, start = self.tiles.T
        rows = _ranges(first, count)
        sizes = (self.ends - self.oldest)[rows]
        at = _ranges(start.repeat(count) * self.size + self.oldest[rows], sizes)
        page, place = np.divmod(at, self.size)
        return np.stack([rows.repeat(sizes), self.pages[page] * self.size + place])

    def batches(self, lines: np.ndarray, width: int) -> Iterator[_Dense]:
        head_starts = np.arange(2 * len(lines))[:, None, None] * (width // self.size)
        for chosen in _alike(self.tiles[:, 1], self.spans):
            first, count, start = self.tiles[chosen].T[:, :, None]
            needed = -(-self.spans[chosen, None] // self.size)
            rows = first + np.minimum(np.arange(count.max()), count - 1)
            table = self.pages[start + np.minimum(np.arange(needed.max()), needed - 1)]
            keys = np.arange(table.shape[1] * self.size)
            hidden = (keys >= self.ends[rows, None]) | (keys < self.oldest[rows, None])
            bias = hidden.repeat(lines.shape[2], 1)[None] * np.float32(HIDDEN)
            held = (head_starts + table).ravel()
            yield _Dense(*map(torch.from_numpy, (lines[:, rows].ravel(), held, bias)))


def _plan(q: Tensor, cache: Tensor, context: Context, window: int | None) -> _Plan:
    lines = np.arange(q.shape[0] * q.shape[1]).reshape(len(q), len(cache) // 2, -1).swapaxes(0, 1)
    parts = [_Seen(context, part, window) for part in (context.prompt, context.completion)]
    parts = [part for part in parts if len(part.tiles)]
    sparse = [part for part in parts if q.dtype == torch.float32 and part.is_sparse(lines)]
    # Each side gives a line one result at most.
    sides: list[list[_Dense | _Sparse]] = [
        [*part.batches(lines, cache.shape[1])] for part in parts if part not in sparse
    ]
    batches = [batch for side in sides for batch in side]
    sources, done = np.full((len(sides) + bool(sparse), lines.size), -1), 0
    for side, source in zip(sides, sources, strict=False):
        for batch in side:
            source[batch.lines.numpy()] = done + np.arange(len(batch.lines))
            done += len(batch.lines)
    if sparse:
        rows, slots = np.concatenate([part.listed() for part in sparse], axis=1)
        batches.append(_Sparse(lines, rows, slots, cache.shape[1]))
        sources[-1, lines.ravel()] = done + np.arange(lines.size)
        sources[-1, lines[:, np.bincount(rows, minlength=len(q)) == 0]] = -1
    tilt = np.select(sources[[0, -1]] < 0, [np.inf, -np.inf]).astype(np.float32)
    return _Plan(batches, torch.from_numpy(sources.clip(0)), torch.from_numpy(tilt))


def paged_attention_torch(
    q: Tensor, cache: Tensor, context: Context, rule: AttentionRule
) -> Tensor:
    if rule.window not in context.plans:
        context.plans[rule.window] = _plan(q, cache, context, rule.window)
    plan, lines = context.plans[rule.window], q.reshape(-1, q.shape[2])
    outs, masses = zip(*(batch.attend(lines, cache, rule) for batch in plan.batches), strict=True)
    results = torch.cat(outs).index_select(0, plan.sources.view(-1))
    if len(plan.sources) == 1:
        return results.view(q.shape)
    first, second = torch.cat(masses).index_select(0, plan.sources.view(-1)).chunk(2)
    share = (second - first).add_(plan.tilt).sigmoid_().to(q.dtype).view(-1, 1)
    return results[: len(lines)].lerp_(results[len(lines) :], share).view(q.shape)

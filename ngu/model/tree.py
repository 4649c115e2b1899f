"""Sequences packed as a prefix tree, and attention over that tree.

T packed tokens, S sequences. The tree is laid out depth first: each sequence adds the tokens that
it does not share with the one before. A shared prefix (system prompt, prompt, or the opening of two
completions) is thus computed once, and its gradient is the sum over all that follow it.
"""

import importlib.metadata
import inspect
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ngu.hardware import upload
from ngu.kernels.paged_context import AttentionRule
from ngu.kernels.softmax import to_logits_torch


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    size = min(len(a), len(b))
    differs = np.flatnonzero(a[:size] != b[:size])
    return int(differs[0]) if len(differs) else size


class Tree:
    """An `Attention` in which each token sees its ancestors. Sorted sequences share the most."""

    def __init__(
        self, sequences: Sequence[np.ndarray], device: torch.device, multiple_of: int = 1
    ) -> None:
        """Lone tokens, each a last path of its own, round the size up to `multiple_of`."""
        self.device = device
        self.paths: list[np.ndarray] = []  # for each sequence, where its tokens are in the tree
        self.added: list[int] = []
        previous = path = np.empty(0, np.int64)
        size = 0
        for sequence in sequences:
            shared = shared_length(previous, sequence)
            self.added.append(len(sequence) - shared)
            path = np.concatenate([path[:shared], np.arange(size, size + self.added[-1])])
            self.paths.append(path)
            previous, size = sequence, size + self.added[-1]
        fillers = np.arange(size, size + -size % multiple_of)
        self.paths += list(fillers[:, None])
        self.added += [1] * len(fillers)
        tokens, self._positions = np.zeros((2, size + len(fillers)), np.int64)
        for sequence, path in zip(sequences, self.paths, strict=False):
            tokens[path], self._positions[path] = sequence, np.arange(len(path))
        self.tokens, self.positions = upload(tokens, device), upload(self._positions, device)
        self._masks: dict[int | None, list[tuple[Tensor, Tensor]]] = {}

    def destination(self) -> tuple[None, None]:
        return None, None

    def __call__(self, q: Tensor, kv: Tensor, scores: AttentionRule) -> Tensor:
        if kernel_name(q.device, q.dtype, q.shape[2], scores.cap) == "masked":
            return self.masked(q, kv, scores)
        return self.varlen(q, kv, scores)

    def varlen(self, q: Tensor, kv: Tensor, scores: AttentionRule) -> Tensor:
        """One flash-attention call: each sequence's added tokens against its whole path.

        Attending to the prefix apart and merging by log-sum-exp would spare the gather, but torch
        drops the gradient of that output. Flash attention aligns a causal mask to the last key.
        """
        paths, *layout = self._segments
        k, v = _Gather.apply(kv, paths).chunk(2, dim=1)
        window = (-1 if scores.window is None else scores.window - 1, 0)
        return _varlen_kernel()(q, k, v, *layout, scores.scale, window_size=window)

    @cached_property
    def _segments(self) -> tuple[Tensor, Tensor, Tensor, int, int]:
        kept = [(added, path) for added, path in zip(self.added, self.paths, strict=True) if added]
        queries, keys = [added for added, _ in kept], [len(path) for _, path in kept]
        return (
            upload(np.concatenate([path for _, path in kept]), self.device),
            upload(np.cumsum([0, *queries], dtype=np.int32), self.device),
            upload(np.cumsum([0, *keys], dtype=np.int32), self.device),
            max(queries),
            max(keys),
        )

    def masked(self, q: Tensor, kv: Tensor, scores: AttentionRule) -> Tensor:
        """Blocks of queries, each against just the keys that some query in it sees."""
        if scores.window not in self._masks:
            self._masks[scores.window] = self._blocks(scores.window, q.dtype)
        blocks, outs = self._masks[scores.window], []
        # Where no fused kernel applies, each block's scores would be kept for the way back.
        lean = partial(checkpoint, _attend, use_reentrant=False, preserve_rng_state=False)
        attend = lean if q.requires_grad and (q.is_cuda or scores.cap) else _attend
        gathered = _Gather.apply(kv, torch.cat([keys for keys, _ in blocks]))
        for queries, block, (_, bias) in zip(
            q.split([len(bias) for _, bias in blocks]),
            gathered.split([len(keys) for keys, _ in blocks]),
            blocks,
            strict=True,
        ):
            k, v = block.transpose(0, 1)[:, None].chunk(2)  # [K, 1, keys, D]
            grouped = queries.unflatten(1, (len(k), -1)).movedim(0, 2)  # [K, G, rows, D]
            outs.append(attend(grouped, k, v, bias, scores).movedim(2, 0).flatten(1, 2))
        return torch.cat(outs)

    def _blocks(self, window: int | None, dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
        positions, size = self._positions, len(self._positions)
        ends = np.zeros(size, np.int64)  # a token's descendants fill the range from it to its end
        for path in self.paths:
            ends[path] = np.maximum(ends[path], path[-1] + 1)
        # Short blocks skip more hidden keys, but each copies its ancestors again.
        block = max(128 if self.device.type == "cpu" else 1024, max(map(len, self.paths)) // 8)
        blocks = []
        for start in range(0, size, block):
            rows = np.arange(start, min(start + block, size))[:, None]
            keys = np.flatnonzero(ends[: start + block] > start)
            visible = (keys <= rows) & (rows < ends[keys])
            if window is not None:
                visible &= positions[rows] - positions[keys] < window
            bias = torch.where(upload(visible, self.device), 0.0, -torch.inf).to(dtype)
            blocks.append((upload(keys, self.device), bias))
        return blocks


def kernel_name(device: torch.device, dtype: torch.dtype, head_size: int, cap: float | None) -> str:
    """Which attention kernel the learner uses."""
    flash = device.type == "cuda" and dtype == torch.bfloat16 and cap is None
    if not flash or head_size % 8 or head_size > 256:
        return "masked"
    return "flash-attn" if _has_flash_attn() else "torch varlen"


@cache
def _has_flash_attn() -> bool:
    """By distribution, since flash-attn-4 has a module of the same name and other functions."""
    return any(importlib.metadata.distributions(name="flash-attn"))


@cache
def _varlen_kernel() -> Callable[..., Tensor]:
    if _has_flash_attn():
        from flash_attn import flash_attn_varlen_func as flash

        return lambda *args, **kwargs: flash(
            *args[:-1],
            softmax_scale=args[-1],
            causal=True,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            **kwargs,
        )
    from torch.nn.attention.varlen import varlen_attn

    varlen: Any = varlen_attn
    if "enable_gqa" in inspect.signature(varlen).parameters:  # required from torch 2.12 on
        varlen = partial(varlen, enable_gqa=True)
    return lambda *args, **kwargs: varlen(*args[:-1], scale=args[-1], **kwargs)


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scores: AttentionRule) -> Tensor:
    if scores.cap is None:
        # Not `enable_gqa`: going backward, that shares only the KV heads out among the threads.
        k, v = (each.expand(-1, q.shape[1], -1, -1) for each in (k, v))
        return F.scaled_dot_product_attention(q, k, v, bias, scale=scores.scale)
    return (to_logits_torch(q @ k.mT, scores.scale, scores.cap) + bias).softmax(-1).to(v.dtype) @ v


class _Gather(torch.autograd.Function):
    """kv[index], with the gradient summed in fp32: a system prompt has thousands of copies."""

    @staticmethod
    def forward(ctx: Any, kv: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index, kv.shape
        return kv.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        return wide.new_zeros(ctx.shape).index_add_(0, ctx.index, wide).to(grad.dtype), None

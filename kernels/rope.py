"""Split a merged QKV projection, apply QK norm and RoPE, and write keys and values to their slots.

T tokens, Q query heads, K key-value heads, D head size.

    qkv    [T, Q + 2 K, D]
    turns  [T, 2, D] fp32  from each token's D / 2 angles: [cos, cos] and [-sin, sin]
    norm   [2, D]          RMSNorm weights for queries and for keys, or None
    cache  [slots, 2 K, D] keys, then values, in any strides; token t goes to slots[t]

Both versions return the queries [T, Q, D] and the cache. Without a cache they return this call's
keys and values [T, 2 K, D] instead, and are differentiable.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ngu.kernels.dispatch import by_device
from ngu.kernels.norm import inverse_rms

HEADS_PER_PROGRAM = 16


def to_turns(angles: Tensor) -> Tensor:
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos, -sin, sin], dim=1).view(len(angles), 2, -1)


def rope_torch(
    qkv: Tensor,
    kv_heads: int,
    turns: Tensor,
    norm: Tensor | None,
    eps: float,
    cache: Tensor | None = None,
    slots: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    heads = qkv.shape[1] - 2 * kv_heads
    qk, v = qkv.contiguous().split([heads + kv_heads, kv_heads], dim=1)
    if norm is not None:
        weight = torch.cat([norm[0].expand(heads, -1), norm[1].expand(kv_heads, -1)])
        qk = F.rms_norm(qk, qk.shape[-1:], eps=eps) * weight
    cos, sin = turns.chunk(2, dim=1)
    qk = (qk * cos).addcmul_(qk.roll(qk.shape[2] // 2, dims=2), sin)
    q, k = qk.to(qkv.dtype).split([heads, kv_heads], dim=1)
    kv = torch.cat([k, v], dim=1)
    if cache is None or slots is None:
        return q, kv
    return q, cache.index_copy_(0, slots, kv)


@triton.jit
def _rope(
    qkv: tl.tensor,
    turns: tl.tensor,
    norm: tl.tensor,
    q: tl.tensor,  # going backward, q and kv hold the gradients of the outputs
    kv: tl.tensor,
    slots: tl.tensor,
    qkv_grad: tl.tensor,  # None going forward
    norm_grads: tl.tensor,  # [programs, 2, D] fp32
    slot_stride: int,
    head_stride: int,
    eps: float,
    Q: tl.constexpr,
    K: tl.constexpr,
    D: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """One program computes a block of one token's heads, as their low and high halves."""
    HALF: tl.constexpr = D // 2
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    column = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (head < Q + 2 * K) & (column < HALF)
    is_query, turned = head < Q, head < Q + K

    source = (token * (Q + 2 * K) + head) * D + column
    slot = token if slots is None else tl.load(slots + token)
    to_q = q + (token * Q + head) * D + column
    to_kv = kv + slot * slot_stride + (head - Q).to(tl.int64) * head_stride + column
    in_q, in_kv = inside & is_query, inside & (head >= Q)
    turn = turns + token * 2 * D + HALF + column
    cos = tl.where(turned, tl.load(turn, column < HALF, 0.0), 1.0)
    sin = tl.where(turned, tl.load(turn + D, column < HALF, 0.0), 0.0)

    if qkv_grad is None or norm is not None:
        low = tl.load(qkv + source, inside, 0.0).to(tl.float32)
        high = tl.load(qkv + source + HALF, inside, 0.0).to(tl.float32)
    if norm is not None:
        inverse = tl.where(turned, inverse_rms(low * low + high * high, D, eps), 1.0)
        low, high = low * inverse, high * inverse
        weights = norm + tl.where(is_query, 0, D) + column
        low_weight = tl.load(weights, inside & turned, 1.0).to(tl.float32)
        high_weight = tl.load(weights + HALF, inside & turned, 1.0).to(tl.float32)

    if qkv_grad is None:
        if norm is not None:
            low, high = low * low_weight, high * high_weight
        low, high = low * cos - high * sin, high * cos + low * sin
        tl.store(to_q, low, in_q)
        tl.store(to_q + HALF, high, in_q)
        tl.store(to_kv, low, in_kv)
        tl.store(to_kv + HALF, high, in_kv)
    else:
        a = tl.load(to_q, in_q, 0.0).to(tl.float32) + tl.load(to_kv, in_kv, 0.0).to(tl.float32)
        b = tl.load(to_q + HALF, in_q, 0.0).to(tl.float32)
        b += tl.load(to_kv + HALF, in_kv, 0.0).to(tl.float32)
        low_grad, high_grad = a * cos + b * sin, b * cos - a * sin
        if norm is not None:
            sums = norm_grads + (token * tl.num_programs(1) + tl.program_id(1)) * 2 * D + column
            for kind in tl.static_range(2):
                mine = is_query if kind == 0 else turned & (head >= Q)
                low_sum = tl.sum(tl.where(mine, low_grad * low, 0.0), 0, keep_dims=True)
                high_sum = tl.sum(tl.where(mine, high_grad * high, 0.0), 0, keep_dims=True)
                tl.store(sums + kind * D, low_sum, column < HALF)
                tl.store(sums + kind * D + HALF, high_sum, column < HALF)
            low_grad, high_grad = low_grad * low_weight, high_grad * high_weight
            along = tl.sum(low_grad * low + high_grad * high, 1, keep_dims=True) / D
            along = tl.where(turned, along, 0.0)
            low_grad = inverse * (low_grad - low * along)
            high_grad = inverse * (high_grad - high * along)
        tl.store(qkv_grad + source, low_grad, inside)
        tl.store(qkv_grad + source + HALF, high_grad, inside)


def _launch(
    qkv: Tensor,
    turns: Tensor,
    norm: Tensor | None,
    eps: float,
    q: Tensor,
    kv: Tensor,
    slots: Tensor | None = None,
    qkv_grad: Tensor | None = None,
) -> Tensor | None:
    """Returns the norm weights' gradient, going backward through a norm."""
    tokens, all_heads, size = qkv.shape
    blocks = triton.cdiv(all_heads, HEADS_PER_PROGRAM)
    norm_grads = None
    if qkv_grad is not None and norm is not None:
        norm_grads = turns.new_empty(tokens * blocks, 2, size)
    _rope[tokens, blocks](
        *(qkv, turns, norm, q, kv, slots, qkv_grad, norm_grads, kv.stride(0), kv.stride(1), eps),
        *(q.shape[1], kv.shape[1] // 2, size, HEADS_PER_PROGRAM, triton.next_power_of_2(size // 2)),
        num_warps=2,
    )
    return None if norm_grads is None else norm_grads.sum(0)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, kv_heads: int, turns: Tensor, norm: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        q = torch.empty_like(qkv[:, 2 * kv_heads :])
        kv = torch.empty_like(qkv[:, : 2 * kv_heads])
        _launch(qkv, turns, norm, eps, q, kv)
        ctx.save_for_backward(None if norm is None else qkv, turns, norm)  # RoPE alone is linear
        ctx.eps, ctx.shape = eps, qkv.shape
        return q, kv

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor, kv_grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, turns, norm = ctx.saved_tensors
        grad = q_grad.new_empty(ctx.shape)
        grads = (q_grad.contiguous(), kv_grad.contiguous(), None, grad)
        norm_grad = _launch(grad if qkv is None else qkv, turns, norm, ctx.eps, *grads)
        return grad, None, None, norm_grad, None


def rope_triton(
    qkv: Tensor,
    kv_heads: int,
    turns: Tensor,
    norm: Tensor | None,
    eps: float,
    cache: Tensor | None = None,
    slots: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    qkv = qkv.contiguous()
    if cache is None:
        return _Rope.apply(qkv, kv_heads, turns, norm, eps)
    q = torch.empty_like(qkv[:, 2 * kv_heads :])
    _launch(qkv, turns, norm, eps, q, cache, slots)
    return q, cache


rope = by_device(rope_triton, rope_torch)

"""A residual connection followed by RMSNorm, on [T tokens, H hidden].

total = x + residual;    normed = weight * total / sqrt(mean(total^2) + eps)
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ngu.kernels.dispatch import by_device

BACKWARD_PROGRAMS = 528  # four for each SM of an H100; each sums its share of the weight gradient


@cache
def _scalar(value: float) -> Tensor:
    """On a few rows, turning a Python number into a tensor takes as long as the op itself."""
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def _unit(total: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Each row over its root mean square, and the inverse of that, in fp32."""
    wide = total.float()
    squares = (wide * wide).sum(1, keepdim=True)
    inverse = _scalar(eps).add(squares, alpha=1 / total.shape[1]).rsqrt_()
    return wide * inverse, inverse


def add_norm_torch(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Returns (normed, total)."""
    total = x.clone() if residual is None else x + residual
    return _unit(total, eps)[0].mul_(weight).to(x.dtype), total


def add_norm_backward_torch(
    total: Tensor, weight: Tensor, normed_grad: Tensor, total_grad: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of x, which is also the residual's, and of the weight."""
    unit, inverse = _unit(total, eps)
    both = unit * normed_grad
    along = both @ weight.float() / len(weight)
    across = unit.mul_(-along[:, None]).addcmul_(normed_grad, weight)
    return torch.addcmul(total_grad, across, inverse).to(total.dtype), both.sum(0)


@triton.jit
def inverse_rms(squares: tl.tensor, WIDTH: tl.constexpr, eps: float) -> tl.tensor:
    return tl.rsqrt(tl.sum(squares, -1, keep_dims=True) / WIDTH + eps)


@triton.jit
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    eps: float,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program computes one token."""
    column = tl.arange(0, BLOCK)
    inside = column < H
    at = tl.program_id(0).to(tl.int64) * H + column
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    scale = tl.load(weight + column, inside, 0.0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + at, inside, 0.0).to(tl.float32)
    stored = row.to(total.dtype.element_ty)
    tl.store(total + at, stored, inside)
    row = stored.to(tl.float32)  # normalise the rounded value, which is what backward sees
    tl.store(normed + at, row * inverse_rms(row * row, H, eps) * scale, inside)


@triton.jit(do_not_specialize=["tokens"])
def _add_norm_backward(
    total: tl.tensor,
    weight: tl.tensor,
    normed_grad: tl.tensor,
    total_grad: tl.tensor,
    x_grad: tl.tensor,
    weight_grads: tl.tensor,  # [programs, H] fp32
    tokens: int,
    eps: float,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program computes every num_programs-th token."""
    column = tl.arange(0, BLOCK)
    inside = column < H
    scale = tl.load(weight + column, inside, 0.0).to(tl.float32)
    scale_grad = tl.zeros([BLOCK], tl.float32)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        at = tl.cast(token, tl.int64) * H + column
        row = tl.load(total + at, inside, 0.0).to(tl.float32)
        grad = tl.load(normed_grad + at, inside, 0.0).to(tl.float32)
        through = tl.load(total_grad + at, inside, 0.0).to(tl.float32)
        inverse = inverse_rms(row * row, H, eps)
        unit = row * inverse
        scale_grad += grad * unit
        grad *= scale
        tl.store(x_grad + at, through + inverse * (grad - unit * tl.sum(grad * unit) / H), inside)
    tl.store(weight_grads + tl.program_id(0) * H + column, scale_grad, inside)


def _sizes(hidden: int) -> dict[str, int]:
    block = triton.next_power_of_2(hidden)
    return {"H": hidden, "BLOCK": block, "num_warps": min(max(block // 512, 4), 16)}


def add_norm_triton(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    normed, total = torch.empty_like(x), torch.empty_like(x)
    _add_norm[(len(x),)](x, residual, weight, normed, total, eps, **_sizes(len(weight)))
    return normed, total


def add_norm_backward_triton(
    total: Tensor, weight: Tensor, normed_grad: Tensor, total_grad: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    programs = min(len(total), BACKWARD_PROGRAMS)
    x_grad = torch.empty_like(total)
    weight_grads = total.new_empty(programs, len(weight), dtype=torch.float32)
    grads = (normed_grad.contiguous(), total_grad.contiguous(), x_grad, weight_grads)
    _add_norm_backward[(programs,)](total, weight, *grads, len(total), eps, **_sizes(len(weight)))
    return x_grad, weight_grads.sum(0)


_forward = by_device(add_norm_triton, add_norm_torch)
_backward = by_device(add_norm_backward_triton, add_norm_backward_torch)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        normed, total = _forward(x, residual, weight, eps)
        ctx.save_for_backward(total, weight)
        ctx.eps, ctx.has_residual = eps, residual is not None
        return normed, total

    @staticmethod
    def backward(ctx: Any, normed_grad: Tensor, total_grad: Tensor) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        x_grad, weight_grad = _backward(total, weight, normed_grad, total_grad, ctx.eps)
        return x_grad, x_grad if ctx.has_residual else None, weight_grad, None


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    return (_AddNorm.apply if torch.is_grad_enabled() else _forward)(x, residual, weight, eps)

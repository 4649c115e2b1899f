"""SwiGLU on a merged projection: silu(gate) * up, where gate_up is [T, 2 I]."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ngu.kernels.dispatch import by_device

BLOCK = 1024


def swiglu_torch(gate_up: Tensor, grad: Tensor | None = None) -> Tensor:
    """The result, or given its gradient, that of `gate_up`."""
    gate, up = gate_up.chunk(2, dim=-1)
    if grad is None:
        return F.silu(gate).mul_(up)
    gate_up_grad = torch.empty_like(gate_up)
    gate_grad, up_grad = gate_up_grad.chunk(2, dim=-1)
    torch.ops.aten.silu_backward(torch.mul(grad, up, out=gate_grad), gate, grad_input=gate_grad)
    torch.mul(F.silu(gate), grad, out=up_grad)
    return gate_up_grad


@triton.jit
def _swiglu(
    gate_up: tl.tensor,
    out: tl.tensor,  # the result, or going backward its gradient
    gate_up_grad: tl.tensor,  # None going forward
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program computes a block of one token's columns."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = row * 2 * WIDTH + column
    gate = tl.load(gate_up + at, inside).to(tl.float32)
    up = tl.load(gate_up + at + WIDTH, inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    if gate_up_grad is None:
        tl.store(out + row * WIDTH + column, gate * sigmoid * up, inside)
    else:
        grad = tl.load(out + row * WIDTH + column, inside).to(tl.float32)
        tl.store(gate_up_grad + at, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
        tl.store(gate_up_grad + at + WIDTH, grad * gate * sigmoid, inside)


def swiglu_triton(gate_up: Tensor, grad: Tensor | None = None) -> Tensor:
    gate_up, tokens, width = gate_up.contiguous(), len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width) if grad is None else grad.contiguous()
    gate_up_grad = None if grad is None else torch.empty_like(gate_up)
    _swiglu[tokens, triton.cdiv(width, BLOCK)](gate_up, out, gate_up_grad, width, BLOCK)
    return out if gate_up_grad is None else gate_up_grad


_either_way = by_device(swiglu_triton, swiglu_torch)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return _either_way(gate_up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _either_way(ctx.saved_tensors[0], grad)


def swiglu(gate_up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate_up) if gate_up.requires_grad else _either_way(gate_up)

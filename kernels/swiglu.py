"""SwiGLU on a merged projection: silu(gate) * up, where gate_up is [T, 2 I]."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ngu.kernels.dispatch import by_device, lean

BLOCK = 1024


def swiglu_torch(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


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


def _launch(gate_up: Tensor, out: Tensor, gate_up_grad: Tensor | None) -> None:
    tokens, width = out.shape
    _swiglu[tokens, triton.cdiv(width, BLOCK)](gate_up, out, gate_up_grad, width, BLOCK)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        _launch(gate_up, out, None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        gate_up_grad = torch.empty_like(gate_up)
        _launch(gate_up, grad.contiguous(), gate_up_grad)
        return gate_up_grad


def swiglu_triton(gate_up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate_up.contiguous())


swiglu = by_device(swiglu_triton, lean(swiglu_torch))

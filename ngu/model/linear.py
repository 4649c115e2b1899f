"""The fast path's layers with weights: merged projections, their LoRA adapters, and the embedding.

They take over the parameters of a transformers or peft model, which can thus still save them.
"""

from collections.abc import Sequence
from itertools import accumulate as running_total
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ngu.kernels.matmul import accumulate, project
from ngu.model.base import gradient_of, point_at

Target = tuple[slice, float]  # the outputs that an adapter adds to, and its scale


class Linear(nn.Module):
    """One or more linear layers that read the same input, as one product."""

    def __init__(self, *parts: Any) -> None:
        super().__init__()
        self.weight = merge(*(part.weight for part in parts))
        self.bias = None if parts[0].bias is None else merge(*(part.bias for part in parts))
        self.adapters = nn.ParameterList()  # A, then B, for each target
        self.targets: list[Target] = []
        self.adapting = True
        for part, end in zip(parts, running_total(p.out_features for p in parts), strict=True):
            if hasattr(part, "lora_A"):
                self.adapters.extend([part.lora_A.default.weight, part.lora_B.default.weight])
                self.targets.append((slice(end - part.out_features, end), part.scaling["default"]))

    def forward(self, x: Tensor) -> Tensor:
        if self.targets and self.adapting:
            # peft makes them in fp32, and they stay so until training starts.
            matrices = [matrix.to(x.dtype) for matrix in self.adapters.parameters()]
            return _Adapt.apply(x, self.weight, self.bias, self.targets, *matrices)
        op = _Project.apply if _adds_up(self.weight) else project
        return op(x, self.weight, self.bias)


def merge(*parts: Tensor) -> nn.Parameter:
    """Join parameters along their rows, and make each a view of the result."""
    merged = nn.Parameter(torch.cat([part.data for part in parts]), parts[0].requires_grad)
    vars(merged)["parts"] = parts
    point_at(merged, merged.data)
    return merged


def embed(tokens: Tensor, weight: Tensor) -> Tensor:
    return (_Embed.apply if _adds_up(weight) else F.embedding)(tokens, weight)


def _adds_up(weight: Tensor) -> bool:
    """Whether to add its gradient straight to an fp32 total, as `_Project` and `_Embed` do.

    Autograd would first write it out in full, once for each micro-batch. FSDP needs just that.
    """
    return torch.is_grad_enabled() and gradient_of(weight) is not None


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight
        return project(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        total = gradient_of(ctx.weight)
        assert total is not None
        accumulate(total, grad.T, *ctx.saved_tensors)
        return project(grad, ctx.weight.T), None, grad.sum(0) if ctx.needs_input_grad[2] else None


class _Adapt(torch.autograd.Function):
    """A frozen layer plus scale * x A' B' for each target, added in place both ways.

    Merging B A into the weight would be quicker still, but bf16 would round small updates away.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Sequence[Target],
        *matrices: Tensor,
    ) -> Tensor:
        out, lows = project(x, weight, bias), [x @ a.T for a in matrices[::2]]
        for (outputs, scale), low, b in zip(targets, lows, matrices[1::2], strict=True):
            out[:, outputs].addmm_(low, b.T, alpha=scale)
        ctx.save_for_backward(x, weight, *lows, *matrices)
        ctx.targets = targets
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *saved = ctx.saved_tensors
        lows, matrices = saved[: len(ctx.targets)], saved[len(ctx.targets) :]
        x_grad, grads = project(grad, weight.T), []
        for (outputs, scale), low, a, b in zip(
            ctx.targets, lows, matrices[::2], matrices[1::2], strict=True
        ):
            low_grad = scale * (grad[:, outputs] @ b)
            x_grad.addmm_(low_grad, a)
            grads += [low_grad.T @ x, scale * (grad[:, outputs].T @ low)]
        return x_grad, None, None, None, *grads


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> Tensor:
        ctx.tokens, ctx.weight = tokens, weight
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        total = gradient_of(ctx.weight)
        assert total is not None
        total.index_add_(0, ctx.tokens, grad.to(total.dtype))
        return None, None

"""Mixed precision: fp32 master weights, gradients and AdamW behind a model in any dtype."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor

from ngu.model.base import Model, gradient_of

ALIGNMENT = 64  # elements; BLAS libraries are faster on aligned outputs


class Weights:
    """Takes a model whose trained parameters are fp32, keeps those, and casts the model's own."""

    def __init__(self, model: Model, dtype: torch.dtype, lr: float) -> None:
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.parameters: list[Tensor] = list(trained.values())
        self.masters = {name: parameter.data for name, parameter in trained.items()}
        self.is_cast = dtype != torch.float32

        sizes = [-(-p.numel() // ALIGNMENT) * ALIGNMENT for p in self.parameters]
        self.gradient = self.parameters[0].new_zeros(sum(sizes))  # flat; scratch between steps
        starts = accumulate(sizes, initial=0)
        for parameter, master, start in zip(self.parameters, self.masters.values(), starts):  # noqa: B905
            master.grad = self.gradient[start : start + master.numel()].view_as(master)
            parameter.data = master.to(dtype)
            vars(parameter)["fp32_grad"] = master.grad
            parameter.register_post_accumulate_grad_hook(_collect)

        self.optimizer = torch.optim.AdamW(self.masters.values(), lr, weight_decay=0, fused=True)
        for master in self.masters.values():  # now, so that what memory is left can be shared out
            self.optimizer.state[master] = {
                "step": master.new_zeros(()),
                "exp_avg": torch.zeros_like(master),
                "exp_avg_sq": torch.zeros_like(master),
            }

    @torch.no_grad()
    def step(self, max_norm: float) -> float:
        """Apply the gradient, unless it is not finite. Returns its norm before clipping."""
        masters = list(self.masters.values())
        norm = torch.nn.utils.get_total_norm([m.grad for m in masters if m.grad is not None])
        if math.isfinite(value := norm.item()):
            # The fused optimiser divides by this as it reads, which saves a pass for clipping.
            vars(self.optimizer)["grad_scale"] = (norm / max_norm).clamp(min=1)
            self.optimizer.step()
            if self.is_cast:
                torch._foreach_copy_(self.parameters, masters)  # in place: CUDA graphs stay valid
        return value

    def optimizer_tensors(self) -> dict[str, Tensor]:
        """AdamW's live state, by name."""
        return {
            f"{name}.{kind}": tensor
            for name, master in self.masters.items()
            for kind, tensor in self.optimizer.state[master].items()
        }

    @contextmanager
    def in_full_precision(self) -> Iterator[None]:
        """Put the master weights into the model for a while, to save it."""
        cast = [parameter.data for parameter in self.parameters]
        for parameter, master in zip(self.parameters, self.masters.values(), strict=True):
            parameter.data = master
        try:
            yield
        finally:
            for parameter, data in zip(self.parameters, cast, strict=True):
                parameter.data = data


def _collect(parameter: Tensor) -> None:
    total = gradient_of(parameter)
    if total is not None and parameter.grad is not None:
        total += parameter.grad
    parameter.grad = None

"""Mixed precision: fp32 master weights, gradients and AdamW behind a model in any dtype."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ngu.model.base import Model, gradient_of, point_at

ALIGNMENT = 64  # elements; BLAS libraries are faster on aligned outputs


class Weights:
    """Takes a model whose trained parameters are fp32, keeps those, and casts the model's own."""

    rank, ranks = 0, 1
    transient_bytes = 0  # what a step needs beside activations and logits

    def __init__(self, model: Model, dtype: torch.dtype, lr: float) -> None:
        self.whole = model  # the policy in `dtype`, up to date after each step
        self.parameters = list(trained(model).values())
        self.is_cast = dtype != torch.float32
        self._optimize({name: p.data for name, p in trained(model).items()}, lr)
        for parameter, master in zip(self.parameters, self.masters.values(), strict=True):
            point_at(parameter, master.to(dtype))
            vars(parameter)["fp32_grad"] = master.grad
            parameter.register_post_accumulate_grad_hook(_collect)

    def _optimize(self, masters: dict[str, Tensor], lr: float) -> None:
        """Allocates everything now, so that what memory is left can be shared out."""
        self.masters, tensors = masters, list(masters.values())
        sizes = [-(-master.numel() // ALIGNMENT) * ALIGNMENT for master in tensors]
        self.gradient = tensors[0].new_zeros(sum(sizes))  # flat; scratch between steps
        self.optimizer = torch.optim.AdamW(tensors, lr, weight_decay=0, fused=True)
        for master, span in zip(tensors, self.gradient.split(sizes), strict=True):
            master.grad = span[: master.numel()].view_as(master)
            self.optimizer.state[master] = {
                "step": master.new_zeros(()),
                "exp_avg": torch.zeros_like(master),
                "exp_avg_sq": torch.zeros_like(master),
            }

    @torch.no_grad()
    def step(self, max_norm: float) -> float:
        """Apply the gradient, unless it is not finite. Returns its norm before clipping."""
        grads = [master.grad for master in self.masters.values() if master.grad is not None]
        norm = self.sum_over_ranks(torch.nn.utils.get_total_norm(grads).square()).sqrt()
        if math.isfinite(value := norm.item()):
            # The fused optimiser divides by this as it reads, which saves a pass for clipping.
            vars(self.optimizer)["grad_scale"] = (norm / max_norm).clamp(min=1)
            self.optimizer.step()
            self._refresh()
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
        """Put the master weights into `whole` for a while, to save it."""
        cast = [parameter.data for parameter in self.parameters]
        try:
            for parameter, master in zip(self.parameters, self._whole_masters(), strict=True):
                point_at(parameter, master)
            yield
        finally:
            for parameter, data in zip(self.parameters, cast, strict=True):
                point_at(parameter, data)

    # `ShardedWeights` differs in these.

    def sum_over_ranks(self, tensor: Tensor) -> Tensor:
        return tensor

    def first_row(self, name: str) -> int:
        """Where this rank's rows of a master start."""
        return 0

    def _whole_masters(self) -> Iterator[Tensor]:
        """On the host, since transformers copies merged weights again as it saves them."""
        return (master.cpu() for master in self.masters.values())

    def _refresh(self) -> None:
        if self.is_cast:  # in place, so that CUDA graphs stay valid
            torch._foreach_copy_(self.parameters, list(self.masters.values()))


def trained(model: Model) -> dict[str, Tensor]:
    names = model.stored_names
    return {names.get(name, name): p for name, p in model.named_parameters() if p.requires_grad}


def _collect(parameter: Tensor) -> None:
    total = gradient_of(parameter)
    if total is not None and parameter.grad is not None:
        total += parameter.grad
    parameter.grad = None

"""Choose between a Triton kernel and its PyTorch twin."""

from collections.abc import Callable
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

from torch import Tensor
from torch.utils.checkpoint import checkpoint

P = ParamSpec("P")
R = TypeVar("R")
Op = Callable[Concatenate[Tensor, P], R]


def runs_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda


def lean(twin: Op[P, R]) -> Op[P, R]:
    """Keep only a twin's inputs for the way back, as its kernel does."""

    def op(first: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if not first.requires_grad:
            return twin(first, *args, **kwargs)
        return checkpoint(
            partial(twin, **kwargs), first, *args, use_reentrant=False, preserve_rng_state=False
        )

    return op


def by_device(kernel: Op[P, R], twin: Op[P, R]) -> Op[P, R]:
    """An op that runs `kernel` when its first argument is on a GPU, and `twin` otherwise."""

    def op(first: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return (kernel if runs_triton(first) else twin)(first, *args, **kwargs)

    return op

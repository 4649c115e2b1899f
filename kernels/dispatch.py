"""Choose between a Triton kernel and its PyTorch twin."""

from collections.abc import Callable
from typing import Concatenate

from torch import Tensor

type Op[**P, R] = Callable[Concatenate[Tensor, P], R]


def runs_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda


def by_device[**P, R](kernel: Op[P, R], twin: Op[P, R]) -> Op[P, R]:
    """An op that runs `kernel` when its first argument is on a GPU, and `twin` otherwise."""

    def op(first: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return (kernel if runs_triton(first) else twin)(first, *args, **kwargs)

    return op

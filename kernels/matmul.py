"""The two matrix products that need more than `@`. Both are left to the BLAS library."""

import torch
import torch.nn.functional as F
from torch import Tensor

FEW_ROWS = 256


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, in whichever strides are fastest."""
    if x.is_cuda or len(x) > FEW_ROWS:
        return F.linear(x, weight, bias)
    # CPU libraries repack the right-hand operand on every call, so make that the small one.
    return (weight @ x.T if bias is None else torch.addmm(bias[:, None], weight, x.T)).T


def accumulate(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b, where `total` is fp32 even if a and b are not: bf16 sums bias gradients."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif a.is_cuda:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total += a @ b

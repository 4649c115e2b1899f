"""The two matrix products that need more than `@`. Both are left to the BLAS library."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ngu.kernels.dispatch import by_device

ROW_BLOCK = 16


def _project_on_cpu(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, transposed in memory."""
    # CPU libraries repack the right-hand operand on every call, so make that the small one. They
    # are slow on its ragged edge: 63 rows take 40% longer than 64.
    rows = len(x)
    if ragged := -rows % (ROW_BLOCK if rows > 8 else 4):
        x = F.pad(x, (0, 0, 0, ragged))
    return (weight @ x.T if bias is None else torch.addmm(bias[:, None], weight, x.T)).T[:rows]


project = by_device(F.linear, _project_on_cpu)


def accumulate(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b, where `total` is fp32 even if a and b are not: bf16 sums bias gradients."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif a.is_cuda:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total += a @ b

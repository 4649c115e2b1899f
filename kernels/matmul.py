"""The two matrix products that need more than `@`. Both are left to the BLAS library."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ngu.kernels.dispatch import by_device

ROW_BLOCK = 16
FEW_ROWS = 8
ONEDNN_ROWS, ONEDNN_OUTPUTS = range(5, 49), 1024  # with fewer outputs it leaves a thread idle
STRIP, STRIP_ROWS = 16, range(1, 32)
AVX512, AVX512_FLIP_ROWS = torch.backends.cpu.get_cpu_capability() == "AVX512", 128
SUMMED_ROWS = 1024  # at a time, so that a product is added up while it is in the processor's cache


def _project_on_cpu(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, which may be transposed in memory."""
    if weight.dtype != torch.float32:
        return F.linear(x, weight, bias)
    if not AVX512 or len(x) <= FEW_ROWS or torch.is_grad_enabled():
        out = _weight_first(x, weight)
    # On AMD's processors with AVX-512, oneDNN is twice as fast as MKL.
    elif len(x) <= AVX512_FLIP_ROWS and weight.is_contiguous():
        out = _onednn(weight, x.contiguous()).T
    else:
        out = _onednn(x, weight)
    return out if bias is None else out + bias


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.T, with no gradient."""
    return torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")


def _weight_first(x: Tensor, weight: Tensor) -> Tensor:
    """(weight @ x.T).T

    CPU libraries repack the right-hand operand on every call, so that is the small one here. MKL
    copies the weight too, which for a few rows takes as long as the arithmetic. oneDNN does not,
    and nor does MKL if it gets the weight as a batch of narrow strips.
    """
    rows, (outputs, inputs) = x.shape[0], weight.shape
    plain = weight.is_contiguous() and not torch.is_grad_enabled()
    onednn = plain and rows in ONEDNN_ROWS and outputs >= ONEDNN_OUTPUTS
    if plain and not onednn and rows in STRIP_ROWS and not outputs % STRIP:
        strips = weight.view(-1, STRIP, inputs).mT
        out = torch.bmm(x.contiguous().expand(len(strips), -1, -1), strips)
        return out.transpose(0, 1).reshape(rows, outputs)
    # Both are slow on a ragged edge: 63 rows take 40% longer than 64.
    if ragged := -rows % (FEW_ROWS if onednn else ROW_BLOCK if rows > FEW_ROWS else 4):
        x = F.pad(x.T, (0, ragged)).T
    if onednn:
        out = _onednn(weight, x.T.contiguous().T)
    else:  # MKL's path for a few rows is three times as fast if each is contiguous
        out = weight @ (x.contiguous() if rows <= FEW_ROWS else x).T
    return out.T[:rows] if ragged else out.T


project = by_device(F.linear, _project_on_cpu)


def accumulate(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b, where `total` is fp32 even if a and b are not: bf16 sums bias gradients."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif a.is_cuda:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        for sums, rows in zip(total.split(SUMMED_ROWS), a.split(SUMMED_ROWS), strict=True):
            sums += rows @ b

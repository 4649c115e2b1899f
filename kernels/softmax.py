"""What the loss, sampling and attention share: how a raw score becomes a logit.

logit = scale * raw,  or with a soft cap,  cap * tanh(scale * raw / cap)
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


def to_logits_torch(raw: Tensor, scale: float, cap: float | None) -> Tensor:
    logits = raw.to(torch.promote_types(raw.dtype, torch.float32))
    if scale != 1:
        logits = logits * scale
    return logits if cap is None else cap * torch.tanh(logits / cap)


def exponentiate_(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrite logits with a multiple of their softmax. Returns the log-sum-exp and that multiple.

    Over the last dimension, which it keeps. torch's own are ten times slower on transposed logits.
    """
    top = torch.amax(logits, -1, keepdim=True, out=torch.empty_like(logits[..., :1]))
    top.clamp_(min=-1e30)  # finite, if all are masked
    mass = torch.sum(logits.sub_(top).exp_(), -1, keepdim=True, out=torch.empty_like(top))
    return top + mass.log(), mass


@triton.jit
def to_logits(raw: tl.tensor, scale: float, cap: tl.constexpr) -> tl.tensor:
    logits = raw.to(tl.float32) * scale
    if cap is not None:
        logits = cap * (2 * tl.sigmoid(2 * logits / cap) - 1)
    return logits

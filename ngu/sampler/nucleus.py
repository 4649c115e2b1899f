"""Top-p, for evaluations. In training it would bias the importance weights."""

import torch
from torch import Tensor

from ngu.kernels.softmax import to_logits_torch

ROWS = 64  # at a time, to bound the copies
HALVINGS = 24
REACH = 32.0  # a token this far below the best logit has no weight in an fp32 sum


def nucleus(raw: Tensor, scale: float, cap: float | None, top_p: float) -> Tensor:
    """raw [B, V] -> logits that are -inf outside the likeliest tokens which together hold top_p.

    It bisects for the lowest logit to keep, which needs no sort and fits in a CUDA graph.
    """
    kept = torch.empty(raw.shape, device=raw.device)
    for rows, out in zip(raw.split(ROWS), kept.split(ROWS), strict=True):
        logits = to_logits_torch(rows, scale, cap).contiguous()
        logits = logits - logits.amax(1, keepdim=True)
        chances = logits.softmax(1)
        floor = torch.full_like(logits[:, :1], -REACH)
        for halving in range(1, HALVINGS + 1):
            higher = floor + REACH / 2**halving
            held = torch.where(logits >= higher, chances, 0).sum(1, keepdim=True)
            floor = torch.where(held >= top_p, higher, floor)
        out.copy_(logits.masked_fill_(logits < floor, -torch.inf))
    return kept

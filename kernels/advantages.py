"""Advantages of groups of any size, spread over their packed response tokens in one launch.

G groups, S samples, T response tokens. `ngu.chain.advantages` states the formulas.

    rewards        [S] fp64, group after group
    group_offsets  [G + 1], into the samples
    baselines      [G] fp64
    modes          [G], places in MODES
    token_spans    [S, 2], where each sample's tokens start and end; together they tile [0, T)
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ngu import chain
from ngu.kernels.dispatch import by_device

MODES: tuple[chain.Mode, ...] = ("no_rescale", "anchored", "downsample")
EPS = tl.constexpr(chain.EPS)


def token_advantages_torch(
    rewards: Tensor,
    group_offsets: Tensor,
    baselines: Tensor,
    modes: Tensor,
    token_spans: Tensor,
    tokens: int,
    scale: float,
    cap: float | None,
) -> Tensor:
    """Returns scale * advantage for each token, [T] fp32."""
    groups = rewards.split(group_offsets.diff().tolist())
    values = [
        scale * value
        for group, baseline, mode in zip(groups, baselines.tolist(), modes.tolist(), strict=True)
        for value in chain.advantages(group.tolist(), baseline, MODES[mode], cap)
    ]
    order = token_spans[:, 0].argsort()
    per_sample = torch.tensor(values, dtype=torch.float32, device=rewards.device)[order]
    return per_sample.repeat_interleave(token_spans[order].diff()[:, 0], output_size=tokens)


@triton.jit
def _advantages(
    rewards: tl.tensor,
    group_offsets: tl.tensor,
    baselines: tl.tensor,
    modes: tl.tensor,
    token_spans: tl.tensor,
    out: tl.tensor,
    scale: float,
    cap: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The programs of one group each reduce all its rewards, and share out its samples."""
    group = tl.program_id(0)
    start, end = tl.load(group_offsets + group), tl.load(group_offsets + group + 1)
    baseline, mode = tl.load(baselines + group), tl.load(modes + group)
    lane = tl.arange(0, BLOCK)

    high = tl.load(rewards + start)
    low = high
    total = tl.zeros([], tl.float64)
    for first in range(start, end, BLOCK):
        inside = first + lane < end
        block = tl.load(rewards + first + lane, inside, 0.0)
        total += tl.sum(block)
        high = tl.maximum(high, tl.max(tl.where(inside, block, high)))
        low = tl.minimum(low, tl.min(tl.where(inside, block, low)))
    least_positive = high - tl.full([], EPS, tl.float64)
    negatives = 0
    for first in range(start, end, BLOCK):
        block = tl.load(rewards + first + lane, first + lane < end, float("inf"))
        negatives += tl.sum((block < least_positive).to(tl.int32))

    # Every mode is  factor * (reward - centre - shift),  with the shift for negatives only.
    mean = total / (end - start)
    centre = tl.where(mode == 0, baseline, tl.where(mode == 1, tl.minimum(baseline, mean), mean))
    shift = tl.where(mode == 1, (end - start) * (mean - centre) / tl.maximum(negatives, 1), 0.0)
    factor = scale / tl.where((mode == 2) & (baseline > EPS), baseline, 1.0)
    if cap is not None:
        largest = tl.maximum(high - centre, centre + shift - low)
        factor *= tl.where(mode == 1, cap / tl.maximum(largest, cap), 1.0)

    for sample in range(start + tl.program_id(1), end, tl.num_programs(1)):
        reward = tl.load(rewards + sample)
        value = factor * (reward - centre - tl.where(reward < least_positive, shift, 0.0))
        stop = tl.load(token_spans + 2 * sample + 1)
        for first in range(tl.load(token_spans + 2 * sample), stop, BLOCK):
            tl.store(out + first + lane, value.to(tl.float32), first + lane < stop)


def token_advantages_triton(
    rewards: Tensor,
    group_offsets: Tensor,
    baselines: Tensor,
    modes: Tensor,
    token_spans: Tensor,
    tokens: int,
    scale: float,
    cap: float | None,
) -> Tensor:
    out = rewards.new_empty(tokens, dtype=torch.float32)
    _advantages[len(modes), 4](
        rewards, group_offsets, baselines, modes, token_spans, out, scale, cap, BLOCK=256
    )
    return out


token_advantages = by_device(token_advantages_triton, token_advantages_torch)

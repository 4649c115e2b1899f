"""Anchored advantages for each token, beside the same thing in vectorised PyTorch."""

import torch

from bench.cases import assert_near, sizes
from ngu.kernels.advantages import MODES, token_advantages


@sizes("groups, length", tiny=(2, 3), cpu=[(16, 24), (512, 500)], gpu=[(16, 200), (512, 2000)])
def test_advantages(compare, target, groups, length):
    device = target[0]
    counts = 4 * torch.randint(1, 6, (groups,), device=device)
    offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    rewards = (torch.rand(int(offsets[-1]), device=device) < 0.2).double()
    rewards[offsets[:-1]], rewards[offsets[:-1] + 1] = 1, 0
    baselines = torch.full((groups,), 0.04, dtype=torch.float64, device=device)
    modes = torch.full_like(counts, MODES.index("anchored"))
    lengths = torch.randint(1, 2 * length, rewards.shape, device=device)
    spans, tokens = (
        torch.stack([lengths.cumsum(0) - lengths, lengths.cumsum(0)], 1),
        int(lengths.sum()),
    )

    def ours():
        return token_advantages(rewards, offsets, baselines, modes, spans, tokens, 10.0, None)

    def pytorch():
        def per_group(values, how):
            return torch.segment_reduce(values, how, offsets=offsets, unsafe=True)[owner]

        owner = torch.repeat_interleave(counts, output_size=len(rewards))
        mean, negative = per_group(rewards, "mean"), rewards < per_group(rewards, "max") - 1e-6
        anchor = torch.minimum(baselines[owner], mean)
        values = (
            rewards - anchor - negative * (mean - anchor) / per_group(negative.double(), "mean")
        )
        return (10 * values).float().repeat_interleave(lengths, output_size=tokens)

    assert_near(ours(), pytorch(), 1e-6)
    compare(ours, {"pytorch": pytorch}, moved=4 * tokens)

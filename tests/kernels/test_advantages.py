import json
import random
from itertools import accumulate
from pathlib import Path

import pytest
import torch

from ngu.chain import advantages
from ngu.kernels.advantages import MODES, token_advantages

CASES = json.loads((Path(__file__).parents[1] / "cases/groups.json").read_text())


def per_sample(device, groups, cap, lengths):
    """`groups` holds (rewards, baseline, mode). Samples are packed in a shuffled order."""
    spans, end = [None] * len(lengths), 0
    for sample in random.Random(0).sample(range(len(lengths)), len(lengths)):
        spans[sample], end = (end, end + lengths[sample]), end + lengths[sample]
    out = token_advantages(
        torch.tensor([r for g in groups for r in g[0]], dtype=torch.float64, device=device),
        torch.tensor([0, *accumulate(len(g[0]) for g in groups)], device=device),
        torch.tensor([g[1] for g in groups], dtype=torch.float64, device=device),
        torch.tensor([MODES.index(g[2]) for g in groups], device=device),
        torch.tensor(spans, device=device),
        *(end, 10.0, cap),
    )
    values = [set(out[start:stop].tolist()) for start, stop in spans]
    assert all(len(value) == 1 for value in values)
    return [value.pop() / 10 for value in values]


def test_golden_cases(kernels):
    for case in (case for case in CASES if case["expected"]["kept"]):
        expected, rounds = case["expected"], [r["rewards"] for r in case["rounds"]]
        rewards = [rounds[i // case["K"]][i % case["K"]] for i in expected["kept"]]
        mode = case["mode"] if sum(None not in r for r in rounds) > 1 else "no_rescale"
        group = (rewards, expected["baseline"], mode)
        values = per_sample(kernels, [group], case["cap"], [2] * len(rewards))
        assert values == pytest.approx(expected["advantages"], rel=1e-6, abs=1e-7), case["name"]


@pytest.mark.parametrize("cap", [None, 0.4])
def test_groups_of_very_uneven_sizes_and_lengths(kernels, cap):
    rng = random.Random(1)
    groups = [([0.35] * 8, 0.35, "anchored"), ([0.7], 0.2, "no_rescale")]
    for size in (2, 3, 16, 257):
        for mode in MODES if size < 100 else ["anchored"]:
            rewards = [1.0, 0.0, *(rng.choice([-1, 0, 1, rng.random()]) for _ in range(size - 2))]
            groups.append((rewards, rng.uniform(-0.3, 0.9), mode))
    expected = [value for group in groups for value in advantages(*group, cap)]
    lengths = [700, 256, *(rng.randint(1, 5) for _ in expected[2:])]
    assert per_sample(kernels, groups, cap, lengths) == pytest.approx(expected, rel=1e-6, abs=1e-7)

import pytest
import torch

from ngu.kernels.sample import sample, sample_torch, sample_triton
from tests.kernels.compare import DTYPES


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (1.7, 3.0)])
@pytest.mark.parametrize("vocabulary", [1, 255, 257, 4097, 49152])
def test_kernel_draws_the_twins_token_with_its_logp(device, dtype, vocabulary, scale, cap):
    raw = (3 * torch.randn(5, vocabulary)).to(device, dtype)
    keys = torch.randint(2**62, (5,), device=device)
    logits = raw.double() * scale
    logps = (logits if cap is None else cap * torch.tanh(logits / cap)).log_softmax(1)
    tokens = sample_torch(raw, keys, scale, cap)[0]
    for op in (sample_torch, sample_triton):
        drawn, logp = op(raw, keys, scale, cap)
        assert drawn.tolist() == tokens.tolist()
        assert logp.tolist() == pytest.approx(logps[range(5), tokens].tolist(), abs=1e-5)


def test_draws_follow_the_softmax_across_blocks_for_consecutive_keys(device):
    logits = torch.randn(600, device=device)
    tokens, _ = sample(logits.expand(60_000, -1), torch.arange(60_000, device=device), 1.0, None)
    expected = 60_000 * logits.softmax(0)
    chi_squared = ((tokens.bincount(minlength=600) - expected) ** 2 / expected).sum()
    assert 460 < chi_squared < 740  # 599, give or take four standard deviations
    assert abs(torch.corrcoef(torch.stack([tokens[1:], tokens[:-1]]).float())[0, 1]) < 0.02


def test_a_rows_draw_depends_only_on_its_own_key(kernels):
    raw, keys = torch.zeros(6, 999, device=kernels), torch.arange(6, device=kernels)
    tokens = sample(raw, keys, 1.0, None)[0]
    assert sample(raw[:2], keys[[4, 1]], 1.0, None)[0].tolist() == tokens[[4, 1]].tolist()
    assert len(set(tokens.tolist())) == 6


def test_pitfall_05_temperature_divides_logits(kernels):
    raw = torch.tensor([[2.0, 1.0, 0.0]] * 8, device=kernels)
    tokens, logps = sample(raw, torch.arange(8, device=kernels), 1 / 0.5, None)
    assert logps[tokens == 0][0].item() == pytest.approx(-0.1429, abs=1e-4)

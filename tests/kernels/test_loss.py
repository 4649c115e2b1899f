import pytest
import torch

from ngu.kernels.loss import Head, Objective, chunk_loss, head_loss
from tests.kernels.compare import DTYPES, assert_near


def ppo_loss(logp, objective):
    """The method's loss as it is written, ratio and clip included."""
    old, advantage = logp.detach(), objective.advantages
    ratio = (logp - old).exp()
    weight = (old - objective.sampler_logp).clamp(-10, 10).exp().clamp(max=2)
    losses = -weight * torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)
    if objective.reference_logp is not None:
        drift = (logp - objective.reference_logp).clamp(-40, 40)
        losses = losses + objective.kl * ((-drift).exp() - 1 + drift)
    return losses.sum() / objective.batch_tokens


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("extras", [False, True], ids=["plain", "bias-cap-kl"])
@pytest.mark.parametrize(("tokens", "vocabulary"), [(1, 3), (11, 257), (7, 16385)])
def test_values_and_gradients(kernels, dtype, tokens, vocabulary, extras):
    shapes = (tokens, 16), (vocabulary, 16), (vocabulary,)
    hidden, weight, bias = ((0.5 * torch.randn(s)).to(kernels, dtype) for s in shapes)
    targets = torch.randint(vocabulary, (tokens,), device=kernels)
    targets[0] = vocabulary - 1
    wide = [x.double().requires_grad_() for x in (hidden, weight, bias)]
    logits = wide[0] @ wide[1].T
    if extras:
        logits = 2.0 * torch.tanh((logits + wide[2]) * 0.8 / 2.0)
    logp = (logits / 0.7).log_softmax(1)[range(tokens), targets]

    noise = torch.randn(3, tokens, device=kernels)
    near = logp.detach().float() + noise[1:]
    objective = Objective(noise[0], near[0], near[1] if extras else None, 0.3, 29)
    ppo_loss(logp, objective).backward()

    head = (Head(weight, bias, 0.8, 2.0) if extras else Head(weight)).at(0.7)
    assert_near(head_loss(hidden, head, targets, 4), logp.detach(), dtype)
    totals = [torch.zeros(s, device=kernels) for s in shapes[1 : 2 + extras]]
    assert_near(head_loss(hidden, head, targets, 4, objective, *totals), logp.detach(), dtype)
    for ours, leaf in zip([hidden, *totals], wide, strict=False):
        assert_near(ours, leaf.grad, dtype)


def test_pitfall_05_temperature_divides_logits(kernels):
    head = Head(torch.tensor([[2.0], [1.0], [0.0]], device=kernels)).at(0.5)
    logp = head_loss(torch.ones(1, 1, device=kernels), head, torch.tensor([0], device=kernels), 8)
    assert logp.item() == pytest.approx(-0.1429, abs=1e-4)


@pytest.mark.parametrize("log_ratio", [200.0, -200.0])
def test_pitfall_17_huge_log_ratios_leave_gradients_finite(kernels, log_ratio):
    """Tokens are never masked here, so the nearest case is one with no advantage."""
    raw, targets = torch.randn(2, 9, device=kernels), torch.tensor([1, 2], device=kernels)
    far = raw.log_softmax(1)[range(2), targets] - log_ratio
    advantages = torch.tensor([0.0, 1.0], device=kernels)
    chunk_loss(raw, targets, Head(raw), Objective(advantages, far, far, 0.1, 2))
    assert not raw[0].any()
    assert 0 < raw[1].abs().max() <= 1


@pytest.mark.gpu
def test_pitfall_15_offsets_past_two_to_the_31():
    raw = torch.randn(14_336, 151_936, device="cuda", dtype=torch.bfloat16)
    targets = torch.randint(151_936, (14_336,), device="cuda")
    last = raw[-4:].double().requires_grad_()
    expected = last.log_softmax(1)[range(4), targets[-4:]]
    (-2 * expected.sum()).backward()  # a sampler log-prob this low puts every weight at its cap
    ones = torch.ones(14_336, device="cuda")
    logp = chunk_loss(raw, targets, Head(raw), Objective(ones, -99 * ones, None, 0.0, 1))
    assert_near(logp[-4:], expected.detach())
    assert_near(raw[-4:], last.grad, torch.bfloat16)


@pytest.mark.gpu
def test_pitfall_16_full_logits_never_exist():
    hidden = torch.randn(16_384, 1024, device="cuda", dtype=torch.bfloat16)
    head = Head(0.02 * torch.randn(151_936, 1024, device="cuda", dtype=torch.bfloat16))
    total, ones = torch.zeros_like(head.weight).float(), torch.ones(16_384, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    head_loss(hidden, head, ones.long(), 8192, Objective(ones, -ones, None, 0.0, 1), total)
    assert torch.cuda.max_memory_allocated() - before < 3e9  # fp32 logits would take 10e9

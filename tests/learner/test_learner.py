import copy
import math
import random

import pytest
import torch

from ngu.batch import PromptGroup
from ngu.chain import Group, Scored, advantages
from ngu.config import Config
from ngu.learner.learner import Budget, Learner
from ngu.learner.weights import Weights
from ngu.model.fused import FusedModel
from ngu.model.load import adopt
from ngu.rollout import Sample
from tests import tiny

ROOMY = Budget(micro_batch=10_000, without_recompute=10_000, head_chunk=10_000)


def make(original, device="cpu", dtype=torch.float32, budget=ROOMY, reference=None, **settings):
    config, model = Config(**settings), adopt(copy.deepcopy(original).to(device), 512)
    reference = reference and adopt(copy.deepcopy(reference).to(device), 512)
    return Learner(config, model, Weights(model, dtype, config.lr), reference, budget)


def group(prompt, completions, rewards, baseline=0.25, mode="anchored"):
    members = tuple(
        Scored(Sample(0, tokens, [-2.0 - 0.3 * (t % 5) for t in tokens]), reward, 0)
        for tokens, reward in zip(completions, rewards, strict=True)
    )
    return PromptGroup(prompt, Group(members, baseline, mode))


def random_groups(count=4, longest=9, seed=0):
    """Few distinct tokens, so that prompts and completions share prefixes, or are equal."""
    rng = random.Random(seed)

    def tokens():
        return rng.choices([2, 3, 9], k=rng.randint(1, longest))

    groups = [group([4], [[5], [5], [5, 6], [7]], [1, 0, 0, 0.5])]
    for _ in range(count - 1):
        rewards = [1, 0, *(rng.random() for _ in range(rng.randint(0, 4)))]
        groups.append(group([5, 6, 7, *tokens()], [tokens() for _ in rewards], rewards))
    return groups


def plain_gradient(original, groups, reference=None, kl=0.0, temperature=1.0):
    """Each sequence alone through transformers, as the fused model's named tensors."""
    original, losses = copy.deepcopy(original), []
    for item in groups:
        members = item.group.members
        values = advantages([m.reward for m in members], item.group.baseline, item.group.mode)
        for member, advantage in zip(members, values, strict=True):
            arguments = item.prompt, member.sample.tokens, temperature
            logp = tiny.own_logps(original, *arguments)
            weight = (logp.detach() - torch.tensor(member.sample.logps)).exp().clamp(max=2)
            losses.append(-weight * 10 * advantage * logp)
            if reference:
                drift = logp - tiny.own_logps(reference, *arguments).detach()
                losses[-1] = losses[-1] + kl * ((-drift).exp() - 1 + drift)
    torch.cat(losses).mean().backward()
    for parameter in original.parameters():
        parameter.data = parameter.grad
    return dict(FusedModel(original).named_parameters())


def assert_gradient(learner, expected, tolerance=2e-5):
    for name, master in learner.weights.masters.items():
        error = (master.grad.cpu() - expected[name]).norm()
        assert error <= tolerance * expected[name].norm(), name


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("mistral", {"sliding_window": 4}),
    ],
)
def test_packed_gradient_is_that_of_separate_sequences(kind, settings):
    original, groups = tiny.model(kind, **settings), random_groups(12, 30)
    learner = make(original)
    assert learner.backward(groups)["packed_tokens"] > 256  # several blocks of attention
    assert_gradient(learner, plain_gradient(original, groups))


def test_gradient_with_kl_and_temperature_on_each_set_of_kernels(kernels):
    original, reference = (tiny.model(seed=seed, num_hidden_layers=1) for seed in (0, 1))
    groups, settings = random_groups(2, 4), {"kl": 0.5, "temperature": 0.7}
    learner = make(original, kernels, reference=reference, **settings)
    assert learner.backward(groups)["kl"] > 0
    assert_gradient(learner, plain_gradient(original, groups, reference, **settings))


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "mistral"])
@pytest.mark.parametrize("recompute_above", [0, 10_000])
def test_bfloat16_gradient(device, kind, recompute_above):
    """On a GPU this is flash attention over shared prompts."""
    settings = {"sliding_window": 6} if kind == "mistral" else {}
    original, groups = tiny.model(kind, **settings), random_groups(8, 30)
    learner = make(original, device, torch.bfloat16, Budget(200, recompute_above, 64))
    learner.backward(groups)
    assert_gradient(learner, plain_gradient(original, groups), 0.06)  # bf16 has 8 bits


@pytest.mark.parametrize("budget", [Budget(1, 0, 1), Budget(20, 99, 3), Budget(45, 30, 99)])
def test_pitfall_12_memory_settings_never_change_the_gradient(budget):
    original, groups = tiny.model(), random_groups()
    learner = make(original, budget=budget)
    for _ in range(2):  # nor does an earlier batch
        learner.backward(groups)
    assert_gradient(learner, plain_gradient(original, groups))


def test_pitfalls_01_04_11_every_sampled_id_carries_loss_and_none_else():
    """Prompts hold the pad and stop token; one completion stops, and one is cut."""
    original, prompt = tiny.model(pad_token_id=tiny.EOS), [5, tiny.EOS, 6]
    completions = [[7, 8, 9, tiny.EOS], [9, 8] * 4]
    item = group(prompt, completions, [1, 0], 0.5)
    logps = [tiny.own_logps(original, prompt, tokens).detach() for tokens in completions]
    for member, logp in zip(item.group.members, logps, strict=True):
        member.sample.logps = logp.tolist()
    metrics = make(original).step([item])
    difference = (logps[0].sum() - logps[1].sum()).item()
    assert metrics["loss"] == pytest.approx(-5 * difference / 12, abs=1e-5)
    assert metrics["logp_gap"] < 1e-5
    assert metrics["mean_weight"] == pytest.approx(1)
    assert metrics["packed_tokens"] == 3 + 3 + 7  # the prompt once; last tokens are not inputs


def test_step_is_adamw_on_the_clipped_gradient(device):
    learner = make(tiny.model(), device, lr=1e-2, max_grad_norm=0.05)
    copies = [master.clone() for master in learner.weights.masters.values()]
    optimizer = torch.optim.AdamW(copies, 1e-2, weight_decay=0)
    for seed in range(3):
        learner.backward(random_groups(seed=seed))
        for twin, master in zip(copies, learner.weights.masters.values(), strict=True):
            twin.grad = master.grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(copies, 0.05)
        optimizer.step()
        assert learner.weights.step(0.05) == pytest.approx(norm.item(), rel=1e-5)
    torch.testing.assert_close([p.data for p in learner.model.parameters()], copies)


def test_pitfall_13_tiny_steps_add_up_under_bfloat16(device):
    learner = make(tiny.model(), device, torch.bfloat16, lr=1e-6)
    master, address = learner.weights.masters["norm"].fill_(1), learner.model.norm.data_ptr()
    for _ in range(100):
        learner.weights.gradient.fill_(1)
        learner.weights.step(1.0)
    assert (1 - master).tolist() == pytest.approx([1e-4] * len(master), rel=0.05)
    assert (learner.model.norm == 1).all()
    assert learner.model.norm.data_ptr() == address


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_pitfall_17_a_bad_gradient_changes_nothing(device, poison):
    learner = make(tiny.model(), device, lr=0.1)
    learner.step(random_groups())
    state = learner.weights.masters | learner.weights.optimizer_tensors()
    before = {name: tensor.clone() for name, tensor in state.items()}
    learner.model.norm.register_hook(lambda grad: grad + poison)
    assert not math.isfinite(learner.step(random_groups())["grad_norm"])
    torch.testing.assert_close(state, before, rtol=0, atol=0)

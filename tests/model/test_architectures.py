"""Each architecture gives its own forward pass's log-probs and gradient, or is refused."""

import copy

import numpy as np
import pytest
import torch

from ngu.batch import PromptGroup
from ngu.chain import Group, Scored
from ngu.config import Config
from ngu.engine import build_engine
from ngu.errors import NguError
from ngu.learner.learner import Budget
from ngu.learner.weights import Weights
from ngu.model.card import Card
from ngu.model.load import adopt
from ngu.model.tree import Tree
from ngu.rollout import Round, Sample
from tests import tiny

CPU = torch.device("cpu")
TEMPERATURE = 0.7
WINDOW = 14  # longer than the start-up probe, and shorter than the sequences here
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
CAPS = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 3}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
LATENT |= {"v_head_dim": 8, "num_key_value_heads": 4}
TRAINS = {
    "llama": {"attention_bias": True, "rope_parameters": YARN},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {"use_sliding_window": True, **MIXED},
    "qwen3": {"use_sliding_window": True, "tie_word_embeddings": True, **MIXED},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma": {},
    "gemma2": CAPS | MIXED,
    "gemma3_text": CAPS | MIXED,
    "phi": {"hidden_size": 48, "head_dim": 12},
    "phi3": {"sliding_window": WINDOW},
    "phimoe": {"sliding_window": WINDOW, "num_local_experts": 4},  # a window only in the mask
    "qwen2_moe": {"use_sliding_window": True, "shared_expert_intermediate_size": 16}
    | EXPERTS
    | MIXED,
    "mixtral": {"num_local_experts": 4, "router_jitter_noise": 0.5},
    "deepseek_v3": LATENT,
    "ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},
    "cohere2": {"logit_scale": 0.3} | MIXED,
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.6},
    "gpt_neox": {},
    "olmo2": {},
    "opt": {"word_embed_proj_dim": 16, "ffn_dim": 48, "init_std": 0.1},
    "smollm3": {"no_rope_layers": [1, 0]},
    "stablelm": {},
}
HYBRID = {"layer_types": ["conv", "full_attention"]}
CHUNKED = {"attention_chunk_size": WINDOW, "moe_layers": [], "intermediate_size_mlp": 48}


def engine_for(model, dtype=torch.float32, new_tokens=12, reference=None, **settings):
    config = Config(
        max_new_tokens=new_tokens,
        temperature=TEMPERATURE,
        prompts_per_batch=2,
        samples_per_round=2,
        eval_every=0,
        reward_scale=1,
        cache_tokens=1024,
        **settings,
    )
    weights = Weights(model, dtype, config.lr)
    return build_engine(config, Card(None, frozenset(), 512), 20, model, reference, weights)


def draw(engine, lengths=(20, 3)):
    """A group for each prompt length, in which the first sample is right and the second wrong."""
    rng = np.random.default_rng(0)
    prompts = [rng.integers(2, tiny.VOCABULARY, length).tolist() for length in lengths]
    waiting = [
        Round(i, 0, p, [Sample(100 * i), Sample(100 * i + 50)]) for i, p in enumerate(prompts)
    ]
    rounds = []
    while len(rounds) < len(prompts):
        rounds += engine.sampler.turn(lambda: waiting.pop() if waiting else None)
    return [
        PromptGroup(
            r.prompt, Group(tuple(map(Scored, r.samples, (1, 0), (0, 0))), 0.5, "no_rescale")
        )
        for r in rounds
    ]


def compare(original, device=CPU, dtype=torch.float32, new_tokens=12):
    """The sampler's and the learner's log-prob gaps, and the gradient's relative error."""
    own = copy.deepcopy(original)
    model = adopt(original.to(device), 20 + new_tokens)
    engine = engine_for(model, dtype, new_tokens)
    engine.learner.budget = Budget(micro_batch=1000, without_recompute=0, head_chunk=64)
    groups = draw(engine)
    learner_gap = float(engine.learner.backward(groups)["logp_gap"])

    sampler_gap = 0.0
    for item in groups:
        for member in item.group.members:
            logps = tiny.own_logps(own, item.prompt, member.sample.tokens, TEMPERATURE)
            gap = (logps.detach() - torch.tensor(member.sample.logps)).abs().max().item()
            sampler_gap = max(sampler_gap, gap)
            ((0.5 - member.reward) * logps.sum() / (4 * new_tokens)).backward()

    # The fused path merges parameters, so read the gradient by the model's names, as its weights.
    weights = engine.learner.weights
    for master in weights.masters.values():
        master.copy_(master.grad)
    with weights.in_full_precision():
        pairs = zip(original.parameters(), own.parameters(), strict=True)
        pairs = [(a.data.cpu() - b.grad, b.grad) for a, b in pairs if b.grad is not None]
    error, size = (torch.cat([t.flatten() for t in ts]).norm() for ts in zip(*pairs, strict=True))
    return sampler_gap, learner_gap, (error / size).item()


@pytest.mark.parametrize("kind", TRAINS)
def test_log_probs_and_gradient_are_the_models_own(kind):
    assert all(gap < 2e-5 for gap in compare(tiny.model(kind, **TRAINS[kind])))  # fp32 rounding


@pytest.mark.parametrize("kind", ["gemma2", "phi", "phimoe"])
def test_windows_caps_and_odd_heads_on_each_set_of_kernels(kind, kernels):
    gaps = compare(tiny.model(kind, **TRAINS[kind]), kernels, new_tokens=3)
    assert all(gap < 1e-4 for gap in gaps)  # a GPU sums in another order than the CPU's oracle


@pytest.mark.parametrize("kind", ["gpt2", "gemma3_text", "phi3"])
def test_the_general_path_in_bf16(kind, device):
    gaps = compare(tiny.model(kind, **TRAINS[kind]), device, torch.bfloat16)
    assert all(0 < gap < 0.1 for gap in gaps)  # 8 bits of precision, through two layers


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("mamba", {}, "or none"),
        ("bloom", {}, "ALiBi"),
        ("gpt_oss", {"num_local_experts": 4}, "sinks"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "looks ahead"),
        ("llama", {"is_causal": False}, "look ahead"),
        ("llama4_text", CHUNKED, "temperature"),
        ("llama4_text", CHUNKED | {"attn_temperature_tuning": False}, f"up to {WINDOW} tokens"),
    ],
)
def test_what_we_cannot_reproduce_is_refused_with_the_reason(kind, settings, reason):
    with pytest.raises(NguError, match=f"{kind} model exactly: .*{reason}"):
        adopt(tiny.model(kind, **settings), 32)


def test_chunks_that_no_sequence_outgrows_are_allowed():
    settings = CHUNKED | {"attn_temperature_tuning": False, "attention_chunk_size": 32}
    assert all(gap < 2e-5 for gap in compare(tiny.model("llama4_text", **settings)))


@pytest.mark.parametrize("kind", ["qwen3", "gpt2", "gemma2"])
@torch.no_grad()
def test_pitfall_14_packed_sequences_do_not_see_each_other(kind):
    model, last = adopt(tiny.model(kind, **TRAINS[kind]), 32), np.arange(2, 12)
    states = []
    for before in ([], [np.full(20, 5)], [np.array([2, 3, 9, 9, 9])]):
        tree = Tree([*before, last], CPU)
        states.append(model(tree.tokens, tree.positions, tree)[tree.paths[-1]])
    torch.testing.assert_close(states[1:], states[:1] * 2, atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pitfall_14_a_hybrid_is_refused_even_if_it_leaks_less_than_rounding(dtype):
    hybrid = tiny.model("lfm2", **HYBRID).to(dtype)
    hybrid.model.layers[0].conv.out_proj.weight.data *= 1e-5
    with pytest.raises(NguError, match="convolution state"):
        adopt(hybrid, 32)

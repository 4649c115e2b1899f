"""One optimiser step with the sizes that a run would choose, beside transformers."""

import copy

import numpy as np
import torch

from bench.cases import sizes
from bench.shapes import CONTEXT, matrix_parameters, random_model
from ngu.batch import PromptGroup
from ngu.chain import Group, Scored
from ngu.config import Config
from ngu.engine import equip
from ngu.model.card import Card
from ngu.model.load import adopt
from ngu.rollout import Sample
from tests.tiny import own_logps

SAMPLES = 4
H100_FLOPS = 989e12  # the datasheet's dense bf16 rate, against which MFU is quoted
PEER_PARAMETERS = 1e9  # a larger model does not fit twice


@sizes(
    "shape, groups, prompt, new",
    tiny=("tiny", 2, 5, 4),
    cpu=[("SmolLM2-135M", 1, 40, 16), ("SmolLM2-135M", 2, 100, 128)],
    gpu=[
        ("Qwen2.5-0.5B", 4, 100, 400),
        ("Qwen2.5-0.5B", 64, 100, 400),
        ("Qwen3-4B", 32, 100, 400),
        ("Qwen3-4B", 1, 2000, 12_000),
    ],
)
def test_learner(compare, target, shape, groups, prompt, new):
    device, dtype = target
    original = random_model(shape, device)
    architecture = original.config
    layers, head = matrix_parameters(architecture)
    tokens = np.random.default_rng(0).integers(
        architecture.vocab_size, size=(groups, SAMPLES, prompt + new)
    )
    tokens[:, :, :prompt] = tokens[:, :1, :prompt]
    ids = torch.from_numpy(tokens).flatten(0, 1).to(device)
    rewards = [1.0, *[0.0] * (SAMPLES - 1)]
    advantages = 10 * (torch.tensor(rewards * groups, device=device) - 1 / SAMPLES)
    autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)

    def group(rows):
        with torch.no_grad(), autocast:
            logps = [own_logps(original, row[:prompt], row[prompt:]).tolist() for row in rows]
        samples = [Sample(0, row[prompt:], logp) for row, logp in zip(rows, logps, strict=True)]
        members = tuple(Scored(s, r, 0) for s, r in zip(samples, rewards, strict=True))
        return PromptGroup(rows[0][:prompt], Group(members, 1 / SAMPLES, "no_rescale"))

    batch, peers = [group(rows) for rows in tokens.tolist()], {}
    if layers < PEER_PARAMETERS:
        peer = copy.deepcopy(original)
        optimizer = torch.optim.AdamW(peer.parameters(), 0.0, weight_decay=0, fused=True)
        micro = 32 if device.type == "cuda" else 4

        def transformers():
            for rows, values in zip(ids.split(micro), advantages.split(micro), strict=True):
                with autocast:
                    logits = peer(rows[:, :-1], logits_to_keep=new, use_cache=False).logits
                losses = torch.nn.functional.cross_entropy(
                    logits.flatten(0, 1), rows[:, prompt:].flatten(), reduction="none"
                )
                (losses.view(-1, new).float().sum(1) @ values / (len(ids) * new)).backward()
            norm = torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return norm.item()

        peers, expected_norm = {"transformers": transformers}, transformers()

    config = Config(lr=0.0, max_new_tokens=new, eval_every=0)
    model = adopt(original, prompt + new)
    engine = equip(config, Card(None, frozenset(), CONTEXT), prompt, model)
    metrics = engine.learner.step(batch)
    assert metrics["logp_gap"] < (1e-4 if dtype == torch.float32 else 0.05)
    if peers:
        assert abs(metrics["grad_norm"] / expected_norm - 1) < 0.03

    # Only what is needed: each prompt once, the head on responses, causal attention, no recompute.
    responses = groups * SAMPLES * new
    pairs_seen = groups * prompt**2 // 2 + responses * (prompt + new // 2)
    width = (
        architecture.num_hidden_layers * architecture.num_attention_heads * architecture.head_dim
    )
    flops = 6 * layers * metrics["packed_tokens"] + 6 * head * responses + 12 * width * pairs_seen
    info = compare(lambda: engine.learner.step(batch), peers, flops, tokens=responses, pairs=2)
    info["micro_batch_tokens"] = engine.learner.budget.micro_batch
    if device.type == "cuda":
        info["mfu_of_h100"] = round(flops / (info["ms"]["median"] / 1e3) / H100_FLOPS, 3)

"""The whole sampler, prefill and scheduling included, beside transformers' `generate`."""

import copy

import numpy as np
import torch

from bench.cases import sizes
from bench.shapes import CONTEXT, matrix_parameters, random_model
from ngu.hardware import free_bytes
from ngu.model.load import adopt
from ngu.rollout import Round, Sample, derive_seed
from ngu.sampler.embedded import EmbeddedSampler, Pace
from ngu.sampler.scheduler import Limits
from tests.tiny import own_logps

SAMPLES = 4
PEER_ROWS = 256  # beyond this `generate` is left out, to keep the suite short


@sizes(
    "shape, rows, prompt, new",
    tiny=("tiny", 8, 5, 4),
    cpu=[("SmolLM2-135M", 4, 40, 16), ("SmolLM2-135M", 32, 100, 32)],
    gpu=[  # 250 + 500 / 2 is 500 tokens of context on average
        ("Qwen2.5-0.5B", 64, 250, 500),
        ("Qwen2.5-0.5B", 1024, 250, 500),
        ("Qwen3-0.6B", 768, 250, 500),
        ("Qwen3-4B", 512, 250, 500),
    ],
)
def test_sampler(compare, target, shape, rows, prompt, new):
    device, dtype = target
    original = random_model(shape, device)
    for parameter in original.parameters():
        parameter.data = parameter.data.to(dtype)
    model = adopt(copy.deepcopy(original), prompt + new)
    per_token = model.shape.cached_per_token
    size = min(rows * (prompt // SAMPLES + new + 48) * per_token, free_bytes(device) // 9 * 4)
    memory = torch.zeros(size, dtype=dtype, device=device)
    limits, pace = Limits(rows, new, CONTEXT, frozenset()), Pace.of(device, new)
    sampler = EmbeddedSampler(model, memory, limits, prompt, 1.0, pace)
    prompts = np.random.default_rng(0).integers(1, 500, (rows // SAMPLES, prompt)).tolist()

    def ours():
        with sampler.new_weights(0):  # so that prompts are computed afresh
            pass
        rounds = (
            Round(chain, 0, tokens, [Sample(derive_seed(chain, i)) for i in range(SAMPLES)])
            for chain, tokens in enumerate(prompts)
        )
        finished = []
        while len(finished) < len(prompts):
            finished += sampler.turn(lambda: next(rounds, None))
        return finished

    def generate():
        ids = torch.tensor(prompts, device=device).repeat_interleave(SAMPLES, 0)
        options = {"do_sample": True, "top_k": 0, "eos_token_id": None, "pad_token_id": 0}
        out = original.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **options
        )
        assert out.shape == (rows, prompt + new)

    last = ours()[-1]
    with torch.no_grad():
        expected = own_logps(original, last.prompt, last.samples[-1].tokens).cpu()
    assert len(expected) == new
    gap = (expected - torch.tensor(last.samples[-1].logps)).abs().mean()
    assert gap < (1e-4 if dtype == torch.float32 else 0.05)

    # Each step does its products, and then reads the keys and values that its rows see.
    layers, head = matrix_parameters(original.config)
    flops = 2 * (layers + head) * rows * new + 2 * layers * len(prompts) * prompt
    moved = new * ((layers + head) + per_token * (len(prompts) * prompt + rows * new // 2))
    peers = {"generate": generate} if rows <= PEER_ROWS else {}
    compare(ours, peers, flops, moved * dtype.itemsize, rows * new, pairs=2)

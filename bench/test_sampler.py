"""The whole sampler, prefill and scheduling included, beside `generate` and llama.cpp."""

import copy
import shutil
from functools import partial

import numpy as np
import pytest
import torch

from bench import llama_cpp, timing
from bench.cases import sizes
from bench.shapes import CONTEXT, matrix_parameters, random_model
from ngu.hardware import free_bytes
from ngu.model.load import adopt
from ngu.rollout import Round, Sample, derive_seed
from ngu.sampler.embedded import EmbeddedSampler, Pace
from ngu.sampler.scheduler import Limits
from tests.tiny import own_logps

PEER_ROWS = 256  # beyond this `generate` is left out, to keep the suite short


def checked_sampler(target, shape, rows, samples, prompt, new):
    """A function that draws all the completions, the transformers model, and the prompts."""
    device, dtype = target
    original = random_model(shape, device)
    for parameter in original.parameters():
        parameter.data = parameter.data.to(dtype)
    model = adopt(copy.deepcopy(original), prompt + new)
    per_token = model.shape.cached_per_token
    size = min(rows * (prompt // samples + new + 48) * per_token, free_bytes(device) // 9 * 4)
    memory = torch.zeros(size, dtype=dtype, device=device)
    limits, pace = Limits(rows, new, CONTEXT, frozenset()), Pace.of(device, new)
    sampler = EmbeddedSampler(model, memory, limits, prompt, 1.0, pace)
    prompts = np.random.default_rng(0).integers(1, 500, (rows // samples, prompt)).tolist()

    def ours():
        with sampler.new_weights(0):  # so that prompts are computed afresh
            pass
        rounds = (
            Round(chain, 0, tokens, [Sample(derive_seed(chain, i)) for i in range(samples)])
            for chain, tokens in enumerate(prompts)
        )
        finished = []
        while len(finished) < len(prompts):
            finished += sampler.turn(lambda: next(rounds, None))
        return finished

    last = ours()[-1]
    with torch.no_grad():
        expected = own_logps(original, last.prompt, last.samples[-1].tokens).cpu()
    assert len(expected) == new
    gap = (expected - torch.tensor(last.samples[-1].logps)).abs().mean()
    assert gap < (1e-4 if dtype == torch.float32 else 0.05)
    return ours, original, prompts, per_token


@sizes(
    "shape, rows, samples, prompt, new",
    tiny=("tiny", 8, 4, 5, 4),
    cpu=[
        ("SmolLM2-135M", 4, 4, 40, 16),
        ("SmolLM2-135M", 32, 4, 100, 32),
        ("quarter", 32, 2, 100, 64),
        ("quarter", 64, 64, 100, 64),
        ("quarter", 4, 4, 2000, 64),
        ("quarter", 4, 4, 100, 2000),
        ("quarter-152k", 16, 4, 100, 32),
        ("quarter-general", 32, 4, 100, 64),
    ],
    gpu=[  # 250 + 500 / 2 is 500 tokens of context on average
        ("Qwen2.5-0.5B", 64, 4, 250, 500),
        ("Qwen2.5-0.5B", 1024, 4, 250, 500),
        ("Qwen3-0.6B", 768, 4, 250, 500),
        ("Qwen3-4B", 512, 4, 250, 500),
    ],
)
def test_sampler(compare, target, shape, rows, samples, prompt, new):
    device, dtype = target
    ours, original, prompts, per_token = checked_sampler(target, shape, rows, samples, prompt, new)

    def generate():
        ids = torch.tensor(prompts, device=device).repeat_interleave(samples, 0)
        options = {"do_sample": True, "top_k": 0, "eos_token_id": None, "pad_token_id": 0}
        out = original.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **options
        )
        assert out.shape == (rows, prompt + new)

    # Each step does its products, and then reads the keys and values that its rows see.
    layers, head = matrix_parameters(original.config)
    flops = 2 * (layers + head) * rows * new + 2 * layers * len(prompts) * prompt
    moved = new * ((layers + head) + per_token * (len(prompts) * prompt + rows * new // 2))
    peers = {"generate": generate} if rows <= PEER_ROWS else {}
    compare(ours, peers, flops, moved * dtype.itemsize, rows * new, pairs=2)


@pytest.mark.skipif(not shutil.which(llama_cpp.PROGRAM), reason="needs llama.cpp")
@sizes(
    "shape, rows, prompt, new",
    tiny=("tiny", 4, 5, 4),
    cpu=[
        ("SmolLM2-135M", 2, 100, 32),
        ("SmolLM2-135M", 8, 100, 32),
        ("SmolLM2-135M", 32, 100, 32),
        ("quarter", 8, 2000, 64),
    ],
    gpu=[],
)
def test_against_llama_cpp(benchmark, target, tmp_path, shape, rows, prompt, new):
    """One prompt, since that is all that llama.cpp's benchmark can share between sequences."""
    device, dtype = target
    ours, original, *_ = checked_sampler(target, shape, rows, rows, prompt, new)
    llama_cpp.save_random(original.config, dtype, path := tmp_path / "model.gguf")
    settings = [
        partial(llama_cpp.seconds, path, dtype, rows, prompt, new, options)
        for options in llama_cpp.OPTIONS
    ]
    fastest = min(settings, key=lambda run: run())
    seconds = partial(timing.seconds, ours, device)
    benchmark.extra_info |= {
        "speedup_vs_llama_cpp": timing.spread(timing.paired(seconds, fastest, 3)),
        "its_options": " ".join(fastest.args[-1]),
        "tokens_per_s": round(rows * new / benchmark.pedantic(seconds, rounds=1)),
    }

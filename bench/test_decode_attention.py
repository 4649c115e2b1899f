"""One decode step's attention, beside torch's fused kernel on a contiguous copy for each row."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from bench.cases import assert_near, sizes
from bench.shapes import config_of
from bench.timing import graphed
from ngu.kernels.paged_attention import paged_attention
from ngu.kernels.paged_context import AttentionRule, Context, Part, tile_rows
from ngu.sampler.embedded import Pace

LAYERS = 4  # each with its own cache, so that no processor cache holds them all


def shuffled_context(rows, samples, prompt, completion, group, page, device):
    """Also returns each row's slots, and how many slots there are."""
    per_prompt, per_row = -(-prompt // page), -(-completion // page)
    shared = rows // samples * per_prompt
    pages = torch.randperm(shared + rows * per_row, device=device)
    most = min(tile_rows(group), samples)
    prompt_tiles = [
        (first + i, min(most, samples - i), first // samples * per_prompt)
        for first in range(0, rows, samples)
        for i in range(0, samples, most)
    ]
    own_tiles = [(row, 1, shared + row * per_row) for row in range(rows)]

    def part(tiles, length, rows_in_tile):
        tensors = [torch.tensor(x, device=device) for x in ([length] * rows, tiles, [len(tiles)])]
        return Part(*tensors, rows_in_tile, length)

    slots = (pages[:, None] * page + torch.arange(page, device=device)).flatten()
    prompts = slots[: shared * page].view(rows // samples, -1)[:, :prompt]
    completions = slots[shared * page :].view(rows, -1)[:, :completion]
    parts = part(prompt_tiles, prompt, most), part(own_tiles, completion, 1)
    seen = torch.cat([prompts.repeat_interleave(samples, 0), completions], 1)
    return Context(*parts, pages.int(), page), seen, len(slots)


@sizes(
    "shape, rows, samples, prompt, completion",
    tiny=("tiny", 4, 2, 5, 3),
    cpu=[("SmolLM2-135M", 32, 4, 100, 64), ("SmolLM2-135M", 64, 16, 2000, 250)],
    gpu=[
        ("Qwen2.5-0.5B", 64, 4, 100, 400),
        ("Qwen2.5-0.5B", 1024, 4, 100, 400),
        ("Qwen3-0.6B", 512, 4, 100, 400),
        ("Qwen3-4B", 256, 16, 2000, 500),
        ("Qwen3-4B", 8, 4, 100, 12_000),
    ],
)
def test_decode_attention(compare, target, shape, rows, samples, prompt, completion):
    (device, dtype), config = target, config_of(shape)
    heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    page = Pace.of(device, completion).page_size
    context, seen, slots = shuffled_context(
        rows, samples, prompt, completion, heads // kv_heads, page, device
    )
    q = torch.randn(rows, heads, size, device=device, dtype=dtype)
    caches = torch.randn(LAYERS, 2 * kv_heads, slots, size, device=device, dtype=dtype)
    copies = [[x.transpose(0, 1).contiguous() for x in c[:, seen].chunk(2)] for c in caches]

    def ours():
        step = replace(context)  # with nothing worked out yet
        return [paged_attention(q, cache, step, AttentionRule(size**-0.5)) for cache in caches]

    def sdpa():  # a KV head's queries as one block, which is its fastest form
        return [
            F.scaled_dot_product_attention(q.view(rows, kv_heads, -1, size), *c) for c in copies
        ]

    assert_near(ours()[-1], sdpa()[-1].flatten(1, 2))
    tokens = rows * completion + rows // samples * prompt
    compare(
        graphed(ours, device),
        {"sdpa": graphed(sdpa, device)},
        flops=4 * rows * heads * size * (prompt + completion),
        moved=tokens * 2 * kv_heads * size * dtype.itemsize,
        repeats=LAYERS,
    )

import random

import pytest
import torch

from ngu.kernels.paged_attention import AttentionRule, Context, Part, paged_attention, tile_rows
from tests.kernels.compare import DTYPES, assert_near

PAGE = 16
# Each entry is a run of rows with one prompt: (prompt length, completion length) for each row.
DECODE = [[(37, 1), (37, 64), (37, 65)], [(0, 17)], [(300, n) for n in (400, *range(1, 11))]]
PREFILL = [[(n, 0) for n in range(30, 67)], [(5, n) for n in range(120, 131)]]


def build(runs, shared_completion, group, device):
    """A context on shuffled pages, with one padding row, and the slots that each row sees."""
    free = random.Random(0).sample(range(200), 200)
    pages, tiles, seen, wide = [], ([], []), [], tile_rows(group)

    def place(part, first, rows, tokens):
        table = [free.pop() for _ in range(0, tokens, PAGE)]
        if table:
            tiles[part].extend(
                (first + i, min(wide, rows - i), len(pages)) for i in range(0, rows, wide)
            )
        pages.extend(table)
        return [page * PAGE + i for page in table for i in range(PAGE)]

    for run in runs:
        prompt = place(0, len(seen), len(run), run[-1][0])
        own = place(1, len(seen), len(run), run[-1][1]) if shared_completion else None
        for before, after in run:
            completion = own if shared_completion else place(1, len(seen), 1, after)
            seen.append(prompt[:before] + completion[:after])
    lengths = torch.tensor([*(row for run in runs for row in run), (0, 0)], device=device).T
    parts = [
        Part(
            lengths[i].contiguous(),
            torch.tensor(tiles[i], device=device),
            torch.tensor([len(tiles[i])], device=device),
            wide if shared_completion or i == 0 else 1,
            longest=400,
        )
        for i in range(2)
    ]
    return Context(*parts, torch.tensor(pages, dtype=torch.int32, device=device), PAGE), seen


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("runs", [DECODE, PREFILL], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    ("group", "kv_heads", "size", "scores"),
    [
        (7, 2, 64, AttentionRule(0.125)),
        (2, 1, 128, AttentionRule(0.1, 70)),
        (1, 1, 24, AttentionRule(0.5, 3, 2.0)),
    ],
)
def test_matches_dense_attention(kernels, dtype, runs, group, kv_heads, size, scores):
    context, seen = build(runs, runs is PREFILL, group, kernels)
    q = torch.randn(len(seen) + 1, group * kv_heads, size).to(kernels, dtype)
    cache = torch.randn(2 * kv_heads, 200 * PAGE, size).to(kernels, dtype)
    out = paged_attention(q, cache, context, scores)

    assert out[-1].isfinite().all()
    for row, slots in enumerate(seen):
        visible = cache[:, slots[-(scores.window or len(slots)) :]].double()
        k, v = visible.repeat_interleave(group, dim=0).chunk(2)
        logits = scores.scale * torch.einsum("hd,hld->hl", q[row].double(), k)
        if scores.cap:
            logits = scores.cap * torch.tanh(logits / scores.cap)
        assert_near(out[row], torch.einsum("hl,hld->hd", logits.softmax(1), v), dtype)

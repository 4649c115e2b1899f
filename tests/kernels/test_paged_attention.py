import random
from itertools import product

import pytest
import torch

from ngu.kernels import paged_twin
from ngu.kernels.paged_attention import paged_attention
from ngu.kernels.paged_context import AttentionRule, Context, Part, tile_rows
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
    check(context, seen, group, kv_heads, size, scores, kernels, dtype)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("sparse", list(product([False, True], repeat=2)), ids=str)
def test_either_part_may_be_sparse_or_dense(monkeypatch, seed, sparse):
    rng, choices, prefill = random.Random(seed), iter(sparse), seed % 3 == 0
    runs = []
    for before in (0, *rng.sample(range(1, 90), 3)):
        lengths = [rng.randint(1, 70) for _ in range(rng.randint(1, 5))]
        runs.append([(before, n) for n in (sorted(lengths) if prefill else lengths)])
    if prefill:
        runs.append([(n, 0) for n in range(20, 25)])
    group, kv_heads = rng.randint(1, 4), rng.randint(1, 3)
    # The scale of 30 gives scores whose exponentials overflow.
    scores = AttentionRule(*map(rng.choice, ([1, 0.2, 30], [None, 1, 20], [None, None, 3.0])))
    monkeypatch.setattr(paged_twin._Seen, "is_sparse", lambda *_: next(choices))
    context, seen = build(runs, prefill, group, "cpu")
    for _ in range(2):  # the second layer reuses the plan
        check(context, seen, group, kv_heads, 8, scores, "cpu", torch.float32)
    if any(sparse):
        matrix = context.plans[scores.window].batches[-1].matrix
        arrays = matrix.crow_indices(), matrix.col_indices(), matrix.values()
        torch.sparse_csr_tensor(*arrays, matrix.shape, check_invariants=True)


def check(context, seen, group, kv_heads, size, scores, device, dtype):
    q = torch.randn(len(seen) + 1, group * kv_heads, size).to(device, dtype)
    cache = torch.randn(2 * kv_heads, 200 * PAGE, size).to(device, dtype)
    out = paged_attention(q, cache, context, scores)

    assert out[-1].isfinite().all()
    for row, slots in enumerate(seen):
        visible = cache[:, slots[-(scores.window or len(slots)) :]].double()
        k, v = visible.repeat_interleave(group, dim=0).chunk(2)
        logits = scores.scale * torch.einsum("hd,hld->hl", q[row].double(), k)
        if scores.cap:
            logits = scores.cap * torch.tanh(logits / scores.cap)
        assert_near(out[row], torch.einsum("hl,hld->hd", logits.softmax(1), v), dtype)

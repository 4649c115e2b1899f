import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ngu.batch import PromptGroup
from ngu.chain import Group, Scored
from ngu.kernels.paged_context import AttentionRule
from ngu.learner.packing import deal, pack
from ngu.model import tree as tree_module
from ngu.model.tree import Tree
from ngu.rollout import Sample
from tests.kernels.compare import assert_same_op
from tests.learner.test_learner import group

CPU = torch.device("cpu")
tokens = st.lists(st.integers(0, 2), min_size=1, max_size=8)
groups = st.lists(
    st.tuples(tokens, st.lists(tokens, min_size=2, max_size=5)), min_size=1, max_size=6
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(groups, st.integers(1, 80))
def test_every_sample_is_packed_once_within_the_budget(entries, budget):
    batches = pack([group(p, cs, [0] * len(cs)) for p, cs in entries], budget)
    expected = [p + c[:-1] for p, cs in entries for c in cs]
    rows = sorted((row for batch in batches for row in batch.rows), key=lambda row: row.place)
    assert [row.inputs.tolist() for row in rows] == expected
    for batch in batches:
        tree = Tree([row.inputs for row in batch.rows], CPU)
        assert len(tree.tokens) <= batch.cost
        assert batch.cost <= budget or len(batch.rows) == 1
        for row, path in zip(batch.rows, tree.paths, strict=True):
            assert tree.tokens[path].tolist() == row.inputs.tolist()
            assert tree.positions[path].tolist() == list(range(len(path)))


def test_a_group_that_fits_is_never_cut():
    items = [group([first] * 20, [[1, 1], [2, 2], [3, 3]], [0] * 3) for first in range(3)]
    assert [len(batch.rows) for batch in pack(items, 55)] == [3, 3, 3]


@pytest.mark.parametrize(
    ("prompt", "most", "sizes"),
    [(100, 10_000, [4, 4]), (100, 145, [2, 2, 2, 2]), (100, 0, [1] * 8), (2, 10_000, [2] * 4)],
)
def test_a_micro_batch_grows_rather_than_repeat_a_long_prompt(prompt, most, sizes):
    completions = [[token] * 10 for token in range(4)]
    items = [group([first] * prompt, completions, [0] * 4) for first in range(2)]
    assert [len(batch.rows) for batch in pack(items, 25, most)] == sizes


@pytest.mark.parametrize("window", [None, 3])
def test_varlen_layout_means_what_the_mask_means(window, monkeypatch):
    """With flash attention's documented behaviour spelt out in its place."""

    def flash(q, k, v, q_offsets, k_offsets, max_q, max_k, scale, window_size):
        assert (max_q, max_k) == (q_offsets.diff().max(), k_offsets.diff().max())
        outs, sizes = [], k_offsets.diff().tolist()
        parts = q.split(q_offsets.diff().tolist()), k.split(sizes), v.split(sizes)
        for queries, keys, values in zip(*parts, strict=True):
            behind = torch.arange(len(keys))[-len(queries) :, None] - torch.arange(len(keys))
            hidden = (behind < -window_size[1]) | (behind > window_size[0]) & (window_size[0] >= 0)
            logits = scale * torch.einsum("qhd,khd->hqk", queries, keys.repeat_interleave(2, 1))
            weights = logits.masked_fill(hidden, -torch.inf).softmax(-1)
            outs.append(torch.einsum("hqk,khd->qhd", weights, values.repeat_interleave(2, 1)))
        return torch.cat(outs)

    monkeypatch.setattr(tree_module, "_varlen_kernel", lambda: flash)
    sequences = [[1, 2, 3, 4, 5], [1, 2, 3], [1, 2, 3, 7, 7, 7], [1, 9], [4, 4]]
    tree, scores = Tree([np.array(s) for s in sequences], CPU), AttentionRule(0.3, window)
    q, kv = torch.randn(2, len(tree.tokens), 4, 8, generator=torch.Generator().manual_seed(0))
    assert_same_op(
        lambda q, kv: [tree.masked(q, kv, scores)],
        lambda q, kv: [tree.varlen(q, kv, scores)],
        q,
        kv,
    )


@pytest.mark.parametrize(("ranks", "budget"), [(2, 10**6), (3, 150), (8, 60), (64, 60), (2, 5)])
def test_ranks_get_as_many_micro_batches_of_about_one_cost(ranks, budget):
    rng = np.random.default_rng(ranks)

    def member():
        return Scored(Sample(0, rng.integers(99, size=rng.integers(1, 30)).tolist()), 0, 0)

    groups = [
        PromptGroup([i] * 5, Group(tuple(member() for _ in range(2 + i)), 0, "no_rescale"))
        for i in range(8)
    ]
    batches = deal(groups, budget, ranks)
    assert len(batches) % ranks == 0
    assert sorted(row.place for batch in batches for row in batch.rows) == list(range(44))
    assert all(batch.cost <= budget or len(batch.rows) == 1 for batch in batches)
    costs = [batch.cost for batch in batches]
    assert max(costs) - min(costs) <= 2 * 1.1 * 34  # a row at either end


@pytest.mark.parametrize(("most", "pieces"), [(0, 16), (10_000, 2)])
def test_ranks_do_not_repeat_a_long_prompt_if_memory_allows(most, pieces):
    members = tuple(Scored(Sample(0, [i] * 9), 0, 0) for i in range(8))
    groups = [PromptGroup([i] * 900, Group(members, 0, "no_rescale")) for i in range(2)]
    assert len(deal(groups, 512, 2, most)) == pieces

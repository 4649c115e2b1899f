"""The memory plan, with the sizes of real cards and models."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ngu.config import Config
from ngu.errors import NguError
from ngu.learner.weights import Weights
from ngu.memory import GIB, WISHES, Costs, measure_costs, plan_memory
from ngu.model.load import adopt
from tests import tiny

GPU = WISHES["cuda"]
PARAMETERS = 4_022_468_096
QWEN3_4B = Costs(147_456, 4_400_000, 650_000, 303_872, 4 * PARAMETERS)
LEFT_ON_H100 = 78 * GIB - 18 * PARAMETERS  # fp32 weights, gradient and two moments; bf16 weights


def plan(free, longest, rows=64, **settings):
    return plan_memory(Config(**settings), GPU, QWEN3_4B, free, rows, rows * longest, longest)


@pytest.mark.parametrize("longest", [1300, 14_000])
def test_qwen3_4b_fits_one_h100_by_lending_the_gradient_to_the_cache(longest):
    made = plan(LEFT_ON_H100, longest)
    assert made.cache_in_gradient and made.cache_tokens >= 7 * longest
    assert made.budget.micro_batch >= 1024


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(4, 130), st.integers(10, 2000), st.integers(1, 1024))
def test_a_plan_never_spends_more_than_is_free(gib, longest, rows):
    made, costs = plan(gib * GIB, longest, rows), QWEN3_4B
    cache, budget = made.cache_tokens * costs.cached, made.budget
    assert cache <= costs.gradient or not made.cache_in_gradient
    for tokens in (budget.micro_batch, longest):
        each = costs.recomputed if tokens > budget.without_recompute else costs.activations
        learner = tokens * each + budget.head_chunk * costs.logits
        assert learner + cache * (not made.cache_in_gradient) + GPU.reserve_bytes <= gib * GIB


def test_what_cannot_fit_is_refused_with_the_setting_to_change():
    with pytest.raises(NguError, match="--max-new-tokens"):
        plan(LEFT_ON_H100, 32_000)
    with pytest.raises(NguError, match="--cache-tokens"):
        plan(LEFT_ON_H100, 1000, cache_tokens=100_000)


def test_costs_follow_the_model():
    def costs(layers):
        model = adopt(tiny.model(num_hidden_layers=layers), 32)
        return measure_costs(model, Weights(model, torch.float32, 0).gradient)

    shallow, deep = costs(2), costs(8)
    assert deep.cached == 4 * shallow.cached == 8 * 2 * 2 * 8 * 4
    assert deep.activations > 2.5 * shallow.activations
    assert deep.recomputed < deep.activations / 2

"""Run under torchrun: sharded learners against a single one, through two steps."""

import copy
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from ngu import hardware
from ngu.batch import PromptGroup
from ngu.chain import Group, Scored
from ngu.config import Config
from ngu.engine import load_engine
from ngu.learner.learner import Budget, Learner
from ngu.learner.weights import Weights
from ngu.model.card import read_card
from ngu.model.load import load_policy
from ngu.rollout import Sample
from tests import tiny

CASES = [
    ("qwen2", {"tie_word_embeddings": True}, {"kl": 0.1}),
    ("qwen3", {}, {"dtype": "bfloat16"}),
    ("phi", {}, {}),
    ("gpt2", {}, {"lora_rank": 2, "kl": 0.1}),
    ("llama", {}, {"lora_rank": 1, "dtype": "bfloat16"}),
]
# For each group, its samples' lengths: five micro-batches of work, then one sample for two ranks.
BATCHES = [[(20, 18), (19, 20, 17), (1, 2)], [(9,)]]


def batch(lengths):
    rng = np.random.default_rng(0)

    def scored(length):
        tokens = rng.integers(2, tiny.VOCABULARY, length).tolist()
        return Scored(Sample(0, tokens, [-3.0] * length), rng.random(), 0)

    return [
        PromptGroup([3, 4, 5 + i], Group(tuple(map(scored, group)), 0.3, "no_rescale"))
        for i, group in enumerate(lengths)
    ]


def compare(folder, kind, architecture, settings):
    if dist.get_rank() == 0:
        tiny.save(folder, kind, **architecture)
    dist.barrier()
    settings = {"dtype": "float32", "lr": 1e-3, "max_new_tokens": 20} | settings
    config = Config(model=str(folder), **settings)
    sharded = load_engine(config, read_card(config.model), 3, None).learner
    sharded.budget = Budget(micro_batch=26, without_recompute=24, head_chunk=8)

    device, dtype = hardware.choose(config)
    model = load_policy(config, None, dtype, device, 23)
    reference = (model if config.lora_rank else copy.deepcopy(model)) if config.kl else None
    single = Learner(
        config, model, Weights(model, dtype, config.lr), reference, Budget(999, 999, 99)
    )

    tolerance = 1e-5 if dtype == torch.float32 else 5e-2  # rounding, as sums differ in order
    for lengths in BATCHES:
        expected, actual = single.step(batch(lengths)), sharded.step(batch(lengths))
        for name in expected.keys() - {"packed_tokens"}:
            assert abs(actual[name] - expected[name]) <= tolerance * max(abs(expected[name]), 1), (
                name
            )
        for name, shard in sharded.weights.masters.items():
            rows = single.weights.masters[name].grad[sharded.weights.first_row(name) :][
                : len(shard)
            ]
            assert (shard.grad - rows).norm() <= tolerance * expected["grad_norm"], name


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for number, case in enumerate(CASES):
        compare(Path(sys.argv[1], str(number)), *case)
    dist.destroy_process_group()

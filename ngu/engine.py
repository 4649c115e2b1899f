"""Put a model, its learner and its sampler together on one device."""

import logging
import mmap
from dataclasses import dataclass
from pathlib import Path

import torch

from ngu import hardware
from ngu.config import Config
from ngu.learner.learner import Learner
from ngu.learner.weights import Weights
from ngu.memory import WISHES, measure_costs, plan_memory
from ngu.model.base import Model
from ngu.model.card import Card
from ngu.model.load import adopt, load_policy, read_weights
from ngu.model.tree import kernel_name
from ngu.sampler.embedded import EmbeddedSampler, Pace
from ngu.sampler.scheduler import Limits

log = logging.getLogger(__name__)

# Sequences in a decode step. Evaluation gets the first figure even where training needs fewer.
ROWS = {"cpu": (64, 256), "cuda": (512, 1024)}


@dataclass(frozen=True)
class Engine:
    sampler: EmbeddedSampler
    learner: Learner


def load_engine(config: Config, card: Card, longest_prompt: int, checkpoint: Path | None) -> Engine:
    device, dtype = hardware.choose(config)
    longest = min(longest_prompt + config.max_new_tokens, card.context)
    model = load_policy(config, checkpoint, dtype, device, longest)
    reference = None
    if config.kl and config.lora_rank:
        reference = model
    elif config.kl:
        reference = adopt(read_weights(config.model, dtype, device), longest)
    return build_engine(config, card, longest_prompt, model, reference, dtype)


def build_engine(
    config: Config,
    card: Card,
    longest_prompt: int,
    model: Model,
    reference: Model | None,
    dtype: torch.dtype,
) -> Engine:
    weights = Weights(model, dtype, config.lr)
    device, shape = weights.gradient.device, model.shape
    new_tokens = min(config.max_new_tokens, card.context)
    pace, (for_evaluation, most) = Pace.of(device, new_tokens), ROWS[device.type]
    rows = min(config.outstanding_rounds * config.samples_per_round, most)
    rows = max(rows, for_evaluation if config.eval_every else 0)

    longest = min(longest_prompt + new_tokens, card.context)
    padded = longest + pace.steps + 2 * pace.page_size
    costs = measure_costs(model, weights.gradient)
    free = hardware.free_bytes(device)
    plan = plan_memory(config, WISHES[device.type], costs, free, rows, (rows + 1) * padded, longest)

    size = plan.cache_tokens * costs.cached
    if plan.cache_in_gradient:
        memory = weights.gradient.view(torch.uint8)[:size].view(dtype)
    elif device.type == "cpu":  # zeros that take no memory until they are written
        memory = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=dtype)
    else:
        memory = torch.zeros(size // dtype.itemsize, dtype=dtype, device=device)
    limits = Limits(rows, new_tokens, card.context, card.stop_tokens)
    sampler = EmbeddedSampler(
        model, memory, limits, longest_prompt, config.temperature, pace, plan.cache_in_gradient
    )

    attention = kernel_name(device, dtype, shape.head_size, shape.score_cap)
    log.info(
        f"Model: {model.path} path, {str(dtype).removeprefix('torch.')} on {device}, "
        f"{'Triton' if device.type == 'cuda' else 'PyTorch'} kernels. "
        f"Sampler: {rows} sequences, a cache of {plan.cache_tokens:,} tokens"
        f"{', recomputed after each step' if plan.cache_in_gradient else ''}. "
        f"Learner: {attention} attention, micro-batches of "
        f"{plan.budget.micro_batch:,} tokens, recomputed above {plan.budget.without_recompute:,}."
    )
    return Engine(sampler, Learner(config, model, weights, reference, plan.budget))

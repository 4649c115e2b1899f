"""Put a model, its learner and its sampler together on one device."""

import logging
import mmap
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ngu import hardware
from ngu.config import Config
from ngu.learner.learner import Learner
from ngu.learner.weights import Weights
from ngu.memory import GIB, WISHES, measure_costs, plan_memory
from ngu.model.base import Model
from ngu.model.card import Card
from ngu.model.load import adopt, load_copy, load_policy, read_weights
from ngu.model.tree import kernel_name
from ngu.rollout import Sampler
from ngu.sampler.embedded import EmbeddedSampler, Pace
from ngu.sampler.scheduler import Limits
from ngu.workers.channel import BUCKET_BYTES

log = logging.getLogger(__name__)

# Sequences in a decode step. Evaluation gets the first figure even where training needs fewer.
ROWS = {"cpu": (64, 256), "cuda": (512, 1024)}
TOY_PARAMETERS = 1_000_000  # below this, a CPU spends longer on calls than on arithmetic


@dataclass(frozen=True)
class Engine:
    sampler: Sampler | None  # None where vLLM generates
    learner: Learner


def load_engine(config: Config, card: Card, longest_prompt: int, checkpoint: Path | None) -> Engine:
    model = load_model(config, card, longest_prompt, checkpoint)
    return equip(config, card, longest_prompt, model)


def load_model(config: Config, card: Card, longest_prompt: int, checkpoint: Path | None) -> Model:
    device, dtype = hardware.choose(config)
    return load_policy(config, checkpoint, dtype, device, card.longest(config, longest_prompt))


def equip(config: Config, card: Card, longest_prompt: int, model: Model) -> Engine:
    """Under torchrun all ranks do this together."""
    (device, dtype), longest = hardware.choose(config), card.longest(config, longest_prompt)
    weights: Weights
    if torch.distributed.is_initialized():
        from ngu.learner.sharded import ShardedWeights

        copy = partial(load_copy, config, dtype, device, longest)
        weights = ShardedWeights(model, dtype, config.lr, copy)
    else:
        weights = Weights(model, dtype, config.lr)
    reference = None
    if config.kl and config.lora_rank:
        reference = weights.whole
    elif config.kl:
        reference = adopt(read_weights(config.model, dtype, device), longest)
    return build_engine(config, card, longest_prompt, model, reference, weights)


def build_engine(
    config: Config,
    card: Card,
    longest_prompt: int,
    model: Model,
    reference: Model | None,
    weights: Weights,
) -> Engine:
    whole, shape = weights.whole, model.shape
    device, dtype = weights.gradient.device, whole.head.weight.dtype
    rows = -(-config.outstanding_rounds // weights.ranks) * config.samples_per_round
    for_evaluation, most = ROWS[device.type]
    rows = max(min(rows, most), for_evaluation if config.eval_every else 0)
    if config.sampler != "embedded":
        rows = 0

    longest = card.longest(config, longest_prompt)
    cache = _pace(config, card, whole).cache_tokens(rows, longest) if rows else 0
    costs = measure_costs(whole, weights.gradient)
    free = hardware.free_bytes(device) - weights.transient_bytes
    if not rows:  # weight sync's two buffers, and as much again as one for its communicator
        free -= 3 * max(BUCKET_BYTES[device.type], whole.head.weight.nbytes)
    # Ranks must cut a batch alike, so all plan for the one with the least memory.
    frees = torch.zeros(weights.ranks, dtype=torch.int64, device=device)
    frees[weights.rank] = free
    free = int(weights.sum_over_ranks(frees).min())
    kind = "bf16 cpu" if (device.type, dtype) == ("cpu", torch.bfloat16) else device.type
    wishes = WISHES["toy" if _is_toy(whole) else kind]
    plan = plan_memory(config, wishes, costs, free, rows, cache, longest)
    learner = Learner(config, model, weights, reference, plan.budget)
    log.info(
        f"Model: {model.path} path, {str(dtype).removeprefix('torch.')} on {device}, "
        f"{'Triton' if device.type == 'cuda' else 'PyTorch'} kernels.\n"
        f"Learner: {kernel_name(device, dtype, shape.head_size, shape.score_cap)} attention, "
        f"micro-batches of {plan.budget.micro_batch:,} tokens, "
        f"recomputed above {plan.budget.without_recompute:,}"
        f"{f', sharded over {weights.ranks} ranks' if weights.ranks > 1 else ''}."
    )
    if not rows:
        return Engine(None, learner)

    gradient = weights.gradient if plan.cache_in_gradient else None
    sampler = _embed(config, card, longest_prompt, whole, rows, plan.cache_tokens, gradient)
    return Engine(sampler, learner)


def load_frozen(config: Config, card: Card, longest_prompt: int, checkpoint: Path | None) -> Model:
    """A model that only generates: no fp32 copy, gradient or optimiser."""
    if config.lora_rank:
        return load_model(config, card, longest_prompt, checkpoint)
    (device, dtype), longest = hardware.choose(config), card.longest(config, longest_prompt)
    return adopt(read_weights(checkpoint or config.model, dtype, device), longest)


def embed_alone(config: Config, card: Card, longest_prompt: int, model: Model) -> Sampler:
    """A sampler with no learner to share the memory with."""
    head, longest = model.head.weight, card.longest(config, longest_prompt)
    rows = ROWS[head.device.type][1]
    # The logits, and the fp32 copies that top-p and the sampling twin make of them.
    free = hardware.free_bytes(head.device) - 16 * rows * len(head) - 2 * GIB
    affordable = max(free // (model.shape.cached_per_token * head.element_size()), 1)
    tokens = min(_pace(config, card, model).cache_tokens(rows, longest), affordable)
    return _embed(config, card, longest_prompt, model, rows, config.cache_tokens or tokens, None)


def _embed(
    config: Config,
    card: Card,
    longest_prompt: int,
    model: Model,
    rows: int,
    cache_tokens: int,
    borrowed: Tensor | None,
) -> Sampler:
    device, dtype = model.head.weight.device, model.head.weight.dtype
    size = cache_tokens * model.shape.cached_per_token * dtype.itemsize
    if borrowed is not None:
        memory = borrowed.view(torch.uint8)[:size].view(dtype)
    elif device.type == "cpu":  # zeros that take no memory until they are written
        memory = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=dtype)
    else:
        memory = torch.zeros(size // dtype.itemsize, dtype=dtype, device=device)
    log.info(
        f"Sampler: {rows} sequences, a cache of {cache_tokens:,} tokens"
        f"{'' if borrowed is None else ', recomputed after each step'}."
    )
    limits = Limits(rows, min(config.max_new_tokens, card.context), card.context, card.stop_tokens)
    pace = _pace(config, card, model)
    return EmbeddedSampler(
        model, memory, limits, longest_prompt, config.temperature, pace, borrowed is not None
    )


def _pace(config: Config, card: Card, model: Model) -> Pace:
    new_tokens = min(config.max_new_tokens, card.context)
    return Pace.of(model.head.weight.device, new_tokens, _is_toy(model))


def _is_toy(model: Model) -> bool:
    size = sum(parameter.numel() for parameter in model.parameters())
    return size < TOY_PARAMETERS and not model.head.weight.is_cuda

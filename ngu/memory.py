"""Share out the memory that the weights leave between the KV cache and the learner."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ngu.config import Config
from ngu.errors import NguError
from ngu.learner.learner import Budget
from ngu.learner.packing import COPY_COST
from ngu.model.base import Model
from ngu.model.tree import Tree

GIB = 1 << 30
PROBE_TOKENS = 16
SLACK = 1.1  # for gradients in flight and the allocator's gaps


@dataclass(frozen=True)
class Wishes:
    """Sizes past which a device gains no speed."""

    micro_batch: int
    least_micro_batch: int  # below this, recomputing activations is the smaller loss
    head_chunk: int
    reserve_bytes: int  # for CUDA graphs and library workspaces


WISHES = {
    "cpu": Wishes(512, 128, 256, GIB // 4),
    # Each micro-batch adds its gradient to the fp32 total in a pass of its own.
    "bf16 cpu": Wishes(2048, 128, 512, GIB // 4),
    "toy": Wishes(4096, 128, 2048, GIB // 4),  # a very small model on a CPU
    "cuda": Wishes(32768, 1024, 8192, GIB),
}


@dataclass(frozen=True)
class Costs:
    """Bytes for each token, but for the gradient's, which are a total."""

    cached: int
    activations: int
    recomputed: int  # what activations take with recomputation
    logits: int
    gradient: int


@dataclass(frozen=True)
class Plan:
    budget: Budget
    cache_tokens: int
    cache_in_gradient: bool  # sampler and learner take turns with the gradient's memory


def plan_memory(
    config: Config, wishes: Wishes, costs: Costs, free: int, rows: int, cache: int, longest: int
) -> Plan:
    """`rows` sequences decode at once; they could fill `cache` tokens, and one `longest`.

    Without an embedded sampler, `rows` and `cache` are 0.
    """
    free -= wishes.reserve_bytes + 2 * rows * costs.logits
    longest = int(longest * (1 + COPY_COST)) + 1
    for_logits = min(free // 8, free - longest * costs.recomputed)
    head_chunk = max(min(wishes.head_chunk, for_logits // costs.logits), 64)
    free -= head_chunk * costs.logits
    least = min(wishes.least_micro_batch * costs.activations, free // 2)
    least = max(least, longest * costs.recomputed)
    if least > free:
        raise NguError(
            f"training on sequences of the longest length needs {(least - free) / GIB:.1f} GiB "
            "more memory than is free. Lower --max-new-tokens, set --lora-rank, or drop --kl"
        )

    # The learner gains little past a few thousand tokens, so it gets a quarter if space is short.
    wanted = (config.micro_batch_tokens or wishes.micro_batch) * costs.activations
    affordable = (free - max(least, min(wanted, free // 4))) // costs.cached
    cache_tokens = (config.cache_tokens or min(cache, affordable)) if rows else 0
    borrowable = min(cache, costs.gradient // costs.cached)
    in_gradient = not config.cache_tokens and borrowable > affordable
    if in_gradient:
        cache_tokens = borrowable
    else:
        free -= cache_tokens * costs.cached
    if free < least:
        raise NguError(f"--cache-tokens {cache_tokens} leaves the learner too little memory")

    plain = free // costs.activations
    fits = plain if plain >= wishes.least_micro_batch else free // costs.recomputed
    micro_batch = config.micro_batch_tokens or min(wishes.micro_batch, fits)
    # Half, since masked attention copies a long prompt's keys more often than the probe's.
    whole_group = config.micro_batch_tokens or fits // 2
    return Plan(Budget(micro_batch, plain, head_chunk, whole_group), cache_tokens, in_gradient)


def measure_costs(model: Model, gradient: Tensor) -> Costs:
    """Count what autograd saves on a short sequence, which holds for any architecture."""
    head = model.head.weight
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        if (address := tensor.untyped_storage().data_ptr()) not in weights:
            saved[address] = tensor.detach()  # kept, so that its address is not used again

    tree = Tree([np.zeros(PROBE_TOKENS, np.int64)], head.device)
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda _: head):
        model(tree.tokens, tree.positions, tree)
    total = sum(t.untyped_storage().nbytes() for t in saved.values()) / PROBE_TOKENS
    layer, inputs = total / model.shape.layers, 2 * head[0].nbytes * model.shape.layers
    activations = int(SLACK * (total + layer))
    return Costs(
        cached=model.shape.cached_per_token * head.element_size(),
        activations=activations,
        recomputed=int(SLACK * (inputs + 2 * layer)) if model.blocks else activations,
        logits=head[:, 0].nbytes if head.is_cuda else 8 * len(head),  # the twin makes an fp32 copy
        gradient=gradient.nbytes,
    )

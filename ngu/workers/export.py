"""A policy's weights as its checkpoint would name them, which is what vLLM loads."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ngu.model.base import Model, without_peft
from ngu.model.fused import FusedModel


def exported(model: Model) -> Iterator[tuple[str, Tensor]]:
    """Tied weights come once. An adapter is merged into a copy, one layer at a time."""
    plain, adapters = without_peft(model.original), defaultdict[int, list[Any]](list)
    for layer in (module for module in plain.modules() if hasattr(module, "get_delta_weight")):
        base = layer.get_param() if hasattr(layer, "get_param") else layer.weight
        adapters[id(base)].append(layer)

    seen = set()
    for name, stored in plain.state_dict(keep_vars=True).items():
        if id(stored) in seen or "lora_" in name:
            continue
        seen.add(id(stored))
        name, tensor = name.replace(".base_layer", ""), stored.detach()
        for layer in adapters.get(id(stored), ()):
            tensor = (tensor + layer.get_delta_weight("default").detach()).to(stored.dtype)
        if isinstance(model, FusedModel):
            yield name, tensor
        else:  # transformers renames some models' weights as it loads, and stacks experts
            yield from revert_weight_conversion(plain, {name: tensor}).items()

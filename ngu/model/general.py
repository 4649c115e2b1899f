"""The general path: a transformers model runs its own layers, with our attention plugged in.

A model asks transformers for a mask and hands it to each layer's attention. Ours is a `Mask`, which
describes instead of listing. Model code that computes with it fails, and so the model is refused.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from ngu.kernels.loss import Head
from ngu.kernels.matmul import project
from ngu.kernels.paged_context import AttentionRule
from ngu.kernels.softmax import to_logits_torch
from ngu.model.base import Attention, Model, without_peft

OWN_ATTENTION = "its layers have an attention or a mask of their own (as for ALiBi), or none"

# Read only as masks are made. From there it travels in the mask: some layers drop keyword
# arguments, and recomputed ones run after the forward pass has returned.
_attention: ContextVar[Attention] = ContextVar("attention")


@dataclass(frozen=True)
class Mask:
    attention: Attention
    window: int | None
    sees: Callable[..., Tensor]  # the model's own rule, of (batch, head, query, key)


class GeneralModel(Model):
    path = "general"

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original = original
        plain = without_peft(original)
        self.blocks = [m for m in plain.modules() if isinstance(m, GradientCheckpointingLayer)]
        self.scale, self.cap = _measure_head(plain)
        AttentionInterface.register("ngu", _attend)
        AttentionMaskInterface.register("ngu", _mask)
        if plain._can_set_attn_implementation():
            plain.set_attn_implementation("ngu")
        if plain.config.get_text_config()._attn_implementation != "ngu":
            raise TypeError(OWN_ATTENTION)
        vars(self)["plain"] = plain  # not a submodule: `original` holds its parameters
        for layer in plain.modules():
            if type(layer) is nn.Linear and layer.weight.is_cpu:
                vars(layer)["forward"] = MethodType(_linear, layer)

    @property
    def head(self) -> Head:
        layer = vars(self)["plain"].get_output_embeddings()
        return Head(layer.weight, layer.bias, self.scale, self.cap)

    def forward(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """Run the whole model, but take the output layer's input and leave it no rows."""
        plain, hidden = vars(self)["plain"], []

        def take(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            hidden.append(inputs[0][0])
            return inputs[0][:, :0]

        previous = _attention.set(attention)
        try:
            with plain.get_output_embeddings().register_forward_pre_hook(take):
                plain(
                    input_ids=tokens[None],
                    position_ids=positions[None],
                    # Without one, transformers waits for the device to find where sequences start.
                    attention_mask=torch.ones_like(tokens[None]),
                    use_cache=False,
                )
        finally:
            _attention.reset(previous)
        return hidden[0].to(self.head.weight.dtype)  # some models keep their residual in fp32


def _linear(layer: nn.Linear, input: Tensor) -> Tensor:
    """The sampler's products have few rows, for which `project` is up to twice as fast."""
    if torch.is_grad_enabled() or not input.numel():
        return F.linear(input, layer.weight, layer.bias)
    out = project(input.reshape(-1, input.shape[-1]), layer.weight, layer.bias)
    return out.contiguous().view(*input.shape[:-1], -1)


@torch.no_grad()
def _measure_head(plain: Any) -> tuple[float, float | None]:
    """Find the logits' scale and soft cap, which each family names and applies in its own way."""
    layer = plain.get_output_embeddings()
    if not isinstance(layer, nn.Linear):
        raise TypeError("its output layer is not a plain linear layer")
    # Where a cap does nothing, where it is all that is left, and in between.
    values = torch.tensor([2.0**-10, 2.0**40, -40, 7], device=layer.weight.device)
    raw = values[None, :, None].repeat(1, 1, layer.out_features)
    with layer.register_forward_hook(lambda *_: raw.clone()):
        logits = plain(input_ids=torch.ones_like(raw[..., 0]).long(), use_cache=False).logits
    scale, reach = (logits[0, :2, 0] / values[:2]).tolist()
    cap = logits[0, 1, 0].item() if reach < scale / 2 else None
    if logits.shape != raw.shape or not logits.allclose(to_logits_torch(raw, scale, cap), 1e-4):
        raise TypeError("it changes its logits by more than a scale and a soft cap")
    return scale, cap


def _mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Mask:
    return Mask(_attention.get(), local_size, mask_function)


def _attend(
    module: nn.Module,
    query: Tensor,  # [1, heads, T, D], like key and value
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The window comes from the mask, as in eager attention. Not every layer also names it."""
    if not isinstance(attention_mask, Mask):
        raise TypeError(OWN_ATTENTION)
    for name, option in options.items():
        if isinstance(option, Tensor) and name != "position_ids":
            raise TypeError(f"its attention takes sinks, a bias or a choice of keys ({name})")
    attention, size = attention_mask.attention, value.shape[-1]
    if note := getattr(attention, "note_mask", None):
        note(attention_mask)
    if size < key.shape[-1]:  # latent attention
        value = F.pad(value, (0, key.shape[-1] - size))
    kv = torch.cat([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=1).to(value.dtype)
    cache, slots = attention.destination()
    if cache is not None:
        cache[slots] = kv.to(cache.dtype)
        kv = cache
    scores = AttentionRule(scaling or query.shape[-1] ** -0.5, attention_mask.window, softcap)
    out = attention(query[0].transpose(0, 1).to(kv.dtype).contiguous(), kv, scores)
    return out[None, ..., :size].to(value.dtype).contiguous(), None

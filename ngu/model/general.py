"""The general path: a transformers model runs its own layers, with our attention plugged in."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from ngu.kernels.loss import Head
from ngu.kernels.paged_attention import Scores
from ngu.model.base import Attention, Model


class GeneralModel(Model):
    path = "general"

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original = original
        plain = original.get_base_model() if hasattr(original, "peft_config") else original
        AttentionInterface.register("ngu", _attend)
        plain.set_attn_implementation("ngu")
        vars(self)["body"] = plain.base_model
        self.blocks = [m for m in plain.modules() if isinstance(m, GradientCheckpointingLayer)]

        config, output = plain.config.get_text_config(), plain.get_output_embeddings()
        if not isinstance(output, nn.Linear):
            raise TypeError("its head is not a plain linear layer; keep it out of --lora-targets")
        scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
        cap = getattr(config, "final_logit_softcapping", None)
        self.head = Head(output.weight, output.bias, scale, cap)

    def forward(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        output = vars(self)["body"](
            input_ids=tokens[None],
            position_ids=positions[None],
            use_cache=False,
            ngu_attention=attention,
        )
        return output.last_hidden_state[0]


def _attend(
    module: nn.Module,
    query: Tensor,  # [1, heads, T, D], like key and value
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    ngu_attention: Attention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or options.get("s_aux") is not None:
        raise TypeError("its attention has a mask, a bias or sinks of its own")
    if key.shape != value.shape:
        raise TypeError("its keys and values differ in size")
    kv = torch.cat([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=1).to(value.dtype)
    cache, slots = ngu_attention.destination()
    if cache is not None:
        cache[slots] = kv
        kv = cache
    scores = Scores(scaling or query.shape[-1] ** -0.5, sliding_window, softcap)
    return ngu_attention(query[0].transpose(0, 1).to(kv.dtype), kv, scores)[None], None

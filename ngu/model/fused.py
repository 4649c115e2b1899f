"""The fast path: Llama, Mistral, Qwen2 and Qwen3, with merged projections and fused kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ngu.kernels.loss import Head
from ngu.kernels.matmul import accumulate, project
from ngu.kernels.norm import add_norm
from ngu.kernels.paged_attention import AttentionRule
from ngu.kernels.rope import rope
from ngu.kernels.swiglu import swiglu
from ngu.model.base import Attention, Model, gradient_of, point_at


class FusedModel(Model):
    path = "fused"

    @staticmethod
    def fits(config: Any) -> bool:
        known = config.model_type in ("llama", "mistral", "qwen2", "qwen3")
        return known and config.hidden_act == "silu"

    def __init__(self, original: Any) -> None:
        super().__init__()
        vars(self)["original"] = original  # not a submodule: its parameters are views of ours
        body, config = original.model, original.config
        tied = original.lm_head.weight is body.embed_tokens.weight
        self.embedding = _merge(body.embed_tokens.weight)
        self.layers = nn.ModuleList(Layer(layer, config) for layer in body.layers)
        self.norm = _merge(body.norm.weight)
        self.output = self.embedding if tied else _merge(original.lm_head.weight)
        self.blocks = list(self.layers)
        self.eps: float = config.rms_norm_eps
        self.frequencies: Tensor = body.rotary_emb.inv_freq.float()
        self.rope_gain: float = body.rotary_emb.attention_scaling

    @property
    def head(self) -> Head:
        return Head(self.output)

    def forward(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        angles = positions[:, None] * self.frequencies
        turns = torch.cat([angles.cos(), angles.sin()], dim=1) * self.rope_gain
        embed = _Embed.apply if _adds_up(self.embedding) else F.embedding
        x, residual = embed(tokens, self.embedding), None
        for layer in self.layers:
            x, residual = layer(x, residual, turns, attention)
        return add_norm(x, residual, self.norm, self.eps)[0]


class Layer(nn.Module):
    def __init__(self, original: Any, config: Any) -> None:
        super().__init__()
        a, mlp = original.self_attn, original.mlp
        self.attention_norm = _merge(original.input_layernorm.weight)
        self.qkv = Linear(a.q_proj, a.k_proj, a.v_proj)
        self.qk_norm = _merge(a.q_norm.weight, a.k_norm.weight) if hasattr(a, "q_norm") else None
        self.out = Linear(a.o_proj)
        self.mlp_norm = _merge(original.post_attention_layernorm.weight)
        self.gate_up = Linear(mlp.gate_proj, mlp.up_proj)
        self.down = Linear(mlp.down_proj)
        windowed = config if config.model_type == "mistral" else a
        self.scores = AttentionRule(a.scaling, getattr(windowed, "sliding_window", None))
        self.kv_heads, self.size = config.num_key_value_heads, a.head_dim
        self.eps = config.rms_norm_eps

    def forward(
        self, x: Tensor, residual: Tensor | None, turns: Tensor, attention: Attention
    ) -> tuple[Tensor, Tensor]:
        """Each branch's output is added to the residual by the norm that follows it."""
        x, residual = add_norm(x, residual, self.attention_norm, self.eps)
        qkv = self.qkv(x).unflatten(1, (-1, self.size))
        norm = None if self.qk_norm is None else self.qk_norm.view(2, self.size)
        q, kv = rope(qkv, self.kv_heads, turns, norm, self.eps, *attention.destination())
        x = self.out(attention(q, kv, self.scores).flatten(1))
        x, residual = add_norm(x, residual, self.mlp_norm, self.eps)
        return self.down(swiglu(self.gate_up(x))), residual


class Linear(nn.Module):
    """One or more linear layers that read the same input, as one product."""

    def __init__(self, *parts: nn.Linear) -> None:
        super().__init__()
        self.weight = _merge(*(part.weight for part in parts))
        self.bias = None if parts[0].bias is None else _merge(*(part.bias for part in parts))

    def forward(self, x: Tensor) -> Tensor:
        op = _Project.apply if _adds_up(self.weight) else project
        return op(x, self.weight, self.bias)


def _merge(*parts: Tensor) -> nn.Parameter:
    """Join parameters along their rows, and make each a view of the result."""
    merged = nn.Parameter(torch.cat([part.data for part in parts]))
    vars(merged)["parts"] = parts
    point_at(merged, merged.data)
    return merged


def _adds_up(weight: Tensor) -> bool:
    """Whether to add its gradient straight to an fp32 total, as the two functions below do.

    Autograd would first write it out in full, once for each micro-batch. FSDP needs just that.
    """
    return torch.is_grad_enabled() and gradient_of(weight) is not None


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight
        return project(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        total = gradient_of(ctx.weight)
        assert total is not None
        accumulate(total, grad.T, *ctx.saved_tensors)
        return project(grad, ctx.weight.T), None, grad.sum(0) if ctx.needs_input_grad[2] else None


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> Tensor:
        ctx.tokens, ctx.weight = tokens, weight
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        total = gradient_of(ctx.weight)
        assert total is not None
        total.index_add_(0, ctx.tokens, grad.to(total.dtype))
        return None, None

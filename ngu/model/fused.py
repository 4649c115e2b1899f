"""The fast path: Llama, Mistral, Qwen2 and Qwen3, with merged projections and fused kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ngu.kernels.loss import Head
from ngu.kernels.norm import add_norm
from ngu.kernels.paged_context import AttentionRule
from ngu.kernels.rope import rope, to_turns
from ngu.kernels.swiglu import swiglu
from ngu.model.base import Attention, Model, without_peft
from ngu.model.linear import Linear, embed, merge


class FusedModel(Model):
    path = "fused"

    @staticmethod
    def fits(config: Any) -> bool:
        known = config.model_type in ("llama", "mistral", "qwen2", "qwen3")
        return known and config.hidden_act == "silu"

    def __init__(self, original: Any) -> None:
        super().__init__()
        vars(self)["original"] = original  # not a submodule: its parameters are views of ours
        plain = without_peft(original)
        body, config = plain.model, plain.config
        tied = plain.lm_head.weight is body.embed_tokens.weight
        self.embedding = merge(body.embed_tokens.weight)
        self.layers = nn.ModuleList(Layer(layer, config) for layer in body.layers)
        self.norm = merge(body.norm.weight)
        self.output = self.embedding if tied else merge(plain.lm_head.weight)
        self.blocks = list(self.layers)
        self.eps: float = config.rms_norm_eps
        self.frequencies: Tensor = body.rotary_emb.inv_freq.float()
        self.rope_gain: float = body.rotary_emb.attention_scaling
        # Adapters are not merged, so their optimiser state has the same names on either path.
        theirs = {p: name for name, p in original.named_parameters("original")}
        self.stored_names = {name: theirs[p] for name, p in self.named_parameters() if p in theirs}

    @property
    def head(self) -> Head:
        return Head(self.output)

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        linears = [module for module in self.modules() if isinstance(module, Linear)]
        try:
            for linear in linears:
                linear.adapting = False
            yield
        finally:
            for linear in linears:
                linear.adapting = True

    def forward(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        turns = to_turns(positions[:, None] * self.frequencies) * self.rope_gain
        x, residual = embed(tokens, self.embedding), None
        for layer in self.layers:
            x, residual = layer(x, residual, turns, attention)
        return add_norm(x, residual, self.norm, self.eps)[0]


class Layer(nn.Module):
    def __init__(self, original: Any, config: Any) -> None:
        super().__init__()
        a, mlp = original.self_attn, original.mlp
        self.attention_norm = merge(original.input_layernorm.weight)
        self.qkv = Linear(a.q_proj, a.k_proj, a.v_proj)
        self.qk_norm = merge(a.q_norm.weight, a.k_norm.weight) if hasattr(a, "q_norm") else None
        self.out = Linear(a.o_proj)
        self.mlp_norm = merge(original.post_attention_layernorm.weight)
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

"""What the sampler and the learner ask of a model.

T tokens, H hidden, Q query heads, K key-value heads, D head size.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from ngu.kernels.loss import Head
from ngu.kernels.paged_context import AttentionRule


class Attention(Protocol):
    """Decides which tokens see which. A model calls both methods once a layer, in order."""

    def destination(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The next layer's cache [slots, 2 K, D] and each token's slot, if there is a cache."""

    def __call__(self, q: Tensor, kv: Tensor, scores: AttentionRule) -> Tensor:
        """q [T, Q, D] -> [T, Q, D]. `kv` is the cache, or else these tokens' [T, 2 K, D]."""


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    score_cap: float | None

    @property
    def cached_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size


class Model(nn.Module):
    """Called with (tokens [T], positions [T], attention), it returns hidden states [T, H]."""

    path: str  # its name in the log
    shape: Shape
    blocks: Sequence[nn.Module]  # the units of activation recomputation
    original: Any  # the transformers or peft model, which shares its weights and saves them
    stored_names: Mapping[str, str] = {}  # of parameters, where a checkpoint's differ

    @property
    def head(self) -> Head:
        """As it is now: under FSDP its weight is whole only during a forward and backward pass."""
        raise NotImplementedError

    def without_adapter(self) -> AbstractContextManager[None]:
        """Run as the base model that LoRA started from."""
        return self.original.disable_adapter()


def without_peft(original: Any) -> Any:
    """The transformers model inside, whose layers keep their adapters."""
    return original.get_base_model() if hasattr(original, "peft_config") else original


def point_at(parameter: Tensor, data: Tensor) -> None:
    """Give a parameter other memory, and with it the parts that it was merged from."""
    parameter.data = data
    if parts := getattr(parameter, "parts", None):
        for part, view in zip(parts, data.split([len(part) for part in parts]), strict=True):
            part.data = view


def gradient_of(parameter: Tensor | None) -> Tensor | None:
    """The fp32 tensor in which a trained parameter's gradient adds up. See `Weights`."""
    return getattr(parameter, "fp32_grad", None)

"""Real architectures with random weights, so that speed can be measured without a network."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
SHAPES = {
    "tiny": ("qwen3", 64, 128, 2, 4, 2, 16, 512),
    "SmolLM2-135M": ("llama", 576, 1536, 30, 9, 3, 64, 49_152),
    # A quarter of SmolLM2-135M's depth and vocabulary, so that two cores can time long jobs.
    "quarter": ("llama", 576, 1536, 8, 9, 3, 64, 12_288),
    "quarter-152k": ("llama", 576, 1536, 8, 9, 3, 64, 151_936),
    "quarter-general": ("granite", 576, 1536, 8, 9, 3, 64, 12_288),
    "Qwen2.5-0.5B": ("qwen2", 896, 4864, 24, 14, 2, 64, 151_936),
    "Qwen3-0.6B": ("qwen3", 1024, 3072, 28, 16, 8, 128, 151_936),
    "Qwen3-4B": ("qwen3", 2560, 9728, 36, 32, 8, 128, 151_936),
}
CONTEXT = 32_768


def config_of(name: str, **changes: Any) -> Any:
    kind, *sizes = SHAPES[name]
    common = {"tie_word_embeddings": True, "max_position_embeddings": CONTEXT, "eos_token_id": 0}
    return AutoConfig.for_model(kind, **dict(zip(FIELDS, sizes, strict=True)) | common | changes)


def random_model(name: str, device: torch.device, **changes: Any) -> Any:
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config_of(name, **changes)).eval()


def matrix_parameters(config: Any) -> tuple[int, int]:
    """The weights that take part in products: in the layers, and in the head."""
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads)
    layer = config.hidden_size * (heads * config.head_dim + 3 * config.intermediate_size)
    return config.num_hidden_layers * layer, config.hidden_size * config.vocab_size

"""What is known of a model before its weights load."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
)

from ngu.errors import NguError

UNLIMITED_CONTEXT = 1 << 20


@dataclass(frozen=True)
class Card:
    tokenizer: Any
    stop_tokens: frozenset[int]
    context: int  # the most tokens of prompt and completion together


def read_card(name: str) -> Card:
    if (Path(name) / "adapter_config.json").exists():
        raise NguError(f"{name} is a LoRA adapter. Give --model its merged export, or its base")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise NguError(f"cannot load --model {name}: {error}") from error
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise NguError(f"{name} is a {config.model_type} model, not a causal language model")
    if getattr(config, "quantization_config", None):
        raise NguError(f"{name} is quantised. Train its full-precision version")

    # Of the generation config only the stop tokens count. Its top-k, temperature and the like
    # would make the samples of a round near copies.
    try:
        generation = GenerationConfig.from_pretrained(name)
    except OSError:  # the file is optional
        generation = GenerationConfig.from_model_config(config)
    stops: set[int] = set()
    for declared in (tokenizer.eos_token_id, generation.eos_token_id):
        stops.update([declared] if isinstance(declared, int) else declared or ())

    text = config.get_text_config()
    context = getattr(text, "max_position_embeddings", None) or UNLIMITED_CONTEXT
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this length it changes every earlier position
        context = rope["original_max_position_embeddings"]
    return Card(tokenizer, frozenset(stops), context)

"""What is known of a model before its weights load."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.utils import cached_file

from ngu.config import Config
from ngu.errors import NguError

UNLIMITED_CONTEXT = 1 << 20
CONTEXT_SETTINGS = ("max_position_embeddings", "max_target_positions")
_ANSWER = "0123210"


@dataclass(frozen=True)
class Card:
    tokenizer: Any
    stop_tokens: frozenset[int]
    context: int  # the most tokens of prompt and completion together

    def longest(self, config: Config, longest_prompt: int) -> int:
        """The most tokens in any sequence of a run."""
        return min(longest_prompt + config.max_new_tokens, self.context)


def read_card(name: str) -> Card:
    if (Path(name) / "adapter_config.json").exists():
        raise NguError(f"{name} is a LoRA adapter. Give --model its merged export, or its base")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # each file has its own parser, with its own errors
        where = "" if Path(name).is_dir() else ", which is no folder here, from the hub"
        raise NguError(f"cannot load --model {name}{where}: {error}") from error
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise NguError(f"{name} is a {config.model_type} model, not a causal language model")
    if getattr(config, "quantization_config", None):
        raise NguError(f"{name} is quantised. Train its full-precision version")

    # Of the generation config only the stop tokens count. Its top-k, temperature and the like
    # would make the samples of a round near copies.
    text, generation = config.get_text_config(), read_generation(name)
    stops = _end_of_turn(tokenizer)
    for source in (tokenizer, generation, config, text):
        declared = getattr(source, "eos_token_id", None)
        stops.update([declared] if isinstance(declared, int) else declared or ())
    return Card(tokenizer, frozenset(stops), _context(text))


def read_generation(name: str | Path) -> GenerationConfig | None:
    try:
        path = cached_file(name, "generation_config.json")
    except OSError:  # the file is optional
        return None
    try:
        settings = dict(json.loads(Path(str(path)).read_bytes()))
    except (TypeError, ValueError) as error:
        raise NguError(f"{path} is damaged: {error}") from error
    return savable(settings)


def savable(settings: dict[str, Any]) -> GenerationConfig:
    """A generation config, cut down to its tokens if transformers would not save it."""
    try:
        generation = GenerationConfig(**settings)
        generation.validate(strict=True)
    except (TypeError, ValueError):  # such as a temperature without do_sample, or a pad of -1
        tokens = {key: settings.get(key) for key in ("bos_token_id", "eos_token_id")}
        return GenerationConfig(**tokens)
    return generation


def _end_of_turn(tokenizer: Any) -> set[int]:
    """The special token that closes an answer in the chat template. Base models omit to list it."""
    chat = [{"role": "user", "content": "1"}, {"role": "assistant", "content": _ANSWER}]
    try:
        _, found, after = tokenizer.apply_chat_template(chat, tokenize=False).rpartition(_ANSWER)
    except Exception:  # there is none, or it objects; rendering the prompts reports that
        return set()
    first = tokenizer.encode(after.lstrip(), add_special_tokens=False)[:1] if found else []
    added = tokenizer.added_tokens_decoder
    return {token for token in first if token in added and added[token].special}


def _context(text: Any) -> int:
    limits = [getattr(text, name, None) for name in CONTEXT_SETTINGS]
    rope = getattr(text, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):  # one for the model, or one for each type of layer
        # Past this length it changes every earlier position.
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            limits.append(each["original_max_position_embeddings"])
    return min((limit for limit in limits if limit and limit > 0), default=UNLIMITED_CONTEXT)

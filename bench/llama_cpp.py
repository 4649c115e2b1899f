"""llama.cpp as a peer. Its benchmark prefills and decodes, but unlike ours does not sample."""

import json
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import torch

PROGRAM = "llama-batched-bench"
OPTIONS = [("-fa", flash, cache) for flash in ("on", "off") for cache in ("-kvu", "-no-kvu")]
TYPES = {torch.float32: "f32", torch.bfloat16: "bf16"}


def save_random(config: Any, dtype: torch.dtype, path: Path) -> None:
    """A Llama of this shape, with tied embeddings and no tokenizer."""
    import gguf

    hidden, inner, size = config.hidden_size, config.intermediate_size, config.head_dim
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")

    layer = {"attn_norm": (hidden,), "attn_q": (heads * size, hidden)}
    layer |= dict.fromkeys(("attn_k", "attn_v"), (kv_heads * size, hidden))
    layer |= {"attn_output": (hidden, heads * size), "ffn_norm": (hidden,)}
    layer |= dict.fromkeys(("ffn_gate", "ffn_up"), (inner, hidden)) | {"ffn_down": (hidden, inner)}
    shapes = {"token_embd": (config.vocab_size, hidden), "output_norm": (hidden,)}
    for number in range(config.num_hidden_layers):
        shapes |= {f"blk.{number}.{name}": shape for name, shape in layer.items()}
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            kind = gguf.GGMLQuantizationType[TYPES[dtype].upper()]
            values = gguf.quantize(0.02 * torch.randn(shape).numpy(), kind)
            writer.add_tensor(f"{name}.weight", values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds(
    model: Path, dtype: torch.dtype, rows: int, prompt: int, new: int, options: tuple[str, ...]
) -> float:
    """By its own clock, after its warm-up, for `rows` completions of one prompt."""
    context = prompt + rows * new if "-kvu" in options else rows * (prompt + new)
    flags = {"-m": model, "-t": torch.get_num_threads(), "-c": context + 256}
    flags |= {"-npl": rows, "-npp": prompt, "-ntg": new, "-ctk": TYPES[dtype], "-ctv": TYPES[dtype]}
    words = [str(word) for pair in flags.items() for word in pair]
    command = [PROGRAM, *words, *options, "-pps", "--output-format", "jsonl"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    [line] = (line for line in printed.splitlines() if line.startswith("{"))
    return json.loads(line)["t"]

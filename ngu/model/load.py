"""Load a model, and refuse it unless we reproduce the logits of its own forward pass."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from ngu.config import Config
from ngu.errors import NguError
from ngu.kernels.paged_attention import Scores
from ngu.kernels.softmax import to_logits_torch
from ngu.model.base import Model, Shape
from ngu.model.fused import FusedModel
from ngu.model.general import GeneralModel
from ngu.model.tree import Tree

# Of the logits' spread. Rounding gives about 1e-6 in fp32 and 2e-2 in bf16.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15}
WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "window_size")


def read_weights(source: str | Path, dtype: torch.dtype, device: torch.device) -> Any:
    try:
        original, report = AutoModelForCausalLM.from_pretrained(
            source,
            dtype=dtype,
            attn_implementation="eager",  # the only one with every feature of every model
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise NguError(f"cannot load the weights of {source}: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise NguError(f"{source} lacks {len(missing)} of its weights, such as {missing[0]}")
    return original.to(device)


def load_policy(
    config: Config, checkpoint: Path | None, dtype: torch.dtype, device: torch.device, longest: int
) -> Model:
    """The model to train, with its trained parameters still in fp32."""
    if not config.lora_rank:
        return adopt(read_weights(checkpoint or config.model, torch.float32, device), longest)

    import peft

    source = Path(config.model).resolve() if Path(config.model).exists() else config.model
    base = read_weights(source, dtype, device)
    if checkpoint:
        return adopt(peft.PeftModel.from_pretrained(base, checkpoint, is_trainable=True), longest)
    lora = peft.LoraConfig(
        task_type=peft.TaskType.CAUSAL_LM,
        r=config.lora_rank,
        lora_alpha=config.lora_alpha or 2 * config.lora_rank,  # type: ignore[arg-type]
        target_modules=list(config.lora_targets) or "all-linear",
    )
    with torch.random.fork_rng():
        torch.manual_seed(config.seed)
        try:
            return adopt(peft.get_peft_model(base, lora), longest)
        except ValueError as error:
            raise NguError(f"cannot add LoRA to {config.model}: {error}") from error


@torch.no_grad()
def adopt(original: Any, longest: int) -> Model:
    """Wrap a transformers or peft model, for sequences of up to `longest` tokens."""
    original.eval()  # no dropout
    fast = FusedModel.fits(original.config) and not hasattr(original, "peft_config")
    try:
        return _checked(FusedModel if fast else GeneralModel, original, longest)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # someone else's model code can object in any way
        raise NguError(
            f"cannot train this {original.config.model_type} model exactly: {error}"
        ) from error


def _checked(kind: type[FusedModel | GeneralModel], original: Any, longest: int) -> Model:
    # Two sequences share a prefix and a third stands alone, so that anything that leaks along the
    # packed order (recurrent state, a convolution, positions that keep counting) shows.
    embedding = original.get_input_embeddings().weight
    sequences = np.random.default_rng(0).integers(len(embedding), size=(3, min(longest, 12)))
    sequences[1, :5] = sequences[0, :5]
    inputs = torch.from_numpy(sequences).to(embedding.device)
    expected = original(input_ids=inputs, use_cache=False).logits.float()

    model = kind(original)
    probe = _Probe(list(sequences), embedding.device)
    hidden = model(probe.tokens, probe.positions, probe)[np.stack(probe.paths)]
    if len(set(probe.shapes)) != 1:
        raise TypeError(
            "its layers' attention heads differ in shape"
            if probe.shapes
            else "its layers do not use transformers' attention interface"
        )
    model.shape = Shape(len(probe.shapes), *probe.shapes[0])

    head = model.head
    raw = torch.nn.functional.linear(hidden, head.weight, head.bias)
    error = (to_logits_torch(raw, head.scale, head.cap) - expected).norm()
    error /= (expected - expected.mean(-1, keepdim=True)).norm()
    if not error <= TOLERANCE[embedding.dtype]:
        raise TypeError(
            f"on packed sequences its logits are off by {error:.2%}. It may keep recurrent or "
            "convolution state, ignore position ids, or look ahead"
        )

    # The probe is too short to feel a window, so check that we were told of any that can act.
    text = original.config.get_text_config()
    full = set(getattr(text, "layer_types", None) or ()) == {"full_attention"}
    for name in WINDOW_SETTINGS:
        window = getattr(text, name, None)
        if isinstance(window, int) and 0 < window < longest and not (probe.windowed or full):
            raise TypeError(f"it applies its {name} of {window} in a way that we cannot see")
    return model


class _Probe(Tree):
    """Notes what each layer asks of attention."""

    def __init__(self, sequences: list[np.ndarray], device: torch.device) -> None:
        super().__init__(sequences, device)
        self.shapes: list[tuple[int, int, int, float | None]] = []
        self.windowed = False

    def __call__(self, q: Tensor, kv: Tensor, scores: Scores) -> Tensor:
        self.shapes.append((q.shape[1], kv.shape[1] // 2, q.shape[2], scores.cap))
        self.windowed |= scores.window is not None
        return super().__call__(q, kv, scores)

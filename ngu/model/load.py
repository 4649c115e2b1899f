"""Load a model, and refuse it unless we reproduce the logits of its own forward pass."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from ngu.config import Config
from ngu.errors import NguError
from ngu.kernels.paged_context import AttentionRule
from ngu.kernels.softmax import to_logits_torch
from ngu.model.base import Model, Shape, point_at
from ngu.model.card import read_generation, savable
from ngu.model.fused import FusedModel
from ngu.model.general import OWN_ATTENTION, GeneralModel, Mask
from ngu.model.tree import Tree

# Of the logits' spread. Rounding gives about 1e-6 in fp32 and 2e-2 in bf16.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15}


def read_weights(source: str | Path, dtype: torch.dtype, device: torch.device) -> Any:
    try:
        loader: Any = AutoModelForCausalLM
        original, report = loader.from_pretrained(
            source,
            dtype=dtype,
            attn_implementation="eager",  # the only one with every feature of every model
            generation_config=read_generation(source),
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise NguError(f"cannot load the weights of {source}: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise NguError(f"{source} lacks {len(missing)} of its weights, such as {missing[0]}")
    if made := getattr(original, "generation_config", None):  # perhaps from an old config.json
        original.generation_config = savable(made.to_diff_dict())
    return original.to(device)


def load_policy(
    config: Config, checkpoint: Path | None, dtype: torch.dtype, device: torch.device, longest: int
) -> Model:
    """The model to train, with its trained parameters still in fp32."""
    if not config.lora_rank:
        return adopt(read_weights(checkpoint or config.model, torch.float32, device), longest)
    adapted = _add_lora(config, read_weights(_base(config), dtype, device))
    if checkpoint:
        _restore_adapter(adapted, checkpoint)
    return adopt(adapted, longest)


def _base(config: Config) -> str | Path:
    """An adapter records this name, and must find its base from any working directory."""
    return Path(config.model).resolve() if Path(config.model).exists() else config.model


def _add_lora(config: Config, base: Any) -> Any:
    import peft

    targets = [target for target in config.lora_targets if target != "all-linear"]
    output = base.get_output_embeddings()
    # Some routers are linear layers that return more than their product.
    routers = [
        name
        for name, module in base.named_modules()
        if isinstance(module, nn.Linear) and type(module).__name__.endswith("Router")
    ]
    # A merged adapter on either end of tied embeddings would change both.
    linear = {
        name: isinstance(module, nn.Linear | Conv1D)
        and module is not output
        and name not in routers
        for name, module in base.named_modules()
    }
    for target in targets:  # peft skips a misspelt one if any other matches
        if {fits for name, fits in linear.items() if f".{name}".endswith(f".{target}")} != {True}:
            choices = sorted({name.rpartition(".")[2] for name, fits in linear.items() if fits})
            raise NguError(
                f"--lora-targets {target} is not a linear layer inside {config.model}; embeddings, "
                f"routers and the output layer cannot be adapted. Choose from: {' '.join(choices)}"
            )
    lora = peft.LoraConfig(
        task_type=peft.TaskType.CAUSAL_LM,
        r=config.lora_rank,
        lora_alpha=config.lora_alpha or 2 * config.lora_rank,  # type: ignore[arg-type]
        target_modules=targets if 0 < len(targets) == len(config.lora_targets) else "all-linear",
        exclude_modules=routers or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in base.modules()),
    )
    with torch.random.fork_rng(devices=[]):  # peft makes its layers on the CPU
        torch.default_generator.manual_seed(config.seed)
        try:
            return peft.get_peft_model(base, lora)
        except ValueError as error:
            raise NguError(f"cannot add LoRA to {config.model}: {error}") from error


def _restore_adapter(adapted: Any, checkpoint: Path) -> None:
    import peft

    try:
        saved = load_file(checkpoint / "adapter_model.safetensors")
        report: Any = peft.set_peft_model_state_dict(adapted, saved)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise NguError(f"cannot load the adapter in {checkpoint}: {error}") from error
    if report.unexpected_keys or any("lora_" in name for name in report.missing_keys):
        raise NguError(f"the adapter in {checkpoint} was made for other layers")


def load_copy(config: Config, dtype: torch.dtype, device: torch.device, longest: int) -> Model:
    """A model with the policy's parameters, all in `dtype`, to copy trained values into."""
    original = read_weights(_base(config), dtype, device)
    if config.lora_rank:
        original = _add_lora(config, original)
    copy = adopt(original, longest)
    for parameter in copy.parameters():
        if parameter.requires_grad:
            point_at(parameter, parameter.data.to(dtype))
    return copy


@torch.no_grad()
def adopt(original: Any, longest: int) -> Model:
    """Wrap a transformers or peft model, for sequences of up to `longest` tokens."""
    original.eval()  # no dropout, and no jitter in routers
    fast = FusedModel.fits(original.config)
    try:
        return _checked(FusedModel if fast else GeneralModel, original, longest)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # someone else's model code can object in any way
        reason = OWN_ATTENTION if re.search(r"\bMask\b", str(error)) else error
        raise NguError(
            f"cannot train this {original.config.model_type} model exactly: {reason}"
        ) from error


def _checked(kind: type[FusedModel | GeneralModel], original: Any, longest: int) -> Model:
    text = original.config.get_text_config()
    if getattr(text, "attn_temperature_tuning", False):  # acts only after thousands of tokens
        raise TypeError("its attention temperature ignores position ids")

    # Two sequences share a prefix and a third stands alone, so that anything that depends on the
    # packed order shows.
    embedding = original.get_input_embeddings().weight
    sequences = np.random.default_rng(0).integers(len(embedding), size=(3, min(longest, 12)))
    sequences[1, :5] = sequences[0, :5]
    inputs = torch.from_numpy(sequences).to(embedding.device)
    expected = original(input_ids=inputs, use_cache=False).logits.float()

    model = kind(original)
    probe = _Probe(list(sequences), embedding.device, longest)
    hidden = model(probe.tokens, probe.positions, probe)[np.stack(probe.paths)]
    if len(set(probe.shapes)) != 1:
        raise TypeError("its layers' heads differ in shape" if probe.shapes else OWN_ATTENTION)
    model.shape = Shape(len(probe.shapes), *probe.shapes[0])
    if kind is GeneralModel and _leaks(model, probe):
        raise TypeError("it passes recurrent or convolution state between packed sequences")

    head = model.head
    raw = nn.functional.linear(hidden, head.weight, head.bias)
    error = (to_logits_torch(raw, head.scale, head.cap) - expected).norm()
    error /= (expected - expected.mean(-1, keepdim=True)).norm()
    if not error <= max(TOLERANCE[p.dtype] for p in original.parameters()):
        raise TypeError(
            f"on packed sequences its logits are off by {error:.2%}. It may count positions in "
            "its own way, or look ahead"
        )
    return model


@torch.enable_grad()
def _leaks(model: Model, tree: Tree) -> bool:
    """Whether the last sequence depends on other tokens. Rounding cannot hide a gradient of 0."""
    nudge = torch.zeros(len(tree.tokens), 1, device=tree.device, requires_grad=True)
    layer = model.original.get_input_embeddings()
    with layer.register_forward_hook(lambda _, __, out: out * (1 + nudge).to(out.dtype)):
        hidden = model(tree.tokens, tree.positions, tree)
    (slopes,) = torch.autograd.grad(hidden[tree.paths[-1], 0].sum(), nudge)
    slopes[tree.paths[-1]] = 0
    return bool((slopes.abs() > 0).any())  # NaN, as from the norm of a zero embedding, is no leak


class _Probe(Tree):
    """Notes what each layer asks of attention."""

    def __init__(self, sequences: list[np.ndarray], device: torch.device, longest: int) -> None:
        super().__init__(sequences, device)
        self.shapes: list[tuple[int, int, int, float | None]] = []
        self.longest = longest

    def note_mask(self, mask: Mask) -> None:
        """The probe is too short to feel a window, so try the mask's rule at the full length."""
        keys = torch.arange(self.longest, device=self.device)
        window, zero = min(mask.window or self.longest, self.longest - 1), keys[0]
        queries = keys[[0, window, -1], None]
        ours = (keys <= queries) & (queries - keys < (mask.window or self.longest))
        differs = mask.sees(zero, zero, queries, keys) != ours
        if (differs & (keys > queries)).any():
            raise TypeError("its attention looks ahead")
        if differs.any():
            raise TypeError(
                f"its attention is chunked, which is exact only up to {window} tokens of prompt "
                "and completion. Lower --max-new-tokens"
            )

    def __call__(self, q: Tensor, kv: Tensor, scores: AttentionRule) -> Tensor:
        self.shapes.append((q.shape[1], kv.shape[1] // 2, q.shape[2], scores.cap))
        return super().__call__(q, kv, scores)

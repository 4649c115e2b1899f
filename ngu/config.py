"""Every setting of a run. This one dataclass is the command line, its help and `config.toml`."""

import dataclasses
import json
import math
import types
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ngu.errors import NguError

WORKER_ROWS = 512  # sequences


@dataclass(frozen=True)
class Config:
    """The settings of a run. Making one checks them."""

    # Model and run folder

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """Hub id or folder of a causal language model."""
    lora_rank: int = 0
    """Train a LoRA adapter of this rank. 0 trains all weights."""
    lora_alpha: float | None = None
    """LoRA's alpha. None: twice the rank."""
    lora_targets: tuple[str, ...] = ()
    """Names of the modules to adapt. Empty: every linear layer but the head."""
    out: str | None = None
    """The run folder. None: a new one under runs/."""
    resume: bool = False
    """Continue the run in --out from its newest checkpoint, with its settings."""
    init_from: str | None = None
    """Start a new run from this checkpoint's weights and optimiser, under any arm or reward."""
    dry_run: bool = False
    """Check the data and rewards and show one prompt, without loading weights."""

    # Data

    data: str = "arithmetic"
    """A JSONL, JSON, CSV, TSV or Parquet file, a hub id, `arithmetic` or `manufactoria`."""
    max_prompts: int | None = None
    """Train on a random subset of this size, the same in every run."""
    eval_data: str | None = None
    """Evaluation problems, or several sets as `A + B`. None: a tenth of the data, 128 at most."""
    split_seed: int | None = None
    """Chooses the prompts that are held out. None: --seed."""
    prompt_column: str | None = None
    """The column with the prompts, where it has an unusual name."""
    answer_column: str | None = None
    """The column with the gold answers, where it has an unusual name."""
    bucket_column: str | None = None
    """Report evaluations by the values of this column, such as a difficulty."""
    prompt_format: Literal["auto", "chat", "plain"] = "auto"
    """Whether text goes through the chat template. auto: questions do, a text `prompt` does not."""
    system_prompt: str | None = None
    """A system message for prompts that have none."""
    prompt_suffix: str = ""
    """Text to append to every question, such as a request to box the answer."""
    max_prompt_tokens: int | None = None
    """Skip and count longer prompts. None: those that fill the model's context."""
    allow_overlap: bool = False
    """Allow evaluation problems that are also in the training data."""

    # Rewards

    reward: tuple[str, ...] = ("math",)
    """Any of math, manufactoria, manufactoria-all-pass, FILE.py:FUNCTION and MODULE:FUNCTION."""
    reward_weights: tuple[float, ...] = ()
    """A weight for each reward. Empty: all 1."""
    max_reward: float | None = None
    """Full marks: the total that counts as solved. None: the sum of the positive weights."""
    reward_timeout_s: float = 30.0
    """End a call of a reward function after this long."""
    reward_workers: int | None = None
    """Processes that score completions. None: by the number of cores."""
    reward_overlap: int = 1
    """Sampler turns that decode on while a round is scored. Raise it for slow rewards."""

    # Never Give Up

    prompts_per_batch: int = 16
    """N: the groups in a batch."""
    samples_per_round: int = 4
    """K: the completions drawn for a prompt at a time."""
    curriculum: bool = False
    """Give each prompt a K of 4, 8, 16 or 32, by its pass rate in --difficulty."""
    retry_prob: float | Literal["auto"] = "auto"
    """p: the chance that a failed prompt gets another round. 0 is plain GRPO. auto tunes it."""
    max_age: int = 4
    """T: train on a chain's rounds up to this many versions old. -1 is unlimited."""
    staleness: int = 1
    """S: keep S x N rounds outstanding. 0 is synchronous."""
    refill: bool = True
    """Replace rounds that yield no group, so that batches stay full."""
    batch_unit: Literal["prompts", "completions", "tokens"] = "prompts"
    """Close a batch at N groups, N x K completions, or --batch-tokens response tokens."""
    batch_tokens: int = 50_000
    """Response tokens in a batch, with --batch-unit tokens."""
    max_batch_rounds: int | None = None
    """C: close a batch after this many rounds, and stop after 3C without a group. None: 64N."""
    max_rounds: int | None = None
    """Give a chain up after this many rounds."""
    max_lag: int | None = None
    """Void a round that arrives more than this many versions late."""
    accept: Literal["better", "different"] = "better"
    """Which retry ends a chain: one that beats the first round, or one that differs from it."""
    advantage: Literal["anchored", "no_rescale", "downsample", "ada_seq"] = "anchored"
    """How a chain of several rounds gets its advantages. anchored is the paper's rule."""
    advantage_cap: float | None = None
    """Scale an anchored group down so that no advantage exceeds this."""

    # Optimiser

    steps: int = 100
    """Optimiser steps."""
    max_sampled_tokens: int | None = None
    """Stop sooner, at the step that reaches this many sampled tokens."""
    lr: float = 1e-6
    """AdamW's constant learning rate."""
    kl: float = 0.0
    """Weight of the KL penalty against the initial model."""
    max_grad_norm: float = 1.0
    """Clip the gradient to this global norm."""
    reward_scale: float = 10.0
    """Multiplies every advantage."""
    seed: int = 0
    """Seeds the data order, the samples and the retry coins."""

    # Sampling and hardware

    max_new_tokens: int = 1024
    """The longest completion, or less where the model's context leaves less."""
    temperature: float = 1.0
    """Sampling temperature."""
    sampler: Literal["embedded", "vllm"] = "embedded"
    """embedded takes turns with the learner on its device. vllm generates on other GPUs."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a GPU where there is one."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Arithmetic. auto is bfloat16 where the hardware has it. Master weights are always float32."""
    micro_batch_tokens: int | None = None
    """Packed tokens in one pass of the learner. None: from free memory."""
    cache_tokens: int | None = None
    """Tokens in the sampler's KV cache. None: from free memory."""

    # vLLM workers

    vllm_gpus: tuple[str, ...] = ()
    """Start a worker on each, as in `1 2 3` or `4,5 6,7`. Empty: those that the learner leaves."""
    vllm_urls: tuple[str, ...] = ()
    """Attach to servers that are already running."""
    vllm_roster: str | None = None
    """A file with more such URLs, one a line. Edit it during the run to add or remove workers."""
    vllm_program: str = "vllm"
    """The `vllm` executable, which may be in another environment."""
    vllm_args: str = ""
    """More arguments for `vllm serve`."""
    sync_address: str = "127.0.0.1"
    """The trainer's address as workers reach it. Weight sync listens there."""
    worker_timeout_s: float = 60.0
    """Take a worker out of service when it makes no progress for this long."""

    # Evaluation, checkpoints and logs

    eval_every: int = 100
    """Evaluate at the start, at the end and every so many steps. 0 turns evaluation off."""
    eval_samples: int = 4
    """Completions for each evaluation problem."""
    eval_temperature: float | None = None
    """Temperature of evaluations. None: as in training."""
    eval_top_p: float = 1.0
    """Evaluations draw only from the likeliest tokens that hold this much probability."""
    difficulty: str | None = None
    """A file of pass rates and buckets that runs share. If it is missing, it is measured first."""
    difficulty_samples: int = 32
    """Completions that measure an evaluation problem's difficulty. Others get 32 at most."""
    bucket_rule: Literal["quartiles", "nearest", "halves"] = "quartiles"
    """How a new --difficulty file is cut into buckets. The paper uses nearest and halves."""
    save_every: int = 100
    """Save a checkpoint every so many steps. 0 saves only at the end."""
    keep_checkpoints: int = 2
    """Keep this many of the newest checkpoints. 0 keeps all."""
    tensorboard: bool = True
    """Write TensorBoard events into the run folder."""
    wandb_project: str | None = None
    """Log to this Weights & Biases project."""

    def __post_init__(self) -> None:
        _assign(self, vars(self))
        for least, names in _AT_LEAST.items():
            for name in names:
                value = getattr(self, name)
                _require(value is None or value >= least, f"{flag(name)} must be at least {least}")
        for name in _POSITIVE:
            value = getattr(self, name)
            _require(value is None or value > 0, f"{flag(name)} must be above 0")
        is_chance = self.retry_prob == "auto" or 0 <= self.retry_prob <= 1
        _require(is_chance, "--retry-prob must be between 0 and 1, or auto")
        _require(
            self.retry_prob != 1 or self.max_rounds is not None,
            "--retry-prob 1 never gives up: set --max-rounds too",
        )
        _require(self.eval_top_p <= 1, "--eval-top-p must be at most 1")
        _require(not self.curriculum or bool(self.difficulty), "--curriculum needs --difficulty")
        _require(
            self.batch_unit != "tokens" or self.refill,
            "--batch-unit tokens needs refill: drop --no-refill",
        )
        _require(
            self.batch_unit == "prompts" or self.staleness > 0,
            "--staleness 0 makes each batch from N prompts: drop --batch-unit",
        )
        for url in self.vllm_urls:
            check_url(url, "--vllm-urls")
        _require(self.out != "", "--out needs a folder")
        _require(bool(self.reward), "--reward needs at least one reward")
        _require(not self.resume or self.out is not None, "--resume needs the run folder in --out")

    @property
    def round_limit(self) -> int:
        """C, the most rounds that one batch consumes."""
        return self.max_batch_rounds or 64 * self.prompts_per_batch

    @property
    def outstanding_rounds(self) -> int:
        """Rounds that are queued, generating or waiting to be judged at any time."""
        return max(self.staleness, 1) * self.prompts_per_batch

    @property
    def oldest(self) -> float:
        """T, the highest age that is trained on."""
        return math.inf if self.max_age < 0 else self.max_age

    @property
    def worker_rounds(self) -> int:
        """The most rounds that one vLLM worker is given at a time."""
        return -(-WORKER_ROWS // self.samples_per_round)

    @property
    def evaluation_temperature(self) -> float:
        return self.eval_temperature or self.temperature

    @property
    def hold_out_seed(self) -> int:
        return self.seed if self.split_seed is None else self.split_seed

    def to_toml(self) -> str:
        """Every setting of the run. TOML has no null, so unset ones appear as comments."""
        lines = [
            f"# {name} is unset"
            if value is None
            else f"{name} = {json.dumps(value, ensure_ascii=False)}"
            for name, value in dataclasses.asdict(self).items()
            if name not in ("resume", "dry_run")
        ]
        return "\n".join(lines).replace("\x7f", "\\u007f") + "\n"


# Where a run computes, which changes its speed and not what it is meant to learn.
HARDWARE = {
    *("sampler", "device", "micro_batch_tokens", "cache_tokens", "reward_workers"),
    *("vllm_gpus", "vllm_urls", "vllm_roster", "vllm_program", "vllm_args", "sync_address"),
    "worker_timeout_s",
}
_AT_LEAST = {
    -1: ["max_age"],
    0: [
        *("lora_rank", "reward_overlap", "staleness", "max_lag", "lr", "kl"),
        *("seed", "split_seed", "eval_every", "save_every", "keep_checkpoints"),
    ],
    2: ["samples_per_round"],
}
_POSITIVE = [
    *("lora_alpha", "max_prompt_tokens", "max_reward", "reward_timeout_s", "reward_workers"),
    *("prompts_per_batch", "batch_tokens", "max_batch_rounds", "max_rounds", "advantage_cap"),
    *("steps", "max_grad_norm", "reward_scale", "max_new_tokens", "temperature"),
    *("micro_batch_tokens", "cache_tokens", "eval_samples", "worker_timeout_s"),
    *("max_prompts", "max_sampled_tokens", "eval_temperature", "eval_top_p", "difficulty_samples"),
]


def flag(name: str) -> str:
    """A setting's name on the command line."""
    return "--" + name.replace("_", "-")


def unchecked(settings: dict[str, Any]) -> Config:
    """Settings that flags will complete: their types are checked, but not yet their values."""
    return _assign(Config(), settings)


def _assign(config: Config, settings: dict[str, Any]) -> Config:
    kinds = typing.get_type_hints(Config)
    vars(config).update({k: _typed(k, value, kinds[k]) for k, value in settings.items()})
    return config


def check_url(url: str, flag: str) -> None:
    _require(url.startswith(("http://", "https://")), f"{flag}: {url} must begin with http://")


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise NguError(message)


def _typed(name: str, value: Any, kind: Any) -> Any:
    """`value` as a `kind`, for settings that come from TOML or Python rather than from flags."""
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # a type, or else None or a special word
        specials = typing.get_args(options[1]) or (None,)
        return value if value in specials else _typed(name, value, options[0])
    if origin is tuple:
        values = value if isinstance(value, list | tuple) else [value]
        return tuple(_typed(name, item, options[0]) for item in values)
    if origin is Literal:
        _require(value in options, f"{flag(name)} must be one of {', '.join(options)}")
        return value
    if kind is float and type(value) is int:
        value = float(value)
    elif kind is str and isinstance(value, Path):
        value = str(value)
    fits = isinstance(value, kind) and (kind is bool or not isinstance(value, bool))
    _require(fits, f"{flag(name)} takes a value of type {kind.__name__}, not {value!r}")
    _require(kind is not float or math.isfinite(value), f"{flag(name)} must be a finite number")
    return value

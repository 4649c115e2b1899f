"""Checkpoints: a transformers (or peft) folder, with what resuming needs in a folder inside it.

    checkpoint-STEP/                        fp32 weights, config and tokenizer
        resume/optimizer-RANK.safetensors   that rank's rows of AdamW's state
        resume/state.safetensors            `json`: the loop and the sampler; `cache`: live KV

A checkpoint gets its name only once it is whole and on the disk. Nothing in it is pickled.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ngu.config import Config
from ngu.errors import NguError, SaveFailed
from ngu.learner.learner import Learner
from ngu.model.load import read_weights
from ngu.run.folder import STATE, checkpoints

FORMAT = 2
SCRATCH = ".partial"


def save_checkpoint(
    folder: Path, step: int, learner: Learner, tokenizer: Any, state: dict[str, Any], cache: Tensor
) -> Path:
    target = folder / f"checkpoint-{step}"
    text = json.dumps({"format": FORMAT, **state}, default=vars).encode()
    tensors = {"json": torch.frombuffer(bytearray(text), dtype=torch.uint8), "cache": cache}
    with _scratch(folder, target) as scratch:
        (scratch / STATE).parent.mkdir()
        save_file(tensors, scratch / STATE)
        if target.exists():  # the same weights, later in the next batch
            _publish(scratch / STATE, target / STATE)
        else:
            learner.save(scratch.resolve())
            tokenizer.save_pretrained(scratch)
            _publish(scratch, target)
    return target


def prune(folder: Path, keep: int) -> None:
    shutil.rmtree(folder / SCRATCH, ignore_errors=True)  # left by a kill
    for old in checkpoints(folder)[:-keep] if keep else ():
        shutil.rmtree(old.rename(folder / SCRATCH))  # so that no half-deleted one has a good name


def read_state(checkpoint: Path) -> tuple[dict[str, Any], Tensor]:
    with _opened(checkpoint) as (state, file):
        return state, file.get_tensor("cache")


def read_entry(checkpoint: Path, name: str) -> Any:
    """A part of the state, without the KV cache."""
    with _opened(checkpoint) as (state, _):
        return state[name]


def read_config(checkpoint: Path) -> Config:
    return Config(**read_entry(checkpoint, "settings"))


def restore_optimizer(checkpoint: Path, learner: Learner) -> None:
    try:
        learner.restore(checkpoint.resolve())
    except (OSError, SafetensorError) as error:
        raise NguError(_damaged(checkpoint, error)) from error


def export_merged(checkpoint: Path, model: str, tokenizer: Any) -> Path:
    """Write a LoRA checkpoint's base model with the adapter merged in, as `merged/` inside it."""
    import peft

    target = checkpoint / "merged"
    if not target.exists():
        base = read_weights(model, torch.float32, torch.device("cpu"))
        adapted = peft.PeftModel.from_pretrained(base, checkpoint, torch_device="cpu")
        with _scratch(checkpoint.parent, target) as scratch:
            adapted.merge_and_unload().save_pretrained(scratch)
            tokenizer.save_pretrained(scratch)
            _publish(scratch, target)
    return target


@contextmanager
def _opened(checkpoint: Path) -> Iterator[tuple[dict[str, Any], Any]]:
    """The state, and the file that also has the KV cache."""
    try:
        with safe_open(checkpoint / STATE, "pt") as file:
            state = json.loads(file.get_tensor("json").numpy().tobytes())
            if (version := state["format"]) > FORMAT:
                raise NguError(f"{checkpoint} has format {version}, from a newer ngu: upgrade")
            yield state, file
    except (OSError, SafetensorError, ValueError) as error:
        raise NguError(_damaged(checkpoint, error)) from error


@contextmanager
def _scratch(folder: Path, target: Path) -> Iterator[Path]:
    """An empty folder in which to write what will become `target`."""
    scratch = folder / SCRATCH
    shutil.rmtree(scratch, ignore_errors=True)  # left by a kill
    try:
        scratch.mkdir()
        yield scratch
    except Exception as error:  # each library reports a full disk in its own way
        message = f"cannot save {target}: {error}. Earlier checkpoints are intact"
        raise SaveFailed(message) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _publish(source: Path, target: Path) -> None:
    for path in (*source.rglob("*"), source):
        if path.suffix == ".safetensors":  # which that library makes private, whatever the umask
            with suppress(OSError):  # some file systems have no modes
                path.chmod(path.parent.stat().st_mode & 0o666)
        _sync(path)
    source.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _damaged(checkpoint: Path, error: Exception) -> str:
    return f"cannot resume from {checkpoint}: {error}. Move it away to use the one before"

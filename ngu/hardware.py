"""The device, its arithmetic and its memory."""

import contextlib
import ctypes
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from ngu.config import Config
from ngu.errors import NguError

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def choose(config: Config) -> tuple[torch.device, torch.dtype]:
    """The device and dtype of a run. Sets that device's allocator up for training."""
    # Micro-batches vary in size, which would fragment fixed segments.
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # its newer name, which the older one overrides
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if config.device == "cuda" and not torch.cuda.is_available():
        raise NguError(f"--device cuda: torch {torch.__version__} finds no GPU")
    if config.device != "cpu" and torch.cuda.is_available():
        index = int(os.environ.get("LOCAL_RANK") or torch.cuda.current_device())  # torchrun's
        if index >= torch.cuda.device_count():
            raise NguError(f"rank {index} on this node has no GPU: lower --nproc-per-node")
        torch.cuda.set_device(device := torch.device("cuda", index))
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        device = torch.device("cpu")
        has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
        # Keep freed memory: faulting fresh pages in for each large tensor costs up to a third of
        # the time.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
    wanted = config.dtype == "bfloat16" or (config.dtype == "auto" and has_bfloat16)
    return device, torch.bfloat16 if wanted else torch.float32


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0] >> 28 << 28  # rounded, so that plans repeat
    ctypes.CDLL(None).malloc_trim(0)  # what loading has left behind
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # a container's limit, where there is one
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


@contextlib.contextmanager
def repeatable(device: torch.device, strict: bool) -> Iterator[None]:
    """On a GPU, attention's and indexing's gradients are otherwise summed in any order."""
    before = torch.get_deterministic_debug_mode()
    if device.type == "cuda":
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        warnings.filterwarnings("ignore", "Flash Attention defaults to a non-deterministic")
        torch.set_deterministic_debug_mode("error" if strict else "warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor in memory that `device` can copy from or to while the host goes on."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that is queued there."""
    return pinned(torch.from_numpy(array), device).to(device, non_blocking=True)

"""The learner's part of a checkpoint. Each rank writes its own rows of the optimiser's state."""

import os
from contextlib import ExitStack
from itertools import count, takewhile
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file

from ngu.learner.weights import Weights

OPTIMIZER = "resume/optimizer-{}.safetensors"


def save(weights: Weights, folder: Path) -> None:
    with weights.in_full_precision():  # ranks work together here, before any write can fail
        if weights.rank == 0:
            weights.whole.original.save_pretrained(folder)
    path = folder / OPTIMIZER.format(weights.rank)
    save_file(weights.optimizer_tensors(), path)
    with path.open("rb") as file:  # on the node that wrote it
        os.fsync(file.fileno())


def restore_optimizer(weights: Weights, folder: Path) -> None:
    """From any number of ranks."""
    later = takewhile(Path.exists, (folder / OPTIMIZER.format(rank) for rank in count(1)))
    with ExitStack() as stack:
        paths = [folder / OPTIMIZER.format(0), *later]
        files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        for name, tensor in weights.optimizer_tensors().items():
            if not tensor.dim():
                tensor.copy_(files[0].get_tensor(name))
                continue
            skip, left = weights.first_row(name.rpartition(".")[0]), tensor
            for shard in (file.get_slice(name) for file in files):
                rows = shard.get_shape()[0]
                if (taken := min(rows - skip, len(left))) > 0:
                    left[:taken], left = shard[skip : skip + taken], left[taken:]
                skip = max(skip - rows, 0)
            if len(left):
                raise FileNotFoundError(f"{OPTIMIZER.format(len(files))} is missing")

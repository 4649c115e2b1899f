"""Mirror the metrics to TensorBoard and to Weights & Biases."""

import importlib.util
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ngu.config import Config
from ngu.errors import NguError


def check_trackers(config: Config) -> None:
    if config.wandb_project and not importlib.util.find_spec("wandb"):
        raise NguError("--wandb-project needs the wandb package: pip install wandb")


class Trackers:
    def __init__(self, folder: Path, config: Config, first_step: int) -> None:
        self.board: Any = None
        self.wandb: Any = None
        if config.wandb_project:
            import wandb

            # W&B cannot take steps back, so each resumed stretch is a run in the folder's group.
            try:
                self.wandb = wandb.init(
                    project=config.wandb_project,
                    group=folder.name,
                    dir=folder,
                    config=asdict(config),
                )
            except wandb.Error as error:
                raise NguError(f"--wandb-project: {error}") from error
        if config.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(folder / "tensorboard", purge_step=first_step)

    def log(self, step: int, record: dict[str, Any], prefix: str = "") -> None:
        scalars = _scalars(record, prefix)
        if self.board:
            for name, value in scalars.items():
                self.board.add_scalar(name, value, step)
        if self.wandb:
            self.wandb.log(scalars, step=step)

    def close(self) -> None:
        if self.board:
            self.board.close()
        if self.wandb:
            self.wandb.finish()


def _scalars(record: dict[str, Any], prefix: str) -> dict[str, float]:
    scalars: dict[str, float] = {}
    for name, value in record.items():
        if isinstance(value, dict):
            scalars |= _scalars(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and name != "step":
            scalars[prefix + name] = value
    return scalars

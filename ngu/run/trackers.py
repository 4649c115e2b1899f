"""Mirror the metrics to TensorBoard and to Weights & Biases."""

import importlib.util
import time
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
        self.board: _Board | None = None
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
            self.board = _Board(folder / "tensorboard", first_step)

    def log(self, step: int, record: dict[str, Any], prefix: str = "") -> None:
        scalars = _scalars(record, prefix)
        if self.board:
            self.board.log(step, scalars)
        if self.wandb:
            self.wandb.log(scalars, step=step)

    def close(self) -> None:
        if self.board:
            self.board.close()
        if self.wandb:
            self.wandb.finish()


class _Board:
    """Writes as it is called. `SummaryWriter` has a thread, which a full disk kills noisily."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        self.file = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}").open("ab"))
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log={"status": "START"})  # hides later, undone steps

    def log(self, step: int, scalars: dict[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        self._write(step=step, summary={"value": values})

    def close(self) -> None:
        self.file.close()

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self.file.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self.file.flush()


def _scalars(record: dict[str, Any], prefix: str) -> dict[str, float]:
    scalars: dict[str, float] = {}
    for name, value in record.items():
        if isinstance(value, dict):
            scalars |= _scalars(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and name != "step":
            scalars[prefix + name] = value
    return scalars

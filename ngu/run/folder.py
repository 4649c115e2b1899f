"""The run folder: claiming it, and its logs."""

import contextlib
import fcntl
import json
import math
import os
import re
import secrets
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from ngu.config import Config
from ngu.errors import NguError

FORMAT = 2  # of the logs; config.toml starts with it
LEFTOVERS = ("vllm-*.log", ".*.partial")  # all that a failed start-up leaves
JOURNALS = ("metrics", "rounds", "samples", "eval", "events", "gpus")
CONFIG = "config.toml"
DIFFICULTY = "difficulty.json"
STATE = "resume/state.safetensors"  # inside a checkpoint


@contextlib.contextmanager
def claim(config: Config) -> Iterator[Path]:
    """Make or reopen the run folder and lock it. If it is still empty at the end, remove it."""
    try:
        folder = Path(config.out or time.strftime("runs/%Y%m%d-%H%M%S-") + secrets.token_hex(4))
        if config.resume and not is_run(folder):
            raise NguError(f"nothing to resume: {folder} is not a run folder")
        is_ours = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise NguError(f"cannot make the run folder {error.filename}: {error.strerror}") from error
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_ours = False
            raise NguError(f"another run is using {folder}") from None
        except OSError:  # some network file systems have no locks
            pass
        if not config.resume and not all(any(map(p.match, LEFTOVERS)) for p in folder.iterdir()):
            raise NguError(f"{folder} already exists. Add --resume, or choose another --out")
        yield folder
    finally:
        if is_ours and not any(folder.iterdir()):
            folder.rmdir()
        os.close(lock)


def is_run(folder: Path) -> bool:
    return os.path.isfile(folder / CONFIG)


def checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.iterdir() if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.split("-")[1]))


def is_checkpoint(path: Path) -> bool:
    return os.path.isfile(path / STATE)


def difficulty_of(checkpoint: Path) -> Path | None:
    """The difficulty file that its run used."""
    path = checkpoint.resolve().parent / DIFFICULTY
    return path if path.exists() else None


def check_target(path: Path) -> None:
    if (path.exists() and not path.is_file()) or not path.parent.is_dir():
        raise NguError(f"cannot write {path}: it must be a file in a folder that exists")


def replace_text(path: Path, text: str | Iterable[str]) -> None:
    """Write all of it, or else leave the file as it was."""
    target = path.resolve()  # a link stays a link
    partial = target.with_name(f".{target.name}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.writelines([text] if isinstance(text, str) else text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise NguError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


class Logs:
    """JSON Lines files. Resuming cuts them back to the checkpoint, so each step stands once."""

    def __init__(
        self, folder: Path, config: Config, first_step: int, sizes: dict[str, int]
    ) -> None:
        """Whatever was logged of `first_step` or later, and beyond `sizes`, is dropped."""
        replace_text(folder / CONFIG, f"# ngu run folder, format {FORMAT}\n{config.to_toml()}")
        self.evaluations: list[dict[str, Any]] = []  # the first and the latest
        # An evaluation comes after its step's checkpoint, so it is kept by step and not by size.
        sizes = sizes | {"eval": self._read_evaluations(folder / "eval.jsonl", first_step)}
        self.files: dict[str, IO[bytes]] = {}
        for name in JOURNALS:
            self.files[name] = file = (folder / f"{name}.jsonl").open("ab")
            file.truncate(min(sizes.get(name, 0), file.tell()))

    def write(self, name: str, record: dict[str, Any]) -> None:
        self.files[name].write(_line(record).encode())

    def add_evaluation(self, record: dict[str, Any]) -> None:
        self.evaluations[1:] = [record]
        self.write("eval", record)
        self.flush()

    def flush(self) -> None:
        for file in self.files.values():
            file.flush()

    def sizes(self) -> dict[str, int]:
        """Put the logs on the disk, and say how long they are."""
        self.flush()
        for file in self.files.values():
            os.fsync(file.fileno())
        return {name: os.fstat(file.fileno()).st_size for name, file in self.files.items()}

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # all of them, though a full disk fails each
            for file in self.files.values():
                stack.callback(file.close)

    def _read_evaluations(self, path: Path, first_step: int) -> int:
        """Returns the size of the whole lines from before that step."""
        size = 0
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n") or (record := json.loads(line))["step"] >= first_step:
                    break
                self.evaluations[1:] = [record]
                size += len(line)
        return size


def _line(record: dict[str, Any]) -> str:
    """JSON has no NaN or infinity, so they are written as null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }
    return json.dumps(finite, default=str) + "\n"

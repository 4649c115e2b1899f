"""What `--data` or a Python object stands for: the built-in task, a file or a dataset."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from ngu.data import arithmetic
from ngu.data.files import SUFFIXES, read_file
from ngu.data.table import Records, Table
from ngu.errors import NguError

TRAIN_SPLITS = ("train",)
EVAL_SPLITS = ("test", "validation", "eval", "dev")
SET_COLUMN = "eval_set"  # holds the name of a row's set, where evaluation is a dict of sets
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_arithmetic(source: Any) -> bool:
    return isinstance(source, str) and source == arithmetic.NAME


def read_source(source: Any, headers: Collection[str], *, evaluation: bool) -> Table:
    if is_arithmetic(source):
        return Table(source, _records(source, arithmetic.ladder(held_out=evaluation), evaluation))
    if not isinstance(source, str | os.PathLike):
        name = "eval_dataset" if evaluation else "dataset"
        return Table(name, _records(name, source, evaluation))
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if not os.path.isdir(path) and (os.path.exists(path) or path.suffix.lower() in SUFFIXES):
        return read_file(path, headers)
    return Table(name, _records(name, _load_dataset(name), evaluation))


def _load_dataset(name: str) -> Any:
    """The dataset `ID[:CONFIG[:SPLIT]]`, where ID is a hub id or a folder."""
    parts = [name] if os.path.isdir(name) else name.split(":", 2)
    place, config, split = [*parts, "", ""][:3]
    folder = os.path.expanduser(place)
    if not os.path.isdir(folder) and not _HUB_ID.fullmatch(place):
        raise NguError(f"{name!r} is not a file, a folder or a hub id. Check the path")

    import datasets

    try:
        if any(Path(folder, mark).exists() for mark in ("state.json", "dataset_dict.json")):
            loaded = datasets.load_from_disk(folder)
        else:
            if not config and "main" in datasets.get_dataset_config_names(folder):
                config = "main"
            loaded = datasets.load_dataset(folder, config or None)
    except Exception as error:  # the hub, the network and every reader raise their own kinds
        raise NguError(
            f"{name} is not a file, and loading it as a dataset failed: {error}\n"
            "Check the path, or name a dataset as ID:CONFIG:SPLIT, as in openai/gsm8k:main:train"
        ) from error
    if not split:
        return loaded
    if not isinstance(loaded, Mapping) or split not in loaded:
        splits = ", ".join(loaded) if isinstance(loaded, Mapping) else "none"
        raise NguError(f"{place} has no split called {split}. Its splits: {splits}")
    return loaded[split]


def _records(name: str, dataset: Any, evaluation: bool) -> Records:
    if isinstance(dataset, Mapping):
        usual = [s for s in (EVAL_SPLITS if evaluation else TRAIN_SPLITS) if s in dataset]
        if usual or len(dataset) == 1:
            yield from _records(name, dataset[[*usual, *dataset][0]], evaluation)
        elif evaluation and "train" not in dataset:
            for label, part in dataset.items():
                for line, row in _records(name, part, evaluation):
                    yield line, {**row, SET_COLUMN: label} if isinstance(row, dict) else row
        else:
            raise NguError(
                f"{name} has the splits {', '.join(map(str, dataset))}. Choose one, "
                "as ID:CONFIG:SPLIT or as dataset[SPLIT]"
            )
    elif hasattr(dataset, "with_format"):
        # A transform makes the rows that its owner sees; a tensor format only changes their types.
        transformed = getattr(dataset, "format", {}).get("type") == "custom"
        yield from ((0, row) for row in (dataset if transformed else dataset.with_format(None)))
    elif hasattr(dataset, "to_dict"):  # a pandas frame iterates over its column names
        yield from ((0, row) for row in dataset.to_dict("records"))
    elif isinstance(dataset, Iterable):
        yield from ((0, row) for row in dataset)
    else:
        raise NguError(f"{name} is of type {type(dataset).__name__}. Pass a list of dicts")

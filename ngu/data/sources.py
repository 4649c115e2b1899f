"""What `--data` or a Python object stands for: a built-in task, a file or a dataset."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ngu.data import arithmetic
from ngu.data.files import SUFFIXES, read_file
from ngu.data.layouts import ANSWER_COLUMNS, PROMPT_COLUMNS, fold
from ngu.data.table import Records, Table
from ngu.errors import NguError
from ngu.manufactoria import has

TRAIN_SPLITS = ("train",)
EVAL_SPLITS = ("test", "validation", "eval", "dev")
SET_COLUMN = "eval_set"  # holds the name of a row's set, where evaluation is a dict of sets
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Task(NamedTuple):
    rows: Callable[..., list[dict[str, Any]]]  # takes `held_out`
    bucket_column: str


TASKS = {"arithmetic": Task(arithmetic.ladder, "rung"), "manufactoria": Task(has.rows, "kind")}


def task_of(source: Any) -> Task | None:
    return TASKS.get(source) if isinstance(source, str) else None


def read_source(source: Any, headers: Collection[str], *, evaluation: bool) -> Table:
    if task := task_of(source):
        return Table(source, _records(source, task.rows(held_out=evaluation), evaluation))
    if not isinstance(source, str | os.PathLike):
        name = "eval_dataset" if evaluation else "dataset"
        return Table(name, _records(name, source, evaluation))
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if evaluation and " + " in name and not os.path.exists(path):
        return _join([read_source(part, headers, evaluation=True) for part in name.split(" + ")])
    if not os.path.isdir(path) and (os.path.exists(path) or path.suffix.lower() in SUFFIXES):
        return read_file(path, headers)
    return Table(name, _records(name, _load_dataset(name), evaluation))


def _join(tables: list[Table]) -> Table:
    """Several evaluation sets as one. Where their columns differ, one of them would be skipped."""
    name = " + ".join(table.name for table in tables)
    usual = {*PROMPT_COLUMNS, *ANSWER_COLUMNS} - {"solution"}
    if len({frozenset(c for c in table.columns if fold(c) in usual) for table in tables}) > 1:
        raise NguError(f"the sets of {name} name their prompt or answer columns differently")
    rows = ((0, {**row, SET_COLUMN: table.name}) for table in tables for row in table)
    return Table(name, rows, semicolons=all(table.semicolons for table in tables))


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

"""The rows of one source, whatever its format, within the limits of size and nesting."""

import hashlib
import itertools
import json
import pickle
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ngu.errors import NguError

Row = dict[str, Any]
Records = Iterable[tuple[int, Any]]  # a line number (0 where there are no lines) and its row

MAX_ROWS = 10_000_000
MAX_BYTES = 8 << 30
MAX_ROW_BYTES = 64 << 20
MAX_DEPTH = 32
TOO_LARGE = f"is over the limit of {MAX_ROWS:,} rows or {MAX_BYTES >> 30} GiB. Use a part of it"
ROW_TOO_LARGE = f"is over the limit of {MAX_ROW_BYTES >> 20} MiB a row. Move the bulk into files"
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep. Flatten it"

_BATCH = 128  # rows checked and hashed in one call
_NESTED = (dict, list, tuple)


class Table:
    """Rows are kept pickled: far smaller than dicts, and every reader gets its own copy."""

    def __init__(self, name: str, records: Records, *, semicolons: bool = False) -> None:
        self.name = name
        self.semicolons = semicolons  # separate the columns, which hints at decimal commas
        self.columns: dict[str, Any] = {}  # an ordered set: rows need not all have the same keys
        self._rows: list[bytes] = []
        self._lines = array("q")
        self._bytes = 0
        self._hash = hashlib.sha256()
        filled = (record for record in records if not _is_blank(record[1]))
        while batch := list(itertools.islice(filled, _BATCH)):
            self._extend(batch)
        if not self._rows:
            raise NguError(f"{name} has no data rows. It needs at least one prompt")
        self.columns = dict.fromkeys(self.columns)
        self.digest = self._hash.hexdigest()
        del self._hash  # a hash object cannot be pickled

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> Row:
        return pickle.loads(self._rows[row])

    def __iter__(self) -> Iterator[Row]:
        return map(pickle.loads, self._rows)

    def places(self, rows: Sequence[int]) -> str:
        """The first few of `rows`, as their owner would look them up."""
        shown = rows[:5]
        plural, more = "s" * (len(rows) > 1), ", ..." * (len(rows) > len(shown))
        lines = [self._lines[row] for row in shown]
        where = f"line{plural} {', '.join(map(str, lines))}" if lines[0] else "counting from 0"
        return f"row{plural} {', '.join(map(str, shown))}{more} ({where})"

    def error(self, row: int, fault: str) -> NguError:
        return NguError(f"{self.name}, {self.places([row])} {fault}")

    def _extend(self, batch: list[tuple[int, Any]]) -> None:
        lines, rows = zip(*batch, strict=True)
        self._lines.extend(lines)
        suspect = _is_too_deep(rows)
        for row in rows:
            if not isinstance(row, dict):
                fault = f"is of type {type(row).__name__}. A row must be an object of named columns"
                raise self.error(len(self), fault)
            if suspect and _is_too_deep([row]):
                raise self.error(len(self), TOO_DEEP)
            try:
                packed = pickle.dumps(row)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise self.error(len(self), f"cannot be stored: {error}. Use plain data") from error
            if len(packed) > MAX_ROW_BYTES:
                raise self.error(len(self), ROW_TOO_LARGE)
            self._rows.append(packed)
            self._bytes += len(packed)
            self.columns.update(row)
        if len(self) > MAX_ROWS or self._bytes > MAX_BYTES:
            raise NguError(f"{self.name} {TOO_LARGE}")
        # JSON, since the bytes of a pickle depend on key order and on which objects are shared.
        try:
            self._hash.update(json.dumps(rows, sort_keys=True, default=_hashable).encode())
        except (TypeError, ValueError) as error:
            fault = f"or one of the {_BATCH} after it is not plain data: {error}. Use text keys"
            raise self.error(len(self) - len(rows), fault) from error


def _is_blank(row: Any) -> bool:
    if not isinstance(row, dict):
        return row is None
    for value in row.values():
        if value.strip() if isinstance(value, str) else value is not None:
            return False
    return True


def _is_too_deep(level: Iterable[Any]) -> bool:
    for _ in range(MAX_DEPTH):
        # Keyed by identity, so that a list that holds itself twice does not double at each level.
        level = {
            id(value): value
            for parent in level
            if isinstance(parent, _NESTED)
            for value in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(value, _NESTED)
        }.values()
        if not level:
            return False
    return True


def _hashable(value: Any) -> Any:
    """What JSON lacks, in a form that is the same in every process."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return value.tolist() if hasattr(value, "tolist") else pickle.dumps(value).hex()

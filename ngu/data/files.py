"""JSONL, JSON, CSV, TSV and Parquet files as tables."""

import codecs
import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from ngu.data.layouts import PROMPT_COLUMNS, fold
from ngu.data.table import (
    MAX_BYTES,
    MAX_ROW_BYTES,
    MAX_ROWS,
    ROW_TOO_LARGE,
    TOO_DEEP,
    TOO_LARGE,
    Records,
    Table,
)
from ngu.errors import NguError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet")
MAX_DOCUMENT_BYTES = 1 << 30  # a JSON document is parsed whole
HEADER_LINES = 50  # how far down a header is looked for
_HEADER_CHARS = 1 << 16  # and how far along a line
_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"\S")


def read_file(path: Path, headers: Collection[str]) -> Table:
    """The file's rows. A CSV file's header is the line with the most of `headers` in it."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise NguError(f"{path} is of an unknown type. Save it as one of {', '.join(SUFFIXES)}")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise NguError(f"{path} {TOO_LARGE}")
        if suffix == ".parquet":
            return Table(str(path), _parquet(path))
        with _open_text(path) as file:
            if suffix in JSON_SUFFIXES:
                return Table(str(path), _json(path, file))
            return _csv(path, _lines(path, file), headers)
    except UnicodeDecodeError as error:
        raise NguError(
            f"{path} is not {error.encoding.upper()} text (byte {error.object[error.start]:#04x}). "
            "Save it as UTF-8, which Excel calls CSV UTF-8"
        ) from error
    except OSError as error:
        raise NguError(f"cannot read {path}: {error.strerror or error}") from error


def _open_text(path: Path) -> TextIO:
    """PowerShell and some spreadsheets write UTF-16, and mark it so."""
    file = path.open("rb")
    is_wide = file.peek().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig")


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES), ""), 1):
        if len(line) == MAX_ROW_BYTES:
            raise NguError(f"{path}, line {number} {ROW_TOO_LARGE}")
        yield line


def _json(path: Path, file: TextIO) -> Records:
    """People mix up the suffixes, so the content says whether this is lines or a document."""
    starts = iter(lambda: file.readline(MAX_ROW_BYTES), "")
    first, second = [*itertools.islice(filter(None, map(str.strip, starts)), 2), "", ""][:2]
    by_line = first.startswith("{") and first.endswith("}") and second
    file.seek(0)
    if by_line:
        for number, line in enumerate(_lines(path, file), 1):
            for value in _json_values(path, line.rstrip(), number):
                yield number, value
        return
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise NguError(
            f"{path} is one JSON document of over {MAX_DOCUMENT_BYTES >> 30} GiB. Save it as JSONL"
        )
    for value in _json_values(path, file.read(), 1):
        yield from ((0, row) for row in _unwrap(value))


def _json_values(path: Path, text: str, line: int) -> list[Any]:
    """The values that follow one another in `text`, which starts on `line` of the file."""
    values, end = [], 0
    try:
        while start := _NOT_SPACE.search(text, end):
            value, end = _DECODER.raw_decode(text, start.start())
            values.append(value)
    except json.JSONDecodeError as error:
        raise NguError(
            f"{path}, line {line + error.lineno - 1} is not valid JSON: {error.msg} "
            f"(column {error.colno}, near {text[max(error.pos - 15, 0) : error.pos + 15]!r}). "
            "Correct it: JSON has no comments, single quotes or trailing commas"
        ) from error
    except RecursionError as error:
        raise NguError(f"{path}, line {line} {TOO_DEEP}") from error
    except ValueError as error:
        raise NguError(f"{path}, line {line} has too long a number. Put it in quotes") from error
    return values


def _unwrap(document: Any) -> list[Any]:
    """The rows of an array, of an object around one array, or of an object that is a row."""
    if isinstance(document, dict) and not any(fold(key) in PROMPT_COLUMNS for key in document):
        arrays = [value for value in document.values() if isinstance(value, list) and value]
        if len(arrays) == 1 and isinstance(arrays[0][0], dict) and "role" not in arrays[0][0]:
            return arrays[0]
    return document if isinstance(document, list) else [document]


def _csv(path: Path, lines: Iterator[str], headers: Collection[str]) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    top = list(itertools.islice(lines, HEADER_LINES)) or [""]
    skipped, separator, names = _header(top, headers)
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise NguError(f"{path}, line {skipped} has two columns called {name}. Rename one")
    records = _csv_rows(path, itertools.chain(top[skipped:], lines), skipped, separator, names)
    return Table(str(path), records, semicolons=separator == ";")


def _csv_rows(
    path: Path, lines: Iterator[str], skipped: int, separator: str, names: list[str]
) -> Records:
    # Strict, or a quote left open would swallow the rows after it.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            if "".join(cells[len(names) :]).strip():
                raise NguError(
                    f"{path}, line {line} has {len(cells)} cells under a header of {len(names)}. "
                    f"Put double quotes around text that contains {separator!r}"
                )
            if cells != names:  # files that were joined repeat their header
                pairs = itertools.zip_longest(names, cells)
                yield line, {name: cell or None for name, cell in pairs if name}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise NguError(
            f"{path}, line {line} has a stray or unclosed quote ({error}). "
            'Put the cell in double quotes, and write each quote inside it as ""'
        ) from error


def _header(top: list[str], headers: Collection[str]) -> tuple[int, str, list[str]]:
    """The header's line number, separator and names. What stands above it is a title."""
    known = set(map(fold, headers))

    def cells(number: int, separator: str, most: int | None = None) -> list[str]:
        reader = csv.reader([top[number - 1][:most]], delimiter=separator, skipinitialspace=True)
        return [cell.strip() for cell in next(reader, [])]

    def likeness(reading: tuple[int, str]) -> tuple[int, bool, int, int]:
        number, names = reading[0], cells(*reading, _HEADER_CHARS)
        matches = len(known.intersection(map(fold, names)))
        return matches, not matches and len(names) > 1, -number, len(names)

    best = max(itertools.product(range(1, len(top) + 1), ",;\t|"), key=likeness)
    return *best, cells(*best)


def _parquet(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            if file.metadata.num_rows > MAX_ROWS:
                raise NguError(f"{path} {TOO_LARGE}")
            for batch in file.iter_batches(batch_size=512):
                yield from ((0, row) for row in batch.to_pylist())
    except pyarrow.ArrowException as error:
        raise NguError(f"{path} is not a whole Parquet file: {error} Copy it again") from error

"""Which columns hold the prompt, the gold answer and the bucket, and what their values mean."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ngu.config import Config, flag
from ngu.data.golds import as_text, bare_gold, has_decimal_commas
from ngu.data.table import Row, Table
from ngu.errors import NguError
from ngu.problem import Messages, structure

# In order of preference: a `solution` is the gold only where nothing barer stands beside it.
PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "query")
ANSWER_COLUMNS = (
    *("reward_model.ground_truth", "ground_truth", "final_answer", "expected_answer", "answer"),
    *("gold_answer", "gold", "target", "solution"),
)
_STANDARD = {*PROMPT_COLUMNS, *ANSWER_COLUMNS, "reward_model", "data_source", "extra_info"}
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")

Field = tuple[str, ...]  # a column, then the keys that lead into its value


class RowError(Exception):
    """A fault in one row. Whoever knows which row it is turns this into an `NguError`."""


def fold(name: str) -> str:
    """A column's name without what people vary: letter case, padding and the kind of gap."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def headers(config: Config) -> list[str]:
    """The names by which a header line is recognised."""
    chosen = (config.prompt_column, config.answer_column, config.bucket_column)
    return [*_STANDARD, *filter(None, chosen)]


@dataclass(frozen=True)
class Layout:
    prompt: Field
    answer: Field | None
    bucket: Field | None
    columns: dict[str, str]  # the name that rewards see: the name in the source
    decimal_comma: bool  # in the gold answers

    def prompt_of(self, row: Row) -> str | Messages | None:
        """The row's text or messages, or None where it has no prompt."""
        value = _get(row, self.prompt)
        if isinstance(value, str) and _MESSAGES.match(value):
            value = structure(value)
        if isinstance(value, str):
            # The spaces at the end of a finished prompt change what a model writes next.
            return value if self.is_finished_text and value.strip() else value.strip() or None
        if not isinstance(value, list | tuple | dict):
            return as_text(value)
        messages = [_message(m) for m in ([value] if isinstance(value, dict) else value)]
        if messages and messages[-1]["role"] == "assistant" and not self.is_finished_text:
            messages.pop()  # the reference reply; in a `prompt`, it is a reply to continue
        asked = [m for m in messages if m["role"] == "user"] or messages
        return messages if asked and asked[-1]["content"].strip() else None

    @cached_property
    def is_finished_text(self) -> bool:
        """Whether text in the prompt column is ready for the model, rather than a question."""
        return fold(self.prompt[-1]) == "prompt"

    def answer_of(self, row: Row) -> Any:
        """The bare gold as text, a list or dict as it is, or None."""
        is_solution = self.answer is not None and self.answer[-1].lower().endswith("solution")
        value = _get(row, self.answer)
        return bare_gold(value, is_solution=is_solution, decimal_comma=self.decimal_comma)

    def bucket_of(self, row: Row) -> str | None:
        return as_text(_get(row, self.bucket))


def find_layout(table: Table, config: Config, *, needs_answer: bool, bucket: str) -> Layout:
    """The table's layout. `bucket` is the column to use where the settings name none."""
    columns = _reward_columns(table)

    def field(setting: str, usual: tuple[str, ...], required: bool) -> Field | None:
        chosen = getattr(config, setting)
        for name in [chosen] if chosen else usual:
            if found := _find(table, name):
                return found
        if required:
            raise NguError(
                f"{table.name} has no {setting.replace('_', ' ')}: looked for "
                f"{chosen or ', '.join(usual)}, and found {', '.join(list(table.columns)[:20])}. "
                f"Name it with {flag(setting)}"
            )
        return None

    prompt = field("prompt_column", PROMPT_COLUMNS, True)
    assert prompt is not None
    answer = field("answer_column", ANSWER_COLUMNS, needs_answer or bool(config.answer_column))
    golds = (_get(row, answer) for row in table)
    decimal_comma = table.semicolons and needs_answer and has_decimal_commas(table, golds)
    buckets = field("bucket_column", (bucket,), False)
    return Layout(prompt, answer, buckets, columns, decimal_comma)


def _reward_columns(table: Table) -> dict[str, str]:
    """A standard column goes by its standard name, and `Test Cases` also by `test_cases`."""
    columns: dict[str, str] = {}
    for column in table.columns:
        if not isinstance(column, str):
            raise NguError(f"{table.name} has a column called {column!r}. Name columns by text")
        name = fold(column)
        is_taken = name != column and name in table.columns
        if is_taken or name not in _STANDARD:
            columns[column] = column
        elif name in columns:
            raise NguError(f"{table.name} has both {columns[name]!r} and {column!r}. Rename one")
        if not is_taken:
            columns.setdefault(name, column)
    columns.pop("prompt", None)
    return columns


def _find(table: Table, name: str) -> Field | None:
    """The column `name`, or else the nested value that its dots lead to."""
    for column, *keys in ([name], name.split(".")):
        matches = [c for c in table.columns if fold(c) == fold(column)]
        if matches:
            field = (column if column in matches else matches[0], *keys)
            if not keys or any(_get(row, field) is not None for row in table):
                return field
    return None


def _get(row: Row, field: Field | None) -> Any:
    if field is None:
        return None
    value = row.get(field[0])
    for key in field[1:]:
        value = structure(value) if isinstance(value, str) else value
        value = value.get(key) if isinstance(value, dict) else None
    return value.tolist() if isinstance(value, np.ndarray) else value


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise RowError(
            'has a prompt that is neither text nor a list of {"role": ..., "content": ...}. '
            "Correct it, or name another column with --prompt-column"
        )
    role = message["role"].strip().lower()
    if role not in _ROLES:  # many templates would leave the message out without a word
        raise RowError(f"has a message with the role {role!r}. Use one of {', '.join(_ROLES)}")
    # Arrow gives every message the keys of all the others, as nulls.
    message = {key: value for key, value in message.items() if value is not None}
    content = message.get("content", "")
    if isinstance(content, list) and all(isinstance(p, dict) and p.get("text") for p in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str):
        raise RowError("has a message whose content is not text. Use text alone")
    return message | {"role": role, "content": content}

"""Gold answers as bare text, so that a number reads the same from every type of file."""

import numbers
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from ngu.data.table import Table

_FLOAT = re.compile(r"-?\d+(\.0+|(\.\d+)?[eE][+-]\d{1,3})")
_POINT_NUMBER = re.compile(r"-?(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?")  # 1,234.5
_COMMA_NUMBER = re.compile(r"-?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?")  # 1.234,5
_SWAP_MARKS = str.maketrans({".": None, ",": "."})
# The minus sign, full-width digits and the spaces that spreadsheets put between thousands.
_TYPOGRAPHY = str.maketrans(
    {"\u2212": "-", "\xa0": None, "\u202f": None, "\u2009": None}
    | {chr(0xFF10 + digit): str(digit) for digit in range(10)}
)


def as_text(value: Any) -> str | None:
    """A cell as text, or None if it is empty."""
    if not isinstance(value, str) and (
        value is None or (isinstance(value, numbers.Number) and value != value)
    ):
        return None
    text = str(value).strip()
    if not text.isascii():
        plain = text.translate(_TYPOGRAPHY)
        text = plain if _POINT_NUMBER.fullmatch(plain) or _COMMA_NUMBER.fullmatch(plain) else text
    if _FLOAT.fullmatch(text):
        whole, _, fraction = f"{Decimal(text):f}".partition(".")
        return f"{whole}.{fraction}" if fraction.strip("0") else whole
    return text or None


def bare_gold(value: Any, *, is_solution: bool, decimal_comma: bool) -> Any:
    """The final answer in a cell. Lists and dicts, such as tests, stay as they are."""
    if isinstance(value, str):
        value = value.strip()
        working, _, last = value.rpartition("\n")
        if "####" in last or (working and last.startswith("A: ")):
            value = last.rpartition("####")[2].removeprefix("A: ").strip()
            value = value.replace(",", "") if _POINT_NUMBER.fullmatch(value) else value
        elif is_solution:
            value = _last_boxed(value) or value
        if decimal_comma and _COMMA_NUMBER.fullmatch(plain := value.translate(_TYPOGRAPHY)):
            value = plain.translate(_SWAP_MARKS)
    elif isinstance(value, list | tuple | dict):
        return value or None
    return as_text(value)


def _last_boxed(text: str) -> str | None:
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if found else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[: brace.start()]
    return None


def has_decimal_commas(table: Table, golds: Iterable[Any]) -> bool:
    """Whether 3,5 is a number, as in most files with semicolons, rather than a list of two."""
    found, doubtful = False, None
    for row, gold in enumerate(golds):
        text = (gold or "").strip().translate(_TYPOGRAPHY)
        point, comma = _POINT_NUMBER.fullmatch(text), _COMMA_NUMBER.fullmatch(text)
        if (point and not comma) or "\\" in text:  # a decimal point, or LaTeX
            return False
        found |= bool(comma and not point)
        if comma and point and not text.lstrip("-").isdigit():
            doubtful = doubtful or (row, text)
    if doubtful and not found:
        raise table.error(
            doubtful[0],
            f"has the answer {doubtful[1]}, which in a file with semicolons may be a decimal or "
            "a number of thousands. Save the file with commas or tabs between its columns, and "
            "with decimal points",
        )
    return found

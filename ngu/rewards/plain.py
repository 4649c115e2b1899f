"""Plain numbers as people write them, read exactly and without sympy."""

import re
from dataclasses import dataclass
from fractions import Fraction

UNSIGNED = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
_PLAIN = re.compile(
    rf"""(?P<sign>[-+]?)\ *(?:
        (?P<decimal>{UNSIGNED})
        | (?:(?P<whole>\d+)\ +)? (?P<top>{UNSIGNED})\ */\ *(?P<bottom>-?{UNSIGNED})
        | (?P<Whole>\d+)?\ *\\frac\ *\{{(?P<Top>-?{UNSIGNED})\}}\ *\{{(?P<Bottom>-?{UNSIGNED})\}}
    )\ *(?P<percent>\\?%)?""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Plain:
    value: Fraction
    percent: bool = False
    places: int | None = None  # digits after the point, if it was written as a decimal

    def is_rounding_of(self, exact: Fraction, digits: int) -> bool:
        """Whether this is `exact`, rounded to `digits` significant digits or more."""
        if not self.places:
            return False
        scale = 10**self.places
        return abs(self.value) * scale >= 10 ** (digits - 1) and (
            abs(self.value - exact) * scale * 2 < 1
        )


def read_plain(text: str) -> Plain | None:
    """An integer, decimal, fraction, mixed number or percentage; None for anything else."""
    if not (match := _PLAIN.fullmatch(text)):
        return None
    parts = {k.lower(): v.replace(",", "") for k, v in match.groupdict().items() if v}
    places = None
    if decimal := parts.get("decimal"):
        value = Fraction(decimal)
        places = None if "e" in decimal.lower() else len(decimal.partition(".")[2])
    elif bottom := Fraction(parts["bottom"]):
        value = int(parts.get("whole", 0)) + Fraction(parts["top"]) / bottom
    else:
        return None
    return Plain(-value if parts.get("sign") == "-" else value, "percent" in parts, places)


def same_number(gold: Plain, answer: Plain) -> bool:
    # Questions often ask "what percent", so 50% stands for both 50 and 0.5.
    to_gold = {Fraction(1), Fraction(100) ** (gold.percent - answer.percent)}
    return any(
        gold.value == answer.value * factor
        or (answer.places is None and gold.is_rounding_of(answer.value * factor, digits=3))
        or (gold.places is None and answer.is_rounding_of(gold.value / factor, digits=6))
        for factor in to_gold
    )

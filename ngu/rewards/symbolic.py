"""Whether two tidied answers mean the same, by math-verify. Runs in the grader's process."""

import contextlib
import dataclasses
import functools
import logging
import re
import resource
from fractions import Fraction
from multiprocessing.connection import Connection
from typing import Any

from ngu.rewards.notation import DEGREES, members, result, split_label
from ngu.rewards.plain import Plain, read_plain, same_number

_MAX_BYTES = 2 << 30
_IN_BASE = re.compile(r"(-?\d[\d.A-F]*)_\{?(\d+)\}?")
_RELATION = re.compile(r"[<>]|\\(?:[lgn]e|in)(?![a-z])")


def serve(connection: Connection) -> None:
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its timers are off
    equivalent(r"\frac{x}{2}", "x + 1")  # imports, and builds the parser's tables
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    connection.send("ready")
    while True:
        gold, answer = connection.recv()
        try:
            verdict = equivalent(gold, answer)
        except Exception:  # sympy raises all sorts on nonsense, and nonsense is wrong
            verdict = False
        connection.send(verdict)


def equivalent(gold: str, answer: str) -> bool:
    if _RELATION.search(gold + answer):
        wanted, given = _region(gold), _region(answer)
        if wanted is not None and given is not None:
            return _verify(wanted, given)
    golds, answers = members(gold), members(answer)
    if len(golds) > 1 and len(answers) > 1:
        return _same_in_any_order(golds, answers)
    if len(golds) > 1 or len(answers) > 1:
        in_order = [(_coordinates(s[0]) if len(s) == 1 else None) or s for s in (golds, answers)]
        if len(in_order[0]) == len(in_order[1]):
            return all(map(_same, *in_order))
    return len(golds) == 1 and bool(answers) and all(_same(golds[0], given) for given in answers)


def _same_in_any_order(golds: list[str], answers: list[str]) -> bool:
    unmatched = list(answers)
    for wanted in golds:
        match = next((given for given in unmatched if _same(wanted, given)), None)
        if match is None:
            return False
        unmatched.remove(match)
    return not unmatched


def _same(gold: str, answer: str) -> bool:
    """Compare two members of a list, with or without labels."""
    if _letters(gold) == _letters(answer):
        return True
    rough = answer.partition(r"\approx")[2].strip()
    gold, answer = (text.partition(r"\approx")[0].strip() or text for text in (gold, answer))
    (label, value), other = split_label(gold), split_label(answer)[0]
    if read_plain(DEGREES.sub("", value)):
        # After a formula, as in 12 + 34 \approx 46, the number is the answer too.
        forms = [result(answer)] + [rough] * bool(rough and not read_plain(result(answer)))
        is_comparable = not label or other in ("", label)
        return is_comparable and any(_same_value(value, form) for form in forms)
    ours, theirs = (re.fullmatch(r"\w\(([a-z])\)", name) for name in (label, other))
    if ours and theirs and not re.search(_variable(ours[1]), answer):  # f(z) = z is f(x) = x
        answer = re.sub(_variable(theirs[1]), ours[1], answer)
        other = split_label(answer)[0]
    comparable = "=" not in value and (not label or other in ("", label))
    if comparable and _same_value(value, result(answer)):
        return True
    return "=" in gold and "=" in answer and _verify(_parse(gold), _parse(answer))


def _variable(letter: str) -> str:
    return rf"(?<![A-Za-z\\]){letter}(?![A-Za-z])"


def _coordinates(text: str) -> list[str] | None:
    """The entries of a tuple or a column vector."""
    text = split_label(text)[1]
    if column := re.fullmatch(r"\\begin\{[pb]matrix\}([^&]*)\\end\{[pb]matrix\}", text):
        return [entry.strip() for entry in column[1].split("\\\\") if entry.strip()]
    if re.fullmatch(r"\(.*,.*\)", text) and not re.search(r"\\c[ua]p", text):
        return members(text[1:-1].replace(",", ", "))
    return None


def _same_value(gold: str, answer: str) -> bool:
    if gold == answer:
        return True
    # An angle may leave out its degree sign, or be given in radians.
    if bool(DEGREES.search(gold)) != bool(DEGREES.search(answer)) and r"\pi" in gold + answer:
        gold, answer = (DEGREES.sub(r"\\cdot\\frac{\\pi}{180}", text) for text in (gold, answer))
    gold, answer = (DEGREES.sub("", text) for text in (gold, answer))
    if numeral := _IN_BASE.fullmatch(gold):  # math-verify ignores the base, which may be left out
        return re.sub(r"[{} ]", "", answer) in (numeral[1], f"{numeral[1]}_{numeral[2]}")
    first, second = _coordinates(gold) or [], _coordinates(answer) or []
    if len(first) > 1 and len(second) > 1:
        return len(first) == len(second) and all(map(_same, first, second))
    if _is_words(gold) or _is_words(answer):
        return _letters(gold) == _letters(answer)
    wanted, given = _number(gold), _number(answer)
    if wanted and read_plain(gold) and not read_plain(answer):
        # Evaluating a formula would pay a model for repeating "12 + 34" from the question. It
        # counts only where the gold is its rounding, as 0.707 is of \sqrt{1/2}.
        return bool(given and given.value != wanted.value and same_number(wanted, given))
    if wanted and given:
        return same_number(wanted, given)
    return _verify(_parse(gold), _parse(answer))


def _letters(text: str) -> str:
    """Text without spacing, and without case or brackets if it is words or a choice."""
    text = re.sub(r"\\(?:text|mbox|mathrm) ?\{([^{}]*)\}", r"\1", text).strip()
    if _is_words(text) or re.fullmatch(r"\(?[A-E]\)?", text):
        text = text.strip("()").lower()
    return text.replace(" ", "")


def _is_words(text: str) -> bool:
    """Words must not be read as products of letters, which would equate their anagrams."""
    return bool(re.fullmatch(r"[A-Za-z ]*[A-Za-z]{4}[A-Za-z ]*", text))


def _number(text: str) -> Plain | None:
    """The value of a real constant: exact if it is rational, else to 30 digits."""
    if plain := read_plain(text):
        return plain
    value = _parse(text)
    if "%" in text or not getattr(value, "is_number", False):
        return None
    import sympy

    value = value.xreplace({f: sympy.Rational(str(f)) for f in value.atoms(sympy.Float)}).doit()
    if value.is_Rational:
        return Plain(Fraction(value.p, value.q))
    rounded = value.evalf(50, chop=True)
    return Plain(Fraction(str(rounded.evalf(30)))) if rounded.is_Float else None


def _region(text: str) -> Any:
    """The set of reals that intervals, inequalities or a set-builder describe, or None."""
    import sympy

    text = re.sub(r"^\\\{ ?\w ?(?:\||\\mid|:)(.*)\\\}$", r"\1", text)
    parts = []
    for part in text.split(" or "):
        part = re.sub(r"^ ?\\?[a-zA-Z]+ ?\\in(?![a-z])", "", part).strip()
        value = _parse(part)
        if isinstance(value, sympy.Tuple) and len(value) == 2:
            value = sympy.Interval.open(*value)
        elif isinstance(value, sympy.logic.boolalg.Boolean) and len(value.free_symbols) == 1:
            with contextlib.suppress(Exception):
                value = (
                    sympy.And(*value.args).as_set()
                    if isinstance(value, sympy.And)
                    else value.as_set()
                )
        if not isinstance(value, sympy.Set):
            return None
        parts.append(value)
    return sympy.Union(*parts)


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Any:
    """LaTeX as a sympy object, or None. math-verify's other extractor would call `eval`."""
    from math_verify import LatexExtractionConfig, parse

    # Units are gone by now, and its own list of them would turn 4ab into 4.
    keep_units = dataclasses.replace(LatexExtractionConfig().normalization_config, units=False)
    found = parse(
        rf"\boxed{{{text}}}",
        [LatexExtractionConfig(boxed_match_priority=0, normalization_config=keep_units)],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return found[0] if found else None


def _verify(gold: Any, answer: Any) -> bool:
    from math_verify import verify

    return gold is not None and answer is not None and verify(gold, answer, timeout_seconds=None)

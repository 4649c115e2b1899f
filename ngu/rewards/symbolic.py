"""Whether two tidied answers mean the same, by math-verify. Runs in the grader's process."""

import contextlib
import functools
import logging
import re
import resource
from fractions import Fraction
from multiprocessing.connection import Connection
from typing import Any

from ngu.rewards.notation import members, split_label
from ngu.rewards.plain import Plain, read_plain, same_number

_MAX_BYTES = 2 << 30
_DEGREES = re.compile(r" ?\^\\circ ?$")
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
    golds, answers = members(gold), members(answer)
    if _RELATION.search(gold + answer) and (wanted := _region(gold)) is not None:
        if (given := _region(answer)) is not None:
            return _verify(wanted, given)
    if len(golds) == 1:
        return bool(answers) and all(_same(golds[0], member) for member in answers)
    if len(answers) == 1 and (inner := re.fullmatch(r"\((.*)\)", answers[0])):
        answers = members(inner[1])  # a tuple is ordered
        return len(golds) == len(answers) and all(map(_same, golds, answers))
    if len(golds) != len(answers):
        return False
    labels = [{split_label(member)[0] for member in side} for side in (golds, answers)]
    by_label = labels[0] == labels[1]
    for wanted in golds:
        for given in answers:
            if (not by_label or split_label(wanted)[0] == split_label(given)[0]) and _same(
                wanted, given
            ):
                answers.remove(given)
                break
        else:
            return False
    return True


def _same(gold: str, answer: str) -> bool:
    if _letters(gold) == _letters(answer):
        return True
    gold, answer = (text.partition(r"\approx")[0].strip() or text for text in (gold, answer))
    values = [split_label(text)[1] for text in (gold, answer)]
    if "=" not in values[0]:
        values[1] = values[1].rpartition("=")[2].strip()
    if _same_value(*values):
        return True
    return "=" in gold and "=" in answer and _verify(_parse(gold), _parse(answer))


def _same_value(gold: str, answer: str) -> bool:
    if gold == answer:
        return True
    # An angle may leave out its degree sign, or be given in radians.
    if bool(_DEGREES.search(gold)) != bool(_DEGREES.search(answer)) and r"\pi" in gold + answer:
        gold, answer = (_DEGREES.sub(r"\\cdot\\frac{\\pi}{180}", text) for text in (gold, answer))
    gold, answer = (_DEGREES.sub("", text) for text in (gold, answer))
    if _is_words(gold) or _is_words(answer):
        return _letters(gold) == _letters(answer)
    wanted, given = _number(gold), _number(answer)
    if wanted and given:
        return same_number(wanted, given)
    return _verify(_parse(gold), _parse(answer))


def _letters(text: str) -> str:
    """Text as it reads: without spacing, and without case or brackets if it is words or a choice."""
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

    found = parse(
        rf"\boxed{{{text}}}",
        [LatexExtractionConfig(boxed_match_priority=0)],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return found[0] if found else None


def _verify(gold: Any, answer: Any) -> bool:
    from math_verify import verify

    return gold is not None and answer is not None and verify(gold, answer, timeout_seconds=None)

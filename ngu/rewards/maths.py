"""The built-in maths reward. Plain numbers are compared here, and formulas by math-verify."""

import atexit
import functools
import importlib.util
import os
import re
import threading
import warnings
from collections.abc import Sequence
from typing import Any

from ngu.errors import NguError
from ngu.problem import Messages, text_of
from ngu.rewards import symbolic
from ngu.rewards.child import Child
from ngu.rewards.extract import final_answer, marked_answer
from ngu.rewards.notation import DEGREES, members, result, split_label, tidy
from ngu.rewards.plain import Plain, read_plain, same_number

_INTEGER = re.compile(r"-?[1-9][0-9]*|0")


def math_reward(
    completions: Sequence[str | Messages], answer: Sequence[Any], **kwargs: Any
) -> list[float | None]:
    """1 for each completion whose final answer is its gold `answer`, else 0; None without a gold.

    A gold is a number, LaTeX, a worked solution that marks its result, or a list of such golds,
    any of which is right.
    """
    rewards: list[float | None] = []
    for completion, gold in zip(completions, answer, strict=True):
        options = gold if isinstance(gold, list | tuple) else [gold]
        golds = [
            _gold(str(option)) for option in options if option is not None and option == option
        ]
        given = tidy(final_answer(text_of(completion)) or "")
        right = any(_is_right(gold, given) for gold in golds if gold and given)
        rewards.append(float(right) if any(golds) else None)
    return rewards


@functools.lru_cache(maxsize=4096)
def _gold(text: str) -> str:
    return tidy(marked_answer(text) or text)


def _is_right(gold: str, answer: str) -> bool:
    if gold == answer:
        return True
    if _INTEGER.fullmatch(gold) and _INTEGER.fullmatch(answer):  # by far the commonest case
        return False
    golds, answers = members(gold), members(answer)
    label, value = split_label(golds[0]) if len(golds) == 1 else ("", "")
    number = _plain(value)
    if number and answers:
        values = [_plain(result(member)) for member in answers]
        if any(value and not same_number(number, value) for value in values):
            return False
        if all(values):  # the line x = 3 is not the line y = 3
            return not label or all(split_label(member)[0] in ("", label) for member in answers)
        # Only a gold that is rounded can match a formula, and only one that has a value.
        is_exact = not number.places and not re.search(r"\\approx|\\circ", gold + answer)
        if is_exact or not re.search(r"[\d\\]", answer):
            return False
    if not _has_math_verify():
        if not number:
            raise NguError(f"grading the answer {gold} needs math-verify: pip install math-verify")
        warnings.warn("without math-verify, only plain numbers can be right", stacklevel=1)
        return False
    return grader.equivalent(gold, answer)


def _plain(text: str) -> Plain | None:
    # Only beside a plain number is a lone m more likely a unit than a variable.
    return read_plain(re.sub(r" [ghmsL](?:\^\d|/[hs])?$", "", DEGREES.sub("", text)))


@functools.cache
def _has_math_verify() -> bool:
    return importlib.util.find_spec("math_verify") is not None


class Grader:
    """Compares formulas in a process of its own, since only a kill ends some of sympy's work."""

    def __init__(self) -> None:
        self.timeout_s = 5.0
        self.timeouts = 0
        self._child: Child | None = None
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self.close)

    def equivalent(self, gold: str, answer: str) -> bool:
        with self._lock:
            verdict = None
            try:
                if self._child is None or not self._child.alive:
                    self.close()
                    self._child = Child(symbolic.serve)
                    self._child.connection.recv()  # imports do not count against the answer
                self._child.connection.send((gold, answer))
                if self._child.connection.poll(self.timeout_s):
                    verdict = self._child.connection.recv()
            finally:
                if verdict is None:  # also on Ctrl-C: a late verdict would go to the next answer
                    self.close()
            self.timeouts += verdict is None
            return bool(verdict)

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None

    def _forget(self) -> None:
        """A forked copy must not share its parent's connection."""
        self._child, self._lock = None, threading.Lock()


grader = Grader()

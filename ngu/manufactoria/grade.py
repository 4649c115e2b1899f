"""The two rewards. Both also return which tests passed, for difficulty buckets by test."""

import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ngu.errors import NguError
from ngu.manufactoria.machine import ParseError, Program, parse
from ngu.problem import Messages, structure, text_of

FENCE = "```"
PATTERN_MARKS = frozenset(".+*?|()")
PATTERN_TIMEOUT_S = 0.1  # the model writes the tape, and a pattern may backtrack on it for ever


@dataclass(frozen=True)
class Case:
    """One test."""

    tape: str
    accepts: bool
    output: Any  # the final tape as text or as a pattern, or None if any will do

    def is_passed_by(self, program: Program) -> bool:
        final = program.run(self.tape)
        return (final is not None and self._matches(final)) == self.accepts

    def _matches(self, final: str) -> bool:
        if self.output is None or isinstance(self.output, str):
            return self.output in (None, final)
        try:
            return bool(self.output.fullmatch(final, timeout=PATTERN_TIMEOUT_S))
        except TimeoutError:
            return False


def per_test(
    completions: Sequence[str | Messages], answer: Sequence[Any], **kwargs: Any
) -> list[dict[str, Any]]:
    """The share of tests passed. Each `answer` is a list of tests.

    `reject_all` is the score of a program that does nothing, which the logs show beside it.
    """
    return [
        {"score": fmean(v), "tests": v, "reject_all": fmean(not case.accepts for case in cases)}
        for v, cases in _graded(completions, answer)
    ]


def all_pass(
    completions: Sequence[str | Messages], answer: Sequence[Any], **kwargs: Any
) -> list[dict[str, Any]]:
    """1 if every test passes, else 0."""
    return [{"score": float(all(v)), "tests": v} for v, _ in _graded(completions, answer)]


def grade(response: str, cases: Sequence[Case]) -> list[bool]:
    """Text that does not parse fails even the tests that expect a rejection."""
    blocks = response.split(FENCE)[1:-1:2]
    try:
        program = parse(blocks[-1].removeprefix("manufactoria") if blocks else response)
    except ParseError:
        return [False] * len(cases)
    return [case.is_passed_by(program) for case in cases]


def read_cases(tests: Any) -> list[Case]:
    """From the benchmark's form: a list of objects, or text that spells one."""
    if isinstance(tests, list | tuple) and len(tests) == 1 and isinstance(tests[0], str):
        tests = tests[0]
    if isinstance(tests, str):
        tests = structure(tests)
    if not isinstance(tests, list | tuple) or not tests:
        raise NguError(f"its ground truth must be a list of tests, not {reprlib.repr(tests)}")
    return [_case(test, number) for number, test in enumerate(tests, 1)]


def fault_in(tests: Any) -> str | None:
    """What is wrong with a row's tests, so that the data can be refused before training."""
    try:
        read_cases(tests)
    except NguError as error:
        return f"cannot be graded: {error}"
    return None


def _graded(
    completions: Sequence[str | Messages], answers: Sequence[Any]
) -> Iterator[tuple[list[bool], list[Case]]]:
    cases = {key: read_cases(tests) for key, tests in {id(t): t for t in answers}.items()}
    for completion, tests in zip(completions, answers, strict=True):
        yield grade(text_of(completion), cases[id(tests)]), cases[id(tests)]


def _case(test: Any, number: int) -> Case:
    if not isinstance(test, dict):
        raise NguError(f"test {number} is not an object with `input` and `expected_accepted`")
    tape, accepts = test.get("input"), test.get("expected_accepted")
    if not isinstance(tape, str) or tape.strip("RBYG"):
        raise NguError(f"test {number} needs an `input` of the letters R, B, Y and G")
    if accepts not in (True, False) or test.get("check_output") not in (True, False, None):
        raise NguError(f"test {number} needs true or false for expected_accepted and check_output")
    if not test.get("check_output"):
        return Case(tape, bool(accepts), None)
    output = test.get("expected_output")
    if not isinstance(output, str):
        raise NguError(f"test {number} checks the output, and so needs an `expected_output`")
    if PATTERN_MARKS.isdisjoint(output):
        return Case(tape, bool(accepts), output)

    import regex  # unlike re, it can time out

    try:
        return Case(tape, bool(accepts), regex.compile(output))
    except regex.error as error:
        raise NguError(f"test {number} has a bad pattern in `expected_output`: {error}") from error

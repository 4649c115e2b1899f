"""A reward worker: loads the functions, then scores each batch of rounds that it is sent."""

import asyncio
import contextlib
import ctypes
import importlib
import inspect
import math
import mmap
import multiprocessing
import os
import reprlib
import statistics
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from ngu.chain import EPS
from ngu.errors import NguError
from ngu.rewards import maths
from ngu.rewards.forms import Form
from ngu.rewards.rounds import Scores, Submission
from ngu.rewards.sources import Function, Named, Pickled

ATTEMPTS = 3
_GRACE_S = 1.0  # for an async call to be cancelled before its worker is killed
_LONGEST_ERROR = 1000  # characters
_PID = os.getpid()


@dataclass(frozen=True)
class Rubric:
    sources: list[Named | Pickled]
    weights: list[float]
    full_marks: float
    timeout_s: float
    max_steps: int


class Status(ctypes.Structure):
    """The call in progress, in memory shared with the trainer: a stuck worker cannot report."""

    _fields_ = (
        ("deadline", ctypes.c_double),  # on the monotonic clock, which processes share
        ("round", ctypes.c_int),  # its place in the batch; -1 if several run at once
        ("function", ctypes.c_int),
    )

    @classmethod
    def in_file(cls, fd: int) -> "Status":
        return cls.from_buffer(mmap.mmap(fd, ctypes.sizeof(cls)))


@dataclass
class _Tally:
    """All that is gathered for one round."""

    calls: list["_Call"] = field(default_factory=list)
    logged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    timeouts: int = 0

    def log(self, name: str, value: Any) -> None:
        with contextlib.suppress(NguError):  # verl's extra keys need not be numbers
            if (number := _number(value, name)) is not None:
                self.logged[name].append(number)


@dataclass
class _Call:
    round: int
    function: int
    arguments: dict[str, Any]
    result: Any = None
    error: BaseException | None = None

    def fail(self, error: BaseException) -> None:
        traceback.clear_frames(error.__traceback__)  # or a MemoryError would keep the memory
        self.result, self.error = None, error


def serve(connection: Connection) -> None:
    rubric, status_fd = connection.recv()
    # A fork server could not import a function that came by value, and would read an edited file.
    # Only the default is set, so that a reward may still call `set_start_method`.
    fork = multiprocessing.get_context("fork")
    vars(multiprocessing.context)["_default_context"]._default_context = fork
    try:
        loaded = [_load(source) for source in rubric.sources]
        worker = _Worker(rubric, [function for function, _ in loaded], Status.in_file(status_fd))
    except NguError as error:
        connection.send(error)
        return
    connection.send((worker.forms, [code for _, code in loaded]))
    while True:
        connection.send(worker.score(connection.recv()))


class _Worker:
    def __init__(self, rubric: Rubric, functions: list[Function], status: Status) -> None:
        self.rubric, self.functions, self.status = rubric, functions, status
        self.forms = [Form.of(function) for function in functions]
        names = [form.name for form in self.forms]
        self.names = [f"{n}_{i + 1}" if names.count(n) > 1 else n for i, n in enumerate(names)]
        maths.grader.timeout_s = min(maths.grader.timeout_s, rubric.timeout_s)
        self.loop = asyncio.new_event_loop()  # one for good: clients tie their connections to it

    def score(self, rounds: list[Submission]) -> tuple[list[Scores | NguError], float, float]:
        """Each round's outcome, and the seconds spent working and waiting for async calls."""
        started, waited_s = time.monotonic(), 0.0
        tallies = [_Tally() for _ in rounds]
        for place, (round, tally) in enumerate(zip(rounds, tallies, strict=True)):
            for index, form in enumerate(self.forms):
                for arguments in form.calls(round, self.rubric.max_steps, tally.log):
                    tally.calls.append(_Call(place, index, arguments))
        pending = [call for tally in tallies for call in tally.calls]
        for _ in range(ATTEMPTS):
            for call in pending:
                before = maths.grader.timeouts
                self._call(call)
                tallies[call.round].timeouts += maths.grader.timeouts - before
            if awaited := [call for call in pending if inspect.isawaitable(call.result)]:
                wall, cpu = time.monotonic(), time.process_time()
                self.loop.run_until_complete(self._await_all(awaited))
                waited_s += max(0.0, (time.monotonic() - wall) - (time.process_time() - cpu))
            pending = [call for call in pending if call.error is not None]
        self.status.deadline = math.inf
        outcomes: list[Scores | NguError] = []
        for round, tally in zip(rounds, tallies, strict=True):
            try:
                outcomes.append(self._total(len(round.texts), tally))
            except NguError as error:
                outcomes.append(NguError(str(error)))  # a user's subclass may not unpickle
        return outcomes, time.monotonic() - started - waited_s, waited_s

    def _announce(self, round: int, function: int, limit_s: float) -> None:
        self.status.deadline = time.monotonic() + limit_s
        self.status.round, self.status.function = round, function

    def _call(self, call: _Call) -> None:
        times_itself = self.forms[call.function].kind == "math"
        self._announce(
            call.round, call.function, math.inf if times_itself else self.rubric.timeout_s
        )
        try:
            result = self.functions[call.function](**call.arguments)
            call.result, call.error = list(result) if isinstance(result, Iterator) else result, None
        except BaseException as error:  # math-verify's time-out is no Exception
            call.fail(error)
        _end_if_forked(call.error)

    async def _await_all(self, calls: list[_Call]) -> None:
        await asyncio.gather(*map(self._await, calls))

    async def _await(self, call: _Call) -> None:
        self._announce(-1, call.function, self.rubric.timeout_s + _GRACE_S)
        try:
            async with asyncio.timeout(self.rubric.timeout_s) as timer:
                call.result = await call.result
        except BaseException as error:
            late = TimeoutError(overdue(self.rubric.timeout_s))
            call.fail(late if timer.expired() else error)
        _end_if_forked(call.error)

    def _total(self, count: int, tally: _Tally) -> Scores:
        for call in tally.calls:
            if isinstance(call.error, NguError):
                raise call.error
            if call.error is not None:
                error = f"the reward {self.names[call.function]} raised {_explain(call.error)}"
                return Scores([None] * count, error)
        terms: list[list[float]] = [[] for _ in range(count)]
        tests: dict[int, list[bool]] = {}
        for index, (form, name) in enumerate(zip(self.forms, self.names, strict=True)):
            results = [call.result for call in tally.calls if call.function == index]
            values = results if form.kind == "verl" else _one_each(results[0], count, name)
            for place, (term, value) in enumerate(zip(terms, values, strict=True)):
                if isinstance(value, Mapping) and "score" in value:
                    for key in value.keys() - {"score"}:
                        tally.log(f"rewards/{name}/{key}", value[key])
                    if isinstance(vector := value.get("tests"), list):
                        tests.setdefault(place, [passed == 1 for passed in vector])
                    value = value["score"]
                if (number := _number(value, name)) is not None:
                    tally.logged[f"rewards/{name}"].append(number)
                    term.append(self.rubric.weights[index] * number)
        rewards = [sum(term) / self.rubric.full_marks if term else None for term in terms]
        best = max((reward for reward in rewards if reward is not None), default=0.0)
        if best > 1 + EPS:
            raise NguError(
                f"a completion scored {best * self.rubric.full_marks:.7g}, above the full marks of "
                f"{self.rubric.full_marks:.7g}: set --max-reward to the total that counts as solved"
            )
        metrics = {str(name): statistics.fmean(values) for name, values in tally.logged.items()}
        return Scores(rewards, None, tally.timeouts, metrics, list(tests.values()))


def overdue(timeout_s: float) -> str:
    return f"timed out after {timeout_s:g} s (--reward-timeout-s)"


def _load(source: Named | Pickled) -> tuple[Function, str]:
    try:
        return source.load()
    except NguError:
        raise
    except BaseException as error:
        raise NguError(f"cannot load the reward {source}: {_explain(error)}") from error
    finally:
        _end_if_forked(sys.exception())


def _end_if_forked(error: BaseException | None) -> None:
    """If a reward's fork answered too, its scores would be taken for the next round's."""
    if os.getpid() != _PID:
        code = error.code if isinstance(error, SystemExit) else error
        os._exit(code if isinstance(code, int) else code is not None)


def _explain(error: BaseException) -> str:
    """The exception, and the line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = (__file__, inspect.getfile(Named), "<frozen", importlib.__file__)
    places = [
        f" ({f.filename}, line {f.lineno})" for f in frames if not f.filename.startswith(ours)
    ]
    return f"{type(error).__name__}: {str(error)[:_LONGEST_ERROR]}{places[-1] if places else ''}"


def _one_each(result: Any, count: int, name: str) -> list[Any]:
    if hasattr(result, "tolist"):  # an array or a tensor
        result = result.tolist()
    if not isinstance(result, Iterable) or isinstance(result, str | bytes | Mapping | set):
        raise NguError(
            f"the reward {name} must return a list with a score for each of the {count} "
            f"completions, not {reprlib.repr(result)}"
        )
    values = list(result)
    if len(values) != count:
        raise NguError(f"the reward {name} returned {len(values)} scores for {count} completions")
    return values


def _number(value: Any, name: str) -> float | None:
    """`value` as a finite number, or None where it stands for no score."""
    if value is None:
        return None
    if not isinstance(value, str | bytes):
        with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
            if not math.isinf(number := float(value)):
                return None if math.isnan(number) else number
    raise NguError(
        f"the reward {name} returned {reprlib.repr(value)}: a score must be a finite number, "
        "None, or a dict with one under 'score'"
    )

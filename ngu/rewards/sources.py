"""Where a reward function comes from, in a form that a worker can load."""

import contextlib
import difflib
import functools
import importlib
import inspect
import io
import operator
import os
import pickle
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from ngu.errors import NguError
from ngu.rewards import fingerprint

Function = Callable[..., Any]


@dataclass(frozen=True)
class Named:
    """A function in a file or a module. The trainer's own process never runs that code."""

    place: str
    name: str
    text: bytes | None = None  # a file's, read once: editing it does not change a running job

    def load(self) -> tuple[Function, str]:
        """The function and a description of its code."""
        if self.text is None:
            sys.path.append(os.getcwd())
            module = importlib.import_module(self.place)
        else:
            module = _run_file(self.place, self.text)
        try:
            function = functools.reduce(getattr, self.name.split("."), module)
        except AttributeError:
            found = [name for name, value in vars(module).items() if callable(value)]
            close = difflib.get_close_matches(self.name, found, 5, cutoff=0)
            raise NguError(
                f"{self.place} has no function {self.name}. It has: {', '.join(close) or 'none'}"
            ) from None
        if not callable(function):
            raise NguError(f"{self.name} in {self.place} is not a function")
        return function, self.name + fingerprint.of_imports(self.text)

    def __str__(self) -> str:
        return f"{self.place}:{self.name}"


@dataclass(frozen=True)
class Pickled:
    """A function that was passed as an object."""

    label: str
    data: bytes
    code: str

    def load(self) -> tuple[Function, str]:
        return pickle.loads(self.data), self.code

    def __str__(self) -> str:
        return self.label


BUILT_IN = {
    "math": Named("ngu.rewards", "math_reward"),
    "manufactoria": Named("ngu.manufactoria.grade", "per_test"),
    "manufactoria-all-pass": Named("ngu.manufactoria.grade", "all_pass"),
}


def source_of(reward: str | Function) -> Named | Pickled:
    if isinstance(reward, str):
        return _named(reward)
    if not callable(reward):
        raise NguError(f"a reward must be a function, not {reward!r}")
    label = getattr(reward, "__name__", type(reward).__name__)
    code, modules = fingerprint.of_object(reward)
    # By value, the worker sees globals as they are now and need not import the user's script.
    with contextlib.suppress(Exception):
        return Pickled(label, _pickle(reward, modules), code)
    try:
        return Pickled(label, _pickle(reward, set()), code)
    except Exception as error:
        raise NguError(
            f"the reward {label} cannot be sent to a worker process: {error}. Create that object "
            "inside the function, or put the function in a file and pass FILE.py:FUNCTION"
        ) from error


def _named(spec: str) -> Named:
    if spec in BUILT_IN:
        return BUILT_IN[spec]
    if spec.endswith(".py"):
        spec += ":compute_score"  # verl's default
    place, _, name = spec.rpartition(":")
    if not place or not name:
        raise NguError(
            f"--reward takes {', '.join(BUILT_IN)}, FILE.py:FUNCTION or MODULE:FUNCTION, "
            f"not {spec!r}"
        )
    if not place.endswith(".py") and os.sep not in place:
        return Named(place, name)
    path = Path(place).expanduser().absolute()
    try:
        return Named(str(path), name, path.read_bytes())
    except OSError as error:
        raise NguError(f"cannot read the reward file {place}: {error.strerror}") from error


@functools.cache
def _run_file(path: str, text: bytes) -> types.ModuleType:
    sys.path.insert(0, os.path.dirname(path))  # its neighbours can be imported, as for a script
    name = Path(path).stem
    while name in sys.modules or name in sys.stdlib_module_names:
        name += "_"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = path
    exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    return module


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # pickle stores a cached function by name, which a worker cannot look up in a notebook.
        if isinstance(value, functools._lru_cache_wrapper):
            return _cached, (inspect.unwrap(value), value.cache_parameters())
        if isinstance(value, fingerprint.LAZY_IMPORT):
            return operator.getitem, ([value.resolve()], 0)
        if isinstance(value, types.FunctionType):
            try:  # cloudpickle evaluates them, but they may name what only a type checker imports
                inspect.get_annotations(value)
            except NameError:
                from annotationlib import Format, get_annotations

                value.__annotations__ = get_annotations(value, format=Format.STRING)
        return super().reducer_override(value)


def _cached(function: Function, options: dict[str, Any]) -> Function:
    return functools.lru_cache(**options)(function)


def _pickle(function: Function, by_value: set[str]) -> bytes:
    names = (by_value & sys.modules.keys()) - cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for name in names:
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        buffer = io.BytesIO()
        _Pickler(buffer).dump(function)
        return buffer.getvalue()

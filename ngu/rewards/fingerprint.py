"""Descriptions of reward code that ignore comments, layout, paths and memory addresses.

Installed libraries and ngu itself count by name only, so that an upgrade does not strand a run.
Bytecode and unparsed source vary with Python, so descriptions compare only under the same `PYTHON`.
"""

import ast
import contextlib
import copyreg
import dis
import functools
import hashlib
import os
import sys
import sysconfig
import types
from pathlib import Path
from typing import Any

PYTHON = sysconfig.get_python_version()
LAZY_IMPORT: Any = getattr(types, "LazyImportType", ())  # from Python 3.15
_LIBRARIES = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[1]) + os.sep)
_SCALAR = (type(None), str, bytes, int, float)
_VALUE_LIBRARIES = {
    "builtins",
    "collections",
    "decimal",
    "fractions",
    "functools",
    "numpy",
    "re",
    "types",
}


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def of_imports(text: bytes | None) -> str:
    """A reward file's `text`, and the user's other modules that this process has imported."""
    # A reward file has no spec: it runs from `text`, whatever is on the disk by now.
    imported = [m for m in list(sys.modules.values()) if getattr(m, "__dict__", {}).get("__spec__")]
    own = {file for module in imported if (file := _user_file(module))}
    return digest(text and _syntax(text), sorted(_syntax(Path(file).read_bytes()) for file in own))


def of_object(function: Any) -> tuple[str, set[str]]:
    """A callable's code and the values it refers to; and the user's modules that define them."""
    modules: set[str] = set()
    seen: dict[int, tuple[Any, str]] = {}  # holds each value, so that its id is not reused

    def describe(value: Any, depth: int = 0) -> str:
        if isinstance(value, LAZY_IMPORT):
            value = value.resolve()
        if isinstance(value, _SCALAR):
            return repr(value)
        if id(value) not in seen:
            seen[id(value)] = value, "cycle"
            parts = [describe(p, depth + 1) for p in _parts(value, modules)] if depth < 60 else []
            ordered = sorted(parts) if isinstance(value, set | frozenset) else parts
            seen[id(value)] = value, digest(ordered)
        return seen[id(value)][1]

    return describe(function), modules


def _parts(value: Any, modules: set[str]) -> list[Any]:
    """What `value` is made of."""
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, os.PathLike):
        return [os.path.basename(value)]
    if isinstance(value, types.ModuleType):
        file = _user_file(value)
        return [_syntax(Path(file).read_bytes()) if file else value.__name__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
    if isinstance(value, types.FunctionType | type):
        is_users = _is_users(value.__module__)
        if is_users:
            modules.add(value.__module__)
        if isinstance(value, type):
            members = {k: v for k, v in vars(value).items() if k[:2] != "__" or k == "__call__"}
            return [members, value.__bases__] if is_users else [value.__qualname__]
        cells = []
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                cells.append(cell.cell_contents)
        if not is_users:
            return [value.__qualname__, cells]
        used = [value.__globals__.get(name) for name in _global_names(value.__code__)]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used]
    if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
        return [value.__wrapped__]
    if isinstance(value, property):
        return [value.fget]
    if not _is_users(home := type(value).__module__) and home not in _VALUE_LIBRARIES:
        # Loggers, clients, models and generators hold state that differs from run to run.
        settings = getattr(value, "__dict__", {}) if callable(value) else {}
        return [type(value), {k: v for k, v in settings.items() if isinstance(v, _SCALAR)}]
    try:  # partials, bound methods, patterns, arrays and instances all tell pickle their parts
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:
        return [type(value)]
    if isinstance(reduced, str):
        return [reduced]
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]


def _global_names(code: types.CodeType) -> list[str]:
    names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    inner = [c for c in code.co_consts if isinstance(c, types.CodeType)]
    return sorted({*names, *(name for c in inner for name in _global_names(c))} - {"__file__"})


def _is_users(name: str) -> bool:
    return name == "__main__" or name not in sys.modules or bool(_user_file(sys.modules[name]))


def _user_file(module: Any) -> str | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or file.startswith(_LIBRARIES):
        return None
    installed = {"site-packages", "dist-packages"} & set(file.split(os.sep))
    return None if installed or not os.path.isfile(file) else file


def _syntax(text: bytes) -> str:
    return digest(ast.unparse(ast.parse(text)))

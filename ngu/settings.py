"""Settings files and presets, with their arms."""

import dataclasses
import difflib
import tomllib
from pathlib import Path
from typing import Any

from ngu.config import Config
from ngu.errors import NguError

PRESETS = Path(__file__).parent / "presets"


def read_settings(source: str | Path, arm: str | None = None) -> dict[str, Any]:
    """The settings in a TOML file or a preset, and in one of its arms, as keywords for `Config`.

    An arm may also have `after`, the arm whose last checkpoint it starts from.
    """
    settings, arms = _read_toml(source)
    if arm is not None and arm not in arms:
        raise NguError(f"{source} has no arm {arm}. Its arms: {', '.join(arms) or 'none'}")
    settings |= arms[arm] if arm is not None else {}
    settings = {name.replace("-", "_"): value for name, value in settings.items()}
    known = [field.name for field in dataclasses.fields(Config)]
    for name in settings.keys() - known - ({"after"} if arm else set()):
        hint = "".join(f"; did you mean {n}?" for n in difflib.get_close_matches(name, known, 1))
        raise NguError(f"{source} has an unknown setting, {name}{hint}")
    return settings


def read_arms(source: str | Path) -> list[str]:
    return list(_read_toml(source)[1])


def _read_toml(source: str | Path) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    presets = {path.stem: path for path in sorted(PRESETS.glob("*.toml"))}
    try:
        settings = tomllib.loads(presets.get(str(source), Path(source)).read_text("utf-8-sig"))
    except OSError as error:
        raise NguError(
            f"cannot read the settings in {source}: {error.strerror}. Presets: {', '.join(presets)}"
        ) from error
    except ValueError as error:
        raise NguError(f"{source} is not valid TOML: {error}") from error
    arms = settings.pop("arms", {})
    are_tables = isinstance(arms, dict) and all(isinstance(arm, dict) for arm in arms.values())
    if not are_tables:
        raise NguError(f"each arm in {source} must be a table, as in [arms.NAME]")
    return settings, arms

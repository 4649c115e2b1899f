"""The command line: flags over a settings file over the defaults."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ngu.config import Config, read_settings, unchecked
from ngu.errors import Interrupted, NguError
from ngu.run.display import printable

USAGE = (
    "Train a language model on verifiable rewards. With no model or data, run the quickstart. "
    "--config FILE_OR_PRESET reads settings from TOML, such as a run's config.toml, and flags "
    "override it."
)


def parse(args: Sequence[str]) -> Config:
    import tyro

    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first.add_argument("--config")
    chosen, rest = first.parse_known_args(args)
    for name in ("--model", "--data", "--out"):
        first.add_argument(name)
    for name in ("--resume", "--help", "-h"):
        first.add_argument(name, action="store_true")
    given, _ = first.parse_known_args(rest)

    settings: dict[str, Any] = {}
    if given.resume and given.out:
        saved = Path(given.out) / "config.toml"
        if not saved.exists():
            raise NguError(f"nothing to resume: {given.out} is not a run folder")
        settings = read_settings(saved)
    elif not (chosen.config or given.model or given.data or given.help or given.h):
        settings = read_settings("quickstart")
    if chosen.config:
        settings |= read_settings(chosen.config)
    default = unchecked(settings)
    return tyro.cli(
        Config, args=rest, default=default, prog="python -m ngu.train", description=USAGE
    )


def main(command: Callable[[Config], object]) -> None:
    try:
        command(parse(sys.argv[1:]))
    except NguError as error:
        sys.exit(f"error: {printable(str(error))}")
    except KeyboardInterrupt as error:
        sys.exit(128 + (error.signal if isinstance(error, Interrupted) else signal.SIGINT))
    except BrokenPipeError:  # as in --help | head
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)

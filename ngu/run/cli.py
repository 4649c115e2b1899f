"""The command line: flags over a settings file over the defaults."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ngu.config import HARDWARE, Config, unchecked
from ngu.errors import Interrupted, NguError
from ngu.run.display import printable
from ngu.run.folder import CONFIG, difficulty_of, is_checkpoint, is_run
from ngu.settings import read_settings

USAGE = (
    "Train a language model on verifiable rewards. With no model or data, run the quickstart. "
    "--config FILE_OR_PRESET reads settings from TOML, such as a run's config.toml, and flags "
    "override it. --arm NAME adds the settings of its table [arms.NAME]."
)


def parse(args: Sequence[str], inherited: dict[str, Any] | None = None) -> Config:
    """`inherited` settings lie beneath all others, in place of the quickstart's."""
    import tyro

    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first.add_argument("--config")
    first.add_argument("--arm")
    chosen, rest = first.parse_known_args(args)
    for name in ("--model", "--data", "--out", "--init-from"):
        first.add_argument(name)
    for name in ("--resume", "--help", "-h"):
        first.add_argument(name, action="store_true")
    given, _ = first.parse_known_args(rest)

    settings: dict[str, Any] = {}
    if inherited is not None:
        settings = dict(inherited)
    elif given.resume and given.out:
        if not is_run(Path(given.out)):
            raise NguError(f"nothing to resume: {given.out} is not a run folder")
        settings = read_settings(Path(given.out, CONFIG))
    elif given.init_from and is_checkpoint(Path(given.init_from)):
        settings = settings_of(Path(given.init_from))
        if chosen.config:  # which describes the whole of the new run
            settings = {name: settings[name] for name in ("model", "split_seed")}
    elif not (chosen.config or given.model or given.data or given.help or given.h):
        settings = read_settings("quickstart")
    if chosen.config:
        settings |= read_settings(chosen.config, chosen.arm)
    elif chosen.arm:
        raise NguError("--arm names a table of a settings file: give --config too")
    if (earlier := settings.pop("after", None)) and not given.init_from:
        raise NguError(f"the arm {chosen.arm} goes on from a run of {earlier}: give --init-from")
    default = unchecked(settings)
    return tyro.cli(
        Config, args=rest, default=default, prog="python -m ngu.train", description=USAGE
    )


def settings_of(checkpoint: Path) -> dict[str, Any]:
    """Those of its run, for a new run or an evaluation to start from.

    Not its hardware, which it may still be using. Its held-out prompts and its buckets stay.
    """
    from ngu.run.checkpoint import read_config

    before = read_config(checkpoint)
    settings = {name: value for name, value in vars(before).items() if name not in HARDWARE}
    kept = {"split_seed": before.hold_out_seed, "difficulty": difficulty_of(checkpoint)}
    return settings | kept | {"out": None, "resume": False, "init_from": None}


def run(command: Callable[[list[str]], object]) -> None:
    """Call a command with its arguments, and turn what ends it into a message and a status."""
    try:
        command(sys.argv[1:])
    except NguError as error:
        sys.exit(f"error: {printable(str(error))}")
    except KeyboardInterrupt as error:
        sys.exit(128 + (error.signal if isinstance(error, Interrupted) else signal.SIGINT))
    except BrokenPipeError:  # as in --help | head
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)

"""Train every arm of a preset or a settings file on several seeds, and write their report.

Run it again to go on after a stop. Other flags go to each run of ngu.train.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from ngu.config import Config
from ngu.errors import Interrupted, NguError
from ngu.guard import signal_on_parents_death
from ngu.run import cli
from ngu.run.difficulty_file import named_file
from ngu.run.folder import DIFFICULTY, checkpoints, is_run, replace_text
from ngu.settings import read_arms, read_settings

DONE = "done"  # in a run folder: the settings that ran to their end


def main(args: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m ngu.compare", description=__doc__, allow_abbrev=False
    )
    add = parser.add_argument
    add("config", metavar="PRESET_OR_FILE", help="gsm8k, deepscaler, manufactoria or a TOML file")
    add("--out", type=Path, required=True, help="each run goes to OUT/ARM/seed-N")
    add("--arms", nargs="+", help="(default: all)")
    add("--seeds", type=int, default=3, help="how many (default: 3)")
    add("--launcher", help='what runs a module, such as "torchrun --nproc-per-node 4"')
    given, flags = parser.parse_known_args(args)
    if given.seeds < 1:
        raise NguError("--seeds must be at least 1")
    for name in ("--seed", "--arm", "--config", "--resume"):
        if any(word.partition("=")[0] == name for word in flags):
            raise NguError(f"ngu.compare sets {name} itself")

    arms = _in_order(given.config, given.arms or read_arms(given.config))
    launcher = shlex.split(given.launcher) if given.launcher else [sys.executable]
    commands, configs = {}, {}
    for arm, after in arms.items():  # every arm is checked before any is trained
        words = commands[arm] = ["--config", given.config, "--arm", arm, *flags]
        config = configs[arm] = cli.parse([*words, *(["--init-from", after] if after else [])])
        # All runs are scored on the same problems, in the same buckets.
        words.append(f"--split-seed={config.split_seed or 0}")
        if config.difficulty and not named_file(config.difficulty):
            words.append(f"--difficulty={given.out / DIFFICULTY}")
    for seed, (arm, after) in product(range(given.seeds), arms.items()):
        folder, words = given.out / arm / f"seed-{seed}", [*commands[arm], f"--seed={seed}"]
        if after and config.dry_run:
            continue
        if after:
            words.append(f"--init-from={checkpoints(given.out / after / folder.name)[-1]}")
        _train(launcher, words, folder, configs[arm])
    if not config.dry_run:
        from ngu.report.page import report

        report([given.out / arm for arm in arms], given.out / "report.html")


def _in_order(source: str, wanted: list[str], needed_by: tuple[str, ...] = ()) -> dict[str, str]:
    """Each arm with the arm that it goes on from, if any, which comes before it."""
    if not wanted:
        raise NguError(f"{source} has no arms. Add tables such as [arms.NAME]")
    arms: dict[str, str] = {}
    for arm in wanted:
        if arm in needed_by:
            raise NguError(f"the arms {', '.join(needed_by)} go on from each other")
        if os.sep in arm or not arm.strip("."):
            raise NguError(f"the arm {arm!r} needs a name that a folder can have")
        if after := read_settings(source, arm).get("after", ""):
            arms |= _in_order(source, [after], (*needed_by, arm))
        arms[arm] = after
    return arms


def _train(launcher: list[str], words: list[str], folder: Path, config: Config) -> None:
    done = folder / DONE
    if done.exists() and done.read_text("utf-8") == config.to_toml():
        return
    resume = ["--resume"] * is_run(folder)
    command = [*launcher, "-m", "ngu.train", *words, f"--out={folder}", *resume]
    print(shlex.join(command), flush=True)
    try:
        child = subprocess.Popen(
            command, preexec_fn=lambda: signal_on_parents_death(signal.SIGTERM)
        )
    except OSError as error:
        raise NguError(f"cannot run {launcher[0]}: {error.strerror}") from error
    # The terminal sends Ctrl-C to the run too. Either way it needs time to save.
    handlers = {signal.SIGINT: lambda *_: None, signal.SIGTERM: lambda *_: child.terminate()}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    status = child.wait()
    for number, handler in before.items():
        signal.signal(number, handler)
    if status - 128 in handlers:
        raise Interrupted(status - 128)
    if status:
        raise NguError(f"the run in {folder} failed. Run this command again to go on")
    if not config.dry_run:
        replace_text(done, config.to_toml())


if __name__ == "__main__":
    cli.run(main)

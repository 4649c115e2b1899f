"""Group runs that differ only by seed, and name the groups."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ngu.config import flag
from ngu.errors import NguError
from ngu.run.stored import Stored

# These change neither what a run learns nor how fast.
INCIDENTAL = {
    *(
        "seed",
        "split_seed",
        "out",
        "steps",
        "max_sampled_tokens",
        "eval_every",
        "save_every",
        "tensorboard",
    ),
    *(
        "keep_checkpoints",
        "wandb_project",
        "vllm_urls",
        "vllm_roster",
        "sync_address",
        "difficulty",
    ),
}


@dataclass(frozen=True)
class Arm:
    name: str
    flags: str  # what sets it apart
    runs: list[Stored]

    @property
    def furthest(self) -> list[Stored]:
        """The runs whose last evaluations can be averaged: not those that are still on the way."""
        steps = [run.evaluations[-1]["step"] if run.evaluations else -1 for run in self.runs]
        pairs = zip(self.runs, steps, strict=True)
        return [run for run, step in pairs if step == max(steps) or _is_scored_at_its_end(run)]


def find_runs(paths: list[Path]) -> list[Stored]:
    """A folder that is not a run stands for the runs up to two levels inside it."""
    folders: dict[Path, Path] = {}
    for path in paths:
        inside = sorted([*path.glob("*/config.toml"), *path.glob("*/*/config.toml")])
        is_run = (path / "config.toml").exists()
        if not is_run and not inside:
            raise NguError(f"{path} is not a run folder, and holds none")
        for folder in [path] if is_run else [config.parent for config in inside]:
            folders.setdefault(folder.resolve(), folder)
    return [Stored(folder) for folder in folders.values()]


def group(runs: list[Stored]) -> list[Arm]:
    groups: dict[str, list[Stored]] = defaultdict(list)
    repeats: Counter[tuple[str, int]] = Counter()
    for run in runs:
        key = repr((_settings(run), [event["inputs"] for event in run.events("start")[:1]]))
        repeats[key, run.config.seed] += 1  # a seed that is run twice is no second opinion
        groups[f"{key} {repeats[key, run.config.seed]}"].append(run)
    settings = [_settings(members[0]) for members in groups.values()]
    varied = [name for name in settings[0] if any(s[name] != settings[0][name] for s in settings)]
    flags = [" ".join(f"{flag(name)} {_shown(s[name])}" for name in varied) for s in settings]

    folders = [[run.folder.resolve() for run in members] for members in groups.values()]
    parents = [f[0].parent.name for f in folders if len({path.parent for path in f}) == 1]
    own = [f[0].name for f in folders if len(f) == 1]
    is_by_seed = all(path.name.startswith("seed") for f in folders for path in f)
    choices = (parents, own, flags) if is_by_seed else (own, parents, flags)
    paths = [str(members[0].folder) for members in groups.values()]
    names = next(choice for choice in (*choices, paths) if len(set(choice)) == len(groups))
    named = zip(names, flags, groups.values(), strict=True)
    return [Arm(name or "all runs", own_flags, members) for name, own_flags, members in named]


def _settings(run: Stored) -> dict[str, Any]:
    settings = {name: v for name, v in asdict(run.config).items() if name not in INCIDENTAL}
    if start := settings["init_from"]:  # each seed goes on from its own run
        parts = Path(start).parts
        settings["init_from"] = str(Path(*(p for p in parts if p != f"seed-{run.config.seed}")))
    return settings


def _is_scored_at_its_end(run: Stored) -> bool:
    """Under a budget of tokens, seeds end at different steps."""
    if not (run.steps and run.evaluations and run.config.max_sampled_tokens):
        return False
    is_spent = run.steps[-1]["sampled_tokens"] >= run.config.max_sampled_tokens
    return is_spent and run.evaluations[-1]["step"] == len(run.steps)


def _shown(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)

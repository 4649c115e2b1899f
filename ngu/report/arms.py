"""Group runs that differ only by seed, and name the groups."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ngu.analysis.stored import Stored
from ngu.config import flag
from ngu.errors import NguError
from ngu.run.folder import is_run

# These change neither what a run learns nor how fast.
INCIDENTAL = {
    *("seed", "split_seed", "out", "steps", "max_sampled_tokens", "eval_every", "save_every"),
    *("tensorboard", "keep_checkpoints", "wandb_project", "difficulty"),
    *("vllm_urls", "vllm_roster", "sync_address"),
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
        inside = [path] if is_run(path) else sorted([*path.glob("*"), *path.glob("*/*")])
        if not any(map(is_run, inside)):
            raise NguError(f"{path} is not a run folder, and holds none")
        for folder in filter(is_run, inside):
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
    names = _names([[run.folder for run in members] for members in groups.values()], flags)
    named = zip(names, flags, groups.values(), strict=True)
    return [Arm(name or "all runs", own_flags, members) for name, own_flags, members in named]


def _names(folders: list[list[Path]], flags: list[str]) -> list[str]:
    """The first of these that tells all arms apart: folders, their parents, flags, whole paths."""
    resolved = [[folder.resolve() for folder in each] for each in folders]
    own = {each[0].name: None for each in resolved if len(each) == 1}
    if len(own) == len(folders) and not any(name.startswith("seed") for name in own):
        return list(own)
    parents = {each[0].parent.name: None for each in resolved if len({f.parent for f in each}) == 1}
    if len(parents) == len(folders):
        return list(parents)
    return flags if len(set(flags)) == len(flags) else [str(each[0]) for each in folders]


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

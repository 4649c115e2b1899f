"""One run of the study: the real loop, stopped at a budget of tokens and scored on the way."""

import contextlib
import io
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers.utils.logging import disable_progress_bar

from bench.study import testbed
from bench.study.arms import ARMS, BATCH, SETTINGS
from bench.study.ledger import Result, Trial
from bench.study.plan import SEEDS
from ngu import Config
from ngu.data import arithmetic
from ngu.evaluate import evaluate
from ngu.run.inputs import Objects
from ngu.run.run import Run
from ngu.run.startup import open_run
from ngu.train import Loop, shuffled
from tests.scripted import lines

Scores = dict[str, float]

MARKS = 8  # evaluations of a tiny model after its start
SEEN = 600  # the first prompts that a run draws are scored as the trained-on ones
SMOL_SCORED = 64  # trained-on prompts, and as many unseen ones
SMOL_STEP = 4  # every arm gets this far, and is scored there too


class EvaluatedLoop(Loop):
    """Changes only when and how the run is evaluated."""

    def __init__(self, run: Run, is_mark: Callable[[Loop], bool], score: Callable[[], Scores]):
        super().__init__(run)
        self.is_mark, self.examine = is_mark, score
        self.curve: dict[str, list[float]] = defaultdict(list)

    def evaluate_if_due(self) -> None:
        if self.is_mark(self) or self.is_over():
            place = {"tokens": self.state.sampled_tokens, "steps": self.state.version}
            for name, value in (place | self.examine()).items():
                self.curve[name].append(round(value, 4))


def prepare(task: str, models: Path) -> None:
    disable_progress_bar()
    if not (models / task / "model.safetensors").exists():
        testbed.TASKS[task].pretrain(models / task)


def perform(trial: Trial, models: Path) -> Result:
    started = time.monotonic()
    disable_progress_bar()
    kind = trial.size
    settings = SETTINGS[kind] | ARMS[trial.arm] | {"lr": trial.lr, "seed": trial.seed}
    settings.setdefault("prompts_per_batch", BATCH[kind] // settings["samples_per_round"])
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        train = _train_smollm2 if kind == "smollm2" else _train_tiny
        curve = train(trial, models, settings | {"out": out})
        steps = lines(out, "metrics")
    totals = ("rounds", "groups", "solved", "retried", "given_up")
    return trial._asdict() | {
        "s": round(time.monotonic() - started),
        **{name: sum(step[name] for step in steps) for name in totals},
        "curve": curve,
    }


def _train_tiny(trial: Trial, models: Path, settings: dict[str, Any]) -> dict[str, list[float]]:
    rows, unseen = _data(models, trial.task, trial.regime)
    seen = [rows[place] for place in shuffled(trial.seed, 0, len(rows))[:SEEN]]
    examiner = testbed.Examiner(models / trial.task, {"trained": seen, "unseen": unseen})
    if settings.get("curriculum"):
        settings["difficulty"] = str(models / f"{trial.task}-{trial.regime}.json")
    config = Config(model=str(models / trial.task), **settings)

    def is_mark(loop: Any) -> bool:
        done = len(loop.curve["tokens"])
        return loop.state.sampled_tokens >= done * settings["max_sampled_tokens"] / MARKS

    with open_run(config, Objects(rows)) as run:
        loop = EvaluatedLoop(run, is_mark, lambda: examiner(run.learner.model.original))
        loop.train()
    return loop.curve


def _train_smollm2(trial: Trial, _: Path, settings: dict[str, Any]) -> dict[str, list[float]]:
    rows, held = arithmetic.ladder(held_out=False), arithmetic.ladder(held_out=True)
    seen = [rows[place] for place in shuffled(trial.seed, 0, len(rows))[:SMOL_SCORED]]
    sets = {"trained": seen, "unseen": held[:: len(held) // SMOL_SCORED]}
    scored = [row | {"set": f"{name} {row['rung']}"} for name in sets for row in sets[name]]
    config = Config(bucket_column="set", allow_overlap=True, **settings)

    # A seed's arms all start alike, so only one of them is scored at the start.
    marks = (
        (0, SMOL_STEP) if trial.arm[0] == "K" and trial.seed in SEEDS["smollm2"] else (SMOL_STEP,)
    )

    def score() -> Scores:
        buckets = evaluate(run)["buckets"]
        scores = {name: bucket["pass@1"] for name, bucket in buckets.items()}
        for name, part in sets.items():
            scores[f"{name} all"] = fmean(scores[f"{name} {row['rung']}"] for row in part)
        return scores

    with open_run(config, Objects(rows, None, scored)) as run:
        loop = EvaluatedLoop(run, lambda loop: loop.state.version in marks, score)
        loop.train()
    return loop.curve


@cache
def _data(models: Path, task: str, regime: str) -> tuple[list[testbed.Row], list[testbed.Row]]:
    return testbed.TASKS[task].data(models / task, regime)

"""Start or resume a run. Everything that can be refused without weights is refused first."""

import gc
import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ngu.config import HARDWARE, Config, flag
from ngu.difficulty import Difficulty
from ngu.errors import NguError
from ngu.evaluate.shared import shared_difficulty
from ngu.rewards import Scorer
from ngu.rewards.fingerprint import digest
from ngu.rollout import Sampler
from ngu.run.display import Display
from ngu.run.folder import DIFFICULTY, Logs, checkpoints, claim, is_checkpoint, replace_text
from ngu.run.gpus import watching_gpus
from ngu.run.record import Record
from ngu.run.rig import Rig
from ngu.run.run import Run
from ngu.run.signals import StopRequest
from ngu.run.trackers import Trackers, check_trackers
from ngu.state import State

if TYPE_CHECKING:
    from ngu.data import Data
    from ngu.learner.learner import Learner
    from ngu.model.base import Model
    from ngu.model.card import Card
    from ngu.ranks.team import Team
    from ngu.workers.servers import Worker

log = logging.getLogger(__name__)

FROM_PYTHON = "(an object from Python)"
# A resumed run may change these. Data and rewards are compared by content, not by name.
FREE_ON_RESUME = HARDWARE | {
    *("out", "resume", "steps", "max_sampled_tokens", "data", "eval_data", "reward"),
    *("reward_timeout_s", "reward_overlap", "eval_every", "save_every", "keep_checkpoints"),
    *("tensorboard", "wandb_project"),
}


def dry_run(config: Config, dataset: Any, reward_funcs: Any, eval_dataset: Any) -> None:
    if int(os.environ.get("RANK", 0)):
        return
    _substitute(config, dataset, reward_funcs, eval_dataset)
    with Display() as display, Scorer(config, reward_funcs) as scorer:
        card, data = _read_inputs(config, scorer, dataset, eval_dataset)
        problem = data.train[0]
        display.say(f"\nRow {problem.row}, as the model sees it:", "bold")
        display.say(card.tokenizer.decode(problem.tokens))
        display.say(f"\nGold answer: {problem.answer}", "bold")


@contextmanager
def open_run(config: Config, *objects: Any) -> Iterator[Run | None]:
    """Under torchrun, all ranks but the first serve that one in here, and then get None."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        with _open(config, None, *objects) as run:
            yield run
        return
    from ngu.ranks.team import join

    with join(config) as team:
        if int(os.environ["RANK"]):
            team.follow()
            yield None
        else:
            with _open(config, team, *objects) as run:
                yield run


@contextmanager
def _open(
    config: Config, team: "Team | None", dataset: Any, reward_funcs: Any, eval_dataset: Any
) -> Iterator[Run]:
    check_trackers(config)
    config = _substitute(config, dataset, reward_funcs, eval_dataset)
    with ExitStack() as stack:
        display = stack.enter_context(Display())
        folder = stack.enter_context(claim(config))
        scorer = stack.enter_context(Scorer(config, reward_funcs))
        card, data = _read_inputs(config, scorer, dataset, eval_dataset)
        config = replace(config, out=str(folder))

        from ngu.run import checkpoint

        newest = next(reversed(checkpoints(folder)), None)
        if newest:
            saved, cache = checkpoint.read_state(newest)
            _check_resumable(config, saved, data, scorer, newest)
        origin = newest or _starting_point(config)

        state, sizes, first_step = State(), {}, 0
        if newest:
            state, sizes = State.restore(saved.pop("loop")), saved["logs"]
            first_step = state.version + 1
        inputs = (config, card, data.longest_prompt, origin)
        sampler, learner = _start_engine(stack, team, state.version, *inputs)
        if origin:
            checkpoint.restore_optimizer(origin, learner)
        if newest:
            sampler.restore(saved["sampler"], cache, state.version)
            del cache
        stop = stack.enter_context(StopRequest())
        rig = Rig(config, data, card.tokenizer, scorer, sampler, display, stop)
        if config.difficulty and newest:
            rig.difficulty = Difficulty.read(folder / DIFFICULTY)
        elif config.difficulty:
            rig.difficulty = shared_difficulty(rig, origin, with_training=True)
        log.info(f"Resuming from {newest}." if newest else f"Writing to {folder}.")

        stack.enter_context(_writing_to(folder))
        logs = stack.enter_context(closing(Logs(folder, config, first_step, sizes)))
        if rig.difficulty and not newest:
            replace_text(folder / DIFFICULTY, rig.difficulty.to_json())
        trackers = stack.enter_context(closing(Trackers(folder, config, first_step)))
        record = Record(config, state, logs, trackers, display)
        if state.next_chain:  # the clock stood still while the run was stopped
            record.start_clock(saved["clock"]["wall_s"])
            stopped_s = time.monotonic() - saved["clock"]["saved_s"]
            for round_ in (*sampler.rounds, *(round_ for _, round_ in state.scoring)):
                round_.shift(stopped_s)
        inputs_digest = digest(data.train.table.digest, scorer.fingerprint)
        record.event(
            "start", time.monotonic(), ranks=team.size if team else 1, inputs=inputs_digest
        )
        if fleet := getattr(sampler, "fleet", None):
            stack.enter_context(fleet.reporting_to(record.event))
        if config.device != "cpu":
            stack.enter_context(watching_gpus(record.gpus))
        gc.freeze()  # or each full collection would walk through all of torch and transformers
        stack.callback(gc.unfreeze)
        thread = stack.enter_context(ThreadPoolExecutor(1, "learner"))
        parts = {"learner": learner, "state": state, "record": record, "thread": thread}
        yield Run(**vars(rig), **parts, folder=folder)  # type: ignore[arg-type]


def open_rig(
    stack: ExitStack, config: Config, display: Display, checkpoint: Path | None, trained: bool
) -> Rig:
    """For an evaluation on its own. `trained` reads the training data too, to split or compare."""
    _substitute(config if trained else replace(config, data=""), None, None, None)
    scorer = stack.enter_context(Scorer(config))
    card, data = _read_inputs(config, scorer, None, None, evaluation_only=not trained)
    if not data.eval:
        raise NguError("there are no evaluation problems. Name some with --data")

    from ngu.engine import embed_alone, load_frozen

    workers = _start_workers(stack, config, card, data.longest_prompt)
    model = load_frozen(config, card, data.longest_prompt, checkpoint)
    inputs = (config, card, data.longest_prompt, model)
    sampler = _drive(stack, workers, 0, *inputs) if workers else embed_alone(*inputs)
    stop = stack.enter_context(StopRequest())
    return Rig(config, data, card.tokenizer, scorer, sampler, display, stop)


def _starting_point(config: Config) -> Path | None:
    if config.init_from is None:
        return None
    path = Path(config.init_from)
    if not is_checkpoint(path):
        raise NguError(f"--init-from {path} is not a checkpoint of ngu. For a model, use --model")

    from ngu.run.checkpoint import read_state

    before = Config(**read_state(path)[0]["settings"])
    for name in ("lora_rank", "lora_alpha", "lora_targets"):
        if getattr(before, name) != getattr(config, name):
            raise NguError(f"--init-from {path} needs {flag(name)} {getattr(before, name)}")
    if Path(before.model).name != Path(config.model).name:
        raise NguError(f"--init-from {path} needs --model {before.model}, which it started from")
    return path


def _start_engine(
    stack: ExitStack,
    team: "Team | None",
    version: int,
    config: Config,
    card: "Card",
    longest_prompt: int,
    checkpoint: Path | None,
) -> tuple[Sampler, "Learner"]:
    from ngu.engine import load_engine
    from ngu.ranks.engine import load_team_engine

    inputs = (config, card, longest_prompt, checkpoint)
    workers = _start_workers(stack, config, card, longest_prompt)  # while the learner loads
    engine = load_team_engine(team, *inputs) if team else load_engine(*inputs)
    if engine.sampler:
        return engine.sampler, engine.learner
    model = engine.learner.weights.whole
    return _drive(stack, workers, version, config, card, longest_prompt, model), engine.learner


def _start_workers(
    stack: ExitStack, config: Config, card: "Card", longest_prompt: int
) -> list["Worker"]:
    if config.sampler != "vllm":
        return []
    from ngu.workers.servers import start_workers

    return stack.enter_context(start_workers(config, card.longest(config, longest_prompt)))


def _drive(
    stack: ExitStack,
    workers: list["Worker"],
    version: int,
    config: Config,
    card: "Card",
    longest_prompt: int,
    model: "Model",
) -> Sampler:
    from ngu.workers.sampler import VllmSampler

    sampler = stack.enter_context(closing(VllmSampler(config, card, workers, model)))
    sampler.start(version, card.longest(config, longest_prompt))
    return sampler


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NguError(f"cannot write to {folder}: {error}. Checkpoints are intact") from error


def _substitute(config: Config, dataset: Any, reward_funcs: Any, eval_dataset: Any) -> Config:
    """Mark the settings that objects replace, so that config.toml tells the truth."""
    objects = {"data": dataset, "reward": reward_funcs, "eval_data": eval_dataset}
    for name, given in objects.items():
        if given is None and getattr(config, name) in (FROM_PYTHON, (FROM_PYTHON,)):
            raise NguError(f"that run had an object from Python for {flag(name)}: give it again")
    marks: dict[str, Any] = {k: FROM_PYTHON for k, given in objects.items() if given is not None}
    return replace(config, **marks)


def _read_inputs(
    config: Config, scorer: Scorer, dataset: Any, eval_dataset: Any, evaluation_only: bool = False
) -> tuple["Card", "Data"]:
    import transformers

    from ngu.data import load_data
    from ngu.model.card import read_card

    transformers.logging.disable_progress_bar()
    card = read_card(config.model)
    data = load_data(
        config,
        card.tokenizer,
        card.context,
        dataset=dataset,
        eval_dataset=eval_dataset,
        needs_answer=scorer.needs_answer,
        check_answer=scorer.check_answer,
        evaluation_only=evaluation_only,
    )
    scorer.check(data.column_names, data.train.layout.answer is not None)
    log.info(f"Data: {len(data.train):,} prompts to train on, {len(data.eval):,} to evaluate on.")
    for note in data.notes:
        log.info(note)
    return card, data


def _check_resumable(
    config: Config, saved: dict[str, Any], data: "Data", scorer: Scorer, checkpoint: Path
) -> None:
    now, before = asdict(config), asdict(Config(**saved["settings"]))
    changed = [
        flag(name) for name in now if name not in FREE_ON_RESUME and now[name] != before[name]
    ]
    if saved["data"] != data.fingerprint:
        changed.append("the data")
    if saved["rewards"] != scorer.fingerprint:
        changed.append("the rewards")
    if changed:
        raise NguError(
            f"cannot resume: {' and '.join(changed)} changed since {checkpoint}. "
            "To go on differently, start a new run with that checkpoint as --init-from"
        )
    if config.steps < saved["loop"]["version"]:
        raise NguError(f"{checkpoint} is already past --steps {config.steps}")

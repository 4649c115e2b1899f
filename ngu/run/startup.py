"""Start or resume a run. Everything that can be refused without weights is refused first."""

import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ngu.config import Config, flag
from ngu.errors import NguError
from ngu.rewards import Scorer
from ngu.rollout import Sampler
from ngu.run.display import Display
from ngu.run.folder import Logs, claim
from ngu.run.record import Record
from ngu.run.run import Run
from ngu.run.signals import StopRequest
from ngu.run.trackers import Trackers, check_trackers
from ngu.state import State

if TYPE_CHECKING:
    from ngu.data import Data
    from ngu.data.problems import Problems
    from ngu.learner.learner import Learner
    from ngu.model.card import Card
    from ngu.ranks.team import Team

log = logging.getLogger(__name__)

FROM_PYTHON = "(an object from Python)"
# A resumed run may change these. Data and rewards are compared by content, not by name.
FREE_ON_RESUME = {
    *("out", "resume", "steps", "data", "eval_data", "reward", "reward_timeout_s"),
    *("reward_workers", "reward_overlap", "sampler", "device", "dtype", "micro_batch_tokens"),
    *("cache_tokens", "eval_every", "save_every", "keep_checkpoints", "tensorboard"),
    *("wandb_project", "vllm_gpus", "vllm_urls", "vllm_program", "vllm_args", "sync_address"),
    "worker_timeout_s",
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

        newest = next(reversed(checkpoint.checkpoints(folder)), None)
        if newest:
            saved, cache = checkpoint.read_state(newest)
            _check_resumable(config, saved, data, scorer, newest)

        state, sizes, first_step = State(), {}, 0
        if newest:
            state, sizes = State.restore(saved.pop("loop")), saved["logs"]
            first_step = state.version + 1
        inputs = (config, card, data.longest_prompt, newest)
        sampler, learner = _start_engine(stack, team, state.version, *inputs)
        if newest:
            checkpoint.restore_optimizer(newest, learner)
            sampler.restore(saved["sampler"], cache, state.version)
            del cache
        log.info(f"Resuming from {newest}." if newest else f"Writing to {folder}.")

        stack.enter_context(_writing_to(folder))
        logs = stack.enter_context(closing(Logs(folder, config, first_step, sizes)))
        trackers = stack.enter_context(closing(Trackers(folder, config, first_step)))
        record = Record(config, state, logs, trackers, display)
        if state.next_chain:  # the clock stood still while the run was stopped
            record.start_clock(saved["clock"]["wall_s"])
            stopped_s = time.monotonic() - saved["clock"]["saved_s"]
            for round_ in (*sampler.rounds, *(round_ for _, round_ in state.scoring)):
                round_.shift(stopped_s)
        yield Run(
            config=config,
            folder=folder,
            data=data,
            tokenizer=card.tokenizer,
            scorer=scorer,
            sampler=sampler,
            learner=learner,
            state=state,
            record=record,
            stop=stack.enter_context(StopRequest()),
            thread=stack.enter_context(ThreadPoolExecutor(1, "learner")),
        )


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
    longest = card.longest(config, longest_prompt)
    if config.sampler == "vllm":  # they start up while the learner loads
        from ngu.workers.servers import start_workers

        workers = stack.enter_context(start_workers(config, longest))
    engine = load_team_engine(team, *inputs) if team else load_engine(*inputs)
    if engine.sampler:
        return engine.sampler, engine.learner
    from ngu.workers.sampler import VllmSampler

    sampler = stack.enter_context(closing(VllmSampler(config, card, workers, engine.learner)))
    sampler.start(version, longest)
    return sampler, engine.learner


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
    config: Config, scorer: Scorer, dataset: Any, eval_dataset: Any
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
    )
    scorer.check(data.column_names, cast("Problems", data.train).layout.answer is not None)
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
            "To go on differently, start a new run with that checkpoint as --model"
        )
    if config.steps < saved["loop"]["version"]:
        raise NguError(f"{checkpoint} is already past --steps {config.steps}")

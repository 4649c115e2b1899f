"""Start or resume a run. Everything that can be refused without weights is refused first."""

import gc
import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ngu.config import Config
from ngu.difficulty import Difficulty
from ngu.errors import NguError
from ngu.rewards import Scorer
from ngu.rewards.fingerprint import digest
from ngu.run.difficulty_file import shared_difficulty
from ngu.run.display import Display
from ngu.run.folder import DIFFICULTY, Logs, checkpoints, claim, replace_text
from ngu.run.gpus import watching_gpus
from ngu.run.inputs import Objects, read_inputs
from ngu.run.machinery import start_engine, start_sampler
from ngu.run.record import Record
from ngu.run.resume import check_resumable, starting_point
from ngu.run.rig import Rig
from ngu.run.run import Run
from ngu.run.trackers import Trackers, check_trackers
from ngu.signals import StopRequest
from ngu.state import State

if TYPE_CHECKING:
    from ngu.ranks.team import Team

log = logging.getLogger(__name__)


@contextmanager
def open_run(config: Config, objects: Objects) -> Iterator[Run | None]:
    """Under torchrun, all ranks but the first serve that one in here, and then get None."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        with _open(config, None, objects) as run:
            yield run
        return
    from ngu.ranks.team import join

    with join(config) as team:
        if int(os.environ["RANK"]):
            team.follow()
            yield None
        else:
            with _open(config, team, objects) as run:
                yield run


@contextmanager
def _open(config: Config, team: "Team | None", objects: Objects) -> Iterator[Run]:
    check_trackers(config)
    objects.check(config)
    config = objects.mark(config)
    with ExitStack() as stack:
        display = stack.enter_context(Display())
        folder = stack.enter_context(claim(config))
        scorer = stack.enter_context(Scorer(config, objects.reward))
        card, data = read_inputs(config, scorer, objects)
        config = replace(config, out=str(folder))

        from ngu.run import checkpoint

        newest = next(reversed(checkpoints(folder)), None)
        state, sizes, first_step = State(), {}, 0
        if newest:
            saved, cache = checkpoint.read_state(newest)
            check_resumable(config, saved, data, scorer, newest)
            state, sizes = State.restore(saved.pop("loop")), saved["logs"]
            first_step = state.version + 1
        origin = newest or starting_point(config)
        inputs = (config, card, data.longest_prompt, origin)
        sampler, learner = start_engine(stack, team, state.version, *inputs)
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
        _record_hardware(stack, rig, record, ranks=team.size if team else 1)

        gc.freeze()  # or each full collection would walk through all of torch and transformers
        stack.callback(gc.unfreeze)
        thread = stack.enter_context(ThreadPoolExecutor(1, "learner"))
        yield Run(
            **vars(rig), folder=folder, learner=learner, state=state, record=record, thread=thread
        )


def _record_hardware(stack: ExitStack, rig: Rig, record: Record, ranks: int) -> None:
    inputs = digest(rig.data.train.table.digest, rig.scorer.fingerprint)  # tells arms apart
    record.event("start", time.monotonic(), ranks=ranks, inputs=inputs)
    if fleet := getattr(rig.sampler, "fleet", None):
        stack.enter_context(fleet.reporting_to(record.event))
    if rig.config.device != "cpu":
        stack.enter_context(watching_gpus(record.gpus))


def open_rig(
    stack: ExitStack, config: Config, display: Display, checkpoint: Path | None, trained: bool
) -> Rig:
    """For an evaluation on its own. `trained` reads the training data too, to split or compare."""
    Objects().check(config if trained else replace(config, data=""))
    scorer = stack.enter_context(Scorer(config))
    card, data = read_inputs(config, scorer, Objects(), evaluation_only=not trained)
    if not data.eval:
        raise NguError("there are no evaluation problems. Name some with --data")
    sampler = start_sampler(stack, config, card, data.longest_prompt, checkpoint)
    stop = stack.enter_context(StopRequest())
    return Rig(config, data, card.tokenizer, scorer, sampler, display, stop)


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NguError(f"cannot write to {folder}: {error}. Checkpoints are intact") from error

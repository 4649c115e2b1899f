"""Start or resume a run. Everything that can be refused without weights is refused first."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ngu.config import Config, flag
from ngu.errors import NguError
from ngu.rewards import Scorer
from ngu.run.display import Display
from ngu.run.folder import Logs, claim
from ngu.run.run import Run
from ngu.run.signals import StopRequest
from ngu.run.trackers import Trackers, check_trackers
from ngu.state import State

if TYPE_CHECKING:
    from ngu.data import Data
    from ngu.model.card import Card

log = logging.getLogger(__name__)

FROM_PYTHON = "(an object from Python)"
# A resumed run may change these. Data and rewards are compared by content, not by name.
FREE_ON_RESUME = {
    *("out", "resume", "steps", "data", "eval_data", "reward", "reward_timeout_s"),
    *("reward_workers", "reward_overlap", "sampler", "device", "dtype", "micro_batch_tokens"),
    *("cache_tokens", "eval_every", "save_every", "keep_checkpoints", "tensorboard"),
    "wandb_project",
}


def dry_run(config: Config, dataset: Any, reward_funcs: Any, eval_dataset: Any) -> None:
    with Display() as display, Scorer(config, reward_funcs) as scorer:
        card, data = _read_inputs(config, scorer, dataset, eval_dataset)
        problem = data.train[0]
        display.say(f"\nRow {problem.row}, as the model sees it:", "bold")
        display.say(card.tokenizer.decode(problem.tokens))
        display.say(f"\nGold answer: {problem.answer}", "bold")


@contextmanager
def open_run(config: Config, dataset: Any, reward_funcs: Any, eval_dataset: Any) -> Iterator[Run]:
    check_trackers(config)
    with ExitStack() as stack:
        display = stack.enter_context(Display())
        folder = stack.enter_context(claim(config))
        scorer = stack.enter_context(Scorer(config, reward_funcs))
        card, data = _read_inputs(config, scorer, dataset, eval_dataset)
        objects = {"data": dataset, "reward": reward_funcs, "eval_data": eval_dataset}
        named: dict[str, Any] = {
            k: FROM_PYTHON for k, given in objects.items() if given is not None
        }
        config = replace(config, out=str(folder), **named)

        from ngu.engine import load_engine
        from ngu.run import checkpoint

        newest = next(reversed(checkpoint.checkpoints(folder)), None)
        if newest:
            saved, cache = checkpoint.read_state(newest)
            _check_resumable(config, saved, data, scorer, newest)
        engine = load_engine(config, card, data.longest_prompt, newest)

        state, sizes, origin_s = State(), {}, None
        if newest:
            checkpoint.restore_optimizer(newest, engine.learner)
            engine.sampler.restore(saved["sampler"], cache)
            state, sizes = State.restore(saved.pop("loop")), saved["logs"]
            del cache
            # The clock stood still while the run was stopped.
            now_s, clock = time.monotonic(), saved["clock"]
            origin_s = now_s - clock["wall_s"] if state.chains or state.version else None
            for round_ in (*engine.sampler.rounds, *(round_ for _, round_ in state.scoring)):
                round_.shift(now_s - clock["saved_s"])
        log.info(f"Resuming from {newest}." if newest else f"Writing to {folder}.")

        try:
            logs = stack.enter_context(closing(Logs(folder, config, state.version, sizes)))
            trackers = stack.enter_context(closing(Trackers(folder, config, state.version)))
            stop = stack.enter_context(StopRequest())
            yield Run(
                *(config, folder, data, card.tokenizer, scorer, engine.sampler, engine.learner),
                *(state, logs, trackers, display, stop, origin_s),
            )
        except OSError as error:
            raise NguError(f"cannot write to {folder}: {error}. Checkpoints are intact") from error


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
    scorer.check(data.column_names)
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

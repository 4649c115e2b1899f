"""The model's card, the data and the rewards, checked against each other without weights."""

import logging
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ngu.config import Config, flag
from ngu.errors import NguError
from ngu.rewards import Scorer
from ngu.run.display import Display, printable

if TYPE_CHECKING:
    from ngu.data import Data
    from ngu.model.card import Card

log = logging.getLogger(__name__)

FROM_PYTHON = "(an object from Python)"
SHOWN = 1000  # characters of a gold answer


class Objects(NamedTuple):
    """What a caller in Python gives in place of the settings of these names."""

    data: Any = None
    reward: Any = None
    eval_data: Any = None

    def check(self, config: Config) -> None:
        for name, given in self._asdict().items():
            if given is None and getattr(config, name) in (FROM_PYTHON, (FROM_PYTHON,)):
                raise NguError(
                    f"that run had an object from Python for {flag(name)}: give it again"
                )

    def mark(self, config: Config) -> Config:
        """So that config.toml tells the truth."""
        marks: dict[str, Any] = {
            n: FROM_PYTHON for n, given in self._asdict().items() if given is not None
        }
        return replace(config, **marks)


def dry_run(config: Config, objects: Objects) -> None:
    if int(os.environ.get("RANK", 0)):
        return
    objects.check(config)
    with Display() as display, Scorer(config, objects.reward) as scorer:
        card, data = read_inputs(config, scorer, objects)
        problem = data.train[0]
        display.say(f"\nRow {problem.row}, as the model sees it:", "bold")
        display.say(card.tokenizer.decode(problem.tokens))
        gold = printable(str(problem.answer)[:SHOWN])
        display.say(f"\nGold answer: {gold}", "bold")
        text, count = gold if isinstance(problem.answer, str) else "42", config.samples_per_round
        tokens = card.tokenizer.encode(text, add_special_tokens=False)
        scores = scorer.submit(problem, lambda: [text] * count, [tokens] * count, 0).result()
        if scores.error is not None:
            raise NguError(f"on the completion {text!r}, {scores.error}")
        display.say(f"Reward for the completion {text!r}: {scores.rewards[0]}")


def read_inputs(
    config: Config, scorer: Scorer, objects: Objects, evaluation_only: bool = False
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
        dataset=objects.data,
        eval_dataset=objects.eval_data,
        needs_answer=scorer.needs_answer,
        check_answer=scorer.check_answer,
        evaluation_only=evaluation_only,
    )
    scorer.check(data.column_names, data.train.layout.answer is not None)
    log.info(f"Data: {len(data.train):,} prompts to train on, {len(data.eval):,} to evaluate on.")
    for note in data.notes:
        log.info(note)
    return card, data

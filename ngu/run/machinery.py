"""Load the weights and bring a sampler up. The slow imports wait until here."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from ngu.config import Config
from ngu.rollout import Sampler

if TYPE_CHECKING:
    from ngu.learner.learner import Learner
    from ngu.model.base import Model
    from ngu.model.card import Card
    from ngu.ranks.team import Team
    from ngu.workers.servers import Worker


def start_engine(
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


def start_sampler(
    stack: ExitStack, config: Config, card: "Card", longest_prompt: int, checkpoint: Path | None
) -> Sampler:
    """With no learner beside it."""
    from ngu.engine import embed_alone, load_frozen

    workers = _start_workers(stack, config, card, longest_prompt)
    inputs = (config, card, longest_prompt, load_frozen(config, card, longest_prompt, checkpoint))
    return _drive(stack, workers, 0, *inputs) if workers else embed_alone(*inputs)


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

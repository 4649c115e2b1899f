"""The chain rule: what becomes of each round, and the advantages of the group that ends a chain.

Everything here is a pure function of its arguments. A chain is all the rounds of one visit to a
prompt. Rewards are shares of full marks, so 1 means solved.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ngu.config import Config

EPS = 1e-6  # rewards this close are equal

# The constants of --retry-prob auto.
MOST_FAILED = 0.3  # rounds for each prompt drawn
MEMORY = 512  # first rounds
HIGHEST_CHANCE = 0.9

Decision = Literal["filter", "train", "retry", "give_up"]
Mode = Literal["anchored", "no_rescale", "downsample"]


@dataclass(frozen=True)
class Scored[T]:
    sample: T  # what the reward belongs to; the rule never looks inside
    reward: float
    version: int  # its round's stamp


@dataclass(frozen=True)
class Chain[T]:
    rounds: int = 0  # judged so far, void ones included
    best: float | None = None  # the reward at which the first round tied
    count: int = 0  # samples ever scored; like `total`, it never ages
    total: float = 0.0
    history: tuple[Scored[T], ...] = ()  # the samples that are young enough to train on


@dataclass(frozen=True)
class Group[T]:
    members: tuple[Scored[T], ...]
    baseline: float
    mode: Mode


@dataclass(frozen=True)
class Verdict[T]:
    decision: Decision
    reason: Literal["void", "failed", "solved", "no_contrast", "contrast"]
    chain: Chain[T]  # with this round in it
    group: Group[T] | None = None


def judge[T](
    config: Config,
    chain: Chain[T],
    samples: Sequence[T],
    rewards: Sequence[float | None],
    version: int,
    coin: float,
    failed_share: float = MOST_FAILED,
) -> Verdict[T]:
    """Decide on a chain's newest round. `coin` is uniform in [0, 1).

    A sample without a reward is left out, and a round with fewer than two rewards is void.
    """
    scored = [Scored(s, r, version) for s, r in zip(samples, rewards, strict=True) if r is not None]
    chain = replace(chain, rounds=chain.rounds + 1)
    goes_on = coin < retry_chance(config, failed_share) and chain.rounds != config.max_rounds
    otherwise: Decision = "retry" if goes_on else "give_up"
    if len(scored) < 2:
        return Verdict(otherwise, "void", chain)

    young = [s for s in chain.history if version - s.version <= config.oldest]
    chain = replace(
        chain,
        count=chain.count + len(scored),
        total=chain.total + sum(s.reward for s in scored),
        history=(*young, *scored),
    )
    baseline = chain.total / chain.count
    high = max(s.reward for s in scored)
    tied = high - min(s.reward for s in scored) <= EPS

    if chain.best is None:
        if not tied:  # a chain of one round is plain GRPO in every mode
            return Verdict("train", "contrast", chain, Group(chain.history, baseline, "no_rescale"))
        if high >= 1 - EPS:
            return Verdict("filter", "solved", chain)
        return Verdict(otherwise, "failed", replace(chain, best=high))

    if config.accept == "better":
        accepted = high > chain.best + EPS
    else:
        accepted = not tied or abs(high - chain.best) > EPS
    if not accepted:
        return Verdict(otherwise, "failed", chain)

    members = chain.history
    positives, negatives = _split([s.reward for s in members])
    if not negatives and config.advantage != "no_rescale":
        return Verdict("filter", "no_contrast", chain)
    if config.advantage == "downsample":
        half = min(len(positives), len(negatives))
        members = tuple(members[i] for i in sorted(positives[-half:] + negatives[-half:]))
    elif config.advantage == "ada_seq":  # K samples, as near half positive as they allow
        half = len(samples) // 2
        kept = [*positives[:half], *negatives, *positives[half:]][: len(samples)]
        members = tuple(members[i] for i in sorted(kept))
    mode = "no_rescale" if config.advantage == "ada_seq" else config.advantage
    return Verdict("train", "contrast", chain, Group(members, baseline, mode))


def retry_chance(config: Config, failed_share: float) -> float:
    """p. With `auto` it is as high as it can be without starving the learner.

    If a share f of prompts fail their first round, they fail f / (1 - p) rounds for each prompt
    drawn at worst. This p holds that to MOST_FAILED, and is 0 where f alone is more.
    """
    if config.retry_prob != "auto":
        return config.retry_prob
    return min(max(1 - failed_share / MOST_FAILED, 0.0), HIGHEST_CHANCE)


def recent_failures(failed_share: float, verdict: Verdict) -> float:
    """A moving average of the share of first rounds that fail, with one more verdict in it."""
    if verdict.chain.rounds > 1 or verdict.reason == "void":
        return failed_share
    return failed_share + ((verdict.reason == "failed") - failed_share) / MEMORY


def advantages(
    rewards: Sequence[float], baseline: float, mode: Mode, cap: float | None = None
) -> list[float]:
    """The advantage of each member of a group. None is ever divided by a standard deviation."""
    if mode == "no_rescale":
        return [reward - baseline for reward in rewards]
    mean = sum(rewards) / len(rewards)
    if mode == "downsample":
        # Only negative rewards give a baseline of 0 or less, and dividing by it would flip signs.
        return [(reward - mean) / (baseline if baseline > EPS else 1.0) for reward in rewards]

    # Positives keep what they earned against the whole chain. Negatives are shifted, never scaled,
    # until the group sums to zero; the min keeps that shift from lifting them above a positive.
    anchor = min(baseline, mean)
    values = [reward - anchor for reward in rewards]
    _, negatives = _split(rewards)
    for i in negatives:
        values[i] -= len(rewards) * (mean - anchor) / len(negatives)
    largest = max(map(abs, values))
    return values if cap is None or largest <= cap else [a * cap / largest for a in values]


def is_binary(rewards: Sequence[float | None]) -> bool:
    return all(r is None or min(abs(r), abs(r - 1)) <= EPS for r in rewards)


def _split(rewards: Sequence[float]) -> tuple[list[int], list[int]]:
    """The places of the positives, which equal the highest reward, and of the negatives."""
    least = max(rewards) - EPS
    return (
        [i for i, reward in enumerate(rewards) if reward >= least],
        [i for i, reward in enumerate(rewards) if reward < least],
    )

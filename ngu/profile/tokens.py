"""What a run's tokens were spent on, and how its chains compare with the closed form."""

from dataclasses import dataclass

import numpy as np

from ngu.analysis import closed_form
from ngu.analysis.stored import Rounds, Stored

ROUND_NAMES = ("first round", "second", "third or fourth", "fifth to eighth", "later")
COSTLIEST = 10
MOST_ROUNDS = 200  # of the tail that is worked out


def round_class(numbers: np.ndarray) -> np.ndarray:
    """Places in ROUND_NAMES."""
    return np.searchsorted([0, 1, 3, 7], numbers)


def fates(run: Stored) -> dict[str, float]:
    """Each fate's share of the sampled tokens."""
    rounds = run.rounds
    ending, reason = rounds["decision"][rounds.last], rounds["reason"][rounds.last]
    age = rounds["version"][rounds.last] - rounds["version"]
    is_old = age > run.config.oldest
    masks = {  # the first that holds
        "void": rounds["reason"] == b"void",
        "chains that gave up": ending == b"give_up",
        "chains still going": ending == b"retry",
        "solved": reason == b"solved",
        "aged out": is_old | (reason == b"no_contrast"),
        "in groups": ending == b"train",
    }
    fate = np.select(list(masks.values()), list(range(len(masks))))
    shares = np.bincount(fate, rounds.tokens, len(masks)) / rounds.tokens.sum()
    return dict(reversed(list(zip(masks, shares.tolist(), strict=True))))


@dataclass(frozen=True)
class Tail:
    """The share of chains that reach round 1, 2 and so on."""

    measured: np.ndarray
    predicted: np.ndarray
    retry_share: float  # of the failed rounds


def tail(run: Stored) -> Tail:
    """The closed form takes the pass rates that best explain the run's own samples."""
    rounds, most = run.rounds, run.config.max_rounds or MOST_ROUNDS
    is_retried, is_given_up = (rounds["decision"] == name for name in (b"retry", b"give_up"))
    could_go_on = (is_retried | is_given_up) & (rounds["round"] + 1 != run.config.max_rounds)
    p = float(is_retried.sum() / max(could_go_on.sum(), 1))
    # Round by round, so that chains still going do not make the tail look short.
    reached = np.bincount(rounds["round"])
    measured = np.r_[1, np.cumprod(np.bincount(rounds["round"], is_retried) / reached.clip(1))]

    posteriors, places = closed_form.fit_rates(*rounds.successes[1:])
    weights = np.bincount(places) @ posteriors / len(places)
    k, numbers = round(float(rounds.sizes.mean())), np.arange(min(most, MOST_ROUNDS))[:, None]
    predicted = closed_form.longer_than(numbers, closed_form.RATES, k, p) @ weights
    return Tail(measured[measured > 0], predicted[predicted > 0], p)


def costliest(rounds: Rounds) -> list[tuple[str, ...]]:
    rows, places = np.unique(rounds["prompt"], return_inverse=True)
    tokens, counts = np.bincount(places, rounds.tokens), np.bincount(places)
    chains = np.bincount(places, rounds["round"] == 0)
    groups = np.bincount(places, rounds["decision"] == b"train")

    def cells(i: int) -> tuple[str, ...]:
        share, text = tokens[i] / tokens.sum(), rounds.texts.get(int(rows[i]), "")
        totals = [f"{total[i]:,.0f}" for total in (chains, counts, groups)]
        return str(rows[i]), f"{tokens[i]:,.0f}", f"{share:.1%}", *totals, text

    return [cells(i) for i in np.argsort(-tokens, kind="stable")[:COSTLIEST].tolist()]

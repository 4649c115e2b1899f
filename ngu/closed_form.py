"""What the chain rule does on average, with binary rewards and a constant pass rate q. Pure.

With f = (1 - q)^K, a round leads to another with probability p f, so a chain's length is geometric.
"""

import numpy as np
from numpy.typing import ArrayLike

# The pass rates that a population is described on: dense near both ends, where retries differ.
RATES = np.r_[0, 1 / (1 + np.exp(-np.linspace(-6, 6, 31))), 1]
FITTING_ROUNDS = 300


def longer_than(rounds: ArrayLike, q: ArrayLike, k: int, p: float) -> np.ndarray:
    """The chance that a chain has more than this many rounds."""
    return (p * (1 - np.asarray(q)) ** k) ** np.asarray(rounds)


def mean_rounds(q: ArrayLike, k: int, p: float) -> np.ndarray:
    return 1 / (1 - longer_than(1, q, k, p))


def group_chance(q: ArrayLike, k: int, p: float) -> np.ndarray:
    """With unlimited T."""
    return (1 - longer_than(1, q, k, 1)) * mean_rounds(q, k, p) - np.asarray(q) ** k


def fit_rates(passed: np.ndarray, drawn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The likeliest population behind C chains' counts, by expectation-maximisation.

    Returns a few distributions over RATES, and for each chain which of them is its own.
    A stopping rule that looks only at past samples does not bias it.
    """
    pairs, places, counts = np.unique(drawn << 32 | passed, return_inverse=True, return_counts=True)
    wins, losses = (pairs & 0xFFFFFFFF)[:, None], ((pairs >> 32) - (pairs & 0xFFFFFFFF))[:, None]
    logs = wins * np.log(RATES.clip(1e-300)) + losses * np.log((1 - RATES).clip(1e-300))
    likelihood = np.exp(logs - logs.max(1, keepdims=True))
    weights = np.full(len(RATES), 1 / len(RATES))
    for _ in range(FITTING_ROUNDS):
        posterior = likelihood * weights
        posterior /= posterior.sum(1, keepdims=True)
        weights = counts @ posterior / counts.sum()
    return posterior, places

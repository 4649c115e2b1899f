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


def fit_rates(passed: np.ndarray, drawn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The likeliest population behind C chains' counts, by expectation-maximisation.

    Returns a few distributions over RATES, and for each chain which of them is its own.
    A stopping rule that looks only at past samples does not bias it.
    """
    # Each distinct pair of counts is worked out once. As one number, pairs sort far faster.
    base = int(drawn.max()) + 1
    pairs, places, counts = np.unique(
        drawn * base + passed, return_inverse=True, return_counts=True
    )
    samples, wins = np.divmod(pairs[:, None], base)
    losses = samples - wins
    logs = wins * np.log(RATES.clip(1e-300)) + losses * np.log((1 - RATES).clip(1e-300))
    likelihood = np.exp(logs - logs.max(1, keepdims=True))
    weights = np.full(len(RATES), 1 / len(RATES))
    for _ in range(FITTING_ROUNDS):
        posterior = likelihood * weights
        posterior /= posterior.sum(1, keepdims=True)
        weights = counts @ posterior / counts.sum()
    return posterior, places

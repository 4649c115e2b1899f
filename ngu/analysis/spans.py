"""Sets of stretches of time, as [N, 2] arrays of starts and ends. Pure."""

import numpy as np
from numpy.typing import ArrayLike


def spans(starts: ArrayLike, ends: ArrayLike) -> np.ndarray:
    return np.stack([np.asarray(starts, float), np.asarray(ends, float)], axis=1)


def union(*sets: np.ndarray) -> np.ndarray:
    """Sorted, and with no overlaps."""
    joined = np.concatenate(sets)
    starts, ends = joined[np.argsort(joined[:, 0])].T
    reach = np.maximum.accumulate(ends)
    gaps = np.flatnonzero(starts[1:] > reach[:-1])
    return spans(np.r_[starts[:1], starts[gaps + 1]], np.r_[reach[gaps], reach[-1:]])


def elapsed(stretches: np.ndarray, moments: ArrayLike) -> np.ndarray:
    """The time that the stretches have taken by each moment. An overlap counts for each."""
    moments, totals = np.asarray(moments, float), []
    for edges in np.sort(stretches, axis=0).T:
        passed = np.searchsorted(edges, moments)
        totals.append(passed * moments - np.r_[0, edges.cumsum()][passed])
    return totals[0] - totals[1]


def covered(stretches: np.ndarray, within: np.ndarray) -> float:
    """How much of `within`, which has no overlaps, lies in any of the stretches."""
    before, after = elapsed(union(stretches), within).T
    return float((after - before).sum())


def depth(stretches: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The mean number that are open between each edge and the next."""
    return np.diff(elapsed(stretches, edges)) / np.diff(edges)

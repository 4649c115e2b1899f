"""Means with 95% intervals, by Student's t."""

from collections.abc import Sequence

import numpy as np

# Its 97.5th percentile by degrees of freedom. In between it is close to linear in their inverse.
T = {1e9: 1.960, 30: 2.042, 15: 2.131, 10: 2.228, 7: 2.365, 5: 2.571, 4: 2.776, 3: 3.182}
T |= {2: 4.303, 1: 12.706}


def t_quantile(freedom: float) -> float:
    return float(np.interp(1 / freedom, 1 / np.array(list(T)), list(T.values())))


def interval(values: Sequence[float] | np.ndarray) -> tuple[float, float]:
    """The mean and its margin, leaving NaNs out. One value has a margin of NaN."""
    known = np.array(values, float)
    known = known[~np.isnan(known)]
    if len(known) < 2:
        return float(known[0]) if len(known) else np.nan, np.nan
    error = known.std(ddof=1) / np.sqrt(len(known))
    return float(known.mean()), float(t_quantile(len(known) - 1) * error)


def shown(mean: float, margin: float, form: str = ".3f") -> str:
    if np.isnan(mean):
        return "-"
    return f"{mean:{form}}" + ("" if np.isnan(margin) else f" ± {margin:{form.lstrip('+')}}")

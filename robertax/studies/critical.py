"""Fits steps = least_steps * (1 + critical / batch), from McCandlish et al. 2018."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from scipy import optimize, special

WITHIN, ABOVE, BELOW = (f"{where} the range tested" for where in ("within", "above", "below"))
UNRESOLVED, TOO_FEW = (
    "not resolved by these runs",
    "unknown, as it takes three batch sizes that reach one loss",
)
CONFIDENCE = 0.95
_REACH = 1e4  # This far beyond the sizes, the curve is as good as straight.


class Fit(TypedDict):
    critical_batch_size: float | None
    interval: list[float | None]  # An end is None where the data set no bound.
    verdict: str
    curve: list[float] | None  # The two numbers that fit best, whatever the verdict.


def fit_critical_batch(sizes: Sequence[float], steps: Sequence[float], missed: Sequence[float] = ()) -> Fit:
    """Least squares on the logarithm of the steps. The interval has all sizes that an F-test lets pass.

    Sizes that `missed` the loss have no steps, but were tested, and the bend may lie among them.
    """
    if len(set(sizes)) < 3:
        return Fit(critical_batch_size=None, interval=[None, None], verdict=TOO_FEW, curve=None)
    smallest, largest, spare = min(sizes), max(sizes), len(sizes) - 2

    def log_least_steps(log_critical: np.ndarray) -> np.ndarray:
        return np.log(steps) - np.log1p(np.exp(log_critical)[..., None] / np.asarray(sizes))

    def misfit(log_critical: np.ndarray) -> np.ndarray:
        return log_least_steps(log_critical).var(-1)

    tried, gap = np.linspace(np.log(smallest / _REACH), np.log(largest * _REACH), 4001, retstep=True)
    near = tried[misfit(tried).argmin()]
    best = optimize.minimize_scalar(misfit, bounds=(near - gap, near + gap), options={"xatol": 1e-10})
    passes = misfit(tried) <= best.fun * (1 + special.fdtri(1, spare, CONFIDENCE) / spare)
    passes[[0, -1]] |= np.abs(tried[[0, -1]] - near) < gap / 2  # The best may lie beyond an end.
    # Rounded, so that a bend which lies on the last size is within the range.
    critical, *passing = (float(f"{size:.6g}") for size in np.exp([best.x, best.x, *tried[passes]]))
    low, high = None if passes[0] else min(passing), None if passes[-1] else max(passing)
    if low and low > largest:
        verdict, low, high = UNRESOLVED if max(missed, default=0) > largest else ABOVE, largest, None
    elif high and high < smallest:
        verdict, low, high = UNRESOLVED if min(missed, default=np.inf) < smallest else BELOW, None, smallest
    else:
        verdict = WITHIN if low and high and smallest <= critical <= largest else UNRESOLVED
    return Fit(
        critical_batch_size=critical if verdict == WITHIN else None,
        interval=[low, high],
        verdict=verdict,
        curve=[float(np.exp(log_least_steps(best.x).mean())), critical],
    )

"""Estimates with 95% intervals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 2000
Statistic = Callable[[NDArray[np.float64], NDArray[np.int64]], NDArray[np.float64]]
"""From ascending values (n,) and how often each resample holds them (resamples, n), to (resamples,)."""


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None
    high: float | None = None


def median(values: NDArray[np.float64], counts: NDArray[np.int64]) -> NDArray[np.float64]:
    upto = counts.cumsum(1)
    lower, upper = (values[(upto <= rank).sum(1)] for rank in ((upto[:, -1:] - 1) // 2, upto[:, -1:] // 2))
    middle: NDArray[np.float64] = (lower + upper) / 2
    return middle


def trimmed_mean(values: NDArray[np.float64], counts: NDArray[np.int64]) -> NDArray[np.float64]:
    """Without the lowest and the highest 10%."""
    upto = counts.cumsum(1)
    cut = upto[:, -1:] // 10
    kept = np.diff(upto.clip(cut, upto[:, -1:] - cut), prepend=cut)
    mean: NDArray[np.float64] = (kept * values).sum(1) / kept.sum(1)
    return mean


def bootstrap(values: Sequence[float], clusters: Sequence[Any], statistic: Statistic) -> Estimate:
    """A percentile interval from resampling whole clusters. One cluster gives no interval."""
    order = np.argsort(values, kind="stable")
    ascending = np.asarray(values, dtype=np.float64)[order]
    names, member_of = np.unique([str(cluster) for cluster in clusters], return_inverse=True)
    value = float(statistic(ascending, np.ones((1, len(order)), dtype=np.int64))[0])
    if len(names) < 2:
        return Estimate(value)
    generator, even, at_once = np.random.default_rng(0), np.full(len(names), 1 / len(names)), 100
    draws = (generator.multinomial(len(names), even, at_once)[:, member_of[order]] for _ in range(RESAMPLES // at_once))
    low, high = np.percentile(np.concatenate([statistic(ascending, counts) for counts in draws]), [2.5, 97.5])
    return Estimate(value, float(low), float(high))


def mean_over_replicates(values: Sequence[float]) -> Estimate:
    """The mean with Student's t interval. One replicate gives no interval."""
    from scipy.special import stdtrit

    mean = float(np.mean(sorted(values)))
    if len(values) < 2:
        return Estimate(mean)
    half = float(stdtrit(len(values) - 1, 0.975) * np.std(sorted(values), ddof=1) / np.sqrt(len(values)))
    return Estimate(mean, mean - half, mean + half)

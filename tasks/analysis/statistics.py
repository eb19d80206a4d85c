"""Estimates whose 95% intervals and p-values cover two sources of noise: clusters of rows, and replicates.

Each source's variance is kept as deviations whose squares sum to it, one for each cluster or replicate. So the
difference of two estimates is paired on the clusters and replicates that they share, and unpaired on the others.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy import special

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Statistic = str | Callable[[Floats], float]
"""mean, median, trimmed_mean; or a function of the sum of rows of counts, such as BLEU."""

RESAMPLES = 1000
WEIGHTED_CLUSTERS = 2048
"""Beyond this many, clusters share their bootstrap weights."""
FEWEST_FOR_QUANTILES = 6
"""With fewer clusters, not even their range holds the median 95% of the time."""


@dataclass(frozen=True)
class Estimate:
    value: float
    clusters: Ints
    replicates: Ints
    draws: Ints
    """What the deviations over clusters go by: for the jackknife a cluster, for the bootstrap a resample."""
    by_draw: Floats
    by_replicate: Floats
    interaction: Floats
    """(replicates, draws). Noise that shows in both of the others, and must not count twice."""
    parts: tuple["Estimate", ...] = ()
    """For a difference, its two sides."""
    supported: bool = True

    def __sub__(self, other: "Estimate") -> "Estimate":
        draws, replicates = np.union1d(self.draws, other.draws), np.union1d(self.replicates, other.replicates)
        by_draw, by_replicate = np.zeros(len(draws)), np.zeros(len(replicates))
        interaction = np.zeros((len(replicates), len(draws)))
        for sign, side in ((1, self), (-1, other)):
            rows, columns = replicates.searchsorted(side.replicates), draws.searchsorted(side.draws)
            by_draw[columns] += sign * side.by_draw
            by_replicate[rows] += sign * side.by_replicate
            interaction[np.ix_(rows, columns)] += sign * side.interaction
        clusters, supported = np.union1d(self.clusters, other.clusters), self.supported and other.supported
        deviations = (by_draw, by_replicate, interaction)
        return Estimate(self.value - other.value, clusters, replicates, draws, *deviations, (self, other), supported)

    def covers(self) -> tuple[bool, bool]:
        """Whether its interval covers the clusters, and the replicates."""
        sides = self.parts or (self,)
        return any(len(side.clusters) > 1 for side in sides), any(len(side.replicates) > 1 for side in sides)

    def is_paired(self) -> bool:
        one, other = self.parts
        units = "clusters" if self.covers()[0] else "replicates"
        return len(getattr(self, units)) < len(getattr(one, units)) + len(getattr(other, units))

    def _components(self, units: str, deviations: str) -> list[tuple[float, int]]:
        """One source's variance with its degrees of freedom; for unpaired sides, one for each, as in Welch's test."""
        counts = [len(getattr(side, units)) for side in self.parts or (self,)]
        if len(counts) > 1 and len(getattr(self, units)) == sum(counts):
            return [each for side in self.parts for each in side._components(units, deviations)]
        varied = [count for count in counts if count > 1]
        return [(float(np.square(getattr(self, deviations)).sum()), min(varied) - 1)] if varied else []

    def error(self) -> tuple[float, float] | None:
        """The standard error and Satterthwaite's degrees of freedom. None where the data cannot give them."""
        clusters, replicates = self._components("clusters", "by_draw"), self._components("replicates", "by_replicate")
        measured = all(any(side.covers()) for side in self.parts or (self,))
        if not (self.supported and measured and math.isfinite(self.value)):
            return None
        twice, total = float(np.square(self.interaction).sum()), sum(variance for variance, _ in replicates)
        own = max(total - twice, 0)
        # Two or three replicates often agree by chance, which would raise the degrees of freedom just when the
        # variance is too low. So they weigh in at the upper 80% bound of their variance, and never at nothing.
        share = (own + twice / 10) / total if total else 0
        weighted = clusters + [(share * variance * n / special.chdtri(n, 0.8), n) for variance, n in replicates]
        spread = sum(variance**2 / n for variance, n in weighted)
        freedom = sum(variance for variance, _ in weighted) ** 2 / spread if spread else 1
        error = math.sqrt(sum(variance for variance, _ in clusters) + own)
        if error <= 1e-12 * max(1, abs(self.value)):  # Rows that are all alike say nothing of the noise.
            return (0.0, 1.0) if self.parts and abs(self.value) <= 1e-12 else None
        return error, float(freedom)

    def interval(self) -> tuple[float, float] | tuple[None, None]:
        if (error := self.error()) is None:
            return None, None
        half = error[0] * float(special.stdtrit(error[1], 0.975))
        return self.value - half, self.value + half

    def p_value(self) -> float | None:
        """Two-sided, against 0."""
        if (error := self.error()) is None:
            return None
        return float(2 * special.stdtr(error[1], -abs(self.value) / error[0])) if error[0] else 1.0

    def wilson(self, whole: float) -> tuple[float, float] | tuple[None, None]:
        """For a share of `whole`: Wilson's interval, at the number of independent rows that has the same variance."""
        share, error = self.value / whole, self.error()
        if error is None and len(self.clusters) < 2:
            return None, None
        count = share * (1 - share) * (whole / error[0]) ** 2 if error else len(self.clusters)
        if len(self.replicates) == 1 and math.isclose(count, len(self.clusters) - 1):  # Each cluster is one trial.
            count, error = len(self.clusters), None
        square = float(special.stdtrit(error[1] if error else math.inf, 0.975)) ** 2
        half = math.sqrt(square * (count * share * (1 - share) + square / 4))
        low, high = (whole * (count * share + square / 2 + side * half) / (count + square) for side in (-1, 1))
        return low, high


def estimate(values: Floats, clusters: Ints, replicates: Ints, statistic: Statistic) -> Estimate:
    """The mean over the replicates of each one's statistic. All three arrays have an entry for each row."""
    all_clusters, all_replicates = np.unique(clusters), np.unique(replicates)
    resampled = statistic in ("median", "trimmed_mean")
    draws = np.arange(RESAMPLES) if resampled else all_clusters
    each, deviations = np.zeros(len(all_replicates)), np.zeros((len(all_replicates), len(draws)))
    with np.errstate(invalid="ignore"):  # An infinite value has no interval.
        for row, replicate in enumerate(all_replicates):
            own, of = values[replicates == replicate], clusters[replicates == replicate]
            if resampled:
                each[row], deviations[row] = _bootstrap(own, of, median if statistic == "median" else trimmed_mean)
            else:
                each[row], deviations[row, draws.searchsorted(np.unique(of))] = _jackknife(own, of, statistic)
        scale = 1 / math.sqrt(max(len(each) * (len(each) - 1), 1))
        by_draw, by_replicate = deviations.mean(0), (each - each.mean()) * scale
        interaction = (deviations - by_draw) * scale
    supported = not resampled or len(all_clusters) >= FEWEST_FOR_QUANTILES
    return Estimate(
        float(each.mean()), all_clusters, all_replicates, draws, by_draw, by_replicate, interaction, (), supported
    )


def _jackknife(values: Floats, clusters: Ints, statistic: Statistic) -> tuple[float, Floats]:
    """Leaves out one cluster at a time. For the mean of equal clusters, that gives Student's t exactly."""
    counts = values if callable(statistic) else np.stack([values, np.ones(len(values))], 1)
    names, member_of = np.unique(clusters, return_inverse=True)
    np.add.at(sums := np.zeros((len(names), counts.shape[1])), member_of, counts)
    total = sums.sum(0)
    value = statistic(total) if callable(statistic) else total[0] / total[1]
    if len(names) < 2:
        return value, np.zeros(1)
    rest = total - sums
    without = np.array(list(map(statistic, rest))) if callable(statistic) else rest[:, 0] / rest[:, 1]
    return value, (without - without.mean()) * math.sqrt(1 - 1 / len(names))


@lru_cache(maxsize=1)
def _weights() -> Floats:
    """(clusters, resamples)"""
    return np.random.default_rng(0).exponential(size=(WEIGHTED_CLUSTERS, RESAMPLES))


def _bootstrap(values: Floats, clusters: Ints, statistic: Callable[[Floats, Floats], Floats]) -> tuple[float, Floats]:
    """The Bayesian bootstrap, since the jackknife fails for quantiles. A cluster has the same weights in all groups."""
    order, count = np.argsort(values, kind="stable"), len(np.unique(clusters))
    ascending, rows = values[order], clusters[order] % WEIGHTED_CLUSTERS
    parts = np.array_split(_weights(), 1 + len(values) // 10_000, axis=1)
    resamples = np.concatenate([statistic(ascending, part[rows].T) for part in parts])
    unbiased = math.sqrt(count / (count - 1) / RESAMPLES) if count > 1 else 0
    return float(statistic(ascending, np.ones((1, len(values))))[0]), (resamples - resamples.mean()) * unbiased


def median(values: Floats, weights: Floats) -> Floats:
    """From ascending values (n,) and their weights (resamples, n), to (resamples,)."""
    upto = weights.cumsum(1)
    middle: Floats = (values[(upto < upto[:, -1:] / 2).sum(1)] + values[(upto <= upto[:, -1:] / 2).sum(1)]) / 2
    return middle


def trimmed_mean(values: Floats, weights: Floats) -> Floats:
    """Without the lowest and the highest 10%, in whole rows."""
    upto = weights.cumsum(1)
    cut = upto[:, -1:] * (len(values) // 10) / len(values)
    kept = np.diff(upto.clip(cut, upto[:, -1:] - cut), prepend=cut)
    mean: Floats = (kept * values).sum(1) / kept.sum(1)
    return mean


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Adjusted so that the chance of any false finding among them stays at their level."""
    ranked = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted, highest = list(p_values), 0.0
    for rank, (p, index) in enumerate(ranked):
        adjusted[index] = highest = min(1.0, max(highest, p * (len(ranked) - rank)))
    return adjusted

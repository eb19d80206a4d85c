"""Intervals and tests: against other libraries, and on simulated data without any effect."""

import numpy as np
import pytest
from scipy import stats

from tasks.analysis.statistics import estimate, holm, median, trimmed_mean


def of(table, statistic="mean", first_cluster=0):
    """From (clusters, replicates, rows)."""
    clusters, replicates, _ = np.indices(table.shape).reshape(3, -1)
    return estimate(table.ravel(), clusters + first_cluster, replicates, statistic)


@pytest.mark.parametrize("seed", range(5))
def test_weighted_statistics_equal_those_of_the_repeated_values(seed):
    generator = np.random.default_rng(seed)
    values, counts = np.sort(generator.normal(size=20)), generator.multinomial(20, np.full(20, 0.05), 3)
    assert median(values, counts) == pytest.approx([np.median(values.repeat(row)) for row in counts])
    assert trimmed_mean(values, counts) == pytest.approx([stats.trim_mean(values.repeat(row), 0.1) for row in counts])


@pytest.mark.parametrize("statistic", ["mean", "median"])
def test_copies_of_a_row_or_of_a_replicate_add_no_certainty(statistic):
    values = np.random.default_rng(0).normal(size=(23, 1, 1))
    low, high = of(values, statistic).interval()
    assert of(np.tile(values, (1, 2, 10)), statistic).interval() == pytest.approx((low, high)) and low < 0 < high


def test_a_median_of_five_clusters_has_no_interval():
    values = np.random.default_rng(0).normal(size=(6, 1, 9))
    assert of(values[:5], "median").interval() == (None, None) != of(values, "median").interval()


def test_contrasts_agree_with_scipys_paired_and_welchs_tests():
    one, other = np.random.default_rng(0).normal(size=(2, 9, 1, 4)) + np.array([0.5, 0])[:, None, None, None]
    means = one.mean((1, 2)), other.mean((1, 2))
    for found, expected in [
        (of(one) - of(other), stats.ttest_rel(*means)),
        (of(one) - of(other[:6], first_cluster=50), stats.ttest_ind(means[0], means[1][:6], equal_var=False)),
        (of(one[:1].T), stats.ttest_1samp(one[0, 0], 0)),
        (of(one[:1].swapaxes(1, 2)), stats.ttest_1samp(one[0, 0], 0)),
    ]:
        assert (*found.interval(), found.p_value()) == pytest.approx((*expected.confidence_interval(), expected.pvalue))


def test_holm():
    assert holm([0.04, None, 0.01, 0.03]) == pytest.approx([0.06, None, 0.03, 0.06])


@pytest.mark.parametrize("statistic", ["mean", "median"])
@pytest.mark.parametrize(("clusters", "seeds"), [(6, 1), (23, 1), (6, 2), (23, 2), (12, 5)])
def test_without_an_effect_intervals_cover_and_contrasts_stay_quiet(statistic, clusters, seeds):
    generator, trials = np.random.default_rng(clusters + seeds), 1000 if statistic == "mean" else 500

    def sample(shared=0):
        """Clusters, seeds, their interaction and rows each add noise."""
        noise = [
            (0.7, (clusters, 1, 1)),
            (0.4 * (seeds > 1), (1, seeds, 1)),
            (0.3, (clusters, seeds, 1)),
            (1, (clusters, seeds, 3)),
        ]
        return shared + sum(generator.normal(0, size, shape) for size, shape in noise)

    covered, paired, unpaired = [], [], []
    for _ in range(trials):
        shared = generator.normal(size=(clusters, 1, 1))
        one = of(sample(shared), statistic)
        covered.append(one.interval()[0] < 0 < one.interval()[1])
        paired.append((one - of(sample(shared), statistic)).p_value() < 0.05)
        unpaired.append((one - of(sample(generator.normal(size=(clusters, 1, 1))), statistic, 100)).p_value() < 0.05)
    least = 0.02 if statistic == "mean" else 0.01  # A median of six clusters errs on the safe side.
    assert all(least <= share <= 0.075 for share in (1 - np.mean(covered), np.mean(paired), np.mean(unpaired)))

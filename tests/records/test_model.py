"""The linkage model and its fitting, against independent implementations."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from fusedindex.records.columns import ColumnProfile, Kind, Role
from fusedindex.records.comparison import Comparisons
from fusedindex.records.competition import compute_competition
from fusedindex.records.kernels.levels import EQUAL, LEVEL_COUNT
from fusedindex.records.logistic import fit_logistic, fit_noisy_logistic
from fusedindex.records.mixture import MixtureModel

NO_SOURCES = np.zeros(1, np.uint8)
seeds = st.integers(0, 2**32 - 1)


@given(seeds)
def test_competition_gives_the_marginals_of_a_random_matching(seed):
    pairs = np.array([[0, 3], [0, 4], [1, 4], [1, 5], [2, 6]])  # no cycle, so the result is exact
    strengths = np.random.default_rng(seed).normal(1, 3, len(pairs))
    subsets = map(np.array, product([False, True], repeat=len(pairs)))
    matchings = np.array([mask for mask in subsets if len(set(pairs[mask].flat)) == 2 * mask.sum()])
    weights = np.exp(matchings @ strengths)
    expected = weights @ matchings / weights.sum()
    competition = compute_competition(pairs, strengths, np.full(5, np.nan), np.zeros(2))
    log_odds = strengths - competition.sum(axis=0)
    assert 1 / (1 + np.exp(-log_odds)) == pytest.approx(expected, abs=1e-6)


def build_random_mixture(rng, column_count):
    profile = ColumnProfile((Kind.TEXT,) * column_count, (Role.NONE,) * column_count, identity=0)
    return MixtureModel(
        SimpleNamespace(profile=profile),
        level_weights=rng.normal(0, 3, (column_count, LEVEL_COUNT)),
        variant_level_weights=rng.normal(0, 3, LEVEL_COUNT),
        dependence=np.zeros((column_count, column_count)),
        sharing=rng.uniform(0.05, 0.95, (2, column_count)),
        log_priors=rng.normal(-5, 2, 3),
    )


@given(seeds)
def test_the_mixture_equals_a_sum_over_the_columns_that_may_be_shared(seed):
    rng = np.random.default_rng(seed)
    mixture = build_random_mixture(rng, 4)
    levels, information = rng.integers(1, 8, (4, 1), np.uint8), rng.uniform(0, 8, (4, 1))
    ratios = np.exp(mixture.level_weights[range(4), levels[:, 0]] + information[:, 0])
    identity_ratios = ratios[0] * np.exp([mixture.variant_level_weights[levels[0, 0]], 0])
    related_odds = sum(
        np.exp(log_prior)
        * identity_ratio
        * np.where(mask, sharing * ratios[1:], 1 - sharing).prod()
        for log_prior, identity_ratio, sharing in zip(
            mixture.log_priors[1:], identity_ratios, mixture.sharing[:, 1:], strict=True
        )
        for mask in product([False, True], repeat=3)
    )
    expected = np.log(np.exp(mixture.log_priors[0]) * ratios.prod() / (1 + related_odds))
    actual = mixture.predict_log_odds(
        Comparisons(levels, information.astype(np.float32), NO_SOURCES)
    )
    assert actual == pytest.approx([expected], abs=1e-3)


@pytest.mark.parametrize("weights", [(9, 6), (6, 9), (7, 7)])
def test_two_columns_that_predict_each_other_count_once(weights):
    mixture = build_random_mixture(np.random.default_rng(0), 2)
    mixture = replace(mixture, level_weights=np.zeros((2, LEVEL_COUNT)), dependence=1 - np.eye(2))
    comparisons = Comparisons(np.full((2, 1), EQUAL, np.uint8), np.float32([weights]).T, NO_SOURCES)
    assert mixture.compute_evidence(comparisons).weights.sum() == pytest.approx(max(weights))


def test_logistic_regression_equals_scikit_learn_and_can_tolerate_a_wrong_label():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(200, 3))
    targets = 1.0 * (inputs @ [4, -2, 0] > rng.logistic(size=200))
    prior = np.zeros(3), np.ones(3)
    expected = LogisticRegression(fit_intercept=False).fit(inputs, targets).coef_[0]
    assert fit_logistic(inputs, targets, np.ones(200), prior) == pytest.approx(expected, abs=0.02)
    with_outlier = np.r_[inputs, [[40, 0, 0]]], np.r_[targets, 0], np.ones(201), prior
    assert fit_logistic(*with_outlier)[0] < expected[0] / 2 < fit_noisy_logistic(*with_outlier)[0]

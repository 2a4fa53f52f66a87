"""Competition between the candidate pairs of two tables or sources that share a record."""

from typing import NamedTuple

import numpy as np

from fusedindex.types import Floats, Rows

COMPETITION_FEATURE_COUNT = 3
_PROPAGATION_ROUNDS = 3
_MAX_LOG_ODDS = 25.0  # so that a sum of odds keeps the digits of its small terms
_COMPETITION_BREAKPOINT = 3.0  # up to which competition has a separate weight
_MIN_LABELLED_STRENGTH = 8.0  # the log-odds with which a labelled match competes
_MAX_MATCH_RATE = 0.9


class MatchRates(NamedTuple):
    """Both arrays have an entry for each table.

    rates: the share of its records that have a match.
    extra_match_odds: a record's odds of a further match, as a share of those of a first.
    """

    rates: Floats
    extra_match_odds: Floats

    @property
    def bias(self) -> float:
        """The log-odds that a pair gains if neither of its records has another match."""
        return float(-np.log1p(-self.rates).sum())

    @staticmethod
    def from_probabilities(pairs: Rows, probabilities: Floats, tables: list[Rows]) -> MatchRates:
        """Estimate the rates among the records `tables`, all of whose candidates are in `pairs`."""
        size = max(records.max(initial=0) for records in tables) + 1
        totals = np.bincount(pairs.ravel(), probabilities.repeat(2), size)
        expected = [totals[records] for records in tables]
        matched_counts = np.array([np.minimum(counts, 1).sum() for counts in expected])
        match_counts = np.array([counts.sum() for counts in expected])
        rates = (matched_counts + 0.5) / [len(counts) + 2 for counts in expected]
        rates = np.minimum(rates, _MAX_MATCH_RATE)
        extra_shares = (match_counts - matched_counts + 0.1) / (match_counts + 1)
        return MatchRates(rates, np.minimum(extra_shares * (1 - rates) / rates, 1))


INITIAL_MATCH_RATES = MatchRates(np.full(2, 0.6), np.full(2, 0.01))


def compute_competition(
    pairs: Rows, strengths: Floats, match_labels: Floats, extra_match_odds: Floats
) -> Floats:
    """Return (2, n): by how much the other `pairs` of each record lower a pair's log-odds.

    strengths: (n,), the log-odds of each pair if it had no competitor.
    match_labels: (n,) 1 or 0 where labelled, and otherwise NaN.

    A competitor counts only as far as its other record is unmatched. This is belief propagation
    for a random matching (Williams and Lau 2014), in which a record may have further matches.
    """
    endpoints = pairs.T.copy()
    labelled_strengths = np.maximum(strengths, _MIN_LABELLED_STRENGTH)
    odds = to_odds(np.where(match_labels == 1, labelled_strengths, strengths))
    odds[match_labels == 0] = 0
    discounts = np.ones(endpoints.shape)
    for _ in range(_PROPAGATION_ROUNDS):
        for side, records in enumerate(endpoints):
            messages = odds / discounts[1 - side]
            competing_odds = np.bincount(records, messages)[records] - messages
            discounts[side] = compute_discount(competing_odds, extra_match_odds[side])
    return np.asarray(np.log(discounts))


def compute_competition_features(competition: Floats) -> Floats:
    """Return (COMPETITION_FEATURE_COUNT, n) for the (2, n) result of `compute_competition`."""
    total = competition.sum(axis=0)
    return np.array([total, np.minimum(total, _COMPETITION_BREAKPOINT), competition.min(axis=0)])


def to_odds(log_odds: Floats) -> Floats:
    return np.asarray(np.exp(np.minimum(log_odds, _MAX_LOG_ODDS), dtype=np.float64))


def compute_discount(competing_odds: Floats, extra_match_odds: float) -> Floats:
    """Return the divisor of a pair's odds, given the sum of its competitors' odds."""
    competing_odds = np.maximum(competing_odds, 0)
    return np.asarray((1 + competing_odds) / (1 + extra_match_odds * competing_odds))

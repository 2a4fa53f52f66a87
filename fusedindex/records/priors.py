"""What the mixture model expects of each kind of column, before it has seen a table."""

import numpy as np

from fusedindex.records.columns import ColumnProfile, Kind, Role
from fusedindex.records.kernels import levels as level
from fusedindex.types import Floats

# The share of matches at each level. The remainder agree only by chance.
_TEXT_SHARES = {
    level.EQUAL: 0.55,
    level.TYPO: 0.15,
    level.CONTAINED: 0.12,
    level.MOST: 0.06,
    level.SAME_CODE: 0.01,
    level.PARTIAL: 0.02,
    level.LITTLE: 0.01,
    level.NUMBER_CONFLICT_MOST: 0.003,
    level.NUMBER_CONFLICT_PARTIAL: 0.003,
    level.WORD_CONFLICT_MOST: 0.005,
    level.WORD_CONFLICT_PARTIAL: 0.005,
    level.ELSEWHERE: 0.02,
}
_LONG_TEXT_SHARES = {
    level.EQUAL: 0.14,
    level.TYPO: 0.04,
    level.CONTAINED: 0.14,
    level.MOST: 0.03,
    level.SAME_CODE: 0.01,
    level.PARTIAL: 0.04,
    level.LITTLE: 0.08,
    level.NUMBER_CONFLICT_MOST: 0.02,
    level.NUMBER_CONFLICT_PARTIAL: 0.06,
    level.WORD_CONFLICT_MOST: 0.02,
    level.WORD_CONFLICT_PARTIAL: 0.03,
    level.ELSEWHERE: 0.02,
}
_IDENTIFIER_SHARES = {level.EQUAL: 0.84, level.TYPO: 0.11}
_DATE_SHARES = {level.EQUAL: 0.82, level.TYPO: 0.1} | dict.fromkeys(
    range(level.FIRST_NEAR, level.FIRST_NEAR + 8), 0.004
)
# Each bin of nearness has half the share of the one before.
_NEAR_SHARES = {level.FIRST_NEAR + 2 * index: 0.5 ** (index + 1) for index in range(7)}
_MEASUREMENT_SHARES = {level.EQUAL: 0.5} | {
    key: 0.43 * share for key, share in _NEAR_SHARES.items()
}
_SHARES_BY_KIND = {
    Kind.TEXT: _TEXT_SHARES,
    Kind.LONG_TEXT: _LONG_TEXT_SHARES,
    Kind.IDENTIFIER: _IDENTIFIER_SHARES,
    Kind.INTEGER: _IDENTIFIER_SHARES,
    Kind.DATE: _DATE_SHARES,
    Kind.VECTOR: {key: 0.9 * share for key, share in _NEAR_SHARES.items()},
}
_MIN_SHARE = 1e-5

# The probability that a variant and a namesake share a column: initially, and at most.
_SHARING = 0.5, 0.25
_HOUSEHOLD_SHARING = 0.9
_MAX_SHARING = 0.98, 0.5
_MAX_SHARING_BY_ROLE = {Role.BIRTH_DATE: (0.15, 0.02), Role.PERSONAL_IDENTIFIER: (0.02, 0.02)}

# How much more often than at another level of disagreement a variant's identity differs wholly.
_DIFFERENT_NAME_RATIO = 4
_DIFFERENT_GIVEN_NAME_RATIO = 50
_NEAR_RATIO = 0.01
_PARTIAL_VARIANT_SHARE = 0.025


def build_match_shares(profile: ColumnProfile, random_shares: Floats) -> Floats:
    """Return the prior m probabilities, given u. Both are (column_count, LEVEL_COUNT)."""
    shares = np.zeros(random_shares.shape)
    for column, kind in enumerate(profile.kinds):
        by_level = _SHARES_BY_KIND.get(kind, _MEASUREMENT_SHARES)
        shares[column, list(by_level)] = list(by_level.values())
    shares += (1 - shares.sum(axis=1, keepdims=True)) * random_shares + _MIN_SHARE
    return np.asarray(shares / shares.sum(axis=1, keepdims=True))


def build_variant_shares(profile: ColumnProfile) -> Floats:
    """Return (LEVEL_COUNT,): the share of variants at each level of the identity column."""
    shares = level.IS_DISAGREEMENT.astype(float)
    shares[level.FIRST_NEAR :] = _NEAR_RATIO
    is_given_name = profile.roles[profile.identity] == Role.GIVEN_NAME
    shares[level.DIFFERENT] = (
        _DIFFERENT_GIVEN_NAME_RATIO if is_given_name else _DIFFERENT_NAME_RATIO
    )
    return np.asarray(shares / shares.sum())


def add_partial_variants(profile: ColumnProfile, shares: Floats) -> Floats:
    """Return the variants' `shares` of levels, and some at those that matches have too.

    One name may be a part of its variant's. That share is fixed, since no table could teach it.
    """
    if profile.describes_people:
        return shares
    shares = shares * (1 - 2 * _PARTIAL_VARIANT_SHARE)
    shares[[level.CONTAINED, level.MOST]] = _PARTIAL_VARIANT_SHARE
    return shares


def build_sharing(profile: ColumnProfile) -> tuple[Floats, Floats]:
    """Return the initial and the greatest `MixtureModel.sharing`."""
    shape = len(profile.kinds), 1
    initial, maximum = np.tile(_SHARING, shape).T, np.tile(_MAX_SHARING, shape).T
    if profile.describes_people:
        initial[0] = _HOUSEHOLD_SHARING
        for column, role in enumerate(profile.roles):
            if role in _MAX_SHARING_BY_ROLE:
                # The parts of a date together are shared as rarely as a whole one.
                part_count = profile.roles.count(role) if role == Role.BIRTH_DATE else 1
                maximum[:, column] = np.power(_MAX_SHARING_BY_ROLE[role], 1 / part_count)
    return np.minimum(initial, maximum), maximum

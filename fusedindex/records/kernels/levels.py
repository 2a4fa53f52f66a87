"""Comparison levels: how the values of one column compare in a pair of records."""

import numpy as np

MISSING = 0
EQUAL = 1
TYPO = 2  # all words agree, some with typing errors
CONTAINED = 3  # one value is a part or an abbreviation of the other
# These four go by the share of the values' information that both have.
MOST = 4
PARTIAL = 5
LITTLE = 6
DIFFERENT = 7
# Each value has a number that the other lacks, and they share most or some of the rest.
NUMBER_CONFLICT_MOST = 8
NUMBER_CONFLICT_PARTIAL = 9
# Each value has a rare word that the other lacks.
WORD_CONFLICT_MOST = 10
WORD_CONFLICT_PARTIAL = 11
ELSEWHERE = 12  # one record lacks the column, but has the other's value in another column
SAME_CODE = 13  # the values differ, but share a rare code such as a model number

# Numbers, dates, coordinates and vectors that differ have the level `FIRST_NEAR + 2 * bin + typo`.
FIRST_NEAR = 14
NEAR_BIN_SHARES = np.array([0.0001, 0.0004, 0.0016, 0.006, 0.025, 0.08, 0.25])
"""The share of random pairs that are at most as far apart as the upper edge of each bin."""
_CLOSE_BIN_COUNT = 4
LEVEL_COUNT = FIRST_NEAR + 2 * len(NEAR_BIN_SHARES)

_ALL = np.arange(LEVEL_COUNT)
_IS_CLOSE = (_ALL >= FIRST_NEAR) & (_ALL < FIRST_NEAR + 2 * _CLOSE_BIN_COUNT)
_IS_NEAR_TYPO = (_ALL >= FIRST_NEAR) & ((_ALL - FIRST_NEAR) % 2 == 1)

# Masks over the levels.
IS_AGREEMENT = np.isin(_ALL, [EQUAL, TYPO, CONTAINED, MOST, SAME_CODE]) | _IS_CLOSE | _IS_NEAR_TYPO
IS_DISAGREEMENT = ~IS_AGREEMENT & ~np.isin(_ALL, [MISSING, ELSEWHERE])
IS_NUMBER_CONFLICT = np.isin(_ALL, [NUMBER_CONFLICT_MOST, NUMBER_CONFLICT_PARTIAL])
IS_WORD_CONFLICT = np.isin(_ALL, [WORD_CONFLICT_MOST, WORD_CONFLICT_PARTIAL])
IS_OVERLAP = (
    np.isin(_ALL, [EQUAL, TYPO, CONTAINED, MOST, PARTIAL, SAME_CODE])
    | IS_NUMBER_CONFLICT
    | IS_WORD_CONFLICT
    | _IS_CLOSE
)
HAS_INFORMATION = (_ALL > MISSING) & (_ALL < FIRST_NEAR) & (_ALL != DIFFERENT)
"""The levels whose weight depends on how rare the shared words are."""

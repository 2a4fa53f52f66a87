"""How records agree by chance, measured on random pairs: the u probabilities and dependence."""

from typing import NamedTuple

import numpy as np

from fusedindex.records.comparison import Comparisons
from fusedindex.records.distinct import DistinctRecords
from fusedindex.records.kernels import levels as level
from fusedindex.records.kernels.alignment import Alignment
from fusedindex.records.node_reader import NodeReader
from fusedindex.types import Bits, Floats, Rows

_PAIRS_PER_RECORD = 15
_MIN_PAIR_COUNT = 2000
_MAX_PAIR_COUNT = 60_000
_PARTNERS_PER_DRAW = 16  # the kernel is faster if consecutive pairs share a record
_PSEUDO_COUNT = 0.5  # of pairs, at each level of nearness

_TAIL_SHARES = 0.01, 0.001  # of the pairs, at which a temperature is measured
_MIN_TAIL_PAIRS = 10
_MAX_DUPLICATES_PER_RECORD = 2  # a tail must have more pairs than these would give

_DEPENDENCE_PSEUDO_COUNT = 3
_DEPENDENCE_STANDARD_ERRORS = 2
_MIN_DISAGREEING_SHARE = 0.3  # of a pair's columns
_MIN_DEPENDENCE = 0.03


class RandomAgreement(NamedTuple):
    """Both tables are (column_count, LEVEL_COUNT), among the pairs that have the column.

    shares: the u probabilities.
    normalizers: what divides the m probabilities. At a level with shared information, it is the
        mean of the exponential of that information, so that the likelihood ratio has a mean of 1.
    dependence: as in `MixtureModel`.
    is_compared: (column_count,), whether any pair has the column.
    """

    shares: Floats
    normalizers: Floats
    dependence: Floats
    is_compared: Bits


def draw_random_pairs(records: DistinctRecords, rng: np.random.Generator) -> Rows:
    """Return (n, 2) pairs of different nodes, with replacement."""
    tables = records.table_nodes
    count = np.clip(_PAIRS_PER_RECORD * max(map(len, tables)), _MIN_PAIR_COUNT, _MAX_PAIR_COUNT)
    first = rng.choice(tables[0], count // _PARTNERS_PER_DRAW).repeat(_PARTNERS_PER_DRAW)
    pairs = np.c_[first, rng.choice(tables[-1], len(first))]
    if len(records) ** 2 < _MIN_PAIR_COUNT:  # repeats would overstate what is known
        pairs = np.unique(np.sort(pairs), axis=0)
    return np.asarray(pairs[pairs[:, 0] != pairs[:, 1]])


def fit_temperatures(reader: NodeReader, alignment: Alignment, weights: Floats) -> Floats:
    """Return, for each column, by how much its shared information overstates its rarity.

    alignment: of random pairs.
    weights: (n,), the probability that each is no match.
    """
    temperatures = np.ones(len(reader.profile.kinds))
    for field in np.flatnonzero(reader.profile.is_text):
        levels, information = alignment.levels[field], alignment.information[field]
        indices = np.flatnonzero((levels > level.TYPO) & (information > 0))
        if not len(indices):
            continue
        indices = indices[np.argsort(-information[indices], kind="stable")]
        pair_count = weights @ (levels != level.MISSING) + 1
        tail_counts = np.cumsum(weights[indices])
        # A longer value has more words that may agree.
        word_nats = np.log(max(reader.mean_word_counts[field], 1))
        for share in _TAIL_SHARES:
            share = max(share, _MAX_DUPLICATES_PER_RECORD / len(reader.records))
            rank = tail_counts.searchsorted(max(share * pair_count, _MIN_TAIL_PAIRS))
            if rank < len(indices):
                actual_nats = word_nats - np.log(min(tail_counts[rank] / pair_count, 0.5))
                ratio = information[indices[rank]] / actual_nats
                temperatures[field] = max(temperatures[field], ratio)
    return temperatures


def measure_random_agreement(
    comparisons: Comparisons, weights: Floats, max_information: float
) -> RandomAgreement:
    """Return the statistics of the `comparisons` of random pairs.

    weights: (n,), the probability that each is no match.
    max_information: in nats. It limits the effect of a single pair.
    """
    shares = np.zeros((len(comparisons.levels), level.LEVEL_COUNT))
    normalizers = shares.copy()
    for column, (levels, information) in enumerate(
        zip(comparisons.levels, comparisons.information, strict=True)
    ):
        counts = np.bincount(levels, weights, level.LEVEL_COUNT).astype(float)
        counts[level.MISSING] = 0
        pair_count = counts.sum() + 1
        counts += _PSEUDO_COUNT / level.LEVEL_COUNT
        counts[level.FIRST_NEAR :] = counts[level.FIRST_NEAR :].clip(_PSEUDO_COUNT)
        counts[[level.TYPO, level.DIFFERENT]] += _PSEUDO_COUNT
        shares[column] = counts / pair_count
        ratios = weights * np.exp(np.minimum(information, max_information))
        mean_ratios = np.bincount(levels, ratios, level.LEVEL_COUNT) / pair_count
        normalizers[column] = np.where(level.HAS_INFORMATION, mean_ratios.clip(1), shares[column])
    normalizers[:, level.EQUAL] = 1  # the information of an equal value is exactly its rarity
    dependence = _measure_dependence(comparisons, weights)
    return RandomAgreement(shares, normalizers, dependence, comparisons.levels.any(axis=1))


def _measure_dependence(comparisons: Comparisons, weights: Floats) -> Floats:
    agrees = level.IS_OVERLAP.take(comparisons.levels).astype(np.float32)
    is_present = (comparisons.levels != level.MISSING).astype(np.float32)
    # Matches that are not recognized yet would make every column seem to predict every other.
    disagreement_counts = level.IS_DISAGREEMENT.take(comparisons.levels).sum(axis=0)
    is_unlike = disagreement_counts >= _MIN_DISAGREEING_SHARE * is_present.sum(axis=0)
    weights = (weights * is_unlike).astype(np.float32)
    rates = (agrees @ weights) / (is_present @ weights + 1)
    weighted = agrees * weights
    actual, trials = weighted @ agrees.T, weighted @ is_present.T
    expected = trials * rates
    excess = actual - expected - _DEPENDENCE_STANDARD_ERRORS * np.sqrt(expected)
    dependence = excess / ((trials + _DEPENDENCE_PSEUDO_COUNT) * (1 - rates) + 1e-9)
    np.fill_diagonal(dependence, 0)
    return np.where(dependence < _MIN_DEPENDENCE, 0, np.minimum(dependence, 1)).astype(float)

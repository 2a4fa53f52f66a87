"""How the matches between each pair of sources differ from the matches of the whole table."""

from dataclasses import dataclass

import numpy as np

from fusedindex.matching.constraints import EMPTY_KEY
from fusedindex.records.kernels import levels as level
from fusedindex.types import Array, Floats, Rows

MAX_MODELLED_SOURCES = 16  # the largest ones
UNKNOWN_SOURCE_PAIR = 0  # either source is missing, or is not modelled

_LEVEL_PSEUDO_COUNT = 30  # matches that follow the whole table's m probabilities
_MATCH_PSEUDO_COUNT = 3  # matches that follow the whole table's prior


def select_source_keys(source_keys: Rows) -> Rows:
    """Return the ascending keys to model among the records' `source_keys`: none for one source."""
    keys, counts = np.unique(source_keys[source_keys != EMPTY_KEY], return_counts=True)
    selected = np.sort(keys[np.argsort(-counts, kind="stable")[:MAX_MODELLED_SOURCES]])
    return selected if len(selected) > 1 else selected[:0]


def find_sources(modelled_keys: Rows, source_keys: Rows) -> Array:
    """Return the int16 index of each of `source_keys` in `modelled_keys`, or -1."""
    indices = modelled_keys.searchsorted(source_keys)
    return np.where(np.isin(source_keys, modelled_keys), indices, -1).astype(np.int16)


def to_source_pairs(sources: Array) -> Array:
    """Return the uint8 index of each unordered pair of the (n, 2) results of `find_sources`."""
    low, high = np.minimum(*sources.T), np.maximum(*sources.T)
    return np.where(low < 0, UNKNOWN_SOURCE_PAIR, high * (high + 1) // 2 + low + 1).astype(np.uint8)


def count_source_pairs(source_count: int) -> int:
    """Return the number of distinct results of `to_source_pairs`."""
    return source_count * (source_count + 1) // 2 + 1


@dataclass(frozen=True, eq=False)
class SourceEffects:
    """What each pair of sources adds to the mixture's log-odds of a match. Both are float64.

    level_offsets: (column_count, source_pair_count, LEVEL_COUNT), to the levels' weights.
    prior_offsets: (source_pair_count,).
    """

    level_offsets: Floats
    prior_offsets: Floats


def fit_source_effects(
    levels: Array,
    source_pairs: Array,
    weights: Floats,
    match_counts: Floats,
    source_shares: Floats,
    identity: int,
) -> SourceEffects:
    """Return the effects that some pairs show, shrunk towards none.

    levels: (column_count, n).
    source_pairs: (n,), from `to_source_pairs`.
    weights: (n,), how much each pair counts towards the m probabilities.
    match_counts: (n,), the expected number of matches that each pair stands for.
    source_shares: (source_count,), of all the records.
    identity: as in `ColumnProfile`.
    """
    source_count = len(source_shares)
    shape = count_source_pairs(source_count), level.LEVEL_COUNT
    offsets = source_pairs.astype(np.int64) * level.LEVEL_COUNT
    counts = np.array(
        [np.bincount(offsets + row, weights, np.prod(shape)) for row in levels], float
    )
    counts = counts.reshape(len(levels), *shape)
    counts[..., level.MISSING] = 0
    overall_counts = counts.sum(axis=1, keepdims=True) + 1 / level.LEVEL_COUNT
    overall_shares = overall_counts / overall_counts.sum(axis=2, keepdims=True)
    totals = counts.sum(axis=2, keepdims=True) + _LEVEL_PSEUDO_COUNT
    level_offsets = np.log((counts / overall_shares + _LEVEL_PSEUDO_COUNT) / totals)
    level_offsets[..., level.MISSING] = 0

    all_source_pairs = to_source_pairs(np.indices((source_count, source_count)).reshape(2, -1).T)
    pair_shares = np.bincount(all_source_pairs, np.outer(source_shares, source_shares).ravel())
    actual = np.bincount(source_pairs, match_counts, len(pair_shares)) + _MATCH_PSEUDO_COUNT
    expected = match_counts.sum() * pair_shares + _MATCH_PSEUDO_COUNT
    prior_offsets = np.log(actual / expected)

    # Where related records look like matches, EM would drift towards them: in the identity column,
    # and within a source, whose records share its conventions.
    sources = np.arange(source_count)
    within_source = to_source_pairs(np.c_[sources, sources])
    level_offsets[identity] = level_offsets[:, within_source] = 0
    prior_offsets[within_source] = prior_offsets[within_source].clip(max=0)
    level_offsets[:, UNKNOWN_SOURCE_PAIR] = prior_offsets[UNKNOWN_SOURCE_PAIR] = 0
    return SourceEffects(level_offsets, prior_offsets)

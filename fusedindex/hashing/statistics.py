"""Column statistics that can be stored without disclosing a training item.

An exact mean of n items, minus the other n - 1, is the last item. So each statistic gets Gaussian
noise that is several times one item's contribution, yet no more than the sampling error that the
statistic has anyway.
"""

from collections.abc import Iterator, Mapping
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from fusedindex.batch import compute_fingerprints, is_mostly_zero
from fusedindex.types import Bits, Floats

TRIMMED_ITEM_COUNT = 3  # ignored at each end of a column's range
MIN_ITEMS_PER_TRIMMED_ITEM = 5
MIN_NOISE_IN_ITEMS = 4
NOISE_IN_STANDARD_ERRORS = 0.5
CHUNK_ROW_COUNT = 509  # prime, so that periodic rows do not count as one item


class ColumnStatistics(NamedTuple):
    """Both are (n_columns,) float64. `spread` is 0 for a column that is to be ignored."""

    mean: Floats
    spread: Floats


def compute_noise_key(arrays: Mapping[str, Floats]) -> bytes:
    """Hash all the training items into a key for `create_noise_generator`.

    The index's seed is stored, so noise drawn from it could be subtracted again. This key is just
    as deterministic, but is not stored, and computing it takes every item's exact values.
    """
    return blake2b(compute_fingerprints(arrays).tobytes()).digest()


def create_noise_generator(noise_key: bytes, purpose: str) -> np.random.Generator:
    """Return a generator whose stream is independent for each `purpose`."""
    digest = blake2b(purpose.encode(errors="replace"), key=noise_key).digest()
    return np.random.default_rng(int.from_bytes(digest))


def compute_trimmed_range(array: Floats) -> tuple[Floats, Floats]:
    """Return each column's minimum and maximum without its `TRIMMED_ITEM_COUNT` extreme items.

    Rows that are a multiple of `CHUNK_ROW_COUNT` apart count as one item, which avoids a sort.
    """
    minima = array[:CHUNK_ROW_COUNT].copy()
    maxima = minima.copy()
    for chunk in _iter_chunks(array[CHUNK_ROW_COUNT:]):
        np.minimum(minima[: len(chunk)], chunk, out=minima[: len(chunk)])
        np.maximum(maxima[: len(chunk)], chunk, out=maxima[: len(chunk)])
    rank = min(TRIMMED_ITEM_COUNT, len(array) // MIN_ITEMS_PER_TRIMMED_ITEM)
    low = np.sort(minima.T.copy())[:, rank]
    high = np.sort(maxima.T.copy())[:, -1 - rank]
    return low.astype(np.float64), high.astype(np.float64)


def find_rare_columns(array: Floats) -> Bits:
    """Mark the columns that are constant except in a few items, such as a rare word's."""
    low, high = compute_trimmed_range(array)
    return np.asarray(low == high)


def estimate_statistics(array: Floats, noise: np.random.Generator) -> ColumnStatistics:
    """Return the noisy mean and standard deviation of each column of (n_items, n_columns) `array`.

    No noise could hide which items fill a rare column, so it gets the statistics of a constant one.
    """
    item_count, column_count = array.shape
    low, high = compute_trimmed_range(array)
    is_rare = low == high
    mean = np.where(is_rare, low, array.mean(axis=0, dtype=np.float64))
    second_moment = np.zeros(column_count)
    fourth_moment = np.zeros(column_count)
    for chunk in _iter_chunks(array):
        squares = np.square(chunk - mean)
        second_moment += squares.sum(axis=0) / item_count
        fourth_moment += np.einsum("ij,ij->j", squares, squares) / item_count
    spread = np.sqrt(second_moment)
    kurtosis = fourth_moment / np.maximum(np.square(second_moment), np.finfo(float).tiny)

    mean_noise, spread_noise = noise.normal(0, _get_noise_level(item_count), (2, column_count))
    mean += np.where(is_rare, 0, spread * mean_noise)
    spread *= np.exp(np.sqrt(kurtosis) / 2 * spread_noise)
    # Rare columns identify the items of sparse data, so there they stay in use, all scaled alike.
    is_rare_used = is_rare.all() or is_mostly_zero(array)
    rare_spreads = spread[is_rare & (spread > 0)]
    spread[is_rare] = _compute_pooled_spread(rare_spreads) if is_rare_used else 0
    return ColumnStatistics(mean, spread)


def draw_mean_noise(values: Floats, item_count: int, noise: np.random.Generator) -> Floats:
    """Return noise for a mean over `item_count` items, of which `values` (n, n_outputs) are some.

    One term has the covariance of `values`, so that redundant outputs do not average it away. The
    other is independent for each output, and covers the directions that `values` do not span.
    """
    deviations = values - values.mean(axis=0, dtype=np.float64)
    correlated = noise.standard_normal(len(values)) @ deviations / np.sqrt(len(values))
    independent = noise.standard_normal(values.shape[1]) * deviations.std(axis=0)
    return np.asarray((correlated + independent) * _get_noise_level(item_count))


def _get_noise_level(item_count: int) -> float:
    """Return the noise for a mean of `item_count` items, in their standard deviations."""
    standard_error = float(item_count**-0.5)
    level = max(NOISE_IN_STANDARD_ERRORS * standard_error, MIN_NOISE_IN_ITEMS / item_count)
    return min(level, standard_error)


def _compute_pooled_spread(spreads: Floats) -> float:
    return float(np.sqrt(np.square(spreads).mean())) if len(spreads) else 0.0


def _iter_chunks(array: Floats) -> Iterator[Floats]:
    for start in range(0, len(array), CHUNK_ROW_COUNT):
        yield array[start : start + CHUNK_ROW_COUNT]

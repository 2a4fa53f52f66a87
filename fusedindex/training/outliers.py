"""Clipping fill values and removing outlying items, so that neither dominates training."""

from dataclasses import replace

import numpy as np

from fusedindex.batch import MAX_FEATURE_VALUE, FeatureArrays, is_mostly_zero
from fusedindex.encoding.encoder import Bounds, clip_items
from fusedindex.hashing.sample import Sample
from fusedindex.hashing.statistics import compute_trimmed_range
from fusedindex.types import Array, Bits, Floats

MIN_ITEM_COUNT = 20
PROBE_ITEM_COUNT = 1024  # from which typical values are estimated
CHUNK_ITEM_COUNT = 1024

TRIM_FRACTION = 0.02  # of a column's distinct values at each end, which leaves its typical range
MIN_DISTINCT_VALUES = 4  # to estimate a column's typical range
FENCE_WIDTH = 5  # in typical ranges; a value farther outside the typical range is an outlier
MIN_VARIANCE_REDUCTION = 2  # the factor by which clipping must reduce a column's variance
CLIP_MARGIN = 0.25  # of the inliers' range, so that a clipped value still differs from all inliers

DISTANCE_QUANTILE = 0.75  # of the items' distances from the median, which counts as typical
MAX_OUTLIER_FRACTION = 0.1  # of a column's values; more are clipped, and mark no item as outlying
MAX_DISTANCE_RATIO = 5  # to that typical distance


def clean_sample(sample: Sample) -> tuple[Sample, Bounds]:
    """Return `sample` with outlying values clipped and outlying items removed, and the bounds."""
    if len(sample) < MIN_ITEM_COUNT:
        return sample, {}
    bounds = {
        name: feature_bounds
        for name, array in sample.arrays.items()
        if (feature_bounds := _fit_bounds(array)) is not None
    }
    clipped_arrays = clip_items(FeatureArrays(sample.arrays, {}), bounds).arrays
    is_outlier = _find_outlying_items(_clip_frequent_outliers(sample, clipped_arrays))
    sample = replace(sample, arrays=clipped_arrays)
    if not is_outlier.any():
        return sample, bounds
    inliers = sample.take_rows(np.flatnonzero(~is_outlier))
    return (inliers if inliers.is_trainable() else sample), bounds


def _clip_frequent_outliers(sample: Sample, clipped_arrays: dict[str, Floats]) -> Sample:
    """Take from `clipped_arrays` only the columns in which many values are outliers.

    Their fill values would otherwise set the typical distance, and hide the outlying items.
    """
    arrays = dict(sample.arrays)
    for name, clipped in clipped_arrays.items():
        if clipped is not (array := arrays[name]):
            is_frequent = (clipped != array).mean(axis=0) > MAX_OUTLIER_FRACTION
            arrays[name] = np.where(is_frequent, clipped, array)
    return replace(sample, arrays=arrays)


def _fit_bounds(array: Floats) -> Floats | None:
    """Return (2, n_columns) float32 bounds, if outliers cause most of any column's variance."""
    sorted_columns = np.sort(_draw_probe(array).T.copy()).T
    low, high, distinct_counts = _compute_typical_ranges(sorted_columns)
    if is_mostly_zero(array):  # there zero is no fill value, however far from the other values
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    # A column with few distinct values, such as a rare word's, uses the whole feature's range.
    feature_low, feature_high, _ = _compute_typical_ranges(np.unique(sorted_columns)[:, None])
    widths = np.where(distinct_counts < MIN_DISTINCT_VALUES, feature_high - feature_low, high - low)
    fence_widths = FENCE_WIDTH * widths
    lower_fences = low - fence_widths
    upper_fences = high + fence_widths

    bounds = np.repeat([[-MAX_FEATURE_VALUE], [MAX_FEATURE_VALUE]], array.shape[1], axis=1)
    has_outliers = (array.min(axis=0) < lower_fences) | (array.max(axis=0) > upper_fences)
    for index in np.flatnonzero(has_outliers & (fence_widths > 0)):
        column = array[:, index].astype(np.float64)
        inliers = column[(column >= lower_fences[index]) & (column <= upper_fences[index])]
        clip_range = _compute_clip_range(inliers, fence_widths[index] / FENCE_WIDTH)
        if column.var() > MIN_VARIANCE_REDUCTION * column.clip(*clip_range).var():
            bounds[:, index] = clip_range.clip(-MAX_FEATURE_VALUE, MAX_FEATURE_VALUE)
    return bounds.astype(np.float32) if (np.abs(bounds) < MAX_FEATURE_VALUE).any() else None


def _compute_clip_range(inliers: Floats, default_width: float) -> Floats:
    """Return the float32 lower and upper bound for a column with these `inliers`.

    The bounds are stored, so they ignore the extreme items and are rounded outwards to a coarse
    grid. `default_width` replaces the width of a constant column's range.
    """
    [low], [high] = compute_trimmed_range(inliers[:, None])
    margin = CLIP_MARGIN * (high - low or default_width)
    step = 2 ** np.floor(np.log2(margin))
    clip_range = step * np.r_[np.floor((low - margin) / step), np.ceil((high + margin) / step)]
    outwards = np.array([-np.inf, np.inf], np.float32)
    return np.asarray(np.nextafter(clip_range.astype(np.float32), outwards))


def _compute_typical_ranges(sorted_columns: Floats) -> tuple[Floats, Floats, Array]:
    """Return each column's trimmed minimum and maximum, and its number of distinct values.

    Each value counts once, so that a fill value is trimmed however often it occurs.
    """
    column_count = sorted_columns.shape[1]
    is_new_value = sorted_columns[1:] != sorted_columns[:-1]
    ranks = np.r_[np.zeros((1, column_count), bool), is_new_value].cumsum(axis=0)
    distinct_counts = ranks[-1] + 1
    trim_counts = np.minimum(np.ceil(TRIM_FRACTION * distinct_counts), (distinct_counts - 1) // 2)
    # Of two distinct values neither is an extreme; the more frequent one is typical.
    is_binary = distinct_counts == 2
    low_ranks = np.where(is_binary, ranks[len(ranks) // 2], trim_counts)
    high_ranks = np.where(is_binary, low_ranks, distinct_counts - 1 - trim_counts)

    def get_values(target_ranks: Array) -> Floats:
        rows = (ranks >= target_ranks).argmax(axis=0)
        return np.asarray(sorted_columns[rows, np.arange(column_count)], np.float64)

    return get_values(low_ranks), get_values(high_ranks), distinct_counts


def _find_outlying_items(sample: Sample) -> Bits:
    """Mark the items far from the median, unless most of their class is: it is a distant class."""
    distances = np.zeros(len(sample))
    for array in sample.arrays.values():
        feature_distances = _compute_squared_distances_to_median(array)
        if feature_distances.any():
            distances += feature_distances / _get_typical_distance(feature_distances)
    if not distances.any():
        return np.zeros(len(sample), bool)

    is_outlier = distances > MAX_DISTANCE_RATIO**2 * _get_typical_distance(distances)
    if is_outlier.any() and sample.labels is not None:
        members = sample.labels.members
        outlier_counts = is_outlier @ members
        is_distant_class = (outlier_counts > 1) & (outlier_counts > members.sum(axis=0) / 2)
        is_outlier &= members @ is_distant_class == 0
    return np.asarray(is_outlier)


def _compute_squared_distances_to_median(array: Floats) -> Floats:
    median = np.median(_draw_probe(array), axis=0).astype(np.float64)
    starts = range(0, len(array), CHUNK_ITEM_COUNT)
    deviations = (array[start : start + CHUNK_ITEM_COUNT] - median for start in starts)
    return np.concatenate([np.vecdot(chunk, chunk) for chunk in deviations])


def _get_typical_distance(distances: Floats) -> float:
    return float(np.quantile(distances[distances > 0], DISTANCE_QUANTILE, method="lower"))


def _draw_probe(array: Floats) -> Floats:
    return array[np.random.default_rng(0).permutation(len(array))[:PROBE_ITEM_COUNT]]

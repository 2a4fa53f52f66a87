"""Recall calibration: measuring a probe's recall, by margin and slack, on a store's codes.

Queries with more distant hits are harder, so each band of the k-th distance is measured separately.
The near bands use stored codes as queries. The far bands need out-of-distribution queries: some
groups are held out, and their codes are searched for in the remaining groups.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fusedindex.limits import MAX_BITS
from fusedindex.search.loading import import_numba_scan
from fusedindex.search.target import (
    EMPTY_KEY,
    NO_INTEGERS,
    PROBE_SCALE,
    ROW_BITS,
    ScanTarget,
    create_single_stage,
    split_keys,
)
from fusedindex.types import Array, Codes, Distances, Rows

MAX_RECALL = 0.99  # a sample cannot confirm a higher recall, so such a search is exact
_EXTRAPOLATION_FACTORS = (1.1, 1.25, 1.5)  # of the stages beyond the last band, relative to it
_SMOOTHED_ONE = 1.0001  # keeps the logarithm of the miss rate finite at a recall of 1

_CALIBRATED_KS = (10, 32, 100, 320, 1000)
_SLACKS = (0, 4, 7, 11, 16, 21, 27, 34, 42, 51, 62, 76, 95)
_MARGIN_MISS_RATIO = 0.1  # the hits outside a step's margin, relative to the last step's misses
_MARGIN_PADDING = 5  # because one unopened group affects all the queries of a neighbourhood
_MISS_RATE_FACTOR = 1.35  # new queries miss more hits than stored codes do

_QUERY_BUDGET = 8192  # divided by sqrt(k), because the recall of many hits has less variance
_NEAR_QUANTILES = (0.5, 0.8, 0.95)  # of the k-th distance, at which the near bands end

_FAR_QUANTILES = (0.3, 0.7, 1)  # the same, among the held-out queries beyond the near bands
_MAX_FAR_K = 100  # for more hits, a far query gains little over an exact search
_RETAINED_GROUP_FRACTION = 3 / 4
_FAR_OVERSAMPLING = 6  # held-out candidates per far query
_FARTHEST_QUERY_DIVISOR = 10  # the farthest candidates are added: one for this many far queries
_MIN_BAND_QUERIES = 20
_FAR_RECALL_PENALTY = 0.01  # held-out queries come from few groups, and may lack a rare miss

# The saved name of each field of `ProbeParameters`, in order.
_ARRAY_NAMES = ("ks", "reaches", "steps", "recalls")


class ProbeParameters(NamedTuple):
    """The measured recall of a probe, by k, by band, and at steps of increasing margin and slack.

    ks: (k_count,) int32, ascending.
    max_distances: (k_count, band_count) int32. A band contains the queries whose k-th distance is
        at most its entry, and greater than that of the previous band.
    steps: (k_count, band_count, 2, step_count) float32, the margins and the slacks.
    recalls: float32 of the same shape, lower bounds, or 0 if not measured. The first curve is for
        all k hits. The second is for the smallest number of hits that is probed as k, which
        benefits less from ties.
    """

    ks: Array
    max_distances: Array
    steps: Array
    recalls: Array

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array], code_count: int) -> ProbeParameters:
        """Return the parameters in untrusted `arrays`, or raise ValueError if they are invalid."""
        if set(arrays) != set(_ARRAY_NAMES):
            raise ValueError(
                f"the partition's probe parameters have the arrays {sorted(arrays)}, "
                f"expected {sorted(_ARRAY_NAMES)}"
            )
        parameters = ProbeParameters(*(arrays[name] for name in _ARRAY_NAMES))
        ks, max_distances, steps, recalls = parameters
        if not (
            [array.dtype.name for array in parameters] == ["int32", "int32", "float32", "float32"]
            and steps.ndim == 4
            and all(steps.shape[1:])
            and steps.shape[2] == 2
            and ks.shape == steps.shape[:1]
            and max_distances.shape == steps.shape[:2]
            and recalls.shape == steps.shape
        ):
            raise ValueError("the partition's probe parameters have inconsistent shapes or dtypes")
        bounds = (1, code_count), (0, MAX_BITS), (0, MAX_BITS), (0, 1)
        for name, array, (low, high) in zip(_ARRAY_NAMES, parameters, bounds, strict=True):
            if not np.all((array >= low) & (array <= high)):
                raise ValueError(f"the partition's {name} are out of range [{low}, {high}]")
        return parameters

    def to_arrays(self) -> dict[str, Array]:
        return dict(zip(_ARRAY_NAMES, self, strict=True))

    def compute_stages(self, k_index: int, k: int, recall: float) -> Array | None:
        """Return the stages of a probe for `ks[k_index]` hits, whose first `k` have `recall`.

        The result is (stage_count, 3) float64: the margin, the slack and the maximum distance. It
        ends before the first band that does not attain `recall`, and is None if that is the first.
        """
        if recall > MAX_RECALL:
            return None
        curve_count = 1 if k == self.ks[k_index] else 2
        curves = self.recalls[k_index, :, :curve_count].min(axis=1)
        bands = zip(curves, self.steps[k_index], self.max_distances[k_index], strict=True)
        stages: list[Array] = []
        for curve, (margins, slacks), max_distance in bands:
            if curve.max() < recall:
                break
            # Between two steps, the miss rate decays exponentially.
            log_recalls = -np.log(_SMOOTHED_ONE - np.maximum.accumulate(curve))
            log_recall = -np.log(_SMOOTHED_ONE - recall)
            margin = np.interp(log_recall, log_recalls, margins)
            slack = np.interp(log_recall, log_recalls, slacks)
            stages.append(np.array([margin, slack, max_distance], np.float64))
        else:
            # This is conservative: the required margin and slack grow more slowly than distance.
            stages += [factor * stages[-1] for factor in _EXTRAPOLATION_FACTORS]
        return np.minimum(np.maximum.accumulate(stages), MAX_BITS) if stages else None


class _Band(NamedTuple):
    """The queries of one band.

    true_keys: (query_count, k), the keys of their exact hits in `target`.
    self_hit_count: 1 if each query is a code of `target`, whose hit `true_keys` omits, or else 0.
    """

    target: ScanTarget
    queries: Codes
    true_keys: Rows
    max_distance: int
    self_hit_count: int


def calibrate_probe(target: ScanTarget, thread_count: int) -> ProbeParameters:
    """Measure the probe parameters of the partitioned, unmasked `target`."""
    target = target._replace(rows=NO_INTEGERS)  # so that keys contain positions
    ks = [k for k in _CALIBRATED_KS if k < len(target.codes)]
    rng = np.random.default_rng(0)
    bands_by_k = _sample_near_bands(target, ks, rng, thread_count)
    near_limits = [bands[-1].max_distance for bands in bands_by_k]
    for k_index, bands in enumerate(_sample_far_bands(target, ks, near_limits, rng, thread_count)):
        bands_by_k[k_index] += bands

    near_count = len(_NEAR_QUANTILES)
    max_distances = np.zeros((len(ks), near_count + len(_FAR_QUANTILES)), np.int32)
    steps = np.zeros((*max_distances.shape, 2, len(_SLACKS)), np.float32)
    recalls = np.zeros_like(steps)
    for k_index, bands in enumerate(bands_by_k):
        min_k = ks[k_index - 1] + 1 if k_index else 1
        for band_index, band in enumerate(bands):
            entry = k_index, band_index
            max_distances[entry] = band.max_distance
            steps[entry], recalls[entry] = _measure_band(band, min_k, thread_count)
    recalls[:, near_count:] = np.maximum(0, recalls[:, near_count:] - _FAR_RECALL_PENALTY)
    steps[:, :, 0] += _MARGIN_PADDING
    return ProbeParameters(np.array(ks, np.int32), max_distances, steps, recalls)


def _search_exact(
    target: ScanTarget, queries: Codes, ks: Sequence[int], thread_count: int
) -> list[Rows]:
    """Return, for each of `ks`, the exact keys of a prefix of `queries` that shrinks as 1/sqrt(k).

    Each query is searched once, for the largest k whose prefix contains it.
    """
    prefix_sizes = [round(len(queries) * (ks[0] / k) ** 0.5) for k in ks]
    blocks = [
        import_numba_scan().search_nearest([target], queries[start:stop], k, thread_count)
        for k, (stop, start) in zip(ks, pairwise([*prefix_sizes, 0]), strict=True)
    ]
    return [
        np.vstack([keys[:, :k] for keys in reversed(blocks[k_index:])])
        for k_index, k in enumerate(ks)
    ]


def _sample_near_bands(
    target: ScanTarget, ks: Sequence[int], rng: np.random.Generator, thread_count: int
) -> list[list[_Band]]:
    """Return, for each of `ks`, the bands of queries that are sampled from `target.codes`."""
    query_count = round(_QUERY_BUDGET / _CALIBRATED_KS[0] ** 0.5)
    queries = target.codes[rng.integers(len(target.codes), size=query_count)]

    def split_bands(true_keys: Rows) -> list[_Band]:
        kth_distances = true_keys[:, -1] >> ROW_BITS
        order = np.argsort(kth_distances, kind="stable")
        stops = np.multiply(_NEAR_QUANTILES, len(order)).astype(int)
        return [
            _Band(target, queries[rows], true_keys[rows, 1:], kth_distances[rows[-1]], 1)
            for rows in np.split(order, stops)[:-1]
        ]

    keys_by_k = _search_exact(target, queries, [k + 1 for k in ks], thread_count)
    return [split_bands(true_keys) for true_keys in keys_by_k]


def _sample_far_bands(
    target: ScanTarget,
    ks: Sequence[int],
    near_limits: Sequence[int],
    rng: np.random.Generator,
    thread_count: int,
) -> list[list[_Band]]:
    """Return, for each of `ks` up to _MAX_FAR_K, the bands of queries from held-out groups.

    near_limits: for each of `ks`, the maximum distance of the last near band.
    """
    retained = target.take_groups(int(_RETAINED_GROUP_FRACTION * len(target.group_centres)))
    ks = [k for k in ks if k <= min(_MAX_FAR_K, len(retained.codes))]
    if not ks:
        return []
    held_out = target.codes[len(retained.codes) :]
    query_count = round(_QUERY_BUDGET / 2 / ks[0] ** 0.5)
    candidate_count = min(_FAR_OVERSAMPLING * query_count, len(held_out))
    candidates = held_out[rng.choice(len(held_out), candidate_count, replace=False)]
    # A cheap probe shows which candidates may be far. The farthest are always included.
    keys = import_numba_scan().probe_nearest_cells(retained, candidates, ks[0], thread_count)
    estimated_distances = keys[:, 0] >> ROW_BITS
    far_rows = np.flatnonzero(estimated_distances > near_limits[0])
    farthest_first = far_rows[np.argsort(-estimated_distances[far_rows], kind="stable")]
    farthest_rows = farthest_first[: query_count // _FARTHEST_QUERY_DIVISOR]
    queries = candidates[rng.permutation(np.union1d(far_rows[:query_count], farthest_rows))]

    def split_bands(true_keys: Rows, near_limit: int) -> list[_Band]:
        kth_distances = true_keys[:, -1] >> ROW_BITS
        near_count = np.count_nonzero(kth_distances <= near_limit)
        order = np.argsort(kth_distances, kind="stable")[near_count:]
        bands = []
        start = 0
        for stop in np.multiply(_FAR_QUANTILES, len(order)).astype(int):
            rows = order[start:stop]
            if len(rows) >= _MIN_BAND_QUERIES:
                # The band ends at its median, so it is measured on harder queries than it serves.
                max_distance = int(np.median(kth_distances[rows]))
                bands.append(_Band(retained, queries[rows], true_keys[rows], max_distance, 0))
                start = stop
        return bands

    keys_by_k = _search_exact(retained, queries, ks, thread_count)
    return [split_bands(keys, near_limits[k_index]) for k_index, keys in enumerate(keys_by_k)]


def _measure_band(band: _Band, min_k: int, thread_count: int) -> tuple[Array, Array]:
    """Return the (2, step_count) `steps` and `recalls` of `band`, for its k and for `min_k`."""
    target, queries, true_keys, _, self_hit_count = band
    true_distances, positions = split_keys(true_keys.copy())
    curve_ks = true_keys.shape[1], min_k
    probed_k = curve_ks[0] + self_hit_count
    required_margins = _compute_required_margins(target, queries, positions)
    steps = np.zeros((2, len(_SLACKS)))
    recalls = np.zeros((2, len(_SLACKS)))
    miss_rates = np.ones((2, len(queries)))  # by curve and query
    margin = 0.0
    for step, slack in enumerate(_SLACKS):
        excluded_fraction = _MARGIN_MISS_RATIO * miss_rates[0].mean()
        margin = max(np.quantile(required_margins, 1 - excluded_fraction), margin)
        steps[0, step:] = margin
        steps[1, step:] = slack
        pending = np.flatnonzero(miss_rates.any(axis=0))
        keys = import_numba_scan().probe_target(
            target, queries[pending], probed_k, create_single_stage(margin, slack), thread_count
        )
        keys[keys == EMPTY_KEY] = 0  # not a miss, because the search would fall back to exact
        distances = np.sort(keys >> ROW_BITS)[:, self_hit_count:]
        miss_rates[:, pending] = [
            _compute_miss_rates(distances[:, :k], true_distances[pending, :k]) for k in curve_ks
        ]
        recalls[:, step] = bound_recall(miss_rates, np.array(curve_ks))
        if recalls[0, step] >= MAX_RECALL or not miss_rates.any():
            break
    return steps, recalls


def bound_recall(miss_rates: Array, k: int | Array) -> Array:
    """Return lower bounds on the recall of `k` hits, from (curve_count, query_count) miss rates."""
    query_count = miss_rates.shape[1]
    # Add two standard errors, and Wilson's two extra misses, which matter if there are few.
    upper_bounds = miss_rates.mean(axis=1) + 2 * miss_rates.std(axis=1) / query_count**0.5
    upper_bounds += 2 / (k * query_count)
    return np.asarray(np.maximum(0, 1 - _MISS_RATE_FACTOR * upper_bounds))


def _compute_required_margins(target: ScanTarget, queries: Codes, positions: Rows) -> Array:
    """Return the margin that opens the group of each hit, at the (query_count, k) `positions`."""
    group_distances = np.column_stack(
        [np.bitwise_count(queries ^ centre).sum(axis=1) for centre in target.group_centres]
    )
    hit_groups = target.cell_starts[target.group_starts].searchsorted(positions, "right") - 1
    hit_group_distances = np.take_along_axis(group_distances, hit_groups, axis=1)
    excess_distances = hit_group_distances - group_distances.min(axis=1, keepdims=True)
    return np.asarray((excess_distances + 0.5) / (queries.shape[1] * PROBE_SCALE) ** 0.5)


def _compute_miss_rates(distances: Array, true_distances: Distances) -> Array:
    """Return the fraction of each query's `distances` that exceed its true k-th distance."""
    kth_distances = true_distances[:, -1:]
    # A stored code's near-duplicates are trivial hits that a new query would not have.
    nontrivial_counts = (2 * true_distances >= kth_distances).sum(axis=1)
    return np.asarray(np.minimum((distances > kth_distances).sum(axis=1) / nontrivial_counts, 1))

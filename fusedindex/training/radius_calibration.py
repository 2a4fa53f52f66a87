"""Measuring the Hamming distances of duplicates on held-out groups, for the default radius."""

import numpy as np
from scipy.special import ndtr, ndtri

from fusedindex import parallel
from fusedindex.encoding.calibration import Calibration
from fusedindex.errors import InputError
from fusedindex.hashing.sample import Sample
from fusedindex.matching.labels import Supervision
from fusedindex.metrics import DistanceHistogram, compute_distance_histogram
from fusedindex.training.methods import Refit
from fusedindex.training.splits import MAX_ENTITY_SIZE, draw_seed, split_rows
from fusedindex.training.task import MIN_ENTITY_PRECISION
from fusedindex.types import Floats, Rows

MAX_HOLDOUT_ITEMS = 6000
MAX_FOLD_COUNT = 4
MIN_MATCH_COUNT = 10
TARGET_MATCH_COUNT = 300  # over all folds
RECALL_DECIMALS = 4

# The false positive rate is extrapolated below a first anchor, with the slope to a second one.
FIRST_ANCHOR_COUNT = 10  # non-matches within the radius
MAX_FIRST_ANCHOR_RATE = 0.1
ANCHOR_RATE_RATIO = 30
MAX_SECOND_ANCHOR_RATE = 0.5


def calibrate_radius(
    refit: Refit,
    sample: Sample,
    full_supervision: Supervision,
    n_bits: int,
    rng: np.random.Generator,
) -> Calibration | None:
    """Refit the code without some groups of `sample`, and measure the distances in those.

    full_supervision: the supervision before sampling.
    Returns None if there are too few matches, or if they are not near each other.
    """
    groups = sample.require_supervision("calibration").groups
    seed = draw_seed(rng)
    group_sizes = np.bincount(groups)
    holdout_fraction = min(1 / MAX_FOLD_COUNT, MAX_HOLDOUT_ITEMS / len(sample))
    matches_per_fold = holdout_fraction * max(_count_matches(group_sizes), 1)
    fold_count = min(MAX_FOLD_COUNT, int(np.ceil(TARGET_MATCH_COUNT / matches_per_fold)))

    def measure_fold(fold_index: int) -> tuple[DistanceHistogram, DistanceHistogram] | None:
        """Rank the matched holdout items against all holdout items, and against each other."""
        fold_rng = np.random.default_rng(seed)
        training_rows, rows = split_rows(groups, holdout_fraction, fold_rng, fold_index)
        rows = rows[group_sizes[groups[rows]] <= _get_max_group_size(group_sizes)]
        # Two items without a known match may be an unlabelled match, so they are never compared.
        is_query = group_sizes[groups[rows]] > 1
        try:
            parts = refit(sample.take_rows(training_rows))
        except InputError:  # too few items are left for this method
            return None
        if not is_query.any() or sum(part.n_bits for part in parts) != n_bits:
            return None
        codes = np.packbits(sample.take_rows(rows).compute_bits(parts), axis=1)
        query_codes, query_groups = codes[is_query], groups[rows][is_query]
        return (
            compute_distance_histogram(
                query_codes, query_groups, codes, groups[rows], exclude_self=True
            ),
            compute_distance_histogram(
                query_codes, query_groups, query_codes, query_groups, exclude_self=True
            ),
        )

    results = list(filter(None, parallel.run_jobs(measure_fold, range(fold_count), sample.threads)))
    if not results:
        return None
    against_all, against_queries = (
        DistanceHistogram.from_parts(side) for side in zip(*results, strict=True)
    )
    # A pair of two queries was counted twice.
    match_counts = against_all.matching.sum(axis=0) // 2
    non_match_counts = (
        against_all.non_matching.sum(axis=0) - against_queries.non_matching.sum(axis=0) // 2
    )
    if match_counts.sum() < MIN_MATCH_COUNT or not non_match_counts.any():
        return None
    if against_queries.compute_mean_average_precision() < MIN_ENTITY_PRECISION:
        return None  # the matches are a few pairs out of broad classes
    total_match_count = _count_matches(np.bincount(full_supervision.groups))
    return Calibration(
        matches_per_item=total_match_count / len(full_supervision),
        recall=(match_counts.cumsum() / match_counts.sum()).round(RECALL_DECIMALS),
        false_positive_rate=estimate_false_positive_rates(non_match_counts),
        n_matches=int(match_counts.sum()),
    )


def estimate_false_positive_rates(non_match_counts: Rows) -> Floats:
    """Return the fraction of non-matches within each radius, given their count at each distance.

    A large index has far more pairs than were held out, so the unobserved lower tail matters. It is
    extrapolated as a normal tail through the closest observed pairs.
    """
    total = non_match_counts.sum()
    rates = non_match_counts.cumsum() / total
    first_rate = min(FIRST_ANCHOR_COUNT / total, MAX_FIRST_ANCHOR_RATE)
    first_radius = int(np.searchsorted(rates, first_rate))
    second_rate = min(ANCHOR_RATE_RATIO * rates[first_radius], MAX_SECOND_ANCHOR_RATE)
    second_radius = int(np.searchsorted(rates, second_rate))
    first_z, second_z = ndtri(np.minimum(rates[[first_radius, second_radius]], 1 - 1e-9))
    slope = max(second_z - first_z, 0) / max(second_radius - first_radius, 1)
    tail = ndtr(first_z - slope * np.arange(first_radius, 0, -1))
    rates[:first_radius] = np.maximum(rates[:first_radius], tail)
    return np.asarray(rates)


def _get_max_group_size(group_sizes: Rows) -> int:
    """A far larger group is a class or blank items, and its pairs would outnumber all others."""
    return MAX_ENTITY_SIZE * int(np.median(group_sizes[group_sizes > 1]))


def _count_matches(group_sizes: Rows) -> float:
    group_sizes = group_sizes[group_sizes <= _get_max_group_size(group_sizes)]
    return float(group_sizes @ (group_sizes - 1) / 2)

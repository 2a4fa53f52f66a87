"""Finding the stored items that duplicate each other: candidates, scores, matches, groups."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fusedindex.encoding.calibration import Estimate
from fusedindex.errors import InputError
from fusedindex.extraction import get_implementation
from fusedindex.items.application import get_application
from fusedindex.items.filters import Where
from fusedindex.items.paging import Ranking
from fusedindex.items.probabilities import compute_log_growth
from fusedindex.items.queries import RowScanner, find_neighbor_rows
from fusedindex.items.reranking import (
    create_neighbor_reranker,
    iter_ranked_blocks,
)
from fusedindex.items.results import DuplicateGroups, DuplicatePairs
from fusedindex.items.snapshot import Snapshot
from fusedindex.matching.estimates import (
    LABELLED_LOG_ODDS,
    estimate_scored_pairs,
    has_training_match_rate,
)
from fusedindex.matching.pairs import UNSURE, pack_pairs, unpack_pairs
from fusedindex.matching.scorer import to_probabilities
from fusedindex.metrics import compute_pair_distances
from fusedindex.search import range_join
from fusedindex.types import Codes, Floats, Rows
from fusedindex.validation import check_integer

if TYPE_CHECKING:
    from fusedindex.matching.constraints import Constraints

MIN_MATCH_PROBABILITY = 0.5
_CANDIDATE_RECALL = 0.98  # in an index so large that the search need not be exact
_NEGLIGIBLE_LOG_ODDS = -6.0
_MAX_LOG_GROWTH = 0.25  # beyond it, the share of the items that have a duplicate is unknown

type ScannerFactory = Callable[[Snapshot, Where | None], RowScanner]


class EstimatedMatches(NamedTuple):
    """Sorted `(n, 2)` pairs, any true probability of each, and their estimated accuracy."""

    pairs: Rows
    probabilities: Floats | None
    estimate: Estimate


class DuplicateFinder:
    """One search for duplicates among the items of `snapshot` that pass the filter `where`.

    This class handles plain vectors, and an application overrides its steps: see `extraction`.
    The steps identify an item by its position in `rows`.
    """

    def __init__(
        self, snapshot: Snapshot, where: Where | None, get_scanner: ScannerFactory, threads: int
    ) -> None:
        self.snapshot = snapshot
        self.threads = threads
        self.rows = snapshot.select_rows(where)
        self.codes: Codes = snapshot.read_codes(self.rows)
        self._where = where
        self._get_scanner = get_scanner

    def find_pairs(self, radius: int | None) -> DuplicatePairs:
        """Return the pairs within `radius`, or else by the scorer or the calibrated radius."""
        probabilities = None
        if radius is None and self.can_score_pairs():
            pairs, probabilities, estimate = self.find_matches()
            first, second = pairs.T
            distances = compute_pair_distances(self.codes, pairs)
            max_distance = int(distances.max(initial=0))
        else:
            max_distance = self._resolve_radius(radius)
            first, second, distances = range_join.find_pairs(self.codes, max_distance, self.threads)
            estimate = self._estimate_by_radius(radius, max_distance, len(distances))
        first_ids = self.snapshot.read_ids(self.rows[first])
        second_ids = self.snapshot.read_ids(self.rows[second])
        return DuplicatePairs(
            first_ids, second_ids, distances, max_distance, *estimate, probabilities=probabilities
        )

    def find_groups(self, radius: int | None) -> DuplicateGroups:
        """As `find_pairs`, but return groups, each with the item to keep first."""
        if radius is None and self.can_score_pairs():
            pairs, _, estimate = self.find_matches_to_group()
            groups = self.group_matches(pairs)
            max_distance = int(compute_pair_distances(self.codes, pairs).max(initial=0))
        else:
            max_distance = self._resolve_radius(radius)
            groups = self.group_within_radius(max_distance)
            pair_count = sum(len(group) * (len(group) - 1) // 2 for group in groups)
            estimate = self._estimate_by_radius(radius, max_distance, pair_count)
        positions = np.concatenate([self.rows[:0], *groups])
        ids = self.snapshot.read_ids(self.rows[positions]).tolist()
        bounds = pairwise(accumulate(map(len, groups), initial=0))
        return DuplicateGroups((ids[start:stop] for start, stop in bounds), max_distance, *estimate)

    def _resolve_radius(self, radius: int | None) -> int:
        if radius is not None:
            return min(check_integer(radius, "radius", 0), self.snapshot.n_bits)
        if self.snapshot.model is None:
            raise InputError("an index that was not trained on pairs has no default: give a radius")
        return self.snapshot.model.required_calibration.choose_radius(len(self.rows))

    def _estimate_by_radius(
        self, requested_radius: int | None, radius: int, pair_count: int
    ) -> Estimate:
        if requested_radius is not None:
            return Estimate()
        return self.snapshot.trained_model.required_calibration.estimate_accuracy(
            len(self.rows), radius, pair_count
        )

    # The steps that an application may override

    def can_score_pairs(self) -> bool:
        """Return whether the scorer's probabilities are those of being duplicates."""
        if not self.snapshot.keeps_features:
            return False
        return self.snapshot.scorer.is_calibrated and self.snapshot.scorer.has_competition

    def read_constraints(self) -> Constraints:
        """Return what rules say of the items."""
        from fusedindex.matching.constraints import Constraints  # a search must not import SciPy

        return Constraints.create_empty(len(self.rows))

    def list_known_pairs(self) -> Rows:
        """Return `(n, 3)` pairs and labels of 0 or 1, which override the scorer's decision."""
        labelled_pairs = self.snapshot.get_labelled_pairs(self.rows)
        return np.asarray(labelled_pairs[labelled_pairs[:, 2] != UNSURE])

    def find_matches(self) -> EstimatedMatches:
        """Return all the pairs that are more likely than not to match."""
        scanner = self._get_scanner(self.snapshot, self._where)
        scored_keys, scores = score_candidate_pairs(
            self.snapshot, scanner, self.rows, self.rows, None, self.threads
        )
        known_pairs = self.list_known_pairs()
        known_log_odds = (2 * known_pairs[:, 2] - 1) * LABELLED_LOG_ODDS
        # Of equal keys, `unique` selects the first: that of the known pair.
        keys, indices = np.unique(
            np.r_[pack_pairs(known_pairs[:, :2]), scored_keys], return_index=True
        )
        log_odds = np.r_[known_log_odds, scores][indices]
        probabilities = to_probabilities(log_odds)
        is_match = probabilities > MIN_MATCH_PROBABILITY
        if is_match.any():
            estimate = self.estimate_quality(log_odds)
        else:
            estimate = Estimate(withheld="no pair was found")
        match_probabilities = probabilities[is_match] if self.are_calibrated(log_odds) else None
        return EstimatedMatches(unpack_pairs(keys[is_match]), match_probabilities, estimate)

    def are_calibrated(self, log_odds: Floats) -> bool:
        """Return whether the `log_odds` of all candidates hold for the items as they are now."""
        snapshot = self.snapshot
        if get_application(snapshot.description).is_verifying(snapshot):
            return True
        has_grown = compute_log_growth(snapshot) > _MAX_LOG_GROWTH
        return not has_grown and has_training_match_rate(snapshot, log_odds, len(self.rows))

    def estimate_quality(self, log_odds: Floats) -> Estimate:
        """Return the precision and recall of the matches, from the `log_odds` of all candidates."""
        return estimate_scored_pairs(self.snapshot, log_odds, len(self.rows))

    def find_matches_to_group(self) -> EstimatedMatches:
        """Return the pairs from which `group_matches` forms groups."""
        return self.find_matches()

    def group_matches(self, pairs: Rows) -> Sequence[Rows]:
        """Return groups in which the first item is paired with each other one in `pairs`."""
        return range_join.group_pairs(pairs, len(self.rows))

    def group_within_radius(self, radius: int) -> Sequence[Rows]:
        """Return groups in which each code is within `radius` bits of the first."""
        return range_join.find_groups(self.codes, radius, self.threads)


def create_duplicate_finder(
    snapshot: Snapshot, where: Where | None, get_scanner: ScannerFactory, threads: int
) -> DuplicateFinder:
    """Return the finder of the application of `snapshot`."""
    finder_type = get_implementation(DuplicateFinder, snapshot.description)
    return finder_type(snapshot, where, get_scanner, threads)


def score_candidate_pairs(
    snapshot: Snapshot,
    scanner: RowScanner,
    rows: Rows,
    query_rows: Rows,
    k: int | None,
    threads: int,
) -> tuple[Rows, Floats]:
    """Return the ascending keys of candidate pairs, and each one's mean score in both directions.

    A key packs two ascending positions in `rows`. Each of `query_rows` contributes its best `k`
    candidates or, if `k` is None, all whose score is not negligible.
    """
    if snapshot.keeps_features:
        reranker = create_neighbor_reranker(snapshot, scanner, query_rows, k or 1)
        hit_count = k or reranker.candidate_count
        blocks = iter_ranked_blocks(scanner, reranker, hit_count, _CANDIDATE_RECALL, threads)
    else:
        codes = snapshot.read_codes(query_rows)
        distances, hit_rows = find_neighbor_rows(scanner, codes, query_rows, k or 1, None)
        blocks = iter([Ranking(hit_rows, distances, -distances.astype(np.float32))])
    min_score = -np.inf if k else _NEGLIGIBLE_LOG_ODDS
    row_pairs: list[Rows] = [np.empty((0, 2), np.int64)]
    scores: list[Floats] = [np.empty(0)]
    first_query = 0
    for block in blocks:
        assert block.scores is not None
        queries, ranks = np.nonzero(block.scores > min_score)
        row_pairs.append(np.c_[query_rows[first_query + queries], block.rows[queries, ranks]])
        scores.append(block.scores[queries, ranks])
        first_query += len(block.rows)
    pairs = np.sort(rows.searchsorted(np.concatenate(row_pairs)), axis=1)
    keys, inverse = np.unique(pack_pairs(pairs), return_inverse=True)
    return keys, np.bincount(inverse, np.concatenate(scores)) / np.bincount(inverse)

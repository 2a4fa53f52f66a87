"""How an index of images verifies candidates and groups copies. See `extraction`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import override

import numpy as np

from fusedindex.encoding.calibration import Estimate
from fusedindex.images.descriptors import DESCRIPTORS
from fusedindex.images.keepers import find_identical, group_copies
from fusedindex.images.stored_items import THUMBNAIL_FEATURE, StoredItems
from fusedindex.images.verification import verify_pairs
from fusedindex.items.application import Application
from fusedindex.items.snapshot import Snapshot
from fusedindex.matching.duplicates import DuplicateFinder
from fusedindex.matching.scorer import QueryValues
from fusedindex.parallel import limit_blas_threads
from fusedindex.types import Array, Codes, Floats, Rows

_MIN_LOG_ODDS_TO_VERIFY = -3.5  # below this, verification is not worth its time
_MAX_FAILURES = 2  # of one query's candidates; after these, the rest are assumed to fail
_MAX_UNVERIFIED_LOG_ODDS = -9.0  # of a candidate that failed verification, or got none
_SCORER_WEIGHT = 0.3  # of the scorer's log-odds: it and verification use the same pixels
_MAX_SCORER_LOG_ODDS = 1.0  # after weighting


class ImageApplication(Application):
    verification_features = (THUMBNAIL_FEATURE,)
    extracted_features = (*DESCRIPTORS, THUMBNAIL_FEATURE)

    @override
    def is_verifying(self, snapshot: Snapshot) -> bool:
        return is_trained_on_copies(snapshot)

    @override
    def verify_candidates(
        self, snapshot: Snapshot, queries: QueryValues, rows: Rows, scores: Floats
    ) -> Floats:
        """Verify the best-scored candidates geometrically, so that copies rank first.

        The other candidates keep their order, as similar images.
        """
        if not is_trained_on_copies(snapshot) or THUMBNAIL_FEATURE not in queries:
            return scores
        query_thumbnails = np.ma.filled(queries[THUMBNAIL_FEATURE], 0)
        final_scores = _MAX_UNVERIFIED_LOG_ODDS - np.logaddexp(0, -scores)
        all_queries = np.arange(len(scores))
        failure_counts = np.zeros(len(scores), int)
        # Each iteration takes the next best candidate of every query.
        for columns in np.argsort(-scores, axis=1, kind="stable").T:
            is_plausible = scores[all_queries, columns] > _MIN_LOG_ODDS_TO_VERIFY
            active = np.flatnonzero((failure_counts < _MAX_FAILURES) & is_plausible)
            if not len(active):
                break
            indices = active, columns[active]
            thumbnails = np.ma.filled(snapshot.read_feature(THUMBNAIL_FEATURE, rows[indices]), 0)
            log_odds = verify_pairs(np.rint(query_thumbnails[active]), np.rint(thumbnails))
            log_odds += np.minimum(_SCORER_WEIGHT * scores[indices], _MAX_SCORER_LOG_ODDS)
            final_scores[indices] = np.maximum(final_scores[indices], log_odds)
            failure_counts[active] += log_odds < 0
        return np.asarray(final_scores, np.float32)


class ImageDuplicateFinder(DuplicateFinder):
    """Always matches identical files, and forms each group around its best copy."""

    @override
    def list_known_pairs(self) -> Rows:
        labelled_pairs = super().list_known_pairs()
        if not len(self.rows):
            return labelled_pairs
        copies = np.flatnonzero(self._representatives != np.arange(len(self.rows)))
        identical = np.column_stack([self._representatives[copies], copies, np.ones_like(copies)])
        return np.vstack([labelled_pairs, identical])

    @override
    def estimate_quality(self, log_odds: Floats) -> Estimate:
        if is_trained_on_copies(self.snapshot):
            return Estimate(withheld="photos get no estimate of precision: look at the groups")
        return super().estimate_quality(log_odds)

    @override
    def group_matches(self, pairs: Rows) -> Sequence[Rows]:
        if not len(self.rows):
            return []
        edges = np.unique(self._representatives[np.vstack([pairs, pairs[:, ::-1]])], axis=0)
        bounds = np.flatnonzero(np.diff(edges[:, 0], prepend=-1, append=-1))
        matches = {
            int(edges[start, 0]): np.setdiff1d(edges[start:stop, 1], edges[start, 0])
            for start, stop in pairwise(bounds.tolist())
        }
        return self._group_by_best_copy(matches)

    @override
    def group_within_radius(self, radius: int) -> Sequence[Rows]:
        if not len(self.rows):
            return []
        code_groups = super().group_within_radius(radius)
        groups = [np.unique(self._representatives[group]) for group in code_groups]
        return self._group_by_best_copy(_MatchesWithinRadius(groups, self.codes, radius))

    @limit_blas_threads()
    def _group_by_best_copy(self, matches: Mapping[int, Rows]) -> Sequence[Rows]:
        """`matches` maps each representative that has copies to their representatives."""
        return group_copies(self._items, self._representatives, matches, self.threads)

    @property
    def _items(self) -> StoredItems:
        snapshot, rows = self.snapshot, self.rows

        def read_thumbnails(positions: Rows) -> Array:
            return read_stored_bytes(snapshot, THUMBNAIL_FEATURE, rows[positions])

        def read_metadata(positions: Rows) -> Mapping[str, Array]:
            return (
                snapshot.read_metadata(snapshot.read_ids(rows[positions])) if len(positions) else {}
            )

        return StoredItems(len(rows), read_thumbnails, read_metadata)

    @cached_property
    def _representatives(self) -> Rows:
        """For each item, the position of the first one whose file is identical."""
        representatives = find_identical(self._items)
        # A labelled non-match applies even to identical files.
        first, second, labels = self.snapshot.get_labelled_pairs(self.rows).T
        separated = second[(representatives[first] == representatives[second]) & (labels == 0)]
        representatives[separated] = separated
        return representatives


def is_trained_on_copies(snapshot: Snapshot) -> bool:
    """Return whether the model of `snapshot` learned to find copies, rather than classes."""
    return bool(snapshot.description and snapshot.description.get("copies"))


def read_stored_bytes(snapshot: Snapshot, name: str, rows: Rows) -> Array:
    """Return the uint8 feature `name` of `rows`, with no columns if `snapshot` does not keep it."""
    if not snapshot.keeps_features or name not in snapshot.scorer.quantizers:
        return np.empty((len(rows), 0), np.uint8)
    return np.asarray(np.rint(np.ma.filled(snapshot.read_feature(name, rows), 0)), np.uint8)


class _MatchesWithinRadius(Mapping[int, Rows]):
    """For each member of `groups`, those of its group within `radius` bits of it.

    They are computed on demand, since a group may be large.
    """

    def __init__(self, groups: Sequence[Rows], codes: Codes, radius: int) -> None:
        self._groups = {position: group for group in groups for position in group.tolist()}
        self._codes = codes
        self._radius = radius

    def __getitem__(self, position: int) -> Rows:
        group = self._groups[position]
        distances = np.bitwise_count(self._codes[group] ^ self._codes[position]).sum(axis=1)
        return np.asarray(group[(distances <= self._radius) & (group != position)])

    def __iter__(self) -> Iterator[int]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

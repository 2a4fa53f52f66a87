"""Judging a retrained model by held-out labels, against the model that it would replace."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusedindex.errors import InputError, StateError
from fusedindex.items.clicks import find_labelled_rows
from fusedindex.items.paging import NO_ROW
from fusedindex.items.scope import SearchOptions, SearchScope
from fusedindex.items.searching import rank_neighbors
from fusedindex.items.segment import Segment
from fusedindex.items.snapshot import Snapshot
from fusedindex.matching.label_conversion import restore_supervision
from fusedindex.matching.labels import Labels
from fusedindex.matching.scorer import REFERENCE_K
from fusedindex.metrics import compute_ndcg
from fusedindex.training.sampling import sample_rows
from fusedindex.training.splits import assign_split_units, split_rows
from fusedindex.types import Bits, Floats, Rows

MIN_HOLDOUT_QUERIES = 20
HOLDOUT_FRACTION = 1 / 3

_MAX_HOLDOUT_QUERIES = 400
_MAX_TRIAL_ITEMS = 10_000
_MIN_DIFFERENCE = 0.01  # of nDCG
_SIGNIFICANT_ERRORS = 2.0


class HoldoutScores(NamedTuple):
    """Each held-out query's nDCG, under the old model and the new."""

    old: Floats
    new: Floats

    @property
    def gain(self) -> float:
        return float(self.new.mean() - self.old.mean())

    @property
    def standard_error(self) -> float:
        return float((self.new - self.old).std() / len(self.old) ** 0.5)

    @property
    def is_significant(self) -> bool:
        return abs(self.gain) > max(_MIN_DIFFERENCE, _SIGNIFICANT_ERRORS * self.standard_error)

    def format_means(self) -> str:
        return (
            f"nDCG {self.new.mean():.3f} against {self.old.mean():.3f} "
            f"on {len(self.old):,} held-out queries"
        )


def explain_rejection(
    snapshot: Snapshot, refit: Callable[[Snapshot], Snapshot], can_sample: bool, threads: int
) -> str | None:
    """Return why the model of `snapshot` should stay, by held-out labels that it has not learned.

    The result is None if a new model may replace it, or if those labels are too few to tell.

    refit: fits a model to the label store of a snapshot.
    can_sample: whether `refit` accepts a snapshot with only some of the items.
    """
    store = snapshot.label_store
    if store is None or len(store.unlearned_items) * HOLDOUT_FRACTION < MIN_HOLDOUT_QUERIES:
        return None
    rng = np.random.default_rng(snapshot.seed)
    item_rows = find_labelled_rows(snapshot)
    supervision = restore_supervision(store, item_rows, snapshot.row_count)
    if supervision is None:
        return None
    rows = snapshot.select_rows()
    if can_sample and len(rows) > _MAX_TRIAL_ITEMS:
        sample = rows[sample_rows(len(rows), supervision.take(rows), _MAX_TRIAL_ITEMS, rng)]
        removal = Segment.from_changes(snapshot.n_bits, np.setdiff1d(rows, sample), {})
        snapshot, rows = replace(snapshot, segments=(*snapshot.segments, removal)), sample

    is_present = np.isin(item_rows, rows)
    labels = supervision.take(rows).as_labels()
    new_items = store.unlearned_items[is_present[store.unlearned_items]]
    new_positions = rows.searchsorted(item_rows[new_items])
    units = assign_split_units(labels, store.open_set)[new_positions]
    held_out = split_rows(units, HOLDOUT_FRACTION, rng)[1]
    query_positions = new_positions[held_out][labels.has_match[new_positions[held_out]]]
    if len(query_positions) < MIN_HOLDOUT_QUERIES:
        return None
    query_positions = rng.permutation(query_positions)[:_MAX_HOLDOUT_QUERIES]

    training_store = store.drop_supervision(new_items[held_out]).select_items(is_present)
    try:
        with warnings.catch_warnings(action="ignore"):  # the final fit gives those that apply
            trial = refit(replace(snapshot, label_store=training_store))
    except InputError, StateError:  # too few labels are left for this method
        return None
    scores = HoldoutScores._make(
        _score_neighbors(SearchScope(candidate, (), threads), rows, labels, query_positions)
        for candidate in (snapshot, trial)
    )
    if scores.is_significant:
        is_better = scores.gain > 0
        return None if is_better else f"make the ranking worse ({scores.format_means()})"
    # Clicks cannot show what a model does to the matches that they omit, so it must gain by them.
    if trial.keeps_features and trial.scorer.has_partial_labels:
        return f"list only some matches, and do not improve the ranking ({scores.format_means()})"
    return None


def _score_neighbors(scope: SearchScope, rows: Rows, labels: Labels, positions: Rows) -> Floats:
    """Return the nDCG of the neighbours of `rows[positions]`. `labels` are those of `rows`."""
    hit_rows = rank_neighbors(scope, rows[positions], SearchOptions(REFERENCE_K)).rows
    is_match = mark_matching_hits(labels, positions, rows, hit_rows)
    return compute_ndcg(is_match, labels.count_matches(positions, len(rows)), REFERENCE_K)


def mark_matching_hits(labels: Labels, query_positions: Rows, rows: Rows, hit_rows: Rows) -> Bits:
    """Return which of the `(n_queries, k)` `hit_rows` share a label with their query.

    rows: the ascending rows of the first items of `labels`.
    """
    pairs = np.c_[query_positions.repeat(hit_rows.shape[1]), rows.searchsorted(hit_rows.ravel())]
    return np.asarray(
        (labels.count_shared_labels(pairs) > 0).reshape(hit_rows.shape) & (hit_rows != NO_ROW)
    )

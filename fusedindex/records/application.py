"""How an index of records changes its items and finds duplicates. See `extraction`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import override

import numpy as np

from fusedindex.batch import Batch
from fusedindex.io.options import fold_name
from fusedindex.items.application import Application
from fusedindex.items.snapshot import Snapshot, StoredFeatureSource
from fusedindex.matching.constraints import Constraints
from fusedindex.matching.duplicates import MIN_MATCH_PROBABILITY, DuplicateFinder, EstimatedMatches
from fusedindex.records.candidates import ScoredPairs
from fusedindex.records.estimates import PairCounts, estimate_quality
from fusedindex.records.matches import Matches, match_all_pairs, match_by_clustering
from fusedindex.records.regrouping import find_contradicted_rows
from fusedindex.records.rules import Rules, read_constraints, validate_labels
from fusedindex.records.scorer import get_record_scorer, replace_vocabulary, restrict_frequencies
from fusedindex.records.stacked_table import SourceSpec
from fusedindex.records.stored_graph import create_stored_graph
from fusedindex.records.stored_groups import has_groups, is_current, read_groups
from fusedindex.records.text import RECORD_FEATURE, build_vocabulary
from fusedindex.search.store import CodeStore
from fusedindex.types import Codes, Rows

_FIELD_SEPARATOR = "\x1f"  # ends each field of a record's text


class RecordApplication(Application):
    @override
    def is_compared_column(self, snapshot: Snapshot, rows: Rows, name: str) -> bool:
        description, spec = snapshot.layout["described"], SourceSpec.from_layout(snapshot.layout)
        rules = Rules.from_layout(snapshot.layout)
        source_columns = [spec.column] if spec and rules.one_to_one else []
        if fold_name(name) in map(fold_name, [*rules.columns, *source_columns]):
            return True
        if fold_name(name) in map(fold_name, description["ignored"]):
            return False
        if any(fold_name(name) in map(fold_name, field) for field in description["fields"]):
            return True
        return name in snapshot.public_column_types and _is_in_last_field(snapshot, rows, name)

    @override
    def list_inherited_columns(self, snapshot: Snapshot) -> list[str]:
        spec = SourceSpec.from_layout(snapshot.layout)
        return [spec.column] if spec else []

    @override
    def erase_removed_items(self, snapshot: Snapshot, threads: int) -> Snapshot:
        """Return `snapshot` with the vocabulary of its live records, and their codes under it."""
        if not snapshot.has_removals:
            return snapshot
        quantizer = get_record_scorer(snapshot.trained_model).text_quantizer
        rows = snapshot.select_rows()
        text = (
            snapshot.read_feature(RECORD_FEATURE, rows)
            if len(rows)
            else quantizer.create_empty_text()
        )
        snapshot = replace(snapshot, model=restrict_frequencies(snapshot.trained_model, text))
        vocabulary = build_vocabulary(text.__getitem__, text.compute_content_hashes(), threads)
        if vocabulary.is_equal(quantizer.vocabulary):
            return snapshot
        snapshot = replace(snapshot, model=replace_vocabulary(snapshot.trained_model, vocabulary))
        if not len(rows):
            return snapshot
        [segment] = snapshot.segments
        codes = CodeStore.from_codes(_encode_stored_features(snapshot, rows, threads))
        return replace(snapshot, segments=(replace(segment, codes=codes),))


class RecordDuplicateFinder(DuplicateFinder):
    """Scores all the candidate pairs jointly and under the index's rules, as `link` does."""

    @override
    def can_score_pairs(self) -> bool:
        return self.snapshot.scorer.is_calibrated

    @override
    def find_matches(self) -> EstimatedMatches:
        return self._match_records(match_all_pairs)

    @override
    def find_matches_to_group(self) -> EstimatedMatches:
        """Return the stored groups if nothing has changed since `link`, or else form new ones."""
        if has_groups(self.snapshot) and len(self.rows) == len(self.snapshot):
            groups = read_groups(self.snapshot, self.rows)
            contradicted_rows = find_contradicted_rows(groups.numbers, self._labelled_pairs)
            if is_current(self.snapshot, groups) and not len(contradicted_rows):
                return self._add_estimate(groups.to_matches())
        return self._match_records(match_by_clustering)

    @override
    def read_constraints(self) -> Constraints:
        return read_constraints(self.snapshot, self.rows)

    @cached_property
    def _labelled_pairs(self) -> Rows:
        return self.snapshot.get_labelled_pairs(self.rows)

    def _match_records(
        self, match_pairs: Callable[[ScoredPairs, float], Matches]
    ) -> EstimatedMatches:
        snapshot, rows = self.snapshot, self.rows
        if not len(rows):
            no_pairs = np.empty((0, 2), np.int64)
            return self._add_estimate(Matches(no_pairs, np.empty(0), PairCounts(0, 0, 0, 0)))
        constraints = self.read_constraints()
        validate_labels(
            self._labelled_pairs,
            constraints,
            Rules.from_layout(snapshot.layout),
            lambda positions: snapshot.read_ids(rows[positions]),
        )
        graph = create_stored_graph(snapshot, rows, constraints, len(rows), self.threads)
        scored = graph.score_candidates()
        return self._add_estimate(match_pairs(scored, MIN_MATCH_PROBABILITY))

    def _add_estimate(self, matches: Matches) -> EstimatedMatches:
        estimate = estimate_quality(matches.counts, self._labelled_pairs)
        return EstimatedMatches(matches.pairs, matches.probabilities, estimate)


def _is_in_last_field(snapshot: Snapshot, rows: Rows, name: str) -> bool:
    """Return whether the compared text of any of `rows` has its value of column `name`.

    A column that training never saw is compared, in the last field, if it came with a record. It
    is not if `set_metadata` added it.
    """
    from fusedindex.records.normalization import normalize_column

    records = snapshot.read_feature(RECORD_FEATURE, rows)
    values = normalize_column(snapshot.read_metadata(snapshot.read_ids(rows))[name]).to_pylist()
    for value, start, stop in zip(values, records.offsets, records.offsets[1:], strict=False):
        *_, last_field, _ = records.text[start:stop].tobytes().decode().split(_FIELD_SEPARATOR)
        if value.strip() and value in last_field:
            return True
    return False


def _encode_stored_features(snapshot: Snapshot, rows: Rows, threads: int) -> Codes:
    encoder = snapshot.trained_model.encoder
    sources = {name: StoredFeatureSource(snapshot, name, rows) for name in encoder.widths}
    batch = Batch(sources, encoder.widths, False, optional_features=frozenset(sources))
    return encoder.encode_features(batch, threads=threads)

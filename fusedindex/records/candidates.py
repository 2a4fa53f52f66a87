"""The candidate pairs of one table or of two, and their scores under a linkage model."""

from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from fusedindex.encoding.model import EncodedItems
from fusedindex.matching.constraints import Constraints
from fusedindex.matching.pairs import pack_pairs
from fusedindex.records.batches import PairBatch
from fusedindex.records.blocking import find_candidates, merge_candidates
from fusedindex.records.comparison import Comparator
from fusedindex.records.distinct import DistinctRecords, get_match_labels
from fusedindex.records.mixture import NEGLIGIBLE_LOG_ODDS
from fusedindex.records.model import PairScorer
from fusedindex.records.node_reader import NodeReader
from fusedindex.records.row_store import RowStore
from fusedindex.records.scorer import RecordScorer
from fusedindex.types import Floats, Progress, Rows

REQUIRED_LOG_ODDS = 4000.0
"""A pair that a rule requires gains this. It passes any threshold, and ranks below a label."""


class CandidateGraph:
    """The distinct `records` in `store`, and the pairs of them that may match.

    labelled_pairs: (n, 3) int64, two rows and a match label.
    left_count: the number of rows of the left table, or 0 if there is one table.
    comparator: that of the model to apply, or None if one is to be fitted.
    constraints: those of the rows. Every candidate is compatible, and has an ungrouped record.
    """

    def __init__(
        self,
        store: RowStore[EncodedItems],
        scorer: RecordScorer,
        labelled_pairs: Rows,
        left_count: int = 0,
        progress: Progress | None = None,
        comparator: Comparator | None = None,
        constraints: Constraints | None = None,
    ) -> None:
        self.quantizer = scorer.text_quantizer
        self.labelled_pairs = labelled_pairs
        self._codes = store.select(attrgetter("codes"))
        self._progress = progress
        record_format = scorer.record_format
        if comparator:
            record_format = record_format._replace(
                profile=comparator.profile, placeholder_keys=comparator.placeholder_keys
            )
        self.reader = NodeReader.from_store(
            store, record_format, labelled_pairs, left_count, constraints
        )
        self.records = self.reader.records

    def find_pairs(self) -> Rows:
        """Return the sorted (n, 2) candidate pairs of nodes, and the labelled ones."""
        keys = find_candidates(self.reader, self._codes, self._progress)
        keys.append(pack_pairs(self.records.nodes[self.labelled_pairs[:, :2]]))
        return merge_candidates(self.records, keys)

    def score_pairs(self, scorer: PairScorer, pairs: Rows, labelled_pairs: Rows) -> ScoredPairs:
        """Return those of the candidate `pairs` that are not negligible, scored by `scorer`.

        labelled_pairs: those of the graph, and any candidates that were labelled since.
        """
        node_labels = self.records.to_node_labels(labelled_pairs)
        score_batch = partial(_score_batch, scorer, node_labels)
        pair_chunks, score_chunks = zip(
            *self.reader.map_pairs(score_batch, pairs, self._progress), strict=True
        )
        pairs, scores = np.vstack(pair_chunks), np.hstack(score_chunks)

        match_labels = get_match_labels(pairs, node_labels)
        correction = scorer.model.correction
        log_odds = scores[1]
        is_required = self.records.constraints.is_required(pairs)
        if correction is not None:
            known_labels = np.where(is_required & np.isnan(match_labels), 1, match_labels)
            endpoints = self.records.to_endpoints(pairs)
            log_odds = correction.predict_pair_log_odds(endpoints, scores, known_labels)
        log_odds[is_required] += REQUIRED_LOG_ODDS
        log_odds = np.where(
            np.isnan(match_labels), log_odds, np.where(match_labels, np.inf, -np.inf)
        )
        return ScoredPairs(self.reader, scorer, labelled_pairs, pairs, log_odds)


def _score_batch(scorer: PairScorer, node_labels: Rows, batch: PairBatch) -> tuple[Rows, Floats]:
    """Return the pairs of `batch` that are labelled or not negligible, and their scores."""
    assessment = scorer.assess_pairs(batch)
    is_labelled = np.isfinite(get_match_labels(batch.pairs, node_labels))
    is_kept = (assessment.class_log_odds.max(axis=0) > NEGLIGIBLE_LOG_ODDS) | is_labelled
    return batch.pairs[is_kept], scorer.compute_scores(batch, assessment)[:, is_kept]


class ScoredPairs(NamedTuple):
    """The candidate pairs of a graph that are not negligible.

    labelled_pairs: (n, 3) int64, two rows and a match label.
    pairs: (pair_count, 2) sorted nodes.
    log_odds: (pair_count,), of a match. They are infinite where there is a label.
    """

    reader: NodeReader
    scorer: PairScorer
    labelled_pairs: Rows
    pairs: Rows
    log_odds: Floats

    @property
    def records(self) -> DistinctRecords:
        return self.reader.records

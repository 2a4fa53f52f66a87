"""What the scores that a fused search adds up have in common: names, queries and reference rows."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from fusedindex.items.queries import RowScanner, find_nearest_rows, find_neighbor_rows
from fusedindex.items.reranking import slice_values
from fusedindex.items.snapshot import Snapshot
from fusedindex.matching.scorer import QueryValues
from fusedindex.types import Codes, Distances, Floats, Rows

MIN_MATCH_LOG_ODDS = -5.0  # below it, relevance alone orders the candidates

# The keys of `FusionWeights.signals`.
CODE_SIGNAL = "code"
MATCH_SIGNAL = "match"
OUTLIER_SIGNAL = "outliers"
EQUAL_QUERY_SIGNAL = "equal_queries"
# By signal, the power of a logged query's similarity by which its labels count.
CLICK_EXPONENTS = {
    "all_queries": 0,
    "related_queries": 2,
    "similar_queries": 4,
    EQUAL_QUERY_SIGNAL: 16,
}

_REFERENCE_ROW_COUNT = 256  # whose scores give a query's mean and spread


class Queries(NamedTuple):
    """Encoded queries.

    rows: those of queries that are stored items, each of which is no hit of its own.
    log_rows: those in the query log of queries that are in it, each of which ignores its labels.
    """

    codes: Codes
    values: QueryValues
    rows: Rows | None = None
    log_rows: Rows | None = None

    def slice_rows(self, span: slice) -> Queries:
        if span.start == 0 and span.stop >= len(self.codes):
            return self
        return self.take_rows(span)

    def take_rows(self, positions: Rows | slice) -> Queries:
        return Queries(
            self.codes[positions],
            slice_values(self.values, positions),
            None if self.rows is None else self.rows[positions],
            None if self.log_rows is None else self.log_rows[positions],
        )

    def scan_codes(
        self, scanner: RowScanner, codes: Codes, count: int, recall: float | None
    ) -> tuple[Distances, Rows]:
        """Return the `count` nearest items to `codes`, which has one for each query."""
        if self.rows is None:
            return find_nearest_rows(scanner, codes, count, recall)
        return find_neighbor_rows(scanner, codes, self.rows, count, recall)


class FeatureSignal(ABC):
    """The similarity by one feature, for a block of queries."""

    @abstractmethod
    def score_rows(self, rows: Rows) -> Floats:
        """Return the scores of `(n_queries, n)` `rows`, NaN where either side lacks the signal."""

    @abstractmethod
    def find_rows(self, count: int) -> Rows:
        """Return `(n_queries, at most count)` candidates in the scope, among them any `NO_ROW`."""


def compute_distances(snapshot: Snapshot, query_codes: Codes, rows: Rows) -> Distances:
    """Return the Hamming distance from each of `query_codes` to its `(n_queries, n)` `rows`."""
    codes = snapshot.read_codes(np.maximum(rows, 0).ravel())
    differences = codes.reshape(*rows.shape, codes.shape[1]) ^ query_codes[:, None]
    return np.asarray(np.bitwise_count(differences).sum(axis=2, dtype=np.int32))


def get_reference_rows(snapshot: Snapshot) -> Rows:
    """Return a fixed sample of the live rows, which does not depend on their segments."""

    def sample_rows() -> Rows:
        rows = snapshot.select_rows()
        if len(rows) <= _REFERENCE_ROW_COUNT:
            return rows
        # Multiples of the golden ratio are spread evenly, and in step with no period of the data.
        fractions = np.arange(_REFERENCE_ROW_COUNT) * (5**0.5 - 1) / 2 % 1
        return np.asarray(rows[np.sort((fractions * len(rows)).astype(np.int64))])

    return snapshot.get_cached("reference rows", sample_rows)

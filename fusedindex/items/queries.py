"""k-nearest-neighbour and radius queries: a scanner finds rows, which become `Hits` here.

`queries` and `codes` are uint8 (n_queries, n_bits // 8). `recall` is None for an exact search.
"""

from itertools import pairwise
from typing import Protocol

import numpy as np

from fusedindex.errors import LimitError
from fusedindex.items.results import Hits
from fusedindex.items.snapshot import Snapshot
from fusedindex.limits import MAX_HITS
from fusedindex.types import Array, Codes, Distances, Rows


class RowScanner(Protocol):
    """A local `Scanner`, or one that distributes the scan over a cluster."""

    @property
    def count(self) -> int: ...

    def search_nearest(
        self, queries: Codes, k: int, recall: float | None
    ) -> tuple[Distances, Rows]: ...

    def search_radius(self, queries: Codes, radius: int) -> tuple[Rows, Distances, Rows]: ...


def validate_hit_count(n_queries: int, k: int) -> None:
    """Raise `LimitError` if `k` hits for each of `n_queries` exceed `MAX_HITS`."""
    if n_queries * k > MAX_HITS:
        raise LimitError(
            f"{k:,} hits for each of {n_queries:,} queries exceed the limit of {MAX_HITS:,} "
            "in one result: search in smaller batches, or lower k"
        )


def find_nearest_rows(
    scanner: RowScanner, queries: Codes, k: int, recall: float | None
) -> tuple[Distances, Rows]:
    """Return distances and rows, both (n_queries, k). `k` is capped at the number of items."""
    k = min(k, scanner.count)
    if 0 < len(queries) * k <= MAX_HITS:
        return scanner.search_nearest(queries, k, recall)
    validate_hit_count(len(queries), k)
    return np.empty((len(queries), k), np.int32), np.empty((len(queries), k), np.int64)


def find_neighbor_rows(
    scanner: RowScanner, codes: Codes, query_rows: Rows, k: int, recall: float | None
) -> tuple[Distances, Rows]:
    """Like `find_nearest_rows` for the `codes` of `query_rows`, each excluding its own row."""
    distances, rows = find_nearest_rows(scanner, codes, k + 1, recall)
    rows, distances = drop_own_rows(rows, distances, query_rows, k)
    return distances, rows


def drop_own_rows(rows: Rows, values: Array, query_rows: Rows, k: int) -> tuple[Rows, Array]:
    """Return each query's first `k` `rows` but its own in `query_rows`, and their `values`."""
    is_other = rows != query_rows[:, None]
    # The result is rectangular, so the query with the fewest hits determines its width.
    width = int(is_other.sum(axis=1).min(initial=min(k, rows.shape[1])))
    is_selected = is_other & (is_other.cumsum(axis=1) <= width)
    shape = (len(query_rows), width)
    return rows[is_selected].reshape(shape), values[is_selected].reshape(shape)


def search_within_radius(
    snapshot: Snapshot,
    scanner: RowScanner,
    queries: Codes,
    radius: int,
    query_rows: Rows | None = None,
) -> list[Hits]:
    """Return the items within `radius` of each query, excluding its own row in `query_rows`."""
    radius = min(radius, snapshot.n_bits)
    offsets, distances, rows = find_rows_within_radius(scanner, queries, radius)
    if query_rows is not None:
        self_hits = np.flatnonzero(rows == query_rows.repeat(np.diff(offsets)))
        offsets = offsets - self_hits.searchsorted(offsets)
        distances = np.delete(distances, self_hits)
        rows = np.delete(rows, self_hits)
    ids = snapshot.read_ids(rows)
    spans = pairwise(offsets.tolist())
    return [Hits(ids[start:stop], distances[start:stop]) for start, stop in spans]


def find_rows_within_radius(
    scanner: RowScanner, queries: Codes, radius: int
) -> tuple[Rows, Distances, Rows]:
    """Return offsets, distances and rows. The hits of query i are `offsets[i]:offsets[i + 1]`."""
    if len(queries) and scanner.count:
        return scanner.search_radius(queries, radius)
    return np.zeros(len(queries) + 1, np.int64), np.empty(0, np.int32), np.empty(0, np.int64)

"""Converting a caller's `queries` and `query_pairs` to a `QueryLog`, and the log to features."""

from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any

import numpy as np

from fusedindex.batch import Batch, is_sparse
from fusedindex.encoding.stored_features import StoredFeature
from fusedindex.errors import InputError
from fusedindex.features import check_features
from fusedindex.items.application import get_application
from fusedindex.items.snapshot import Snapshot
from fusedindex.items.text import convert_text_queries, get_text_extractor
from fusedindex.matching.labels import find_item_rows
from fusedindex.matching.pairs import UNSURE, parse_pairs
from fusedindex.matching.query_log import LoggedFeature, QueryLog, create_log_quantizer
from fusedindex.types import Array, Bits, Rows

type ItemFinder = Callable[[Array], Rows]
"""Returns the row of each of some item ids, and raises `InputError` for an unknown one."""


def create_item_finder(item_count: int, ids: object) -> ItemFinder:
    """Return the finder of `item_count` items, named by `ids` or, if None, by their rows."""
    return lambda values: find_item_rows(values[:, None], item_count, ids)[:, 0]


def check_queries(snapshot: Snapshot, queries: object) -> Batch:
    """Return a caller's `queries` for `snapshot`, which may lack features, or be text."""
    parsed = snapshot.parse_features(convert_text_queries(snapshot, queries))
    widths = snapshot.trained_model.encoder.widths
    return check_features(parsed.features, widths, allow_missing=True)


def validate_query_arguments(queries: object, query_pairs: object) -> None:
    if (queries is None) != (query_pairs is None):
        raise InputError("queries and query_pairs must be given together")


def parse_query_pairs(query_pairs: Any, query_count: int, find_items: ItemFinder) -> Rows:
    """Return distinct `(n, 3)` rows of a query, an item and 1 or 0. A later label replaces one."""

    def find_rows(ids: Array) -> Rows:
        return np.column_stack([_check_query_rows(ids[:, 0], query_count), find_items(ids[:, 1])])

    if isinstance(query_pairs, Iterator | Set | Sequence):
        query_pairs = [
            (*pair, True) if isinstance(pair, tuple | list) and len(pair) == 2 else pair
            for pair in query_pairs
        ]
    try:
        pairs = parse_pairs(query_pairs, find_rows)[::-1]
    except InputError as error:
        raise type(error)(f"query_pairs: {error}") from None
    pairs = pairs[np.unique(pairs[:, :2], axis=0, return_index=True)[1]]
    return np.asarray(pairs[pairs[:, 2] != UNSURE])


def _check_query_rows(values: Array, query_count: int) -> Rows:
    for index, value in enumerate(values.tolist()):
        if not str(value).isdecimal() or int(value) >= query_count:
            raise InputError(
                f"pair {index} starts with {value!r:.80}, but expected the row of one of the "
                f"{query_count:,} queries, from 0"
            )
    return values.astype(np.int64)


def build_query_log(
    snapshot: Snapshot, queries: object, query_pairs: object, find_items: ItemFinder
) -> QueryLog:
    """Return the log of those `queries` that have a pair. Its items are rows of `find_items`."""
    batch = check_queries(snapshot, queries)
    pairs = parse_query_pairs(query_pairs, len(batch), find_items)
    if not len(pairs):
        return QueryLog()
    rows, pairs[:, 0] = np.unique(pairs[:, 0], return_inverse=True)
    features = _convert_features(snapshot, batch)
    return QueryLog({name: feature.take_rows(rows) for name, feature in features.items()}, pairs)


def mark_logged_queries(snapshot: Snapshot, queries: object) -> Bits:
    """Return which of the logged queries equal one of a caller's `queries`, in their features."""
    log, batch = snapshot.query_log, check_queries(snapshot, queries)
    features = _convert_features(snapshot, batch) if len(batch) else {}
    if not features or not features.keys() <= log.features.keys():
        return np.zeros(len(log), np.bool_)

    def list_contents(logged: Sequence[LoggedFeature]) -> list[tuple[bytes, ...]]:
        return list(zip(*(feature.list_bytes() for feature in logged), strict=True))

    contents = set(list_contents(list(features.values())))
    logged_contents = list_contents([log.features[name] for name in features])
    return np.array([content in contents for content in logged_contents], np.bool_)


def _convert_features(snapshot: Snapshot, batch: Batch) -> dict[str, LoggedFeature]:
    """Return the features of `batch` as the log of `snapshot` stores them."""
    extractor = get_text_extractor(snapshot.description)
    unused_names = get_application(snapshot.description).verification_features
    chunks: dict[str, list[StoredFeature]] = {}
    quantizers = {name: feature.quantizer for name, feature in snapshot.query_log.features.items()}
    for chunk in batch.iter_chunks():
        (chunk.replace_with_zeros(extractor.feature) if extractor else chunk).read_values(
            keep_sparse=True
        )
        for name, values in chunk.sources.items():
            if extractor and name == extractor.feature:
                quantizers[name] = None
                stored = _store_strings(extractor.list_strings(values))
            elif name not in unused_names:
                quantizer = quantizers[name] = quantizers.get(name) or create_log_quantizer(
                    batch.widths[name], is_sparse(values)
                )
                stored = quantizer.quantize_values(values)
            else:
                continue
            chunks.setdefault(name, []).append(stored)
    return {
        name: LoggedFeature(StoredFeature.concatenate_chunks(parts), quantizers[name])
        for name, parts in chunks.items()
    }


def _store_strings(strings: Sequence[str]) -> StoredFeature:
    encoded = [string.encode(errors="replace") for string in strings]
    cells = np.frombuffer(b"".join(encoded), np.uint8).reshape(-1, 1)
    return StoredFeature.from_cells(cells, np.cumsum([0, *map(len, encoded)], dtype=np.int64))


def read_logged_queries(snapshot: Snapshot, log_rows: Rows) -> Batch:
    """Return the features of the logged queries at `log_rows`, in memory."""
    features = {}
    for name, feature in snapshot.query_log.features.items():
        selected = feature.take_rows(log_rows)
        quantizer = selected.quantizer
        features[name] = (
            quantizer.dequantize_values(selected.stored) if quantizer else selected.list_strings()
        )
    return check_queries(snapshot, features).fetch_all()

"""Search at a given recall in an index that ranks by the cosine of its one feature.

Each large segment is probed in its inverted file, and the other items are all scored. A segment
finds its own k hits, so each keeps its recall whatever the others hold.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fusedindex import parallel
from fusedindex.batch import FOLDED_WIDTH
from fusedindex.encoding.quantization import DenseQuantizer, import_products, product_kernel
from fusedindex.encoding.stored_features import StoredFeature, StoredRows
from fusedindex.items.paging import Ranking, rank_in_stages
from fusedindex.items.queries import drop_own_rows
from fusedindex.items.reranking import find_top_scores
from fusedindex.items.scope import SearchScope
from fusedindex.items.segment import Segment
from fusedindex.items.snapshot import Snapshot
from fusedindex.search.cosine.building import build_inverted_file
from fusedindex.search.cosine.inverted_file import InvertedFile
from fusedindex.search.cosine.probing import CosineProbe, try_load_probe
from fusedindex.search.recall import MAX_RECALL
from fusedindex.types import Bits, Floats, Rows

MIN_PROBED_ITEMS = 4096  # in a segment
MIN_SAVED_ITEMS = 20_000  # a smaller segment's inverted file is saved only if a search built it
_MIN_ALLOWED_FRACTION = 1 / 32  # of a segment: scoring fewer items is faster than a probe
_MIN_ITEMS_PER_HIT = 16  # so is scoring all the items for more hits
_MAX_CACHED_PLANS = 8
_VALUES_PER_JOB = 1 << 22  # of the items that one job scores
_SECONDS_PER_FALLBACK_VALUE = 2e-9
_ENCODING_SECONDS = 1e-4  # that `copy_queries` saves
_MAX_COPIED_VALUES = 1 << 22
_FLOAT_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))

type _Hits = tuple[Rows, Floats]  # (n_queries, k) rows and cosines, best first
type _SegmentSearch = Callable[[Floats, int], _Hits]  # takes queries and a thread count

# Of segments that are not saved yet, or were saved without one.
_inverted_file_cache: WeakKeyDictionary[StoredFeature, InvertedFile] = WeakKeyDictionary()


class CosineFeature(NamedTuple):
    """The one feature of an index whose scores are its cosines."""

    name: str
    quantizer: DenseQuantizer

    def get_inverted_file(self, segment: Segment, threads: int) -> InvertedFile:
        """Return the inverted file of `segment`, which is built at its first use."""
        stored = segment.stored_features[self.name]
        file = segment.inverted_file or _inverted_file_cache.get(stored)
        if file is None:
            file = build_inverted_file(self.quantizer, stored, threads)
            _inverted_file_cache[stored] = file
        return file


def find_cosine_feature(snapshot: Snapshot) -> CosineFeature | None:
    """Return the dense feature whose cosine is the score, unless `snapshot` has other scores."""
    if not snapshot.keeps_features or snapshot.layout.get("described"):
        return None
    scorer = snapshot.scorer
    if scorer.weights is not None or len(scorer.quantizers) > 1 or not scorer.compared_features:
        return None
    [(name, quantizer)] = scorer.quantizers.items()
    if isinstance(quantizer, DenseQuantizer) and quantizer.width <= FOLDED_WIDTH:
        return CosineFeature(name, quantizer)
    return None


def add_inverted_file(segment: Segment, feature: CosineFeature | None, threads: int) -> Segment:
    """Return `segment` with the inverted file to save with it, if it should have one."""
    if feature is None or not len(segment) or segment.inverted_file:
        return segment
    is_built = segment.stored_features[feature.name] in _inverted_file_cache
    if len(segment) < MIN_SAVED_ITEMS and not is_built:
        return segment
    return replace(segment, inverted_file=feature.get_inverted_file(segment, threads))


class _Source(NamedTuple):
    segment: Segment
    first_row: int
    allowed: Bits | None  # by row of the segment
    allowed_count: int


class CosineScanner:
    """Finds the best hits by `feature` among the items of a `scope`.

    count: the number of those items.
    """

    def __init__(self, scope: SearchScope, feature: CosineFeature) -> None:
        self.feature = feature
        self.count = scope.count
        self._threads = scope.threads
        width = feature.quantizer.width
        unlimited = np.repeat([[-np.inf], [np.inf]], width, axis=1)
        bounds = scope.snapshot.trained_model.encoder.bounds.get(feature.name, unlimited)
        self._bounds = bounds.astype(np.float64, "C")
        self._sources = []
        for segment, first_row, mask in scope.snapshot.iter_segment_masks(scope.conditions):
            if count := len(segment) if mask is None else int(np.count_nonzero(mask)):
                self._sources.append(_Source(segment, first_row, mask, count))
        self._plans: dict[tuple[int, float], list[tuple[_SegmentSearch, int]]] = {}

    def copy_queries(self, features: object) -> Floats | None:
        """Return a caller's `features` as clipped float64 (n_queries, width) values.

        The result is None unless they are a NumPy array of valid floats, of a moderate size, and
        the kernel that checks them is loaded.
        """
        if type(features) is dict and len(features) == 1:
            features = features.get(self.feature.name)
        if not (
            type(features) is np.ndarray
            and features.dtype in _FLOAT_DTYPES
            and 0 < features.ndim <= 2
            and features.shape[-1] == self._bounds.shape[1]
            and 0 < features.size <= _MAX_COPIED_VALUES
            and (product_kernel.loaded or product_kernel.try_load(0, _ENCODING_SECONDS))
        ):
            return None
        values = features.astype(np.float64, "C")
        if values.ndim == 1:
            values = values[None]
        clip_queries = import_products().clip_queries.get_gil_holding_entry(0)
        return values if clip_queries(0, values, self._bounds) else None

    def search_nearest(self, queries: Floats, k: int, recall: float) -> _Hits:
        """Return the hits of the float64 `queries`, up to `count`. Ties are in order of row."""
        plan = self._plans.get((k, recall)) or self._create_plan(k, recall)
        if len(plan) == 1 and not plan[0][1]:
            return plan[0][0](queries, self._threads)
        results = []
        for search, first_row in plan:
            rows, cosines = search(queries, self._threads)
            results.append((rows + first_row, cosines))
        return _merge_hits(results, len(queries), k)

    def _create_plan(self, k: int, recall: float) -> list[tuple[_SegmentSearch, int]]:
        """Return the search of each segment, and its first row."""
        plan = [
            (self._plan_source(source, k, recall), source.first_row) for source in self._sources
        ]
        if len(self._plans) >= _MAX_CACHED_PLANS:
            self._plans = {}
        self._plans[k, recall] = plan
        return plan

    def _plan_source(self, source: _Source, k: int, recall: float) -> _SegmentSearch:
        segment, _, allowed, allowed_count = source
        quantizer, stored = self.feature.quantizer, segment.stored_features[self.feature.name]
        min_allowed_count = max(_MIN_ALLOWED_FRACTION * len(segment), _MIN_ITEMS_PER_HIT * k)
        is_probed = len(segment) >= MIN_PROBED_ITEMS and allowed_count >= min_allowed_count
        if is_probed and recall <= MAX_RECALL and try_load_probe():
            file = self.feature.get_inverted_file(segment, self._threads)
            if ratios := file.find_probe_ratios(recall, is_masked=allowed is not None):
                return CosineProbe(file, quantizer, stored, allowed, ratios, k).search_nearest
        rows = np.arange(len(segment)) if allowed is None else np.flatnonzero(allowed)
        return partial(_search_exactly, quantizer, StoredRows.from_rows(stored, rows), k)


def get_cosine_scanner(scope: SearchScope) -> CosineScanner | None:
    """Return the scanner of `scope`, or None as `find_cosine_feature` does."""
    key = scope.conditions, scope.threads, CosineScanner
    return scope.snapshot.get_cached_by_filter(key, _create_scanner, scope)


def _create_scanner(scope: SearchScope) -> CosineScanner | None:
    feature = find_cosine_feature(scope.snapshot)
    return feature and CosineScanner(scope, feature)


def rank_by_cosine(
    scanner: CosineScanner, values: Floats, query_rows: Rows | None, k: int, recall: float
) -> _Hits:
    """Return the rows and cosines of the first `k` hits of `values`.

    query_rows: those of queries that are stored items, each of which is no hit of its own.
    """

    def rank_stage(depth: int, count: int) -> Ranking:
        depth = max(depth, count)
        if query_rows is None:
            rows, cosines = scanner.search_nearest(values, depth, recall)
        else:
            rows, cosines = scanner.search_nearest(values, depth + 1, recall)
            rows, cosines = drop_own_rows(rows, cosines, query_rows, depth)
        rows, cosines = rows[:, :count], cosines[:, :count]
        return Ranking(rows, np.empty(rows.shape, np.int32), cosines)

    ranking = rank_in_stages(rank_stage, lambda depth: depth >= scanner.count, k)
    assert ranking.scores is not None
    return ranking.rows, ranking.scores


def _search_exactly(
    quantizer: DenseQuantizer, items: StoredRows, k: int, queries: Floats, threads: int
) -> _Hits:
    """Return the best `k` of `items` by scoring them all."""
    value_count = len(queries) * len(items.rows) * quantizer.width
    product_kernel.try_load(0, value_count * _SECONDS_PER_FALLBACK_VALUE)
    chunk_size = min(_VALUES_PER_JOB // quantizer.width, len(items.rows))
    block_size = _VALUES_PER_JOB // quantizer.width // chunk_size

    def search_job(job: tuple[Floats, Rows]) -> _Hits:
        block, rows = job
        candidates = StoredRows(items.stored_feature, np.tile(rows, len(block)))
        [cosines] = quantizer.compare_candidates(block, candidates, False)
        cosines[~np.isfinite(cosines)] = 0
        order = find_top_scores(cosines, k)
        return candidates.rows.take(order), cosines.take(order)

    if len(queries) * len(items.rows) <= block_size * chunk_size:
        return search_job((queries, items.rows))
    chunks = np.split(items.rows, range(chunk_size, len(items.rows), chunk_size))
    if len(chunks) == 1:
        blocks = np.split(queries, range(block_size, len(queries), block_size))
        results = parallel.run_jobs(search_job, [(block, items.rows) for block in blocks], threads)
    else:
        results = [
            _merge_hits(
                parallel.run_jobs(search_job, [(query, rows) for rows in chunks], threads), 1, k
            )
            for query in queries[:, None]
        ]
    rows, cosines = map(np.vstack, zip(*results, strict=True))
    return rows, cosines


def _merge_hits(results: list[_Hits], query_count: int, k: int) -> _Hits:
    """Return each query's best `k` among `results`, which are in order of row."""
    if not results:
        return np.empty((query_count, 0), np.int64), np.empty((query_count, 0), np.float32)
    rows, cosines = (np.concatenate(arrays, axis=1) for arrays in zip(*results, strict=True))
    order = find_top_scores(cosines, k)
    return rows.take(order), cosines.take(order)

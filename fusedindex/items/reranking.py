"""Reranking the candidates of a Hamming search by a finer score than their distance."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from fusedindex import parallel
from fusedindex.encoding.class_decoder import ClassDecoder
from fusedindex.encoding.encoder import pack_signs
from fusedindex.encoding.stored_features import StoredRows
from fusedindex.items.application import get_application
from fusedindex.items.paging import Ranking, stack_rankings
from fusedindex.items.queries import (
    RowScanner,
    find_nearest_rows,
    find_neighbor_rows,
)
from fusedindex.items.snapshot import Snapshot
from fusedindex.limits import MAX_HITS
from fusedindex.matching.scorer import COMPETITOR_COUNT, QueryValues, Scorer
from fusedindex.parallel import limit_blas_threads
from fusedindex.types import Array, Codes, Distances, Floats, Rows

# The number of candidates in an index without stored features.
_CANDIDATES_PER_HIT = 10
_MIN_CANDIDATES = 100
_COPY_DISTANCE_FRACTION = 1 / 128  # of the bits, over which a copy's bonus falls by a factor e
_AGREEMENT_WEIGHT = 0.25  # beside the probability of one class, which few items estimate poorly

_MAX_EXHAUSTIVE_VALUES = 1 << 17
_MIN_ITEM_COST = 128  # in values

_CANDIDATES_PER_BLOCK = 1 << 20
_MAX_CHUNK_CANDIDATES = 1 << 14  # of one query
_VALUES_PER_JOB = 1 << 19  # of candidates, that one job dequantizes
_ZERO_COPY_JOB_FACTOR = 32  # a job that dequantizes nothing takes this many times more values
_MIN_PACKED_SORT_SIZE = 250  # scores of one query; `argsort` is faster for fewer
_MIN_PARTITION_RATIO = 32  # of scores to hits, from which a selection precedes the sort


class Reranker(NamedTuple):
    """Queries, and how to score their candidates.

    score_candidates: takes a slice of the queries and their `(n, candidate_count)` candidate rows.
    value_count: how many values it reads of one candidate.
    query_rows: the rows of queries that are stored items, each excluded from its own candidates.
    """

    query_codes: Codes
    score_candidates: Callable[[slice, Rows], Floats]
    candidate_count: int
    value_count: int
    query_rows: Rows | None = None


def create_neighbor_reranker(
    snapshot: Snapshot, scanner: RowScanner, query_rows: Rows, k: int
) -> Reranker:
    """Return a reranker by stored features, whose queries are the items at `query_rows`."""

    def read_queries(queries: slice) -> QueryValues:
        return read_query_values(snapshot, query_rows[queries])

    codes = snapshot.read_codes(query_rows)
    return create_feature_reranker(snapshot, scanner, codes, read_queries, k, query_rows)


def read_query_values(snapshot: Snapshot, rows: Rows) -> QueryValues:
    """Return the values by which the stored items at `rows` are scored as queries."""
    return {name: snapshot.read_feature(name, rows) for name in list_query_features(snapshot)}


def list_query_features(snapshot: Snapshot) -> tuple[str, ...]:
    """Return the names of the stored features that scoring or verification reads of a query."""
    names = snapshot.scorer.input_features
    application = get_application(snapshot.description)
    return names + application.verification_features * application.is_verifying(snapshot)


def create_feature_reranker(
    snapshot: Snapshot,
    scanner: RowScanner,
    query_codes: Codes,
    read_queries: Callable[[slice], QueryValues],
    k: int,
    query_rows: Rows | None,
) -> Reranker:
    """Return a reranker by stored features, with the candidates for `k` hits."""
    scorer = snapshot.scorer

    def score_candidates(queries: slice, rows: Rows) -> Floats:
        return _score_job(snapshot, read_queries(queries), rows)

    candidate_count = count_candidates(scorer, k, scanner.count)
    return Reranker(
        query_codes, score_candidates, candidate_count, _count_values(scorer), query_rows
    )


def count_candidates(scorer: Scorer, k: int, item_count: int) -> int:
    """Return the number of candidates for `k` hits: all the items, if their cosines cost little."""
    is_cheap = item_count * max(scorer.input_value_count, _MIN_ITEM_COST) <= _MAX_EXHAUSTIVE_VALUES
    if is_cheap and scorer.weights is None and not scorer.is_calibrated:
        return item_count
    return scorer.candidate_budget.count_candidates(k, item_count)


def score_stored_rows(snapshot: Snapshot, values: QueryValues, rows: Rows) -> Floats:
    """Return the final scores of each query in `values` and its `(n_queries, n)` `rows`."""
    job_size = _get_job_size(rows, _count_values(snapshot.scorer))
    spans = [slice(start, start + job_size) for start in range(0, len(rows), job_size)]
    return np.vstack(
        [_score_job(snapshot, slice_values(values, span), rows[span]) for span in spans]
    )


def slice_values(values: QueryValues, queries: Rows | slice) -> QueryValues:
    return {name: array[queries] for name, array in values.items()}


def _score_job(snapshot: Snapshot, values: QueryValues, rows: Rows) -> Floats:
    """Score `rows`, in chunks if their values would take much memory.

    A score of vectors depends on no other candidates than the first, which each chunk repeats.
    """
    if rows.shape[1] <= _MAX_CHUNK_CANDIDATES or snapshot.description is not None:
        return _score_chunk(snapshot, values, rows)
    competitors = rows[:, :COMPETITOR_COUNT]
    first, *others = np.array_split(rows, -(-rows.shape[1] // _MAX_CHUNK_CANDIDATES), axis=1)
    scores = [
        _score_chunk(snapshot, values, np.hstack([competitors, chunk]))[:, COMPETITOR_COUNT:]
        for chunk in others
    ]
    return np.hstack([_score_chunk(snapshot, values, first), *scores])


def _score_chunk(snapshot: Snapshot, values: QueryValues, rows: Rows) -> Floats:
    scorer = snapshot.scorer
    candidates = {
        name: select_stored_rows(snapshot, name, rows.ravel())
        for name in scorer.input_features
        if name in values
    }
    scores = scorer.score_candidates(values, candidates, rows.shape)
    return get_application(snapshot.description).verify_candidates(snapshot, values, rows, scores)


def _count_values(scorer: Scorer) -> int:
    return scorer.input_value_count // (_ZERO_COPY_JOB_FACTOR if scorer.is_zero_copy else 1)


def _get_job_size(rows: Rows, value_count: int) -> int:
    """Return the number of queries in a job that reads `value_count` values of each of `rows`."""
    return max(1, _VALUES_PER_JOB // max(rows.shape[1] * value_count, 1))


def select_stored_rows(snapshot: Snapshot, name: str, rows: Rows) -> StoredRows:
    """Return feature `name` of `rows`: without a copy if all are in the first, largest segment."""
    first_segment = snapshot.segments[0]
    if len(snapshot.segments) == 1 or rows.max() < len(first_segment):
        return StoredRows.from_rows(first_segment.stored_features[name], rows)
    distinct_rows, positions = np.unique(rows, return_inverse=True)
    return StoredRows(snapshot.read_stored_feature(name, distinct_rows), positions)


def create_projection_reranker(
    snapshot: Snapshot, scanner: RowScanner, projections: Floats, k: int
) -> Reranker:
    """Score by a query's `projections` and a candidate's bits alone."""
    step = max(1, _VALUES_PER_JOB // snapshot.n_bits)
    decoder = snapshot.trained_model.class_decoder
    compare_signs = partial(_compare_classes, decoder) if decoder else _sum_projections

    def score_candidates(queries: slice, rows: Rows) -> Floats:
        # In float64 the summation order does not affect the result: equal codes score equally.
        query_projections = projections[queries].astype(np.float64)
        scores = np.empty(rows.shape, np.float32)
        for start in range(0, rows.shape[1], step):
            chunk = rows[:, start : start + step]
            bits = np.unpackbits(snapshot.read_codes(chunk.ravel()), bitorder="little")
            signs = (2 * bits.view(np.int8) - 1).reshape(*chunk.shape, -1)
            scores[:, start : start + step] = compare_signs(query_projections, signs)
        return scores

    candidate_count = min(max(_CANDIDATES_PER_HIT * k, _MIN_CANDIDATES), scanner.count, MAX_HITS)
    return Reranker(pack_signs(projections), score_candidates, candidate_count, snapshot.n_bits)


def _sum_projections(projections: Floats, signs: Array) -> Floats:
    """Multiply (n, n_bits) `projections` by (n, n_candidates, n_bits) `signs`."""
    return np.asarray((signs @ projections[:, :, None])[..., 0])


def _compare_classes(decoder: ClassDecoder, projections: Floats, signs: Array) -> Floats:
    """As `_sum_projections`, for the probability of one class plus two bonuses."""
    query_count, candidate_count, n_bits = signs.shape
    probabilities = decoder.decode_signs(signs.reshape(-1, n_bits))
    probabilities = probabilities.reshape(query_count, candidate_count, -1)
    same_class = np.vecdot(probabilities, decoder.decode_projections(projections)[:, None])
    distances = np.count_nonzero((signs > 0) != (projections[:, None] > 0), axis=2)
    is_copy = np.exp(-distances / (_COPY_DISTANCE_FRACTION * n_bits))
    totals = np.abs(projections).sum(axis=1, keepdims=True) + 1e-30
    agreements = _sum_projections(projections, signs) / totals
    return np.asarray(same_class + _AGREEMENT_WEIGHT * agreements + is_copy)


def rank_candidates(
    scanner: RowScanner, reranker: Reranker, k: int, recall: float | None, threads: int
) -> Ranking:
    """Return the best `k` candidates of all the queries of `reranker`."""
    if len(reranker.query_codes) == 1 and reranker.query_rows is None:
        count = reranker.candidate_count
        distances, rows = find_nearest_rows(scanner, reranker.query_codes, count, recall)
        return _rank_block(reranker, 0, rows, distances, k, threads)
    return stack_rankings(list(iter_ranked_blocks(scanner, reranker, k, recall, threads)))


def iter_ranked_blocks(
    scanner: RowScanner, reranker: Reranker, k: int, recall: float | None, threads: int
) -> Iterator[Ranking]:
    """Yield the best `k` candidates of consecutive blocks of queries. Ties keep the scan order."""
    candidate_count = reranker.candidate_count
    block_size = max(1, _CANDIDATES_PER_BLOCK // max(candidate_count, 1))
    for start in range(0, max(len(reranker.query_codes), 1), block_size):
        codes = reranker.query_codes[start : start + block_size]
        if reranker.query_rows is None:
            distances, rows = find_nearest_rows(scanner, codes, candidate_count, recall)
        else:
            query_rows = reranker.query_rows[start : start + block_size]
            distances, rows = find_neighbor_rows(
                scanner, codes, query_rows, candidate_count, recall
            )
        yield _rank_block(reranker, start, rows, distances, k, threads)


def _rank_block(
    reranker: Reranker, first_query: int, rows: Rows, distances: Distances, k: int, threads: int
) -> Ranking:
    """Return the best `k` of the candidate `rows` of the queries from `first_query` on."""
    job_size = _get_job_size(rows, reranker.value_count)

    def rank_job(start: int) -> Ranking:
        job_rows = rows[start : start + job_size]
        job_distances = distances[start : start + job_size]
        queries = slice(first_query + start, first_query + start + len(job_rows))
        scores = reranker.score_candidates(queries, job_rows)
        order = find_top_scores(scores, k)
        return Ranking(job_rows.take(order), job_distances.take(order), scores.take(order))

    if not rows.size:
        no_scores = np.empty(rows[:, :k].shape, np.float32)
        return Ranking(rows[:, :k], distances[:, :k], no_scores)
    if len(rows) <= job_size:
        return rank_job(0)
    with limit_blas_threads():
        return stack_rankings(parallel.run_jobs(rank_job, range(0, len(rows), job_size), threads))


def find_top_scores(scores: Floats, k: int) -> Rows:
    """Return the flat indices of each row's `k` highest float32 `scores`, in stable order."""
    if len(scores) == 1 and scores.size < _MIN_PACKED_SORT_SIZE:
        return (-scores).argsort(kind="stable")[:, :k]
    # Integers that pack a score and its index sort many times faster.
    bits = (0 - scores).view(np.int32).astype(np.int64)
    ordered_bits = bits ^ (bits >> 31 & 0x7FFFFFFF)  # negative floats are in reverse order
    keys = ordered_bits << 32 | np.arange(scores.size).reshape(scores.shape)
    if _MIN_PARTITION_RATIO * k < keys.shape[1]:
        keys.partition(k)
        keys = keys[:, :k]
    keys.sort()
    return np.asarray(keys[:, :k] & 0xFFFFFFFF)

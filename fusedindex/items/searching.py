"""One function for each kind of search, from a caller's queries to its `Hits`.

Each encodes the queries, chooses between Hamming order (`queries`), the scorer (`reranking`) and
`fusion`, and attaches the query ids and metadata. With `recall`, the last two give way to `cosine`
or run under `deepening`. The options and `radius` are validated already.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fusedindex.batch import Batch
from fusedindex.encoding.quantization import fill_missing
from fusedindex.errors import InputError, StateError
from fusedindex.features import check_features
from fusedindex.items import queries, reranking
from fusedindex.items.cosine import get_cosine_scanner, rank_by_cosine
from fusedindex.items.deepening import rank_at_recall
from fusedindex.items.fused_candidates import count_code_candidates
from fusedindex.items.fusion import rank_fused, rank_fused_depth
from fusedindex.items.fusion_plan import FusionPlan, MatchRole, create_fusion_plan
from fusedindex.items.paging import NO_ROW, Ranking, list_depths, rank_in_stages, stack_rankings
from fusedindex.items.probabilities import compute_log_growth, explain_missing_probabilities
from fusedindex.items.queries import RowScanner
from fusedindex.items.results import Hits
from fusedindex.items.scope import SearchOptions, SearchScope
from fusedindex.items.signals import Queries, compute_distances
from fusedindex.items.snapshot import Snapshot
from fusedindex.items.text import convert_text_queries, find_single_text, get_text_extractor
from fusedindex.items.text_signal import rank_text
from fusedindex.matching.scorer import REFERENCE_K, to_probabilities
from fusedindex.types import Array, Codes, Distances, Floats, Rows

_ROW_BITS = 40
_NEIGHBOR_BLOCK_SIZE = 1 << 12  # queries, whose stored features are in memory together


def search_features(scope: SearchScope, features: object, options: SearchOptions) -> Hits:
    """Return the best items for each query in `features`."""
    if (hits := _search_vectors(scope, features, options)) is not None:
        return hits
    snapshot = scope.snapshot
    model = snapshot.trained_model

    # A single query takes a fast path if it is text, or if the kernel accepts it.
    if _should_rerank(snapshot, options):
        if (hits := _search_text(scope, features, options)) is not None:
            return hits
        if query := model.encode_single_query(features):
            return _create_hits(snapshot, rank_queries(scope, Queries(*query), options), options)
    elif (code := model.encoder.encode_single(features)) is not None:
        return search_codes(scope, code, options)

    parsed = snapshot.parse_features(convert_text_queries(snapshot, features))
    batch = check_features(parsed.features, model.encoder.widths, allow_missing=True)
    _validate_hit_count(scope, len(batch), options)
    ranking = rank_batch(scope, batch, options)
    return _create_hits(snapshot, ranking, options, parsed.get_query_ids())


def _search_text(scope: SearchScope, features: object, options: SearchOptions) -> Hits | None:
    """Return the hits of one query whose words alone rank them, with deferred distances."""
    snapshot = scope.snapshot
    extractor = snapshot.get_cached("text", lambda: get_text_extractor(snapshot.description))
    has_other_scores = options.weights or options.min_probability is not None
    if extractor is None or has_other_scores or snapshot.scorer.fusion_weights.signals:
        return None
    if (string := find_single_text(extractor, features)) is None:
        return None
    rows, scores = rank_text(scope, extractor, string, options.offset + options.k)
    rows, scores = rows[None, options.offset :], scores[None, options.offset :]

    def compute_hit_distances() -> Distances:
        features = snapshot.parse_features(convert_text_queries(snapshot, string)).features
        code = snapshot.trained_model.encoder.encode_features(features, allow_missing=True)
        return compute_distances(snapshot, code, rows)

    hits = Hits.defer_distances(snapshot.read_ids(rows), scores, compute_hit_distances)
    hits.offset = options.offset
    return _annotate_hits(snapshot, hits)


def _search_vectors(scope: SearchScope, features: object, options: SearchOptions) -> Hits | None:
    """Return the hits of valid queries in a NumPy array by their cosines alone, or else None.

    Such a search needs no codes, so the distances are deferred.
    """
    snapshot, recall = scope.snapshot, options.recall
    has_other_scores = options.weights or options.min_probability is not None
    if not recall or has_other_scores or options.rescore not in (None, True):
        return None
    if (scanner := get_cosine_scanner(scope)) is None:
        return None
    if snapshot.scorer.fusion_weights.signals or (values := scanner.copy_queries(features)) is None:
        return None
    if options.k == REFERENCE_K and not options.offset:  # the first stage alone
        rows, scores = scanner.search_nearest(values, REFERENCE_K, recall)
    else:
        _validate_hit_count(scope, len(values), options)
        rows, scores = rank_by_cosine(scanner, values, None, options.offset + options.k, recall)
        rows, scores = rows[:, options.offset :], scores[:, options.offset :]
    compute_hit_distances = partial(_compute_vector_distances, snapshot, values, rows.copy())
    hits = Hits.defer_distances(snapshot.read_ids(rows), scores, compute_hit_distances)
    hits.offset = options.offset
    return _annotate_hits(snapshot, hits)


def _compute_vector_distances(snapshot: Snapshot, values: Floats, rows: Rows) -> Distances:
    return compute_distances(snapshot, snapshot.trained_model.encoder.encode_features(values), rows)


def rank_batch(
    scope: SearchScope, batch: Batch, options: SearchOptions, positions: Rows | None = None
) -> Ranking:
    """Return the first `options.offset + options.k` hits of each query in `batch`.

    positions: if given, the ascending rows of the only queries to rank.
    """
    snapshot, threads = scope.snapshot, scope.threads
    model, should_rerank = snapshot.trained_model, _should_rerank(snapshot, options)
    blocks = []
    for chunk in batch.iter_chunks():
        if positions is not None:
            rows = positions - (chunk.first_row - batch.first_row)
            if not len(rows := rows[(rows >= 0) & (rows < len(chunk))]):
                continue
            chunk = replace(
                chunk, sources={name: values[rows] for name, values in chunk.sources.items()}
            )
        if not should_rerank:
            codes = model.encoder.encode_features(chunk, threads=threads)
            blocks.append(rank_codes(scope, Queries(codes, {}), options))
        elif snapshot.keeps_features:
            encoded = Queries(*model.encode_queries(chunk, threads))
            blocks.append(rank_queries(scope, encoded, options))
        else:
            projections = model.encoder.compute_projections(chunk, threads=threads)
            blocks.append(_rank_projections(scope, projections, options))
    return stack_rankings(blocks)


def search_codes(scope: SearchScope, codes: Codes, options: SearchOptions) -> Hits:
    """Return the nearest items to each of `codes`."""
    if options.offset:
        return _create_hits(scope.snapshot, rank_codes(scope, Queries(codes, {}), options), options)
    distances, rows = queries.find_nearest_rows(scope.scanner, codes, options.k, options.recall)
    return _annotate_hits(scope.snapshot, Hits(scope.snapshot.read_ids(rows), distances))


def search_neighbors(scope: SearchScope, query_rows: Rows, options: SearchOptions) -> Hits:
    """Return the best other items for each of the stored items at `query_rows`."""
    ranking = rank_neighbors(scope, query_rows, options)
    return _create_hits(scope.snapshot, ranking, options, scope.snapshot.read_ids(query_rows))


def rank_neighbors(scope: SearchScope, query_rows: Rows, options: SearchOptions) -> Ranking:
    """As `rank_queries` or `rank_codes`, with the stored items at `query_rows` as the queries."""
    snapshot = scope.snapshot
    if not _should_rerank(snapshot, options):
        return rank_codes(scope, Queries(snapshot.read_codes(query_rows), {}, query_rows), options)
    _validate_hit_count(scope, len(query_rows), options)
    blocks = []
    for start in range(0, max(len(query_rows), 1), _NEIGHBOR_BLOCK_SIZE):
        rows = query_rows[start : start + _NEIGHBOR_BLOCK_SIZE]
        values = reranking.read_query_values(snapshot, rows)
        blocks.append(
            rank_queries(scope, Queries(snapshot.read_codes(rows), values, rows), options)
        )
    return stack_rankings(blocks)


def rank_codes(scope: SearchScope, encoded: Queries, options: SearchOptions) -> Ranking:
    """Return the first `options.offset + options.k` hits by Hamming distance.

    An approximate scan is ranked in stages of whole pages, so its first page costs no more.
    """

    def rank_stage(_: int, count: int) -> Ranking:
        distances, rows = encoded.scan_codes(scope.scanner, encoded.codes, count, options.recall)
        return Ranking(rows, distances)

    k = options.offset + options.k
    if options.recall is None:
        return rank_stage(k, k)
    return rank_in_stages(
        lambda depth, count: rank_stage(depth, max(depth, count)).map_arrays(
            lambda array: array[:, :count]
        ),
        lambda depth: depth >= scope.scanner.count,
        k,
        first_depth=options.k,
    )


def rank_queries(scope: SearchScope, encoded: Queries, options: SearchOptions) -> Ranking:
    """Return the first `options.offset + options.k` hits by the stored features."""
    snapshot = scope.snapshot
    plan = create_fusion_plan(snapshot, encoded.values, options, are_items=encoded.rows is not None)
    reason = explain_missing_probabilities(snapshot)
    if plan and plan.match_role is not MatchRole.FIRST:
        reason = reason or "these hits are ranked by relevance, not as matches"
    if reason and options.min_probability is not None:
        raise StateError(f"min_probability needs probabilities, but {reason}")
    k, recall = options.offset + options.k, options.recall
    if recall and not plan and (scanner := get_cosine_scanner(scope)):
        values, _ = fill_missing(encoded.values[scanner.feature.name])
        rows, scores = rank_by_cosine(scanner, values, encoded.rows, k, recall)
        return Ranking(rows, compute_distances(snapshot, encoded.codes, rows), scores)

    if recall and _can_deepen(scope, encoded):
        ranking = _rank_by_deepening(scope, encoded, plan, options, is_calibrated=not reason)
    elif plan:
        ranking = rank_fused(scope, encoded, plan, options)
    else:
        create_reranker = partial(_create_feature_reranker, scope, encoded)
        ranking = _rerank_in_stages(scope, create_reranker, options, is_calibrated=not reason)
    return ranking._replace(log_odds=None) if reason else ranking


def _can_deepen(scope: SearchScope, encoded: Queries) -> bool:
    """Return whether there are hits whose scores do not depend on how many candidates there are."""
    return scope.snapshot.description is None and scope.count > 0 and len(encoded.codes) > 0


def _rank_by_deepening(
    scope: SearchScope,
    encoded: Queries,
    plan: FusionPlan | None,
    options: SearchOptions,
    is_calibrated: bool,
) -> Ranking:
    """As `rank_queries`, at `options.recall` against scoring every item."""
    exact_options = options._replace(offset=0, recall=None)

    def rank_depth(block: Queries, depth: int, count: int) -> Ranking:
        if plan:
            return rank_fused_depth(scope, block, plan, exact_options._replace(k=depth), count)
        reranker = _create_feature_reranker(scope, block, depth)
        ranking = reranking.rank_candidates(scope.scanner, reranker, count, None, scope.threads)
        return _apply_calibration(scope.snapshot, ranking, options) if is_calibrated else ranking

    def is_last_stage(depth: int) -> bool:
        return count_code_candidates(scope, depth) >= scope.count

    assert options.recall is not None
    k = min(options.offset + options.k, scope.count)
    return rank_at_recall(rank_depth, is_last_stage, encoded, k, options.recall)


def _create_feature_reranker(
    scope: SearchScope, encoded: Queries, depth: int
) -> reranking.Reranker:
    read_queries = partial(reranking.slice_values, encoded.values)
    return reranking.create_feature_reranker(
        scope.snapshot, scope.scanner, encoded.codes, read_queries, depth, encoded.rows
    )


def _apply_calibration(snapshot: Snapshot, ranking: Ranking, options: SearchOptions) -> Ranking:
    """Return `ranking` with true log-odds, and without the hits below `options.min_probability`."""
    rows, distances, scores, _ = ranking
    assert scores is not None
    scores = scores - compute_log_growth(snapshot)
    if options.min_probability is not None:
        rows = np.where(to_probabilities(scores) >= options.min_probability, rows, NO_ROW)
    return Ranking(rows, distances, scores, scores)


def _rank_projections(scope: SearchScope, projections: Array, options: SearchOptions) -> Ranking:
    create_reranker = partial(
        reranking.create_projection_reranker, scope.snapshot, scope.scanner, projections
    )
    return _rerank_in_stages(scope, create_reranker, options, is_calibrated=False)


def _rerank_in_stages(
    scope: SearchScope,
    create_reranker: Callable[[int], reranking.Reranker],
    options: SearchOptions,
    is_calibrated: bool,
) -> Ranking:
    """create_reranker: takes the number of hits whose candidates to score."""
    scanner = scope.scanner

    def rank_stage(depth: int, count: int) -> Ranking:
        reranker = create_reranker(depth)
        return apply_calibration(
            reranking.rank_candidates(scanner, reranker, count, options.recall, scope.threads)
        )

    def apply_calibration(ranking: Ranking) -> Ranking:
        return _apply_calibration(scope.snapshot, ranking, options) if is_calibrated else ranking

    def rank_scored_stage(candidates: Ranking, depth: int, count: int) -> Ranking:
        return apply_calibration(_rank_nearest(candidates, count_candidates(depth), count))

    def count_candidates(depth: int) -> int:
        return create_reranker(depth).candidate_count

    def is_last_stage(depth: int) -> bool:
        return count_candidates(depth) >= scanner.count

    k = options.offset + options.k
    # A score of vectors depends on no other candidates than the nearest, which every stage has, and
    # an exact scan for fewer gives the first. So the last stage has all that the others need.
    snapshot = scope.snapshot
    has_independent_scores = (
        not snapshot.keeps_features
        or snapshot.scorer.weights is None
        or snapshot.description is None
    )
    if k <= REFERENCE_K or options.recall or not has_independent_scores:
        return rank_in_stages(rank_stage, is_last_stage, k)
    last = create_reranker(list_depths(is_last_stage, k)[-1])
    blocks = reranking.iter_ranked_blocks(scanner, last, last.candidate_count, None, scope.threads)
    return stack_rankings(
        [rank_in_stages(partial(rank_scored_stage, block), is_last_stage, k) for block in blocks]
    )


def _rank_nearest(candidates: Ranking, nearest_count: int, count: int) -> Ranking:
    """Return the best `count` of the ranked `candidates` among a scan's first `nearest_count`."""
    if nearest_count >= candidates.rows.shape[1]:
        return candidates.map_arrays(lambda array: array[:, :count].copy())
    keys = candidates.distances.astype(np.int64) << _ROW_BITS | candidates.rows
    max_keys = np.partition(keys, nearest_count - 1, axis=1)[:, nearest_count - 1, None]
    indices = np.flatnonzero(keys <= max_keys).reshape(len(keys), nearest_count)[:, :count]
    return candidates.map_arrays(lambda array: array.take(indices))


def search_features_radius(
    snapshot: Snapshot, scanner: RowScanner, features: object, radius: int, threads: int
) -> list[Hits]:
    """Return the items within `radius` bits of each query in `features`."""
    parsed = snapshot.parse_features(convert_text_queries(snapshot, features))
    encoder = snapshot.trained_model.encoder
    codes = encoder.encode_features(parsed.features, allow_missing=True, threads=threads)
    results = queries.search_within_radius(snapshot, scanner, codes, radius)
    return _annotate_results(snapshot, results, parsed.get_query_ids())


def search_codes_radius(
    snapshot: Snapshot, scanner: RowScanner, codes: Codes, radius: int
) -> list[Hits]:
    """Return the items within `radius` bits of each of `codes`."""
    results = queries.search_within_radius(snapshot, scanner, codes, radius)
    return _annotate_results(snapshot, results)


def search_neighbors_radius(
    snapshot: Snapshot, scanner: RowScanner, query_rows: Rows, radius: int
) -> list[Hits]:
    """Return the other items within `radius` bits of each of the stored items at `query_rows`."""
    codes = snapshot.read_codes(query_rows)
    results = queries.search_within_radius(snapshot, scanner, codes, radius, query_rows)
    return _annotate_results(snapshot, results, snapshot.read_ids(query_rows))


def _should_rerank(snapshot: Snapshot, options: SearchOptions) -> bool:
    """Return `options.rescore`, which defaults to whether `snapshot` keeps features."""
    if options.weights is not None or options.min_probability is not None:
        name = "min_probability" if options.weights is None else "weights"
        if not snapshot.keeps_features:
            raise StateError(f"{name} needs an index with keep_features=True")
        if options.rescore is not None and not options.rescore:
            raise InputError(f"{name} applies to scores, so it cannot go with rescore=False")
        compared_names = snapshot.scorer.compared_features
        for unknown_name in set(options.weights or ()).difference(compared_names):
            raise InputError(
                f"weights names the feature {unknown_name!r:.80}, "
                f"but the index compares {', '.join(map(repr, compared_names))}"
            )
    return snapshot.keeps_features if options.rescore is None else options.rescore


def _validate_hit_count(scope: SearchScope, query_count: int, options: SearchOptions) -> None:
    if query_count > 1:
        queries.validate_hit_count(query_count, min(options.offset + options.k, scope.count))


def _create_hits(
    snapshot: Snapshot, ranking: Ranking, options: SearchOptions, query_ids: Any = None
) -> Hits:
    """Return the hits of `ranking` from `options.offset` on."""
    if options.offset:
        ranking = ranking.map_arrays(lambda array: array[:, options.offset :])
    rows, distances, scores, log_odds = ranking
    probabilities = None if log_odds is None else to_probabilities(log_odds)
    if not rows.size or rows[:, -1].min() != NO_ROW:
        hits = Hits(snapshot.read_ids(rows), distances, scores, probabilities)
    else:
        is_hit = rows != NO_ROW
        ids = snapshot.read_ids(rows[is_hit])
        others = (distances, scores, probabilities)
        hits = Hits.from_ragged(
            is_hit.sum(axis=1), ids, *(None if array is None else array[is_hit] for array in others)
        )
    hits.offset = options.offset
    return _annotate_hits(snapshot, hits, query_ids)


def _annotate_hits(snapshot: Snapshot, hits: Hits, query_ids: Any = None) -> Hits:
    """Give `hits` the `query_ids` and the access to metadata that their table needs."""
    hits.queries = query_ids
    hits.read_metadata = snapshot.read_metadata if snapshot.public_column_types else None
    return hits


def _annotate_results(snapshot: Snapshot, results: list[Hits], query_ids: Any = None) -> list[Hits]:
    """As `_annotate_hits`, for one `Hits` per query."""
    ids = range(len(results)) if query_ids is None else query_ids
    return [_annotate_hits(snapshot, hits, ids[row : row + 1]) for row, hits in enumerate(results)]

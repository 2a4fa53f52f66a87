"""Learning from the logged queries: the code if that helps, and then the weights of the scores.

An item without a label is unknown. So the weights maximize the share that a query's matches have
of a softmax over its candidates, which orders them, and states no probability.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from fusedindex.batch import FOLDED_WIDTH, Batch
from fusedindex.errors import InputError
from fusedindex.items.clicks import find_labelled_rows
from fusedindex.items.fusion import FusedBlock, split_queries
from fusedindex.items.fusion_plan import FusionPlan, MatchRole
from fusedindex.items.paging import NO_ROW
from fusedindex.items.scope import SearchOptions, SearchScope
from fusedindex.items.searching import rank_codes
from fusedindex.items.signals import (
    CODE_SIGNAL,
    EQUAL_QUERY_SIGNAL,
    MATCH_SIGNAL,
    OUTLIER_SIGNAL,
    Queries,
)
from fusedindex.items.snapshot import Snapshot
from fusedindex.items.text import get_text_extractor
from fusedindex.matching.fusion import FusionWeights
from fusedindex.matching.label_conversion import restore_supervision
from fusedindex.matching.pairs import MATCH
from fusedindex.matching.query_conversion import read_logged_queries
from fusedindex.matching.scorer import REFERENCE_K
from fusedindex.metrics import MatchTable, compute_ndcg
from fusedindex.training.holdout import HOLDOUT_FRACTION, MIN_HOLDOUT_QUERIES, HoldoutScores
from fusedindex.training.sampling import get_sample_size
from fusedindex.training.trainer import TrainingJob, fit_vectors
from fusedindex.types import Bits, Codes, Floats, Rows

_MAX_WEIGHT_QUERIES = 1000
_MAX_CODE_QUERIES = 10_000
_MAX_UNLABELLED_ITEMS = 5000  # that the code is fitted to, beside the labelled ones
_FOLD_COUNT = 4
_MIN_USEFUL_NDCG = 0.03  # below it, the labels say nothing about the ranking
_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])

# The prior of each weight, as its mean and standard deviation. The features' means add up to 1.
_FEATURE_DEVIATION = 0.5
_SIGNAL_PRIORS = {
    CODE_SIGNAL: (0.0, 0.3),
    MATCH_SIGNAL: (1.0, 1.0),
    OUTLIER_SIGNAL: (1.0, 0.5),
    "all_queries": (0.0, 0.5),
    "related_queries": (0.0, 3.0),
    "similar_queries": (0.0, 6.0),
    EQUAL_QUERY_SIGNAL: (10.0, 3.0),  # a repeated query finds what it found before
}
_MIN_FEATURE_WEIGHT = 1e-3
_WEIGHT_DECIMALS = 3


def learn_from_queries(
    snapshot: Snapshot,
    job: TrainingJob,
    rows: Rows,
    replace_codes: Callable[[Snapshot, Codes], Snapshot],
    previous_weights: FusionWeights | None,
) -> Snapshot:
    """Return `snapshot`, whose model is new, with what its logged queries teach.

    job, rows: its training, and the row of each item of `job.batch`.
    replace_codes: gives a snapshot new codes for `rows`.
    previous_weights: those that stay unless new ones are better.
    """
    threads, rng = job.settings.threads, np.random.default_rng(snapshot.seed)
    queries, items, labels = snapshot.query_log.pairs.T
    item_rows = find_labelled_rows(snapshot)[items]
    is_match = (labels == MATCH) & (item_rows != NO_ROW)
    matches = MatchTable(queries[is_match], item_rows[is_match])
    log_rows = rng.permutation(np.unique(queries[is_match]))

    def train_code(training_rows: Rows) -> Snapshot:
        model = fit_vectors(_create_code_job(snapshot, job, rows, training_rows, rng)).model
        model = replace(model, calibration=None, scorer=snapshot.trained_model.scorer)
        codes = model.encoder.encode_features(job.batch, threads=threads)
        return replace_codes(replace(snapshot, model=model), codes)

    # The weights are fitted where the code was not trained on their queries.
    weight_snapshot, weight_rows = snapshot, log_rows[:_MAX_WEIGHT_QUERIES]
    holdout_count = min(int(HOLDOUT_FRACTION * len(log_rows)), _MAX_WEIGHT_QUERIES)
    if holdout_count >= MIN_HOLDOUT_QUERIES and _can_train_code(snapshot):
        holdout_rows = log_rows[:holdout_count]
        try:
            with warnings.catch_warnings(action="ignore"):
                trial = train_code(log_rows[holdout_count:])
        except InputError:  # the method does not take these pairs
            trial = snapshot
        scores = HoldoutScores._make(
            _score_code(SearchScope(candidate, (), threads), holdout_rows, matches)
            for candidate in (snapshot, trial)
        )
        if scores.gain > 0 and scores.is_significant:
            snapshot, weight_snapshot, weight_rows = train_code(log_rows), trial, holdout_rows
        elif not snapshot.keeps_features:
            _warn_of_no_gain("code", scores)
    elif not snapshot.keeps_features:
        warnings.warn(
            "the labelled queries are kept, but do not change the code: that takes "
            f"{MIN_HOLDOUT_QUERIES / HOLDOUT_FRACTION:.0f} with a match, in an index that is not "
            "trained for duplicates. With keep_features=True they always count",
            stacklevel=2,
            skip_file_prefixes=(_PACKAGE_DIRECTORY,),
        )
    if not snapshot.keeps_features:
        return snapshot

    weights = _select_weights(
        SearchScope(weight_snapshot, (), threads), weight_rows, matches, previous_weights
    )
    scorer = replace(snapshot.scorer, fusion_weights=weights)
    return replace(snapshot, model=replace(snapshot.trained_model, scorer=scorer))


def _warn_of_no_gain(subject: str, scores: HoldoutScores) -> None:
    warnings.warn(
        f"the labelled queries do not improve the ranking ({scores.format_means()}), so the index "
        f"keeps its old {subject}. They are stored for later retraining",
        stacklevel=2,
        skip_file_prefixes=(_PACKAGE_DIRECTORY,),
    )


# The code


def _can_train_code(snapshot: Snapshot) -> bool:
    """A code that finds duplicates, or that a scorer was fitted to, must stay as it is."""
    model = snapshot.trained_model
    return (
        snapshot.description is None
        and model.calibration is None
        and (model.scorer is None or model.scorer.weights is None)
        and max(model.encoder.widths.values()) <= FOLDED_WIDTH
    )


def _create_code_job(
    snapshot: Snapshot, job: TrainingJob, rows: Rows, log_rows: Rows, rng: np.random.Generator
) -> TrainingJob:
    """Return a job whose items are some of `job`, followed by the queries at `log_rows`."""
    store, batch = snapshot.label_store, job.batch
    assert store is not None
    log_rows = log_rows[: get_sample_size(batch, _MAX_CODE_QUERIES)]
    position_by_row = np.full(snapshot.row_count + 1, -1)  # the last is that of `NO_ROW`
    position_by_row[rows] = np.arange(len(rows))
    item_positions = position_by_row[find_labelled_rows(snapshot)]
    query_pairs = store.query_log.pairs[np.isin(store.query_log.pairs[:, 0], log_rows)]

    size = get_sample_size(batch, _MAX_UNLABELLED_ITEMS)
    supervised = rng.permutation(item_positions[store.mark_supervised_items()])[:size]
    clicked = item_positions[query_pairs[:, 1]]
    sample = np.setdiff1d(np.r_[supervised, clicked, rng.permutation(len(rows))[:size]], [-1])
    log_rows = np.sort(log_rows)
    parts = batch.read_rows(sample), read_logged_queries(snapshot, log_rows).read_values()
    sources = {}
    for name in batch.widths:
        values = np.vstack([part.arrays[name] for part in parts])
        masks = [part.missing_masks.get(name, np.zeros(len(part), np.bool_)) for part in parts]
        is_missing = np.broadcast_to(np.concatenate(masks)[:, None], values.shape)
        sources[name] = np.ma.masked_array(values, is_missing) if is_missing.any() else values

    # The queries follow the items of the label store, as if they were items too.
    query_indices = len(store) + log_rows.searchsorted(query_pairs[:, 0])
    pairs = np.r_[store.pairs, np.c_[query_indices, query_pairs[:, 1:]]]
    positions = np.where(np.isin(item_positions, sample), sample.searchsorted(item_positions), -1)
    positions = np.r_[positions, len(sample) + np.arange(len(log_rows))]
    item_count = len(sample) + len(log_rows)
    return TrainingJob(
        replace(job.settings, keep_features=False),
        Batch(sources, batch.widths, allow_missing=True),
        restore_supervision(replace(store, pairs=pairs), positions, item_count),
        job.layout,
        job.progress,
    )


def _score_code(scope: SearchScope, log_rows: Rows, matches: MatchTable) -> Floats:
    """Return the nDCG of the Hamming ranking of each of the logged queries at `log_rows`."""
    batch = read_logged_queries(scope.snapshot, log_rows)
    codes = scope.snapshot.trained_model.encoder.encode_features(batch, threads=scope.threads)
    rows = rank_codes(scope, Queries(codes, {}), SearchOptions(REFERENCE_K)).rows
    is_match = matches.mark_matches(log_rows, rows)
    return compute_ndcg(is_match, matches.count_matches(log_rows), REFERENCE_K)


# The weights


class _Examples(NamedTuple):
    """The candidates of some queries.

    scores: `(n_queries, n_candidates, n_weights)`.
    is_valid, is_match: `(n_queries, n_candidates)`.
    match_counts: `(n_queries,)`, which include the matches that are no candidates.
    """

    scores: Floats
    is_valid: Bits
    is_match: Bits
    match_counts: Rows

    def select_queries(self, mask: Bits) -> _Examples:
        return _Examples._make(array[mask] for array in self)

    def compute_logits(self, weights: Floats) -> Floats:
        return np.where(self.is_valid, self.scores @ weights.astype(np.float32), -np.inf)

    def compute_ndcg(self, weights: Floats) -> Floats:
        best = np.argsort(-self.compute_logits(weights), axis=1, kind="stable")[:, :REFERENCE_K]
        is_match = np.take_along_axis(self.is_match, best, 1)
        return compute_ndcg(is_match, self.match_counts, REFERENCE_K)


def _select_weights(
    scope: SearchScope, log_rows: Rows, matches: MatchTable, previous: FusionWeights | None
) -> FusionWeights:
    """Return weights that are fitted to the queries at `log_rows`, if cross-validation agrees."""
    scorer = scope.snapshot.scorer
    has_match_signal = scorer.weights is not None and scope.snapshot.description is None
    shares = scorer.fusion_weights.compute_shares()
    features = {
        name: shares.get(name, 1 / len(scorer.compared_features))
        for name in scorer.compared_features
    }
    priors = {name: prior for name, prior in _SIGNAL_PRIORS.items() if name != MATCH_SIGNAL}
    if has_match_signal:
        features, priors = dict.fromkeys(features, _MIN_FEATURE_WEIGHT), _SIGNAL_PRIORS
    default = replace(
        scorer.fusion_weights,
        features=features,
        signals={name: mean for name, (mean, _) in priors.items() if mean},
        unstructured=() if has_match_signal else scorer.fusion_weights.unstructured,
    )
    if (
        previous is None
        or not previous.signals
        or previous.features.keys() != features.keys()
        or (MATCH_SIGNAL in previous.signals) != has_match_signal
    ):
        previous = default
    names = [name for name in features if name in scope.snapshot.query_log.features]
    if len(log_rows) < MIN_HOLDOUT_QUERIES or not names:
        return previous

    def to_vector(weights: FusionWeights) -> Floats:
        signal_weights = (weights.signals.get(name, 0.0) for name in priors)
        return np.array([*(weights.features[name] for name in names), *signal_weights])

    plan = FusionPlan(
        FusionWeights(
            {name: shares.get(name, 1.0) for name in names},
            dict.fromkeys(priors, 1.0),
            tuple(name for name in default.unstructured if name in names and len(names) > 1),
        ),
        MatchRole.SIGNAL if has_match_signal else MatchRole.NONE,
        uses_code=get_text_extractor(scope.snapshot.description) is None,
    )
    examples = _collect_examples(scope, plan, log_rows, matches)
    means = to_vector(default)
    deviations = np.r_[[_FEATURE_DEVIATION] * len(names), [prior[1] for prior in priors.values()]]
    folds = np.arange(len(log_rows)) % _FOLD_COUNT
    scores = HoldoutScores(examples.compute_ndcg(to_vector(previous)), np.zeros(len(log_rows)))
    for fold in range(_FOLD_COUNT):
        fold_weights = _fit_softmax(examples.select_queries(folds != fold), means, deviations)
        scores.new[folds == fold] = examples.select_queries(folds == fold).compute_ndcg(
            fold_weights
        )
    if scores.gain <= 0 or scores.new.mean() < _MIN_USEFUL_NDCG:
        if scores.gain < 0 or scores.new.mean() < _MIN_USEFUL_NDCG:
            _warn_of_no_gain("weights", scores)
        return previous

    fitted = _fit_softmax(examples, means, deviations).round(_WEIGHT_DECIMALS).tolist()
    scale = sum(fitted[: len(names)]) / means[: len(names)].sum()
    features = {
        name: float(weight * scale) for name, weight in features.items()
    }  # some may be unlogged
    features |= dict(zip(names, fitted, strict=False))
    signals = dict(zip(priors, fitted[len(names) :], strict=True))
    return FusionWeights(
        {name: max(float(weight), _MIN_FEATURE_WEIGHT) for name, weight in features.items()},
        {name: weight for name, weight in signals.items() if weight or name in default.signals},
        default.unstructured,
    )


def _collect_examples(
    scope: SearchScope, plan: FusionPlan, log_rows: Rows, matches: MatchTable
) -> _Examples:
    """Return the candidates of the logged queries, each of which ignores its own labels."""
    snapshot = scope.snapshot
    blocks = []
    for span in split_queries(snapshot, len(log_rows)):
        batch = read_logged_queries(snapshot, log_rows[span])
        codes, values = snapshot.trained_model.encode_queries(batch, scope.threads)
        queries = Queries(codes, values, log_rows=log_rows[span])
        block = FusedBlock(scope, queries, plan, SearchOptions(REFERENCE_K))
        candidates = block.score_candidates(REFERENCE_K)
        zeros = np.zeros(candidates.rows.shape)
        signal_scores = {**candidates.signal_scores, OUTLIER_SIGNAL: candidates.outlier_scores}
        signals = (signal_scores.get(name, zeros) for name in plan.weights.signals)
        scores = np.stack([*candidates.feature_scores, *signals], -1, dtype=np.float32)
        is_match = matches.mark_matches(log_rows[span], candidates.rows) & candidates.is_valid
        blocks.append((np.nan_to_num(scores), candidates.is_valid, is_match))

    width = max(len(block[1].T) for block in blocks)

    def pad_candidates(array: Floats) -> Floats:
        return np.pad(array, [(0, 0), (0, width - array.shape[1]), (0, 0)][: array.ndim])

    scores, is_valid, is_match = (
        np.concatenate(list(map(pad_candidates, arrays))) for arrays in zip(*blocks, strict=True)
    )
    return _Examples(scores, is_valid, is_match, matches.count_matches(log_rows))


def _fit_softmax(examples: _Examples, means: Floats, deviations: Floats) -> Floats:
    """Return the most probable non-negative weights, under a Gaussian prior."""
    examples = examples.select_queries(examples.is_match.any(axis=1))
    if not len(examples.scores):
        return means
    targets = examples.is_match / examples.is_match.sum(axis=1, keepdims=True)

    def compute_loss(standardized: Floats) -> tuple[float, Floats]:
        log_shares = log_softmax(examples.compute_logits(means + deviations * standardized), axis=1)
        errors = (np.exp(log_shares) - targets).astype(np.float32)
        gradient = deviations * np.tensordot(errors, examples.scores, 2) + standardized
        loss = -log_shares[examples.is_match] @ targets[examples.is_match]
        return float(loss + standardized @ standardized / 2), gradient

    bounds = [(float(lower), None) for lower in -means / deviations]
    result = minimize(compute_loss, np.zeros(len(means)), jac=True, bounds=bounds)
    return np.asarray(np.maximum(means + deviations * result.x, 0))

"""Fitting the scorer, on the candidates that a code finds for held-out items."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from math import ceil

import numpy as np

from fusedindex import parallel
from fusedindex.batch import FOLDED_WIDTH
from fusedindex.encoding.calibration import MATCHED_SHARE_BOUNDS, MAX_CALIBRATION_ITEMS
from fusedindex.encoding.projection import Hashes, apply_transform
from fusedindex.encoding.quantization import DenseQuantizer, Quantizer, SparseQuantizer
from fusedindex.encoding.stored_features import StoredFeature, StoredRows
from fusedindex.errors import InputError
from fusedindex.hashing.sample import Sample
from fusedindex.matching.labels import Labels, Pairs, Supervision
from fusedindex.matching.scorer import (
    PROJECTIONS,
    REFERENCE_K,
    CandidateBudget,
    Scorer,
    ScorerWeights,
    to_probabilities,
)
from fusedindex.training.decoder_fitting import fit_class_decoder
from fusedindex.training.evaluator import compute_hamming_distances, to_signs
from fusedindex.training.methods import Refit
from fusedindex.training.quantizers import create_unscaled_quantizer
from fusedindex.training.sampling import sample_rows
from fusedindex.training.scorer_network import Examples, fit_class_networks, fit_network
from fusedindex.training.splits import assign_split_units, draw_seed, has_entity_groups, split_rows
from fusedindex.training.task import Task, TaskType
from fusedindex.types import Array, Bits, Distances, Floats, Rows

# The candidate budget.
CLASS_CANDIDATE_COUNT = 200
ENTITY_CANDIDATE_COUNT = 50
MIN_CANDIDATE_COUNT = 30
TARGET_RECALL = 0.987  # of the nearest items by cosine, on the sample
BUDGET_QUERY_COUNT = 400
BUDGET_SUBSAMPLE_STEP = 8
MIN_BUDGET_EXPONENT = 0.25
MAX_BUDGET_EXPONENT = 0.6

# The training examples.
MAX_FOLD_COUNT = 4
CHUNK_QUERY_COUNT = 64
UNSEEN_CLASS_FRACTION = 0.2  # held out whole, because searches may meet new classes unannounced
EXCLUDED_DISTANCE = np.iinfo(np.int32).max  # of an item that must not be a candidate
MIN_POSITIVE_QUERIES_TO_FIT = 8
MIN_POSITIVE_QUERIES_TO_CALIBRATE = 20

# Listed matches are taken to be all of them if they cover most items, or stand out from the other
# candidates as duplicates do.
MIN_COMPLETE_SHARE = 0.75
MIN_DISTINCT_MATCH_PROBABILITY = 0.5


def fit_scorer(
    quantizers: dict[str, Quantizer],
    parts: tuple[Hashes, ...],
    refit: Refit,
    sample: Sample,
    task: Task,
    rng: np.random.Generator,
    supervision: Supervision | None,
) -> Scorer:
    """Return a learned scorer or, if `sample` has too few matches, the cosine scorer.

    parts: the final code.
    refit: fits a code like `parts` to other items.
    supervision: that of all the items, of which `sample` prefers the labelled ones.
    """
    if task.task_type is not TaskType.NEIGHBOURS:
        scorer = _fit_supervised_scorer(
            quantizers, parts, refit, sample, task, rng, _may_omit_matches(supervision)
        )
        if scorer is not None:
            return scorer
    return Scorer(quantizers, tuple(sample.arrays), _estimate_candidate_budget(parts, sample, rng))


def _fit_supervised_scorer(
    quantizers: dict[str, Quantizer],
    parts: tuple[Hashes, ...],
    refit: Refit,
    sample: Sample,
    task: Task,
    rng: np.random.Generator,
    may_omit_matches: bool,
) -> Scorer | None:
    """Return None if too few queries have a match among their candidates."""
    supervision = sample.require_supervision("a scorer")
    has_entities = task.task_type is not TaskType.CLASSES and has_entity_groups(supervision)
    n_bits = sum(part.n_bits for part in parts)
    scorer = Scorer(
        quantizers | {PROJECTIONS: create_unscaled_quantizer(n_bits, 1)},
        tuple(sample.arrays),
        CandidateBudget(ENTITY_CANDIDATE_COUNT if has_entities else CLASS_CANDIDATE_COUNT),
        has_competition=has_entities and task.task_type is TaskType.GROUPS,
        class_decoder=fit_class_decoder(parts, sample),
    )
    items = sample if has_entities else task.sample  # only `sample` has the labelled non-matches
    items = items.take_rows(sample_rows(len(items), items.supervision, MAX_CALIBRATION_ITEMS, rng))
    chunks = _ExampleGenerator(scorer, refit, items, task, draw_seed(rng)).generate_examples()
    positive_count = sum(chunk.positive_query_count for chunk in chunks)
    if positive_count < MIN_POSITIVE_QUERIES_TO_FIT:
        return None
    examples = Examples.from_chunks(chunks)
    is_calibrated = (
        positive_count >= MIN_POSITIVE_QUERIES_TO_CALIBRATE
        and task.task_type is not TaskType.SPARSE_PAIRS
    )
    if scorer.class_decoder is None:
        weights = fit_network(examples, rng)
    else:
        weights, expert = fit_class_networks(examples, sample.open_set is False, rng)
        scorer = replace(scorer, known_class_expert=expert)
    has_partial_labels = (
        may_omit_matches
        and has_entities
        and _compute_match_probability(weights, examples) < MIN_DISTINCT_MATCH_PROBABILITY
    )
    return replace(
        scorer, weights=weights, is_calibrated=is_calibrated, has_partial_labels=has_partial_labels
    )


def _may_omit_matches(supervision: Supervision | None) -> bool:
    """Return whether `supervision` is like clicks: matches of some items, and no non-match."""
    return (
        isinstance(supervision, Pairs)
        and not len(supervision.non_matches)
        and len(np.unique(supervision.matches)) < MIN_COMPLETE_SHARE * len(supervision)
    )


def _compute_match_probability(weights: ScorerWeights, examples: Examples) -> float:
    """Return the mean probability of the held-out matches."""
    features = examples.comparison_features[examples.is_match]
    return float(to_probabilities(weights.compute_log_odds(features)).mean())


def _estimate_candidate_budget(
    parts: tuple[Hashes, ...], sample: Sample, rng: np.random.Generator
) -> CandidateBudget:
    """Measure how many candidates reach `TARGET_RECALL`, and how that grows with the item count."""
    query_rows = rng.permutation(len(sample))[:BUDGET_QUERY_COUNT]
    cosines = np.zeros((len(query_rows), len(sample)), np.float32)
    chunks = np.array_split(np.arange(len(sample)), len(sample) // MAX_CALIBRATION_ITEMS + 1)
    for array in sample.arrays.values():
        queries = apply_transform(array[query_rows], "unit").astype(np.float32)
        for rows in chunks:
            cosines[:, rows] += queries @ apply_transform(array[rows], "unit").astype(np.float32).T
    signs = to_signs(sample.compute_bits(parts))
    code_similarities = signs[query_rows] @ signs.T
    self_pairs = np.arange(len(query_rows)), query_rows
    cosines[self_pairs] = code_similarities[self_pairs] = -np.inf

    def count_required_candidates(step: int) -> float:
        """Return the number of candidates that is required among every `step`-th item."""
        if len(sample) // step <= MIN_CANDIDATE_COUNT:
            return MIN_CANDIDATE_COUNT
        neighbours = np.argpartition(cosines[:, ::step], -REFERENCE_K, axis=1)[:, -REFERENCE_K:]
        ranks = [
            (similarities[:, None] >= similarities[nearest]).sum(axis=0)
            for similarities, nearest in zip(code_similarities[:, ::step], neighbours, strict=True)
        ]
        return max(float(np.quantile(ranks, TARGET_RECALL)), MIN_CANDIDATE_COUNT)

    candidate_count = count_required_candidates(1)
    subsample_count = count_required_candidates(BUDGET_SUBSAMPLE_STEP)
    exponent = np.log(candidate_count / subsample_count) / np.log(BUDGET_SUBSAMPLE_STEP)
    exponent = np.clip(exponent, MIN_BUDGET_EXPONENT, MAX_BUDGET_EXPONENT)
    return CandidateBudget(round(candidate_count), len(sample), float(exponent))


class _ExampleGenerator:
    """Cross-validation that searches `sample` for held-out items, with a code refitted per fold."""

    def __init__(self, scorer: Scorer, refit: Refit, sample: Sample, task: Task, seed: int) -> None:
        assert sample.labels is not None
        self.refit = refit
        self.sample = sample
        self.labels: Labels = sample.labels
        self.task = task
        self.seed = seed

        # The sample holds wide features folded, which preserves their cosines.
        quantizers = {
            name: replace(quantizer, width=min(quantizer.width, FOLDED_WIDTH))
            if isinstance(quantizer, DenseQuantizer | SparseQuantizer)
            else quantizer
            for name, quantizer in scorer.quantizers.items()
        }
        self.scorer: Scorer = replace(scorer, quantizers=quantizers)
        self.stored_features = {
            name: quantizers[name].quantize_values(sample.arrays[name])
            for name in scorer.compared_features
        }

        self.non_matches: Rows = np.empty((0, 2), np.int64)
        if isinstance(sample.supervision, Pairs):
            self.non_matches = sample.supervision.non_matches
        self.is_labelled = self.labels.has_match.copy()
        self.is_labelled[self.non_matches] = True

        # The prior odds that a query has no match.
        reviewed_count = self.is_labelled.sum() if len(self.non_matches) else len(sample)
        matched_fraction = self.labels.has_match.sum() / reviewed_count
        unmatched_fraction = 1 - float(np.clip(matched_fraction, *MATCHED_SHARE_BOUNDS))
        self.unmatched_odds = unmatched_fraction / (1 - unmatched_fraction)

        if task.task_type is TaskType.CLASSES:
            self.units = np.arange(len(sample))
        else:
            self.units = assign_split_units(self.labels, sample.open_set)

    def generate_examples(self) -> list[Examples]:
        """Return the examples of all folds."""
        folds = parallel.run_jobs(
            self._run_fold, range(self._get_fold_count()), self.sample.threads
        )
        return [examples for fold in folds for examples in fold]

    def _get_fold_count(self) -> int:
        max_queries = self.task.max_scorer_queries
        labelled_count = max(int(self.is_labelled.sum()), 1)
        required_count = ceil(max_queries * MAX_FOLD_COUNT / labelled_count)
        if self.task.task_type is TaskType.CLASSES:
            return min(required_count, 1 if len(self.sample) > max_queries else 2)
        if self.task.task_type is TaskType.GROUPS:
            required_count += 1
        return min(required_count, MAX_FOLD_COUNT)

    def _run_fold(self, fold_index: int) -> list[Examples]:
        rng = np.random.default_rng(self.seed)
        training_rows, holdout_rows = split_rows(self.units, 1 / MAX_FOLD_COUNT, rng, fold_index)
        classes = self.labels.classes
        is_unseen = np.zeros(len(self.sample), bool)
        may_be_open = self.sample.open_set is not False
        if self.task.task_type is TaskType.CLASSES and classes is not None and may_be_open:
            unseen_count = int(UNSEEN_CLASS_FRACTION * (classes.max() + 1))
            shuffled_classes = rng.permutation(classes.max() + 1)
            unseen_classes = shuffled_classes[fold_index * unseen_count :][:unseen_count]
            is_unseen = np.isin(classes, unseen_classes)
        refitted = self._refit_code(training_rows[~is_unseen[training_rows]])
        query_rows = rng.permutation(holdout_rows[self.is_labelled[holdout_rows]])
        query_rows = query_rows[: self.task.max_scorer_queries]
        if refitted is None or not len(query_rows):
            return []
        return list(self._iter_examples(*refitted, query_rows, is_unseen))

    def _refit_code(self, training_rows: Rows) -> tuple[Scorer, Floats] | None:
        """Fit a code to `training_rows`, if possible. Return its scorer and all projections."""
        training = self.sample.take_rows(training_rows)
        if not training.is_trainable():
            return None
        try:
            parts = self.refit(training)
        except InputError:  # too few items are left for this method
            return None
        scorer = self.scorer
        if scorer.class_decoder is not None:
            scorer = replace(scorer, class_decoder=fit_class_decoder(parts, training, 0))
        projections = self.sample.compute_projections(parts)
        is_alike = (
            projections.shape[1] == scorer.projection_quantizer.width
            and scorer.comparison_feature_count == self.scorer.comparison_feature_count
        )
        return (scorer, projections) if is_alike else None

    def _iter_examples(
        self, scorer: Scorer, projections: Floats, query_rows: Rows, is_unseen: Bits
    ) -> Iterator[Examples]:
        arrays = self.sample.arrays | {PROJECTIONS: projections}
        stored = self.stored_features | {
            PROJECTIONS: self.scorer.projection_quantizer.quantize_values(projections)
        }
        signs = to_signs(projections > 0)
        for rows in np.array_split(query_rows, len(query_rows) // CHUNK_QUERY_COUNT + 1):
            queries = {name: array[rows] for name, array in arrays.items()}
            is_match = self.labels.compute_relevance(rows, np.arange(len(self.sample)))
            is_known = self._find_known_pairs(rows)
            distances = compute_hamming_distances(signs, rows)
            distances[np.arange(len(rows)), rows] = EXCLUDED_DISTANCE
            compare_candidates = partial(
                self._compare_candidates, scorer, queries, is_unseen[rows], stored, is_match
            )
            yield compare_candidates(distances, is_known, 1.0)
            if self.scorer.has_competition:  # the same queries, as if their matches were not stored
                distances[is_match] = EXCLUDED_DISTANCE
                is_known &= self.labels.has_match[rows, None]
                yield compare_candidates(distances, is_known, self.unmatched_odds)

    def _find_known_pairs(self, query_rows: Rows) -> Bits:
        """Return (n_queries, n_items): all pairs of a matched query, and labelled non-matches."""
        item_count = len(self.sample)
        is_known = np.repeat(self.labels.has_match[query_rows, None], item_count, axis=1)
        query_indices = np.full(item_count, -1)
        query_indices[query_rows] = np.arange(len(query_rows))
        left, right = np.r_[self.non_matches, self.non_matches[:, ::-1]].T
        is_query = query_indices[left] >= 0
        is_known[query_indices[left[is_query]], right[is_query]] = True
        return is_known

    def _compare_candidates(
        self,
        scorer: Scorer,
        queries: Mapping[str, Array],
        is_unseen: Bits,
        stored: Mapping[str, StoredFeature],
        is_match: Bits,
        distances: Distances,
        is_known: Bits,
        weight: float,
    ) -> Examples:
        """Return the known pairs among each query's nearest candidates, each with `weight`.

        is_unseen: (n_queries,). is_match, distances, is_known: (n_queries, n_items).
        """
        is_eligible = distances < EXCLUDED_DISTANCE
        candidate_count = min(
            self.scorer.candidate_budget.count, max(is_eligible.sum(axis=1).min(), 1)
        )
        rows: Rows = np.argsort(distances, axis=1, kind="stable")[:, :candidate_count]
        is_known = np.take_along_axis(is_known & is_eligible, rows, 1)
        is_match = np.take_along_axis(is_match, rows, 1) & is_known
        candidates = {name: StoredRows(feature, rows.ravel()) for name, feature in stored.items()}
        comparison_features = scorer.compute_comparison_features(queries, candidates, rows.shape)
        margins: Floats = np.zeros(len(rows))
        if scorer.class_decoder is not None:
            margins = scorer.class_decoder.compute_margins(queries[PROJECTIONS])
        query_indices = np.nonzero(is_known)[0]
        return Examples(
            comparison_features[is_known],
            query_shares=(is_match / np.maximum(is_match.sum(axis=1, keepdims=True), 1))[is_known],
            weights=np.full(len(query_indices), weight),
            is_unseen=is_unseen[query_indices],
            margins=margins[query_indices],
        )

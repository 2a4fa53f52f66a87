"""Fitting a model to a batch of records."""

from dataclasses import replace
from typing import override

import numpy as np

from fusedindex.encoding.model import EncodedItems, Model
from fusedindex.errors import InputError
from fusedindex.items.snapshot import Snapshot, StoredFeatureSource
from fusedindex.matching.constraints import Constraints
from fusedindex.matching.labels import Labels, Pairs, Supervision
from fusedindex.matching.pairs import split_by_label
from fusedindex.parallel import limit_blas_threads
from fusedindex.records.active_learner import ActiveLearner
from fusedindex.records.batches import RecordFormat
from fusedindex.records.blocking import compute_blocking_keys, find_word_pairs, merge_candidates
from fusedindex.records.candidates import CandidateGraph
from fusedindex.records.coding import DEFAULT_RECORD_BITS, create_initial_model
from fusedindex.records.distinct import DistinctRecords
from fusedindex.records.expectation_maximization import MixtureTrainer
from fusedindex.records.feature_source import FeatureSource, LocalFeatures, apply_vocabulary
from fusedindex.records.node_reader import NodeReader
from fusedindex.records.overlap import TextQuantizer
from fusedindex.records.row_store import LocalStore
from fusedindex.records.rules import Rules, read_constraints, validate_labels
from fusedindex.records.scorer import (
    RecordScorer,
    get_record_scorer,
    replace_vocabulary,
    restrict_frequencies,
)
from fusedindex.records.stored_groups import mark_outdated
from fusedindex.records.text import RECORD_FEATURE, build_vocabulary
from fusedindex.records.tokenizer import UNIFORM_VOCABULARY, Vocabulary, prepare_overlap_kernel
from fusedindex.training.settings import TrainingSettings
from fusedindex.training.splits import has_entity_groups
from fusedindex.training.trainer import (
    NO_LABELLED_PAIRS,
    Trainer,
    TrainingJob,
    TrainingResult,
    fit_vectors,
)
from fusedindex.types import Progress, Rows

_MIN_RECORDS_TO_LEARN_CODE = 10_000  # among fewer, any code finds the candidates
_MAX_PRELIMINARY_RECORDS = 100_000
_MAX_PRELIMINARY_PAIRS = 60_000


class RecordTrainer(Trainer):
    """Trains on one table. `link` trains on two."""

    default_n_bits = DEFAULT_RECORD_BITS

    @override
    def train_model(self, job: TrainingJob) -> TrainingResult:
        _validate_settings(job.settings)
        return _fit_table(job, _list_labelled_pairs(job.supervision), None)

    @override
    def retrain_model(
        self, job: TrainingJob, previous: Snapshot, labelled_pairs: Rows
    ) -> TrainingResult:
        _validate_settings(job.settings)
        scorer = previous.model and previous.model.scorer
        if not isinstance(scorer, RecordScorer) or not scorer.trained_model.links_two_tables:
            constraints = _read_job_constraints(job, previous, labelled_pairs)
            job = replace(job, layout=mark_outdated(job.layout))
            return _fit_table(job, labelled_pairs, constraints)
        model = previous.trained_model
        if job.batch.widths != model.encoder.widths:
            raise InputError(
                "the index was linked to another table: link both with the new feature"
            )
        features = LocalFeatures(job.batch)
        if previous.has_removals:
            model = replace_vocabulary(model, _build_vocabulary(features, job.settings))
            model = restrict_frequencies(model, features.batch.sources[RECORD_FEATURE])
        return _refit_linked_table(job, features, model, labelled_pairs)


def fit_record_encoder(
    features: FeatureSource,
    settings: TrainingSettings,
    supervision: Supervision | None,
    progress: Progress | None,
    match_pairs: Rows,
) -> Model:
    """Return a model whose scorer has no linkage model yet.

    match_pairs: (n, 2) rows of labelled or likely matches, from which the code is learned.

    With class labels or a named method, the code is learned as for any other feature.
    """
    prepare_overlap_kernel()
    vocabulary = _build_vocabulary(features, settings)
    model = create_initial_model(features, vocabulary, settings, match_pairs)
    has_classes = isinstance(supervision, Labels) and not has_entity_groups(supervision)
    if not has_classes and settings.method.name == "auto":
        return model
    assert features.batch is not None
    batch = apply_vocabulary(features.batch, vocabulary)
    job = TrainingJob(replace(settings, keep_features=False), batch, supervision, {}, progress)
    return replace(fit_vectors(job).model, calibration=None, scorer=model.scorer)


def _build_vocabulary(features: FeatureSource, settings: TrainingSettings) -> Vocabulary:
    return build_vocabulary(features.text.take_rows, features.content_hashes, settings.threads)


def find_likely_matches(
    features: FeatureSource, labelled_pairs: Rows, left_count: int, settings: TrainingSettings
) -> Rows:
    """Return (n, 2) rows: the labelled matches, and those that rare words alone reveal.

    labelled_pairs, left_count: as for `CandidateGraph`.
    """
    labelled_matches = split_by_label(labelled_pairs)[0]
    if len(features) < _MIN_RECORDS_TO_LEARN_CODE:
        return labelled_matches
    hashes = features.content_hashes
    max_rank = min(_MAX_PRELIMINARY_RECORDS, len(hashes)) - 1
    rows = np.flatnonzero(hashes <= np.partition(hashes, max_rank)[max_rank])
    sample_left_count = int(rows.searchsorted(left_count))
    if left_count and sample_left_count in (0, len(rows)):  # one table is far smaller
        return labelled_matches
    quantizer = TextQuantizer.from_vocabulary(features.description, UNIFORM_VOCABULARY)
    stored_features = {RECORD_FEATURE: features.text.take_rows(rows).to_stored()}
    sample = EncodedItems(np.empty((len(rows), 0), np.uint8), stored_features)
    records = DistinctRecords(hashes[rows], NO_LABELLED_PAIRS, sample_left_count)
    reader = NodeReader(LocalStore(sample, settings.threads), records, RecordFormat(quantizer, {}))
    pairs = merge_candidates(records, find_word_pairs(records, compute_blocking_keys(reader)))
    # Nodes are in the order of their hashes, so the first pairs are a random sample.
    pairs = pairs[:_MAX_PRELIMINARY_PAIRS]
    with limit_blas_threads():
        trainer = MixtureTrainer(reader, pairs, NO_LABELLED_PAIRS, settings.seed)
        trainer.run_round()
    is_likely = (trainer.log_odds > 0) & (trainer.pairs[:, 0] != trainer.pairs[:, 1])
    return np.vstack([labelled_matches, rows[records.rows[trainer.pairs[is_likely]]]])


def add_linkage_model(model: Model, learner: ActiveLearner) -> Model:
    """Return `model` with what `learner` has learned."""
    linkage_model, quantizer = learner.finalize_model()
    scorer = get_record_scorer(model)
    quantizers = scorer.quantizers | {RECORD_FEATURE: quantizer}
    scorer = replace(scorer, quantizers=quantizers, linkage_model=linkage_model, is_calibrated=True)
    summary = model.summary | {"columns_that_count": learner.compute_field_importances()}
    return replace(model, summary=summary, scorer=scorer)


def _validate_settings(settings: TrainingSettings) -> None:
    if not settings.keep_features:
        raise InputError("records are scored by their kept text: leave keep_features=False out")


def _read_job_constraints(
    job: TrainingJob, previous: Snapshot, labelled_pairs: Rows
) -> Constraints | None:
    """Return the constraints on the records of `job` if they are those stored in `previous`."""
    source = job.batch.sources[RECORD_FEATURE]
    if not isinstance(source, StoredFeatureSource):
        return None
    constraints, rules = read_constraints(previous, source.rows), Rules.from_layout(previous.layout)
    validate_labels(
        labelled_pairs, constraints, rules, lambda rows: previous.read_ids(source.rows[rows])
    )
    return constraints


def _fit_table(
    job: TrainingJob, labelled_pairs: Rows, constraints: Constraints | None
) -> TrainingResult:
    features, settings = LocalFeatures(job.batch), job.settings
    match_pairs = find_likely_matches(features, labelled_pairs, 0, settings)
    model = fit_record_encoder(features, settings, job.supervision, job.progress, match_pairs)
    scorer = get_record_scorer(model)
    store = features.encode_items(model, settings.threads, job.progress)
    graph = CandidateGraph(
        store, scorer, labelled_pairs, progress=job.progress, constraints=constraints
    )
    learner = ActiveLearner(graph, settings.seed)
    if isinstance(job.supervision, Labels):
        learner.add_class_labels(job.supervision)
    batch = apply_vocabulary(features.batch, scorer.text_quantizer.vocabulary)
    return TrainingResult(add_linkage_model(model, learner), job.layout, batch)


def _refit_linked_table(
    job: TrainingJob, features: LocalFeatures, model: Model, labelled_pairs: Rows
) -> TrainingResult:
    """Refit the code of `model`, and keep what it learned from two tables."""
    scorer = get_record_scorer(model)
    vocabulary = scorer.text_quantizer.vocabulary
    match_pairs = find_likely_matches(features, labelled_pairs, 0, job.settings)
    initial_model = create_initial_model(features, vocabulary, job.settings, match_pairs)
    quantizers = get_record_scorer(initial_model).quantizers | {
        RECORD_FEATURE: scorer.text_quantizer
    }
    scorer = replace(scorer, quantizers=quantizers)
    model = replace(model, encoder=initial_model.encoder, scorer=scorer)
    return TrainingResult(model, job.layout, apply_vocabulary(features.batch, vocabulary))


def _list_labelled_pairs(supervision: Supervision | None) -> Rows:
    """Return `(n, 3)`: the two rows and the label of each pair in `supervision`."""
    if not isinstance(supervision, Pairs):
        return NO_LABELLED_PAIRS
    non_matches = np.insert(supervision.non_matches, 2, 0, axis=1)
    matches = np.insert(supervision.matches, 2, 1, axis=1)
    return np.vstack([non_matches, matches])

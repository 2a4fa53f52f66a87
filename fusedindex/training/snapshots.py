"""Training an empty index, adding labels and retraining. Each returns the next snapshot."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusedindex.batch import Batch
from fusedindex.encoding.model import EncodedItems, Model
from fusedindex.encoding.quantization import DenseQuantizer, Quantizer
from fusedindex.errors import InputError, StateError
from fusedindex.extraction import get_implementation, validate_description
from fusedindex.features import Layout, ParsedFeatures, check_features, parse_features
from fusedindex.items.ids import check_ids
from fusedindex.items.mutations import fill_snapshot
from fusedindex.items.segment import Segment
from fusedindex.items.snapshot import Snapshot, StoredFeatureSource
from fusedindex.matching.fusion import FusionWeights
from fusedindex.matching.label_conversion import (
    build_store_from_labels,
    build_store_from_pairs,
    build_store_from_queries,
    build_store_from_training,
    restore_supervision,
)
from fusedindex.matching.label_store import ID_COLUMN, UNKNOWN_KEY, LabelStore
from fusedindex.matching.labels import Labels, validate_supervision
from fusedindex.matching.query_conversion import (
    build_query_log,
    create_item_finder,
    mark_logged_queries,
    validate_query_arguments,
)
from fusedindex.matching.query_log import QueryLog
from fusedindex.parallel import limit_blas_threads
from fusedindex.search.store import CodeStore
from fusedindex.training.description import deserialize_method
from fusedindex.training.feature_weighting import add_feature_weights
from fusedindex.training.holdout import explain_rejection
from fusedindex.training.methods import Method, resolve_method
from fusedindex.training.settings import TrainingSettings
from fusedindex.training.task import TaskType
from fusedindex.training.trainer import Trainer, TrainingJob
from fusedindex.types import Codes, Progress, Rows
from fusedindex.validation import check_row_alignment

_COMPARED_CODE_COUNT = 256


@dataclass(frozen=True)
class SupervisionInput:
    """A caller's arguments of these names, not yet validated. Each may be None."""

    pairs: Any
    labels: Any
    ids: Any
    queries: Any = None
    query_pairs: Any = None

    def __post_init__(self) -> None:
        validate_query_arguments(self.queries, self.query_pairs)


@dataclass(frozen=True)
class TrainingOptions:
    """method, n_bits: None leaves the choice to the snapshot, or to its application."""

    method: Method | None
    n_bits: int | None
    allow_missing: bool
    threads: int
    progress: Progress | None


def train_snapshot(
    snapshot: Snapshot,
    features: object,
    inputs: SupervisionInput,
    open_set: bool | None,
    options: TrainingOptions,
) -> Snapshot:
    """Return the empty `snapshot` with a model that was fitted to `features` and `inputs`."""
    if len(snapshot):
        raise StateError(f"the index holds {len(snapshot):,} items: retrain it, or train a new one")
    check_row_alignment(features=features, labels=inputs.labels, ids=inputs.ids)
    parsed = parse_features(features)
    batch = check_features(parsed.features, allow_missing=options.allow_missing)
    has_pairs = inputs.pairs is not None or inputs.query_pairs is not None
    ids = parsed.resolve_ids(inputs.ids) if has_pairs else inputs.ids
    trainer = _create_trainer(parsed.layout)
    n_bits = options.n_bits or trainer.default_n_bits or snapshot.n_bits
    method = options.method or deserialize_method(snapshot.method)
    keep_features = _should_keep_features(snapshot, parsed.layout)
    settings = TrainingSettings(
        method, n_bits, snapshot.seed, open_set, keep_features, options.threads
    )
    supervision = validate_supervision(
        len(batch), pairs=inputs.pairs, labels=inputs.labels, ids=ids
    )
    job = TrainingJob(settings, batch, supervision, parsed.layout, options.progress)
    model, layout, batch = trainer.train_model(job)
    model = add_feature_weights(model, batch, layout.get("described"), snapshot.seed)
    snapshot = replace(
        snapshot, n_bits=n_bits, model=model, segments=(), layout=layout, label_store=None
    )

    def build_store(item_ids: Any) -> LabelStore:
        encoder = snapshot.trained_model.encoder
        return build_store_from_training(
            supervision, query_log, item_ids, open_set, batch, encoder, options.threads
        )

    query_log = QueryLog()
    if inputs.queries is not None:
        query_log = build_query_log(
            snapshot, inputs.queries, inputs.query_pairs, create_item_finder(len(batch), ids)
        )
    if len(query_log):
        rows = np.arange(len(batch))
        filled = fill_snapshot(snapshot, batch, options.threads, options.progress)
        filled = replace(filled, label_store=build_store(rows))
        trained = _learn_from_queries(filled, replace(job, batch=batch), rows, None)
        snapshot = replace(snapshot, model=trained.model)
    return replace(
        snapshot, label_store=build_store(parsed.get_query_ids() if ids is None else ids)
    )


def add_labels(snapshot: Snapshot, inputs: SupervisionInput) -> Snapshot:
    """Return `snapshot` with `inputs` in its label store. No code changes."""
    return replace(snapshot, label_store=_extend_label_store(snapshot, inputs))


def remove_queries(snapshot: Snapshot, queries: object) -> Snapshot:
    """Return `snapshot` without the logged queries that equal `queries`, or without any."""
    log = snapshot.query_log
    if snapshot.label_store is None or not len(log):
        return snapshot
    is_kept = (
        np.zeros(len(log), np.bool_) if queries is None else ~mark_logged_queries(snapshot, queries)
    )
    if is_kept.all():
        return snapshot
    log = log.select_pairs(is_kept[log.pairs[:, 0]])
    return replace(snapshot, label_store=snapshot.label_store.replace_query_log(log))


def retrain_snapshot(
    snapshot: Snapshot, features: object, inputs: SupervisionInput, options: TrainingOptions
) -> Snapshot:
    """Return `snapshot` with a model of its label store and `inputs`, and with new codes.

    If the labels that the old model lacks make the ranking worse, they are stored but not learned.

    features: those of all the items, or None. The stored features supply the others.
    """
    if not len(snapshot):
        raise StateError("the index holds no items: train it")
    check_row_alignment(features=features, labels=inputs.labels, ids=inputs.ids)
    parsed, rows = _parse_new_features(snapshot, features, inputs.ids)
    batch = _combine_features(snapshot, parsed, rows, options.allow_missing)
    if inputs.ids is None and inputs.labels is not None:
        inputs = replace(inputs, ids=snapshot.read_ids(rows))
    previous, store = snapshot, _extend_label_store(snapshot, inputs)
    _validate_supervision_is_kept(snapshot, store)
    snapshot = replace(snapshot, label_store=store)

    def refit_trial(trial: Snapshot) -> Snapshot:
        trial_rows = trial.select_rows() if features is None else rows
        return _refit_model(trial, parsed, trial_rows, replace(options, progress=None))[0]

    reason = None
    has_same_inputs = features is None or _has_stored_codes(snapshot, batch, rows)
    if has_same_inputs and options.n_bits in (None, snapshot.n_bits):
        reason = explain_rejection(snapshot, refit_trial, features is None, options.threads)
    if reason is None:
        snapshot, job = _refit_model(snapshot, parsed, rows, options)
        store = replace(store, unlearned_items=store.unlearned_items[:0])
    else:
        warnings.warn(
            f"the new labels {reason}, so the index keeps its old model. "
            "They are stored for later retraining",
            stacklevel=3,
        )
        if not store.has_removals and inputs.queries is None:
            return snapshot
        old_labels = replace(snapshot, label_store=store.drop_supervision(store.unlearned_items))
        snapshot, job = _refit_model(old_labels, parsed, rows, options)

    # An item without an id is known by its old code, which can never occur again.
    store = store.select_items(store.keys[:, ID_COLUMN] != UNKNOWN_KEY)
    if (query_log := store.query_log.select_features(batch.widths)) is not store.query_log:
        store = store.replace_query_log(query_log)
    snapshot = replace(snapshot, label_store=replace(store, has_removals=False))
    if not len(store.query_log):
        return snapshot
    previous_weights = previous.scorer.fusion_weights if previous.keeps_features else None
    return _learn_from_queries(snapshot, job, rows, previous_weights)


def _has_stored_codes(snapshot: Snapshot, batch: Batch, rows: Rows) -> bool:
    """Return whether `batch` is what an index without stored features was given for `rows`."""
    if (
        snapshot.model is None
        or snapshot.keeps_features
        or batch.widths != snapshot.model.encoder.widths
    ):
        return False
    first_items = batch.fetch_rows(0, _COMPARED_CODE_COUNT)
    codes = snapshot.model.encoder.encode_features(first_items)
    return np.array_equal(codes, snapshot.read_codes(rows[: len(codes)]))


def _learn_from_queries(
    snapshot: Snapshot, job: TrainingJob, rows: Rows, previous_weights: FusionWeights | None
) -> Snapshot:
    from fusedindex.training.query_learning import learn_from_queries  # imports SciPy's solvers

    def replace_codes(trained: Snapshot, codes: Codes) -> Snapshot:
        names = list(trained.scorer.quantizers) if trained.keeps_features else []
        segments = _rebuild_segments(trained, EncodedItems(codes, {}), rows, names)
        return replace(trained, segments=segments)

    with limit_blas_threads():
        return learn_from_queries(snapshot, job, rows, replace_codes, previous_weights)


def _refit_model(
    snapshot: Snapshot, parsed: ParsedFeatures, rows: Rows, options: TrainingOptions
) -> tuple[Snapshot, TrainingJob]:
    """Return `snapshot` with a model of its items' labels and pairs, and the job that fitted it."""
    label_store = snapshot.label_store
    assert label_store is not None
    batch = _combine_features(snapshot, parsed, rows, options.allow_missing)
    positions = label_store.find_positions(snapshot.read_ids(rows))
    supervision = restore_supervision(label_store, positions, len(rows))
    labelled_rows = None
    if isinstance(supervision, Labels):
        labelled_rows = np.flatnonzero(np.diff(supervision.members.indptr))

    try:
        method = options.method or deserialize_method(snapshot.method)
    except StateError:
        message = "the index's own method cannot be restored, so `auto` takes over"
        warnings.warn(message, stacklevel=4)
        snapshot, method = replace(snapshot, method="auto"), resolve_method("auto")
    layout = _merge_layouts(snapshot.layout, parsed.layout)
    reused_quantizers = _find_reusable_quantizers(snapshot, batch)
    settings = TrainingSettings(
        method,
        options.n_bits or snapshot.n_bits,
        snapshot.seed,
        label_store.open_set,
        _should_keep_features(snapshot, layout),
        options.threads,
        reused_quantizers,
    )
    job = TrainingJob(settings, batch, supervision, layout, options.progress, labelled_rows)
    labelled_pairs = label_store.select_pairs(positions)
    model, layout, batch = _create_trainer(layout).retrain_model(job, snapshot, labelled_pairs)
    model = add_feature_weights(model, batch, layout.get("described"), snapshot.seed)

    reused_features = list(reused_quantizers)
    batch = _requantize_sources(batch, model, reused_features)
    encoded = model.encode_items(batch, options.threads, options.progress, reused_features)
    segments = _rebuild_segments(snapshot, encoded, rows, reused_features)
    refitted = replace(
        snapshot, n_bits=settings.n_bits, model=model, segments=segments, layout=layout
    )
    return refitted, replace(job, batch=batch)


def _create_trainer(layout: Layout) -> Trainer:
    description = layout.get("described")
    validate_description(description)
    return get_implementation(Trainer, description)()


def _should_keep_features(snapshot: Snapshot, layout: Layout) -> bool:
    """Extracted features are kept by default, and plain vectors are not."""
    return "described" in layout if snapshot.keep_features is None else snapshot.keep_features


def _extend_label_store(snapshot: Snapshot, inputs: SupervisionInput) -> LabelStore:
    check_row_alignment(labels=inputs.labels, ids=inputs.ids)
    label_store = snapshot.label_store
    if label_store is None:
        # An index of format version 1 records `open_set` only in its summary.
        is_open_set = _get_task_type(snapshot) == TaskType.GROUPS.value
        label_store = LabelStore(open_set=True if is_open_set else None)
    if inputs.labels is not None:
        rows = _get_distinct_rows(snapshot, inputs.ids)
        label_store = label_store.merge_newer(
            build_store_from_labels(snapshot, inputs.labels, rows)
        )
    if inputs.pairs is not None:
        label_store = label_store.merge_newer(build_store_from_pairs(snapshot, inputs.pairs))
    if inputs.queries is not None:
        query_log = build_query_log(
            snapshot,
            inputs.queries,
            inputs.query_pairs,
            lambda ids: snapshot.get_rows(ids.tolist()),
        )
        label_store = label_store.merge_newer(build_store_from_queries(snapshot, query_log))
    return label_store


def _get_task_type(snapshot: Snapshot) -> Any:
    """Return the name of the task on which the model was validated, or None."""
    return snapshot.model and snapshot.model.summary.get("held_out", {}).get("finding")


def _get_distinct_rows(snapshot: Snapshot, ids: object) -> Rows:
    """Return the rows of `ids`, which must not repeat, or of all the items if `ids` is None."""
    if ids is None:
        return snapshot.select_rows()
    validated_ids = check_ids(ids, snapshot.id_type)
    validated_ids.validate_unique()
    return snapshot.get_rows(validated_ids)


def _parse_new_features(
    snapshot: Snapshot, features: object, ids: Any
) -> tuple[ParsedFeatures, Rows]:
    """Return the caller's `features`, and the stored row of each of their items."""
    if features is None:
        return ParsedFeatures({}), snapshot.select_rows()
    widths = snapshot.model.encoder.widths if snapshot.model else {}
    is_unnamed = not isinstance(features, Mapping) and not hasattr(features, "columns")
    if is_unnamed and len(widths) == 1:
        features = {next(iter(widths)): features}
    parsed = parse_features(features, None, snapshot.layout)
    feature_ids = parsed.resolve_ids() if parsed.source_ids is None else parsed.source_ids
    has_all_ids = ids is not None and len(ids) == len(snapshot)
    return parsed, _get_distinct_rows(snapshot, ids if has_all_ids else feature_ids)


def _combine_features(
    snapshot: Snapshot, parsed: ParsedFeatures, rows: Rows, allow_missing: bool
) -> Batch:
    """Return all the features of `rows`: those in `parsed`, and the stored ones for the rest."""
    sources: dict[str, Any] = {}
    if not isinstance(parsed.features, Mapping) or parsed.features:
        new_batch = check_features(parsed.features, allow_missing=allow_missing)
        if len(new_batch) != len(snapshot) or len(rows) != len(snapshot):
            raise InputError(
                f"got features for {len(new_batch):,} items, but the index holds "
                f"{len(snapshot):,}: retraining needs them all"
            )
        sources = dict(new_batch.sources)
    trained_widths = snapshot.model.encoder.widths if snapshot.model else {}
    omitted_names = sorted(trained_widths.keys() - sources.keys())
    if not snapshot.keeps_features and (omitted_names or not sources):
        names = f" ({', '.join(map(repr, omitted_names))})" if omitted_names else ""
        raise StateError(f"the index keeps no features: give them{names} for all its items")
    sources |= {name: StoredFeatureSource(snapshot, name, rows) for name in omitted_names}
    widths = {name: int(sources[name].shape[1]) for name in sorted(sources)}
    return Batch(sources, widths, allow_missing, optional_features=frozenset(omitted_names))


def _validate_supervision_is_kept(snapshot: Snapshot, label_store: LabelStore) -> None:
    """Raise if `label_store` has far less supervision of stored items than the old model had."""
    positions = label_store.find_positions(snapshot.read_ids(snapshot.select_rows()))
    is_absent = positions[label_store.mark_supervised_items()] < 0
    if 2 * is_absent.sum() > len(is_absent):
        raise StateError(
            f"{is_absent.sum():,} of the {len(is_absent):,} labelled items are not in the index, "
            "so retraining would unlearn them: add them, or label as many that are stored"
        )
    was_supervised = _get_task_type(snapshot) not in (None, TaskType.NEIGHBOURS.value)
    if (
        snapshot.label_store is None
        and was_supervised
        and restore_supervision(label_store, positions, len(snapshot)) is None
    ):
        raise StateError("the index was saved without its pairs or labels: give them again")


def _merge_layouts(saved: Layout, new: Layout) -> Layout:
    """Return the union, in which `saved` takes precedence except for a feature's `columns`."""
    columns = {**saved.get("columns", {}), **new.get("columns", {})}
    return {**new, **saved, **({"columns": columns} if columns else {})}


def _find_reusable_quantizers(snapshot: Snapshot, batch: Batch) -> dict[str, Quantizer]:
    """Return the quantizers of the stored features in `batch` that need no new quantization.

    Quantizing again adds rounding error, so it is done only where the quantizer has column
    statistics that may include a removed item.
    """

    def is_stale(quantizer: Quantizer) -> bool:
        if not isinstance(quantizer, DenseQuantizer):
            return False
        return len(quantizer.centre) == quantizer.width and snapshot.has_removals

    return {
        name: snapshot.scorer.quantizers[name]
        for name, source in batch.sources.items()
        if isinstance(source, StoredFeatureSource)
        and not is_stale(snapshot.scorer.quantizers[name])
    }


def _requantize_sources(batch: Batch, model: Model, reused_features: list[str]) -> Batch:
    """Return `batch` with its stored features as `model` will store them.

    A code must be that of the values that the index then holds, not of those that it held.
    """
    if model.scorer is None:
        return batch
    requantized = {
        name: replace(source, new_quantizer=model.scorer.quantizers[name])
        for name, source in batch.sources.items()
        if isinstance(source, StoredFeatureSource) and name not in reused_features
    }
    return replace(batch, sources=batch.sources | requantized)


def _rebuild_segments(
    snapshot: Snapshot, encoded: EncodedItems, rows: Rows, reused_features: list[str]
) -> tuple[Segment, ...]:
    """Return the segments with `encoded` at `rows`. `reused_features` stay memory-mapped."""
    positions = np.zeros(snapshot.row_count, np.int64)  # a removed row is never read
    positions[rows] = np.arange(len(rows))
    segments = []
    start = 0
    for segment in snapshot.segments:
        segment_positions = positions[start : start + len(segment)]
        start += len(segment)
        stored_features = {}
        if len(segment):
            has_all_items = np.array_equal(segment_positions, np.arange(len(rows)))
            for name, feature in encoded.stored_features.items():
                stored_features[name] = (
                    feature if has_all_items else feature.take_rows(segment_positions)
                )
            stored_features |= {name: segment.stored_features[name] for name in reused_features}
        codes = CodeStore.from_codes(encoded.codes[segment_positions])
        is_same_text = all(
            stored_features.get(name) is stored
            for name, stored in segment.stored_features.items()
            if stored.offsets is not None
        )
        postings = segment.postings if is_same_text else None
        is_same_features = stored_features == segment.stored_features  # by identity
        inverted_file = segment.inverted_file if is_same_features else None
        segments.append(
            replace(
                segment,
                codes=codes,
                stored_features=stored_features,
                postings=postings,
                inverted_file=inverted_file,
            )
        )
    return tuple(segments)

"""Opening an index whose records have a description of version 1, by fitting a new model.

Of the old model, only the quantizers are used: they decode the stored features.
"""

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Never, Self, override

import numpy as np

from fusedindex.batch import Batch
from fusedindex.encoding.quantization import Quantizer
from fusedindex.encoding.serialization import (
    ArrayReader,
    Spec,
    deserialize_quantizer,
    require_valid,
)
from fusedindex.encoding.stored_features import StoredFeature
from fusedindex.errors import CorruptIndexError, InputError, LimitError
from fusedindex.extraction import Description, get_implementation
from fusedindex.items.application import Application
from fusedindex.items.snapshot import Snapshot
from fusedindex.matching.label_store import ID_COLUMN, UNKNOWN_KEY, LabelStore
from fusedindex.matching.scorer import Scorer
from fusedindex.records.renormalization import renormalize_records
from fusedindex.records.text import DESCRIPTION_VERSION, RECORD_FEATURE, SKETCH_WIDTH, RecordText
from fusedindex.records.tokenizer import END_OF_FIELD, MAX_FIELDS, SPACE
from fusedindex.training.methods import resolve_method
from fusedindex.training.settings import TrainingSettings
from fusedindex.training.snapshots import SupervisionInput, TrainingOptions, retrain_snapshot
from fusedindex.training.trainer import Trainer, TrainingJob


@dataclass(frozen=True, eq=False)
class _TextDecoder:
    """A `Quantizer` that only decodes stored text, as records of the current `description`."""

    description: Description
    width: int = SKETCH_WIDTH
    cell_bytes = 1
    comparison_feature_count = 0

    def dequantize_values(self, stored: StoredFeature) -> RecordText:
        return RecordText.from_stored(stored, self.description)

    def _reject_call(self, *_: Any) -> Never:
        """Only an index that was not migrated gets here, since its layout has another version."""
        raise CorruptIndexError("the index's layout and its scorer describe different records")

    quantize_values = create_missing_items = compare_candidates = _reject_call


class Version1Scorer(Scorer):
    """The quantizers of an old scorer, without its vocabulary, word weights or linkage models."""

    @staticmethod
    @override
    def _deserialize_quantizer(spec: Spec, reader: ArrayReader, width: int) -> Quantizer:
        if "description" not in spec:
            return deserialize_quantizer(spec, reader, width)
        description = spec["description"]
        require_valid(0 <= description["main"] < len(description["fields"]) <= MAX_FIELDS, "field")
        return _TextDecoder({**description, "version": DESCRIPTION_VERSION})

    @override
    def _with_application_models(self, specs: list[Spec], reader: ArrayReader) -> Self:
        return self


class Version1Application(Application):
    @override
    def migrate_snapshot(self, snapshot: Snapshot, threads: int) -> Snapshot:
        decoder = (
            snapshot.scorer.quantizers.get(RECORD_FEATURE) if snapshot.keeps_features else None
        )
        if not isinstance(decoder, _TextDecoder):
            raise CorruptIndexError("the index's layout and its scorer describe different records")
        snapshot = replace(snapshot, layout={**snapshot.layout, "described": decoder.description})
        migrated = (_refit_model if len(snapshot) else _reset_model)(snapshot, threads)

        label_store = snapshot.label_store
        if label_store is not None:
            # An item without an id is known by its old code, which can never occur again.
            label_store = label_store.select_items(label_store.keys[:, ID_COLUMN] != UNKNOWN_KEY)
        return replace(migrated, method=snapshot.method, label_store=label_store)


def _refit_model(snapshot: Snapshot, threads: int) -> Snapshot:
    """Return `snapshot` with a model of its records and their labels, and with new codes."""
    rows = snapshot.select_rows()
    records = snapshot.read_feature(RECORD_FEATURE, rows)
    with suppress(InputError, LimitError):  # no compared column is stored, or a record is too long
        records = renormalize_records(records, snapshot.read_metadata())
    features = {RECORD_FEATURE: records}

    label_store = snapshot.label_store or LabelStore()
    # `retrain_snapshot` raises if most labelled items are absent, and requantizes after removals.
    is_stored = label_store.find_positions(snapshot.read_ids(rows)) >= 0
    label_store = replace(label_store.select_items(is_stored), has_removals=False)
    snapshot = replace(snapshot, label_store=label_store)
    no_inputs = SupervisionInput(pairs=None, labels=None, ids=None)
    options = TrainingOptions(None, None, allow_missing=False, threads=threads, progress=None)
    try:
        return retrain_snapshot(snapshot, features, no_inputs, options)
    except InputError as error:
        # A named method, or a code for class labels, may need more items or labels than remain.
        message = f"the index's code cannot be fitted as before, so `auto` takes over: {error}"
        warnings.warn(message, stacklevel=1)
        snapshot = replace(
            snapshot, label_store=replace(label_store, labels=label_store.labels[:0])
        )
        options = replace(options, method=resolve_method("auto"))
        return retrain_snapshot(snapshot, features, no_inputs, options)


def _reset_model(snapshot: Snapshot, threads: int) -> Snapshot:
    """Return the empty `snapshot` with the model of one blank record, which has no statistics."""
    description = snapshot.layout["described"]
    text = np.tile(np.array([SPACE, END_OF_FIELD], np.uint8), len(description["fields"]))
    blank_record = RecordText(text, np.array([0, len(text)]), description)
    widths = snapshot.trained_model.encoder.widths
    sources = {name: np.zeros((1, width), np.float32) for name, width in widths.items()}
    batch = Batch(sources | {RECORD_FEATURE: blank_record}, widths, allow_missing=False)
    settings = TrainingSettings(
        resolve_method("auto"),
        snapshot.n_bits,
        snapshot.seed,
        open_set=None,
        keep_features=True,
        threads=threads,
        quantizers=snapshot.scorer.quantizers,
    )
    trainer = get_implementation(Trainer, description)()
    model = trainer.train_model(TrainingJob(settings, batch, None, snapshot.layout, None)).model
    model = replace(model, summary=model.summary | {"trained_on": 0})
    return replace(snapshot, model=model, segments=())

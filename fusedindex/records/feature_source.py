"""The features of the records to which a model is fitted, before they are encoded."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import override

import numpy as np

from fusedindex.batch import Batch
from fusedindex.encoding.model import EncodedItems, Model
from fusedindex.extraction import Description
from fusedindex.records.row_store import LocalStore, RowStore
from fusedindex.records.scorer import get_record_scorer
from fusedindex.records.text import RECORD_FEATURE, RecordText
from fusedindex.records.tokenizer import Vocabulary
from fusedindex.types import Array, Progress


class FeatureSource(ABC):
    """batch: all the features, if they are in this process. Only then may there be vectors."""

    description: Description
    text: RowStore[RecordText]
    batch: Batch | None = None

    def __len__(self) -> int:
        return len(self.text)

    @cached_property
    def content_hashes(self) -> Array:
        """(record_count,) uint64, from `RecordText.compute_content_hashes`."""
        return self.text.select(RecordText.compute_content_hashes).take_rows(np.arange(len(self)))

    @abstractmethod
    def encode_items(
        self, model: Model, threads: int, progress: Progress | None
    ) -> RowStore[EncodedItems]:
        """Return the codes and the stored features of all the records."""


class LocalFeatures(FeatureSource):
    """The features of `batch`, whose text is read into memory."""

    batch: Batch

    def __init__(self, batch: Batch) -> None:
        text = batch.sources[RECORD_FEATURE][:]
        self.batch = replace(batch, sources=batch.sources | {RECORD_FEATURE: text})
        self.description = text.description
        self.text = LocalStore(text)

    @override
    def encode_items(
        self, model: Model, threads: int, progress: Progress | None
    ) -> LocalStore[EncodedItems]:
        batch = apply_vocabulary(self.batch, get_record_scorer(model).text_quantizer.vocabulary)
        encoded = model.encode_items(batch, threads, progress, excluded_features=[RECORD_FEATURE])
        stored_text = {RECORD_FEATURE: batch.sources[RECORD_FEATURE].to_stored()}  # not a copy
        return LocalStore(
            EncodedItems(encoded.codes, stored_text | encoded.stored_features), threads
        )


def apply_vocabulary(batch: Batch, vocabulary: Vocabulary) -> Batch:
    """Return `batch` with its records in memory, and their tokens weighted by `vocabulary`."""
    sources = batch.sources | {
        RECORD_FEATURE: replace(batch.sources[RECORD_FEATURE][:], vocabulary=vocabulary)
    }
    return Batch(
        sources, batch.widths, batch.allow_missing, optional_features=batch.optional_features
    )

"""The validated arguments of a `link` call, and the features of its tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, TypeIs, runtime_checkable

import numpy as np
from scipy import sparse

from fusedindex.batch import is_sparse
from fusedindex.errors import InputError
from fusedindex.extraction import Description
from fusedindex.features import check_features
from fusedindex.index import FusedIndex
from fusedindex.io.partitions import Executor, Partitions
from fusedindex.items.snapshot import Snapshot
from fusedindex.records.feature_source import FeatureSource, LocalFeatures
from fusedindex.records.linked_tables import LinkedTables, PairSource
from fusedindex.records.prepared_tables import PreparedTables
from fusedindex.records.questions import Labeller
from fusedindex.records.rules import Rules
from fusedindex.records.table import IndexLike, Records, TableSource
from fusedindex.records.text import RECORD_FEATURE, RecordText
from fusedindex.training.settings import TrainingSettings
from fusedindex.types import Progress


@runtime_checkable
class TextExecutor(Protocol):
    """An `Executor` that keeps the records' text where it is, for the whole of `link`."""

    def wrap_text(self, text: Partitions, description: Description) -> FeatureSource:
        """Return the features of `text`, whose parts are each a `RecordText`."""


@dataclass(frozen=True, eq=False)
class LinkJob:
    """The arguments of these names to `link`.

    pairs_paths: the files of `pairs`.
    ask: None if there is no question to ask.
    """

    tables: PreparedTables
    source_column: str | None
    rules: Rules
    pairs: PairSource | None
    pairs_paths: list[Path]
    ask: Labeller | None
    budget: int
    min_probability: float
    settings: TrainingSettings
    progress: Progress | None

    def stack_tables(self, snapshot: Snapshot | None = None) -> LinkedTables:
        """Return the tables with consecutive rows, which follow those of any `snapshot`."""
        return self.tables.stack_records(self.source_column, self.rules.columns, snapshot)

    def load_features(self, tables: Sequence[Records], description: Description) -> FeatureSource:
        """Return the features of all the tables, with the text of `tables` in `description`."""
        if isinstance(executor := self.tables.executor, TextExecutor):
            partitions = [table.plain.join_records(description) for table in tables]
            return executor.wrap_text(Partitions.concatenate(partitions), description)

        batches = []
        for features, table in zip(self.tables.features, tables, strict=True):
            # The text that `Records` would compute for itself has other fields.
            others = features.whole_table.vectors if isinstance(features, Records) else features
            text = table.plain.read_text(description)
            batches.append(check_features({**others, RECORD_FEATURE: text}, allow_missing=True))
        widths = batches[0].widths
        for batch in batches[1:]:
            for name in widths.keys() | batch.widths.keys():
                if widths.get(name) != batch.widths.get(name):
                    tables_text = "both tables" if len(batches) == 2 else "all tables"
                    raise InputError(
                        f"{tables_text} need the feature {name!r}, with as many columns"
                    )

        texts = [batch.sources[RECORD_FEATURE] for batch in batches]
        sources = batches[0].sources | {RECORD_FEATURE: RecordText.append_records(*texts)}
        for name in widths.keys() - {RECORD_FEATURE} if len(batches) > 1 else ():
            arrays = [batch.sources[name][:] for batch in batches]
            is_any_sparse = any(map(is_sparse, arrays))
            sources[name] = sparse.vstack(arrays, "csr") if is_any_sparse else np.ma.vstack(arrays)
        return LocalFeatures(replace(batches[0], sources=sources))


def validate_index(index: object, executor: Executor) -> None:
    """Raise `InputError` unless `link` can add the records that `executor` holds to `index`."""
    if not isinstance(index, FusedIndex | None):
        raise InputError(f"index must be a FusedIndex, not {index!r:.80}: see FusedIndex.edit")
    if index is not None and executor.is_remote:
        raise InputError(
            "a cluster cannot add records to an index: link all of them again without index "
            "(--index), or add the new ones on one machine"
        )


def read_table_features(
    tables: Sequence[TableSource],
    metadata_columns: list[str],
    ignore_columns: list[str],
    source_column: str | None,
    index: IndexLike | None,
    executor: Executor,
) -> list[Mapping[str, Any]]:
    """Return each table's features. One that is not `Records` yet is read with these options."""
    unread: list[TableSource] = [table for table in tables if not _has_records(table)]
    if len(unread) < len(tables) and (metadata_columns or ignore_columns):
        raise InputError(
            "metadata_columns and ignore_columns apply when a table is read: "
            "give them to Records, or give link the tables themselves"
        )
    read = Records.from_tables(
        unread,
        metadata_columns=metadata_columns,
        ignore_columns=ignore_columns,
        source_column=source_column,
        like=index,
        executor=executor,
    )
    return [table if _has_records(table) else read.pop(0) for table in tables]


def _has_records(source: object) -> TypeIs[Mapping[str, Any]]:
    if isinstance(source, Records):
        return True
    text = source.get(RECORD_FEATURE) if isinstance(source, Mapping) else None
    if not isinstance(text, RecordText):
        return False
    if text.table is None:
        raise InputError("link needs whole tables, not the features that an index keeps")
    return True

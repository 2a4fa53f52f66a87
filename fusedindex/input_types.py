"""The types of the arguments that `FusedIndex` accepts.

They are structural, so that naming a data frame or a tensor imports none of their libraries.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol
from uuid import UUID

from fusedindex.batch import Batch


class SupportsShape(Protocol):
    """A dense or sparse array, a tensor, a data frame, an Arrow table or a dataset."""

    @property
    def shape(self) -> Any: ...


class SupportsArray(Protocol):
    """An object that NumPy converts, such as an Arrow array."""

    def __array__(self) -> Any: ...


type ArrayInput = SupportsShape | SupportsArray
type TableInput = SupportsShape | Sequence[Mapping[str, object]]

type FeatureInput = ArrayInput | TableInput | Sequence[float | Sequence[float] | ArrayInput]
"""One feature: `(n_items, n_columns)`, or one item's vector."""

type FeaturesInput = Mapping[str, FeatureInput] | FeatureInput | Batch
"""Features by name, one unnamed feature, or a table."""

type QueriesInput = (
    FeaturesInput | str | Sequence[str] | Mapping[str, FeatureInput | str | Sequence[str]]
)
"""Features or, for an index of records, text: bare, or as the feature "record"."""

type ItemId = int | str

type IdsInput = ItemId | UUID | Collection[ItemId | UUID] | ArrayInput
"""One id or several, all integers or all text."""

type LabelsInput = ArrayInput | Sequence[object]
"""A class for each item, or an `(n_items, n_labels)` matrix of 0 and 1."""

type PairsInput = ArrayInput | TableInput | Collection[Sequence[ItemId | float | None]]
"""Rows of `(a, b, match)`, or of `(a, b)` for matches."""

type MetadataInput = Mapping[str, object] | TableInput
"""Columns by name, in which a scalar applies to every item; or a table."""

type CodesInput = (
    ArrayInput | str | bytes | Sequence[int | str | bytes | Sequence[int] | ArrayInput]
)
"""uint8 or int8 `(n_items, n_bits // 8)`, uint64 words, bytes or hexadecimal text."""

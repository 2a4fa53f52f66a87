"""Dictionary-encoded metadata columns: sorted distinct values, and a rank for each item."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain, compress
from typing import Any, Self

import numpy as np

from fusedindex.conversion import (
    is_missing,
    is_scalar,
    to_datetime_objects,
    to_object_array,
    widen_floats,
)
from fusedindex.errors import InputError, LimitError
from fusedindex.items.values import (
    DATETIME_KINDS,
    ColumnKind,
    ColumnKinds,
    DatetimeArray,
    StringArray,
    TagListArray,
    ValueArray,
    find_common_kind,
    from_microseconds,
    infer_kind,
    to_column_values,
    to_int64,
    to_microseconds,
)
from fusedindex.limits import MAX_COLUMNS
from fusedindex.types import Array, Rows
from fusedindex.validation import is_table

_MAX_EXACT_INTEGER = 1 << 53  # float64 represents every integer up to this


@dataclass(frozen=True, eq=False)
class Column:
    """The value of item i is `values[ranks[i] - 1]`, or missing if its rank is 0."""

    values: ValueArray  # distinct and sorted
    ranks: Array  # unsigned (row_count,)

    @classmethod
    def from_ranks(cls, values: ValueArray, ranks: Array) -> Self:
        """Build a column with `ranks` in the smallest dtype that fits."""
        return cls(values, ranks.astype(np.min_scalar_type(len(values))))

    @classmethod
    def create_empty(cls, row_count: int) -> Self:
        """Return a column of `row_count` missing values."""
        return cls(np.empty(0, np.int64), np.broadcast_to(np.uint8(0), row_count))

    def __len__(self) -> int:
        return len(self.ranks)

    @property
    def kind(self) -> ColumnKind | None:
        if len(self.values) == 0:
            return None
        if isinstance(self.values, np.ndarray):
            return "boolean" if self.values.dtype == np.bool_ else "number"
        if isinstance(self.values, DatetimeArray):
            return self.values.kind
        return "text" if isinstance(self.values, StringArray) else "tags"

    def read_values(self, rows: Rows, kind: ColumnKind | None) -> Array:
        """Return an object array of the values of `rows`, with None where one is missing.

        `kind` is the column's kind in the whole index: a "time" column can have segments of dates.
        """
        ranks = self.ranks[rows].astype(np.int64)
        is_present = ranks > 0
        values = self.values[ranks[is_present] - 1]
        if kind in DATETIME_KINDS:
            values = from_microseconds(values, kind)
        elif kind == "tags":
            values = to_object_array(list(map(list, values)))
        result = np.full(len(rows), None)
        result[is_present] = values
        return result


# Splitting a caller's metadata into columns


def check_metadata(metadata: Any, n_items: int, excluded: Sequence[str] = ()) -> dict[str, Column]:
    """Convert `metadata`, a mapping or table for `n_items`, without the `excluded` columns.

    A scalar is broadcast to all the items.
    """
    columns = {}
    for name, values in _get_named_columns(metadata, excluded).items():
        if not isinstance(name, str):
            raise InputError(f"metadata column names must be text, but got {name!r:.80}")
        description = f"metadata column {name!r}"
        column = _encode_column(to_column_values(values, description), description)
        if is_scalar(values):
            column = Column(column.values, column.ranks.repeat(n_items))
        if len(column) != n_items:
            raise InputError(f"{description} has {len(column):,} values for {n_items:,} items")
        columns[name] = column
    return columns


def _get_named_columns(metadata: Any, excluded: Sequence[str]) -> Mapping[Any, Any]:
    if metadata is None or isinstance(metadata, Mapping):
        columns = metadata or {}
    elif isinstance(metadata, list | tuple) and all(isinstance(row, Mapping) for row in metadata):
        names = dict.fromkeys(chain.from_iterable(metadata))
        _validate_column_count(len(names))
        columns = {name: [row.get(name) for row in metadata] for name in names}
    elif hasattr(metadata, "iloc") and is_table(metadata):
        columns = {name: metadata[name] for name in metadata.columns}
    elif is_table(metadata):
        columns = _split_arrow_table(metadata, excluded)
    else:
        raise InputError(
            "metadata must map column names to values, or be a data frame or a list of dicts, "
            f"but got {type(metadata).__name__}"
        )
    _validate_column_count(len(columns))
    if excluded:
        from fusedindex.io.options import is_covered

        return {name: columns[name] for name in columns if not is_covered(str(name), excluded)}
    return columns


def _split_arrow_table(metadata: Any, excluded: Sequence[str]) -> dict[str, Any]:
    """Return the columns, other than `excluded`, of any table that converts to Arrow."""
    from fusedindex.io import arrow
    from fusedindex.io.options import is_covered

    table = arrow.from_table(metadata)
    table = table.select(
        [index for index, name in enumerate(table.column_names) if not is_covered(name, excluded)]
    )
    arrow.validate_columns(table, "the metadata")
    for name, count in Counter(table.column_names).items():
        if count > 1:
            raise InputError(f"{count} metadata columns are called {name!r}")
    return dict(zip(table.column_names, table.columns, strict=True))


def _validate_column_count(count: int) -> None:
    if count > MAX_COLUMNS:
        raise LimitError(f"got {count:,} metadata columns, but the limit is {MAX_COLUMNS:,}")


# Encoding one column. `description` names the column in error messages.


def _encode_column(values: Array | list[Any], description: str) -> Column:
    if isinstance(values, np.ndarray):
        is_present = values == values  # false for NaN
        distinct, present_ranks = _rank_values(values[is_present], "number")
        assert isinstance(distinct, np.ndarray)
        distinct = _normalize_numbers(distinct, {values.dtype.type}, description)
    else:
        is_present = np.ones(len(values), np.bool_)
        types = set(map(type, values))
        if not types <= {str, int, bool}:  # which are never missing
            is_present = ~np.fromiter(map(is_missing, values), np.bool_, len(values))
            values = list(compress(values, is_present.tolist()))
            types = set(map(type, values))
        normalized, kind = _normalize_values(values, types, description)
        distinct, present_ranks = _rank_values(normalized, kind)
    ranks = np.zeros(len(is_present), np.int64)
    ranks[is_present] = present_ranks
    return Column.from_ranks(distinct, ranks)


def _normalize_values(
    values: list[Any], types: set[type], description: str
) -> tuple[Array | list[Any], ColumnKind]:
    """Return `values`, whose types are `types`, in their sortable stored form, and their kind."""
    if np.datetime64 in types:
        values = [
            to_datetime_objects(np.array(value))[()] if type(value) is np.datetime64 else value
            for value in values
        ]
    kind = _infer_column_kind(values, types, description)
    if kind in DATETIME_KINDS:
        return np.fromiter(map(to_microseconds, values), np.int64, len(values)), kind
    if kind == "tags":
        return _normalize_tag_lists(values, description), kind
    if kind == "text":
        are_strings = all(issubclass(cls, str) for cls in types)
        return (values if are_strings else list(map(str, values))), kind
    return _normalize_numbers(values, types, description), kind


def _infer_column_kind(values: list[Any], types: set[type], description: str) -> ColumnKind:
    has_one_kind = types <= {str} or types <= {int, float}
    sample = values[:1] if has_one_kind else values
    # A value's kind depends only on its type and on whether it has a time zone.
    examples = {(type(value), not getattr(value, "tzinfo", None)): value for value in sample}
    kinds = set(map(infer_kind, examples.values())) or {"number"}
    if kind := find_common_kind(kinds):
        return kind
    if "zoned time" in kinds and kinds <= set(DATETIME_KINDS):
        raise InputError(f"{description} mixes times that have a zone with times that have none")
    type_names = " and ".join(sorted({cls.__name__ for cls in types}))
    raise InputError(
        f"{description} must be all text, numbers, booleans, dates and times or lists of tags, "
        f"not {type_names}"
    )


def _normalize_tag_lists(lists: list[Any], description: str) -> list[tuple[str, ...]]:
    for tag in chain.from_iterable(lists):
        if not isinstance(tag, str):
            raise InputError(
                f"{description} holds lists, whose tags must be text, but got {tag!r:.80}"
            )
    return [tuple(sorted(tags) if isinstance(tags, set | frozenset) else tags) for tags in lists]


def _normalize_numbers(values: Array | list[Any], types: set[type], description: str) -> Array:
    """Return `values` as bool, int64 or float64, whichever preserves their printed digits."""
    if all(issubclass(cls, bool | np.bool_) for cls in types):
        return np.array(values, np.bool_)
    if all(issubclass(cls, int | np.integer) for cls in types):
        return to_int64(values, f"integers in {description}")
    if isinstance(values, list):
        integers = [value for value in values if isinstance(value, int | np.integer)]
        _validate_exact_integers(to_int64(integers, f"integers in {description}"), description)
        reparsed_types = (np.float32, np.float16, Decimal)
        floats = [float(str(value)) if type(value) in reparsed_types else value for value in values]
        values = np.array(floats, np.float64)
    numbers = widen_floats(values)
    if np.isinf(numbers).any():
        raise InputError(f"{description} holds an infinite number")
    return numbers


def validate_float_promotion(arrays: Sequence[Array], description: str) -> None:
    """If one of `arrays` has floats, check that the others' integers convert to float exactly."""
    if any(array.dtype.kind == "f" and len(array) for array in arrays):
        for array in arrays:
            if array.dtype.kind == "i":
                _validate_exact_integers(array, description)


def _validate_exact_integers(integers: Array, description: str) -> None:
    if ((integers > _MAX_EXACT_INTEGER) | (integers < -_MAX_EXACT_INTEGER)).any():
        raise InputError(
            f"{description} would mix floats with integers past 2**53, "
            "which float64 cannot store exactly: use text, or two columns"
        )


def _rank_values(values: Array | list[Any], kind: ColumnKind | None) -> tuple[ValueArray, Array]:
    """Return the sorted distinct `values`, and each value's 1-based int64 rank among them."""
    if isinstance(values, np.ndarray):
        numbers, inverse = np.unique(values, return_inverse=True)
        if kind and kind in DATETIME_KINDS:
            return DatetimeArray(numbers, kind), inverse + 1
        return numbers, inverse + 1
    distinct = sorted(set(values))
    rank_by_value = dict(zip(distinct, range(1, len(distinct) + 1), strict=True))
    ranks = np.fromiter(map(rank_by_value.__getitem__, values), np.int64, len(values))
    if kind == "tags":
        return TagListArray.from_lists(distinct), ranks
    return StringArray.from_strings(distinct, "metadata value"), ranks


# Combining columns


def concatenate_columns(parts: Sequence[Column], rows: Rows) -> Column:
    """Return the `rows` of the concatenated `parts`, without the values that no row uses."""
    # Rank the values of all parts in one sequence, in which 0 still means missing.
    offsets = np.cumsum([0, *(len(part.values) for part in parts)])
    old_ranks = np.concatenate(
        [
            np.where(part.ranks, part.ranks + offset, 0)
            for part, offset in zip(parts, offsets[:-1], strict=True)
        ]
    )[rows]
    is_used = np.zeros(offsets[-1] + 1, np.bool_)
    is_used[old_ranks] = True
    is_used[0] = False

    used_values = [
        part.values[np.flatnonzero(mask)]
        for part, mask in zip(parts, np.split(is_used[1:], offsets[1:-1]), strict=True)
        if mask.any()
    ]
    values: Array = np.concatenate(used_values) if used_values else np.empty(0, np.int64)
    kind = find_common_kind({part.kind for part in parts} - {None})
    distinct, used_ranks = _rank_values(values.tolist() if values.dtype == object else values, kind)
    new_rank_by_old = np.zeros(len(is_used), np.int64)
    new_rank_by_old[is_used] = used_ranks
    return Column.from_ranks(distinct, new_rank_by_old[old_ranks])


def merge_kinds(kinds: ColumnKinds, columns: Mapping[str, Column]) -> ColumnKinds:
    """Return an index's `kinds` with those of the new `columns`, which must be compatible."""
    merged = dict(kinds)
    for name, column in columns.items():
        known_kinds = {kinds.get(name), column.kind} - {None}
        merged[name] = find_common_kind(known_kinds)
        if known_kinds and not merged[name]:
            raise InputError(
                f"metadata column {name!r} holds {kinds[name]} values, "
                f"but {column.kind} values were given"
            )
    _validate_column_count(len(merged))
    return merged

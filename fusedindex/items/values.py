"""The values of ids and metadata: their kinds, and their representation as flat arrays.

Flat arrays can be memory-mapped from a file, and decoded one value at a time.
"""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import cached_property
from itertools import chain, islice
from typing import Any, Literal, Self
from uuid import UUID

import numpy as np

from fusedindex.conversion import convert_tensor, is_scalar, to_datetime_objects, to_object_array
from fusedindex.errors import InputError
from fusedindex.types import Array, Bits, Rows

type ColumnKind = Literal["text", "number", "boolean", "date", "time", "zoned time", "tags"]
type ColumnKinds = Mapping[str, ColumnKind | None]  # None until a column has a value
type ValueArray = Array | StringArray | DatetimeArray | TagListArray

# A segment file stores the index of the kind, so the order is part of the format.
DATETIME_KINDS: tuple[ColumnKind, ...] = ("date", "time", "zoned time")
MICROSECONDS_PER_DAY = 86_400_000_000
MAX_INT64 = (1 << 63) - 1

_MAX_UINT32 = (1 << 32) - 1
_MAX_ASCII = 0x7F
_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_ENCODING_CHUNK_SIZE = 1 << 16  # strings; as `bytes` objects they take many times their length
# Subclasses come first: `bool` is an `int`, and `datetime` is a `date`.
_TYPES_BY_KIND: dict[ColumnKind, tuple[type, ...]] = {
    "boolean": (bool, np.bool_),
    "number": (int, float, np.integer, np.floating, Decimal),
    "text": (str, UUID),
    "time": (datetime,),
    "date": (date,),
    "tags": (list, tuple, set, frozenset, np.ndarray),
}


# Kinds


def infer_kind(value: Any) -> ColumnKind | None:
    """Return the kind of column that can store `value`, or None."""
    if isinstance(value, np.timedelta64):  # a subclass of `np.integer`
        return None
    for kind, types in _TYPES_BY_KIND.items():
        if isinstance(value, types):
            return "zoned time" if isinstance(value, datetime) and value.tzinfo else kind
    return None


def find_common_kind(kinds: set[ColumnKind | None]) -> ColumnKind | None:
    """Return the kind that can store all `kinds`, or None. A date converts to its midnight."""
    if kinds == {"date", "time"}:
        return "time"
    return next(iter(kinds)) if len(kinds) == 1 else None


# Conversion


def to_column_values(values: Any, description: str) -> Array | list[Any]:
    """Return a caller's `values` as a 1-D numeric array if they are one, or else as a list.

    Nothing is coerced: NumPy would turn `[7, "a"]` into strings and `[2**60, None]` into objects.
    `description` names the values in error messages.
    """
    values = convert_tensor(values)
    if is_scalar(values):
        return [values[()] if isinstance(values, np.ndarray) else values]
    if isinstance(values, set | frozenset | Mapping):
        type_name = type(values).__name__
        raise InputError(f"{description} must be in the items' order, but got a {type_name}")
    shape = tuple(getattr(values, "shape", (0,)))
    if len(shape) > 1:
        raise InputError(f"{description} must have one value per item, but got shape {shape}")

    if isinstance(getattr(values, "dtype", None), np.dtype) and not np.ma.isMaskedArray(values):
        array = np.asarray(values).reshape(-1)
    elif any(hasattr(values, attribute) for attribute in ("to_pylist", "to_arrow", "iloc")):
        from fusedindex.io import arrow

        array = arrow.to_cells(arrow.from_column(values))
    else:
        return list(values)

    if array.dtype.kind == "m":
        raise InputError(f"{description} holds durations: convert them to numbers, such as seconds")
    if array.dtype.kind == "M":
        array = to_datetime_objects(array)
    return array if array.dtype.kind in "biuf" else list(array.tolist())


def to_int64(values: Array | list[Any], description: str) -> Array:
    """Copy the integers `values` to an int64 array. `description` names them in errors."""
    try:
        is_uint64 = isinstance(values, np.ndarray) and values.dtype == np.uint64
        if is_uint64 and np.max(values, initial=0) > MAX_INT64:
            raise OverflowError  # NumPy would wrap around
        return np.array(values, np.int64)
    except OverflowError:
        raise InputError(f"{description} must fit in a signed 64-bit integer: use text") from None


def to_microseconds(value: date) -> int:
    """Return the microseconds since 1970: in UTC if `value` has a time zone, or else local."""
    if not isinstance(value, datetime):
        return (value - _EPOCH.date()).days * MICROSECONDS_PER_DAY
    epoch = _EPOCH.replace(tzinfo=UTC) if value.tzinfo else _EPOCH
    return (value - epoch) // _MICROSECOND


def from_microseconds(microseconds: Array, kind: ColumnKind | None) -> Array:
    """Invert `to_microseconds`: return an object array of the dates or datetimes of `kind`."""
    timestamps = microseconds.astype("datetime64[us]")
    if kind == "date":
        timestamps = timestamps.astype("datetime64[D]")
    return to_datetime_objects(timestamps, kind == "zoned time")


# Flat arrays


@dataclass(frozen=True, eq=False)
class StringArray:
    """String i is the UTF-8 in `blob[offsets[i]:offsets[i + 1]]`."""

    blob: Array  # uint8 (byte_count,)
    offsets: Array  # uint32 or int64 (string_count + 1,)

    @classmethod
    def from_strings(cls, strings: Sequence[str], description: str) -> Self:
        """Encode `strings`. `description` names an invalid one in the error message."""
        chunks = []
        lengths = np.empty(len(strings), np.int64)
        for start in range(0, len(strings), _ENCODING_CHUNK_SIZE):
            rows = slice(start, start + _ENCODING_CHUNK_SIZE)
            try:
                encoded = list(map(str.encode, strings[rows]))
            except UnicodeEncodeError as error:
                message = f"{description} {error.object!r:.80} is not valid Unicode text"
                raise InputError(message) from None
            chunks.append(b"".join(encoded))
            lengths[rows] = list(map(len, encoded))
        return cls._from_lengths(np.frombuffer(b"".join(chunks), np.uint8), lengths)

    @classmethod
    def from_parts(cls, parts: Sequence[StringArray], keep_mask: Bits | None) -> Self:
        """Concatenate `parts`, keeping the strings in `keep_mask`, or all if it is None."""
        blob = np.concatenate([part.blob for part in parts])
        lengths = np.concatenate([np.diff(part.offsets) for part in parts])
        if keep_mask is not None:
            blob = blob[np.repeat(keep_mask, lengths)]
            lengths = lengths[keep_mask]
        return cls._from_lengths(blob, lengths)

    @classmethod
    def _from_lengths(cls, blob: Array, lengths: Array) -> Self:
        offsets = np.zeros(len(lengths) + 1, np.uint32 if len(blob) <= _MAX_UINT32 else np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(blob, offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: Rows) -> Array:
        """Return an object array of the `str` at each of the 1-D `rows`."""
        blob = self.blob.data
        spans = zip(self.offsets[rows].tolist(), self.offsets[rows + 1].tolist(), strict=True)
        if 2 * len(rows) > len(self) and (whole := blob.tobytes()).isascii():
            text = whole.decode()  # slicing it is faster than decoding each string
            strings = [text[start:stop] for start, stop in spans]
        else:
            strings = [str(blob[start:stop], "utf-8", "replace") for start, stop in spans]
        return np.array(strings, dtype=object)

    def item(self, row: int) -> str:
        """Return one string, like `np.ndarray.item`."""
        return str(self.blob.data[self.offsets[row] : self.offsets[row + 1]], "utf-8", "replace")

    def find_substring(self, substring: str) -> Rows:
        """Return the rows of the strings that contain `substring`, without regard to case."""
        import pyarrow.compute as pc

        is_found = pc.match_substring(self._folded_strings, _fold_case(substring))
        return np.from_dlpack(pc.indices_nonzero(is_found)).astype(np.int64)

    @cached_property
    def _folded_strings(self) -> Any:
        """The strings after `_fold_case`, as an Arrow array."""
        import pyarrow as pa
        import pyarrow.compute as pc

        folded = self
        if self.blob.max(initial=0) > _MAX_ASCII:
            strings = map(self.item, range(len(self)))
            folded = StringArray.from_strings(list(map(_fold_case, strings)), "text")
        buffers = [None, pa.py_buffer(folded.offsets.astype(np.int64)), pa.py_buffer(folded.blob)]
        return pc.ascii_lower(pa.Array.from_buffers(pa.large_string(), len(self), buffers))


def _fold_case(text: str) -> str:
    """Return `text` in one case and one Unicode form. A lone surrogate becomes a question mark."""
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode().casefold())


@dataclass(frozen=True, eq=False)
class DatetimeArray:
    """Dates or datetimes, as the results of `to_microseconds`."""

    microseconds: Array  # int64 (value_count,)
    kind: ColumnKind

    def __len__(self) -> int:
        return len(self.microseconds)

    def __getitem__(self, rows: Rows) -> Array:
        return self.microseconds[rows]

    def item(self, row: int) -> int:
        """Return one value in microseconds, like `np.ndarray.item`."""
        return int(self.microseconds[row])


@dataclass(frozen=True, eq=False)
class TagListArray:
    """List i is `tags[tag_indexes[offsets[i]:offsets[i + 1]]]`."""

    tags: StringArray  # distinct and sorted
    tag_indexes: Array  # the smallest unsigned dtype that fits
    offsets: Array  # int64 (list_count + 1,)

    @classmethod
    def from_lists(cls, lists: Sequence[tuple[str, ...]]) -> Self:
        tags = sorted(set(chain.from_iterable(lists)))
        index_by_tag = {tag: index for index, tag in enumerate(tags)}
        tag_indexes = map(index_by_tag.__getitem__, chain.from_iterable(lists))
        return cls(
            StringArray.from_strings(tags, "tag"),
            np.fromiter(tag_indexes, np.min_scalar_type(len(tags))),
            np.cumsum([0, *map(len, lists)], dtype=np.int64),
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: Rows) -> Array:
        """Return an object array of the tuple of tags at each of the 1-D `rows`."""
        lengths = self.offsets[rows + 1] - self.offsets[rows]
        output_starts = lengths.cumsum() - lengths
        shifts = np.repeat(self.offsets[rows] - output_starts, lengths)
        tag_indexes = self.tag_indexes[shifts + np.arange(len(shifts))]
        tags = iter(self.tags[tag_indexes.astype(np.int64)])
        return to_object_array([tuple(islice(tags, length)) for length in lengths.tolist()])

    def find_lists(self, tag_mask: Bits) -> Rows:
        """Return the indexes, possibly repeated, of the lists that have a tag in `tag_mask`."""
        positions = np.flatnonzero(tag_mask.take(self.tag_indexes))
        return self.offsets.searchsorted(positions, "right") - 1

"""The ids of one segment, and lookup of an id's row without a full scan."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self
from uuid import UUID

import numpy as np
from xxhash import xxh3_64_intdigest

from fusedindex.errors import InputError, LimitError
from fusedindex.items.values import StringArray, to_column_values, to_int64
from fusedindex.limits import MAX_ID_LENGTH
from fusedindex.types import Array, Bits, Rows

type IdType = Literal["integer", "text"]
type Ids = RangeIds | ExplicitIds

# A key has an id's hash in its high half and its row in its low half. So two keys have the same
# hash if their XOR is at most `_ROW_MASK`.
_ROW_MASK = np.uint64(0xFFFF_FFFF)
_HASH_MASK = ~_ROW_MASK
_FIBONACCI_MULTIPLIER = np.uint64(0x9E37_79B9_7F4A_7C15)  # distributes integers evenly


@dataclass(frozen=True)
class RangeIds:
    """The default ids `first`, `first + 1` and so on, which need no storage."""

    first: int
    count: int
    type: ClassVar[IdType] = "integer"

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: Rows) -> Array:
        return rows + self.first if self.first else rows

    def find_rows(self, requested: ExplicitIds) -> Rows:
        """Return the row of each `requested` id, or -1."""
        values = requested.values
        assert isinstance(values, np.ndarray)
        is_in_range = (values >= self.first) & (values < self.first + self.count)
        return np.where(is_in_range, values - self.first, -1)

    def to_explicit(self) -> ExplicitIds:
        return ExplicitIds.from_values(np.arange(self.first, self.first + self.count))


@dataclass(frozen=True, eq=False)
class ExplicitIds:
    """Ids that the caller chose."""

    values: Array | StringArray  # int64 or strings, in row order
    keys: Array  # uint64, sorted: each id's hash and row

    @classmethod
    def from_values(cls, values: Array | list[str]) -> Self:
        """Index `values`: an int64 array or a list of strings."""
        if isinstance(values, np.ndarray):
            return cls.from_hashes(values, values.view(np.uint64) * _FIBONACCI_MULTIPLIER)
        strings = StringArray.from_strings(values, "id")
        hashes = map(xxh3_64_intdigest, map(str.encode, values))
        return cls.from_hashes(strings, np.fromiter(hashes, np.uint64, len(values)))

    @classmethod
    def from_hashes(cls, values: Array | StringArray, hashes: Array) -> Self:
        """Index `values` by the high halves of their uint64 `hashes`."""
        keys = hashes & _HASH_MASK
        keys |= np.arange(len(keys), dtype=np.uint64)
        keys.sort()
        return cls(values, keys)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: Rows) -> Array:
        return self.values[rows]

    @property
    def type(self) -> IdType:
        return "text" if isinstance(self.values, StringArray) else "integer"

    def to_explicit(self) -> Self:
        return self

    def find_rows(self, requested: ExplicitIds) -> Rows:
        """Return the row of each `requested` id, or -1."""
        result = np.full(len(requested), -1)
        pending_keys = requested.keys
        positions = self.keys.searchsorted(pending_keys & _HASH_MASK)
        while len(pending_keys):  # repeats only for hash collisions
            stored_keys = self.keys.take(positions, mode="clip")
            has_same_hash = (positions < len(self)) & (stored_keys ^ pending_keys <= _ROW_MASK)
            pending_keys, positions = pending_keys[has_same_hash], positions[has_same_hash]
            rows = _extract_rows(stored_keys[has_same_hash])
            is_match = self[rows] == requested[_extract_rows(pending_keys)]
            result[_extract_rows(pending_keys[is_match])] = rows[is_match]
            pending_keys, positions = pending_keys[~is_match], positions[~is_match] + 1
        return result

    def validate_unique(self) -> None:
        """Raise `InputError` if an id occurs twice."""
        collisions = np.flatnonzero(self.keys[1:] ^ self.keys[:-1] <= _ROW_MASK)
        rows = np.sort(_extract_rows(self.keys[np.union1d(collisions, collisions + 1)]))
        first_rows: dict[object, int] = {}
        for row, value in zip(rows.tolist(), self[rows].tolist(), strict=True):
            first_row = first_rows.setdefault(value, row)
            if first_row != row:
                raise InputError(f"id {value!r:.80} is given twice, in rows {first_row} and {row}")


def _extract_rows(keys: Array) -> Rows:
    return (keys & _ROW_MASK).view(np.int64)


def check_ids(ids: object, expected_type: IdType | None) -> ExplicitIds:
    """Convert a caller's `ids`, or a single id. They must be of `expected_type`, if it is given."""
    parsed = ids if isinstance(ids, ExplicitIds) else _parse_ids(to_column_values(ids, "ids"))
    if len(parsed) == 0:
        return ExplicitIds.from_values([] if expected_type == "text" else np.empty(0, np.int64))
    if expected_type not in (None, parsed.type):
        value = parsed.values.item(0)
        raise InputError(f"this index has {expected_type} ids, but id {value!r:.80} is not one")
    return parsed


def _parse_ids(values: Array | list[Any]) -> ExplicitIds:
    types = {values.dtype.type} if isinstance(values, np.ndarray) else set(map(type, values))
    are_integers = all(issubclass(cls, int | np.integer) and cls is not bool for cls in types)
    if are_integers or not len(values):
        return ExplicitIds.from_values(to_int64(values, "integer ids"))
    if UUID in types:
        return _parse_ids([str(value) if isinstance(value, UUID) else value for value in values])
    if not all(issubclass(cls, str) for cls in types):
        type_names = " and ".join(sorted(cls.__name__ for cls in types))
        raise InputError(f"ids must be all text or all integers, but got {type_names}")
    strings = values if isinstance(values, list) else list(values)
    longest = max(strings, key=len)
    if len(longest) > MAX_ID_LENGTH:
        raise LimitError(
            f"the id in row {strings.index(longest)} has {len(longest):,} characters, "
            f"but the limit is {MAX_ID_LENGTH:,}"
        )
    return ExplicitIds.from_values(strings)


def concatenate_ids(parts: Sequence[Ids], keep_mask: Bits | None) -> Ids:
    """Concatenate `parts`, keeping the rows in `keep_mask`, or all if it is None."""
    parts = [part for part in parts if len(part)]
    if not parts or (keep_mask is not None and not keep_mask.any()):
        return RangeIds(0, 0)
    if keep_mask is None and (merged_range := _try_merge_ranges(parts)):
        return merged_range

    explicit_parts = [part.to_explicit() for part in parts]
    selection = slice(None) if keep_mask is None else keep_mask
    hashes = np.concatenate([_sort_by_row(part.keys) for part in explicit_parts])[selection]
    values: list[Any] = [part.values for part in explicit_parts]
    if explicit_parts[0].type == "text":
        return ExplicitIds.from_hashes(StringArray.from_parts(values, keep_mask), hashes)
    return ExplicitIds.from_hashes(np.concatenate(values)[selection], hashes)


def _try_merge_ranges(parts: Sequence[Ids]) -> RangeIds | None:
    """Return the non-empty `parts` as one range if they are consecutive ranges, or else None."""
    merged = None
    for part in parts:
        if not isinstance(part, RangeIds) or (merged and part.first != merged.first + merged.count):
            return None
        merged = RangeIds(merged.first, merged.count + part.count) if merged else part
    return merged


def _sort_by_row(keys: Array) -> Array:
    sorted_keys = np.empty_like(keys)
    sorted_keys[_extract_rows(keys)] = keys
    return sorted_keys

"""A table of numbers by the keys of words, with lookups in constant time."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fusedindex.jit import kernel
from fusedindex.records.tokenizer import MAX_FIELDS
from fusedindex.types import Array, Rows

KEY_BITS = 32 + (MAX_FIELDS - 1).bit_length()  # of a result of `combine_keys`
_MIN_PREFIX_BITS = 11  # so most lookups in a small table find an empty bucket


def combine_keys(hashes: Array, fields: Array | int) -> Rows:
    """Return the keys of uint32 `hashes` in their `fields`."""
    return np.asarray(hashes.astype(np.int64) * MAX_FIELDS + fields)


@dataclass(frozen=True, eq=False)
class KeyTable:
    """A mapping from ascending int64 `keys`, made by `combine_keys`, to `values`."""

    keys: Rows
    values: Array

    @cached_property
    def _bucket_starts(self) -> Rows:
        """Where the keys with each prefix start. As they are hashes, few share one."""
        prefixes = np.arange((1 << KEY_BITS - self._suffix_bits) + 1)
        return self.keys.searchsorted(prefixes << self._suffix_bits)

    @property
    def _suffix_bits(self) -> int:
        return KEY_BITS - max(len(self.keys).bit_length(), _MIN_PREFIX_BITS)

    def find_indices(self, keys: Rows) -> Rows:
        """Return the index of each of `keys` in this table, or -1."""
        indices = np.empty(len(keys), np.int64)
        _find_keys(0, self.keys, self._bucket_starts, self._suffix_bits, keys, indices)
        return indices

    def select_keys(self, keys: Rows) -> KeyTable:
        is_selected = np.isin(self.keys, keys)
        return KeyTable(self.keys[is_selected], self.values[is_selected])

    def __reduce__(self) -> tuple[object, ...]:
        return KeyTable, (self.keys, self.values)  # omits `_bucket_starts`


@kernel
def _find_keys(
    _: int, table_keys: Rows, bucket_starts: Rows, shift: int, keys: Rows, indices: Rows
) -> None:
    for position in range(len(keys)):
        key, found = keys[position], -1
        for index in range(bucket_starts[key >> shift], bucket_starts[(key >> shift) + 1]):
            if table_keys[index] == key:
                found = index
        indices[position] = found

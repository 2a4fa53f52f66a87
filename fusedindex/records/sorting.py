"""Sorting hashes and indices, which have fewer bits than their integer type."""

import numpy as np

from fusedindex.types import Array, Bits, Rows

NODE_BITS = 32  # of the index of a row or a node


def argsort_hashes(hashes: Array, bit_count: int) -> Rows:
    """Return the stable order of the non-negative `hashes`, which have up to `bit_count` bits.

    Sorting them with their indices in the low bits is several times as fast as `argsort`.
    """
    index_bits = 64 - bit_count
    if len(hashes) > 1 << index_bits:
        return hashes.argsort(kind="stable")
    keys = hashes.astype(np.uint64)
    keys <<= np.uint64(index_bits)
    keys |= np.arange(len(keys), dtype=np.uint64)
    keys.sort()
    keys &= np.uint64((1 << index_bits) - 1)
    return keys.view(np.int64)


def mask_first_occurrences(sorted_values: Array) -> Bits:
    """Return which of `sorted_values` differ from the previous one, without a copy of them."""
    is_first = np.ones(len(sorted_values), bool)
    np.not_equal(sorted_values[1:], sorted_values[:-1], out=is_first[1:])
    return is_first


def find_distinct(hashes: Rows, bit_count: int) -> tuple[Rows, Rows]:
    """Return the distinct `hashes` in order, and the index of each of `hashes` among those."""
    order = argsort_hashes(hashes, bit_count)
    hashes = hashes[order]
    is_first = mask_first_occurrences(hashes)
    distinct = hashes[is_first]
    ranks = np.cumsum(is_first, out=hashes)
    ranks -= 1
    indices = np.empty(len(hashes), np.int64)
    indices[order] = ranks
    return distinct, indices

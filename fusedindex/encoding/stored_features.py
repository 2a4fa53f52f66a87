"""The quantized values of one feature for many items, with a checksum for each item."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from fusedindex.errors import CorruptIndexError
from fusedindex.types import Array, Bits, Rows

# A dense item's levels are followed by three float32: its step, its norm, and that of its levels.
TRAILER_BYTES = 12
EPSILON = 1e-30  # is added to a norm that divides

_VERIFICATION_BATCH_SIZE = 1 << 16  # in items
_ITEMS_PER_COPY = 1 << 10


@dataclass(frozen=True, eq=False)
class StoredFeature:
    """The bytes that a quantizer produced for a sequence of items.

    cells: (n_cells, cell_bytes) uint8.
    offsets: (n_items + 1,). Item i has `cells[offsets[i] : offsets[i + 1]]`, or `cells[i]` if
        `offsets` is None.
    checksums: (n_items,) uint32.
    mapped_path: the file that `cells` maps, if any. The file's checksum excludes the cells, so that
        opening does not read them. Each item's checksum is verified when it is first read.
    """

    cells: Array
    offsets: Rows | None
    checksums: Array
    mapped_path: str | None = None

    @staticmethod
    def from_cells(cells: Array, offsets: Rows | None = None) -> StoredFeature:
        """Return `cells` and `offsets` with newly computed checksums."""
        item_count = len(cells) if offsets is None else len(offsets) - 1
        checksums = _compute_checksums(cells, offsets, np.arange(item_count))
        return StoredFeature(cells, offsets, checksums)

    @staticmethod
    def concatenate_chunks(chunks: Sequence[StoredFeature]) -> StoredFeature:
        """Return the concatenation of `chunks`, verifying those that are copied."""
        if len(chunks) == 1:
            return chunks[0]
        for chunk in chunks:
            chunk.verify_checksums()
        cell_counts = [np.diff(chunk.offsets) for chunk in chunks if chunk.offsets is not None]
        return StoredFeature(
            np.concatenate([chunk.cells for chunk in chunks]),
            np.r_[0, np.concatenate(cell_counts).cumsum()] if cell_counts else None,
            np.concatenate([chunk.checksums for chunk in chunks]),
        )

    def __len__(self) -> int:
        return len(self.checksums)

    def take_rows(self, rows: Rows) -> StoredFeature:
        """Return a verified in-memory copy of the items at `rows`."""
        self.verify_rows(rows)
        checksums = self.checksums.take(rows)
        if self.offsets is None:
            return StoredFeature(self.cells.take(rows, axis=0), None, checksums)
        return StoredFeature(*take_spans(self.cells, self.offsets, rows), checksums)

    def verify_checksums(self) -> None:
        """Raise `CorruptIndexError` if any item does not match its checksum."""
        if not self.mapped_path:
            return
        for start in range(0, len(self), _VERIFICATION_BATCH_SIZE):
            self.verify_rows(np.arange(start, min(start + _VERIFICATION_BATCH_SIZE, len(self))))

    def verify_rows(self, rows: Rows) -> None:
        """Raise `CorruptIndexError` if an item at `rows` does not match its checksum."""
        if self.mapped_path is None:
            return
        is_verified = self.is_verified.take(rows)
        if is_verified.all():
            return
        rows = rows[~is_verified]
        if (_compute_checksums(self.cells, self.offsets, rows) != self.checksums[rows]).any():
            raise CorruptIndexError(
                f"{self.mapped_path} is damaged: the checksum of an item's features does not match"
            )
        self.is_verified[rows] = True

    @cached_property
    def is_verified(self) -> Bits:
        """Which items of a mapped file have passed `verify_rows`."""
        return np.zeros(len(self), bool)


class StoredRows(NamedTuple):
    """The items of `stored_feature` at `rows`, verified but not copied."""

    stored_feature: StoredFeature
    rows: Rows

    @staticmethod
    def from_rows(stored_feature: StoredFeature, rows: Rows) -> StoredRows:
        """Verify the checksums of `rows`, and return a reference to them."""
        stored_feature.verify_rows(rows)
        return StoredRows(stored_feature, rows)

    def copy_items(self) -> StoredFeature:
        """Return an in-memory copy of the items."""
        return self.stored_feature.take_rows(self.rows)


def take_spans(cells: Array, offsets: Rows, rows: Rows) -> tuple[Array, Rows]:
    """Return the `cells` and `offsets` of `rows`, where row i spans `offsets[i : i + 2]`."""
    starts = offsets[:-1][rows]
    lengths = offsets[1:][rows] - starts
    new_offsets = np.zeros(len(starts) + 1, np.int64)
    lengths.cumsum(out=new_offsets[1:])
    new_cells = np.empty((new_offsets[-1], *cells.shape[1:]), cells.dtype)
    for first in range(0, len(starts), _ITEMS_PER_COPY):  # an index takes 8 bytes for each cell
        chunk = slice(first, first + _ITEMS_PER_COPY)
        start, stop = new_offsets[first], new_offsets[1:][chunk][-1]
        indices = (starts[chunk] - new_offsets[:-1][chunk]).repeat(lengths[chunk])
        indices += np.arange(start, stop)
        new_cells[start:stop] = cells.take(indices, axis=0)
    return new_cells, new_offsets


def _compute_checksums(cells: Array, offsets: Rows | None, rows: Rows) -> Array:
    """Return the low 32 bits of the XXH3 hash of each item at `rows`."""
    buffer = cells.reshape(-1).data
    cell_bytes = cells.shape[1]
    starts, stops = (rows, rows + 1) if offsets is None else (offsets[rows], offsets[rows + 1])
    spans = zip((starts * cell_bytes).data, (stops * cell_bytes).data, strict=True)
    hashes = (xxh3_64_intdigest(buffer[start:stop]) for start, stop in spans)
    return np.fromiter(hashes, np.uint64, len(rows)).astype(np.uint32)

"""The input of a scan, and the encoding of its hits as integer keys."""

from typing import NamedTuple

import numpy as np

from fusedindex import limits
from fusedindex.errors import LimitError
from fusedindex.types import Array, Bits, Codes, Distances, Rows

TILE_SIZE = 512  # the number of codes that a batch of queries scans together
MAX_FANOUT = 4096  # of groups in a target, and of cells in a group
# A probe's margin and slack are in units of sqrt(PROBE_SCALE * width) bits: 1 bit at width 32.
PROBE_SCALE = 1 / 32

# A hit is one int64 key, `distance << ROW_BITS | row`, so that sorting keys breaks ties by row.
# Where the hits of several queries are mixed, the query's index is in the bits from KEY_BITS up.
ROW_BITS = 36
DISTANCE_BITS = 13
KEY_BITS = ROW_BITS + DISTANCE_BITS
ROW_MASK = (1 << ROW_BITS) - 1
KEY_MASK = (1 << KEY_BITS) - 1
EMPTY_KEY = KEY_MASK - 1  # greater than the key of any hit
# NumPy's operators are faster with 0-d arrays than with Python integers.
_ROW_BITS_ARRAY = np.array(ROW_BITS)
_ROW_MASK_ARRAY = np.array(ROW_MASK)

# Kernels have fixed argument types, so an absent array is an empty one.
NO_CODES = np.empty((0, 0), np.uint8)
NO_INTEGERS = np.empty(0, np.int32)
NO_BITMAP = np.empty(0, np.uint8)
NO_TILES = np.empty((0, 0, 0), np.int64)
_BITMAP_PADDING = np.zeros(8, np.uint8)  # lets a kernel load a word from any byte of a bitmap


class ScanTarget(NamedTuple):
    """Codes in their stored order. A position is an index into `codes`; hits report rows.

    Partitioned codes are ordered by cell, then by descending distance from the cell's centre, then
    by row. The cells are ordered by group. Unpartitioned codes are ordered by row, and their cell
    and group arrays are empty.
    """

    codes: Codes
    first_row: int = 0  # added to every row
    rows: Array = NO_INTEGERS  # int32, the row of each position; empty if the two are equal
    allowed_bitmap: Array = NO_BITMAP  # uint8, one bit per position; empty if all are allowed
    cell_centres: Codes = NO_CODES
    cell_radii: Array = NO_INTEGERS  # int32, the largest distance from each cell's centre
    cell_starts: Array = NO_INTEGERS  # int32, each cell's first position, then the code count
    group_centres: Codes = NO_CODES
    group_starts: Array = NO_INTEGERS  # int32, each group's first cell, then the cell count
    tiles: Array = NO_TILES  # int64, the bit planes of each tile; empty if they are not cached

    def with_mask(self, allowed: Bits | None) -> ScanTarget:
        """Return this target restricted to the positions where `allowed` is true."""
        if allowed is None:
            return self
        bitmap = np.packbits(allowed, bitorder="little")
        return self._replace(allowed_bitmap=np.append(bitmap, _BITMAP_PADDING))

    def take_groups(self, group_count: int) -> ScanTarget:
        """Return the target that consists of the first `group_count` groups."""
        cell_count = self.group_starts[group_count]
        return self._replace(
            codes=self.codes[: self.cell_starts[cell_count]],
            cell_centres=self.cell_centres[:cell_count],
            cell_radii=self.cell_radii[:cell_count],
            cell_starts=self.cell_starts[: cell_count + 1],
            group_centres=self.group_centres[:group_count],
            group_starts=self.group_starts[: group_count + 1],
        )

    def get_rows(self, positions: Rows) -> Rows:
        """Return the row of each of `positions`, in the same shape."""
        rows = self.rows.take(positions).astype(np.int64) if len(self.rows) else positions
        return rows + self.first_row if self.first_row else rows


def create_single_stage(margin: float, slack: float) -> Array:
    """Return the (1, 3) float64 stages of a probe that accepts hits at any distance."""
    return np.array([(margin, slack, limits.MAX_BITS)], np.float64)


def split_keys(keys: Rows) -> tuple[Distances, Rows]:
    """Return the distances and the rows in `keys`. The rows overwrite `keys`."""
    distances = (keys >> _ROW_BITS_ARRAY).astype(np.int32)
    keys &= _ROW_MASK_ARRAY
    return distances, keys


def create_hit_limit_error() -> LimitError:
    return LimitError(
        f"the result would hold more than {limits.MAX_HITS:,} hits: "
        "use a smaller radius, or fewer queries per call"
    )

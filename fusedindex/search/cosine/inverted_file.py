"""The arrays of an inverted file, and their layout.

A vector's projection has its leading principal components, and then the norm of the others. So the
distance between two projections is a lower bound on that between the vectors. Projections are
clustered into cells, and each is stored as a 4-bit residual from its cell's centroid.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fusedindex.types import Array, Floats

LANE_COUNT = 16  # the items in a block, and the rows in a panel
GROUP_SIZE = 64  # the cell count is padded to a multiple of this
MAX_CELLS = 1 << 16
MAX_DIMENSION = 512  # of a projection
MAX_LEVEL = 7  # of a residual, which is stored as `level + MAX_LEVEL`
LEVEL_BITS = 4
LEVELS_PER_WORD = 4  # a word is a uint16
MAX_MATRIX_LEVEL = 127

# A block has one lane for each item, in three rows of 32-bit fields and then in rows of words.
STEP_FIELD = 0  # float32: the unit of the item's levels
BIAS_FIELD = 1  # float32: what its squared distance adds to the centroid's; NaN for padding
ROW_FIELD = 2  # int32
FIELD_COUNT = 3

# A probe visits the cells within a ratio of a reference distance. That is the k-th estimate, but at
# least this multiple of the distance of the cell in which it first had k allowed items. The minimum
# serves a query with k near-duplicates, and one so far away that many cells are about equally near.
FIRST_CELL_FACTOR = 1.1
# Where many cells are that near, each holds fewer hits. So the squared distance of the v-th cell
# counts v ** 2 ** -VISIT_ROOT_COUNT times: that is this many square roots of v.
VISIT_ROOT_COUNT = 4
PROBE_RATIOS = np.geomspace(1, 4, 281)


class QuantizedMatrix(NamedTuple):
    """A matrix of int8 levels, each row of which the kernel multiplies by a vector.

    panels: (row_count / LANE_COUNT, column_count / 2, LANE_COUNT, 2) int8.
    steps: (column_count,) float32, the unit of each column's levels.
    """

    panels: Array
    steps: Floats

    @staticmethod
    def from_values(values: Floats) -> QuantizedMatrix:
        """Quantize `values`, padded with zeros to whole panels and to an even column count."""
        row_count, column_count = values.shape
        values = np.pad(values, ((0, -row_count % LANE_COUNT), (0, column_count % 2)))
        steps = (np.abs(values).max(axis=0) / MAX_MATRIX_LEVEL).astype(np.float32)
        levels = np.rint(values / np.where(steps > 0, steps, 1)).astype(np.int8)
        panels = levels.reshape(-1, LANE_COUNT, len(steps) // 2, 2).swapaxes(1, 2)
        return QuantizedMatrix(np.ascontiguousarray(panels), steps)

    def dequantize_values(self) -> Floats:
        return np.asarray(self.panels.swapaxes(1, 2).reshape(-1, len(self.steps)) * self.steps)


class InvertedFile(NamedTuple):
    """The index of one segment's feature. The arrays are float32 unless noted.

    mean: (width,), which is subtracted before the projection.
    axis_*: the (dimension, width) `QuantizedMatrix` of the principal axes. Its last row is zero.
    norm_floor: (1,), added to the square of a projection's last value. It hides rounding errors.
    centroid_*: the (cell_count, dimension) `QuantizedMatrix`, and each row's squared norm.
    residual_scales: (dimension,). A residual is `step * residual_scales * levels`.
    cell_starts: (cell_count + 1,) int32, each cell's first block, then the block count.
    blocks: (block_count, FIELD_COUNT + dimension / 8, LANE_COUNT) int32.
    gap_fraction: (1,). Distances exceed their estimates, the k-th hit's by some gap. A probe takes
        this fraction of that gap for granted, when it decides which items to score.
    recalls: (2, len(PROBE_RATIOS)), lower bounds on the recall at each ratio: among all the items,
        and under the hardest kind of filter, which allows only those far from their centroids.
    """

    mean: Floats
    axis_panels: Array
    axis_steps: Floats
    norm_floor: Floats
    centroid_panels: Array
    centroid_steps: Floats
    centroid_norms: Floats
    residual_scales: Floats
    cell_starts: Array
    blocks: Array
    gap_fraction: Floats
    recalls: Floats

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array], item_count: int) -> InvertedFile:
        """Return the file in untrusted `arrays`, which are named as its fields.

        Raises ValueError unless they keep the kernel within the bounds of `item_count` items.
        """
        if set(arrays) != set(InvertedFile._fields):
            raise ValueError(
                f"the inverted file has the arrays {sorted(arrays)}, "
                f"expected {sorted(InvertedFile._fields)}"
            )
        file = InvertedFile(**arrays)
        dimension, cell_count = file.residual_scales.size, file.centroid_norms.size
        layout = describe_arrays(file.mean.size, dimension, cell_count, len(file.blocks))
        for name, (dtype, shape) in layout.items():
            array = arrays[name]
            if array.dtype != dtype or array.shape != shape:
                raise ValueError(
                    f"the inverted file's {name} is {array.dtype} {array.shape}, "
                    f"expected {dtype} {shape}"
                )
        starts = file.cell_starts
        if not (
            dimension in range(LANE_COUNT, MAX_DIMENSION + 1, LANE_COUNT)
            and cell_count in range(GROUP_SIZE, MAX_CELLS + 1, GROUP_SIZE)
            and starts[0] == 0
            and starts[-1] == len(file.blocks)
            and (starts[1:] >= starts[:-1]).all()
            # As unsigned integers, negative rows are too large.
            and file.blocks[:, ROW_FIELD].view(np.uint32).max() < item_count
        ):
            raise ValueError("the inverted file points outside its items")
        return file

    def find_probe_ratios(self, recall: float, is_masked: bool) -> tuple[float, float] | None:
        """Return the smallest ratios that attain `recall` without and with a filter, or None."""
        is_attained = self.recalls[0] >= recall
        is_always_attained = is_attained & (self.recalls[int(is_masked)] >= recall)
        if not is_always_attained.any():
            return None
        return PROBE_RATIOS.item(is_attained.argmax()), PROBE_RATIOS.item(
            is_always_attained.argmax()
        )


def describe_arrays(
    width: int, dimension: int, cell_count: int, block_count: int
) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Return the dtype and the shape of each field of an `InvertedFile`."""
    pair_count = -(-width // 2)
    code_row_count = dimension * LEVEL_BITS // 32
    return {
        "mean": ("float32", (width,)),
        "axis_panels": ("int8", (dimension // LANE_COUNT, pair_count, LANE_COUNT, 2)),
        "axis_steps": ("float32", (2 * pair_count,)),
        "norm_floor": ("float32", (1,)),
        "centroid_panels": ("int8", (cell_count // LANE_COUNT, dimension // 2, LANE_COUNT, 2)),
        "centroid_steps": ("float32", (dimension,)),
        "centroid_norms": ("float32", (cell_count,)),
        "residual_scales": ("float32", (dimension,)),
        "cell_starts": ("int32", (cell_count + 1,)),
        "blocks": ("int32", (block_count, FIELD_COUNT + code_row_count, LANE_COUNT)),
        "gap_fraction": ("float32", (1,)),
        "recalls": ("float32", (2, len(PROBE_RATIOS))),
    }

"""The argument and return types of a kernel."""

from typing import NamedTuple

import numpy as np
import pytest

from fusedindex.errors import KernelError
from fusedindex.jit import inline, kernel


class ScaledTable(NamedTuple):
    table: np.ndarray
    factor: float


@inline
def get_scaled_value(scaled, row, column):
    return scaled.table[row][column] * scaled.factor


@kernel
def read_value(width, scaled, row, is_negated):
    return (
        -get_scaled_value(scaled, row, width)
        if is_negated
        else get_scaled_value(scaled, row, width)
    )


TABLE = np.arange(12, dtype=np.int16).reshape(4, 3)


def test_arrays_numbers_and_tuples_are_passed_unchanged():
    read_only = np.frombuffer(TABLE.tobytes(), np.int16).reshape(2, 6)
    assert read_value(2, ScaledTable(TABLE, 0.5), np.int64(3), False) == 5.5
    assert read_value.get_gil_holding_entry(2)(2, ScaledTable(read_only, 2.0), 1, True) == -16


@pytest.mark.parametrize(
    "table",
    [
        TABLE.T,
        TABLE.ravel(),
        TABLE.tolist(),
        *(TABLE.astype(dtype) for dtype in ("i4", "u2", "f2", TABLE.dtype.newbyteorder())),
    ],
)
def test_an_array_of_another_type_or_layout_is_rejected(table):
    read_value(2, ScaledTable(TABLE, 1.0), 0, False)
    with pytest.raises(TypeError):
        read_value(2, ScaledTable(table, 1.0), 0, False)


@pytest.mark.parametrize("arguments", [(0,), ("0", False), (2**70, False)])
def test_a_wrong_argument_count_or_scalar_is_rejected(arguments):
    read_value(2, ScaledTable(TABLE, 1.0), 0, False)
    with pytest.raises(TypeError):
        read_value(2, ScaledTable(TABLE, 1.0), *arguments)


def test_a_kernel_that_needs_numba_at_run_time_is_rejected():
    @kernel
    def print_width(width):
        print(width)

    with pytest.raises(KernelError, match="needs numba"):
        print_width(1)

"""Type aliases for the arrays and callbacks that the subpackages exchange."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Bits = NDArray[np.bool_]  # (n_items, n_bits), or a mask over items
type Codes = NDArray[np.uint8]  # (n_items, n_bits // 8); bit 0 is the lowest bit of byte 0
type Distances = NDArray[np.int32]
type Floats = NDArray[np.floating[Any]]
type Rows = NDArray[np.int64]

type Progress = Callable[[str, int, int], None]
"""A callback that receives a stage's name, its completed steps and its total steps."""

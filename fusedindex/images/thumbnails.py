"""The planes of a thumbnail: an image as one row of bytes, from which all else is derived.

Saved indexes hold these rows, so a change to their meaning needs a new version of the extractor.
Functions take `(n, width)` rows, whose first `PLANES_WIDTH` values are the planes.
"""

from functools import cache

import numpy as np

from fusedindex.types import Array, Bits, Floats

THUMBNAIL_FEATURE = "thumbnail"

LUMINANCE_SIDE = 48
CHROMA_SIDE = 12
BACKGROUND_SIDE = 12
SKETCH_SIDE = 24
ZERO_LEVEL = 128  # the byte that stands for 0 in a signed plane

_LUMINANCE_END = LUMINANCE_SIDE**2
_CHROMA_END = _LUMINANCE_END + 2 * CHROMA_SIDE**2
_BACKGROUND_END = _CHROMA_END + BACKGROUND_SIDE**2
PLANES_WIDTH = _BACKGROUND_END + SKETCH_SIDE**2

_MAX_BLANK_RANGE = 6  # grey levels
_MIN_WEIGHT = 1e-6  # smaller ones would become subnormal numbers, which are slow


def get_luminance(rows: Array) -> Floats:
    """Return `(n, LUMINANCE_SIDE, LUMINANCE_SIDE)` grey levels from 0 to 255."""
    planes = rows[:, :_LUMINANCE_END].astype(np.float32)
    return planes.reshape(-1, LUMINANCE_SIDE, LUMINANCE_SIDE)


def get_chroma(rows: Array) -> Floats:
    """Return the `(n, 2, CHROMA_SIDE, CHROMA_SIDE)` Cb and Cr planes, in which grey is 0."""
    planes = rows[:, _LUMINANCE_END:_CHROMA_END].astype(np.float32) - ZERO_LEVEL
    return planes.reshape(-1, 2, CHROMA_SIDE, CHROMA_SIDE)


def get_background(rows: Array) -> Floats:
    """Return `(n, BACKGROUND_SIDE, BACKGROUND_SIDE)` shares of each cell that are plain.

    They are high between the letters of a page or a screenshot, and low in a photo.
    """
    planes = rows[:, _CHROMA_END:_BACKGROUND_END].astype(np.float32)
    return planes.reshape(-1, BACKGROUND_SIDE, BACKGROUND_SIDE) / 255


def get_sketch(rows: Array) -> Array:
    """Return int8 `(n, SKETCH_SIDE**2)` signed sums of detail too fine for the luminance plane."""
    return (rows[:, _BACKGROUND_END:PLANES_WIDTH].astype(np.int16) - ZERO_LEVEL).astype(np.int8)


def is_blank(rows: Array) -> Bits:
    return np.asarray(np.ptp(rows[:, :_LUMINANCE_END], axis=1) < _MAX_BLANK_RANGE)


@cache
def create_coordinates(side: int) -> Floats:
    """Return `(3, side * side)` homogeneous pixel coordinates: x and y from -1 to 1, and 1."""
    y, x = (np.indices((side, side)).reshape(2, -1) * 2 + 1) / side - 1
    return np.array([x, y, np.ones(side * side)], np.float32)


@cache
def create_resampling_matrix(
    input_size: int, output_size: int, blur: float, span: float = 1, centre: float = 0
) -> Floats:
    """Return `(output_size, input_size)` Gaussian weights that resample a line of pixels.

    `blur` is their standard deviation in output pixels. The part that is taken runs from
    `centre - span` to `centre + span`, where the whole line runs from -1 to 1.
    """
    coordinates = create_coordinates(input_size)[0, :input_size]
    positions = ((coordinates - centre) / span + 1) * output_size / 2 - 0.5
    weights = np.exp(-0.5 * np.square((positions - np.arange(output_size)[:, None]) / blur))
    weights[weights < _MIN_WEIGHT] = 0
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def resample_planes(planes: Floats, side: int, blur: float) -> Floats:
    """Return square `planes` resized to `side` pixels, with a Gaussian `blur` in those pixels."""
    weights = create_resampling_matrix(planes.shape[-1], side, blur)
    return np.asarray(weights @ planes @ weights.T)

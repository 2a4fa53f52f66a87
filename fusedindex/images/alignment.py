"""Aligning one thumbnail with another, to see whether they show the same picture.

A coarse search finds where either might lie within the other, however it is turned or mirrored.
An affine map is then fitted by the inverse compositional form of Lucas and Kanade's method.
Coordinates run from -1 to 1 across an image. Images are `(n, side, side)`, and each has k maps
from its coordinates to the other's: `(n, k, 3, 3)`.
"""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from fusedindex.images.thumbnails import (
    LUMINANCE_SIDE,
    create_coordinates,
    create_resampling_matrix,
    resample_planes,
)
from fusedindex.types import Bits, Floats, Rows

_SEARCH_SIDE = 24  # pixels, of the images in the coarse search
_WINDOW_SIDE = 14  # pixels, of a window in that search
_POSITION_COUNT_BY_SPAN = {1.0: 1, 0.92: 3, 0.84: 3, 0.76: 4, 0.67: 5, 0.57: 7}  # span of a side
_TILTS = (0, -0.13, 0.13, -0.28, 0.28)  # radians
_INITIAL_MAP_COUNT = 3
_MIN_SEARCH_CORRELATION = 0.5
_MIN_FITTED_CORRELATION = 0.42
_COARSE_STEP_COUNT = 3
_FINE_STEP_COUNT = 5
_STEP_SIZE = 1.2  # above 1, because images that differ pull too weakly
_NOISE_LEVEL = 1.5  # grey levels


class Alignment(NamedTuple):
    """The pairs whose images may overlap: `pair_indices` of them, and the rest for these alone.

    `is_swapped` says that the second image lies within the first. `maps` is `(n, 1, 3, 3)`, from
    the inner image to the outer one.
    """

    pair_indices: Rows
    is_swapped: Bits
    maps: Floats


def align_images(first: Floats, second: Floats) -> Alignment:
    """Align the luminance planes `first` and `second`, pair by pair."""
    images = np.array([first, second])
    coarse = filter_band(images, _SEARCH_SIDE)
    searches = _search_windows(*coarse), _search_windows(*coarse[::-1])
    correlations, initial_maps = map(np.array, zip(*searches, strict=True))
    pair_indices = np.flatnonzero(correlations.max(axis=0) > _MIN_SEARCH_CORRELATION)
    inner_sides = correlations.argmax(axis=0)[pair_indices]

    maps, correlations = _refine_maps(
        coarse[inner_sides, pair_indices],
        coarse[1 - inner_sides, pair_indices],
        initial_maps[inner_sides, pair_indices],
        _COARSE_STEP_COUNT,
    )
    fitted = np.flatnonzero(correlations.max(axis=1) > _MIN_FITTED_CORRELATION)
    maps = maps[fitted, correlations[fitted].argmax(axis=1), None]
    pair_indices, inner_sides = pair_indices[fitted], inner_sides[fitted]

    inner = images[inner_sides, pair_indices]
    warped_outer, _ = warp_images(images[1 - inner_sides, pair_indices], maps)
    corrections, _ = _refine_maps(
        filter_band(inner, LUMINANCE_SIDE),
        filter_band(warped_outer, LUMINANCE_SIDE),
        np.broadcast_to(np.eye(3, dtype=np.float32), maps.shape),
        _FINE_STEP_COUNT,
    )
    return Alignment(pair_indices, inner_sides == 1, maps @ corrections)


def filter_band(images: Floats, side: int) -> Floats:
    """Return one frequency band of `images` at `side` pixels, at even local contrast.

    Tones and overlays then count for little.
    """
    blurred = resample_planes(images, side, 0.7)
    band = blurred - resample_planes(blurred, side, 1.2)
    return np.asarray(band / np.sqrt(resample_planes(band * band, side, 1.5) + _NOISE_LEVEL**2))


def warp_images(images: Floats, maps: Floats) -> tuple[Floats, Bits]:
    """Return `images` sampled through their one map each, and which samples fall inside them."""
    values, is_inside = _sample_images(images, maps)
    return values.reshape(images.shape), is_inside.reshape(images.shape)


def _sample_images(images: Floats, maps: Floats) -> tuple[Floats, Bits]:
    """Interpolate `images` bilinearly through `maps`; both results are `(n, k, pixel_count)`."""
    image_count, side = images.shape[:2]
    positions = (side / 2 * maps[:, :, :2]) @ create_coordinates(side) + (side - 1) / 2
    clipped = positions.clip(0, side - 1.001)
    is_inside = np.abs(clipped - positions) < 0.5
    corners = np.floor(clipped)
    x_fractions, y_fractions = (clipped - corners).transpose(2, 0, 1, 3)
    indices = (corners[:, :, 1] * side + corners[:, :, 0]).astype(np.intp)
    indices = indices + side * side * np.arange(image_count)[:, None, None]
    top_left, top_right, bottom_left, bottom_right = (
        images.ravel()[offset:].take(indices) for offset in (0, 1, side, side + 1)
    )
    top = top_left + x_fractions * (top_right - top_left)
    bottom = bottom_left + x_fractions * (bottom_right - bottom_left)
    return top + y_fractions * (bottom - top), is_inside[:, :, 0] & is_inside[:, :, 1]


@cache
def _create_windows() -> tuple[Floats, Floats]:
    """Return the weights that cut every span out of a line, and the map onto each window."""
    spans = [
        (span, centre)
        for span, position_count in _POSITION_COUNT_BY_SPAN.items()
        for centre in np.linspace(span - 1, 1 - span, position_count).tolist()
    ]
    weights = [create_resampling_matrix(_SEARCH_SIDE, _WINDOW_SIDE, 0.5, *span) for span in spans]
    maps = [
        [[x_span, 0, x_centre], [0, y_span, y_centre], [0, 0, 1]]
        for (x_span, x_centre), (y_span, y_centre) in product(spans, repeat=2)
    ]
    return np.vstack(weights), np.array(maps, np.float32)


def _create_rotation(angle: float, x_sign: int = 1) -> list[list[float]]:
    """Return the map that rotates by `angle` radians, and mirrors if `x_sign` is -1."""
    cos, sin = np.cos(angle), np.sin(angle)
    return [[x_sign * cos, -x_sign * sin, 0], [sin, cos, 0], [0, 0, 1]]


@cache
def _create_poses() -> tuple[Floats, Rows, Floats]:
    """Return what puts a window in every pose: each tilt, in its eight turns and mirror images.

    These are the maps of the tilts, the pixel order of each turn, and each pose's inverse map.
    """
    tilts = np.array(list(map(_create_rotation, _TILTS)), np.float32)
    turns = np.array(
        [_create_rotation(turn * np.pi / 2, sign) for turn in range(4) for sign in (1, -1)],
        np.float32,
    )
    indices = np.arange(_WINDOW_SIDE**2, dtype=np.float32).reshape(1, _WINDOW_SIDE, _WINDOW_SIDE)
    pixel_orders = np.rint(_sample_images(indices, turns[None])[0][0]).astype(np.intp)
    return tilts[None], pixel_orders, np.linalg.inv(tilts[:, None] @ turns).reshape(-1, 3, 3)


def _search_windows(inner: Floats, outer: Floats) -> tuple[Floats, Floats]:
    """Return the correlation of `inner` with the best window of `outer`, and the best maps."""
    span_weights, window_maps = _create_windows()
    tilts, pixel_orders, inverse_poses = _create_poses()
    tilted = np.multiply(*_sample_images(resample_planes(inner, _WINDOW_SIDE, 0.5), tilts))
    tilted /= np.sqrt(np.vecdot(tilted, tilted))[..., None] + 1e-3
    shape = len(inner), len(inverse_poses)
    posed = tilted.take(pixel_orders, axis=2).reshape(*shape, -1)
    correlations = np.empty(shape, np.float32)
    best_windows = np.empty(shape, np.intp)
    for index in range(len(inner)):  # one image's windows fill the CPU cache
        strips = (outer[index] @ span_weights.T).reshape(_SEARCH_SIDE, -1, _WINDOW_SIDE)
        windows = (span_weights @ strips.swapaxes(0, 1)).reshape(len(window_maps), -1)
        by_window = posed[index] @ windows.T / np.sqrt(np.vecdot(windows, windows) + 0.1)
        correlations[index] = by_window.max(axis=1)
        best_windows[index] = by_window.argmax(axis=1)
    best_poses = np.argsort(-correlations, axis=1, kind="stable")[:, :_INITIAL_MAP_COUNT]
    maps = window_maps[np.take_along_axis(best_windows, best_poses, 1)] @ inverse_poses[best_poses]
    return correlations.max(axis=1), maps


def _refine_maps(
    template: Floats, moving: Floats, maps: Floats, step_count: int
) -> tuple[Floats, Floats]:
    """Return better `maps` from `template` to `moving`, and their correlations.

    A small overlap lowers the correlation.
    """
    image_count, side = template.shape[:2]
    y_slopes, x_slopes = (np.gradient(template, 2 / side, axis=axis) for axis in (1, 2))
    slopes = np.stack([x_slopes, y_slopes], axis=1).reshape(image_count, 2, 1, side**2)
    jacobian = (slopes * create_coordinates(side)).reshape(image_count, 6, side**2)
    hessian = jacobian @ jacobian.mT + np.eye(6, dtype=np.float32)
    solver = _STEP_SIZE * (np.linalg.inv(hessian) @ jacobian).mT
    expected = template.reshape(image_count, 1, side**2)
    for _ in range(step_count):
        warped, is_inside = _sample_images(moving, maps)
        update = ((warped - expected) * is_inside) @ solver
        maps = maps - maps[..., :2] @ update.reshape(*maps.shape[:2], 2, 3)
    energies = np.vecdot(warped * warped + expected * expected, is_inside) / 2
    return maps, np.vecdot(warped * expected, is_inside) / (energies + 0.1 * side * side)

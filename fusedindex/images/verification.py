"""Geometric verification: whether two thumbnails are copies of one picture.

Photos are copies if their textures agree, whatever was put over a part of one. Marks on a plain
background, such as text, outlines and a window's frame, are shared by many different pictures:
those graphics are copies only if nothing differs.
"""

from functools import reduce

import numpy as np

from fusedindex.images.alignment import align_images, filter_band, warp_images
from fusedindex.images.profile import NO_DIGEST, read_profiles
from fusedindex.images.thumbnails import (
    BACKGROUND_SIDE,
    CHROMA_SIDE,
    LUMINANCE_SIDE,
    PLANES_WIDTH,
    get_background,
    get_chroma,
    get_luminance,
    get_sketch,
    is_blank,
    resample_planes,
)
from fusedindex.types import Array, Bits, Floats

_MAX_LOG_ODDS = 30.0
_PAIR_BATCH_SIZE = 16
_LOG_ODDS_PER_CORRELATION = 40.0
_LOG_ODDS_PER_GREY_LEVEL = 4.0
_LOG_ODDS_PER_PIXEL = 2.0

# Shares of a cell that are plain background.
_MAX_TEXTURED_BACKGROUND = 0.5
_MIN_GRAPHIC_BACKGROUND = 0.35

_MIN_SLOPE = 0.15  # after `filter_band`
_SLOPE_DIRECTIONS = ((0, 1), (1, -1), (1, 0), (1, 1))  # steps in y and x
_MAX_UNRELATED_CORRELATION = 0.33  # of textures that fill the image
_TOLERATED_MISMATCH_SHARE = 0.02
_MISMATCH_PENALTY = 10.0
_MIN_GRAPHIC_CORRELATION = 0.7
_MIN_HUE_CORRELATION = 0.8
_MAX_MOVED_PIXEL_COUNT = 14
_EDGE_TOLERANCE = 0.2  # the share of an edge's height by which resampling may change a pixel

# Grey levels.
_MAX_GRAPHIC_RESIDUAL = 4.0
_MIN_CHANGE_RESIDUAL = 15.0
_MAX_FLAT_RANGE = 1.5
_MIN_CHROMA = 1.7


def verify_pairs(first_rows: Array, second_rows: Array) -> Floats:
    """Return the log-odds that the `(n, width)` thumbnail rows are copies, pair by pair.

    A blank image is a copy only of an identical file.
    """
    first_profiles, second_profiles = read_profiles(first_rows), read_profiles(second_rows)
    is_same_file = first_profiles["file_digest"] == second_profiles["file_digest"]
    is_same_file &= first_profiles["file_digest"] != np.void(NO_DIGEST)
    is_excluded = is_blank(first_rows) | is_blank(second_rows)
    is_excluded |= first_profiles["frames_digest"] != second_profiles["frames_digest"]
    # Two screenshots may show one photo beside different text.
    are_embedded = first_profiles["is_embedded"] & second_profiles["is_embedded"]
    local_changes = _measure_local_change(first_rows[are_embedded], second_rows[are_embedded])
    is_excluded[are_embedded] |= local_changes > 0
    has_same_planes = (first_rows == second_rows)[:, :PLANES_WIDTH].all(axis=1)
    is_copy = is_same_file | (has_same_planes & ~is_excluded)

    log_odds = np.where(is_copy, _MAX_LOG_ODDS, -_MAX_LOG_ODDS)
    undecided = np.flatnonzero(~is_copy & ~is_excluded)
    for start in range(0, len(undecided), _PAIR_BATCH_SIZE):
        batch = undecided[start : start + _PAIR_BATCH_SIZE]
        alignment = align_images(
            get_luminance(first_rows[batch]), get_luminance(second_rows[batch])
        )
        aligned = batch[alignment.pair_indices]
        if len(aligned):
            rows = np.array([first_rows[aligned], second_rows[aligned]])
            inner_rows, outer_rows = np.where(alignment.is_swapped[:, None], rows[::-1], rows)
            log_odds[aligned] = _score_aligned(inner_rows, outer_rows, alignment.maps)
    return log_odds.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)


def _score_aligned(inner_rows: Array, outer_rows: Array, maps: Floats) -> Floats:
    """Return the log-odds of being copies, as photos or as graphics, whichever is higher."""
    warped_outer, is_inside = warp_images(get_luminance(outer_rows), maps)
    luminance = np.array([get_luminance(inner_rows), warped_outer])
    warped_background, _ = warp_images(_upsample_background(outer_rows), maps)
    background = np.array([_upsample_background(inner_rows), warped_background])
    slope_products = _multiply_slopes(filter_band(luminance, LUMINANCE_SIDE), is_inside)
    residuals = _compute_residuals(luminance, is_inside)

    is_textured = background.mean(axis=0) < _MAX_TEXTURED_BACKGROUND
    is_graphic = ~is_textured & (background.min(axis=0) > _MIN_GRAPHIC_BACKGROUND)
    texture_correlation, texture_share = _correlate_slopes(slope_products, is_textured)
    mark_share, mismatch_share = _measure_marks(slope_products[:, 0], is_graphic)
    # A little texture agrees more easily, and among many marks it may be small print or an icon.
    threshold = _MAX_UNRELATED_CORRELATION + (0.02 + 0.5 * mark_share**2) / (texture_share + 1e-3)
    mismatch_excess = np.maximum(mismatch_share - _TOLERATED_MISMATCH_SHARE, 0)
    threshold = threshold + _MISMATCH_PENALTY * mismatch_excess
    moved_count = _count_moved_pixels(luminance, slope_products, residuals)
    photo_tests = (
        _LOG_ODDS_PER_CORRELATION * (texture_correlation - threshold),
        _LOG_ODDS_PER_PIXEL * (_MAX_MOVED_PIXEL_COUNT - moved_count),
    )

    correlation, _ = _correlate_slopes(slope_products, is_inside)
    hue_correlation = _correlate_hues(inner_rows, outer_rows, maps)
    graphic_tests = (
        _LOG_ODDS_PER_CORRELATION * (correlation - _MIN_GRAPHIC_CORRELATION),
        _LOG_ODDS_PER_CORRELATION * (hue_correlation - _MIN_HUE_CORRELATION),
        _LOG_ODDS_PER_GREY_LEVEL * (_MAX_GRAPHIC_RESIDUAL - residuals.max(axis=(1, 2))),
        2 * _LOG_ODDS_PER_GREY_LEVEL * -_measure_local_change(inner_rows, outer_rows),
    )
    return np.asarray(np.maximum(np.min(photo_tests, axis=0), np.min(graphic_tests, axis=0)))


def _upsample_background(rows: Array) -> Floats:
    blur = 0.3 * LUMINANCE_SIDE / BACKGROUND_SIDE
    return resample_planes(get_background(rows), LUMINANCE_SIDE, blur)


def _multiply_slopes(bands: Floats, is_inside: Bits) -> Floats:
    """Return each image's squared slope, and the two slopes' product, in four directions.

    `bands` is `(2, n, side, side)`, and the result `(3, 4, n, side, side)`.
    """
    pixels = np.s_[..., 1:-2, 2:-2]
    products = np.zeros((3, len(_SLOPE_DIRECTIONS), *is_inside.shape), np.float32)
    for direction, (y, x) in enumerate(_SLOPE_DIRECTIONS):
        neighbours = np.s_[..., 1 + y : LUMINANCE_SIDE - 2 + y, 2 + x : LUMINANCE_SIDE - 2 + x]
        is_valid = is_inside[pixels] & is_inside[neighbours]
        first, second = (bands[neighbours] - bands[pixels]) * is_valid
        products[:, direction][pixels] = first * first, second * second, first * second
    return products


def _correlate_slopes(slope_products: Floats, mask: Bits) -> tuple[Floats, Floats]:
    """Return the slopes' correlation within `mask`, and the share of the image that has slopes.

    It is that of the direction where it is lowest, since any two horizons agree in one.
    """
    weights = mask.reshape(len(mask), -1).astype(np.float32)
    flat_products = slope_products.reshape(*slope_products.shape[:2], *weights.shape)
    first_energy, second_energy, covariance = np.vecdot(flat_products, weights)
    correlations = covariance / (np.sqrt(first_energy * second_energy) + 1)
    has_slope = slope_products[:2].mean(axis=1).min(axis=0) > _MIN_SLOPE**2
    return correlations.min(axis=0), (has_slope & mask).mean(axis=(1, 2))


def _measure_marks(slope_products: Floats, is_graphic: Bits) -> tuple[Floats, Floats]:
    """Return the share of the image where both have marks, and the share where those differ."""
    first_energy, second_energy, covariance = resample_planes(slope_products, LUMINANCE_SIDE, 1.5)
    is_marked = (np.minimum(first_energy, second_energy) > (2 * _MIN_SLOPE) ** 2) & is_graphic
    is_mismatch = is_marked & (2 * covariance < np.sqrt(first_energy * second_energy))
    return is_marked.mean(axis=(1, 2)), is_mismatch.mean(axis=(1, 2))


def _compute_residuals(luminance: Floats, is_inside: Bits) -> Floats:
    """Return the differences in grey levels that neither exposure nor a nearby edge explains."""
    pixel_counts = is_inside.sum(axis=(1, 2), keepdims=True, dtype=np.float32) + 1e-6

    def compute_mean(planes: Floats) -> Floats:
        return np.asarray((planes * is_inside).sum(axis=(1, 2), keepdims=True) / pixel_counts)

    blurred = resample_planes(luminance, LUMINANCE_SIDE, 0.6)
    first, second = (planes - compute_mean(planes) for planes in blurred)
    gain = np.sqrt((compute_mean(first * first) + 1e-3) / (compute_mean(second * second) + 1e-3))
    steps = [np.abs(np.roll(first, shift, axis) - first) for shift in (1, -1) for axis in (1, 2)]
    excess = (np.abs(first - gain * second) - _EDGE_TOLERANCE * np.max(steps, axis=0)) * is_inside
    return np.pad(excess[:, 2:-2, 2:-2], ((0, 0), (2, 2), (2, 2)))


def _count_moved_pixels(luminance: Floats, slope_products: Floats, residuals: Floats) -> Array:
    """Return in how many pixels, at least, each image has an object where the other has the scene.

    So do two shots between which a subject moved. What is drawn on a copy is in that one alone, or
    hides the scene under a flat colour.
    """
    summed_products = resample_planes(slope_products.sum(axis=1), LUMINANCE_SIDE, 1)
    first_energy, second_energy, covariance = summed_products
    is_changed = 2 * covariance < np.sqrt(first_energy * second_energy)
    is_changed &= residuals > _MIN_CHANGE_RESIDUAL
    squared_slopes = np.square(np.gradient(luminance, axis=(2, 3))).sum(axis=0)
    energy = resample_planes(squared_slopes, LUMINANCE_SIDE, 1)
    maxima = _reduce_windows(luminance, (2, 4), np.maximum)
    ranges = maxima - _reduce_windows(luminance, (2, 4), np.minimum)
    is_scene = _reduce_windows(ranges, (7, 7), np.minimum) > _MAX_FLAT_RANGE
    is_moved = is_changed & is_scene & (energy[::-1] > 4 * energy)
    return np.asarray(is_moved.sum(axis=(2, 3)).min(axis=0))


def _reduce_windows(planes: Floats, window_shape: tuple[int, int], function: np.ufunc) -> Floats:
    """Apply `function` over a window around each pixel of `(2, n, side, side)` `planes`."""
    padding = [(size // 2, (size - 1) // 2) for size in window_shape]
    padded = np.pad(planes, ((0, 0), (0, 0), *padding), "edge")
    height, width = window_shape
    rows = reduce(function, (padded[..., x : x + LUMINANCE_SIDE] for x in range(width)))
    return reduce(function, (rows[:, :, y : y + LUMINANCE_SIDE] for y in range(height)))


def _correlate_hues(inner_rows: Array, outer_rows: Array, maps: Floats) -> Floats:
    """Return the cosine of the aligned chroma planes, or 1 if either image is grey."""
    warped_planes = [warp_images(plane, maps) for plane in get_chroma(outer_rows).swapaxes(0, 1)]
    outer_chroma, is_inside = np.stack(warped_planes, axis=2)
    first, second = (
        (chroma * is_inside).reshape(len(inner_rows), -1)
        for chroma in (get_chroma(inner_rows), outer_chroma)
    )
    norms = np.linalg.norm([first, second], axis=2)
    are_coloured = norms.min(axis=0) > _MIN_CHROMA * CHROMA_SIDE
    return np.where(are_coloured, np.vecdot(first, second) / (norms.prod(axis=0) + 1), 1)


def _measure_local_change(first_rows: Array, second_rows: Array) -> Floats:
    """Return by how much one cell of the sketches differs beyond their typical difference.

    Compressing and resizing change every cell that has any detail, and another word changes one.
    """
    first, second = get_sketch(first_rows), get_sketch(second_rows)
    changes = np.abs((first - second).astype(np.int16))  # bytes wrap around, as the sums did
    has_detail = (np.abs(first.astype(np.int16)) > 3) | (changes > 0)
    upper_quartiles = np.sort(changes)[np.arange(len(first)), -1 - has_detail.sum(axis=1) // 4]
    return np.asarray(changes.max(axis=1) - 2.5 - 10 * upper_quartiles)

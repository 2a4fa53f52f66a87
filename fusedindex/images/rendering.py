"""Rendering the planes of a thumbnail from an RGB image, and an image from those planes."""

import numpy as np
from PIL import Image

from fusedindex.images import thumbnails
from fusedindex.images.borders import Box, find_content_box, find_embedded_box
from fusedindex.images.thumbnails import (
    BACKGROUND_SIDE,
    CHROMA_SIDE,
    LUMINANCE_SIDE,
    PLANES_WIDTH,
    SKETCH_SIDE,
    ZERO_LEVEL,
)
from fusedindex.types import Array

_CELL_SIDE = 8  # samples, in a cell of the background plane or of the sketch
_TONE_RANGE_PARTS = 24  # of a cell's range of tones, one of which counts as no difference
_MAX_EMBEDDED_SHARE = 0.9  # of the area inside plain borders
_MAX_PHOTO_BACKGROUND = 0.6  # the mean of the background plane, above which content is a graphic
# Each row and each column adds up to zero, so a straight edge counts for nothing.
_SKETCH_SIGNS = np.array([1, -1, -1, 1, 1, 1, -1, -1], np.float32)[
    (np.arange(_CELL_SIDE) + np.array([0, 3, 1, 6, 2, 7, 5, 4])[:, None]) % _CELL_SIDE
]


def locate_picture(luminance: Image.Image) -> tuple[Box, bool]:
    """Return the box that a thumbnail of `luminance` shows, and whether it is in a screenshot."""
    pixels = np.asarray(luminance)
    content_box = find_content_box(pixels)
    photo_box = find_embedded_box(pixels)
    if photo_box is None or photo_box.area > _MAX_EMBEDDED_SHARE * content_box.area:
        return content_box, False
    if _render_background(luminance.crop(photo_box)).mean() > 255 * _MAX_PHOTO_BACKGROUND:
        return content_box, False
    return photo_box, True


def render_planes(image: Image.Image, box: Box | None = None) -> Array:
    """Return the uint8 `(PLANES_WIDTH,)` planes of the part of the RGB `image` in `box`.

    Without `box`, plain borders are trimmed, and the planes that only verification reads stay
    empty: that is enough for training.
    """
    luminance = image.convert("L")
    verification_planes = []
    if box is None:
        box = find_content_box(np.asarray(luminance))
    else:
        verification_planes = [_render_background(luminance.crop(box)), _render_sketch(luminance)]
    grey = luminance.crop(box).resize((LUMINANCE_SIDE, LUMINANCE_SIDE), Image.Resampling.BICUBIC)
    colours = image.resize((CHROMA_SIDE, CHROMA_SIDE), Image.Resampling.BOX, box).convert("YCbCr")
    chroma = np.asarray(colours).transpose(2, 0, 1)[1:]
    values = np.concatenate([np.asarray(grey), chroma, *verification_planes], axis=None)
    planes = np.ones(PLANES_WIDTH, np.uint8)
    planes[: len(values)] = np.maximum(values, 1)  # an index keeps 255 levels exactly
    return planes


def render_image(row: Array, side: int) -> Image.Image:
    """Return the RGB image, `side` pixels square, that the thumbnail `row` shows."""
    planes = (
        *thumbnails.get_luminance(row[None]),
        *(thumbnails.get_chroma(row[None])[0] + ZERO_LEVEL),
    )
    bands = (Image.fromarray(np.rint(plane).clip(0, 255).astype(np.uint8)) for plane in planes)
    resized = [band.resize((side, side), Image.Resampling.LANCZOS) for band in bands]
    return Image.merge("YCbCr", resized).convert("RGB")


def _sample_cells(luminance: Image.Image, side: int, resampling: Image.Resampling) -> Array:
    """Return uint8 `(side**2, _CELL_SIDE**2)` samples of the cells of `luminance`, row by row."""
    samples = np.asarray(luminance.resize((side * _CELL_SIDE,) * 2, resampling))
    lines = samples.view(f"V{_CELL_SIDE}").reshape(side, _CELL_SIDE, side)  # each is copied whole
    return lines.swapaxes(1, 2).copy().view(np.uint8).reshape(side**2, -1)


def _render_background(luminance: Image.Image) -> Array:
    """Return the share, from 0 to 255, of each cell's pixels that have about its median tone."""
    cells = _sample_cells(luminance, BACKGROUND_SIDE, Image.Resampling.NEAREST)
    tones = np.sort(cells.astype(np.int32))  # narrower integers are sorted without SIMD
    tolerances = 1 + (tones[:, -1:] - tones[:, :1]) // _TONE_RANGE_PARTS
    is_background = np.abs(tones - tones[:, _CELL_SIDE**2 // 2, None]) <= tolerances
    return np.asarray(255 * is_background.sum(axis=1) // _CELL_SIDE**2, np.uint8)


def _render_sketch(luminance: Image.Image) -> Array:
    """Return each cell's pixels added with fixed signs: another word or digit changes the sum."""
    cells = _sample_cells(luminance, SKETCH_SIDE, Image.Resampling.BOX)
    sums = cells.astype(np.float32) @ _SKETCH_SIGNS.ravel()
    return np.asarray((sums.astype(np.int32) // 2 + ZERO_LEVEL) % 256, np.uint8)

"""Cheap descriptors of thumbnails, each invariant to something that the others are not.

Each maps `(n, width)` thumbnail rows to `(n, column_count)` float32, the same for a mirror image
and after a quarter turn. Saved encoders read these columns, so a change needs a new version of
the extractor.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from fusedindex.images.thumbnails import (
    CHROMA_SIDE,
    create_coordinates,
    get_chroma,
    get_luminance,
    resample_planes,
)
from fusedindex.types import Array, Floats

_BATCH_SIZE = 64  # images whose planes fit in the CPU cache
_NOISE_LEVEL = 2.0  # grey levels: weaker contrast is not amplified

_LAYOUT_SIDE = 10
_GRADIENT_INPUT_SIDE = 32
_GRADIENT_SIDE = 6
_DIRECTION_COUNT = 8
_COLOUR_SIDE = 6
_RING_INPUT_SIDE = 24
_RING_COUNT = 4
_HARMONIC_COUNT = 4
_EVEN_PLANE_COUNT = 6  # planes that a mirror leaves as they are
_RING_PLANE_COUNT = _EVEN_PLANE_COUNT + 2
_TONE_BIN_COUNT = 12
_HUE_BIN_COUNT = 8
_TINT_BIN_COUNT = 9


class Descriptor(NamedTuple):
    compute: Callable[[Array], Floats]
    column_count: int


def compute_layout(rows: Array) -> Floats:
    """Return where the image is lighter and darker than its surroundings."""
    cells = resample_planes(get_luminance(rows), _LAYOUT_SIDE, 0.55)
    contrast = cells - 0.8 * resample_planes(cells, _LAYOUT_SIDE, 2) - 0.2 * _compute_mean(cells)
    return _fold_symmetries(_compress_contrast(contrast)[:, None])


def compute_gradients(rows: Array) -> Floats:
    """Return how much each part of the image brightens in each direction."""
    luminance = resample_planes(get_luminance(rows), _GRADIENT_INPUT_SIDE, 0.5)
    energies = _split_directions(*_compute_slopes(luminance), _DIRECTION_COUNT)
    cells = np.sqrt(resample_planes(energies, _GRADIENT_SIDE, 0.5))
    return _fold_symmetries(cells / (_compute_mean(cells) + 1e-3) - 1, has_directions=True)


def compute_rings(rows: Array) -> Floats:
    """Return how brightness, colour and edges vary along circles around the centre.

    The amplitude of each harmonic, and its product with the next ring's, are invariant to rotation.
    """
    luminance = resample_planes(get_luminance(rows), _RING_INPUT_SIDE, 0.5)
    x, y = create_coordinates(_RING_INPUT_SIDE)[:2].reshape(2, _RING_INPUT_SIDE, _RING_INPUT_SIDE)
    y_slopes, x_slopes = _compute_slopes(luminance)
    radii = np.hypot(x, y)
    radial = (x_slopes * x + y_slopes * y) / radii
    tangential = (y_slopes * x - x_slopes * y) / radii
    chroma = _compress_contrast(resample_planes(get_chroma(rows), _RING_INPUT_SIDE, 1))
    even_planes = [
        _compress_contrast(luminance - _compute_mean(luminance)),
        *chroma.swapaxes(0, 1),
        np.hypot(radial, tangential),
        radial,
        radial**2 - tangential**2,
    ]
    odd_planes = [tangential, 2 * radial * tangential]  # which a mirror negates
    planes = np.stack([*even_planes, *odd_planes], axis=1)
    coefficients = planes.reshape(len(rows), _RING_PLANE_COUNT, -1) @ _create_ring_basis()
    coefficients = coefficients.reshape(
        len(rows), _RING_PLANE_COUNT, _RING_COUNT, 1 + _HARMONIC_COUNT, 2
    )
    harmonics = coefficients[:, :, :, 1:]
    ring_products = np.vecdot(harmonics[:, :, 1:], harmonics[:, :, :-1])
    parts = (
        coefficients[:, :_EVEN_PLANE_COUNT, :, 0, 0],
        np.linalg.norm(harmonics, axis=-1),
        ring_products / np.sqrt(np.abs(ring_products) + 1e-4),
    )
    return np.hstack([part.reshape(len(rows), -1) for part in parts])


def compute_colour(rows: Array) -> Floats:
    """Return where the image is redder and bluer than it is on average."""
    cells = resample_planes(get_chroma(rows), _COLOUR_SIDE, 0.5)
    deviations = cells - 0.8 * cells.mean(axis=(2, 3), keepdims=True)
    return _fold_symmetries(_compress_contrast(deviations))


def compute_palette(rows: Array) -> Floats:
    """Return a joint histogram of tones and hues."""
    blue, red = get_chroma(rows).swapaxes(0, 1)
    luminance = resample_planes(get_luminance(rows), CHROMA_SIDE, 0.4).reshape(len(rows), 1, -1)
    bin_centres = np.linspace(0, 255, _TONE_BIN_COUNT, dtype=np.float32)[:, None]
    tones = np.maximum(1 - np.abs(luminance - bin_centres) / bin_centres[1], 0)
    scale = 1 / (np.hypot(blue, red) + 4 * _NOISE_LEVEL)
    hues = _split_directions(blue * scale, red * scale, _HUE_BIN_COUNT)
    hues = hues.reshape(len(rows), _HUE_BIN_COUNT, -1)
    counts = np.concatenate([tones @ hues.mT, tones.sum(axis=2, keepdims=True) / 4], axis=2)
    return np.asarray(np.sqrt(counts / CHROMA_SIDE**2).reshape(len(rows), -1))


def compute_tints(rows: Array) -> Floats:
    """Return a histogram of chromaticity, which does not depend on the illumination's strength."""
    luminance = resample_planes(get_luminance(rows), CHROMA_SIDE, 0.4)
    chromaticity = (get_chroma(rows) / (luminance[:, None] + 20)).reshape(len(rows), 2, 1, -1)
    bin_centres = np.linspace(-0.3, 0.3, _TINT_BIN_COUNT, dtype=np.float32)[:, None]
    bins = np.maximum(1 - np.abs(chromaticity - bin_centres) / 0.1, 0)
    return np.asarray(np.sqrt(bins[:, 0] @ bins[:, 1].mT / CHROMA_SIDE**2).reshape(len(rows), -1))


DESCRIPTORS = {
    "layout": Descriptor(compute_layout, _LAYOUT_SIDE**2),
    "gradients": Descriptor(compute_gradients, _DIRECTION_COUNT * _GRADIENT_SIDE**2),
    "rings": Descriptor(
        compute_rings,
        _EVEN_PLANE_COUNT * _RING_COUNT
        + _RING_PLANE_COUNT * _HARMONIC_COUNT * (2 * _RING_COUNT - 1),
    ),
    "colour": Descriptor(compute_colour, 2 * _COLOUR_SIDE**2),
    "palette": Descriptor(compute_palette, _TONE_BIN_COUNT * (_HUE_BIN_COUNT + 1)),
    "tints": Descriptor(compute_tints, _TINT_BIN_COUNT**2),
}


def compute_descriptor(name: str, rows: Array) -> Floats:
    """Return the descriptor `name` of the thumbnail `rows`."""
    descriptor = DESCRIPTORS[name]
    values = np.empty((len(rows), descriptor.column_count), np.float32)
    for start in range(0, len(rows), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        values[batch] = descriptor.compute(rows[batch])
    return values


def _compute_mean(planes: Floats) -> Floats:
    """Return each image's mean over all other axes of `planes`, keeping the dimensions."""
    return np.asarray(planes.mean(axis=tuple(range(1, planes.ndim)), keepdims=True))


def _compress_contrast(planes: Floats) -> Floats:
    """Return `planes` at unit contrast, saturating so that a sticker cannot dominate."""
    return np.asarray(np.tanh(planes / (1.5 * _compute_mean(np.abs(planes)) + _NOISE_LEVEL / 2)))


def _compute_slopes(luminance: Floats) -> tuple[Floats, Floats]:
    """Return the gradient in y and in x, with strong ones limited to about 1."""
    y_slopes, x_slopes = np.gradient(luminance, axis=(1, 2))
    magnitudes = np.hypot(y_slopes, x_slopes)
    scale = 1 / (magnitudes + _compute_mean(magnitudes) / 2 + _NOISE_LEVEL / 4)
    return y_slopes * scale, x_slopes * scale


def _split_directions(y_values: Floats, x_values: Floats, direction_count: int) -> Floats:
    """Return `(n, direction_count, side, side)` squared components along evenly spread angles."""
    angles = np.linspace(0, 2 * np.pi, direction_count, endpoint=False, dtype=np.float32)
    angles = angles[:, None, None]
    components = x_values[:, None] * np.cos(angles) + y_values[:, None] * np.sin(angles)
    return np.asarray(np.square(np.maximum(components, 0)))


@cache
def _create_ring_basis() -> Floats:
    """Return `(pixels, rings x harmonics x 2)` cosines and sines; the first harmonic is flat."""
    x, y = create_coordinates(_RING_INPUT_SIDE)[:2]
    radii = np.linspace(0.12, 0.95, _RING_COUNT)[:, None]
    rings = np.exp(-0.5 * np.square((np.hypot(x, y) - radii) / (0.55 * (radii[1] - radii[0]))))
    rings = np.where(rings > 1e-4, rings, 0) / rings.sum(axis=1, keepdims=True)
    phases = np.arange(1 + _HARMONIC_COUNT)[:, None] * np.arctan2(y, x)
    basis = rings[:, None, None] * np.stack([np.cos(phases), np.sin(phases)], axis=1)
    return np.ascontiguousarray(basis.reshape(-1, _RING_INPUT_SIDE**2).T, np.float32)


def _fold_symmetries(cells: Floats, has_directions: bool = False) -> Floats:
    """Return the sums and absolute differences of the halves of `(n, planes, side, side)` `cells`.

    The halves are left and right, top and bottom, and either side of the diagonal. With
    `has_directions`, each plane is a direction, so a mirror permutes the planes too.
    """
    plane_count = cells.shape[1]
    half_side = cells.shape[-1] // 2

    def mirror_directions(planes: Floats, turn_share: float) -> Floats:
        if not has_directions:
            return planes
        return planes[:, (int(turn_share * plane_count) - np.arange(plane_count)) % plane_count]

    def fold_quadrants(planes: Floats) -> Floats:
        mirrored = mirror_directions(planes, 1 / 2)[..., ::-1]
        flipped = [mirror_directions(each, 0)[:, :, ::-1] for each in (planes, mirrored)]
        a, b, c, d = (each[..., :half_side, :half_side] for each in (planes, mirrored, *flipped))
        return np.hstack([a + b + c + d, *np.abs([a - b + c - d, a + b - c - d, a - b - c + d])])

    folded = fold_quadrants(cells)
    transposed = fold_quadrants(mirror_directions(cells, 1 / 4).mT)
    is_lower = np.tri(half_side, dtype=bool)
    combined = np.where(is_lower, folded + transposed, np.abs(folded - transposed))
    return combined.reshape(len(folded), -1)

"""Random edits of images: each image and its edited copies are a group to train on."""

import io
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from fusedindex.images.rendering import render_image, render_planes
from fusedindex.types import Array

_WORKING_SIDE = 80  # pixels, at which edits are made
_EDIT_COUNT_PROBABILITIES = (0.45, 0.4, 0.15)  # of one, two and three edits to a copy
_RESAMPLING = Image.Resampling.BILINEAR


def _choose_colour(rng: Generator) -> tuple[int, ...]:
    colours = (0, 0, 0), (255, 255, 255), tuple(rng.integers(256, size=3).tolist())
    return colours[rng.integers(len(colours))]


def _crop_image(image: Image.Image, rng: Generator) -> Image.Image:
    margins = rng.uniform(0, rng.uniform(0.05, 0.3), 4)
    if rng.random() < 0.3:  # to another aspect ratio
        margins = np.tile(rng.permutation([rng.uniform(0.05, 0.2), 0]), 2)
        margins = margins * rng.uniform(0.7, 1.2, 4)
    left, top, right, bottom = margins * np.tile(image.size, 2)
    return image.crop((left, top, image.width - right, image.height - bottom))


def _rotate_image(image: Image.Image, rng: Generator) -> Image.Image:
    degrees = rng.normal(0, 10)
    is_expanded = rng.random() < 0.3
    return image.rotate(degrees, _RESAMPLING, is_expanded, fillcolor=_choose_colour(rng))


def _warp_perspective(image: Image.Image, rng: Generator) -> Image.Image:
    corners = np.array([0, 0, 0, 1, 1, 1, 1, 0]) + rng.normal(0, 0.05, 8)
    quad = (corners * np.tile(image.size, 4)).tolist()
    colour = _choose_colour(rng)
    return image.transform(image.size, Image.Transform.QUAD, quad, _RESAMPLING, fillcolor=colour)


def _add_border(image: Image.Image, rng: Generator) -> Image.Image:
    """Add a border, with a mark on it half of the time, which keeps it from being trimmed."""
    widths = rng.uniform(0, 0.16, 4) * _WORKING_SIDE * (rng.random(4) < 0.7)
    bordered = ImageOps.expand(image, tuple(widths.astype(int).tolist()), _choose_colour(rng))
    if rng.random() < 0.5:
        ImageDraw.Draw(bordered).rectangle((0, 0, *rng.uniform(2, 8, 2)), _choose_colour(rng))
    return bordered


def _add_overlay(image: Image.Image, rng: Generator) -> Image.Image:
    """Add a banner, a sticker or a watermark."""
    width_share = rng.uniform(0.15, 1)
    height_share = rng.uniform(0.08, min(0.2 / width_share, 0.4))
    size = np.array([width_share, height_share]) * image.size
    corner = rng.random(2) * (image.size - size)
    edited = image.copy()
    canvas = ImageDraw.Draw(edited, "RGBA")
    draw_shape = canvas.rectangle if rng.random() < 0.7 else canvas.ellipse
    colour = _choose_colour(rng)
    alpha = min(int(rng.integers(80, 500)), 255)
    draw_shape((*corner, *(corner + size)), (*colour, alpha))
    return edited


def _add_strokes(image: Image.Image, rng: Generator) -> Image.Image:
    """Add strokes in a horizontal band, as of a pen or of large letters."""
    band_height = rng.uniform(0.1, 1)
    point_count = int(rng.integers(3, 6) / band_height)
    points = rng.random((point_count, 2)) * (1, band_height)
    points = points + np.array([0, rng.uniform(0, 1 - band_height)])
    edited = image.copy()
    coordinates = (points * image.size).ravel().tolist()
    ImageDraw.Draw(edited).line(coordinates, _choose_colour(rng), int(rng.integers(1, 3)))
    return edited


def _adjust_tones(image: Image.Image, rng: Generator) -> Image.Image:
    """Change gamma, exposure, contrast and white balance."""
    gamma, gain, contrast = np.exp(rng.normal(0, 0.27, 3))
    channel_gains = np.exp(rng.normal(0, rng.choice([0.01, 0.1]), (3, 1)))
    curves = (np.linspace(0, 1, 256) ** gamma * gain * channel_gains - 0.45) * contrast + 0.45
    return image.point((255 * curves.clip(0, 1)).astype(int).ravel().tolist())


def _adjust_colours(image: Image.Image, rng: Generator) -> Image.Image:
    """Change the saturation, apply a tint such as sepia, or rotate the hues."""
    choice = rng.random()
    if choice < 0.6:
        return ImageEnhance.Color(image).enhance(max(rng.uniform(-0.6, 2), 0))
    if choice < 0.8:
        tint = tuple(rng.integers(90, 165, 3).tolist())
        return ImageOps.colorize(image.convert("L"), "black", "white", tint)
    hue, saturation, value = image.convert("HSV").split()
    rotated_hue = hue.point(np.roll(np.arange(256), int(rng.normal(0, 40))).tolist())
    return Image.merge("HSV", (rotated_hue, saturation, value)).convert("RGB")


def _apply_filter(image: Image.Image, rng: Generator) -> Image.Image:
    match int(rng.integers(5)):
        case 0:
            return ImageOps.equalize(image)
        case 1:
            return ImageOps.posterize(image, int(rng.integers(2, 5)))
        case 2:
            return image.filter(ImageFilter.UnsharpMask(rng.uniform(1, 4)))
        case 3:
            return image.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1.5)))
    vignette = Image.radial_gradient("L").resize(image.size).point(lambda level: level * 0.7)
    return Image.composite(Image.new("RGB", image.size), image, vignette)


def _compress_with_noise(image: Image.Image, rng: Generator) -> Image.Image:
    noise = rng.normal(0, rng.uniform(0, 10), (image.height, image.width, 1))
    noisy = Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))
    file = io.BytesIO()
    noisy.save(file, "JPEG", quality=int(rng.integers(30, 95)))
    return Image.open(file).convert("RGB")


# Mirroring, quarter turns and stretching are absent, since they change no descriptor.
_EDIT_WEIGHTS: dict[Callable[[Image.Image, Generator], Image.Image], float] = {
    _crop_image: 3,
    _rotate_image: 1.5,
    _warp_perspective: 0.7,
    _add_border: 1,
    _add_overlay: 1.5,
    _add_strokes: 0.7,
    _adjust_tones: 2,
    _adjust_colours: 1.5,
    _apply_filter: 1,
    _compress_with_noise: 0.7,
}


def create_edited_copies(row: Array, copy_count: int, rng: Generator) -> list[Array]:
    """Return the planes of `copy_count` randomly edited copies of the thumbnail `row`."""
    original = render_image(row, _WORKING_SIDE)
    edits = list(_EDIT_WEIGHTS)
    weights = np.array(list(_EDIT_WEIGHTS.values()))
    choices = rng.choice(len(_EDIT_COUNT_PROBABILITIES), copy_count, p=_EDIT_COUNT_PROBABILITIES)
    copies = []
    for edit_count in 1 + choices:
        image = original
        for index in rng.choice(len(edits), edit_count, replace=False, p=weights / weights.sum()):
            image = edits[index](image, rng)
        copies.append(render_planes(image))
    return copies


def generate_scene(rng: Generator) -> Array:
    """Return the planes of a synthetic scene: shapes of all sizes, in a few related colours."""
    base_colour = rng.uniform(40, 210) + rng.normal(0, 18, 3)

    def generate_colours(*shape: int) -> Array:
        colours = base_colour + rng.normal(0, 45, (*shape, 1)) + rng.normal(0, 14, (*shape, 3))
        return np.asarray(colours.clip(0, 255), np.uint8)

    size = _WORKING_SIDE, _WORKING_SIDE
    image = Image.fromarray(generate_colours(3, 2)).resize(size, Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(image, "RGBA")
    shape_count = int(rng.integers(15, 90))
    for rank, colour in enumerate(generate_colours(shape_count).tolist(), 2):
        corners = rng.normal(0.5, 0.3, 2) + rng.normal(0, 0.6 * rank**-0.6, (5, 2))
        alpha = int(rng.integers(100, 256))
        canvas.polygon((corners * _WORKING_SIDE).ravel().tolist(), (*colour, alpha))
    return render_planes(image)

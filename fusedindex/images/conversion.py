"""Converting Pillow images of any mode to 8-bit RGB, without losing what they show."""

from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image

from fusedindex.types import Array

_STRIP_PIXELS = 1 << 20  # converted at a time, so that a large image is never copied whole
_SAMPLE_SIZE = (320, 320)  # pixels, on which the tone curve and the backdrop are chosen
_FULL_SCALES = (1, 255, 4095, 65535)
_MIN_TONE_COUNT = 32  # that a full scale must keep apart
_BACKDROP_TONES = (255, 128, 0)  # in order of preference
_MIN_ALPHA_STEP = 32
_MIN_VISIBLE_CONTRAST = 0.04  # of a step in alpha
_MAX_HIDDEN_EDGE_SHARE = 0.02


def has_high_bit_depth(image: Image.Image) -> bool:
    return image.mode[0] in "IF"


def is_opaque_rgb(image: Image.Image) -> bool:
    return image.mode == "RGB" and not image.has_transparency_data


def iter_rgb_strips(image: Image.Image, height_multiple: int) -> Iterator[tuple[int, Image.Image]]:
    """Yield the top row and the RGB pixels of each horizontal strip of `image`.

    Every top row is a multiple of `height_multiple`.
    """
    if is_opaque_rgb(image):
        yield 0, image
        return
    sample = image.resize(_SAMPLE_SIZE, Image.Resampling.NEAREST)
    apply_tone_curve = _fit_tone_curve(sample) if has_high_bit_depth(image) else None
    backdrop_tone = None
    if image.has_transparency_data and apply_tone_curve is None:
        backdrop_tone = _choose_backdrop_tone(sample)
    strip_height = height_multiple * (_STRIP_PIXELS // (image.width * height_multiple) + 1)
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        if apply_tone_curve is not None:
            strip = Image.fromarray(apply_tone_curve(_read_values(strip)).astype(np.uint8))
        if backdrop_tone is not None:
            strip = _flatten_alpha(strip, backdrop_tone)
        yield top, strip.convert("RGB")


def _read_values(image: Image.Image) -> Array:
    return np.nan_to_num(np.asarray(image, np.float64))


def _fit_tone_curve(sample: Image.Image) -> Callable[[Array], Array]:
    """Return a map from the values of `sample` to 0 to 255, since Pillow would clip them.

    It is linear where the values use a standard full scale. Other values, such as depths or
    radiances, are equalized, which no offset, unit or outlier affects.
    """
    values = np.sort(_read_values(sample), axis=None)
    full_scale = next((scale for scale in _FULL_SCALES if values[-1] < scale + 1), _FULL_SCALES[-1])

    def scale_linearly(pixels: Array) -> Array:
        return np.asarray(np.rint(pixels.clip(0, full_scale) * (255 / full_scale)))

    distinct_values = np.unique(values)
    is_in_range = values[0] >= 0 and values[-1] <= full_scale
    tone_count = len(np.unique(scale_linearly(distinct_values)))
    if is_in_range and tone_count >= min(_MIN_TONE_COUNT, len(distinct_values)):
        return scale_linearly
    quantiles = distinct_values[np.linspace(0, len(distinct_values) - 1, 256).astype(np.intp)]
    return quantiles[:-1].searchsorted


def _flatten_alpha(image: Image.Image, backdrop_tone: int) -> Image.Image:
    backdrop = Image.new("RGBA", image.size, (backdrop_tone,) * 3)
    return Image.alpha_composite(backdrop, image.convert("RGBA"))


def _choose_backdrop_tone(sample: Image.Image) -> int:
    """Return the first grey level on which the outlines in the alpha of `sample` stay visible."""
    alpha_steps = _measure_steps(sample.convert("RGBA").getchannel("A"))
    is_edge = alpha_steps >= _MIN_ALPHA_STEP

    def count_hidden_edges(tone: int) -> float:
        tone_steps = _measure_steps(_flatten_alpha(sample, tone).convert("L"))
        is_hidden = is_edge & (tone_steps < _MIN_VISIBLE_CONTRAST * alpha_steps)
        return max(float(is_hidden.sum()), _MAX_HIDDEN_EDGE_SHARE * float(is_edge.sum()))

    return min(_BACKDROP_TONES, key=count_hidden_edges)


def _measure_steps(band: Image.Image) -> Array:
    """Return the absolute differences between all adjacent pixels of `band`."""
    values = np.asarray(band, np.int16)
    return np.abs(np.concatenate([np.diff(values, axis=0), np.diff(values, axis=1)], axis=None))

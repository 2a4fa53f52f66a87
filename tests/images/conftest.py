"""Pictures that training's own generator and edits do not make."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont


def create_scene(seed, size=(240, 180)):
    """Coloured clouds, with detail at every scale."""
    rng, total = np.random.default_rng(seed), np.zeros((size[1], size[0], 3))
    for cells in (3, 6, 12, 24, 48):
        noise = 128 + rng.normal(0, 35, (cells, cells, 1)) + rng.normal(0, 15, (cells, cells, 3))
        layer = Image.fromarray(noise.clip(0, 255).astype(np.uint8))
        total += np.asarray(layer.resize(size, Image.Resampling.BICUBIC)) - 128.0
    return Image.fromarray((128 + 0.6 * total).clip(0, 255).astype(np.uint8))


def draw_text(image, box, line_count, colour, rng, font_size=14):
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(font_size)
    for line in range(line_count):
        text = "".join(rng.choice(list("abcdefghilmnoprstuw    "), box[2]))
        draw.text((box[0], box[1] + line * font_size * 1.5), text, colour, font)


def create_page(seed):
    image = Image.new("RGB", (620, 877), "white")
    draw_text(image, (50, 60, 90), 42, "black", np.random.default_rng(seed), 12)
    return image


def create_window(seed, lines=4):
    """The same window each time, with a few other lines in it."""
    image = Image.new("RGB", (1280, 720), (245, 245, 245))
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 1280, 50), (40, 60, 120))
    draw.rectangle((0, 50, 260, 720), (60, 60, 66))
    draw_text(image, (20, 80, 24), 20, "white", np.random.default_rng(999))
    draw_text(image, (300, 90, 70), lines, "black", np.random.default_rng(seed))
    return image


@pytest.fixture(scope="session")
def generators():
    return SimpleNamespace(
        create_scene=create_scene, create_page=create_page, create_window=create_window
    )

"""The edits that `images.py` makes copies with. Each takes an RGB image and a random generator."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps


def shrink_and_compress(image, rng):
    size = [int(side * rng.uniform(0.3, 0.7)) for side in image.size]
    file = io.BytesIO()
    image.resize(size).save(file, "JPEG", quality=int(rng.integers(15, 50)))
    return Image.open(file)


def shift_exposure(image, rng):
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(rng.uniform(0.5, 1.5))
    return image


def crop_image(image, rng):
    """Remove up to a fifth from each side."""
    left, top, right, bottom = rng.uniform(0, 0.2, 4) * np.tile(image.size, 2)
    return image.crop((left, top, image.width - right, image.height - bottom))


def add_meme_text(image, rng):
    """Write a line of random capitals at the top, and one at the bottom."""
    edited = image.copy()
    canvas = ImageDraw.Draw(edited)
    font = ImageFont.load_default(image.height // 7)
    for relative_top in (0.02, 0.8):
        text = "".join(rng.choice(list("ABCDEHKMNORST  "), 14))
        position = (5, relative_top * image.height)
        canvas.text(position, text, "white", font, stroke_width=2, stroke_fill=0)
    return edited


def add_scribble(image, rng):
    edited = image.copy()
    coordinates = (rng.random((6, 2)) * image.size).ravel().tolist()
    ImageDraw.Draw(edited).line(coordinates, "red", image.width // 60)
    return edited


def add_blurred_bars(image, rng):
    """Pad to a square with a blurred enlargement of the image, as video sites do."""
    side = max(image.size)
    square = image.resize((side, side)).filter(ImageFilter.GaussianBlur(side / 20))
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square


def embed_in_post(image, rng):
    """Add white margins with a line of text above and below, as in a social media post."""
    margins = (10, image.height // 5, 10, image.height // 6)
    post = ImageOps.expand(image, margins, "white")
    for top in (8, post.height - 18):
        ImageDraw.Draw(post).text((10, top), f"posted {rng.integers(60)} minutes ago", "black")
    return post


def apply_pixelation(image, rng):
    grid_size = [int(side * rng.uniform(35, 60) / max(image.size)) for side in image.size]
    cells = image.resize(grid_size, Image.Resampling.BOX)
    return cells.resize(image.size, Image.Resampling.NEAREST)


EDITS = {
    "shrink and JPEG": shrink_and_compress,
    "exposure": shift_exposure,
    "crop": crop_image,
    "rotate": lambda image, rng: image.rotate(rng.uniform(-15, 15), Image.Resampling.BICUBIC),
    "mirror": lambda image, rng: ImageOps.mirror(image),
    "letterbox": lambda image, rng: ImageOps.pad(image, (max(image.size),) * 2),
    "square crop": lambda image, rng: ImageOps.fit(image, (min(image.size),) * 2),
    "quarter turn": lambda image, rng: image.rotate(90 * int(rng.integers(1, 4)), expand=True),
    "meme text": add_meme_text,
    "scribble": add_scribble,
    "blurred bars": add_blurred_bars,
    "in a post": embed_in_post,
    "pixelate": apply_pixelation,
    "dither": lambda image, rng: image.convert("1"),
    "oil paint": lambda image, rng: image.filter(ImageFilter.MedianFilter(7)),
    "swap channels": lambda image, rng: Image.merge("RGB", image.split()[::-1]),
}

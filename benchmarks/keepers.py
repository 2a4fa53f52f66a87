"""How often the first photo of a group is the original, among copies with misleading sizes.

python benchmarks/keepers.py PHOTOS           # copies of another size, format, crop or quality
python benchmarks/keepers.py PHOTOS --edits   # retouched copies

Names and modification times are random, so only a file's content identifies the original.
"""

import argparse
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from fusedindex import FusedIndex, Images

RESAMPLING_FILTERS = [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS]
MAX_COPY_COUNT = 3
SCREEN_SIZE = (540, 1170)
VIEWPORT_SIZE = (540, 850)


def resize_image(image, scale, rng):
    size = round(image.width * scale), round(image.height * scale)
    return image.resize(size, RESAMPLING_FILTERS[rng.integers(len(RESAMPLING_FILTERS))])


def crop_image(image, rng):
    left, top, right, bottom = rng.uniform(0.01, 0.15, 4) * np.tile(image.size, 2)
    return image.crop((left, top, image.width - right, image.height - bottom))


def create_enlarged_thumbnail(image, rng):
    scale = rng.uniform(0.25, 0.6)
    thumbnail = resize_image(image, scale, rng)
    return resize_image(thumbnail, rng.choice([1, 1.5, 2]) / scale, rng)


def apply_pixelation(image, rng):
    cells = resize_image(image, rng.uniform(0.15, 0.3), rng)
    return cells.resize(image.size, Image.Resampling.NEAREST)


def add_caption(image, rng):
    captioned = image.copy()
    corner = rng.uniform(0, 0.3) * image.width, rng.uniform(0, 0.85) * image.height
    ImageDraw.Draw(captioned).text(corner, "SUMMER SALE", "white", font_size=image.height / 8)
    return captioned


def take_screenshot(image, rng):
    """Return `image` as a phone's photo viewer shows it."""
    screen = Image.new("RGB", SCREEN_SIZE, str(rng.choice(["black", "white"])))
    photo = ImageOps.contain(image, VIEWPORT_SIZE)
    screen.paste(photo, ((screen.width - photo.width) // 2, (screen.height - photo.height) // 2))
    for top, text in ((10, "12:05"), (70, "Albums"), (1120, "Edit     Send")):
        ImageDraw.Draw(screen).text((20, top), text, (40, 110, 255), font_size=22)
    return screen


COPY_KINDS = {
    "shrunk": lambda image, rng: resize_image(image, rng.uniform(0.25, 0.9), rng),
    "enlarged": lambda image, rng: resize_image(image, rng.choice([1.25, 1.5, 2, 3]), rng),
    "enlarged thumbnail": create_enlarged_thumbnail,
    "cropped": crop_image,
    "cropped and enlarged": lambda image, rng: resize_image(crop_image(image, rng), 1.6, rng),
    "converted": lambda image, rng: image,
    "recompressed": lambda image, rng: image,
}
EDIT_KINDS = {
    "border": lambda image, rng: ImageOps.expand(image, image.width // 12, "white"),
    "screenshot": take_screenshot,
    "grey": lambda image, rng: ImageOps.grayscale(image),
    "tilt": lambda image, rng: image.rotate(rng.uniform(2, 10), Image.Resampling.BICUBIC),
    "caption": add_caption,
    "exposure": lambda image, rng: ImageEnhance.Brightness(image).enhance(rng.choice([0.7, 1.3])),
    "sharpened": lambda image, rng: image.filter(ImageFilter.UnsharpMask()),
    "pixelated": apply_pixelation,
    "denoised": lambda image, rng: image.filter(ImageFilter.MedianFilter(5)),
    "mirror": lambda image, rng: ImageOps.mirror(image),
}


def choose_encoding(kind, rng):
    """Return a suffix and a quality. A converted copy is mostly larger than its original."""
    if kind == "recompressed":
        return "jpg", int(rng.integers(20, 75))
    if kind == "converted":
        return str(rng.choice(["png", "bmp", "tif", "webp", "jpg"])), int(rng.choice([95, 100]))
    return str(rng.choice(["jpg", "jpg", "png", "webp"])), int(rng.choice([60, 75, 90, 95]))


def create_library(photo_paths, edits, directory, rng):
    """Write each of `photo_paths` to `directory`, with copies by random kinds of `edits`.

    Returns the kind of each file by its name: "original", or a key of `edits`.
    """
    kinds_by_name = {}

    def register_file(suffix, kind):
        path = directory / f"{rng.integers(1 << 60):016x}.{suffix}"
        kinds_by_name[path.name] = kind
        return path

    for photo_path in photo_paths:
        shutil.copy(photo_path, register_file("jpg", "original"))
        with Image.open(photo_path) as file:
            image = file.convert("RGB")
        copy_count = rng.integers(MAX_COPY_COUNT) + 1
        for kind in rng.choice(list(edits), copy_count, replace=False).tolist():
            suffix, quality = choose_encoding(kind, rng)
            save_options = {"quality": quality} if suffix in ("jpg", "webp") else {}
            edited = edits[kind](image, rng)
            edited.save(register_file(suffix, kind), **save_options)
    for name in kinds_by_name:
        modification_time = int(rng.integers(1 << 30))
        os.utime(directory / name, (0, modification_time))
    return kinds_by_name


def report_keepers(directory, kinds_by_name):
    """Print how often our keeper is the original, beside the largest file of each group."""
    photos = Images(directory)
    index = FusedIndex().train(photos)
    index.add(photos, photos.ids, photos.metadata)
    groups = index.duplicates()

    def count_pixels(name):
        with Image.open(directory / name) as image:
            return image.width * image.height

    def count_bytes(name):
        return (directory / name).stat().st_size

    keepers_by_rule = {
        "fusedindex": [group[0] for group in groups],
        "most pixels": [max(sorted(group), key=count_pixels) for group in groups],
        "most bytes": [max(group, key=count_bytes) for group in groups],
    }
    print(f"{len(kinds_by_name):,} files in {len(groups):,} groups")
    for rule, keepers in keepers_by_rule.items():
        kind_counts = Counter(kinds_by_name[name] for name in keepers)
        original_count = kind_counts.pop("original", 0)
        print(f"{rule}: the original in {original_count / len(groups):.1%}")
        print("  otherwise:", dict(kind_counts.most_common()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a directory of different JPEG photos")
    parser.add_argument("--edits", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    photo_paths = sorted(options.photos.glob("*.jpg"))
    edits = EDIT_KINDS if options.edits else COPY_KINDS
    rng = np.random.default_rng(options.seed)
    with tempfile.TemporaryDirectory() as library_path:
        directory = Path(library_path)
        kinds_by_name = create_library(photo_paths, edits, directory, rng)
        report_keepers(directory, kinds_by_name)


if __name__ == "__main__":
    main()

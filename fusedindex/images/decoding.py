"""Decoding files and Pillow images into rows of the `thumbnail` feature."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from itertools import batched
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import xxhash

from fusedindex.errors import InputError, LimitError, MissingExtraError

try:
    from PIL import ExifTags, UnidentifiedImageError
    from PIL import Image as Image
except ImportError as error:
    raise MissingExtraError("photos need Pillow: pip install 'fusedindex[images]'") from error

from fusedindex.images.conversion import has_high_bit_depth, is_opaque_rgb, iter_rgb_strips
from fusedindex.images.discovery import RAW_SUFFIXES, compute_file_digest
from fusedindex.images.profile import (
    append_profile,
    create_profile,
    measure_periodicities,
    measure_quantization,
    measure_tail_energies,
)
from fusedindex.images.rendering import locate_picture, render_planes
from fusedindex.limits import MAX_FRAME_PIXELS, MAX_PIXELS
from fusedindex.types import Array

# Pillow reads other formats too, some of them by running a program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "PPM", "JPEG2000", "AVIF", "HEIF")
WORKING_SIDE = 320  # pixels: a large JPEG is decoded at the smallest scale that has as many
_LOSSLESS_FORMATS = ("PNG", "TIFF", "BMP", "PPM")
_WEB_FORMATS = ("WEBP", "GIF", "AVIF")  # in which no camera saves
_SMALL_IMAGE_PIXELS = 2_000_000  # up to which a JPEG is always decoded at full size
_LARGE_IMAGE_PIXELS = 16_000_000  # above which only one image is decoded at a time
_CLIPPING_MARGIN = 3  # levels, at either end of a channel's range
_REDUCED_RESOLUTION_FLAG = 1  # of TIFF's NewSubfileType
_EXIF_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)
_large_image_lock = Lock()


def decode_row(source: Path | Image.Image, *, full_size: bool = False) -> Array:
    """Return the uint8 `(ROW_WIDTH,)` thumbnail and profile of `source`.

    With `full_size`, the profile of a large JPEG covers its finest detail too, at several times
    the cost. Raises an `InputError` with the cause if `source` cannot be read.
    """
    profile = create_profile()
    with _open_image(source) as image:
        size = image.size
        if isinstance(source, Path) and not full_size and size[0] * size[1] > _SMALL_IMAGE_PIXELS:
            image.draft(None, (WORKING_SIDE, WORKING_SIDE))
        profile["decoded_scale"] = image.width / max(size[0], 1)
        with _load_pixels(image):
            reduced, luminance = _reduce_image(image, WORKING_SIDE)
            profile["tail_energies"] = measure_tail_energies(luminance)
            # A JPEG that was decoded at a reduced size has lost its pixel grid and its blocks.
            exact_pixels = luminance if profile["decoded_scale"] == 1 else luminance[:0]
            profile["periodicities"] = measure_periodicities(exact_pixels)
            quantization = measure_quantization(exact_pixels, _read_quantization_steps(image))
            profile["quantization_step"], profile["requantization"] = quantization
            del luminance, exact_pixels
        if profile["decoded_scale"] == 1:
            size = image.size  # Pillow turns a TIFF upright as it loads it
        exif = _read_exif(image)
        is_sideways = exif.get(ExifTags.Base.Orientation) in _SIDEWAYS_ORIENTATIONS
        profile["width"], profile["height"] = size[::-1] if is_sideways else size
        profile["has_camera_exif"] = bool(exif.get(ExifTags.Base.Model))
        _describe_encoding(image, profile)
        if isinstance(source, Path):
            profile["file_digest"] = compute_file_digest(source)
            profile["byte_count"] = source.stat().st_size
            profile["is_link"] = source.is_symlink()
    upright = _turn_upright(reduced, exif)
    box, profile["is_embedded"] = locate_picture(upright.convert("L"))
    profile["content_share"] = box.area / (upright.width * upright.height)
    profile["clipped_share"] = _measure_clipped_share(upright.crop(box))
    return append_profile(render_planes(upright, box), profile)


def decode_preview(path: Path, side: int) -> Image.Image:
    """Return the first frame at `path`, upright and in RGB, reduced towards `side` pixels."""
    with _open_image(path) as image:
        image.draft(None, (side, side))
        with _load_pixels(image):
            return _turn_upright(_reduce_image(image, side)[0], _read_exif(image))


@cache
def _list_formats() -> list[str]:
    with suppress(ImportError):
        from pillow_heif import register_heif_opener

        register_heif_opener()
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


@contextmanager
def _open_image(source: Path | Image.Image) -> Iterator[Image.Image]:
    """Open `source`, and turn any failure to read it, in the block too, into an `InputError`."""
    try:
        if isinstance(source, Image.Image):
            yield source
            return
        if not source.is_file():  # opening a pipe would block
            raise InputError("it is not a regular file")
        with source.open("rb") as file, Image.open(file, formats=_list_formats()) as image:
            if source.suffix.lower() in RAW_SUFFIXES or _is_raw_container(image):
                raise InputError("it is a camera RAW file, of which Pillow reads only a preview")
            yield image
    except InputError:
        raise
    except UnidentifiedImageError:
        is_heic = isinstance(source, Path) and source.suffix.lower() in (".heic", ".heif")
        if is_heic and "HEIF" not in _list_formats():
            raise InputError("HEIC needs a plug-in: pip install pillow-heif") from None
        raise InputError("it is damaged, or not an image") from None
    except Exception as error:  # decoders raise all kinds on damaged files
        raise InputError(getattr(error, "strerror", None) or str(error) or repr(error)) from error


def _is_raw_container(image: Image.Image) -> bool:
    """Return whether `image` is a TIFF whose first page only previews its main image."""
    if image.format != "TIFF":
        return False
    tags = image.getexif()
    is_preview = tags.get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_RESOLUTION_FLAG
    return bool(is_preview) or ExifTags.Base.DNGVersion in tags


@contextmanager
def _load_pixels(image: Image.Image) -> Iterator[None]:
    """Decode the current frame of `image`. Other large images wait until the block ends."""
    pixel_count = image.width * image.height
    if not 0 < pixel_count <= MAX_PIXELS:
        raise LimitError(f"it has {pixel_count:,} pixels, but must have 1 to {MAX_PIXELS:,}")
    with _large_image_lock if pixel_count > _LARGE_IMAGE_PIXELS else nullcontext():
        image.load()
        yield


def _reduce_image(image: Image.Image, side: int) -> tuple[Image.Image, Array]:
    """Return `image` in RGB, reduced towards `side` pixels, and its luminance at full size."""
    factor = max(min(image.size) // side, 1)
    if factor == 1 and is_opaque_rgb(image):
        return image.copy(), np.asarray(image.convert("L"))
    reduced = Image.new("RGB", (-(-image.width // factor), -(-image.height // factor)))
    luminance = np.empty((image.height, image.width), np.uint8)
    for top, strip in iter_rgb_strips(image, factor):
        reduced.paste(strip.reduce(factor), (0, top // factor))
        luminance[top : top + strip.height] = np.asarray(strip.convert("L"))
    return reduced, luminance


def _read_quantization_steps(image: Image.Image) -> Array:
    """Return the `(64,)` luminance table of a JPEG, and ones for any other `image`."""
    tables = getattr(image, "quantization", None)
    return np.maximum(tables[min(tables)], 1) if tables else np.ones(64)


def _read_exif(image: Image.Image) -> dict[int, Any]:
    tags = (ExifTags.Base.Orientation, ExifTags.Base.Model)
    try:
        exif = image.getexif()
        return {tag: exif.get(tag) for tag in tags}
    except Exception:  # damaged EXIF data does not affect the pixels
        return {}


def _turn_upright(image: Image.Image, exif: dict[int, Any]) -> Image.Image:
    transposition = _EXIF_TRANSPOSITIONS.get(exif.get(ExifTags.Base.Orientation, 1))
    return image if transposition is None else image.transpose(transposition)


def _describe_encoding(image: Image.Image, profile: Array) -> None:
    """Set the fields of `profile` that follow from the format, mode and frames of `image`."""
    profile["is_lossless"] = image.format is None or image.format in _LOSSLESS_FORMATS
    profile["is_web_format"] = image.format in _WEB_FORMATS
    profile["has_high_bit_depth"] = has_high_bit_depth(image)
    profile["has_transparency"] = _has_transparent_pixels(image)
    profile["frame_count"] = frame_count = getattr(image, "n_frames", 1)
    # The further frames of a camera's JPEG are previews, gain maps or a stereo view.
    if frame_count > 1 and image.format != "MPO":
        profile["frames_digest"] = _compute_frames_digest(image, frame_count)


def _has_transparent_pixels(image: Image.Image) -> bool:
    if "A" not in image.getbands() or image.mode == "LAB":
        return image.has_transparency_data
    return any(image.getchannel("A").histogram()[:255])


def _compute_frames_digest(image: Image.Image, frame_count: int) -> bytes:
    """Return a hash of the pixels of all the frames of `image`, whatever its format."""
    digest = xxhash.xxh3_128()
    current_index = image.tell()
    pixel_count = 0
    for index in range(frame_count):
        image.seek(index)
        pixel_count += image.width * image.height
        if pixel_count > MAX_FRAME_PIXELS:
            raise LimitError(f"its {frame_count:,} frames have over {MAX_FRAME_PIXELS:,} pixels")
        with _load_pixels(image):
            frame = image if has_high_bit_depth(image) else image.convert("RGBA")
            digest.update(repr(frame.size).encode() + frame.tobytes())
    image.seek(current_index)
    return digest.digest()


def _measure_clipped_share(image: Image.Image) -> float:
    """Return the share of the channel values of the RGB `image` that are about 0 or 255."""
    counts = image.histogram()
    unclipped = (
        band[_CLIPPING_MARGIN:-_CLIPPING_MARGIN] for band in batched(counts, 256, strict=True)
    )
    return 1 - sum(map(sum, unclipped)) / sum(counts)

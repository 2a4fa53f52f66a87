"""Discovering image files, naming them, and recognizing them again."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from fusedindex.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

_DIGEST_BLOCK_BYTES = 1 << 16
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif", ".tif", ".tiff"}
    | {".bmp", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"}
)
# Most of these are TIFF containers, of which Pillow would read a small preview as the image.
RAW_SUFFIXES = frozenset(
    {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mos", ".nef"}
    | {".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"}
)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

type ImagePath = str | os.PathLike[str]
type ImageSource = ImagePath | Image | Iterable[ImagePath] | Iterable[Image]
type Skipped = dict[str | int, str]


class Stamp(NamedTuple):
    """The metadata by which a file is known again. `file` is absolute, and has no links."""

    file: str | None = None
    file_bytes: int | None = None
    file_modified: datetime | None = None


class Photo(NamedTuple):
    """An image to decode. `source` is an absolute path, or a Pillow image."""

    id: str | int
    source: Any
    stamp: Stamp = Stamp()


def find_photos(source: ImageSource) -> tuple[list[Photo], Skipped]:
    """Return the images of `source`, and the reason for each directory entry that is left out.

    One directory's images are named by their paths within it, others by their paths as given, and
    Pillow images by their positions.
    """
    root = Path(source) if isinstance(source, str | os.PathLike) and Path(source).is_dir() else None
    entries: list[Any]
    if isinstance(source, str | os.PathLike) or _is_pillow_image(source):
        entries = [source]
    elif isinstance(source, Iterable) and not isinstance(source, bytes):
        entries = list(source)
    else:
        raise InputError(f"expected a directory, paths or Pillow images, not {source!r:.80}")
    if entries and all(map(_is_pillow_image, entries)):
        return [Photo(position, image) for position, image in enumerate(entries)], {}
    skipped: Skipped = {}
    photos: list[Photo] = []
    explicit_rows: set[int] = set()
    for entry in entries:
        if not isinstance(entry, str | os.PathLike):
            raise InputError(f"expected all paths or all Pillow images, but got {entry!r:.80}")
        path = Path(entry)
        if not os.path.lexists(path):
            raise InputError(f"{str(path)!r} does not exist")
        if path.is_dir():
            photos += [_create_photo(file, root) for file in _walk_images(path, root, skipped)]
        else:
            explicit_rows.add(len(photos))
            photos.append(_create_photo(path, None))
    return _remove_repeated_files(photos, explicit_rows, skipped), skipped


def format_path(path: Path, root: Path | None = None) -> str:
    """Return `path` below `root` with forward slashes, and escapes for undecodable bytes."""
    relative_path = path.relative_to(root) if root else path
    return relative_path.as_posix().encode(errors="backslashreplace").decode()


def read_stamp(path: Path) -> Stamp:
    """Return the present stamp of `path`, without size and time if those cannot be read."""
    file = format_path(Path(os.path.realpath(path)))
    try:
        status = path.stat()
        modified = _EPOCH + timedelta(microseconds=status.st_mtime_ns // 1000)
    except OSError, OverflowError, ValueError:
        return Stamp(file)
    return Stamp(file, status.st_size, modified)


def compute_file_digest(path: Path) -> bytes:
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while block := file.read(_DIGEST_BLOCK_BYTES):
            digest.update(block)
    return digest.digest()


def get_stamps(metadata: Mapping[str, Sequence[Any] | Any], item_count: int) -> list[Stamp]:
    """Return the stamps that the columns of `metadata` hold for `item_count` items."""
    columns = (metadata.get(name, [None] * item_count) for name in Stamp._fields)
    return [
        Stamp(file, size, modified) if isinstance(file, str) else Stamp()
        for file, size, modified in zip(*columns, strict=True)
    ]


def _create_photo(path: Path, root: Path | None) -> Photo:
    return Photo(format_path(path, root), path.absolute(), read_stamp(path))


def _remove_repeated_files(
    photos: list[Photo], explicit_rows: set[int], skipped: Skipped
) -> list[Photo]:
    """Return `photos` with each file once, since a file must not pass for a copy of itself.

    Those at `explicit_rows` were named by the caller, and all stay.
    """
    owners: dict[str | None, Photo] = {}
    priorities = [
        (row not in explicit_rows, photo.source.is_symlink(), row)
        for row, photo in enumerate(photos)
    ]
    for *_, row in sorted(priorities):
        owners.setdefault(photos[row].stamp.file, photos[row])
    remaining = []
    for row, photo in enumerate(photos):
        owner = owners[photo.stamp.file]
        if photo is owner or row in explicit_rows:
            remaining.append(photo)
        elif photo.id != owner.id:
            skipped[photo.id] = f"it is the same file as {owner.id!r}"
    return remaining


def _is_pillow_image(value: Any) -> bool:
    return hasattr(value, "getbands")


def _walk_images(directory: Path, root: Path | None, skipped: Skipped) -> Iterator[Path]:
    """Yield the possible images below `directory` by name, and add the rest to `skipped`."""

    def record_error(error: OSError) -> None:
        skipped[format_path(Path(error.filename), root)] = str(error.strerror)

    def filter_entries(parent: str, names: list[str], are_directories: bool) -> Iterator[Path]:
        for path in (Path(parent, name) for name in sorted(names)):
            if reason := _get_skip_reason(path, are_directories):
                skipped[format_path(path, root)] = reason
            else:
                yield path

    for parent, directory_names, file_names in os.walk(directory, onerror=record_error):
        directory_names[:] = [path.name for path in filter_entries(parent, directory_names, True)]
        yield from filter_entries(parent, file_names, False)


def _get_skip_reason(path: Path, is_directory: bool) -> str | None:
    """Return why `path` is not read. A file without a suffix is identified by its content."""
    suffix = path.suffix.lower()
    if path.name.startswith("."):
        return "it is hidden"
    if is_directory:
        return "it is a link to a directory" if path.is_symlink() else None
    if suffix in RAW_SUFFIXES:
        return "it is a camera RAW file"
    return None if not suffix or suffix in IMAGE_SUFFIXES else "it has no image suffix"

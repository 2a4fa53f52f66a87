"""`Images`: the feature extractor for photos."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fusedindex import parallel
from fusedindex.errors import InputError
from fusedindex.extraction import Description, ExtractedFeature
from fusedindex.images.descriptors import DESCRIPTORS, compute_descriptor
from fusedindex.images.discovery import ImageSource, Photo, Skipped, Stamp, find_photos
from fusedindex.images.profile import ROW_WIDTH
from fusedindex.images.thumbnails import PLANES_WIDTH, THUMBNAIL_FEATURE
from fusedindex.types import Array, Progress, Rows
from fusedindex.validation import check_threads

if TYPE_CHECKING:
    from PIL.Image import Image

_FILES_PER_THREAD = 32  # between two progress reports
_MAX_NAMED_FILES = 5  # in a message about skipped files

type DecodingResult = Array | str  # a thumbnail row, or why there is none


class Images(Mapping[str, ExtractedFeature]):
    """The features of a directory of photos, of paths, or of Pillow images.

    `ids` has each one's path within the directory, its path as given, or its position. `metadata`
    has each file's absolute path, size and modification time. `skipped` says, by id, why each
    other file was left out; a warning says so too.
    """

    ids: Array
    metadata: dict[str, Array]
    skipped: Skipped

    def __init__(
        self, source: ImageSource, *, threads: int | None = None, progress: Progress | None = None
    ) -> None:
        photos, skipped = find_photos(source)
        self._store_results(photos, decode_photos(photos, threads, progress), skipped)
        self.warn_skipped()

    @classmethod
    def from_decoded(
        cls, photos: Sequence[Photo], results: Iterable[DecodingResult], skipped: Skipped
    ) -> Self:
        """Return the images of `photos` that the caller chose, or decoded elsewhere."""
        images = cls.__new__(cls)
        images._store_results(photos, results, skipped)
        return images

    def warn_skipped(self) -> Self:
        """Warn of the skipped files, if there are any, and return `self`."""
        if self.skipped:
            files = _format_skipped(self.skipped)
            message = f"skipped {len(self.skipped):,} that cannot be read as photos{files}"
            warnings.warn(message, stacklevel=3)
        return self

    def _store_results(
        self, photos: Sequence[Photo], results: Iterable[DecodingResult], skipped: Skipped
    ) -> None:
        rows = np.empty((len(photos), ROW_WIDTH), np.uint8)
        decoded_photos: list[Photo] = []
        for photo, result in zip(photos, results, strict=True):
            if isinstance(result, str):
                skipped[photo.id] = result
            else:
                rows[len(decoded_photos)] = result
                decoded_photos.append(photo)
        if not decoded_photos:
            raise InputError(f"found no photos to read{_format_skipped(skipped)}")
        rows = rows[: len(decoded_photos)]
        rows.flags.writeable = False
        ids = [photo.id for photo in decoded_photos]
        are_files = isinstance(ids[0], str)
        self.ids = np.array(ids, object if are_files else np.int64)
        self.metadata = {
            name: np.array([photo.stamp[index] for photo in decoded_photos], object)
            for index, name in enumerate(Stamp._fields if are_files else ())
        }
        self.skipped = skipped
        names = *DESCRIPTORS, THUMBNAIL_FEATURE
        self._features = {name: _ImageFeature(name, rows, self.ids) for name in names}

    def __getitem__(self, name: str) -> ExtractedFeature:
        return self._features[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        """Return the number of features, as any mapping does. There are `len(ids)` photos."""
        return len(self._features)

    def __repr__(self) -> str:
        return f"<Images: {len(self.ids):,} photos>"


def decode_source(source: Path | Image) -> DecodingResult:
    from fusedindex.images.decoding import decode_row  # needs Pillow

    try:
        return decode_row(source)
    except InputError as error:
        return str(error)


def decode_photos(
    photos: Sequence[Photo], threads: int | None, progress: Progress | None
) -> Iterator[DecodingResult]:
    """Yield the result for each of `photos`, which `threads` threads decode in batches."""
    thread_count = check_threads(threads)
    if photos and isinstance(photos[0].id, int):  # a caller's images may share one open file
        thread_count = 1
    batch_size = _FILES_PER_THREAD * thread_count
    for start in range(0, len(photos), batch_size):
        sources = [photo.source for photo in photos[start : start + batch_size]]
        yield from parallel.run_jobs(decode_source, sources, thread_count)
        if progress:
            progress("decoding", start + len(sources), len(photos))


def _format_skipped(skipped: Skipped) -> str:
    """Return a colon and the first of `skipped` with their reasons, or nothing if it is empty."""
    entries = [f"{id!r} ({reason})" for id, reason in list(skipped.items())[:_MAX_NAMED_FILES]]
    if len(skipped) > _MAX_NAMED_FILES:
        entries.append("...")
    return f": {', '.join(entries)}" if entries else ""


class _ImageFeature(ExtractedFeature):
    """The descriptor `name`, computed from thumbnail `rows` when it is read; or those rows."""

    def __init__(self, name: str, rows: Array, ids: Array) -> None:
        self._name = name
        self._rows = rows
        self.ids = ids
        self.description = {"kind": "images", "version": 2 if rows.shape[1] == ROW_WIDTH else 1}
        if name == THUMBNAIL_FEATURE:
            self.shape = len(rows), rows.shape[1]
            self.dtype = rows.dtype
        else:
            self.shape = len(rows), DESCRIPTORS[name].column_count

    def __getitem__(self, rows: Any) -> Any:
        selected = self._rows[rows]
        if self._name == THUMBNAIL_FEATURE:
            return selected
        values = compute_descriptor(self._name, np.atleast_2d(selected))
        return values.reshape(*selected.shape[:-1], self.shape[1])

    def conform_to(self, saved: Description) -> Self:
        """Return the feature without profiles for an index whose `saved` version has none."""
        if saved.get("version") != 1:
            return self
        assert self.ids is not None
        return type(self)(self._name, self._rows[:, :PLANES_WIDTH], self.ids)

    def select_items(self, rows: slice | Rows) -> Self:
        assert self.ids is not None
        return type(self)(self._name, self._rows[rows], self.ids[rows])

"""The files that an index of photos knows: which are new, changed or gone."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

from fusedindex.conversion import to_object_array
from fusedindex.errors import InputError
from fusedindex.extraction import ExtractedFeature
from fusedindex.images.application import read_stored_bytes
from fusedindex.images.dataset import DecodingResult, Images
from fusedindex.images.discovery import Photo, Stamp, find_photos, format_path, get_stamps
from fusedindex.images.profile import ROW_WIDTH
from fusedindex.images.stored import StoredImage, create_stored_images
from fusedindex.images.thumbnails import THUMBNAIL_FEATURE
from fusedindex.index import FusedIndex
from fusedindex.io.reader import Collection
from fusedindex.io.sources import reorder_source
from fusedindex.types import Array

type ItemId = int | str
type Decoder = Callable[[Sequence[Photo]], Iterator[DecodingResult]]


@dataclass(frozen=True)
class IndexedFiles:
    """The `stamps` of an index's files, by id."""

    stamps: dict[ItemId, Stamp]

    @classmethod
    def from_index(cls, index: FusedIndex) -> IndexedFiles:
        ids = index.ids().tolist()
        return cls(dict(zip(ids, get_stamps(index.metadata(), len(ids)), strict=True)))

    def list_missing(self) -> list[ItemId]:
        """Return the ids of the files that are gone."""
        return [id for id, stamp in self.stamps.items() if _is_missing(stamp)]

    def assign_ids(self, photos: Sequence[Photo], root: str, upsert: bool) -> Iterator[Photo]:
        """Yield `photos`, from the directory `root`, with the ids that they are to be added under.

        A known file keeps its id. No other file takes that, unless `upsert`, since two directories
        share many names.
        """
        ids_by_file = {stamp.file: id for id, stamp in self.stamps.items()}
        used_ids = {ids_by_file[p.stamp.file] for p in photos if p.stamp.file in ids_by_file}
        for photo in photos:
            item_id = ids_by_file.get(photo.stamp.file)
            if item_id is None:
                choices = photo.id, format_path(Path(root, str(photo.id))), str(photo.stamp.file)
                available = (
                    choice
                    for choice in choices
                    if choice not in used_ids and (upsert or self._is_available(choice, photo))
                )
                item_id = str(next(available, photo.stamp.file))
                used_ids.add(item_id)
            yield photo._replace(id=item_id)

    def _is_available(self, item_id: ItemId, photo: Photo) -> bool:
        """Return whether `item_id` is unused, or was that of `photo` before its directory moved."""
        old = self.stamps.get(item_id, Stamp())
        return old.file is None or (_is_missing(old) and old.file_bytes == photo.stamp.file_bytes)


def _is_missing(stamp: Stamp) -> bool:
    # A backslash may stand for an undecodable byte, and such a name cannot be looked up.
    return stamp.file is not None and "\\" not in stamp.file and not os.path.lexists(stamp.file)


def read_stored_images(index: FusedIndex, ids: Sequence[ItemId]) -> list[StoredImage]:
    snapshot = index.working_copy.snapshot
    rows = read_stored_bytes(snapshot, THUMBNAIL_FEATURE, snapshot.get_rows(ids))
    return create_stored_images(rows, snapshot.read_metadata(ids))


def read_photos(
    paths: Sequence[str], decode: Decoder, index: FusedIndex | None = None, upsert: bool = False
) -> tuple[Images, set[ItemId]]:
    """Return the photos at `paths`, and the ids of those that `index` holds unchanged.

    Those are not decoded. They keep their rows, so that other files can be joined to the photos,
    until `remove_unchanged`.
    """
    photos, skipped = find_photos(paths[0] if len(paths) == 1 else paths)
    photos = list({photo.stamp.file: photo for photo in photos}.values())
    unchanged_ids: set[ItemId] = set()
    if index is not None:
        files = IndexedFiles.from_index(index)
        root = paths[0] if len(paths) == 1 and Path(paths[0]).is_dir() else ""
        photos = list(files.assign_ids(photos, root, upsert))
        if not upsert:
            unchanged_ids = {p.id for p in photos if files.stamps.get(p.id) == p.stamp}
    results = decode([photo for photo in photos if photo.id not in unchanged_ids])
    placeholder = np.zeros(ROW_WIDTH, np.uint8)
    rows = (placeholder if photo.id in unchanged_ids else next(results) for photo in photos)
    return Images.from_decoded(photos, rows, skipped), unchanged_ids


def remove_unchanged(
    items: Collection, unchanged_ids: set[ItemId], index: FusedIndex
) -> Collection:
    """Return `items` without `unchanged_ids`. A changed photo keeps its other metadata."""
    assert items.ids is not None
    rows = np.flatnonzero([id not in unchanged_ids for id in items.ids.tolist()])
    ids = items.ids[rows]
    stored_ids = set(index.ids().tolist())
    changed = np.flatnonzero([id in stored_ids for id in ids.tolist()])
    metadata = {name: values[rows] for name, values in (items.metadata or {}).items()}
    for name, values in index.metadata(ids[changed]).items():
        if name not in metadata:
            metadata[name] = np.full(len(rows), None)
            metadata[name][changed] = to_object_array(values)
    features = {
        name: source.select_items(rows)
        if isinstance(source, ExtractedFeature)
        else reorder_source(source, rows)
        for name, source in items.items()
    }
    return replace(items, features=features, ids=ids, metadata=metadata)


def get_directory_labels(ids: Array | None) -> Array:
    """Return each photo's first directory below the one that holds all `ids`."""
    if ids is None:
        raise InputError("--folder-labels needs photos, with --images")
    directories = [PurePosixPath(str(id)).parent.parts for id in ids.tolist()]
    depth = len(os.path.commonprefix(directories))  # noqa: RUF071
    if all(len(parts) == depth for parts in directories):
        raise InputError("--folder-labels needs photos in several directories, one for each class")
    for item_id, parts in zip(ids.tolist(), directories, strict=True):
        if len(parts) == depth:
            raise InputError(f"--folder-labels: {item_id!r} is in no class's directory")
    return to_object_array([parts[depth] for parts in directories])

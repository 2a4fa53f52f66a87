"""`manifest.json`, which lists the files of the current commit. Replacing it is the commit."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self, get_args

from xxhash import xxh3_64_hexdigest

from fusedindex.errors import CorruptIndexError, InputError, LimitError, StorageError
from fusedindex.items.ids import IdType, RangeIds
from fusedindex.items.segment import Segment
from fusedindex.items.values import MAX_INT64, ColumnKind, ColumnKinds
from fusedindex.limits import MAX_BITS, MAX_COLUMNS, MAX_MANIFEST_BYTES
from fusedindex.storage import filesystem
from fusedindex.storage.filesystem import require_valid, translate_read_errors
from fusedindex.storage.hdf5 import FileChecksum

FORMAT_NAME = "fusedindex"
FORMAT_VERSION = 3
MANIFEST_NAME = "manifest.json"
DRAFT_NAME = "manifest.draft"
DATA_FILE_PATTERN = re.compile(r"(segment|encoder|lessons)-[0-9a-f]{16}\.h5")
# A reader with a deeper call stack might exceed the recursion limit on more.
MAX_NOTES_DEPTH = 500


@dataclass(frozen=True)
class SegmentEntry:
    """The manifest's record of a segment.

    first_id: the start of its default ids, or None if the file holds explicit ids. It is stored
    here so that the file can be written before the ids are assigned.
    """

    file: FileChecksum
    item_count: int
    first_id: int | None

    @classmethod
    def from_segment(cls, segment: Segment, file: FileChecksum) -> Self:
        first_id = segment.ids.first if isinstance(segment.ids, RangeIds) else None
        return cls(file, len(segment), first_id)


@dataclass(frozen=True)
class Manifest:
    """The contents of `manifest.json`, which docs/format.md specifies."""

    uuid: str
    generation: int
    n_bits: int
    method: Any  # the training method as JSON; None in version 1
    seed: int
    keep_features: bool | None
    id_type: IdType | None
    next_id: int
    columns: ColumnKinds
    layout: Mapping[str, Any]  # a `features.Layout`
    notes: str  # the result of `serialize_notes`
    encoder: FileChecksum | None
    label_store: FileChecksum | None
    segments: tuple[SegmentEntry, ...]

    @cached_property
    def files(self) -> list[FileChecksum]:
        model_files = [file for file in (self.encoder, self.label_store) if file]
        return model_files + [entry.file for entry in self.segments]

    def is_newer_than(self, other: Manifest) -> bool:
        """Return whether this is a later commit of the same index as `other`."""
        return self.uuid == other.uuid and self.generation > other.generation


def serialize_notes(notes: Mapping[str, Any]) -> str:
    """Return `notes` as JSON, which is equal for notes that deserialize to the same values.

    A tuple equals a list, but 1, 1.0 and True all differ.
    """
    try:
        normalized = json.loads(json.dumps(dict(notes), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the index's notes cannot be saved as JSON: {error}") from None
    containers = [normalized]
    for _ in range(MAX_NOTES_DEPTH):
        containers = [
            child
            for parent in containers
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not containers:
            return json.dumps(normalized)
    raise LimitError(f"the index's notes are nested more than {MAX_NOTES_DEPTH} levels deep")


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Atomically replace the manifest of `directory`.

    The caller flushes `manifest.files` before this, and the manifest's directory entry after it.
    """
    body = _serialize_manifest(manifest)
    content = json.dumps({**body, "checksum": _compute_checksum(body)}, indent=1).encode()
    if len(content) > MAX_MANIFEST_BYTES:
        raise LimitError(f"the notes and column names exceed {MAX_MANIFEST_BYTES:,} bytes")
    draft_path = directory / DRAFT_NAME
    if draft_path.is_symlink():
        draft_path.unlink()
    with draft_path.open("wb") as file:
        file.write(content)
        file.flush()
        filesystem.flush_file(file.fileno())
    filesystem.flush_directory_entry(draft_path)  # also flushes the entries of the new data files
    filesystem.retry_on_windows(lambda: draft_path.replace(directory / MANIFEST_NAME))


def _serialize_manifest(manifest: Manifest) -> dict[str, Any]:
    return {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "uuid": manifest.uuid,
        "generation": manifest.generation,
        "n_bits": manifest.n_bits,
        "method": manifest.method,
        "seed": manifest.seed,
        "keep_features": manifest.keep_features,
        "id_type": manifest.id_type,
        "next_id": manifest.next_id,
        "columns": manifest.columns,
        "layout": manifest.layout,
        "notes": json.loads(manifest.notes),
        "encoder": asdict(manifest.encoder) if manifest.encoder else None,
        "lessons": asdict(manifest.label_store) if manifest.label_store else None,
        "segments": [
            {"seal": asdict(entry.file), "items": entry.item_count, "first_id": entry.first_id}
            for entry in manifest.segments
        ],
    }


def _compute_checksum(body: dict[str, Any]) -> str:
    return xxh3_64_hexdigest(json.dumps(body, separators=(",", ":")).encode())


def try_read_manifest(directory: Path) -> Manifest | None:
    """Return the manifest of `directory`, or None if it is missing or corrupt."""
    with suppress(CorruptIndexError):
        return read_manifest(directory) if directory.exists() else None
    return None


def read_manifest(directory: Path) -> Manifest:
    """Read and validate the manifest of `directory`."""
    path = directory / MANIFEST_NAME
    with translate_read_errors(path):
        if not directory.exists():
            raise StorageError(f"there is no index at {directory}")
        if not path.exists():
            raise CorruptIndexError(f"{directory} is not an index: it has no {MANIFEST_NAME}")
        with filesystem.open_regular_file(path) as file:
            body = json.loads(file.read(MAX_MANIFEST_BYTES))
        _validate_format(path, body)
        checksum = body.pop("checksum")
        require_valid(checksum == _compute_checksum(body), "its checksum does not match")
        manifest = _deserialize_manifest(body)
        _validate_fields(manifest)
        return manifest


def _validate_format(path: Path, body: object) -> None:
    if not isinstance(body, dict) or body.get("format") != FORMAT_NAME:
        raise CorruptIndexError(f"{path.parent} is not an index: {path} has another format")
    if (version := body["version"]) not in range(1, FORMAT_VERSION + 1):
        raise CorruptIndexError(
            f"{path} has format version {version!r:.20}, but this release reads up to "
            f"version {FORMAT_VERSION}: upgrade fusedindex"
        )


def _deserialize_manifest(body: dict[str, Any]) -> Manifest:
    """Consume `body`. A missing or unknown key raises `KeyError` or `TypeError`."""
    del body["format"]
    notes = body.pop("notes")
    require_valid(isinstance(notes, dict), "notes is not a mapping")
    if body.pop("version") == 1:
        layout = notes["files"] if isinstance(notes.get("files"), dict) else {}
        body.update(method=None, seed=0, layout=layout, keep_features=None, lessons=None)
    encoder = body.pop("encoder")
    label_store = body.pop("lessons")
    segments = tuple(map(_deserialize_entry, body.pop("segments")))
    return Manifest(
        notes=json.dumps(notes),
        encoder=encoder and FileChecksum.from_json(encoder),
        label_store=label_store and FileChecksum.from_json(label_store),
        segments=segments,
        **body,
    )


def _deserialize_entry(fields: dict[str, Any]) -> SegmentEntry:
    file = FileChecksum.from_json(fields.pop("seal"))
    item_count = fields.pop("items")
    return SegmentEntry(file, item_count, **fields)


def _validate_fields(manifest: Manifest) -> None:
    names = [file.name for file in manifest.files]
    require_valid(all(map(DATA_FILE_PATTERN.fullmatch, names)), "it lists an invalid file name")
    require_valid(len(set(names)) == len(names), "it lists a file twice")

    counts = [manifest.generation, manifest.n_bits]
    for entry in manifest.segments:
        counts.append(entry.item_count)
        if entry.first_id:
            counts.append(entry.first_id + entry.item_count - 1)
    are_int64 = all(type(count) is int and 0 <= count <= MAX_INT64 for count in counts)
    require_valid(are_int64, "a count is out of range")
    for name, value in (("next_id", manifest.next_id), ("seed", manifest.seed)):
        require_valid(type(value) is int and value >= 0, f"{name} is out of range")
    require_valid(manifest.n_bits in range(8, MAX_BITS + 1, 8), "n_bits is out of range")

    require_valid(manifest.id_type in (None, *get_args(IdType.__value__)), "id_type is unknown")
    require_valid(isinstance(manifest.layout, dict), "layout is not a mapping")
    known_kinds = {None, *get_args(ColumnKind.__value__)}
    require_valid(set(manifest.columns.values()) <= known_kinds, "a column's kind is unknown")
    require_valid(len(manifest.columns) <= MAX_COLUMNS, "it has too many columns")

"""Loading the current commit of a directory, and writing the data files of the next one."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fusedindex.batch import Batch
from fusedindex.errors import ConflictError, CorruptIndexError
from fusedindex.items.application import migrate_snapshot
from fusedindex.items.cosine import add_inverted_file, find_cosine_feature
from fusedindex.items.mutations import ValidatedInsert
from fusedindex.items.segment import Segment
from fusedindex.items.snapshot import Snapshot
from fusedindex.items.text import add_postings
from fusedindex.storage import hdf5, serialization
from fusedindex.storage.directory import check_destination
from fusedindex.storage.filesystem import MissingFileError, require_valid, translate_read_errors
from fusedindex.storage.hdf5 import FileChecksum
from fusedindex.storage.manifest import (
    DRAFT_NAME,
    MANIFEST_NAME,
    Manifest,
    SegmentEntry,
    read_manifest,
    try_read_manifest,
)


class FileStatus(NamedTuple):
    """The attributes that change when a file is replaced or modified."""

    inode: int
    size: int
    modified_ns: int

    @classmethod
    def from_path(cls, path: Path) -> Self:
        with translate_read_errors(path):
            status = path.lstat()
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


@dataclass(frozen=True)
class Commit:
    """A manifest, the snapshot in its files, and each file's status when it was last verified.

    migrated_snapshot: what replaces `snapshot` in memory if its model is outdated, or else None.
    """

    directory: Path
    manifest: Manifest
    snapshot: Snapshot
    file_statuses: dict[str, FileStatus]
    migrated_snapshot: Snapshot | None = None

    @property
    def usable_snapshot(self) -> Snapshot:
        return self.snapshot if self.migrated_snapshot is None else self.migrated_snapshot

    @property
    def segment_entries(self) -> dict[Segment, SegmentEntry]:
        return dict(zip(self.snapshot.segments, self.manifest.segments, strict=True))

    def has_state(self, snapshot: Snapshot, notes_json: str) -> bool:
        """Return whether `snapshot` and `notes_json` are unchanged from this commit."""
        return snapshot is self.usable_snapshot and notes_json == self.manifest.notes

    def get_info(self) -> dict[str, Any]:
        """Return the storage keys of `FusedIndex.info`."""
        size = sum(file.size for file in self.manifest.files)
        return {"path": str(self.directory), "generation": self.manifest.generation, "bytes": size}

    def find_lost_files(self, threads: int) -> set[str]:
        """Return the names of the deleted or replaced files, which the snapshot still maps.

        Raise `CorruptIndexError` for a file that was modified in place, since its map changed too.
        """
        lost_names = set()
        for file in self.manifest.files:
            old_status = self.file_statuses[file.name]
            new_status = None
            try:
                new_status = FileStatus.from_path(self.directory / file.name)
                if new_status != old_status:
                    hdf5.read_file(self.directory, file, threads)
                    self.file_statuses[file.name] = new_status
            except CorruptIndexError:
                if new_status and new_status.inode == old_status.inode:
                    raise
                lost_names.add(file.name)
        return lost_names


def _read_file_statuses(
    directory: Path, manifest: Manifest, previous: Commit | None
) -> dict[str, FileStatus]:
    """Return the status of each file of `manifest`, reusing those that `previous` recorded."""
    recorded = previous.file_statuses if previous else {}
    return {
        file.name: recorded.get(file.name) or FileStatus.from_path(directory / file.name)
        for file in manifest.files
    }


# Loading


def load_commit(directory: Path, threads: int, previous: Commit | None = None) -> Commit:
    """Load the current commit without a lock, reusing the files that `previous` has open."""
    loaded_segments: dict[SegmentEntry, Segment] = {}
    if previous:
        loaded_segments = {entry: segment for segment, entry in previous.segment_entries.items()}
    manifest = read_manifest(directory)
    while True:
        if previous and manifest == previous.manifest:
            return previous
        if previous and manifest.uuid != previous.manifest.uuid:
            raise ConflictError(f"{directory} now holds a different index: load it again")
        try:
            file_statuses = _read_file_statuses(directory, manifest, previous)
            for entry in reversed(manifest.segments):  # a merge deletes the newest first
                if entry not in loaded_segments:
                    segment = serialization.read_segment(directory, entry, manifest.n_bits, threads)
                    loaded_segments[entry] = segment
            segments = tuple(loaded_segments[entry] for entry in manifest.segments)
            snapshot = _load_snapshot(directory, manifest, segments, threads, previous)
        except MissingFileError:
            # Retry if a concurrent commit deleted the file.
            latest_manifest = read_manifest(directory)
            if latest_manifest == manifest:
                raise
            manifest = latest_manifest
        else:
            _validate_segments(directory, manifest, snapshot)
            return Commit(directory, manifest, snapshot, file_statuses)


def migrate_commit(commit: Commit, threads: int) -> Commit:
    """Return the loaded `commit`, with a `migrated_snapshot` if it needs one. Writes nothing."""
    snapshot = migrate_snapshot(commit.snapshot, threads)
    return commit if snapshot is commit.snapshot else replace(commit, migrated_snapshot=snapshot)


def _load_snapshot(
    directory: Path,
    manifest: Manifest,
    segments: tuple[Segment, ...],
    threads: int,
    previous: Commit | None,
) -> Snapshot:
    """Return the snapshot of `segments`, with the model and label store of `manifest`."""
    model = None
    if previous and manifest.encoder == previous.manifest.encoder:
        model = previous.snapshot.model
    elif manifest.encoder:
        model = serialization.read_encoder(directory, manifest.encoder, manifest.n_bits, threads)

    label_store = None
    if previous and manifest.label_store == previous.manifest.label_store:
        label_store = previous.snapshot.label_store
    elif manifest.label_store:
        label_store = serialization.read_label_store(directory, manifest.label_store, threads)

    # Version 1 stores the method only as a name in the encoder's summary.
    method = manifest.method or (model and model.describe().get("method")) or "auto"
    return Snapshot(
        n_bits=manifest.n_bits,
        model=model,
        segments=segments,
        id_type=manifest.id_type,
        next_id=manifest.next_id,
        column_types=manifest.columns,
        method=method,
        seed=manifest.seed,
        layout=manifest.layout,
        keep_features=manifest.keep_features,
        label_store=label_store,
    )


def _validate_segments(directory: Path, manifest: Manifest, snapshot: Snapshot) -> None:
    row_count = 0
    for segment, entry in zip(snapshot.segments, manifest.segments, strict=True):
        with translate_read_errors(directory / entry.file.name):
            serialization.validate_segment(segment, row_count, snapshot)
        row_count += len(segment)
    with translate_read_errors(directory / MANIFEST_NAME):
        live_count = (
            row_count if snapshot.live_mask is None else np.count_nonzero(snapshot.live_mask)
        )
        require_valid(live_count == len(snapshot), "its segments remove an item twice")


def verify_index(directory: Path, threads: int) -> None:
    """Read every file of the index again, and check that each id resolves to its own row."""
    snapshot = load_commit(directory, threads).snapshot
    for segment in snapshot.segments:
        for feature in segment.stored_features.values():
            feature.verify_checksums()
    with translate_read_errors(directory):
        require_valid(snapshot.has_consistent_ids(), "an id is duplicated, or cannot be found")


# Writing


@dataclass(frozen=True)
class StagedInsert:
    """An insert whose segments, `entries` in row order, other processes have already written."""

    insert: ValidatedInsert
    batch: Batch
    staging_directory: Path
    entries: Sequence[SegmentEntry]

    def move_segments(
        self, directory: Path, threads: int
    ) -> tuple[Snapshot, dict[Segment, FileChecksum]]:
        """Move the files to `directory`. Return the new snapshot and each new segment's file."""
        for entry in self.entries:  # before reading, since Windows cannot move a mapped file
            (self.staging_directory / entry.file.name).rename(directory / entry.file.name)
        n_bits = self.insert.snapshot.n_bits
        segments = self.insert.assign_default_ids(
            [serialization.read_segment(directory, e, n_bits, threads) for e in self.entries]
        )
        files = {segment: entry.file for segment, entry in zip(segments, self.entries, strict=True)}
        return self.insert.apply_segments(segments, self.batch), files


def find_parent_commit(directory: Path, loaded: Commit | None, overwrite: bool) -> Commit | None:
    """Return `loaded` if it is the current commit of `directory`, or None for a new index.

    Raise `ConflictError` if saving would destroy data that `overwrite` does not cover.
    """
    if loaded and loaded.directory == directory and (directory / MANIFEST_NAME).exists():
        if try_read_manifest(directory) == loaded.manifest:
            return loaded
        if not overwrite:
            is_newer = read_manifest(directory).is_newer_than(loaded.manifest)
            contents = "a newer commit" if is_newer else "a different index"
            raise ConflictError(
                f"{directory} holds {contents}, which saving would destroy: "
                "load it again and repeat the changes, or make them inside FusedIndex.edit"
            )
    check_destination(directory, overwrite=overwrite)
    return None


def prepare_commit(
    directory: Path,
    snapshot: Snapshot,
    notes_json: str,
    parent: Commit | None,
    staged: StagedInsert | None,
    threads: int,
) -> Commit:
    """Write the data files that `directory` lacks, inside the caller's transaction.

    The returned commit takes effect when the caller writes its manifest.
    """
    if not (directory / MANIFEST_NAME).exists():
        (directory / DRAFT_NAME).touch()  # marks a first save's files as safe to delete
    segment_files: dict[Segment, FileChecksum] = {}
    if staged:
        snapshot, segment_files = staged.move_segments(directory, threads)

    encoder_file = label_store_file = None
    if parent:
        lost_names = parent.find_lost_files(threads)
        intact_files = {file for file in parent.manifest.files if file.name not in lost_names}
        for segment, entry in parent.segment_entries.items():
            if entry.file in intact_files:
                segment_files[segment] = entry.file
        saved = parent.snapshot
        if snapshot.model is saved.model and parent.manifest.encoder in intact_files:
            encoder_file = parent.manifest.encoder
        if (
            snapshot.label_store is saved.label_store
            and parent.manifest.label_store in intact_files
        ):
            label_store_file = parent.manifest.label_store

    if snapshot.model and not encoder_file:
        encoder_file = serialization.write_encoder(directory, snapshot.model, threads)
    if snapshot.label_store is not None and not label_store_file:
        label_store_file = serialization.write_label_store(directory, snapshot.label_store, threads)
    entries = _write_segments(directory, snapshot, segment_files, threads)

    manifest = Manifest(
        uuid=parent.manifest.uuid if parent else str(uuid.uuid4()),
        generation=parent.manifest.generation + 1 if parent else 1,
        n_bits=snapshot.n_bits,
        method=snapshot.method,
        seed=snapshot.seed,
        keep_features=snapshot.keep_features,
        id_type=snapshot.id_type,
        next_id=snapshot.next_id,
        columns=snapshot.column_types,
        layout=snapshot.layout,
        notes=notes_json,
        encoder=encoder_file,
        label_store=label_store_file,
        segments=tuple(entries.values()),
    )
    mapped_snapshot = replace(snapshot, segments=tuple(entries))
    file_statuses = _read_file_statuses(directory, manifest, parent)
    return Commit(directory, manifest, mapped_snapshot, file_statuses)


def _write_segments(
    directory: Path,
    snapshot: Snapshot,
    existing_files: dict[Segment, FileChecksum],
    threads: int,
) -> dict[Segment, SegmentEntry]:
    """Write the segments without `existing_files`. Return every mapped segment and its entry."""
    entries = {}
    for segment in snapshot.segments:
        if segment in existing_files:
            entries[segment] = SegmentEntry.from_segment(segment, existing_files[segment])
        else:
            complete = add_postings(segment, snapshot.layout.get("described"))
            complete = add_inverted_file(complete, find_cosine_feature(snapshot), threads)
            mapped, entry = serialization.write_segment(
                directory, complete.partition_codes(threads), threads
            )
            entries[mapped] = entry
    return entries

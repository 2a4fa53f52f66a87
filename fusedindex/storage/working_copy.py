"""An open index: its in-memory state, and the commit that the state is based on."""

import json
import threading
from pathlib import Path
from typing import Any, NamedTuple, Self

from fusedindex.errors import StateError
from fusedindex.items.snapshot import Snapshot
from fusedindex.storage.commit import (
    Commit,
    StagedInsert,
    find_parent_commit,
    load_commit,
    migrate_commit,
    prepare_commit,
)
from fusedindex.storage.directory import delete_unreferenced_files, open_transaction
from fusedindex.storage.filesystem import flush_directory_entry, translate_write_errors
from fusedindex.storage.manifest import (
    MANIFEST_NAME,
    serialize_notes,
    try_read_manifest,
    write_manifest,
)


class _PendingCommit(NamedTuple):
    """A commit whose manifest may or may not have been written, and the snapshot it came from."""

    commit: Commit
    source_snapshot: Snapshot


class WorkingCopy:
    """The mutable state of an index. A reader gets `snapshot` once; a writer holds `lock`."""

    def __init__(self, snapshot: Snapshot, threads: int) -> None:
        self.threads = threads
        self.lock = threading.RLock()
        self.notes: dict[str, Any] = {}
        self.commit: Commit | None = None
        self._snapshot: Snapshot | None = snapshot
        self._pending: _PendingCommit | None = None

    @classmethod
    def load(cls, directory: Path, threads: int) -> Self:
        """Open the current commit of `directory`."""
        commit = migrate_commit(load_commit(directory, threads), threads)
        working_copy = cls(commit.usable_snapshot, threads)
        working_copy._reset_to(commit)
        return working_copy

    @property
    def is_open(self) -> bool:
        return self._snapshot is not None

    @property
    def snapshot(self) -> Snapshot:
        if (snapshot := self._snapshot) is None:
            raise StateError("the index is closed")
        return snapshot

    @snapshot.setter
    def snapshot(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    @property
    def saved_commit(self) -> Commit:
        """`commit`, but raises `StateError` instead of returning None."""
        if self.commit is None:
            state = "has no directory yet: save it to a path" if self.is_open else "is closed"
            raise StateError(f"the index {state}")
        return self.commit

    def save(
        self, directory: Path | None, overwrite: bool, staged: StagedInsert | None = None
    ) -> None:
        """Commit the changes and any `staged` items. A new `directory` gets a complete copy."""
        with self.lock:
            self._resolve_pending_commit()
            directory = directory or self.saved_commit.directory
            notes_json = serialize_notes(self.notes)
            if self._is_saved(directory, notes_json, overwrite) and not staged:
                delete_unreferenced_files(directory)
                return
            # Check before locking too, so that no lock file is created in an unrelated directory.
            find_parent_commit(directory, self.commit, overwrite)
            # No local variable may reference the old snapshot: Windows cannot delete mapped files.
            with open_transaction(directory):
                try:
                    self._write_commit(directory, notes_json, overwrite, staged)
                    self._resolve_pending_commit()
                except BaseException:
                    # Under the lock, before another writer's commit hides the outcome.
                    self._resolve_pending_commit()
                    raise

    def _is_saved(self, directory: Path, notes_json: str, overwrite: bool) -> bool:
        """Return whether saving to `directory` has nothing to write.

        Raise if a mapped file is corrupt, so that no save copies it under a new checksum.
        """
        snapshot, commit = self.snapshot, self.commit
        if commit is None:
            return False
        lost_names = commit.find_lost_files(self.threads)
        if commit.directory != directory or not commit.has_state(snapshot, notes_json):
            return False
        manifest = try_read_manifest(directory)
        if manifest == commit.manifest:
            return not lost_names and commit.migrated_snapshot is None
        return manifest is not None and manifest.is_newer_than(commit.manifest) and not overwrite

    def _write_commit(
        self, directory: Path, notes_json: str, overwrite: bool, staged: StagedInsert | None
    ) -> None:
        parent = find_parent_commit(directory, self.commit, overwrite)
        commit = prepare_commit(directory, self.snapshot, notes_json, parent, staged, self.threads)
        self._pending = _PendingCommit(commit, self.snapshot)
        write_manifest(directory, commit.manifest)

    def _resolve_pending_commit(self) -> None:
        """Adopt and flush the pending commit if its manifest was written, or else discard it.

        This is idempotent, and safe to interrupt.
        """
        if self._pending is None:
            return
        commit, source_snapshot = self._pending
        if self.commit is commit or try_read_manifest(commit.directory) == commit.manifest:
            self.commit = commit
            if self._snapshot is source_snapshot:
                self._snapshot = commit.snapshot
            with translate_write_errors(commit.directory):
                flush_directory_entry(commit.directory / MANIFEST_NAME)
        self._pending = None

    def refresh(self) -> bool:
        """Load other writers' commits, and return whether there were any."""
        with self.lock:
            self._resolve_pending_commit()
            current = self.saved_commit
            latest = load_commit(current.directory, self.threads, current)
            if latest is current:
                return False
            if not current.has_state(self.snapshot, serialize_notes(self.notes)):
                raise StateError("refresh would lose unsaved changes: load the index again instead")
            self._reset_to(migrate_commit(latest, self.threads))
            return True

    def discard_changes(self) -> None:
        """Discard the unsaved changes."""
        with self.lock:
            if self.commit:
                self._reset_to(self.commit)

    def close(self) -> None:
        with self.lock:
            self._snapshot = self.commit = self._pending = None

    def _reset_to(self, commit: Commit) -> None:
        self.notes = json.loads(commit.manifest.notes)
        self.commit, self._snapshot = commit, commit.usable_snapshot

    def __getstate__(self) -> dict[str, Any]:
        with self.lock:
            return {**vars(self), "lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())

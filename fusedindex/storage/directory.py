"""An index's directory: destination checks, the writer lock, and deletion of unreferenced files."""

import re
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from os import PathLike
from pathlib import Path

from fusedindex.errors import ConflictError, FusedIndexError, InputError
from fusedindex.storage.filesystem import flush_directory_entry, translate_write_errors
from fusedindex.storage.manifest import (
    DATA_FILE_PATTERN,
    DRAFT_NAME,
    MANIFEST_NAME,
    read_manifest,
    try_read_manifest,
)

LOCK_NAME = "writer.lock"
_LOCK_POLL_INTERVAL_SECONDS = 0.01
_STAGING_PATTERN = re.compile(r"staging-[0-9a-f]{16}")


def resolve_directory(path: str | Path) -> Path:
    """Return `path` as an absolute path, so that a change of working directory has no effect."""
    if not isinstance(path, str | PathLike) or path == "":
        raise InputError(f"path must be the path of a directory, but got {path!r:.80}")
    return Path(path).expanduser().resolve()


def check_destination(path: str | Path, *, overwrite: bool = False) -> None:
    """Raise `ConflictError` if saving a new index at `path` would destroy data.

    `overwrite` permits replacing an index, but never other files.
    """
    directory = resolve_directory(path)
    with translate_write_errors(directory):
        if not directory.exists():
            return
        if not directory.is_dir():
            raise ConflictError(f"{directory} is a file: an index needs its own directory")
        names = {entry.name for entry in directory.iterdir()} - {LOCK_NAME}
        names = {name for name in names if not _STAGING_PATTERN.fullmatch(name)}
        data_names = set(filter(DATA_FILE_PATTERN.fullmatch, names))
        is_interrupted_first_save = names == data_names | {DRAFT_NAME}
        if not names or is_interrupted_first_save:
            return
        if not data_names and not try_read_manifest(directory):
            raise ConflictError(
                f"{directory} holds other files and no index: choose another directory"
            )
        if not overwrite:
            raise ConflictError(
                f"{directory} already holds an index: overwrite it, or choose another directory"
            )


def _create_directory(directory: Path) -> None:
    """Durably create `directory` and its missing parents."""
    missing = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    for path in missing:
        flush_directory_entry(path)


@contextmanager
def create_staging_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary subdirectory where other machines write segments without the lock.

    Transactions do not delete the files in it.
    """
    staging_directory = directory / f"staging-{secrets.token_hex(8)}"
    with translate_write_errors(directory):
        _create_directory(staging_directory)
    try:
        yield staging_directory
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold the writer lock of `directory`. It is reentrant, and released if the process dies."""
    from filelock import FileLock  # readers take no lock, so they avoid the import time

    lock = FileLock(
        directory / LOCK_NAME, is_singleton=True, poll_interval=_LOCK_POLL_INTERVAL_SECONDS
    )
    with translate_write_errors(directory):
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def lock_index(directory: Path) -> AbstractContextManager[None]:
    """Like `lock_directory`, but raise without creating a lock file unless it is an index."""
    read_manifest(directory)
    return lock_directory(directory)


@contextmanager
def open_transaction(directory: Path) -> Iterator[None]:
    """Hold the writer lock during the block, then delete the data files that are unreferenced."""
    with translate_write_errors(directory):
        _create_directory(directory)
        with lock_directory(directory):
            with suppress(OSError):  # the files of a killed writer may be what fills the disk
                if _has_unreferenced_files(directory):
                    # That writer may have died before it flushed its manifest.
                    flush_directory_entry(directory / MANIFEST_NAME)
                    _delete_data_files(directory, _list_referenced_files(directory))
            retained_names = _list_data_files(directory)
            try:
                yield
                retained_names = set()
            finally:
                # A failure can follow the commit, so the manifest on disk decides what to retain.
                with suppress(OSError):
                    if directory / MANIFEST_NAME in directory.iterdir():
                        retained_names |= _list_referenced_files(directory)
                    _delete_data_files(directory, retained_names)


def delete_unreferenced_files(directory: Path) -> None:
    """Delete the data files that an interrupted save left, which may hold removed items.

    A save without changes needs no write access, so a failure is ignored.
    """
    with suppress(OSError, FusedIndexError):
        if _has_unreferenced_files(directory):
            with open_transaction(directory):
                pass  # a transaction deletes them under the lock


def _list_data_files(directory: Path) -> set[str]:
    return {entry.name for entry in directory.iterdir() if DATA_FILE_PATTERN.fullmatch(entry.name)}


def _list_referenced_files(directory: Path) -> set[str]:
    return {file.name for file in read_manifest(directory).files}


def _has_unreferenced_files(directory: Path) -> bool:
    return bool(_list_data_files(directory) - _list_referenced_files(directory))


def _delete_data_files(directory: Path, retained_names: Collection[str]) -> None:
    """Delete the data files other than `retained_names`. The caller holds the writer lock.

    A reader's memory map stays valid. Windows cannot delete a mapped file: a later call does.
    """
    for name in _list_data_files(directory).difference(retained_names):
        with suppress(OSError):
            (directory / name).unlink()

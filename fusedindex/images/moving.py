"""Moving one file so that nothing is overwritten, and a kill at any point loses nothing.

The file gets its new name before it loses the old one. In between both exist, and the next attempt
recognizes that and finishes.
"""

import errno
import filecmp
import os
import shutil
from pathlib import Path

from fusedindex.storage import filesystem

_PARTIAL_SUFFIX = ".fusedindex-partial"


def is_destination_free(source: Path, destination: Path) -> bool:
    """Return whether `destination` is absent, or is what an interrupted move of `source` left."""
    if not os.path.lexists(destination):
        return True
    if destination.is_symlink() or not destination.is_file():
        return False
    if source.parent.samefile(destination.parent):
        return False
    has_same_time = source.stat().st_mtime_ns == destination.stat().st_mtime_ns
    return has_same_time and filecmp.cmp(source, destination, shallow=False)


def move_file(source: Path, destination: Path) -> None:
    """Move `source` to `destination`. Raises `FileExistsError` if another file is there."""
    _create_directory(destination.parent)
    if not is_destination_free(source, destination):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(destination))
    partial = destination.with_name(f".{destination.name[:100]}{_PARTIAL_SUFFIX}")
    partial.unlink(missing_ok=True)
    if not destination.exists():
        try:
            _add_name(source, destination)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _copy_file(source, partial, destination)
    filesystem.flush_directory_entry(destination)
    source.unlink(missing_ok=True)


def _create_directory(directory: Path) -> None:
    """Create `directory` and its parents, durably."""
    if not directory.is_dir():
        _create_directory(directory.parent)
        directory.mkdir(exist_ok=True)
        filesystem.flush_directory_entry(directory)


def _add_name(source: Path, destination: Path) -> None:
    """Link `source` at `destination`, or rename it where the file system has no hard links."""
    try:
        destination.hardlink_to(source)
    except OSError as error:
        # Unlike a link, a rename would replace an existing file.
        if error.errno == errno.EXDEV or os.path.lexists(destination):
            raise
        source.rename(destination)


def _copy_file(source: Path, partial: Path, destination: Path) -> None:
    """Copy `source` to another file system, where it appears at `destination` only when whole."""
    try:
        with source.open("rb") as reader, partial.open("xb") as writer:
            shutil.copyfileobj(reader, writer)
            writer.flush()
            filesystem.flush_file(writer.fileno())
        shutil.copystat(source, partial)
        _add_name(partial, destination)
    finally:
        partial.unlink(missing_ok=True)

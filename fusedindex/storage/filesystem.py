"""Durable file operations on Linux, macOS and Windows, and translation of their errors."""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from threading import Event

from fusedindex import parallel
from fusedindex.errors import CorruptIndexError, FusedIndexError, StorageError

RETRY_TIMEOUT_SECONDS = 5.0
RETRY_INTERVAL_SECONDS = 0.001
# Writing this many bytes takes longer than the fixed cost of a flush.
MIN_BACKGROUND_FLUSH_BYTES = 1 << 25
BACKGROUND_FLUSH_INTERVAL_SECONDS = 0.01

# What a parser can raise for a malformed file.
_PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError)


class MissingFileError(CorruptIndexError):
    """A file in the manifest does not exist: it is lost, or a later commit has deleted it."""


def require_valid(condition: object, message: str) -> None:
    """Raise `ValueError(message)` unless `condition`. `translate_read_errors` adds the path."""
    if not condition:
        raise ValueError(message)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert system and parser errors to a `StorageError` that names `path`."""
    try:
        yield
    except StorageError:
        raise
    except FileNotFoundError:
        raise MissingFileError(f"{path} is missing from the index") from None
    except (OSError, *_PARSE_ERRORS) as error:
        if isinstance(error, OSError) and error.errno:  # HDF5's parse errors have no errno
            raise StorageError(f"cannot read {path}: {error.strerror}") from error
        raise CorruptIndexError(f"{path} is damaged: {error!s:.200}") from error


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to a `StorageError` that names `path`."""
    try:
        yield
    except FusedIndexError:
        raise
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from error


def open_regular_file(path: Path) -> BufferedReader:
    """Open `path` for reading. A symbolic link could leave the index, and a pipe could block."""
    is_regular = not path.is_symlink() and (path.is_file() or not path.exists())
    require_valid(is_regular, "it is not a regular file")
    return retry_on_windows(lambda: path.open("rb"))


def flush_file(descriptor: int) -> None:
    """Make the data written to `descriptor` survive a power failure."""
    if sys.platform == "darwin":  # where fsync does not flush the drive's cache
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:  # some network file systems support only fsync
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise
    os.fsync(descriptor)


@contextmanager
def flush_after_write(descriptor: int, byte_count: int) -> Iterator[None]:
    """Flush `descriptor` after the block, and also during it if `byte_count` is large."""
    write_finished = Event()

    def flush_periodically() -> None:
        while not write_finished.wait(BACKGROUND_FLUSH_INTERVAL_SECONDS):
            flush_file(descriptor)

    is_large = byte_count >= MIN_BACKGROUND_FLUSH_BYTES
    join_thread = parallel.start_job(flush_periodically) if is_large else None
    try:
        yield
    finally:
        write_finished.set()
        if join_thread:
            join_thread()  # re-raises its error: the system reports a failed write only once
    flush_file(descriptor)


def flush_directory_entry(path: Path) -> None:
    """Make the creation or renaming of `path` survive a power failure."""
    if sys.platform != "win32":
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            flush_file(descriptor)
        finally:
            os.close(descriptor)
    elif path.is_file():  # Windows cannot open a directory, but flushes the entry with the file
        with retry_on_windows(lambda: path.open("r+b")) as file:
            flush_file(file.fileno())


def retry_on_windows[Result](operation: Callable[[], Result]) -> Result:
    """Call `operation`, retrying a `PermissionError` for `RETRY_TIMEOUT_SECONDS` on Windows.

    Windows cannot replace a file that is open, or open a file that is being replaced.
    """
    deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
    while True:
        try:
            return operation()
        except PermissionError:
            if sys.platform != "win32" or time.monotonic() > deadline:
                raise
        time.sleep(RETRY_INTERVAL_SECONDS)

"""Writing an output file atomically, and never over an input."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fusedindex.errors import FusedIndexError, InputError, StorageError
from fusedindex.io.paths import locate_input


def validate_output_path(path: Path, inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Raise unless `path` can be written, and is none of the files that `inputs` refer to.

    inputs: paths as the readers take them. One that matches no file is skipped.
    """
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise StorageError(f"cannot write {path}: the directory {target.parent} does not exist")
    if target.exists():
        for input_path in _iter_input_files(inputs):
            if target.samefile(input_path):
                raise InputError(f"the output {path} is the input {input_path}: name another file")
        if not target.is_file():
            raise StorageError(f"cannot write {path}: it is not a regular file")
    if not all(os.access(each, os.W_OK) for each in (target, target.parent) if each.exists()):
        raise StorageError(f"cannot write {path}: permission denied")


def _iter_input_files(inputs: Iterable[str | os.PathLike[str]]) -> Iterator[Path]:
    for spec in inputs:
        with suppress(StorageError):
            yield from locate_input(spec).paths


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file, which replaces `path` once the block succeeds. Symbolic links are kept."""
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".fusedindex-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except FusedIndexError:  # of the block, which may read its rows from a file or a cluster
        raise
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        temporary.unlink(missing_ok=True)

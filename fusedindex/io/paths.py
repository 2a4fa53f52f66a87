"""Resolving `[NAME=]PATH[:MEMBER]` arguments, where the path may be a directory or a glob."""

import glob
import gzip
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol, runtime_checkable

from fusedindex.errors import FusedIndexError, InputError, StorageError
from fusedindex.io.options import format_names
from fusedindex.validation import DEFAULT_FEATURE_NAME, is_table


@runtime_checkable
class DataFrameLike(Protocol):
    """A pandas or Polars data frame."""

    @property
    def columns(self) -> object: ...


class ArrowTableLike(Protocol):
    """An Arrow table or a Hugging Face dataset."""

    @property
    def column_names(self) -> object: ...


type InMemoryTable = (
    DataFrameLike | ArrowTableLike | Sequence[Mapping[str, object]] | Mapping[str, object]
)
type InputSpec = str | os.PathLike[str] | InMemoryTable  # a path is `[NAME=]PATH[:MEMBER]`

# The format of each file suffix. `formats.py` opens the tables, and `arrays.py` the arrays.
_TEXT_FORMATS = {
    **dict.fromkeys(["", ".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".vec"], "delimited"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
}
TABLE_FORMATS = {
    **_TEXT_FORMATS,
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], "excel"),
}
ARRAY_FORMATS = {
    **dict.fromkeys([".h5", ".hdf5", ".hdf"], "hdf5"),
    **dict.fromkeys([".fvecs", ".bvecs", ".ivecs"], "vecs"),
    ".npy": "npy",
    ".npz": "npz",
    ".mat": "matlab",
    ".safetensors": "safetensors",
}
_FORMATS = TABLE_FORMATS | ARRAY_FORMATS
_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".heic"}
_IMAGE_HINT = "images, not feature files: pass them with --images"


class EmptyTableError(InputError):
    """A table has no rows. Readers catch it to skip an empty shard among several."""


@dataclass(frozen=True)
class InputLocation:
    """The files, or the in-memory table, that one argument refers to."""

    paths: list[Path]  # several are shards, in order
    stem: str  # the default name of its feature
    member: str | None = None  # an array, a sheet or columns inside each file
    name: str | None = None  # the feature name that the user gave
    table: Any = None  # an in-memory table, if `paths` is empty

    @property
    def is_tabular(self) -> bool:
        return not self.paths or detect_format(self.paths[0]) in TABLE_FORMATS.values()


def locate_input(spec: InputSpec) -> InputLocation:
    """Resolve `spec`. The whole string is tried first, so a path may contain `=`, `:` and `[`."""
    if is_table(spec) or isinstance(spec, Mapping):
        return InputLocation([], DEFAULT_FEATURE_NAME, table=spec)
    if not isinstance(spec, str | os.PathLike):
        raise InputError(f"expected a path or a table, but got {spec!r:.60}")
    text = os.fspath(spec)
    parses: list[tuple[str | None, str]] = [(None, text)]
    if match := re.fullmatch(r"([^=]+)=(.+)", text):
        parses.append((match[1], match[2]))
    for name, remainder in parses:
        before_colon, _, after_colon = remainder.rpartition(":")
        for pattern, member in ((remainder, None), (before_colon, after_colon)):
            if pattern and (found := _find_files(Path(pattern).expanduser())):
                paths, stem = found
                return InputLocation(paths, stem, member, name)
    raise StorageError(f"no file matches {parses[-1][1]}")


def _find_files(path: Path) -> tuple[list[Path], str] | None:
    """Return the files for `path`, which may be a directory or a glob, and their common stem."""
    if path.is_dir():
        return _list_shards(path), path.resolve().name
    if path.exists():
        if not path.is_file():  # readers open a file more than once
            raise InputError(f"{path} is a pipe or a device: save its contents to a file first")
        return [path], split_suffix(path)[0]
    matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    files = sorted(filter(Path.is_file, matches), key=_get_natural_sort_key)
    if not files:
        return None
    prefix = re.split(r"[*?\[]", split_suffix(path)[0])[0].rstrip("-_. 0123456789")
    return files, prefix or files[0].resolve().parent.name


def _list_shards(directory: Path) -> list[Path]:
    """Return the feature files in `directory` and its Hive partitions, in natural order."""
    with translate_read_errors(directory):
        entries = sorted(directory.iterdir(), key=_get_natural_sort_key)
        entries = [path for path in entries if not path.name.startswith((".", "_"))]
        if partitions := [path for path in entries if "=" in path.name and path.is_dir()]:
            return [shard for partition in partitions for shard in _list_shards(partition)]
        files = [path for path in entries if path.suffix and split_suffix(path)[1] in _FORMATS]
        if not files:
            suffixes = (path.suffix.lower() for path in directory.rglob("*"))
            contents = "no feature files" if _IMAGE_SUFFIXES.isdisjoint(suffixes) else _IMAGE_HINT
            raise InputError(f"the directory {directory} holds {contents}")

    # Without this check, two features of the same width would be stacked as twice the items.
    for path in files:
        if _get_shard_pattern(path) != _get_shard_pattern(files[0]):
            raise InputError(
                f"a directory is read as numbered shards, but {directory} holds {files[0].name} "
                f"and {path.name}: give each feature its own -f, or select the shards with a "
                "quoted glob"
            )
    return files


def _get_shard_pattern(path: Path) -> tuple[str, str]:
    """Return the stem of `path` up to its shard number or hash, and its suffix."""
    return re.split(r"\d|[0-9a-f]{8}", path.stem)[0], path.suffix.lower()


def _get_natural_sort_key(path: Path) -> list[str | int]:
    """Return a key that sorts `part-2` before `part-10`."""
    tokens = re.split(r"(\d+)", str(path))
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def build_shard_mismatch_error(
    first_path: object, first_names: Iterable[str], other_path: object, other_names: Iterable[str]
) -> InputError:
    return InputError(
        f"shards must be alike, but {first_path} has {format_names(first_names)}, "
        f"and {other_path} has {format_names(other_names)}"
    )


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def split_suffix(path: Path) -> tuple[str, str]:
    """Return the stem and the lower-case suffix of `path`, ignoring a final `.gz`."""
    uncompressed = Path(path.stem) if is_gzipped(path) else path
    return uncompressed.stem, uncompressed.suffix.lower()


def detect_format(path: Path) -> str:
    """Return the name of the format that the suffix of `path` indicates."""
    suffix = split_suffix(path)[1]
    if suffix in _IMAGE_SUFFIXES:
        raise InputError(f"{path} and other {suffix} files are {_IMAGE_HINT}")
    if suffix not in _FORMATS:
        supported = ", ".join(sorted(filter(None, _FORMATS)))
        raise InputError(f"{path} has no known format: use one of {supported}")
    if is_gzipped(path) and suffix not in _TEXT_FORMATS:
        raise InputError(f"{path}: only text files are read gzipped, so decompress it first")
    return _FORMATS[suffix]


def open_file(path: Path, encoding: str | None) -> IO[Any]:
    """Open `path` as text without newline translation, or as bytes if `encoding` is None."""
    opener: Any = gzip.open if is_gzipped(path) else open
    file: IO[Any] = (
        opener(path, "rt", encoding=encoding, newline="") if encoding else opener(path, "rb")
    )
    return file


@contextmanager
def translate_read_errors(path: Path | str) -> Iterator[None]:
    """Re-raise any library's exception as an `InputError` or `StorageError` that names `path`.

    It catches every type, because each library has its own exceptions for corrupt input.
    """
    try:
        yield
    except FusedIndexError, MemoryError:
        raise
    except UnicodeError as error:
        encoding = getattr(error, "encoding", "valid").upper()
        raise InputError(
            f"{path} is not {encoding} text: specify its encoding, "
            "as --encoding cp1252 or --encoding utf-16"
        ) from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise StorageError(f"cannot read {path}: {os.strerror(error.errno)}") from error
        raise InputError(f"{path} is damaged, or does not match its suffix: {error}") from error

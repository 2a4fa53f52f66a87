"""HDF5 files of a JSON header and numeric arrays, written once and memory-mapped read-only."""

import json
import mmap
import operator
import os
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, Self

import h5py
import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from fusedindex import parallel
from fusedindex.errors import StorageError
from fusedindex.storage.filesystem import (
    flush_after_write,
    open_regular_file,
    require_valid,
    translate_read_errors,
    translate_write_errors,
)
from fusedindex.types import Array

type Datasets = Mapping[str, Array]
type ByteRanges = tuple[tuple[int, int], ...]  # (start, stop), ascending

_HASH_BLOCK_BYTES = 1 << 24  # part of the format
_COMPARISON_BLOCK_BYTES = 1 << 20
_ALIGNMENT_BYTES = 64


@dataclass(frozen=True)
class FileChecksum:
    """The manifest's record of a file, which identifies its contents. Field names are stored keys.

    unchecked: the byte ranges that `checksum` excludes, because their readers verify them.
    """

    name: str
    size: int
    checksum: str
    unchecked: ByteRanges = ()

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        ranges = tuple((start, stop) for start, stop in fields.get("unchecked", ()))
        file = cls(**{**fields, "unchecked": ranges})
        boundaries = [0, *chain(*ranges), file.size]
        is_ascending = boundaries == sorted(map(operator.index, boundaries))
        require_valid(is_ascending, "a file's unchecked byte ranges are invalid")
        return file


def write_file(
    directory: Path,
    prefix: str,
    header: Mapping[str, Any],
    datasets: Datasets,
    threads: int,
    unchecked_names: Collection[str] = (),
) -> tuple[FileChecksum, dict[str, Array]]:
    """Write and flush `directory`/`prefix`-<random>.h5, and verify it by reading it back.

    Return its checksum, which excludes the datasets `unchecked_names`, and its mapped datasets.
    """
    path = directory / f"{prefix}-{secrets.token_hex(8)}.h5"
    datasets = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8), **datasets}
    byte_count = sum(array.nbytes for array in datasets.values())
    # Given a path, HDF5 can ignore a full disk. A buffered Python file always raises.
    with translate_write_errors(path), path.open("x+b") as file:
        with flush_after_write(file.fileno(), byte_count):
            _write_datasets(file, datasets)
            file.flush()
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped = _map_datasets(file, content)
    if not all(_has_same_bytes(array, mapped[name], threads) for name, array in datasets.items()):
        raise StorageError(f"{path} reads back differently from what was written")
    unchecked = _find_byte_ranges(content, [mapped[name] for name in unchecked_names])
    checksum = _compute_checksum(content, unchecked, threads)
    return FileChecksum(path.name, len(content), checksum, unchecked), mapped


def _write_datasets(file: BinaryIO, datasets: Datasets) -> None:
    try:
        with h5py.File(
            file,
            "w",
            libver=("v110", "v110"),
            alignment_threshold=1,
            alignment_interval=_ALIGNMENT_BYTES,
        ) as root:
            for name, array in datasets.items():
                root[name] = array
    except Exception as error:
        # While closing, h5py masks a full disk or a KeyboardInterrupt with its own exceptions.
        cause: BaseException = error
        while cause.__context__ and not isinstance(cause, OSError | KeyboardInterrupt):
            cause = cause.__context__
        raise cause if isinstance(cause, OSError | KeyboardInterrupt) else OSError(error) from None


def _has_same_bytes(expected: Array, actual: Array, threads: int) -> bool:
    expected = np.ascontiguousarray(expected).reshape(-1).view(np.uint8)
    actual = np.ascontiguousarray(actual).reshape(-1).view(np.uint8)

    def compare_block(start: int) -> bool:
        block = slice(start, start + _COMPARISON_BLOCK_BYTES)
        return np.array_equal(expected[block], actual[block])

    starts = list(range(0, len(expected), _COMPARISON_BLOCK_BYTES))
    return len(expected) == len(actual) and all(parallel.run_jobs(compare_block, starts, threads))


def _find_byte_ranges(content: mmap.mmap, views: list[Array]) -> ByteRanges:
    """Return the ranges of `content` that the non-empty `views` occupy."""
    base_address = np.frombuffer(content, np.uint8).ctypes.data
    spans = [(view.ctypes.data - base_address, view.nbytes) for view in views]
    return tuple(sorted((start, start + size) for start, size in spans if size))


def read_file(
    directory: Path, expected: FileChecksum, threads: int
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the header and mapped datasets. HDF5 parses nothing until `expected` has matched."""
    path = directory / expected.name
    with translate_read_errors(path), open_regular_file(path) as file:
        size = os.fstat(file.fileno()).st_size
        require_valid(size == expected.size, f"it has {size:,} bytes, expected {expected.size:,}")
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        checksum = _compute_checksum(content, expected.unchecked, threads)
        require_valid(checksum == expected.checksum, "its checksum does not match")
        datasets = _map_datasets(file, content)
        header = dict(json.loads(datasets.pop("header").tobytes()))
        return header, datasets


def _compute_checksum(content: mmap.mmap, unchecked: ByteRanges, threads: int) -> str:
    """Hash the digests of the blocks of `content` outside the `unchecked` ranges."""
    boundaries = [0, *chain(*unchecked), len(content)]
    view = memoryview(content)
    blocks = [
        view[offset : min(offset + _HASH_BLOCK_BYTES, stop)]
        for start, stop in zip(boundaries[::2], boundaries[1::2], strict=True)
        for offset in range(start, stop, _HASH_BLOCK_BYTES)
    ]
    return xxh3_64_hexdigest(b"".join(parallel.run_jobs(xxh3_64_digest, blocks, threads)))


def _map_datasets(file: BinaryIO, content: mmap.mmap) -> dict[str, Array]:
    with h5py.File(file, "r") as root:
        return {name.decode(): _map_dataset(root.id, name, content) for name in root.id}


def _map_dataset(root_id: h5py.h5f.FileID, name: bytes, content: mmap.mmap) -> Array:
    """Return the dataset `name` as a view of `content`.

    Reading it through HDF5 instead could open other files or load plugins.
    """
    require_valid(root_id.links.get_info(name).type == h5py.h5l.TYPE_HARD, f"{name!r} is a link")
    dataset = h5py.h5d.open(root_id, name)
    properties = dataset.get_create_plist()
    is_contiguous = (
        properties.get_layout() == h5py.h5d.CONTIGUOUS
        and not properties.get_external_count()
        and not properties.get_nfilters()
    )
    require_valid(is_contiguous, f"{name!r} is not stored contiguously in the file")
    dtype, shape = dataset.dtype, dataset.shape
    require_valid(dtype.kind in "biuf" and dtype.isnative, f"{name!r} has dtype {dtype}")
    if 0 in shape:
        return np.ndarray(shape, dtype, b"")
    offset = dataset.get_offset()
    is_aligned = offset is not None and offset % _ALIGNMENT_BYTES == 0
    require_valid(is_aligned, f"{name!r} has an invalid offset")
    return np.ndarray(shape, dtype, content, offset)  # raises if `shape` exceeds the file

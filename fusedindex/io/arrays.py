"""Array formats: NumPy, SciPy sparse, HDF5, safetensors and `vecs`. Nothing is unpickled."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from fusedindex.errors import InputError
from fusedindex.io.options import UNNAMED_FEATURE
from fusedindex.io.paths import detect_format, translate_read_errors
from fusedindex.io.sources import (
    CHUNK_BYTES,
    Chunks,
    FileSource,
    Source,
    StreamSource,
    compute_chunk_length,
    to_dense,
    to_validated_csr,
)
from fusedindex.types import Array

_VECS_DTYPES = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}
_VECS_PREFIX_BYTES = 4
_MAX_CHECKED_VECS_ROWS = 1000
_SPARSE_NPZ_MEMBERS = {"format.npy", "shape.npy", "data.npy"}


def open_arrays(path: Path) -> dict[str, Source]:
    """Return a source for each array in the file at `path`, by name."""
    with translate_read_errors(path):
        path = path.absolute()  # a process with another working directory may open the source
        match detect_format(path):
            case "npy":
                return {UNNAMED_FEATURE: _open_npy(path)}
            case "vecs":
                return {UNNAMED_FEATURE: FileSource(path, partial(_map_vecs, path))}
            case "npz":
                return _open_npz(path)
            case "hdf5":
                return _open_hdf5(path)
            case "safetensors":
                return _open_safetensors(path)
            case "matlab":
                from fusedindex.io.matlab import open_matlab

                return open_matlab(path)
            case format_name:
                raise InputError(f"{path} is a {format_name} file, which has no reader of arrays")


def load_array(source: Source, path: Path) -> Array:
    """Return all of `source`, a small array such as the labels, pairs or ids in `path`."""
    if isinstance(source, StreamSource) and source.dtype.hasobject:
        raise _build_pickle_error(path)
    return to_dense(source[:]) if source.shape else np.empty(0)


def _build_pickle_error(path: Path) -> InputError:
    return InputError(
        f"{path} holds pickled Python objects, which are never loaded: "
        "save the array with .astype(str) or .astype(float)"
    )


def _read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the array's shape, whether it is in Fortran order, and its dtype."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _open_npy(path: Path) -> Source:
    with path.open("rb") as file:
        _, _, dtype = _read_npy_header(file)
    if dtype.hasobject:
        raise _build_pickle_error(path)
    return FileSource(path, partial(np.load, path, mmap_mode="r"))


def _map_vecs(path: Path) -> Array:
    """Memory-map a `vecs` file, in which each row is an int32 width followed by its values."""
    dtype = np.dtype(_VECS_DTYPES[path.suffix.lower()])
    file_size = path.stat().st_size
    width = int(np.fromfile(path, "<i4", 1)[0]) if file_size >= _VECS_PREFIX_BYTES else 0
    if width <= 0 or file_size % (_VECS_PREFIX_BYTES + width * dtype.itemsize):
        raise ValueError(f"its {file_size:,} bytes are not whole rows of {width:,} values")
    rows = np.memmap(path, [("width", "<i4"), ("values", dtype, (width,))], "r")
    stride = len(rows) // _MAX_CHECKED_VECS_ROWS + 1
    if (rows["width"][::stride] != width).any():
        raise ValueError(f"its first row has {width:,} values, but other rows differ in length")
    return rows["values"]


def _open_npz(path: Path) -> dict[str, Source]:
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
        if _SPARSE_NPZ_MEMBERS.issubset(members):
            from scipy import sparse

            return {UNNAMED_FEATURE: to_validated_csr(sparse.load_npz(path))}
        sources: dict[str, Source] = {}
        for member in members:
            with archive.open(member) as file:
                shape, is_fortran_order, dtype = _read_npy_header(file)
            name = member.removesuffix(".npy")
            if is_fortran_order and not dtype.hasobject:
                load = partial(_load_fortran_member, path, member)
                sources[name] = FileSource(path, load, load())
            else:
                iter_chunks = partial(_iter_member_chunks, path, member)
                sources[name] = StreamSource(path, shape, dtype, iter_chunks)
    return sources


def _iter_member_chunks(path: Path, member: str, _start: int) -> Chunks:
    """Yield the chunks of `member` from row 0, since a compressed stream cannot seek."""
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        (row_count, *row_shape), _, dtype = _read_npy_header(file)
        chunk_length = compute_chunk_length(math.prod(row_shape))
        for first_row in range(0, row_count, chunk_length):
            shape = min(chunk_length, row_count - first_row), *row_shape
            data = file.read(math.prod(shape) * dtype.itemsize)
            yield first_row, np.frombuffer(data, dtype).reshape(shape)


def _load_fortran_member(path: Path, member: str) -> Array:
    """Load `member`, whose rows cannot be streamed. A large one is extracted and memory-mapped."""
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        shape, _, dtype = _read_npy_header(file)
        if math.prod(shape) * dtype.itemsize <= CHUNK_BYTES:
            return np.frombuffer(file.read(), dtype).reshape(shape, order="F")
        with tempfile.TemporaryFile() as extracted:
            shutil.copyfileobj(file, extracted)
            extracted.flush()
            return np.memmap(extracted, dtype, "r", shape=shape, order="F")


def _open_safetensors(path: Path) -> dict[str, Source]:
    import safetensors

    sources: dict[str, Source] = {}
    with safetensors.safe_open(path, "numpy") as file:
        for name in file.keys():  # noqa: SIM118
            tensor = file.get_slice(name)
            shape = tuple(tensor.get_shape())
            if tensor.get_dtype() == "BF16":
                load = partial(_load_bfloat16, path, name)
                sources[name] = FileSource(path, load, load())
            elif shape and all(shape):
                iter_chunks = partial(_iter_tensor_chunks, path, name, shape)
                sources[name] = StreamSource(path, shape, tensor[:1].dtype, iter_chunks)
    return sources


def _iter_tensor_chunks(path: Path, name: str, shape: tuple[int, ...], start: int) -> Chunks:
    import safetensors

    chunk_length = compute_chunk_length(math.prod(shape[1:]))
    for first_row in range(start, shape[0], chunk_length):
        with safetensors.safe_open(path, "numpy") as file:
            rows = file.get_slice(name)[first_row : min(first_row + chunk_length, shape[0])]
        yield first_row, rows


def _load_bfloat16(path: Path, name: str) -> Array:
    """Return the tensor `name` as float32. NumPy lacks bfloat16, the upper half of a float32."""
    import safetensors

    tensor = dict(safetensors.deserialize(path.read_bytes()))[name]  # type: ignore[no-untyped-call]
    upper_halves = np.frombuffer(tensor["data"], "<u2").reshape(tensor["shape"])
    return np.left_shift(upper_halves, 16, dtype=np.uint32).view(np.float32)


def _open_hdf5(path: Path) -> dict[str, Source]:
    import h5py

    with h5py.File(path, "r") as file:
        if any("pandas_type" in node.attrs for node in file.values() if node is not None):
            raise InputError(f"{path} is a pandas HDFStore: save the table as Parquet or CSV")
        names = list(_iter_dataset_names(path, file, "", {file.id}))
    return {name: FileSource(path, partial(_open_dataset, path, name)) for name in names}


def _iter_dataset_names(path: Path, group: Any, prefix: str, visited: set[Any]) -> Iterator[str]:
    """Yield the name of each dataset under `group` once, following links."""
    for name, node in group.items():
        if node is None:
            raise InputError(f"{path}: the link {prefix + name!r} has no target")
        if node.id in visited:
            continue
        visited.add(node.id)
        if hasattr(node, "items"):
            yield from _iter_dataset_names(path, node, f"{prefix}{name}/", visited)
        elif getattr(node, "shape", None):
            _validate_virtual_sources(node)
            yield prefix + name


def _validate_virtual_sources(dataset: Any) -> None:
    """Raise if a source of a virtual `dataset` is missing, since HDF5 would read it as zeros."""
    import h5py

    if not dataset.is_virtual:
        return
    path = Path(dataset.file.filename)
    for source in dataset.virtual_sources():
        if source.file_name == ".":
            candidates = [path]
        else:
            candidates = [path.parent / source.file_name, Path(source.file_name)]
        for candidate in filter(Path.is_file, candidates):
            with h5py.File(candidate, "r") as file:
                if source.dset_name in file:
                    break
        else:
            raise InputError(
                f"{path}: {dataset.name!r} takes rows from {source.file_name}:{source.dset_name}, "
                "which is missing"
            )


def _open_dataset(path: Path, name: str) -> Any:
    import h5py

    dataset = h5py.File(path, "r")[name]
    if dataset.external:
        raise InputError(f"{path}: {name!r} stores its data in other files, which are not read")
    return dataset

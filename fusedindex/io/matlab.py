"""MATLAB files up to v7.3. A cell array `X` becomes the arrays `X1`, `X2` and so on."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from scipy import sparse
from scipy.io import loadmat

from fusedindex.batch import is_sparse
from fusedindex.io.sources import FileSource, LazySource, Source, to_validated_csr


def open_matlab(path: Path) -> dict[str, Source]:
    """Return a source for each array in `path`, by name, in the shape that MATLAB shows."""
    sources = _load_arrays(path)
    for name, array in sources.items():
        if not is_sparse(array):
            sources[name] = FileSource(path, partial(_load_array, path, name), array)
    return sources


def _load_array(path: Path, name: str) -> Source:
    return _load_arrays(path)[name]


def _load_arrays(path: Path) -> dict[str, Source]:
    if h5py.is_hdf5(path):
        nodes = h5py.File(path, "r").items()
        variables = {name: _convert_node(node) for name, node in nodes if not name.startswith("#")}
    else:
        entries = loadmat(path, spmatrix=False).items()
        variables = {name: value for name, value in entries if not name.startswith("__")}
    arrays: dict[str, Source] = {}
    for name, value in variables.items():
        arrays.update(_flatten_variable(name, value))
    return arrays


def _flatten_variable(name: str, value: Any) -> Iterator[tuple[str, Source]]:
    """Yield each array in `value`, which may be a cell array or a struct, with its name."""
    if value is None:  # a struct without fields
        return
    if isinstance(value, np.ndarray) and value.dtype.names and value.size == 1:
        value = {field: value[field].item() for field in value.dtype.names}
    if isinstance(value, dict):
        for field, field_value in value.items():
            yield from _flatten_variable(f"{name}.{field}", field_value)
    elif is_sparse(value):
        yield name, to_validated_csr(value)
    elif value.dtype != object:
        yield name, np.char.rstrip(value) if value.dtype.kind == "U" else value
    elif len(cells := value.ravel(order="F")) and all(map(_is_string_array, cells)):
        yield name, np.array(["".join(cell) for cell in cells])
    else:
        for number, cell in enumerate(cells, 1):
            yield from _flatten_variable(f"{name}{number}" if len(cells) > 1 else name, cell)


def _is_string_array(cell: Any) -> bool:
    return isinstance(cell, np.ndarray) and cell.dtype.kind == "U"


def _convert_node(node: Any) -> Any:
    """Return the v7.3 variable at the HDF5 `node` as `loadmat` would, leaving numbers on disk."""
    if "MATLAB_sparse" in node.attrs:
        shape = int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1
        data, rows = (node[key][:] if key in node else np.empty(0, int) for key in ("data", "ir"))
        return sparse.csc_array((data, rows, node["jc"][:]), shape)
    if isinstance(node, h5py.Group):
        return {name: _convert_node(child) for name, child in node.items()}
    if node.attrs.get("MATLAB_empty") or node.external:
        return np.empty((0, 0))
    if node.attrs.get("MATLAB_class") == b"char":
        return np.array([row.tobytes().decode("utf-16-le") for row in np.asarray(node, "<u2").T])
    if h5py.check_ref_dtype(node.dtype):
        cells = (_convert_node(node.file[reference]) for reference in node[:].ravel())
        return np.fromiter(cells, object)
    return _TransposedDataset(node)


class _TransposedDataset(LazySource):
    """A MATLAB matrix, which is the transpose of the HDF5 `dataset` that stores it."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset.shape[::-1], dataset.dtype)
        self.T = dataset

    def _read_rows(self, start: int, stop: int) -> Any:
        return self.T[..., start:stop].T

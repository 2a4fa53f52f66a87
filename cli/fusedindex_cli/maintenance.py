"""The commands that inspect and maintain a saved index: `info`, `verify`, `compact`, `export`."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any

from typer import Option

import fusedindex
from fusedindex import ConflictError, InputError
from fusedindex_cli import options
from fusedindex_cli.output import (
    format_count,
    iter_chunks_with_metadata,
    print_message,
    write_chunks,
    write_record,
)
from fusedindex_cli.summary import format_byte_count, format_index_info

if TYPE_CHECKING:
    from fusedindex import FusedIndex


def show_info(path: options.IndexPath, output_format: options.Format = "table") -> None:
    """Show an index's size, and what training chose.

    \b
    Example:
      fusedindex info photos.fidx --format json
    """
    info = fusedindex.FusedIndex.load(path).info()
    write_record(info, output_format, format_index_info(info))


def verify_index(path: options.IndexPath) -> None:
    """Check every stored byte. Fails on any corruption.

    \b
    Example:
      fusedindex verify photos.fidx
    """
    index = fusedindex.FusedIndex.load(path)
    index.verify()
    disk_size = format_byte_count(index.info()["bytes"])
    print_message(f"{path} is intact: {format_count(len(index), 'item')} in {disk_size}.")


def compact_index(path: options.IndexPath, threads: options.Threads = None) -> None:
    """Merge segments, and free removed items' space.

    \b
    Example:
      fusedindex compact photos.fidx
    """
    with fusedindex.FusedIndex.edit(path, threads=threads) as index:
        previous_segments = _format_segments(index.info())
        index.compact()
    print_message(f"Compacted {path} from {previous_segments} to {_format_segments(index.info())}.")


def _format_segments(info: Mapping[str, Any]) -> str:
    return f"{format_count(info['segments'], 'segment')} of {format_byte_count(info['bytes'])}"


def export_items(
    path: options.IndexPath,
    output_format: options.Format = "csv",
    output_path: Annotated[
        Path | None,
        Option(
            "-o", "--output", metavar="FILE", help="Write arrays (.npz) or a FAISS index (.faiss)."
        ),
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Print every item's id, code and metadata.

    Codes are printed in hexadecimal. Every format lists the items in the same order.

    \b
    Examples:
      fusedindex export photos.fidx > items.csv
      fusedindex export photos.fidx -o photos.faiss
    """
    index = fusedindex.FusedIndex.load(path)
    if output_path is None:
        write_chunks(_iter_export_chunks(index), output_format)
        return
    write_file = {".npz": _write_arrays, ".faiss": _write_faiss}.get(output_path.suffix.lower())
    if write_file is None:
        raise InputError(f"-o writes .npz or .faiss; for text, use --format and > {output_path}")
    if output_path.exists() and not overwrite:
        raise ConflictError(f"{output_path} exists: pass --overwrite to replace it")
    # The rename is atomic, so a failure leaves no partial file at `output_path`.
    with tempfile.TemporaryDirectory(dir=output_path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, output_path.name)
        with temporary_path.open("wb") as file:
            write_file(index, file)
        temporary_path.replace(output_path)
    print_message(f"Wrote {format_count(len(index), 'item')} to {output_path}.")


def _iter_export_chunks(index: FusedIndex) -> Iterator[dict[str, Any]]:
    """Yield the ids, hexadecimal codes and metadata of `index`, in chunks of rows."""
    for chunk in iter_chunks_with_metadata(index, {"id": index.ids(), "code": index.codes()}):
        hex_codes = chunk["code"].tobytes().hex(" ", index.n_bits // 8).split()
        yield chunk | {"code": hex_codes}


def _write_arrays(index: FusedIndex, file: IO[bytes]) -> None:
    import numpy as np

    ids = index.ids()
    np.savez(file, codes=index.codes(), ids=ids.astype(str) if ids.dtype == object else ids)


def _write_faiss(index: FusedIndex, file: IO[bytes]) -> None:
    import faiss

    file.write(faiss.serialize_index_binary(index.to_faiss()))

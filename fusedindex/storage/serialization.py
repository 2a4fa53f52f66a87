"""The datasets of encoder, label store and segment files, and their validation on reading.

A checksum shows only that a file is unchanged since it was written. The validation here covers an
untrusted writer: no offset or index may point outside its array. docs/format.md lists the datasets.
"""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fusedindex.encoding.model import Model
from fusedindex.encoding.quantization import DenseQuantizer
from fusedindex.encoding.stored_features import StoredFeature
from fusedindex.items.ids import ExplicitIds, Ids, RangeIds
from fusedindex.items.metadata import Column
from fusedindex.items.segment import Patch, Segment
from fusedindex.items.snapshot import Snapshot
from fusedindex.items.values import (
    DATETIME_KINDS,
    DatetimeArray,
    StringArray,
    TagListArray,
    ValueArray,
    find_common_kind,
)
from fusedindex.lexical.postings import COUNT_BITS, Postings
from fusedindex.matching.label_store import LabelStore
from fusedindex.matching.query_log import LoggedFeature, QueryLog, create_log_quantizer
from fusedindex.search.cosine.inverted_file import InvertedFile
from fusedindex.search.store import CodeStore
from fusedindex.storage import hdf5
from fusedindex.storage.filesystem import require_valid, translate_read_errors
from fusedindex.storage.hdf5 import Datasets, FileChecksum
from fusedindex.storage.manifest import FORMAT_VERSION, SegmentEntry
from fusedindex.storage.migration import migrate_encoder_header
from fusedindex.types import Array, Rows

_CODE_STORE_PREFIX = "scan."
_INVERTED_FILE_PREFIX = "ivf."
_RANK_DTYPES = ("uint8", "uint16", "uint32")
_METADATA_DTYPES = ("bool", "int64", "float64")


# Encoders


def write_encoder(directory: Path, model: Model, threads: int) -> FileChecksum:
    header, datasets = model.to_arrays()
    header = {"version": FORMAT_VERSION, **header}
    file, _ = hdf5.write_file(directory, "encoder", header, datasets, threads)
    return file


def read_encoder(directory: Path, file: FileChecksum, n_bits: int, threads: int) -> Model:
    """Read the model in `file`, whose codes must have `n_bits` bits."""
    header, datasets = hdf5.read_file(directory, file, threads)
    with translate_read_errors(directory / file.name):
        migrate_encoder_header(header)
        model = Model.from_arrays(header, datasets)
        actual_bits = model.encoder.n_bits
        require_valid(actual_bits == n_bits, f"it encodes {actual_bits} bits, expected {n_bits}")
        return model


# Label stores


def write_label_store(directory: Path, store: LabelStore, threads: int) -> FileChecksum:
    header: dict[str, Any] = {"open_set": store.open_set, "has_removals": store.has_removals}
    datasets = {"keys": store.keys, "labels": store.labels, "pairs": store.pairs}
    if len(store.unlearned_items):
        datasets["unlearned"] = store.unlearned_items
    if len(log := store.query_log):
        widths = {
            name: feature.quantizer and feature.quantizer.width
            for name, feature in log.features.items()
        }
        header["queries"] = {"count": len(log), "widths": widths}
        datasets["query_pairs"] = log.pairs
        for index, feature in enumerate(log.features.values()):
            datasets |= _serialize_feature(f"query{index}", feature.stored)
    file, _ = hdf5.write_file(directory, "lessons", header, datasets, threads)
    return file


def read_label_store(directory: Path, file: FileChecksum, threads: int) -> LabelStore:
    header, datasets = hdf5.read_file(directory, file, threads)
    with translate_read_errors(directory / file.name):
        keys = _get_matrix(datasets, "keys", "uint64", column_count=3)
        labels = _get_matrix(datasets, "labels", "int64", column_count=2)
        pairs = _get_matrix(datasets, "pairs", "int64", column_count=3)
        unlearned = _get_rows(datasets, "unlearned") if "unlearned" in datasets else pairs[:0, 0]
        log = QueryLog()
        if "queries" in header:
            log = _deserialize_query_log(header["queries"], datasets, directory / file.name)
        item_indexes = {
            "labels": labels[:, 0],
            "pairs": pairs[:, :2],
            "unlearned": unlearned,
            "query_pairs": log.pairs[:, 1],
        }
        for name, indexes in item_indexes.items():
            is_in_range = ((indexes >= 0) & (indexes < len(keys))).all()
            require_valid(is_in_range, f"{name} has an item index out of range")
        require_valid(header["open_set"] in (None, True, False), "open_set is not a boolean")
        has_removals = header.get("has_removals") is not False  # unknown if the key is absent
        return LabelStore(
            keys, labels, pairs, header["open_set"], has_removals, log, unlearned.copy()
        )


def _deserialize_query_log(header: dict[str, Any], datasets: Datasets, path: Path) -> QueryLog:
    """Return the log in memory, since a later label store may share parts of it."""
    count = int(header["count"])
    pairs = _get_matrix(datasets, "query_pairs", "int64", column_count=3).copy()
    has_all_queries = np.array_equal(np.unique(pairs[:, 0]), np.arange(min(count, len(pairs) + 1)))
    has_labels = np.isin(pairs[:, 2], (0, 1)).all()
    require_valid(has_all_queries and has_labels, "query_pairs has an invalid query or label")
    features = {}
    for index, (name, width) in enumerate(dict(header["widths"]).items()):
        stored = _deserialize_feature(datasets, f"query{index}", count, path)
        has_offsets = stored.offsets is not None
        quantizer = None if width is None else create_log_quantizer(int(width), has_offsets)
        cell_bytes = quantizer.cell_bytes if quantizer else int(has_offsets)
        require_valid(stored.cells.shape[1] == cell_bytes, f"query{index} has the wrong width")
        features[name] = LoggedFeature(deepcopy(replace(stored, mapped_path=None)), quantizer)
    require_valid(bool(features), "the queries have no feature")
    return QueryLog(features, pairs)


# Writing segments


def write_segment(directory: Path, segment: Segment, threads: int) -> tuple[Segment, SegmentEntry]:
    """Write `segment`. Return it mapped from the file, so processes share it, and its entry."""
    # Column and feature names go in the header, since HDF5 reserves characters in dataset names.
    header = {
        "columns": list(segment.columns),
        "patches": list(segment.patches),
        "kept": list(segment.stored_features),
    }
    datasets = _serialize_segment(segment)
    unchecked_names = [f"kept{index}" for index in range(len(segment.stored_features))]
    file, mapped = hdf5.write_file(directory, "segment", header, datasets, threads, unchecked_names)
    entry = SegmentEntry.from_segment(segment, file)
    return _deserialize_segment(directory, entry, segment.codes.n_bits, header, mapped), entry


def _serialize_segment(segment: Segment) -> dict[str, Array]:
    code_arrays = segment.codes.to_arrays()
    datasets = {_CODE_STORE_PREFIX + name: array for name, array in code_arrays.items()}
    if isinstance(segment.ids, ExplicitIds):
        datasets |= _serialize_values("ids", segment.ids.values)
        datasets["ids.keys"] = segment.ids.keys
    if len(segment.removed):
        datasets["removed"] = segment.removed
    for index, column in enumerate(segment.columns.values()):
        datasets |= _serialize_column(f"column{index}", column)
    for index, patch in enumerate(segment.patches.values()):
        datasets |= _serialize_column(f"patch{index}", patch.column)
        datasets[f"patch{index}.rows"] = patch.rows
    for index, feature in enumerate(segment.stored_features.values()):
        datasets |= _serialize_feature(f"kept{index}", feature)
    if segment.inverted_file:
        file_arrays = segment.inverted_file._asdict()
        datasets |= {_INVERTED_FILE_PREFIX + name: array for name, array in file_arrays.items()}
    if postings := segment.postings:
        datasets |= {
            "postings.terms": postings.terms,
            "postings.terms.offsets": postings.term_offsets,
            "postings.starts": postings.starts,
            "postings.rows": postings.rows,
            "postings.counts": postings.counts,
            "postings.lengths": postings.lengths,
        }
    return datasets


def _serialize_feature(name: str, feature: StoredFeature) -> dict[str, Array]:
    feature.verify_checksums()
    offsets = {} if feature.offsets is None else {f"{name}.offsets": feature.offsets}
    return {name: feature.cells, f"{name}.checksums": feature.checksums, **offsets}


def _serialize_column(name: str, column: Column) -> dict[str, Array]:
    return {**_serialize_values(name, column.values), f"{name}.ranks": column.ranks}


def _serialize_values(name: str, values: ValueArray) -> dict[str, Array]:
    if isinstance(values, DatetimeArray):
        kind_code = np.array([DATETIME_KINDS.index(values.kind)], np.uint8)
        return {name: values.microseconds, f"{name}.moments": kind_code}
    if isinstance(values, TagListArray):
        lists = {f"{name}.members": values.tag_indexes, f"{name}.starts": values.offsets}
        return _serialize_values(name, values.tags) | lists
    if isinstance(values, StringArray):
        return {name: values.blob, f"{name}.offsets": values.offsets}
    return {name: values}


# Reading segments


def read_segment(directory: Path, entry: SegmentEntry, n_bits: int, threads: int) -> Segment:
    """Map and validate the segment of `entry`, whose codes must have `n_bits` bits."""
    header, datasets = hdf5.read_file(directory, entry.file, threads)
    return _deserialize_segment(directory, entry, n_bits, header, datasets)


def validate_segment(segment: Segment, first_row: int, snapshot: Snapshot) -> None:
    """Check that `segment`, which starts at `first_row`, is consistent with `snapshot`."""
    for rows in (segment.removed, *(patch.rows for patch in segment.patches.values())):
        is_earlier = not len(rows) or rows[-1] < first_row
        require_valid(is_earlier, "it changes a row that is not in an earlier segment")
    has_id_type = not len(segment) or segment.ids.type == snapshot.id_type
    require_valid(has_id_type, "its ids do not match id_type")

    quantizers = snapshot.scorer.quantizers if snapshot.keeps_features and len(segment) else {}
    expected_formats = {
        name: (quantizer.cell_bytes, isinstance(quantizer, DenseQuantizer))
        for name, quantizer in quantizers.items()
    }
    actual_formats = {
        name: (feature.cells.shape[1], feature.offsets is None)
        for name, feature in segment.stored_features.items()
    }
    require_valid(actual_formats == expected_formats, "its features do not match the encoder's")
    if segment.inverted_file:
        widths = {quantizer.width for quantizer in quantizers.values()}
        has_width = widths == {len(segment.inverted_file.mean)}
        require_valid(has_width, "its inverted file does not have the width of its feature")
    if segment.postings:
        field_count = len(snapshot.layout.get("described", {}).get("fields", ()))
        has_fields = segment.postings.lengths.shape[1] == field_count
        require_valid(has_fields, "its postings do not have the fields of the layout")

    patch_columns = [(name, patch.column) for name, patch in segment.patches.items()]
    for name, column in (*segment.columns.items(), *patch_columns):
        if column.kind:
            kind = snapshot.column_types[name]
            is_compatible = kind is not None and find_common_kind({column.kind, kind}) == kind
            require_valid(is_compatible, f"column {name!r} is {column.kind}, expected {kind}")


def _deserialize_segment(
    directory: Path, entry: SegmentEntry, n_bits: int, header: dict[str, Any], datasets: Datasets
) -> Segment:
    path = directory / entry.file.name
    item_count = entry.item_count
    with translate_read_errors(path):
        codes = CodeStore.from_arrays(_select_datasets(datasets, _CODE_STORE_PREFIX), n_bits)
        require_valid(
            len(codes) == item_count, f"it has {len(codes):,} items, expected {item_count:,}"
        )
        columns = {
            name: _deserialize_column(datasets, f"column{index}", item_count)
            for index, name in enumerate(header["columns"])
        }
        patches = {
            name: _deserialize_patch(datasets, f"patch{index}")
            for index, name in enumerate(header["patches"])
        }
        removed = _get_rows(datasets, "removed") if "removed" in datasets else np.empty(0, np.int64)
        features = {
            name: _deserialize_feature(datasets, f"kept{index}", item_count, path)
            for index, name in enumerate(header.get("kept", ()))
        }
        ids = _deserialize_ids(datasets, entry)
        has_postings = "postings.terms" in datasets
        postings = _deserialize_postings(datasets, item_count) if has_postings else None
        file_arrays = _select_datasets(datasets, _INVERTED_FILE_PREFIX)
        inverted_file = InvertedFile.from_arrays(file_arrays, item_count) if file_arrays else None
        return Segment(codes, ids, columns, removed, patches, features, postings, inverted_file)


def _deserialize_postings(datasets: Datasets, item_count: int) -> Postings:
    terms = _get_vector(datasets, "postings.terms", ["uint8"])
    term_offsets = _get_offsets(datasets, "postings.terms.offsets", ["int64"], len(terms))
    rows = _get_vector(datasets, "postings.rows", ["uint32"])
    counts = _get_vector(datasets, "postings.counts", ["uint8"], len(rows))
    starts = _get_offsets(datasets, "postings.starts", ["int64"], len(rows))
    lengths = _get_matrix(datasets, "postings.lengths", "uint16")
    has_sizes = len(starts) == len(term_offsets) and len(lengths) == item_count
    require_valid(has_sizes, "the postings have the wrong number of terms or items")
    require_valid(rows.max(initial=0) < item_count, "postings.rows has a row out of range")
    has_fields = counts.max(initial=0) >> COUNT_BITS < lengths.shape[1]
    require_valid(has_fields, "postings.counts has a field out of range")
    return Postings(terms, term_offsets, starts, rows, counts, lengths)


def _deserialize_ids(datasets: Datasets, entry: SegmentEntry) -> Ids:
    if entry.first_id is not None:
        return RangeIds(entry.first_id, entry.item_count)
    values = _deserialize_scalars(datasets, "ids", ["int64"])
    keys = _get_vector(datasets, "ids.keys", ["uint64"], entry.item_count)
    require_valid(len(values) == entry.item_count, "ids has the wrong length")
    rows = keys.view(np.uint32)[::2]  # the low half of each little-endian key
    require_valid(rows.max() < entry.item_count, "ids.keys has a row out of range")
    return ExplicitIds(values, keys)


def _deserialize_patch(datasets: Datasets, name: str) -> Patch:
    rows = _get_rows(datasets, f"{name}.rows")
    return Patch(rows, _deserialize_column(datasets, name, len(rows)))


def _deserialize_column(datasets: Datasets, name: str, row_count: int) -> Column:
    values: ValueArray = _deserialize_scalars(datasets, name, _METADATA_DTYPES)
    if f"{name}.moments" in datasets:
        [kind_code] = _get_vector(datasets, f"{name}.moments", ["uint8"], length=1)
        values = DatetimeArray(_get_vector(datasets, name, ["int64"]), DATETIME_KINDS[kind_code])
    elif isinstance(values, StringArray) and f"{name}.members" in datasets:
        tag_indexes = _get_vector(datasets, f"{name}.members", _RANK_DTYPES)
        is_in_range = not len(tag_indexes) or tag_indexes.max() < len(values)
        require_valid(is_in_range, f"{name}.members has a tag index out of range")
        offsets = _get_offsets(datasets, f"{name}.starts", ["int64"], len(tag_indexes))
        values = TagListArray(values, tag_indexes, offsets)
    ranks = _get_vector(datasets, f"{name}.ranks", _RANK_DTYPES, row_count)
    require_valid(ranks.max(initial=0) <= len(values), f"{name}.ranks has a rank out of range")
    return Column(values, ranks)


def _deserialize_scalars(
    datasets: Datasets, name: str, dtypes: Collection[str]
) -> Array | StringArray:
    """Return strings if `name` has an offsets dataset, and otherwise numbers of `dtypes`."""
    if f"{name}.offsets" not in datasets:
        return _get_vector(datasets, name, dtypes)
    blob = _get_vector(datasets, name, ["uint8"])
    offsets = _get_offsets(datasets, f"{name}.offsets", ["uint32", "int64"], len(blob))
    return StringArray(blob, offsets)


def _deserialize_feature(
    datasets: Datasets, name: str, item_count: int, path: Path
) -> StoredFeature:
    """Return the stored feature `name`. It reports a later checksum mismatch under `path`."""
    data = _get_matrix(datasets, name, "uint8")
    offsets = None
    if f"{name}.offsets" in datasets:
        offsets = _get_offsets(datasets, f"{name}.offsets", ["int64"], len(data))
    actual_count = len(data) if offsets is None else len(offsets) - 1
    require_valid(actual_count == item_count, f"{name} has the wrong number of items")
    checksums = _get_vector(datasets, f"{name}.checksums", ["uint32"], item_count)
    return StoredFeature(data, offsets, checksums, str(path))


# Validated access to datasets


def _select_datasets(datasets: Datasets, prefix: str) -> dict[str, Array]:
    """Return the datasets whose names start with `prefix`, by the rest of their names."""
    items = datasets.items()
    return {name.removeprefix(prefix): array for name, array in items if name.startswith(prefix)}


def _get_vector(
    datasets: Datasets, name: str, dtypes: Collection[str], length: int | None = None
) -> Array:
    array = datasets[name]
    has_shape = array.ndim == 1 and length in (None, len(array))
    require_valid(has_shape and array.dtype.name in dtypes, f"{name} has the wrong shape or dtype")
    return array


def _get_matrix(
    datasets: Datasets, name: str, dtype: str, column_count: int | None = None
) -> Array:
    array = datasets[name]
    has_shape = array.ndim == 2 and column_count in (None, array.shape[1])
    require_valid(has_shape and array.dtype.name == dtype, f"{name} has the wrong shape or dtype")
    return array


def _get_rows(datasets: Datasets, name: str) -> Rows:
    """Return the dataset `name`, which must be non-negative and strictly ascending."""
    rows = _get_vector(datasets, name, ["int64"])
    require_valid(rows[0] >= 0 and (rows[1:] > rows[:-1]).all(), f"{name} is out of order")
    return rows


def _get_offsets(datasets: Datasets, name: str, dtypes: Collection[str], end: int) -> Array:
    """Return the dataset `name`, which must ascend from 0 to `end`."""
    offsets = _get_vector(datasets, name, dtypes)
    has_bounds = offsets[0] == 0 and offsets[-1] == end
    require_valid(has_bounds and (offsets[1:] >= offsets[:-1]).all(), f"{name} is out of order")
    return offsets

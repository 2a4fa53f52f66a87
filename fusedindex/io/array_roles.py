"""Inferring which arrays of a file are features, labels, pairs or ids, and their orientation."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from string import digits

import numpy as np

from fusedindex.errors import InputError
from fusedindex.io.arrays import load_array, open_arrays
from fusedindex.io.columns import InputColumn
from fusedindex.io.conversion import parse_codes
from fusedindex.io.options import (
    AMBIGUOUS_LABEL_NAMES,
    ID_NAMES,
    LABEL_NAMES,
    UNNAMED_FEATURE,
    FileRole,
    ReadOptions,
    fold_name,
    format_names,
    is_id_name,
    is_identifier_name,
)
from fusedindex.io.parts import InputPart
from fusedindex.io.paths import InputLocation, build_shard_mismatch_error, detect_format
from fusedindex.io.sources import (
    ReshapedSource,
    Source,
    StreamSource,
    concatenate_sources,
    to_dense,
    transpose_source,
)
from fusedindex.types import Array

_LABEL_SAMPLE_ROWS = 256  # the rows that are read to decide whether an array holds classes

type _Arrays = dict[str, Source]  # by name


def read_array_part(location: InputLocation, feature_name: str, options: ReadOptions) -> InputPart:
    """Return the concatenated shards at `location`. `feature_name` applies to a single feature."""
    shards = [_read_shard(path, location.member, feature_name, options) for path in location.paths]
    non_empty = [shard for shard in shards if len(shard)]
    if not non_empty:
        raise InputError(f"{shards[0].path} has no rows")
    first = non_empty[0]
    expected_contents = _describe_contents(first)
    for shard in non_empty:
        contents = _describe_contents(shard)
        if contents != expected_contents:
            raise build_shard_mismatch_error(first.path, expected_contents, shard.path, contents)
    features = {
        name: concatenate_sources([shard.features[name] for shard in non_empty])
        for name in first.features
    }
    id_columns = [shard.id_column for shard in non_empty if shard.id_column]
    id_column = InputColumn.concatenate_shards(id_columns) if id_columns else None
    return replace(first, features=features, id_column=id_column)


def _describe_contents(shard: InputPart) -> list[str]:
    """Return descriptions of the features and ids of `shard`, which all shards must share."""
    contents = sorted(
        f"{name or 'a feature'} of {source.shape[1]} columns"
        for name, source in shard.features.items()
    )
    return [*contents, "ids"] if shard.id_column else contents


def _read_shard(
    path: Path, member: str | None, feature_name: str, options: ReadOptions
) -> InputPart:
    arrays = open_arrays(path)
    trained_widths = options.index_schema.widths
    untrained = {name: source for name, source in arrays.items() if name not in trained_widths}
    label_names = _find_label_arrays(path, untrained)
    pair_names = _find_named_arrays(untrained, ["pairs"])
    id_names = _find_id_arrays(untrained)

    selected = _select_features(path, arrays, member, label_names + pair_names + id_names, options)
    first_name, first_source = next(iter(selected.items()))
    is_single = len(selected) == 1
    has_codes = options.codes or (
        is_single and not trained_widths and first_name == "codes" and first_source.dtype == "u1"
    )
    if has_codes:
        selected = {first_name: parse_codes(load_array(first_source, path), path)}

    use_feature_name = is_single and not options.new_features
    default_width = trained_widths.get(feature_name) if use_feature_name else None
    widths = {name: trained_widths.get(name, default_width) for name in selected}
    features = {
        name: _to_feature_matrix(path, name, source, widths[name])
        for name, source in selected.items()
    }
    if detect_format(path) == "matlab" and not (member or "").endswith(".T"):
        annotations = [arrays[name] for name in label_names + id_names]
        vector_lengths = {max(source.shape) for source in annotations if _is_vector(source)}
        features = _orient_features(features, widths, vector_lengths)

    part = InputPart(path, features, has_codes=has_codes)
    _validate_row_counts(part)
    for name in id_names:
        id_count = math.prod(arrays[name].shape)
        if id_count == len(part) and name not in selected:
            part.id_column = InputColumn.from_array(
                path, name, load_array(arrays[name], path).ravel()
            )
            part.has_inferred_ids = not is_id_name(_get_base_name(name))
            break
        if is_id_name(name) and member is None:
            raise InputError(f"{path} has {id_count} ids for {len(part)} items")
    if member is None:
        names_by_option = {"--labels": label_names, "--pairs": pair_names}
        part.unused_options = [
            f"{option} {path}" for option, names in names_by_option.items() if names
        ]
    return part


def _select_features(
    path: Path, arrays: _Arrays, member: str | None, other_names: list[str], options: ReadOptions
) -> _Arrays:
    """Return the arrays that `member` lists, or else the numeric ones not in `other_names`."""
    if member is not None:
        selected = _select_member(path, arrays, member)
    else:
        selected = {name: source for name, source in arrays.items() if name not in other_names}
        if len(arrays) > 1:
            selected = _drop_non_numeric(path, selected, options)
    if not selected:
        raise InputError(f"{path} holds no feature; its arrays are {format_names(arrays)}")
    if list(selected) == ["arr_0"]:  # the default name in `np.savez`
        return {UNNAMED_FEATURE: selected["arr_0"]}
    return selected


def _validate_row_counts(part: InputPart) -> None:
    first_name = next(iter(part.features))
    for name, source in part.features.items():
        if source.shape[0] != len(part):
            raise InputError(
                f"{part.path}: {name!r} has {source.shape[0]} rows, but {first_name!r} has "
                f"{len(part)}: select the features as {part.path}:NAME"
            )


def read_array_columns(path: Path, member: str | None, role: FileRole) -> dict[str, InputColumn]:
    """Return the columns of `path` that have `role`, and the ids of labels or metadata."""
    arrays = open_arrays(path)
    selected = _select_member(path, arrays, member) if member else _select_role(path, arrays, role)
    tables = {
        name: _to_table(load_array(source, path), path, role) for name, source in selected.items()
    }
    if role != "metadata":  # MATLAB files often repeat the labels for each feature
        name, table = next(iter(tables.items()))
        if not all(np.array_equal(table, other) for other in tables.values()):
            raise InputError(f"select the {role} among {format_names(tables)}, as {path}:NAME")
        tables = {name: table}

    columns: dict[str, Array] = {}
    for name, table in tables.items():
        if table.dtype.names:
            columns |= {field: table[field][:, 0] for field in table.dtype.names}
        elif table.shape[1] == 1:
            columns[name or path.stem] = table[:, 0]
        else:
            columns |= {str(position): column for position, column in enumerate(table.T)}
    lengths = set(map(len, columns.values()))
    if len(lengths) > 1:
        raise InputError(f"the arrays of {path} differ in length: select some as {path}:NAME,NAME")

    if role in ("labels", "metadata"):
        id_name = next((name for name in _find_id_arrays(arrays) if name not in tables), None)
        if id_name is not None and math.prod(arrays[id_name].shape) in lengths:
            columns[id_name] = load_array(arrays[id_name], path).ravel()
    return {name: InputColumn.from_array(path, name, values) for name, values in columns.items()}


def _select_role(path: Path, arrays: _Arrays, role: FileRole) -> _Arrays:
    """Return the best array for `role`, with the other elements of its MATLAB cell array."""
    if len(arrays) == 1:
        return arrays
    match role:
        case "metadata":
            return {name: source for name, source in arrays.items() if len(source.shape) == 1}
        case "ids":
            names = _find_id_arrays(arrays)
        case "labels":
            names = _find_label_arrays(path, arrays)
        case _:
            names = _find_named_arrays(arrays, [role])
    if not names:
        raise InputError(
            f"{path} has no array {role!r}: select one of {format_names(arrays)}, as {path}:NAME"
        )
    cell_array_name = names[0].rstrip(digits)
    return {name: arrays[name] for name in names if name.rstrip(digits) == cell_array_name}


def _to_table(array: Array, path: Path, role: FileRole) -> Array:
    """Return `array` in two dimensions, with one row for each item or pair."""
    if array.ndim > 2:
        raise InputError(f"{path} holds an array of shape {array.shape}, but a table is expected")
    if array.ndim < 2:
        return array.reshape(-1, 1)
    if role == "pairs":
        is_transposed = len(array) in (2, 3) and array.shape[1] > 3
    else:
        is_transposed = len(array) == 1 and detect_format(path) == "matlab"
    return array.T if is_transposed else array


def _select_member(path: Path, arrays: _Arrays, member: str) -> _Arrays:
    """Return the arrays that `member` lists, separated by commas.

    The name of a group or a cell array selects its arrays, and the suffix `.T` transposes.
    """
    selected = {}
    for entry in member.split(","):
        is_exact = entry in arrays
        requested = entry if is_exact else entry.removesuffix(".T").lstrip("/")
        pattern = re.compile(rf"{re.escape(requested)}(\d*|[./].*)")
        names = [requested] if requested in arrays else list(filter(pattern.fullmatch, arrays))
        if not names:
            contents = "one unnamed array" if UNNAMED_FEATURE in arrays else format_names(arrays)
            raise InputError(f"{path} has no array {requested!r}: it holds {contents}")
        should_transpose = entry.endswith(".T") and not is_exact
        for name in names:
            selected[name] = transpose_source(arrays[name]) if should_transpose else arrays[name]
    return selected


def _get_base_name(name: str) -> str:
    """Return the case-folded `name` of an array without its group or struct."""
    return fold_name(re.split(r"[./]", name)[-1])


def _find_named_arrays(
    arrays: _Arrays, candidates: Sequence[str], ignore_cell_numbers: bool = False
) -> list[str]:
    """Return the names of the `arrays` whose base name is among `candidates`, in that order.

    Lower case comes first, since by convention `y` holds classes and `Y` their one-hot encoding.
    """
    stripped = digits if ignore_cell_numbers else ""
    names = sorted(arrays, key=str.swapcase)
    base_names = {name: _get_base_name(name).rstrip(stripped) for name in names}
    return [name for candidate in candidates for name in names if base_names[name] == candidate]


def _is_vector(source: Source) -> bool:
    """Return whether `source` is not a scalar, and at most one of its axes is longer than 1."""
    return bool(source.shape) and math.prod(source.shape) == max(source.shape)


def _find_label_arrays(path: Path, arrays: _Arrays) -> list[str]:
    """Return the names of the label arrays. A real-valued `Y` or `category` is a feature."""
    is_matlab = detect_format(path) == "matlab"
    names = _find_named_arrays(arrays, LABEL_NAMES + AMBIGUOUS_LABEL_NAMES, is_matlab)
    return [
        name for name in names if _get_base_name(name) == "labels" or _has_classes(arrays[name])
    ]


def _find_id_arrays(arrays: _Arrays) -> list[str]:
    """Return the arrays named `ids`, followed by the vectors with names such as `filenames`."""
    likely_names = [
        name
        for name, source in arrays.items()
        if is_identifier_name(_get_base_name(name)) and _is_vector(source) and _has_id_dtype(source)
    ]
    return list(dict.fromkeys(_find_named_arrays(arrays, ID_NAMES) + likely_names))


def _has_id_dtype(source: Source) -> bool:
    """Return whether `source` holds integers or strings. A stream's objects are pickles."""
    if source.dtype.hasobject:
        return not isinstance(source, StreamSource)
    return source.dtype.kind in "iuSU"


def _has_classes(source: Source) -> bool:
    """Return whether `source` is text, a vector of integers, or an indicator matrix."""
    if source.dtype.kind not in "biuf" or not source.shape:
        return True
    sample = to_dense(source[:_LABEL_SAMPLE_ROWS])
    if _is_vector(source):
        return bool((sample == np.round(sample.astype(float))).all())
    return bool(np.isin(sample, (-1, 0, 1)).all())


def _drop_non_numeric(path: Path, arrays: _Arrays, options: ReadOptions) -> _Arrays:
    """Return `arrays` without text and scalars, such as a description."""
    numeric = {
        name: source
        for name, source in arrays.items()
        if source.dtype.kind in "biufc" and source.shape
        if math.prod(source.shape) > 1 or name in options.index_schema.widths
    }
    if dropped := [name for name in arrays if name not in numeric]:
        options.add_remark(f"{path}: left out {format_names(dropped)}, as not arrays of numbers")
    return numeric


def _to_feature_matrix(path: Path, name: str, source: Source, width: int | None) -> Source:
    """Return `source` as (n_items, n_columns). A vector is one item if `width` exceeds 1."""
    label = f"{path}:{name}" if name else str(path)
    shape = source.shape
    if source.dtype.kind not in "biuf":
        raise InputError(f"{label} has dtype {source.dtype}, but a feature must be real numbers")
    if not shape or sum(size > 1 for size in shape[1:]) > 1:
        raise InputError(f"{label} has the shape {shape}, but a feature is items x columns")
    if len(shape) == 1 and width not in (None, 1):
        return to_dense(source[:])[None]
    return source if len(shape) == 2 else ReshapedSource(source, math.prod(shape[1:]))


def _orient_features(
    features: _Arrays, widths: dict[str, int | None], vector_lengths: set[int]
) -> _Arrays:
    """Return the MATLAB `features` with items in rows, whether they were rows or columns.

    The item count is an axis length that all features share. The trained `widths`, and the
    `vector_lengths` of the labels and ids, narrow down the candidates.
    """
    shapes = [source.shape for source in features.values()]
    candidates = set.intersection(*map(set, shapes))
    for name, source in features.items():
        row_count, column_count = source.shape
        if widths[name] in source.shape:
            candidates &= {row_count if column_count == widths[name] else column_count}
    candidates = (candidates & vector_lengths) or candidates
    if not candidates:
        return features
    item_count = shapes[0][0] if shapes[0][0] in candidates else shapes[0][1]

    # A square matrix is transposed if all the others are.
    non_square = [shape for shape in shapes if shape[0] != shape[1]]
    transpose_squares = bool(non_square) and all(shape[0] != item_count for shape in non_square)

    def ensure_row_items(source: Source) -> Source:
        row_count, column_count = source.shape
        if row_count != item_count or (transpose_squares and column_count == item_count):
            return transpose_source(source)
        return source

    return {name: ensure_row_items(source) for name, source in features.items()}

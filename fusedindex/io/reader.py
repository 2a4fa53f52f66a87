"""`read_features`: reading files and in-memory tables as items for an index."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import filterfalse, islice, product
from typing import Any, Protocol, cast

import numpy as np

from fusedindex.errors import InputError
from fusedindex.io.annotations import read_id_column, read_labels, read_metadata
from fusedindex.io.array_roles import read_array_part
from fusedindex.io.columns import InputColumn
from fusedindex.io.conversion import find_label_variants
from fusedindex.io.id_columns import format_ids, parse_ids
from fusedindex.io.join import JoinedItems, join_labels, join_parts
from fusedindex.io.label_leaks import validate_no_leak
from fusedindex.io.options import (
    ColumnRoles,
    ColumnSpec,
    IndexSchema,
    ReadOptions,
    build_exclusion_layout,
    format_names,
    get_excluded_columns,
    is_position,
    is_row_index_name,
    list_columns,
    match_name_case,
)
from fusedindex.io.pairs import RowHasher, read_pairs
from fusedindex.io.parts import (
    ExtractedItems,
    InputPart,
    assign_feature_names,
    build_extracted_part,
)
from fusedindex.io.paths import EmptyTableError, InputLocation, InputSpec, locate_input
from fusedindex.io.sources import Source, reorder_source, to_dense
from fusedindex.types import Array, Codes, Progress, Rows
from fusedindex.validation import is_table

_MAX_SIMILAR_LABEL_REMARKS = 3

type FeatureInputs = InputSpec | Sequence[InputSpec] | Mapping[str, InputSpec]


class FeatureSource(Protocol):
    """The (n_items, n_columns) values of one feature, which are read on demand."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: slice, /) -> Any:
        """Return `rows` as a sparse matrix, or as an array that is masked where items lack them."""


class IndexLike(Protocol):
    """A `FusedIndex`, which this lower layer cannot import."""

    def info(self) -> Mapping[str, Any]: ...


@dataclass(frozen=True, eq=False)
class Collection(Mapping[str, FeatureSource]):
    """The items that `read_features` returns: a mapping of their features, by name.

    ids: (n_items,) integers or strings.
    labels: (n_items,) classes, or an (n_items, n_labels) indicator matrix.
    pairs: (n_pairs, 2) row numbers of matches, or (n_pairs, 3) with a match label, which is
        masked if it is unsure.
    metadata: the (n_items,) values of each metadata column.
    layout: the columns' roles, which `train` saves with the index.
    codes: (n_items, n_bits // 8), if the input held precomputed codes instead of features.
    remarks: messages about the choices that were inferred.
    unused: the options that would read labels or pairs that the files hold.
    """

    features: dict[str, FeatureSource]
    ids: Array | None
    labels: Array | None
    pairs: Array | None
    metadata: dict[str, Array] | None
    layout: dict[str, Any]
    codes: Codes | None
    remarks: list[str]
    unused: list[str]

    @property
    def n_items(self) -> int:
        return int(next(iter(self.features.values())).shape[0])

    def __getitem__(self, name: str) -> FeatureSource:
        return self.features[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.features)

    def __len__(self) -> int:
        return len(self.features)


def read_features(
    files: FeatureInputs,
    *,
    labels: InputSpec | None = None,
    pairs: InputSpec | None = None,
    ids: InputSpec | None = None,
    metadata: InputSpec | None = None,
    id_column: ColumnSpec | None = None,
    label_column: ColumnSpec | None = None,
    metadata_columns: Sequence[ColumnSpec] = (),
    ignore_columns: Sequence[ColumnSpec] = (),
    keep_columns: Sequence[ColumnSpec] = (),
    header: bool | None = None,
    decimal: str | None = None,
    day_first: bool | None = None,
    encoding: str = "utf-8",
    codes: bool = False,
    allow_missing: bool = False,
    like: IndexLike | None = None,
    new_features: bool = False,
    described: ExtractedItems | None = None,
    progress: Progress | None = None,
) -> Collection:
    """Read features from files or in-memory tables, and align their rows by id or by position.

    An input is `[NAME=]PATH[:MEMBER]` or a table, and a column is a name or a position.
    docs/files.md has the rules.

    files: one input, a sequence of inputs, or a mapping from feature names to inputs.
    labels, pairs, ids, metadata: separate inputs that annotate the items.
    id_column, label_column, metadata_columns: the columns that have these roles.
    ignore_columns: columns that are neither used nor stored.
    keep_columns: columns to use as given, even if they look like ids or labels.
    header, decimal, day_first: resolve text that could be parsed in two ways.
    encoding: the encoding of text files.
    codes: whether the input holds precomputed codes instead of features.
    allow_missing: whether an item may be absent from some of `files`.
    like: the index that the items are for. Its features and columns guide the inference.
    new_features: whether `files` may have features that `like` lacks.
    described: `Images` or `Records`, which supply the first features and the ids.
    progress: called with a stage's name, the completed steps and the total steps.
    """
    schema, index_layout = IndexSchema(), None
    if like is not None:
        info = like.info()
        index_layout = info["layout"]
        schema = IndexSchema.from_layout(
            info["features"], index_layout, info["id_type"], info["columns"]
        )
        codes = codes or (not info["features"] and info["id_type"] is not None)
    extracted_parts = [] if described is None else [build_extracted_part(described, index_layout)]
    # A column that the records exclude is also excluded from the files that are joined to them.
    inherited = get_excluded_columns(extracted_parts[0].layout) if extracted_parts else []
    roles = ColumnRoles(
        None if id_column is None else str(id_column),
        None if label_column is None else str(label_column),
        list_columns(metadata_columns),
        [*list_columns(ignore_columns), *filterfalse(is_position, inherited)],
        list_columns(keep_columns),
    )
    options = ReadOptions(roles, schema, header, decimal, day_first, encoding, codes, new_features)
    options.found_columns.update(inherited)

    # Read the features and join them.
    parts = read_parts(_locate_inputs(files), options, progress, extracted_parts)
    explicit_ids = None if ids is None else _read_explicit_ids(ids, parts, options)
    items, part_rows = join_parts(parts, explicit_ids, options, allow_missing)
    features: dict[str, Source] = {}
    columns: list[InputColumn] = []
    for part, rows in zip(parts, part_rows, strict=True):
        features |= {name: reorder_source(source, rows) for name, source in part.features.items()}
        columns += [column.take(rows) for column in part.metadata]
    has_codes = parts[0].has_codes
    item_codes = to_dense(next(iter(features.values()))[:]) if has_codes else None

    # Read the annotations.
    if metadata is not None:
        added, items = read_metadata(metadata, items, options)
        columns += [column for column in added if not has_codes or column.name not in features]
    if labels is None:
        item_labels = join_labels(parts, part_rows, is_optional=like is not None)
    else:
        item_labels, items = read_labels(labels, items, options)
    paths = [part.path for part in parts]
    hash_rows = _create_row_hasher(described, part_rows[0])
    item_pairs = None if pairs is None else read_pairs(pairs, items, paths, options, hash_rows)
    if item_labels is not None:
        _report_similar_labels(item_labels, options)

    column_names = get_column_names(features)
    _validate_columns_found(options, column_names)
    if like is None and not has_codes:
        for part in parts[len(extracted_parts) :]:
            for name in part.features:
                validate_no_leak(name, features[name], item_labels, item_pairs, roles.keep)

    # A file does not record whether its id 7 is text, but the index does.
    item_ids = items.ids
    if item_ids is not None and schema.id_type == "text" and item_ids.dtype != object:
        item_ids = format_ids(item_ids)
    typed_names = [column.name for part in extracted_parts for column in part.metadata]
    item_metadata = _parse_metadata(columns, options, typed_names)
    id_name = items.id_name if ids is None and not extracted_parts else None
    layout = {
        **build_layout(roles, column_names, id_name),
        **parts[0].layout,
        **build_exclusion_layout([*inherited, *options.excluded]),
    }
    return Collection(
        features,
        item_ids,
        item_labels,
        item_pairs,
        item_metadata,
        layout,
        item_codes,
        options.remarks,
        _list_unused_options(parts, columns),
    )


def read_ids(file: InputSpec, *, like: IndexLike | None = None, encoding: str = "utf-8") -> Array:
    """Return the ids in `file`: int64 if all are canonical integers, and otherwise strings.

    `like` is an index that contains them, which distinguishes a first id from a header.
    """
    try:
        column = read_id_column(file, None, like, ReadOptions(encoding=encoding))
    except EmptyTableError:
        return np.empty(0, np.int64)
    has_text_ids = like is not None and like.info()["id_type"] == "text"
    return parse_ids(replace(column, is_untyped=False) if has_text_ids else column)


def read_supervision(
    ids: Array, pairs: InputSpec | None, labels: InputSpec | None, encoding: str
) -> dict[str, Any]:
    """Return `pairs` and `labels` for stored items with these `ids`, as arguments of `retrain`."""
    items = JoinedItems(len(ids), ids)
    options = ReadOptions(encoding=encoding)
    arguments: dict[str, Any] = {}
    if labels is not None:
        arguments["labels"], labelled = read_labels(labels, items, options, allow_subset=True)
        arguments["ids"] = labelled.ids
    if pairs is not None:
        rows = read_pairs(pairs, items, [], options)
        arguments["pairs"] = np.ma.hstack([ids[np.asarray(rows[:, :2])], rows[:, 2:]])
    return arguments


def _create_row_hasher(described: ExtractedItems | None, rows: Rows) -> RowHasher | None:
    """Return the hasher of `described` if it is `Records`. rows: its row for each item, or -1."""
    compute_row_hashes = getattr(described, "compute_row_hashes", None)
    if compute_row_hashes is None:
        return None
    return lambda: np.array([*compute_row_hashes(), ""], object)[rows].tolist()


def read_parts(
    locations: list[InputLocation],
    options: ReadOptions,
    progress: Progress | None,
    extracted_parts: Sequence[InputPart] = (),
) -> list[InputPart]:
    """Return `extracted_parts` and one part for each of `locations`, with final feature names."""
    if not locations and not extracted_parts:
        raise InputError("no feature file was given")
    is_only_input = len(locations) == 1
    parts = [_read_part(location, is_only_input, options, progress) for location in locations]
    if not any(part.has_codes for part in parts):
        assign_feature_names(locations, parts, options)
    elif len(parts) > 1 or extracted_parts:
        raise InputError("ready codes must be in one file, with no other features")
    for part, extracted in product(parts, extracted_parts):
        if shared_names := part.features.keys() & extracted.features.keys():
            raise InputError(
                f"{extracted.path} give a feature {min(shared_names)!r} too: pass NAME={part.path}"
            )
    return [*extracted_parts, *parts]


def build_layout(
    roles: ColumnRoles, column_names: dict[str, list[str]], id_name: str | None
) -> dict[str, Any]:
    """Return the layout that an index saves for `roles` and each feature's `column_names`.

    An inferred `id_name` is saved too, since in a later table of few rows any column may be unique.
    """
    if id_name and not (roles.id or is_row_index_name(id_name) or is_position(id_name)):
        roles = replace(roles, id=id_name)
    assigned_roles = {role: columns for role, columns in asdict(roles).items() if columns}
    return {"roles": assigned_roles, "columns": column_names}


def get_column_names(features: Mapping[str, Source]) -> dict[str, list[str]]:
    """Return the column names of each of `features` that came from a table's numeric columns."""
    return {
        name: list(source.titles)
        for name, source in features.items()
        if getattr(source, "titles", ())
    }


def _locate_inputs(files: FeatureInputs) -> list[InputLocation]:
    if isinstance(files, Mapping):
        specs = cast(Mapping[str, InputSpec], files)
        return [replace(locate_input(spec), name=name) for name, spec in specs.items()]
    if isinstance(files, str | os.PathLike) or is_table(files):
        return [locate_input(cast(InputSpec, files))]
    return [locate_input(spec) for spec in cast(Sequence[InputSpec], files)]


def _read_part(
    location: InputLocation, is_only_input: bool, options: ReadOptions, progress: Progress | None
) -> InputPart:
    paths = location.paths
    if len(paths) > 1:
        options.add_remark(f"reading {len(paths)} shards, from {paths[0]} to {paths[-1]}")
    widths = options.index_schema.widths
    default_name = next(iter(widths)) if is_only_input and len(widths) == 1 else location.stem
    feature_name = options.index_schema.match_feature_name(location.name or default_name)
    if not location.is_tabular:
        return read_array_part(location, feature_name, options)

    from fusedindex.io.schema import read_table_part  # array files do not need Arrow

    return read_table_part(location, feature_name, options, progress)


def _read_explicit_ids(
    spec: InputSpec, parts: list[InputPart], options: ReadOptions
) -> InputColumn:
    """Return the ids in `spec`, one for each row of the first of `parts` without certain ids."""
    row_count = next(
        (len(part) for part in parts if part.id_column is None or part.has_inferred_ids), None
    )
    return read_id_column(spec, row_count, None, options)


def _report_similar_labels(labels: Array, options: ReadOptions) -> None:
    for variants in islice(find_label_variants(labels), _MAX_SIMILAR_LABEL_REMARKS):
        options.add_remark(
            f"the labels {format_names(variants)} differ in spelling, so they are separate classes"
        )


def _validate_columns_found(options: ReadOptions, column_names: dict[str, list[str]]) -> None:
    """Raise if no input has a column to which `options` assigns a role."""
    for column in options.roles.list_required_columns():
        if column not in options.found_columns:
            available = dict.fromkeys(name for names in column_names.values() for name in names)
            hint = "only tables have columns"
            if available:
                hint = f"the features have {format_names(available)}"
            raise InputError(f"no file has a column {column!r}: {hint}")


def _parse_metadata(
    columns: list[InputColumn], options: ReadOptions, typed_names: list[str]
) -> dict[str, Array] | None:
    """Return the typed values of `columns`, under the index's names for them, or None if empty.

    The columns in `typed_names` are already typed.
    """
    if not columns:
        return None
    from fusedindex.io.column_types import parse_metadata  # imports Arrow

    metadata: dict[str, Array] = {}
    types = options.index_schema.metadata_types
    for column in columns:
        name = column.name if column.name in types else column.name.removeprefix("metadata.")
        name = match_name_case(list(types), name)
        is_typed = column.name in typed_names and name not in metadata
        values = column.values if is_typed else parse_metadata(column, types.get(name), options)
        if name in metadata and not np.array_equal(metadata[name], values):
            raise InputError(f"{column.locate_row(0)}: two metadata columns are named {name!r}")
        metadata[name] = values
    return metadata


def _list_unused_options(parts: list[InputPart], metadata: list[InputColumn]) -> list[str]:
    """Return the unused options of `parts`, except for columns that are stored as `metadata`."""
    stored = {f"--label-column {column.name}" for column in metadata}
    return [option for part in parts for option in part.unused_options if option not in stored]

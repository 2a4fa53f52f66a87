"""Converting the data frames among a call's features to arrays, by the same rules as files."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fusedindex.errors import InputError
from fusedindex.io.columns import IN_MEMORY_PATH, InputColumn, format_row_location
from fusedindex.io.id_columns import try_parse_unique_ids
from fusedindex.io.options import (
    ColumnRoles,
    IndexSchema,
    ReadOptions,
    find_trained_columns,
    is_covered,
    is_id_name,
    is_identifier_name,
    is_row_index_name,
)
from fusedindex.io.parts import InputPart
from fusedindex.io.paths import locate_input
from fusedindex.io.reader import build_layout, get_column_names, read_parts
from fusedindex.io.sources import ReshapedSource
from fusedindex.validation import DEFAULT_FEATURE_NAME, is_table


class IdColumn(NamedTuple):
    """A table's id column. `is_guessed` if its name only suggests ids."""

    column: InputColumn
    is_guessed: bool


def convert_frames(
    inputs: Mapping[Any, Any], widths: Mapping[str, int], layout: Mapping[str, Any]
) -> tuple[dict[Any, Any], dict[str, Any], IdColumn | None]:
    """Return `inputs` with tables as arrays, their layout, and the first table's id column.

    An unnamed feature has the key None. `widths` and `layout` are those of the index, and are
    empty for training.
    """
    schema = IndexSchema.from_layout(widths, layout)
    features: dict[Any, Any] = {}
    column_names: dict[str, list[str]] = {}
    id_columns: list[IdColumn] = []
    for name, value in inputs.items():
        trained_name = next(iter(widths)) if name is None and len(widths) == 1 else name
        trained_columns = schema.columns.get(trained_name, [])
        converted = _normalize_input(value, trained_columns, widths.get(trained_name))
        # The index of a pandas row holds column names, not ids.
        is_row = not is_table(value) and (isinstance(converted, list) or not is_table(converted))
        id_column = None if is_row else _read_row_index_ids(value, schema)
        if is_table(converted):
            part_name = name if is_table(value) else name or trained_name or DEFAULT_FEATURE_NAME
            part_widths = {} if name else widths
            if trained_name in widths:
                part_widths = {trained_name: widths[trained_name]}
            part = _read_part(converted, part_name, replace(schema, widths=part_widths))
            features |= {feature: source[:] for feature, source in part.features.items()}
            column_names |= get_column_names(part.features)
            id_column = _select_id_column(part, id_column)
        else:
            features[name] = _reorder_as_trained(converted, trained_columns, trained_name)
            column_names |= get_column_names({name: converted})
        if id_column is not None:
            id_columns.append(id_column)
    _validate_same_ids([id_column.column for id_column in id_columns])

    first = id_columns[0] if id_columns else None
    id_name = None
    # Only training saves the layout, so other calls skip the cost of validating the ids.
    if first and not widths and try_parse_unique_ids(first.column) is not None:
        id_name = first.column.name
    return features, build_layout(ColumnRoles(), column_names, id_name), first


def _normalize_input(value: Any, trained_columns: list[str], width: int | None) -> Any:
    """Return `value` as a table if its columns need roles, and otherwise as an array or unchanged.

    `trained_columns` and `width` are those that the index has for this feature.
    """
    if is_table(value):
        return _try_convert_to_array(value, trained_columns, width)
    if hasattr(value, "iloc") and trained_columns and set(trained_columns) <= set(value.index):
        return [value.to_dict()] if value.dtype == object else value[trained_columns]  # one row
    is_series = any(hasattr(type(value), name) for name in ("iloc", "to_arrow", "to_pylist"))
    if is_series or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1):
        from fusedindex.io import arrow

        column = arrow.from_column(value)
        if not arrow.is_number(column.type):
            return arrow.from_table({"vector": column})
    return value


def _try_convert_to_array(table: Any, trained_columns: list[str], width: int | None) -> Any:
    """Return `table` as an array if it is exactly the feature's `width` numeric columns."""
    if not len(table) and width:
        return np.empty((0, width))
    column_names = list(map(str, getattr(table, "column_names", getattr(table, "columns", ()))))
    is_positional = not trained_columns and not any(map(is_id_name, column_names))
    has_trained_columns = is_positional or column_names == trained_columns
    if has_trained_columns and len(column_names) == width and hasattr(table, "__array__"):
        array = np.asarray(table)
        if array.dtype.kind in "biuf":
            return array
    return table


def _read_part(table: Any, name: str | None, schema: IndexSchema) -> InputPart:
    options = ReadOptions(index_schema=schema, is_direct=True)
    try:
        (part,) = read_parts([replace(locate_input(table), name=name)], options, None)
    except InputError as error:
        mentions_cli_syntax = "--" in str(error) or ":NAME" in str(error)
        hint = "; in Python, select the columns first" if mentions_cli_syntax else ""
        raise InputError(f"{error}{hint}") from None
    if part.has_codes:
        raise InputError(
            f"column {next(iter(part.features))!r} holds ready codes: pass it to from_codes, "
            "add_codes or search_codes"
        )
    return part


def _read_row_index_ids(frame: Any, schema: IndexSchema) -> IdColumn | None:
    """Return the level of the row index of `frame` that is named like ids, or as in `schema`."""
    if not hasattr(frame, "iloc") or not len(frame):
        return None
    levels = [
        name
        for name in frame.index.names
        if isinstance(name, str) and not is_covered(name, schema.excluded)
    ]
    certain = [name for name in levels if is_id_name(name) or name == schema.roles.id]
    candidates = certain or list(filter(is_identifier_name, levels))
    if not candidates:
        return None
    from fusedindex.io import arrow

    level = frame.index.get_level_values(candidates[0])
    values = arrow.to_cells(arrow.from_column(level.to_series()))
    column = InputColumn(candidates[0], values, partial(format_row_location, IN_MEMORY_PATH))
    return IdColumn(column, is_guessed=not certain)


def _select_id_column(part: InputPart, row_index_ids: IdColumn | None) -> IdColumn | None:
    """Return the id column of `part`. `row_index_ids` takes precedence over a guessed one."""
    if not part.id_column or is_row_index_name(part.id_column.name):
        return row_index_ids
    if part.has_inferred_ids and row_index_ids is not None:
        return row_index_ids
    return IdColumn(part.id_column, part.has_inferred_ids)


def _reorder_as_trained(source: Any, trained_columns: list[str], name: str | None) -> Any:
    """Return `source` with its columns in the order of `trained_columns`, if it has their names.

    A source that `read_features` returned without `like=` has them.
    """
    column_names = getattr(source, "titles", ())
    if not column_names:
        return source
    order = find_trained_columns(column_names, trained_columns, f"feature {name!r}")
    if not order or order == list(range(len(column_names))):
        return source
    return ReshapedSource(source, len(order), order)


def _validate_same_ids(columns: list[InputColumn]) -> None:
    for column in columns[1:]:
        if column.name == columns[0].name and not np.array_equal(column.values, columns[0].values):
            raise InputError(
                f"the tables list their {column.name!r} differently: join them with read_features"
            )

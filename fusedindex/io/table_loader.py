"""`open_table`, the entry point for every table: a file, its shards, or a table in memory.

No other module knows the formats. Features (`schema`), records (`record_table`) and annotations
(`column_set`) differ only in which columns of the resulting `Table` they read.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from fusedindex.errors import InputError
from fusedindex.io import arrow
from fusedindex.io.columns import IN_MEMORY_PATH
from fusedindex.io.formats import READERS
from fusedindex.io.options import ReadOptions, TableHints, deduplicate_names
from fusedindex.io.paths import (
    TABLE_FORMATS,
    EmptyTableError,
    InputLocation,
    detect_format,
    translate_read_errors,
)
from fusedindex.io.table import Table
from fusedindex.types import Progress

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def open_table(
    target: InputLocation, options: ReadOptions, hints: TableHints, progress: Progress | None = None
) -> Table:
    """Open the files or the in-memory table of `target`, for the role in `hints`.

    The result is the first shard that has rows, with the rest as its `other_shards`. `progress` is
    called before each file.
    """
    if target.paths:
        shards = _open_shards(target.paths, options, hints, progress)
    else:
        shards = [_open_in_memory(target.table, options, hints)]
    if hints.role in ("records", "metadata"):  # these columns are stored under their names
        shards = [_rename_ambiguous_columns(shard, options) for shard in shards]
    return replace(shards[0], other_shards=shards[1:], excluded=options.excluded)


def _open_shards(
    paths: list[Path], options: ReadOptions, hints: TableHints, progress: Progress | None
) -> list[Table]:
    """Open each of `paths` that has rows."""
    shards, empty_errors = [], []
    for opened_count, path in enumerate(paths):
        if progress:
            progress("reading", opened_count, len(paths))
        format_name = detect_format(path)
        if format_name not in TABLE_FORMATS.values():
            raise InputError(
                f"shards must be alike, but {path} holds arrays, and the first one a table"
            )
        open_format = READERS[format_name]
        try:
            with translate_read_errors(path):
                shards.append(_add_partition_columns(open_format(path, options, hints), path))
        except EmptyTableError as error:
            empty_errors.append(error)
    if not shards:
        raise empty_errors[0]
    return shards


def _add_partition_columns(table: Table, path: Path) -> Table:
    """Add to `table` the Hive partitions in its `path`, such as `year=2024/part-0.parquet`."""
    partitions = {}
    for directory in path.parents:
        name, _, value = map(unquote, directory.name.partition("="))
        if not value:
            break
        if name not in table.names:
            partitions[name] = "" if value == _HIVE_NULL else value
    return replace(table, virtual_columns={**table.virtual_columns, **partitions})


def _open_in_memory(source: Any, options: ReadOptions, hints: TableHints) -> Table:
    """Wrap `source`. A pandas row index becomes columns, unless it only counts the rows."""
    with translate_read_errors(IN_MEMORY_PATH):
        columns = arrow.split_columns(source)
        index_columns = []
        has_row_index = hasattr(source, "iloc") and not options.is_direct
        for level, name in enumerate(source.index.names if has_row_index else ()):
            values = source.index.get_level_values(level)
            is_default = name is None and np.array_equal(values, np.arange(len(values)))
            if is_default or name in dict(columns):
                continue
            column_name = f"__index_level_{level}__" if name is None else str(name)
            columns.append((column_name, values.to_series()))
            index_columns.append(column_name)
        table = Table.from_columns(IN_MEMORY_PATH, columns, hints.role)
        return replace(table, index_columns=index_columns)


def _rename_ambiguous_columns(table: Table, options: ReadOptions) -> Table:
    """Give a unique name to each column of `table` whose title is repeated or blank."""
    titles = table.head.column_names
    unique_names = deduplicate_names(titles)
    if unique_names == titles:
        return table
    for position, (title, name) in enumerate(zip(titles, unique_names, strict=True)):
        if name != title:
            options.add_remark(
                f"{table.path}: column {position} has no unique title, so it is named {name!r}"
            )
    return replace(table, head=table.head.rename_columns(unique_names))

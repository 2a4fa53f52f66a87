"""Finding which columns of several tables correspond to each other."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fusedindex.errors import InputError
from fusedindex.extraction import Description
from fusedindex.io.options import fold_name, is_covered
from fusedindex.records import tokenizer
from fusedindex.records.normalization import join_fields
from fusedindex.records.table import Records, add_day_order
from fusedindex.records.text import RecordText, build_description
from fusedindex.types import Array

_MIN_COSINE = 0.3  # of two columns' sets of words
_MAX_COMPARED_COLUMNS = 32
_MAX_COMPARED_RECORDS = 50_000


class _Field(NamedTuple):
    """The `names` of corresponding columns, of which the first is a column of `table`."""

    table: Records
    names: list[str]


def align_columns(tables: Sequence[Records], source_column: str | None = None) -> Description:
    """Return a description in which the corresponding columns of `tables` share a field.

    Columns are paired by name, and the rest by the words that they have in common. The last table
    sets the order of the fields. `source_column` is stored, but not compared.
    """
    source_columns = list(filter(None, [source_column]))
    fields: list[_Field] = []
    for table in reversed(tables):
        columns = [name for name in table.compared_columns if not is_covered(name, source_columns)]
        _add_columns(fields, table, columns)
    if not fields:
        raise InputError(f"the tables have no column to compare beside {source_column!r}")

    compared_columns = {name for table in tables for name in table.compared_columns}
    uncompared_columns = [name for table in tables for name in table.uncompared_columns]
    description = build_description(
        [field.names for field in fields],
        [field.table.plain.estimate_distinctness(field.names[0]) for field in fields],
        [*(name for name in uncompared_columns if name not in compared_columns), *source_columns],
        tables[-1].id_column,
    )
    return add_day_order(description, tables)


def _add_columns(fields: list[_Field], table: Records, columns: list[str]) -> None:
    """Add each of the `columns` of `table` to the one of `fields` that it matches, or to a new."""
    known_names = {fold_name(name) for field in fields for name in field.names}
    table_names = set(map(fold_name, columns))
    free_fields = [field for field in fields if table_names.isdisjoint(map(fold_name, field.names))]
    new_columns = [name for name in columns if fold_name(name) not in known_names]
    field_by_column = _match_by_content(table, new_columns, free_fields)
    for name in new_columns:
        if name in field_by_column:
            field_by_column[name].names.append(name)
        else:
            fields.append(_Field(table, [name]))


def _match_by_content(
    table: Records, columns: list[str], fields: list[_Field]
) -> dict[str, _Field]:
    """Map some `columns` of `table` to the `fields` with the most similar words, one to one."""
    if not columns or not fields:
        return {}
    from scipy.optimize import linear_sum_assignment  # its import takes as long as a small link

    column_words = [_collect_words(table, name) for name in columns[:_MAX_COMPARED_COLUMNS]]
    field_words = [
        _collect_words(field.table, field.names[0]) for field in fields[:_MAX_COMPARED_COLUMNS]
    ]
    cosines = np.array([[_compute_cosine(a, b) for b in column_words] for a in field_words])
    assignment = zip(*linear_sum_assignment(cosines, maximize=True), strict=True)
    return {
        columns[column_index]: fields[field_index]
        for field_index, column_index in assignment
        if cosines[field_index, column_index] > _MIN_COSINE
    }


def _collect_words(records: Records, column: str) -> Array:
    """Return the distinct token keys of the words in the first rows of `column`."""
    sample = {column: records.plain.read_head(column, _MAX_COMPARED_RECORDS)}
    fields = [[column]]
    tokens = RecordText(*join_fields(sample, fields), {"fields": fields}).compute_tokens().values
    return np.unique(tokens[tokens & tokenizer.IS_WORD > 0] & tokenizer.KEY_MASK)


def _compute_cosine(first_set: Array, second_set: Array) -> float:
    shared_count = len(np.intersect1d(first_set, second_set, assume_unique=True))
    return float(shared_count / max(len(first_set) * len(second_set), 1) ** 0.5)

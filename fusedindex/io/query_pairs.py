"""Reading a file of labelled pairs of a query and an item, such as a log of clicks."""

from typing import Any, NamedTuple

import numpy as np

from fusedindex.errors import InputError
from fusedindex.io.column_set import read_column_set
from fusedindex.io.columns import InputColumn
from fusedindex.io.id_columns import find_ids
from fusedindex.io.options import ReadOptions
from fusedindex.io.pairs import parse_match_column
from fusedindex.io.paths import InputSpec
from fusedindex.matching.pairs import MATCH, to_optional_bool
from fusedindex.types import Array, Rows


class QueryPairs(NamedTuple):
    """pairs: the argument `query_pairs`. texts: the distinct queries, if the file holds them."""

    pairs: list[tuple[int, Any, bool | None]]
    texts: list[str] | None


def read_query_pairs(
    spec: InputSpec, query_ids: Array | None, item_ids: Array, encoding: str
) -> QueryPairs:
    """Read a table with a header, whose columns are a query, one of `item_ids` and any match.

    query_ids: those that name the queries, or None if the first column is their text.
    """
    sheet = read_column_set(spec, "pairs", ReadOptions(encoding=encoding, header=True))
    columns = sheet.get_value_columns()
    if len(columns) not in (2, 3):
        raise sheet.build_ambiguity_error("query, the item and any match", "QUERY,ITEM")
    if columns[1].name in map(str, item_ids.tolist()) and sheet.format == "table":
        raise InputError(f"{sheet.path} starts with a pair: add a header, such as query,item")

    texts = None
    if query_ids is None:
        cells = ["" if cell is None else str(cell) for cell in columns[0].values.tolist()]
        row_by_text = {text: row for row, text in enumerate(dict.fromkeys(cells))}
        texts, query_rows = list(row_by_text), [row_by_text[cell] for cell in cells]
    else:
        query_rows = _find_rows(query_ids, columns[0], "query").tolist()
    items = item_ids[_find_rows(item_ids, columns[1], "item")].tolist()
    labels = parse_match_column(sheet, columns[2]) if columns[2:] else np.full(len(sheet), MATCH)
    matches = map(to_optional_bool, labels.tolist())
    return QueryPairs(list(zip(query_rows, items, matches, strict=True)), texts)


def _find_rows(ids: Array, column: InputColumn, noun: str) -> Rows:
    rows = find_ids(ids, column)
    if (is_unknown := rows < 0).any():
        raise column.build_error(is_unknown.argmax(), f"no {noun} has that id or row number")
    return rows

"""The review page of records: pairs side by side, whose answers are saved as an answers file."""

from collections.abc import Iterator, Sequence
from datetime import datetime, time
from os import PathLike
from typing import NamedTuple

import numpy as np

from fusedindex.io.cell_text import format_cell
from fusedindex.io.options import fold_name
from fusedindex.io.record_table import compute_hash
from fusedindex.matching.pairs import MATCH, NON_MATCH, UNSURE
from fusedindex.records.answer_files import AnswerFiles, format_header
from fusedindex.records.candidates import ScoredPairs
from fusedindex.records.explanation import explain_pairs
from fusedindex.records.linked_tables import LinkedTables
from fusedindex.records.record_rows import RecordRows
from fusedindex.review.differences import Span, mark_differences
from fusedindex.review.pages import validate_page_path, write_page
from fusedindex.types import Rows
from fusedindex.validation import check_integer

_LABELS = {"match": MATCH, "different": NON_MATCH, "unsure": UNSURE}  # by the page's answers
_MAX_VALUE_LENGTH = 2000  # characters


class _Column(NamedTuple):
    """`weight` is in log-odds, or None if the column has none of its own for this pair."""

    name: str
    left: list[Span]
    right: list[Span]
    weight: float | None


class _Pair(NamedTuple):
    left_title: str
    right_title: str
    columns: list[_Column]


def write_review_page(
    path: str | PathLike[str],
    tables: LinkedTables,
    labelled_pairs: Rows,
    scored: ScoredPairs,
    scored_rows: Rows,
    count: int,
    one_to_one: bool,
) -> int:
    """Write a page of up to `count` unlabelled pairs of `scored`, and return their number.

    path: an HTML file, which is replaced atomically.
    labelled_pairs: (n, 3) of `tables`. The page saves these too, so its file replaces any earlier.
    scored_rows: the row in `tables` of each record of `scored`.
    one_to_one: whether the answers must allow each record at most one match.
    """
    page_path = validate_page_path(path)
    indices = _select_pairs(scored, check_integer(count, "count", 1), one_to_one)
    records, offsets = scored.records, [0, tables.left_count]
    rows = (scored_rows[np.sort(records.rows[scored.pairs[indices]])] - offsets).tolist()
    labelled_rows = (labelled_pairs - [*offsets, 0]).tolist()

    format_answer = AnswerFiles(tables.sides).format_answer
    initial_lines = format_header() + "".join(format_answer(*row) for row in labelled_rows)
    answer_lines = [
        {answer: format_answer(pair[0], pair[1], label) for answer, label in _LABELS.items()}
        for pair in rows
    ]
    data = {
        "pageHash": compute_hash(repr(answer_lines)),
        "fileName": f"{page_path.stem}.answers.csv",
        "initialLines": initial_lines,
        "answerLines": answer_lines,
    }
    pairs = []
    if rows:
        fields = scored.scorer.quantizer.description["fields"]
        batch = scored.reader.read_pairs(scored.pairs[indices])
        weights = explain_pairs(scored.scorer, batch).weights.T.tolist()
        pairs = [
            _build_pair(tables.sides, fields, pair, pair_weights)
            for pair, pair_weights in zip(rows, weights, strict=True)
        ]
    write_page(page_path, "records", pairs=pairs, data=data)
    return len(pairs)


def _select_pairs(scored: ScoredPairs, count: int, one_to_one: bool) -> Rows:
    """Return the indices of up to `count` of `scored.pairs`, whose columns compare in many ways."""
    records = scored.records

    def compute_patterns(pairs: Rows) -> Rows:
        levels = scored.scorer.assess_pairs(scored.reader.read_pairs(pairs)).comparisons.levels
        return np.unique(levels, axis=1, return_inverse=True)[1]

    selector = records.create_query_selector(scored.pairs, scored.log_odds, one_to_one)
    labelled_pairs = records.to_node_labels(scored.labelled_pairs)
    return selector.select_varied_batch(
        scored.pairs, scored.log_odds, labelled_pairs, count, compute_patterns
    )


def _build_pair(
    tables: Sequence[RecordRows], fields: list[list[str]], rows: list[int], weights: list[float]
) -> _Pair:
    """Return what the page shows of two `rows`. `weights` are those of `fields`, then vectors."""
    left, right = _format_cells(tables[0], rows[0]), _format_cells(tables[-1], rows[1])
    columns = []
    for left_name, right_name, field_index in _iter_column_names(list(left), list(right), fields):
        left_text = "" if left_name is None else left[left_name]
        right_text = "" if right_name is None else right[right_name]
        if left_text or right_text:
            names = {fold_name(name): name for name in (left_name, right_name) if name}
            is_comparable = bool(left_text and right_text)
            weight = weights[field_index] if is_comparable and field_index is not None else None
            spans = mark_differences(left_text, right_text)
            columns.append(_Column(" / ".join(names.values()), *spans, weight))
    shared_weights = {
        "other columns": weights[len(fields) - 1],
        "vectors": sum(weights[len(fields) :]),
    }
    columns += [_Column(name, [], [], weight) for name, weight in shared_weights.items() if weight]
    return _Pair(_format_title(tables[0], rows[0]), _format_title(tables[-1], rows[1]), columns)


def _iter_column_names(
    left_names: list[str], right_names: list[str], fields: list[list[str]]
) -> Iterator[tuple[str | None, str | None, int | None]]:
    """Yield each column's two names, and the index of any field of its own. Empties the lists."""
    for index, field in enumerate(fields[:-1]):  # the last field is shared by any further columns
        yield _pop_name(left_names, field), _pop_name(right_names, field), index
    while names := [*left_names, *right_names][:1]:
        yield _pop_name(left_names, names), _pop_name(right_names, names), None


def _pop_name(names: list[str], aliases: list[str]) -> str | None:
    """Remove and return the one of `names` that is among `aliases`, in any letter case."""
    matches = [name for name in names if name in aliases] or [
        name for name in names if fold_name(name) in map(fold_name, aliases)
    ]
    return names.pop(names.index(matches[0])) if matches else None


def _format_title(table: RecordRows, row: int) -> str:
    return f"{table.id_column or 'row'} {table.ids_or_rows.item(row)}"


def _format_cells(table: RecordRows, row: int) -> dict[str, str]:
    """Return the text of each column at `row`, as the source has it."""
    return {name: _format_value(value) for name, value in table.get_cells(row).items()}


def _format_value(value: object) -> str:
    if value != value:  # NaN is a missing value
        return ""
    if isinstance(value, datetime) and value.time() == time.min:
        value = value.date()
    elif isinstance(value, list):
        value = ", ".join(map(format_cell, value))
    elif isinstance(value, float):
        value = repr(value).removesuffix(".0")
    text = format_cell(value).strip()
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}…"

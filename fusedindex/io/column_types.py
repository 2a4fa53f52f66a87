"""Inferring a metadata column's type from summaries of its partitions, and converting it."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from fusedindex.conversion import to_object_array
from fusedindex.io import parsing
from fusedindex.io.cell_dictionary import CellDictionary, PartitionedColumn
from fusedindex.io.columns import SCALAR_TYPES, InputColumn, is_blank
from fusedindex.io.date_columns import parse_dates
from fusedindex.io.options import ReadOptions, find_name_index
from fusedindex.io.parsing import BOOLEANS, is_number
from fusedindex.types import Array

type Converter = Callable[[CellDictionary], CellDictionary]

_EXPECTED_METADATA = "metadata is text, a number, a boolean, a date or a list of tags"
_TYPE_SAMPLE_SIZE = 200  # distinct texts, most of which must have a type before all are parsed
_TYPE_PREDICATES: dict[str, Callable[[str], bool]] = {
    "boolean": lambda text: text.lower() in BOOLEANS,
    "number": parsing.is_amount,
    "date": parsing.is_datetime,
}


class _ParsedEntries(NamedTuple):
    """The value of each entry of a part, or None, and the indices of the entries in each unit."""

    values: Sequence[Any]
    indices_by_unit: dict[str, list[int]]


class _Parser(NamedTuple):
    function: Callable[..., _ParsedEntries]
    arguments: tuple[Hashable, ...] = ()

    def parse_entries(self, part: CellDictionary) -> _ParsedEntries:
        return part.compute_once(self.function, *self.arguments)


class _RowSummary(NamedTuple):
    first_row: int
    row_count: int


class _TextProfile(NamedTuple):
    """What a part has. `sample` is of its distinct texts that are no marker of a missing value."""

    has_texts: bool
    has_other_values: bool
    has_only_codes: bool  # digits or booleans
    sample: list[str]


def parse_metadata(column: InputColumn, kind: str | None, options: ReadOptions) -> Array:
    """Return the cells of `column` as typed metadata. `kind` is as for `infer_converter`."""
    if column.values.dtype != object and kind not in ("text", "tags"):
        return column.values
    partitioned = PartitionedColumn.from_column(column).with_cache()
    return partitioned.transform_parts(infer_converter(partitioned, kind, options)).collect().values


def infer_converter(column: PartitionedColumn, kind: str | None, options: ReadOptions) -> Converter:
    """Return the function that converts each part of `column` to typed metadata.

    `kind` is the type that the index has for this column. If it is None, text gets the type as
    which all of it parses.
    """
    dtypes = set(column.map_parts(CellDictionary.get_dtype))
    if len(dtypes) == 1 and np.dtype(object) not in dtypes and kind not in ("text", "tags"):
        return _keep_values
    if kind == "tags" or (kind is None and has_lists(column)):
        return _convert_to_tags
    if not column.has_only_scalars:
        raise column.build_error(column.find_first_row(_mark_non_scalars) or 0, _EXPECTED_METADATA)
    if kind == "text":
        return convert_to_text
    profiles = column.map_parts(_profile_texts)
    if not any(profile.has_texts for profile in profiles):
        return _convert_blanks
    if find_name_index(options.roles.keep, [column.name]) is not None:
        return convert_to_text
    type_name = ("date" if "time" in kind else kind) if kind else _infer_type(column, profiles)
    parser = None if type_name is None else _find_parser(column, type_name, kind, options)
    return convert_to_text if parser is None else partial(_convert_texts, parser)


def has_lists(column: PartitionedColumn) -> bool:
    """Return whether any cell of `column` is a list, or all its values are printed lists."""
    if list in column.cell_types:
        return True
    if column.cell_types - {str, float} or not all(column.map_parts(_has_only_printed_lists)):
        return False
    return any(column.map_parts(_has_list_syntax))


def _has_only_printed_lists(part: CellDictionary) -> bool:
    values = (cell for cell in part.list_entries() if not is_blank(cell))
    return all(isinstance(cell, str) and parsing.parse_list(cell) is not None for cell in values)


def _has_list_syntax(part: CellDictionary) -> bool:
    """Return whether a cell is more than text in brackets, such as `[deleted]`."""
    texts = (cell for cell in part.list_entries() if isinstance(cell, str))
    return any(set(text) & set("'\",") or len(text) == 2 for text in texts)


def to_list(cell: object) -> list[Any] | None:
    """Return `cell` of a column of lists. A scalar becomes a list of one, and a blank None."""
    if isinstance(cell, list):
        return cell
    if is_blank(cell):
        return None
    entries = parsing.parse_list(cell) if isinstance(cell, str) else None
    return [cell] if entries is None else entries


def _keep_values(part: CellDictionary) -> CellDictionary:
    return part


def _convert_to_tags(part: CellDictionary) -> CellDictionary:
    lists = map(to_list, part.list_entries())
    tag_lists = [tags and [str(tag) for tag in tags if tag is not None] for tags in lists]
    return part.with_entries(to_object_array(tag_lists))


def convert_to_text(part: CellDictionary) -> CellDictionary:
    texts = [None if is_blank(cell) else str(cell) for cell in part.list_entries()]
    return part.with_entries(to_object_array(texts))


def _convert_blanks(part: CellDictionary) -> CellDictionary:
    values = [None if is_blank(cell) else cell for cell in part.list_entries()]
    return part.with_entries(to_object_array(values))


def _convert_texts(parser: _Parser, part: CellDictionary) -> CellDictionary:
    pairs = zip(part.list_entries(), parser.parse_entries(part).values, strict=True)
    values = [value if isinstance(cell, str) or is_blank(cell) else cell for cell, value in pairs]
    return part.with_entries(to_object_array(values))


def _mark_non_scalars(part: CellDictionary) -> list[bool]:
    return [type(cell) not in SCALAR_TYPES for cell in part.list_entries()]


def _list_texts(part: CellDictionary) -> list[str | None]:
    """Return each entry if it is text and no marker of a missing value, or else None."""
    return [
        cell if isinstance(cell, str) and not parsing.is_missing_marker(cell) else None
        for cell in part.list_entries()
    ]


def _profile_texts(part: CellDictionary) -> _TextProfile:
    cells, texts = part.list_entries(), set(filter(None, part.compute_once(_list_texts)))
    return _TextProfile(
        has_texts=any(isinstance(cell, str) and cell for cell in cells),
        has_other_values=any(not isinstance(cell, str) and not is_blank(cell) for cell in cells),
        has_only_codes=all(text.isdecimal() or text.lower() in BOOLEANS for text in texts),
        sample=_sample_texts(texts),
    )


def _sample_texts(texts: set[str]) -> list[str]:
    """Return the `texts` with the lowest hashes. The sample of a union is that of the samples."""
    return heapq.nsmallest(
        _TYPE_SAMPLE_SIZE, texts, key=lambda text: xxh3_64_intdigest(text.encode(errors="replace"))
    )


def _infer_type(column: PartitionedColumn, profiles: list[_TextProfile]) -> str | None:
    """Return the key of `_TYPE_PREDICATES` that holds for most distinct texts, or None."""
    is_untyped = column.is_untyped or any(profile.has_other_values for profile in profiles)
    # In a format that has a number type, quoted integers are identifiers, such as postcodes.
    if not is_untyped and all(profile.has_only_codes for profile in profiles):
        return None
    sample = _sample_texts({text for profile in profiles for text in profile.sample})
    for type_name, has_type in _TYPE_PREDICATES.items():
        if 2 * sum(map(has_type, sample)) > len(sample):
            return type_name
    return None


def _find_parser(
    column: PartitionedColumn, type_name: str, kind: str | None, options: ReadOptions
) -> _Parser | None:
    """Return the parser of `type_name` that accepts every text, or None if `column` stays text."""
    if type_name == "number":
        decimal = options.decimal or column.decimal
        parser, failures = _choose_amount_parser(column, decimal, force=kind is not None)
    elif type_name == "date":
        parser, failures = _choose_date_parser(column, options.day_first)
    else:
        parser = _Parser(_parse_booleans)
        failures = _find_failures(column, parser)
    if failures is None:
        return parser

    row = failures.first_row
    if kind:
        raise column.build_error(row, f"the index holds a {kind} there")
    if type_name == "date":  # as text, dates would compare in the wrong order
        advice = _append_keep_advice(column, "correct it")
        raise column.build_error(row, f"it is unlike the other dates: {advice}")
    if not is_number(column.take(np.array([row])).values[0]):
        mismatch = column.build_error(row, f"others are {type_name}s")
        options.add_remark(f"{mismatch}: all are kept as text")
    return None


def _append_keep_advice(column: PartitionedColumn, advice: str) -> str:
    return f"{advice}, or pass --keep-column {column.name} to keep the column as text"


def _choose_amount_parser(
    column: PartitionedColumn, decimal: str | None, force: bool
) -> tuple[_Parser, _RowSummary | None]:
    """Return a parser of amounts in one unit. Identifiers such as `007` fail, unless `force`."""
    if not decimal and np.all(column.map_parts(_check_decimal_points), axis=0).any():
        decimal = "."
    marks = ",." if decimal == "," else ".,"
    first, second = (_Parser(_parse_amounts, (mark, force)) for mark in marks)
    if decimal and _find_failures(column, first) is None:
        return first, None
    message = "its mark could be decimal or group thousands: pass --decimal . or --decimal ,"
    return _select_parser(column, first, second, message)


def _check_decimal_points(part: CellDictionary) -> tuple[bool, bool]:
    """Return whether all texts are numbers with a point, and whether all are dollars or pounds."""
    texts = list(filter(None, part.compute_once(_list_texts)))
    return (
        all(is_number(text) and "." in text for text in texts),
        all("$" in text or "£" in text for text in texts),
    )


def _choose_date_parser(
    column: PartitionedColumn, day_first: bool | None
) -> tuple[_Parser, _RowSummary | None]:
    """Return a parser of dates. If `day_first` is None, infer the order of day and month."""
    parser = _Parser(_parse_dates, (day_first is not False,))
    if day_first is not None:
        return parser, _find_failures(column, parser)
    message = "the order of its day and month is ambiguous: pass --day-first or --month-first"
    return _select_parser(column, parser, _Parser(_parse_dates, (False,)), message)


def _select_parser(
    column: PartitionedColumn, first: _Parser, second: _Parser, ambiguity_message: str
) -> tuple[_Parser, _RowSummary | None]:
    """Return `first` or `second`, whichever fails in fewer rows, and those rows.

    Raise InputError with `ambiguity_message` if both parse every text, and their values differ.
    """
    results = [(parser, _find_failures(column, parser)) for parser in (first, second)]
    if any(failures for _, failures in results):
        return min(results, key=lambda result: result[1].row_count if result[1] else 0)

    def mark_differences(part: CellDictionary) -> list[bool]:
        pairs = zip(
            first.parse_entries(part).values, second.parse_entries(part).values, strict=True
        )
        return [first_value != second_value for first_value, second_value in pairs]

    if (row := column.find_first_row(mark_differences)) is not None:
        raise column.build_error(row, _append_keep_advice(column, ambiguity_message))
    return first, None


def _find_failures(column: PartitionedColumn, parser: _Parser) -> _RowSummary | None:
    """Return the rows of text that `parser` rejects, or that are not in the first unit."""
    summaries_by_unit = defaultdict(list)
    for summaries in column.map_parts(partial(_summarize_rows, parser), column.first_rows):
        for unit, summary in summaries.items():
            summaries_by_unit[unit].append(summary)
    failures = summaries_by_unit.pop(None, [])
    unit_summaries = sorted(map(_merge_summaries, summaries_by_unit.values()))
    failures += unit_summaries[1:]
    return _merge_summaries(failures) if failures else None


def _merge_summaries(summaries: Iterable[_RowSummary]) -> _RowSummary:
    first_rows, row_counts = zip(*summaries, strict=True)
    return _RowSummary(min(first_rows), sum(row_counts))


def _summarize_rows(
    parser: _Parser, part: CellDictionary, first_row: int
) -> dict[str | None, _RowSummary]:
    """Return the rows in each unit, and under None those of the text that `parser` rejects."""
    values, indices_by_unit = parser.parse_entries(part)
    texts = part.compute_once(_list_texts)
    rejected = [index for index, text in enumerate(texts) if text and values[index] is None]
    summaries = {}
    for unit, indices in [*indices_by_unit.items(), (None, rejected)]:
        is_selected = np.zeros(len(texts), bool)
        is_selected[indices] = True
        if (row := part.find_first_row(is_selected)) is not None:
            summaries[unit] = _RowSummary(first_row + row, part.count_rows(is_selected))
    return summaries


def _parse_booleans(part: CellDictionary) -> _ParsedEntries:
    texts = part.compute_once(_list_texts)
    return _ParsedEntries([BOOLEANS.get(text.lower()) if text else None for text in texts], {})


def _parse_dates(part: CellDictionary, day_first: bool) -> _ParsedEntries:
    return _ParsedEntries(parse_dates(part, day_first), {})


def _parse_amounts(part: CellDictionary, decimal: str, force: bool) -> _ParsedEntries:
    texts = part.compute_once(_list_texts)
    values: list[int | float | None] = [None] * len(texts)
    indices_by_unit: dict[str, list[int]] = {}
    for index, text in enumerate(texts):
        if not text or (not force and parsing.is_numeric_identifier(text)):
            continue
        if amount := parsing.parse_amount(text, decimal):
            values[index], unit = amount
            if unit:
                indices_by_unit.setdefault(unit, []).append(index)
    return _ParsedEntries(values, indices_by_unit)

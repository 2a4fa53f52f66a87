"""Recognizing a column of dates in text, and the order of its days and months."""

from collections import Counter
from datetime import date
from typing import Any, Literal

import numpy as np

from fusedindex.io import arrow
from fusedindex.io.cell_dictionary import CellDictionary, PartitionedColumn
from fusedindex.io.parsing import is_datetime, is_missing_marker, is_parsed_date, parse_datetime
from fusedindex.io.partitions import compute_boundaries
from fusedindex.types import Array, Rows

# The cells that are a date with only the day first, only the month first, either but with different
# results, or no matter which; and those that are a marker of a missing value, or anything else.
type CellKind = Literal["day_first", "month_first", "ambiguous", "date", "missing", "other"]
type DateCounts = Counter[CellKind]

_SAMPLE_SIZE = 100  # cells
_MIN_SAMPLE_SHARE = 0.2  # of dates and missing values, below which no other cell is parsed


def count_dates(column: PartitionedColumn) -> DateCounts:
    """Count the filled cells of each kind, or none if `column` is clearly not dates in text."""
    if str not in column.cell_types or list in column.cell_types:
        return Counter()
    sample = _sample_filled_cells(column)
    if sum(map(_may_be_date, sample)) < _MIN_SAMPLE_SHARE * len(sample):
        return Counter()
    return sum(column.map_parts(_count_kinds), Counter())


def choose_day_order(counts: DateCounts, day_first: bool | None) -> bool | None:
    """Return the order in which to read a column with `counts`, or None if most are not dates.

    If `day_first` is None, the order that more cells allow applies, with the day first in a tie.
    """
    if counts.total() - counts["missing"] <= 2 * counts["other"]:
        return None
    return counts["day_first"] >= counts["month_first"] if day_first is None else day_first


def replace_dates(part: CellDictionary, day_first: bool) -> list[Any]:
    """Return the entries of `part`, with a date for each valid text and None for a missing value.

    A text that is valid in only one order has that.
    """
    preferred, other = (parse_dates(part, order) for order in (day_first, not day_first))
    return [
        first or second or (None if isinstance(cell, str) and is_missing_marker(cell) else cell)
        for cell, first, second in zip(part.list_entries(), preferred, other, strict=True)
    ]


def parse_dates(part: CellDictionary, day_first: bool) -> list[date | None]:
    """Return the date or time of each entry of `part` that is valid text, or else None."""
    return part.compute_once(_parse_day_first if day_first else _parse_month_first)


def _parse_day_first(part: CellDictionary) -> list[date | None]:
    return [
        parse_datetime(cell.strip()) if isinstance(cell, str) else None
        for cell in part.list_entries()
    ]


def _parse_month_first(part: CellDictionary) -> list[date | None]:
    return [
        # A date that starts with its year has only one order.
        parse_datetime(cell.strip(), False)
        if isinstance(cell, str) and not cell[:4].isdecimal()
        else by_day
        for cell, by_day in zip(part.list_entries(), parse_dates(part, True), strict=True)
    ]


def _count_kinds(part: CellDictionary) -> DateCounts:
    counts: DateCounts = Counter()
    dates = parse_dates(part, True), parse_dates(part, False)
    row_counts = part.count_entries().tolist()
    for cell, by_day, by_month, count in zip(part.list_entries(), *dates, row_counts, strict=True):
        if cell:
            counts[_classify_cell(cell, by_day, by_month)] += count
    return counts


def _classify_cell(cell: object, by_day: date | None, by_month: date | None) -> CellKind:
    if by_day and by_month:
        return "date" if by_day == by_month else "ambiguous"
    if by_day or by_month:
        return "day_first" if by_day else "month_first"
    if is_parsed_date(cell):
        return "date"
    return "missing" if isinstance(cell, str) and is_missing_marker(cell) else "other"


def _sample_filled_cells(column: PartitionedColumn) -> list[Any]:
    """Return evenly spaced filled cells of `column`, the same ones however it is partitioned."""
    starts = compute_boundaries(column.map_parts(lambda part: len(_find_filled_rows(part))))
    step = int(starts[-1]) // _SAMPLE_SIZE + 1

    def take_sample(part: CellDictionary, start: int) -> Array:
        return part.take_cells(_find_filled_rows(part)[-start % step :: step])

    samples = column.map_parts(take_sample, starts[:-1].tolist())
    return [cell for sample in samples for cell in sample.tolist()]


def _find_filled_rows(part: CellDictionary) -> Rows:
    is_filled = (arrow.count_bytes(part.entries) if part.is_text else part.entries).astype(bool)
    return np.flatnonzero(is_filled[part.indices])


def _may_be_date(cell: object) -> bool:
    """Return whether `cell` may be in a column of dates, as a date or as a missing value."""
    text = str(cell).strip()
    return is_parsed_date(cell) or is_missing_marker(text) or is_datetime(text)

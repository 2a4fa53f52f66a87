"""`where` filters: parsing them, and evaluating them on a metadata column."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from fusedindex.conversion import is_missing, is_scalar, to_datetime_objects
from fusedindex.errors import InputError
from fusedindex.io.parsing import parse_datetime
from fusedindex.items.metadata import Column
from fusedindex.items.values import (
    DATETIME_KINDS,
    MICROSECONDS_PER_DAY,
    ColumnKind,
    ColumnKinds,
    DatetimeArray,
    StringArray,
    TagListArray,
    infer_kind,
    to_microseconds,
)
from fusedindex.types import Array, Bits

type Where = Mapping[str, Any] | Sequence[Mapping[str, Any]]
type Interval = tuple[Any, Any]  # the minimum and maximum stored value that equal an operand
type Condition = Comparison | Disjunction | IdSet

_EQUALITY_OPERATORS = ("==", "!=")  # their operand is a value, None for missing, or a list of these
_ORDER_OPERATORS = ("<", "<=", ">", ">=")
_CONTAINS = "contains"  # a substring of text or of a tag, or any of a list of them
_ALL = "all"  # of a list of tags
_OPERATORS_BY_KIND: dict[ColumnKind | None, tuple[str, ...]] = {
    "text": (*_ORDER_OPERATORS, _CONTAINS),
    "tags": (_CONTAINS, _ALL),
    None: (*_ORDER_OPERATORS, _CONTAINS, _ALL),
}
_FOREIGN_BOOLEAN_KEYS = ("or", "and", "should")  # from the filter syntax of other databases
# For each kind of operand, the kinds of column that it can be compared with.
_COMPARABLE_KINDS: dict[ColumnKind, tuple[ColumnKind, ...]] = {
    "text": ("text", "tags"),
    "number": ("number",),
    "boolean": ("boolean",),
    "date": DATETIME_KINDS,
    "time": DATETIME_KINDS,
    "zoned time": ("zoned time",),
}


class Comparison(NamedTuple):
    """`operator` applied to `column`, with an interval for each operand, or None for missing."""

    column: str
    operator: str
    intervals: tuple[Interval | None, ...]


class Disjunction(NamedTuple):
    """Matches the items that satisfy all the comparisons of any one of `branches`."""

    branches: tuple[tuple[Comparison, ...], ...]


class IdSet(NamedTuple):
    """Matches the items that have one of `ids`."""

    ids: frozenset[int | str]


def parse_where(where: Where, kinds: ColumnKinds) -> tuple[Condition, ...]:
    """Return the conditions of `where`, all of which an item must satisfy, for columns `kinds`."""
    if isinstance(where, list | tuple):
        return (Disjunction(tuple(_parse_conjunction(branch, kinds) for branch in where)),)
    return _parse_conjunction(where, kinds)


def _parse_conjunction(where: object, kinds: ColumnKinds) -> tuple[Comparison, ...]:
    if not isinstance(where, Mapping):
        raise InputError(f"where must map column names to values, but got {where!r:.80}")
    comparisons = []
    for name, predicate in where.items():
        if name not in kinds:
            raise _create_unknown_column_error(name, kinds)
        operands = predicate if isinstance(predicate, Mapping) else {"==": predicate}
        for operator, operand in operands.items():
            comparison = _parse_comparison(name, kinds[name], operator, operand)
            if operator == _ALL:
                comparisons += [Comparison(name, "==", (tag,)) for tag in comparison.intervals]
            else:
                comparisons.append(comparison)
    return tuple(comparisons)


def _create_unknown_column_error(name: object, kinds: ColumnKinds) -> InputError:
    known_names = ", ".join(map(repr, kinds)) or "none"
    message = f"no metadata column is named {name!r}; the index has {known_names}"
    if str(name).lower().lstrip("$") in _FOREIGN_BOOLEAN_KEYS:
        message += "; for either of two filters, give a list of them"
    return InputError(message)


def _parse_comparison(
    name: str, kind: ColumnKind | None, operator: str, operand: Any
) -> Comparison:
    supported = _EQUALITY_OPERATORS + _OPERATORS_BY_KIND.get(kind, _ORDER_OPERATORS)
    if operator not in supported:
        choices = " ".join(supported)
        raise InputError(f"the filter on {name!r} uses {operator!r}; use one of {choices}")
    if operator in _ORDER_OPERATORS and (is_missing(operand) or not is_scalar(operand)):
        raise InputError(f"{name!r} {operator} needs one value, but got {operand!r:.80}")
    values = [operand] if is_scalar(operand) else list(operand)
    if operator in (_CONTAINS, _ALL) and not all(isinstance(value, str) for value in values):
        raise InputError(f"{name!r} {operator} needs text, but got {operand!r:.80}")
    return Comparison(name, operator, tuple(_to_interval(value, name, kind) for value in values))


def _to_interval(operand: Any, name: str, kind: ColumnKind | None) -> Interval | None:
    """Return the values of column `name` that equal `operand`, or None if it is missing.

    The bounds are Python objects, which compare exactly with any int64 or float64.
    """
    value: Any = operand[()] if isinstance(operand, np.ndarray) else operand
    if is_missing(value):
        return None
    if isinstance(value, np.datetime64):
        value = to_datetime_objects(np.array(value))[()]
    elif isinstance(value, str) and kind in DATETIME_KINDS:
        candidates = {parse_datetime(value, day_first) for day_first in (True, False)} - {None}
        if len(candidates) > 1:
            raise InputError(f"the day and month of {value!r} could be either: write YYYY-MM-DD")
        value = next(iter(candidates), value)

    value_kind = infer_kind(value)
    if value_kind not in _COMPARABLE_KINDS or kind not in (None, *_COMPARABLE_KINDS[value_kind]):
        raise InputError(
            f"metadata column {name!r} holds {kind or 'no'} values, "
            f"but the filter gives {operand!r:.80}"
        )

    if value_kind in DATETIME_KINDS:
        start = to_microseconds(value)
        return start, (start + MICROSECONDS_PER_DAY - 1 if value_kind == "date" else start)
    if isinstance(value, np.float32 | np.float16 | Decimal):
        printed, exact = float(str(value)), float(value)
        return min(printed, exact), max(printed, exact)
    if value_kind == "text":
        value = str(value)
    elif isinstance(value, np.generic):
        value = value.item()
    return value, value


def evaluate_comparison(column: Column, comparison: Comparison) -> Bits:
    """Return a mask of the rows of `column` that satisfy `comparison`."""
    values = column.values
    if isinstance(values, TagListArray):
        tag_mask = _match_ranks(values.tags, comparison)
        matches_missing = tag_mask[0]  # an empty list counts as missing
        is_empty = values.offsets[1:] == values.offsets[:-1]
        rank_mask = np.append(matches_missing, matches_missing & is_empty)
        rank_mask[1 + values.find_lists(tag_mask[1:])] = True
    else:
        rank_mask = _match_ranks(values, comparison)
    if comparison.operator == "!=":
        rank_mask = ~rank_mask

    ranks = np.flatnonzero(rank_mask)
    if len(ranks) and ranks[-1] - ranks[0] == len(ranks) - 1:
        # For contiguous ranks, two comparisons take a tenth of the time of a lookup per row.
        return (column.ranks >= int(ranks[0])) & (column.ranks <= int(ranks[-1]))
    return rank_mask.take(column.ranks)


def _match_ranks(values: Array | StringArray | DatetimeArray, comparison: Comparison) -> Bits:
    """Return a mask over the ranks of the sorted `values`, from 0 for missing. "!=" is "=="."""
    indexes = range(len(values))
    rank_mask = np.zeros(len(values) + 1, np.bool_)
    if comparison.operator == _CONTAINS:
        for interval in comparison.intervals if isinstance(values, StringArray) else ():
            assert interval is not None and isinstance(values, StringArray)
            rank_mask[1 + values.find_substring(interval[0])] = True
        return rank_mask
    for interval in comparison.intervals:
        if interval is None:
            rank_mask[0] = True
            continue
        start = 1 + bisect_left(indexes, interval[0], key=values.item)
        stop = 1 + bisect_right(indexes, interval[1], key=values.item)
        match comparison.operator:
            case "<":
                rank_mask[1:start] = True
            case "<=":
                rank_mask[1:stop] = True
            case ">":
                rank_mask[stop:] = True
            case ">=":
                rank_mask[start:] = True
            case _:
                rank_mask[start:stop] = True
    return rank_mask

"""Parsing command-line text as ids, and as `--where` filters."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from fusedindex import InputError

type ColumnTypes = Mapping[str, str | None]  # `info()["columns"]`
type Conjunction = dict[str, dict[str, Any]]  # operands by operator, by column name
type Filter = Conjunction | list[Conjunction]  # the library's `where`; a list is a disjunction

_CONDITION = re.compile(r"(.+?)\s*(==?|!=|<=?|>=?)\s*(.*)", re.DOTALL)
_PLAIN_NUMBER = re.compile(r"-?\d*\.?\d+")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def parse_ids(texts: Sequence[str], id_type: str | None) -> list[Any]:
    """Convert `texts` to ids of `id_type`, which is `info()["id_type"]`."""
    if id_type == "text":
        return list(texts)
    from fusedindex.io import is_integer

    for text in texts:
        if not is_integer(text):
            raise InputError(f"no item has the id {text!r}: this index's ids are integers")
    return list(map(int, texts))


def parse_where(expressions: Sequence[str] | None, column_types: ColumnTypes) -> Filter | None:
    """Return the filter that requires all `expressions`, or None if there are none.

    An expression is one condition, several joined by `or`, or a whole filter in JSON.
    """
    if not expressions:
        return None
    first = expressions[0]
    if first.lstrip().startswith(("{", "[")) and not first.startswith(tuple(column_types)):
        return _parse_json_filter(expressions)
    # An `or` that no column name and operator follow is part of a value.
    column_pattern = "|".join(map(re.escape, column_types))
    or_separator = re.compile(rf"\s+(?i:or)\s+(?=(?:{column_pattern})\s*[=!<>])")
    # The product converts the conjunction of disjunctions to disjunctive normal form.
    conjunctions = [
        _parse_conjunction(conditions, column_types)
        for conditions in product(*map(or_separator.split, expressions))
    ]
    return conjunctions if len(conjunctions) > 1 else conjunctions[0]


def _parse_json_filter(expressions: Sequence[str]) -> Filter:
    if len(expressions) > 1:
        raise InputError(f"a filter in JSON must be the only --where, got {len(expressions)}")
    try:
        where: Filter = json.loads(expressions[0])
    except ValueError as error:
        raise InputError(f"--where is not valid JSON: {error}") from None
    return where


def _parse_conjunction(conditions: Sequence[str], column_types: ColumnTypes) -> Conjunction:
    """Combine `conditions` with AND, except that `=` conditions on one column are alternatives."""
    conjunction: Conjunction = {}
    for condition in conditions:
        match = _CONDITION.fullmatch(condition)
        if not match:
            raise InputError(
                f"--where expects a condition such as brand=acme or 'price<100', got {condition!r}"
            )
        name, operator, text = match.groups()
        column_type = column_types.get(name)
        value = _parse_value(text, name, column_type)
        operands = conjunction.setdefault(name, {})
        if operator in ("=", "==", "!="):
            operands.setdefault("!=" if operator == "!=" else "==", []).append(value)
        elif column_type == "text" and _PLAIN_NUMBER.fullmatch(text):
            raise InputError(
                f"the metadata column {name!r} holds text, which cannot be compared with a number"
            )
        elif operator in operands and column_type == "number" and value is not None:
            select_stricter = min if "<" in operator else max
            operands[operator] = select_stricter(operands[operator], value)
        elif operands.setdefault(operator, value) != value:
            raise InputError(f"--where gives {name}{operator} twice")
    return conjunction


def _parse_value(text: str, name: str, column_type: str | None) -> str | float | None:
    """Convert `text` to the `column_type` of the column `name`. Empty text is a missing value."""
    if not text:
        return None
    value: float | None
    if column_type == "boolean":
        value = _BOOLEANS.get(text.lower())
    elif column_type == "number":
        value = _parse_number(text)
    else:
        return text
    if value is None:
        raise InputError(
            f"the metadata column {name!r} holds {column_type}s, and {text!r} is not one"
        )
    return value


def _parse_number(text: str) -> float | None:
    """Parse a Python number or an amount such as `$1,200.50`. Return None if `text` is neither."""
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    from fusedindex.io import parse_amount

    parsed = parse_amount(text)
    has_ambiguous_comma = "," in text and "." not in text and parse_amount(text, ",") is not None
    return None if parsed is None or has_ambiguous_comma else parsed[0]

"""Inferring the role of each column of a table: feature, codes, ids, labels, metadata or unused.

A column that could be the feature is either read or named in an error, never dropped silently.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from fusedindex.errors import InputError
from fusedindex.io.columns import InputColumn
from fusedindex.io.conversion import parse_codes
from fusedindex.io.csv.dialect import is_column_numbering
from fusedindex.io.fields import Field, explain_invalid_vector
from fusedindex.io.join import choose_id_column
from fusedindex.io.options import (
    AMBIGUOUS_LABEL_NAMES,
    CODE_NAMES,
    LABEL_NAMES,
    TOTAL_ROW_NAMES,
    UNNAMED_FEATURE,
    ReadOptions,
    TableHints,
    find_name_index,
    find_trained_columns,
    fold_name,
    format_names,
    is_id_name,
    is_position,
    is_row_index_name,
    rank_id_names,
)
from fusedindex.io.parsing import is_number, parse_amount
from fusedindex.io.parts import InputPart
from fusedindex.io.paths import InputLocation
from fusedindex.io.sources import Source
from fusedindex.io.table import Table
from fusedindex.io.table_loader import open_table
from fusedindex.types import Progress

_MIN_FEATURE_COLUMNS = 4  # fewer numeric columns are more often metadata than a feature
_MAX_ID_WORDS = 3
_MAX_ID_CANDIDATES = 3  # the number of columns that are read in full to choose the ids
_ROLE_HINT = "name it with --id-column, --label-column, --metadata-column or --ignore-column"

type _Fields = list[Field]


class _AssignedFields(NamedTuple):
    """The fields to which the user or the index assigned a role, as in `ColumnRoles`."""

    ids: _Fields  # at most one
    labels: _Fields  # at most one
    metadata: _Fields
    ignored: _Fields
    kept: _Fields


class _InferredFields(NamedTuple):
    """The roles of the other fields. Either `features` or `codes` is empty."""

    features: dict[str, _Fields]
    codes: _Fields  # at most one
    id_candidates: _Fields  # most likely first
    label_candidates: _Fields
    unused: _Fields


def read_table_part(
    location: InputLocation, feature_name: str, options: ReadOptions, progress: Progress | None
) -> InputPart:
    """Read the columns of the table at `location` by their roles.

    `location.member` lists the feature's columns, if the user did. `feature_name` applies to a
    single feature.
    """
    member = location.member
    table = open_table(location, options, TableHints("features", member), progress)
    assigned = _resolve_roles(table, options.index_schema.widths.get(feature_name), options)
    inferred = _infer_roles(table, assigned, member, feature_name, options)
    id_fields = select_id_candidates(inferred.id_candidates)

    # Codes are read as a feature if they are lists of numbers, and otherwise as cells.
    has_vector_codes = bool(inferred.codes) and inferred.codes[0].kind == "vector"
    groups = {UNNAMED_FEATURE: inferred.codes} if has_vector_codes else inferred.features
    code_fields = [] if has_vector_codes else inferred.codes
    fields = list(dict.fromkeys([*id_fields, *assigned.metadata, *assigned.labels, *code_fields]))
    cell_columns, sources = table.read_fields(fields, list(groups.values()))
    columns = dict(zip(fields, cell_columns, strict=True))
    features: dict[str, Source] = dict(zip(groups, sources, strict=True))
    if inferred.codes:
        (field,) = inferred.codes
        values = sources[0][:] if has_vector_codes else columns[field].values
        features = {field.name: parse_codes(values, table.path)}

    id_column = choose_id_column([columns[field] for field in id_fields])
    if id_column and id_column not in map(columns.get, assigned.kept):
        _validate_no_total_row(id_column)
    id_name = id_column.name if id_column else None
    if unread_names := [field.name for field in inferred.unused if field.name != id_name]:
        options.add_remark(f"{table.path}: left out {format_names(unread_names)}")
    # A file does not record whether its id 7 is text, but the index does.
    if id_column and options.index_schema.id_type == "text":
        id_column = replace(id_column, is_untyped=False)
    return InputPart(
        table.path,
        features,
        id_column,
        has_inferred_ids=not (assigned.ids or (id_column and is_id_name(id_column.name))),
        labels=columns[assigned.labels[0]] if assigned.labels else None,
        metadata=[columns[field] for field in assigned.metadata],
        unused_options=[f"--label-column {field.name}" for field in inferred.label_candidates],
        has_codes=bool(inferred.codes),
    )


def rank_id_fields(fields: Sequence[Field], index_names: Sequence[str]) -> list[Field]:
    """Return the `fields` that may hold ids, most likely first.

    The order is `id`, the table's `index_names`, names such as `sku`, and unique short text.
    """
    fields = [field for field in fields if not field.is_multivalued]
    by_name = [fields[index] for index in rank_id_names([field.name for field in fields])]
    by_name = [field for field in by_name if field.kind != "number" or not field.has_fractions]
    exact = [field for field in by_name if is_id_name(field.name)]
    indexes = [
        field for field in fields if field.name in index_names and not is_row_index_name(field.name)
    ]
    unique_text = [
        field
        for field in fields
        if field.kind == "text" and not field.has_malformed_numbers and not field.has_duplicates
        if all(0 < len(cell.split()) <= _MAX_ID_WORDS for cell in field.sample)
    ]
    return list(dict.fromkeys([*exact, *indexes, *by_name, *unique_text]))


def select_id_candidates(fields: Sequence[Field]) -> Sequence[Field]:
    """Return the ranked `fields` to read in full.

    These are a few whose sampled cells are unique, or only the first if one is named `id` or none
    is unique.
    """
    if any(is_id_name(field.name) for field in fields):
        return fields[:1]
    return [field for field in fields if not field.has_duplicates][:_MAX_ID_CANDIDATES] or fields[
        :1
    ]


def _exclude_fields(fields: Iterable[Field], *excluded_groups: Iterable[Field]) -> _Fields:
    excluded = set(chain(*excluded_groups))
    return [field for field in fields if field not in excluded]


def _resolve_roles(table: Table, width: int | None, options: ReadOptions) -> _AssignedFields:
    """Return the fields of each role: the user's, or else those saved in the index.

    Queries often lack the label column, whose position would then select a feature column. So a
    saved position applies only to a text column, or if `table` has enough columns for all roles
    and for the feature's `width`.
    """
    saved_roles = options.index_schema.roles
    role_count = len(saved_roles.list_required_columns())
    if role_count and saved_roles.id is None and rank_id_fields(table.fields, table.index_columns):
        role_count += 1
    has_all_columns = width is not None and len(table.names) >= width + role_count

    def find_fields(requested: list[str], saved: list[str]) -> _Fields:
        return [
            table.fields[position]
            for column in requested or saved
            for position in options.find_positions(table, [column])
            if requested
            or has_all_columns
            or not is_position(column)
            or table.fields[position].kind == "text"
        ]

    ids, labels, metadata, ignored, kept = map(
        find_fields, options.roles.to_lists(), saved_roles.to_lists(), strict=True
    )
    ignored += find_fields([], [name for name in saved_roles.ignore if not is_position(name)])
    options.resolved_ignored.extend(field.name for field in ignored if not is_position(field.name))
    ids = _exclude_fields(ids, ignored)
    return _AssignedFields(ids[:1], labels[:1], _exclude_fields(metadata, ignored), ignored, kept)


def _infer_roles(
    table: Table,
    assigned: _AssignedFields,
    member: str | None,
    feature_name: str,
    options: ReadOptions,
) -> _InferredFields:
    """Infer the roles of the fields that are not `assigned`. Raises if they are ambiguous."""
    unassigned = _exclude_fields(
        table.fields, assigned.ids, assigned.labels, assigned.metadata, assigned.ignored
    )
    requested = [
        table.fields[position] for position in options.find_member_positions(table, member)
    ]
    undecided = _exclude_fields(unassigned, assigned.kept, requested)
    labels = [field for field in undecided if _is_label_field(table, field)]
    ids = rank_id_fields(_exclude_fields(undecided, labels), table.index_columns)
    indexes = [field for field in unassigned if field.name in table.index_columns]
    remaining = _exclude_fields(unassigned, labels, ids, indexes)

    trained_names = options.index_schema.columns.get(feature_name, [])
    selected = requested or _find_trained_fields(table, remaining, trained_names)
    codes = []
    if requested or not selected:
        codes = _find_code_field(table, requested or unassigned, options.codes)
    features = {} if codes else _group_features(table, selected or remaining)

    used = [*codes, *chain(*features.values())]
    ids = assigned.ids or _exclude_fields(ids, used)
    labels = _exclude_fields(labels, used)
    unused = [] if requested else _exclude_fields(unassigned, used)
    unused = [field for field in unused if not is_row_index_name(field.name)]
    if features and not selected:
        # Beside a single feature column, text of several words is content rather than ids.
        has_content_ids = bool(ids) and len(used) == 1 and ids[0].mean_word_count >= 2
        explained = [*labels, *indexes, *([] if has_content_ids else ids[:1])]
        _validate_unused_fields(table, used, _exclude_fields(unused, explained))
        if not options.is_direct and used[-1] not in assigned.kept:
            _validate_no_appended_labels(table, [field.name for field in used])

    label_candidates = [field for field in unused if field in labels]
    label_candidates += [field for field in _exclude_fields(unused, labels) if field.is_categorical]
    return _InferredFields(features, codes, ids, label_candidates, unused)


def _find_trained_fields(table: Table, fields: _Fields, trained_names: list[str]) -> _Fields:
    """Return the fields with `trained_names`, in that order, or [] if `table` does not name them.

    Decimal names may be the positions of unnamed columns, so they match only numeric `fields`.
    """
    if all(map(str.isdecimal, trained_names)):
        fields = [field for field in fields if field.kind == "number"]
    else:
        fields = table.fields
    if not table.has_header:
        return []
    names = [field.name for field in fields]
    return [fields[index] for index in find_trained_columns(names, trained_names, table.path)]


def _is_label_field(table: Table, field: Field) -> bool:
    name = fold_name(field.name)
    if field.kind == "vector":  # an embedding may be named `category`
        return name in ("labels", "label")
    # Beside a column `x`, `y` is a coordinate.
    if name in AMBIGUOUS_LABEL_NAMES and find_name_index(table.names, ["x"]) is None:
        return field.has_duplicates and not field.has_fractions
    return name in LABEL_NAMES


def _find_numbered_series(fields: _Fields) -> _Fields:
    """Return the numeric `fields` whose names form a series, such as `f0`, `f1` and so on."""
    patterns = {
        field: re.sub(r"\d+", "0", field.name) for field in fields if field.kind == "number"
    }
    counts = Counter(patterns.values())
    return [field for field, pattern in patterns.items() if counts[pattern] >= _MIN_FEATURE_COLUMNS]


def _find_code_field(table: Table, fields: _Fields, is_required: bool) -> _Fields:
    """Return the one of `fields` that holds precomputed codes, or [].

    Unless `is_required`, it needs a conventional name, and `code` also needs hexadecimal values.
    """
    by_name = [field for field in fields if fold_name(field.name) in CODE_NAMES]
    if is_required:
        non_ids = [field for field in fields if not rank_id_names([field.name])] or fields
        candidates = by_name or [field for field in non_ids if field.kind == "vector"] or non_ids
        if len(candidates) != 1:
            raise InputError(
                f"{table.path} has {format_names(table.names)}: "
                f"select the codes as {table.path}:COLUMN"
            )
        return candidates
    if not by_name:
        return []
    if any(field.kind == "vector" for field in table.fields) or _find_numbered_series(fields):
        return []
    return [
        field
        for field in by_name
        if field.is_hexadecimal or not fold_name(field.name).startswith("code")
    ][:1]


def _group_features(table: Table, fields: _Fields) -> dict[str, _Fields]:
    """Return the fields of each feature: one per vector column, or else all numeric columns."""
    table.validate_readable([field for field in fields if field.load_error is not None])
    for field in fields:
        if field.kind == "opaque" or (field.name.endswith(".indices") and any(field.sample)):
            cell = next(filter(None, field.sample), "")
            reason = f"holds {cell!r:.40}, which {explain_invalid_vector(cell)}"
            raise _build_field_error(table, field, f"{reason}; or exclude it with --ignore-column")

    if vectors := [field for field in fields if field.kind == "vector"]:
        if len({field.name for field in vectors}) < len(vectors):
            raise InputError(f"{table.path}: its list columns must have distinct names")
        if len(vectors) == 1 and not table.has_header:
            return {UNNAMED_FEATURE: vectors}
        return {field.name: [field] for field in vectors}

    numbers = [field for field in fields if field.kind == "number"]
    if not numbers:
        raise InputError(
            f"{table.path} has no numbers or vectors among {format_names(table.names)}: turn text "
            "into vectors first, with an embedding model, or for ready codes pass --codes"
        )
    _validate_no_malformed_numbers(table, fields)
    if table.is_untyped and table.decimal is None:
        _validate_no_ambiguous_comma(table, numbers)
    return {UNNAMED_FEATURE: numbers}


def _validate_no_malformed_numbers(table: Table, fields: _Fields) -> None:
    for field in fields:
        if field.kind == "text" and field.has_malformed_numbers:
            cell = next((cell for cell in field.sample if cell and not is_number(cell)), None)
            reason = f"holds {cell!r:.40}, which is not a number" if cell else "holds no numbers"
            raise _build_field_error(table, field, f"{reason}: correct it, or {_ROLE_HINT}")


def _validate_no_ambiguous_comma(table: Table, fields: _Fields) -> None:
    for cell in chain.from_iterable(field.sample for field in fields):
        if "," in cell and parse_amount(cell):
            raise InputError(
                f"{table.path}: the comma in {cell!r} could be a decimal or a thousands separator: "
                "pass --decimal , or save the file without thousands separators"
            )


def _validate_unused_fields(table: Table, used: _Fields, unused: _Fields) -> None:
    """Raise if one of `unused` may be the feature, and `used` only metadata."""
    if used[0].kind == "vector":
        alternatives = _find_numbered_series(unused)
        reason = "and its like are numbered as a feature's columns are"
    else:
        alternatives = [
            field for field in unused if field.is_content(allow_short_text=len(used) == 1)
        ]
        if len(used) >= _MIN_FEATURE_COLUMNS and len(used) > len(alternatives):
            return
        reason = "holds text, tokens or bytes, which a model must turn into vectors first"
    if alternatives:
        used_names = format_names(field.name for field in used)
        hint = f"for an index of only {used_names}, select them as {table.path}:NAME,NAME"
        raise _build_field_error(table, alternatives[0], f"{reason}; {hint}")


def _validate_no_appended_labels(table: Table, names: list[str]) -> None:
    """Raise for the `names` 0, 1, 2, ..., 0, which pandas gives to a feature and its labels."""
    if table.has_header and len(names) > 1 and names[-1] == "0" and is_column_numbering(names):
        raise InputError(
            f"{table.path}: the header's numbering restarts at the last column, which suggests "
            "labels: pass --label-column -1, --ignore-column -1 or --keep-column -1"
        )


def _validate_no_total_row(id_column: InputColumn) -> None:
    if fold_name(str(id_column.values[-1])) in TOTAL_ROW_NAMES:
        hint = f"remove it, or pass --keep-column {id_column.name}"
        raise id_column.build_error(len(id_column) - 1, f"a row of totals is not an item: {hint}")


def _build_field_error(table: Table, field: Field, reason: str) -> InputError:
    return InputError(f"{table.path}: column {field.name!r} {reason}")

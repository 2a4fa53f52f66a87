"""The rules that links and groups obey, and the constraints that they put on some records."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from fusedindex.errors import PACKAGE_PREFIXES, InputError
from fusedindex.extraction import Description
from fusedindex.features import Layout
from fusedindex.io.cell_dictionary import CellDictionary
from fusedindex.io.options import fold_name
from fusedindex.items.snapshot import Snapshot
from fusedindex.matching.constraints import EMPTY_KEY, Constraints, ItemSets
from fusedindex.matching.labels import find_components
from fusedindex.matching.pairs import IdGetter, split_by_label
from fusedindex.records.cells import PLACEHOLDERS
from fusedindex.records.normalization import normalize_partitions
from fusedindex.records.record_rows import StoredRecords, TablePart, select_names
from fusedindex.records.stacked_table import SourceSpec, read_source_names
from fusedindex.records.table import Records
from fusedindex.types import Array, Rows

_LAYOUT_KEY = "rules"
_BLANK_CHARACTERS = " \t-\u2013\u2014?._/"
_NAMIBIA = "NA"  # a country code, and not a placeholder


@dataclass(frozen=True)
class Rules:
    """The arguments of these names to `link`. An index has `one_to_one` only with sources."""

    require_equal: Sequence[str] = ()
    match_on: Sequence[str] = ()
    one_to_one: bool = False

    def to_layout(self) -> Layout:
        return {_LAYOUT_KEY: asdict(self)} if self.columns or self.one_to_one else {}

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        return cls(**layout.get(_LAYOUT_KEY, {}))

    @property
    def columns(self) -> list[str]:
        return [*self.require_equal, *self.match_on]

    def list_columns(self) -> list[tuple[str, str]]:
        """Return the name of each rule's argument, and its column."""
        return [
            *(("require_equal", column) for column in self.require_equal),
            *(("match_on", column) for column in self.match_on),
        ]


def build_constraints(
    rules: Rules, tables: Sequence[TablePart], sources: Array | None, description: Description
) -> Constraints:
    """Return the constraints on the rows of `tables`, none of which is in a group yet.

    sources: the text of each row's source, or None.
    """
    constraints = Constraints.create_empty(sum(table.count for table in tables))

    def compute_keys(name_lists: list[Sequence[str]], keeps_doubtful_values: bool) -> Rows:
        keys = np.empty((len(constraints), len(name_lists)), np.int64)
        for index, names in enumerate(name_lists):
            keys[:, index] = np.concatenate(
                [_compute_table_keys(table, names, keeps_doubtful_values) for table in tables]
            )
        return keys

    # That two columns correspond is a guess, so it may keep records apart but not force a match.
    aliases = [_get_aliases(column, description) for column in rules.require_equal]
    return replace(
        constraints,
        equal_keys=compute_keys(aliases, keeps_doubtful_values=True),
        match_keys=compute_keys(
            [[column] for column in rules.match_on], keeps_doubtful_values=False
        ),
        source_keys=constraints.source_keys if sources is None else _hash_sources(sources),
        has_distinct_sources=rules.one_to_one,
    )


def warn_of_absent_columns(
    rules: Rules, tables: Sequence[Records], description: Description
) -> None:
    """Warn of each rule that does not apply to one of `tables`, which lacks its column."""
    for option, column in rules.list_columns():
        names = _get_aliases(column, description) if option == "require_equal" else [column]
        for number, table in enumerate(tables, 1):
            if not select_names([*table.column_names, table.id_column or ""], names):
                name = table.paths[0].name if table.paths else f"table {number}"
                warnings.warn(
                    f"{name} has no column {column!r}, so {option} takes it to be empty there",
                    skip_file_prefixes=PACKAGE_PREFIXES,
                )


def read_constraints(snapshot: Snapshot, rows: Rows) -> Constraints:
    """Return the constraints that the rules of `snapshot` put on its `rows`."""
    stored, spec = StoredRecords(snapshot, rows), SourceSpec.from_layout(snapshot.layout)
    sources = None if spec is None else read_source_names(stored, spec)
    rules = Rules.from_layout(snapshot.layout)
    return build_constraints(rules, [stored], sources, snapshot.layout["described"])


def _get_aliases(column: str, description: Description) -> Sequence[str]:
    """Return the names that `column` has in the tables whose columns were aligned."""
    fields: list[list[str]] = description["fields"][:-1]  # the last has unrelated columns
    return next((field for field in fields if fold_name(column) in map(fold_name, field)), [column])


def _compute_table_keys(
    table: TablePart, names: Sequence[str], keeps_doubtful_values: bool
) -> Rows:
    keys = np.full(table.count, EMPTY_KEY)
    compute_keys = partial(_compute_value_keys, keeps_doubtful_values=keeps_doubtful_values)
    for column in table.read_columns(names):
        normalized = normalize_partitions(column, table.day_first)
        column_keys = np.concatenate(column.map_parts(compute_keys, normalized.parts))
        keys = np.where(keys == EMPTY_KEY, column_keys, keys)
    return keys


def _compute_value_keys(
    values: CellDictionary, normalized: CellDictionary, keeps_doubtful_values: bool
) -> Rows:
    """Return a key for the `normalized` text of each of `values`, or `EMPTY_KEY` for a placeholder.

    keeps_doubtful_values: whether a cell that only may be a value, such as "$" or "NA", has a key.
    """

    def compute_key(value: object, text: str) -> int:
        cell = value if isinstance(value, str) else ""
        if "@" in cell:  # every mark of an email address counts
            key = _hash_text(fold_name(cell).lstrip("@"))
        else:
            key = EMPTY_KEY if text.replace(" ", "") in PLACEHOLDERS else _hash_text(text.strip())
        if key == EMPTY_KEY and keeps_doubtful_values:
            cell = cell.strip(_BLANK_CHARACTERS)
            if cell == _NAMIBIA or not any(map(str.isalnum, cell)):
                return _hash_text(cell)
        return key

    # A space is optional beside a digit, as in a phone or tax number.
    texts = pc.replace_substring_regex(normalized.entries, r" ?(\d) ?", r"\1").to_pylist()
    keys = map(compute_key, values.list_entries(), texts, strict=True)
    return np.fromiter(keys, np.int64, len(texts))[values.indices]


def _hash_sources(sources: Array) -> Rows:
    names = sources.tolist()
    key_by_name = {name: _hash_text(fold_name(name or "")) for name in set(names)}
    return np.fromiter(map(key_by_name.__getitem__, names), np.int64, len(names))


def _hash_text(text: str) -> int:
    return xxh3_64_intdigest(text.encode(errors="replace")) >> 1 | 1 if text else EMPTY_KEY


def validate_labels(
    labelled_pairs: Rows, constraints: Constraints, rules: Rules, get_ids: IdGetter
) -> None:
    """Raise `InputError` if the matches among the (n, 3) `labelled_pairs` break one of `rules`."""
    matches = split_by_label(labelled_pairs)[0]
    if not (constraints.can_conflict and len(matches)):
        return
    components = find_components(matches, len(constraints))
    conflicting = constraints.find_conflicting_clusters(components)
    if not len(conflicting):
        return
    rows = np.flatnonzero(components == conflicting[0])
    pair, problem = _describe_conflict(constraints.take_items(rows), rules)
    first_id, second_id = get_ids(rows[pair]).tolist()
    raise InputError(
        f"labelled matches join the records {first_id!r:.80} and {second_id!r:.80}, but {problem}: "
        "correct the records, or label a pair of that chain as a non-match"
    )


def _describe_conflict(constraints: Constraints, rules: Rules) -> tuple[Rows, str]:
    """Return two of the items of `constraints` that cannot be in one group, and the reason."""
    for column, keys in zip(rules.require_equal, constraints.equal_keys.T, strict=True):
        distinct_keys, first_items = np.unique(keys, return_index=True)
        if len(pair := np.sort(first_items[distinct_keys != EMPTY_KEY])[:2]) == 2:
            return pair, f"require_equal names {column!r}, in which they differ"
    pair = ItemSets.from_keys(constraints.source_keys).list_edges()[0]
    return pair, "one_to_one (--one-to-one) allows a group one record of each source"

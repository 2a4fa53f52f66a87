"""The options that select and name columns, and the naming conventions that apply without them.

Every other module of the package imports this one, so it imports none of them.
"""

import codecs
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

from fusedindex.errors import InputError

type FileRole = Literal["features", "labels", "pairs", "ids", "metadata", "records"]
type ColumnSpec = str | int  # a name or a position

UNNAMED_FEATURE = ""  # the key of a feature that is named after its file
BARE_VALUE_COLUMN = "values"  # the column of a JSON value that is not an object

# The conventional names of columns and arrays, each tuple in order of preference.
LABEL_NAMES = ("labels", "label", "class", "classes", "target", "targets", "category", "gnd",
               "truth", "truelabel", "groundtruth", "ground_truth")  # fmt: skip
AMBIGUOUS_LABEL_NAMES = ("y", "gt")  # labels only if their values are classes
ID_NAMES = ("ids", "id")
CODE_NAMES = ("code", "codes", "phash", "dhash", "ahash", "whash", "simhash", "pdq")
MATCH_NAMES = ("match", "is_match", "matches", "same", "is_same", "duplicate", "is_duplicate",
               "similar", "label", "y", "target")  # fmt: skip
TOTAL_ROW_NAMES = ("total", "totals", "grand total", "sum", "average")  # such a row's first cell

_ROW_INDEX_NAME = re.compile(r"|unnamed: \d+|__index_level_\d+__|index")
_BLANK_NAME = re.compile(r"|unnamed: [1-9]\d*")
_VECTOR_NAME = re.compile(r"(.*[_ .-])?(embeddings?|vectors?|emb|vec)")
_TOKEN_NAME = re.compile(r"(.*[_ .-])?(ids|mask|tokens|offsets|offset_mapping|indices)")
_IDENTIFIER_NAME = re.compile(
    r"((.*[_ .-])?(id|uuid|sku)|key|url|file|(file|image)?[_ ]?(name|path))s?"
)
_CAMEL_CASE_ID_NAME = re.compile(r"\w*[a-z]I[dD]")
_POSITION = re.compile(r"-?[0-9]{1,9}")

_MAX_NON_FEATURE_COLUMNS = 8  # by which a column's position may exceed the feature's width
_MAX_LISTED_NAMES = 8
_EXCLUDED_COLUMNS_KEY = "excluded_columns"  # in an index's layout


def fold_name(name: str) -> str:
    """Return `name` stripped and case-folded, for comparison."""
    return name.strip().casefold()


def is_row_index_name(name: str) -> bool:
    """Return whether pandas or R gives `name` to a saved row index."""
    return bool(_ROW_INDEX_NAME.fullmatch(fold_name(name)))


def is_id_name(name: str) -> bool:
    return fold_name(name) in ID_NAMES


def is_identifier_name(name: str) -> bool:
    """Return whether `name` suggests ids, as `sku`, `filename` and `userId` do."""
    return bool(_IDENTIFIER_NAME.fullmatch(fold_name(name)) or _CAMEL_CASE_ID_NAME.fullmatch(name))


def is_vector_name(name: str) -> bool:
    return bool(_VECTOR_NAME.fullmatch(fold_name(name)))


def is_token_name(name: str) -> bool:
    """Return whether tokenizers give `name` to a list of integers, which is not a feature."""
    return bool(_TOKEN_NAME.fullmatch(fold_name(name)))


def is_header_cell(cell: str) -> bool:
    """Return whether `cell`, in a first row, is certainly a column name. `shop.co.id` is not."""
    if fold_name(cell) in (*LABEL_NAMES, *ID_NAMES, "match"):
        return True
    return is_identifier_name(cell) and "." not in cell


def is_position(column: str) -> bool:
    return bool(_POSITION.fullmatch(column))


def is_covered(name: str, columns: Iterable[str]) -> bool:
    """Return whether `name` is one of `columns`, or a nested field of one, ignoring case."""
    variants = {fold_name(name), fold_name(name).removeprefix("metadata.")}
    return any(
        f"{variant}.".startswith(f"{fold_name(column)}.")
        for column in columns
        for variant in variants
    )


def rank_id_names(names: Sequence[str]) -> list[int]:
    """Return the indices of the `names` that suggest ids, most likely first."""
    indices = (
        index
        for predicate in (is_id_name, is_identifier_name, is_row_index_name)
        for index, name in enumerate(names)
        if predicate(name)
    )
    return list(dict.fromkeys(indices))


def find_name_indices(names: Sequence[str], requested: Iterable[str]) -> list[int]:
    """Return the first index in `names` of each of `requested`, or -1.

    An exact match takes precedence over a case-insensitive one.
    """
    last_to_first = list(enumerate(names))[::-1]
    exact = {name: index for index, name in last_to_first}
    folded = {fold_name(name): index for index, name in last_to_first}
    return [exact.get(name, folded.get(fold_name(name), -1)) for name in requested]


def find_name_index(names: Sequence[str], candidates: Iterable[str]) -> int | None:
    """Return the index in `names` of the first of `candidates` that is present."""
    return next((index for index in find_name_indices(names, candidates) if index >= 0), None)


def match_name_case(names: Sequence[str], name: str) -> str:
    """Return `name` in the letter case that it has in `names`, or unchanged if it is absent."""
    index = find_name_index(names, [name])
    return name if index is None else names[index]


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Return `names` made unique: a repeated `address` becomes `address.1`, as in pandas.

    A blank name continues the one on its left, as under merged cells. A blank first name stays,
    since that is how pandas and R save a row index.
    """
    reserved = set(names)
    unique: dict[str, None] = {}
    stem = "column"
    for position, name in enumerate(names):
        is_blank = bool(_BLANK_NAME.fullmatch(fold_name(name)))
        stem = stem if is_blank else name
        if name in unique or (is_blank and position):
            candidates = (f"{stem}.{number}" for number in count(1))
            name = next(candidate for candidate in candidates if candidate not in reserved)
            reserved.add(name)
        unique[name] = None
    return list(unique)


def find_trained_columns(names: Sequence[str], trained: Sequence[str], source: object) -> list[int]:
    """Return the indices in `names` of a feature's `trained` columns, or [] to match by position.

    Raises `InputError`, naming `source`, if only some of `trained` are present.
    """
    max_position = len(trained) + _MAX_NON_FEATURE_COLUMNS
    is_positional = all(name.isdecimal() and int(name) < max_position for name in trained)
    if len(set(trained)) < len(trained) or (is_positional and sorted(names) != sorted(trained)):
        return []
    indices = find_name_indices(names, trained)
    missing = [name for name, index in zip(trained, indices, strict=True) if index < 0]
    if 0 < len(missing) < len(trained):
        raise InputError(
            f"{source} lacks columns that the index was trained on: {format_names(missing)}"
        )
    return [] if missing else indices


def format_names(names: Iterable[object]) -> str:
    """Return `names` quoted, comma-separated and abbreviated, for a message."""
    quoted = [f"{name!r:.60}" for name in names]
    if len(quoted) > _MAX_LISTED_NAMES:
        quoted = [*quoted[: _MAX_LISTED_NAMES - 2], "...", quoted[-1]]
    return ", ".join(quoted) or "none"


def list_columns(columns: ColumnSpec | Sequence[ColumnSpec]) -> list[str]:
    """Return one column, or several, as a list of strings."""
    return list(map(str, [columns] if isinstance(columns, str | int) else columns))


def get_excluded_columns(layout: Mapping[str, Any]) -> list[str]:
    """Return the names of the columns that an index with this `layout` never stores."""
    ignored = layout.get("roles", {}).get("ignore", ())
    ignored_names = [column for column in ignored if not is_position(column)]
    return list(dict.fromkeys([*layout.get(_EXCLUDED_COLUMNS_KEY, ()), *ignored_names]))


def build_exclusion_layout(excluded: Sequence[str]) -> dict[str, list[str]]:
    """Return the layout entry from which `get_excluded_columns` reads `excluded`."""
    return {_EXCLUDED_COLUMNS_KEY: list(dict.fromkeys(excluded))} if excluded else {}


@dataclass(frozen=True)
class ColumnRoles:
    """The columns to which the user assigned a role, each by name or position.

    The fields are saved in an index's layout under their own names.
    """

    id: str | None = None
    label: str | None = None
    metadata: Sequence[str] = ()
    ignore: Sequence[str] = ()
    keep: Sequence[str] = ()

    def to_lists(self) -> list[list[str]]:
        """Return a list of columns for each field, in the fields' order."""
        scalars = ([] if column is None else [column] for column in (self.id, self.label))
        return [*scalars, list(self.metadata), list(self.ignore), list(self.keep)]

    def list_required_columns(self) -> list[str]:
        """Return the columns that some input must have, which are all except `keep`."""
        return [column for columns in self.to_lists()[:-1] for column in columns]


@dataclass(frozen=True)
class TableHints:
    """What the caller knows about a table before it is parsed."""

    role: FileRole
    member: str | None = None
    n_items: int | None = None  # the expected row count, if rows are matched by position
    ids: Any = None  # the ids that its cells may refer to: an array, or an index


@dataclass(frozen=True)
class IndexSchema:
    """The features and columns of the index that the input must match."""

    widths: Mapping[str, int] = field(default_factory=dict)
    columns: Mapping[str, list[str]] = field(default_factory=dict)  # the names, by feature
    roles: ColumnRoles = ColumnRoles()
    id_type: str | None = None
    metadata_types: Mapping[str, str | None] = field(default_factory=dict)  # by metadata column
    excluded: Sequence[str] = ()  # the names of the columns that it never stores

    @classmethod
    def from_layout(
        cls,
        widths: Mapping[str, int],
        layout: Mapping[str, Any],
        id_type: str | None = None,
        metadata_types: Mapping[str, str | None] | None = None,
    ) -> IndexSchema:
        """Return the schema of an index with these feature `widths` and this saved `layout`."""
        try:
            columns = dict(layout.get("columns", {}))
            roles = ColumnRoles(**layout.get("roles", {}))
            excluded = get_excluded_columns(layout)
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError("the index's layout of columns is damaged") from error
        return cls(widths, columns, roles, id_type, metadata_types or {}, excluded)

    def match_feature_name(self, name: str) -> str:
        """Return `name` in the letter case that the index uses for it."""
        return match_name_case(list(self.widths), name)


@dataclass(frozen=True)
class ReadOptions:
    """The options of one read, and the three collections that are filled in during it."""

    roles: ColumnRoles = ColumnRoles()
    index_schema: IndexSchema = field(default_factory=IndexSchema)
    header: bool | None = None
    decimal: str | None = None
    day_first: bool | None = None
    encoding: str = "utf-8"
    codes: bool = False  # whether the input holds precomputed codes instead of features
    new_features: bool = False  # whether the input may have features that the index lacks
    is_direct: bool = False  # whether a table was passed to an index, without its row index
    remarks: list[str] = field(default_factory=list)  # inferred choices, to show to the user
    found_columns: set[str] = field(default_factory=set)  # those of `roles` that some input has
    resolved_ignored: list[str] = field(default_factory=list)  # the names of ignored positions

    def __post_init__(self) -> None:
        self.validate_not_excluded([*filter(None, [self.roles.id]), *self.roles.metadata])
        if self.decimal not in (None, ".", ","):
            raise InputError(f"decimal must be '.' or ',', not {self.decimal!r}")
        try:
            "a".encode(self.encoding)
        except LookupError, TypeError:
            raise InputError(f"there is no text encoding called {self.encoding!r}") from None

    @property
    def codec(self) -> str:
        """The codec for `encoding` that strips a byte-order mark."""
        return "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding

    @property
    def excluded(self) -> list[str]:
        """The names of the columns that are ignored, by the caller or by the index."""
        ignored_names = [column for column in self.roles.ignore if not is_position(column)]
        return list(
            dict.fromkeys([*self.index_schema.excluded, *ignored_names, *self.resolved_ignored])
        )

    def is_excluded(self, name: str) -> bool:
        return is_covered(name, self.excluded)

    def validate_not_excluded(self, stored_columns: Sequence[str]) -> None:
        for column in stored_columns:
            if self.is_excluded(column):
                raise InputError(
                    f"column {column!r} is ignored, by this call or by the index, so it cannot be "
                    "stored as ids or metadata"
                )

    def mark_ignored_as_found(self, names: Sequence[str]) -> None:
        """Add to `found_columns` each ignored column that covers one of `names`."""
        for column in self.roles.ignore:
            if any(is_covered(name, [column]) for name in names):
                self.found_columns.add(column)

    def add_remark(self, text: str) -> None:
        """Append `text` to `remarks`, unless it is already there."""
        if text not in self.remarks:
            self.remarks.append(text)

    def find_position(self, table: Any, column: str | None) -> int | None:
        """Return the position in `table` of `column`, which is a name or a position."""
        if column is None:
            return None
        named_position = find_name_index(table.names, [column]) if table.has_header else None
        position = named_position
        width = len(table.names)
        if is_position(column) and -width <= int(column) < width:
            position = int(column) % width
            name = table.names[position]
            if named_position is not None and name != column and not is_row_index_name(name):
                raise InputError(
                    f"{table.path}: {column} is one column's name and another's position: say "
                    f"{named_position - width} for the first or {position - width} for the second"
                )
        if position is not None:
            self.found_columns.add(column)
        return position

    def find_positions(self, table: Any, columns: Sequence[str]) -> list[int]:
        """Return the positions of `columns` in `table`.

        A name selects every column with that name, or else the fields of a nested record.
        """
        positions = []
        for column in columns:
            numbered = enumerate(table.names)
            first = self.find_position(table, column)
            if first is None:
                matches = [position for position, name in numbered if name.startswith(f"{column}.")]
            elif is_position(column):
                matches = [first]
            else:
                matches = [position for position, name in numbered if name == table.names[first]]
            if matches:
                self.found_columns.add(column)
            positions += matches
        return positions

    def find_member_positions(self, table: Any, member: str | None) -> list[int]:
        """Return the positions in `table` of the columns that `member` lists, as in `PATH:a,b`."""
        if not member or member == table.sheet:
            return []
        columns = [member] if member in table.names else member.split(",")
        for column in columns:
            if not self.find_positions(table, [column]):
                raise InputError(
                    f"{table.path} has no column {column!r}: it has {format_names(table.names)}"
                )
        return self.find_positions(table, columns)

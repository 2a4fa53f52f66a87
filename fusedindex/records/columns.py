"""Inferring what each column holds, from its values and weakly from its name."""

import re
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cache, cached_property

import numpy as np

from fusedindex.records.cells import Cells, split_values
from fusedindex.records.kernels.words import IS_CODE
from fusedindex.types import Array, Bits, Floats, Rows


class Kind(StrEnum):
    """How the values of a column are compared."""

    TEXT = auto()
    LONG_TEXT = auto()  # descriptions and lists, which often differ between duplicates
    IDENTIFIER = auto()
    INTEGER = auto()
    DECIMAL = auto()
    AMOUNT = auto()  # compared by ratio
    DATE = auto()
    LATITUDE = auto()  # compared together with the longitude
    LONGITUDE = auto()
    VECTOR = auto()


class Role(StrEnum):
    """What a column says of a person. Those without a role may change together, in a move."""

    NONE = auto()
    GIVEN_NAME = auto()
    FULL_NAME = auto()
    LASTING = auto()  # such as a family name or a sex
    BIRTH_DATE = auto()  # or a part of it
    PERSONAL_IDENTIFIER = auto()


_MIN_KIND_SHARE = 0.8  # of a column's values
_MIN_FRACTION_SHARE = 0.2  # of the values of a column of decimals
_MIN_AMOUNT_SKEW = 1.3  # the ratio of the mean to the median
# These four are mean numbers of words.
_MAX_SINGLE_WORDS = 1.5
_MAX_FULL_NAME_WORDS = 3.5
_MIN_LONG_TEXT_WORDS = 5
_MAX_NAME_WORDS = 20

_LATITUDE_PATTERN = re.compile(r"\blat|breite")
_LONGITUDE_PATTERN = re.compile(r"\bl(on|ng)|länge")
_NAME_PATTERN = re.compile("name|title|label|titel|titre|nom")
_GIVEN_NAME_PATTERN = re.compile("first|given|forename|fname|christian|vorname|pr[eé]nom")
_LASTING_PATTERN = re.compile("name|last|family|middle|nom|apellido|sex|gender|birth|born")
_BIRTH_DATE_PATTERN = re.compile(r"dob|birth|born|\bage\b|geburt|naiss|nacim|^(year|month|day)$")
_PERSONAL_IDENTIFIER_PATTERN = re.compile(r"ssn|\bsoc|mail|passport|licen[cs]e|\b(nin|nhs|tax)\b")

# A column of which this share begins with a frequent given name holds names of people.
_MIN_GIVEN_NAME_SHARE = 0.08
_GIVEN_NAMES = """
    james john robert michael william david richard joseph thomas charles daniel george paul mark
    andrew peter henry jack oliver edward matthew christopher kevin brian steven joshua samuel
    mary patricia jennifer linda elizabeth barbara susan sarah karen emily anna maria jessica emma
    laura lisa nancy margaret olivia sophie julia helen jose juan carlos luis antonio ana carmen
    jean pierre marie hans andreas stefan giuseppe marco jan ivan olga mohammed ahmed ali fatima
"""

# A placeholder is a value that is far more frequent than its column's others, on unlike records.
_MIN_PLACEHOLDER_COUNT = 8
_REFERENCE_RANK = 5  # of the value, by frequency, with which it is compared
_MIN_PLACEHOLDER_RATIO = 4
_MIN_DISTINCT_VALUES = 50  # in a column with fewer, a frequent value is a category
_MAX_PLACEHOLDER_AGREEMENT = 0.1  # the share of its records' pairs whose identity is equal


@dataclass(frozen=True, eq=False)
class ColumnProfile:
    """The columns of a model: the fields of the text, followed by any vector features.

    identity: the column that tells related records apart: a given name, or else the record's name.
    """

    kinds: tuple[Kind, ...]
    roles: tuple[Role, ...]
    identity: int

    @cached_property
    def is_text(self) -> Bits:
        """(field_count,)."""
        kinds = [kind for kind in self.kinds if kind != Kind.VECTOR]
        return np.isin(kinds, [Kind.TEXT, Kind.LONG_TEXT])

    @property
    def describes_people(self) -> bool:
        return self.roles[self.identity] in (Role.GIVEN_NAME, Role.FULL_NAME)

    @cached_property
    def contact_columns(self) -> Rows:
        """The columns of a table of people that may all change at once."""
        return np.flatnonzero((np.array(self.roles) == Role.NONE) & self.describes_people)

    @property
    def has_named_things(self) -> bool:
        """Whether the identity column holds names that, unlike people's, are meant to be unique."""
        return self.kinds[self.identity] == Kind.TEXT and not self.describes_people


def infer_profile(cells: Cells, fields: list[list[str]], vector_count: int) -> ColumnProfile:
    """Return the profile of `cells`, whose `fields` list the names of their columns."""
    names = [re.sub(r"[\W_]+", " ", " ".join(columns).casefold()) for columns in fields]
    filled_counts = np.maximum(cells.is_filled.sum(axis=0), 1)
    mean_word_counts = cells.compute_mean_word_counts()
    kinds = [_infer_kind(cells, field, count) for field, count in enumerate(mean_word_counts)]
    _assign_coordinates(kinds, names)
    roles = [
        _infer_role(cells, field, kinds[field], name if len(fields[field]) < 3 else "", count)
        for field, (name, count) in enumerate(zip(names, mean_word_counts, strict=True))
    ]

    def rank_identity(field: int) -> tuple[object, ...]:
        is_name = kinds[field] == Kind.TEXT and 0 < mean_word_counts[field] < _MAX_NAME_WORDS
        return (
            roles[field] == Role.GIVEN_NAME and 2 * filled_counts[field] > cells.record_count,
            roles[field] == Role.GIVEN_NAME and bool(_GIVEN_NAME_PATTERN.search(names[field])),
            is_name and bool(_NAME_PATTERN.search(names[field])),
            is_name,
            compute_entropy(cells, field),
            names[field],
        )

    identity = max(range(len(fields)), key=rank_identity)
    for field, word_count in enumerate(mean_word_counts):
        if field != identity and kinds[field] == Kind.TEXT and word_count > _MIN_LONG_TEXT_WORDS:
            kinds[field] = Kind.LONG_TEXT
    kinds += [Kind.VECTOR] * vector_count
    roles += [Role.NONE] * vector_count
    return ColumnProfile(tuple(kinds), tuple(roles), identity)


def compute_entropy(cells: Cells, field: int) -> float:
    """Return the entropy of the values of `field` in nats, times the share of filled cells."""
    is_filled = cells.is_filled[:, field]
    _, counts = np.unique(cells.words.value_keys[is_filled, field], return_counts=True)
    return float(-(counts @ np.log(counts / counts.sum())) / max(cells.record_count, 1))


def _infer_kind(cells: Cells, field: int, mean_word_count: float) -> Kind:
    numbers = cells.words.numbers[cells.is_filled[:, field], field]
    if not len(numbers):
        return Kind.TEXT
    if np.isfinite(numbers).mean() < _MIN_KIND_SHARE:
        code_share = (cells.words.flags[cells.words.fields == field] & IS_CODE).mean()
        is_identifier = mean_word_count < _MAX_SINGLE_WORDS and code_share > _MIN_KIND_SHARE
        return Kind.IDENTIFIER if is_identifier else Kind.TEXT

    numbers = numbers[np.isfinite(numbers)]
    years, months, days = _split_dates(numbers)
    is_date = (abs(years - 1600) < 600) & (abs(months - 6.5) < 6) & (abs(days - 16.5) <= 15.5)
    if is_date.mean() > _MIN_KIND_SHARE:
        return Kind.DATE
    if (numbers % 1 != 0).mean() < _MIN_FRACTION_SHARE:
        return Kind.INTEGER
    is_skewed = numbers.mean() > _MIN_AMOUNT_SKEW * np.median(numbers)
    return Kind.AMOUNT if numbers.min() >= 0 and is_skewed else Kind.DECIMAL


def _split_dates(numbers: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the years, months and days of `numbers` of the form YYYYMMDD."""
    return numbers // 10_000, numbers // 100 % 100, numbers % 100


def _assign_coordinates(kinds: list[Kind], names: list[str]) -> None:
    """Change the `kinds` of a column of latitudes and one of longitudes, if there are both."""
    decimals = [field for field, kind in enumerate(kinds) if kind in (Kind.DECIMAL, Kind.AMOUNT)]
    decimals.sort(key=names.__getitem__)
    latitudes = [field for field in decimals if _LATITUDE_PATTERN.search(names[field])]
    longitudes = [field for field in decimals if _LONGITUDE_PATTERN.search(names[field])]
    if latitudes and longitudes and latitudes[0] != longitudes[0]:
        kinds[latitudes[0]], kinds[longitudes[0]] = Kind.LATITUDE, Kind.LONGITUDE


def _infer_role(cells: Cells, field: int, kind: Kind, name: str, mean_word_count: float) -> Role:
    if _PERSONAL_IDENTIFIER_PATTERN.search(name):
        return Role.PERSONAL_IDENTIFIER
    if kind in (Kind.DATE, Kind.INTEGER) and _BIRTH_DATE_PATTERN.search(name):
        return Role.BIRTH_DATE
    if kind == Kind.TEXT and 0 < mean_word_count < _MAX_FULL_NAME_WORDS:
        is_given_name = np.isin(cells.get_first_word_keys(field), _get_given_name_keys())
        has_given_names = is_given_name.mean() > _MIN_GIVEN_NAME_SHARE
        if mean_word_count > _MAX_SINGLE_WORDS and has_given_names:
            return Role.FULL_NAME
        is_single_word = mean_word_count <= _MAX_SINGLE_WORDS
        if is_single_word and (has_given_names or _GIVEN_NAME_PATTERN.search(name)):
            return Role.GIVEN_NAME
    return Role.LASTING if _LASTING_PATTERN.search(name) else Role.NONE


@cache
def _get_given_name_keys() -> Array:
    return split_values(_GIVEN_NAMES.split()).keys


@np.errstate(invalid="ignore", divide="ignore")
def compute_positions(numbers: Floats, kind: Kind) -> Floats:
    """Return `numbers` on a scale whose differences are the distances of their `kind`."""
    if kind == Kind.DATE:
        years, months, days = _split_dates(numbers)
        return np.asarray(365.25 * years + 30.44 * months + days)
    return np.log(np.abs(numbers)) if kind == Kind.AMOUNT else numbers


def find_placeholders(cells: Cells, profile: ColumnProfile, field: int) -> Array:
    """Return the keys of the values of `field` that stand for no value, such as "no address"."""
    identity = profile.identity
    rows = np.flatnonzero(cells.is_filled[:, field] & cells.is_filled[:, identity])
    keys, values, counts = np.unique(
        cells.words.value_keys[rows, field], return_inverse=True, return_counts=True
    )
    if field == identity or len(keys) < _MIN_DISTINCT_VALUES:
        return keys[:0]

    reference_count = np.sort(counts)[-_REFERENCE_RANK]
    is_frequent = counts >= max(_MIN_PLACEHOLDER_COUNT, _MIN_PLACEHOLDER_RATIO * reference_count)
    rows, values = rows[is_frequent[values]], values[is_frequent[values]]
    combinations, sizes = np.unique(
        values << 32 | cells.words.value_keys[rows, identity], return_counts=True
    )
    agreeing_counts = np.bincount(combinations >> 32, sizes * (sizes - 1), len(keys))
    is_diverse = agreeing_counts < _MAX_PLACEHOLDER_AGREEMENT * counts * (counts - 1)
    return keys[is_frequent & is_diverse]

"""Normalizing cells to text, and joining them into records. This is part of the file format."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusedindex import parallel
from fusedindex.errors import LimitError
from fusedindex.io.arrow import from_cells
from fusedindex.io.cell_dictionary import CellDictionary, PartitionedColumn
from fusedindex.io.date_columns import DateCounts, choose_day_order, count_dates, replace_dates
from fusedindex.limits import MAX_RECORD_BYTES
from fusedindex.types import Array, Rows

_TEXT_TYPE = pa.large_string()
_FIELD_TERMINATOR = "\x1f"
_CHUNK_SIZE = 1 << 13  # cells that one job normalizes
_RECORDS_PER_JOIN = 1 << 15
_PLAIN_PATTERN = "^[0-9A-Za-z]+( [0-9A-Za-z]+)*$"  # text of which only the letter case changes
_NUMBER_PATTERN = r"^\s*(-?\d+\.\d*[1-9]|-?\d+)(?:\.?0*)\s*$"

# After `_fold_character`, every character outside ASCII is part of a word. One of -/.' between two
# such characters joins them, and any other mark separates words.
_WORD_CHARACTERS = r"0-9A-Za-z\x{80}-\x{10ffff}"
_SEPARATOR_PATTERN = rf"[^{_WORD_CHARACTERS}]{{2,}}|[^{_WORD_CHARACTERS}/.' -]"
_JOINER_PATTERN = r"[-/.']"

# The text is in lower case by then, so capitals stand for the marks that stay in their word.
_ESCAPE_BY_MARK = {".": "D", "/": "S", "-": "M", "+": "P", "#": "H"}
_ESCAPE_TABLE = str.maketrans(_ESCAPE_BY_MARK)
# This selects the cells that `_escape_marks` may change.
_SIGNIFICANT_MARK_PATTERN = r"\.\d|\d[,/]\d|[^ ][+#]|(^|\D)\d-\d\d?($|[^\d-]|-\D|-$)"
_DIGIT_GROUPS = re.compile(r"\d++(?:[-/.,]\d++)++")
_MISSING_ZERO = re.compile(r"(?<![^ (])(?=\.\d)")
_SUFFIX_MARKS = re.compile(r"(?<=\w)\+\++|(?<=\w)\+(?!\w)|(?<=\b[a-z])#(?!\d)")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_DECIMAL = re.compile(r"(\d+)(?:\.|,(?=\d\d?$))(\d+)")
_DECIMAL_RANGE = re.compile(r"\d+\.\d+[-/,]\d+\.\d+")
_SHORT_RANGE = re.compile(r"\d-\d\d?")  # without its hyphen, it would be a common number
_WORD_END = re.compile(r"\w[-/.']?$")
_LOCAL_PHONE_NUMBER = re.compile(r"(?<=\d{3}[) ])( ?\d{3})\.(?=\d{4}\b)")
_MIN_IDENTIFIER_DIGITS = 7  # as in a local phone number

# These are replaced before their compatibility decomposition, which would change their role.
_REPLACEMENTS = {
    **dict.fromkeys("\u00b4\u02b9\u02bb\u02bc\u2018\u2019\u2032\u05f3", "'"),
    **dict.fromkeys("\u2014\u2015\u2120\u2122", " "),  # long dashes, service and trade marks
    "\u0640": "",  # the Arabic tatweel, which only stretches a word
    "\u2044": "/",
    "\u2212": "-",
    "\u266f": "#",
}
# Canonical combining classes of marks that spell another letter: the nukta, the voicing of kana,
# the virama, and the vowels and tones of Telugu, Thai, Lao and Tibetan.
_SPELLING_CLASSES = frozenset([7, 8, 9, *range(84, 133)])


def normalize_column(values: Array, day_first: bool | None = None) -> pa.Array:
    """Return each of `values` as lower-case words between spaces: "PS-LX350H" is " pslx350h ".

    A number keeps its point and sign, and a date becomes a number such as 20240131. Marks that
    change a word's meaning stay in it: " 2.5 mg ", " 1/2 inch ", " c++ ".

    day_first: the order of day and month in a column of dates as text, or None to infer it.
    """
    [part] = normalize_partitions(
        PartitionedColumn.from_cells(values).with_cache(), day_first
    ).parts
    return part.take_text()


def normalize_partitions(
    column: PartitionedColumn, day_first: bool | None, date_counts: DateCounts | None = None
) -> PartitionedColumn:
    """Return `column` with the text of `normalize_column`. Each row keeps its index of an entry.

    date_counts: those of `column`, if they are known.
    """
    date_counts = count_dates(column) if date_counts is None else date_counts
    day_order = choose_day_order(date_counts, day_first)
    return column.transform_parts(partial(_normalize_part, day_order, column.executor.thread_count))


def _normalize_part(day_order: bool | None, threads: int, part: CellDictionary) -> CellDictionary:
    """Return the normalized `part`. `day_order` is None unless its text is to be read as dates."""
    if part.is_text and day_order is None:
        text = pc.fill_null(part.entries, _to_scalar(""))
    else:
        cells = part.list_entries() if day_order is None else replace_dates(part, day_order)
        text = from_cells(list(map(_format_cell, cells))).cast(_TEXT_TYPE)
    chunks = [text[start : start + _CHUNK_SIZE] for start in range(0, len(text), _CHUNK_SIZE)]
    normalized = parallel.run_jobs(_normalize_text, chunks, threads)
    return part.with_entries(pa.chunked_array(normalized, _TEXT_TYPE).combine_chunks())


def _normalize_text(text: pa.Array) -> pa.Array:
    has_marks = pc.invert(pc.match_substring_regex(text, _PLAIN_PATTERN))
    words = _add_spaces(pc.ascii_lower(text))
    if not pc.any(has_marks).as_py():
        return words
    return pc.replace_with_mask(words, has_marks, _normalize_marked_text(text.filter(has_marks)))


def _normalize_marked_text(text: pa.Array) -> pa.Array:
    text = _map_selected(fold_text, text, pc.invert(pc.string_is_ascii(text)))
    is_number = pc.match_substring_regex(text, _NUMBER_PATTERN)
    if not pc.any(is_number).as_py():
        return _split_words(text)
    numbers = pc.replace_substring_regex(text, _NUMBER_PATTERN, r" \1 ")
    return pc.if_else(is_number, numbers, _split_words(pc.if_else(is_number, _to_scalar(""), text)))


def join_parts(
    parts: Mapping[str, CellDictionary], fields: Sequence[Sequence[str]], first_row: int
) -> tuple[Array, Rows]:
    """As `join_fields`, for one partition of the results of `normalize_partitions`."""
    record_count = len(next(iter(parts.values())))
    texts, offsets = [], np.zeros(record_count + 1, np.int64)
    for start in range(0, record_count, _RECORDS_PER_JOIN):
        rows = slice(start, start + _RECORDS_PER_JOIN)
        columns = {name: parts[name].take_text(rows) for names in fields for name in names}
        text, chunk_offsets = join_fields(columns, fields, first_row + start)
        texts.append(text.copy())  # so that Arrow reuses its buffer for the next chunk
        offsets[1:][rows] = offsets[start] + chunk_offsets[1:]
    return np.concatenate(texts), offsets


def join_fields(
    columns: Mapping[str, pa.Array], fields: Sequence[Sequence[str]], first_row: int = 0
) -> tuple[Array, Rows]:
    """Return the uint8 text of all records, and its (record_count + 1,) int64 offsets.

    columns: results of `normalize_column`, by name.
    fields: the names of the columns of each field.
    first_row: the row of the first record in its table, for an error message.
    """

    def join_columns(names: Sequence[str]) -> pa.Array | pa.Scalar:
        if len(names) < 2:
            return columns[names[0]] if names else _to_scalar(" ")
        concatenated = _concatenate_cells([columns[name] for name in names], "")
        return pc.replace_substring_regex(concatenated, " +", " ")

    records = _concatenate_cells([*map(join_columns, fields), _to_scalar("")], _FIELD_TERMINATOR)
    if isinstance(records, pa.ChunkedArray):
        records = records.combine_chunks()
    _, offset_buffer, text_buffer = records.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(records) + 1)
    byte_counts = np.diff(offsets)
    if byte_counts.max(initial=0) > MAX_RECORD_BYTES:
        row = (byte_counts > MAX_RECORD_BYTES).argmax()
        raise LimitError(
            f"record {first_row + row:,} has {byte_counts[row]:,} bytes of text, "
            f"but the limit is {MAX_RECORD_BYTES:,}"
        )
    return np.frombuffer(text_buffer or b"", np.uint8, offsets[-1]), offsets


def _format_cell(cell: object) -> str:
    """Return `cell` as text. A float has no exponent, so it equals the same integer."""
    if isinstance(cell, list):
        return " ".join(map(_format_cell, cell))
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, date):
        return _format_date(cell)
    text = str(cell)
    return np.format_float_positional(cell) if isinstance(cell, float) and "e" in text else text


def _format_date(value: date) -> str:
    """Return `value` as YYYYMMDD.hhmm, in UTC if it has a time zone."""
    parts = value.utctimetuple() if isinstance(value, datetime) else value.timetuple()
    return "{:04}{:02}{:02}.{:02}{:02}".format(*parts[:5])


def _map_selected(convert: Callable[[str], str], text: pa.Array, is_selected: pa.Array) -> pa.Array:
    """Return `text` with `convert` applied where `is_selected`, once for each distinct cell."""
    if not pc.any(is_selected).as_py():
        return text
    encoded = text.filter(is_selected).dictionary_encode()
    converted = from_cells(list(map(convert, encoded.dictionary.to_pylist())))
    return pc.replace_with_mask(text, is_selected, converted.take(encoded.indices))


def fold_text(text: str) -> str:
    """Return `text` without case or accents. Letters of scripts other than Latin stay."""
    return unicodedata.normalize("NFD", "".join(map(_fold_character, text)))


@cache
def _fold_character(character: str) -> str:
    """Return `character` as ASCII, as the letters and marks of another script, or as nothing."""
    if character.isascii():
        return character
    if character in _REPLACEMENTS:
        return _REPLACEMENTS[character]
    decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    if decomposed != character:
        is_fraction = "\u2044" in decomposed  # it must not join the digit before it
        return " " * is_fraction + "".join(map(_fold_character, decomposed))

    category, name = unicodedata.category(character), unicodedata.name(character, "")
    combining_class = unicodedata.combining(character)
    is_accent = combining_class and combining_class not in _SPELLING_CLASSES
    if is_accent or category == "Cf" or "VARIATION SELECTOR" in name:
        return ""
    if category == "Nd":
        return str(unicodedata.decimal(character))
    if category == "Pd":
        return "-"
    if category[0] not in "LMN":
        return " "
    if name.startswith("LATIN"):
        from anyascii import anyascii  # few tables have such a letter as ø, ł or æ

        return "".join(filter(str.isalnum, anyascii(character).lower())) or character
    return character


def _split_words(text: pa.Array) -> pa.Array:
    """Return the folded `text` as lower-case words between single spaces."""
    words = pc.ascii_lower(text)
    has_marks = pc.match_substring_regex(words, _SIGNIFICANT_MARK_PATTERN)
    words = _map_selected(_escape_marks, words, has_marks)
    words = _add_spaces(words)
    words = pc.replace_substring_regex(words, _SEPARATOR_PATTERN, " ")
    words = pc.replace_substring_regex(words, _JOINER_PATTERN, "")
    if pc.any(has_marks).as_py():
        for mark, escape in _ESCAPE_BY_MARK.items():
            words = pc.replace_substring(words, escape, mark)
    return words


def _escape_marks(text: str) -> str:
    """Return the lower-case `text` with the marks that must stay in their words escaped."""
    text = _LOCAL_PHONE_NUMBER.sub(r"\1", _MISSING_ZERO.sub("0", text))
    text = _DIGIT_GROUPS.sub(_escape_digit_groups, text)
    return _SUFFIX_MARKS.sub(lambda match: match[0].translate(_ESCAPE_TABLE), text)


def _escape_digit_groups(match: re.Match[str]) -> str:
    """Return a `match` of `_DIGIT_GROUPS` with its decimal points and fraction bars escaped.

    The marks of a phone number, a date or a model number are left to be deleted.
    """
    groups = match[0].replace(",", "") if _THOUSANDS.fullmatch(match[0]) else match[0]
    if decimal := _DECIMAL.fullmatch(groups):
        return f"{decimal[1]}.{decimal[2]}".rstrip("0").rstrip(".").translate(_ESCAPE_TABLE)
    digit_count = sum(map(str.isdecimal, groups))
    if digit_count >= _MIN_IDENTIFIER_DIGITS and not _DECIMAL_RANGE.fullmatch(groups):
        return groups
    is_within_word = _WORD_END.search(match.string, max(match.start() - 2, 0), match.start())
    if is_within_word and "." not in groups:
        return groups
    if "." in groups or "/" in groups:  # a hyphen is then between numbers, as in 1-1/2
        return groups.replace("-", " ").translate(_ESCAPE_TABLE)
    return groups.translate(_ESCAPE_TABLE) if _SHORT_RANGE.fullmatch(groups) else groups


def _add_spaces(text: pa.Array) -> pa.Array:
    return _concatenate_cells([_to_scalar(" "), text, _to_scalar(" ")], "")


@cache
def _to_scalar(text: str) -> pa.Scalar:
    return from_cells([text])[0]


def _concatenate_cells(columns: Sequence[pa.Array | pa.Scalar], separator: str) -> pa.Array:
    return pc.binary_join_element_wise(*columns, _to_scalar(separator))

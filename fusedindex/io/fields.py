"""Inferring a column's kind from its first cells, and decoding it as cells, numbers or vectors."""

import ast
import base64
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from fusedindex.conversion import to_object_array
from fusedindex.io import arrow, options
from fusedindex.io.arrow import ArrowColumn
from fusedindex.io.parsing import (
    BOOLEANS,
    MISSING_MARKERS,
    is_amount,
    is_datetime,
    is_mostly_numeric,
    is_number,
    parse_datetime,
    parse_list,
    split_vector,
    unescape_formula,
)
from fusedindex.types import Array

# `opaque` may be a vector, but cannot be decoded as one. `other` is dates, tags or bytes.
type FieldKind = Literal["number", "vector", "opaque", "tokens", "text", "other"]

_HEX = re.compile(r"(?:0x|\\x)?([0-9a-fA-F]++)")
_HEX_CODE = re.compile(r"(0x)?([0-9a-fA-F]{2}){4,}")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{20,}+={0,2}")
_OPENING_BRACKET = re.compile(r"[\w.]*\(?[\[{<]|\(.*[,\s]")
_MATRIX_ROW_BOUNDARY = re.compile(r"\]\s*,?\s*\[")
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*([eE]-?\d+)?")
_BYTES_OR_NUMBER_LIST = re.compile(r"""b['"]|\[\s*-?\d""")

_MISSING_VECTOR_MARKERS = MISSING_MARKERS | {"[]"}
_MAX_MARKER_LENGTH = max(map(len, _MISSING_VECTOR_MARKERS))

_MIN_NUMBER_LIKE_SHARE = 0.25  # of the cells of a text column that may be meant as numbers
_MAX_CLASS_WORD_COUNT = 1.5  # mean per cell
_MIN_PROSE_WORD_COUNT = 2  # mean per cell
_MIN_PROSE_LENGTH = 40  # mean characters per cell

_INSPECTED_CHARACTERS = 400  # of a cell that may be a vector
_INSPECTED_VALUES = 16
_INSPECTED_VECTORS = 20
_MIN_UNBRACKETED_FLOATS = 3
_MIN_UNBRACKETED_INTEGERS = 8
_MIN_BIT_STRING_LENGTH = 32

_MIN_BLOB_BYTES = 8
_MIN_HEX_BLOB_DIGITS = 40
_MAX_CHECKSUM_BYTES = 32
_FLOAT32_BYTES = 4
_MIN_FLOAT32_EXPONENT = 81  # biased: magnitudes from about 1e-14
_MAX_FLOAT32_EXPONENT = 149  # to about 1e7
_MIN_FLOAT16_EVIDENCE = 32  # 32-bit words
_FLOAT16_MAGNITUDE_LIMIT = 0x6000  # the bits of 512.0


@dataclass(frozen=True, eq=False)
class Field:
    """A table's column, described by its first cells."""

    position: int
    name: str
    head: ArrowColumn  # the first cells
    is_untyped: bool  # whether text may represent numbers
    is_stored: bool  # False if it comes from a directory name or from the file's metadata
    load_error: str | None = None  # why the column has no Arrow form, so that `head` is nulls

    @cached_property
    def error(self) -> str | None:
        """Why the first cells cannot be read. It is raised only if the column is used."""
        if self.load_error is not None or arrow.is_number(self.head.type):
            return self.load_error
        try:
            decode_cells(self.head, is_untyped=False)
        except arrow.CONVERSION_ERRORS as error:
            return str(error)
        return None

    @cached_property
    def kind(self) -> FieldKind:
        if not self.is_stored or self.error is not None or pa.types.is_duration(self.head.type):
            return "other"
        return _infer_kind(self.name, arrow.unwrap_column(self.head), self.is_untyped)

    @cached_property
    def sample(self) -> list[str]:
        """The first cells as text, with "" for a missing or unreadable one."""
        if self.error is not None:
            return [""] * len(self.head)
        cells = decode_cells(self.head, self.is_untyped).tolist()
        return ["" if cell is None else str(cell) for cell in cells]

    @property
    def is_multivalued(self) -> bool:
        """Whether each cell holds many values, so that the column is costly to load."""
        return self.kind in ("vector", "opaque", "tokens")

    @property
    def has_duplicates(self) -> bool:
        return len(set(self.sample)) < len(self.sample)

    @property
    def mean_word_count(self) -> float:
        return sum(len(cell.split()) for cell in self.sample) / len(self.sample)

    @property
    def has_fractions(self) -> bool:
        return any(map(_FRACTION.fullmatch, self.sample))

    @property
    def has_malformed_numbers(self) -> bool:
        """Whether the text may be meant as numbers: `(1.5)`, `$3`, or only missing values."""
        cells = [cell for cell in self.sample if cell.lower() not in MISSING_MARKERS]
        count = sum(not any(map(str.isalpha, cell)) or is_number(cell) for cell in cells)
        return count >= _MIN_NUMBER_LIKE_SHARE * len(cells)

    @property
    def is_hexadecimal(self) -> bool:
        """Whether the cells are hexadecimal codes of one length."""
        return (
            all(map(_HEX_CODE.fullmatch, self.sample))
            and len(set(map(len, self.sample))) == 1
            and not "".join(self.sample).isdecimal()
        )

    @property
    def is_categorical(self) -> bool:
        """Whether the cells look like class names: short, repeated and never missing."""
        if self.kind != "text" or "." in self.name:
            return False
        return (
            self.has_duplicates
            and all(self.sample)
            and self.mean_word_count < _MAX_CLASS_WORD_COUNT
        )

    def is_content(self, allow_short_text: bool) -> bool:
        """Return whether the cells are raw content: prose, bytes or lists of numbers.

        With `allow_short_text`, varied text of any length counts as prose.
        """
        if self.kind in ("tokens", "other"):
            return any(map(_BYTES_OR_NUMBER_LIST.match, self.sample))
        if self.kind != "text" or options.is_identifier_name(self.name):
            return False
        is_varied = 2 * len(set(self.sample)) > max(len(self.sample), 2)
        is_long = sum(map(len, self.sample)) > _MIN_PROSE_LENGTH * len(self.sample)
        return is_varied and (
            allow_short_text or is_long or self.mean_word_count >= _MIN_PROSE_WORD_COUNT
        )


def _infer_kind(name: str, column: pa.Array, is_untyped: bool) -> FieldKind:
    if arrow.is_number(column.type):
        return "number"
    cells = [cell for cell in arrow.to_cells(column).tolist() if not _is_missing_vector(cell)]
    texts = [cell for cell in cells if isinstance(cell, str)]
    if is_untyped and texts and (is_mostly_numeric(texts) or _has_only_booleans(texts)):
        is_bits = all(len(text) >= _MIN_BIT_STRING_LENGTH and text.isdecimal() for text in texts)
        return "opaque" if is_bits and not options.is_identifier_name(name) else "number"
    if not cells and _is_number_list_type(column.type):
        return "vector"
    if 2 * sum(map(_is_number_list, cells)) > len(cells):
        return _infer_list_kind(name, cells)
    if blob_kind := _infer_blob_kind(name, cells):
        return blob_kind
    if options.is_vector_name(name):
        return "opaque"
    if len(texts) < len(cells):
        return "other"
    has_plain_text = any(parse_list(text) is None and not is_datetime(text) for text in texts)
    return "text" if has_plain_text or not cells else "other"


def _has_only_booleans(texts: list[str]) -> bool:
    return all(text.lower() in BOOLEANS for text in texts)


def _is_number_list_type(data_type: pa.DataType) -> bool:
    return arrow.is_list(data_type) and arrow.is_number(data_type.value_type)


def _is_missing_vector(cell: object) -> bool:
    if isinstance(cell, str):
        return len(cell) <= _MAX_MARKER_LENGTH and cell.strip().lower() in _MISSING_VECTOR_MARKERS
    return cell is None or cell == []


def _is_number_list(cell: object) -> bool:
    """Return whether `cell` is a list of numbers, or one printed as text, dense or sparse."""
    if not isinstance(cell, str | list):
        return False
    text = cell[:_INSPECTED_CHARACTERS] if isinstance(cell, str) else str(cell[:_INSPECTED_VALUES])
    tokens = split_vector(text)[:_INSPECTED_VALUES]
    number_count = sum(
        is_number(token.partition(":")[0]) or token.lower() in BOOLEANS for token in tokens
    )
    if 2 * number_count <= len(tokens):
        return False
    if _OPENING_BRACKET.match(text):
        return True
    # Without brackets, a few integers may be a telephone number or an amount.
    min_count = _MIN_UNBRACKETED_FLOATS if "." in text else _MIN_UNBRACKETED_INTEGERS
    if len(tokens) < min_count or not all(map(is_number, tokens[:-1])):
        return False
    return not (is_amount(text) or parse_datetime(text))


def _infer_list_kind(name: str, cells: list[Any]) -> FieldKind:
    """Return the kind of the column `name`, most of whose `cells` are lists of numbers."""
    sample = cells[:_INSPECTED_VECTORS]
    vectors = [vector for vector in map(_parse_vector, sample) if vector is not None]
    if 2 * len(vectors) <= len(sample):
        return "opaque"
    if any((vector != np.round(vector)).any() for vector in vectors) or options.is_vector_name(
        name
    ):
        return "vector"
    if options.is_token_name(name):
        return "tokens"
    is_ragged = len(set(map(len, vectors))) > 1
    return "other" if is_ragged and "." not in str(cells[0]) else "vector"


def _infer_blob_kind(name: str, cells: list[Any]) -> FieldKind | None:
    """Return the kind of the column `name` if its `cells` are blobs that may be vectors."""
    blobs = list(map(_decode_blob, cells))
    sizes = set(map(len, blobs))
    if len(sizes) != 1 or options.fold_name(name) in options.ID_NAMES + options.CODE_NAMES:
        return None
    (size,) = sizes
    if size % _FLOAT32_BYTES == 0 and _is_float32_data(b"".join(blobs)):
        return "vector"
    return "opaque" if size > _MAX_CHECKSUM_BYTES and not options.is_identifier_name(name) else None


def _decode_blob(cell: object) -> bytes:
    """Return the bytes of `cell`: raw, hexadecimal, base64 or a Python literal. Otherwise b""."""
    if isinstance(cell, str):
        if (match := _HEX.fullmatch(cell)) and len(match[1]) % 2 == 0:
            return bytes.fromhex(match[1]) if len(match[1]) >= _MIN_HEX_BLOB_DIGITS else b""
        if len(cell) % 4 == 0 and _BASE64.fullmatch(cell):
            return base64.b64decode(cell)
        if cell.startswith(("b'", 'b"')):
            with suppress(ValueError, SyntaxError):
                cell = ast.literal_eval(cell)
    return cell if isinstance(cell, bytes) and len(cell) >= _MIN_BLOB_BYTES else b""


def _is_float32_data(data: bytes) -> bool:
    """Return whether `data` is little-endian float32.

    Read as float32, other types have extreme exponents. The exception is float16, which is
    recognized by the low half of each word being a float16 of moderate magnitude.
    """
    words = np.frombuffer(data, "<u4", len(data) // _FLOAT32_BYTES)
    low_halves = words & 0x7FFF
    has_evidence = len(words) >= _MIN_FLOAT16_EVIDENCE and low_halves.any()
    if has_evidence and low_halves.max() < _FLOAT16_MAGNITUDE_LIMIT:
        return False
    nonzero_words = words[words << 1 > 0]  # the shift drops the sign bit
    exponents = nonzero_words >> 23 & 0xFF
    is_moderate = (exponents >= _MIN_FLOAT32_EXPONENT) & (exponents <= _MAX_FLOAT32_EXPONENT)
    return len(exponents) > 0 and bool(is_moderate.all())


def _parse_vector(cell: object) -> Array | None:
    """Return the 1-D vector in `cell`: empty if it is missing, and None if it is invalid."""
    if _is_missing_vector(cell):
        return np.empty(0)
    with suppress(ValueError, TypeError, OverflowError):
        if blob := _decode_blob(cell):
            return np.frombuffer(blob, "<f4")
        if isinstance(cell, str):
            # The substring test spares most cells the slower search.
            if "]" in cell.rstrip("]) ") and _MATRIX_ROW_BOUNDARY.search(cell):
                return None
            cell = split_vector(cell)
        vector = np.array(cell, np.float64)
        return vector.ravel() if vector.squeeze().ndim < 2 else None
    return None


def explain_invalid_vector(cell: object) -> str:
    """Return why `cell` cannot be decoded as a vector, as the predicate of a sentence."""
    if "..." in str(cell) and _OPENING_BRACKET.match(str(cell)):
        return "was cut short with '...' when it was printed: save it as Parquet, or as lists"
    return "is no list of numbers, and no float32 bytes: save it as one list of numbers per item"


def decode_cells(column: ArrowColumn, is_untyped: bool) -> Array:
    """Convert `column` to a 1-D array of cells. Durations become text, such as `0:03:00`.

    If `is_untyped`, text loses its surrounding whitespace and its formula escape.
    """
    if pa.types.is_duration(column.type):
        durations = column.cast(pa.duration("us"), safe=column.type.unit != "ns").to_pylist()
        return to_object_array(
            [None if duration is None else str(duration) for duration in durations]
        )
    cells = arrow.to_cells(column)
    if not is_untyped or cells.dtype != object:
        return cells
    # Equal cells are decoded once, and then share one object.
    values = cells.tolist()
    texts = {value for value in values if type(value) is str}
    decoded = {text: unescape_formula(text.strip()) for text in texts}
    return to_object_array([decoded[value] if type(value) is str else value for value in values])


def decode_vectors(column: ArrowColumn, dtype: DTypeLike = np.float64) -> tuple[Array, Array]:
    """Return the length of each vector in `column`, and their concatenated values as `dtype`.

    The length is 0 for a missing vector, and -1 for an invalid one.
    """
    column = arrow.unwrap_column(column)
    if _is_number_list_type(column.type):
        lengths = arrow.to_vector(column.value_lengths())
        values = arrow.to_vector(column.flatten(), dtype)
        return np.nan_to_num(lengths).astype(int), values
    vectors = [_parse_vector(cell.as_py()) for cell in column]
    lengths = np.array([-1 if vector is None else len(vector) for vector in vectors])
    valid_vectors = [vector for vector in vectors if vector is not None]
    return lengths, np.concatenate([[], *valid_vectors], dtype=dtype)


def decode_numbers(batch: pa.Table, decimal: str | None, dtype: DTypeLike) -> Array:
    """Convert `batch` to a (row_count, column_count) `dtype` array, with NaN for invalid cells.

    `decimal` is the decimal mark of its text columns.
    """
    if not all(map(arrow.is_number, set(batch.schema.types))):
        columns = [_cast_to_numbers(column, decimal) for column in batch.columns]
        batch = pa.table(columns, batch.schema.names)
    return arrow.to_matrix(batch, dtype)


def _cast_to_numbers(column: ArrowColumn, decimal: str | None) -> pa.Array:
    column = arrow.unwrap_column(column)
    if arrow.is_number(column.type):
        return column
    if decimal != ",":
        with suppress(pa.ArrowException):
            return column.cast(pa.float64())
    # The marks are swapped, so that a point among decimal commas is invalid.
    swap_marks = str.maketrans(",.", ".,") if decimal == "," else {}
    values = (_parse_float(str(cell).translate(swap_marks)) for cell in column.to_pylist())
    return arrow.from_numbers(np.fromiter(values, np.float64, len(column)))


def _parse_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return BOOLEANS.get(text.strip().lower(), np.nan)

"""Normalizing stored records again from their metadata, after the rules of normalization changed.

Otherwise "2.5 mg" in a new record would not equal the "25 mg" that an earlier release stored.
"""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from fusedindex.io.arrow import from_cells
from fusedindex.records.normalization import join_fields, normalize_column
from fusedindex.records.text import RecordText, assign_columns
from fusedindex.records.tokenizer import END_OF_FIELD
from fusedindex.types import Array

# In lower-case, decomposed text, the earlier rules changed only marks and fractions of zeros.
_UNSTABLE_PATTERN = r"\.0+\b|[^\pL\pN]"


def renormalize_records(records: RecordText, metadata: Mapping[str, Array]) -> RecordText:
    """Return `records` with each field normalized from `metadata`, if it came from those values.

    metadata: object arrays with one value for each record. A caller may have stored other values
        than the compared ones, or none: such a field keeps its text.
    """
    buffers = [None, pa.py_buffer(records.offsets), pa.py_buffer(records.text)]
    stored = pa.Array.from_buffers(pa.large_string(), len(records), buffers)
    stored_fields = pc.split_pattern(stored, chr(END_OF_FIELD))
    fields = {}
    for index, names in enumerate(assign_columns(list(metadata), records.description)):
        text = pc.list_element(stored_fields, index)
        if names:
            text = _renormalize_field(text, [metadata[name] for name in names])
        fields[str(index)] = text
    return RecordText(*join_fields(fields, [[key] for key in fields]), records.description)


def _renormalize_field(stored: pa.Array, columns: list[Array]) -> pa.Array:
    """Return the normalized `columns` where they have the characters of `stored`, or else that."""
    normalized = list(map(normalize_column, columns))
    sources = _concatenate_columns(list(map(_get_source_text, columns, normalized, strict=True)))
    folded_sources = pc.utf8_lower(pc.utf8_normalize(sources, "NFKD"))
    expected, actual = (
        pc.replace_substring_regex(text, _UNSTABLE_PATTERN, "") for text in (stored, folded_sources)
    )
    words = pc.replace_substring_regex(_concatenate_columns(normalized), " +", " ")
    return pc.if_else(pc.equal(actual, expected), words, stored)


def _get_source_text(values: Array, normalized: pa.Array) -> pa.Array:
    """Return `values` if they are text, or else `normalized`, whose rules are the same for them."""
    cells = ["" if cell is None else cell for cell in values.tolist()]
    return from_cells(cells) if set(map(type, cells)) == {str} else normalized


def _concatenate_columns(columns: list[pa.Array]) -> pa.Array:
    return pc.binary_join_element_wise(*columns, from_cells([" "])[0])

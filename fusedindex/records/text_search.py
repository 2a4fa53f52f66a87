"""How the text of records is indexed and queried by its words. See `extraction`."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, override

import numpy as np

from fusedindex.encoding.model import Model
from fusedindex.encoding.stored_features import StoredFeature
from fusedindex.errors import InputError, LimitError
from fusedindex.items.text import TextExtractor
from fusedindex.lexical.postings import END_OF_FIELD
from fusedindex.lexical.query import TextQuery
from fusedindex.limits import MAX_RECORD_BYTES
from fusedindex.records.scorer import get_record_scorer
from fusedindex.records.text import RECORD_FEATURE, RecordText, read_free_text
from fusedindex.types import Array

_MAX_CACHED_QUERIES = 256  # between their conversion and their scoring
_MAX_CACHED_TOKENS = 1 << 14
_MIN_PART_LENGTH = 2
_JOINERS = re.compile("[-/.']")
_COMPOUND_SEPARATORS = re.compile("[-/]")
# A token that normalization only strips of marks: it has no decimal, fraction, range or date.
_PLAIN_TOKEN = re.compile(
    r"""[("']*([0-9a-z\x80-\U0010ffff]*|[a-z]+(?:[-/.'][a-z]+)*(?:-[a-z]*\d[0-9a-z]*)?)"""
    r"""[.,;:!?)"']*"""
)


class RecordTextExtractor(TextExtractor):
    feature = RECORD_FEATURE

    @property
    @override
    def field_count(self) -> int:
        return len(self.description["fields"])

    @override
    def validate_model(self, model: Model) -> None:
        get_record_scorer(model)

    @override
    def iter_chunks(self, stored: StoredFeature) -> Iterator[Array]:
        stored.verify_checksums()
        records = RecordText.from_stored(stored, self.description)
        return (chunk.text for chunk in records.iter_chunks() if len(chunk))

    @override
    def convert_strings(self, strings: Sequence[str]) -> RecordText:
        """Return records that have each of `strings` in the main field."""
        empty_field = f" {END_OF_FIELD}"
        before = empty_field * self.description["main"]
        after = empty_field * (self.field_count - self.description["main"])
        texts = []
        for row, string in enumerate(strings):
            if len(string) > MAX_RECORD_BYTES:
                raise LimitError(
                    f"query {row:,} has {len(string):,} characters, "
                    f"but the limit is {MAX_RECORD_BYTES:,}"
                )
            texts.append((" ".join([before, *_parse_string(string).words]) + after).encode())
        text = np.frombuffer(b"".join(texts), np.uint8)
        offsets = np.array([0, *map(len, texts)], np.int64).cumsum()
        return RecordText(text, offsets, self.description, strings=np.array(strings, object))

    @override
    def is_free_text(self, values: Any) -> bool:
        return _require_records(values).strings is not None

    @override
    def read_bare_strings(self, values: Any) -> Sequence[str] | None:
        table = values.table if isinstance(values, RecordText) and len(values) == 1 else None
        if table is None or table.ids is not None or len(table.plain) > 1:
            return None
        strings = read_free_text(table, self.description)
        return None if strings is None else list(strings)

    @override
    def list_strings(self, values: Any) -> Sequence[str]:
        records = _require_records(values)
        if records.strings is not None:
            return list(records.strings)
        text, offsets = records.text.tobytes(), records.offsets.tolist()
        return [
            " ".join(text[start:stop].decode(errors="replace").split())
            for start, stop in pairwise(offsets)
        ]

    @override
    def parse_query(self, string: str) -> TextQuery:
        return _parse_string(string)


def _require_records(values: object) -> RecordText:
    if not isinstance(values, RecordText):
        raise InputError(f"feature {RECORD_FEATURE!r} must be text, or come from Records(table)")
    return values


@lru_cache(_MAX_CACHED_QUERIES)
def _parse_string(string: str) -> TextQuery:
    """Normalize each token as a cell, so that it may be a date or a number among other words."""
    words: list[str] = []
    parts: list[str] = []
    for token in string.encode(errors="replace").decode().split():
        if token.isascii() and token.isalnum():
            words.append(token.lower())
            continue
        token_words = _normalize_token(token)
        words += token_words
        pieces = _COMPOUND_SEPARATORS.split(token)
        if len(pieces) > 1 and any(map(str.isalpha, token)):
            piece_words = (word for piece in pieces for word in _normalize_token(piece))
            parts += [
                word
                for word in piece_words
                if len(word) >= _MIN_PART_LENGTH and word not in token_words
            ]
    return TextQuery(words, parts)


@lru_cache(_MAX_CACHED_TOKENS)
def _normalize_token(token: str) -> list[str]:
    """Return the words of `normalize_column`, which takes as long as a search, for one `token`."""
    from fusedindex.records.normalization import fold_text, normalize_column  # imports Arrow

    folded = token if token.isascii() else fold_text(token)
    if match := _PLAIN_TOKEN.fullmatch(folded.encode().lower().decode()):
        return _JOINERS.sub("", match[1]).split()
    return str(normalize_column(np.array([folded], object))[0].as_py()).split()

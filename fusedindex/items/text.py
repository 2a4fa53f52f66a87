"""The text of an index's items: its postings, and queries that are strings. See `extraction`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from fusedindex.encoding.model import Model
from fusedindex.encoding.stored_features import StoredFeature
from fusedindex.errors import InputError
from fusedindex.extraction import Description, ExtractedFeature, get_implementation
from fusedindex.items.segment import Segment
from fusedindex.items.snapshot import Snapshot
from fusedindex.lexical.postings import Postings, build_postings
from fusedindex.types import Array

if TYPE_CHECKING:
    from fusedindex.lexical.bm25 import Bm25
    from fusedindex.lexical.query import TextQuery

# Of segments that are not saved yet, or were saved without postings.
_postings_cache: WeakKeyDictionary[StoredFeature, Postings] = WeakKeyDictionary()


class TextExtractor(ABC):
    """The part of an application whose extracted `feature` is text."""

    feature: str

    def __init__(self, description: Description) -> None:
        self.description = description

    @property
    @abstractmethod
    def field_count(self) -> int: ...

    @abstractmethod
    def validate_model(self, model: Model) -> None:
        """Raise `CorruptIndexError` unless `model` is one of this application."""

    @abstractmethod
    def iter_chunks(self, stored: StoredFeature) -> Iterator[Array]:
        """Yield the `stored` text, as `build_postings` takes it."""

    @abstractmethod
    def convert_strings(self, strings: Sequence[str]) -> ExtractedFeature:
        """Return the feature of queries that are `strings`."""

    @abstractmethod
    def is_free_text(self, values: Any) -> bool:
        """Return whether the feature `values` came from strings, rather than from items."""

    @abstractmethod
    def read_bare_strings(self, values: Any) -> Sequence[str] | None:
        """Return a caller's raw `values` as strings, if they are one free text without an id."""

    @abstractmethod
    def list_strings(self, values: Any) -> Sequence[str]:
        """Return the text of each query in the feature `values`."""

    @abstractmethod
    def parse_query(self, string: str) -> TextQuery: ...

    def get_postings(self, segment: Segment) -> Postings:
        """Return the postings of `segment`, which has items. They are built at their first use."""
        stored = segment.stored_features[self.feature]
        postings = segment.postings or _postings_cache.get(stored)
        if postings is None:
            postings = build_postings(self.iter_chunks(stored), self.field_count)
            _postings_cache[stored] = postings
        return postings

    def get_bm25(self, snapshot: Snapshot) -> Bm25:
        def create_bm25() -> Bm25:
            from fusedindex.lexical.bm25 import Bm25

            postings = [self.get_postings(segment) for segment in snapshot.segments if len(segment)]
            return Bm25(postings, snapshot.live_mask)

        return snapshot.get_cached("bm25", create_bm25)


def get_text_extractor(description: Description | None) -> TextExtractor | None:
    """Return the text extractor of the application of `description`, if it has one."""
    if description is None:
        return None
    subclass = get_implementation(TextExtractor, description)  # type: ignore[type-abstract]
    return None if subclass is TextExtractor else subclass(description)


def add_postings(segment: Segment, description: Description | None) -> Segment:
    """Return `segment` with the postings to save with it, if its items have text."""
    extractor = get_text_extractor(description)
    if extractor is None or not len(segment):
        return segment
    return replace(segment, postings=extractor.get_postings(segment))


def convert_text_queries(snapshot: Snapshot, features: object) -> object:
    """Return a caller's queries with any strings, bare or named, as the feature of text."""
    extractor = get_text_extractor(snapshot.description)
    if (strings := _list_strings(features)) is not None:
        if extractor is None:
            raise InputError(
                f"the query {strings[0]!r:.80} is text, but the index holds no records: "
                "give it features"
            )
        return {extractor.feature: extractor.convert_strings(strings)}
    named_text = (
        features.get(extractor.feature) if extractor and isinstance(features, Mapping) else None
    )
    if (strings := _list_strings(named_text)) is not None:
        assert extractor is not None and isinstance(features, Mapping)
        return {**features, extractor.feature: extractor.convert_strings(strings)}
    return features


def find_single_text(extractor: TextExtractor, features: object) -> str | None:
    """Return the text of a caller's `features`, if they are one query that has nothing else."""
    if isinstance(features, str):
        return features
    if isinstance(features, Mapping):
        if len(features) != 1 or getattr(features, "ids", None) is not None:
            return None
        features = features.get(extractor.feature)
    strings = _list_strings(features) or extractor.read_bare_strings(features)
    return strings[0] if strings is not None and len(strings) == 1 else None


def _list_strings(value: Any) -> list[str] | None:
    """Return `value` as a list if it is a string, or a non-empty sequence or column of them."""
    if isinstance(value, str):
        return [value]
    if len(getattr(value, "shape", ())) == 1 and not isinstance(value.dtype, np.dtype):
        value = value.to_list() if hasattr(value, "to_list") else None  # a series
    elif len(getattr(value, "shape", ())) == 1 and value.dtype.kind in "OUT":
        value = value.tolist()
    if not isinstance(value, list | tuple) or not value or not isinstance(value[0], str):
        return None
    for row, string in enumerate(value):
        if not isinstance(string, str):
            raise InputError(f"query {row} is {string!r:.80}, but the first query is text")
    return list(value)

"""Finding the spans in which two texts differ."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby
from typing import NamedTuple

_TOKEN_PATTERN = re.compile(r"\w+|\S")
# Replaced words are compared by character only if they are this short and this similar.
_MAX_CHARACTER_COUNT = 100
_MIN_CHARACTER_SIMILARITY = 0.7


class Span(NamedTuple):
    text: str
    is_different: bool


def mark_differences(left: str, right: str) -> tuple[list[Span], list[Span]]:
    """Split `left` and `right` into spans. Letter case and spaces between words are ignored.

    Similar words differ in single characters, and others as wholes. If either text is blank, no
    span differs, since a missing value contradicts nothing.
    """
    left_mask, right_mask = [False] * len(left), [False] * len(right)
    if left.strip() and right.strip():
        for left_slice, right_slice in _iter_changed_words(left, right):
            masks = _compare_characters(left[left_slice], right[right_slice])
            left_mask[left_slice], right_mask[right_slice] = masks
    return _split_spans(left, left_mask), _split_spans(right, right_mask)


def _iter_changed_words(left: str, right: str) -> Iterator[tuple[slice, slice]]:
    """Yield the slices of `left` and of `right` of each run of tokens that do not align."""
    left_tokens, right_tokens = (list(_TOKEN_PATTERN.finditer(text)) for text in (left, right))
    matcher = SequenceMatcher(
        None,
        [token[0].casefold() for token in left_tokens],
        [token[0].casefold() for token in right_tokens],
    )
    for operation, left_start, left_stop, right_start, right_stop in matcher.get_opcodes():
        if operation != "equal":
            yield (
                _get_extent(left_tokens[left_start:left_stop]),
                _get_extent(right_tokens[right_start:right_stop]),
            )


def _get_extent(tokens: Sequence[re.Match[str]]) -> slice:
    return slice(tokens[0].start(), tokens[-1].end()) if tokens else slice(0, 0)


def _compare_characters(left: str, right: str) -> tuple[list[bool], list[bool]]:
    """Return which characters of `left` and of `right` differ: all, unless the two are similar."""
    left_mask, right_mask = [True] * len(left), [True] * len(right)
    if max(len(left), len(right)) <= _MAX_CHARACTER_COUNT:
        matcher = SequenceMatcher(None, [*map(str.casefold, left)], [*map(str.casefold, right)])
        if matcher.ratio() >= _MIN_CHARACTER_SIMILARITY:
            for left_start, right_start, size in matcher.get_matching_blocks():
                left_mask[left_start : left_start + size] = [False] * size
                right_mask[right_start : right_start + size] = [False] * size
    return left_mask, right_mask


def _split_spans(text: str, mask: list[bool]) -> list[Span]:
    runs = groupby(zip(text, mask, strict=True), key=lambda item: item[1])
    return [Span("".join(item[0] for item in run), is_different) for is_different, run in runs]

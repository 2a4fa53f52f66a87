"""A text query as weighted words, and the probes by which each is looked up."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from string import ascii_lowercase
from typing import NamedTuple

from fusedindex.lexical import variants
from fusedindex.lexical.postings import split_unspaced

PART_WEIGHT = 0.5  # of each part of a compound word

# BM25's k1. Repeating an identifier says little more.
SATURATION = 1.5
_IDENTIFIER_SATURATION = 1.0
_IDENTIFIER_WEIGHT = 4.0
_STOP_WORD_WEIGHT = 0.2
_MAX_WORDS_WITH_STOP_WORDS = 4  # a longer query drops them
_MIN_LENGTH_FOR_FIRST_TYPO = 7  # in a shorter word, another first letter makes another word
_MIN_COMPOUND_PART_LENGTH = 3
# A model or serial number: four characters with a letter and a digit, or five digits.
_IDENTIFIER = re.compile(r"(?=.*\d)(?=.*[^\W\d])\w{4,}|\d{5,}")
# Questions have these words, and documents lack many of them, so their IDF is too high.
_STOP_WORD_TEXT = (
    "a about an and any are as at be been but by can could did do does for from had has have how "
    "i if in into is it its may me must my no not of on or our shall should so some such than that "
    "the their them then there these they this those to was we were what when where which who whom "
    "why will with would you your"
)
_STOP_WORDS = frozenset(_STOP_WORD_TEXT.split())


class TextQuery(NamedTuple):
    """Normalized `words` in their order, and the `parts` of those that were written hyphenated."""

    words: Sequence[str]
    parts: Sequence[str] = ()

    @property
    def has_identifier(self) -> bool:
        return not "".join(self.words).isalpha() and any(map(_is_identifier, self.words))


type Probe = tuple[str, int, float]
"""A word, its mode of `variants`, and a factor on the weights of its variants."""


@dataclass(slots=True, eq=False)
class QueryWord:
    """A word whose `probes` together count as one term of BM25."""

    text: str
    weight: float
    saturation: float
    probes: list[Probe]


def list_query_words(query: TextQuery) -> tuple[list[QueryWord], list[QueryWord]]:
    """Return the words of `query` that select rows, and the stop words that only reorder them."""
    texts = query.words
    if not (joined := " ".join(texts)).isascii():
        texts = split_unspaced(joined).split()
    weights = dict.fromkeys(query.parts, PART_WEIGHT)
    for text in texts:
        weights[text] = weights.get(text, 0) + 1
    stop_words = _STOP_WORDS.intersection(weights)
    if len(stop_words) == len(weights):
        stop_words = frozenset()
    words = {
        text: create_word(text, weight)
        for text, weight in weights.items()
        if text not in stop_words
    }
    # The stored text may have two neighbouring words hyphenated, and so joined.
    for first, second in dict.fromkeys(pairwise(texts)):
        if first in words and second in words:
            probe = first + second, variants.EXACT, 1.0
            words[first].probes.append(probe)
            words[second].probes.append(probe)
    if not stop_words or len(texts) > _MAX_WORDS_WITH_STOP_WORDS:
        return list(words.values()), []
    optional_words = [create_word(text, _STOP_WORD_WEIGHT) for text in sorted(stop_words)]
    return list(words.values()), optional_words


def create_word(text: str, weight: float) -> QueryWord:
    if _is_identifier(text):
        probes = [(text, variants.EXTENDED, 1.0)]
        return QueryWord(text, weight * _IDENTIFIER_WEIGHT, _IDENTIFIER_SATURATION, probes)
    mode = variants.INFLECTED if _is_inflectable(text) else variants.EXACT
    return QueryWord(text, weight, SATURATION, [(text, mode, 1.0)])


def create_exact_word(text: str) -> QueryWord:
    return QueryWord(text, 1.0, SATURATION, [(text, variants.EXACT, 1.0)])


def create_misspelt_word(word: QueryWord) -> QueryWord:
    """Return `word`, which no row has, with the probes that allow for typing errors."""
    return QueryWord(word.text, word.weight, word.saturation, _list_typo_probes(word.text))


def _list_typo_probes(text: str) -> list[Probe]:
    if _is_identifier(text):
        return [(text, variants.PARTIAL, 1.0)]
    if not _is_inflectable(text):
        return []
    spellings = []
    if len(text) >= variants.MIN_LENGTH_FOR_TYPO:
        spellings.append(text[1] + text[0] + text[2:])
    if _MIN_LENGTH_FOR_FIRST_TYPO <= len(text) <= variants.MAX_WORD_LENGTH:
        letters = sorted({*ascii_lowercase, *text})
        spellings.append(text[1:])
        spellings += [letter + rest for letter in letters for rest in (text, text[1:])]
    probes = [
        (spelling, variants.EXACT, variants.TYPO_WEIGHT)
        for spelling in dict.fromkeys(spellings)
        if spelling[0] != text[0]
    ]
    return [(text, variants.MISSPELT, 1.0), *probes]


def list_splits(word: QueryWord) -> list[tuple[str, str]]:
    """Return the pairs of words that `word` may be, without the space between them."""
    text, min_length = word.text, _MIN_COMPOUND_PART_LENGTH
    if len(text) > variants.MAX_WORD_LENGTH or text.isdigit():
        return []
    return [(text[:cut], text[cut:]) for cut in range(min_length, len(text) - min_length + 1)]


def _is_identifier(text: str) -> bool:
    return not text.isalpha() and _IDENTIFIER.fullmatch(text) is not None


def _is_inflectable(text: str) -> bool:
    """Words of some scripts have marks, which `isalpha` rejects."""
    is_word = text.isalpha() or not (text.isascii() or any(map(str.isdigit, text)))
    return is_word and text not in _STOP_WORDS

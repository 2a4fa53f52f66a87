"""The stored form of records, and features of how much of their text a pair of them shares."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fusedindex.encoding.stored_features import StoredFeature, StoredRows
from fusedindex.errors import InputError
from fusedindex.extraction import Description
from fusedindex.records import tokenizer
from fusedindex.records.text import SKETCH_WIDTH, RecordText
from fusedindex.records.tokenizer import Vocabulary
from fusedindex.types import Array, Floats, Rows

# The comparison features of whole records. A saved model's coefficients are in this order.
RECORD_COMPARISONS: tuple[str, ...] = (
    "gram_cosine",
    "rare_gram_cosine",
    "serial_cosine",
    "serial_containment",
    "word_cosine",
    "word_containment",
    "shared_weight",
    "shared_rare_weight",
    "best_word",
    "best_serial",
    "is_identical",
    "blankness",
    "field_agreement",
    "worst_field",
    "shared_fields",
    "serial_conflict",
    "missing_serial",
    "differing_numbers",
    "number_distance",
    "missing_word_weight",
)
COMPARISONS_PER_FIELD = 15

_EPSILON = 1e-6
_MIN_COMPLETE_SHARE = 0.999  # which counts as 1, allowing for rounding
_MIN_RARE_IDF = 0.8
# These two are shares of the median record's weight.
_FULL_RECORD_WEIGHT = 0.6
_WEIGHT_FLOOR = 0.03
# How strongly a ratio with little weight behind it is shrunk towards the gram cosine.
_SERIAL_SMOOTHING = 0.02
_FIELD_SMOOTHING = 0.1
_FLAG_VALUE = np.float32(0.5)


@dataclass(frozen=True, eq=False)
class TextQuantizer:
    """Stores records losslessly, with one byte of their text in each cell, and compares them.

    token_keys: (n,) int64, the keys of the words that have a learned weight.
    token_weights: (n,) float32, the log-odds added if only one record of a pair has the word.
    """

    description: Description
    vocabulary: Vocabulary
    token_keys: Array
    token_weights: Floats
    width: int = SKETCH_WIDTH
    cell_bytes = 1

    @staticmethod
    def from_vocabulary(description: Description, vocabulary: Vocabulary) -> TextQuantizer:
        """Return a quantizer in which no word has a learned weight."""
        return TextQuantizer(
            description, vocabulary, np.zeros(1, np.int64), np.zeros(1, np.float32)
        )

    @property
    def comparison_feature_count(self) -> int:
        return len(RECORD_COMPARISONS) + COMPARISONS_PER_FIELD * self._field_count

    @property
    def _field_count(self) -> int:
        return len(self.description["fields"])

    @cached_property
    def _weight_by_key(self) -> Floats:
        table = np.zeros(tokenizer.KEY_COUNT if self.token_weights.any() else 1, np.float32)
        table[self.token_keys % len(table)] = self.token_weights
        return table

    def quantize_values(self, values: Any) -> StoredFeature:
        records = _require_record_text(values)
        return replace(records, text=records.text.copy()).to_stored()

    def create_missing_items(self, count: int) -> StoredFeature:
        raise InputError("an index of records needs the record of each item")

    def create_empty_text(self) -> RecordText:
        return RecordText(np.empty(0, np.uint8), np.zeros(1, np.int64), self.description)

    def replace_vocabulary(self, vocabulary: Vocabulary) -> TextQuantizer:
        """Return a quantizer with `vocabulary`, and weights only for the words that it lists."""
        is_listed = np.isin(self.token_keys, vocabulary.keys)
        keys, weights = self.token_keys[is_listed], self.token_weights[is_listed]
        return TextQuantizer(self.description, vocabulary, keys, weights, self.width)

    def dequantize_values(self, stored: StoredFeature) -> RecordText:
        return RecordText.from_stored(stored, self.description, self.vocabulary)

    def compare_candidates(self, values: Any, candidates: StoredRows, *_: Any) -> list[Floats]:
        """Compare each query in `values` with its equal share of `candidates`.

        Returns one (query_count, candidates_per_query) float32 array for each comparison feature.
        """
        queries = _require_record_text(values)
        query_rows = np.arange(len(queries)).repeat(len(candidates.rows) // len(queries))
        features = self._compare_records(
            (queries, query_rows), self.unpack_distinct(candidates.stored_feature, candidates.rows)
        )
        return list(features.reshape(len(features), len(queries), -1))

    def compare_pairs(self, stored: StoredFeature, pairs: Rows) -> Floats:
        """Return (feature_count, pair_count) float32 for `pairs`, (pair_count, 2) rows of `stored`.

        The order within a pair does not matter.
        """
        return self._compare_records(
            self.unpack_distinct(stored, pairs[:, 0]), self.unpack_distinct(stored, pairs[:, 1])
        )

    def unpack_distinct(self, stored: StoredFeature, rows: Rows) -> tuple[RecordText, Rows]:
        """Return the distinct records among `rows`, and the position of each row in them."""
        distinct_rows, positions = np.unique(rows, return_inverse=True)
        return self.dequantize_values(stored.take_rows(distinct_rows)), positions

    def _compare_records(self, *sides: tuple[RecordText, Rows]) -> Floats:
        """Return the features of pairs. Both `sides` hold records, and each pair's row in them."""
        tokenized = [(records.compute_tokens(), rows) for records, rows in sides]
        inputs = [(tokens.values, tokens.offsets, rows) for tokens, rows in tokenized]
        pair_count = len(sides[0][1])
        sums = np.zeros((2, pair_count, self._field_count, tokenizer.STATISTIC_COUNT), np.float32)
        field_table = tokenizer.create_field_table()
        for side, (tokens, _) in enumerate(tokenized):
            idf = self.vocabulary.get_idf(tokens)
            tokenizer.accumulate_overlap(
                0, inputs[1 - side], inputs[side], idf, self._weight_by_key, field_table, sums[side]
            )
        numbers = np.array([tokens.numbers[rows].T for tokens, rows in tokenized])
        return _compute_features(
            sums.transpose(3, 0, 2, 1).copy(), numbers, self.vocabulary.median_record_weight
        )


def _require_record_text(values: object) -> RecordText:
    if not isinstance(values, RecordText):
        raise InputError("the index holds records: give it Records(table)")
    return values


class _FieldOverlap:
    """The intermediate arrays that the record and field features share.

    sums: (STATISTIC_COUNT, 2, field_count, pair_count) float32, from `accumulate_overlap`.
    numbers: (2, field_count, pair_count) float64, NaN where a field is not a number.

    The axis of length 2 is the pair's two records. The other attributes are by field and pair.
    """

    def __init__(self, sums: Floats, numbers: Floats) -> None:
        self.sums = sums
        is_filled = sums[tokenizer.WORDS] > 0
        self.is_in_both = is_filled.all(axis=0)
        self.is_in_either = is_filled.any(axis=0)
        self.gram_shares = self.compute_field_shares(tokenizer.GRAMS_FOUND, tokenizer.GRAMS)
        self.word_shares = self.compute_field_shares(tokenizer.WORDS_FUZZY_FOUND, tokenizer.WORDS)
        # This keeps a long field from outweighing a short one.
        self._field_scales = 1 / np.sqrt(sums[tokenizer.GRAMS] + 1)

        self.differences = np.abs(numbers[0] - numbers[1])
        self.has_numbers = np.isfinite(self.differences)
        self.is_different = self.has_numbers & (self.differences > 0)
        relative_differences = self.differences / np.abs(numbers).sum(axis=0)
        self.number_distances = np.sqrt(np.where(self.is_different, relative_differences, 0))

    def compute_field_shares(self, part: int, whole: int) -> Floats:
        """Return the ratio of the statistics `part` and `whole`: (2, field_count, pair_count)."""
        return np.asarray(self.sums[part] / (self.sums[whole] + _EPSILON))

    def compute_record_shares(
        self, part: int, whole: int, default: Floats | int = 0, smoothing: float = _EPSILON
    ) -> Floats:
        """Return that ratio over all fields, (2, pair_count), shrunk towards `default`."""
        found = _sum_fields(self.sums[part] * self._field_scales)
        total = _sum_fields(self.sums[whole] * self._field_scales)
        return np.asarray((found + smoothing * default) / (total + smoothing))

    def compute_minimum(self, values: Floats) -> Floats:
        """Return the minimum of (2, field_count, pair_count) `values` over the filled sides."""
        return np.asarray(np.where(self.is_in_both, values.min(axis=0), values.max(axis=0)))


@np.errstate(all="ignore")
def _compute_features(sums: Floats, numbers: Floats, median_weight: float) -> Floats:
    """Return (feature_count, pair_count) float32, from the arguments of `_FieldOverlap`.

    The `RECORD_COMPARISONS` come first, then `COMPARISONS_PER_FIELD` blocks of one row per field.
    """
    overlap = _FieldOverlap(sums, numbers)
    by_name = _compute_record_features(overlap, median_weight)
    record_features = [by_name[name] for name in RECORD_COMPARISONS]
    return np.vstack([*record_features, *_compute_field_features(overlap)], dtype=np.float32)


def _compute_record_features(overlap: _FieldOverlap, median_weight: float) -> dict[str, Array]:
    """Return each of the `RECORD_COMPARISONS`, as (pair_count,)."""
    sums, compute_shares = overlap.sums, overlap.compute_record_shares
    gram_shares = compute_shares(tokenizer.DISTINCT_GRAMS_FOUND, tokenizer.DISTINCT_GRAMS)
    gram_cosine = _compute_cosine(gram_shares)
    rare_shares = compute_shares(tokenizer.RARE_GRAMS_FOUND, tokenizer.RARE_GRAMS)
    serial_shares = compute_shares(
        tokenizer.SERIAL_GRAMS_FOUND, tokenizer.SERIAL_GRAMS, gram_cosine, _SERIAL_SMOOTHING
    )
    word_cosine = _compute_cosine(compute_shares(tokenizer.WORDS_FOUND, tokenizer.WORDS))
    fuzzy_word_shares = compute_shares(tokenizer.WORDS_FUZZY_FOUND, tokenizer.WORDS)

    shared_weight = _sum_fields(sums[tokenizer.WORDS_FUZZY_FOUND]).min(axis=0)
    best_word = sums[tokenizer.BEST_WORD].max(axis=1).min(axis=0)
    best_serial = sums[tokenizer.BEST_SERIAL].max(axis=1).min(axis=0)
    missing_serials = sums[tokenizer.WORST_SERIAL].max(axis=1)

    # Nearly blank records of common words may be equal and still mean different things.
    record_weight = _sum_fields(sums[tokenizer.WORDS]).min(axis=0)
    fullness = np.minimum(record_weight / (_FULL_RECORD_WEIGHT * median_weight) + _WEIGHT_FLOOR, 1)
    blankness = -np.log(fullness) * (np.maximum(best_word, best_serial) < _MIN_RARE_IDF)

    agreements = np.maximum(overlap.gram_shares, overlap.word_shares).max(axis=0)
    field_weights = overlap.is_in_both * np.sqrt(np.minimum(sums[tokenizer.WORDS].min(axis=0), 1))
    total_agreement = _sum_fields(field_weights * agreements) + _FIELD_SMOOTHING * gram_cosine
    filled_field_count = np.maximum(overlap.is_in_either.sum(axis=0), 1)

    number_count = np.maximum(overlap.has_numbers.sum(axis=0), 1)
    has_equal_numbers = ~overlap.is_different.any(axis=0)
    return {
        "gram_cosine": gram_cosine,
        "rare_gram_cosine": _compute_cosine(rare_shares),
        "serial_cosine": _compute_cosine(serial_shares),
        "serial_containment": serial_shares.max(axis=0),
        "word_cosine": word_cosine,
        "word_containment": fuzzy_word_shares.max(axis=0),
        "shared_weight": np.log(np.minimum(shared_weight / median_weight + _WEIGHT_FLOOR, 1)),
        "shared_rare_weight": np.log1p(_sum_fields(sums[tokenizer.RARE_GRAMS_FOUND]).min(axis=0)),
        "best_word": best_word,
        "best_serial": best_serial,
        "is_identical": (word_cosine > _MIN_COMPLETE_SHARE) & has_equal_numbers & (blankness == 0),
        "blankness": blankness,
        "field_agreement": total_agreement / (_sum_fields(field_weights) + _FIELD_SMOOTHING),
        "worst_field": (field_weights * (1 - agreements)).max(axis=0),
        "shared_fields": overlap.is_in_both.sum(axis=0) / filled_field_count,
        "serial_conflict": missing_serials.min(axis=0),
        "missing_serial": missing_serials.max(axis=0),
        "differing_numbers": overlap.is_different.sum(axis=0) / number_count,
        "number_distance": _sum_fields(overlap.number_distances) / number_count,
        "missing_word_weight": _sum_fields(sums[tokenizer.MISSING_WORD_WEIGHT]).sum(axis=0),
    }


def _compute_field_features(overlap: _FieldOverlap) -> list[Array]:
    """Return `COMPARISONS_PER_FIELD` arrays of (field_count, pair_count), in the saved order."""
    sums, compute_minimum = overlap.sums, overlap.compute_minimum
    shares = (
        compute_minimum(overlap.gram_shares),
        overlap.gram_shares.max(axis=0),
        compute_minimum(overlap.word_shares),
        overlap.word_shares.max(axis=0),
    )
    in_field_shares = overlap.compute_field_shares(tokenizer.GRAMS_FOUND_IN_FIELD, tokenizer.GRAMS)
    exact_word_shares = overlap.compute_field_shares(tokenizer.WORDS_FOUND, tokenizer.WORDS)
    return [
        # Shares are centred, so that an empty field, at 0, is neutral.
        *((share - 0.5) * overlap.is_in_either for share in shares),
        (_compute_cosine(in_field_shares) - 0.5) * overlap.is_in_both,
        overlap.is_in_both * _FLAG_VALUE,
        overlap.is_different * _FLAG_VALUE,
        (compute_minimum(exact_word_shares) > _MIN_COMPLETE_SHARE) * _FLAG_VALUE,
        sums[tokenizer.WORST_SERIAL].min(axis=0),
        sums[tokenizer.WORST_SERIAL].max(axis=0),
        sums[tokenizer.WORST_WORD].max(axis=0),
        compute_minimum(sums[tokenizer.BEST_SERIAL]),
        np.log1p(compute_minimum(sums[tokenizer.WORDS_FUZZY_FOUND])),
        overlap.number_distances,
        np.where(overlap.is_different, 1 / (1 + overlap.differences), 0),
    ]


def _sum_fields(values: Floats) -> Floats:
    """Sum (..., field_count, pair_count) over fields, in an order independent of `pair_count`."""
    return np.asarray(sum(np.moveaxis(values, -2, 0)))


def _compute_cosine(shares: Floats) -> Floats:
    """Return the cosine of two sets from (2, ...) `shares`: how much of each is in the other."""
    return np.asarray(np.sqrt(shares[0] * shares[1]))

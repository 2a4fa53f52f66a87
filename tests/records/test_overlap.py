"""Normalization, tokens and comparison features, against set-based reference implementations."""

import re
from datetime import date, datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusedindex import CorruptIndexError, Records
from fusedindex.encoding.stored_features import StoredFeature
from fusedindex.records import tokenizer
from fusedindex.records.normalization import join_fields, normalize_column
from fusedindex.records.overlap import RECORD_COMPARISONS, TextQuantizer
from fusedindex.records.text import RecordText, build_description
from fusedindex.records.tokenizer import UNIFORM_VOCABULARY

DESCRIPTION = build_description([["name"]], [1.0], [], None)
QUANTIZER = TextQuantizer(DESCRIPTION, UNIFORM_VOCABULARY, np.zeros(1, int), np.zeros(1, "f4"))

texts = st.lists(st.text("abcжя7", min_size=1, max_size=6), min_size=1, max_size=4).map(" ".join)


def split_words(text):
    return set(text.split())


def split_grams(text):
    padded_words = [f" {word} " for word in text.split()]
    return {word[:2] for word in padded_words} | {
        word[start : start + length]
        for word in padded_words
        for length in (3, 4)
        for start in range(len(word) - length + 1)
    }


def compute_cosine(first_set, second_set):
    return len(first_set & second_set) / (len(first_set) * len(second_set)) ** 0.5


@given(texts, texts)
def test_features_are_the_cosines_of_sets(first, second):
    first, second = f"x {first}", f"x {second}"
    stored = QUANTIZER.quantize_values(Records({"name": [first, second]})["record"])
    features = QUANTIZER.compare_pairs(stored, np.array([[0, 1], [1, 0]]))
    assert features[:, 0] == pytest.approx(features[:, 1], abs=1e-6)
    for name, split_text in (("gram_cosine", split_grams), ("word_cosine", split_words)):
        expected = compute_cosine(split_text(first), split_text(second))
        assert features[RECORD_COMPARISONS.index(name), 0] == pytest.approx(expected, abs=1e-4)


@given(st.lists(st.text(max_size=30) | st.none(), min_size=1, max_size=5))
def test_any_text_is_normalized_to_valid_kernel_input(values):
    column = normalize_column(np.array(values, object))
    assert all(re.fullmatch(r" (\S+ )*", cell) for cell in column.to_pylist())
    text, offsets = join_fields({"name": column}, DESCRIPTION["fields"])
    tokens = QUANTIZER.dequantize_values(
        StoredFeature.from_cells(text[:, None], offsets)
    ).compute_tokens()
    is_word = tokens.values & tokenizer.IS_WORD > 0
    word_counts = np.bincount(tokens.record_indices, is_word, len(values))
    assert word_counts.tolist() == [len(cell.split()) for cell in column.to_pylist()]


@pytest.mark.parametrize("text", [b" a \x1f", b" a\x1f \x1f", b"\x1f \x1f", b" \x1f \x1f a", b""])
def test_a_malformed_stored_record_is_rejected(text):
    stored = StoredFeature.from_cells(
        np.frombuffer(text, np.uint8)[:, None], np.array([0, len(text)])
    )
    with pytest.raises(CorruptIndexError):
        QUANTIZER.dequantize_values(stored)


@pytest.mark.parametrize(
    ("cell", "expected_text", "expected_number"),
    [
        ("Sony PS-LX350H, Café", " sony pslx350h cafe ", np.nan),
        ("ＳＯＮＹ  v6.0!", " sony v6 ", np.nan),  # noqa: RUF001
        ("-12.50", " -12.5 ", -12.5),
        (399.0, " 399 ", 399),
        (100, " 100 ", 100),
        (date(2024, 1, 31), " 20240131 ", 20240131),
        (datetime(2024, 1, 31), " 20240131 ", 20240131),
        (datetime(2024, 1, 31, 9, 5), " 20240131.0905 ", 20240131.0905),
        ("2024-01-31", " 20240131 ", 20240131),
        (["Red", "Blue"], " red blue ", np.nan),
    ],
)
def test_cells_are_normalized(cell, expected_text, expected_number):
    records = Records({"name": ["a"], "cell": [cell]})
    assert records.plain["cell"].to_pylist() == [expected_text]
    text: RecordText = records["record"]
    assert text.compute_tokens().numbers[0, 1] == pytest.approx(expected_number, nan_ok=True)


def test_a_column_may_mix_dates_and_times():
    records = Records({"seen": ["2024-01-02 03:04", "2024-01-03", None]})
    assert records.plain["seen"].to_pylist() == [" 20240102.0304 ", " 20240103 ", " "]


def test_sketches_preserve_cosines(synthetic):
    streets = synthetic.generate_people(40, np.random.default_rng(0))["street"]
    sketches = np.asarray(Records({"street": streets})["record"])
    token_sets = [
        split_grams(street) | {f"<{word}>" for word in split_words(street)}
        for street in map(str.lower, streets)
    ]
    expected = [[compute_cosine(a, b) for b in token_sets] for a in token_sets]
    assert np.abs(sketches @ sketches.T - expected).mean() < 0.025

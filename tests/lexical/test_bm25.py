"""Postings and BM25 against direct computations on lists of words."""

from collections import Counter
from functools import cache

import numpy as np
import pytest

from fusedindex.lexical.bm25 import Bm25, RowScores, to_dense_scores
from fusedindex.lexical.postings import build_postings
from fusedindex.lexical.query import TextQuery

WORDS = [first + second for first in "hcdfgж" for second in "xyzюя"]  # too short for variants


def create_rows(rng, count):
    frequencies = 1 / np.arange(1, len(WORDS) + 1)
    return [
        [
            rng.choice(WORDS, rng.integers(limit), p=frequencies / frequencies.sum()).tolist()
            for limit in (4, 30)
        ]
        for _ in range(count)
    ]


def index_rows(rows, chunk_size=7):
    texts = ["".join(" ".join(["", *field, "\x1f"]) for field in row) for row in rows]
    chunks = (
        "".join(texts[start : start + chunk_size]) for start in range(0, len(rows), chunk_size)
    )
    return build_postings((np.frombuffer(text.encode(), np.uint8) for text in chunks), len(rows[0]))


def find_words(words, query):
    bm25 = Bm25([index_rows([[word.split()] for word in words])], None)
    result = bm25.score_query(TextQuery(query.split()))
    return [words[row] for row in result.rows[result.find_top(len(words))]]


def compute_bm25f(rows, query):
    lengths = np.array([[len(field) for field in row] for row in rows])
    means = lengths.sum(axis=0) / (lengths > 0).sum(axis=0)
    weights = (max(*means, 8) / np.maximum(means, 8)) ** 0.3
    scores, total = np.zeros(len(rows)), 0
    for word, repeat_count in Counter(query).items():
        counts = np.array([[min(field.count(word), 15) for field in row] for row in rows])
        frequencies = (weights * counts / (0.25 + 0.75 * lengths / means)).sum(axis=1)
        row_count = np.count_nonzero(frequencies)
        idf = repeat_count * np.log(1 + (len(rows) - row_count + 0.5) / (row_count + 0.5))
        scores += idf * 2.5 * frequencies / (frequencies + 1.5)
        total += idf
    return scores / total


@cache
def count_edits(first, second):
    if not first or not second:
        return len(first) + len(second)
    options = [
        count_edits(first[1:], second[1:]) + (first[0] != second[0]),
        count_edits(first[1:], second) + 1,
        count_edits(first, second[1:]) + 1,
    ]
    if len(first) > 1 and first[:2] == second[1::-1]:
        options.append(count_edits(first[2:], second[2:]) + 1)
    return min(options)


def test_postings_list_every_occurrence():
    rows = create_rows(np.random.default_rng(0), 40)
    postings = index_rows(rows)
    terms = [part.tobytes() for part in np.split(postings.terms, postings.term_offsets[1:-1])]
    actual = [
        (term, postings.rows[entry], *divmod(postings.counts[entry], 16))
        for term, start, stop in zip(terms, postings.starts, postings.starts[1:], strict=False)
        for entry in range(start, stop)
    ]
    assert actual == sorted(
        (word.encode(), row, field, min(count, 15))
        for row, fields in enumerate(rows)
        for field, words in enumerate(fields)
        for word, count in Counter(words).items()
    )


@pytest.mark.parametrize("seed", range(4))
def test_scores_are_those_of_the_live_rows_in_any_segments(seed):
    rng = np.random.default_rng(seed)
    rows = create_rows(rng, 3000 if seed == 0 else 60)  # the first outgrows the initial buffers
    is_live = rng.random(len(rows)) < 0.8
    bm25 = Bm25([index_rows(part, 500) for part in (rows[:9], rows[9:10], rows[10:])], is_live)
    query = [*WORDS[:8], *rng.choice(WORDS, 3).tolist()]
    scores = to_dense_scores([bm25.score_query(TextQuery(query))], len(rows))
    expected = compute_bm25f([rows[row] for row in np.flatnonzero(is_live)], query)
    assert scores[0, is_live] == pytest.approx(expected, abs=1e-5)
    assert not scores[0, ~is_live].any()


@pytest.mark.parametrize("count", [0, 1, 2, 7, 60])
def test_top_rows_are_in_stable_order(count):
    rng = np.random.default_rng(count)
    scores, mask = rng.integers(4, size=(1, 50)).astype(np.float32), rng.random(50) < 0.7
    expected = [
        row for row in np.argsort(-scores[0], kind="stable") if mask[row] and scores[0, row]
    ]
    rows = rng.permutation(50)
    indices = RowScores(rows, scores[0, rows]).find_top(count, mask)
    assert rows[indices].tolist() == expected[:count]


def test_a_removed_row_does_not_decide_how_a_compound_is_split():
    rows = [[[word]] for word in ("fire", "waterproofing", "fir", "ewaterproofing")]
    is_live = np.arange(len(rows)) < 2
    query = TextQuery(["firewaterproofing"])
    actual = Bm25([index_rows(rows)], is_live).score_query(query)
    expected = Bm25([index_rows(rows[:2])], None).score_query(query)
    assert actual.rows.tolist() == expected.rows.tolist() == [0, 1]


@pytest.mark.parametrize("alphabet", ["bcd", "бвг"])
@pytest.mark.parametrize(("length", "limit"), [(4, 1), (9, 2)])
def test_an_unknown_word_finds_the_words_within_its_edit_limit(alphabet, length, limit):
    rng = np.random.default_rng(length)
    # The second letter is in no stored word, so none is an inflection of the query.
    query = alphabet[0] + "z" + "".join(rng.choice(list(alphabet), length - 2))
    sizes = rng.integers(length - 3, length + 2, 3000)
    words = sorted({alphabet[0] + "".join(rng.choice(list(alphabet), size)) for size in sizes})
    expected = {word for word in words if count_edits(query, word) <= limit}
    assert expected and set(find_words(words, query)) == expected


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("heating", ["heating", "heat"]),
        ("книгами", ["книгам", "книга"]),
        ("refrigerator", ["refrigerator"]),
        ("refirgerater", ["refrigerator"]),
        ("erfrigerator", ["refrigerator"]),
        ("defrigerator", ["refrigerator"]),
        ("refr", ["refrigerator"]),
        ("fridge", []),
        ("lx350h", ["pslx350h"]),
        ("pslx350", ["pslx350h"]),
        ("pslx350hb", ["pslx350h"]),
        ("wave length", ["wavelength"]),
        ("heatbridge", ["bridge", "heat", "heating"]),
        ("the bridge", ["bridge"]),
        ("the", ["the"]),
        ("2025", []),
        ("冰箱", ["双门冰箱", "冰淇淋"]),
        ("ตู้เย็น", ["ขายตู้เย็นมือสอง"]),
        ("", []),
    ],
)
def test_a_word_finds_its_variants_only(query, expected):
    words = [
        *("heat", "heating", "hearing", "книга", "книгам", "refrigerator", "bridge", "cartridge"),
        *("pslx350h", "wavelength", "the", "2024", "冰淇淋", "双门冰箱", "电视", "ขายตู้เย็นมือสอง"),
    ]
    found = find_words(words, query)
    assert found[:1] == expected[:1] and set(found) == set(expected)

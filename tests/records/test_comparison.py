"""The kinds of columns, the levels of their values, and the frequencies of their words."""

import random
from collections import Counter
from functools import cache

import numpy as np
import pytest

from fusedindex import Records
from fusedindex.records.cells import Cells, split_values
from fusedindex.records.columns import Kind, Role, infer_profile
from fusedindex.records.comparison import Comparator, ParsedRecords, RecordComparer
from fusedindex.records.frequencies import WordFrequencies
from fusedindex.records.kernels import levels as level
from fusedindex.records.word_counts import WordCounter

LETTERS = "abcdefghiklmnoprstu"


def parse_table(table):
    text = Records(table, keep_columns=list(table))["record"]
    cells = Cells(text)
    return ParsedRecords(cells, infer_profile(cells, text.description["fields"], 0))


def compare_rows(table, pairs):
    parsed = parse_table(table)
    column_count = len(parsed.profile.kinds)
    counts = WordCounter(parsed.cells).count_words(np.ones(parsed.cells.record_count))
    comparator = Comparator(
        parsed.profile,
        WordFrequencies.from_counts(counts),
        np.ones(column_count),
        np.zeros((column_count, len(level.NEAR_BIN_SHARES))),
        parsed.placeholder_keys,
        name_information=0,
        source_keys=np.empty(0, np.int64),
    )
    no_vectors = np.empty((0, len(pairs)))
    return RecordComparer(comparator, parsed).compare_pairs(np.array(pairs), no_vectors)


def generate_words(count, seed=0, length=8):
    rng = random.Random(seed)
    return ["".join(rng.choices(LETTERS, k=length)) for _ in range(count)]


@cache
def count_edits(a, b):
    """The optimal string alignment distance, by its recursive definition."""
    if not a or not b:
        return len(a + b)
    options = [count_edits(a[1:], b) + 1, count_edits(a, b[1:]) + 1]
    options.append(count_edits(a[1:], b[1:]) + (a[0] != b[0]))
    if len(a) > 1 and a[:2] == b[1::-1]:
        options.append(count_edits(a[2:], b[2:]) + 1)
    return min(options)


@pytest.mark.parametrize("alphabet", ["abc", "абв"])
def test_a_typo_is_within_the_edit_distance_for_the_length(alphabet):
    rng = random.Random(0)
    words = ["".join(rng.choices(alphabet, k=rng.randint(5, 9))) for _ in range(200)]
    pairs = [rng.sample(range(200), 2) for _ in range(5000)]
    expected = [
        0 < count_edits(words[a], words[b]) <= 1 + (max(len(words[a]), len(words[b])) >= 7)
        for a, b in pairs
    ]
    levels = compare_rows({"word": words}, pairs).levels[0]
    assert sum(expected) > 100
    assert (levels == level.TYPO).tolist() == expected


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("Ada Lovelace", "LOVELACE, Ada", level.EQUAL),
        ("Pinecroft Road", "Pinecr oft Road", level.EQUAL),
        ("Ada Lovelace", "Ada Lovelcae", level.TYPO),
        ("Ada Lovelace", "A. Lovelace", level.CONTAINED),
        ("Ada Lovelace", "Lovelace", level.CONTAINED),
        ("Ada Lovelace", "Byron Lovelace", level.WORD_CONFLICT_PARTIAL),
        ("12 Mill Hill Road", "13 Mill Hill Road", level.NUMBER_CONFLICT_MOST),
        ("Sony PS-LX350H turntable", "Sony PS LX350H player", level.SAME_CODE),
        ("Sony LX350H turntable", "LX350H record player", level.SAME_CODE),
        ("北京市海淀区中关村", "北京市海定区中关村", level.TYPO),
        ("Ada Lovelace", "Mary Somerville", level.DIFFERENT),
        ("Ada Lovelace", "N/A", level.MISSING),
        ("unknown", "Unknown", level.MISSING),
    ],
)
def test_levels_of_text(first, second, expected):
    comparisons = compare_rows({"name": [first, second, *generate_words(50)]}, [(0, 1), (1, 0)])
    assert comparisons.levels[0].tolist() == [expected] * 2
    assert comparisons.information[0, 0] == pytest.approx(comparisons.information[0, 1])


def test_swapped_names_agree_and_swapped_numbers_do_not():
    table = {
        "first": ["Grace", "Hopper", *generate_words(30)],
        "last": ["Hopper", "Grace", *generate_words(30, 1)],
        "floor": [120, 345, *range(30)],
        "room": [345, 120, *range(30)],
    }
    levels = compare_rows(table, [(0, 1)]).levels[:4, 0]
    assert levels.tolist() == [level.EQUAL, level.EQUAL, level.DIFFERENT, level.DIFFERENT]


def test_an_equal_value_is_as_informative_as_it_is_rare():
    rng = random.Random(0)
    towns = rng.choices(generate_words(12), weights=range(5, 17), k=3000)
    rows = [towns.index(town) for town in set(towns)]
    information = compare_rows({"town": towns}, [(row, row) for row in rows]).information[0]
    counts = Counter(towns)
    expected = [np.log(3000 / counts[towns[row]]) for row in rows]
    assert information == pytest.approx(expected, abs=0.03)


def test_a_repeated_phrase_and_a_repeated_column_count_once():
    names = generate_words(400)
    notes = ["no fixed abode at present"] * 100 + [f"{word} road" for word in names[100:]]
    table = {"name": names, "note": notes, "label": [f"{name} {name[::-1]}" for name in names]}
    information = compare_rows(table, [(0, 0)]).information[:3, 0]
    assert information[1] < np.log(4) + 0.2
    assert information[2] == pytest.approx(information[0], abs=0.1)


def test_kinds_and_roles_follow_from_values_and_names():
    rng = np.random.default_rng(0)
    expected = {
        "a": (
            rng.choice(["Mary", "John", "Anna", *generate_words(9)], 99),
            Kind.TEXT,
            Role.GIVEN_NAME,
        ),
        "surname": (generate_words(99), Kind.TEXT, Role.LASTING),
        "born": (
            np.datetime64("1980-01-01") + rng.integers(9999, size=99),
            Kind.DATE,
            Role.BIRTH_DATE,
        ),
        "ssn": (rng.integers(10**8, 10**9, 99), Kind.INTEGER, Role.PERSONAL_IDENTIFIER),
        "b": ([f"x{number}" for number in rng.integers(9999, size=99)], Kind.IDENTIFIER, Role.NONE),
        "c": (rng.lognormal(3, 2, 99).round(2), Kind.AMOUNT, Role.NONE),
        "Latitude": (rng.uniform(-50, 50, 99).round(4), Kind.LATITUDE, Role.NONE),
        "Lng": (rng.uniform(-99, 99, 99).round(4), Kind.LONGITUDE, Role.NONE),
        "d": ([" ".join(generate_words(9, seed)) for seed in range(99)], Kind.LONG_TEXT, Role.NONE),
    }
    profile = parse_table({name: values for name, (values, *_) in expected.items()}).profile
    actual = list(zip(profile.kinds, profile.roles, strict=True))[:-1]
    assert actual == [(kind, role) for _, kind, role in expected.values()]
    assert profile.identity == 0


def test_only_one_sign_and_one_point_make_a_number():
    numbers = split_values(["-2.5", "40", "3-4", "1.2.3", "1/2", "2 5", "5mg"]).numbers.ravel()
    assert np.array_equal(numbers, [-2.5, 40, *[np.nan] * 5], equal_nan=True)

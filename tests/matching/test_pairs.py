"""Every entry point for pairs accepts and rejects the same spellings of a match."""

import csv

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from fusedindex import FusedIndex, InputError, link, read_features
from fusedindex.io import read_supervision
from fusedindex.matching.labels import validate_supervision
from fusedindex.matching.pairs import (
    MATCH,
    NON_MATCH,
    UNSURE,
    merge_repeated_pairs,
    pack_pairs,
    parse_pairs,
    unpack_pairs,
)

COLUMNS = ["left", "right", "match"]
NAMES = ["pear", "plum", "fig", "lime", "kiwi", "date"]
VECTORS = np.random.default_rng(0).normal(size=(6, 2))

# How to say match, non-match and unsure.
SPELLINGS = [
    (1, 0, None),
    (1, -1, None),
    (1.0, 0.0, np.nan),
    (True, False, None),
    ("yes", "no", None),
    (" Y", "n ", "Unsure"),
    ("TRUE", "false", ""),
    ("match", "non-match", "unsure"),
    ("1", "-1.0", None),
]


def to_list(rows, directory):
    return rows


def to_iterator(rows, directory):
    return iter(rows)


def to_array(rows, directory):
    return np.array(rows, object)


def to_pandas(rows, directory):
    return pd.DataFrame(rows, columns=COLUMNS)


def to_nullable_pandas(rows, directory):
    return to_pandas(rows, directory).convert_dtypes()


def to_polars(rows, directory):
    return pl.DataFrame(rows, COLUMNS, orient="row")


def to_arrow(rows, directory):
    return pa.table(list(zip(*rows, strict=True)), COLUMNS)


def write_csv(rows, directory):
    path = directory / "pairs.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([COLUMNS, *rows])
    return path


def parse_for_training(pairs):
    """This serves `train`, `evaluate` and `compare`."""
    return sorted(validate_supervision(6, pairs=pairs).as_labelled_pairs().tolist())


def parse_with_read_features(pairs):
    table = pd.DataFrame({"vector": VECTORS.tolist()})
    return parse_for_training(read_features(table, pairs=pairs).pairs)


def parse_with_remember(pairs):
    """This serves `retrain` too."""
    index = FusedIndex(8, "lsh").train(VECTORS)
    index.add(VECTORS)
    index.remember(pairs=pairs)
    return index.working_copy.snapshot.label_store.pairs.tolist()


def parse_with_link(pairs):
    labels = {True: MATCH, False: NON_MATCH, None: UNSURE}
    return [[a, b, labels[match]] for a, b, match in link({"name": NAMES}, pairs=pairs).pairs]


FRAMES = [to_pandas, to_nullable_pandas, to_polars, to_arrow]
IN_MEMORY = [to_list, to_iterator, to_array, *FRAMES]
ENTRY_POINTS = [
    *((parse_for_training, convert) for convert in IN_MEMORY),
    *((parse_with_remember, convert) for convert in IN_MEMORY),
    *((parse_with_read_features, convert) for convert in (to_pandas, write_csv)),
    *((parse_with_link, convert) for convert in (to_list, to_pandas, write_csv)),
]


def build_rows(matches):
    return [(2 * index, 2 * index + 1, match) for index, match in enumerate(matches)]


@pytest.mark.parametrize(("parse", "convert"), ENTRY_POINTS)
def test_every_entry_point_accepts_the_same_spellings(parse, convert, tmp_path):
    expected = [[0, 1, MATCH], [2, 3, NON_MATCH], [4, 5, UNSURE]]
    for spelling in SPELLINGS:
        assert parse(convert(build_rows(spelling), tmp_path)) == expected, spelling


@pytest.mark.parametrize(("parse", "convert"), ENTRY_POINTS)
def test_every_entry_point_rejects_the_same_spellings(parse, convert, tmp_path):
    for spelling, message in [
        (("yes", "maybe"), "'maybe', but yes/no"),
        ((1.0, 0.7), "0.7'?, but yes/no"),
        ((1, 0, -1), "both 0 and -1"),
        (("yes", "no", "-1"), "both 0 and -1"),
    ]:
        with pytest.raises(InputError, match=message):
            parse(convert(build_rows(spelling), tmp_path))


def test_a_masked_match_is_unsure():
    pairs = np.ma.masked_array([[0, 1, 1], [2, 3, 1]], [[0, 0, 0], [0, 0, 1]])
    assert parse_pairs(pairs, np.asarray).tolist() == [[0, 1, MATCH], [2, 3, UNSURE]]


@pytest.mark.parametrize("is_retraining", [False, True])
@pytest.mark.parametrize("ids", [np.arange(6) + 2**60, np.array(NAMES, object)])
def test_an_unsure_pair_in_a_file_is_not_asked_again(tmp_path, ids, is_retraining):
    rows = [(0, 1, "yes"), (2, 3, "no"), (4, 5, "unsure"), (1, 0, "unsure")]
    path = write_csv([(ids[a], ids[b], match) for a, b, match in rows], tmp_path)
    items = read_features({"vector": pd.DataFrame({"id": ids, "vector": VECTORS.tolist()})})
    index = FusedIndex(8, "lsh", keep_features=True)
    if is_retraining:
        index.train(items).add(items, ids)
        index.retrain(**read_supervision(index.ids(), path, None, "utf-8"))
    else:
        pairs = read_features(pd.DataFrame({"id": ids, "v": VECTORS.tolist()}), pairs=path).pairs
        index.train(items, pairs=pairs).add(items, ids)
    store = index.working_copy.snapshot.label_store
    stored_pairs = store.select_pairs(store.find_positions(ids))
    assert sorted(stored_pairs.tolist()) == [[0, 1, MATCH], [2, 3, NON_MATCH], [4, 5, UNSURE]]
    questions = [set(pair) for pair in index.questions(15)]
    assert questions
    assert {ids[4], ids[5]} not in questions


def test_a_float_match_does_not_round_large_ids():
    large_id = 2**60 + 1
    assert parse_pairs([(large_id, 0, np.nan)], np.asarray).tolist() == [[large_id, 0, UNSURE]]


def test_a_definite_label_overrides_unsure_and_a_contradiction_is_left_out():
    consistent = [[0, row, MATCH] for row in range(2, 30)]
    repeated = [[2, 0, UNSURE], [0, 1, MATCH], [1, 0, NON_MATCH], [0, 1, UNSURE]]
    merged, contradiction_count = merge_repeated_pairs(np.array(consistent + repeated), np.asarray)
    assert (merged.tolist(), contradiction_count) == (consistent, 1)


def test_keys_ignore_the_order_within_a_pair():
    pairs = np.array([[5, 2], [0, 2**32 - 1]])
    assert unpack_pairs(pack_pairs(pairs)).tolist() == [[2, 5], [0, 2**32 - 1]]

"""A large table is parsed in batches, with the same result as a table that is parsed once."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusedindex import Records, link
from fusedindex.records import expectation_maximization, node_reader
from fusedindex.records.cells import Cells
from fusedindex.records.key_table import KEY_BITS, KeyTable
from fusedindex.records.sorting import argsort_hashes, find_distinct
from fusedindex.records.word_counts import WordCounter, WordCounts

KEYS = st.lists(st.integers(0, 20) | st.integers(0, (1 << KEY_BITS) - 1))


@given(KEYS, KEYS)
def test_a_key_table_finds_what_a_dict_does(table_keys, other_keys):
    table_keys = sorted(set(table_keys))
    index_by_key = {key: index for index, key in enumerate(table_keys)}
    table = KeyTable(np.array(table_keys, np.int64), np.zeros(len(table_keys)))
    keys = other_keys + table_keys
    indices = table.find_indices(np.array(keys, np.int64))
    assert indices.tolist() == [index_by_key.get(key, -1) for key in keys]


@given(KEYS, st.sampled_from([KEY_BITS, 62]))
def test_hashes_are_sorted_as_numpy_sorts_them(keys, bit_count):
    keys = np.array(keys, np.int64)
    assert np.array_equal(argsort_hashes(keys, bit_count), keys.argsort(kind="stable"))
    results = zip(find_distinct(keys, bit_count), np.unique(keys, return_inverse=True), strict=True)
    assert all(np.array_equal(*arrays) for arrays in results)


def test_the_word_counts_of_batches_add_up_exactly(one_table):
    text = Records(one_table[0])["record"]
    weights = 1 / np.random.default_rng(0).integers(1, 8, len(text))

    def count_words(rows):
        return WordCounter(Cells(text[rows])).count_words(weights[rows], min_filled_count=5)

    merged = WordCounts.merge_batches([count_words(slice(i, i + 70)) for i in range(0, 300, 70)])
    np.testing.assert_equal(merged, count_words(slice(None)))
    records = text.text.tobytes().split(b"\x1f")
    field_count = len(text.description["fields"])
    expected = Counter(
        (index % field_count, word) for index, cell in enumerate(records) for word in cell.split()
    )
    assert sorted(merged.words.counts) == sorted(expected.values())


@pytest.mark.parametrize("table_count", [1, 2, 3])
def test_batches_give_the_links_of_a_table_that_is_parsed_once(
    two_tables, table_count, monkeypatch
):
    left, right, _ = two_tables
    rng = np.random.default_rng(0)
    tables = [
        table | {"vector": list(rng.normal(size=(300, 4)))}
        for table in [right, left, left][:table_count]
    ]
    expected = link(*tables, one_to_one=table_count == 3)

    create_reader = node_reader.NodeReader.__init__

    def create_uncached_reader(reader, *arguments):
        create_reader(reader, *arguments)
        reader._shared_batch = None

    monkeypatch.setattr(node_reader.NodeReader, "__init__", create_uncached_reader)
    monkeypatch.setattr(node_reader, "_NODES_PER_JOB", 128)
    links = link(*tables, one_to_one=table_count == 3)
    np.testing.assert_equal(links.as_columns(), expected.as_columns())
    assert (links.precision, links.recall) == (expected.precision, expected.recall)


def test_a_model_fitted_to_samples_finds_the_same_groups(synthetic, monkeypatch):
    table, _ = synthetic.generate_one_table(2000)
    expected = link(table)
    monkeypatch.setattr(node_reader, "MAX_SAMPLE_NODES", 500)
    monkeypatch.setattr(expectation_maximization, "_MAX_FIRST_ROUND_PAIRS", 4000)
    monkeypatch.setattr(expectation_maximization, "_FIRST_ROUND_SAMPLE_SIZE", 4000)
    links = link(table)
    assert len(set(map(tuple, links.groups)) ^ set(map(tuple, expected.groups))) <= 2
    assert links.recall == pytest.approx(expected.recall, abs=0.01)

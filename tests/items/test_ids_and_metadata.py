"""Validation, lookup and persistence of ids and scalar metadata."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from fusedindex import FusedIndex, InputError, LimitError
from fusedindex.items import ids as ids_module

CODES = np.arange(12, dtype=np.uint8).reshape(3, 4)


def save_and_load(index, directory):
    index.save(directory / "index")
    return FusedIndex.load(directory / "index")


@pytest.mark.parametrize(
    "ids",
    [
        ["007", "7", "-1"],
        ["猫/é", "x" * 5000, "nul\0"],
        [-(2**63), 0, 2**63 - 1],
        np.array([3, 2, 1], np.uint8),
        np.array(["a", "bb", ""]),
        pd.Series(["a", "b", "c"]),
        pd.array([5, 6, 7]),
        range(10, 13),
    ],
)
def test_ids_round_trip(ids, tmp_path):
    index = save_and_load(FusedIndex.from_codes(CODES, ids), tmp_path)
    assert index.ids().tolist() == list(ids)
    assert index.search_codes(CODES, 1).ids[:, 0].tolist() == list(ids)
    assert all(item_id in index for item_id in ids)
    index.verify()


def test_ids_with_a_hash_collision_stay_distinct(monkeypatch):
    monkeypatch.setattr(ids_module, "xxh3_64_intdigest", lambda text: len(text) << 40)
    index = FusedIndex.from_codes(CODES, ["a", "b", "cc"])
    assert np.array_equal(index.codes(["b", "cc", "a"]), CODES[[1, 2, 0]])
    assert "c" not in index


def test_default_ids_are_never_reused(tmp_path):
    index = FusedIndex.from_codes(CODES)
    index.remove([0, 1, 2])
    index.compact()
    index = save_and_load(index, tmp_path)
    index.add_codes(CODES[:1])
    index.add_codes(CODES[:1], [10])
    index.add_codes(CODES[:1])
    assert index.ids().tolist() == [3, 10, 11]


def test_a_single_text_id_is_not_split_into_characters():
    index = FusedIndex.from_codes(CODES, ["a", "b", "ab"])
    index.remove("ab")
    index.remove(set())
    assert index.ids().tolist() == ["a", "b"]
    assert 0 not in index and None not in index


def test_the_index_shares_no_memory_with_its_caller():
    codes, ids, prices = CODES.copy(), np.arange(3), np.arange(3.0)
    index = FusedIndex.from_codes(codes, ids, {"price": prices})
    for array in (codes, ids, prices, index.codes(), index.ids()):
        array[:] = 9
    assert np.array_equal(index.codes([0, 1, 2]), CODES)
    assert index.metadata() == {"price": [0, 1, 2]}


@pytest.mark.parametrize(
    ("ids", "metadata", "message"),
    [
        (["x", "y", "x"], None, "'x' is given twice, in rows 0 and 2"),
        (["x", "y", "b"], None, "'b' is already"),
        (["x", "y"], None, "got 2 ids for 3 items"),
        ({"x", "y", "z"}, None, "order"),
        (list("xyz"), {"new": {"x": 1, "y": 2, "z": 3}}, "order"),
        ([1, 2, 3], None, "has text ids"),
        (None, None, "need ids"),
        (["x", "y", 3], None, "int and str"),
        ([1.0, 2.0, 3.0], None, "float"),
        ([True, False, True], None, "bool"),
        ([1, 2, 2**63], None, "64-bit"),
        (["x", "y", "\ud800"], None, "Unicode"),
        (["x", "y", "z" * 70_000], None, "row 2 has 70,000 characters"),
        (list("xyz"), {"price": [1, 2]}, "2 values for 3 items"),
        (list("xyz"), {"price": list("abc")}, "holds number values, but text"),
        (list("xyz"), {"price": [1, 2, 2**60]}, r"past 2\*\*53"),
        (list("xyz"), {"new": [0.5, 2, 2**60]}, r"past 2\*\*53"),
        (list("xyz"), {"new": [1, "2", 3]}, "not int and str"),
        (list("xyz"), {"new": [1, 2, np.inf]}, "infinite"),
        (list("xyz"), {"new": np.zeros((3, 2))}, "shape"),
        (list("xyz"), {"new": np.zeros(3, "timedelta64[ns]")}, "durations"),
        (list("xyz"), {7: [1, 2, 3]}, "names must be text"),
        (list("xyz"), [1, 2, 3], "must map column names"),
    ],
)
def test_an_invalid_batch_adds_nothing(ids, metadata, message):
    index = FusedIndex.from_codes(CODES, list("abc"), {"price": [0.5, 1, 2]})
    original_info = index.info()
    with pytest.raises(InputError, match=message):
        index.add_codes(CODES, ids, metadata)
    assert index.info() == original_info


def test_an_unknown_id_removes_nothing():
    index = FusedIndex.from_codes(CODES)
    with pytest.raises(InputError, match="id 7 is not in the index"):
        index.remove([0, 7])
    assert len(index) == 3


METADATA = {
    "a/b": ["x", None, "猫"],
    "n": [2**60 + 1, None, 3],
    "f": [0.5, None, 1],
    "b": [True, None, False],
}


@pytest.mark.parametrize(
    "metadata",
    [
        METADATA,
        pd.DataFrame({name: pd.array(values) for name, values in METADATA.items()}),
        pa.table(METADATA),
        {
            **METADATA,
            "f": np.array([0.5, np.nan, 1], np.float32),
            "n": np.ma.masked_equal([2**60 + 1, 0, 3], 0),
        },
    ],
)
def test_metadata_round_trips(metadata, tmp_path):
    index = save_and_load(FusedIndex.from_codes(CODES, None, metadata), tmp_path)
    assert index.metadata([0, 1, 2]) == METADATA
    assert index.metadata([0])["b"][0] is True
    assert index.ids(where={"n": 2**60}).tolist() == []
    assert index.metadata(index.search_codes(CODES, 1).ids)["f"] == [[0.5], [None], [1]]


def test_a_scalar_is_broadcast_to_all_items():
    index = FusedIndex.from_codes(CODES, None, {"brand": "abc"})
    assert index.metadata() == {"brand": ["abc"] * 3}


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"prize": 1}, "no metadata column is named 'prize'; the index has 'price'"),
        ({"price": "1"}, "holds number values"),
        ({"price": True}, "holds number values"),
        ({"price": {"~": 1}}, "uses '~'"),
        ({"price": {"<": [1, 2]}}, "needs one value"),
        ("price=1", "must map"),
    ],
)
def test_an_invalid_filter_raises(where, message):
    index = FusedIndex.from_codes(CODES, None, {"price": [1, 2, 3]})
    with pytest.raises(InputError, match=message):
        index.search_codes(CODES, where=where)


def test_too_many_columns_raise():
    with pytest.raises(LimitError, match="columns"):
        FusedIndex.from_codes(CODES, None, {str(number): 1 for number in range(2000)})


@pytest.mark.parametrize("count", [65_536, 70_001])
def test_a_few_ids_are_found_among_many(count):
    ids = np.arange(count) * 3
    index = FusedIndex.from_codes(ids.astype(np.uint32).view(np.uint8).reshape(-1, 4), ids)
    for requested_ids in np.array_split(np.random.default_rng(0).permutation(ids), count // 110):
        np.testing.assert_array_equal(
            index.codes(requested_ids).view(np.uint32)[:, 0], requested_ids
        )
    index.add_codes(np.zeros((120, 4), np.uint8), ids[:120] + 1)
    assert len(index) == count + 120

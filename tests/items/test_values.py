"""Dates, times, tags and narrow floats as metadata, and results as tables."""

import pickle
import uuid
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from fusedindex import FusedIndex, InputError, LimitError
from fusedindex.conversion import widen_floats

CODES = np.arange(12, dtype=np.uint8).reshape(3, 4)
UTC_PLUS_2 = timezone(timedelta(hours=2))
METADATA = {
    "day": [date(2024, 1, 31), None, date(1969, 7, 20)],
    "at": [datetime(2024, 1, 3, 23, 59, 59, 999_999), datetime(2024, 1, 4), None],
    "seen": [datetime(2024, 1, 3, 22, 30, tzinfo=UTC), None, datetime(2024, 1, 4, tzinfo=UTC)],
    "tags": [["red", "big"], [], None],
}


def build_index(metadata):
    return FusedIndex.from_codes(CODES, None, metadata)


@pytest.mark.parametrize(
    "convert",
    [dict, pd.DataFrame, pl.DataFrame, pa.table, lambda columns: pa.table(columns).to_pylist()],
)
def test_values_round_trip_from_every_container(convert, tmp_path):
    build_index(convert(METADATA)).save(tmp_path)
    index = FusedIndex.load(tmp_path)
    assert index.metadata() == METADATA
    assert list(index.info()["columns"].values()) == ["date", "time", "zoned time", "tags"]


@pytest.mark.parametrize(
    ("where", "expected_rows"),
    [
        ({"day": "2024-01-31"}, [0]),
        ({"day": {"<": np.datetime64("1970-01-01")}}, [2]),
        ({"at": date(2024, 1, 3)}, [0]),
        ({"at": {"<=": "2024-01-03"}}, [0]),
        ({"at": {">": "2024-01-03"}}, [1]),
        ({"at": {">=": pd.Timestamp("2024-01-04")}}, [1]),
        ({"seen": datetime(2024, 1, 4, 0, 30, tzinfo=UTC_PLUS_2)}, [0]),
        ({"seen": {">=": "2024-01-04T00:00+02:00"}}, [0, 2]),
        ({"seen": {">=": "2024-01-04"}}, [2]),
        ({"tags": "big"}, [0]),
        ({"tags": {"!=": "big"}}, [1, 2]),
        ({"tags": None}, [1, 2]),
        ([{"tags": "red"}, {"day": {"<": "2000-01-01"}}], [0, 2]),
        ([{"tags": "red", "day": None}, {"at": None}], [2]),
        ([{"tags": "red"}, {}], [0, 1, 2]),
        ([], []),
    ],
)
def test_filters_select_the_expected_rows(where, expected_rows):
    index = build_index(METADATA)
    assert index.ids(where=where).tolist() == expected_rows
    assert sorted(index.search_codes(CODES[0], 5, where=where).ids[0]) == expected_rows


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"day": "01/02/2024"}, "could be either"),
        ({"day": "soon"}, "holds date values"),
        ({"day": 20240131}, "holds date values"),
        ({"day": np.timedelta64(1, "D")}, "holds date values"),
        ({"at": datetime(2024, 1, 1, tzinfo=UTC)}, "holds time values"),
        ({"tags": {"<": "red"}}, "use one of == !="),
        ({"tags": [["red"]]}, "holds tags values"),
        ({"$or": [{"tags": "red"}]}, "give a list of them"),
    ],
)
def test_an_invalid_filter_raises(where, message):
    with pytest.raises(InputError, match=message):
        build_index(METADATA).ids(where=where)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"at": METADATA["seen"]}, "holds time values, but zoned time"),
        ({"new": [METADATA["at"][0], METADATA["seen"][0], None]}, "have a zone"),
        ({"tags": [[1], [], []]}, "must be text"),
        ({"tags": ["red", ["red"], []]}, "list and str"),
    ],
)
def test_an_invalid_column_raises(metadata, message):
    with pytest.raises(InputError, match=message):
        build_index(METADATA).add_codes(CODES, None, metadata)


def test_a_date_column_is_promoted_to_time(tmp_path):
    index = FusedIndex.from_codes(np.zeros((2000, 4), np.uint8), None, {"c": date(2024, 1, 1)})
    index.add_codes(CODES[:1], None, {"c": np.array(["2024-01-01T09:30"], "M8[ns]")})
    index.save(tmp_path)
    for candidate in (FusedIndex.load(tmp_path), index):
        assert candidate.metadata([0, 2000])["c"] == [
            datetime(2024, 1, 1),
            datetime(2024, 1, 1, 9, 30),
        ]
        assert len(candidate.ids(where={"c": "2024-01-01"})) == 2001
        index.compact()


@pytest.mark.parametrize(
    "prices",
    [
        np.array([19.99, 0.1, 3], np.float32),
        list(np.array([19.99, 0.1, 3], np.float32)),
        pd.Series([19.99, 0.1, 3], dtype="Float32"),
        pl.Series([19.99, 0.1, 3], dtype=pl.Float32),
        pa.array([19.99, 0.1, 3], pa.float32()),
        [Decimal("19.99"), Decimal("0.1"), Decimal(3)],
    ],
)
def test_a_float_is_stored_as_its_printed_value(prices):
    index = build_index({"p": prices})
    assert index.metadata() == {"p": [19.99, 0.1, 3]}
    for value in (19.99, np.float32(19.99), np.array(19.99), Decimal("19.99")):
        for predicate in (value, {">=": value, "<=": value}):
            assert index.ids(where={"p": predicate}).tolist() == [0]
        assert not len(index.ids(where={"p": {">": value}}))


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_narrow_floats_widen_to_the_digits_that_numpy_prints(dtype):
    values = np.frombuffer(np.random.default_rng(0).bytes(80_000), dtype)
    values = values[np.isfinite(values)]
    widened, printed = widen_floats(values), values.astype(str).astype(float)
    np.testing.assert_array_equal(widened.astype(dtype), values)
    np.testing.assert_array_equal(widened, printed)


def test_columns_are_counted_before_any_is_read():
    class UnreadableList(list):
        def __iter__(self):
            raise AssertionError

    with pytest.raises(LimitError, match="columns"):
        build_index({str(number): UnreadableList() for number in range(2000)})


def test_uuids_become_text_ids():
    ids = [uuid.UUID(int=number) for number in range(3)]
    for container in (ids, pd.Series(ids), pa.array([value.bytes for value in ids], pa.uuid())):
        index = FusedIndex.from_codes(CODES, container)
        assert index.ids().tolist() == list(map(str, ids))
        assert ids[1] in index


@pytest.mark.parametrize(
    "convert",
    [
        lambda codes: [code.tobytes().hex() for code in codes],
        lambda codes: pd.Series([f"0x{code.tobytes().hex().upper()}" for code in codes]),
        lambda codes: [code.tobytes() for code in codes],
        lambda codes: (codes.astype(int) - 128).astype(np.int8),
        lambda codes: codes.view("<u8"),
        lambda codes: codes.view("<u8").ravel(),
    ],
)
def test_codes_are_accepted_in_every_format(convert):
    codes = np.random.default_rng(0).integers(256, size=(5, 8), dtype=np.uint8)
    codes[0, -2:] = 0
    index = FusedIndex.from_codes(convert(codes))
    np.testing.assert_array_equal(index.codes(), codes)
    assert index.search_codes(convert(codes[2:3]), 1).ids.tolist() == [[2]]


@pytest.mark.parametrize(
    ("codes", "message"), [(["abc"], "'abc'"), (["ab", "abcd"], "same length")]
)
def test_invalid_hexadecimal_codes_raise(codes, message):
    with pytest.raises(InputError, match=message):
        FusedIndex.from_codes(codes)


def test_hits_keep_the_metadata_of_the_searched_snapshot():
    index = FusedIndex.from_codes(CODES, list("abc"), {"rank": [7, 8, 9], **METADATA})
    hits = index.neighbors(["c", "a"], 1)
    [radius_hits] = index.neighbors_radius(["a"], 4)
    index.set_metadata(["a"], {"rank": [0]})
    index.close()
    rows = [
        {"query": query, "rank": 1, "id": "abc"[row], "distance": 4, "metadata.rank": 7 + row}
        | {name: values[row] for name, values in METADATA.items()}
        for query, row in (("c", 0), ("a", 1))
    ]
    assert hits.to_arrow().to_pylist() == rows
    assert pickle.loads(pickle.dumps(hits)).to_arrow().to_pylist() == rows
    assert radius_hits.to_arrow().select(["query", "rank"]).to_pydict() == {
        "query": ["a"] * 2,
        "rank": [1, 2],
    }

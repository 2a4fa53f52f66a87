"""A column that is not used cannot make a table unreadable."""

import json
from datetime import time, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fusedindex import InputError, Records, read_features

TITLES = ["Blue in Green", "So What", "Flamenco Sketches"]
VECTORS = [[0.5, 1.5], [2.5, 0.25], [1.25, 3.5]]
BASE = {"id": ["a", "b", "c"], "title": TITLES, "vector": VECTORS}
FAR_FUTURE = pa.array([2**60] * 3, pa.timestamp("us"))
ARROW_COLUMNS = {
    "duration": pa.array([1, 2**62, None], pa.duration("ns")),
    "long duration": pa.array([2**62] * 3, pa.duration("s")),
    "binary": pa.array([b"\xff\xd8a", b"\xff\xd8b", None]),
    "blob": pa.array([bytes([255 - row]) * 99 for row in range(3)]),
    "invalid text": pa.array([b"\xff", b"a", b"b"]).view(pa.string()),
    "far future": FAR_FUTURE,
    "nested far future": pa.ListArray.from_arrays([0, 1, 2, 3], FAR_FUTURE),
    "time": pa.array([time(1), time(2), None], pa.time64("ns")),
    "map": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8())),
    "struct": pa.array([{"bytes": b"\xff", "path": "p"}] * 3),
    "ragged": pa.array([[0.5], [0.5, 1.5], []]),
    "infinite": pa.array([np.inf, np.nan, 1.0]),
}
PYTHON_COLUMNS = {
    "complex": np.array([1j, 2j, 3j]),
    "surrogate": ["\ud800", "a", "b"],
    "objects": [object(), len, {1: {2}}],
    "timedelta64": np.array([1, 2, 3], "m8[m]"),
    "matrices": [np.eye(2), np.eye(3), None],
}


def assert_readable_without_extra(table):
    records = Records(table, ignore_columns="extra")
    assert list(records.metadata) == ["title"]
    assert records.metadata["title"].tolist() == TITLES
    items = read_features([table], ignore_columns="extra", metadata=table)
    assert np.asarray(items["vector"]).tolist() == VECTORS
    assert list(items.metadata) == ["title"]
    assert len(set(records.compute_row_hashes())) == 3


@pytest.mark.parametrize("name", ARROW_COLUMNS)
def test_an_arrow_column_of_any_type_can_be_ignored_or_not_selected(name):
    table = pa.table({"extra": ARROW_COLUMNS[name], **BASE})
    pq.write_table(table, "a.parquet")
    assert_readable_without_extra(table)
    assert_readable_without_extra("a.parquet")
    assert list(Records("a.parquet:title").metadata) == ["title"]
    items = read_features("a.parquet:vector", labels="a.parquet:title", metadata="a.parquet:title")
    assert items.labels.tolist() == TITLES


@pytest.mark.parametrize("name", PYTHON_COLUMNS)
def test_a_python_column_of_any_type_can_be_ignored(name):
    columns = {"extra": PYTHON_COLUMNS[name], **BASE}
    frame = pd.DataFrame(BASE).assign(extra=pd.Series(list(PYTHON_COLUMNS[name]), dtype=object))
    assert list(Records(columns, ignore_columns="extra").metadata) == ["title"]
    assert_readable_without_extra(frame)
    assert_readable_without_extra(frame.to_dict("records"))


def test_polars_and_json_columns_without_an_arrow_form_can_be_ignored(write_text):
    assert_readable_without_extra(
        pl.DataFrame({**BASE, "extra": pl.Series([1] * 3, dtype=pl.Int128)})
    )
    rows = pd.DataFrame(BASE).to_dict("records")
    text = "\n".join(json.dumps({**row, "extra": "\ud800"}) for row in rows)
    assert_readable_without_extra(write_text("a.jsonl", text))


@pytest.mark.parametrize(
    "column", [FAR_FUTURE, ARROW_COLUMNS["invalid text"], PYTHON_COLUMNS["complex"]]
)
def test_an_unreadable_column_that_is_used_is_rejected_by_name(column):
    with pytest.raises(InputError, match="column 'extra' cannot be read"):
        Records({**BASE, "extra": column})


def test_durations_and_binary_text_are_text_and_other_bytes_are_reported():
    lengths = [timedelta(minutes=3), None, timedelta(days=1)]
    table = pa.table({"title": [b"caf\xc3\xa9", b"b", b"c"], "length": lengths})
    records = Records(table.append_column("cover", ARROW_COLUMNS["binary"]))
    assert records.get_record(0) == {"#": 0, "title": "café", "length": "0:03:00"}
    assert "'cover' is left out" in records.remarks[0]


def test_a_corrupt_parquet_page_is_rejected_only_in_a_used_column():
    table = pa.table({**BASE, "extra": ["London", "Paris", "Rome"]})
    pq.write_table(table, path := Path("a.parquet"), write_page_checksum=True, compression="none")
    path.write_bytes(path.read_bytes().replace(b"London", b"Lundon", 1))
    assert_readable_without_extra(path)
    with pytest.raises(InputError, match=r"'extra' cannot be read.*CRC"):
        Records(path)


def test_shards_may_differ_in_an_ignored_column():
    table = pa.table(BASE)
    pq.write_table(table[:1].append_column("extra", [[1]]), "part-0.parquet")
    pq.write_table(table[1:], "part-1.parquet")
    assert_readable_without_extra("part-*.parquet")
    with pytest.raises(InputError, match="shards must be alike"):
        Records("part-*.parquet")

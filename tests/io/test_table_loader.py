"""Every representation of a table gives the same index. An undecodable feature is an error."""

import base64
import json
import uuid
from datetime import UTC, date, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_hexdigest

from fusedindex import FusedIndex, InputError, read_features
from fusedindex.io import formats
from fusedindex.io.paths import TABLE_FORMATS
from fusedindex.io.record_table import read_record_table
from fusedindex.io.table import Table

IDS = [f"doc{row}" for row in range(24)]
METADATA_STRATEGIES = {
    "price": st.integers(-9999, 999_999).map(lambda cents: cents / 100),
    "stock": st.integers(0, 2**40),
    "new": st.booleans(),
    "brand": st.text('ab,;" 猫é', max_size=5).map("<{}>".format),
    "added": st.dates(date(1900, 1, 1), date(2200, 1, 1)),
    "seen": st.datetimes(datetime(1990, 1, 1), datetime(2200, 1, 1), timezones=st.just(UTC)),
    "tags": st.lists(st.sampled_from(["red", "a, b", "it's", "猫"]), min_size=1, max_size=3),
}


def write_csv(columns):
    pd.DataFrame(columns, dtype=object).to_csv("t.csv", index=False)
    return "t.csv"


def write_parquet(columns):
    pq.write_table(pa.table(columns), "t.parquet", row_group_size=5)
    return "t.parquet"


def to_records(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def write_jsonl(columns):
    lines = (json.dumps(record, default=str) + "\n" for record in to_records(columns))
    Path("t.jsonl").write_text("".join(lines), encoding="utf-8")
    return "t.jsonl"


FILE_WRITERS = [write_csv, write_parquet, write_jsonl]
FRAME_BUILDERS = [pd.DataFrame, pl.DataFrame, pa.table, to_records]


@settings(
    max_examples=25,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(data=st.data(), seed=st.integers(0, 99), as_lists=st.booleans(), text_ids=st.booleans())
def test_every_representation_of_a_table_gives_the_same_index(data, seed, as_lists, text_ids):
    rng = np.random.default_rng(seed)
    matrix, numbers = rng.normal(size=(12, 6)), rng.permutation(1000)[:12].tolist()
    ids = [f"é{number}" for number in numbers] if text_ids else numbers
    metadata = {
        name: [data.draw(value), *data.draw(st.lists(st.none() | value, min_size=11, max_size=11))]
        for name, value in METADATA_STRATEGIES.items()
    }
    numeric_columns = {f"f{position}": column.tolist() for position, column in enumerate(matrix.T)}
    feature = {"v": matrix.tolist()} if as_lists else numeric_columns
    table = {"id": ids, **feature, **metadata}
    expected = FusedIndex(32, "lsh").train(matrix).encode(matrix)

    first = data.draw(st.sampled_from(FILE_WRITERS + FRAME_BUILDERS))(table)
    trained = FusedIndex(32, "lsh").train(read_features(first, metadata_columns=list(metadata)))
    trained.save("trained", overwrite=True)
    for build_source in FILE_WRITERS + FRAME_BUILDERS:
        shuffled = build_source(
            {name: table[name] for name in data.draw(st.permutations(list(table)))}
        )
        index = FusedIndex.load("trained")
        items = read_features(shuffled, like=index)
        index.add(items, items.ids, items.metadata)
        np.testing.assert_array_equal(index.codes(), expected)
        assert index.ids().tolist() == ids
        assert index.metadata() == metadata
        if build_source in FRAME_BUILDERS:
            index = FusedIndex.load("trained")
            index.add(shuffled)
            np.testing.assert_array_equal(index.codes(ids), expected)


@pytest.mark.parametrize("names", [list("abcde"), [0, 1, 2, 3, 4]])
def test_reordered_columns_get_the_same_codes_in_every_call(names, matrix):
    frame, labels = pd.DataFrame(matrix, columns=names), np.arange(24) % 3
    FusedIndex(32, "lsh").train(frame).save("index")
    index, reordered = FusedIndex.load("index"), frame.iloc[:, [3, 0, 4, 1, 2]]
    codes = index.encode(matrix)
    reordered.astype(float).to_csv("reordered.csv", index=False)
    for equivalent in (
        reordered,
        {"feature": reordered},
        read_features({"feature": "reordered.csv"}),
    ):
        np.testing.assert_array_equal(index.encode(equivalent), codes)
    index.add(reordered)
    np.testing.assert_array_equal(index.codes(), codes)
    assert not index.search(reordered, 1, rescore=True).distances.any()
    assert all(len(hits.ids) for hits in index.search_radius(reordered, 0))
    scores = (index.evaluate(each, labels=labels).to_dict() for each in (matrix, reordered))
    assert next(scores) == next(scores)


def test_a_frame_row_is_matched_by_name_and_a_missing_column_is_rejected(matrix):
    frame = pd.DataFrame(matrix, columns=list("abcde"))
    index = FusedIndex(32, "lsh").train(frame)
    np.testing.assert_array_equal(index.encode(frame.iloc[3, ::-1]), index.encode(matrix[3]))
    assert index.encode(frame[:0]).shape == (0, 4)
    with pytest.raises(InputError, match=r"lacks columns .* 'b'"):
        index.encode(frame.rename(columns={"b": "z"}))


def test_frame_ids_identify_pairs_and_queries(matrix):
    frame = pd.DataFrame({"id": np.arange(24)[::-1], "v": list(matrix)})
    pairs = np.arange(24).reshape(12, 2)[:8]
    by_id = FusedIndex(16, "reliability").train(frame, pairs=pairs)
    by_row = FusedIndex(16, "reliability").train(matrix, pairs=23 - pairs)
    np.testing.assert_array_equal(by_id.encode(matrix), by_row.encode(matrix))
    by_other_rows = FusedIndex(16, "reliability").train(matrix, pairs=pairs)
    assert not np.array_equal(by_id.encode(matrix), by_other_rows.encode(matrix))
    by_id.add(frame)
    assert by_id.search(frame[:2], 1).to_arrow()["query"].to_pylist() == [23, 22]


def test_frames_with_different_id_orders_are_rejected(matrix):
    frame = pl.DataFrame({"id": IDS, "v": matrix})
    with pytest.raises(InputError, match="differently"):
        FusedIndex(8, "lsh").train({"a": frame, "b": frame.reverse()})


def test_a_dataset_is_read_with_its_row_selection_applied(matrix):
    class Dataset:
        column_names = ("id", "v")

        def __len__(self):
            return 2

        def with_format(self, name):
            assert name == "arrow"
            return pa.table({"id": IDS, "v": matrix.tolist()}).take([5, 2])

    items = read_features(Dataset())
    assert (items.ids.tolist(), items["v"][:].tolist()) == (
        ["doc5", "doc2"],
        matrix[[5, 2]].tolist(),
    )


def make_formatter(separator, brackets="", template="{}"):
    """Return a function that prints a vector, with each value formatted by `template`."""

    def format_vector(row):
        return brackets[:1] + separator.join(map(template.format, row.tolist())) + brackets[1:]

    return format_vector


VECTOR_FORMATTERS = {
    "list": make_formatter(", ", "[]"),
    "NumPy's str": lambda row: np.array2string(row, 30, floatmode="unique"),
    "NumPy's repr": lambda row: f"array({row.tolist()}, dtype=float32)",
    "NumPy's scalars": make_formatter(", ", "[]", "np.float32({})"),
    "tensor": lambda row: f"tensor([{row.tolist()}], device='cuda:0', grad_fn=<AddBackward0>)",
    "PostgreSQL": make_formatter(",", "{}"),
    "tuple": make_formatter(", ", "()"),
    "spaces": make_formatter(" "),
    "commas": make_formatter(","),
    "semicolons": make_formatter(";"),
    "hex": lambda row: f"\\x{row.tobytes().hex()}",
    "bytes": lambda row: str(row.tobytes()),
    "base64": lambda row: base64.b64encode(row.tobytes()).decode(),
}


@pytest.mark.parametrize("write", [*FILE_WRITERS, pd.DataFrame])
@pytest.mark.parametrize("vector_format", VECTOR_FORMATTERS)
def test_printed_vectors_are_decoded(vector_format, write, matrix):
    cells = list(map(VECTOR_FORMATTERS[vector_format], matrix))
    items = read_features(write({"id": IDS, "n_tokens": [7, 9] * 12, "e": cells}))
    assert list(items) == ["e"]
    np.testing.assert_array_equal(items["e"][:].astype(np.float32), matrix)


@pytest.mark.parametrize(
    "column",
    [
        lambda matrix: [row.tobytes() for row in matrix],
        lambda matrix: pa.FixedShapeTensorArray.from_numpy_ndarray(matrix),
        lambda matrix: matrix[:, None].tolist(),
        lambda matrix: [{"text": row} for row in matrix.tolist()],
        lambda matrix: pa.array([str(row) for row in matrix.tolist()]).dictionary_encode(),
    ],
)
def test_vectors_are_decoded_from_every_arrow_type(column, matrix):
    tokens = {"input_ids": [[101, 7, 102]] * 24, "attention_mask": [[1, 1, 1]] * 24}
    path = write_parquet({"n_tokens": [7, 9] * 12, "e": column(matrix), **tokens})
    (source,) = read_features(path).values()
    np.testing.assert_array_equal(source[:], matrix)


@pytest.mark.parametrize(
    ("name", "cell", "cause"),
    [
        ("e", lambda row: str(np.tile(row, 400)), "cut short"),
        ("e", lambda row: np.tile(row / 3, 4).astype(np.float64).tobytes()[1:], "no float32"),
        ("e", lambda row: np.tile(row, 4).astype(np.float16).tobytes(), "no float32"),
        ("e", lambda row: (row.astype(np.float64) / 3).tobytes(), "no float32"),
        ("e", lambda row: [row.tolist()] * 2, "no list of numbers"),
        ("e", lambda row: f"{{1:{row[0]},7:{row[1]}}}/9", "no list of numbers"),
        ("e", lambda row: {"indices": [1, 7], "values": row[:2].tolist()}, "no list of numbers"),
        ("embedding", lambda row: "see the other file", "no list of numbers"),
        ("input_ids", lambda row: [101, 7, 102], "a model must"),
        ("image", lambda row: b"\x89PNG" * int(9 + 5 * abs(row[0])), "a model must"),
        ("path", lambda row: {"of": f"vectors/{row[0]}.npy"}, "a model must"),
        ("text", lambda row: f"a text about the number {row[0]}", "a model must"),
    ],
)
def test_an_undecodable_feature_column_is_rejected_by_name(name, cell, cause, matrix):
    path = write_parquet({"id": IDS, "n_tokens": range(50, 74), name: list(map(cell, matrix))})
    with pytest.raises(InputError, match=f"column '{name}.*{cause}"):
        read_features(path)
    assert read_features(f"{path}:n_tokens").n_items == 24


def test_a_short_list_does_not_displace_numbered_columns(matrix):
    table = pd.DataFrame(matrix).add_prefix("f").assign(box=[[0.5, 1.5]] * 24)
    with pytest.raises(InputError, match="column 'f0' and its like"):
        read_features(table)
    np.testing.assert_array_equal(read_features(table, ignore_columns="box")["feature"], matrix)


def test_columns_of_true_and_false_are_numbers_in_every_format(matrix):
    table = {"a": matrix[:, 0].tolist(), "b": (matrix[:, 1] > 0).tolist()}
    for write in FILE_WRITERS:
        np.testing.assert_array_equal(
            read_features(write(table))["t"], np.c_[matrix[:, 0], matrix[:, 1] > 0]
        )


def test_a_float_column_named_like_ids_stays_in_the_feature(matrix):
    frame = pd.DataFrame(matrix, columns=["file", "id", "key", "name", "url"])
    assert FusedIndex(8, "lsh").train(frame).info()["features"] == {"feature": 5}


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(1, 25, name="id"),
        pd.RangeIndex(5, 29),
        pd.Index(range(90, 18, -3)).copy("customer"),
    ],
)
def test_the_row_index_of_a_frame_gives_the_ids(index, matrix):
    frame = pd.DataFrame(matrix, index).add_prefix("f")
    frame.to_parquet("a.parquet")
    frame.to_parquet("b.parquet", index=True)
    for table in ("a.parquet", "b.parquet", frame):
        items = read_features({"x": table})
        assert items.ids.tolist() == index.tolist()
        np.testing.assert_array_equal(items["x"], matrix)


@pytest.mark.parametrize("duplicate_after_head", [False, True])
def test_the_id_column_is_the_one_without_duplicates(duplicate_after_head):
    groups = [*range(149), 0] if duplicate_after_head else [0, 1] * 75
    table = {"group_id": groups, "product_id": range(500, 650), "v": [[0.5, 1.5]] * 150}
    assert read_features(write_csv(table)).ids.tolist() == list(range(500, 650))


@pytest.mark.parametrize("read", [read_features, lambda table: table])
def test_an_index_saves_the_name_of_its_id_column(read):
    table = pd.DataFrame({"group_id": [0, 0, 1], "sku": [5, 6, 7], "v": list(np.eye(3))})
    index = FusedIndex(8, "lsh").train(read(table))
    index.add(table[:1])
    assert index.ids().tolist() == read_features(table[:1], like=index).ids.tolist() == [5]


def test_float_and_uuid_ids_are_converted(matrix):
    floats = {"id": np.arange(24) * 7.0, "v": matrix.tolist()}
    for write in FILE_WRITERS:
        assert read_features(write(floats)).ids.tolist() == list(range(0, 168, 7))
    ids = [uuid.UUID(int=number << 70) for number in range(24)]
    typed = pa.array([each.bytes for each in ids], pa.uuid())
    for table in (
        write_parquet({"id": typed, "v": matrix.tolist()}),
        pd.DataFrame({"id": ids, "v": list(matrix)}),
    ):
        assert read_features(table).ids.tolist() == list(map(str, ids))


@pytest.mark.parametrize("build_source", [*FILE_WRITERS, *FRAME_BUILDERS, dict])
def test_a_record_table_has_its_ids_and_metadata(build_source):
    metadata = {"name": ["Desk lamp", "Rug"], "price": [1.5, None], "day": [date(2024, 1, 31)] * 2}
    records = read_record_table(build_source({"sku": ["p", "q"], **metadata}))
    assert (records.ids.tolist(), records.id_column) == (["p", "q"], "sku")
    assert {
        name: pa.array(values, from_pandas=True).to_pylist()
        for name, values in records.convert_metadata({}).items()
    } == metadata
    assert read_record_table(build_source(metadata)).ids is None


def test_one_reader_function_serves_features_labels_and_records(matrix, monkeypatch):
    def open_arrow_file(path, options, hints):
        return Table.from_arrow(path, pa.ipc.open_file(path).read_all())

    monkeypatch.setitem(formats.READERS, "parquet", open_arrow_file)  # reuses its suffix
    table = pa.table({"id": IDS, "label": ["cat", "dog"] * 12, "v": matrix.tolist()})
    with pa.ipc.new_file("t.pq", table.schema) as writer:
        writer.write_table(table)

    items = read_features("t.pq", labels="t.pq")
    np.testing.assert_array_equal(items["v"][:], matrix)
    assert items.labels.tolist() == table["label"].to_pylist()
    assert read_record_table("t.pq").ids.tolist() == IDS


def test_every_table_format_has_a_reader():
    assert formats.READERS.keys() == set(TABLE_FORMATS.values())


def test_a_loaded_table_has_its_struct_fields_as_columns():
    table = Table.from_arrow("t", pa.table({"address": [{"street": "High St", "number": 5}]}))
    assert table.names == ["address.street", "address.number"]


def test_a_version_1_index_has_its_layout_in_its_notes(matrix):
    frame = pd.DataFrame(matrix, columns=list("abcde"))
    index = FusedIndex(32, "lsh").train(matrix)
    index.notes["files"] = {"roles": {}, "columns": {"feature": list("abcde")}}
    index.save("old")
    body = json.loads(Path("old/manifest.json").read_bytes()) | {"version": 1}
    body = {k: v for k, v in body.items() if k not in ("method", "seed", "layout", "checksum")}
    checksum = xxh3_64_hexdigest(json.dumps(body, separators=(",", ":")).encode())
    Path("old/manifest.json").write_bytes(json.dumps({**body, "checksum": checksum}).encode())
    with FusedIndex.edit("old") as old:
        old.add(frame.iloc[:, ::-1])
    np.testing.assert_array_equal(FusedIndex.load("old").codes(), index.encode(matrix))

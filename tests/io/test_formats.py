"""Every format round-trips the values that its own library wrote."""

import json
import os
import pickle
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file
from scipy import io, sparse

from fusedindex import FusedIndexError, InputError, read_features
from fusedindex.io.sources import to_dense


def to_frame(matrix):
    return pd.DataFrame(matrix.astype(float)).add_prefix("f")


def write_hdf5(path, matrix):
    with h5py.File(path, "w") as file:
        file.create_dataset("group/x", data=matrix, compression="gzip")


def write_vecs(path, matrix):
    np.column_stack([np.full(len(matrix), matrix.shape[1], "<i4").view("<f4"), matrix]).tofile(path)


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")


def write_matlab_v73(path, **variables):
    """Write `variables` as MATLAB v7.3 does: matrices transposed, and cells as references."""
    with h5py.File(path, "w", userblock_size=512) as file:

        def write_variable(name, value):
            if sparse.issparse(value):
                group, value = file.create_group(name), value.tocsc()
                group.attrs["MATLAB_sparse"] = np.uint64(value.shape[0])
                group["data"], group["ir"], group["jc"] = value.data, value.indices, value.indptr
            elif isinstance(value, list):
                cells = [
                    write_variable(f"#refs#/{name}{index}", cell).ref
                    for index, cell in enumerate(value)
                ]
                file.create_dataset(name, data=[cells], dtype=h5py.ref_dtype)
            elif isinstance(value, str):
                file[name] = np.frombuffer(value.encode("utf-16-le"), "<u2")[:, None]
                file[name].attrs["MATLAB_class"] = np.bytes_("char")
            else:
                file[name] = value.T
            return file[name]

        for name, value in variables.items():
            write_variable(name, value)


WRITERS = {
    "x.npy": np.save,
    "by_column.npy": lambda path, matrix: np.save(path, np.asfortranarray(matrix)),
    "big_endian.npy": lambda path, matrix: np.save(path, matrix.astype(">f4")),
    "x.npz": np.savez,
    "packed.npz": lambda path, matrix: np.savez_compressed(path, x=matrix),
    "by_column.npz": lambda path, matrix: np.savez_compressed(path, x=np.asfortranarray(matrix)),
    "sparse.npz": lambda path, matrix: sparse.save_npz(path, sparse.csc_array(matrix)),
    "x.h5": write_hdf5,
    "x.fvecs": write_vecs,
    "x.mat": lambda path, matrix: io.savemat(path, {"x": matrix}),
    "sparse.mat": lambda path, matrix: io.savemat(
        path, {"x": sparse.csc_array(matrix.astype(float))}
    ),
    "struct.mat": lambda path, matrix: io.savemat(path, {"data": {"x": matrix}, "options": {}}),
    "new.mat": lambda path, matrix: write_matlab_v73(path, x=matrix),
    "new_sparse.mat": lambda path, matrix: write_matlab_v73(path, x=sparse.csc_array(matrix)),
    "x.csv": lambda path, matrix: to_frame(matrix).to_csv(path),
    "x.CSV.gz": lambda path, matrix: to_frame(matrix).to_csv(path, index=False),
    "x.tsv": lambda path, matrix: to_frame(matrix).to_csv(
        path, sep="\t", header=False, index=False
    ),
    "x.txt": lambda path, matrix: np.savetxt(path, matrix, header="a b c d e"),
    "lists.csv": lambda path, matrix: pd.DataFrame({"v": matrix.tolist()}).to_csv(path),
    "x.parquet": lambda path, matrix: to_frame(matrix).to_parquet(path, row_group_size=7),
    "lists.parquet": lambda path, matrix: pd.DataFrame({"v": list(matrix)}).to_parquet(path),
    "fixed.parquet": lambda path, matrix: pq.write_table(
        pa.table({"v": pa.FixedSizeListArray.from_arrays(matrix.ravel(), 5)}),
        path,
        row_group_size=9,
    ),
    "x.jsonl": lambda path, matrix: write_jsonl(path, ({"v": row} for row in matrix.tolist())),
    "bare.jsonl": lambda path, matrix: write_jsonl(path, matrix.tolist()),
    "x.json": lambda path, matrix: Path(path).write_text(
        json.dumps(matrix.tolist(), indent=1), "utf-8"
    ),
    "lines.json": lambda path, matrix: write_jsonl(path, ({"v": row} for row in matrix.tolist())),
    "wrapped.json": lambda path, matrix: write_jsonl(
        path, [{"data": [{"v": row} for row in matrix.tolist()]}]
    ),
    "columns.json": lambda path, matrix: write_jsonl(path, [{"v": matrix.tolist()}]),
    "x.safetensors": lambda path, matrix: save_file({"x": matrix}, path),
    "n_1_d.npy": lambda path, matrix: np.save(path, matrix[:, None]),
    "flat.jsonl": lambda path, matrix: write_jsonl(path, to_frame(matrix).to_dict("records")),
}


@pytest.mark.parametrize("name", WRITERS)
def test_row_ranges_round_trip_before_and_after_pickling(name, matrix, small_chunks, monkeypatch):
    WRITERS[name](name, matrix)
    (source,) = read_features(name).values()
    pickled = pickle.dumps(source)
    monkeypatch.chdir("/")
    for opened in (source, pickle.loads(pickled)):
        assert opened.shape == matrix.shape
        for start, stop in [(0, 3), (3, 17), (20, 99), (2, 4), (5, 5), (0, 24)]:
            np.testing.assert_array_equal(to_dense(opened[start:stop]), matrix[start:stop])


@pytest.mark.parametrize("name", ["x.npy", "packed.npz", "x.h5", "x.csv", "x.parquet", "new.mat"])
def test_source_pickles_without_its_rows(name):
    matrix = np.random.default_rng(0).normal(size=(5000, 5))
    WRITERS[name](name, matrix)
    assert len(pickle.dumps(read_features(name).features)) < matrix.nbytes / 4


@pytest.mark.parametrize("name", [name for name in WRITERS if name[-3:] not in "csv tsv txt"])
def test_truncated_file_error_names_the_file(name, matrix):
    WRITERS[name](name, matrix)
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: len(content) * 2 // 3 - 1])
    with pytest.raises(FusedIndexError, match=name):
        next(iter(read_features(name).values()))[:]


def test_bvecs_values_are_unsigned_bytes():
    np.array([[2, 0, 0, 0, 7, 255], [2, 0, 0, 0, 9, 1]], np.uint8).tofile("x.bvecs")
    assert read_features("x.bvecs")["x"][:].tolist() == [[7, 255], [9, 1]]


def test_nothing_is_unpickled(matrix):
    class UnpickleDetector:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    objects = np.array([UnpickleDetector()] * len(matrix))
    np.save("objects.npy", objects)
    np.savez("data.npz", x=matrix, labels=objects)
    for files, labels in (("objects.npy", None), ("data.npz", "data.npz")):
        with pytest.raises(InputError, match="pickled"):
            read_features(files, labels=labels)
    assert not Path("unpickled").exists()


def test_feature_names_come_from_the_user_the_array_or_the_file(matrix):
    np.savez(
        "both.npz",
        gist=matrix,
        sift=matrix,
        labels=np.arange(24) % 3,
        ids=np.arange(24) + 5,
        note="hi",
    )
    np.save("colour=1.npy", matrix)
    np.save("size.npy", matrix[:, 0])
    items = read_features(["both.npz", "colour=1.npy", "size.npy", "again=both.npz:sift"])
    assert {name: rows.shape[1] for name, rows in items.items()} == {
        "gist": 5, "sift": 5, "colour=1": 5, "size": 1, "again": 5
    }  # fmt: skip
    assert items.ids.tolist() == list(range(5, 29))
    assert items.labels is None
    assert items.unused == ["--labels both.npz"]


def test_arrays_with_the_same_name_are_named_after_their_files(matrix):
    np.savez("gist.npz", data=matrix)
    np.savez("sift.npz", data=matrix)
    assert list(read_features(["gist.npz", "sift.npz"])) == ["gist", "sift"]


@pytest.mark.parametrize("is_v73", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_matlab_cell_array_gives_one_feature_per_cell(is_v73, is_transposed, matrix):
    square, labels = np.random.default_rng(1).normal(size=(24, 24)), np.arange(24.0)[None] % 3 + 1
    views = [view.T if is_transposed else view for view in (matrix, square)]
    ids = [f"é{row}" for row in range(24)]
    if is_v73:
        write_matlab_v73("a.mat", X=views, gnd=labels, ids=ids, readme="hello")
    else:
        cells = {"X": np.fromiter(views, object), "ids": np.array(ids, object)}
        io.savemat("a.mat", {**cells, "gnd": labels, "readme": "hello"})
    items = read_features("a.mat", labels="a.mat:gnd")
    assert list(items) == ["X1", "X2"]
    np.testing.assert_array_equal(items["X1"], matrix)
    np.testing.assert_array_equal(items["X2"], square)
    assert items.labels.tolist() == [1, 2, 3] * 8
    assert items.ids.tolist() == ids


def test_y_is_a_feature_unless_it_holds_classes(matrix):
    io.savemat("views.mat", {"X": matrix, "Y": 2 * matrix})
    io.savemat("one_hot.mat", {"X": matrix, "Y": np.eye(3)[np.arange(24) % 3]})
    assert list(read_features("views.mat")) == ["X", "Y"]
    assert list(read_features("one_hot.mat")) == ["X"]


def test_member_suffix_transposes_an_array(matrix):
    np.savez("a.npz", x=matrix.T)
    np.testing.assert_array_equal(read_features("a.npz:x.T")["x"], matrix)


@pytest.mark.parametrize("suffix", [".npy", ".csv", ".parquet"])
@pytest.mark.parametrize("spec", ["gist", "gist/part-*"])
def test_shards_are_read_in_natural_order(suffix, spec, matrix, small_chunks):
    Path("gist").mkdir()
    Path("gist/_SUCCESS").touch()
    for number in range(12):
        WRITERS[f"x{suffix}"](f"gist/part-{number}{suffix}", matrix[2 * number : 2 * number + 2])
    items = read_features({"gist": spec})
    assert items.ids is None
    np.testing.assert_array_equal(items["gist"], matrix)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(items["gist"].shards[3])), matrix[6:8])


def test_shard_count_may_exceed_the_open_file_limit(matrix):
    resource = pytest.importorskip("resource")
    for number in range(300):
        np.save(f"x{number}.npy", matrix)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (250, limits[1]))
    try:
        np.testing.assert_array_equal(read_features("x*.npy")["x"], np.tile(matrix, (300, 1)))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_different_features_are_not_read_as_shards(matrix, write_text):
    np.save("gist.npy", matrix)
    np.save("sift.npy", matrix)
    with pytest.raises(InputError, match=r"gist\.npy and sift\.npy"):
        read_features(".")
    write_text("p1.csv", "a,b\n1.5,2\n")
    write_text("p2.csv", "b,a\n2,1.5\n")
    assert read_features({"p": "p*.csv"})["p"][:].tolist() == [[1.5, 2]] * 2
    write_text("p3.csv", "a,c\n2,1.5\n")
    with pytest.raises(InputError, match="shards must be alike"):
        read_features("p*.csv")


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.csv"])
def test_list_columns_are_features_and_null_is_a_masked_row(name):
    table = pd.DataFrame(
        {
            "id": ["p", "q", "r"],
            "text": [[1.0, 2.0], None, [5.0, 6.0]],
            "image": [[1.5], [2.5], [3.5]],
            "price": [9.5, 8.5, 7.5],
        }
    )
    if name == "a.jsonl":
        table.to_json(name, orient="records", lines=True)
    else:
        (table.to_csv if name == "a.csv" else table.to_parquet)(name)
    items = read_features(name, metadata=name)
    assert list(items) == ["text", "image"]
    assert items["text"][:].tolist() == [[1, 2], [None, None], [5, 6]]
    assert items.ids.tolist() == ["p", "q", "r"]
    assert {key: list(values) for key, values in items.metadata.items()} == {
        "price": [9.5, 8.5, 7.5]
    }


def test_ragged_lists_raise_even_if_the_total_length_fits():
    lists = [[1.0, 2.0], [3.0], [4.0, 5.0, 6.0]]
    pd.DataFrame({"v": lists}).to_parquet("a.parquet")
    write_jsonl("a.jsonl", lists)
    with pytest.raises(InputError, match="row 1: column 'v' has 1 values"):
        read_features("a.parquet")["v"][:]
    with pytest.raises(InputError, match=r"line 2: .* has 1 values"):
        read_features("a.jsonl")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("absent.npy", "no file matches absent.npy"),
        ("a.doc", "no known format"),
        ("a.xlsx", "a.xlsx is damaged"),
        ("cube.npy", r"shape \(2, 2, 2\)"),
        ("words.npy", "real numbers"),
        ("a.npz", "'y2' has 3 rows, but 'x' has 24"),
        ("a.npz:z", "no array 'z'"),
        ("one=b.npz", "select the one to name 'one'"),
    ],
)
def test_invalid_input_raises(spec, message, matrix):
    Path("a.doc").touch()
    Path("a.xlsx").touch()
    np.save("cube.npy", np.ones((2, 2, 2)))
    np.save("words.npy", [["a"]])
    np.savez("a.npz", x=matrix, y2=matrix[:3])
    np.savez("b.npz", p=matrix, q=matrix)
    with pytest.raises(FusedIndexError, match=message):
        read_features(spec)


@pytest.mark.parametrize(
    ("name", "n_items", "widths"),
    [
        ("mat/100Leaves.mat", 1600, [64, 64, 64]),
        ("mat/WikipediaArticles.mat", 693, [128, 10]),
        ("mat/3sources.mat", 169, [3560, 3631, 3068]),
        ("mat/UCIdermatology.mat", 366, [11, 22]),
        ("nlupp.npz", 2718, [384, 384, 256]),
    ],
)
def test_real_dataset_shapes(data_directory, name, n_items, widths):
    items = read_features(data_directory / name, labels=data_directory / name)
    assert [rows.shape for rows in items.values()] == [(n_items, width) for width in widths]
    assert len(items.labels) == n_items


def test_mfeat_header_and_label_column_are_not_features(data_directory):
    files = [data_directory / f"mfeat/mfeat-{name}.csv" for name in ("mor", "pix")]
    items = read_features(files, label_column=-1)
    assert [rows.shape for rows in items.values()] == [(2000, 6), (2000, 240)]
    assert np.bincount(items.labels).tolist() == [200] * 10


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="the system has no named pipes")
def test_named_pipe_raises():
    os.mkfifo("pipe.csv")
    with pytest.raises(InputError, match="pipe"):
        read_features("pipe.csv")


def test_bfloat16_tensors(matrix):
    upper_halves = (matrix.view(np.uint32) >> 16).astype("<u2")
    entry = {"dtype": "BF16", "shape": matrix.shape, "data_offsets": [0, upper_halves.nbytes]}
    header = json.dumps({"e": entry}).encode()
    Path("a.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + upper_halves.tobytes()
    )
    np.testing.assert_allclose(read_features("a.safetensors")["e"], matrix, rtol=2**-7)


def test_reading_a_memory_map_does_not_grow_resident_memory():
    np.save("x.npy", np.ones((1 << 15, 256), np.float32))
    source, process = read_features("x.npy")["x"], psutil.Process()
    initial_rss = process.memory_info().rss
    assert sum(source[row : row + 1024].sum() for row in range(0, 31 << 10, 1024)) == 31 << 18
    assert process.memory_info().rss - initial_rss < 8 << 20


def test_hdf5_links_and_virtual_datasets(matrix):
    layout = h5py.VirtualLayout(matrix.shape, matrix.dtype)
    for half in (0, 1):
        write_hdf5(f"s{half}.h5", matrix[12 * half :][:12])
        layout[12 * half : 12 * half + 12] = h5py.VirtualSource(f"s{half}.h5", "group/x", (12, 5))
    write_hdf5("whole.h5", matrix)
    with h5py.File("a.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
        file["linked"], file["loop"] = h5py.ExternalLink("whole.h5", "group/x"), h5py.SoftLink("/")
    rows = {name: source[:].tolist() for name, source in read_features("a.h5").items()}
    assert rows == {"linked": matrix.tolist(), "v": matrix.tolist()}
    for deleted_path, message in (("s1.h5", r"s1\.h5"), ("whole.h5", "'linked' has no target")):
        Path(deleted_path).unlink()
        with pytest.raises(InputError, match=message):
            read_features("a.h5")


def test_hive_partitions_add_a_column_and_empty_shards_are_skipped(matrix):
    table = pa.table({"id": range(24), "year": [2020, 2021] * 12, **to_frame(matrix)})
    pq.write_to_dataset(table, "hive", partition_cols=["year"])
    Path("hive/year=2019").mkdir()
    pq.write_table(table.drop_columns("year")[:0], "hive/year=2019/part-0.parquet")
    items = read_features("hive", metadata_columns="year")
    np.testing.assert_array_equal(items["hive"], matrix[items.ids])
    assert items.metadata["year"].tolist() == (2020 + items.ids % 2).tolist()
    assert read_features("hive")["hive"].shape == matrix.shape


def test_word2vec_words_are_ids(matrix, write_text):
    words = ["the", ",", '"', "1990", "id", "</s>", '"x', *map("w{}".format, range(17))]
    lines = (
        f"{word} {' '.join(map(str, row))} \n" for word, row in zip(words, matrix, strict=True)
    )
    items = read_features(write_text("a.vec", "24 5\n" + "".join(lines)))
    assert items.ids.tolist() == words
    np.testing.assert_allclose(items["a"], matrix, rtol=1e-6)


def test_workbook_title_empty_rows_and_sheets(matrix):
    table = to_frame(matrix).assign(id=range(100, 124), day=pd.Timestamp("2024-01-31 09:30"))
    with pd.ExcelWriter("a.xlsx") as workbook:
        pd.DataFrame([["Export"]]).to_excel(workbook, sheet_name="items", header=False, index=False)
        table.reindex([0, -1, *range(1, 24)]).to_excel(
            workbook, sheet_name="items", startrow=2, startcol=1, index=False
        )
        table[:2].to_excel(workbook, sheet_name="more", index=False)
    items = read_features("a.xlsx", metadata_columns="day")
    np.testing.assert_allclose(items["a"], matrix, rtol=1e-12)
    assert items.ids.tolist() == list(range(100, 124))
    assert set(items.metadata["day"]) == {pd.Timestamp("2024-01-31 09:30")}
    assert read_features("a.xlsx:more").n_items == 2


def test_cells_may_exceed_the_csv_field_size_limit():
    matrix = np.random.default_rng(0).random((3, 9000))
    pd.DataFrame({"v": matrix.tolist(), "text": "word\n" * 40_000}).to_csv("a.csv", index=False)
    np.testing.assert_array_equal(read_features("a.csv")["v"], matrix)


def test_input_that_needs_preprocessing_raises_with_a_hint(write_text):
    Path("photos/cats").mkdir(parents=True)
    Path("photos/cats/1.jpg").touch()
    for spec, message in [
        ("photos", "holds images"),
        ("photos/cats/*.jpg", "are images"),
        (write_text("a.json", '{"p": {"a": 1.5}, "q": {"a": 2.5}}'), "items or columns"),
        (write_text("b.json", '{"p": [1.5, 2.5], "q": [2.5, 3.5]}'), "items or columns"),
        (write_text("b.csv", "title,price\nA lamp,5\nA rug,7\nA mat,9\n"), "column 'title'"),
        (write_text("a.txt", "0 2:0.5 7:1.5\n1 1:2.5\n"), "LIBSVM"),
        (write_text("a.csv", "id,title\n1,A lamp\n2,A rug\n"), "turn text into vectors"),
    ]:
        with pytest.raises(InputError, match=message):
            read_features(spec)

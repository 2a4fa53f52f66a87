"""Rows are aligned across feature, label, pair, id and metadata files."""

import numpy as np
import pandas as pd
import pytest
from scipy import io, sparse

from fusedindex import InputError, read_features
from fusedindex.io.reader import read_ids
from fusedindex.io.sources import to_dense

ITEMS_CSV = "id,a\n007,0.5\n7,1.5\né,2.5\nd,3.5\n"


@pytest.fixture
def file_with_ids(write_text):
    return write_text("items.csv", ITEMS_CSV)


@pytest.fixture
def file_without_ids():
    np.save("items.npy", [[0.5], [1.5], [2.5], [3.5]])
    return "items.npy"


@pytest.mark.parametrize("name", ["b.csv", "b.parquet", "b.npz", "b.mat"])
def test_features_are_joined_by_id(name, matrix, small_chunks):
    ids = np.array([f"n{row}" for row in range(24)])
    order = np.random.default_rng(0).permutation(24)
    table = pd.DataFrame(matrix.astype(float), pd.Index(ids, name="photo")).add_prefix("f")
    table.to_csv("a.csv")
    table.iloc[order].to_csv("b.csv")
    table.iloc[order].to_parquet("b.parquet")
    np.savez_compressed("b.npz", b=matrix[order], ids=ids[order])
    io.savemat("b.mat", {"b": sparse.csc_array(matrix[order].astype(float)), "ids": ids[order]})
    items = read_features(["a.csv", name])
    assert items.ids.tolist() == ids.tolist()
    np.testing.assert_array_equal(to_dense(items["b"][:]), matrix)


def test_shuffled_row_index_joins_and_default_row_index_is_dropped(matrix):
    table = pd.DataFrame(matrix.astype(float))
    table.to_csv("a.csv")
    table.sample(frac=1, random_state=0).to_csv("b.csv")
    assert read_features("a.csv").ids is None
    np.testing.assert_array_equal(read_features(["a.csv", "b.csv"])["b"], matrix)


def test_id_missing_from_one_file_is_a_masked_row(file_with_ids, write_text):
    write_text("b.csv", "id,b\nnew,9.5\n7,8.5\n")
    with pytest.raises(InputError, match=r"b\.csv, line 2: .* --allow-missing"):
        read_features([file_with_ids, "b.csv"])
    items = read_features([file_with_ids, "b.csv"], allow_missing=True)
    assert items.ids.tolist() == ["007", "7", "é", "d", "new"]
    assert items["items"][:].tolist() == [[0.5], [1.5], [2.5], [3.5], [None]]
    assert items["b"][:].tolist() == [[None], [8.5], [None], [None], [9.5]]


def test_file_without_ids_needs_explicit_ids_if_orders_differ(
    file_with_ids, file_without_ids, write_text
):
    write_text("b.csv", "id,b\nd,3.5\né,2.5\n7,1.5\n007,0.5\n")
    files = {"a": file_with_ids, "b": "b.csv", "c": file_without_ids}
    with pytest.raises(InputError, match=r"order of items\.npy is ambiguous"):
        read_features(files)
    items = read_features(files, ids=file_with_ids)
    assert items["a"][:].tolist() == items["b"][:].tolist() == items["c"][:].tolist()


@pytest.mark.parametrize(
    ("first", "second", "options", "message"),
    [
        ("a\n0.5\n1.5\n", "b\n0.5\n", {}, r"b\.csv has 1 rows, but a\.csv has 2"),
        ("id,a\np,0.5\n", "id,b\nq,0.5\n", {"allow_missing": True}, "none of its ids"),
        ("a,c\n0.5,1\n1.5,2\n", "b,c\n0.5,2\n1.5,1\n", {"label_column": -1}, "misaligned"),
        ("a,shop_id\n.5,1\n.5,1\n.5,2\n", "b,shop_id\n.5,1\n.5,2\n.5,1\n", {}, "misaligned"),
        ("a\n0.5\n", "b\n0.5\n", {"id_column": "sku"}, "no file has a column 'sku'"),
    ],
)
def test_misaligned_files_raise(first, second, options, message, write_text):
    with pytest.raises(InputError, match=message):
        read_features([write_text("a.csv", first), write_text("b.csv", second)], **options)


@pytest.mark.parametrize(
    "text",
    [
        "cat\ndog\ncat\nhot dog\n",
        "label\ncat\ndog\ncat\nhot dog\n",
        "species\ncat\ndog\ncat\nhot dog\n",
        "0\ncat\ndog\ncat\nhot dog\n",
        ",0\n0,cat\n1,dog\n2,cat\n3,hot dog\n",
        "ID,species\nd,hot dog\ne\u0301,cat\nother,cow\n7,dog\n007,cat\n",
        "7,dog\nd,hot dog\né,cat\n007,cat\n",
        "species,photo_id\nhot dog,d\ncat,é\ndog,7\ncat,007\n",
        "id,seen,Label\nd,1,hot dog\né,0,cat\n7,0,dog\n007,1,cat\n",
    ],
)
def test_label_file_layouts(text, file_with_ids, write_text):
    labels = read_features(file_with_ids, labels=write_text("labels.csv", text)).labels
    assert labels.tolist() == ["cat", "dog", "cat", "hot dog"]


@pytest.mark.parametrize("text", ["0\n1\n0\n2\n", "0\n0\n1\n0\n2\n", "0.0\n1e0\n0\n2.0\n"])
def test_row_count_distinguishes_label_0_from_header_0(text, file_without_ids, write_text):
    assert read_features(
        file_without_ids, labels=write_text("labels.txt", text)
    ).labels.tolist() == [
        0,
        1,
        0,
        2,
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.csv", "cat,dog\n1,0\nyes,yes\n0,0\n0,1\n"),
        ("labels.csv", "1,0\n1,1\n0,0\n0,1\n"),
        ("labels.csv", """labels\n['cat']\n"['cat', 'dog']"\n[]\n"[""dog""]"\n"""),
        ("labels.jsonl", '["cat"]\n["cat", "dog"]\n[]\n["dog"]\n'),
        ("labels.jsonl", "".join(f'{{"labels": {row}}}\n' for row in ([4], [4, 9], [], [9]))),
    ],
)
def test_multilabel_files_give_an_indicator_matrix(name, text, file_without_ids, write_text):
    labels = read_features(file_without_ids, labels=write_text(name, text)).labels
    assert labels.tolist() == [[1, 0], [1, 1], [0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nb\na\n", "3 rows for 4 items"),
        ("1\n2\n1\n2\n1\n", "5 rows for 4 items"),
        ("id,label\n007,a\n7,b\né,a\n", "no row for the id 'd'"),
        ("id,label\n007,a\n7,\né,a\nd,b\n", "line 3: column 'label' has no value"),
        ("id,label\n007,a\n7,b\n7,a\nd,b\n", "line 4: .* ids must differ"),
        ("file,label\np.jpg,a\nq.jpg,b\nr.jpg,a\ns.jpg,b\n", "items have ids such as '007'"),
        ("id,kind,size\n007,a,s\n7,b,s\né,a,m\nd,b,m\n", r"labels\.csv:COLUMN"),
        ("0.31\n0.77\n0.12\n0.5\n", "not measurements"),
    ],
)
def test_invalid_label_file_raises(text, message, file_with_ids, write_text):
    with pytest.raises(InputError, match=message):
        read_features(file_with_ids, labels=write_text("labels.csv", text))


def test_header_is_not_read_as_a_missing_label(matrix, write_text):
    np.save("x.npy", matrix)
    with pytest.raises(InputError, match="one of the 24 rows is missing"):
        read_features(
            "x.npy", labels=write_text("labels.csv", "species\n" + "cat\ndog\n" * 11 + "cat\n")
        )


def test_row_index_is_not_joined_to_integer_ids(write_text):
    write_text("items.csv", "id,a\n2,0.5\n0,1.5\n1,2.5\n")
    labels = write_text("labels.csv", ",label\n0,p\n1,q\n2,r\n")
    assert read_features("items.csv", labels=labels).labels.tolist() == ["p", "q", "r"]


def test_shuffled_row_numbers_need_explicit_ids(file_without_ids, write_text):
    write_text("labels.csv", "id,label\n3,p\n0,q\n1,p\n2,q\n")
    with pytest.raises(InputError, match=r"line 2: .* --ids labels\.csv"):
        read_features(file_without_ids, labels="labels.csv")
    items = read_features(file_without_ids, labels="labels.csv", ids="labels.csv")
    assert (items.ids.tolist(), items.labels.tolist()) == ([3, 0, 1, 2], ["p", "q", "p", "q"])


@pytest.mark.parametrize(
    "text",
    [
        "007,é,yes\n7,d,No\n",
        "left,right,same\n007,é,TRUE\n7,d,false\n",
        "first;second;verdict\n007;é;1\n7;d;-1\n",
        "Match,a,b\n1.0,007,é\n0.0,7,d\n",
        ",0,1,2\n0,007,é,1\n1,7,d,0\n",
        "0,1,2\n007,é,1\n7,d,0\n",
        "a,b,label,remark\n007,é,1,sure\n7,d,0,unsure\n",
        "007 é 1\n7 d 0\n",
    ],
)
def test_pairs_by_id(text, file_with_ids, write_text):
    assert read_features(file_with_ids, pairs=write_text("p.csv", text)).pairs.tolist() == [
        [0, 2, 1],
        [1, 3, 0],
    ]


def test_pairs_by_row(file_without_ids):
    pairs = [[0, 1, 1], [0, 3, 0], [2, 3, 1], [1, 2, 0]]
    np.savetxt("p.txt", pairs)
    np.save("p.npy", np.transpose(pairs))
    pd.DataFrame(pairs).to_csv("p.csv", index=False)
    pd.DataFrame(pairs, columns=["i", "j", "k"]).astype({"k": bool}).to_parquet("p.parquet")
    for name in ("p.txt", "p.npy", "p.csv", "p.parquet"):
        assert read_features(file_without_ids, pairs=name).pairs.tolist() == pairs


def test_integer_ids_are_not_read_as_row_numbers(write_text):
    write_text("items.csv", "id,a\n2,0.5\n0,1.5\n1,2.5\n")
    assert read_features("items.csv", pairs=write_text("p.csv", "2,1\n")).pairs.tolist() == [[0, 2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1,1\n2,4,0\n", "line 2: .* from 0 to 3"),
        ("0,1,1\n2,3,maybe\n", "line 2: .* yes/no"),
        ("0,1,1\n2,3,0\n1,2,-1\n", "line 3: .* another way to say no"),
        ("0,1\n2,3\n", "--header or --no-header"),
        ("a,match\n0,1\n", "A,B,MATCH"),
    ],
)
def test_invalid_pair_file_raises(text, message, file_without_ids, write_text):
    with pytest.raises(InputError, match=message):
        read_features(file_without_ids, pairs=write_text("p.csv", text))


@pytest.mark.parametrize("header", ["", "id\n", "photo\n", "0\n"])
def test_ids_from_a_list(header, file_without_ids, write_text):
    ids = ["a 1.jpg", "b.jpg", "007", "d.jpg"]
    assert (
        read_features(
            file_without_ids, ids=write_text("ids.txt", header + "\n".join(ids))
        ).ids.tolist()
        == ids
    )


def test_metadata_is_joined_and_typed(file_with_ids, write_text):
    text = "id;price;zip;new;note\nd;1,5;01234;TRUE;NA\n7;n/a;55555;false;\n007;3;10115;;=1+1\n"
    items = read_features(file_with_ids, metadata=write_text("m.csv", text))
    assert {name: values.tolist() for name, values in items.metadata.items()} == {
        "price": [3, None, None, 1.5],
        "zip": ["10115", "55555", None, "01234"],
        "new": [None, False, None, True],
        "note": ["=1+1", None, None, "NA"],
    }
    assert items.remarks == ["m.csv lacks 1 of the 4 items"]


def test_items_without_ids_take_those_of_their_metadata(file_without_ids, write_text):
    write_text("m.csv", "sku,brand\nw,a\nx,b\ny,a\nz,b\n")
    items = read_features(
        file_without_ids, metadata="m.csv", id_column="sku", pairs=write_text("p.csv", "z,x\n")
    )
    assert items.ids.tolist() == ["w", "x", "y", "z"]
    assert list(items.metadata) == ["brand"]
    assert items.pairs.tolist() == [[3, 1]]


def test_metadata_without_a_header_raises(file_with_ids, write_text):
    with pytest.raises(InputError, match="needs a header"):
        read_features(
            file_with_ids, metadata=write_text("m.csv", "007,acme\n7,zed\né,acme\nd,zed\n")
        )


def test_array_roles_depend_on_contents_and_names(matrix):
    files, labels = np.array([f"{row}.jpg" for row in range(24)]), np.arange(24) % 3
    np.savez("a.npz", name=matrix, category=matrix, filenames=files)
    np.savez("b.npz", b=matrix[::-1], filenames=files[::-1], target=labels[::-1])
    items = read_features(["a.npz", "b.npz"], labels="b.npz")
    assert list(items) == ["name", "category", "b"]
    np.testing.assert_array_equal(items["b"], matrix)
    np.testing.assert_array_equal(items.labels, labels)


@pytest.mark.parametrize("option", ["labels", "pairs"])
def test_positional_annotations_raise_if_file_orders_differ(option, file_with_ids, write_text):
    write_text("b.csv", "id,b\nd,3.5\né,2.5\n7,1.5\n007,0.5\n")
    np.savez("known.npz", labels=[0, 0, 1, 1], pairs=[[0, 1, 1], [2, 3, 0]])
    with pytest.raises(InputError, match=r"known\.npz"):
        read_features([file_with_ids, "b.csv"], **{option: "known.npz"})


@pytest.mark.parametrize(
    "text", ["007,gone\n7,d\n", "doc8,doc9\né,d\n", "cat,dog\né,d\né,d\n", "x1,y1,1\n7,d,0\n"]
)
def test_first_pair_with_unknown_ids_is_not_a_header(text, file_with_ids, write_text):
    with pytest.raises(InputError, match=r"line 1: .* no item has that id"):
        read_features(file_with_ids, pairs=write_text("p.csv", text))


@pytest.mark.parametrize("header", ["a,b", "id1,id2", "left,right", "Source,Target"])
def test_pairs_that_all_match_may_have_a_header(header, file_with_ids, write_text):
    assert read_features(
        file_with_ids, pairs=write_text("p.csv", f"{header}\n7,d\n")
    ).pairs.tolist() == [[1, 3]]


@pytest.mark.parametrize("name", ["is_different", "mismatch", "notSame", "non-match", "Distinct"])
def test_negated_match_column_raises(name, file_with_ids, write_text):
    with pytest.raises(InputError, match=f"column '{name}'"):
        read_features(file_with_ids, pairs=write_text("p.csv", f"a,b,{name}\n007,é,0\n7,d,1\n"))


@pytest.mark.parametrize(
    "text",
    [
        "ltable_id,rtable_id,label\n0,1,1\n",
        "idShop,idWeb\n0,1\n",
        "source_dataset_l,unique_id_l,source_dataset_r,unique_id_r,score\nshop,0,web,1,1.0\n",
    ],
)
def test_two_tables_of_different_records_are_not_fused(text, write_text):
    files = [write_text(name, "id,a\n0,0.5\n1,1.5\n") for name in ("shop.csv", "web.csv")]
    with pytest.raises(InputError, match="use `link`"):
        read_features(files, pairs=write_text("p.csv", text))


@pytest.mark.parametrize("first", ["shop.co.id", "notes.file", "a.example"])
def test_first_id_that_ends_like_a_column_name_is_not_a_header(first, write_text):
    assert read_ids(write_text("ids.txt", f"{first}\nb.example\n")).tolist() == [first, "b.example"]


def test_one_column_of_metadata_needs_no_header(file_without_ids, write_text):
    words = ["lamp", '"', "rug, red", '"']
    metadata = read_features(
        file_without_ids, metadata=write_text("word.tsv", "\n".join(words))
    ).metadata
    assert metadata["word"].tolist() == words

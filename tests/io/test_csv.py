"""Every CSV dialect gives the same items, or an error that names the cause."""

import csv
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fusedindex import FusedIndex, InputError, read_features
from fusedindex.io.csv.parser import iter_records, parse_rows

ROWS = [[1.5, -2.25], [0.5, 1200.0], [3.5, 4.0], [7.25, 8.5]]
CLEAN = "id,red,blue,label\n007,1.5,-2.25,cat\n7,0.5,1200,dog\nc é,3.5,4,cat\nd,7.25,8.5,dog\n"
VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN[:-1],
    "empty rows": "\n" + CLEAN.replace("dog\n", "dog\n\n  \n,,,\n"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces after separators": CLEAN.replace(",", ", "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "title": "Colours, 2024\n" + CLEAN,
    "padded title": "Colours,,,\n,,,\n" + CLEAN,
    "comments": "# exported today\n# by a script\n" + CLEAN,
    "group names": "Item,Colour,,\n" + CLEAN,
    "capitals": CLEAN.replace("id,red,blue,label", "ID,Red,Blue,Label "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "row index": "".join(f"{n or ''},{line}" for n, line in enumerate(CLEAN.splitlines(True))),
    "remarks": CLEAN.replace("\n", ",seen\n"),
}


@pytest.mark.parametrize("small_blocks", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_dialect_gives_the_same_items(variant, small_blocks, write_text, monkeypatch):
    if small_blocks:
        monkeypatch.setattr("fusedindex.io.csv.reader.MAX_BLOCK_BYTES", 10)
    data = read_features(write_text("a.csv", VARIANTS[variant]), label_column="label")
    assert data["a"][:].tolist() == ROWS
    assert data.ids.tolist() == ["007", "7", "c é", "d"]
    assert data.labels.tolist() == ["cat", "dog", "cat", "dog"]


@pytest.mark.parametrize(
    "header", ["", "a,b\n", "0,1\n", "# a,b\n", "A title\n\n", "# 4 rows\n", "A title\na,b\n"]
)
def test_headers_and_titles_are_distinguished_from_data_rows(header, write_text):
    body = "".join(f"{a},{b}\n" for a, b in ROWS)
    assert read_features(write_text("a.csv", header + body))["a"][:].tolist() == ROWS


@pytest.mark.parametrize("first_row", ["0,1,2", "1,2,3", "0.0,1.0,2.0"])
def test_an_ambiguous_first_row_requires_the_header_option(first_row, write_text):
    write_text("a.csv", f"{first_row}\n5,3,4\n2,2,9\n")
    with pytest.raises(InputError, match=r"a\.csv, line 1: .* --header or --no-header"):
        read_features("a.csv")
    assert [read_features("a.csv", header=header).n_items for header in (True, False)] == [2, 3]


def test_a_long_numeric_header_is_detected_above_integers():
    pixels = np.random.default_rng(0).integers(256, size=(3, 20))
    pd.DataFrame(pixels).to_csv("a.csv", index=False)
    np.testing.assert_array_equal(read_features("a.csv")["a"], pixels)


def test_an_ambiguous_comma_requires_the_decimal_option(write_text):
    write_text("a.csv", "a;b\n1,234;5\n2,500;7\n")
    with pytest.raises(InputError, match=r"'1,234' .* --decimal"):
        read_features("a.csv")
    assert read_features("a.csv", decimal=",")["a"][:].tolist() == [[1.234, 5], [2.5, 7]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "a header, but no rows"),
        ("n/a,2.5\n1.5,2\n3,4.5\n", "line 1: column '0' holds 'n/a'"),
        ("a,b\n1.5,2\n\n,3\n", "line 4: column 'a' has no value"),
        ("a,b\n1.5,2\n3,inf\n4,5\n", "line 3: column 'b' holds 'inf'"),
        ("a,b\n1.5,2\n3\n4,5\n", "line 3: '3' has 1 cells"),
        ("a,b\n1.5,2\n3,4,5\n4,5\n6,7\n", "line 3: '3,4,5' has 3 cells"),
        ("a,b\nkg,cm\n1.5,2\n3,4\n5,6\n", "line 2: column 'a' holds 'kg'"),
        ("a,b\n(1.5),2\n(3),4\n", r"column 'a' holds '\(1.5\)'"),
        ("a;b\n1,5;2,5\n1.234;3,5\n", r"line 3: .* --decimal \."),
        ("price\n1,5\n2,25\n", "line 1: 'price' does not fit"),
        ('id,a\nx,1\n"y,2\nz,3\n', "line 3: a quote"),
        ("id,a\nx,1.5\ny,2\nTotal,3.5\n", "line 4: .* totals"),
        ("id,a\nx,1.5\ny,2\nx,3\n", "line 4: .* so does a.csv, line 2"),
        ("id,a\nx,1.5\n,2\n", "line 3: column 'id' has no value"),
        ("0,1,2,0\n1.5,2,3,1\n2.5,1,1,1\n", "--label-column -1"),
    ],
)
def test_errors_report_the_line(text, message, write_text):
    with pytest.raises(InputError, match=message):
        read_features(write_text("a.csv", text))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_require_the_encoding_option(encoding, small_chunks):
    Path("a.csv").write_bytes(CLEAN.encode(encoding))
    with pytest.raises(InputError, match=r"a\.csv is not UTF-8.* --encoding"):
        read_features("a.csv")
    data = read_features("a.csv", encoding=encoding)
    assert (data.ids[2], data["a"][:].tolist()) == ("c é", ROWS)
    with pytest.raises(InputError, match="no text encoding called 'latin-99'"):
        read_features("a.csv", encoding="latin-99")


@pytest.mark.parametrize("row", [2, 150])
@pytest.mark.parametrize("closing", ['24"', '"Big" rug', "none"])
def test_stray_quotes_do_not_merge_rows(row, closing, write_text, small_chunks):
    notes = ["lamp"] * 200
    notes[row], notes[row + 5] = '"Big sale', closing
    text = "id\tnote\ta\n" + "".join(f"i{n}\t{note}\t{n}.5\n" for n, note in enumerate(notes))
    assert (
        read_features(write_text("a.tsv", text), metadata_columns="note").metadata["note"].tolist()
        == notes
    )
    with pytest.raises(InputError, match=f"line {row + 2}: a quote"):
        read_features(write_text("a.csv", text.replace("\t", ",")))


def test_an_error_in_a_later_block_reports_its_line(write_text, small_chunks):
    lines = ["a,b", *["1.5,2.5"] * 300]
    lines[150], lines[250] = "", "1.5,oops"
    with pytest.raises(InputError, match="line 251: column 'b' holds 'oops'"):
        read_features(write_text("a.csv", "\r\n".join(lines)))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    notes=st.lists(st.text('ab,;"\n \té', max_size=6), min_size=2, max_size=20),
    separator=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    block_size=st.integers(8, 200),
)
def test_csv_writer_output_round_trips_at_any_block_size(notes, separator, quoting, block_size):
    rows = [[f"i{n}", n + 0.5, f"<{note}>", -n / 4] for n, note in enumerate(notes)]
    with Path("a.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=separator, quoting=quoting)
        writer.writerows([["id", "a", "note", "b"], *rows])
    with patch("fusedindex.io.csv.reader.MAX_BLOCK_BYTES", block_size):
        data = read_features("a.csv", metadata_columns="note")
    assert data["a"][:].tolist() == [[row[1], row[3]] for row in rows]
    assert data.metadata["note"].tolist() == [row[2] for row in rows]


@pytest.mark.parametrize(
    ("text", "separator", "expected"),
    [
        ('a, "b,c",  d\r\n', ",", [(1, ["a", "b,c", "  d"])]),
        ('"a\n""b""",c\n\n" ",""\nd\n', ",", [(1, ['a\n"b"', "c"]), (5, ["d"])]),
        ('24" tv,"a,b"\n', ",", [(1, ['24" tv', "a,b"])]),
        ('"a\tb\nc\td\n', "\t", [(1, ['"a', "b"]), (2, ["c", "d"])]),
        ('  a   "b c"  d \n1 \t2\n', " ", [(1, ["a", "b c", "d"]), (2, ["1", "2"])]),
    ],
)
def test_irregular_records_are_normalized_and_keep_their_line_numbers(text, separator, expected):
    records = list(iter_records(text.splitlines(keepends=True), separator))
    line_numbers = [record.line_number for record in records]
    assert list(zip(line_numbers, parse_rows(records, separator), strict=True)) == expected


@pytest.mark.parametrize(
    ("cells", "ids"),
    [("7 -1 0", [7, -1, 0]), ("007 7 8", ["007", "7", "8"]), ("1e3 NA 2", ["1e3", "NA", "2"])],
)
def test_ids_are_integers_only_if_the_conversion_is_lossless(cells, ids, write_text):
    text = "id,a\n" + "".join(f"{cell},0.5\n" for cell in cells.split())
    assert read_features(write_text("a.csv", text)).ids.tolist() == ids


@pytest.mark.parametrize("name", ["id", "photo_id", "userId", "filename", "index", "Unnamed: 0"])
def test_a_column_named_like_ids_is_excluded_from_the_feature(name, write_text):
    data = read_features(write_text("a.csv", f"a,{name}\n0.5,31\n1.5,17\n"))
    assert data["a"].shape == (2, 1)
    assert data.ids.tolist() == [31, 17]


def test_unrequested_label_columns_are_excluded_from_the_feature(write_text):
    data = read_features(write_text("a.csv", "a,Class,species\n0.5,1,cat\n1.5,2,cat\n"))
    assert data["a"].shape == (2, 1)
    assert data.unused == ["--label-column Class", "--label-column species"]


def test_a_number_that_is_both_a_name_and_a_position_is_rejected(write_text):
    write_text("a.csv", "sku,0,1,2\np,0.5,1,0\nq,1.5,0,1\n")
    with pytest.raises(InputError, match="say -1 for the first or -2 for the second"):
        read_features("a.csv", label_column=2)


class TestLabelLeaks:
    labels = np.arange(24) % 3

    @pytest.mark.parametrize("leak", [labels, labels / 10 + 1, 7 - labels])
    def test_a_column_that_encodes_the_labels_is_rejected(self, leak, matrix, small_chunks):
        np.savez("a.npz", x=np.insert(matrix, 2, leak, axis=1), labels=self.labels)
        with pytest.raises(
            InputError, match="column '2' of the feature 'x' only repeats the labels"
        ):
            read_features("a.npz", labels="a.npz")
        assert read_features("a.npz", labels="a.npz", keep_columns=2)["x"].shape == (24, 6)

    def test_a_column_that_differs_only_in_the_last_row_is_accepted(self, matrix, small_chunks):
        np.savez("a.npz", x=np.c_[matrix, [*self.labels[:-1], 0], np.zeros(24)], labels=self.labels)
        assert read_features("a.npz", labels="a.npz")["x"].shape == (24, 7)

    def test_one_hot_labels_are_rejected(self, matrix):
        np.savez("a.npz", x=matrix, hot=np.eye(3)[self.labels], labels=self.labels)
        with pytest.raises(InputError, match="'hot' only repeats the labels"):
            read_features("a.npz", labels="a.npz")

    def test_a_column_that_encodes_the_pairs_is_rejected(self, matrix):
        a, b = np.triu_indices(24, 1)
        pairs = np.c_[a, b, self.labels[a] == self.labels[b]]
        np.savez("a.npz", x=np.c_[matrix, self.labels], pairs=pairs)
        with pytest.raises(InputError, match=r"column '5' .* which pairs match"):
            read_features("a.npz", pairs="a.npz")

    def test_row_numbers_in_a_headerless_table_are_rejected(self, matrix):
        np.savetxt("a.csv", np.c_[np.arange(24)[::-1] + 100, matrix], "%g", ",")
        with pytest.raises(InputError, match="looks like ids"):
            read_features("a.csv")
        assert read_features("a.csv", id_column=0).ids[0] == 123


class TestQueryFiles:
    def build_index(self, file, **options):
        data = read_features({"colour": file}, **options)
        index = FusedIndex(8, "lsh").train(data)
        index.add(data, data.ids)
        return index

    @pytest.mark.parametrize(
        "query",
        [
            "id,red,blue,label\n9,1.5,2.5,cat\n",
            "Label,BLUE,size,Red,ID\n,2.5,8,1.5,9\n",
            "red,blue\n1.5,2.5\n",
            "1.5,2.5\n",
        ],
    )
    def test_columns_are_matched_by_their_trained_names(self, query, write_text):
        index = self.build_index(write_text("a.csv", CLEAN), label_column="label")
        data = read_features(write_text("q.csv", query), like=index)
        assert data["colour"][:].tolist() == [[1.5, 2.5]]
        assert data.ids is None or data.ids.tolist() == ["9"]

    @pytest.mark.parametrize("query", ["q,1.5,2.5,1\n", "q,1.5,2.5\n", "1.5,2.5\n"])
    def test_a_saved_position_never_selects_a_feature_column(self, query, write_text):
        text = (
            CLEAN.partition("\n")[2].replace("cat", "0").replace("dog", "1").replace("7,0", "b,0")
        )
        index = self.build_index(write_text("a.csv", text), id_column=0, label_column=-1)
        assert read_features(write_text("q.csv", query), like=index)["colour"][:].tolist() == [
            [1.5, 2.5]
        ]

    def test_a_missing_trained_column_is_rejected(self, write_text):
        index = self.build_index(write_text("a.csv", CLEAN))
        with pytest.raises(InputError, match=r"lacks columns .* 'blue'"):
            read_features(write_text("q.csv", "red,green\n1.5,2.5\n"), like=index)

    def test_a_vector_is_one_query(self, write_text):
        np.save("q.npy", [1.5, 2.5])
        data = read_features("q.npy", like=self.build_index(write_text("a.csv", CLEAN)))
        assert data["colour"][:].tolist() == [[1.5, 2.5]]

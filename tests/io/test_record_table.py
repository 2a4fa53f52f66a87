"""Tables of records are read without loss, or rejected with an error."""

from datetime import datetime, timedelta

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fusedindex import InputError, LimitError, Records, read_features
from fusedindex.limits import MAX_RECORD_BYTES


def write_workbook(rows):
    """Save `rows` as a.xlsx. Text that starts with # becomes an error cell."""
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for row in workbook.active.iter_rows():
        for cell in row:
            if str(cell.value).startswith("#"):
                cell.data_type = "e"
    workbook.save("a.xlsx")
    return "a.xlsx"


def test_a_dict_of_single_values_is_one_record():
    records = Records({"name": "sony tv", "price": 5, "shop": {"city": "Rome"}})
    assert records.count == 1
    assert records.get_record(0) == {"#": 0, "name": "sony tv", "price": 5, "shop.city": "Rome"}


@pytest.mark.parametrize("values", ["tv", b"tv", {0: "tv", 1: "hifi"}, {"tv", "hifi"}])
def test_a_column_that_is_not_a_sequence_of_rows_is_rejected(values):
    with pytest.raises(InputError, match="'name' must be a sequence"):
        Records({"price": [5, 6], "name": values})


def test_one_column_name_is_not_split_into_letters():
    table = {"name": ["tv"] * 30, "serial": list(range(30))}
    assert Records(table).compared_columns == ["name"]
    assert Records(table, keep_columns="serial").compared_columns == ["name", "serial"]


def test_repeated_and_blank_titles_get_names_in_every_format(write_text):
    titles = ["person", "", "address", "address"]
    rows = [["Ada", "Lovelace", "Baker St", "London"], ["Bob", "Noyce", "Rue Cler", "Paris"]]
    table = pa.table(list(map(list, zip(*rows, strict=True))), titles)
    pq.write_table(table, "a.parquet")
    csv_path = write_text("a.csv", "\n".join(map(",".join, [titles, *rows])))
    expected = dict(zip(["person", "person.1", "address", "address.1"], rows[0], strict=True))
    sources = [table, "a.parquet", csv_path, write_workbook([titles, *rows])]
    for source in [*sources, pd.DataFrame(rows, columns=titles), pd.read_csv(csv_path)]:
        assert Records(source).get_record(0) == {"#": 0, **expected}
        assert list(Records(source, ignore_columns="address").metadata) == ["person", "person.1"]
    items = read_features(write_text("x.csv", "a,b\n1.5,2\n3,4.5\n"), metadata=csv_path)
    assert list(items.metadata) == list(expected)


def test_a_column_named_like_a_row_index_is_dropped_silently_only_if_it_counts_rows(write_text):
    records = Records(write_text("a.csv", ",name,index\n0,Acme,DAX\n1,Zed,DAX\n"))
    assert (records.get_record(1), records.remarks) == ({"#": 1, "name": "Zed", "index": "DAX"}, [])
    postcodes = write_text("b.csv", "name,index\nAda,101000\nBob,101000\n")
    assert "'index' is left out" in Records(postcodes).remarks[0]
    assert Records(postcodes, keep_columns="index").compared_columns == ["name", "index"]


def test_a_column_named_like_the_row_number_does_not_replace_it():
    record = Records({"#": [7, 8], "name": ["tv", "hifi"]}).get_record(1)
    assert record == {"#": 1, "metadata.#": 8, "name": "hifi"}


def test_int96_timestamps_keep_their_years():
    days = [datetime(9999, 12, 31), datetime(1605, 1, 16)]
    table = pa.table({"city": ["a", "b"], "valid_to": days})
    pq.write_table(table, "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert Records("a.parquet").metadata["valid_to"].tolist() == days


@pytest.mark.parametrize("error", ["#REF!", "#NAME?", "#SPILL!"])
def test_an_excel_error_cell_is_a_missing_value(error):
    day = datetime(2024, 1, 31, 9, 30)
    titles = ["name", "note", "weight", "day"]
    records = Records(
        write_workbook([titles, ["Ada", "call", 1.25e-12, day], ["Bob", *[error] * 3]])
    )
    assert list(records.get_record(0).values()) == [0, "Ada", "call", 1.25e-12, day]
    assert list(records.get_record(1).values()) == [1, "Bob", None, None, None]


def test_an_excel_column_of_mixed_types_or_only_errors_can_be_ignored():
    rows = [["name", "time", "sum"], ["Ada", timedelta(hours=3), "#NAME?"], ["Bob", "soon", "#N/A"]]
    records = Records(write_workbook(rows), ignore_columns=["time", "sum"])
    assert records.get_record(1) == {"#": 1, "name": "Bob"}


@pytest.mark.parametrize("as_tags", [False, True])
def test_a_long_cell_is_rejected_before_it_is_normalized(as_tags, monkeypatch):
    text = "word " * (MAX_RECORD_BYTES // 4)
    table = {"name": ["Ada", "Bob"], "note": [["a"], [text]] if as_tags else ["a", text]}
    assert Records(table, metadata_columns="note").compared_columns == ["name"]
    monkeypatch.delattr("fusedindex.records.normalization.normalize_partitions")
    with pytest.raises(LimitError, match=r"record 1 .* column 'note'"):
        Records(table)


def test_a_last_row_of_totals_is_rejected(write_text):
    rows = "name,city,balance\nAcme,Rome,1.5\nZed,Oslo,2\n"
    with pytest.raises(InputError, match=r"line 4.*row of totals"):
        Records(write_text("a.csv", f"{rows}Total,,3.5\n"))
    assert Records("a.csv", keep_columns="name").count == 3
    assert Records(write_text("b.csv", f"{rows}Total,Paris,3.5\n")).count == 3

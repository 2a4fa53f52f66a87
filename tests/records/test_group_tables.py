"""`assign_groups`, `merge_groups` and `write_groups` return the user's own rows and values."""

import csv
import json
from collections import Counter
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

from fusedindex import InputError, link

HEADER = ["id", "name", "postcode", "account", "born", "amount", "note"]
ROWS = [
    ["001", "Zoë Müller", "01067", "12345678901234567890", "3 Feb 1990", "1.234,50", " a;b "],
    ["002", "José Peña", "00501", "98765432109876543210", "1985-11-30", "7,00", 'say "hi"'],
    ["003", "Zoe Muller", "01067", "12345678901234567890", "03.02.1990", "1.234,50", "N/A"],
    ["004", "Åsa Lind", "11122", "11111111112222222222", "Dec 25, 1971", "0,10", "+46 8 123"],
    ["005", "Li Wei", "", "55555555556666666666", "19600704", "-3,00", "two\nlines"],
]


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_csv(path, rows=(HEADER, *ROWS), title=""):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        file.write(title)
        csv.writer(file, delimiter=";", quoting=csv.QUOTE_ALL).writerows(rows)


def write_workbook(path, rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(path)


def read_rows(path):
    """Return the header and the rows of `path`, without this package's readers."""
    if path.endswith(".csv"):
        with Path(path).open(encoding="utf-8", newline="") as file:
            return list(csv.reader(file))
    if path.endswith(".xlsx"):
        return list(map(list, openpyxl.load_workbook(path).active.values))
    if path.endswith(".jsonl"):
        records = list(map(json.loads, Path(path).read_text("utf-8").splitlines()))
    else:
        records = parquet.read_table(path).to_pylist()
    return [list(records[0]), *(list(record.values()) for record in records)]


@pytest.mark.parametrize("input_path", ["input.csv", "input.xlsx"])
def test_every_value_reaches_every_format(input_path):
    if input_path.endswith(".csv"):
        write_csv(input_path, title="\ufeffCustomer export\r\n\r\n")
    else:
        write_workbook(input_path, [["Customer export"], [], HEADER, *ROWS])
    links = link(input_path, ignore_columns=["note"], pairs=[("001", "003")])
    for path in ("output.csv", "output.parquet", "output.jsonl", "output.xlsx"):
        links.write_groups(path)
        header, *rows = read_rows(path)
        assert header == [*HEADER, "group", "probability"]
        assert [[cell or "" for cell in row[:-2]] for row in rows] == ROWS
        assert [row[-2] for row in rows] == ["001", "002", "001", "004", "005"]
        assert [float(row[-1] or 0) for row in rows] == [1, 0, 1, 0, 0]


def test_the_types_of_a_parquet_file_and_of_a_workbook_are_kept():
    table = pa.table(
        {
            "name": pa.array(["Ann Lee", "Bob Ray", "Cy Dunn"]).dictionary_encode(),
            "number": [2**62 + 1, None, 3],
            "price": [Decimal("1.10"), Decimal("2.00"), None],
            "tags": [["a"], [], None],
        }
    )
    parquet.write_table(table, "input.parquet")
    links = link("input.parquet")
    assert links.assign_groups().select(range(4)).equals(parquet.read_table("input.parquet"))
    assert links.merge_groups().select(range(4)).to_pylist() == table.to_pylist()

    rows = [["Ann Lee", 12, 1.5, date(1990, 2, 3), datetime(2024, 1, 2, 3, 4, 5)]]
    rows.append(["Bob Ray", 491701234567, 2.0, None, datetime(2024, 1, 3)])
    write_workbook("input.xlsx", [["name", "phone", "price", "born", "seen"], *rows])
    link("input.xlsx").write_groups("output.csv")
    assert [row[1:5] for row in read_rows("output.csv")[1:]] == [
        ["12", "1.5", "1990-02-03", "2024-01-02T03:04:05"],
        ["491701234567", "2.0", "", "2024-01-03T00:00:00"],
    ]


@pytest.mark.parametrize("source", [pd.DataFrame, pl.DataFrame, pa.table, "shards"])
def test_merged_values_are_the_most_frequent_and_then_the_oldest(one_table, source):
    rng = np.random.default_rng(0)
    columns = {name: list(map(str, column)) for name, column in one_table[0].items()}
    columns["tier"] = rng.choice(np.array(["a", "b", "c", " ", "", None]), 300).tolist()
    columns["score"] = rng.choice(np.array([0, 1, 2, None]), 300).tolist()
    if source == "shards":
        Path("shards").mkdir()
        for start in (0, 150):
            shard = pd.DataFrame(columns)[start : start + 150].reset_index(drop=True)
            shard.to_parquet(f"shards/part-{start}.parquet")
    pairs = [(row, row // 6 * 6) for row in range(120)]
    table = source if source == "shards" else source(columns)
    links = link(table, ignore_columns=["tier", "score"], pairs=pairs)

    groups = {row: [row] for row in range(300) if row not in links.right}
    groups |= {group[0]: group for group in links.groups}
    assigned = links.assign_groups()
    assert assigned.column_names == [*columns, "group", "probability"]
    assert assigned["group"].take(links.right).to_pylist() == links.left.tolist()
    printed = links.as_columns()
    assert assigned["probability"].take(printed["id"]).to_pylist() == list(printed["probability"])

    merged = links.merge_groups().to_pylist()
    assert [row["group"] for row in merged] == sorted(groups)
    for row in merged:
        members = groups[row["group"]]
        assert row["record_count"] == len(members)
        for name, values in columns.items():
            filled = [values[member] for member in members if values[member] not in (None, "", " ")]
            filled = [value for value in filled if value != "None"] or filled  # a placeholder
            expected = Counter(filled).most_common(1)[0][0] if filled else values[members[0]]
            assert row[name] == expected or (expected is None and np.isnan(row[name]))


def test_two_tables_are_stacked_and_repeated_ids_are_qualified():
    write_csv("crm.csv", [["id", "name", "zip"], ["1", "Ann Lee", "01"], ["2", "Bob Ray", "02"]])
    shop = {"id": [2, 3], "name": ["Cy Dunn", "Ann Lee"], "zip": [30, 1], "vip": [False, True]}
    parquet.write_table(pa.table(shop), "shop.parquet")
    links = link("crm.csv", "shop.parquet", pairs=[(1, 3, True), (2, 2, False)])
    assert links.assign_groups().to_pydict() == {
        "id": ["1", "2", "2", "3"],
        "name": ["Ann Lee", "Bob Ray", "Cy Dunn", "Ann Lee"],
        "zip": ["01", "02", "30", "1"],
        "vip": [None, None, False, True],
        "group": ["crm:1", "crm:2", "shop:2", "crm:1"],
        "probability": [1, None, None, 1],
        "source": ["crm", "crm", "shop", "shop"],
    }
    assert list(links.merge_groups().to_pylist()[0].values()) == (
        ["1", "Ann Lee", "01", True, "crm:1", 2]
    )

    links = link("crm.csv", {**shop, "id": ["s2", "s3"]}, pairs=[(1, "s3", 1), (2, "s2", 0)])
    assigned = links.assign_groups().to_pydict()
    assert assigned["group"] == ["1", "2", "s2", "1"]
    assert assigned["source"] == ["left", "left", "right", "right"]


def test_the_users_columns_keep_their_names():
    table = {"name": ["Ann Lee", "Bob Ray"], "Group": ["a", "b"], "link_group": ["c", "d"]}
    with pytest.warns(UserWarning, match="so the added one is 'link_link_group'") as caught:
        assigned = link(table).assign_groups()
    assert caught[-1].filename == __file__
    assert assigned.to_pydict() == table | {"link_link_group": [0, 1], "probability": [None, None]}


@pytest.mark.parametrize("rows", [ROWS[::-1], ROWS[1:]], ids=["reordered", "shortened"])
def test_a_file_that_has_changed_is_an_error(rows):
    write_csv("input.csv")
    links = link("input.csv")
    write_csv("input.csv", [HEADER, *rows])
    with pytest.raises(InputError, match=r"input\.csv has changed"):
        links.assign_groups()


def test_no_spelling_of_an_input_is_overwritten(monkeypatch):
    write_csv("input.csv")
    Path("pairs.csv").write_text("left,right,match\n001,003,1\n")
    content = Path("input.csv").read_bytes()
    links = link("input.csv", pairs="pairs.csv")
    Path("other").mkdir()
    monkeypatch.chdir("other")
    Path("symbolic.csv").symlink_to("../input.csv")
    Path("hard.csv").hardlink_to("../input.csv")
    for path in ("../other/../input.csv", "symbolic.csv", "hard.csv", "../pairs.csv"):
        with pytest.raises(InputError, match="is the input"):
            links.write_groups(path, merge=True)
    assert Path("../input.csv").read_bytes() == content
    links.write_groups("input.csv")


def test_the_documented_example_merges_two_records():
    page = (Path(__file__).parents[2] / "docs" / "results.md").read_text("utf-8")
    exec(page.split("```python")[1].split("```")[0], names := {})
    assert names["rows"]["group"].to_pylist() == ["001", "002", "001"]
    assert names["clean"]["phone"].to_pylist() == ["555 0172", "555 0114"]


def test_a_placeholder_is_merged_only_where_there_is_no_value():
    table = {"name": [*"abcde"], "phone": ["N/A", "N/A", "555 0114", "", "unknown"]}
    links = link(table, pairs=[(0, 1, True), (1, 2, True), (3, 4, True), (0, 3, False)])
    assert links.merge_groups()["phone"].to_pylist() == ["555 0114", "unknown"]

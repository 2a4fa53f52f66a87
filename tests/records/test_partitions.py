"""A table in partitions gives the records, remarks, errors and output of the whole table."""

import csv
import gzip
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from fusedindex import InputError, Records, link
from fusedindex.io.csv import reader
from fusedindex.io.partitions import Executor
from fusedindex.records.linked_tables import LinkedTables
from fusedindex.records.prepared_tables import PreparedTables
from fusedindex.records.rules import Rules, build_constraints

ROW_COUNT = 60
PARTITION_ROWS = 7
NAMES = [f"Zoë {row * 7 % 50}" for row in range(ROW_COUNT)]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_csv(columns, path="table.csv", encoding="utf-8"):
    opener = gzip.open if path.endswith(".gz") else open
    with opener(path, "wt", encoding=encoding, newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def read_partitioned(path, **options):
    return Records.from_tables([path], executor=Executor(PARTITION_ROWS), **options)[0]


def describe_records(records):
    text, names = records["record"], records.column_names
    constraints = build_constraints(Rules(names, names), [records], None, text.description)
    return {
        "text": (text.text.tobytes(), text.offsets.tolist()),
        "description": text.description,
        "ids": records.ids_or_rows.tolist(),
        "keys": (constraints.equal_keys.tolist(), constraints.match_keys.tolist()),
        "metadata": {name: values.tolist() for name, values in records.metadata.items()},
        "last record": records.get_record(records.count - 1),
        "hashes": records.compute_row_hashes(),
        "rows": records.read_original_rows().collect().to_pylist(),
        "remarks": records.remarks,
    }


def assert_same_records(path, **options):
    partitioned = read_partitioned(path, **options)
    assert describe_records(partitioned) == describe_records(Records(path, **options))
    return partitioned


@pytest.mark.parametrize(
    ("cell", "last_cell", "expected_text"),
    [
        ("01/02/2024", "13/02/2024", " 20240201 "),
        ("01/02/2024", "02/13/2024", " 20240102 "),
        ("01/02/2024", "unknown", " 20240201 "),
        ("$1,200", "$3.50", " 1200 "),
        ("1.200 EUR", "3,50 EUR", " 1200 "),
        ("12 EUR", "12 EUR", " 12 "),
        ("12 EUR", "12 USD", " 12 eur "),
        ("1e3", "many", " 1e3 "),
        ("['a', 'b']", "[]", " a b "),
    ],
)
def test_a_cell_in_the_last_partition_decides_how_the_first_is_read(cell, last_cell, expected_text):
    cells = [cell] * (ROW_COUNT - 1) + [last_cell]
    records = assert_same_records(write_csv({"name": NAMES, "value": cells}))
    assert records.plain["value"][0].as_py() == expected_text


@pytest.mark.parametrize("is_repeated", [False, True])
def test_ids_and_bookkeeping_columns_must_be_unique_among_all_partitions(is_repeated):
    numbers = [*range(1, ROW_COUNT), 1 if is_repeated else ROW_COUNT]
    columns = {
        "customer_id": [f"c{number}" for number in numbers],
        "line": numbers,
        "token": [f"{number * 0xABCDEF123457:a>32x}" for number in numbers],
        "name": NAMES,
    }
    records = assert_same_records(write_csv(columns))
    assert records.compared_columns == (list(columns) if is_repeated else ["name"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("note", ["plain", 'two\n"lines"', "a, b"])
def test_partitions_of_a_csv_file_start_at_records(encoding, note, monkeypatch):
    monkeypatch.setattr(reader, "MAX_BLOCK_BYTES", 90)
    monkeypatch.setattr(reader, "_NORMALIZED_BATCH_CHARACTERS", 70)
    notes = [note if row > 20 else "early" for row in range(ROW_COUNT)]
    columns = {"name": ["" if row == 9 else NAMES[row] for row in range(ROW_COUNT)], "note": notes}
    notes[9] = ""  # a line of only separators is no row
    path = write_csv(columns, encoding=encoding)
    records = assert_same_records(path, encoding=encoding)
    assert records.metadata["note"].tolist() == list(filter(None, notes))
    assert len(records.whole_table.split.spans) == 9


@pytest.mark.parametrize("note", ["plain", "two\nlines"])
def test_a_partition_reads_only_the_blocks_near_its_rows(note, monkeypatch):
    monkeypatch.setattr(reader, "MAX_BLOCK_BYTES", 100)
    monkeypatch.setattr(reader, "_NORMALIZED_BATCH_CHARACTERS", 100)
    monkeypatch.setattr(reader, "_MAX_THREADS", 1)
    path = write_csv({"name": NAMES * 10, "note": [note] * ROW_COUNT * 10})
    iter_blocks, sizes = reader.CsvFile._iter_blocks, []

    def record_blocks(*arguments):
        for block in iter_blocks(*arguments):
            sizes.append(len(block.data))
            yield block

    monkeypatch.setattr(reader.CsvFile, "_iter_blocks", record_blocks)
    assert len(read_partitioned(path).whole_table.split.spans) == 86
    assert sum(sizes) < 8 * Path(path).stat().st_size  # from its start each time, it would be 43


def test_shards_of_parquet_and_gzip_are_read_in_partitions():
    counts = pd.array([*range(0, 3 * ROW_COUNT - 3, 3), None], "Int64")
    frame = pd.DataFrame({"name": NAMES, "count": counts, "tags": [["a", "b"]] * ROW_COUNT})
    for year in (2023, 2024):
        Path(f"shards/year={year}").mkdir(parents=True)
        frame.index = pd.RangeIndex(year * 100, year * 100 + ROW_COUNT, name="id")
        frame.to_parquet(f"shards/year={year}/part-0.parquet", row_group_size=25)
        write_csv({"name": NAMES, "year": [year] * ROW_COUNT}, f"part-{year}.csv.gz")
    assert assert_same_records("shards").ids[-1] == 202_459
    assert len(assert_same_records("part-*.csv.gz").whole_table.split.spans) == 2


@pytest.mark.parametrize("last_line", ["c3,Ann,1", "c99,Ann", ",Total,12", 'c99,"Ann,1'])
def test_bad_input_gives_the_same_error(last_line):
    lines = [f"c{row},{name},{row % 3}" for row, name in enumerate(NAMES)]
    Path("table.csv").write_text("\n".join(["id,name,count", *lines, last_line]), "utf-8")
    messages = []
    for read in (Records, read_partitioned):
        with pytest.raises(InputError, match="line 62") as error:
            read("table.csv")
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def test_groups_are_merged_and_written_across_partitions(one_table):
    parquet.write_table(pa.table({name: list(each) for name, each in one_table[0].items()}), "a.pq")
    whole, partitioned = link("a.pq"), link(read_partitioned("a.pq"))
    assert len(whole.merge_groups()) < len(whole.assign_groups())
    for suffix in ("csv", "parquet", "jsonl"):
        for merge in (False, True):
            whole.write_groups(f"whole.{suffix}", merge=merge)
            partitioned.write_groups(f"parts.{suffix}", merge=merge)
            assert Path(f"parts.{suffix}").read_bytes() == Path(f"whole.{suffix}").read_bytes()


def test_appended_rows_are_detected():
    records = read_partitioned(write_csv({"name": NAMES, "note": NAMES}))
    write_csv({"name": [*NAMES, "Ann"], "note": [*NAMES, "new"]})
    with pytest.raises(InputError, match="has changed since it was read"):
        records.read_original_rows()


def test_prepared_tables_are_stacked_once(one_table, monkeypatch):
    prepared = PreparedTables([Records(one_table[0])])
    prepared.create_answer_files(rule_columns=["town"])
    monkeypatch.delattr(LinkedTables, "from_records")
    assert link(prepared, require_equal="town").groups
    with pytest.raises(InputError, match="no other table"):
        link(prepared, one_table[0])

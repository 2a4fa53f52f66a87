"""Tables are written exactly, atomically, and so that a spreadsheet runs nothing."""

import csv
import errno
import json
import os
from datetime import UTC, date, datetime
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pytest

from fusedindex import InputError, LimitError, StorageError
from fusedindex.io import table_writer

EXECUTABLE_TEXTS = ["=1+1", " =A1", "@SUM(1)", "+SUM(1)", "-1+SUM(1)"]
PLAIN_TEXTS = ["007", "1e5", "-1e5", "+49 (30) 123-4", "-", "'=1", "<r><t>&</r>", "{=A1}", "a\nb"]
TYPED_TABLE = pa.table(
    {
        "long": [2**62 + 1],
        "short": [491701234567],
        "float32": pa.array([19.99], pa.float32()),
        "nan": [float("nan")],
        "infinite": [float("inf")],
        "decimal": [Decimal("12345678901234567.80")],
        "flag": [True],
        "day": [date(1990, 2, 3)],
        "old_day": [date(1850, 2, 3)],
        "zoned": [datetime(2024, 1, 2, 3, tzinfo=UTC)],
        "nanoseconds": pa.array([1], pa.timestamp("ns")),
        "tags": [["é"]],
    }
)
LAST_TEXTS = ["1850-02-03", "2024-01-02T03:00:00+00:00", "1970-01-01 00:00:00.000000001"]


def write_table(table, path, inputs):
    """Write `table` in two parts."""
    table_writer.write_table([table[:1], table[1:]], len(table), path, inputs)


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_text_stays_text_in_a_workbook(tmp_path):
    texts = [*EXECUTABLE_TEXTS, *PLAIN_TEXTS, "https://example.com", "TRUE", "#N/A"]
    write_table(pa.table({"=title": texts}), tmp_path / "table.xlsx", [])
    cells = openpyxl.load_workbook(tmp_path / "table.xlsx").active["A"]
    assert [cell.value for cell in cells] == ["=title", *texts]
    assert {(cell.data_type, cell.number_format, cell.hyperlink) for cell in cells} == {
        ("s", "@", None)
    }


def test_only_executable_text_is_escaped_in_csv(tmp_path):
    write_table(pa.table({"=title": EXECUTABLE_TEXTS + PLAIN_TEXTS}), tmp_path / "table.CSV", [])
    escaped_texts = [f"'{text}" for text in ["=title", *EXECUTABLE_TEXTS]]
    assert [text for [text] in read_csv(tmp_path / "table.CSV")] == escaped_texts + PLAIN_TEXTS


def test_no_format_rounds_a_value(tmp_path):
    for suffix in ("csv", "jsonl", "xlsx"):
        write_table(TYPED_TABLE, tmp_path / f"table.{suffix}", [])
    long_text, decimal_text = str(2**62 + 1), "12345678901234567.80"
    assert read_csv(tmp_path / "table.csv")[1] == [
        *(long_text, "491701234567", "19.99", "", "inf", decimal_text, "true", "1990-02-03"),
        *(*LAST_TEXTS, '["é"]'),
    ]
    assert list(json.loads((tmp_path / "table.jsonl").read_bytes()).values()) == [
        *(2**62 + 1, 491701234567, 19.99, None, "inf", decimal_text, True, "1990-02-03"),
        *(*LAST_TEXTS, ["é"]),
    ]
    assert [cell.value for cell in openpyxl.load_workbook(tmp_path / "table.xlsx").active[2]] == [
        *(long_text, 491701234567, 19.99, None, "inf", decimal_text, True, datetime(1990, 2, 3)),
        *(*LAST_TEXTS, '["é"]'),
    ]


@pytest.mark.parametrize("column", [["x" * 40_000], pa.nulls(1 << 20)], ids=["cell", "rows"])
def test_a_table_that_exceeds_a_sheet_is_not_truncated(tmp_path, column):
    with pytest.raises(LimitError, match=r"write \.csv"):
        write_table(pa.table({"note": column}), tmp_path / "table.xlsx", [])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl", "xlsx"])
def test_a_failed_write_keeps_the_previous_file(tmp_path, monkeypatch, suffix):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / f"table.{suffix}"
    path.write_text("previous")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(StorageError, match="No space left"):
        write_table(TYPED_TABLE, path, [])
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "previous"


def test_a_replaced_file_keeps_its_permissions_and_its_symbolic_link(tmp_path):
    target, symbolic_link = tmp_path / "target.csv", tmp_path / "link.csv"
    target.touch(0o600)
    mode = target.stat().st_mode
    symbolic_link.symlink_to(target)
    write_table(pa.table({"a": [1]}), symbolic_link, [])
    assert symbolic_link.is_symlink() and target.stat().st_mode == mode
    assert read_csv(target) == [["a"], ["1"]]


def test_unusable_paths_are_errors(tmp_path):
    with pytest.raises(InputError, match=r"no known format: use \.csv"):
        write_table(TYPED_TABLE, tmp_path / "table.xls", [])
    with pytest.raises(StorageError, match="does not exist"):
        write_table(TYPED_TABLE, tmp_path / "absent" / "table.csv", [])
    (tmp_path / "directory.csv").mkdir()
    with pytest.raises(StorageError, match="not a regular file"):
        write_table(TYPED_TABLE, tmp_path / "directory.csv", [])

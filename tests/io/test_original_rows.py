"""Every value of a source is returned as it was saved, whatever is compared."""

import csv
import io
import json
import zipfile
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from random import Random

import numpy as np
import openpyxl
import pandas as pd
import pytest
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH

from fusedindex import Records, link
from fusedindex.io.options import ReadOptions
from fusedindex.io.original_rows import read_original_rows
from fusedindex.io.record_table import read_record_table

HEADER = ["id", "name", "born", "amount", "Straße", "note"]
NAMES = ["Zoë Müller", "José Peña", "Åsa Lind", "Françoise d'Été", "Ann Lee"]
DATE_FORMATS = ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%y", "%d %b %Y", "%B %d, %Y", "%Y%m%d"]
MARKERS = ["N/A", "n/a", "NA", "NULL", "None", "nan", "-", "?", "#N/A", "#DIV/0!"]
NUMBERS = [0, 12, -3, 491701234567, 2.5, 0.1234567890123, 1e-12]
NUMERIC_TEXTS = ["007", "1.50", "1.234,50", "1e5", "12345678901234567890", " 12 "]
NOTES = ["  indented", "padded  ", 'say "hi"', "two\nlines", "a,b;c|d\te", ' x, "y"', "€ 5", "true"]
TITLES = [[], [["Customer export"], []], [["Kundenübersicht"], ["Stand: März"], []]]


def generate_rows(rng):
    """Return rows in which each column mixes a random selection of kinds of value."""
    day = date(1950, 1, 1) + timedelta(rng.randrange(20_000))
    dates = [day, date(1990, 2, 3)]
    date_texts = [day.strftime(date_format) for date_format in DATE_FORMATS]
    others = [MARKERS, NUMERIC_TEXTS, date_texts, NOTES, [True], [datetime(2024, 1, 2, 3, 4, 5)]]
    pools = [
        [*base, *rng.choice(others), None] for base in (dates, NUMBERS, NOTES, [*dates, *NUMBERS])
    ]
    return [
        [f"{row:03}", rng.choice(NAMES), *map(rng.choice, pools)]
        for row in range(rng.choice([3, 20, 120]))
    ]


def format_value(value):
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime) and value.time() == time.min:
        return value.date().isoformat()
    if isinstance(value, date):
        return value.isoformat()
    return "" if value is None else str(value)


def format_rows(rows):
    return [list(map(format_value, row)) for row in rows]


def write_workbook(rows, path="input.xlsx", epoch=WINDOWS_EPOCH):
    workbook = openpyxl.Workbook()
    workbook.epoch = epoch
    for row in rows:
        workbook.active.append(row)
    workbook.save(path)
    return path


def save_as_csv(rows, rng):
    text = io.StringIO()
    writer = csv.writer(
        text,
        delimiter=rng.choice(",;\t|"),
        lineterminator=rng.choice(["\n", "\r\n"]),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    )
    writer.writerows([*rng.choice(TITLES), HEADER, *format_rows(rows)])
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    Path("input.csv").write_bytes(text.getvalue().encode(encoding))
    return "input.csv", encoding


def save_as_workbook(rows, rng):
    top_margin, left_margin = [[]] * rng.randrange(3), [None] * rng.randrange(3)
    lines = [*top_margin, *rng.choice(TITLES), HEADER, *rows]
    return write_workbook([[*left_margin, *line] for line in lines]), "utf-8"


def save_as_json(rows, rng):
    records, _ = save_as_dicts(rows, rng)
    encode = json.JSONEncoder(ensure_ascii=rng.random() < 0.5, default=format_value).encode
    text = rng.choice([encode(records), "\n".join(map(encode, records))])
    encoding = rng.choice(["utf-8", "utf-16", "cp1252"])
    Path("input.json").write_bytes(text.encode(encoding))
    return "input.json", encoding


def save_as_dicts(rows, rng):
    return [dict(zip(HEADER, row, strict=True)) for row in rows], "utf-8"


def save_as_frame(rows, rng):
    return pd.DataFrame(rows, columns=HEADER, dtype=object), "utf-8"


SAVERS = [save_as_csv, save_as_workbook, save_as_json, save_as_dicts, save_as_frame]


def read_columns(source):
    return read_original_rows(read_record_table(source)).collect().to_pydict()


@pytest.mark.parametrize("save_rows", SAVERS)
def test_generated_tables_are_returned_with_every_value(save_rows):
    for seed in range(40 if save_rows is save_as_csv else 15):
        rng = Random(seed)
        rows = generate_rows(rng)
        source, encoding = save_rows(rows, rng)
        original = read_original_rows(
            read_record_table(source, ReadOptions(encoding=encoding))
        ).collect()
        assert original.column_names == HEADER, seed
        assert format_rows(row.values() for row in original.to_pylist()) == format_rows(rows), seed


@pytest.mark.parametrize("save_rows", SAVERS)
def test_a_marker_among_numbers_reaches_the_output(save_rows):
    amounts = [12, "N/A", 2.5]
    rows = [[f"r{row}", NAMES[row], None, amounts[row], " x", "a\nb"] for row in range(3)]
    source, encoding = save_rows(rows, Random(0))
    link(Records(source, encoding=encoding)).write_groups("output.csv")
    with Path("output.csv").open(encoding="utf-8", newline="") as file:
        assert [row[:-2] for row in csv.reader(file)] == [HEADER, *format_rows(rows)]


@pytest.mark.parametrize("save_rows", SAVERS[1:])
def test_a_marker_among_numbers_is_compared_as_missing(save_rows):
    rows = [["a", "Ann", None, 1.5, "x", "y"], ["b", "Bob", None, "N/A", "x", "y"]]
    source, encoding = save_rows(rows, Random(0))
    table = read_record_table(source, ReadOptions(encoding=encoding))
    (amounts,) = (column for column in table.columns if column.name == "amount")
    assert amounts.collect().values.tolist() == [1.5, None]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([1, 2.5, None], [1, 2.5, None]),
        ([np.int32(1), 2, float("nan")], [1, 2, None]),
        ([2**53 + 1, 0.5], ["9007199254740993", "0.5"]),
        ([True, 2], ["true", "2"]),
        ([Decimal("1.10"), Decimal("1" * 40 + ".5"), "-"], ["1.10", "1" * 40 + ".5", "-"]),
        ([date(1990, 2, 3), datetime(2024, 1, 2, 3, 4)], ["1990-02-03", "2024-01-02T03:04:00"]),
        ([pd.Timestamp("1990-02-03"), "unknown", pd.NaT], ["1990-02-03", "unknown", None]),
        (
            [datetime(2024, 1, 2, tzinfo=zone) for zone in (UTC, timezone(timedelta(hours=2)))],
            ["2024-01-02T00:00:00+00:00", "2024-01-02T00:00:00+02:00"],
        ),
        ([["a"], [], None], [["a"], [], None]),
        ([[1, "N/A"], [2]], ['[1, "N/A"]', "[2]"]),
    ],
)
@pytest.mark.parametrize("container", [list, lambda cells: pd.Series(cells, dtype=object)])
def test_objects_become_text_only_if_no_type_holds_them(cells, expected, container):
    columns = read_columns({"name": NAMES[: len(cells)], "value": container(cells)})
    assert columns["value"] == expected


def test_later_changes_to_the_objects_are_not_returned():
    columns = {"name": ["Ann", "Bob"], "price": [Decimal("1.10"), Decimal("0.1")]}
    table = read_record_table(columns)
    columns["price"].clear()
    assert read_original_rows(table).collect()["price"].to_pylist() == ["1.10", "0.1"]


def test_a_workbook_keeps_times_errors_and_titled_empty_columns():
    columns = {
        "name": ["Ann", "Bob"],
        "opens": [time(9, 30), time(0, 0)],
        "worked": [timedelta(hours=30), timedelta(minutes=5)],
        "closes": [time(17, 0), "late"],
        "checked": [True, False],
        "lookup": ["#NAME?", "#REF!"],
        "unknown": ["N/A", "NULL"],
        "empty": [None, None],
    }
    path = write_workbook([list(columns), *zip(*columns.values(), strict=True)])
    assert read_columns(path) == columns | {"closes": ["17:00:00", "late"]}


TIME_COLUMNS = {
    "name": ["Ann", "Bob", "Cy"],
    "opens": [time(9, 30), time(0, 0), None],
    "closes": [time(17, 0), "late", "#NAME?"],
    "worked": [timedelta(hours=30), "none", timedelta(hours=3)],
    "either": [timedelta(days=70), time(9, 30), datetime(2024, 1, 2, 3)],
    "born": [datetime(1905, 6, 7, 8), None, datetime(1990, 2, 3, 4)],
}


@pytest.mark.parametrize("epoch", [WINDOWS_EPOCH, MAC_EPOCH])
def test_times_and_durations_in_a_workbook_are_not_read_as_dates(epoch):
    rows = [list(TIME_COLUMNS), *zip(*TIME_COLUMNS.values(), strict=True)]
    path = write_workbook([[], *([None, *row] for row in rows)], epoch=epoch)
    expected = TIME_COLUMNS | {
        "closes": ["17:00:00", "late", "#NAME?"],
        "worked": ["1 day, 6:00:00", "none", "3:00:00"],
        "either": ["70 days, 0:00:00", "09:30:00", "2024-01-02T03:00:00"],
    }
    assert read_columns(path) == expected
    expected |= {
        "opens": ["09:30:00", "00:00:00", None],
        "closes": ["17:00:00", "late", None],
        "either": ["70 days, 0:00:00", "09:30:00", "2024-01-02 03:00:00"],
    }
    assert {name: cells.tolist() for name, cells in Records(path).metadata.items()} == expected


def test_times_and_durations_are_written_as_such_to_a_workbook():
    columns = {
        "name": ["Ann", "Bob"],
        "opens": [time(9, 30), time(0, 0, 1)],
        "worked": [timedelta(days=9000, seconds=1), timedelta(minutes=5)],
    }
    path = write_workbook([list(columns), *zip(*columns.values(), strict=True)])
    link(path).write_groups("output.xlsx")
    sheet = openpyxl.load_workbook("output.xlsx").active
    written = {title: cells for title, *cells in sheet.iter_cols(max_col=3, values_only=True)}
    assert written == columns


def test_a_legacy_workbook_keeps_errors_and_durations():
    """xlwt wrote the file. Its table starts at B2, and has the number 1.25 as `[h]:mm:ss`."""
    errors = ["#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#N/A"]
    columns = read_columns(Path(__file__).with_name("error_cells.xls"))
    assert columns["result"] == ["late", "1 day, 6:00:00", *errors]


def test_an_opendocument_sheet_keeps_dates_and_times_among_text():
    def format_row(value_type, attribute, value):
        name = '<table:table-cell office:value-type="string" office:string-value="name"/>'
        cell = f'<table:table-cell office:value-type="{value_type}" office:{attribute}="{value}"/>'
        return f"<table:table-row>{name}{cell}</table:table-row>"

    rows = [
        format_row("string", "string-value", "opens"),
        format_row("string", "string-value", "late"),
        format_row("date", "date-value", "1990-02-03"),
        format_row("time", "time-value", "PT09H30M00S"),
        format_row("float", "value", "0.1234567890123"),
    ]
    with zipfile.ZipFile("input.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml", f'<table:table table:name="a">{"".join(rows)}</table:table>'
        )
    expected = ["late", "1990-02-03", "9:30:00", "0.1234567890123"]
    assert read_columns("input.ods")["opens"] == expected
    assert Records("input.ods").metadata["opens"][2] == "9:30:00"


def test_only_the_spaces_before_a_quote_are_padding(write_text):
    path = write_text("input.csv", 'name,city,note\n Ann,  "Rome, IT",  late\n "Bob", Oslo, \n')
    expected = {"name": [" Ann", "Bob"], "city": ["Rome, IT", " Oslo"], "note": ["  late", " "]}
    assert read_columns(path) == expected

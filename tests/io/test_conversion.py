"""Metadata text is converted to dates, amounts and tags."""

from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import pytest

from fusedindex import FusedIndex, InputError, read_features

DAYS = [date(2024, 1, 31), date(2023, 2, 1), date(1999, 12, 5)]


def read_metadata(cells, separator=",", **options):
    """Write `cells` as a CSV column, and return them as they are read back."""
    np.save("x.npy", np.ones((len(cells), 2)))
    table = pd.DataFrame({"sku": [f"s{row}" for row in range(len(cells))], "c": cells})
    table.to_csv("m.csv", sep=separator, index=False)
    return read_features("x.npy", metadata="m.csv", **options).metadata["c"].tolist()


@pytest.mark.parametrize(
    "date_format",
    ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m/%d/%y", "%d-%b-%y",
     "%d %B %Y", "%b %d, %Y", "%A, %B %d, %Y"],
)  # fmt: skip
def test_date_formats_are_parsed(date_format):
    assert read_metadata([day.strftime(date_format) for day in DAYS] + ["n/a"]) == [*DAYS, None]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("2024-01-31 14:05", datetime(2024, 1, 31, 14, 5)),
        ("2024-01-31T14:05:09.25", datetime(2024, 1, 31, 14, 5, 9, 250_000)),
        ("1/31/2024 2:05 PM", datetime(2024, 1, 31, 14, 5)),
        ("31.01.2024 12:05 am", datetime(2024, 1, 31, 0, 5)),
        ("2024-01-31T14:05:00Z", datetime(2024, 1, 31, 14, 5, tzinfo=UTC)),
        ("2024-01-31 14:05:00 UTC", datetime(2024, 1, 31, 14, 5, tzinfo=UTC)),
        ("Wed, 31 Jan 2024 14:05:00 +0200", datetime(2024, 1, 31, 12, 5, tzinfo=UTC)),
    ],
)
def test_time_formats_are_parsed(cell, expected):
    assert read_metadata([cell, cell]) == [expected, expected]


def test_an_ambiguous_date_order_requires_the_day_first_option():
    cells = ["01/01/2024", "01/02/2024"]
    with pytest.raises(InputError, match=r"line 3: .*'01/02/2024'.* --day-first or --month-first"):
        read_metadata(cells)
    assert read_metadata(cells, day_first=True)[1] == date(2024, 2, 1)
    assert read_metadata(cells, day_first=False)[1] == date(2024, 1, 2)
    assert read_metadata(cells, keep_columns="c") == cells


@pytest.mark.parametrize("invalid_cell", ["01/31/2024", "soon", "30/02/2024"])
def test_an_invalid_or_inconsistent_date_is_rejected(invalid_cell):
    with pytest.raises(InputError, match=f"line 4: .*{invalid_cell}"):
        read_metadata(["31/01/2024", "30/01/2024", invalid_cell])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["$20.00", "$1,200.50", "-$3", "($4.00)"], [20, 1200.5, -3, -4]),
        (["$1,200", "$5"], [1200, 5]),
        (["5.00", "1,200.00"], [5, 1200]),
        (["1.200,50 €", "3,5 €"], [1200.5, 3.5]),
        (["1\u202f200,50", "\u22123,5"], [1200.5, -3.5]),
        (["CHF 1'200.50", "CHF 7"], [1200.5, 7]),
        (["1,20,000", "1,200"], [120_000, 1200]),
        (["12%", "7.5%"], [12, 7.5]),
    ],
)
def test_amounts_are_parsed(cells, expected):
    assert read_metadata(cells) == read_metadata(cells, ";") == expected


@pytest.mark.parametrize("cells", [["1,200", "5"], ["1.200", "5"], ["1.200 €", "5 €"]])
def test_an_ambiguous_mark_requires_the_decimal_option(cells):
    with pytest.raises(InputError, match=r"line 2: .* --decimal"):
        read_metadata(cells)
    assert {read_metadata(cells, decimal=mark)[0] for mark in ".,"} == {1.2, 1200}


@pytest.mark.parametrize(
    "cells",
    [
        ["$5", "5 €"],
        ["1.2.10", "1.3.11"],
        ["192.168.100.200", "192.168.100.201"],
        ["+49 30 123456", "(030) 123456"],
        ["555-1234", "555-4321"],
        ["01234", "10115"],
        ["May", "June"],
        ["[deleted]", "[removed]"],
        ['{"a": 1, "b": 2}', '{"a": 3}'],
    ],
)
def test_text_that_only_resembles_a_typed_value_stays_text(cells):
    assert read_metadata(cells) == cells


@pytest.mark.parametrize("cell", ["['a', 'b c']", '["a","b c"]', "['a' 'b c']", '{a,"b c"}'])
def test_printed_lists_become_tags(cell):
    assert read_metadata([cell, "[]", ""]) == [["a", "b c"], [], None]


def test_other_columns_determine_the_decimal_mark_and_times_are_not_sparse_vectors(write_text):
    np.save("x.npy", np.ones((2, 2)))
    text = "price;stock;seen\n1.241,50;1.400;2024-01-31 10:30\n2.000,25;700;2024-01-31 11:30\n"
    metadata = read_features("x.npy", metadata=write_text("m.csv", text)).metadata
    assert metadata["stock"].tolist() == [1400, 700]


def test_the_column_type_in_the_index_overrides_inference():
    index = FusedIndex(8, "lsh").train({"x": np.eye(2)})
    index.add({"x": np.eye(2)}, metadata={"c": ["2024-01-31", "x"]})
    assert read_metadata(["2024-02-01"], like=index) == ["2024-02-01"]


def test_nested_json_fields_and_missing_value_markers_are_converted(write_text):
    text = (
        '{"id": "p", "v": [0.5], "price": "n/a", "metadata": {"genre": "g", "zip": "10115"}}\n'
        '{"id": "q", "v": [1.5], "price": "13.5", "metadata": {"genre": "h"}}\n'
    )
    expected = {"price": [None, 13.5], "genre": ["g", "h"], "zip": ["10115", None]}
    for options in ({"metadata": "a.jsonl"}, {"metadata_columns": ["price", "metadata"]}):
        metadata = read_features(write_text("a.jsonl", text), **options).metadata
        assert {name: values.tolist() for name, values in metadata.items()} == expected

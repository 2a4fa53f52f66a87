"""Which spellings of a cell give the same text, and which do not."""

import sys
import unicodedata
from datetime import date, datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusedindex import Records
from fusedindex.records import normalization
from fusedindex.records.normalization import normalize_column

DATES = [date(1950 + index, 1 + index % 12, 1 + index % 28) for index in range(40)]


def normalize_cells(*cells):
    return normalize_column(np.array(cells, object)).to_pylist()


def read_column(cells, **options):
    return [text.strip() for text in Records({"cell": cells}, **options).plain["cell"].to_pylist()]


def test_case_never_counts():
    letters = [chr(code) for code in range(sys.maxunicode) if chr(code).upper() != chr(code)]
    words = [f"x{letter}x" for letter in letters]
    assert normalize_cells(*words) == normalize_cells(*map(str.upper, words))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Großmann", "GROSSMANN"),
        ("Işık", "ISIK"),  # noqa: RUF001
        ("İzmir", "izmir"),
        ("Οδυσσέας", "ΟΔΥΣΣΕΑΣ"),
        ("Łódź Søren Đặng Kjær Þór", "Lodz Soren Dang Kjaer Thor"),
        ("Римский-Корсаков", "РимскийКорсаков"),
        ("Д'Артаньян", "ДАртаньян"),
        ("A\u2011B\u2013C-D", "abcd"),
        ("Bundes\u00adtag\u200d", "Bundestag"),
        ("O\u00b4Neil O\u2019Neil O\u02bcNeil", "O'Neil ONeil oneil"),
        ("كِتَاب", "كتـاب"),
        ("סֵפֶר", "ספר"),
        ("\u0661\u0662\u0663", "123"),
        ("ﾊﾞｽ", "バス"),
        ("Walkman™ 2½", "walkman 2-1/2"),
        ("212-555-0187", "2125550187"),
        ("212.555.0187", "2125550187"),
        ("(212) 555.0187", "212 555-0187"),
        ("078-05-1120", "078.05.1120"),
        ("01.23.45.67.89", "0123456789"),
        ("030/1234567", "0301234567"),
        ("F3H982-10 SPF-107/37", "f3h98210 spf10737"),
        ("2.50 mg, 2.0GHz, .5 l", "2,5 mg 2GHz 0.5 l"),
        ("1,200.50 each", "1200.5 each"),
        ("Apt# 5 + garage", "apt #5 garage"),
    ],
)
def test_spellings_of_the_same_text_are_equal(first, second):
    first_text, second_text = normalize_cells(first, second)
    assert first_text == second_text


@pytest.mark.parametrize(
    "cells",
    [
        ("2.5 mg", "25 mg", ".25 mg", "2-5 mg", "2/5 mg"),
        ("1/2 inch", "12 inch", "1-1/2 inch", "11/2 inch"),
        ("v1.2.3", "v12.3", "v123"),
        ("10.25-12.75 mm", "1025-1275 mm"),
        ("C", "C++", "C#", "C+"),
        ("S24", "S24+"),
        ("张伟", "章伟", "张薇", "zhangwei"),
        ("バス", "パス", "ハス"),
        ("김", "검", "gim"),
        ("कम", "काम", "कुम", "क्म"),
        ("ป่า", "ป้า", "ปา", "ปู"),
        ("мир", "mir"),
    ],
)
def test_different_texts_stay_different(cells):
    assert len(set(normalize_cells(*cells))) == len(cells)


def test_significant_marks_stay_within_their_word():
    actual = normalize_cells("PS-LX350H: 2.5mg, 1/2in (C++/C#) S24+.", "Café 1.5")
    assert actual == [" pslx350h 2.5mg 1/2in c++c# s24+ ", " cafe 1.5 "]


@given(st.text("0123-/.,+# a(", max_size=12))
def test_the_prefilter_selects_every_cell_with_a_significant_mark(text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(normalization, "_SIGNIFICANT_MARK_PATTERN", "")
        expected = normalize_cells(text)
    assert normalize_cells(text) == expected


@given(st.text(max_size=12))
def test_unicode_form_and_other_cells_do_not_count(text):
    forms = [unicodedata.normalize(form, text) for form in ("NFC", "NFD")]
    assert normalize_cells(*forms, "é 2.5")[:2] == normalize_cells(text) * 2


@pytest.mark.parametrize("number", [4006381330017, 10**15, 10**22, -(10**12), 0])
def test_a_whole_float_has_the_digits_of_the_integer(number):
    expected = [str(number), ""]
    assert read_column(np.array([number, np.nan], float)) == expected
    assert read_column([float(number), None]) == expected


def test_a_small_float_has_no_exponent():
    assert read_column([1.5e-7, 0.25]) == ["0.00000015", "0.25"]


def test_barcodes_are_equal_in_every_format(tmp_path):
    barcodes = [4006381330017, 5012345678900]
    frame = pd.DataFrame({"name": ["cable", "plug"], "ean": barcodes})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.astype({"ean": float}).to_csv(tmp_path / "b.csv", index=False)
    workbook = openpyxl.Workbook()
    for row in [frame.columns.tolist(), *frame.to_numpy().tolist()]:
        workbook.active.append(row)
    workbook.save(tmp_path / "c.xlsx")
    for source in [*tmp_path.iterdir(), frame.astype({"ean": float})]:
        assert Records(source).plain["ean"].to_pylist() == [f" {code} " for code in barcodes]


@pytest.mark.parametrize("invalid_cells", [[], ["1848-85-28", "unknown"]])
@pytest.mark.parametrize(
    "spelling",
    ["%Y-%m-%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%B %d, %Y", "%d%b%Y",
     "%dth of %B %Y", "%Y年%m月%d日", "%Y-%m-%d 00:00:00"],
)  # fmt: skip
def test_each_valid_date_is_yyyymmdd(spelling, invalid_cells):
    actual = read_column([f"{day:{spelling}}" for day in DATES] + invalid_cells)
    assert actual[: len(DATES)] == [f"{day:%Y%m%d}" for day in DATES]
    assert actual[len(DATES) :] == ["18488528", "unknown"][: len(invalid_cells)]


def test_a_column_may_mix_spellings_of_dates():
    cells = ["19900425", "25/04/1990", "04/25/1990", "25 Apr 1990", datetime(1990, 4, 25)]
    assert read_column([*cells, "n/a", "soon"]) == ["19900425"] * 5 + ["", "soon"]


@pytest.mark.parametrize(("day_first", "expected"), [(None, "19900403"), (False, "19900304")])
def test_an_ambiguous_date_has_its_day_first_by_default(day_first, expected):
    assert read_column(["03/04/1990", "01/02/1991", "soon"], day_first=day_first)[0] == expected


def test_a_few_codes_that_look_like_dates_are_not_converted():
    assert read_column(["10-11-12", "10-45-77", "20-99-01"]) == ["101112", "104577", "209901"]

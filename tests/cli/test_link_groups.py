"""`link` with several sources, with rules, and with an index."""

import csv
from pathlib import Path

import pytest

from fusedindex import FusedIndex

TABLES = {
    "crm": "1,Ada Byron,SE,a17\n2,Alan Turing,NO,\n3,Mary Keller,SE,",
    "shop": "1,Alan Turing,SE,\n2,A. Lovelace,,a17",
    "billing": "1,Grace Hopper,NO,b22\n7,Mary Keller,SE,c31",
    "week": "1,G. Murray,,b22\n2,A. King,NO,a17",
}
RULES = "--require-equal country --match-on tax"


@pytest.fixture(autouse=True)
def write_tables(tmp_path):
    for name, rows in TABLES.items():
        (tmp_path / f"{name}.csv").write_text(f"id,name,country,tax\n{rows}\n")


def read_groups(path):
    rows = csv.DictReader(Path(path).read_text().splitlines())
    return {f"{row['source']}:{row['id']}": row["group"] for row in rows}


def test_a_later_file_joins_the_saved_groups_in_one_commit(run):
    run(f"link crm.csv shop.csv billing.csv {RULES} --save all --output first.csv")
    first = read_groups("first.csv")
    assert (first["shop:2"], first["shop:1"]) == ("crm:1", "shop:1")
    Path("pairs.csv").write_text("left,right,match\ncrm:2,week:1,yes\n")
    result = run("link week.csv --index all --pairs pairs.csv --output second.csv")
    assert "Group billing:1 was merged into crm:2." in result.err
    expected = first | {"billing:1": "crm:2", "week:1": "crm:2", "week:2": "week:2"}
    assert read_groups("second.csv") == expected
    assert FusedIndex.load("all").info()["generation"] == 2
    assert "rule require_equal makes the pair a non-match" in run("explain all crm:1 week:2").err

    assert "already in the index" in run("link week.csv --index all", ok=False).err
    assert "leave --save out" in run("link week.csv --index all --save other", ok=False).err
    assert FusedIndex.load("all").info()["generation"] == 2


def test_back_withdraws_the_previous_answer_from_the_file(run, set_stdin):
    set_stdin("b\ny\nn\nback\nundo\nn\nq\n")
    result = run("link crm.csv shop.csv billing.csv --ask 5")
    assert result.err.count("Question 1 of") == 2 and result.err.count("Question 2 of") == 3
    rows = csv.DictReader(Path("crm-shop-billing.answers.csv").read_text().splitlines())
    assert [row["match"] for row in rows] == ["0"]
    assert "1 labelled pair\n" in result.err


def test_answers_about_the_first_tables_apply_to_their_stored_records(run, set_stdin):
    run("link crm.csv shop.csv billing.csv --save all")
    set_stdin("n\n")
    run("link crm.csv shop.csv billing.csv --ask 1")
    result = run(
        "link week.csv --index all --pairs crm-shop-billing.answers.csv --review page.html"
    )
    assert "1 labelled pair\n" in result.err and Path("page.html").exists()

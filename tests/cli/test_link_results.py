"""`link --output`, `link --truth` and `explain`."""

import runpy
from pathlib import Path

import pandas as pd
import pytest


@pytest.fixture
def people(run):
    """Writes people.csv, and gives its rows and the ids of each person's records."""
    generator = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "people.py")
    table, entities = generator["generate_one_table"](100)
    frame = pd.DataFrame({"id": [f"p{row:03}" for row in range(100)], **table})
    frame.to_csv("people.csv", index=False)
    groups = frame.id.groupby(entities).agg(list).tolist()
    return pd.read_csv("people.csv", dtype=str), sorted(groups, key=len, reverse=True)


def test_the_output_has_the_rows_or_one_for_each_group(run, people):
    frame, groups = people
    result = run("link people.csv --output all.csv --ignore-column town")
    assert result.out == "" and "all.csv" in result.err
    assigned = pd.read_csv("all.csv", dtype=str)
    assert assigned[frame.columns].equals(frame)
    assert run("link people.csv -o clean.xlsx --merge --format jsonl").records
    merged = pd.read_excel("clean.xlsx")
    assert len(merged) == len(groups) and merged.record_count.sum() == 100


def test_a_cluster_gives_the_files_and_scores_of_one_machine(run, people, scheduler_address):
    Path("truth.csv").write_text("left,right\n{},{}\n".format(*people[1][0]))
    command = "link people.csv --ignore-column town --truth truth.csv --merge --format csv"
    expected = run(f"{command} -o expected.csv")
    actual = run(f"{command} -o actual.csv --save all.fidx --cluster {scheduler_address}")
    assert actual.out == expected.out
    assert actual.err.partition("Against")[2] == expected.err.partition("Against")[2] != ""
    assert Path("actual.csv").read_bytes() == Path("expected.csv").read_bytes()
    assert run("explain all.fidx p000 p001").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("people.csv --index all.fidx --cluster local", "cannot add records to --index"),
        ("people.csv --merge", "--merge needs --output"),
        ("people.csv -o out.pdf", "no known format"),
        ("people.csv -o ./people.csv", "is the input"),
        ("'peo*.csv:first,last' -o people.csv", "is the input"),
        ("people.csv --pairs pairs.csv -o pairs.csv", "is the input"),
        ("people.csv --truth pairs.csv -o pairs.csv", "is the input"),
        ("people.csv --ask 1 -o people.answers.csv", "is the input"),
        ("people.csv --save out.csv -o out.csv", "two results"),
        ("people.csv --truth pairs.csv -o out.csv", "no such id"),
    ],
)
def test_mistakes_are_reported_before_linking(run, people, monkeypatch, arguments, message):
    Path("pairs.csv").write_text("left,right\np000,p001\np002,unknown\n")
    monkeypatch.setattr("fusedindex.link", None)
    assert message in run(f"link {arguments}", ok=False).err


def test_truth_gives_scores_and_the_wrong_pairs(run, people):
    _, groups = people
    pairs = [(group[0], other) for group in groups for other in group[1:]]
    false_pair, missed_pair = pairs.pop(), sorted([groups[-1][0], groups[-2][0]])
    pd.DataFrame([*pairs, missed_pair], columns=["left", "right"]).to_csv("truth.csv", index=False)
    result = run("link people.csv --truth truth.csv --format jsonl")
    assert result.records and "Against truth.csv: precision 0.9" in result.err
    assert "1 false link:\n  {}  {}\n".format(*false_pair) in result.err
    assert "1 missed link:\n  {}  {}\n".format(*missed_pair) in result.err


def test_explain_shows_matched_unmatched_and_labelled_pairs(run, people):
    frame, groups = people
    left_id, right_id, *_ = groups[0]
    Path("pairs.csv").write_text(f"left,right,match\n{groups[-1][0]},{groups[-2][0]},0\n")
    run("link people.csv --pairs pairs.csv --save people.fidx")

    result = run(f"explain people.fidx {left_id} {right_id} --format jsonl")
    rows = {row["column"]: row for row in result.records}
    assert list(rows) == [*frame.columns[1:], "prior", "context"]
    assert rows["street"]["left"] == frame.set_index("id").street[left_id]
    log_odds = sum(row["weight"] for row in rows.values())
    assert log_odds > 0 and f"log-odds of {log_odds:.2f}" in result.err
    assert "probability of 0.000" in run(f"explain people.fidx {left_id} {groups[-1][0]}").err

    result = run(f"explain people.fidx {groups[-1][0]} {groups[-2][0]} --format jsonl")
    assert result.records[-1]["weight"] == "-inf" and "labelled as a non-match" in result.err
    assert "'nobody' is not in the index" in run("explain people.fidx p000 nobody", ok=False).err


@pytest.mark.parametrize("tables", ["people.csv", "people.csv people.csv --one-to-one"])
def test_the_review_page_is_written_but_not_over_an_input(run, people, tables):
    frame, _ = people
    assert "page.html, with" in run(f"link {tables} --review page.html").err
    page = Path("page.html").read_text("utf-8")
    assert any(record_id in page for record_id in frame.id)
    assert "must end in .html" in run(f"link {tables} --review page.csv", ok=False).err
    Path("alias.html").symlink_to("people.csv")
    assert "is the input" in run(f"link {tables} --review alias.html", ok=False).err

"""The `link` command, and the other commands with `--records`."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fusedindex import FusedIndex


@pytest.fixture
def true_pairs(run):
    """Writes left.csv and right.csv, and gives the ids of their matching pairs."""
    generator = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "people.py")
    *tables, matches = generator["generate_two_tables"](80)
    for name, table in zip(("left", "right"), tables, strict=True):
        frame = pd.DataFrame({"id": [f"={name[0]},{row}" for row in range(80)], **table})
        frame.to_csv(f"{name}.csv", index=False)
    return {(f"=l,{a}", f"=r,{b}") for a, b in matches.tolist()}


def test_links_are_printed_and_the_saved_index_is_usable(run, true_pairs):
    result = run("link left.csv right.csv --save right.fidx --format jsonl")
    assert {(row["left"], row["right"]) for row in result.records} == true_pairs
    assert "40 links between 80 and 80 records" in result.err and "precision" in result.err
    hits = run("search right.fidx --records left.csv -k 1 --format jsonl").records
    assert {(hit["query"], hit["id"]) for hit in hits if hit["probability"] > 0.5} == true_pairs
    expected = next(hit for hit in hits if hit["street"])
    [hit] = run(f"search right.fidx --text '{expected['street']}' -k 1 --format jsonl").records
    assert hit["id"] == expected["id"]
    run("add right.fidx --records left.csv")
    grouped = run("duplicates right.fidx --format jsonl").records
    pairs = {(row["id"], row["group"]) for row in grouped if not row["keep"]}
    assert len(pairs & true_pairs) >= 38 and pairs <= true_pairs
    assert "already holds an index" in run("link left.csv --save right.fidx", ok=False).err


def test_printed_links_are_read_as_labelled_pairs(run, true_pairs):
    Path("links.csv").write_text(run("link left.csv right.csv --format csv").out)
    assert "40 labelled pairs" in run("link left.csv right.csv --pairs links.csv").err


@pytest.mark.parametrize(
    ("option", "name"), [("", "left-right.answers.csv"), ("--pairs custom.csv", "custom.csv")]
)
def test_answers_are_saved_immediately_and_reused(run, true_pairs, set_stdin, option, name):
    set_stdin("y\nunsure\n", interrupt=True)
    assert "Saved 2 answers" in run(f"link left.csv right.csv --ask 5 {option}", ok=False).err
    set_stdin("n\nq\n")
    assert "3 labelled pairs" in run(f"link left.csv right.csv --ask 5 {option}").err
    saved = pd.read_csv(name)
    assert saved.match.tolist() == ["1", "unsure", "0"]
    assert not saved.duplicated(["left", "right"]).any() and saved.left[0].startswith("'=")


def test_a_pairs_file_in_another_format_is_not_modified(run, true_pairs, set_stdin):
    Path("external.csv").write_text(text := "a;b\n{};{}\n".format(*min(true_pairs)))
    set_stdin("y\n")
    assert "2 labelled pairs" in run("link left.csv right.csv --ask 1 --pairs external.csv").err
    assert Path("external.csv").read_text() == text


def test_a_build_takes_labels_or_pairs_by_id(run, true_pairs):
    both = pd.concat(map(pd.read_csv, ("left.csv", "right.csv")))
    both["person"] = both.id.replace(dict(true_pairs))
    both.to_csv("both.csv", index=False)
    pd.DataFrame(sorted(true_pairs)[:9], columns=["a", "b"]).to_csv("pairs.csv", index=False)
    for supervision in ("--label-column person", "--pairs pairs.csv --ignore-column person"):
        run(f"build both.fidx --records both.csv {supervision} --overwrite")
        index = FusedIndex.load("both.fidx")
        assert len(set(map(tuple, index.duplicates())) ^ true_pairs) <= 1
        assert "person" not in index.info()["columns_that_count"]
    run("evaluate both.fidx --records both.csv --label-column person")


def test_a_cluster_builds_the_same_index(run, true_pairs, scheduler_address):
    run("build local.fidx --records left.csv")
    run(f"build remote.fidx --records left.csv --cluster {scheduler_address}")
    local, remote = map(FusedIndex.load, ("local.fidx", "remote.fidx"))
    assert (local.codes() == remote.codes()).all() and local.metadata() == remote.metadata()
    assert (local.neighbors(local.ids()).scores == remote.neighbors(local.ids()).scores).all()


def test_ignored_columns_are_not_stored_by_any_command(run):
    rows = (
        "id,name,shelf,private\n{0}1,Sony turntable,north,secret\n{0}2,Bose speakers,south,secret\n"
    )
    Path("old.csv").write_text(rows.format("a"))
    Path("new.csv").write_text(rows.format("b"))
    roles = "--ignore-column -1 --metadata-column shelf --overwrite"
    for command in (
        "build x --records old.csv",
        "train x --records old.csv",
        "link old.csv --save x",
    ):
        run(f"{command} {roles}")
        run("add x --records new.csv --metadata new.csv")
        index = FusedIndex.load("x")
        assert index.metadata(["b1"]) == {"name": ["Sony turntable"], "shelf": ["north"]}
        assert index.info()["layout"]["described"]["fields"] == [["name"], []]


@pytest.mark.parametrize("ignored", ["private", "-1"])
@pytest.mark.parametrize(
    ("column", "cell"), [("vector", "[1.5 {}.5]"), ("phash", "00ff00ff00ff00a{}")]
)
def test_an_ignored_column_of_a_feature_file_is_not_stored_as_metadata(run, ignored, column, cell):
    for prefix in "ab":
        rows = (f"{prefix}{row},{cell.format(row)},acme,secret {row}\n" for row in range(9))
        Path(f"{prefix}.csv").write_text(f"id,{column},brand,private\n" + "".join(rows))
    run(f"build x -f a.csv --metadata a.csv --ignore-column {ignored} --method lsh --bits 8")
    run("add x -f b.csv --metadata b.csv")
    assert list(FusedIndex.load("x").metadata()) == ["brand"]
    assert "is ignored" in run("add x -f b.csv --upsert --metadata-column private", ok=False).err


def test_answers_about_other_tables_are_kept_and_not_applied(run, true_pairs, set_stdin):
    def run_questions(answers, option=""):
        set_stdin(answers)
        return run(f"link left.csv right.csv --ask 5 {option}").err

    run_questions("y\nn\n")
    saved, original = Path("left-right.answers.csv").read_bytes(), Path("left.csv").read_bytes()
    table = pd.read_csv("left.csv")
    table.assign(id=table.id[::-1].to_numpy()).to_csv("left.csv", index=False)
    assert "1 labelled pair\n" in run_questions("y\n")
    assert "1 labelled pair\n" in run_questions("")
    assert "skipped 2 answers" in run_questions("", "--pairs left-right.answers.csv")
    Path("left.csv").write_bytes(original)
    assert "2 labelled pairs" in run_questions("", "--ignore-column town")
    assert Path("left-right.answers.csv").read_bytes() == saved


def test_query_features_are_evaluated_without_the_records_of_the_items(run):
    classes = np.arange(60) % 3
    vectors = np.eye(3)[classes] + np.random.default_rng(0).normal(0, 0.05, (60, 3))
    pd.DataFrame({"name": [f"kind{label} row{row}" for row, label in enumerate(classes)]}).to_csv(
        "items.csv", index=False
    )
    arrays = {"v": vectors, "y": classes, "qv": vectors[:9], "qy": classes[:9]}
    for name, array in arrays.items():
        np.save(name, array)
    items = "--records items.csv -f v=v.npy --labels y.npy"
    run(f"build items.fidx {items}")
    queries = "-q v=qv.npy --query-labels qy.npy"
    [report] = run(f"evaluate items.fidx {items} {queries} --format jsonl").records
    assert (report["n_items"], report["n_queries"], report["precision_at_k"]) == (60, 9, 1.0)

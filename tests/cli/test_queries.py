"""Paging, weights and labelled queries on the command line."""

import json
from pathlib import Path

import numpy as np
import pytest

NAMES = [f"{colour} {noun}" for colour in ("red", "blue", "green") for noun in ("lamp", "chair")]


@pytest.fixture
def shop(run):
    rows = "".join(f"s{row},{name}\n" for row, name in enumerate(NAMES))
    Path("shop.csv").write_text(f"id,name\n{rows}")
    np.save("vector", vectors := np.random.default_rng(0).normal(size=(len(NAMES), 8)))
    np.save("query", vectors[5:])
    Path("clicks.csv").write_text("query,item\nreading light,s2\nseat,s3\nseat,s5\n")
    run("build shop.fidx --records shop.csv -f vector.npy")


def search_ids(run, options):
    return [hit["id"] for hit in run(f"search shop.fidx --format jsonl {options}").records]


@pytest.mark.usefixtures("shop")
def test_search_takes_text_pages_and_weights(run):
    assert search_ids(run, "--text lamps --text '?'") == ["s0", "s2", "s4"]
    [hit] = run("search shop.fidx --text lamps --offset 2 --format jsonl").records
    assert (hit["id"], hit["rank"]) == ("s4", 3)
    assert search_ids(run, "--text fridge") == []
    hybrid = "--text 'red lamp' -f vector=query.npy -k 1"
    assert search_ids(run, f"{hybrid} --weight record=1") == ["s0"]
    assert search_ids(run, f"{hybrid} --weight vector=1 --weight record=0") == ["s5"]
    assert search_ids(run, "--id s0 --min-probability 0.999") == []
    assert search_ids(run, """--text red --where '{"name": {"contains": "CH"}}'""") == ["s1"]
    assert "FEATURE=NUMBER" in run("search shop.fidx --text a --weight 1", ok=False).err
    assert "--offset" in run("search shop.fidx --id s0 --radius 3 --offset 1", ok=False).err


@pytest.mark.usefixtures("shop")
def test_a_log_of_clicks_is_learned_evaluated_and_forgotten(run):
    def evaluate_clicks(options=""):
        line = f"evaluate shop.fidx --query-pairs clicks.csv --format json {options}"
        return json.loads(run(line).out)["ndcg"]

    assert evaluate_clicks() == 0
    run("retrain shop.fidx --query-pairs clicks.csv")
    assert evaluate_clicks() == evaluate_clicks("--records shop.csv -f vector.npy") == 1
    run("retrain shop.fidx --forget-queries")
    assert evaluate_clicks() == 0
    run("build shop.fidx --overwrite --records shop.csv --query-pairs clicks.csv")
    assert search_ids(run, "--text seat") == ["s3", "s5"]


@pytest.mark.usefixtures("shop")
def test_pairs_may_name_the_queries_of_other_files(run):
    Path("queries.csv").write_text("id,text\nq7,reading light\n")
    Path("pairs.csv").write_text("query,item,match\nq7,s2,yes\nq7,s5,no\n")
    files = "--query-records queries.csv -q vector=query.npy"
    run(f"retrain shop.fidx --query-pairs pairs.csv {files}")
    assert search_ids(run, "--text 'reading light' -f vector=query.npy -k 1") == ["s2"]
    assert "--query-pairs" in run(f"retrain shop.fidx {files}", ok=False).err
    for content, message in [
        ("query,item\nq8,s2\n", "no query has"),
        ("query,item\nq7,s9\n", "no item has"),
        ("q7,s2\nq7,s3\n", "add a header"),
    ]:
        Path("pairs.csv").write_text(content)
        assert message in run(f"retrain shop.fidx --query-pairs pairs.csv {files}", ok=False).err

"""`link` on a cluster of real processes gives the results of one machine."""

import os
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

from fusedindex import FusedIndex, InputError, Records, distributed, link
from fusedindex.distributed import linking, row_store
from fusedindex.io.cell_dictionary import PartitionedColumn
from fusedindex.records import bucket_search, code_search, expectation_maximization, node_reader
from fusedindex.records.normalized_table import NormalizedTable

PEOPLE = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "people.py")
ROW_COUNT = 360


@pytest.fixture(autouse=True)
def small_partitions(monkeypatch, tmp_path):
    monkeypatch.setattr(linking, "_PARTITION_ROWS", 100)
    monkeypatch.setattr(row_store, "MIN_PARTITION_ROWS", 150)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def people():
    """A table with duplicates, and the person of each of its ids."""
    table, persons = PEOPLE["generate_one_table"](ROW_COUNT)
    frame = pd.DataFrame({"id": [f"p{row}" for row in range(ROW_COUNT)], **table})
    frame.to_csv("people.csv", index=False)
    return frame, dict(zip(frame["id"], persons.tolist(), strict=True))


def assert_same_links(actual, expected):
    assert len(expected) > 20
    assert actual.groups == expected.groups
    assert actual.pairs == expected.pairs
    for name in ("left", "right", "probabilities"):
        assert np.array_equal(getattr(actual, name), getattr(expected, name)), name


def assert_same_files(actual, expected, suffix):
    for merge in (False, True):
        actual.write_groups(f"actual.{suffix}", merge=merge)
        expected.write_groups(f"expected.{suffix}", merge=merge)
        assert Path(f"actual.{suffix}").read_bytes() == Path(f"expected.{suffix}").read_bytes()


def test_one_table_is_linked_without_collecting_its_records(client, people, monkeypatch):
    _, person_by_id = people
    questions = []

    def ask(left, right):
        questions.append((left, right))
        return person_by_id[left["id"]] == person_by_id[right["id"]]

    expected = link("people.csv", ask=ask, budget=3)
    expected.write_review("page.html", 3)
    expected_page, pair = Path("page.html").read_text("utf-8"), expected.groups[0][:2]
    collect = PartitionedColumn.collect

    def collect_only_ids(column):
        assert column.name == "id" or not column.executor.is_remote
        return collect(column)

    with monkeypatch.context() as patch:
        patch.setattr(PartitionedColumn, "collect", collect_only_ids)
        patch.delattr(NormalizedTable, "read_text")
        actual = distributed.link(client, "people.csv", ask=ask, budget=3)
        assert_same_links(actual, expected)
        assert questions[3:] == questions[:3]
        assert_same_files(actual, expected, "csv")
        assert actual.explain_pair(*pair) == expected.explain_pair(*pair)
        actual.write_review("page.html", 3)
        assert Path("page.html").read_text("utf-8") == expected_page
    assert np.array_equal(actual.index.codes(), expected.index.codes())
    assert actual.index.metadata() == expected.index.metadata()


def test_the_steps_of_a_large_table_give_the_same_links(client, people, monkeypatch):
    monkeypatch.setattr(code_search, "MIN_BUCKETED_CODES", 100)
    monkeypatch.setattr(bucket_search, "_CODES_PER_JOB", 128)
    monkeypatch.setattr(bucket_search, "_MAX_BIT_ROUNDS", 3)
    monkeypatch.setattr(node_reader, "MAX_SAMPLE_NODES", 200)
    monkeypatch.setattr(node_reader, "_NODES_PER_JOB", 128)
    monkeypatch.setattr(expectation_maximization, "_MAX_FIRST_ROUND_PAIRS", 1000)
    monkeypatch.setattr(expectation_maximization, "_FIRST_ROUND_SAMPLE_SIZE", 1000)
    assert_same_links(distributed.link(client, "people.csv"), link("people.csv"))


def test_two_tables_with_other_column_names_are_linked(client):
    left, right, _ = PEOPLE["generate_two_tables"](250)
    pd.DataFrame(left).to_csv("left.csv", index=False)
    pd.DataFrame(right).rename(columns={"last": "surname"}).to_parquet("right.parquet")
    arguments = "left.csv", "right.parquet"
    actual = distributed.link(client, *arguments, one_to_one=True)
    expected = link(*arguments, one_to_one=True)
    assert_same_links(actual, expected)
    assert actual.columns == expected.columns
    assert actual.assign_groups() == expected.assign_groups()


def test_three_sources_obey_rules_and_labels(client, people):
    frame, person_by_id = people
    persons = frame["id"].map(person_by_id)
    frame = frame.assign(
        country=np.where(frame.index % 10, "uk", "fr"), tax=persons.where(persons % 4 == 0) * 7
    )
    frame[:120].to_csv("crm.csv", index=False)
    frame[120:240].to_parquet("shop.parquet", index=False)
    frame[240:300].to_csv("billing-1.csv", index=False)
    frame[300:].to_csv("billing-2.csv", index=False)
    Path("pairs.csv").write_text("left,right,match\np1,p121,1\np2,p242,0\n")
    paths = "crm.csv", "shop.parquet", "billing-*.csv"
    options = {"require_equal": "country", "match_on": "tax", "pairs": "pairs.csv"}
    actual = distributed.link(client, *paths, one_to_one=True, **options)
    expected = link(*paths, one_to_one=True, **options)
    assert_same_links(actual, expected)
    assert_same_files(actual, expected, "parquet")


def test_the_first_bad_row_is_reported_as_on_one_machine(client, people):
    frame, _ = people
    frame[:200].to_csv("part-1.csv", index=False)
    frame[200:].to_csv("part-2.csv", index=False)
    for path in ("part-1.csv", "part-2.csv"):
        with Path(path).open("a") as file:
            file.write("too,short\n")
    with pytest.raises(InputError, match=r"part-1\.csv, line 202") as expected:
        link("part-*.csv")
    with pytest.raises(InputError) as actual:
        distributed.link(client, "part-*.csv")
    assert str(actual.value) == str(expected.value)


def test_unsupported_input_is_rejected(client, people):
    frame, _ = people
    frame.to_json("people.jsonl", orient="records", lines=True)
    frame.assign(embedding=[[0.5, 1.5]] * ROW_COUNT).to_parquet("vectors.parquet")
    for table, message in [
        (frame, "not a table in memory"),
        ("people.jsonl", "save it as Parquet or CSV"),
        ("vectors.parquet", "'embedding' holds vectors"),
        (Records("people.csv"), "not read by this client"),
    ]:
        with pytest.raises(InputError, match=message):
            distributed.link(client, table)
    with pytest.raises(InputError, match="cannot add records to an index"):
        distributed.link(client, "people.csv", index=FusedIndex(8, "lsh"))
    with pytest.raises(InputError, match="all on one cluster"):
        link(*distributed.read_records(client, "people.csv"), "people.csv")


def test_the_loss_of_a_worker_is_survived(client, people):
    killed_pids = []

    def kill_worker(*_):
        if not killed_pids:
            keys_by_worker = client.has_what()
            address = max(keys_by_worker, key=lambda address: len(keys_by_worker[address]))
            killed_pids.append(client.run(os.getpid, workers=[address])[address])
            psutil.Process(killed_pids[0]).kill()

    actual = distributed.link(client, "people.csv", progress=kill_worker)
    expected = link("people.csv")
    assert killed_pids
    assert_same_links(actual, expected)
    assert_same_files(actual, expected, "jsonl")

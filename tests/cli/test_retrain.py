"""The `retrain` command."""

import io
import re
from pathlib import Path

import numpy as np
import pytest

from fusedindex import FusedIndex


@pytest.fixture
def kept_index(run, shop):
    """Builds the index `kept`, which keeps its features and has no supervision."""
    run(
        "build kept -f text.csv --id-column sku --ignore-column kind --metadata about.csv "
        "--bits 32 --keep-features"
    )


def parse_questions(result):
    """Return the pairs of ids that `result` prompted for."""
    return re.findall(r"^id +(\d+) +\| (\d+)$", result.err, re.MULTILINE)


def test_questions_show_both_items_and_are_never_repeated(run, kept_index, set_stdin):
    set_stdin("y\nwhat\nNo\nu\nq\n")
    result = run("retrain kept --ask 9")
    assert len(parse_questions(result)) == 4 and "brand" in result.err and "Retrained" in result.err
    remaining = set(FusedIndex.load("kept").questions(10**4))
    assert [pair in remaining for pair in parse_questions(result)] == [False, False, False, True]


def test_back_asks_the_previous_question_again(run, kept_index, set_stdin):
    set_stdin("y\nb\nn\nq\n")
    first, second, *others = parse_questions(run("retrain kept --ask 9"))
    assert others == [first, second]
    assert FusedIndex.load("kept").working_copy.snapshot.label_store.pairs[:, 2].tolist() == [0]


def test_no_answer_is_lost_to_ctrl_c(run, kept_index, set_stdin):
    set_stdin("n\nn\n", interrupt=True)
    result = run("retrain kept --ask 9", ok=False)
    assert "Saved 2 answers" in result.err
    assert set(parse_questions(result)[:2]).isdisjoint(FusedIndex.load("kept").questions(10**4))


def test_retrain_takes_partial_labels_a_new_feature_and_a_new_length(run, kept_index):
    Path("labels.csv").write_text(
        "sku,kind\n" + "".join(f"{row:03},{row % 3}\n" for row in range(50, 5, -1))
    )
    Path("pairs.csv").write_text("a,b,match\n000,009,1\n")
    run("retrain kept --labels labels.csv -f image.npy --bits 64")
    run("retrain kept --pairs pairs.csv")
    info = FusedIndex.load("kept").info()
    assert (info["n_bits"], info["trained_on"], len(info["features"])) == (64, 46, 2)
    for query in ("--id 000", "-f text.csv"):
        hits = run(f"search kept {query} --format jsonl").records[:10]
        assert all(int(hit["id"]) % 3 == 0 and hit["probability"] > 0.5 for hit in hits)
    assert "score" not in run("search kept --id 000 --no-rescore --format jsonl").records[0]


def test_an_index_that_keeps_no_features_needs_them(run, shop):
    assert "keeps no features" in run("retrain shop --ask 3", ok=False).err
    run("retrain shop -f text.csv -f image.npy --bits 64")
    index = FusedIndex.load("shop")
    assert np.array_equal(index.codes(), index.encode(shop))


def test_an_answer_is_not_applied_to_an_item_that_changed_concurrently(
    run, kept_index, monkeypatch
):
    class EditingInput(io.StringIO):
        def readline(self):
            with FusedIndex.edit("kept") as index:
                index.set_metadata(index.ids(), {"brand": "other"})
            return "y\n"

    monkeypatch.setattr("sys.stdin", EditingInput())
    monkeypatch.setattr(FusedIndex, "retrain", lambda *_, **__: None)
    [pair] = parse_questions(run("retrain kept --ask 1"))
    assert pair in FusedIndex.load("kept").questions(10**4)

"""Saved answers follow the rows that they are about, and survive a full disk."""

import errno
import os

import numpy as np
import pytest

from fusedindex import InputError, Records, StorageError, link, read_features
from fusedindex.io import read_supervision
from fusedindex.records.answer_files import AnswerFiles, read_labelled_pairs

NAMES = ["sony tv", "sony t.v.", "bose hifi", "canon eos"]


def open_answers(names):
    return AnswerFiles([Records({"name": names})])


@pytest.fixture
def path(tmp_path):
    """A file with a pair that the user wrote, and then two saved answers."""
    path = tmp_path / "answers.csv"
    path.write_text("left,right,match\n0,2,no")
    open_answers(NAMES).append_answer(path, (0, 1, True))
    open_answers(NAMES).append_answer(path, (2, 3, None))
    return path


def test_an_answer_applies_wherever_its_unchanged_rows_are(path):
    expected = [(0, 2, False), (0, 1, True), (2, 3, None)]
    assert open_answers(NAMES).read_answers(path, "utf-8") == (expected, 0)
    assert sorted(link({"name": NAMES}, pairs=path).pairs) == sorted(expected)
    edited = ["canon eos 5", "bose hifi", "sony t.v.", "sony tv"]
    assert open_answers(edited).read_answers(path, "utf-8") == ([(0, 2, False), (3, 2, True)], 1)


def test_a_file_without_hashes_is_not_resumed(tmp_path):
    default_path = tmp_path / "shop.answers.csv"
    assert open_answers(NAMES).choose_path(str(tmp_path / "shop")) == (default_path, None)
    default_path.write_text("left,right,match\n0,1,1\n")
    chosen_path, other_path = open_answers(NAMES).choose_path(str(tmp_path / "shop"))
    assert other_path == default_path != chosen_path


@pytest.mark.parametrize("has_hashes", [False, True])
def test_a_full_disk_leaves_the_file_as_it_was(path, monkeypatch, has_hashes):
    def simulate_full_disk(descriptor):
        os.ftruncate(descriptor, os.fstat(descriptor).st_size - 9)
        raise OSError(errno.ENOSPC, "No space left on device")

    if not has_hashes:
        path.write_text("left,right,match\n0,2,no\n")
    content = path.read_bytes()
    monkeypatch.setattr("os.fsync", simulate_full_disk)
    with pytest.raises(StorageError, match=r"No space left.*line: 1,3,0,"):
        open_answers(NAMES).append_answer(path, (1, 3, False))
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


def test_labelled_pairs_follow_their_hashes_and_warn_of_changed_rows(path):
    edited = Records({"name": ["canon eos 5", "bose hifi", "sony t.v.", "sony tv"]})
    with pytest.warns(UserWarning, match="rows that have changed.*: 1"):
        assert read_labelled_pairs(path, edited, edited).tolist() == [[0, 2, 0], [3, 2, 1]]


def test_pairs_for_training_follow_their_hashes(path):
    edited = Records({"name": ["canon eos 5", "bose hifi", "sony t.v.", "sony tv"]})
    items = read_features([], described=edited, pairs=path)
    assert items.pairs.tolist() == [[0, 2, 0], [3, 2, 1]]
    assert items.remarks[-1].endswith("not in this table, were left out: 1")


def test_answers_about_another_table_are_refused_for_training(tmp_path):
    open_answers(NAMES).append_answer(path := tmp_path / "answers.csv", (0, 1, True))
    with pytest.raises(InputError, match="none of its answers"):
        read_features([], described=Records({"name": ["fig", "pear", "plum"]}), pairs=path)


def test_without_their_table_answers_apply_by_id_only_on_request(path):
    with pytest.raises(InputError, match=r"cannot be checked.*answers.csv:left,right,match"):
        read_supervision(np.arange(4), path, None, "utf-8")
    pairs = read_supervision(np.arange(4), f"{path}:left,right,match", None, "utf-8")["pairs"]
    assert pairs.tolist() == [[0, 2, 0], [0, 1, 1], [2, 3, None]]

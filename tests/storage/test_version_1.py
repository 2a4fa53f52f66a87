"""An index of format version 1 loads completely. The directory `version-1.fidx` must never change.

It has every kind of block, predictors of missing features, a calibration of duplicates, a
partitioned segment, text ids, metadata of each kind, removals and patches.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

from fusedindex import FusedIndex
from fusedindex.features import check_features

INDEX_DIRECTORY = Path(__file__).with_name("version-1.fidx")
ROWS = np.arange(620)
LIVE_ROWS = np.setdiff1d(ROWS, [3, 4])
LACKS_COLOUR = ROWS >= 610


def make_features(rows):
    """Items 2n and 2n + 1 are near-duplicates."""

    def make_sinusoids(frequencies):
        return np.sin(np.outer(rows // 2 + 1, frequencies)) + 0.05 * np.cos(
            np.outer(rows, frequencies * 7)
        )

    mask = np.repeat(LACKS_COLOUR[rows, None], 3, axis=1)
    colour = np.ma.masked_array(make_sinusoids(np.array([0.9, 2.3, 3.7])), mask)
    return {"shape": make_sinusoids(np.sqrt([2, 3, 5, 7, 11, 13])), "colour": colour}


def make_ids(rows):
    return [f"猫-{row:03}" for row in rows]


@pytest.fixture
def index():
    return FusedIndex.load(INDEX_DIRECTORY)


def test_ids_metadata_and_notes_load(index):
    index.verify()
    assert index.ids().tolist() == make_ids(LIVE_ROWS)
    assert index.metadata() == {
        "brand": [["acme", "zeta", None][row % 3] for row in LIVE_ROWS],
        "price": [-1.0 if row == 7 else row / 2 for row in LIVE_ROWS],
        "new": [bool(row >= 600) for row in LIVE_ROWS],
    }
    assert index.notes == {"owner": "tests"}
    assert (index.info()["segments"], index.info()["method"]) == (2, "custom")


def test_the_encoder_reproduces_the_stored_codes(index):
    np.testing.assert_array_equal(
        index.encode(make_features(LIVE_ROWS), allow_missing=True), index.codes()
    )


@pytest.mark.parametrize("should_use_numba", [False, True])
def test_search_matches_brute_force(index, should_use_numba, monkeypatch):
    monkeypatch.setattr(
        "fusedindex.search.loading.should_use_numba", lambda *arguments: should_use_numba
    )
    monkeypatch.setattr("fusedindex.search.scanner.MAX_COPIED_BYTES", 0)
    codes = index.codes()
    distances = np.bitwise_count(codes[:50, None] ^ codes).sum(axis=2)
    expected_rows = np.argsort(distances, axis=1, kind="stable")[:, :5]
    np.testing.assert_array_equal(index.search_codes(codes[:50], 5).ids, index.ids()[expected_rows])
    assert not index.search_codes(codes[:50], 1, recall=0.9).distances.any()


def test_the_default_radius_loads(index):
    pairs = {(a, b) for a, b, _ in index.duplicate_pairs()}
    assert sum(tuple(make_ids([row, row + 1])) in pairs for row in range(6, 600, 2)) > 150


def test_the_index_accepts_further_commits(tmp_path):
    with FusedIndex.edit(shutil.copytree(INDEX_DIRECTORY, tmp_path / "copy")) as index:
        index.add(make_features(np.array([3])), make_ids([3]))
        index.compact()
    assert FusedIndex.load(tmp_path / "copy").ids().tolist() == make_ids([*LIVE_ROWS, 3])


def test_wide_features_fold_as_saved_encoders_expect():
    columns = [0, 4095, 4096, 70_001, 999_999]
    wide = sparse.csr_array(([1.0, 2, 3, 4, 5], ([0] * 5, columns)), shape=(1, 10**6))
    folded = check_features(wide).read_values().arrays["feature"][0]
    assert {int(column): folded[column] for column in np.flatnonzero(folded)} == {
        0: 1,
        134: 4,
        579: -5,
        1913: 3,
        4095: -2,
    }

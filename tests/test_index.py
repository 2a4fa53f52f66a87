"""The main workflow through the public API: train, add, save, load and search."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fusedindex
from fusedindex import FusedIndex, InputError, LimitError, StateError
from fusedindex.items import reranking

RNG = np.random.default_rng(0)
LABELS = np.arange(400) % 8
FEATURES = {
    "a/b": RNG.normal(size=(8, 16))[LABELS] + RNG.normal(size=(400, 16)),
    "colour": 50 + 9 * RNG.normal(size=(8, 5))[LABELS] + 9 * RNG.normal(size=(400, 5)),
}
CODES = RNG.integers(0, 256, (3, 4), np.uint8)


def select_features(rows):
    return {name: array[rows] for name, array in FEATURES.items()}


@pytest.fixture(scope="module")
def original_index(tmp_path_factory):
    """A saved index of the first 300 items."""
    features = select_features(slice(300))
    index = FusedIndex(64).train(features, labels=LABELS[:300])
    index.add(features, metadata={"label": LABELS[:300]})
    index.save(tmp_path_factory.mktemp("index"))
    return index


@pytest.fixture
def index(original_index):
    return FusedIndex.load(original_index.info()["path"])


def test_a_reloaded_index_encodes_identically_and_searches_exactly(index, original_index):
    codes = original_index.encode(FEATURES)
    assert np.array_equal(index.encode(FEATURES), codes)
    hits = index.search(select_features(slice(300, None)), k=5)
    distances = np.unpackbits(codes[300:, None] ^ codes[:300], axis=2).sum(axis=2)
    assert np.array_equal(hits.ids, np.argsort(distances, axis=1, kind="stable")[:, :5])
    assert np.array_equal(hits.distances, np.sort(distances, axis=1)[:, :5])
    assert (LABELS[hits.ids] == LABELS[300:, None]).mean() > 0.9
    assert hits.scores is None


def test_one_vector_is_one_query(index):
    assert index.search(select_features(7), k=3).ids.shape == (1, 3)
    [hits] = index.search_radius(select_features(7), 0)
    assert 7 in hits.ids


def test_to_faiss_is_in_the_order_of_ids(index):
    index.remove([0, 5])
    index.upsert(select_features([301]), [9])
    queries = select_features([300, 301])
    distances, rows = index.to_faiss().search(index.encode(queries), 10)
    hits = index.search(queries)
    assert np.array_equal(index.ids()[rows], hits.ids)
    assert np.array_equal(distances, hits.distances)


@pytest.mark.parametrize("values_per_job", [64, 1 << 12, 1 << 21])
def test_rescoring_orders_candidates_by_projections(monkeypatch, values_per_job):
    index = FusedIndex(64, "lsh").train(select_features(slice(300)))
    index.add(select_features(slice(300)), metadata={"label": LABELS[:300]})
    monkeypatch.setattr(reranking, "_VALUES_PER_JOB", values_per_job)
    queries = select_features(slice(300, 320))
    candidates = index.search(queries, 100)
    hits = index.search(queries, 10, rescore=True)
    signs = np.unpackbits(index.codes(), axis=1, bitorder="little") * 2.0 - 1
    scores = index.working_copy.snapshot.model.encoder.compute_projections(queries) @ signs.T
    expected_scores = -np.sort(-np.take_along_axis(scores, candidates.ids, axis=1))[:, :10]
    assert np.allclose(hits.scores, expected_scores, rtol=1e-5)
    assert np.allclose(hits.scores, np.take_along_axis(scores, hits.ids, axis=1), rtol=1e-5)
    differences = index.codes()[hits.ids] ^ index.encode(queries)[:, None]
    assert np.array_equal(hits.distances, np.unpackbits(differences, axis=2).sum(axis=2))
    assert index.search(queries, rescore=True, where={"label": 99}).scores.shape == (20, 0)


def test_only_a_query_may_lack_a_feature_by_default(index):
    incomplete = {"a/b": FEATURES["a/b"][300:]}
    assert (LABELS[index.search(incomplete, 1).ids[:, 0]] == LABELS[300:]).mean() > 0.8
    with pytest.raises(InputError, match="colour"):
        index.add(incomplete)
    index.add(incomplete, allow_missing=True)
    assert len(index) == 400


def test_an_invalid_row_adds_nothing(index):
    features = select_features([0, 1, 2])
    features["colour"][2, 1] = np.nan
    with pytest.raises(InputError, match=r"colour.*row 2|row 2.*colour"):
        index.add(features)
    index.add(select_features([0]))
    assert index.ids()[-2:].tolist() == [299, 300]


def test_misaligned_data_frames_are_rejected(index):
    frames = {name: pd.DataFrame(array[:3], index=[5, 6, 7]) for name, array in FEATURES.items()}
    other = pd.DataFrame({"n": [1000, 1001, 1002]}, index=[7, 6, 5])
    for arguments in ({"metadata": other}, {"ids": other["n"]}, {"metadata": {"n": other["n"]}}):
        with pytest.raises(InputError, match="row index"):
            index.add(frames, **arguments)
    index.add(frames, ids=other["n"].sort_index(), metadata=other.sort_index())
    assert index.ids()[-3:].tolist() == [1002, 1001, 1000]


def test_calls_in_the_wrong_state_raise(index):
    with pytest.raises(StateError, match="holds 300 items"):
        index.train(FEATURES, labels=LABELS)
    with pytest.raises(StateError, match="train it first"):
        FusedIndex().add(FEATURES)
    with pytest.raises(StateError, match="takes codes"):
        FusedIndex.from_codes(CODES).search(FEATURES)
    with pytest.raises(StateError, match=r"no (folder|directory)"):
        FusedIndex().save()
    for uncalibrated_index in (index, FusedIndex.from_codes(CODES)):
        with pytest.raises(InputError, match="radius"):
            uncalibrated_index.duplicates()


@pytest.mark.parametrize("n_bits", [0, 12, 10**6, 64.0, True, "64"])
def test_invalid_code_lengths_are_rejected(n_bits):
    with pytest.raises(InputError, match="bits"):
        FusedIndex(n_bits)


def test_k_is_limited_to_the_item_count():
    index = FusedIndex.from_codes(CODES)
    assert index.search_codes(CODES, 10**9).ids.shape == (3, 3)
    assert index.search_codes(CODES[:0]).ids.shape == (0, 3)
    assert FusedIndex(32).search_codes(CODES).ids.shape == (3, 0)
    assert FusedIndex(32).duplicates(3) == []


@pytest.mark.parametrize(
    "arguments",
    [
        {"k": 0},
        {"k": 1.5},
        {"recall": 95},
        {"codes": CODES[:, :3]},
        {"codes": CODES.astype(float)},
        {"codes": [[1, 2, 3, 256]]},
        {"codes": [[1, 2, 3, 4], [1]]},
    ],
)
def test_invalid_search_arguments_are_rejected(arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        FusedIndex.from_codes(CODES).search_codes(**{"codes": CODES, **arguments})


def test_a_result_above_the_limit_is_rejected():
    codes = np.zeros((20_000, 1), np.uint8)
    with pytest.raises(LimitError, match="smaller batches"):
        FusedIndex.from_codes(codes).search_codes(codes, k=10_000)


def test_duplicates_do_not_chain():
    codes = np.array([[0], [1], [3], [255], [255]], np.uint8)
    groups = FusedIndex.from_codes(codes, list("abcde")).duplicates(1)
    assert groups in ([["a", "b"], ["d", "e"]], [["d", "e"], ["a", "b"]])
    assert (groups.radius, groups.precision) == (1, None)


def test_heavy_libraries_are_imported_only_when_needed(original_index):
    script = (
        "import sys, fusedindex; print(*sys.modules); "
        "fusedindex.FusedIndex.load(sys.argv[1]).search({'colour': [0] * 5}); print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, original_index.info()["path"]]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    after_import, after_search = (set(line.split()) for line in output.splitlines())
    assert not after_import & {"numpy", "faiss", "numba"}
    assert not after_search & {"numba", "scipy", "pyarrow", "dask", "filelock"}
    assert not after_search & {"fusedindex.records.application", "fusedindex.images.application"}


def test_every_exported_name_exists():
    stub = Path(fusedindex.__file__).with_suffix(".pyi").read_text()
    assert sorted(re.findall(r" as (\w+)", stub)) == dir(fusedindex)
    assert all(hasattr(fusedindex, name) for name in fusedindex.__all__)

"""Retraining an index that holds items, and active learning from its questions."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from fusedindex import FusedIndex, Fusion, InputError, StateError

LABELS = np.arange(480) % 8
STRING_IDS = np.array([f"item {row}" for row in range(480)], object)
# A cheap supervised method, for the tests whose subject is not the learner.
SMALL_FUSION = Fusion(pool_bits=128)


@pytest.fixture
def x(rng):
    """The classes differ in a few low-variance directions, which only labels can reveal."""
    signal = rng.normal(size=(8, 8))[LABELS] + 0.25 * rng.normal(size=(480, 8))
    latent = np.c_[signal, 3 * rng.normal(size=(480, 16))]
    return latent @ np.linalg.qr(rng.normal(size=(24, 24))).Q


def compute_precision(index, rows, ids):
    """Return the fraction of the neighbours of `ids[rows]` that have the same label."""
    labels_by_id = dict(zip(ids.tolist(), LABELS, strict=True))
    neighbour_labels = np.vectorize(labels_by_id.get)(index.neighbors(ids[rows], rescore=False).ids)
    return (neighbour_labels == LABELS[rows, None]).mean()


@pytest.mark.parametrize("ids_given", ["never", "when added", "always"])
def test_new_labels_are_combined_with_the_old_ones(x, ids_given, tmp_path):
    is_old = LABELS < 5
    ids = np.arange(480) if ids_given == "never" else STRING_IDS
    index = FusedIndex(64, keep_features=True)
    index.train(
        x[is_old], labels=LABELS[is_old], ids=ids[is_old] if ids_given == "always" else None
    )
    index.add(x, None if ids_given == "never" else ids)
    index.save(tmp_path)
    assert compute_precision(index, ~is_old, ids) + 0.1 < 0.95
    with FusedIndex.edit(tmp_path) as index:
        index.retrain(labels=LABELS[~is_old], ids=ids[~is_old])
    index = FusedIndex.load(tmp_path)
    assert index.info()["trained_on"] == 480
    assert compute_precision(index, is_old, ids) > 0.95
    assert compute_precision(index, ~is_old, ids) > 0.95


@pytest.mark.filterwarnings("ignore:.*hardly better than chance")
def test_a_new_feature_and_code_length_preserve_ids_metadata_and_readers(rng, tmp_path):
    noise = rng.normal(size=(480, 9))
    index = FusedIndex(32, SMALL_FUSION, keep_features=True)
    index.train({"noise": noise}, labels=LABELS, ids=STRING_IDS)
    index.add({"noise": noise[:400]}, STRING_IDS[:400], {"label": LABELS[:400]})
    index.add({"noise": noise[400:]}, STRING_IDS[400:], {"label": LABELS[400:]})
    index.remove(STRING_IDS[[3]])
    index.set_metadata(STRING_IDS[[4]], {"label": [-1]})
    index.save(tmp_path)
    reader = FusedIndex.load(tmp_path)
    metadata = index.metadata()
    original_hits = reader.search({"noise": noise[:5]}).ids

    rows = rng.permutation(np.delete(np.arange(480), 3))
    index.retrain(features={"class": np.eye(8)[LABELS[rows]]}, ids=STRING_IDS[rows], n_bits=64)
    index.save()
    assert np.array_equal(reader.search({"noise": noise[:5]}).ids, original_hits)
    assert reader.refresh()
    reader.verify()
    assert (reader.n_bits, reader.metadata(), reader.info()["method"]) == (64, metadata, "fusion")
    assert reader.features(STRING_IDS[:3])["class"] == pytest.approx(np.eye(8)[:3], abs=1e-3)
    assert np.array_equal(reader.encode(reader.features()), reader.codes())


def test_an_index_without_stored_features_retrains_on_given_ones(x):
    index = FusedIndex(32).train(x, labels=LABELS)
    index.add(x)
    index.retrain(features=x, n_bits=64)
    assert np.array_equal(index.codes(), index.encode(x))
    assert compute_precision(index, np.arange(480), np.arange(480)) > 0.95


def test_a_version_1_index_with_a_custom_method_retrains_with_auto(tmp_path, rng):
    pinned_index = Path(__file__).parents[1] / "storage" / "version-1.fidx"
    with FusedIndex.edit(shutil.copytree(pinned_index, tmp_path / "copy")) as index:
        ids = index.ids()
        features = {
            name: rng.normal(size=(309, width)).repeat(2, 0)
            for name, width in index.info()["features"].items()
        }
        with pytest.warns(UserWarning, match="`auto` takes over"):
            index.retrain(features=features, pairs=ids.reshape(-1, 2))
    index = FusedIndex.load(tmp_path / "copy")
    assert np.array_equal(index.ids(), ids)
    assert np.array_equal(index.codes(), index.encode(features))


def test_removed_items_lose_their_labels_and_newer_labels_override_older_ones(x):
    index = FusedIndex(16, SMALL_FUSION, keep_features=True).train(x, labels=LABELS)
    index.add(x)
    index.remove(np.arange(100))
    index.add(x[:100], np.arange(100))
    index.upsert(x[100:101] + 1, [100])
    index.retrain()
    assert index.info()["trained_on"] == 380
    with pytest.raises(InputError, match="needs pairs or labels"):
        index.retrain(labels=np.zeros(380), ids=np.arange(100, 480))
    index.retrain(pairs=[(0, 100), (1, 2)])
    assert index.info()["trained_on"] == 383


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pairs": [(0, 999)]}, "999 is not in the index"),
        ({"labels": [1, 2], "ids": [4, 4]}, "given twice"),
        ({"labels": [1, 2]}, "labels for 480 items"),
        ({"features": {"more": np.ones((3, 2))}}, "needs them all"),
        ({"features": {"more": np.full((480, 2), np.nan)}}, "nan in row 0"),
        ({"n_bits": 12}, "multiple of 8"),
    ],
)
def test_a_rejected_retraining_changes_nothing(x, arguments, message):
    index = FusedIndex(16, "lsh", keep_features=True).train(x)
    index.add(x)
    snapshot = index.working_copy.snapshot
    with pytest.raises(InputError, match=message):
        index.retrain(**arguments)
    assert index.working_copy.snapshot is snapshot


def test_labels_of_items_that_were_never_stored_are_not_silently_discarded(x):
    index = FusedIndex(64, SMALL_FUSION, keep_features=True).train(x[:300], labels=LABELS[:300])
    index.add(x[300:])
    with pytest.raises(StateError, match="300 of the 302 labelled items are not in the index"):
        index.retrain(pairs=[(0, 8)])


def test_active_learning_improves_duplicate_detection(rng):
    signal = rng.normal(size=(300, 16)).repeat(2, 0) + 0.2 * rng.normal(size=(600, 16))
    # Only labels can show that a feature with a structure of its own is irrelevant.
    sellers = rng.permutation(rng.normal(size=(100, 16)).repeat(6, 0))
    features = {"name": signal, "seller": sellers + 0.2 * rng.normal(size=(600, 16))}
    index = FusedIndex(keep_features=True).train(features)
    index.add(features)
    ids = np.arange(600)  # the duplicate of `id` is `id ^ 1`

    def compute_accuracy():
        return (index.neighbors(ids, 1).ids.ravel() == ids ^ 1).mean()

    initial_accuracy = compute_accuracy()
    all_questions = []
    for _ in range(4):
        questions = index.questions(25)
        all_questions += questions
        index.retrain(pairs=[(a, b, None if a % 50 == 0 else a ^ 1 == b) for a, b in questions])
    assert len(set(map(frozenset, all_questions))) == 100
    assert compute_accuracy() > 0.95 > initial_accuracy + 0.2
    assert sum(a ^ 1 == b for a, b, _ in index.duplicate_pairs()) > 250

    index.remember(pairs=[(2, 3, False), (4, 7, True)])
    duplicates = {(a, b) for a, b, _ in index.duplicate_pairs()}
    assert (4, 7) in duplicates
    assert (2, 3) not in duplicates


def test_questions_are_exhausted_rather_than_repeated(rng):
    x = rng.normal(size=(5, 4))
    index = FusedIndex(method="lsh").train(x)
    assert index.questions(3) == []
    index.add(x)
    index.remember(pairs=[(0, 1, None), (2, 3, True), (3, 4, True)])
    assert sorted(index.questions(99)) == [(a, b) for a in (0, 1) for b in (2, 3, 4)]


def test_default_ids_do_not_inherit_the_labels_of_other_items(rng):
    x = rng.normal(size=(200, 16))[np.arange(400) // 2] + 0.1 * rng.normal(size=(400, 16))
    index = FusedIndex(64, "lsh", keep_features=True)
    index.train(x[:200], pairs=np.arange(200).reshape(-1, 2), ids=np.arange(200))
    index.add(x[200::2])  # other entities, of which no two match
    assert index.duplicates() == []
    index.add(x[:200])
    assert index.retrain().duplicates() == np.arange(100, 300).reshape(-1, 2).tolist()

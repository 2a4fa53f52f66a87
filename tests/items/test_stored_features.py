"""Stored features: their round trip, the scores of hits, and the erasure and checks of bytes."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.metrics.pairwise import cosine_similarity

from fusedindex import CorruptIndexError, FusedIndex, StateError
from fusedindex.jit import LoadPolicy


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def create_features(rng, count):
    return {
        "wide": rng.normal(size=(count, 6)) @ np.random.default_rng(1).normal(size=(6, 80)) + 0.5,
        "narrow": rng.normal(size=(count, 3)),
        "words": sparse.random_array((count, 30), density=0.4, random_state=rng, format="csr"),
    }


def build_index(features, method="auto"):
    index = FusedIndex(method=method, keep_features=True).train(features)
    index.add(features)
    return index


def select_rows(features, rows):
    return {name: array[rows] for name, array in features.items()}


@settings(max_examples=15)
@given(st.integers(0, 99), st.sampled_from([2, 70]), st.sampled_from([0, 1e9]), st.booleans())
def test_quantization_error_is_small_relative_to_a_column(seed, width, offset, has_mixed_scales):
    rng = np.random.default_rng(seed)
    scales = 10 ** rng.uniform(-3, 3, width) if has_mixed_scales else np.ones(width)
    vectors = offset + scales * rng.normal(size=(50, width))
    restored = build_index(vectors, "lsh").features([7, 3])["feature"]
    assert (np.abs(restored - vectors[[7, 3]]) < 0.03 * scales).all()


def test_a_dense_value_takes_one_byte_and_sparse_features_stay_sparse(rng, tmp_path):
    words = sparse.random_array((2000, 10**6), density=1e-5, random_state=rng, format="csr")
    features = {"x": rng.normal(size=(2000, 256)), "words": words}
    sizes = []
    for keep_features in (False, True):
        index = FusedIndex(64, "lsh", keep_features=keep_features)
        index.train(select_rows(features, slice(200)))
        index.add(features)
        index.save(tmp_path / str(keep_features))
        sizes.append(index.info()["bytes"])
    assert sizes[1] - sizes[0] < 2000 * (256 + 10 * 8 + 40)
    assert abs(index.features()["words"] - words).max() < 1e-6


def test_without_labels_scores_are_a_weighted_mean_cosine(rng):
    features, queries = create_features(rng, 250), create_features(rng, 30)
    index = build_index(features)
    shares = index.working_copy.snapshot.scorer.fusion_weights.features
    for names in (features, ["wide"]):
        cosines = [cosine_similarity(queries[name], features[name]) for name in names]
        hits = index.search({name: queries[name] for name in names}, 400)
        weights = [
            shares[name] / values.std(axis=1, keepdims=True) + 0 * values
            for name, values in zip(names, cosines, strict=True)
        ]
        expected = np.take_along_axis(np.average(cosines, 0, weights), hits.ids, 1)
        assert hits.scores == pytest.approx(expected, abs=0.003)
        assert (np.diff(hits.scores) <= 0).all()
        assert hits.probabilities is None


def test_the_candidates_include_the_nearest_by_cosine(rng):
    directions = rng.normal(size=(6200, 30)) @ rng.normal(size=(30, 100)) + 1
    vectors = directions * rng.uniform(1, 9, (6200, 1))
    stored, queries = vectors[:6000], vectors[6000:]
    index = FusedIndex(128, keep_features=True).train(stored[:2000])
    index.add(stored)
    expected_ids = np.argsort(-cosine_similarity(queries, stored), axis=1)[:, :10]

    def measure_recall(**options):
        ids = index.search(queries, **options).ids
        return (ids[:, None] == expected_ids[..., None]).sum() / expected_ids.size

    assert measure_recall() > 0.96 > 0.7 > measure_recall(rescore=False)


def create_duplicates(rng, count):
    """Return each entity twice, in clusters of ten so that its nearest non-match is close."""
    centres = rng.normal(size=(count // 20, 24)).repeat(10, 0)
    entities = centres + 0.5 * rng.normal(size=(count // 2, 24))
    return {"x": entities.repeat(2, 0) + 0.35 * rng.normal(size=(count, 24))}


@pytest.fixture(scope="module")
def duplicates_corpus():
    """An index in which item i matches item i ^ 1, and its features."""
    rng = np.random.default_rng(0)
    index = FusedIndex(128, keep_features=True)
    index.train(create_duplicates(rng, 1000), pairs=np.arange(1000).reshape(-1, 2))
    features = create_duplicates(rng, 1000)
    index.add(features, metadata={"half": np.arange(1000) // 500})
    return index, features


def test_probabilities_are_calibrated_and_rank_better_than_the_codes(duplicates_corpus):
    index, _ = duplicates_corpus
    ids = np.arange(1000)
    hits, hamming_hits = index.neighbors(ids, 3), index.neighbors(ids, 3, rescore=False)
    is_match = hits.ids == ids[:, None] ^ 1
    assert is_match[:, 0].mean() > (hamming_hits.ids[:, 0] == ids ^ 1).mean() + 0.05
    bins = (hits.probabilities * 5).astype(int).ravel()
    bin_errors = np.bincount(bins, (hits.probabilities - is_match).ravel())
    assert np.abs(bin_errors).sum() / is_match.size < 0.05
    assert hamming_hits.scores is None
    assert hits.to_arrow().column_names[3:6] == ["distance", "score", "probability"]


def test_duplicates_are_scored_and_their_precision_is_estimated(duplicates_corpus):
    def compute_f1(pairs):
        return 2 * (pairs.a ^ 1 == pairs.b).sum() / (len(pairs) + 500)

    index, _ = duplicates_corpus
    pairs = index.duplicate_pairs()
    is_match = pairs.a ^ 1 == pairs.b
    assert pairs.precision == pytest.approx(is_match.mean(), abs=0.1)
    assert pairs.recall == pytest.approx(is_match.sum() / 500, abs=0.15)
    assert (pairs.probabilities > 0.5).all()
    assert compute_f1(pairs) > compute_f1(index.duplicate_pairs(14))
    id_pairs = {(first, second) for first, second, _ in pairs}
    assert all((group[0], id) in id_pairs for group in index.duplicates() for id in group[1:])
    assert min(map(min, index.duplicates(where={"half": 1}))) >= 500


def test_an_item_finds_itself_first_in_any_batch(duplicates_corpus):
    index, features = duplicates_corpus
    batch_hits = index.search(select_rows(features, slice(200)), 5)
    assert batch_hits.ids[:, 0].tolist() == list(range(200))
    for row in range(0, 200, 9):
        single_hits = index.search(select_rows(features, row), 5)
        assert np.array_equal(single_hits.ids[0], batch_hits.ids[row])
        assert np.array_equal(single_hits.scores[0], batch_hits.scores[row])


def test_unseen_classes_are_retrieved_nearly_as_well_as_by_cosine(rng):
    labels = np.arange(1500) % 30
    vectors = rng.normal(size=(30, 40))[labels] + 1.3 * rng.normal(size=(1500, 40))
    is_seen = labels < 20
    index = FusedIndex(keep_features=True).train(vectors[is_seen], labels=labels[is_seen])
    index.add(vectors)
    unseen_ids = np.flatnonzero(~is_seen)
    cosine_ids = np.argsort(-cosine_similarity(vectors[unseen_ids], vectors), axis=1)[:, 1:11]

    def compute_precision(ids):
        return (labels[ids] == labels[unseen_ids, None]).mean()

    assert compute_precision(index.neighbors(unseen_ids).ids) > compute_precision(cosine_ids) - 0.08


def test_items_may_lack_features(rng):
    features = create_features(rng, 200)
    index = FusedIndex(32, "itq", keep_features=True)
    index.train(features, labels=features["narrow"][:, 0] > 0)
    assert index.info()["scorer"] != "cosine"
    mask = np.broadcast_to((np.arange(200) % 2 == 0)[:, None], (200, 3))
    masked_narrow = np.ma.masked_array(features["narrow"], mask)
    index.add(features | {"narrow": masked_narrow}, allow_missing=True)
    index.add({"wide": features["wide"][:1]}, allow_missing=True)
    restored = index.features([0, 1, 200])
    assert np.ma.getmaskarray(restored["narrow"])[:, 0].tolist() == [True, False, True]
    assert restored["words"][[2]].nnz == 0
    assert np.isfinite(index.neighbors([0, 1, 200], 200).scores).all()
    index.retrain()
    assert len(index) == 201


def test_calls_that_conflict_with_keep_features_raise(rng):
    features = create_features(rng, 20)
    index = FusedIndex(method="lsh").train(features)
    index.add(features)
    for call in (index.features, index.retrain, lambda: index.neighbors([0], rescore=True)):
        with pytest.raises(StateError, match="keeps no features"):
            call()
    with pytest.raises(StateError, match="keeps features"):
        build_index(features, "lsh").add_codes(index.codes())


def get_stored_bytes(index: FusedIndex, name, id):
    snapshot = index.working_copy.snapshot
    return snapshot.read_stored_feature(name, snapshot.get_rows([id])).cells.tobytes()


@pytest.mark.parametrize("name", ["wide", "words"])
def test_remove_compact_and_save_erase_the_stored_bytes(rng, tmp_path, name):
    index = build_index(create_features(rng, 600), "lsh")
    index.save(tmp_path)
    removed_bytes = get_stored_bytes(index, name, 5)
    retained_bytes = get_stored_bytes(index, name, 6)
    index.remove([5])
    index.compact()
    index.save()
    content = b"".join(path.read_bytes() for path in tmp_path.glob("*.h5"))
    assert retained_bytes in content
    assert removed_bytes not in content


@pytest.mark.parametrize("name", ["wide", "words"])
def test_corruption_is_detected_on_read_and_never_saved_as_valid(rng, tmp_path, name):
    features = create_features(rng, 600)
    index = build_index(features, "lsh")
    index.save(tmp_path / "index")
    stored_bytes = get_stored_bytes(index, name, 5)
    index.close()
    path = next((tmp_path / "index").glob("segment-*"))
    content = bytearray(path.read_bytes())
    content[content.index(stored_bytes) + 5] ^= 4
    path.write_bytes(content)

    index = FusedIndex.load(tmp_path / "index")
    assert index.search(select_rows(features, [5]), 1, rescore=False).ids == [[5]]
    index.features([4, 6])
    calls = [
        index.verify,
        index.retrain,
        lambda: index.search(select_rows(features, [5])),
        lambda: index.save(tmp_path / "copy"),
        lambda: pickle.loads(pickle.dumps(index)).features(),
    ]
    for call in calls:
        with pytest.raises(CorruptIndexError, match=path.name):
            call()
    index.remove([5])
    index.compact()
    index.save()
    index.verify()


def test_the_kernel_scores_exactly_as_numpy_does(rng, monkeypatch):
    vectors, labels = rng.normal(size=(900, 70)), np.arange(900) % 5
    vectors[:, :5] += 2 * np.eye(5)[labels]
    index = FusedIndex(keep_features=True).train(vectors[:300], labels=labels[:300])
    assert index.info()["scorer"] != "cosine"
    index.add(vectors[:800])
    index.add(vectors[800:820])

    def run_searches(uses_kernels):
        monkeypatch.setattr(LoadPolicy, "try_load", lambda *job: uses_kernels)
        loaded = {0} if uses_kernels else set()
        monkeypatch.setattr("fusedindex.encoding.encoder.single_item_kernel.loaded", loaded)
        return [index.search(vectors[820:]), index.search(vectors[820]), index.neighbors([3, 810])]

    for expected, actual in zip(run_searches(False), run_searches(True), strict=True):
        assert np.array_equal(actual.ids, expected.ids)
        assert np.array_equal(actual.scores, expected.scores)

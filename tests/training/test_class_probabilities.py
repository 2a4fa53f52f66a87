"""What the class probabilities give: rescoring, queries that lack features, and few pairs."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import average_precision_score

from fusedindex import FusedIndex

CLASS_COUNT = 5
ITEM_COUNT = 300  # for training, and as many to search
RNG = np.random.default_rng(0)
LABELS = RNG.integers(CLASS_COUNT, size=2 * ITEM_COUNT)
FEATURES = {
    name: scale * RNG.normal(size=(CLASS_COUNT, 12))[LABELS] + RNG.normal(size=(len(LABELS), 12))
    for name, scale in {"strong": 0.5, "weak": 0.3}.items()
}
TRAINING = {name: array[:ITEM_COUNT] for name, array in FEATURES.items()}
ITEMS = {name: array[ITEM_COUNT:] for name, array in FEATURES.items()}
IS_MATCH = np.equal.outer(LABELS[ITEM_COUNT:], LABELS[ITEM_COUNT:])
QUERY_COUNT = 150


def score_similarities(similarities):
    """Return the mean average precision of the first items, each querying the others."""
    precisions = [
        average_precision_score(np.delete(IS_MATCH[row], row), np.delete(similarities[row], row))
        for row in range(QUERY_COUNT)
    ]
    return np.mean(precisions)


def score_search(index, names=FEATURES, **options):
    hits = index.search({name: ITEMS[name][:QUERY_COUNT] for name in names}, ITEM_COUNT, **options)
    return score_similarities(-np.argsort(hits.ids, axis=1))


def build_index(names=FEATURES, open_set=None, **options):
    index = FusedIndex(**options)
    index.train(
        {name: TRAINING[name] for name in names}, labels=LABELS[:ITEM_COUNT], open_set=open_set
    )
    index.add({name: ITEMS[name] for name in names})
    return index


def score_probabilities(index):
    part = index.working_copy.snapshot.model.encoder.parts[0]
    probabilities = softmax(part.temperature * part.compute_outputs(ITEMS), axis=1)
    return score_similarities(probabilities @ probabilities.T)


@pytest.fixture(scope="module")
def index():
    return build_index()


@pytest.fixture(scope="module")
def index_with_features():
    return build_index(keep_features=True)


def test_rescoring_closes_most_of_the_gap_to_the_dot_product_of_probabilities(index):
    hamming_score, expected_score = score_search(index), score_probabilities(index)
    assert expected_score - score_search(index, rescore=True) < (expected_score - hamming_score) / 2


def test_kept_features_rank_as_well_as_the_dot_product_of_probabilities(index_with_features):
    for index in (index_with_features, build_index(open_set=False, keep_features=True)):
        assert score_search(index) > score_probabilities(index) - 0.005


@pytest.mark.parametrize("fixture_name", ["index", "index_with_features"])
def test_a_rescored_item_finds_itself_first_and_scores_the_same_when_reloaded(
    request, fixture_name, tmp_path
):
    index = request.getfixturevalue(fixture_name)
    hits = index.search(ITEMS, 5, rescore=True)
    assert hits.ids[:, 0].tolist() == list(range(ITEM_COUNT))
    index.save(tmp_path / "index")
    reloaded_hits = FusedIndex.load(tmp_path / "index").search(ITEMS, 5, rescore=True)
    np.testing.assert_array_equal(reloaded_hits.scores, hits.scores)


@pytest.mark.parametrize("name", FEATURES)
def test_a_query_with_one_feature_scores_as_in_an_index_of_that_feature(index, name):
    assert score_search(index, [name]) > score_search(build_index([name]), [name]) - 0.02


def test_pairs_that_leave_many_items_without_a_class_score_nearly_as_labels(index):
    rng = np.random.default_rng(1)
    pairs = rng.integers(ITEM_COUNT, size=(1100, 2))
    pairs = pairs[np.equal(*LABELS[pairs].T) & np.not_equal(*pairs.T)]
    index_of_pairs = FusedIndex().train(TRAINING, pairs=pairs)
    index_of_pairs.add(ITEMS)
    assert index_of_pairs.info()["chosen"]["learner"] == "clustered"
    assert score_search(index_of_pairs) > score_search(index) - 0.1

"""An estimate from kept features is true at the index's size and match rate, or is withheld."""

from copy import copy

import numpy as np
import pytest

from fusedindex import FusedIndex


def create_items(rng, entity_count, duplicate_count, width=24):
    entities = np.r_[:entity_count, :duplicate_count]
    vectors = rng.normal(size=(entity_count, width))[entities]
    return vectors + 0.45 * rng.normal(size=vectors.shape), entities


@pytest.fixture(scope="module")
def trained_index():
    vectors, entities = create_items(np.random.default_rng(0), 250, 250)
    return FusedIndex(64, keep_features=True).train(vectors, labels=entities)


@pytest.mark.parametrize(
    ("entity_count", "duplicate_count", "requires_estimate"),
    [(250, 250, True), (400, 400, True), (250, 0, False), (250, 25, False), (3000, 30, False)],
)
def test_the_estimate_is_true_or_withheld(
    trained_index, entity_count, duplicate_count, requires_estimate
):
    vectors, entities = create_items(np.random.default_rng(1), entity_count, duplicate_count)
    index = copy(trained_index)
    index.add(vectors)
    pairs = index.duplicate_pairs()
    is_match = entities[pairs.a] == entities[pairs.b]
    if pairs.precision is None and not requires_estimate:
        assert pairs.withheld
    else:
        assert pairs.precision == pytest.approx(is_match.mean(), abs=0.15)
        assert pairs.recall == pytest.approx(is_match.sum() / duplicate_count, abs=0.15)


@pytest.mark.parametrize("seed", range(3))
def test_the_estimate_is_not_overstated_after_growth(seed):
    """One non-match fits the scorer to the paired items, nearly all of which have a match."""
    rng = np.random.default_rng(seed)
    entity_count, duplicate_count = 350, 150
    vectors, entities = create_items(rng, entity_count, duplicate_count, width=16)
    matches = [(row, entity_count + row, 1) for row in range(duplicate_count)]
    index = FusedIndex(64, "lsh", keep_features=True).train(vectors, pairs=[*matches, (0, 1, 0)])
    index.add(vectors)
    for added_count in (125, 375, 500):
        index.add(create_items(rng, added_count, 0, width=16)[0])
        entities = np.r_[entities, len(entities) + np.arange(added_count)]
        pairs = index.duplicate_pairs()
        is_match = entities[pairs.a] == entities[pairs.b]
        if pairs.precision is None:
            assert pairs.withheld
        else:
            assert pairs.precision <= is_match.mean() + 0.15
            assert pairs.recall <= is_match.sum() / duplicate_count + 0.15

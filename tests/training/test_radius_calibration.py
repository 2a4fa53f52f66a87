"""The default radius for duplicates, and the precision that is reported with it."""

import numpy as np
import pytest
from scipy.stats import binom

from fusedindex import FusedIndex, Fusion, InputError
from fusedindex.metrics import compute_distance_histogram
from fusedindex.training.pipeline import train_model
from fusedindex.training.radius_calibration import estimate_false_positive_rates


def make_duplicates(rng, entity_count):
    """Return two consecutive records of each entity."""
    centres = rng.normal(size=(entity_count, 24)).repeat(2, 0)
    return centres + 0.4 * rng.normal(size=centres.shape)


def make_collection(seed, entity_count, duplicate_fraction, noise, blank_fraction=0.0):
    """Return the features, each row's entity, and the matching pairs.

    `duplicate_fraction` of the entities have a second record, and `blank_fraction` are all zeros.
    """
    rng = np.random.default_rng(seed)
    duplicate_count = int(entity_count * duplicate_fraction)
    entities = np.r_[:entity_count, :duplicate_count]
    x = rng.normal(size=(entity_count, 48))[entities] + rng.normal(0, noise, (len(entities), 48))
    x[entity_count - int(blank_fraction * entity_count) : entity_count] = 0
    return x, entities, np.c_[:duplicate_count, entity_count : entity_count + duplicate_count]


def test_the_estimates_at_the_default_radius_hold_on_a_larger_collection(rng):
    pairs = np.arange(800).reshape(-1, 2)
    model = train_model("lsh", make_duplicates(rng, 400), n_bits=128, pairs=pairs)
    codes = model.encoder.encode_features(make_duplicates(rng, 2000))
    entities = np.arange(4000) // 2
    counts = compute_distance_histogram(codes, entities, codes, entities, exclude_self=True)
    true_positives = counts.matching.sum(axis=0).cumsum()
    positives = true_positives + counts.non_matching.sum(axis=0).cumsum()

    radius = model.required_calibration.choose_radius(4000)
    precision, recall, _ = model.required_calibration.estimate_accuracy(
        4000, radius, positives[radius] // 2
    )
    assert precision == pytest.approx(true_positives[radius] / positives[radius], abs=0.12)
    assert recall == pytest.approx(true_positives[radius] / 4000, abs=0.08)
    f1_scores = 2 * true_positives / (positives + 4000)
    assert f1_scores[radius] > f1_scores.max() - 0.05
    assert (
        model.required_calibration.choose_radius(10**6)
        < radius
        < model.required_calibration.choose_radius(100)
    )


@pytest.mark.parametrize(
    ("training_parameters", "stored_parameters", "withheld_reason"),
    [
        ((0.3, 0.5), (0.3, 0.5), None),
        ((0.3, 0.25, 0.03), (0.3, 0.25, 0.03), "blanks"),
        ((0.3, 0.65), (0.01, 0.65), "fewer copies"),
        ((0.015, 0.5), (0.015, 0.5), "only 15 matches"),
    ],
)
def test_the_precision_of_duplicates_is_accurate_or_withheld(
    training_parameters, stored_parameters, withheld_reason
):
    x, _, pairs = make_collection(0, 1000, *training_parameters)
    index = FusedIndex().train(x, pairs=pairs)
    x, entities, _ = make_collection(1, 5000, *stored_parameters)
    index.add(x)
    duplicates = index.duplicate_pairs()
    if withheld_reason:
        assert duplicates.precision is None
        assert withheld_reason in duplicates.withheld
    else:
        expected = (entities[duplicates.a] == entities[duplicates.b]).mean()
        assert duplicates.precision == pytest.approx(expected, abs=0.1)
        assert index.duplicates().precision == pytest.approx(expected, abs=0.1)


def test_the_unobserved_tail_of_false_positives_is_not_underestimated(rng):
    counts = np.bincount(rng.binomial(64, 0.5, 100_000), minlength=65)
    rates = estimate_false_positive_rates(counts)
    expected = binom.cdf(np.arange(65), 64, 0.5)
    assert (rates > expected / 2).all()
    assert rates[12] < 10 * expected[12]


def test_classes_give_no_default_radius(rng):
    labels = np.arange(300) % 6
    x = rng.normal(size=(6, 16))[labels] + 0.5 * rng.normal(size=(300, 16))
    model = train_model(Fusion(pool_bits=64), x, n_bits=16, labels=labels)
    with pytest.raises(InputError, match="give a radius"):
        model.required_calibration.choose_radius(300)

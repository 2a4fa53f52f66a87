"""Determinism, progress, validation, sampling and splits."""

import numpy as np
import pytest

from fusedindex import Fusion, InputError
from fusedindex.matching.labels import validate_supervision
from fusedindex.training.pipeline import train_model
from fusedindex.training.sampling import sample_rows
from fusedindex.training.splits import assign_split_units, split_rows


def test_the_model_depends_on_the_seed_and_not_on_threads(rng):
    labels = np.arange(60) % 3
    features = {
        name: rng.normal(size=(3, 12))[labels] + 2 * rng.normal(size=(60, 12)) for name in "ab"
    }
    baseline, threaded, reseeded = (
        train_model(
            "auto", features, n_bits=8, labels=labels, **options
        ).encoder.compute_projections(features)
        for options in ({}, {"threads": 2}, {"seed": 1})
    )
    assert np.array_equal(baseline, threaded)
    assert not np.array_equal(baseline, reseeded)


@pytest.mark.parametrize("labels", [None, [0, 0, 1], [0, 0, 1, 1, 2, 2, 3, 3], [0] * 15 + [1]])
@pytest.mark.parametrize(("n_bits", "width"), [(8, 1), (1024, 5)])
def test_tiny_training_sets_give_distinct_codes(rng, labels, n_bits, width):
    features = rng.normal(size=(len(labels) if labels else 2, width))
    codes = train_model("auto", features, n_bits=n_bits, labels=labels).encoder.encode_features(
        features
    )
    assert codes.shape == (len(features), n_bits // 8)
    assert len(np.unique(codes, axis=0)) > 1


def test_progress_increases_to_its_total(rng):
    calls = []
    features = rng.normal(size=(40, 3))
    train_model("auto", features, n_bits=8, progress=lambda *call: calls.append(call))
    steps = [(done, total) for stage, done, total in calls if stage == "training"]
    assert steps == sorted(steps)
    assert steps[-1][0] == steps[-1][1] > 1


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda x: train_model("best", x, n_bits=8), "unknown method 'best'"),
        (lambda x: train_model("fusion", x, n_bits=8), "needs pairs or labels"),
        (lambda x: train_model("auto", x[:1], n_bits=8), "at least 2 items"),
        (lambda x: train_model("auto", x * 0, n_bits=8), "nothing to learn"),
        (lambda x: train_model("auto", x, n_bits=8, open_set="no"), "open_set"),
        (lambda x: train_model(Fusion(pool_bits=8), x, n_bits=16, pairs=[(0, 1)]), "needs 16"),
        (lambda x: Fusion(false_positive_weight=-1), "from 0 to 100"),
        (lambda x: Fusion(pool_bits=0), "pool_bits"),
    ],
)
def test_invalid_input_is_rejected(rng, invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call(rng.normal(size=(10, 3)))


@pytest.mark.parametrize(
    ("group_size", "open_set", "expect_whole_groups"),
    [(2, None, True), (20, None, False), (20, True, True)],
)
def test_whole_groups_are_held_out_if_searches_will_meet_new_groups(
    rng, group_size, open_set, expect_whole_groups
):
    groups = np.arange(400) // group_size
    units = assign_split_units(validate_supervision(400, labels=groups), open_set)
    training_rows, holdout_rows = split_rows(units, 0.25, rng)
    assert (len(training_rows), len(holdout_rows)) == (300, 100)
    assert set(groups[training_rows]).isdisjoint(groups[holdout_rows]) == expect_whole_groups


def test_a_sample_of_many_small_groups_contains_their_matches(rng):
    groups = rng.permutation(200_000) // 2
    rows = sample_rows(200_000, validate_supervision(200_000, labels=groups), 1000, rng)
    assert len(np.unique(rows)) == 1000
    assert len(np.unique(groups[rows])) == 500

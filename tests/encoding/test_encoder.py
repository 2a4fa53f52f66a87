"""The encoder agrees with a reference implementation, for any batch and any input type."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.special import softmax

from fusedindex.encoding.encoder import Encoder
from fusedindex.encoding.projection import Block, Hashes, View
from fusedindex.encoding.serialization import deserialize_encoder, serialize_encoder
from fusedindex.hashing.families import Lsh
from fusedindex.hashing.sample import Sample
from fusedindex.training.methods.pooled import Fusion
from fusedindex.training.pipeline import train_model

WIDTHS = {"a": 20, "b": 7}
BISECTION_STEPS = 30  # enough to reach the last digit of float32


def make_features(rng, item_count, magnitude=1.0):
    return {
        name: magnitude * rng.normal(size=(item_count, width)).astype(np.float32)
        for name, width in WIDTHS.items()
    }


def make_encoder(rng):
    """Return an encoder with a linear, a cosine, a kernel and a dithered hidden-layer part."""

    def make_view(name, transform="none", length=0.0):
        width = WIDTHS[name]
        return View(name, rng.normal(size=width), rng.uniform(0.1, 0.3, width), transform, length)

    def make_kernel_block(name):
        view = make_view(name, "unit")
        weights = rng.normal(size=(30, 3))
        landmarks = rng.normal(size=(30, WIDTHS[name])) / 4
        return Block((view,), weights, landmarks, gamma=0.5)

    linear_block = Block((make_view("a"), make_view("b")), rng.normal(size=(27, 8)))
    sqrt_block = Block((make_view("a", "sqrt", 2.0),), rng.normal(size=(20, 8)))
    kernel_blocks = tuple(map(make_kernel_block, WIDTHS))
    hidden = rng.normal(size=(28, 40))
    hidden_views = *sqrt_block.views, make_view("b")
    hidden_block = Block(hidden_views, rng.normal(size=(40, 5)) / 8, hidden=hidden)

    linear_part = Hashes((linear_block,), rng.normal(size=8))
    cosine_part = Hashes((sqrt_block,), 0.3, "cosine")
    kernel_part = Hashes(
        kernel_blocks, rng.normal(size=3), "none", rng.normal(size=(3, 16)), rng.normal(size=16)
    )
    hidden_part = Hashes((hidden_block,), rng.normal(size=5), "softmax", rng.normal(size=(5, 8)))
    dither = Hashes((linear_block,), 0.1, "none", rng.normal(size=(8, 8)) / 20, rng.normal(size=8))
    hidden_part = replace(hidden_part, dither=dither, temperature=2.0)
    sample = make_features(rng, 50)
    balanced_parts = (
        replace(part, bias=part.bias - np.median(part.compute_projections(sample), axis=0))
        for part in (kernel_part, hidden_part)
    )
    return Encoder(WIDTHS, (linear_part, cosine_part, *balanced_parts))


def compute_reference_projections(encoder, features):
    """Return the projections of `features`, computed in float64 from their definition."""

    def normalize_rows(rows):
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    def compute_columns(view):
        values = features[view.feature].astype(float)
        if view.transform == "sqrt":
            values = np.sign(values) * np.abs(values) ** 0.5
        elif view.transform == "unit":
            values = normalize_rows(values)
        columns = (values - view.centre) * view.scale
        return view.length * normalize_rows(columns) if view.length else columns

    def compute_outputs(block):
        inputs = np.hstack([compute_columns(view) for view in block.views])
        if block.landmarks is not None:
            inputs = np.exp(-block.gamma * cdist(inputs, block.landmarks, "sqeuclidean"))
        if block.hidden is not None:
            inputs = np.maximum(inputs @ block.hidden[:-1] + block.hidden[-1], 0)
        return inputs @ block.weights

    def compute_projections(part):
        outputs = sum(map(compute_outputs, part.blocks)) + part.offset
        if part.activation == "cosine":
            outputs = np.cos(outputs)
        elif part.activation == "softmax":
            outputs = softmax(outputs, axis=1)
        projections = outputs if part.rotation is None else outputs @ part.rotation + part.bias
        return projections + (compute_projections(part.dither) if part.dither else 0)

    return np.hstack([compute_projections(part) for part in encoder.parts])


def compute_reference_codes(encoder, features):
    bits = compute_reference_projections(encoder, features) > 0
    return np.packbits(bits, axis=1, bitorder="little")


def find_threshold_items(encoder, features, bit):
    """Return items on the threshold of `bit`, by bisection between items of `features`."""
    is_set = compute_reference_projections(encoder, features)[:, bit] > 0
    item_count = min(is_set.sum(), (~is_set).sum(), 300)
    assert item_count > 5
    low = {name: array[~is_set][:item_count] for name, array in features.items()}
    high = {name: array[is_set][:item_count] for name, array in features.items()}
    for _ in range(BISECTION_STEPS):
        midpoints = {name: (low[name] + high[name]) / 2 for name in WIDTHS}
        is_above = compute_reference_projections(encoder, midpoints)[:, bit, None] > 0
        low = {name: np.where(is_above, low[name], midpoints[name]) for name in WIDTHS}
        high = {name: np.where(is_above, midpoints[name], high[name]) for name in WIDTHS}
    return midpoints


@given(st.integers(0, 2**32), st.sampled_from([1e-30, 1.0, 1e4, 1e30]))
def test_codes_and_projections_match_the_reference(seed, magnitude):
    rng = np.random.default_rng(seed)
    encoder = make_encoder(rng)
    features = make_features(rng, 20, magnitude)
    assert np.array_equal(
        encoder.encode_features(features), compute_reference_codes(encoder, features)
    )
    expected = compute_reference_projections(encoder, features)
    assert encoder.compute_projections(features) == pytest.approx(expected, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("bit", [0, 8, 16, 20, 33])
def test_codes_of_threshold_items_do_not_depend_on_the_batch(bit):
    rng = np.random.default_rng(0)
    encoder = make_encoder(rng)
    features = find_threshold_items(encoder, make_features(rng, 3000, 2.0), bit)
    expected = compute_reference_codes(encoder, features)
    single_codes = [
        encoder.encode_features({name: array[row] for name, array in features.items()})
        for row in range(len(expected))
    ]
    assert np.array_equal(np.vstack(single_codes), expected)
    assert np.array_equal(encoder.encode_features(features, threads=2), expected)


@pytest.mark.parametrize("bit", [0, 8, 33])
def test_sparse_threshold_items_have_the_codes_of_dense_ones(bit, monkeypatch):
    monkeypatch.setattr("fusedindex.batch.MAX_SPARSE_DENSITY", 1)
    rng = np.random.default_rng(0)
    encoder = make_encoder(rng)
    random_items = {
        name: array * (rng.random(array.shape) < 0.6)
        for name, array in make_features(rng, 3000, 2.0).items()
    }
    random_items["b"][:, 0] = 1  # so that no row is all zeros
    for features in (random_items, find_threshold_items(encoder, random_items, bit)):
        codes = encoder.encode_features(
            {name: sparse.csr_array(array) for name, array in features.items()}
        )
        assert np.array_equal(codes, compute_reference_codes(encoder, features))


def train_and_encode(features):
    model = train_model(Fusion(pool_bits=64), features, n_bits=16, labels=np.arange(60) % 3)
    return model.encoder.encode_features(features)


@pytest.fixture(scope="module")
def integer_features_and_codes():
    rng = np.random.default_rng(0)
    features = {
        name: rng.integers(9, size=(60, width)).astype(float) for name, width in WIDTHS.items()
    }
    for array in features.values():
        array.flags.writeable = False
    return features, train_and_encode(features)


def to_strided(array):
    return np.repeat(array, 2, axis=1)[:, ::2]


def to_big_endian(array):
    return array.astype(">f4")


@pytest.mark.parametrize(
    "convert",
    [
        np.uint8,
        np.float16,
        np.ndarray.tolist,
        np.asfortranarray,
        to_strided,
        pd.DataFrame,
        sparse.coo_matrix,
        sparse.csr_array,
        np.ma.masked_array,
        to_big_endian,
    ],
)
def test_input_type_and_feature_order_do_not_change_the_codes(convert, integer_features_and_codes):
    features, expected = integer_features_and_codes
    converted = {name: convert(features[name]) for name in ("b", "a")}
    assert np.array_equal(train_and_encode(converted), expected)


@pytest.mark.parametrize(("offset", "scale"), [(1e7, 1), (1e12, 1), (0, 1e-30), (0, 1e30)])
def test_column_offset_and_scale_do_not_change_the_codes(offset, scale, monkeypatch):
    # The noise on the statistics is keyed by the values, so both training runs get the same key.
    monkeypatch.setattr("fusedindex.hashing.sample.compute_noise_key", lambda _: b"key")
    original = np.random.default_rng(0).normal(size=(200, 10))
    transformed = original.copy()
    transformed[:, 3] = transformed[:, 3] * scale + offset
    expected, actual = (
        train_model("lsh", array, n_bits=64).encoder.encode_features(array)
        for array in (original, transformed)
    )
    assert np.unpackbits(expected ^ actual).mean() < 0.001


def test_lsh_bits_differ_in_proportion_to_the_angle():
    rng = np.random.default_rng(0)
    sample = Sample({"x": rng.normal(size=(50, 6))})
    bits = sample.compute_bits([Lsh().hashes(sample, 20_000, rng)])
    _, columns = sample.standardised()
    angles = np.arccos(1 - cdist(columns[:1], columns[1:], "cosine")[0])
    assert (bits[1:] != bits[0]).mean(axis=1) == pytest.approx(angles / np.pi, abs=0.015)


def test_selecting_and_scaling_bits_preserves_their_values():
    rng = np.random.default_rng(0)
    features = make_features(rng, 30)
    bit_indices = np.array([1, 4, 7])
    for part in make_encoder(rng).parts:
        expected = part.compute_projections(features)[:, bit_indices] > 0
        assert np.array_equal(
            part.select_bits(bit_indices).scale_projections(4).compute_projections(features) > 0,
            expected,
        )


@pytest.fixture(scope="module")
def features_and_encoders():
    """Features, an encoder with every type of part, and one with an imputer and bounds."""
    rng = np.random.default_rng(0)
    features = make_features(rng, 40)
    imputer = train_model("lsh", features, n_bits=16).encoder.imputer
    imputer = replace(imputer, moments=np.repeat(imputer.moments, 2, axis=0))
    encoder = make_encoder(rng)
    bounds = {"b": np.float32([[-1] * 7, [1] * 7])}
    return features, [encoder, Encoder(WIDTHS, encoder.parts[:2], imputer, bounds)]


def test_encoder_round_trips_through_json_and_arrays(features_and_encoders):
    features, encoders = features_and_encoders
    for encoder in encoders:
        spec, arrays = serialize_encoder(encoder)
        restored = deserialize_encoder(json.loads(json.dumps(spec)), arrays)
        for query in (features, {"b": features["b"]}):
            expected = encoder.encode_features(query, allow_missing=True)
            assert np.array_equal(restored.encode_features(query, allow_missing=True), expected)


@pytest.mark.parametrize(
    "corrupt_array",
    [lambda array: array[1:], lambda array: array[None], lambda array: array * np.nan],
    ids=["truncated", "extra_axis", "nan"],
)
def test_each_corrupt_array_is_rejected(features_and_encoders, corrupt_array):
    _, encoders = features_and_encoders
    for encoder in encoders:
        spec, arrays = serialize_encoder(encoder)
        for name, array in arrays.items():
            with pytest.raises(ValueError, match="encoder"):
                deserialize_encoder(spec, arrays | {name: corrupt_array(array)})


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        ('"a": 20', '"a": -1'),
        ('"feature": "b"', '"feature": "c"'),
        ('"cosine"', '"exec"'),
        ('"sqrt"', "[]"),
        ('"gamma": 0.5', '"gamma": -1'),
        ('"array0"', '"absent"'),
        ('"parts"', '"others"'),
    ],
)
def test_corrupt_spec_is_rejected(features_and_encoders, original, replacement):
    _, encoders = features_and_encoders
    spec, arrays = serialize_encoder(encoders[0])
    with pytest.raises(ValueError, match="encoder"):
        deserialize_encoder(json.loads(json.dumps(spec).replace(original, replacement)), arrays)

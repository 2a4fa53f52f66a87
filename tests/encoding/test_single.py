"""The single-item kernel agrees with batch encoding, and defers only uncertain bits to NumPy."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusedindex import FusedIndex, InputError
from fusedindex.encoding.encoder import Encoder, single_item_kernel
from fusedindex.encoding.projection import Block, Hashes, View
from fusedindex.encoding.single.program import Program

WIDTHS = {"a": 45, "b": 7}
SEEDS = st.integers(0, 2**32)
MAGNITUDES = [1e-42, 1e-20, 1.0, 1e30]
BISECTION_STEPS = 30
# For inputs up to 1, this exceeds the float64 error bound and is far below the float32 one.
MAX_UNCERTAIN_MARGIN = 1e-7


@pytest.fixture(autouse=True, scope="module")
def force_kernel():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(single_item_kernel, "loaded", {0})
        yield


def make_view(rng, name):
    centre = rng.normal(size=WIDTHS[name])
    scale = rng.uniform(0.1, 0.3, WIDTHS[name])
    return View(name, centre, scale, rng.choice(["none", "sqrt", "unit"]), rng.choice([0, 2.0]))


def make_block(rng, output_count):
    names = rng.permutation(list(WIDTHS))[: rng.integers(1, 3)]
    views = tuple(make_view(rng, name) for name in names)
    column_count = sum(len(view.centre) for view in views)
    unit_count = rng.integers(2) * 40
    hidden = rng.normal(size=(column_count + 1, unit_count)) if unit_count else None
    weights = rng.normal(size=(unit_count or column_count, output_count)) / 4
    return Block(views, weights, hidden=hidden)


def make_hashes(rng):
    output_count, bit_count = rng.integers(1, 70, size=2)
    blocks = tuple(make_block(rng, output_count) for _ in range(rng.integers(1, 3)))
    activation = rng.choice(["none", "cosine", "softmax"])
    offset = rng.normal(size=output_count)
    if activation != "softmax" and rng.random() < 0.5:
        return Hashes(blocks, offset, activation)
    rotation = rng.normal(size=(output_count, bit_count))
    return Hashes(blocks, offset, activation, rotation, rng.normal(size=bit_count))


def make_encoder(rng):
    bounds = {"b": np.float32([[-1] * 7, [0.5] * 7])} if rng.random() < 0.5 else {}
    parts = tuple(make_hashes(rng) for _ in range(rng.integers(1, 4)))
    return Encoder(WIDTHS, parts, bounds=bounds)


def split_features(rows):
    return {"a": rows[:, : WIDTHS["a"]], "b": rows[:, WIDTHS["a"] :]}


@given(SEEDS, st.sampled_from(["f2", "f4", "f8", "i2", "i8", "?"]))
def test_single_item_code_and_projections_match_the_batch(seed, dtype):
    rng = np.random.default_rng(seed)
    encoder = make_encoder(rng)
    features = {
        name: (3 * rng.normal(size=(4, 2 * width))).astype(dtype)[:, ::2]
        for name, width in WIDTHS.items()
    }
    codes, projections = encoder.encode_features(features), encoder.compute_projections(features)
    for row in range(4):
        item = {"b": features["b"][row], "a": features["a"][row : row + 1]}
        expected_projections = pytest.approx(projections[[row]], rel=1e-6)
        assert np.array_equal(encoder.encode_single(item), codes[[row]])
        assert encoder.compute_projections(item) == expected_projections
        # The call above would also pass through the NumPy fallback, but this one has none.
        kernel_code, _, kernel_projections = encoder.project_single(item, True)
        assert np.array_equal(kernel_code, codes[[row]])
        assert kernel_projections == expected_projections
    assert np.array_equal(pickle.loads(pickle.dumps(encoder)).encode_features(item), codes[[row]])


@given(SEEDS, st.sampled_from(MAGNITUDES))
def test_bits_near_a_threshold_match_the_batch(seed, magnitude):
    """Bisection moves an item towards a bit's threshold, until float32 cannot resolve the sign."""
    rng = np.random.default_rng(seed)
    encoder = make_encoder(rng)
    endpoints = magnitude * rng.normal(size=(2, sum(WIDTHS.values())))
    endpoint_bits = encoder.compute_projections(split_features(endpoints)) > 0
    # The appended True selects bit 0, in case no bit differs.
    differs = np.append(endpoint_bits[0] != endpoint_bits[1], True)
    bit = rng.choice(np.flatnonzero(differs)) % encoder.n_bits
    for _ in range(BISECTION_STEPS):
        midpoint = endpoints.mean(axis=0, keepdims=True)
        batch = split_features(midpoint.repeat(2, axis=0))  # two rows bypass the kernel
        expected = encoder.encode_features(batch)[:1]
        code = encoder.encode_single(split_features(midpoint))
        if code is None:
            margin = np.abs(encoder.compute_projections(batch)).min()
            assert margin < MAX_UNCERTAIN_MARGIN * max(magnitude, 1)
        else:
            assert np.array_equal(code, expected)
        midpoint_bit = np.unpackbits(expected[0], bitorder="little")[bit]
        endpoints[int(midpoint_bit == endpoint_bits[1, bit])] = midpoint[0]


@pytest.mark.parametrize("magnitude", MAGNITUDES)
def test_kernel_defers_only_a_bit_that_depends_on_summation_order(magnitude):
    view = View("a", np.zeros(3), np.full(3, 0.1))
    weights = np.c_[[1, 1, -1], np.ones((3, 7))]
    encoder = Encoder({"a": 3}, (Hashes((Block((view,), weights),)),))
    assert encoder.encode_single(magnitude * np.array([1.0, 2, 3])) is None
    for last_value in (3.001, 3 + 1e-9):  # the second is below the resolution of float32
        code = encoder.encode_single(magnitude * np.array([1.0, 2, last_value]))
        assert code.tolist() == [[0b11111110]]


@pytest.fixture(scope="module")
def index_and_query():
    rng = np.random.default_rng(0)
    features = {name: rng.normal(size=(300, width)) for name, width in WIDTHS.items()}
    index = FusedIndex(32, "lsh").train(features)
    index.add(features)
    return index, {name: array[5] for name, array in features.items()}


def test_search_encodes_a_valid_query_with_the_kernel(index_and_query, monkeypatch):
    index, query = index_and_query
    encode_item = Program.encode_item
    results = []

    def record_result(*arguments):
        results.append(encode_item(*arguments))
        return results[-1]

    monkeypatch.setattr(Program, "encode_item", record_result)
    assert index.search(query, 1).ids.tolist() == [[5]]
    assert results and results[-1] is not None


@pytest.mark.parametrize(
    ("invalid_features", "message"),
    [
        ({"b": np.full(7, np.nan)}, "has nan"),
        ({"b": np.full(7, 1e39)}, "has 1e"),
        ({"b": np.ones(1)}, "has 1 columns"),
        ({"b": np.ones((2, 7))}, "has 2 rows"),
        ({"b": np.ones(7, complex)}, "real numbers"),
        ({"b": np.ma.masked_less(np.arange(7.0), 1)}, "partly masked"),
        ({"c": np.ones(7)}, "unknown feature"),
    ],
)
def test_invalid_query_raises_with_the_kernel_loaded(index_and_query, invalid_features, message):
    index, query = index_and_query
    with pytest.raises(InputError, match=message):
        index.search(query | invalid_features)

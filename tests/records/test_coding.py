"""The code of records is learned from matches, and follows from the content of the table alone."""

import json
from dataclasses import replace

import faiss
import numpy as np
import pytest
from scipy.linalg import hadamard
from scipy.optimize import minimize
from scipy.special import logsumexp

from fusedindex import FusedIndex, InputError, Records
from fusedindex.encoding.serialization import deserialize_encoder, serialize_encoder
from fusedindex.features import check_features
from fusedindex.records import bit_allocation, coding, text
from fusedindex.records.feature_source import LocalFeatures
from fusedindex.records.hash_families import HashFamilies
from fusedindex.records.tokenizer import KEY_MASK, REPEATS_IN_FIELD
from fusedindex.records.training import fit_record_encoder
from fusedindex.training.methods import resolve_method
from fusedindex.training.settings import TrainingSettings

ENTITY_COUNT = 3000
MATCH_PAIRS = np.arange(2 * ENTITY_COUNT).reshape(2, -1).T
NO_PAIRS = MATCH_PAIRS[:0]


def fit_encoder(features, match_pairs, n_bits=256):
    settings = TrainingSettings(resolve_method("auto"), n_bits, 0, None, True, 1)
    source = LocalFeatures(check_features(features, allow_missing=True))
    model = fit_record_encoder(source, settings, None, None, match_pairs)
    return model, source.encode_items(model, 1, None).values.codes


def find_nearest_codes(queries, codes, k):
    return faiss.knn_hamming(queries, codes, k)[1]


def compute_recall(codes, pairs):
    nearest = find_nearest_codes(codes[pairs[:, 0]], codes, 6)
    return (nearest == pairs[:, 1:]).any(axis=1).mean()


def count_field_bits(model):
    """Return the number of bits of each column's own family."""
    families = model.encoder.hasher.families
    fields = model.scorer.text_quantizer.description["fields"]
    names = [fields[field][0] for field in families.field_weights[1:].argmax(axis=1)]
    return dict(zip(names, families.bit_counts[1:].tolist(), strict=True))


@pytest.fixture(scope="module")
def table(synthetic):
    """Two records of each person, which agree in "first" and "last" only."""
    rng = np.random.default_rng(0)
    people = synthetic.generate_people(2 * ENTITY_COUNT, rng)
    copies = synthetic.add_typos(people, np.arange(ENTITY_COUNT), rng)
    for name in ("first", "last"):
        people[name][ENTITY_COUNT:] = copies[name]
    return people


@pytest.fixture(scope="module")
def learned(table):
    return fit_encoder(Records(table), MATCH_PAIRS[:500])


def test_the_learned_code_finds_more_of_the_other_matches(table, learned):
    model, codes = learned
    baseline = compute_recall(fit_encoder(Records(table), NO_PAIRS)[1], MATCH_PAIRS[500:])
    assert compute_recall(codes, MATCH_PAIRS[500:]) > baseline + 0.2
    bit_counts = count_field_bits(model)
    assert bit_counts["first"] + bit_counts["last"] > 0.8 * sum(bit_counts.values())
    assert model.encoder.hasher.families.bit_counts[0] >= 128


@pytest.mark.parametrize(("right_count", "wrong_count"), [(1, 0), (5, 1), (400, 40), (0, 300)])
def test_few_or_wrong_matches_do_no_harm(table, right_count, wrong_count):
    wrong_pairs = np.random.default_rng(1).integers(2 * ENTITY_COUNT, size=(wrong_count, 2))
    recalls = [
        compute_recall(fit_encoder(Records(table), pairs)[1], MATCH_PAIRS[500:])
        for pairs in (NO_PAIRS, np.r_[MATCH_PAIRS[:right_count], wrong_pairs])
    ]
    assert recalls[1] > recalls[0] - 0.05


def test_dependent_columns_share_their_bits(table, learned):
    def compute_share(bit_counts, names):
        return sum(bit_counts.get(name, 0) for name in names) / sum(bit_counts.values())

    copies = {f"first{number}": table["first"] for number in range(3)}
    model, _ = fit_encoder(Records(table | copies), MATCH_PAIRS[:500])
    share = compute_share(count_field_bits(learned[0]), ["first"])
    independent_share = 4 * share / (1 + 3 * share)
    assert compute_share(count_field_bits(model), ["first", *copies]) < independent_share - 0.05


def test_the_shares_minimize_the_bound():
    rng = np.random.default_rng(0)
    matches = rng.random((300, 4)) * [0.1, 0.5, 0.9, 1.4]
    non_matches = np.where(rng.random((3000, 4)) < [0.01, 0.1, 0.02, 0.1], 0, 0.5)

    def compute_bound(shares):
        penalty = bit_allocation._RIDGE_PENALTY * shares @ shares
        return logsumexp(matches @ shares) + logsumexp(-non_matches @ shares) + penalty

    expected = minimize(compute_bound, np.ones(4), bounds=[(0, None)] * 4).x
    assert bit_allocation._fit_shares(matches, non_matches) == pytest.approx(expected, abs=0.05)
    assert expected[-1] == 0


def test_a_text_query_and_swapped_values_find_their_record(table, learned):
    model, codes = learned
    rows = np.arange(300)
    description = model.scorer.text_quantizer.description
    saved = {**description, "vocabulary": model.scorer.text_quantizer.vocabulary}
    swapped = {name: values[rows] for name, values in table.items()}
    swapped["first"], swapped["last"] = swapped["last"], swapped["first"]
    words = [" ".join(values[row] for values in table.values()) for row in rows]
    for queries in (swapped, {"query": words}):
        records = Records(queries)["record"].conform_to(saved)
        query_codes = model.encoder.encode_features({"record": records})
        nearest = find_nearest_codes(query_codes, codes, 5)
        assert (nearest == rows[:, None]).any(axis=1).mean() > 0.97


@pytest.mark.parametrize("extra_column_count", [0, 14])
def test_the_order_of_rows_columns_and_pairs_has_no_effect(table, extra_column_count, monkeypatch):
    monkeypatch.setattr(text, "MAX_COUNTED_RECORDS", 4000)
    monkeypatch.setattr(coding, "_EXTRA_SAMPLE_SIZE", 300)
    rng = np.random.default_rng(2)
    table = table | {f"town{n}": rng.permutation(table["town"]) for n in range(extra_column_count)}
    faces = np.ma.masked_array(rng.normal(size=(2 * ENTITY_COUNT, 8)))
    faces[::10] = np.ma.masked
    model, codes = fit_encoder({**Records(table), "face": faces}, MATCH_PAIRS)

    order = rng.permutation(2 * ENTITY_COUNT)
    shuffled = {name: table[name][order] for name in reversed(table)}
    pairs = rng.permutation(order.argsort()[MATCH_PAIRS[:, ::-1]])
    other_model, other_codes = fit_encoder({**Records(shuffled), "face": faces[order]}, pairs)
    assert np.array_equal(other_codes, codes[order])
    vocabularies = [each.scorer.text_quantizer.vocabulary for each in (model, other_model)]
    assert vocabularies[0].is_equal(vocabularies[1])


def test_content_hashes_depend_on_the_columns_names_and_not_on_their_order():
    def compute_hashes(table):
        return Records(table)["record"].compute_content_hashes().tolist()

    table = {"a": ["x", "y", "x", "X!", "xy", ""], "b": ["y", "x", "x", "y", "", "xy"]}
    hashes = compute_hashes(table)
    assert hashes == compute_hashes({"B": table["b"], "a": table["a"]})
    assert hashes[0] == hashes[3]
    assert len(set(hashes)) == 5
    assert compute_hashes({"a": ["x"], "b": ["y"]}) == hashes[:1]


def test_a_code_is_the_same_in_any_batch_and_after_serialization(table, learned):
    model, codes = learned
    vocabulary = model.scorer.text_quantizer.vocabulary
    records = replace(Records(table)["record"], vocabulary=vocabulary)
    spec, arrays = serialize_encoder(model.encoder)
    encoder = deserialize_encoder(json.loads(json.dumps(spec)), arrays)
    for rows in (np.array([17]), np.arange(5, 22), np.arange(len(codes))[::-1]):
        features = {"record": records[rows]}
        assert np.array_equal(encoder.encode_features(features, threads=2), codes[rows])
    bits = np.unpackbits(codes[:20], axis=1, bitorder="little")
    assert np.array_equal(encoder.compute_projections({"record": records[:20]}) > 0, bits)


def test_projections_are_the_hadamard_transform_of_a_count_sketch():
    records = Records({"a": ["ada lovelace ada"], "b": ["london"]})["record"]
    field_weights = np.array([[1.0, 3.0, 1.0]])
    tokens = records.compute_tokens().values
    tokens = tokens[tokens & REPEATS_IN_FIELD == 0].tolist()
    fields = np.array(tokens) >> 20 & 15
    weights = 0.8 * field_weights[0, fields] / (1 + 0.64 * np.bincount(fields)[fields]) ** 0.25
    sketch = np.zeros(64)
    for token, weight in zip(tokens, 2**16 * weights / np.linalg.norm(weights), strict=True):
        state = (token & KEY_MASK | 7 << 20) * 0x9E3779B97F4A7C15 % 2**64
        token_hash = (state ^ state >> 32) * 0xBF58476D1CE4E5B9 % 2**64 >> 40
        sketch[token_hash % 64] += -weight if token_hash >> 23 else weight
    families = HashFamilies(field_weights, np.array([7]), np.array([40]))
    expected = (hadamard(64) @ sketch)[:40]
    assert families.compute_projections(records)[0] == pytest.approx(expected, abs=len(tokens))


def test_the_thresholds_do_not_disclose_a_record(table):
    model, _ = fit_encoder(records := Records({k: v[:150] for k, v in table.items()}), NO_PAIRS)
    vocabulary, hasher = model.scorer.text_quantizer.vocabulary, model.encoder.hasher
    weighted = replace(records["record"], vocabulary=vocabulary)
    projections = hasher.families.compute_projections(weighted).astype(float)
    mean = projections.mean(axis=0)
    for projection in projections[:20]:
        estimate = 150 * (hasher.thresholds - mean) + projection - mean
        assert np.corrcoef(estimate, projection - mean)[0, 1] < 0.5
    assert not fit_encoder({"record": weighted[:99]}, NO_PAIRS)[0].encoder.hasher.thresholds.any()


@pytest.mark.parametrize(
    "change",
    [
        {"description": {"kind": "images", "version": 2}},
        {"seeds": [-1]},
        {"seeds": []},
        {"bit_counts": [10**12]},
        {"bit_counts": [8.0]},
        {"thresholds": "array0"},
    ],
)
def test_a_corrupt_hasher_is_rejected(change):
    spec, arrays = serialize_encoder(fit_encoder(Records({"a": ["x"]}), NO_PAIRS, 8)[0].encoder)
    spec["hasher"] |= change
    with pytest.raises(ValueError, match="encoder"):
        deserialize_encoder(spec, arrays)


@pytest.mark.parametrize("n_bits", [8, 24, 4096])
def test_other_features_have_their_own_bits_and_may_be_absent(one_table, n_bits):
    records, faces = Records(one_table[0]), np.random.default_rng(0).normal(size=(300, 5))
    index = FusedIndex(n_bits).train({**records, "face": faces})
    text_bytes = index.info()["bits_per_feature"]["record"] // 8
    codes = index.encode({**records, "face": faces})
    without_faces = index.encode(records, allow_missing=True)
    without_text = index.encode({"face": faces}, allow_missing=True)
    assert np.array_equal(codes, np.c_[without_faces[:, :text_bytes], without_text[:, text_bytes:]])
    with pytest.raises(InputError, match=r"Records\(table\)"):
        index.encode({"record": np.zeros((300, 1024)), "face": faces})

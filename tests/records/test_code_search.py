"""The bucketed and the exhaustive search for candidates."""

import numpy as np
import pytest

from fusedindex.matching.pairs import unpack_pairs
from fusedindex.records import code_search
from fusedindex.records.code_search import KeyedCodes, find_nearest_pairs

COUNT = 6000


@pytest.fixture(autouse=True)
def use_buckets(monkeypatch):
    monkeypatch.setattr(code_search, "MIN_BUCKETED_CODES", 1)


def generate_copies(rng, flip_rate, word_rate):
    """Return copies that keep each of three words at `word_rate`, followed by their originals."""
    bits, words = rng.random((COUNT, 8 * 72)) < 0.5, rng.integers(1, 300, (COUNT, 3), np.uint32)
    copied_bits = bits ^ (rng.random(bits.shape) < flip_rate)
    copied_words = words * (rng.random(words.shape) < word_rate)
    return np.packbits(np.vstack([copied_bits, bits]), axis=1), np.vstack([copied_words, words])


def search_blocks(codes, words, blocks, k, threads):
    keyed = KeyedCodes.from_codes(codes, threads)._replace(word_keys=words)
    return unpack_pairs(np.concatenate(find_nearest_pairs(keyed, blocks, k)))


def test_buckets_find_near_codes_on_any_number_of_threads():
    codes, words = generate_copies(np.random.default_rng(0), 0.25, 0)
    blocks = [tuple(np.arange(2 * COUNT).reshape(2, -1))]
    pairs = search_blocks(codes, words, blocks, 4, 2)
    assert np.array_equal(pairs, search_blocks(codes, words, blocks, 4, 1))
    rows = pairs[:, 1].reshape(COUNT, 4)
    assert (rows[:, 0] == COUNT + np.arange(COUNT)).mean() > 0.995
    distances = np.bitwise_count(codes[:COUNT, None] ^ codes[rows]).sum(axis=2, dtype=int)
    assert (np.diff(distances) >= 0).all()
    assert (np.diff(np.sort(rows)) > 0).all()


def test_a_shared_word_finds_a_more_distant_code_within_one_table():
    codes, words = generate_copies(np.random.default_rng(1), 0.35, 1)
    pairs = search_blocks(codes, words, [(np.arange(2 * COUNT),) * 2], 4, 2)
    nearest = pairs.reshape(2 * COUNT, 3, 2)[:COUNT, 0, 1]  # a code's first hit is itself
    assert (nearest == COUNT + np.arange(COUNT)).mean() > 0.99


def test_an_exhaustive_search_in_several_jobs_equals_brute_force(monkeypatch):
    monkeypatch.setattr(code_search, "MIN_BUCKETED_CODES", COUNT)
    monkeypatch.setattr(code_search, "_QUERIES_PER_JOB", 7)
    monkeypatch.setattr(code_search, "_TARGETS_PER_JOB", 49)
    codes = np.random.default_rng(2).integers(256, size=(130, 2), dtype=np.uint8)
    blocks = [(np.arange(20), np.arange(30, 130)), (np.arange(20, 30), np.arange(40, 90))]
    expected = []
    for queries, targets in blocks:
        distances = np.bitwise_count(codes[queries, None] ^ codes[targets]).sum(axis=2)
        expected.append(targets[distances.argsort(axis=1, kind="stable")[:, :3]])
    pairs = search_blocks(codes, np.empty((130, 0), np.uint32), blocks, 3, 2)
    assert np.array_equal(pairs[:, 1].reshape(30, 3), np.vstack(expected))

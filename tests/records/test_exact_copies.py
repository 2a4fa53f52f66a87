"""The links among exact copies are complete, and take memory in proportion to their number."""

import tracemalloc
from itertools import combinations

import numpy as np
import pytest

from fusedindex import LimitError
from fusedindex.records import matches


def expand_links(nodes, pairs, probabilities):
    pairs, probabilities = np.array(pairs), np.array(probabilities)
    is_match = probabilities > 0.5
    return matches.expand_copies(pairs[is_match], probabilities[is_match], np.array(nodes))


def test_every_pair_of_copies_is_listed_once_up_to_the_limit(monkeypatch):
    nodes = [0, 1, 0, 3, 1, 0, 3, 7]
    scores = {(0, 0): 0.9, (0, 1): 0.8, (1, 3): 0.4, (3, 7): 0.7}
    expected = {
        (a, b): score
        for a, b in combinations(range(8), 2)
        if (score := scores.get(tuple(sorted((nodes[a], nodes[b]))), 0)) > 0.5
    }
    monkeypatch.setattr(matches, "_EXPANSION_CHUNK_SIZE", 4)
    monkeypatch.setattr(matches, "MAX_LINKS", len(expected))
    pairs, probabilities = expand_links(nodes, list(scores), list(scores.values()))
    assert list(zip(map(tuple, pairs.tolist()), probabilities, strict=True)) == [*expected.items()]
    monkeypatch.setattr(matches, "MAX_LINKS", len(expected) - 1)
    with pytest.raises(LimitError):
        expand_links(nodes, list(scores), list(scores.values()))


def test_peak_memory_is_less_than_twice_the_result(monkeypatch):
    monkeypatch.setattr(matches, "_EXPANSION_CHUNK_SIZE", 4096)
    tracemalloc.start()
    pairs, probabilities = expand_links([0] * 500 + [500] * 500, [(0, 500)], [0.9])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(pairs) == 250_000
    assert peak_bytes < 2 * (pairs.nbytes + probabilities.nbytes)

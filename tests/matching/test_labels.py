from itertools import combinations

import numpy as np
import pytest
from scipy import sparse

from fusedindex.errors import InputError
from fusedindex.matching.labels import validate_supervision


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pairs": [(0, 1, 0)]}, "no match"),
        ({"pairs": [(0, 0, 1)]}, "no match"),
        ({"pairs": [(0, 1, 1), (2, 2, 0)]}, "pair 1 says that an item does not match itself"),
        ({"pairs": [(0, 4, 1)]}, "pair 0 names row 4"),
        ({"pairs": [(0, -1, 1)]}, "names row -1"),
        ({"pairs": [(0, 1.5, 1)]}, "names row 1.5"),
        ({"pairs": [(0, 1, 1), (1, 0, 0)]}, r"\(0, 1\) is labelled both"),
        ({"pairs": [(0, 1, 0.7)]}, "0.7"),
        ({"pairs": [(0, 1, 1), (0, 2, 0), (0, 3, -1)]}, "both 0 and -1"),
        ({"pairs": [("a", "b", 1)]}, "row numbers"),
        ({"pairs": [("a", "x", 1)], "ids": list("abcd")}, "'x', which is not among the ids"),
        ({"pairs": [("a", "b", 1)], "ids": list("abca")}, "'a' is given twice"),
        ({"pairs": [(0, 1)], "ids": [0, 1]}, "2 ids for 4 items"),
        ({"pairs": [(0, 1, 1, 1)]}, "shape"),
        ({"pairs": [(0, 1)], "labels": [0, 0, 1, 1]}, "not both"),
        ({"labels": [7, 7, 7, 7]}, "no non-matching pair"),
        ({"labels": [0, 1, 2, 3]}, "no matching pair"),
        ({"labels": [0, 0, 1]}, "4 items"),
        ({"labels": [0, 0, np.nan, 1]}, "row 2 is missing"),
        ({"labels": ["a", "a", "b", None]}, "row 3 is missing"),
        ({"labels": ["1", "1", 1, 1]}, "all numbers or all text"),
        ({"labels": [[0, 2]] * 4}, "only 0 and 1"),
    ],
)
def test_invalid_supervision_is_rejected_with_its_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        validate_supervision(4, **arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {"pairs": [(1, 0, 1), (2, 3, 0), (0, 1, 1)]},
        {"pairs": [(0, 1, True), (3, 2, False)]},
        {"pairs": np.array([(0.0, 1, 1), (2, 3, -1)])},
        {"pairs": [("007", "7", 1), ("c", "d", False)], "ids": ["007", "7", "c", "d"]},
        {"pairs": np.array([(40, 30, 1), (20, 10, 0)]), "ids": np.array([40, 30, 20, 10])},
    ],
)
def test_every_form_gives_the_same_pairs(arguments):
    pairs = validate_supervision(4, **arguments)
    assert (pairs.matches.tolist(), pairs.non_matches.tolist()) == ([[0, 1]], [[2, 3]])


def test_drawn_non_matches_never_lie_along_a_chain_of_matches():
    pairs = validate_supervision(5, pairs=[(0, 1), (1, 2)])
    drawn = pairs.sample_pairs(100, np.random.default_rng(0))[1]
    assert set(map(tuple, drawn)) == set(combinations(range(5), 2)) - {(0, 1), (1, 2), (0, 2)}


def test_drawn_matches_are_uniform_however_many_labels_they_share():
    matrix = np.zeros((400, 4), bool)
    matrix[:100, :3] = matrix[100:200, 3] = True
    labels = validate_supervision(400, labels=sparse.csr_array(matrix))
    matches, non_matches = labels.sample_pairs(20_000, np.random.default_rng(0))
    assert (matrix[matches[:, 0]] & matrix[matches[:, 1]]).any(axis=1).all()
    assert not (matrix[non_matches[:, 0]] & matrix[non_matches[:, 1]]).any()
    assert np.mean(matches[:, 0] < 100) == pytest.approx(0.5, abs=0.02)


def test_one_wrong_match_does_not_merge_two_classes():
    classes, rows = np.arange(20) // 10, np.arange(20)
    pairs = [(a, b, classes[a] == classes[b]) for a, b in combinations(rows, 2) if (a + b) % 3]
    labels = validate_supervision(20, pairs=[*pairs, (0, 12, True)]).as_labels()
    assert np.array_equal(labels.compute_relevance(rows, rows), np.equal.outer(classes, classes))

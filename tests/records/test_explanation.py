"""The weights of a pair add up to the log-odds that `link` and `duplicates` decide by."""

import numpy as np
import pytest
from scipy.special import expit

from fusedindex import FusedIndex, InputError, Records, link
from fusedindex.records import explain_stored_pair


def sum_weights(table):
    return sum(table["weight"].to_pylist())


def get_rows_by_column(table):
    return {row["column"]: row for row in table.to_pylist()}


def sample_labels(matches, row_count, rng):
    """Return labels for some of `matches`, and for as many random pairs."""
    matches = sorted(matches)
    pairs = [matches[index] for index in rng.choice(len(matches), 15, replace=False)]
    random_pairs = map(tuple, np.sort(rng.integers(row_count, size=(15, 2))).tolist())
    pairs += [pair for pair in random_pairs if pair[0] != pair[1]]
    return [(*pair, pair in matches) for pair in pairs]


@pytest.mark.parametrize("seed", range(4))
def test_weights_add_up_to_the_log_odds_between_two_tables(synthetic, seed):
    rng = np.random.default_rng(seed)
    left, right, matches = synthetic.generate_two_tables(150, seed)
    # Exact copies compete with nothing, and near copies with each other.
    right = {name: np.r_[column, column[:40]] for name, column in right.items()}
    right["street"][-20:] = ""
    for table in (left, right):
        table["last"] = np.where(rng.random(len(table["last"])) < 0.4, "", table["last"])
    pairs = sample_labels(set(map(tuple, matches.tolist())), 150, rng) if seed % 2 else None
    links = link(left, right, pairs=pairs, min_probability=1e-4, seed=seed)
    assert (links.probabilities < 0.999).any()
    for index in rng.permutation(np.argsort(links.probabilities)[:60]):
        table = links.explain_pair(links.left.item(index), links.right.item(index))
        assert expit(sum_weights(table)) == pytest.approx(links.probabilities[index], rel=1e-4)

    linked_pairs = set(zip(links.left.tolist(), links.right.tolist(), strict=True))
    for pair in set(map(tuple, rng.integers(150, size=(30, 2)).tolist())) - linked_pairs:
        assert sum_weights(links.explain_pair(*pair)) < 0


@pytest.mark.parametrize("seed", range(4))
def test_weights_add_up_to_the_log_odds_within_one_table(synthetic, seed):
    rng = np.random.default_rng(seed)
    table, entities = synthetic.generate_one_table(300, seed)
    table = {name: np.where(rng.random(300) < 0.3, None, column) for name, column in table.items()}
    table["last"][[cell is None for cell in table["first"]]] = "Smith"
    matches = set(map(tuple, np.argwhere(np.triu(entities[:, None] == entities, 1)).tolist()))
    links = link(table, pairs=sample_labels(matches, 300, rng) if seed % 2 else None, seed=seed)
    duplicates = links.index.duplicate_pairs()
    assert (duplicates.probabilities < 0.999).any()
    for (a, b, _), expected in zip(duplicates, duplicates.probabilities, strict=True):
        for explanation in (links.explain_pair(b, a), explain_stored_pair(links.index, a, b)):
            assert expit(sum_weights(explanation)) == pytest.approx(expected, rel=1e-4)


def test_an_index_of_linked_tables_is_explained_by_the_model_of_its_duplicates(two_tables):
    left, right, _ = two_tables
    index = link(left, right).index
    with pytest.raises(InputError, match="holds only the right one"):
        explain_stored_pair(index, 0, 300)
    index.add(Records({name: left[name] for name in ("first", "street")}))
    duplicates = index.duplicate_pairs()
    position = duplicates.probabilities.argmin()
    table = explain_stored_pair(index, duplicates.a.item(position), duplicates.b.item(position))
    assert expit(sum_weights(table)) == pytest.approx(duplicates.probabilities[position], rel=1e-4)


def test_rows_have_the_original_values_and_the_sign_of_their_evidence(two_tables):
    left, right, matches = two_tables
    left_row, right_row = min(matches)
    left = {name: column.astype(object) for name, column in left.items()}
    right = {name: column.astype(object) for name, column in right.items()}
    left["street"][left_row], right["street"][right_row] = "007 Rue Noël", "007 RUE NOEL"
    right["town"][right_row] = None
    right["surname"] = right.pop("last")
    links = link({**left, "secret": ["x"] * 300}, right, ignore_columns=["secret"])

    rows = get_rows_by_column(links.explain_pair(left_row, str(right_row)))
    assert (rows["street"]["left"], rows["street"]["right"]) == ("007 Rue Noël", "007 RUE NOEL")
    assert rows["street"]["weight"] > 0 > rows["prior"]["weight"]
    assert (rows["town"]["right"], rows["town"]["weight"]) == (None, 0)
    assert rows["last / surname"]["right"] == right["surname"][right_row]
    assert list(rows)[-2:] == ["prior", "context"] and "secret" not in rows
    assert get_rows_by_column(links.explain_pair(left_row + 1, right_row))["street"]["weight"] < 0


def test_a_label_is_an_infinite_weight_after_the_evidence(one_table):
    links = link(one_table[0], pairs=[(0, 1, True), (2, 3, False), (4, 5, None)])
    for pair, expected in (((0, 1), np.inf), ((3, 2), -np.inf)):
        *evidence, label = links.explain_pair(*pair).to_pylist()
        assert (label["column"], label["weight"]) == ("pair label", expected)
        assert np.isfinite([row["weight"] for row in evidence]).all()
    assert np.isfinite(sum_weights(links.explain_pair(4, 5)))
    assert sum_weights(links.explain_pair(7, 7)) > 0


def test_a_vector_feature_has_a_row(one_table):
    table, entities = one_table
    vectors = np.random.default_rng(0).normal(size=(300, 8))[entities]
    links = link({**Records(table), "photo": vectors})
    assert get_rows_by_column(links.explain_pair(*links.groups[0][:2]))["photo"]["weight"] > 0


def test_unknown_ids_and_indexes_of_vectors_are_errors(two_table_links):
    with pytest.raises(InputError, match="'x' is no id of the right table"):
        two_table_links.explain_pair(0, "x")
    with pytest.raises(InputError, match="300 is no id of the left table"):
        two_table_links.explain_pair(300, 0)
    with pytest.raises(InputError, match="holds no records"):
        explain_stored_pair(FusedIndex.from_codes(np.zeros((2, 8), np.uint8)), 0, 1)

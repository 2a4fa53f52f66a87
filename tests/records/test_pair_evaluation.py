"""`Links.evaluate_pairs`, against sets of pairs."""

from itertools import combinations

import pytest

from fusedindex import InputError, link


def test_a_list_of_matches_is_complete(two_table_links):
    linked = list(zip(two_table_links.left.tolist(), two_table_links.right.tolist(), strict=True))
    unlinked = [(299, 298), (299, 299)]
    evaluation = two_table_links.evaluate_pairs(linked[3:] + unlinked)
    assert (evaluation.false_matches, evaluation.missed_matches) == (linked[:3], unlinked)
    correct_count = len(linked) - 3
    assert evaluation.is_complete and evaluation.correct_count == correct_count
    assert evaluation.precision == correct_count / len(linked)
    assert evaluation.recall == correct_count / (correct_count + 2)
    assert evaluation.f1 == pytest.approx(2 / (1 / evaluation.precision + 1 / evaluation.recall))


def test_with_non_matches_only_the_labelled_pairs_count(two_table_links):
    linked = list(zip(two_table_links.left.tolist(), two_table_links.right.tolist(), strict=True))
    pairs = [(*linked[0], True), (*linked[1], False), (*linked[2], None), (299, 299, False)]
    evaluation = two_table_links.evaluate_pairs(pairs)
    assert (evaluation.precision, evaluation.recall, evaluation.is_complete) == (0.5, 1, False)
    assert evaluation.false_matches == [linked[1]]
    assert two_table_links.evaluate_pairs(pairs, is_complete=True).precision == 1 / len(linked)
    assert two_table_links.evaluate_pairs(linked[:1], is_complete=False).precision == 1
    undefined = two_table_links.evaluate_pairs(pairs[-1:])
    assert undefined.precision is undefined.recall is undefined.f1 is None
    with pytest.raises(InputError, match="no match or non-match"):
        two_table_links.evaluate_pairs([])


def test_groups_count_as_all_their_pairs_and_matches_are_transitive(one_table):
    table, entities = one_table
    links = link(table, pairs=[(0, 1), (1, 2)])
    entities = entities.copy()
    entities[10:14] = -1
    expected = {(a, b) for a, b in combinations(range(300), 2) if entities[a] == entities[b]}
    predicted = {pair for group in links.groups for pair in combinations(group, 2)}
    star_pairs = [(row, entities.tolist().index(entity)) for row, entity in enumerate(entities)]
    evaluation = links.evaluate_pairs(star_pairs)
    assert evaluation.false_matches == sorted(predicted - expected) != []
    assert evaluation.missed_matches == sorted(expected - predicted) != []
    assert evaluation.recall == len(expected & predicted) / len(expected)

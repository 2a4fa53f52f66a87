"""`link(index=)`: new records join stored groups, which keep their ids."""

import numpy as np
import pandas as pd
import pytest

from fusedindex import FusedIndex, InputError, Records, UndoAnswer, link
from fusedindex.records.candidates import CandidateGraph


@pytest.fixture(scope="module")
def people(synthetic):
    """A table of 1,500 records, and the entity of each."""
    table, entities = synthetic.generate_one_table(1500)
    return pd.DataFrame(table).assign(id=[f"r{row}" for row in range(1500)]), entities


@pytest.fixture(scope="module")
def saved_path(people, tmp_path_factory):
    path = tmp_path_factory.mktemp("people") / "index"
    link(people[0][:1460]).index.save(path)
    return path


@pytest.fixture
def index(saved_path):
    return FusedIndex.load(saved_path)


def test_a_batch_gets_the_groups_of_a_fresh_link_from_few_comparisons(people, index, monkeypatch):
    table, graph_sizes, create_graph = people[0], [], CandidateGraph.__init__
    fresh = link(table)

    def record_size(graph, store, *arguments, **options):
        graph_sizes.append(len(store))
        create_graph(graph, store, *arguments, **options)

    monkeypatch.setattr(CandidateGraph, "__init__", record_size)
    links = link(table[1460:], index=index)
    assert links.groups == fresh.groups and links.index is index and len(index) == 1500
    assert len(graph_sizes) == 1 and graph_sizes[0] < 800
    assert (links.precision, links.recall) == pytest.approx(
        (fresh.precision, fresh.recall), abs=0.02
    )
    assert list(index.metadata()) == list(index.info()["columns"]) == list(table)[:-1]


def test_a_record_that_connects_two_groups_merges_them_under_the_older_id(people, index):
    first, second = index.duplicates()[:2]
    new = people[0][-1:].assign(id="new", first="Ada", last="Byron", street="1 Elm Road", born="")
    links = link(new, index=index, pairs=[(second[1], "new"), ("new", first[1])])
    assert (second[0], first[0]) in links.merged_groups
    assert {*first, *second, "new"} <= set(next(each for each in links.groups if "new" in each))
    assert link(new.assign(id="newer"), index=index).merged_groups == []


def test_only_a_label_splits_a_group(people, index):
    table, groups = people[0], index.duplicates()
    unlike = [("r0", "r1", True)]
    assert link(table[1460:1461], index=index, pairs=unlike).merged_groups == [("r1", "r0")]
    index.retrain()
    links = link(table[1461:1462], index=index, min_probability=1)
    assert links.groups[0][:2] == ["r0", "r1"]
    assert all(any(set(old) <= set(new) for new in links.groups) for old in groups)

    pair = next(group for group in groups if len(group) == 2)
    links = link(table[1462:1463], index=index, pairs=[(*pair, False)])
    assert pair not in links.groups and (*pair, False) in links.pairs
    assert links.explain_pair(*pair)["weight"][-1].as_py() == -np.inf


def test_added_and_removed_records_are_accounted_for(people, index):
    table, [oldest, *others] = people[0], index.duplicates()[0]
    index.add(Records(table[table["id"] == oldest].assign(id="added")))
    index.remove([oldest])
    assert [*others, "added"] in link(table[1460:1461], index=index).groups


@pytest.mark.parametrize("is_linked", [False, True])
def test_an_index_that_is_outgrown_or_has_no_groups_is_brought_up_to_date(people, is_linked):
    table, entities = people[0][:600], people[1][:600]
    if is_linked:
        index = link(table[:20]).index
    else:
        index = FusedIndex().train(Records(table[:20]))
        index.add(Records(table[:20]))
    links = link(table[20:], index=index)
    expected = [ids.tolist() for _, ids in table["id"].groupby(entities) if len(ids) > 1]
    assert sorted(links.groups) == sorted(expected)


def test_an_index_with_labels_of_absent_records_is_retrained_too(people):
    table = people[0][:40]
    index = FusedIndex().train(Records(table), pairs=[("r30", "r31", True), ("r32", "r33", False)])
    index.add(Records(table[:10]))
    link(people[0][40:140], index=index)
    assert ("r30", "r31", True) in link(table[30:], index=index).pairs


def test_values_of_another_type_make_a_column_text():
    index = link({"name": ["Ada Byron", "Alan Turing"], "zip": [1067, 2000]}).index
    with pytest.warns(UserWarning, match="column 'zip' is stored as text"):
        links = link({"Name": ["Mary Keller"], "zip": ["SW1 4"]}, index=index)
    assert index.metadata()["zip"] == ["1067", "2000", "SW1 4"]
    assert links.assign_groups()["name"].to_pylist() == ["Ada Byron", "Alan Turing", "Mary Keller"]


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ({"id": ["r7"], "first": ["Ada"]}, {}, "id 'r7' is already in the index"),
        ({"first": ["Ada"]}, {}, "has no column of ids"),
        ({"id": ["x"], "title": ["Ada"]}, {}, "none of the columns that the index compares"),
        ({"id": ["x"], "first": ["Ada"]}, {"require_equal": "town"}, "formed without that rule"),
        ({"id": ["x"], "first": ["Ada"]}, {"one_to_one": True}, "no rule of the index"),
        ({"id": ["x"], "first": ["Ada"]}, {"source_column": "first"}, "has no sources"),
        ({"id": ["x"], "first": ["Ada"]}, {"pairs": [("x", "y")]}, "'y', which is no id"),
    ],
)
def test_a_refused_batch_changes_nothing(index, batch, options, message):
    snapshot = index.working_copy.snapshot
    with pytest.raises(InputError, match=message):
        link(batch, index=index, **options)
    assert index.working_copy.snapshot is snapshot


def test_only_an_index_of_groups_takes_a_batch(two_table_links):
    for index in (two_table_links.index, FusedIndex(64).train(np.eye(20)), "path"):
        with pytest.raises(InputError, match=r"no groups|no records|must be a FusedIndex"):
            link({"first": ["Ada"]}, index=index)


@pytest.mark.parametrize("has_index", [False, True])
def test_an_answer_can_be_withdrawn_and_given_again(people, has_index):
    table, questions = people[0][:300], []
    script = iter([UndoAnswer, True, True, UndoAnswer, UndoAnswer, False, None, False])

    def answer_question(left, right):
        questions.append((left["id"], right["id"]))
        if (answer := next(script)) is UndoAnswer:
            raise UndoAnswer
        return answer

    index = link(table[:250]).index if has_index else None
    links = link(table[250 * has_index :], index=index, ask=answer_question, budget=3)
    assert questions[0] == questions[1] == questions[5] and questions[2] == questions[4]
    answers = zip(questions[5:], [False, None, False], strict=True)
    assert set(links.pairs) == {(*pair, answer) for pair, answer in answers}

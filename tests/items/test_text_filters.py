"""Filters by substring, by all of some tags and by ids, against plain Python."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusedindex import FusedIndex, InputError

TEXTS = st.text("aAbßSsЖж.*%", max_size=4)
TAG_LISTS = st.lists(st.sampled_from(["a", "b", "Ab"]), max_size=3)


def build_index(names, tags):
    index = FusedIndex.from_codes(
        np.zeros((1, 1), np.uint8), metadata={"name": "", "tags": [["a"]]}
    )
    codes = np.zeros((len(names), 1), np.uint8)
    index.add_codes(codes, metadata={"name": names, "tags": tags, "price": 1})
    index.remove([0])
    return index


@given(st.lists(st.tuples(st.none() | TEXTS, TAG_LISTS), min_size=1), TEXTS, TAG_LISTS)
def test_filters_agree_with_python(rows, substring, required_tags):
    index = build_index(*map(list, zip(*rows, strict=True)))

    def list_ids(is_passing):
        return [id for id, row in enumerate(rows, 1) if is_passing(*row)]

    def has_substring(text):
        return text is not None and substring.casefold() in text.casefold()

    for where, expected in [
        ({"name": {"contains": substring}}, list_ids(lambda name, _: has_substring(name))),
        (
            {"tags": {"contains": substring}},
            list_ids(lambda _, tags: any(map(has_substring, tags))),
        ),
        ({"tags": {"all": required_tags}}, list_ids(lambda _, tags: {*required_tags} <= {*tags})),
    ]:
        assert index.ids(where=where).tolist() == expected
        hits = index.search_codes([0], len(rows), where=where, ids={0, 1, 3, 999})
        assert hits.ids[0].tolist() == [id for id in expected if id in (1, 3)]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"price": {"contains": "1"}}, "uses 'contains'"),
        ({"name": {"all": ["a"]}}, "uses 'all'"),
        ({"name": {"contains": None}}, "needs text"),
        ({"tags": {"all": ["a", 1]}}, "needs text"),
    ],
)
def test_an_operator_needs_its_kind_of_column_and_operand(where, message):
    with pytest.raises(InputError, match=message):
        build_index(["a"], [["a"]]).ids(where=where)

"""`require_equal` and `match_on`, in links, in groups, and for records that are added later."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from fusedindex import FusedIndex, InputError, Records, link

RULES = {"require_equal": ["country"], "match_on": ["tax"]}


def generate_table(synthetic, seed, count=240):
    """Return people whose countries often conflict or are empty, and who share tax numbers."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(synthetic.generate_one_table(count, seed)[0])
    table = pd.concat([table, table.sample(count // 2, replace=True, random_state=seed)])
    table = table.sample(frac=1, random_state=seed, ignore_index=True)
    tax_numbers = [f"T{number}x" for number in rng.integers(count // 3, size=len(table))]
    return table.assign(
        id=[f"r{row}" for row in table.index],
        country=rng.choice(["SE", "NO", ""], len(table)),
        tax=np.where(rng.random(len(table)) < 0.2, tax_numbers, ""),
    )


def assert_rules_hold(rows):
    """Check the rows of `assign_groups` against the definitions of both rules."""
    countries = rows.groupby("group")["country"].agg(lambda values: set(values) - {"", None})
    assert countries.map(len).max() == 1
    for _, sharing in rows[rows["tax"].fillna("") != ""].groupby("tax"):
        for first, second in combinations(set(sharing["group"]), 2):
            assert len(countries[first] | countries[second]) > 1


def get_rows(links):
    return links.assign_groups().to_pandas().fillna({"country": "", "tax": ""})


@pytest.mark.parametrize("seed", range(3))
def test_rules_ids_and_weights_hold_over_several_batches(synthetic, tmp_path, seed):
    table = generate_table(synthetic, seed)
    links = link(table[:250], **RULES)
    links.index.save(tmp_path / "index")
    assert_rules_hold(rows := get_rows(links))
    for start, stop in [(250, 265), (265, 340), (340, 360)]:
        with FusedIndex.edit(tmp_path / "index") as index:
            links = link(table[start:stop], index=index)
        earlier, rows = rows, get_rows(links)
        assert rows["id"].tolist() == table["id"][:stop].tolist()
        assert_rules_hold(rows)
        expected = earlier["group"].replace(dict(links.merged_groups))
        assert rows["group"][:start].tolist() == expected.tolist()
        assert FusedIndex.load(tmp_path / "index").duplicates() == links.groups

    pairs = [(first, second) for first, second, *_ in links.groups if len(_) == 0]
    probabilities = dict(zip(links.right, links.probabilities, strict=True))
    new_pairs = [pair for pair in pairs if int(pair[1][1:]) >= 340]
    assert new_pairs
    for pair in new_pairs:
        log_odds = sum(links.explain_pair(*pair)["weight"].to_pylist())
        assert expit(log_odds) == pytest.approx(probabilities[pair[1]], abs=1e-3)


@pytest.mark.parametrize("one_to_one", [False, True])
def test_links_between_two_tables_obey_the_rules(synthetic, one_to_one):
    table = generate_table(synthetic, 5)
    left, right = table[:180], table[180:].rename(columns={"country": "Country"})
    links = link(left, right, one_to_one=one_to_one, **RULES)
    groups = links.assign_groups()["group"].to_pylist()
    assert table[table["country"] != ""].groupby(pd.Series(groups))["country"].nunique().max() == 1
    linked = set(zip(links.left, links.right, strict=True))
    sharing = left[left["tax"] != ""].merge(right, on="tax")
    is_sole_pair = ~sharing.duplicated("tax", keep=False)
    sharing = sharing[is_sole_pair & (sharing["country"] == sharing["Country"])]
    sharing = sharing[sharing["country"] != ""]
    assert len(sharing) and set(zip(sharing["id_x"], sharing["id_y"], strict=True)) <= linked


def test_an_index_keeps_the_rules_for_added_records_and_through_retraining(synthetic):
    table = generate_table(synthetic, 7)
    index = link(table[:250], **RULES).index
    index.add(Records(table[250:]))
    for _ in range(2):
        group_by_id = {id: group[0] for group in index.duplicates() for id in group}
        assert_rules_hold(table.assign(group=table["id"].replace(group_by_id)))
        index.retrain()
    countries = dict(zip(table["id"], table["country"], strict=True))
    pairs = [*index.questions(50), *((a, b) for a, b, _ in index.duplicate_pairs())]
    assert all({countries[a], countries[b]} != {"SE", "NO"} for a, b in pairs)


def test_records_of_other_countries_do_not_displace_a_candidate(synthetic):
    table = pd.DataFrame(synthetic.generate_people(300, np.random.default_rng(0)))
    copies = table.loc[[0] * 40].assign(country=[f"country {chr(65 + i)}{i}" for i in range(40)])
    right = pd.concat([table[1:].assign(country="SE"), copies], ignore_index=True)
    left = pd.concat([table[1:50].assign(country="SE"), copies], ignore_index=True)
    links = link(left, right, require_equal="country", metadata_columns="country")
    assert links.right[49:].tolist() == list(range(299, 339))


@pytest.mark.parametrize(
    ("values", "is_equal", "is_different"),
    [
        (("DE 123-456", "de123456"), True, False),
        (("Åland", "ALAND "), True, False),
        (("A.Lee@example.com", "a.lee@example.com"), True, False),
        (("a.lee@example.com", "alee@example.com"), False, True),
        (("A+", "A-"), False, True),
        (("$", "€"), False, True),
        (("NA", "ZA"), False, True),
        (("N/A", "ZA"), False, False),
        (("unknown", "Unknown"), False, False),
        (("-", "ZA"), False, False),
        (("000-00-0000", "000-00-0000"), False, False),
    ],
)
def test_values_are_compared_as_normalized_text(values, is_equal, is_different):
    table = {"name": ["Ada Byron", "Alan Turing"], "code": values}
    assert link(table, match_on="code", min_probability=1).groups == [[0, 1]] * is_equal
    decision = link(table, require_equal="code").explain_pair(0, 1).to_pylist()[-1]
    assert (decision["column"] == "require_equal") == is_different


def test_a_label_overrides_match_on_and_is_explained():
    table = {"name": ["Ada Byron", "Alan Turing", "Mary Keller"], "tax": ["a17", "a17", "a17"]}
    links = link(table, match_on="tax", pairs=[(0, 1, False)])
    [group] = links.groups
    assert len(group) == 2 and 2 in group
    last_rows = [links.explain_pair(*pair).to_pylist()[-1] for pair in [(0, 1), group]]
    expected = [("pair label", -np.inf), ("match_on", np.inf)]
    assert [(row["column"], row["weight"]) for row in last_rows] == expected


def test_labels_of_exact_copies_hold_where_a_rule_separates_their_matches():
    table = {"name": ["Ada Byron"] * 4, "country": ["SE", "", "", "NO"]}
    assert link(table, require_equal="country", pairs=[(0, 1), (2, 3)]).groups == [[0, 1], [2, 3]]


def test_no_answers_can_contradict_a_rule(synthetic):
    table = generate_table(synthetic, 3)
    links = link(table, ask=lambda *_: True, budget=60, **RULES)
    assert len(links.pairs) == 60
    assert_rules_hold(get_rows(link(table, pairs=links.pairs, **RULES)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"require_equal": ["land"]}, "require_equal names 'land', but .* 'name', 'country'"),
        ({"match_on": "country", "ignore_columns": "country"}, "match_on names 'country'"),
        (
            {"require_equal": "Country", "pairs": [("a", "b"), ("b", "c")]},
            "records 'a' and 'c', but require_equal names 'Country'",
        ),
    ],
)
def test_an_invalid_rule_is_named_with_its_cause(options, message):
    table = {"id": [*"abc"], "name": ["Ada", "Alan", "Mary"], "country": ["SE", "", "NO"]}
    with pytest.raises(InputError, match=message):
        link(table, **options)


def test_a_column_of_a_rule_is_never_taken_for_the_ids():
    first = {"tax_id": ["t1", "t2"], "name": ["Ada Byron", "Alan Turing"]}
    index = link(first, match_on="tax_id").index
    assert link({"tax_id": ["t2"], "name": ["Mary Keller"]}, index=index).groups == [[1, 2]]


def test_ambiguous_dates_take_the_order_of_the_other_tables_and_of_the_index():
    first = {"id": ["a1", "a2"], "name": ["Ada", "Chen"], "born": ["03/04/1990", "12/25/1980"]}
    second = {"id": ["b"], "name": ["Hedy"], "born": ["03/04/1990"]}
    third = {"id": ["c"], "name": ["Mary"], "born": ["04/03/1990"]}
    assert link(first, second, third, match_on="born").groups == [["a1", "b"]]
    index = link(first, match_on="born").index
    assert link(second, third, index=index).groups == [["a1", "b"]]
    assert index.info()["columns"]["born"] == "date"


def test_match_on_never_applies_to_a_column_of_another_name():
    left = {"name": ["Ada", "Boris"], "tax": ["101", "205"]}
    right = {"name": ["Chen", "Dora"], "house": ["101", "205"]}
    with pytest.warns(UserWarning, match="table 2 has no column 'tax', so match_on"):
        assert not len(link(left, right, match_on="tax", min_probability=1))


def test_stored_values_cannot_change_beneath_a_rule():
    tables = [{"id": [*ids], "name": [*ids], "tax": ["t1"] * len(ids)} for ids in ("ab", "c", "d")]
    index = link(*tables, match_on="tax", metadata_columns="tax", one_to_one=True).index
    for column in ("tax", "source"):
        with pytest.raises(InputError, match="upsert the whole records"):
            index.set_metadata(["a"], {column: ["other"]})
    index.upsert(Records({"id": ["b", "e"], "name": ["Boris", "Eva"], "tax": ["t1", "t2"]}))
    assert index.metadata(["b", "e"])["source"] == ["table1", None]
    assert not any({"a", "b"} <= set(group) for group in index.duplicates())

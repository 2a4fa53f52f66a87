from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedindex import InputError, LimitError, Records, link
from fusedindex.records import active_learner, blocking, code_search


def get_linked_pairs(links):
    if links.groups is not None:
        return {pair for group in links.groups for pair in combinations(sorted(group), 2)}
    return set(zip(links.left.tolist(), links.right.tolist(), strict=True))


def compute_f1(links, matches):
    return (
        2 * len(get_linked_pairs(links) & matches) / (len(get_linked_pairs(links)) + len(matches))
    )


def get_matching_pairs(entities):
    return {(a, b) for a, b in combinations(range(len(entities)), 2) if entities[a] == entities[b]}


def select_rows(table, rows):
    return {name: column[rows] for name, column in table.items()}


def test_two_tables_need_no_labels(two_tables, two_table_links):
    left, right, matches = two_tables
    links = two_table_links
    assert compute_f1(links, matches) > 0.98
    assert links.precision == pytest.approx(
        len(get_linked_pairs(links) & matches) / len(links), abs=0.05
    )
    assert links.to_arrow().column_names == ["left", "right", "probability"]
    assert sum(links.columns.values()) == pytest.approx(1, abs=0.03)
    frame_links = link(pd.DataFrame(left), pl.from_pandas(pd.DataFrame(right)), threads=1)
    assert get_linked_pairs(frame_links) == get_linked_pairs(links)


def test_one_table_gives_groups_named_by_their_oldest(one_table):
    table, entities = one_table
    links = link(table)
    assert compute_f1(links, get_matching_pairs(entities)) > 0.95
    assert all(group == sorted(group) for group in links.groups)
    columns = links.to_arrow().to_pydict()
    assert list(zip(columns["group"], columns["id"], strict=True)) == [
        (group[0], id) for group in links.groups for id in group
    ]
    correct_count = len(get_linked_pairs(links) & get_matching_pairs(entities))
    assert links.precision == pytest.approx(correct_count / len(get_linked_pairs(links)), abs=0.05)
    assert links.recall == pytest.approx(
        correct_count / len(get_matching_pairs(entities)), abs=0.05
    )
    assert links.index.duplicates() == links.groups


def test_distinct_records_stay_apart(synthetic):
    table = synthetic.generate_people(600, np.random.default_rng(1))
    assert len(link(table)) == 0
    assert len(link(select_rows(table, slice(300)), select_rows(table, slice(300, None)))) == 0


def test_variants_and_nearly_blank_records_are_not_duplicates(synthetic):
    rng = np.random.default_rng(2)
    table = synthetic.generate_people(400, rng)
    for name in ("last", "street", "born"):
        table[name][:40] = None
    table["first"][:40], table["town"][:40] = "Unknown", rng.choice(table["town"][-3:], 40)
    table["town"][40:120] = rng.choice(table["town"][-3:], 80)
    for name in ("last", "street", "town"):  # households
        table[name][200:230] = table[name][230:260]
    assert len(link(table)) <= 3


def test_many_records_may_match_one(synthetic):
    rng = np.random.default_rng(3)
    catalogue, ordered = synthetic.generate_people(60, rng), rng.integers(60, size=300)
    links = link(synthetic.add_typos(catalogue, ordered, rng), catalogue)
    assert compute_f1(links, set(enumerate(ordered.tolist()))) > 0.97


def test_columns_may_differ_in_name_order_and_number(two_tables):
    left, right, matches = two_tables
    right = pd.DataFrame(right).fillna("")
    other = {
        "DOB": right.born,
        "who": right["last"] + ", " + right["first"],
        "STREET": right.street,
    }
    links = link(left, other)
    assert compute_f1(links, matches) > 0.97
    assert "DOB / born" in links.columns


@pytest.mark.parametrize("start", [0x430, 0x5D0, 0x915, 0x4E00, 0xAC00], ids=hex)
def test_any_script(two_tables, start):
    def transliterate_table(table):
        letters = {code: start + code - 97 for code in range(97, 123)} | {32: None}
        names = ("first", "last", "town")
        return {n: [cell and cell.lower().translate(letters) for cell in table[n]] for n in names}

    left, right, matches = two_tables
    assert compute_f1(link(transliterate_table(left), transliterate_table(right)), matches) > 0.9


@pytest.mark.parametrize("value", [0.0, 1.5])
@pytest.mark.parametrize("table_count", [1, 2])
def test_a_constant_vector_column_is_stored_but_not_compared(two_tables, table_count, value):
    tables = two_tables[:table_count]
    vectors = np.full((300, 8), value)
    links = link(*({**Records(table), "face": vectors} for table in tables))
    expected = link(*tables)
    assert links.left.tolist() == expected.left.tolist()
    assert links.right.tolist() == expected.right.tolist()
    assert links.index.features()["face"] == pytest.approx(vectors)
    assert len(links.index.retrain()) == 300


def test_vector_features_are_compared_beside_the_text(two_tables):
    left, right, matches = two_tables
    rng = np.random.default_rng(0)
    left_vectors, right_vectors = rng.normal(size=(2, 300, 32))
    for a, b in matches:
        right_vectors[b] = left_vectors[a] + rng.normal(0, 0.5, 32)
    name_tables = [{"first": table["first"]} for table in (left, right)]
    links = link(
        {**Records(name_tables[0]), "face": left_vectors},
        name_tables[1] | {"face": right_vectors.tolist()},
    )
    assert compute_f1(links, matches) > 0.9 > compute_f1(link(*name_tables), matches)
    a, b = min(matches)
    assert (
        links.index.search(
            {**Records(select_rows(name_tables[0], [a])), "face": left_vectors[[a]]}
        ).ids[0, 0]
        == b
    )
    with pytest.raises(InputError, match="both tables need the feature 'face'"):
        link({**Records(left), "face": left_vectors}, right)


def test_answers_override_the_prior(synthetic):
    """Here a match is the same household, so first names and birthdays do not count."""
    rng = np.random.default_rng(4)
    table, households = synthetic.generate_people(300, rng), np.r_[np.arange(250), np.arange(50)]
    table |= {name: table[name][households] for name in ("last", "town")}
    asked = []

    def label_pair(a, b):
        asked.append((a["#"], b["#"]))
        return bool(households[a["#"]] == households[b["#"]]) if len(asked) != 3 else None

    links = link(table, ask=label_pair, budget=50)
    assert compute_f1(links, get_matching_pairs(households)) > 0.95
    assert links.precision == pytest.approx(
        len(get_linked_pairs(links) & get_matching_pairs(households)) / len(links), abs=0.1
    )
    assert len(set(asked)) == len(asked) == 50
    assert [pair[:2] for pair in links.pairs] == asked and links.pairs[2][2] is None
    link(table, pairs=links.pairs, ask=label_pair, budget=10)
    assert len(set(asked)) == 60


def test_one_wrong_label_among_few_has_little_effect(two_tables):
    left, right, matches = two_tables
    first, second = sorted(matches)[:2]
    assert compute_f1(link(left, right, pairs=[(*first, True), (*second, False)]), matches) > 0.97


def test_matches_without_hard_negatives_do_not_lower_the_threshold(two_tables):
    left, right, matches = two_tables
    easy_negatives = [
        (a, b, 0) for a, b in zip(range(50), range(50, 100), strict=True) if (a, b) not in matches
    ]
    assert (
        compute_f1(
            link(left, right, pairs=[(*pair, 1) for pair in sorted(matches)[:50]] + easy_negatives),
            matches,
        )
        > 0.97
    )


@settings(max_examples=12)
@given(st.integers(0, 2**32 - 1), st.booleans(), st.booleans(), st.sampled_from([0, 0.5, 1]))
def test_labels_are_never_contradicted(
    synthetic, seed, has_two_tables, one_to_one, min_probability
):
    rng = np.random.default_rng(seed)
    people = synthetic.generate_people(8, rng)
    tables = [
        synthetic.add_typos(people, rng.integers(8, size=24), rng)
        for _ in range(1 + has_two_tables)
    ]
    row_pairs = rng.permutation(24).reshape(-1, 2).tolist()
    pairs = [(*sorted(pair), bool(rng.integers(2))) for pair in row_pairs[:6]]
    entities = rng.integers(4, size=24)

    def label_pair(a, b):
        return bool(entities[a["#"]] == entities[b["#"]])

    options = {"one_to_one": one_to_one, "min_probability": min_probability}
    links = link(*tables, pairs=pairs, ask=label_pair, budget=12, **options)
    assert set(pairs) <= set(links.pairs)
    assert [(a, b) in get_linked_pairs(links) for a, b, _ in links.pairs] == [
        p[2] for p in links.pairs
    ]
    if one_to_one:
        assert np.bincount(np.r_[links.left, links.right + 24 * has_two_tables, 99]).max() == 1


def test_a_large_table_is_sampled_and_bucketed(synthetic, monkeypatch):
    monkeypatch.setattr(code_search, "MIN_BUCKETED_CODES", 500)
    monkeypatch.setattr(active_learner, "_MAX_TRAINING_PAIRS", 20_000)
    left, right, matches = synthetic.generate_two_tables(2000)
    stages = set()
    links = link(left, right, progress=lambda stage, *_: stages.add(stage))
    assert compute_f1(links, set(map(tuple, matches.tolist()))) > 0.98
    assert stages == {"encoding", "searching", "scoring"}


def test_a_group_may_be_larger_than_the_candidates(synthetic, monkeypatch):
    monkeypatch.setattr(blocking, "MAX_CANDIDATES", 5)
    rng = np.random.default_rng(5)
    entities = np.r_[np.arange(10).repeat(20), np.arange(10, 1500)]
    table = synthetic.add_typos(synthetic.generate_people(1500, rng), entities, rng)
    assert compute_f1(link(table), get_matching_pairs(entities)) > 0.9


def test_ten_thousand_identical_records():
    link_tables = partial(link, n_bits=64)  # encoding the default 1,024 bits would dominate
    table = {"name": ["Ada Lovelace"] * 10_000}
    assert link_tables(table).groups == [list(range(10_000))]
    assert len(link_tables(table, {"name": ["Ada Lovelace", "Mary Somerville"]})) == 10_000
    assert len(link_tables(table, table, one_to_one=True)) == 10_000
    with pytest.raises(LimitError, match="10,000 records are exact copies"):
        link_tables(table, table)


def test_very_small_tables():
    names = ["Sony PS-LX350H turntable", "Bose Acoustimass 5 speaker", "SONY PSLX350H Turntable"]
    assert link({"name": names[:1]}).groups == []
    assert link({"name": names[:1]}).to_arrow().num_rows == 0
    assert link({"name": [*names, None, None]}).groups == [[0, 2]]
    assert get_linked_pairs(link({"name": names[:1]}, {"title": names[2:]})) == {(0, 0)}
    assert (
        get_linked_pairs(link({"name": names[:1]}, {"name": names[1:2]}, ask=lambda a, b: False))
        == set()
    )


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"id": [], "name": []}, {}, "no r|empty"),
        ({"id": [1, 2]}, {}, "no column of text"),
        ({"id": [1, 1], "name": ["a", "b"]}, {}, "id"),
        (None, {"pairs": [("a", "z", 1)]}, "'z', which is no id"),
        (None, {"pairs": [("a", "a", 0)]}, "does not match itself"),
        (None, {"pairs": [("a", "b", 0), ("b", "a", 1)]}, "both as a match and"),
        (None, {"pairs": [("a", "b"), ("a", "c")], "one_to_one": True}, "'a' has 2 labelled"),
        (None, {"min_probability": 50}, "from 0 to 1"),
        (None, {"ask": lambda a, b: "n"}, "must return True, False or None"),
        ({"name": ["a" * 2_000_000]}, {}, "limit"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(table, options, message):
    with pytest.raises(InputError, match=message):
        link(table or {"id": ["a", "b", "c"], "name": ["pear", "plum", "peach"]}, **options)


def test_a_pairs_file_may_have_its_columns_in_any_order(tmp_path):
    tables = {"id": [0, 1], "name": ["pear", "plum"]}, {"id": [0, 1], "name": ["fig", "lime"]}
    (path := tmp_path / "pairs.csv").write_text("Label;right_id;left_id\nyes;0;1\nunsure;1;0\n")
    assert link(*tables, pairs=path).pairs == [(0, 1, None), (1, 0, True)]
    path.write_text("left,right,match\n0,7,1\n")
    with pytest.raises(InputError, match=r"line 2.*right table has no such id"):
        link(*tables, pairs=path)


@pytest.mark.parametrize(("name", "min_f1"), [("abt-buy-whole", 0.96), ("cora", 0.85)])
def test_real_tables(data_directory, name, min_f1):
    directory = data_directory / "records" / name
    matches = set(map(tuple, pd.read_csv(directory / "matches.csv").to_numpy().tolist()))
    links = link(*sorted(directory.glob("*t.csv")))
    assert (
        compute_f1(links, matches if links.groups is None else {tuple(sorted(p)) for p in matches})
        > min_f1
    )


def test_bookkeeping_columns_hide_no_duplicate(one_table):
    table, entities = one_table
    rng = np.random.default_rng(0)
    times = np.datetime64("2020-01-01") + rng.integers(10**8, size=300).astype("m8[s]")
    bookkeeping = {
        "no": np.arange(300) + 7,
        "CreatedAt": times,
        "ref": [rng.bytes(16).hex() for _ in times],
    }
    links = link({"id": np.arange(300), **bookkeeping, **table})
    assert (
        compute_f1(links, get_matching_pairs(entities)) > 0.95
        and links.columns.keys() == table.keys()
    )
    assert "no" in link(Records({**bookkeeping, **table}, keep_columns=["no"])).columns


def test_two_tables_link_despite_columns_that_never_agree(two_tables):
    rng = np.random.default_rng(0)
    left, right, matches = two_tables
    noise = [
        {name: rng.integers(10**9, size=300) for name in ("batch", "clerk", "seen")} for _ in "lr"
    ]
    assert compute_f1(link(left | noise[0], right | noise[1]), matches) > 0.95

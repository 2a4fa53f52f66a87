"""Three or more tables, or one with a column of sources."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest

from fusedindex import FusedIndex, InputError, link

NAMES = ["crm", "shop", "billing"]


@pytest.fixture(scope="module")
def sources(synthetic):
    """Three tables with ids from 0, in which `person` is the truth."""
    rng = np.random.default_rng(0)
    people, tables = synthetic.generate_people(200, rng), []
    for _ in NAMES:
        rows = rng.permutation(200)[:130]
        table = pd.DataFrame(synthetic.add_typos(people, rows, rng))
        tables.append(table.assign(id=np.arange(130) * 3, person=rows))
    return tables


@pytest.fixture(scope="module")
def paths(sources, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sources")
    paths = [directory / name for name in ("crm.csv", "shop.csv", "billing.parquet")]
    sources[0].to_csv(paths[0], index=False)
    sources[1].rename(columns={"last": "surname", "town": "Town"}).to_csv(paths[1], index=False)
    sources[2].iloc[:, ::-1].to_parquet(paths[2])
    return paths


def compute_f1(rows):
    def list_pairs(column):
        groups = rows.groupby(rows[column].astype(str)).indices.values()
        return {pair for group in groups for pair in combinations(group, 2)}

    actual, expected = list_pairs("group"), list_pairs("person")
    return 2 * len(actual & expected) / (len(actual) + len(expected))


@pytest.mark.parametrize("one_to_one", [False, True])
def test_three_files_are_grouped_under_qualified_ids(paths, one_to_one):
    links = link(*paths, ignore_columns="person", one_to_one=one_to_one)
    rows = links.assign_groups().to_pandas()
    assert list(rows)[-3:] == ["group", "probability", "source"] and "Town" not in rows
    assert rows["source"].tolist() == np.repeat(NAMES, 130).tolist()
    assert compute_f1(rows) > 0.98
    assert rows["group"][0] == "crm:0" and links.index.duplicates() == links.groups
    assert links.index.metadata(["billing:3"])["source"] == ["billing"]
    assert links.merge_groups()["record_count"].to_numpy().sum() == 390
    group = next(group for group in links.groups if group[1].startswith("shop"))
    explanation = links.explain_pair(*group[:2])
    assert "last / surname" in explanation["column"].to_pylist()
    assert sum(explanation["weight"].to_pylist()) > 0


def test_a_column_of_sources_gives_the_groups_of_separate_tables(sources):
    options = {"ignore_columns": "person", "one_to_one": True}
    expected = link(*sources, **options).groups
    names = np.repeat(["table1", "table2", "table3"], 130)
    links = link(pd.concat(sources).assign(origin=names), source_column="Origin", **options)
    assert links.groups == expected
    assert links.assign_groups()["source"].to_pylist() == names.tolist()
    assert "origin" not in links.columns


def test_one_to_one_gives_each_copy_within_a_source_its_own_group(sources):
    tables = [pd.concat([table, table[:20]]).drop(columns="id") for table in sources]
    rows = link(*tables, ignore_columns="person", one_to_one=True).assign_groups().to_pandas()
    assert not rows.duplicated(["group", "source"]).any()
    assert (rows.groupby("group")["person"].nunique() > 1).sum() <= 1
    assert rows["group"].nunique() < 0.6 * len(rows)


def test_a_column_that_one_source_fills_differently_counts_less_with_it(sources):
    third = sources[2].assign(born=sources[2]["born"].to_numpy()[::-1])
    links = link(*sources[:2], third, ignore_columns="person", one_to_one=True)
    assert compute_f1(links.assign_groups().to_pandas()) > 0.97

    def get_weight(left_id, right_id):
        rows = links.explain_pair(left_id, right_id).to_pylist()
        return next(row["weight"] for row in rows if row["column"] == "born")

    assert get_weight("table1:0", "table3:3") > get_weight("table1:0", "table2:3") + 1


def test_a_later_file_is_a_new_source_under_the_same_rule(paths, sources, tmp_path):
    link(*paths, ignore_columns="person", one_to_one=True).index.save(tmp_path / "index")
    pd.concat([sources[0][:10]] * 2).assign(id=range(20)).to_csv(tmp_path / "web.csv", index=False)
    links = link(tmp_path / "web.csv", index=FusedIndex.load(tmp_path / "index"))
    rows = links.assign_groups().to_pandas()
    assert list(rows)[-3:] == ["group", "probability", "source"] and rows["id"][1] == "3"
    assert not rows.duplicated(["group", "source"]).any()
    assert rows["group"][-20:].str.startswith("crm:").sum() == 10


def test_rows_without_ids_are_numbered_on_within_their_source(sources, tmp_path):
    tables = [table.drop(columns=["id", "person"])[:5] for table in sources]
    index = link(*tables).index
    tables[0][:2].to_csv(tmp_path / "week.csv", index=False)
    for _ in range(2):
        link(tmp_path / "week.csv", index=index)
    assert index.ids()[-5:].tolist() == ["table3:4", "week:0", "week:1", "week:2", "week:3"]
    shared_source = [table.assign(origin="crm") for table in tables]
    assert link(*shared_source, source_column="origin").index.ids().tolist() == list(range(15))


def test_batches_may_bring_more_sources_than_are_modelled(sources):
    index = link(*sources, ignore_columns="person", one_to_one=True).index
    links = link(*[sources[0][:2]] * 20, index=index)
    assert [sum(id.endswith(":0") for id in links.groups[0]) > 20, len(index)] == [True, 430]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source_column": "origin"}, "source_column names 'origin'"),
        (
            {"one_to_one": True, "pairs": [("table1:0", "table2:0"), ("table2:0", "table1:3")]},
            "'table1:0' and 'table1:3', but one_to_one",
        ),
    ],
)
def test_invalid_sources_are_refused(sources, options, message):
    with pytest.raises(InputError, match=message):
        link(*sources, **options)

"""Ignored columns never reach an index, and metadata columns are stored but not compared."""

import numpy as np
import pandas as pd
import pytest

from fusedindex import FusedIndex, InputError, Records, link, read_features

NAMES = ["Sony turntable", "Bose speakers", "Canon camera"]


def build_table(prefix):
    """Every value of a column that the tests ignore contains "secret", or is a vector."""
    return pd.DataFrame(
        {
            "id": [f"secret-{prefix}{row}" for row in range(3)],
            "sku": [f"{prefix}{row}" for row in range(3)],
            "name": NAMES,
            "shelf": ["north", "south", "east"],
            "owner": [{"phone": f"secret {row}"} for row in range(3)],
            "face": [[0.5, 1.5]] * 3,
        }
    )


@pytest.fixture
def index():
    roles = {"ignore_columns": ["id", "owner", "face"], "metadata_columns": "shelf"}
    return link(build_table("a"), **roles).index


def test_ignored_columns_stay_out_of_every_later_addition(index, tmp_path):
    index.save(tmp_path / "index")
    index = FusedIndex.load(tmp_path / "index")
    index.add(Records(build_table("b")))
    index.upsert(records := Records(build_table("c")), records.ids, records.metadata)
    index.add(Records(build_table("d"), like=index))
    items = read_features([], described=Records(build_table("e")), like=index)
    index.add(items, items.ids, items.metadata)
    index.retrain()
    index.add(
        Records(build_table("f").rename(columns=str.upper).assign(OWNER=[{"fax": "secret"}] * 3))
    )
    index.save()
    assert index.ids().tolist() == [f"{prefix}{row}" for prefix in "abcdef" for row in range(3)]
    assert list(index.metadata()) == ["name", "shelf"]
    assert not any(b"secret" in path.read_bytes() for path in (tmp_path / "index").iterdir())


def test_a_metadata_column_is_stored_but_not_compared(index):
    index.add(Records({"sku": ["new"], "name": NAMES[:1], "shelf": ["west"]}))
    assert index.metadata(["a0", "new"])["shelf"] == ["north", "west"]
    assert np.array_equal(index.codes(["new"]), index.codes(["a0"]))


@pytest.mark.parametrize("is_like", [False, True])
def test_a_metadata_column_never_gives_the_ids(is_like):
    table = {"name": NAMES, "order_id": [7, 8, 9]}
    index = link(table, metadata_columns="order_id").index
    index.add(Records(table, like=index if is_like else None))
    assert index.ids().tolist() == list(range(6))
    assert index.metadata()["order_id"] == [7, 8, 9] * 2


def test_a_column_of_only_one_linked_table_can_be_ignored():
    left, asked_records = {"name": NAMES, "phone": ["1", "2", "3"]}, []
    links = link(
        left, {"name": NAMES}, ignore_columns="phone", ask=lambda *pair: asked_records.extend(pair)
    )
    links.index.add(Records(left))
    assert list(links.index.metadata()) == ["name"]
    assert {name for record in asked_records for name in record} == {"#", "name"}


def test_contradictory_or_unknown_roles_are_rejected(index):
    table = build_table("b")
    for options, message in [
        ({"ignore_columns": "shelf", "metadata_columns": "SHELF"}, "is ignored"),
        ({"ignore_columns": 1, "id_column": "sku"}, "cannot be ignored"),
        ({"metadata_columns": "owner", "like": index}, "is ignored"),
        ({"metadata_columns": "shelve"}, "no column 'shelve'"),
    ]:
        with pytest.raises(InputError, match=message):
            Records(table, **options)
    with pytest.raises(InputError, match="give them to Records"):
        link(Records(table), ignore_columns="owner")


def test_explicit_metadata_loses_the_ignored_columns():
    table = pd.DataFrame({"vector": np.eye(9).tolist(), "brand": "acme", "private": "secret"})
    index = FusedIndex(8, "lsh").train(read_features(table, ignore_columns="private"))
    index.add(table, metadata=table[["brand", "private"]])
    index.add_codes(index.codes(), metadata={"private": "secret"})
    assert list(index.metadata()) == ["brand"]


def test_set_metadata_changes_only_columns_that_are_not_compared(index):
    index.add(Records({"sku": ["new"], "name": ["Nikon lens"], "colour": ["black"]}))
    for status in ("sold", "returned"):
        index.set_metadata(["a0", "new"], {"shelf": "west", "status": status})
    for column, message in [("NAME", "upsert"), ("colour", "upsert"), ("owner.fax", "ignores")]:
        with pytest.raises(InputError, match=message):
            index.set_metadata(["new"], {column: "other"})
    assert index.metadata(["new"]) == {
        "name": ["Nikon lens"],
        "shelf": ["west"],
        "colour": ["black"],
        "status": ["returned"],
    }

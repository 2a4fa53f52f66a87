"""Indexes of format version 3 load completely. The directory `version-3` must never change.

`write_fixtures` created it: an index of vectors with kept features, labels and labelled queries,
and an index of records from three sources, with groups, rules and postings.
"""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy import sparse

from fusedindex import FusedIndex, InputError, Records, link

FIXTURE_DIRECTORY = Path(__file__).with_name("version-3")
CLASS_COUNT = 8
ROWS = np.arange(160)
LIVE_ROWS = np.setdiff1d(ROWS, [2, 3])
CLICKED_ROW = 20

SYLLABLES = ["ka", "ro", "mi", "ta", "len", "bor", "sha", "vin", "del", "mar", "so"]
ENTITIES_BY_SOURCE = {"crm": range(40), "shop": range(30, 50), "billing": range(45, 60)}
LABELLED_PAIRS = [("crm0", "shop40", False), ("crm30", "shop30", True), ("crm1", "shop41", None)]
# `require_equal` separates the records of entity 31.
EXPECTED_GROUPS = [
    ["crm2", "billing58"],  # by `match_on`
    *([f"crm{entity}", f"shop{entity}"] for entity in [30, *range(32, 40)]),
    *([f"shop{entity}", f"billing{entity}"] for entity in range(45, 50)),
]


def make_vectors(rows):
    """The class of an item is its row modulo `CLASS_COUNT`."""
    frequencies = np.sqrt([2, 3, 5, 7, 11, 13, 17, 19])
    centres = np.sin(np.outer(rows % CLASS_COUNT + 1, frequencies))
    shape = centres + 0.2 * np.cos(np.outer(rows, frequencies * 7))
    return {"shape": shape, "words": sparse.csr_array(np.eye(20)[rows % 20])}


def make_word(number):
    return "".join(SYLLABLES[number // 11**digit % 11] for digit in range(3))


def make_record(source, entity):
    tax_id = {("crm", 2): "T-77", ("billing", 58): "t77"}.get((source, entity))
    return {
        "id": f"{source}{entity}",
        "name": f"{make_word(37 * entity)} {make_word(53 * entity + 5)}".title(),
        "street": f"{7 * entity + 1} {make_word(29 * entity + 3)} Road",
        "phone": f"555-{1000 + 131 * entity}",
        "country": "MX" if (source, entity) == ("shop", 31) else "ES",
        "tax": tax_id,
        "system": source,
    }


def make_records():
    return [
        make_record(source, entity)
        for source, entities in ENTITIES_BY_SOURCE.items()
        for entity in entities
    ]


def write_fixtures():
    index = FusedIndex(32, keep_features=True).train(make_vectors(ROWS), labels=ROWS % CLASS_COUNT)
    index.add(make_vectors(ROWS), metadata={"price": ROWS / 2})
    index.retrain(queries=make_vectors(np.array([500])), query_pairs=[(0, CLICKED_ROW)])
    index.save(FIXTURE_DIRECTORY / "vectors.fidx")
    index.remove([2, 3])
    index.save()
    links = link(
        make_records(),
        pairs=LABELLED_PAIRS,
        source_column="system",
        one_to_one=True,
        require_equal=["country"],
        match_on=["tax"],
        n_bits=64,
    )
    links.index.save(FIXTURE_DIRECTORY / "records.fidx")


@pytest.mark.parametrize("name", ["vectors", "records"])
def test_each_fixture_has_version_3(name):
    manifest = json.loads((FIXTURE_DIRECTORY / f"{name}.fidx" / "manifest.json").read_bytes())
    assert manifest["version"] == 3


def test_the_vector_index_loads():
    index = FusedIndex.load(FIXTURE_DIRECTORY / "vectors.fidx")
    vectors = make_vectors(LIVE_ROWS)
    assert index.metadata() == {"price": (LIVE_ROWS / 2).tolist()}
    assert np.array_equal(index.encode(vectors), index.codes())
    assert index.features()["shape"] == pytest.approx(vectors["shape"], abs=1e-3)
    assert (index.features()["words"] != vectors["words"]).nnz == 0
    hits = index.neighbors(LIVE_ROWS, 5)
    assert (hits.ids % CLASS_COUNT == LIVE_ROWS[:, None] % CLASS_COUNT).all()
    assert (hits.probabilities > 0.5).all()
    assert index.search(make_vectors(np.array([500])), k=1).ids.tolist() == [[CLICKED_ROW]]


def test_the_record_index_loads():
    index = FusedIndex.load(FIXTURE_DIRECTORY / "records.fidx")
    records = Records(make_records(), like=index)
    assert index.ids().tolist() == records.ids.tolist()
    assert index.metadata()["system"] == [record["system"] for record in make_records()]
    assert np.array_equal(index.encode(records), index.codes())
    assert sorted(index.duplicates()) == sorted(EXPECTED_GROUPS)
    hits = index.search(Records([make_record("shop", 10)]), k=1)
    assert hits.ids.tolist() == [["crm10"]]
    assert hits.probabilities[0, 0] > 0.5


def test_the_stored_postings_answer_a_text_query():
    [segment_path] = (FIXTURE_DIRECTORY / "records.fidx").glob("segment-*.h5")
    with h5py.File(segment_path, locking=False) as segment:
        assert "postings.terms" in segment
    index = FusedIndex.load(FIXTURE_DIRECTORY / "records.fidx")
    hits = index.search(make_record("crm", 35)["name"], k=2)
    assert sorted(hits.ids[0]) == ["crm35", "shop35"]


def test_the_stored_groups_and_rules_apply_to_a_batch():
    index = FusedIndex.load(FIXTURE_DIRECTORY / "records.fidx")
    with pytest.raises(InputError, match="country"):
        index.set_metadata(["crm0"], {"country": ["MX"]})
    batch = [
        make_record("web", 35),
        make_record("web", 36) | {"country": "MX"},
        make_record("web", 70) | {"tax": "T 77"},
    ]
    additions = {"crm35": ["web35"], "crm2": ["web70"]}
    expected = [group + additions.get(group[0], []) for group in EXPECTED_GROUPS]
    links = link(batch, index=index)
    assert sorted(links.groups) == sorted(expected)
    assert set(links.pairs) == set(LABELLED_PAIRS)


@pytest.mark.parametrize("name", ["vectors", "records"])
def test_each_index_accepts_further_commits(name, tmp_path):
    directory = shutil.copytree(FIXTURE_DIRECTORY / f"{name}.fidx", tmp_path / "copy")
    with FusedIndex.edit(directory) as index:
        index.verify()
        ids = index.ids().tolist()
        index.remove(ids[:1])
        index.retrain().compact()
    assert FusedIndex.load(directory).ids().tolist() == ids[1:]

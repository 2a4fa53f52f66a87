"""Indexes whose records have a description of version 1 open with a new model.

The directory `tests/storage/version-2-records` must never change. `write_fixtures` created it, with
the last release that wrote format version 2.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

from fusedindex import ConflictError, CorruptIndexError, FusedIndex, Records, StateError, link
from fusedindex.encoding.serialization import ArrayReader
from fusedindex.storage.manifest import read_manifest, write_manifest

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "storage" / "version-2-records"
SYLLABLES = ["ka", "ro", "mi", "ta", "len", "bor", "sha", "vin", "del", "mar", "so"]
RECORD_COUNT = 66
LIVE_ROWS = [row for row in range(RECORD_COUNT) if row != 7]
LABELLED_PAIRS = [("p0", "p60", False), ("p1", "p61", True), ("p20", "p30", True)]


def make_word(number):
    return "".join(SYLLABLES[number // 11**digit % 11] for digit in range(3))


def make_date(row):
    """One value is no date, so the column is stored as text."""
    return "in spring" if row == 4 else f"{13 + row % 15}/{1 + row % 12:02}/{1940 + row % 60}"


def make_people(rows):
    """Rows 60 to 65 repeat rows 0 to 5, with a typing error."""
    return {
        "number": [f"p{row}" for row in rows],
        "name": [f"{make_word(row % 60 * 97)} {make_word(row % 60 * 53 + 5)}" for row in rows],
        "street": [make_word(row % 60 * 211 + 9) + "e" * (row >= 60) for row in rows],
        "born": list(map(make_date, rows)),
        "dose": [f"{row % 4}.5 mg Süßholz" if row % 3 else None for row in rows],
        "weight": [50.5 + row % 30 for row in rows],
        "note": [f"note {row % 5}" for row in rows],
        "secret": [f"secret {row % 7}" for row in rows],
    }


def make_faces(rows):
    return np.sin(np.outer(np.array(rows) % 60 + 1, np.sqrt([2, 3, 5, 7, 11, 13])))


def make_features(rows):
    records = Records(
        make_people(rows), id_column="number", metadata_columns=["note"], ignore_columns=["secret"]
    )
    return {**records, "face": make_faces(rows)}


def write_fixtures():
    index = link(make_features(range(62)), pairs=LABELLED_PAIRS, n_bits=64, seed=3).index
    index.notes["owner"] = "sales"
    index.save(FIXTURE_DIRECTORY / "people.fidx")
    index.add(make_features(range(62, RECORD_COUNT - 1)))
    index.add(make_features([RECORD_COUNT - 1]), metadata={"name": ["another name"]})
    index.remove(["p7"])
    index.set_metadata(["p3"], {"note": ["changed"]})
    index.save()

    features = make_features(range(RECORD_COUNT))
    index = FusedIndex(16).train(features, pairs=LABELLED_PAIRS)
    index.save(FIXTURE_DIRECTORY / "empty.fidx")
    index = FusedIndex(16, "lsh").train(features, pairs=LABELLED_PAIRS)
    index.add(make_features([1]))
    index.save(FIXTURE_DIRECTORY / "single.fidx")


def copy_fixture(name, tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY / f"{name}.fidx", tmp_path / name)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def get_labelled_pairs(index):
    snapshot, ids = index.working_copy.snapshot, index.ids()
    pairs = snapshot.get_labelled_pairs(snapshot.select_rows())
    return sorted((ids[first], ids[second], bool(label)) for first, second, label in pairs)


def assert_people_are_complete(index):
    people = make_people(LIVE_ROWS)
    people["note"][3] = "changed"
    assert index.ids().tolist() == people.pop("number")
    metadata = {name: [*values[:-1], None] for name, values in people.items() if name != "secret"}
    metadata["name"][-1] = "another name"
    assert index.metadata() == metadata
    assert index.features()["face"] == pytest.approx(make_faces(LIVE_ROWS), abs=1e-3)
    assert np.array_equal(index.encode(index.features()), index.codes())
    assert get_labelled_pairs(index) == LABELLED_PAIRS
    assert index.notes == {"owner": "sales"}
    info = index.info()
    assert (info["n_bits"], info["seed"], info["layout"]["described"]["version"]) == (64, 3, 2)
    groups = index.duplicates()
    assert all(group in groups for group in (["p1", "p61"], ["p20", "p30"]))
    assert not any({"p0", "p60"} <= set(group) for group in groups)
    hits = index.search(make_features(range(10, 20)), k=1)
    assert hits.ids[:, 0].tolist() == [f"p{row}" for row in range(10, 20)]
    index.verify()


def test_loading_migrates_in_memory_and_writes_nothing(tmp_path):
    directory = copy_fixture("people", tmp_path)
    files = read_files(directory)
    directory.chmod(0o555)
    index = FusedIndex.load(directory)
    assert_people_are_complete(index)
    assert not index.refresh()
    directory.chmod(0o755)
    assert read_files(directory) == files


@pytest.mark.parametrize("destination", ["people", "copy"])
def test_save_writes_the_current_version(destination, tmp_path):
    index = FusedIndex.load(copy_fixture("people", tmp_path))
    index.save(directory := tmp_path / destination)
    assert json.loads((directory / "manifest.json").read_bytes())["version"] == 3
    old_names = {path.name for path in (FIXTURE_DIRECTORY / "people.fidx").glob("[es]*.h5")}
    files = read_files(directory)
    assert old_names.isdisjoint(files)

    loaded = FusedIndex.load(directory)
    assert loaded.working_copy.commit.migrated_snapshot is None
    assert np.array_equal(loaded.codes(), index.codes())
    assert_people_are_complete(loaded)
    index.save()
    loaded.save()
    assert read_files(directory) == files


def test_the_column_roles_apply_to_new_records():
    index = FusedIndex.load(FIXTURE_DIRECTORY / "people.fidx")
    index.add({**Records(make_people([7]), like=index), "face": make_faces([7])})
    assert index.metadata(["p7"]).keys() == make_people([]).keys() - {"number", "secret"}
    assert b"note" not in index.features(["p7"])["record"].text.tobytes()


def test_records_are_normalized_again_unless_their_metadata_differs():
    index = FusedIndex.load(FIXTURE_DIRECTORY / "people.fidx")
    expected = make_features(LIVE_ROWS[:-1])["record"].text.tobytes()
    assert index.features(index.ids()[:-1])["record"].text.tobytes() == expected
    assert b" 19410214 \x1f 1.5 mg sussholz " in expected
    old_fields = index.features(["p65"])["record"].text.tobytes().decode().split("\x1f")
    assert old_fields[0].strip() == make_people([65])["name"][0]
    assert old_fields[3] == " 15 mg sußholz "


def test_the_old_linkage_models_and_vocabulary_are_not_read(monkeypatch):
    [path] = (FIXTURE_DIRECTORY / "people.fidx").glob("encoder-*")
    with h5py.File(path) as datasets:
        scorer = json.loads(datasets["header"][()].tobytes())["scorer"]
    text = scorer["packings"]["record"]
    unused_names = {text["telling"], text["costs"], *text["vocabulary"].values()}
    unused_names.update(*(model.values() for model in scorer["rivalries"]))

    read_array, read_names = ArrayReader.read_array, set()

    def record_read(reader, name, *shape):
        read_names.add(name)
        return read_array(reader, name, *shape)

    monkeypatch.setattr(ArrayReader, "read_array", record_read)
    FusedIndex.load(path.parent)
    assert read_names
    assert read_names.isdisjoint(unused_names)


def test_the_first_of_concurrent_writers_commits_the_migration(tmp_path):
    directory = copy_fixture("people", tmp_path)
    first, unchanged, changed = (FusedIndex.load(directory) for _ in range(3))
    first.remove(["p9"])
    first.save()
    files = read_files(directory)

    unchanged.save()
    assert unchanged.refresh()
    assert np.array_equal(unchanged.codes(), first.codes())
    changed.remove(["p8"])
    with pytest.raises(ConflictError, match="newer commit"):
        changed.save()
    with pytest.raises(StateError, match="unsaved changes"):
        changed.refresh()
    assert read_files(directory) == files


def test_refresh_migrates_a_commit_that_keeps_the_old_model(tmp_path):
    directory = copy_fixture("people", tmp_path)
    index = FusedIndex.load(directory)
    manifest = read_manifest(directory)
    write_manifest(directory, replace(manifest, generation=manifest.generation + 1))
    assert index.refresh()
    assert_people_are_complete(index)


def test_a_failed_edit_returns_to_the_migrated_state(tmp_path):
    with pytest.raises(KeyError), FusedIndex.edit(copy_fixture("people", tmp_path)) as index:
        index.remove(["p9"])
        raise KeyError
    assert_people_are_complete(index)


def test_an_empty_index_accepts_records_and_keeps_its_labels(tmp_path):
    with FusedIndex.edit(directory := copy_fixture("empty", tmp_path)) as index:
        assert len(index) == index.info()["trained_on"] == 0
        index.verify()
    with FusedIndex.edit(directory) as index:
        index.add(make_features(range(RECORD_COUNT)))
        assert index.search(make_features([12]), k=1).ids[0, 0] == "p12"
        assert index.features()["face"] == pytest.approx(make_faces(range(RECORD_COUNT)), abs=1e-3)
        assert get_labelled_pairs(index.retrain()) == LABELLED_PAIRS


def test_an_index_with_too_few_records_for_its_method_opens():
    with pytest.warns(UserWarning, match="`auto` takes over"):
        index = FusedIndex.load(FIXTURE_DIRECTORY / "single.fidx")
    assert index.search(make_features([1]), k=1).ids.tolist() == [["p1"]]
    index.add(make_features([0, *range(5, RECORD_COUNT)]))
    assert len(get_labelled_pairs(index)) == len(LABELLED_PAIRS)
    assert index.retrain().info()["method"] == "lsh"


def test_a_layout_that_contradicts_the_scorer_is_rejected(tmp_path):
    directory = copy_fixture("people", tmp_path)
    manifest = read_manifest(directory)
    layout = {"described": {**manifest.layout["described"], "version": 2}}
    write_manifest(directory, replace(manifest, layout=layout))
    with pytest.raises(CorruptIndexError, match="layout"):
        FusedIndex.load(directory).search({"record": np.zeros((1, 1024)), "face": make_faces([1])})

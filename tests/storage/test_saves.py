"""After `save` returns, the directory holds the complete index. A failed save can be retried."""

import gc
import json
import os
import shutil
import sys
import weakref
from functools import partial
from itertools import count

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedindex import ConflictError, CorruptIndexError, FusedIndex, InputError, StateError
from fusedindex.storage import hdf5

CODES = np.random.default_rng(0).integers(0, 256, (2000, 8), np.uint8)
FEATURES = np.random.default_rng(0).normal(size=(2000, 16))


@pytest.mark.parametrize(
    "schedule_work",
    [
        "atexit.register(build_index)",
        "threading.Thread(target=lambda: (threading.main_thread().join(), build_index())).start()",
    ],
    ids=["atexit", "a thread that outlives the main one"],
)
def test_an_index_is_first_used_after_the_main_thread_has_ended(
    run_python, tmp_path, schedule_work
):
    script = f"""
    import atexit, sys, threading
    import numpy as np
    from fusedindex import FusedIndex

    def build_index():
        features = np.random.default_rng(0).normal(size=(200_000, 6))
        index = FusedIndex(256, "lsh", threads=2).train(features[:500])
        index.add(features)
        index.save(sys.argv[1])
        print(index.search(features[:64], 1).distances.max())

    {schedule_work}
    """
    assert run_python(script, tmp_path) == ["0"]
    assert len(FusedIndex.load(tmp_path)) == 200_000


def run_with_interrupt(operation, interrupt_step):
    """Raise `KeyboardInterrupt` before executed line `interrupt_step` of `working_copy.py`.

    Return whether `operation` reached that line.
    """
    steps = count()

    def trace_line(frame, event, _):
        if not frame.f_code.co_filename.endswith("working_copy.py"):
            return None
        if event == "line" and next(steps) == interrupt_step:
            raise KeyboardInterrupt
        return trace_line

    previous_trace = sys.gettrace()
    sys.settrace(trace_line)
    try:
        operation()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous_trace)
    return False


@pytest.mark.parametrize(
    ("is_first_save", "intervening_event"),
    [(True, "nothing"), (False, "a change"), (False, "another writer")],
)
def test_a_save_can_be_retried_after_an_interrupt_at_any_line(
    tmp_path, is_first_save, intervening_event
):
    outcomes = set()
    for interrupt_step in count():
        directory, index = tmp_path / str(interrupt_step), FusedIndex.from_codes(CODES[:3])
        if not is_first_save:
            index.save(directory)
        index.add_codes(CODES[3:6])
        if not run_with_interrupt(partial(index.save, directory), interrupt_step):
            break
        is_committed = (directory / "manifest.json").exists() and len(
            FusedIndex.load(directory)
        ) == 6
        outcomes.add(is_committed)
        expected_count = 6
        if intervening_event == "a change":
            index.add_codes(CODES[6])
            expected_count = 7
        elif intervening_event == "another writer" and is_committed:
            with FusedIndex.edit(directory) as other:
                other.add_codes(CODES[6])
            expected_count = 7
        index.save(directory)
        index.refresh()
        for candidate in (index, FusedIndex.load(directory)):
            np.testing.assert_array_equal(candidate.codes(), CODES[:expected_count])
    assert outcomes == {False, True}


@pytest.fixture
def index(tmp_path):
    index = FusedIndex(64, "lsh").train(FEATURES)
    index.add(FEATURES[:1500])
    index.save(tmp_path)
    return index


@pytest.mark.parametrize("is_changed", [False, True])
@pytest.mark.parametrize("lost_files", ["segment-*", "encoder-*", "*", "directory", "replaced"])
def test_lost_files_are_written_again(index, tmp_path, lost_files, is_changed):
    if os.name == "nt" and lost_files != "encoder-*":
        pytest.skip("Windows cannot delete a mapped file")
    if lost_files == "directory":
        shutil.rmtree(tmp_path)
    for path in tmp_path.glob("segment-*" if lost_files == "replaced" else lost_files):
        size = path.stat().st_size
        path.unlink()
        if lost_files == "replaced":
            path.write_bytes(bytes(size))
    index.add(FEATURES[1500 : 1500 + is_changed])
    index.save()
    loaded = FusedIndex.load(tmp_path)
    np.testing.assert_array_equal(loaded.codes(), loaded.encode(FEATURES[: 1500 + is_changed]))


@pytest.mark.parametrize("corrupt", [os.remove, lambda path: path.write_text("{")])
def test_a_lost_manifest_is_written_again_only_with_overwrite(index, tmp_path, corrupt):
    corrupt(tmp_path / "manifest.json")  # it may have named another writer's commit
    with pytest.raises((ConflictError, CorruptIndexError)):
        index.save()
    index.save(overwrite=True)
    assert len(FusedIndex.load(tmp_path)) == 1500


def test_a_corrupt_mapped_file_is_never_saved_under_a_new_checksum(index, tmp_path):
    [path] = tmp_path.glob("segment-*")
    os.utime(path, (0, 0))  # a changed timestamp alone is not corruption
    index.save()
    with path.open("r+b") as file:
        file.seek(9000)
        file.write(b"damage")
    for target in (tmp_path, tmp_path / "copy"):
        with pytest.raises(CorruptIndexError, match=path.name):
            index.save(target, overwrite=True)


def test_saving_an_unchanged_index_over_a_different_one_raises(index, tmp_path):
    FusedIndex.from_codes(CODES).save(tmp_path, overwrite=True)
    with pytest.raises(ConflictError, match="different index"):
        index.save()


def test_old_files_are_deleted_once_no_reader_maps_them(index, tmp_path):
    reader, [old_segment] = FusedIndex.load(tmp_path), tmp_path.glob("segment-*")
    index.remove(0)
    index.compact()
    index.save()
    assert reader.search(FEATURES[0], 1).ids.item() == 0
    assert old_segment.exists() == (os.name == "nt")
    reader.close()
    gc.disable()  # the writer must release its maps without garbage collection
    try:
        index.remove(1)
        index.compact()
        index.save()
    finally:
        gc.enable()
    assert len(list(tmp_path.glob("segment-*"))) == 1


JSON_VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 1.0, 0.0, -0.0, 2**70, "", "1", "猫\ud800\0"]),
    lambda children: (
        st.lists(children) | st.tuples(children) | st.dictionaries(st.text(), children)
    ),
    max_leaves=4,
)


@settings(max_examples=8)
@given(st.lists(JSON_VALUES, min_size=2, max_size=4))
def test_any_notes_are_saved_and_never_block_a_refresh(tmp_path_factory, values):
    directory, index = tmp_path_factory.mktemp("notes"), FusedIndex.from_codes(CODES[:3])
    for value in [1, True, 1.0, *values]:
        index.notes["value"] = value
        index.save(directory)
        with FusedIndex.edit(directory) as other:
            assert json.dumps(other.notes["value"]) == json.dumps(value)
            other.notes["commits"] = other.info()["generation"]
        assert index.refresh()


def test_changed_notes_are_an_unsaved_change(index, tmp_path):
    index.notes = {"list": [1]}
    index.save()
    index.notes["list"][0] = True
    with FusedIndex.edit(tmp_path) as other:
        other.remove(0)
    with pytest.raises(StateError, match="unsaved"):
        index.refresh()


def test_notes_that_cannot_round_trip_are_rejected(index, tmp_path):
    index.notes["deep"] = json.loads("[" * 450 + "]" * 450)
    index.save()
    assert FusedIndex.load(tmp_path).notes == index.notes
    for value in (float("nan"), {1}, index.notes, json.loads("[" * 600 + "]" * 600)):
        index.notes["deep"] = value
        with pytest.raises(InputError, match="notes"):
            index.save()


@pytest.mark.parametrize("change", ["compact", "retrain", "remember"])
def test_a_writer_maps_no_file_that_its_commit_replaced(tmp_path, monkeypatch, request, change):
    """Windows cannot delete a mapped file."""
    gc.disable()
    request.addfinalizer(gc.enable)
    inode_by_map = weakref.WeakKeyDictionary()

    def record_map(file, content, map_datasets=hdf5._map_datasets):
        inode_by_map[content] = os.fstat(file.fileno()).st_ino
        return map_datasets(file, content)

    monkeypatch.setattr(hdf5, "_map_datasets", record_map)
    features = np.random.default_rng(0).normal(size=(50, 4))
    with FusedIndex(16, "lsh", keep_features=True).train(features) as index:
        index.add(features, metadata={"row": range(50)})
        index.remember(pairs=[(0, 1, True), (2, 3, False)])
        index.save(tmp_path)
    with FusedIndex.edit(tmp_path) as index:
        index.remove([2])
        options = {"pairs": [(4, 5, True)]} if change == "remember" else {}
        getattr(index, change)(**options)
    assert set(inode_by_map.values()) <= {path.stat().st_ino for path in tmp_path.iterdir()}
    assert len(list(tmp_path.glob("*.h5"))) == index.info()["segments"] + 2

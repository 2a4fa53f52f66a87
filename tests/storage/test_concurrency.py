"""Concurrent writers, readers, threads and processes on one index."""

import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from operator import methodcaller

import numpy as np
import pytest

from fusedindex import ConflictError, FusedIndex, InputError, StateError, StorageError
from fusedindex.storage import filesystem, serialization

CODES = np.random.default_rng(0).integers(0, 256, (3000, 8), np.uint8)


@pytest.fixture
def directory(tmp_path):
    FusedIndex.from_codes(CODES[:1000]).save(tmp_path / "my índex 猫")
    return tmp_path / "my índex 猫"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.suffix != ".lock"}


def test_a_save_over_a_newer_commit_raises(directory):
    first, second = FusedIndex.load(directory), FusedIndex.load(str(directory))
    first.remove(0)
    second.remove(1)
    first.save()
    with pytest.raises(ConflictError, match="newer commit"):
        second.save(directory)
    with pytest.raises(StateError, match="unsaved"):
        second.refresh()
    assert FusedIndex.load(directory).ids()[0] == 1
    second.save(overwrite=True)
    assert FusedIndex.load(directory).ids()[:2].tolist() == [0, 2]


def test_a_different_index_is_replaced_only_with_overwrite(directory):
    old, new, before = (
        FusedIndex.load(directory),
        FusedIndex.from_codes(CODES[:5]),
        read_files(directory),
    )
    with pytest.raises(ConflictError, match="already holds an index"):
        new.save(directory)
    assert read_files(directory) == before
    new.save(directory, overwrite=True)
    assert len(FusedIndex.load(directory)) == 5
    old.remove(0)
    for operation in (old.save, old.refresh):
        with pytest.raises(ConflictError, match="different index"):
            operation()
    assert old.search_codes(CODES[7], 1).ids[0, 0] == 7  # its files are still mapped


@pytest.mark.parametrize("name", ["thesis.txt", "manifest.json"])
def test_an_unrelated_directory_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(ConflictError):
            FusedIndex.from_codes(CODES).save(path, overwrite=True)
        with pytest.raises(StorageError), FusedIndex.edit(path):
            pass
    assert read_files(tmp_path) == {name: b"{}"} and not (tmp_path / "writer.lock").exists()


def test_data_files_without_a_manifest_are_not_deleted(directory):
    (directory / "manifest.json").unlink()
    with pytest.raises(ConflictError):
        FusedIndex.from_codes(CODES).save(directory)


def test_a_copy_is_independent_of_the_original(directory, tmp_path):
    index = FusedIndex.load(directory)
    index.save(tmp_path / "a" / "copy")
    shutil.rmtree(directory)
    index.remove(0)
    index.save()
    assert len(FusedIndex.load(tmp_path / "a" / "copy")) == 999


def test_edit_discards_its_changes_on_an_exception(directory):
    with pytest.raises(InputError), FusedIndex.edit(directory) as index:
        index.remove(0)
        index.remove(0)
    assert len(FusedIndex.load(directory)) == len(index) == 1000


WRITER_SCRIPT = """
import sys
from fusedindex import FusedIndex

def add_items(directory, first_id):
    for item_id in range(int(first_id), int(first_id) + 15):
        with FusedIndex.edit(directory) as index:
            index.add_codes(bytes(8), [item_id])
"""


@pytest.mark.parametrize("kind", ["process", "thread"])
def test_concurrent_edits_are_serialized(run_python, directory, kind):
    first_ids = (1000, 1015, 1030)
    if kind == "process":
        with ThreadPoolExecutor(3) as pool:
            list(
                pool.map(
                    partial(run_python, WRITER_SCRIPT + "add_items(*sys.argv[1:])", directory),
                    first_ids,
                )
            )
    else:
        launcher = "from threading import Thread\n"
        launcher += f"for first_id in {first_ids}:\n"
        launcher += "    Thread(target=add_items, args=(sys.argv[1], first_id)).start()"
        run_python(WRITER_SCRIPT + launcher, directory)
    assert sorted(FusedIndex.load(directory).ids()) == list(range(1045))


@pytest.mark.skipif(os.name == "nt", reason="Windows has no fork")
def test_a_forked_child_neither_shares_nor_retains_the_lock(run_python, directory):
    script = """
    import os, select, signal, sys
    from fusedindex import FusedIndex

    directory = sys.argv[1]
    done_reader, done_writer = os.pipe()
    with FusedIndex.edit(directory) as index:
        if os.fork() == 0:
            with FusedIndex.edit(directory) as other:
                other.add_codes(bytes(8), [2000])
            os.write(done_writer, b"!")
            os._exit(0)
        print(bool(select.select([done_reader], [], [], 0.5)[0]))
        index.add_codes(bytes(8), [1000])
    os.wait()

    exit_reader, exit_writer = os.pipe()
    if os.fork() == 0:
        with FusedIndex.edit(directory):
            if os.fork() == 0:  # outlives its killed parent, until this script ends
                os.close(exit_writer)
                os.read(exit_reader, 1)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
    os.wait()
    signal.alarm(30)
    with FusedIndex.edit(directory) as index:
        print(*index.ids()[-2:])
    """
    assert run_python(script, directory) == ["False", "1000", "2000"]


def test_a_commit_writes_and_a_refresh_reads_only_what_changed(directory, monkeypatch):
    reader, before = FusedIndex.load(directory), read_files(directory)
    assert not reader.refresh()
    with FusedIndex.edit(directory) as index:
        index.remove(5)
        index.set_metadata(6, {"brand": "acme"})
        index.notes["by"] = "tests"
    [new_name] = set(read_files(directory)) - set(before)
    assert set(before) < set(read_files(directory))
    read_entries, read_segment = [], serialization.read_segment

    def record_read(directory, entry, *arguments):
        read_entries.append(entry)
        return read_segment(directory, entry, *arguments)

    monkeypatch.setattr(serialization, "read_segment", record_read)
    assert reader.refresh()
    assert [entry.file.name for entry in read_entries] == [new_name]
    assert reader.ids(where={"brand": "acme"}).tolist() == [6]
    assert reader.notes == {"by": "tests"}


def test_small_commits_leave_few_files(directory, monkeypatch):
    monkeypatch.setattr(filesystem, "flush_file", lambda descriptor: None)  # for speed
    index = FusedIndex.load(directory)
    for code in CODES[1000:1400]:
        index.add_codes(code)
        index.save()
    assert len(read_files(directory)) <= 5
    assert np.array_equal(FusedIndex.load(directory).codes(), CODES[:1400])


def test_threads_search_while_one_writes(directory):
    index = FusedIndex.load(directory)

    def write_batches():
        for start in range(1000, 3000, 20):
            index.add_codes(CODES[start : start + 20])
            index.remove(start - 1000)
            if start % 200 == 0:
                index.save()

    def search_until_done():
        while True:
            hits = index.search_codes(CODES[-3:])
            expected_distances = np.unpackbits(CODES[hits.ids] ^ CODES[-3:, None], axis=2).sum(
                axis=2
            )
            assert np.array_equal(hits.distances, expected_distances)
            if writer.done():
                return

    with ThreadPoolExecutor(5) as pool:
        writer = pool.submit(write_batches)
        for future in [writer, *(pool.submit(search_until_done) for _ in range(4))]:
            future.result()


def test_an_index_searches_in_another_process(directory):
    index = FusedIndex.load(directory)
    index.add_codes(CODES[1000:1010], None, {"new": True})
    search = methodcaller("search_codes", CODES[:5], where={"new": True})
    expected = search(index)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert np.array_equal(pool.submit(search, index).result().ids, expected.ids)


def test_a_reader_writes_nothing(directory):
    (directory / "writer.lock").unlink(missing_ok=True)
    before = read_files(directory)
    with FusedIndex.load(directory) as index:
        index.search_codes(CODES[0])
        index.verify()
        index.save()
    assert read_files(directory) == before and not (directory / "writer.lock").exists()
    with pytest.raises(StateError, match="closed"):
        index.search_codes(CODES[0])

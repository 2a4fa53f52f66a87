"""A crash or an I/O error during a save leaves either the old or the new commit."""

import errno
import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fusedindex import FusedIndex, StorageError
from fusedindex.storage import filesystem

CODES = np.arange(12, dtype=np.uint8).reshape(3, 4)
MAX_FLUSH_COUNT = 9  # more than one save performs


def run_fault_script(kills=0, full_disks=0, flips=0):
    script = Path(__file__).with_name("fault_run.py")
    options = [f"--kills={kills}", f"--full-disks={full_disks}", f"--flips={flips}"]
    process = subprocess.run([sys.executable, script, *options], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_kills_and_flipped_bits():
    assert "flips detected" in run_fault_script(kills=15, flips=60)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no file size limit")
def test_full_disks():
    assert "6 full disks reported" in run_fault_script(kills=1, full_disks=6)


def make_failing_flush(failing_call, error):
    call_numbers = itertools.count()

    def flush_file(descriptor):
        if next(call_numbers) == failing_call:
            raise error

    return flush_file


@pytest.mark.parametrize("is_first_save", [True, False])
@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()])
def test_a_failure_at_any_flush_is_atomic(tmp_path, monkeypatch, is_first_save, error):
    item_counts = set()
    for failing_call in range(MAX_FLUSH_COUNT):
        directory = tmp_path / str(failing_call)
        index = FusedIndex.from_codes(CODES)
        if not is_first_save:
            index.save(directory)
        index.add_codes(CODES)
        with monkeypatch.context() as patch:
            patch.setattr(filesystem, "flush_file", make_failing_flush(failing_call, error))
            try:
                index.save(directory)
                break
            except StorageError, KeyboardInterrupt:
                pass
        has_manifest = (directory / "manifest.json").exists()
        item_counts.add(len(FusedIndex.load(directory)) if has_manifest else 0)
        index.save(directory)
        assert len(FusedIndex.load(directory)) == 6
    assert item_counts == {0 if is_first_save else 3, 6}


def test_data_is_flushed_before_the_manifest_references_it(tmp_path, monkeypatch):
    manifest_path = tmp_path / "manifest.json"
    flushes = []

    def record_flush(descriptor):
        flushes.append((os.fstat(descriptor).st_ino, manifest_path.exists()))

    monkeypatch.setattr(filesystem, "flush_file", record_flush)
    FusedIndex.from_codes(CODES).save(tmp_path)
    [segment_path] = tmp_path.glob("segment-*")
    entry_path = manifest_path if os.name == "nt" else tmp_path  # flushes the directory entries
    expected = [
        (segment_path, False),
        (manifest_path, False),
        (entry_path, False),
        (entry_path, True),
    ]
    assert flushes == [(path.stat().st_ino, is_committed) for path, is_committed in expected]

"""Platform-specific durability, with mocked system calls."""

import errno
import os
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from fusedindex import FusedIndex, StorageError
from fusedindex.storage import filesystem, hdf5

CODES = np.arange(12, dtype=np.uint8).reshape(3, 4)
TIMEOUT_SECONDS = 60


@pytest.mark.parametrize(
    ("error_number", "expected_calls"),
    [(None, ["full"]), (errno.ENOTSUP, ["full", "fsync"]), (errno.EIO, ["full", "raised"])],
)
def test_macos_flushes_the_drive_cache(monkeypatch, error_number, expected_calls):
    calls = []

    def record_fcntl(descriptor, command):
        calls.append(command)
        if error_number:
            raise OSError(error_number, os.strerror(error_number))

    mock_module = SimpleNamespace(fcntl=record_fcntl, F_FULLFSYNC="full")
    monkeypatch.setitem(sys.modules, "fcntl", mock_module)
    monkeypatch.setattr(filesystem, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    try:
        filesystem.flush_file(0)
    except OSError:
        calls.append("raised")
    assert calls == expected_calls


def test_a_commit_succeeds_while_a_reader_has_the_manifest_open(tmp_path):
    index = FusedIndex.from_codes(CODES)
    index.save(tmp_path)
    index.remove(0)
    with (tmp_path / "manifest.json").open() as file:
        threading.Timer(0.2, file.close).start()
        index.save()
    assert len(FusedIndex.load(tmp_path)) == 2


def test_retries_on_windows_time_out(tmp_path, monkeypatch):
    def raise_permission_error(*paths):
        raise PermissionError(errno.EACCES, "Access is denied")

    index = FusedIndex.from_codes(CODES)
    with monkeypatch.context() as patch:
        patch.setattr(filesystem, "sys", SimpleNamespace(platform="win32"))
        patch.setattr(filesystem, "RETRY_TIMEOUT_SECONDS", 0.01)
        patch.setattr("pathlib.Path.replace", raise_permission_error)
        with pytest.raises(StorageError, match="Access is denied"):
            index.save(tmp_path)
    index.save(tmp_path)
    assert len(FusedIndex.load(tmp_path)) == 3


def test_a_failed_background_flush_fails_the_save(tmp_path, monkeypatch):
    """Linux reports a failed write to only one flush, so the final flush would succeed."""
    flush_failed = threading.Event()
    write_datasets = hdf5._write_datasets

    def raise_once_in_background(descriptor):
        if threading.current_thread() is not threading.main_thread() and not flush_failed.is_set():
            flush_failed.set()
            raise OSError(errno.EIO, "Input/output error")

    def write_and_wait(file, datasets):
        write_datasets(file, datasets)
        flush_failed.wait(TIMEOUT_SECONDS)

    monkeypatch.setattr(filesystem, "MIN_BACKGROUND_FLUSH_BYTES", 0)
    monkeypatch.setattr(filesystem, "flush_file", raise_once_in_background)
    monkeypatch.setattr(hdf5, "_write_datasets", write_and_wait)
    with pytest.raises(StorageError, match="Input/output error"):
        FusedIndex.from_codes(CODES).save(tmp_path)
    assert not (tmp_path / "manifest.json").exists()

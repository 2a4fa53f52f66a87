from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_text():
    """A function that writes `text` to `path` without newline translation, and returns `path`."""

    def write_file(path, text):
        Path(path).write_bytes(text.encode())
        return path

    return write_file


@pytest.fixture
def matrix():
    """A (24, 5) float32 feature."""
    return np.random.default_rng(0).normal(size=(24, 5)).astype(np.float32)


@pytest.fixture
def small_chunks(monkeypatch):
    """Make small files take the code paths of large ones."""
    monkeypatch.setattr("fusedindex.io.sources.CHUNK_BYTES", 200)
    monkeypatch.setattr("fusedindex.io.arrays.CHUNK_BYTES", 200)
    monkeypatch.setattr("fusedindex.io.csv.reader.MAX_BLOCK_BYTES", 64)

"""The command prints any text to a pipe, on any platform."""

import csv
import io
import os
import subprocess
import sys

import numpy as np
import pytest

from fusedindex import FusedIndex

IDS = ["猫/é", "two\nlines", "🙂"]


@pytest.fixture
def run_process(tmp_path):
    """Runs a command in a new process, on an index whose path and ids are not ASCII."""
    FusedIndex.from_codes(np.zeros((3, 8), np.uint8), IDS).save(tmp_path / "índex 猫")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONIOENCODING"}

    def run_command(name, *arguments, **variables):
        line = [sys.executable, "-m", "fusedindex_cli", name, tmp_path / "índex 猫", *arguments]
        return subprocess.run(line, capture_output=True, env=environment | variables)

    return run_command


def test_tables_data_and_messages_are_utf8(run_process):
    assert "🙂" in run_process("search", "--id", "猫/é").stdout.decode()
    assert "'犬'" in run_process("search", "--id", "犬").stderr.decode()
    data = run_process("search", "--id", "🙂", "--format", "csv").stdout.decode()
    assert [row["id"] for row in csv.DictReader(io.StringIO(data, newline=""))] == IDS[:2]


@pytest.mark.parametrize("arguments", [["info"], ["verify"], ["search", "--id", "🙂"]])
def test_characters_outside_an_explicit_encoding_are_escaped(run_process, arguments):
    result = run_process(*arguments, PYTHONIOENCODING="ascii")
    assert result.returncode == 0 and (result.stdout + result.stderr).isascii()

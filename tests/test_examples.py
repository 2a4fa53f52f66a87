"""The examples run as they are, and find what they should."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run_example(name):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [name])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__"), capsys.readouterr().out

    return run_example


def test_quickstart(run):
    names, _ = run("quickstart.py")
    assert names["digits"].target[names["hits"].ids[0]].tolist() == [3] * 5


def test_images(run):
    _, printed = run("images.py")
    assert printed.startswith("Copies:\n  [0, 3]\nMost like 0:\n  3\n")


def test_records(run):
    links = run("records.py")[0]["links"]
    assert (links.left.tolist(), links.right.tolist()) == ([0, 2], [1, 0])

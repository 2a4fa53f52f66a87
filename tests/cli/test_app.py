"""What all commands share: escaping, error messages, imports, pipes and terminals."""

import csv
import io
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from fusedindex import FusedIndex, Records, __version__
from fusedindex_cli.app import COMMANDS

COMMAND = [sys.executable, "-m", "fusedindex_cli"]
TEXTS = [
    "=1+1",
    "@x",
    "-1",
    "+2.5e3",
    "-a",
    "007",
    "\x1b[31mred",
    "a\rb\nc",
    '猫,"é"',
    "[bold]\u202e",
]


@pytest.fixture
def text_index(run):
    """Saves the index `texts`, whose ids and metadata are `TEXTS`."""
    codes = np.zeros((len(TEXTS), 1), np.uint8)
    FusedIndex.from_codes(codes, TEXTS, {"=id": TEXTS, "id": range(len(TEXTS))}).save("texts")


def test_json_is_exact(run, text_index):
    records = json.loads(run("export texts --format json").out)
    assert [(record["id"], record["=id"]) for record in records] == list(
        zip(TEXTS, TEXTS, strict=True)
    )
    assert [record["metadata.id"] for record in records] == list(range(len(TEXTS)))
    assert run("export texts --format jsonl").records == records
    assert json.loads(run("search texts --id 007 --where id=99 --format json").out) == []


def test_csv_escapes_formulas_and_nothing_else(run, text_index):
    header, *rows = csv.reader(io.StringIO(run("export texts --format csv").out, newline=""))
    assert "'=id" in header
    assert [row[0] for row in rows] == ["'=1+1", "'@x", "-1", "+2.5e3", "'-a", *TEXTS[5:]]


def test_a_table_and_a_message_contain_no_control_characters(run, text_index):
    lines = run("export texts --format table").out.splitlines()
    assert len(lines) == len(TEXTS) + 1
    assert all(map(str.isprintable, lines))
    assert run("info '\x1b[2J'", ok=False).err[:-1].isprintable()


@pytest.mark.parametrize(
    ("line", "expected_fragment"),
    [
        ("serch shop", "search"),
        ("search", "INDEX"),
        ("search shop", "--id"),
        ("search shop --id 000 --format xml", "xml"),
        ("search shop --id 000 -k 0", "k must"),
        ("search shop --id 000 -k 3 --radius 2", "--radius"),
        ("search shop --id 000 --rescore", "--rescore"),
        ("search shop --id nobody", "nobody"),
        ("search shop --id 000 --where colour=red", "colour"),
        ("search shop --id 000 --where price", "brand=acme"),
        ("search shop --id 000 --where price=cheap", "cheap"),
        ("search shop --id 000 --where 'brand<5'", "text"),
        ("search shop --id 000 --where new=maybe", "maybe"),
        ("search shop --id 000 --where price=1,200", "1,200"),
        ("search shop --id 000 --where '{1'", "valid JSON"),
        ("search shop --id 000 --where {} --where brand=zed", "only --where"),
        ("search shop -f text=image.npy", "4 columns"),
        ("search shop -f about.csv", "NAME=about.csv"),
        ("search nowhere --id 0", "nowhere"),
        ("build new", "-f"),
        ("build new -f image.npy --bits 12", "12"),
        ("build new -f image.npy --method best", "best"),
        ("build new -f image.npy --pairs a --labels b", "not both"),
        ("build new -f image.npy text.csv", "own -f"),
        ("compare -f image.npy", "--labels"),
        ("compare -f absent.npy --plot a.doc", "a.doc"),
        ("remove shop", "--ids"),
        ("export shop -o nowhere/a.npz", "nowhere"),
    ],
)
def test_an_error_is_one_line_that_names_its_cause(run, shop, line, expected_fragment):
    result = run(line, ok=False)
    assert result.out == ""
    (message,) = (text for text in result.err.splitlines() if not text.startswith("note: "))
    assert message.startswith("error: ")
    assert expected_fragment in message
    assert not Path("new").exists()


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example(run, name):
    assert f"    fusedindex {name} " in run(f"{name} --help").out


def test_version_is_printed(run):
    assert run("--version").out == f"fusedindex {__version__}\n"


@pytest.mark.parametrize(
    ("line", "excluded_modules"),
    [
        ("--help", "numpy rich faiss numba"),
        ("info shop", "faiss scipy pyarrow"),
        ("remove shop 007", "faiss scipy pyarrow"),
        ("search shop -f image.npy", "numba scipy pyarrow pandas rich"),
        ("search shop -f text.csv -f image.npy", "numba scipy pyarrow.compute pandas rich"),
        ("link about.csv about.csv", "pandas scipy.optimize scipy.special"),
    ],
)
def test_a_command_imports_only_what_it_needs(shop, line, excluded_modules):
    assert not set(excluded_modules.split()) & list_imported_modules(line)


def list_imported_modules(line):
    script = "import sys, fusedindex_cli; assert not fusedindex_cli.main(); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, *line.split()], text=True)
    return set(output.splitlines()[-1].split())


def test_a_text_query_imports_no_table_reader(run):
    records = Records({"name": ["red kettle", "blue kettle", "green lamp"]})
    index = FusedIndex().train(records)
    index.add(records)
    index.save("names")
    modules = list_imported_modules("search names --text kettle")
    assert "fusedindex.lexical.bm25" in modules
    assert not modules & {"faiss", "pyarrow", "scipy.sparse"}


def test_a_closed_pipe_exits_without_an_error(run):
    FusedIndex.from_codes(np.zeros((50_000, 8), np.uint8)).save("many")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "export", "many"], **pipes) as process:
        assert process.stdout.readline() == b"id,code\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_an_ascii_locale_changes_no_data(text_index):
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    output = subprocess.check_output(
        [*COMMAND, "export", "texts", "--format", "json"], env=environment
    )
    assert [record["id"] for record in json.loads(output)] == TEXTS


def test_progress_is_drawn_only_on_a_terminal(run, shop, monkeypatch):
    line = "build new -f image.npy --method lsh --bits 8 --overwrite"
    assert "\x1b" not in run(line).err
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "100%" in run(line).err


def test_concurrent_adds_both_commit(run, shop):
    run("build plain -f image.npy --method lsh --bits 8")
    writers = [subprocess.Popen([*COMMAND, "add", "plain", "-f", "image.npy"]) for _ in range(2)]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert FusedIndex.load("plain").ids().tolist() == list(range(180))


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_plain_line(run, monkeypatch):
    monkeypatch.setattr(
        FusedIndex, "verify", lambda _: warnings.warn("low disk space", stacklevel=1)
    )
    FusedIndex.from_codes(np.zeros((1, 1), np.uint8)).save("codes")
    assert run("verify codes").err.splitlines()[0] == "warning: low disk space"

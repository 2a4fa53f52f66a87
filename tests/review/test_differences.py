"""The marks on the differences between two values, in a page and in the terminal."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusedindex.review import mark_differences
from fusedindex_cli.prompts import prompt_label


def format_spans(spans):
    return "".join(f"[{text}]" if is_different else text for text, is_different in spans)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("Jo[h]n Smith", "Jon Smith"),
        ("12 [Elm] Street", "12 [Oak] Street"),
        ("ACME  Ltd", "acme ltd"),
        ("Acme [Holdings] Ltd", "Acme Ltd"),
        ("[-]5", "5"),
        ("M[ü]ller", "M[u]ller"),
        ("東京都[港]区芝", "東京都[北]区芝"),
        ("anything", ""),
    ],
)
def test_only_what_differs_is_marked(left, right):
    texts = (re.sub(r"[][]", "", text) for text in (left, right))
    assert list(map(format_spans, mark_differences(*texts))) == [left, right]


@given(st.text("abAß -İ1", max_size=20), st.text("abAß -İ1", max_size=20))
def test_the_spans_make_up_the_text(left, right):
    for text, spans in zip((left, right), mark_differences(left, right), strict=True):
        assert "".join(span.text for span in spans) == text


@pytest.mark.parametrize(("is_terminal", "no_color"), [(True, ""), (True, "1"), (False, "")])
def test_a_prompt_highlights_differences_on_a_terminal(monkeypatch, capsys, is_terminal, no_color):
    monkeypatch.setattr("sys.stdin.readline", lambda: "y")
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    for name, value in {"NO_COLOR": no_color, "TERM": "xterm", "COLUMNS": "41"}.items():
        monkeypatch.setenv(name, value)
    left = {"id": 1, "name": "John Smith of 12 Elm Street", "x\x1b": "\x1b[2J"}
    right = {"id": 2, "name": "Jon Smith of 12 Oak Street", "x\x1b": None}
    assert prompt_label("Question", left, right)
    lines = capsys.readouterr().err.replace("\x1b[7m", "<").replace("\x1b[27m", ">").splitlines()
    expected = [
        "id    1               | 2",
        "name  Jo<h>n Smith of   | Jon Smith of 12",
        "      12 <Elm> Street   | <Oak> Street",
        "x\\x1b  \\x1b[2J         |",
    ]
    if no_color or not is_terminal:
        expected = [re.sub("[<>]", "", line) for line in expected]
    assert lines[2:6] == expected

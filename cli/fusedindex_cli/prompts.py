"""Prompting the user to label a pair of items in the terminal."""

import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby, zip_longest
from typing import TYPE_CHECKING, Any

from fusedindex import UndoAnswer
from fusedindex_cli.output import escape_controls, print_messages

if TYPE_CHECKING:
    from fusedindex.review import Span

_PROMPT = "Do they match? [y]es, [n]o, [u]nsure, {}[q]uit: "
_UNDO_CHOICE = "[b]ack, "
_LABELS = {"yes": True, "no": False, "unsure": None}
_MAX_LINES_PER_VALUE = 4
_MAX_NAME_WIDTH = 20
_MIN_VALUE_WIDTH = 10
_SEPARATOR_WIDTH = 6  # "  " and " | ", and one cell so that a full line does not wrap
_PLACEHOLDER = " [...]"  # ends a value that has more lines
_HIGHLIGHT_FORMAT = "\x1b[7m{}\x1b[27m"  # reverse video


class QuitRequested(Exception):
    """The user entered `quit`, or stdin ended."""


def prompt_label(
    title: str, left: Mapping[str, Any], right: Mapping[str, Any], can_undo: bool = False
) -> bool | None:
    """Show the fields `left` and `right`, and return whether they match, or None for `unsure`.

    If `can_undo`, the response `back` or `undo` raises `UndoAnswer`.
    """
    print_messages(["", title])
    for line in _format_pair(left, right):
        print(line, file=sys.stderr)
    while True:
        print(_PROMPT.format(_UNDO_CHOICE * can_undo), end="", file=sys.stderr, flush=True)
        response = (sys.stdin.readline() or "quit").strip().lower()
        if not response:
            continue
        if "quit".startswith(response):
            raise QuitRequested
        for name, label in _LABELS.items():
            if name.startswith(response):
                return label
        if can_undo and ("back".startswith(response) or "undo".startswith(response)):
            raise UndoAnswer


def _format_pair(left: Mapping[str, Any], right: Mapping[str, Any]) -> Iterator[str]:
    """Yield lines of three columns: the field names, the `left` values and the `right` values.

    Control characters are escaped. On a terminal, the differences between values are highlighted.
    """
    from fusedindex.review import mark_differences

    can_highlight = (
        sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )
    names = list({**left, **right})
    name_width = min(max(map(len, names)), _MAX_NAME_WIDTH)
    available_width = shutil.get_terminal_size().columns - name_width - _SEPARATOR_WIDTH
    value_width = max(available_width // 2, _MIN_VALUE_WIDTH)
    for name in names:
        # The first field holds the ids, which always differ.
        is_highlighted = can_highlight and name != names[0]
        left_lines, right_lines = (
            _wrap_spans(spans, value_width, is_highlighted)
            for spans in mark_differences(
                *(_format_value(side.get(name)) for side in (left, right))
            )
        )
        for name_text, left_text, right_text in zip_longest(
            [escape_controls(name[:name_width])], left_lines, right_lines, fillvalue=""
        ):
            yield f"{name_text:<{name_width}}  {left_text:<{value_width}} | {right_text}".rstrip()


def _format_value(value: object) -> str:
    return "" if value is None else escape_controls(str(value))


def _wrap_spans(spans: list[Span], width: int, is_highlighted: bool) -> list[str]:
    """Return the lines of `spans`, each padded to `width`."""
    text = "".join(span.text for span in spans)
    lines = textwrap.wrap(text, width, max_lines=_MAX_LINES_PER_VALUE, placeholder=_PLACEHOLDER)
    mask = [span.is_different and is_highlighted for span in spans for _ in span.text]
    formatted_lines = []
    start = 0
    for line in lines:
        content = line.removesuffix(_PLACEHOLDER)
        start = max(text.find(content, start), start)
        runs = groupby(zip(content, mask[start:], strict=False), key=lambda item: item[1])
        highlighted = "".join(
            (_HIGHLIGHT_FORMAT if is_different else "{}").format("".join(item[0] for item in run))
            for is_different, run in runs
        )
        formatted_lines.append(highlighted + line.ljust(width)[len(content) :])
        start += len(content)
    return formatted_lines


def run_uninterrupted(save_answer: Callable[[], object]) -> None:
    """Call `save_answer` on a thread of its own, so that Ctrl-C waits until it has finished."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as executor:
        executor.submit(save_answer).result()

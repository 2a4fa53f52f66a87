"""The `fusedindex` command. It parses arguments, calls the library and prints the results."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence

_GC_THRESHOLD = 200_000  # allocations between collections


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default `sys.argv[1:]`, and return its exit status."""
    # Garbage collection during imports, and again at exit, would take a tenth of a search's time.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    _configure_streams()

    from fusedindex_cli.app import run_command

    return run_command(sys.argv[1:] if arguments is None else arguments)


def _configure_streams() -> None:
    """Make stdout and stderr accept any text.

    Windows gives a pipe a code page that lacks most characters, and translates its newlines.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
            if sys.platform == "win32" and not stream.isatty():
                has_explicit_encoding = "PYTHONIOENCODING" in os.environ
                encoding = None if has_explicit_encoding else "utf-8"
                stream.reconfigure(encoding=encoding, newline="\n")

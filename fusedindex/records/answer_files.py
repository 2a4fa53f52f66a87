"""Files of answers to questions. Each answer has hashes of the rows and tables that it is about."""

import csv
import io
import os
import shutil
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fusedindex.errors import PACKAGE_PREFIXES, StorageError
from fusedindex.io.answer_hashes import (
    HASH_COLUMNS,
    PAIR_COLUMNS,
    HashedRows,
    has_row_hashes,
    select_applicable_answers,
)
from fusedindex.io.pairs import parse_link_sheet, read_link_sheet
from fusedindex.io.parsing import escape_formula
from fusedindex.io.paths import InputSpec, translate_read_errors
from fusedindex.io.record_table import compute_hash
from fusedindex.matching.pairs import UNSURE, UNSURE_TEXT, Id, LabelledPair, to_optional_bool
from fusedindex.records.record_rows import RecordRows
from fusedindex.types import Rows

_HEADER = [*PAIR_COLUMNS, *HASH_COLUMNS]
_FILE_NAME_HASH_LENGTH = 9


@dataclass(frozen=True, eq=False)
class HashedTable:
    """A table's ids, and the hashes of its rows, which are computed on first use."""

    records: RecordRows

    @cached_property
    def row_hashes(self) -> list[str]:
        return self.records.compute_row_hashes()

    @cached_property
    def row_by_id(self) -> dict[Id, int]:
        return {id: row for row, id in enumerate(self.records.ids_or_rows.tolist())}

    @cached_property
    def hashed_rows(self) -> HashedRows:
        return HashedRows(self.records.ids_or_rows, self.row_hashes)


class AnswerFiles:
    """Reads and writes the answers about one table, or about two."""

    def __init__(self, tables: Sequence[RecordRows]) -> None:
        hashed_tables = list(map(HashedTable, tables))
        self._left, self._right = hashed_tables[0], hashed_tables[-1]

    @cached_property
    def _tables_hash(self) -> str:
        return compute_hash(repr((self._left.row_hashes, self._right.row_hashes)))

    def choose_path(self, stem: str) -> tuple[Path, Path | None]:
        """Return the file for answers about exactly these tables, and any that was skipped.

        That is `STEM.answers.csv`, unless it holds anything else.
        """
        default_path = Path(f"{stem}.answers.csv")
        hashed_path = Path(f"{stem}.{self._tables_hash[:_FILE_NAME_HASH_LENGTH]}.answers.csv")
        if hashed_path.exists():
            return hashed_path, None
        if is_answers_file(default_path):
            rows = _read_rows(default_path)[1:]
            if all(row[-1] == self._tables_hash for row in rows):
                return default_path, None
        return hashed_path, default_path

    def read_answers(self, path: str | Path, encoding: str) -> tuple[list[LabelledPair], int]:
        """Return the result of `read_labelled_rows`, with ids in place of rows."""
        left_ids, right_ids = self._left.records.ids_or_rows, self._right.records.ids_or_rows
        labelled_pairs, skipped_count = self.read_labelled_rows(path, encoding)
        answers = [
            (left_ids.item(left_row), right_ids.item(right_row), to_optional_bool(label))
            for left_row, right_row, label in labelled_pairs.tolist()
        ]
        return answers, skipped_count

    def read_labelled_rows(self, source: InputSpec, encoding: str) -> tuple[Rows, int]:
        """Return the pairs in `source`, and how many were skipped as being about other rows.

        The pairs are (n, 3) int64: a row of the left table, one of the right table, and a label.
        A pair with hashes applies to the rows that have them, and one without to its ids.
        """
        left_ids, right_ids = self._left.records.ids_or_rows, self._right.records.ids_or_rows
        sheet = read_link_sheet(source, left_ids, right_ids, encoding)
        applicable = sheet
        if has_row_hashes(sheet):
            left, right = self._left.hashed_rows, self._right.hashed_rows
            applicable = select_applicable_answers(sheet, left, right)
        if not len(applicable):
            return np.empty((0, 3), np.int64), len(sheet)
        return parse_link_sheet(applicable, left_ids, right_ids), len(sheet) - len(applicable)

    def format_answer(self, left_row: int, right_row: int, label: int) -> str:
        """Return the line for a match `label` of a row of the left table and one of the right."""
        cells = [
            escape_formula(str(self._left.records.ids_or_rows.item(left_row))),
            escape_formula(str(self._right.records.ids_or_rows.item(right_row))),
            UNSURE_TEXT if label == UNSURE else label,
            self._left.row_hashes[left_row],
            self._right.row_hashes[right_row],
            self._tables_hash,
        ]
        return _format_rows([cells])

    def append_answer(self, path: Path, answer: LabelledPair) -> None:
        """Append `answer` to `path` durably. A failed write leaves the earlier answers intact."""
        left_id, right_id, is_match = answer
        line = self.format_answer(
            self._left.row_by_id[left_id],
            self._right.row_by_id[right_id],
            UNSURE if is_match is None else int(is_match),
        )
        try:
            rows = _read_rows(path)
            if rows[:1] == [_HEADER]:
                _append_line(path, line.encode())
            else:
                padded = [row + [""] * (len(_HEADER) - len(row)) for row in rows[1:]]
                _replace_content(path, _format_rows([_HEADER, *padded]) + line)
        except OSError as error:
            raise StorageError(
                f"cannot write {path}: {error.strerror or error}; it keeps the earlier answers, "
                f"and lacks only this line: {line.strip()}"
            ) from error


def read_labelled_pairs(source: InputSpec, left: RecordRows, right: RecordRows) -> Rows:
    """Return the pairs of `AnswerFiles.read_labelled_rows`, and warn of any that were skipped.

    For one table, `left is right`.
    """
    answer_files = AnswerFiles([left] if left is right else [left, right])
    labelled_pairs, skipped_count = answer_files.read_labelled_rows(source, "utf-8")
    if skipped_count:
        warnings.warn(
            "answers about rows that have changed, or are not in these tables, were left out: "
            f"{skipped_count:,}",
            skip_file_prefixes=PACKAGE_PREFIXES,
        )
    return labelled_pairs


def format_header() -> str:
    """Return the first line of a file of answers."""
    return _format_rows([_HEADER])


def remove_last_answer(path: Path) -> None:
    """Remove what `AnswerFiles.append_answer` last wrote to `path`, atomically."""
    try:
        _replace_content(path, _format_rows(_read_rows(path)[:-1]))
    except OSError as error:
        raise StorageError(
            f"cannot write {path}: {error.strerror or error}; it still has the last answer"
        ) from error


def is_answers_file(path: Path) -> bool:
    """Return whether `path` is a CSV file that is new, empty or in the format of answers."""
    if path.suffix.lower() != ".csv":
        return False
    if not path.exists():
        return True
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        first_line = next(filter(str.strip, file), "").strip()
    return first_line in ("", ",".join(PAIR_COLUMNS), ",".join(_HEADER))


def count_answers(path: Path) -> int:
    """Return the number of rows below the header of a file that `is_answers_file`."""
    return len(_read_rows(path)[1:])


def _read_rows(path: Path) -> list[list[str]]:
    if not path.exists():
        return []
    with translate_read_errors(path), path.open(encoding="utf-8-sig", newline="") as file:
        return [row for row in csv.reader(file) if any(map(str.strip, row))]


def _format_rows(rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def _append_line(path: Path, line: bytes) -> None:
    """Append all of `line` to the non-empty file at `path`, or none of it."""
    with path.open("a+b", buffering=0) as file:
        original_size = file.seek(-1, os.SEEK_END) + 1
        remaining = line if file.read(1) == b"\n" else b"\r\n" + line
        try:
            while remaining:
                remaining = remaining[file.write(remaining) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(original_size)
            raise


def _replace_content(path: Path, content: str) -> None:
    """Replace the file at `path` atomically."""
    target = path.resolve()
    temporary = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(content.encode())
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)

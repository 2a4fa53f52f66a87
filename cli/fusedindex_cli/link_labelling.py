"""The labelled pairs of the `link` command: from files, and from the user's answers."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fusedindex import UndoAnswer
from fusedindex_cli.output import (
    ProgressCallback,
    format_count,
    open_progress_bar,
    print_message,
)
from fusedindex_cli.prompts import QuitRequested, prompt_label, run_uninterrupted

if TYPE_CHECKING:
    from fusedindex.records import AnswerFiles

_ANSWERS_ENCODING = "utf-8"


@dataclass(frozen=True)
class LabellingOptions:
    """The sources of labelled pairs: a file, and the user's answers."""

    pairs_path: Annotated[
        str | None, Option("--pairs", metavar="FILE", help="Rows of left id, right id, match.")
    ] = None
    question_count: Annotated[
        int, Option("--ask", metavar="N", min=0, help="Answer up to this many questions.")
    ] = 0


class LabellingSession:
    """Prompts for labels, and appends each to a file: that of --pairs, if it is an answers file."""

    answers_path: Path  # set by `load_pairs` if there are questions to ask

    def __init__(self, labelling: LabellingOptions, answer_files: AnswerFiles) -> None:
        self.answer_count = 0
        self.prompt_seconds = 0.0  # spent waiting for the user
        self._labelling = labelling
        self._answer_files = answer_files
        self._bar_context = ExitStack()
        self._update_bar: ProgressCallback | None = None
        self._is_bar_open = False

    def load_pairs(
        self, table_paths: list[str], encoding: str
    ) -> list[tuple[int | str, int | str, bool | None]]:
        """Return the pairs of --pairs, and with --ask the saved answers about these tables."""
        from fusedindex.records import count_answers, is_answers_file

        pairs_path = self._labelling.pairs_path
        if not self._labelling.question_count:
            return self.read_pairs(pairs_path, encoding) if pairs_path else []
        if pairs_path and is_answers_file(Path(pairs_path)):
            pairs = []
            self.answers_path = Path(pairs_path)
        else:
            pairs = self.read_pairs(pairs_path, encoding) if pairs_path else []
            self.answers_path = self._choose_answers_path(table_paths)
        self.answers_path.open("ab").close()  # fails before any question if it is not writable
        if count_answers(self.answers_path):
            print_message(f"note: resuming from the answers in {self.answers_path}")
            pairs += self.read_pairs(self.answers_path, _ANSWERS_ENCODING)
        return pairs

    def report_progress(self, stage: str, completed: int, total: int) -> None:
        """Update the progress bar, which is opened again after each prompt."""
        if not self._is_bar_open:
            self._update_bar = self._bar_context.enter_context(open_progress_bar())
            self._is_bar_open = True
        if self._update_bar:
            self._update_bar(stage, completed, total)

    def close(self) -> None:
        """Remove the progress bar, and say where any answers are."""
        self._close_progress_bar()
        if self.answer_count:
            answer_count = format_count(self.answer_count, "answer")
            print_message(f"Saved {answer_count} in {self.answers_path}.")

    def _close_progress_bar(self) -> None:
        self._bar_context.close()
        self._is_bar_open = False

    def prompt_answer(self, left: Mapping[str, Any], right: Mapping[str, Any]) -> bool | None:
        """Return and save the user's label for `left` and `right`, whose first fields are ids."""
        self._close_progress_bar()
        start_time = time.perf_counter()
        title = f"Question {self.answer_count + 1} of {self._labelling.question_count}"
        try:
            is_match = prompt_label(title, left, right, can_undo=self.answer_count > 0)
        except UndoAnswer:
            run_uninterrupted(self._remove_answer)
            raise
        except QuitRequested:
            raise StopIteration from None  # tells `link` to ask no more
        finally:
            self.prompt_seconds += time.perf_counter() - start_time
        left_id, right_id = (next(iter(record.values())) for record in (left, right))
        run_uninterrupted(lambda: self._save_answer((left_id, right_id, is_match)))
        return is_match

    def _choose_answers_path(self, table_paths: list[str]) -> Path:
        stem = "-".join(Path(path).stem for path in table_paths)
        answers_path, other_path = self._answer_files.choose_path(stem)
        if other_path is not None and str(other_path) != self._labelling.pairs_path:
            print_message(
                f"note: {other_path} was not saved for these tables as they are now, so new "
                f"answers go to {answers_path}; to use its answers too, pass --pairs {other_path}"
            )
        return answers_path

    def read_pairs(
        self, path: str | Path, encoding: str
    ) -> list[tuple[int | str, int | str, bool | None]]:
        pairs, skipped_count = self._answer_files.read_answers(path, encoding)
        if skipped_count:
            print_message(
                f"note: skipped {format_count(skipped_count, 'answer')} in {path} about rows that "
                "have changed, or are not in these tables"
            )
        return pairs

    def _save_answer(self, answer: tuple[int | str, int | str, bool | None]) -> None:
        self._answer_files.append_answer(self.answers_path, answer)
        self.answer_count += 1

    def _remove_answer(self) -> None:
        from fusedindex.records import remove_last_answer

        remove_last_answer(self.answers_path)
        self.answer_count -= 1

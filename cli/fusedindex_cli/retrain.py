"""The `retrain` command, and its interactive labelling of stored items."""

import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option

import fusedindex
from fusedindex import InputError
from fusedindex_cli import options
from fusedindex_cli.inputs import read_items
from fusedindex_cli.options import InputOptions, SupervisionOptions
from fusedindex_cli.output import format_count, open_progress_bar, print_message, print_messages
from fusedindex_cli.prompts import QuitRequested, prompt_label, run_uninterrupted
from fusedindex_cli.queries import QueryOptions, read_query_arguments
from fusedindex_cli.summary import format_index_info

if TYPE_CHECKING:
    from fusedindex import FusedIndex


class _DisplayedItem(NamedTuple):
    """What a question shows of a stored item."""

    id: int | str
    metadata: dict[str, Any]

    @property
    def fields(self) -> dict[str, Any]:
        return {"id": self.id, **self.metadata}


def retrain_index(
    path: options.IndexPath,
    inputs: InputOptions,
    supervision: SupervisionOptions,
    query_options: QueryOptions,
    forget_queries: Annotated[
        bool, Option("--forget-queries", help="First erase the stored labelled queries.")
    ] = False,
    question_count: Annotated[
        int | None, Option("--ask", metavar="N", help="First answer up to this many questions.")
    ] = None,
    bits: Annotated[int | None, Option(metavar="N", help="A new code length.")] = None,
    allow_missing: options.AllowMissing = False,
    threads: options.Threads = None,
) -> None:
    """Retrain on all the pairs and labels so far, and re-encode every item.

    With -f it takes the features of all the items: for an index that keeps none, or to add one.

    \b
    Examples:
      fusedindex retrain shop.fidx --ask 20
      fusedindex retrain shop.fidx --pairs corrections.csv -f image=image.npy
      fusedindex retrain shop.fidx --query-pairs clicks.csv
    """
    if question_count is not None:
        answer_count = _collect_answers(path, question_count, inputs.has_paths, threads)
        if not answer_count:
            print_message("No question was answered.")
            has_query_change = query_options.query_pairs_path or forget_queries
            if not (supervision.has_source or inputs.has_paths or bits or has_query_change):
                return

    start_time = time.perf_counter()
    with (
        fusedindex.FusedIndex.edit(path, threads=threads) as index,
        open_progress_bar() as progress,
    ):
        encoding = inputs.encoding or options.DEFAULT_ENCODING
        if supervision_arguments := _read_supervision(index, supervision, encoding):
            index.remember(**supervision_arguments)
        if forget_queries:
            index.forget_queries()
        query_arguments = read_query_arguments(query_options, inputs, index, index.ids(), progress)
        items = None
        if inputs.has_paths:
            items = read_items(
                inputs,
                like=index,
                new_features=True,
                allow_missing=allow_missing,
                threads=threads,
                progress=progress,
            )
        index.retrain(
            features=items,
            labels=None if items is None else items.labels,
            **query_arguments,
            n_bits=bits,
            allow_missing=allow_missing,
            progress=progress,
        )
    print_message(f"Retrained {path} in {time.perf_counter() - start_time:.1f} s.")
    print_messages(["", *format_index_info(index.info())])


def _read_supervision(
    index: FusedIndex, supervision: SupervisionOptions, encoding: str
) -> dict[str, Any]:
    """Return the arguments of `index.remember` that `supervision` names, if any."""
    if supervision.use_directory_labels:
        from fusedindex.images import get_directory_labels

        return {"labels": get_directory_labels(index.ids())}
    from fusedindex.io import read_supervision

    return read_supervision(index.ids(), supervision.pairs_path, supervision.labels_path, encoding)


def _collect_answers(
    path: Path, question_count: int, has_features: bool, threads: int | None
) -> int:
    """Prompt for up to `question_count` labels, commit each immediately, and return their count."""
    with fusedindex.FusedIndex.load(path, threads=threads) as index:
        if not has_features and not index.info()["keep_features"]:
            raise InputError(f"{path} keeps no features: give them for all items with -f")
        questions = [
            (_read_displayed_item(index, left_id), _read_displayed_item(index, right_id))
            for left_id, right_id in index.questions(question_count)
        ]
    answer_count = 0
    try:
        while answer_count < len(questions):
            left, right = questions[answer_count]
            title = f"Question {answer_count + 1} of {len(questions)}"
            try:
                is_match = prompt_label(title, left.fields, right.fields, answer_count > 0)
                answer_count += 1
            except fusedindex.UndoAnswer:  # "unsure" replaces the stored label until the next
                answer_count -= 1
                (left, right), is_match = questions[answer_count], None
            run_uninterrupted(partial(_save_answer, path, left, right, is_match))
    except QuitRequested:
        pass
    except KeyboardInterrupt:
        saved_count = format_count(answer_count, "answer")
        print_message(f"Saved {saved_count}. To train on them: fusedindex retrain {path}")
        raise
    return answer_count


def _read_displayed_item(index: FusedIndex, item_id: int | str) -> _DisplayedItem:
    columns = index.metadata([item_id])
    metadata = {name: value for name, [value] in columns.items() if value is not None}
    return _DisplayedItem(item_id, metadata)


def _save_answer(
    path: Path, left: _DisplayedItem, right: _DisplayedItem, is_match: bool | None
) -> None:
    """Commit `is_match`, unless another writer has removed or changed `left` or `right`."""
    with fusedindex.FusedIndex.edit(path) as index:
        is_unchanged = all(
            item.id in index and _read_displayed_item(index, item.id) == item
            for item in (left, right)
        )
        if is_unchanged:
            index.remember(pairs=[(left.id, right.id, is_match)])
        else:
            print_message(
                f"note: {left.id!r} or {right.id!r} has changed, so this answer is not applied"
            )

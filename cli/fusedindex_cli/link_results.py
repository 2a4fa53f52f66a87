"""The files that `link` writes, and its report against known matches."""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fusedindex import InputError
from fusedindex_cli.output import format_count

if TYPE_CHECKING:
    from fusedindex import Links, PairEvaluation

_MAX_TERMINAL_PAIRS = 10  # of each kind of error


@dataclass(frozen=True)
class ResultOptions:
    """What to do with the links, beside printing them."""

    output_path: Annotated[
        Path | None,
        Option(
            "-o",
            "--output",
            metavar="FILE",
            help="Write the rows with their groups: .csv, .parquet, .jsonl or .xlsx.",
        ),
    ] = None
    is_merged: Annotated[
        bool, Option("--merge", help="With --output, write one row for each group.")
    ] = False
    review_path: Annotated[
        Path | None,
        Option(
            "--review", metavar="PAGE.html", help="Write a page of pairs to label in a browser."
        ),
    ] = None
    truth_path: Annotated[
        str | None,
        Option("--truth", metavar="PAIRS", help="Known matches, to score the result against."),
    ] = None

    def __post_init__(self) -> None:
        if self.is_merged and not self.output_path:
            raise InputError("--merge needs --output FILE")

    def validate_paths(self, inputs: Sequence[str | Path], other_outputs: Sequence[Path]) -> None:
        """Raise unless the files can be written, and are none of `inputs` or `other_outputs`."""
        from fusedindex.io import validate_output_path, validate_table_path
        from fusedindex.review import validate_page_path

        inputs = [*inputs, *filter(None, [self.truth_path])]
        if self.output_path:
            validate_table_path(self.output_path, inputs)
        if self.review_path:
            validate_output_path(validate_page_path(self.review_path), inputs)
        paths = [*other_outputs, *filter(None, [self.output_path, self.review_path])]
        real_paths = list(map(os.path.realpath, paths))
        for path, real_path in zip(paths, real_paths, strict=True):
            if real_paths.count(real_path) > 1:
                raise InputError(f"two results would be written to {path}: name another file")

    def write_files(self, links: Links) -> dict[str, str]:
        """Write the requested files, and return their fields of the summary."""
        fields = {}
        if self.output_path:
            links.write_groups(self.output_path, merge=self.is_merged)
            fields["output"] = str(self.output_path)
        if self.review_path:
            pair_count = format_count(links.write_review(self.review_path), "pair")
            fields["review"] = f"{self.review_path}, with {pair_count}: give its answers to --pairs"
        return fields


def format_evaluation(evaluation: PairEvaluation, truth_path: str) -> Iterator[str]:
    """Yield the lines of `evaluation`. On a terminal, only the first wrong pairs are listed."""
    scores = {"precision": evaluation.precision, "recall": evaluation.recall, "F1": evaluation.f1}
    score_texts = (
        f"{name} {'undefined' if score is None else f'{score:.3f}'}"
        for name, score in scores.items()
    )
    yield f"Against {truth_path}: {', '.join(score_texts)}."
    if evaluation.is_complete:
        yield "It lists only matches, so any other link counts as false."
    else:
        yield "It lists non-matches, so only its own pairs count."

    limit = _MAX_TERMINAL_PAIRS if sys.stderr.isatty() else None
    for noun, pairs in (
        ("false link", evaluation.false_matches),
        ("missed link", evaluation.missed_matches),
    ):
        yield format_count(len(pairs), noun) + (":" if pairs else ".")
        yield from (f"  {left_id}  {right_id}" for left_id, right_id in pairs[:limit])
        if limit and len(pairs) > limit:
            yield f"  and {len(pairs) - limit:,} more: 2> FILE lists all"

"""The `duplicates` command: listing groups or pairs, and moving redundant copies of photos."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

import fusedindex
from fusedindex import InputError
from fusedindex_cli import options
from fusedindex_cli.output import (
    OutputFormat,
    format_count,
    iter_chunks_with_metadata,
    print_message,
    write_chunks,
    write_ids,
    write_rows,
)
from fusedindex_cli.parsing import parse_where
from fusedindex_cli.search import create_contact_sheet

if TYPE_CHECKING:
    from fusedindex import DuplicateGroups, DuplicatePairs, FusedIndex
    from fusedindex.images import CleanupPlan, Relocation, RelocationReport
    from fusedindex_cli.images import ContactSheet

type Groups = Sequence[Sequence[int | str]]


def find_duplicates(
    path: options.IndexPath,
    radius: Annotated[
        int | None,
        Option(metavar="BITS", help="The largest distance.  [default: learned from the pairs]"),
    ] = None,
    list_pairs: Annotated[
        bool, Option("--pairs", help="List the pairs, with their distances.")
    ] = False,
    list_redundant: Annotated[
        bool, Option("--drop", help="List only the ids that could be removed.")
    ] = False,
    destination: Annotated[
        Path | None,
        Option(
            "--move-to", metavar="DIRECTORY", help="Move the photos that --drop would list there."
        ),
    ] = None,
    reference_directories: Annotated[
        list[Path] | None,
        Option(
            "--reference", metavar="DIRECTORY", help="Photos never to move or drop. Repeatable."
        ),
    ] = None,
    page_path: Annotated[
        Path | None,
        Option("--review", metavar="PAGE.html", help="Write a page on which to choose photos."),
    ] = None,
    decisions_path: Annotated[
        Path | None,
        Option("--decisions", metavar="FILE", help="Use the groups that such a page has saved."),
    ] = None,
    where: options.Where = None,
    sheet_path: options.ContactSheetPath = None,
    output_format: options.Format = "table",
    threads: options.Threads = None,
) -> None:
    """List groups of near-duplicates.

    Every item of a group matches the first, which is the one to keep: of photos, the best copy.

    \b
    Examples:
      fusedindex duplicates holiday.fidx --plot sheet.png
      fusedindex duplicates holiday.fidx --move-to copies/ --reference holiday/album/
      fusedindex duplicates holiday.fidx --review review.html
      fusedindex duplicates holiday.fidx --decisions review.decisions.jsonl --move-to copies/
      fusedindex duplicates shop.fidx --radius 8 --drop --format jsonl > drop.jsonl
    """
    if list_pairs + list_redundant + bool(destination) > 1:
        raise InputError("give only one of --pairs, --drop and --move-to")
    if list_pairs and reference_directories:
        raise InputError("--reference applies to groups, not to --pairs")
    if decisions_path and (list_pairs or page_path or where or radius is not None):
        raise InputError(
            "--decisions gives the groups: leave out --pairs, --radius, --where and --review"
        )
    if page_path:
        from fusedindex.review import validate_page_path

        if list_pairs or destination:
            raise InputError("give only one of --pairs, --move-to and --review")
        validate_page_path(page_path)
    open_index = fusedindex.FusedIndex.edit if destination else fusedindex.FusedIndex.load
    with open_index(path, threads=threads) as index:
        info = index.info()
        has_photos = options.get_extractor_kind(info["layout"]) == "images"
        if (destination or reference_directories) and not has_photos:
            raise InputError("--move-to and --reference need an index that was built with --images")
        if (page_path or decisions_path) and not has_photos:
            raise InputError(
                "--review and --decisions need an index that was built with --images: "
                "for records, use `link --review`"
            )
        item_filter = parse_where(where, info["columns"])
        sheet = create_contact_sheet(sheet_path, index)
        if list_pairs:
            _report_pairs(index.duplicate_pairs(radius, where=item_filter), sheet, output_format)
            return

        # This removes the items that an interrupted run has moved, so it precedes the search.
        relocation = _start_relocation(index, destination) if destination else None
        groups: Groups
        if decisions_path:
            groups = _read_reviewed_groups(decisions_path, index)
        else:
            groups = found_groups = index.duplicates(radius, where=item_filter)
        if has_photos:
            plan = _plan_cleanup(index, groups, reference_directories or [], bool(decisions_path))
            redundant_ids = [copy.id for copy in plan.redundant]
        else:
            redundant_ids = [item_id for group in groups for item_id in group[1:]]
        if decisions_path:
            group_count = format_count(len(groups), "reviewed group")
            print_message(
                f"{group_count}, with {format_count(len(redundant_ids), 'item')} to drop."
            )
        else:
            _print_summary(found_groups, "group", len(redundant_ids))
        if page_path:
            _write_review_page(page_path, index, groups, plan)
        if sheet:
            sheet.draw_groups(groups, "group", has_keepers=True)

        if relocation is None:
            if list_redundant:
                _write_id_list(redundant_ids, output_format)
            else:
                _write_groups(index, groups, set(redundant_ids), output_format)
            return
        report = relocation.move_copies(plan.redundant)
    # The report may exit with a failure, which must not discard the commit of the moved items.
    _report_relocation(report, str(destination), output_format)


def _report_pairs(
    pairs: DuplicatePairs, sheet: ContactSheet | None, output_format: OutputFormat
) -> None:
    _print_summary(pairs, "pair", None)
    if sheet:
        id_pairs = [(left_id, right_id) for left_id, right_id, _ in pairs]
        sheet.draw_groups(id_pairs, "pair", has_keepers=False)
    write_rows(["a", "b", "distance"], pairs, output_format)


def _start_relocation(index: FusedIndex, destination: Path) -> Relocation:
    """Return the relocation to `destination`, after completing any that was interrupted."""
    from fusedindex.images import Relocation

    relocation = Relocation(index, destination)
    if moved_ids := relocation.finish_interrupted():
        photo_count = format_count(len(moved_ids), "photo")
        print_message(f"note: an earlier run has moved {photo_count} already")
    return relocation


def _read_reviewed_groups(path: Path, index: FusedIndex) -> Groups:
    """Return the groups of the decisions at `path`, and print why any copy is left out of them."""
    from fusedindex.images import read_decisions

    decisions = read_decisions(path, index)
    for item_id, reason in decisions.skipped.items():
        print_message(f"note: {item_id} stays: {reason}")
    return decisions.groups


def _write_review_page(path: Path, index: FusedIndex, groups: Groups, plan: CleanupPlan) -> None:
    from fusedindex.images import write_review_page

    write_review_page(path, index, groups, plan)
    print_message(f"Wrote {path}: pass the file that it saves to --decisions.")


def _plan_cleanup(
    index: FusedIndex, groups: Groups, reference_directories: Sequence[Path], is_reviewed: bool
) -> CleanupPlan:
    """Return the plan for `groups` of photos, and print why each retained copy stays."""
    from fusedindex.images import plan_cleanup

    plan = plan_cleanup(index, groups, reference_directories, is_reviewed=is_reviewed)
    for item_id, reason in plan.retained.items():
        print_message(f"note: {item_id} stays: {reason}")
    if reference_directories:
        file_count = format_count(len(plan.reference_ids), "other file")
        print_message(f"note: --reference keeps {file_count}")
    return plan


def _print_summary(
    result: DuplicateGroups | DuplicatePairs, noun: str, redundant_count: int | None
) -> None:
    """Print the size of `result`, counted as `noun`, and its estimated precision and recall."""
    message = f"{format_count(len(result), noun)} within {format_count(result.radius, 'bit')}"
    if redundant_count is not None:
        message += f", with {format_count(redundant_count, 'item')} to drop"
    print_message(f"{message}.")
    estimates = [
        f"{name} {value:.2f}"
        for name, value in (("precision", result.precision), ("recall", result.recall))
        if value is not None
    ]
    if estimates:
        print_message(f"Estimated {', '.join(estimates)}.")
    if result.withheld:
        print_message(f"note: {result.withheld}")


def _write_groups(
    index: FusedIndex,
    groups: Groups,
    redundant_ids: set[int | str],
    output_format: OutputFormat,
) -> None:
    """Write one row for each item of `groups`, with its metadata."""
    has_records = options.get_extractor_kind(index.info()["layout"]) == "records"
    group_names: list[int | str] = []
    ids: list[int | str] = []
    for group_number, group in enumerate(groups, 1):
        # A group of records is named by its first id, as in the output of `link`.
        group_names += [group[0] if has_records else group_number] * len(group)
        ids += group
    is_kept = [item_id not in redundant_ids for item_id in ids]
    columns = {"group": group_names, "id": ids, "keep": is_kept}
    write_chunks(iter_chunks_with_metadata(index, columns), output_format)


def _write_id_list(ids: Sequence[int | str], output_format: OutputFormat) -> None:
    if output_format == "table":
        write_ids(ids)
    else:
        write_rows(["id"], zip(ids), output_format)


def _report_relocation(
    report: RelocationReport, destination: str, output_format: OutputFormat
) -> None:
    """Print the moved ids, and why any other copy was not moved. Exit with 1 after an I/O error."""
    _write_id_list(report.moved_ids, output_format)
    for item_id, reason in report.failures.items():
        print_message(f"warning: {item_id} was not moved: {reason}")
    photo_count = format_count(len(report.moved_ids), "photo")
    sidecar_count = format_count(report.sidecar_count, "sidecar file")
    print_message(f"Moved {photo_count} and {sidecar_count} to {destination}.")
    if any(isinstance(error, OSError) for error in report.failures.values()):
        raise Exit(1)

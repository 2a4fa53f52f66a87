"""The `link` command, which matches the records of tables."""

import time
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import fusedindex
from fusedindex_cli import options
from fusedindex_cli.inputs import read_records
from fusedindex_cli.link_labelling import LabellingOptions, LabellingSession
from fusedindex_cli.link_results import ResultOptions, format_evaluation
from fusedindex_cli.options import TableOptions
from fusedindex_cli.output import (
    TABLE_DECIMALS,
    format_count,
    iter_chunks,
    print_message,
    print_messages,
    write_chunks,
)
from fusedindex_cli.summary import format_fields, format_shares

if TYPE_CHECKING:
    from fusedindex import Links

_OUTPUT_CHUNK_SIZE = 1 << 16  # rows; printing converts a chunk's cells to Python objects


@dataclass(frozen=True)
class RuleOptions:
    """What is known about the matches."""

    source_column: Annotated[
        str | None, Option(metavar="COLUMN", help="The column that names each row's source.")
    ] = None
    require_equal: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Never match two different values of it. Repeatable."),
    ] = None
    match_on: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Always match equal values of it. Repeatable."),
    ] = None
    one_to_one: Annotated[
        bool,
        Option("--one-to-one", help="Give a record one link, or a group one record per source."),
    ] = False
    min_probability: Annotated[
        float, Option(metavar="P", help="The minimum probability of a link.")
    ] = 0.5


def link_tables(
    table_paths: Annotated[
        list[str],
        Argument(
            metavar="TABLE...",
            help="Two tables are linked. One, or three or more, are deduplicated.",
            show_default=False,
        ),
    ],
    rules: RuleOptions,
    labelling: LabellingOptions,
    results: ResultOptions,
    table_options: TableOptions,
    save_path: Annotated[
        Path | None,
        Option("--save", metavar="INDEX", help="Save an index of the groups, or of the 2nd table."),
    ] = None,
    index_path: Annotated[
        Path | None,
        Option("--index", metavar="INDEX", help="Add the records to the groups of this index."),
    ] = None,
    overwrite: options.Overwrite = False,
    output_format: options.Format = "table",
    seed: options.Seed = 0,
    threads: options.Threads = None,
    cluster_address: options.ClusterAddress = None,
) -> None:
    """Match the records of two tables, or find the duplicates in one or in several.

    Each answer is saved immediately. The next --ask about the same tables resumes from them.

    \b
    Examples:
      fusedindex link shop.csv catalogue.csv --ask 50 --format csv > links.csv
      fusedindex link customers.xlsx --output clean.xlsx --merge
      fusedindex link crm.csv shop.csv billing.csv --require-equal country --save all.fidx
      fusedindex link this_week.csv --index all.fidx --output groups.csv
      fusedindex link 'people/*.parquet' --cluster local --output groups.parquet
    """
    from fusedindex.records import PreparedTables

    start_time = time.perf_counter()
    if save_path and index_path:
        raise fusedindex.InputError("--index saves its changes itself: leave --save out")
    if cluster_address and index_path:
        raise fusedindex.InputError("a cluster cannot add records to --index: leave --cluster out")
    if save_path:
        fusedindex.check_destination(save_path, overwrite=overwrite)
    input_paths = [*table_paths, *filter(None, [labelling.pairs_path])]
    saved_paths = list(filter(None, [save_path, index_path]))
    results.validate_paths(input_paths, saved_paths)
    encoding = table_options.encoding or options.DEFAULT_ENCODING

    # An index commits last, so the command can be repeated after any failure.
    editing = (
        fusedindex.FusedIndex.edit(index_path, threads=threads) if index_path else nullcontext()
    )
    with editing as index, options.connect_cluster(cluster_address) as client:
        tables = read_records(table_paths, table_options, index, rules.source_column, client)
        prepared_tables = PreparedTables(tables)
        answer_files = prepared_tables.create_answer_files(
            source_column=rules.source_column,
            rule_columns=[*(rules.require_equal or ()), *(rules.match_on or ())],
            index=index,
        )
        session = LabellingSession(labelling, answer_files)
        truth_pairs = session.read_pairs(results.truth_path, encoding) if results.truth_path else []
        pairs = session.load_pairs(table_paths, encoding)
        if labelling.question_count:
            results.validate_paths([session.answers_path], saved_paths)
        with closing(session):
            links = fusedindex.link(
                prepared_tables,
                source_column=rules.source_column,
                require_equal=rules.require_equal or (),
                match_on=rules.match_on or (),
                index=index,
                pairs=pairs,
                ask=session.prompt_answer,
                budget=labelling.question_count,
                one_to_one=rules.one_to_one,
                min_probability=rules.min_probability,
                seed=seed,
                threads=threads,
                progress=session.report_progress,
            )
        if save_path:
            links.index.save(save_path, overwrite=overwrite)
        saved_fields = {"index": str(saved_paths[0])} if saved_paths else {}
        saved_fields |= results.write_files(links)
        stored_count = 0 if index is None else len(index) - sum(table.count for table in tables)
    elapsed_seconds = time.perf_counter() - start_time - session.prompt_seconds
    row_counts = [*filter(None, [stored_count]), *(table.count for table in tables)]
    _print_summary(links, row_counts, elapsed_seconds, saved_fields)
    print_messages(f"Group {old} was merged into {new}." for old, new in links.merged_groups)
    if results.truth_path:
        print_messages(format_evaluation(links.evaluate_pairs(truth_pairs), results.truth_path))
    if results.output_path and output_format == "table":
        return

    columns = links.as_columns()
    if output_format == "table":
        columns["probability"] = columns["probability"].round(TABLE_DECIMALS)
    write_chunks(iter_chunks(columns, _OUTPUT_CHUNK_SIZE), output_format)


def _print_summary(
    links: Links, row_counts: list[int], elapsed_seconds: float, saved_fields: dict[str, str]
) -> None:
    if links.groups is None:
        result = f"{format_count(len(links), 'link')} between"
    else:
        group_count = format_count(len(links.groups), "group")
        result = f"{group_count}, with {format_count(len(links), 'duplicate')}, among"
    counts_text = " and ".join(f"{count:,}" for count in row_counts)
    print_message(f"Found {result} {counts_text} records in {elapsed_seconds:.1f} s.")

    if links.pairs:
        supervision = format_count(len(links.pairs), "labelled pair")
    else:
        supervision = "no labels: --ask 20 would improve on that"
    fields = {"learned from": supervision, "columns": format_shares(links.columns)}
    if links.withheld:
        fields["precision"] = f"not known: {links.withheld}"
    else:
        fields["precision"] = f"about {links.precision:.2f}"
        fields["recall"] = f"about {links.recall:.2f}"
    print_messages(format_fields(fields | saved_fields))

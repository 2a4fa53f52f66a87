"""The commands that measure retrieval quality: `evaluate` and `compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import fusedindex
from fusedindex import InputError
from fusedindex_cli import options
from fusedindex_cli.inputs import get_supervision_arguments, read_items
from fusedindex_cli.options import InputOptions, SupervisionOptions
from fusedindex_cli.output import (
    OutputFormat,
    open_progress_bar,
    print_message,
    write_record,
    write_rows,
)
from fusedindex_cli.queries import QueryOptions, list_item_ids, read_queries, read_query_arguments
from fusedindex_cli.summary import format_fields

if TYPE_CHECKING:
    from fusedindex import Collection, Report

_DEFAULT_CUTOFF = 10

Cutoff = Annotated[int, Option("-k", metavar="N", help="The cutoff for precision and recall.")]


def evaluate_index(
    path: options.IndexPath,
    inputs: InputOptions,
    supervision: SupervisionOptions,
    query_options: QueryOptions,
    query_labels_path: Annotated[
        str | None, Option("--query-labels", metavar="FILE", help="The queries' labels.")
    ] = None,
    k: Cutoff = _DEFAULT_CUTOFF,
    plot_path: options.PlotPath = None,
    allow_missing: options.AllowMissing = False,
    output_format: options.Format = "table",
    threads: options.Threads = None,
) -> None:
    """Score an index on items with known matches.

    The items query each other, unless -q gives queries. Training items overestimate the quality.
    With --query-pairs alone, its queries search the stored items.

    \b
    Examples:
      fusedindex evaluate photos.fidx -f test.npz --labels test.npz --plot report.png
      fusedindex evaluate shop.fidx --query-pairs clicks.csv
    """
    if query_labels_path and not query_options.has_query_files:
        raise InputError("--query-labels needs the queries' features, with -q")
    has_query_pairs = query_options.query_pairs_path is not None
    if has_query_pairs and (query_labels_path or supervision.has_source):
        raise InputError("--query-pairs cannot be combined with other pairs or labels")
    _validate_plot_option(plot_path)
    index = fusedindex.FusedIndex.load(path, threads=threads)
    with open_progress_bar() as progress:
        items = None
        if inputs.has_paths or not has_query_pairs:
            items = read_items(
                inputs,
                supervision,
                like=index,
                allow_missing=allow_missing,
                threads=threads,
                progress=progress,
            )
        if items is None:
            arguments = read_query_arguments(query_options, inputs, index, index.ids(), progress)
        elif has_query_pairs:
            item_ids = list_item_ids(items)
            arguments = read_query_arguments(query_options, inputs, index, item_ids, progress)
            arguments["ids"] = items.ids
        else:
            arguments = _require_supervision(items)
            if query_options.has_query_files:
                queries = read_queries(query_options, inputs, index, progress, query_labels_path)
                if queries.labels is None:
                    raise InputError("give the queries' labels with --query-labels")
                arguments |= {"queries": queries, "query_labels": queries.labels}
        report = index.evaluate(
            items, **arguments, k=k, allow_missing=allow_missing, progress=progress
        )
    _write_report(report, output_format)
    if plot_path:
        report.plot(plot_path)
        print_message(f"Drew {plot_path}.")


def compare_methods(
    inputs: InputOptions,
    supervision: SupervisionOptions,
    methods: Annotated[
        list[str] | None,
        Option("--method", metavar="NAME", help="Repeatable.  [default: auto, fusion, itq, lsh]"),
    ] = None,
    bits: Annotated[
        list[int] | None, Option(metavar="N", help="Repeatable.  [default: 64, 256]")
    ] = None,
    k: Cutoff = _DEFAULT_CUTOFF,
    open_set: options.OpenSet = None,
    seed: options.Seed = 0,
    plot_path: options.PlotPath = None,
    allow_missing: options.AllowMissing = False,
    output_format: options.Format = "table",
    threads: options.Threads = None,
) -> None:
    """Compare methods, code lengths and single features.

    Each is evaluated on held-out items, with cosine on the float features as the baseline.

    \b
    Example:
      fusedindex compare -f data.npz --labels data.npz --method auto --method itq --bits 64
    """
    _validate_plot_option(plot_path)
    with open_progress_bar() as progress:
        items = read_items(
            inputs, supervision, allow_missing=allow_missing, threads=threads, progress=progress
        )
        comparison = fusedindex.compare(
            items,
            **_require_supervision(items),
            methods=methods,
            bits=bits,
            k=k,
            open_set=open_set,
            allow_missing=allow_missing,
            seed=seed,
            threads=threads,
            progress=progress,
        )
    print_message(
        f"Trained on {comparison.n_trained:,} items, evaluated on {comparison.n_held_out:,} others."
    )
    rows = comparison.rows
    if output_format == "table":
        _write_comparison_table(rows, k)
    else:
        write_rows(list(rows[0]), (list(row.values()) for row in rows), output_format)
    if plot_path:
        comparison.plot(plot_path)
        print_message(f"Drew {plot_path}.")


def _require_supervision(items: Collection) -> dict[str, Any]:
    """Return the `pairs` or `labels` argument for `items`. Raise if they have neither."""
    arguments = get_supervision_arguments(items)
    if not arguments:
        raise InputError("specify which items match: --pairs, --labels or --label-column")
    if "pairs" in arguments:
        print_message(
            "note: in mean average precision and at k, a match that the pairs omit counts as a "
            "non-match"
        )
    return arguments


def _validate_plot_option(path: Path | None) -> None:
    if path:
        from fusedindex.evaluation import validate_plot_path

        validate_plot_path(path)


def _write_report(report: Report, output_format: OutputFormat) -> None:
    print_message(
        f"{report.n_queries:,} queries among {report.n_items:,} items, at {report.n_bits} bits."
    )
    metrics = {
        "mean average precision": report.mean_average_precision,
        f"precision at {report.k}": report.precision_at_k,
        f"recall at {report.k}": report.recall_at_k,
        f"nDCG at {report.k}": report.ndcg,
        "reciprocal rank": report.reciprocal_rank,
        "precision-recall area": report.pr_area,
        "ROC area": report.roc_area,
    }
    lines = format_fields({name: _format_metric(value) for name, value in metrics.items()})
    write_record(report.to_dict(), output_format, lines)


def _write_comparison_table(rows: list[dict[str, Any]], k: int) -> None:
    """Write `rows` with abbreviated headers and rounded metrics. Their notes go to stderr."""
    metric_headers = {
        "mean_average_precision": "mAP",
        "precision_at_k": f"P@{k}",
        "recall_at_k": f"R@{k}",
        "pr_area": "PR",
        "roc_area": "ROC",
    }
    table_rows = []
    for row in rows:
        metrics = [_format_metric(row[key]) for key in metric_headers]
        seconds = row["train_seconds"] and round(row["train_seconds"], 1)
        table_rows.append([row["method"], row["feature"] or "all", row["bits"], *metrics, seconds])
    headers = ["method", "feature", "bits", *metric_headers.values(), "seconds"]
    write_rows(headers, table_rows, "table")
    for row in rows:
        if row["note"]:
            print_message(f"note: {row['method']} at {row['bits']} bits: {row['note']}")


def _format_metric(value: float | None) -> str | None:
    return None if value is None else f"{value:.4f}"

"""The `explain` command, which shows why two stored records match or do not."""

import math
from typing import Annotated

from typer import Argument

import fusedindex
from fusedindex_cli import options
from fusedindex_cli.output import TABLE_DECIMALS, print_message, write_chunks
from fusedindex_cli.parsing import parse_ids


def explain_pair(
    path: options.IndexPath,
    left_id: Annotated[str, Argument(metavar="ID", help="A record.", show_default=False)],
    right_id: Annotated[str, Argument(metavar="ID", help="Any other.", show_default=False)],
    output_format: options.Format = "table",
    threads: options.Threads = None,
) -> None:
    """Show why two records match, or do not: each column's values and its weight.

    A positive weight is evidence of a match. The weights add up to the pair's log-odds.

    \b
    Example:
      fusedindex link customers.csv --save customers.fidx
      fusedindex explain customers.fidx c17 c204
    """
    from fusedindex.records import explain_stored_pair

    index = fusedindex.FusedIndex.load(path, threads=threads)
    ids = parse_ids([left_id, right_id], index.info()["id_type"])
    columns = explain_stored_pair(index, *ids).to_pydict()
    weights = columns["weight"]
    if output_format == "table":
        columns["weight"] = [round(weight, TABLE_DECIMALS) + 0.0 for weight in weights]  # no -0.0
    elif output_format != "csv":  # JSON has no infinity
        columns["weight"] = [weight if math.isfinite(weight) else str(weight) for weight in weights]
    write_chunks([columns], output_format)
    print_message(_format_result(sum(weights), columns["column"][-1]))


def _format_result(log_odds: float, last_row: str) -> str:
    """`last_row` names the label or the rule that makes `log_odds` infinite, if they are."""
    if math.isinf(log_odds):
        result = "match" if log_odds > 0 else "non-match"
        if last_row == "pair label":
            return f"The pair is labelled as a {result}."
        return f"The rule {last_row} makes the pair a {result}."
    probability = (1 + math.tanh(log_odds / 2)) / 2
    return (
        f"The weights add up to log-odds of {log_odds:.2f}: "
        f"a match probability of {probability:.{TABLE_DECIMALS}f}."
    )

"""`link`, which matches the records of two tables, or groups those of any number."""

import warnings
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np

from fusedindex.errors import InputError
from fusedindex.index import FusedIndex
from fusedindex.io.options import ColumnSpec, list_columns
from fusedindex.io.partitions import LOCAL_EXECUTOR
from fusedindex.io.paths import locate_input
from fusedindex.records.coding import DEFAULT_RECORD_BITS
from fusedindex.records.estimates import MIN_ANSWERS
from fusedindex.records.incremental_link import link_into_index
from fusedindex.records.link_job import LinkJob, read_table_features, validate_index
from fusedindex.records.link_pipeline import link_tables
from fusedindex.records.linked_tables import PairSource
from fusedindex.records.links import Links
from fusedindex.records.prepared_tables import PreparedTables
from fusedindex.records.questions import Labeller
from fusedindex.records.rules import Rules
from fusedindex.records.table import TableSource
from fusedindex.training.methods import resolve_method
from fusedindex.training.settings import TrainingSettings
from fusedindex.types import Progress
from fusedindex.validation import check_integer, check_n_bits, check_threads


def link(
    left: TableSource | PreparedTables,
    right: TableSource | None = None,
    *more_tables: TableSource,
    source_column: str | None = None,
    require_equal: str | Sequence[str] = (),
    match_on: str | Sequence[str] = (),
    index: FusedIndex | None = None,
    metadata_columns: Sequence[ColumnSpec] = (),
    ignore_columns: Sequence[ColumnSpec] = (),
    pairs: PairSource | None = None,
    ask: Labeller | None = None,
    budget: int = 100,
    one_to_one: bool = False,
    min_probability: float = 0.5,
    n_bits: int = DEFAULT_RECORD_BITS,
    seed: int = 0,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Links:
    """Match the records of `left` with those of `right`, or group those of one or more tables.

    Two tables give links, unless there is a `source_column` or an `index`. All else gives groups.

    left, right, more_tables: what `Records` takes, `Records`, or `{**Records(table), "name":
        vectors}`. Records without ids are identified by their row numbers from 0. `PreparedTables`
        stand for all of them.
    source_column: names each row's source. Without it, each of three or more tables is one.
    require_equal: columns of which no link or group has two different non-empty values.
    match_on: columns whose equal non-empty values match, unless a label or another rule forbids it.
    index: an index of groups, to which the records are added in memory. Its rules, sources and
        model apply, and its groups are split only by a label.
    metadata_columns, ignore_columns: as for `Records`. Only one table needs to have each.
    pairs: a path, a data frame, or rows of (left id, right id, match).
    ask: is called with two records as dicts, up to `budget` times, and returns True, False, or
        None for unsure. It may raise `StopIteration` to end the questions, or `UndoAnswer`.
    one_to_one: whether each record has at most one match; or with sources, whether a group has at
        most one record of each.
    min_probability: a pair is linked if its match probability is higher.
    n_bits, seed, threads: as for `FusedIndex`. An `index` keeps its own `n_bits` and `seed`.
    progress: is called with the name of a stage, its completed steps and its total steps.
    """
    if (
        not isinstance(min_probability, int | float | np.number)
        or not 0 <= float(min_probability) <= 1
    ):
        raise InputError(f"min_probability must be from 0 to 1, not {min_probability!r:.80}")
    validate_index(index, LOCAL_EXECUTOR)  # before it is used to read the tables
    budget = check_integer(budget, "budget", 0)
    seed = check_integer(seed, "seed", 0)
    threads = check_threads(threads)
    settings = TrainingSettings(
        resolve_method("auto"), check_n_bits(n_bits), seed, None, True, threads
    )

    other_tables = [*([] if right is None else [right]), *more_tables]
    column_lists = list_columns(metadata_columns), list_columns(ignore_columns)
    if not isinstance(left, PreparedTables):
        sources = [left, *other_tables]
        left = PreparedTables(
            read_table_features(sources, *column_lists, source_column, index, LOCAL_EXECUTOR)
        )
    elif other_tables or any(column_lists):
        raise InputError(
            "PreparedTables are all the tables, and are read already: pass no other table, "
            "metadata_columns or ignore_columns"
        )
    validate_index(index, left.executor)
    job = LinkJob(
        tables=left,
        source_column=source_column,
        rules=Rules(list_columns(require_equal), list_columns(match_on), bool(one_to_one)),
        pairs=pairs,
        pairs_paths=_list_pairs_paths(pairs),
        ask=ask if budget else None,
        budget=budget,
        min_probability=float(min_probability),
        settings=settings,
        progress=progress,
    )
    links, counts = link_tables(job) if index is None else link_into_index(job, index)
    if links.withheld and counts.has_many_uncertain_pairs:
        warnings.warn(
            f"{counts.doubtful:,} pairs are in doubt: to decide them, answer "
            f"{MIN_ANSWERS} questions or more with ask= (--ask {MIN_ANSWERS})",
            stacklevel=2,
        )
    return links


def _list_pairs_paths(pairs: PairSource | None) -> list[Path]:
    if not isinstance(pairs, str | PathLike):
        return []
    return [path.absolute() for path in locate_input(pairs).paths]

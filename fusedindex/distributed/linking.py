"""Linking tables that the workers read and hold. The client has ids and numbers for each row."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from distributed import Client

import fusedindex
from fusedindex.distributed.cluster import get_worker_addresses
from fusedindex.distributed.executor import DaskExecutor
from fusedindex.errors import InputError
from fusedindex.io.options import ColumnSpec, list_columns
from fusedindex.records.coding import DEFAULT_RECORD_BITS
from fusedindex.records.link_job import read_table_features, validate_index
from fusedindex.records.linked_tables import PairSource
from fusedindex.records.links import Links
from fusedindex.records.prepared_tables import PreparedTables
from fusedindex.records.questions import Labeller
from fusedindex.records.table import Records
from fusedindex.types import Progress

type TablePath = str | PathLike[str]

_PARTITION_ROWS = 100_000


def read_records(client: Client, *paths: TablePath, **options: Any) -> list[Records]:
    """Return `Records.from_tables(paths, **options)`, read and held by the workers of `client`.

    paths: CSV or Parquet files, or directories or globs of their shards.
    """
    return Records.from_tables(paths, executor=_create_executor(client), **options)


def link(
    client: Client,
    left: TablePath | Records,
    right: TablePath | Records | None = None,
    *more_tables: TablePath | Records,
    source_column: str | None = None,
    require_equal: str | Sequence[str] = (),
    match_on: str | Sequence[str] = (),
    index: None = None,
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
    """Return the result of `fusedindex.link` for these arguments, computed by `client`.

    The methods of the result that read records need `client` to be open.

    left, right, more_tables: paths as for `read_records`, or its results.
    index: is not supported.
    threads: those of the client.
    """
    executor = _create_executor(client)
    validate_index(index, executor)
    tables = [left, *([] if right is None else [right]), *more_tables]
    column_lists = list_columns(metadata_columns), list_columns(ignore_columns)
    prepared = PreparedTables(
        read_table_features(tables, *column_lists, source_column, None, executor)
    )
    if prepared.executor != executor:
        raise InputError(
            "the tables were not read by this client: pass their paths, or the results of "
            "distributed.read_records"
        )
    return fusedindex.link(
        prepared,
        source_column=source_column,
        require_equal=require_equal,
        match_on=match_on,
        pairs=pairs,
        ask=ask,
        budget=budget,
        one_to_one=one_to_one,
        min_probability=min_probability,
        n_bits=n_bits,
        seed=seed,
        threads=threads,
        progress=progress,
    )


def _create_executor(client: Client) -> DaskExecutor:
    get_worker_addresses(client)  # raises at once if there is no worker
    return DaskExecutor(_PARTITION_ROWS, client=client)

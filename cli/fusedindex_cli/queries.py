"""The options that name queries and their labels, and reading those."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fusedindex import InputError
from fusedindex_cli.inputs import read_items
from fusedindex_cli.options import DEFAULT_ENCODING, InputOptions, SupervisionOptions
from fusedindex_cli.output import ProgressCallback

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from fusedindex import Collection, FusedIndex


@dataclass(frozen=True)
class QueryOptions:
    """Queries that are not items, and the items that they match."""

    query_pairs_path: Annotated[
        str | None,
        Option(
            "--query-pairs",
            metavar="FILE",
            help="A header, then rows of query, item, match. The query is its text, or its id or "
            "row in -q or --query-records.",
        ),
    ] = None
    query_paths: Annotated[
        list[str] | None,
        Option("-q", "--query", metavar="[NAME=]FILE", help="Query features, read as -f is."),
    ] = None
    query_records_path: Annotated[
        str | None,
        Option("--query-records", metavar="FILE", help="The queries' text, in one column."),
    ] = None

    @property
    def has_query_files(self) -> bool:
        return bool(self.query_paths or self.query_records_path)


def read_queries(
    query_options: QueryOptions,
    inputs: InputOptions,
    index: FusedIndex | None,
    progress: ProgressCallback | None,
    labels_path: str | None = None,
) -> Collection:
    """Read the files of `query_options` for `index`, with the table options of `inputs`."""
    query_inputs = replace(
        inputs,
        feature_paths=query_options.query_paths,
        records_path=query_options.query_records_path,
        image_paths=None,
        ids_path=None,
    )
    if query_options.query_pairs_path:  # the items' columns are not those of a log
        query_inputs = replace(
            query_inputs,
            id_column=None,
            label_column=None,
            metadata_columns=None,
            ignore_columns=None,
            keep_columns=None,
        )
    supervision = SupervisionOptions(labels_path=labels_path)
    return read_items(query_inputs, supervision, like=index, allow_missing=True, progress=progress)


def read_query_arguments(
    query_options: QueryOptions,
    inputs: InputOptions,
    index: FusedIndex | None,
    item_ids: NDArray[Any],
    progress: ProgressCallback | None,
) -> dict[str, Any]:
    """Return `queries` and `query_pairs` as keyword arguments, or neither.

    index: the trained index that the queries are for, if there is one yet.
    item_ids: what the file of pairs calls the items.
    """
    path = query_options.query_pairs_path
    if path is None:
        if query_options.has_query_files:
            raise InputError("give the items that the queries match with --query-pairs")
        return {}
    from fusedindex.io import read_query_pairs

    queries = query_ids = None
    if query_options.has_query_files:
        queries = read_queries(query_options, inputs, index, progress)
        query_ids = list_item_ids(queries)
    pairs, texts = read_query_pairs(path, query_ids, item_ids, inputs.encoding or DEFAULT_ENCODING)
    return {"queries": texts if queries is None else queries, "query_pairs": pairs}


def list_item_ids(items: Collection) -> NDArray[Any]:
    """Return the ids of `items`, or without any their rows."""
    import numpy as np

    return np.arange(items.n_items) if items.ids is None else items.ids

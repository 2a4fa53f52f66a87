"""Reading the feature files, records and photos that the options name."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import fusedindex
from fusedindex import InputError
from fusedindex_cli.options import InputOptions, SupervisionOptions, TableOptions
from fusedindex_cli.output import ProgressCallback, print_message

if TYPE_CHECKING:
    from distributed import Client

    from fusedindex import Collection, FusedIndex, Images, Records

_NO_SUPERVISION = SupervisionOptions()
_QUERY_TEXT_COLUMN = "text of the query"
# With --records these options apply to that table, and not to the feature files.
_COLUMN_ARGUMENTS = ("id_column", "metadata_columns", "ignore_columns", "keep_columns")


def read_items(
    inputs: InputOptions,
    supervision: SupervisionOptions = _NO_SUPERVISION,
    *,
    like: FusedIndex | None = None,
    metadata_path: str | None = None,
    query_texts: Sequence[str] | None = None,
    upsert: bool | None = None,
    new_features: bool = False,
    allow_missing: bool = False,
    threads: int | None = None,
    client: Client | None = None,
    progress: ProgressCallback | None = None,
) -> Collection:
    """Read the items of `inputs`, or `query_texts` as records, and print the reader's remarks.

    `like` and `new_features` are as for `read_features`. `upsert` is None unless the items are to
    be added to `like`; if it is False, the photos that `like` holds unchanged are omitted.
    """
    if not inputs.has_paths and not query_texts:
        raise InputError("name at least one feature file with -f, or give --records or --images")
    table = {_QUERY_TEXT_COLUMN: query_texts} if query_texts else inputs.records_path
    table_arguments = inputs.get_table_arguments()
    labels_path, label_column = supervision.labels_path, inputs.label_column
    extracted: Records | Images | None = None
    unchanged_ids: set[Any] = set()

    if table is not None:
        if inputs.image_paths:
            raise InputError("give --records or --images, not both")
        extracted = _read_labelled_records(table, inputs, like)
        for name in _COLUMN_ARGUMENTS:
            table_arguments.pop(name, None)
        if label_column:
            labels_path = f"{table}:{label_column}"
        label_column = None
    elif inputs.image_paths:
        from fusedindex_cli.images import read_photos

        target_index = None if upsert is None else like
        extracted, unchanged_ids = read_photos(
            inputs.image_paths, target_index, bool(upsert), threads, client, progress
        )

    items = fusedindex.read_features(
        inputs.feature_paths or [],
        labels=labels_path,
        pairs=supervision.pairs_path,
        ids=inputs.ids_path,
        metadata=metadata_path,
        label_column=label_column,
        codes=inputs.has_codes,
        allow_missing=allow_missing,
        like=like,
        new_features=new_features,
        described=extracted,
        progress=progress,
        **table_arguments,
    )
    _print_remarks(items.remarks)

    if supervision.use_directory_labels:
        from fusedindex.images import get_directory_labels

        items = replace(items, labels=get_directory_labels(items.ids))
    if inputs.image_paths and like is not None and upsert is False:
        from fusedindex.images import remove_unchanged

        items = remove_unchanged(items, unchanged_ids, like)
    return items


def read_records(
    tables: Sequence[Any],
    table_options: TableOptions,
    like: FusedIndex | None = None,
    source_column: str | None = None,
    client: Client | None = None,
) -> list[Records]:
    """Read each of `tables`, a path or a mapping of columns, and print the reader's remarks."""
    arguments = {
        "like": like,
        "source_column": source_column,
        **table_options.get_table_arguments(),
    }
    if client is None:
        records = fusedindex.Records.from_tables(tables, **arguments)
    else:
        from fusedindex import distributed

        records = distributed.read_records(client, *tables, **arguments)
    for table in records:
        _print_remarks(table.remarks)
    return records


def get_supervision_arguments(items: Collection) -> dict[str, Any]:
    """Return the `pairs` or the `labels` of `items` as keyword arguments, or neither.

    If there are pairs, a label column is only excluded from the features.
    """
    if items.codes is not None:
        raise InputError("the file holds ready codes, which only build, add and search accept")
    if items.pairs is not None:
        return {"pairs": items.pairs}
    if items.labels is not None:
        return {"labels": items.labels}
    if items.unused:
        suggestions = " or ".join(dict.fromkeys(items.unused))
        raise InputError(
            f"the input seems to contain labels or pairs: pass {suggestions}; or to train without "
            "them, select the features as FILE:NAME,NAME or use --ignore-column"
        )
    return {}


def _read_labelled_records(table: Any, inputs: InputOptions, like: FusedIndex | None) -> Records:
    """Read `table`. Its label column is never compared: it is metadata, unless it is ignored."""
    from fusedindex.io import get_excluded_columns, is_covered

    metadata_columns = list(inputs.metadata_columns or ())
    if inputs.label_column:
        ignored_columns = list(inputs.ignore_columns or ())
        if like is not None:
            ignored_columns += get_excluded_columns(like.info()["layout"])
        if not is_covered(inputs.label_column, ignored_columns):
            metadata_columns.append(inputs.label_column)
    [records] = read_records([table], replace(inputs, metadata_columns=metadata_columns), like)
    return records


def _print_remarks(remarks: Iterable[str]) -> None:
    for remark in remarks:
        print_message(f"note: {remark}")

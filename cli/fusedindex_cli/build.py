"""The commands that create and change an index: `build`, `train`, `add` and `remove`."""

import shlex
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import fusedindex
from fusedindex import InputError
from fusedindex_cli import options
from fusedindex_cli.inputs import get_supervision_arguments, read_items
from fusedindex_cli.options import InputOptions, SupervisionOptions
from fusedindex_cli.output import (
    ProgressCallback,
    format_count,
    open_progress_bar,
    print_message,
    print_messages,
)
from fusedindex_cli.parsing import parse_ids
from fusedindex_cli.queries import QueryOptions, list_item_ids, read_query_arguments
from fusedindex_cli.summary import format_index_info

if TYPE_CHECKING:
    from distributed import Client

    from fusedindex import Collection, FusedIndex

_METHOD_NAMES = "auto, fusion, reliability, ndom, random, lsh, itq, spectral, mfkh, mfh or chms"


@dataclass(frozen=True)
class TrainingOptions:
    """The options that `build` and `train` share."""

    bits: Annotated[
        int | None,
        Option(metavar="N", help="The code length, a multiple of 8.  [default: 256; records 1024]"),
    ] = None
    method: Annotated[str, Option(metavar="NAME", help=f"One of {_METHOD_NAMES}.")] = "auto"
    keep_features: Annotated[
        bool, Option("--keep-features", help="Store the features too, for rescoring and retrain.")
    ] = False
    open_set: options.OpenSet = None
    seed: options.Seed = 0
    allow_missing: options.AllowMissing = False
    overwrite: options.Overwrite = False
    threads: options.Threads = None
    cluster_address: options.ClusterAddress = None


def build_index(
    path: options.IndexPath,
    inputs: InputOptions,
    supervision: SupervisionOptions,
    query_options: QueryOptions,
    *,
    metadata_path: options.MetadataPath = None,
    training: TrainingOptions,
) -> None:
    """Train on feature files, records or photos, and index their items.

    \b
    Examples:
      fusedindex build holiday.fidx --images holiday/
      fusedindex build shop.fidx --records shop.csv
      fusedindex build photos.fidx -f gist.npy -f sift.npy --labels labels.csv
      fusedindex build shop.fidx -f text.csv -f image.parquet --id-column sku --pairs pairs.csv
    """
    index, items = _create_index(
        path,
        inputs,
        supervision,
        query_options,
        training,
        store_items=True,
        metadata_path=metadata_path,
    )
    detects_copies = index.info()["layout"].get("described", {}).get("copies")
    if detects_copies:
        _print_summary(index, ["duplicates", str(path)])
    else:
        first_id = 0 if items.ids is None else items.ids.item(0)
        _print_summary(index, ["search", str(path), "--id", str(first_id)])


def train_index(
    path: options.IndexPath,
    inputs: InputOptions,
    supervision: SupervisionOptions,
    query_options: QueryOptions,
    training: TrainingOptions,
) -> None:
    """Train an empty index, to add items to later.

    \b
    Example:
      fusedindex train photos.fidx -f sample.npz --labels sample.npz
    """
    index, _ = _create_index(path, inputs, supervision, query_options, training, store_items=False)
    _print_summary(index, ["add", str(path), *inputs.to_command_line()])


def _create_index(
    path: Path,
    inputs: InputOptions,
    supervision: SupervisionOptions,
    query_options: QueryOptions,
    training: TrainingOptions,
    *,
    store_items: bool,
    metadata_path: str | None = None,
) -> tuple[FusedIndex, Collection]:
    """Read `inputs`, train, add the items if `store_items`, and save the index at `path`."""
    start_time = time.perf_counter()
    # The options and the destination are validated before any input is read.
    index = fusedindex.FusedIndex(
        training.bits,
        training.method,
        training.seed,
        threads=training.threads,
        keep_features=training.keep_features or None,
    )
    fusedindex.check_destination(path, overwrite=training.overwrite)
    with (
        open_progress_bar() as progress,
        options.connect_cluster(training.cluster_address) as client,
    ):
        items = read_items(
            inputs,
            supervision,
            metadata_path=metadata_path,
            allow_missing=training.allow_missing,
            threads=training.threads,
            client=client,
            progress=progress,
        )
        query_arguments = _read_training_queries(query_options, inputs, items, progress)
        if not store_items:
            _train_on_items(index, items, query_arguments, training, client, progress)
            index.save(path, overwrite=training.overwrite)
        elif items.codes is not None:
            index = fusedindex.FusedIndex.from_code_collection(items, threads=training.threads)
            index.save(path, overwrite=training.overwrite)
        else:
            _train_on_items(index, items, query_arguments, training, client, progress)
            index = _save_with_items(index, path, items, training, client, progress)
    action = "Built" if store_items else "Trained"
    print_message(f"{action} {path} in {time.perf_counter() - start_time:.1f} s.")
    return index, items


def _read_training_queries(
    query_options: QueryOptions,
    inputs: InputOptions,
    items: Collection,
    progress: ProgressCallback | None,
) -> dict[str, Any]:
    """Return the arguments of `train` for `query_options`. They name rows, as `items.pairs` do."""
    if query_options == QueryOptions():
        return {}
    if items.codes is not None:
        raise InputError("ready codes have no encoder, so they cannot learn from --query-pairs")
    item_ids = list_item_ids(items)
    arguments = read_query_arguments(query_options, inputs, None, item_ids, progress)
    row_by_id = {item_id: row for row, item_id in enumerate(item_ids.tolist())}
    pairs = [
        (query, row_by_id[item_id], match) for query, item_id, match in arguments["query_pairs"]
    ]
    return {**arguments, "query_pairs": pairs}


def _train_on_items(
    index: FusedIndex,
    items: Collection,
    query_arguments: dict[str, Any],
    training: TrainingOptions,
    client: Client | None,
    progress: ProgressCallback | None,
) -> None:
    """Train `index` on `items`, which the workers of `client` read if there is one."""
    supervision_arguments = get_supervision_arguments(items) | query_arguments
    if not supervision_arguments:
        if options.get_extractor_kind(items.layout) == "images":
            print_message("note: no labels or pairs, so training uses edited copies of the photos")
        else:
            print_message(
                "note: no --pairs, --labels or --label-column, so training is unsupervised"
            )
    features: Any = items
    if client is not None:
        from fusedindex import distributed

        features = distributed.spread(client, items, allow_missing=training.allow_missing)
    index.train(
        features,
        **supervision_arguments,
        open_set=training.open_set,
        allow_missing=training.allow_missing,
        progress=progress,
    )


def _save_with_items(
    index: FusedIndex,
    path: Path,
    items: Collection,
    training: TrainingOptions,
    client: Client | None,
    progress: ProgressCallback | None,
) -> FusedIndex:
    """Save the trained `index` with `items` at `path`, and return the saved index."""
    if client is None:
        index.add(
            items,
            items.ids,
            items.metadata,
            allow_missing=training.allow_missing,
            progress=progress,
        )
        index.save(path, overwrite=training.overwrite)
        return index
    from fusedindex import distributed

    return distributed.build(
        client,
        index,
        path,
        items,
        items.ids,
        items.metadata,
        overwrite=training.overwrite,
        allow_missing=training.allow_missing,
        progress=progress,
    )


def _print_summary(index: FusedIndex, next_arguments: list[str]) -> None:
    """Print the summary of `index`, and suggest the command with `next_arguments`."""
    next_command = shlex.join(["fusedindex", *next_arguments])
    print_messages(["", *format_index_info(index.info()), "", f"Next: {next_command}"])


def add_items(
    path: options.IndexPath,
    inputs: InputOptions,
    metadata_path: options.MetadataPath = None,
    upsert: Annotated[
        bool, Option("--upsert", help="Replace the items whose ids are in the index.")
    ] = False,
    prune: Annotated[
        bool, Option("--prune", help="Then remove the photos whose files no longer exist.")
    ] = False,
    allow_missing: options.AllowMissing = False,
    threads: options.Threads = None,
    cluster_address: options.ClusterAddress = None,
) -> None:
    """Add items: all of them, or on any failure none.

    Of photos, only the new and the changed ones are added.

    \b
    Examples:
      fusedindex add holiday.fidx --images holiday/
      fusedindex add photos.fidx -f gist=new_gist.npy -f sift=new_sift.npy --ids new_names.txt
    """
    if prune and not inputs.image_paths:
        raise InputError("--prune requires --images")
    allow_replace = upsert or bool(inputs.image_paths)  # a changed photo replaces its item
    with (
        open_progress_bar() as progress,
        options.connect_cluster(cluster_address) as client,
        _open_for_adding(path, client, threads) as index,
    ):
        items = read_items(
            inputs,
            like=index,
            metadata_path=metadata_path,
            upsert=upsert,
            allow_missing=allow_missing,
            threads=threads,
            client=client,
            progress=progress,
        )
        previous_count = len(index)
        if items.codes is not None:
            if client is not None:
                raise InputError("ready codes need no encoding: omit --cluster")
            index.add_codes(items.codes, items.ids, items.metadata, upsert=upsert)
        elif items.n_items and client is None:
            store = index.upsert if allow_replace else index.add
            store(items, items.ids, items.metadata, allow_missing=allow_missing, progress=progress)
        elif items.n_items:
            from fusedindex import distributed

            index = distributed.add(
                client,
                path,
                items,
                items.ids,
                items.metadata,
                upsert=allow_replace,
                allow_missing=allow_missing,
                progress=progress,
            )
    has_replaced = len(index) < previous_count + items.n_items
    action = "Added or replaced" if upsert or has_replaced else "Added"
    _print_change(action, items.n_items, path, index)
    if prune:
        _prune_deleted_photos(path)
    elif inputs.image_paths and (deleted_ids := _find_deleted_photos(index)):
        print_message(
            f"note: --prune would remove {len(deleted_ids):,} whose files no longer exist, "
            f"such as {deleted_ids[0]}"
        )


def _open_for_adding(
    path: Path, client: Client | None, threads: int | None
) -> AbstractContextManager[FusedIndex]:
    """Open `path` for editing; or read-only with a `client`, since `distributed.add` commits."""
    if client is None:
        return fusedindex.FusedIndex.edit(path, threads=threads)
    return nullcontext(fusedindex.FusedIndex.load(path))


def _find_deleted_photos(index: FusedIndex) -> list[int | str]:
    """Return the ids of the photos in `index` whose files no longer exist."""
    from fusedindex.images import IndexedFiles

    return IndexedFiles.from_index(index).list_missing()


def _prune_deleted_photos(path: Path) -> None:
    with fusedindex.FusedIndex.edit(path) as index:
        deleted_ids = _find_deleted_photos(index)
        index.remove(deleted_ids)
    _print_change("Removed", len(deleted_ids), path, index)


def remove_items(
    path: options.IndexPath,
    ids: Annotated[
        list[str] | None, Argument(metavar="[ID]...", help="The items to remove.")
    ] = None,
    ids_path: Annotated[
        str | None, Option("--ids", metavar="FILE", help="A file of more ids.")
    ] = None,
    encoding: options.Encoding = None,
) -> None:
    """Remove items by id.

    \b
    Examples:
      fusedindex remove photos.fidx cat.jpg dog.jpg
      fusedindex remove photos.fidx --ids drop.jsonl
    """
    if not ids and not ids_path:
        raise InputError("name the items to remove, or a file of ids with --ids")
    with fusedindex.FusedIndex.edit(path) as index:
        id_texts = list(ids or ())
        if ids_path:
            from fusedindex.io import read_ids

            file_ids = read_ids(ids_path, like=index, encoding=encoding or options.DEFAULT_ENCODING)
            id_texts += map(str, file_ids.tolist())
        unique_ids = parse_ids(list(dict.fromkeys(id_texts)), index.info()["id_type"])
        previous_count = len(index)
        index.remove(unique_ids)
    _print_change("Removed", previous_count - len(index), path, index)


def _print_change(action: str, item_count: int, path: Path, index: FusedIndex) -> None:
    print_message(f"{action} {format_count(item_count, 'item')}. {path} holds {len(index):,}.")

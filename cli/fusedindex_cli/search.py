"""The `search` command."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import fusedindex
from fusedindex import InputError
from fusedindex_cli import options
from fusedindex_cli.inputs import read_items
from fusedindex_cli.options import InputOptions
from fusedindex_cli.output import TABLE_DECIMALS, OutputFormat, open_progress_bar, write_chunks
from fusedindex_cli.parsing import Filter, parse_ids, parse_where

if TYPE_CHECKING:
    import numpy as np
    from distributed import Client
    from numpy.typing import NDArray

    from fusedindex import Collection, FusedIndex, Hits
    from fusedindex_cli.images import ContactSheet

_DEFAULT_K = 10
_MAX_BATCH_HITS = 1 << 18  # held in memory at a time
_MAX_BATCH_QUERIES = 4096


@dataclass(frozen=True)
class SearchOptions:
    """The options that select and order the hits of a query."""

    k: Annotated[
        int | None, Option("-k", metavar="N", help="The number of hits per query.  [default: 10]")
    ] = None
    radius: Annotated[
        int | None, Option(metavar="BITS", help="Instead of -k: all hits within this distance.")
    ] = None
    rescore: Annotated[
        bool | None,
        Option(
            "--rescore/--no-rescore",
            help="Rerank more candidates by a finer score.  [default: if features are kept]",
        ),
    ] = None
    recall: Annotated[
        float | None,
        Option(metavar="SHARE", help="Search approximately, with this recall, such as 0.95."),
    ] = None
    offset: Annotated[
        int, Option(metavar="N", help="Skip this many hits of each query.", show_default=False)
    ] = 0
    weight_texts: Annotated[
        list[str] | None,
        Option("--weight", metavar="FEATURE=W", help="A feature's share of the score. Repeatable."),
    ] = None
    min_probability: Annotated[
        float | None, Option(metavar="P", help="Only the hits that are this likely to match.")
    ] = None

    def __post_init__(self) -> None:
        if self.radius is not None and (self.k is not None or self.rescore or self.recall):
            raise InputError("--radius cannot be combined with -k, --rescore or --recall")
        if self.radius is not None and (self.offset or self.needs_scores):
            raise InputError(
                "--radius cannot be combined with --offset, --weight or --min-probability"
            )

    @property
    def hit_count(self) -> int:
        return _DEFAULT_K if self.k is None else self.k

    @property
    def needs_scores(self) -> bool:
        return bool(self.weight_texts) or self.min_probability is not None

    @property
    def is_by_relevance(self) -> bool:
        """Whether a text query needs no code, unlike one by distance."""
        return self.radius is None and self.rescore is not False

    def get_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments of `search` and `neighbors`."""
        return {
            "offset": self.offset,
            "weights": dict(map(_parse_weight, self.weight_texts)) if self.weight_texts else None,
            "min_probability": self.min_probability,
            "rescore": self.rescore,
            "recall": self.recall,
        }


def _parse_weight(text: str) -> tuple[str, float]:
    name, _, number = text.rpartition("=")
    with suppress(ValueError):
        if name:
            return name, float(number)
    raise InputError(f"--weight expects FEATURE=NUMBER, such as record=0.7, got {text!r}")


def search_index(
    path: options.IndexPath,
    inputs: InputOptions,
    search: SearchOptions,
    id_texts: Annotated[
        list[str] | None, Option("--id", metavar="ID", help="Query by a stored item. Repeatable.")
    ] = None,
    query_texts: Annotated[
        list[str] | None, Option("--text", metavar="TEXT", help="Query by text. Repeatable.")
    ] = None,
    where: options.Where = None,
    sheet_path: options.ContactSheetPath = None,
    output_format: options.Format = "table",
    threads: options.Threads = None,
    cluster_address: options.ClusterAddress = None,
) -> None:
    """Find the items nearest to each query.

    A query is a record, a photo, a stored item, or a row of some or all of the feature files.

    \b
    Examples:
      fusedindex search shop.fidx --text "sony 40in lcd tv"
      fusedindex search shop.fidx --text "quiet fridge" -f minilm=query.npy --offset 10
      fusedindex search holiday.fidx --images beach.jpg --plot hits.png
      fusedindex search photos.fidx -f gist=query.npy -k 5
      fusedindex search shop.fidx --id A17 --where brand=acme --where 'price<100' --format csv
    """
    has_other_items = inputs.records_path or inputs.image_paths
    has_features = inputs.has_paths or query_texts
    if bool(id_texts) == bool(has_features) or (query_texts and has_other_items):
        raise InputError(
            "give the queries either as files (-f, --records, --images), with --text or with --id"
        )
    if not all(text.strip() for text in query_texts or ()):
        raise InputError("--text must not be blank")
    with options.connect_cluster(cluster_address) as client:
        index = _load_index(path, client, threads)
        info = index.info()
        sheet = create_contact_sheet(sheet_path, index)
        if id_texts and search.rescore and not info["keep_features"]:
            raise InputError("--rescore needs the query's features: give them with -f")
        item_filter = parse_where(where, info["columns"])

        queries: Collection | list[Any]
        if id_texts:
            queries = parse_ids(id_texts, info["id_type"])
            batches = _search_by_ids(index, queries, search, item_filter)
        elif query_texts and not inputs.has_paths and search.is_by_relevance:
            queries = query_texts
            batches = _search_by_texts(index, query_texts, search, item_filter)
        else:
            queries, codes = _read_queries(index, inputs, query_texts, threads)
            if queries.codes is not None and (search.rescore or search.needs_scores):
                raise InputError("--rescore needs the query's features, not codes, as scores do")
            if queries.codes is None and search.rescore is None and search.radius is None:
                search = replace(search, rescore=info["keep_features"] or None)
            batches = _search_by_features(index, queries, codes, search, item_filter)
        if sheet:
            batches = sheet.draw_hits(batches, queries)
        chunks = (_convert_to_columns(batch, output_format) for batch in batches)
        write_chunks(chunks, output_format)


def create_contact_sheet(path: Path | None, index: FusedIndex) -> ContactSheet | None:
    """Return the contact sheet of `--plot path` for `index`, or None without that option."""
    if path is None:
        return None
    from fusedindex_cli.images import ContactSheet

    return ContactSheet(path, index)


def _load_index(path: Path, client: Client | None, threads: int | None) -> FusedIndex:
    if client is None:
        return fusedindex.FusedIndex.load(path, threads=threads)
    from fusedindex import distributed

    return distributed.load(client, path)


def _read_queries(
    index: FusedIndex, inputs: InputOptions, query_texts: list[str] | None, threads: int | None
) -> tuple[Collection, NDArray[np.uint8]]:
    """Return the queries of `inputs` or `query_texts`, and their codes `(n, n_bits // 8)`."""
    with open_progress_bar() as progress:
        queries = read_items(
            inputs,
            like=index,
            query_texts=query_texts,
            allow_missing=True,
            threads=threads,
            progress=progress,
        )
        if queries.codes is not None:
            return queries, queries.codes
        return queries, index.encode(queries, allow_missing=True, progress=progress)


def _search_by_ids(
    index: FusedIndex, ids: list[Any], search: SearchOptions, where: Filter | None
) -> Iterator[list[Hits]]:
    """Yield the hits of the stored items `ids`, as one batch."""
    if search.radius is not None:
        yield index.neighbors_radius(ids, search.radius, where=where)
    else:
        yield [index.neighbors(ids, search.hit_count, where=where, **search.get_arguments())]


def _search_by_texts(
    index: FusedIndex, texts: list[str], search: SearchOptions, where: Filter | None
) -> Iterator[list[Hits]]:
    """Yield the hits of `texts`, as one batch, without importing the readers of tables."""
    yield [index.search(texts, search.hit_count, where=where, **search.get_arguments())]


def _search_by_features(
    index: FusedIndex,
    queries: Collection,
    codes: NDArray[np.uint8],
    search: SearchOptions,
    where: Filter | None,
) -> Iterator[list[Hits]]:
    """Yield the hits of `queries`, whose codes are `codes`, in batches that bound the memory."""
    k = search.hit_count
    batch_size = max(1, min(_MAX_BATCH_QUERIES, _MAX_BATCH_HITS // max(k + search.offset, 1)))
    query_ids = range(len(codes)) if queries.ids is None else queries.ids
    for start in range(0, len(codes), batch_size):
        rows = slice(start, start + batch_size)
        if search.radius is not None:
            hits_by_query = index.search_codes_radius(codes[rows], search.radius, where=where)
            for row, hits in enumerate(hits_by_query, start):
                hits.queries = query_ids[row : row + 1]
            yield hits_by_query
            continue
        if search.rescore or search.needs_scores:
            features = {name: source[rows] for name, source in queries.items()}
            hits = index.search(features, k, where=where, **search.get_arguments())
        else:
            hits = index.search_codes(
                codes[rows], k, offset=search.offset, where=where, recall=search.recall
            )
        hits.queries = query_ids[rows]
        yield [hits]


def _convert_to_columns(batch: list[Hits], output_format: OutputFormat) -> dict[str, Any]:
    """Return the columns of `Hits.to_arrow()` for `batch`, without the cost of importing Arrow."""
    from fusedindex.items import build_hit_columns

    columns = build_hit_columns(batch)
    if output_format == "table":
        # Without scores, a column of either name is metadata, which is never rounded.
        if batch[0].scores is not None:
            columns["score"] = columns["score"].round(TABLE_DECIMALS)
        if batch[0].probabilities is not None:
            columns["probability"] = columns["probability"].round(TABLE_DECIMALS)
    return columns

"""The result types of searches and duplicate detection."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fusedindex.conversion import widen_floats
from fusedindex.types import Array, Distances, Floats, Rows

if TYPE_CHECKING:
    import pyarrow as pa

type MetadataReader = Callable[[Array], Mapping[str, Array]]  # from ids to each column's values


class Hit(NamedTuple):
    """One row of `Hits.to_arrow`. `query` is the query's id, or else its row; `rank` is from 1."""

    query: int | str
    rank: int
    id: int | str
    distance: int
    score: float | None
    probability: float | None
    metadata: dict[str, Any]


@dataclass(slots=True, eq=False)
class Hits:
    """The results of a search, nearest first, or by descending `scores` after rescoring.

    The arrays are `(n_queries, k)`, or 1-D for one query of a radius search. If some queries have
    fewer hits than others, they are masked arrays. Iterating gives each `Hit`, query after query.

    ids: int64, or `str` objects.
    distances: int32 Hamming distances.
    scores: present after rescoring.
    probabilities: of a match, present if the scorer is calibrated.
    queries: the ids of the queries, if they have any.
    offset: the number of hits that each query skipped.
    """

    ids: Array
    distances: Distances
    scores: Floats | None = None
    probabilities: Floats | None = None
    queries: Sequence[int | str] | Array | None = field(default=None, kw_only=True)
    offset: int = field(default=0, kw_only=True)
    read_metadata: MetadataReader | None = field(default=None, kw_only=True, repr=False)
    _compute_distances: Callable[[], Distances] | None = field(default=None, init=False, repr=False)

    @staticmethod
    def defer_distances(ids: Array, scores: Floats, compute: Callable[[], Distances]) -> Hits:
        """Return hits whose `distances` are the result of `compute`, called at their first use."""
        hits = Hits.__new__(Hits)
        hits.ids, hits.scores, hits.probabilities, hits.offset = ids, scores, None, 0
        hits.queries = hits.read_metadata = None
        hits._compute_distances = compute
        return hits

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """Return the slots with `distances` computed, since their function cannot be pickled."""
        slots = {member.name: getattr(self, member.name) for member in fields(self)}
        return None, slots | {"_compute_distances": None}

    if not TYPE_CHECKING:  # a type checker would accept any attribute

        def __getattr__(self, name: str) -> Distances:
            if name != "distances":
                raise AttributeError(f"'Hits' object has no attribute {name!r}")
            self.distances = self._compute_distances()
            return self.distances

    @staticmethod
    def from_ragged(hit_counts: Rows, *columns: Array | None) -> Hits:
        """Return the hits whose four `columns` list `hit_counts` values for each query in turn."""
        is_hit = np.arange(hit_counts.max()) < hit_counts[:, None]

        def pad_column(values: Array) -> Any:
            if is_hit.all():
                return values.reshape(is_hit.shape)
            padding = {"i": -1, "f": np.nan}.get(values.dtype.kind)
            padded = np.full(is_hit.shape, padding, values.dtype)
            padded[is_hit] = values
            return np.ma.masked_array(padded, ~is_hit, fill_value=padding)

        arrays: list[Any] = [None if values is None else pad_column(values) for values in columns]
        return Hits(*arrays)

    @property
    def counts(self) -> Rows:
        """`(n_queries,)`: the number of hits of each query."""
        if hasattr(self.ids, "mask"):
            return np.asarray(np.ma.count(self.ids, axis=1))
        query_count, k = np.atleast_2d(self.ids).shape
        return np.full(query_count, k)

    def __len__(self) -> int:
        """Return the number of hits of all the queries."""
        return int(self.counts.sum())

    def __iter__(self) -> Iterator[Hit]:
        columns = _build_ranking_columns([self])
        metadata = self.read_metadata(columns["id"]) if self.read_metadata else {}
        absent = np.full(len(columns["id"]), None)
        hit_columns = (columns.get(name, absent).tolist() for name in Hit._fields[:-1])
        for row, values in enumerate(zip(*hit_columns, strict=True)):
            yield Hit._make((*values, {name: column[row] for name, column in metadata.items()}))

    def to_arrow(self) -> pa.Table:
        """Return a row per hit: `query`, `rank`, `id`, `distance`, `score`, `probability`.

        The metadata columns follow.
        """
        import pyarrow as pa

        columns = {
            name: values.tolist() if values.dtype == object else values
            for name, values in build_hit_columns([self]).items()
        }
        return pa.table(columns)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the metadata of the hits, instead of the index that `read_metadata` references."""
        reader = None
        if self.read_metadata:
            reader = partial(_get_cached_metadata, self.read_metadata(_flatten_hits(self.ids)))
        constructor = partial(Hits, queries=self.queries, offset=self.offset, read_metadata=reader)
        return constructor, (self.ids, self.distances, self.scores, self.probabilities)


def _get_cached_metadata(metadata: Mapping[str, Array], _ids: Array) -> Mapping[str, Array]:
    return metadata


def _flatten_hits(array: Array) -> Array:
    return np.ma.compressed(array) if hasattr(array, "mask") else array.ravel()


def build_hit_columns(results: Sequence[Hits]) -> dict[str, Array]:
    """Return the columns of `Hits.to_arrow` for all the `results` of one search."""
    columns, read_metadata = _build_ranking_columns(results), results[0].read_metadata
    return append_metadata_columns(columns, read_metadata(columns["id"]) if read_metadata else {})


def _build_ranking_columns(results: Sequence[Hits]) -> dict[str, Array]:
    def concatenate_field(name: str) -> Array:
        return np.concatenate([_flatten_hits(getattr(hits, name)) for hits in results])

    first = results[0]
    hit_counts = np.concatenate([hits.counts for hits in results])
    query_offsets = hit_counts.cumsum() - hit_counts - first.offset
    query_ids = np.arange(len(hit_counts))
    if first.queries is not None:
        query_ids = np.concatenate([np.asarray(hits.queries) for hits in results])

    columns = {
        "query": query_ids.repeat(hit_counts),
        "rank": np.arange(1, hit_counts.sum() + 1) - query_offsets.repeat(hit_counts),
        "id": concatenate_field("ids"),
        "distance": concatenate_field("distances"),
    }
    if first.scores is not None:
        columns["score"] = widen_floats(concatenate_field("scores"))
    if first.probabilities is not None:
        columns["probability"] = widen_floats(concatenate_field("probabilities"))
    return columns


def append_metadata_columns(
    columns: Mapping[str, Any], metadata: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `columns` followed by `metadata`. A name that collides becomes `metadata.NAME`."""
    table = dict(columns)
    for name, values in metadata.items():
        while name in table:
            name = f"metadata.{name}"
        table[name] = values
    return table


@dataclass(frozen=True, eq=False)
class DuplicatePairs:
    """Items `a[i]` and `b[i]` are `distances[i]` apart, and `a[i]` was added first.

    precision, recall: training's estimates for a default `radius`, or else None.
    withheld: the reason that an estimate is None at a default `radius`.
    probabilities: of a match, if the scorer selected the pairs and is calibrated for these items.
    """

    a: Array
    b: Array
    distances: Distances
    radius: int
    precision: float | None
    recall: float | None
    withheld: str | None = None
    probabilities: Floats | None = None

    def __len__(self) -> int:
        return len(self.distances)

    def __iter__(self) -> Iterator[tuple[int | str, int | str, int]]:
        return zip(self.a.tolist(), self.b.tolist(), self.distances.tolist(), strict=True)


class DuplicateGroups(list[list[int | str]]):
    """Groups of ids. Every member is within `radius` of the first, which is the one to keep.

    precision, recall: training's pairwise estimates for a default `radius`, or else None.
    withheld: the reason that an estimate is None at a default `radius`.
    """

    def __init__(
        self,
        groups: Iterable[list[int | str]],
        radius: int,
        precision: float | None,
        recall: float | None,
        withheld: str | None = None,
    ) -> None:
        super().__init__(groups)
        self.radius = radius
        self.precision = precision
        self.recall = recall
        self.withheld = withheld

"""`FusedIndex`, the public interface. Each method validates its arguments and delegates."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fusedindex.encoding.model import EncodedItems
from fusedindex.errors import InputError, StateError
from fusedindex.features import check_features
from fusedindex.input_types import (
    CodesInput,
    FeaturesInput,
    IdsInput,
    ItemId,
    LabelsInput,
    MetadataInput,
    PairsInput,
    QueriesInput,
)
from fusedindex.items import mutations, searching
from fusedindex.items.filters import Condition, Where
from fusedindex.items.ids import check_ids
from fusedindex.items.insertion import prepare_insert
from fusedindex.items.queries import RowScanner
from fusedindex.items.results import DuplicateGroups, DuplicatePairs, Hits
from fusedindex.items.scope import SearchScope, check_search_options
from fusedindex.items.snapshot import Snapshot
from fusedindex.matching.active_learning import select_pairs_to_label
from fusedindex.matching.duplicates import create_duplicate_finder
from fusedindex.matching.scorer import PROJECTIONS
from fusedindex.search.store import create_faiss_index
from fusedindex.storage.commit import verify_index
from fusedindex.storage.directory import lock_index, resolve_directory
from fusedindex.storage.working_copy import WorkingCopy
from fusedindex.training.description import serialize_method
from fusedindex.training.methods import Method, resolve_method
from fusedindex.types import Array, Codes, Progress
from fusedindex.validation import (
    check_codes,
    check_integer,
    check_n_bits,
    check_threads,
)

if TYPE_CHECKING:
    import faiss

    from fusedindex.evaluation.report import Report
    from fusedindex.io.reader import Collection

_DEFAULT_N_BITS = 256


class FusedIndex:
    """Items as short binary codes, learned from several features and searched by Hamming distance.

    `features` is always a mapping of names to 2-D arrays, one bare array or a table. Changes are
    atomic, and stay in memory until `save`. Any number of threads may search meanwhile.
    """

    _method: Method | None = None  # as it was given; a loaded index has only its description
    _has_explicit_n_bits = True  # otherwise the application of the training items may choose

    def __init__(
        self,
        n_bits: int | None = None,
        method: str | Method = "auto",
        seed: int = 0,
        *,
        threads: int | None = None,
        keep_features: bool | None = None,
    ) -> None:
        if keep_features not in (None, True, False):
            raise InputError(f"keep_features must be True or False, not {keep_features!r:.80}")
        self._has_explicit_n_bits = n_bits is not None
        n_bits = check_n_bits(_DEFAULT_N_BITS if n_bits is None else n_bits)
        seed = check_integer(seed, "seed", 0)
        self._method = resolve_method(method)
        snapshot = Snapshot(
            n_bits,
            method=serialize_method(method),
            seed=seed,
            keep_features=None if keep_features is None else bool(keep_features),
        )
        # For this package's layers above the index, such as `distributed`.
        self.working_copy = WorkingCopy(snapshot, check_threads(threads))

    @classmethod
    def from_working_copy(cls, working_copy: WorkingCopy) -> Self:
        index = cls.__new__(cls)
        index.working_copy = working_copy
        return index

    @classmethod
    def from_codes(
        cls,
        codes: CodesInput,
        ids: IdsInput | None = None,
        metadata: MetadataInput | None = None,
        *,
        threads: int | None = None,
    ) -> Self:
        """Return an index of existing `codes`: uint8 `(n, n_bits // 8)`, int8, uint64 or hex."""
        packed_codes = check_codes(codes, None)
        index = cls(8 * packed_codes.shape[1], threads=threads)
        index.add_codes(packed_codes, ids, metadata)
        return index

    @classmethod
    def from_code_collection(cls, items: Collection, *, threads: int | None = None) -> Self:
        """Return an index of the ready codes that `read_features` read, with their column roles."""
        if items.codes is None:
            raise InputError("items has features, not ready codes: train an index on them")
        index = cls.from_codes(items.codes, items.ids, items.metadata, threads=threads)
        index.working_copy.snapshot = replace(index._snapshot, layout=items.layout)
        return index

    # Training

    def train(
        self,
        features: FeaturesInput,
        *,
        pairs: PairsInput | None = None,
        labels: LabelsInput | None = None,
        ids: IdsInput | None = None,
        queries: QueriesInput | None = None,
        query_pairs: PairsInput | None = None,
        open_set: bool | None = None,
        allow_missing: bool = False,
        progress: Progress | None = None,
    ) -> Self:
        """Learn the encoder from `pairs` of `(a, b, match)`, from `labels`, or from neither.

        `pairs` name rows of `features`, or ids if `ids` is given. `query_pairs` are rows of
        `(query row, item)` or `(query row, item, match)`, for `queries` that are not items.
        `open_set=True` states that the items to search will be of classes that training never saw.
        """
        from fusedindex.training.snapshots import SupervisionInput, TrainingOptions, train_snapshot

        inputs = SupervisionInput(pairs, labels, ids, queries, query_pairs)
        with self.working_copy.lock:
            n_bits = self.n_bits if self._has_explicit_n_bits else None
            options = TrainingOptions(self._method, n_bits, allow_missing, self._threads, progress)
            snapshot = train_snapshot(self._snapshot, features, inputs, open_set, options)
            self.working_copy.snapshot = snapshot
        return self

    def retrain(
        self,
        *,
        pairs: PairsInput | None = None,
        labels: LabelsInput | None = None,
        ids: IdsInput | None = None,
        queries: QueriesInput | None = None,
        query_pairs: PairsInput | None = None,
        features: FeaturesInput | None = None,
        n_bits: int | None = None,
        allow_missing: bool = False,
        progress: Progress | None = None,
    ) -> Self:
        """Train again on the stored supervision plus the new, and encode all anew.

        `pairs` and `query_pairs` name stored ids, and `ids` are those of the `labels`. `features`
        are those of all the items: for an index that keeps none, or to add or replace a feature.
        If held-out labels show the new model to be worse, the old one stays, with a warning.
        """
        from fusedindex.training.snapshots import (
            SupervisionInput,
            TrainingOptions,
            retrain_snapshot,
        )

        inputs = SupervisionInput(pairs, labels, ids, queries, query_pairs)
        n_bits = None if n_bits is None else check_n_bits(n_bits)
        options = TrainingOptions(self._method, n_bits, allow_missing, self._threads, progress)
        with self.working_copy.lock:
            self.working_copy.snapshot = retrain_snapshot(self._snapshot, features, inputs, options)
        return self

    def remember(
        self,
        *,
        pairs: PairsInput | None = None,
        labels: LabelsInput | None = None,
        ids: IdsInput | None = None,
        queries: QueriesInput | None = None,
        query_pairs: PairsInput | None = None,
    ) -> None:
        """Store supervision for the next `retrain`. A match of None means unsure."""
        from fusedindex.training.snapshots import SupervisionInput, add_labels

        inputs = SupervisionInput(pairs, labels, ids, queries, query_pairs)
        with self.working_copy.lock:
            self.working_copy.snapshot = add_labels(self._snapshot, inputs)

    def forget_queries(self, queries: QueriesInput | None = None) -> None:
        """Erase the stored labelled queries that equal any of `queries`, or all of them."""
        from fusedindex.training.snapshots import remove_queries

        with self.working_copy.lock:
            self.working_copy.snapshot = remove_queries(self._snapshot, queries)

    def warm_up(self) -> None:
        """Load the kernels and build the tables that searches use, so that no request waits."""
        from fusedindex.items.warming import warm_up_searches

        warm_up_searches(self._create_scope(None, None))

    def questions(self, n: int) -> list[tuple[ItemId, ItemId]]:
        """Return up to `n` unlabelled pairs of stored ids whose labels would inform the most."""
        snapshot, n = self._snapshot, check_integer(n, "n", 0)
        return select_pairs_to_label(snapshot, self.get_scanner(snapshot, None), n, self._threads)

    def encode(
        self,
        features: FeaturesInput,
        *,
        allow_missing: bool = False,
        progress: Progress | None = None,
    ) -> Codes:
        """Return the codes of `features`: uint8 `(n, n_bits // 8)`, the same in any batch."""
        snapshot = self._snapshot
        encoder = snapshot.trained_model.encoder
        if not progress and (code := encoder.encode_single(features)) is not None:
            return code
        parsed = snapshot.parse_features(features)
        return encoder.encode_features(
            parsed.features, allow_missing=allow_missing, threads=self._threads, progress=progress
        )

    def evaluate(
        self,
        features: FeaturesInput | None = None,
        *,
        pairs: PairsInput | None = None,
        labels: LabelsInput | None = None,
        ids: IdsInput | None = None,
        queries: QueriesInput | None = None,
        query_labels: LabelsInput | None = None,
        query_pairs: PairsInput | None = None,
        k: int = 10,
        allow_missing: bool = False,
        progress: Progress | None = None,
    ) -> Report:
        """Report how well the items of `features` are retrieved, by `search` and by their codes.

        The items query each other, judged by `pairs` or `labels`, unless `queries` are given with
        `query_labels` or `query_pairs`. With `query_pairs`, the stored items are the default.
        """
        from fusedindex.evaluation.inputs import EvaluationInput
        from fusedindex.evaluation.report import evaluate_snapshot

        inputs = EvaluationInput(features, pairs, labels, ids, queries, query_labels, query_pairs)
        return evaluate_snapshot(self._snapshot, inputs, k, allow_missing, self._threads, progress)

    # Changing items

    def add(
        self,
        features: FeaturesInput,
        ids: IdsInput | None = None,
        metadata: MetadataInput | None = None,
        *,
        allow_missing: bool = False,
        progress: Progress | None = None,
    ) -> None:
        """Store new items. `ids` are all text or all integers: by default a table's, or 0, 1..."""
        self._insert_items(features, ids, metadata, allow_missing, progress, allow_replace=False)

    def upsert(
        self,
        features: FeaturesInput,
        ids: IdsInput | None = None,
        metadata: MetadataInput | None = None,
        *,
        allow_missing: bool = False,
        progress: Progress | None = None,
    ) -> None:
        """As `add`, but an item whose id is stored replaces the old one and its metadata."""
        self._insert_items(features, ids, metadata, allow_missing, progress, allow_replace=True)

    def _insert_items(
        self,
        features: FeaturesInput,
        ids: IdsInput | None,
        metadata: MetadataInput | None,
        allow_missing: bool,
        progress: Progress | None,
        allow_replace: bool,
    ) -> None:
        create_batch = partial(check_features, allow_missing=allow_missing)
        with self.working_copy.lock:
            snapshot = self._snapshot
            batch, insert = prepare_insert(
                snapshot, features, ids, metadata, allow_replace, create_batch
            )
            encoded = snapshot.trained_model.encode_items(batch, self._threads, progress)
            self.working_copy.snapshot = insert.apply_encoded(encoded, batch)

    def add_codes(
        self,
        codes: CodesInput,
        ids: IdsInput | None = None,
        metadata: MetadataInput | None = None,
        *,
        upsert: bool = False,
    ) -> None:
        """As `add`, or as `upsert` if that is set, with `codes` in place of features."""
        with self.working_copy.lock:
            if self._snapshot.keeps_features:
                raise StateError("the index keeps features, so it takes those and not codes")
            packed_codes = check_codes(codes, self.n_bits)
            insert = mutations.validate_insert(
                self._snapshot, len(packed_codes), ids, metadata, upsert
            )
            self.working_copy.snapshot = insert.apply_encoded(EncodedItems(packed_codes, {}))

    def remove(self, ids: IdsInput) -> None:
        """Remove the items `ids`, which must all be in the index."""
        with self.working_copy.lock:
            self.working_copy.snapshot = mutations.remove_items(self._snapshot, ids)

    def set_metadata(self, ids: IdsInput, metadata: MetadataInput) -> None:
        """Set the columns in `metadata` for the stored items `ids`. None clears a value."""
        with self.working_copy.lock:
            self.working_copy.snapshot = mutations.set_metadata(self._snapshot, ids, metadata)

    def compact(self) -> None:
        """Merge all segments, drop removed items and build partitions. `save` commits it."""
        with self.working_copy.lock:
            self.working_copy.snapshot = mutations.compact_snapshot(self._snapshot, self._threads)

    # Searching

    def search(
        self,
        features: QueriesInput,
        k: int = 10,
        *,
        offset: int = 0,
        where: Where | None = None,
        ids: IdsInput | None = None,
        weights: Mapping[str, float] | None = None,
        min_probability: float | None = None,
        rescore: bool | None = None,
        recall: float | None = None,
    ) -> Hits:
        """Return the `k` best items for each query, after its first `offset`.

        Without kept features they are the nearest, by distance and then by insertion order. That
        search is exact, unless `recall` allows a faster one that finds that share of the hits, and
        `rescore` reranks more candidates by the query's real-valued projections.

        With kept features, hits are the best-scored candidates, unless `rescore` is False.
        `weights` gives each feature's share of the score. An index of records also takes text.

        Only items that pass `where`, are among `ids` and reach `min_probability` are hits.
        """
        options = check_search_options(k, offset, rescore, recall, weights, min_probability)
        return searching.search_features(self._create_scope(where, ids), features, options)

    def search_codes(
        self,
        codes: CodesInput,
        k: int = 10,
        *,
        offset: int = 0,
        where: Where | None = None,
        ids: IdsInput | None = None,
        recall: float | None = None,
    ) -> Hits:
        """As `search`, with `codes` as the queries."""
        scope = self._create_scope(where, ids)
        query_codes = check_codes(codes, scope.snapshot.n_bits)
        options = check_search_options(k, offset, False, recall, None, None)
        return searching.search_codes(scope, query_codes, options)

    def neighbors(
        self,
        ids: IdsInput,
        k: int = 10,
        *,
        offset: int = 0,
        where: Where | None = None,
        weights: Mapping[str, float] | None = None,
        min_probability: float | None = None,
        rescore: bool | None = None,
        recall: float | None = None,
    ) -> Hits:
        """As `search`, with the stored items `ids` as the queries, each excluding itself."""
        scope = self._create_scope(where, None)
        options = check_search_options(k, offset, rescore, recall, weights, min_probability)
        return searching.search_neighbors(scope, scope.snapshot.get_rows(ids), options)

    def search_radius(
        self, features: QueriesInput, radius: int, *, where: Where | None = None
    ) -> list[Hits]:
        """Return, for each query, all the items at most `radius` bits away, nearest first."""
        snapshot, radius = self._snapshot, check_integer(radius, "radius", 0)
        scanner = self.get_scanner(snapshot, where)
        return searching.search_features_radius(snapshot, scanner, features, radius, self._threads)

    def search_codes_radius(
        self, codes: CodesInput, radius: int, *, where: Where | None = None
    ) -> list[Hits]:
        """As `search_radius`, with `codes` as the queries."""
        snapshot = self._snapshot
        scanner = self.get_scanner(snapshot, where)
        query_codes = check_codes(codes, snapshot.n_bits)
        radius = check_integer(radius, "radius", 0)
        return searching.search_codes_radius(snapshot, scanner, query_codes, radius)

    def neighbors_radius(
        self, ids: IdsInput, radius: int, *, where: Where | None = None
    ) -> list[Hits]:
        """As `search_radius`, with the stored items `ids` as the queries, each excluding itself."""
        snapshot, radius = self._snapshot, check_integer(radius, "radius", 0)
        scanner, rows = self.get_scanner(snapshot, where), snapshot.get_rows(ids)
        return searching.search_neighbors_radius(snapshot, scanner, rows, radius)

    def duplicates(
        self, radius: int | None = None, *, where: Where | None = None
    ) -> DuplicateGroups:
        """Return groups of ids: the one to keep first, and all the others within `radius` of it.

        `radius` is optional if the matches in training formed small groups. The scorer then
        decides or, without kept features, a calibrated radius.
        """
        finder = create_duplicate_finder(self._snapshot, where, self.get_scanner, self._threads)
        return finder.find_groups(radius)

    def duplicate_pairs(
        self, radius: int | None = None, *, where: Where | None = None
    ) -> DuplicatePairs:
        """Return all the pairs at most `radius` bits apart. The default is as for `duplicates`."""
        finder = create_duplicate_finder(self._snapshot, where, self.get_scanner, self._threads)
        return finder.find_pairs(radius)

    # Reading items

    @property
    def n_bits(self) -> int:
        return self._snapshot.n_bits

    def __len__(self) -> int:
        return len(self._snapshot)

    def __contains__(self, id: object) -> bool:
        snapshot = self._snapshot
        try:
            return bool(snapshot.find_rows(check_ids([id], snapshot.id_type))[0] >= 0)
        except InputError:
            return False

    def ids(self, *, where: Where | None = None) -> Array:
        """Return the ids of all the items, or of those that pass `where`, in insertion order."""
        snapshot = self._snapshot
        return snapshot.read_ids(snapshot.select_rows(where))

    def codes(self, ids: IdsInput | None = None) -> Codes:
        """Return a copy of the stored codes of `ids`, or of all items in the order of `ids()`."""
        snapshot = self._snapshot
        return snapshot.read_codes(
            snapshot.select_rows() if ids is None else snapshot.get_rows(ids)
        )

    def features(self, ids: IdsInput | None = None) -> dict[str, Any]:
        """Return the kept features, to within their quantization; masked where an item has none."""
        snapshot = self._snapshot
        rows = snapshot.select_rows() if ids is None else snapshot.get_rows(ids)
        names = (name for name in snapshot.scorer.quantizers if name != PROJECTIONS)
        return {name: snapshot.read_feature(name, rows) for name in names}

    def metadata(self, ids: IdsInput | None = None) -> dict[str, list[Any]]:
        """Return each column's values, None where missing, for `ids` or for all the items.

        The lists are nested as `ids` is, so `metadata(hits.ids)` has a list for each query.
        """
        any_ids: Any = ids
        if len(getattr(ids, "shape", ())) != 2:
            return {
                name: values.tolist() for name, values in self._snapshot.read_metadata(ids).items()
            }
        is_present = ~getattr(ids, "mask", np.False_) & np.ones(any_ids.shape, np.bool_)
        columns = {}
        for name, values in self._snapshot.read_metadata(np.asarray(any_ids)[is_present]).items():
            nested = np.full(is_present.shape, None)
            nested[is_present] = values
            columns[name] = nested.tolist()
        return columns

    def to_faiss(self) -> faiss.IndexBinaryFlat:
        """Return a standalone FAISS index whose row i is the item `ids()[i]`."""
        return create_faiss_index(self.codes())

    def info(self) -> dict[str, Any]:
        """Return the index's size and state, and what training chose, as JSON values."""
        commit_info = commit.get_info() if (commit := self.working_copy.commit) else {}
        defaults = {"path": None, "generation": None, "bytes": None}
        return {**self._snapshot.describe(), **defaults, **commit_info}

    @property
    def notes(self) -> dict[str, Any]:
        """The caller's own data, saved as JSON with each commit."""
        return self.working_copy.notes

    @notes.setter
    def notes(self, notes: dict[str, Any]) -> None:
        self.working_copy.notes = notes

    def __repr__(self) -> str:
        is_open = self.working_copy.is_open
        state = f"{len(self):,} items of {self.n_bits} bits" if is_open else "closed"
        return f"<FusedIndex: {state}>"

    # Saving and opening

    def save(self, path: str | Path | None = None, *, overwrite: bool = False) -> None:
        """Commit the changes atomically. Once this returns, the commit survives a crash.

        Raises if `path` holds another writer's newer commit or another index, unless `overwrite`.
        """
        self.working_copy.save(None if path is None else resolve_directory(path), overwrite)

    @classmethod
    def load(cls, path: str | Path, *, threads: int | None = None) -> Self:
        """Open the latest commit, checking every checksum. It needs no lock and no write access."""
        working_copy = WorkingCopy.load(resolve_directory(path), check_threads(threads))
        return cls.from_working_copy(working_copy)

    @classmethod
    @contextmanager
    def edit(cls, path: str | Path, *, threads: int | None = None) -> Iterator[Self]:
        """Wait for other writers, load, and save at the end. An exception discards the changes."""
        with lock_index(resolve_directory(path)):
            index = cls.load(path, threads=threads)
            try:
                yield index
                index.save()
            except BaseException:
                index.working_copy.discard_changes()
                raise

    def refresh(self) -> bool:
        """Load other writers' commits, reading only new files. Return whether there were any."""
        return self.working_copy.refresh()

    def verify(self) -> None:
        """Read the saved index again from the disk, and raise if anything in it is damaged."""
        verify_index(self.working_copy.saved_commit.directory, self._threads)

    def close(self) -> None:
        """Release the files and the memory. Unsaved changes are discarded."""
        self.working_copy.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        clone = self.from_working_copy(copy(self.working_copy))
        vars(clone).update(vars(self), working_copy=clone.working_copy)
        return clone

    def get_scanner(self, snapshot: Snapshot, where: Where | None) -> RowScanner:
        """Return the scanner of the items of `snapshot` that pass `where`."""
        return self._get_filtered_scanner(snapshot, snapshot.parse_filter(where))

    def _get_filtered_scanner(
        self, snapshot: Snapshot, conditions: tuple[Condition, ...]
    ) -> RowScanner:
        """Return the scanner that every search uses. An index on a cluster overrides this."""
        return snapshot.get_scanner(conditions, self._threads)

    def _create_scope(self, where: Where | None, ids: object) -> SearchScope:
        snapshot = self._snapshot
        conditions = snapshot.parse_filter(where, ids)
        return SearchScope(snapshot, conditions, self._threads, self._get_filtered_scanner)

    @property
    def _snapshot(self) -> Snapshot:
        return self.working_copy.snapshot

    @property
    def _threads(self) -> int:
        return self.working_copy.threads

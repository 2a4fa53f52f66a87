"""The supervision that an index stores, so that it can be retrained.

Items and labels are identified only by 64-bit hashes, called keys. An item that was trained on
without an id is identified by the keys of its code and its values, until it is added.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from fusedindex.batch import Batch, compute_fingerprints
from fusedindex.items.ids import Ids
from fusedindex.matching.pairs import pack_pairs
from fusedindex.matching.query_log import QueryLog
from fusedindex.types import Array, Bits, Codes, Rows

# The columns of `LabelStore.keys`.
ID_COLUMN = 0
CODE_COLUMN = 1
VALUES_COLUMN = 2
UNKNOWN_KEY = 0

_FILTER_BITS = 20
_MULTIPLIER = np.uint64(0x9E37_79B9_7F4A_7C15)  # odd, so that integer ids can be recovered
_INVERSE_MULTIPLIER = np.uint64(pow(int(_MULTIPLIER), -1, 1 << 64))


@dataclass(frozen=True, eq=False)
class LabelStore:
    """Labels and labelled pairs, which refer to items by their index in `keys`.

    keys: (item_count, 3) uint64, the keys of each item's id, code and values, or `UNKNOWN_KEY`.
    labels: (n, 2) int64, an item's index and a label's key.
    pairs: (n, 3) int64, two items' indices and a match label.
    open_set: the argument of that name to `train`.
    has_removals: whether an item may have been removed or replaced since the model was trained.
    query_log: the labelled queries.
    unlearned_items: the ascending indices of the items whose labels or pairs the model lacks.
    """

    keys: Array = field(default_factory=lambda: np.empty((0, 3), np.uint64))
    labels: Rows = field(default_factory=lambda: np.empty((0, 2), np.int64))
    pairs: Rows = field(default_factory=lambda: np.empty((0, 3), np.int64))
    open_set: bool | None = None
    has_removals: bool = False
    query_log: QueryLog = field(default_factory=QueryLog)
    unlearned_items: Rows = field(default_factory=lambda: np.empty(0, np.int64))

    def __len__(self) -> int:
        return len(self.keys)

    def find_positions(self, ids: Array) -> Rows:
        """Return (item_count,): the position of each item in `ids`, or -1."""
        if not len(self):
            return np.empty(0, np.int64)
        return _match_keys(self.keys[:, ID_COLUMN], hash_ids(ids))

    def find_keys(self, id_keys: Array) -> Rows:
        """As `find_positions`, for many results of `hash_ids`, which it does not sort."""
        candidates = _filter_keys(id_keys, self.keys[:, ID_COLUMN])
        positions = _match_keys(self.keys[:, ID_COLUMN], id_keys[candidates])
        return np.append(candidates, -1)[positions]

    def assign_ids(self, batch: Batch, codes: Codes, ids: Ids) -> LabelStore:
        """Return the store with ids for its items that lack one and are in the added `batch`.

        codes, ids: those of `batch`, of which only the rows with a known code are read again.
        """
        unidentified = np.flatnonzero(self.keys[:, ID_COLUMN] == UNKNOWN_KEY)
        candidate_rows = _filter_keys(hash_codes(codes), self.keys[unidentified, CODE_COLUMN])
        if not len(candidate_rows):
            return self
        chunks = np.array_split(candidate_rows, len(candidate_rows) // batch.chunk_size + 1)
        value_keys = np.concatenate(
            [compute_fingerprints(batch.read_rows(rows).arrays) for rows in chunks]
        )
        positions = _match_keys(self.keys[unidentified, VALUES_COLUMN], value_keys)
        if not (is_found := positions >= 0).any():
            return self
        keys = self.keys.copy()
        keys[unidentified[is_found]] = build_item_keys(ids[candidate_rows[positions[is_found]]])
        return replace(self, keys=keys)

    def clear_reissued_ids(self, first_id: int, count: int) -> LabelStore:
        """Return the store without the `count` integer ids from `first_id` on.

        These are being issued as default ids, and need not mean the items that had them in
        training. Those items are then identified by their values.
        """
        ids = (self.keys[:, ID_COLUMN] * _INVERSE_MULTIPLIER ^ _MULTIPLIER).view(np.int64)
        if not (is_reissued := (ids >= first_id) & (ids < first_id + count)).any():
            return self
        keys = self.keys.copy()
        keys[is_reissued, ID_COLUMN] = UNKNOWN_KEY
        return replace(self, keys=keys)

    def remove_items(self, ids: Array) -> LabelStore:
        """Return the store without the items `ids`, their labels and their pairs."""
        return self.select_items(~np.isin(self.keys[:, ID_COLUMN], hash_ids(ids)))._mark_removal()

    def clear_content_keys(self, ids: Array) -> LabelStore:
        """Return the store without the code and value keys of the replaced items `ids`."""
        has_content_key = self.keys[:, [CODE_COLUMN, VALUES_COLUMN]].any(axis=1)
        is_stale = has_content_key & np.isin(self.keys[:, ID_COLUMN], hash_ids(ids))
        if not is_stale.any():
            return self._mark_removal()
        keys = self.keys.copy()
        keys[is_stale, CODE_COLUMN] = keys[is_stale, VALUES_COLUMN] = UNKNOWN_KEY
        return replace(self, keys=keys, has_removals=True)

    def _mark_removal(self) -> LabelStore:
        """Return `self` if it is marked already, so that a save need not write it again."""
        return self if self.has_removals else replace(self, has_removals=True)

    def select_items(self, mask: Bits) -> LabelStore:
        """Return the store with only the items in `mask`, their labels and their pairs."""
        if mask.all():
            return self
        new_indices = mask.cumsum() - 1
        labels = self.labels[mask[self.labels[:, 0]]]
        labels[:, 0] = new_indices[labels[:, 0]]
        pairs = self.pairs[mask[self.pairs[:, :2]].all(axis=1)]
        pairs[:, :2] = new_indices[pairs[:, :2]]
        return replace(
            self,
            keys=self.keys[mask],
            labels=labels,
            pairs=pairs,
            query_log=self.query_log.renumber_items(np.where(mask, new_indices, -1)),
            unlearned_items=new_indices[self.unlearned_items[mask[self.unlearned_items]]],
        )

    def mark_supervised_items(self) -> Bits:
        """Return which items have a label or a pair with another item."""
        is_supervised = np.zeros(len(self), np.bool_)
        is_supervised[self.labels[:, 0]] = is_supervised[self.pairs[:, :2]] = True
        return is_supervised

    def drop_supervision(self, items: Rows) -> LabelStore:
        """Return the store without the labels of `items`, and without their pairs with items."""
        return replace(
            self,
            labels=self.labels[~np.isin(self.labels[:, 0], items)],
            pairs=self.pairs[~np.isin(self.pairs[:, :2], items).any(axis=1)],
        )

    def replace_query_log(self, query_log: QueryLog) -> LabelStore:
        """Return the store with `query_log`, and without the items that nothing refers to then."""
        is_used = self.mark_supervised_items()
        is_used[query_log.pairs[:, 1]] = True
        return replace(self, query_log=query_log).select_items(is_used)

    def merge_newer(self, newer: LabelStore) -> LabelStore:
        """Return both stores as one. An item's labels or a pair in `newer` replace the older."""
        indices = _match_keys(newer.keys[:, ID_COLUMN], self.keys[:, ID_COLUMN])
        is_new = indices < 0
        indices[is_new] = len(self) + np.arange(is_new.sum())

        new_labels = np.c_[indices[newer.labels[:, 0]], newer.labels[:, 1]]
        old_labels = self.labels[~np.isin(self.labels[:, 0], new_labels[:, 0])]
        newest_first = np.r_[self.pairs, newer._renumber_pairs(indices)][::-1]
        _, first_occurrences = np.unique(pack_pairs(newest_first[:, :2]), return_index=True)
        return replace(
            self,
            keys=np.r_[self.keys, newer.keys[is_new]],
            labels=np.r_[old_labels, new_labels],
            pairs=newest_first[first_occurrences],
            query_log=self.query_log.append_newer(newer.query_log.renumber_items(indices)),
            unlearned_items=np.union1d(
                self.unlearned_items, indices[newer.mark_supervised_items()]
            ),
        )

    def select_pairs(self, positions: Rows) -> Rows:
        """Return the (n, 3) labelled pairs of the items that have `positions`, lower first.

        positions: from `find_positions`.
        """
        pairs = self._renumber_pairs(positions)
        return np.asarray(pairs[pairs[:, 0] >= 0])

    def _renumber_pairs(self, new_indices: Rows) -> Rows:
        return np.column_stack([np.sort(new_indices[self.pairs[:, :2]], axis=1), self.pairs[:, 2]])


def build_item_keys(ids: Array) -> Array:
    """Return the rows of `LabelStore.keys` for items that are identified by `ids`."""
    keys = np.full((len(ids), 3), UNKNOWN_KEY, np.uint64)
    keys[:, ID_COLUMN] = hash_ids(ids)
    return keys


def hash_texts(texts: list[Any]) -> Array:
    """Return a uint64 key for the `str` of each of `texts`."""
    encoded = (str(text).encode(errors="replace") for text in texts)
    return np.fromiter(map(xxh3_64_intdigest, encoded), np.uint64, len(texts))


def hash_codes(codes: Codes) -> Array:
    """Return a uint64 key for each row of `codes`."""
    keys = np.zeros(len(codes), np.uint64)
    for word in np.pad(codes, [(0, 0), (0, -codes.shape[1] % 8)]).view("<u8").T:
        keys = (keys ^ word ^ keys >> np.uint64(32)) * _MULTIPLIER
    return keys


def hash_ids(ids: Array) -> Array:
    if ids.dtype == object:
        return hash_texts(ids.tolist())
    return (ids.astype(np.uint64) ^ _MULTIPLIER) * _MULTIPLIER


def _filter_keys(keys: Array, requested: Array) -> Rows:
    """Return the positions of the `keys` that are among the few `requested` ones.

    A table of their high bits avoids sorting `keys`.
    """
    shift = np.uint64(64 - _FILTER_BITS)
    table = np.zeros(1 << _FILTER_BITS, bool)
    table[requested >> shift] = True
    positions = np.flatnonzero(table[keys >> shift])
    return positions[np.isin(keys[positions], requested)]


def _match_keys(requested: Array, available: Array) -> Rows:
    """Return the position of each `requested` key in `available`, or -1.

    Repeated keys are matched in their order, and `UNKNOWN_KEY` matches nothing.
    """
    if not len(available):
        return np.full(len(requested), -1)
    requested_order = np.argsort(requested, kind="stable")
    available_order = np.argsort(available, kind="stable")
    keys = requested[requested_order]
    occurrences = np.arange(len(keys)) - keys.searchsorted(keys)
    ranks = available[available_order].searchsorted(keys) + occurrences
    candidates = available_order.take(ranks, mode="clip")
    is_found = (ranks < len(available)) & (available[candidates] == keys) & (keys != UNKNOWN_KEY)
    positions = np.empty(len(keys), np.int64)
    positions[requested_order] = np.where(is_found, candidates, -1)
    return positions

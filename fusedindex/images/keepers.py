"""Forming groups of copies, each around its best one: the keeper."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import batched
from pathlib import PurePath

import numpy as np

from fusedindex import parallel
from fusedindex.images.profile import NO_DIGEST, ROW_WIDTH, read_profiles
from fusedindex.images.ranking import compare_quality
from fusedindex.images.stored import StoredImage, create_stored_images
from fusedindex.images.stored_items import StoredItems
from fusedindex.types import Array, Floats, Rows

_READ_BATCH_SIZE = 256
_COMPARISON_BATCH_SIZE = 16
# Log-odds, beside those of `compare_quality`.
_OLDER_FILE_WEIGHT = 0.6
_MISSING_FILE_WEIGHT = 1000.0
_TIE_TOLERANCE = 0.1


def find_identical(items: StoredItems) -> Rows:
    """Return, for each of `items`, the position of the first one whose file has the same bytes."""
    positions = np.arange(items.item_count)
    batches = np.split(positions, range(_READ_BATCH_SIZE, items.item_count, _READ_BATCH_SIZE))
    digests = np.concatenate(
        [read_profiles(items.read_thumbnails(batch))["file_digest"] for batch in batches]
    )
    _, first_positions, inverse = np.unique(digests, return_index=True, return_inverse=True)
    return np.where(digests == np.void(NO_DIGEST), positions, first_positions[inverse])


def group_copies(
    items: StoredItems, representatives: Rows, matches: Mapping[int, Rows], threads: int
) -> list[Rows]:
    """Return groups of positions among `items`: the keeper, then its direct matches, ascending.

    `representatives` is from `find_identical`. `matches` maps each representative that has copies
    to their representatives, which may be none.
    """
    positions = np.flatnonzero(np.isin(representatives, list(matches)))
    stored_images = create_stored_images(
        items.read_thumbnails(positions), items.read_metadata(positions)
    )
    images = dict(zip(positions.tolist(), stored_images, strict=True))
    identical: defaultdict[int, list[int]] = defaultdict(list)
    for position in sorted(images, key=lambda position: _rank_identical_file(images[position])):
        identical[int(representatives[position])].append(position)

    comparer = _Comparer({key: images[members[0]] for key, members in identical.items()}, threads)
    # Most groups need no more than these comparisons, which are cheaper in batches.
    comparer.compare_pairs(
        [(key, int(others.min())) for key, others in matches.items() if len(others)]
    )
    ungrouped = set(matches)
    groups = []
    for start in sorted(matches):
        while start in ungrouped:
            keeper, copies = _find_keeper(start, matches, ungrouped, comparer)
            ungrouped -= {keeper, *copies}
            members = [position for key in (keeper, *copies) for position in identical[key]]
            if len(members) > 1:
                groups.append(np.array([members[0], *sorted(members[1:])]))
    return sorted(groups, key=np.min)


def _is_missing(image: StoredImage) -> bool:
    return image.path is not None and not image.is_unchanged


def _get_modification_time(image: StoredImage) -> float:
    """Return the stored time in seconds, or infinity if there is none."""
    modified = image.stamp.file_modified
    return modified.timestamp() if isinstance(modified, datetime) else np.inf


def _rank_identical_file(image: StoredImage) -> tuple[bool, bool, float, int]:
    """Return a sort key: a real file before a link, then the oldest, then the shortest name."""
    name_length = len(PurePath(image.stamp.file or "").name)
    is_link = bool(image.profile["is_link"])
    return _is_missing(image), is_link, _get_modification_time(image), name_length


class _Comparer:
    """Compares pairs of `images` by their keys, each pair only once."""

    def __init__(self, images: Mapping[int, StoredImage], threads: int) -> None:
        self._images = images
        self._threads = threads
        self._log_odds: dict[tuple[int, int], float] = {}

    def compare_pairs(self, pairs: Sequence[tuple[int, int]]) -> Floats:
        """Return, for each of `pairs`, the log-odds that its first image is the one to keep."""
        new_pairs = sorted({(min(pair), max(pair)) for pair in pairs} - self._log_odds.keys())
        keys = sorted({key for pair in new_pairs for key in pair})
        rows = dict(zip(keys, parallel.run_jobs(self._read_row, keys, self._threads), strict=True))

        def compare_batch(batch: Sequence[tuple[int, int]]) -> Floats:
            first_rows, second_rows = np.array([(rows[a], rows[b]) for a, b in batch]).swapaxes(
                0, 1
            )
            return compare_quality(first_rows, second_rows)

        batches = list(batched(new_pairs, _COMPARISON_BATCH_SIZE, strict=False))
        for batch, results in zip(
            batches, parallel.run_jobs(compare_batch, batches, self._threads), strict=True
        ):
            for (first, second), log_odds in zip(batch, results.tolist(), strict=True):
                log_odds += _compare_files(self._images[first], self._images[second])
                self._log_odds[first, second] = log_odds
                self._log_odds[second, first] = -log_odds
        return np.array([self._log_odds[pair] for pair in pairs])

    def _read_row(self, key: int) -> Array:
        row = self._images[key].full_row
        return np.pad(row, (0, ROW_WIDTH - len(row)))


def _compare_files(first: StoredImage, second: StoredImage) -> float:
    """Return the log-odds for keeping `first` that follow from the two files' presence and age."""
    first_time, second_time = _get_modification_time(first), _get_modification_time(second)
    age_order = (first_time < second_time) - (second_time < first_time)
    presence_order = _is_missing(second) - _is_missing(first)
    return _OLDER_FILE_WEIGHT * age_order + _MISSING_FILE_WEIGHT * presence_order


def _find_keeper(
    start: int, matches: Mapping[int, Rows], ungrouped: set[int], comparer: _Comparer
) -> tuple[int, list[int]]:
    """Climb from `start` to a copy that no match of its own beats; return it and those matches."""
    keeper = start
    visited = {start}
    while True:
        copies = [key for key in matches[keeper].tolist() if key in ungrouped]
        challengers = [key for key in copies if key not in visited]
        log_odds = comparer.compare_pairs([(key, keeper) for key in challengers])
        if log_odds.max(initial=0) <= _TIE_TOLERANCE:
            return keeper, copies
        keeper = challengers[log_odds.argmax()]
        visited.add(keeper)

"""Splitting items into training and holdout rows, without separating the records of an entity."""

import numpy as np

from fusedindex.matching.labels import Supervision
from fusedindex.types import Rows

MAX_ENTITY_SIZE = 6  # a larger group of matching items is a class, not the records of one entity
MIN_GROUP_COUNT = 4  # for whole groups to be held out
MIN_HOLDOUT_UNITS = 2
SEED_LIMIT = 1 << 62


def draw_seed(rng: np.random.Generator) -> int:
    """Return a seed for a generator that is independent of `rng`."""
    return int(rng.integers(SEED_LIMIT))


def has_entity_groups(supervision: Supervision) -> bool:
    """Return whether the matches of `supervision` mostly join a few records of each entity.

    Small groups must contain most of the items outside the very largest groups, and win a vote in
    which a group's weight is the square root of its size. So neither a few large groups nor a tail
    of small ones decides.
    """
    sizes = np.sort(np.bincount(supervision.groups))
    sizes = sizes[sizes > 1]
    if len(sizes) < MIN_GROUP_COUNT:
        return False
    is_small = sizes <= MAX_ENTITY_SIZE
    votes = np.sqrt(sizes)
    has_most_items = sizes[is_small].sum() > sizes[: 1 - MIN_GROUP_COUNT].sum() / 2
    return bool(has_most_items and votes[is_small].sum() > votes.sum() / 2)


def assign_split_units(supervision: Supervision, open_set: bool | None) -> Rows:
    """Return a unit index for each item. The items of one unit are held out together.

    A group is one unit if searches will meet new groups like it: if `open_set` says so, or if it is
    one entity among many. Any other item is a unit by itself.
    """
    groups = supervision.groups
    sizes = np.bincount(groups)
    if open_set and np.count_nonzero(sizes > 1) >= MIN_GROUP_COUNT:
        max_unit_size = len(groups) // 2
    elif has_entity_groups(supervision):
        # Even in a closed set, because a single held-out item would have no held-out match.
        max_unit_size = MAX_ENTITY_SIZE
    else:
        max_unit_size = 0
    return np.where(sizes[groups] <= max_unit_size, groups, len(sizes) + np.arange(len(groups)))


def split_rows(
    units: Rows, holdout_fraction: float, rng: np.random.Generator, fold_index: int = 0
) -> tuple[Rows, Rows]:
    """Return ascending training rows, and the rows of about `holdout_fraction` of the `units`.

    Given generators in the same state, each `fold_index` holds out different units.
    """
    # Users shuffle sorted data with `default_rng(0)` too, and the same permutation would undo that.
    shuffled_units = np.random.default_rng(draw_seed(rng)).permutation(np.unique(units))
    unit_count = max(MIN_HOLDOUT_UNITS, round(holdout_fraction * len(shuffled_units)))
    is_holdout = np.isin(units, np.roll(shuffled_units, -fold_index * unit_count)[:unit_count])
    return np.flatnonzero(~is_holdout), np.flatnonzero(is_holdout)

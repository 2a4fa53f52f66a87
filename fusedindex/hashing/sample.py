"""The in-memory training items that a method is fitted to."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fusedindex.batch import is_mostly_zero
from fusedindex.encoding.error_bounds import Float32Projector
from fusedindex.encoding.projection import Block, Hashes, Transform, View, apply_transform
from fusedindex.errors import InputError
from fusedindex.hashing.statistics import (
    compute_noise_key,
    create_noise_generator,
    estimate_statistics,
    find_rare_columns,
)
from fusedindex.types import Array, Bits, Floats

if TYPE_CHECKING:
    from fusedindex.matching.labels import Labels, Supervision

CHUNK_ITEM_COUNT = 1024
MAX_CENTRE_ROUNDING_ERROR = 1e-4  # in standardised units


@dataclass(frozen=True)
class Sample:
    """Training items in memory.

    arrays: for each non-constant feature, dense (n_items, n_columns) values, imputed where missing.
    supervision: the labels or pairs of the items, if any.
    open_set: whether searches will meet unseen classes, if the user specified that.
    threads: the number of threads that training may use.
    count_bits: set if the sample is a subset of items with classes. It returns
        `count_bits_by_class` of the given hashes over all those items.
    keeps_features: whether the code only has to find candidates for a scorer.
    """

    arrays: dict[str, Floats]
    supervision: Supervision | None = None
    open_set: bool | None = None
    threads: int = 1
    count_bits: Callable[[tuple[Hashes, ...]], Array] | None = None
    keeps_features: bool = False

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    @cached_property
    def labels(self) -> Labels | None:
        """The supervision as labels, even if it was given as pairs."""
        return None if self.supervision is None else self.supervision.as_labels()

    @cached_property
    def rare_columns(self) -> dict[str, Bits]:
        """By feature, which columns are constant except in a few items."""
        return {name: find_rare_columns(array) for name, array in self.arrays.items()}

    @cached_property
    def varying_columns(self) -> dict[str, Bits]:
        """By feature, which columns are not constant."""
        return {name: array.max(axis=0) > array.min(axis=0) for name, array in self.arrays.items()}

    def take_rows(self, rows: Array) -> Sample:
        """Return the items at `rows`, with their supervision."""
        arrays = {name: array[rows] for name, array in self.arrays.items()}
        supervision = None if self.supervision is None else self.supervision.take(rows)
        return replace(self, arrays=arrays, supervision=supervision, count_bits=None)

    def select_feature(self, feature: str) -> Sample:
        """Return the same items with only `feature`."""
        return replace(self, arrays={feature: self.arrays[feature]})

    def has_variation(self) -> bool:
        """Return whether any two items differ."""
        return any((array != array[0]).any() for array in self.arrays.values())

    def is_trainable(self) -> bool:
        """Return whether any two items differ and, if there is supervision, any two match."""
        if len(self) < 2 or not self.has_variation():
            return False
        return self.labels is None or bool(self.labels.has_match.any())

    def require_supervision(self, consumer: str) -> Supervision:
        """Return the supervision, or raise an `InputError` that names its `consumer`."""
        if self.supervision is None:
            raise InputError(f"{consumer} needs pairs or labels")
        return self.supervision

    def fit_view(self, feature: str, transform: Transform = "none") -> View:
        """Return a view that standardises `feature` to a mean squared length of about 1.

        The statistics are noisy, so the view can be stored: see `hashing.statistics`.
        """
        array = apply_transform(self.arrays[feature], transform)
        noise = self.create_noise_generator(f"view {transform}", [feature])
        centre, spread = estimate_statistics(array, noise)
        is_used = spread > 0
        scale = 1 / np.where(is_used, spread * np.sqrt(is_used.sum()), np.inf)
        rounded = centre.astype(np.float32)  # so float32 values can be centred without conversion
        can_round = np.abs(rounded - centre) * scale < MAX_CENTRE_ROUNDING_ERROR
        return View(feature, np.where(can_round, rounded, centre), scale, transform)

    def fit_views(self, transform: Transform = "none") -> tuple[View, ...]:
        """Return a standardising view of each feature after `transform`, all of equal weight."""
        return tuple(self.fit_view(feature, transform) for feature in self.arrays)

    def standardised(self, transform: Transform = "none") -> tuple[tuple[View, ...], Floats]:
        """Return the views of `fit_views(transform)`, and their concatenated columns."""
        views = self.fit_views(transform)
        return views, self.compute_columns(views)

    def compute_columns(self, views: tuple[View, ...]) -> Floats:
        """Return the concatenated columns of `views`: (n_items, n_columns) float32."""
        chunks = [
            np.hstack([view.compute_columns(chunk[view.feature]) for view in views])
            for chunk in _iter_chunks(self.arrays)
        ]
        return np.vstack(chunks)

    def compute_sketch(
        self, views: tuple[View, ...], dimension: int, rng: np.random.Generator
    ) -> Floats:
        """Return a random projection of the columns of `views`: (n_items, dimension)."""
        weights = rng.standard_normal((count_columns(views), dimension), np.float32)
        return self.compute_projections([Hashes((Block(views, weights),))])

    def compute_projections(self, parts: Sequence[Hashes]) -> Floats:
        """Return the concatenated projections of `parts`: (n_items, n_bits)."""
        return np.vstack(list(self._iter_projections(parts)))

    def compute_bits(self, parts: Sequence[Hashes]) -> Bits:
        """Return the concatenated bits of `parts`: (n_items, n_bits) bool."""
        return np.vstack([projections > 0 for projections in self._iter_projections(parts)])

    def create_noise_generator(
        self, purpose: str, features: Sequence[str] = ()
    ) -> np.random.Generator:
        """Return a generator that cannot be reproduced without all the items' exact values.

        `purpose` is part of the seed, so rewording it changes the trained model. So are the
        positions of `features`, but not their names.
        """
        positions = [list(self.arrays).index(feature) for feature in features]
        return create_noise_generator(self._noise_key, f"{purpose} {positions}")

    def _iter_projections(self, parts: Sequence[Hashes]) -> Iterator[Floats]:
        return map(
            Float32Projector(tuple(parts)).compute_projections,
            _iter_chunks(self._projection_inputs),
        )

    @cached_property
    def _noise_key(self) -> bytes:
        return compute_noise_key(self.arrays)

    @cached_property
    def _projection_inputs(self) -> dict[str, Any]:
        """`arrays`, each as a sparse matrix where that is faster to project."""
        from scipy.sparse import csr_array

        return {
            name: csr_array(array) if is_mostly_zero(array) else array
            for name, array in self.arrays.items()
        }


def count_columns(views: Sequence[View]) -> int:
    """Return the total number of columns of `views`."""
    return sum(len(view.centre) for view in views)


def split_columns(columns: Floats, views: Sequence[View]) -> list[Floats]:
    """Split the concatenated (n, n_columns) `columns` of `views` into one array for each view."""
    return np.hsplit(columns, np.cumsum([len(view.centre) for view in views])[:-1])


def _iter_chunks(arrays: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield consecutive row ranges of `arrays`; one empty chunk if there are no rows."""
    row_count = next(iter(arrays.values())).shape[0]
    for start in range(0, max(row_count, 1), CHUNK_ITEM_COUNT):
        yield {name: array[start : start + CHUNK_ITEM_COUNT] for name, array in arrays.items()}

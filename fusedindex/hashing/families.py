"""The hash families: LSH, ITQ, spectral hashing and discriminant hashing.

An index saves its families by class name and fields, so neither may be renamed.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fusedindex.encoding.projection import Block, Hashes
from fusedindex.hashing.linear_algebra import (
    compute_principal_directions,
    draw_rotation,
    fit_itq_rotation,
)
from fusedindex.hashing.masking import mask_matrix, mask_weights
from fusedindex.hashing.sample import Sample, count_columns
from fusedindex.hashing.spaces import Kernel, Space, Whitening, find_landmarks
from fusedindex.hashing.statistics import compute_trimmed_range
from fusedindex.types import Floats

MIN_MODE_DEPTH = 0.5  # below 0 for some item, or the noise on the phase could make a bit constant
LANDMARK_KMEANS_ITERATIONS = 2  # a centroid is near many items, so it does the work of several


class Family(Protocol):
    """A generator of candidate bits."""

    def hashes(self, sample: Sample, n_bits: int, rng: np.random.Generator) -> Hashes:
        """Return `n_bits` bits of all features of `sample`; fewer only if no more are possible."""
        ...


@dataclass(frozen=True)
class Lsh:
    """Random hyperplanes through the mean of the standardised features (Charikar, 2002)."""

    def hashes(self, sample: Sample, n_bits: int, rng: np.random.Generator) -> Hashes:
        views = sample.fit_views()
        weights = rng.standard_normal((count_columns(views), n_bits), np.float32)
        return Hashes((Block(views, weights),))


@dataclass(frozen=True)
class Itq:
    """Iterative quantization (Gong and Lazebnik, 2011): one bit for each principal direction."""

    def get_max_bits(self, sample: Sample) -> int:
        """Return the maximum number of principal directions of `sample`."""
        return min(len(sample) - 1, sum(array.shape[1] for array in sample.arrays.values()))

    def hashes(self, sample: Sample, n_bits: int, rng: np.random.Generator) -> Hashes:
        n_bits = min(n_bits, self.get_max_bits(sample))
        views, columns = sample.standardised()
        mean = columns.mean(axis=0)
        columns -= mean
        directions = mask_matrix(compute_principal_directions(columns, n_bits), views, sample)
        weights = directions @ fit_itq_rotation(columns @ directions, n_bits, rng)
        return Hashes((Block(views, weights),), -mean @ weights)


@dataclass(frozen=True)
class Spectral:
    """Spectral hashing (Weiss et al., 2008): low-frequency cosines on the principal directions."""

    def hashes(self, sample: Sample, n_bits: int, rng: np.random.Generator) -> Hashes:
        views, columns = sample.standardised()
        directions = compute_principal_directions(columns - columns.mean(axis=0), n_bits)
        directions = mask_matrix(directions, views, sample)
        points = columns @ directions
        low, high = _compute_output_range(points)

        # An even mode can be constant on discrete values. An odd one never is, and half are odd.
        mode_count = 2 * n_bits
        all_frequencies = np.outer(np.arange(1, mode_count + 1), np.pi / (high - low))
        lowest = np.argsort(all_frequencies, axis=None, kind="stable")[:mode_count]
        axes = lowest % len(low)
        frequencies = all_frequencies.ravel()[lowest]
        varying_modes = (
            mode
            for mode, axis in enumerate(axes)
            if (np.cos(frequencies[mode] * (points[:, axis] - low[axis])) < -MIN_MODE_DEPTH).any()
        )
        selected = np.fromiter(varying_modes, int, n_bits)
        axes, frequencies = axes[selected], frequencies[selected]
        block = Block(views, directions[:, axes] * frequencies)
        return Hashes((block,), -frequencies * low[axes], "cosine")


def _compute_output_range(points: Floats) -> tuple[Floats, Floats]:
    """Return the range of each column of `points` without its extreme items, which would be stored.

    A column that is constant without them has its whole range.
    """
    low, high = compute_trimmed_range(points)
    has_range = high > low
    low = np.where(has_range, low, points.min(axis=0))
    high = np.where(has_range, high, points.max(axis=0))
    return low, high


@dataclass(frozen=True)
class Discriminant:
    """Random hyperplanes in the directions along which matching items differ least.

    kernel: the kernel in whose space the directions are found, or None for linear directions.
    shrinkage: see `Whitening.compute_directions`.
    n_directions: the number of leading directions to use.
    n_landmarks: the maximum dimension of the space.
    """

    kernel: Kernel | None = None
    shrinkage: float = 0.3
    n_directions: int = 32
    n_landmarks: int = 1024

    def hashes(self, sample: Sample, n_bits: int, rng: np.random.Generator) -> Hashes:
        labels = sample.require_supervision("a discriminant family").as_labels()
        views, columns = sample.standardised()
        if self.kernel:
            landmarks = find_landmarks(columns, self.n_landmarks, LANDMARK_KMEANS_ITERATIONS, rng)
            space = Space.from_kernel(views, columns, self.kernel, landmarks)
        else:
            space = Space.from_columns(views, columns, self.n_landmarks)
        directions = Whitening(space, labels).compute_directions(self.shrinkage)
        directions = directions[:, : self.n_directions]
        hashes = mask_weights(space.create_hashes(directions), sample)
        return hashes.with_rotation(draw_rotation(directions.shape[1], n_bits, rng))

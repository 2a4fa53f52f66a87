"""The teacher's kernel: one term for each feature, and a joint one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import blas

from fusedindex.encoding.projection import compute_squared_distances
from fusedindex.types import Bits, Floats

CHUNK_ROW_COUNT = 128  # of a kernel matrix, so that its temporaries stay in the cache
CONSTANT_TERM = 0.1  # of the kernel, which fits the intercept
DEFAULT_GAMMA = 1.0  # for a feature whose mean squared length is 1
DEFAULT_JOINT_WEIGHT = 0.3


@dataclass(frozen=True, eq=False)
class FusedKernel:
    """A weighted sum of one kernel for each feature, and a joint one for their interactions.

    A feature's kernel is the inner product if it `is_linear`, and else `1 / (1 + gamma * d)` of the
    squared distance `d`. The joint kernel is `1 / (1 + sum(joint_gammas * d))`.
    All arrays are (n_features,). `variances` are the features' mean squared lengths, and the units
    of their distances and inner products.
    """

    is_linear: Bits
    variances: Floats
    weights: Floats
    gamma: float
    joint_weight: float
    joint_gammas: Floats

    @staticmethod
    def from_shares(features: Sequence[Floats], is_linear: Bits, shares: Floats) -> FusedKernel:
        """Return the untuned kernel that weights `features` in proportion to `shares`."""
        shares = shares / shares.sum()
        variances = np.array([np.vecdot(columns, columns).mean() + 1e-20 for columns in features])
        return FusedKernel(
            is_linear,
            variances,
            weights=shares * (1 - DEFAULT_JOINT_WEIGHT),
            gamma=DEFAULT_GAMMA,
            joint_weight=DEFAULT_JOINT_WEIGHT,
            joint_gammas=DEFAULT_GAMMA * shares,
        )

    def drop_linear_features(self) -> FusedKernel:
        """Return the other terms of this kernel, which reads only the other features."""
        is_kept = ~self.is_linear
        return replace(
            self,
            is_linear=self.is_linear[is_kept],
            variances=self.variances[is_kept],
            weights=self.weights[is_kept],
            joint_gammas=self.joint_gammas[is_kept],
        )

    def compute_matrix(self, rows: Sequence[Floats], others: Sequence[Floats]) -> Floats:
        """Return (n_rows, n_others) float32. Both arguments have each feature's columns."""
        matrix = np.full((len(rows[0]), len(others[0])), CONSTANT_TERM, np.float32)
        # One product gives the reciprocal of each nonlinear term, which saves several passes.
        factors = []
        for index, (left, right) in enumerate(zip(rows, others, strict=True)):
            weight, variance = float(self.weights[index]), float(self.variances[index])
            if self.is_linear[index]:
                matrix += (weight / variance * left) @ right.T
                continue
            scale = self.gamma / (variance * weight)
            left_terms = 1 / weight + scale * np.vecdot(left, left)
            left = np.c_[-2 * scale * left, left_terms, np.full_like(left_terms, scale)]
            right = np.c_[right, np.ones(len(right), np.float32), np.vecdot(right, right)]
            factors.append((left, right.T, float(self.joint_gammas[index] * weight / self.gamma)))

        joint_offset = 1 - float(self.joint_gammas @ ~self.is_linear) / self.gamma
        for start in range(0, len(matrix), CHUNK_ROW_COUNT):
            chunk = matrix[start : start + CHUNK_ROW_COUNT]
            joint = np.full_like(chunk, joint_offset)
            for left, right, joint_factor in factors:
                reciprocals = left[start : start + CHUNK_ROW_COUNT] @ right
                blas.saxpy(reciprocals.ravel(), joint.ravel(), a=joint_factor)
                chunk += np.reciprocal(reciprocals, out=reciprocals)
            chunk += np.divide(self.joint_weight, joint, out=joint)
        return matrix

    def compare_items(self, rows: Sequence[Floats], others: Sequence[Floats]) -> Floats:
        """Return the (n_features, n_rows, n_others) inner products or squared distances."""
        comparisons = np.empty((len(rows), len(rows[0]), len(others[0])), np.float32)
        for index, (left, right) in enumerate(zip(rows, others, strict=True)):
            is_linear = self.is_linear[index]
            values = left @ right.T if is_linear else compute_squared_distances(left, right)
            np.divide(values, float(self.variances[index]), out=comparisons[index])
        return comparisons

    def sum_terms(self, comparisons: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the kernel of `comparisons`, each feature's kernel, and the joint kernel.

        The first equals `compute_matrix`, which is faster where no gradient needs the terms.
        """
        terms = comparisons * np.float32(self.gamma)
        for term, values, is_linear in zip(terms, comparisons, self.is_linear, strict=True):
            if is_linear:
                term[:] = values
            else:
                term += 1
                np.reciprocal(term, out=term)
        joint = _sum_weighted(self.joint_gammas * ~self.is_linear, comparisons)
        joint += 1
        np.reciprocal(joint, out=joint)
        matrix = _sum_weighted(self.weights, terms)
        matrix += np.float32(self.joint_weight) * joint
        matrix += CONSTANT_TERM
        return matrix, terms, joint


def _sum_weighted(weights: Floats, matrices: Floats) -> Floats:
    flat_sum = weights.astype(np.float32) @ matrices.reshape(len(matrices), -1)
    return np.asarray(flat_sum.reshape(matrices.shape[1:]))

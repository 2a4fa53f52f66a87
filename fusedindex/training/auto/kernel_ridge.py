"""Kernel ridge regression on several features, tuned on its exact leave-one-out loss.

It holds its training items, so it is never stored: `classifier.py` distils it into a network.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize, minimize_scalar

from fusedindex.encoding.projection import apply_softmax
from fusedindex.hashing.linear_algebra import compute_inverse_root
from fusedindex.matching.labels import Labels
from fusedindex.training.auto.fused_kernel import FusedKernel
from fusedindex.training.auto.network import compute_cross_entropy_errors
from fusedindex.types import Floats

DEFAULT_RIDGE = 0.1
DEFAULT_LOGIT_SCALE = 10.0
MIN_RIDGE = 1e-3
CLASS_SIZE_EXPONENT = 0.25  # of the factor that restores the outputs of a small class

# Tuning. The penalties are the precisions of Gaussian priors on the parameters' logarithms.
MAX_LOSS_EVALUATIONS = 11
KERNEL_PENALTY = 1.0
RIDGE_PENALTY = 0.3
LOGIT_SCALE_PENALTY = 0.1
MAX_LOG_DEVIATION = 5.0  # of a parameter from its default
LOG_SCALE_BOUNDS = (0.0, 5.0)
LOG_SCALE_TOLERANCE = 0.05


class RidgeSolution(NamedTuple):
    """Logits are `kernel matrix @ coefficients`. Both arrays are (n_items, n_classes).

    held_out_logits: of each training item, had it been left out.
    loss: their mean cross-entropy.
    """

    coefficients: Floats
    held_out_logits: Floats
    loss: float


def compute_targets(labels: Labels) -> Floats:
    """Return (n_items, n_labels) float32, in which an item's labels share a probability of 1."""
    members = labels.members.toarray()
    return np.asarray(members / np.maximum(members.sum(axis=1, keepdims=True), 1), np.float32)


def solve_ridge(matrix: Floats, targets: Floats, ridge: float) -> RidgeSolution:
    """Regress `targets` on the kernel `matrix`, at the scale that calibrates their softmax.

    targets: (n_items, n_classes) float32 probabilities.
    """
    root = compute_inverse_root(matrix, ridge, np.float32)
    coefficients = root @ (root.T @ targets)
    predictions = targets - coefficients / np.vecdot(root, root)[:, None]
    if (targets.max(axis=1) == 1).all():  # regression shrinks a small class's outputs most
        class_sizes = np.maximum(targets.sum(axis=0), 1)
        class_factors = (class_sizes.mean() / class_sizes) ** CLASS_SIZE_EXPONENT
        coefficients *= class_factors
        predictions *= class_factors
    scale, loss = find_best_scale(
        lambda scale: _compute_cross_entropy(scale * predictions, targets)
    )
    return RidgeSolution(scale * coefficients, scale * predictions, loss / len(targets))


def find_best_scale(compute_loss: Callable[[float], float]) -> tuple[float, float]:
    """Return the factor from predictions to logits that minimizes `compute_loss`, and that loss."""
    result = minimize_scalar(
        lambda log_scale: compute_loss(float(np.exp(log_scale))),
        bounds=LOG_SCALE_BOUNDS,
        method="bounded",
        options={"xatol": LOG_SCALE_TOLERANCE},
    )
    return float(np.exp(result.x)), float(result.fun)


def _compute_cross_entropy(logits: Floats, targets: Floats) -> float:
    return -float(np.vdot(targets, np.log(apply_softmax(logits))))


class Hyperparameters(NamedTuple):
    """What `tune_hyperparameters` tunes. `logit_scale` multiplies the regression's outputs."""

    kernel: FusedKernel
    ridge: float = DEFAULT_RIDGE
    logit_scale: float = DEFAULT_LOGIT_SCALE

    def to_logarithms(self) -> Floats:
        """Return one vector of logarithms, which ends in the ridge's and the scale's."""
        kernel = self.kernel
        scalars = kernel.gamma, kernel.joint_weight, self.ridge, self.logit_scale
        return np.asarray(np.log(np.r_[kernel.weights, kernel.joint_gammas, scalars]))

    def with_logarithms(self, logarithms: Floats) -> Hyperparameters:
        """Invert `to_logarithms`."""
        weights, joint_gammas = np.exp(logarithms[:-4]).reshape(2, -1)
        gamma, joint_weight, ridge, logit_scale = np.exp(logarithms[-4:]).tolist()
        kernel = replace(
            self.kernel,
            weights=weights,
            gamma=gamma,
            joint_weight=joint_weight,
            joint_gammas=joint_gammas,
        )
        return Hyperparameters(kernel, ridge, logit_scale)


def tune_hyperparameters(
    kernel: FusedKernel, features: Sequence[Floats], targets: Floats
) -> tuple[Hyperparameters, float]:
    """Return the parameters near `kernel` with the least leave-one-out loss, and its mean."""
    comparisons = kernel.compare_items(features, features)
    default = Hyperparameters(kernel)
    prior_means = default.to_logarithms()
    penalties = np.full(len(prior_means), KERNEL_PENALTY)
    penalties[-2:] = RIDGE_PENALTY, LOGIT_SCALE_PENALTY

    def compute_objective(deviations: Floats) -> tuple[float, Floats]:
        hyperparameters = default.with_logarithms(prior_means + deviations)
        loss, gradient = compute_leave_one_out_loss(hyperparameters, comparisons, targets)
        loss += float(penalties @ np.square(deviations)) / 2
        return loss / len(targets), (gradient + penalties * deviations) / len(targets)

    lower_bounds = np.full(len(prior_means), -MAX_LOG_DEVIATION)
    lower_bounds[-2] = np.log(MIN_RIDGE / DEFAULT_RIDGE)
    result = minimize(
        compute_objective,
        np.zeros(len(prior_means)),
        jac=True,
        bounds=[(float(bound), MAX_LOG_DEVIATION) for bound in lower_bounds],
        options={"maxfun": MAX_LOSS_EVALUATIONS},
    )
    return default.with_logarithms(prior_means + result.x), float(result.fun)


def compute_leave_one_out_loss(
    hyperparameters: Hyperparameters, comparisons: Floats, targets: Floats
) -> tuple[float, Floats]:
    """Return the summed cross-entropy, and its gradient in `hyperparameters.to_logarithms()`.

    comparisons: (n_features, n_items, n_items), from `FusedKernel.compare_items`.
    """
    kernel, ridge, logit_scale = hyperparameters
    matrix, terms, joint = kernel.sum_terms(comparisons)
    root = compute_inverse_root(matrix, ridge, np.float32)
    inverse = root @ root.T
    diagonal = inverse.diagonal()[:, None]
    coefficients = inverse @ targets
    residuals = coefficients / diagonal
    logits = logit_scale * (targets - residuals)
    errors = compute_cross_entropy_errors(targets, logits)

    # The gradient in `matrix`, through the coefficients and through the diagonal.
    scaled_errors = logit_scale * errors / diagonal
    gradient = (inverse @ scaled_errors) @ coefficients.T
    gradient -= (inverse * np.vecdot(scaled_errors, residuals)) @ inverse

    def compute_products(matrices: Floats, other: Floats) -> Floats:
        return np.asarray(matrices.reshape(len(matrices), -1) @ other.ravel())

    weight_gradients = kernel.weights * compute_products(terms, gradient)
    # For k = 1 / (1 + gamma * d), the derivative in log(gamma) is k * k - k.
    square_gradients = kernel.weights * compute_products(np.square(terms, out=terms), gradient)
    gamma_gradient = (square_gradients - weight_gradients) @ ~kernel.is_linear
    joint_gradient = gradient * joint * np.float32(kernel.joint_weight)
    joint_gamma_gradients = compute_products(comparisons, joint_gradient * joint)
    joint_gamma_gradients = -joint_gamma_gradients * kernel.joint_gammas * ~kernel.is_linear
    scalar_gradients = (
        gamma_gradient,
        joint_gradient.sum(dtype=np.float64),
        ridge * np.trace(gradient),
        np.vdot(errors, logits),
    )
    loss = _compute_cross_entropy(logits, targets)
    return loss, np.r_[weight_gradients, joint_gamma_gradients, scalar_gradients]

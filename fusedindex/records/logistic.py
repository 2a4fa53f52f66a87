"""Logistic regression with a Gaussian prior."""

from typing import Any

import numpy as np

from fusedindex.batch import to_dense
from fusedindex.matching.scorer import to_probabilities
from fusedindex.types import Floats

type GaussianPrior = tuple[Floats, Floats]
"""The mean and the precision of each coefficient."""

_LABEL_NOISE = 0.02  # the share of labels that are assumed to be wrong
_MAX_STEPS = 12
_CONVERGENCE_TOLERANCE = 0.01  # nats
_MIN_PROBABILITY = 1e-14
_MIN_STEP_LENGTH = 1e-3


def fit_logistic(
    inputs: Any,
    targets: Floats,
    weights: Floats,
    prior: GaussianPrior,
    initial: Floats | None = None,
    max_steps: int = _MAX_STEPS,
) -> Floats:
    """Return the most probable coefficients, by Newton's method from `initial` or the prior mean.

    inputs: (n, coefficient_count), dense or sparse.
    targets, weights: (n,). Targets may lie between 0 and 1.
    """
    initial = prior[0] if initial is None else initial
    return _minimize_loss(inputs, targets, weights, prior, initial, max_steps, 0)[1]


def fit_noisy_logistic(
    inputs: Any, targets: Floats, weights: Floats, prior: GaussianPrior
) -> Floats:
    """Return coefficients as `fit_logistic` does, where any target of 0 or 1 may be wrong.

    Labels that contradict the prior are either noise or show that it is wrong, so both are tried.
    """
    label_noise = _LABEL_NOISE * ((targets == 0) | (targets == 1))
    fits = [
        _minimize_loss(inputs, targets, weights, prior, initial, _MAX_STEPS, label_noise)
        for initial in (prior[0], fit_logistic(inputs, targets, weights, prior))
    ]
    return min(fits, key=lambda fit: fit[0])[1]


def _minimize_loss(
    inputs: Any,
    targets: Floats,
    weights: Floats,
    prior: GaussianPrior,
    coefficients: Floats,
    max_steps: int,
    label_noise: Floats | int,
) -> tuple[float, Floats]:
    """Return the loss and the coefficients after Newton steps from `coefficients`."""
    mean, precision = prior

    def predict_labels(log_odds: Floats) -> Floats:
        """Return the probability that the observed label is 1."""
        noisy = label_noise + (1 - 2 * label_noise) * to_probabilities(log_odds.astype(float))
        return np.asarray(noisy).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)

    def evaluate_loss(coefficients: Floats) -> tuple[float, Floats]:
        """Return the negative log posterior, and the log-odds."""
        log_odds = inputs @ coefficients.astype(inputs.dtype)
        predicted = predict_labels(log_odds)
        log_loss = -weights @ (targets * np.log(predicted) + (1 - targets) * np.log1p(-predicted))
        return float(log_loss + precision @ (coefficients - mean) ** 2 / 2), log_odds

    loss, log_odds = evaluate_loss(coefficients)
    for _ in range(max_steps):
        clean, noisy = to_probabilities(log_odds), predict_labels(log_odds)
        attenuation = np.where(
            label_noise > 0, (1 - 2 * label_noise) * clean * (1 - clean) / (noisy * (1 - noisy)), 1
        )
        gradient = (weights * attenuation * (noisy - targets)).astype(inputs.dtype) @ inputs
        scaled = inputs * np.sqrt(weights * clean * (1 - clean)).astype(inputs.dtype)[:, None]
        hessian = to_dense(scaled.T @ scaled) + np.diag(precision)
        step = np.linalg.solve(hessian, gradient + precision * (coefficients - mean))

        step_length = 1.0
        new_loss, log_odds = evaluate_loss(coefficients - step)
        while new_loss > loss and step_length > _MIN_STEP_LENGTH:
            step_length /= 2
            new_loss, log_odds = evaluate_loss(coefficients - step_length * step)
        coefficients = coefficients - step_length * step
        improvement, loss = loss - new_loss, new_loss
        if improvement < _CONVERGENCE_TOLERANCE:
            break
    return loss, coefficients

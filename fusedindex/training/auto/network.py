"""A network with one hidden ReLU layer, its gradients, and AdamW."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fusedindex.encoding.projection import apply_relu, apply_softmax
from fusedindex.types import Floats

WARMUP_STEP_COUNT = 20
MOMENTUM = 0.9
SECOND_MOMENT_UPDATE_RATE = 0.02


class UnitGroup(NamedTuple):
    """The hidden `units` that read the input `columns`."""

    columns: slice
    units: slice


@dataclass(frozen=True, eq=False)
class Perceptron:
    """The parameters of a network, or their gradients.

    hidden_weights: for each of `groups`, (n_group_columns, n_group_units).
    hidden_bias: (n_units,). output_weights: (n_units, n_outputs). output_bias: (n_outputs,).
    """

    groups: Sequence[UnitGroup]
    hidden_weights: Sequence[Floats]
    hidden_bias: Floats
    output_weights: Floats
    output_bias: Floats

    @staticmethod
    def draw_initial(
        groups: Sequence[UnitGroup],
        input_norms: Sequence[float],
        output_count: int,
        rng: np.random.Generator,
    ) -> Perceptron:
        """Return random hidden units for inputs whose columns in `groups` have `input_norms`."""
        shapes = [tuple(span.stop - span.start for span in group) for group in groups]
        hidden_weights = [
            rng.standard_normal(shape, np.float32) / norm
            for shape, norm in zip(shapes, input_norms, strict=True)
        ]
        unit_count = groups[-1].units.stop
        return Perceptron(
            groups,
            hidden_weights,
            rng.uniform(-1, 1, unit_count).astype(np.float32),
            np.zeros((unit_count, output_count), np.float32),
            np.zeros(output_count, np.float32),
        )

    @property
    def arrays(self) -> list[Floats]:
        return [*self.hidden_weights, self.hidden_bias, self.output_weights, self.output_bias]

    def compute_gradients(
        self,
        inputs: Floats,
        compute_errors: Callable[[Floats], Floats],
        dropout_factors: Floats | None = None,
    ) -> Perceptron:
        """Return the gradients of a loss that is summed over the (batch_size, n_columns) `inputs`.

        compute_errors: from the (batch_size, n_outputs) outputs to the loss's gradient in them.
        dropout_factors: (batch_size, n_units), which multiply the hidden activations.
        """
        hidden = np.empty((len(inputs), len(self.hidden_bias)), inputs.dtype)
        for (columns, units), weights in zip(self.groups, self.hidden_weights, strict=True):
            np.matmul(inputs[:, columns], weights, out=hidden[:, units])
        hidden = apply_relu(hidden, self.hidden_bias)
        if dropout_factors is not None:
            hidden *= dropout_factors
        output_errors = compute_errors(hidden @ self.output_weights + self.output_bias)
        hidden_errors = output_errors @ self.output_weights.T
        if dropout_factors is not None:
            hidden_errors *= dropout_factors
        hidden_errors *= hidden > 0
        return Perceptron(
            self.groups,
            [inputs[:, columns].T @ hidden_errors[:, units] for columns, units in self.groups],
            np.ones(len(inputs), inputs.dtype) @ hidden_errors,
            hidden.T @ output_errors,
            output_errors.sum(axis=0),
        )


def compute_cross_entropy_errors(targets: Floats, logits: Floats) -> Floats:
    """Return the gradient of the cross-entropy in `logits`. All are (batch_size, n_classes)."""
    return np.asarray(apply_softmax(logits) * targets.sum(axis=1, keepdims=True) - targets)


class AdamW:
    """AdamW with one second moment per array, a linear warmup and a linear decay.

    learning_rates: one for each of `network.arrays`.
    weight_decay: in a step at the full learning rate.
    """

    def __init__(
        self,
        network: Perceptron,
        learning_rates: Sequence[float],
        weight_decay: float,
        step_count: int,
    ) -> None:
        self.parameters = network.arrays
        self.learning_rates = learning_rates
        self.weight_decay = weight_decay
        self.step_count = step_count
        self.momenta = [np.zeros_like(array) for array in self.parameters]
        self.second_moments = [0.0] * len(self.parameters)

    def apply_gradients(self, gradients: Perceptron, step: int) -> None:
        """Update the network in place. `gradients` is overwritten."""
        schedule = min(1, (step + 1) / WARMUP_STEP_COUNT) * (1 - step / self.step_count)
        decay_factor = 1 - schedule * self.weight_decay
        update_rate = max(SECOND_MOMENT_UPDATE_RATE, 1 / (step + 1))
        arrays = zip(self.parameters, self.momenta, gradients.arrays, strict=True)
        for index, (parameter, momentum, gradient) in enumerate(arrays):
            mean_square = float(np.vdot(gradient, gradient)) / gradient.size
            self.second_moments[index] += (mean_square - self.second_moments[index]) * update_rate
            momentum *= MOMENTUM
            momentum += gradient
            learning_rate = schedule * self.learning_rates[index] * (1 - MOMENTUM)
            step_size = learning_rate / (self.second_moments[index] + 1e-20) ** 0.5
            parameter *= decay_factor
            parameter -= np.multiply(momentum, step_size, out=gradient)

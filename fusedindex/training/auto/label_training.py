"""Training a network on labels, with input noise, dropout and mixup. It suits large samples."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from fusedindex.encoding.projection import compute_squared_distances
from fusedindex.training.auto.network import (
    AdamW,
    Perceptron,
    UnitGroup,
    compute_cross_entropy_errors,
)
from fusedindex.types import Floats

UNIT_COUNT = 512
# With more items than this, the epoch count and the regularization decrease.
REFERENCE_ITEM_COUNT = 3000

# The duration of training.
EPOCH_COUNT = 100
MIN_EXAMPLES_PER_CLASS = 1000
MAX_INPUT_VALUES = 9e8  # examples x columns, over all steps
BATCH_SIZE = 256
LEARNING_RATE = 2.5e-3
MAX_WEIGHT_DECAY_STEPS = 2000  # longer training has the same total decay

# Regularization at full strength.
INPUT_NOISE = 0.9
DROPOUT_RATE = 0.25
MIXUP_ALPHA = 0.5
WEIGHT_DECAY = 0.003
STRENGTH_EXPONENT = 0.36  # of the item count
MIN_STRENGTH = 1e-3
NOISE_ROW_COUNT = 2048  # noise and dropout masks are drawn once, and reused

# The distance to the nearest neighbour, relative to an item's length, at which regularization has
# full strength. Where neighbours are nearer, noise would blur the classes.
FULL_STRENGTH_DISTANCE = 0.5
SPACING_QUERY_COUNT = 256
MIN_LEARNING_RATE_DIVISOR = 0.1


@dataclass(frozen=True)
class _Hyperparameters:
    input_noise: float  # relative to each column's standard deviation
    dropout_rate: float
    mixup_alpha: float  # the parameter of its beta distribution (Zhang et al., 2018)
    weight_decay: float  # in a step at the full learning rate
    learning_rate: float


def train_on_labels(
    columns: Floats, members: sparse.csr_array, rng: np.random.Generator
) -> Perceptron:
    """Return a network that minimizes the cross-entropy.

    columns: (n_items, n_columns) float32, with a mean square of 1.
    members: (n_items, n_classes) 0/1.
    """
    item_count, column_count = columns.shape
    class_count = members.shape[1]
    hyperparameters = _choose_hyperparameters(columns, rng)
    step_count = _count_steps(columns, class_count)
    is_member = members.astype(bool).toarray()
    label_weights = 1 / np.maximum(is_member.sum(axis=1, keepdims=True, dtype=np.float32), 1)

    noise = rng.standard_normal((NOISE_ROW_COUNT, column_count), np.float32)
    noise *= hyperparameters.input_noise * columns[:: item_count // NOISE_ROW_COUNT + 1].std(axis=0)
    is_active = rng.random((NOISE_ROW_COUNT, UNIT_COUNT)) > hyperparameters.dropout_rate
    dropout_factors = is_active / np.float32(1 - hyperparameters.dropout_rate)
    group = UnitGroup(slice(0, column_count), slice(0, UNIT_COUNT))
    network = Perceptron.draw_initial([group], [column_count**0.5], class_count, rng)

    learning_rates = [hyperparameters.learning_rate] * len(network.arrays)
    weight_decay = hyperparameters.weight_decay * min(1, MAX_WEIGHT_DECAY_STEPS / step_count)
    optimizer = AdamW(network, learning_rates, weight_decay, step_count)
    alpha = hyperparameters.mixup_alpha
    for step in range(step_count):
        rows = rng.integers(item_count, size=BATCH_SIZE)
        noise_start = rng.integers(NOISE_ROW_COUNT - BATCH_SIZE)
        noise_rows = slice(noise_start, noise_start + BATCH_SIZE)
        mixup_weights = rng.beta(alpha, alpha, (BATCH_SIZE, 1)).astype(np.float32)
        inputs = columns[rows]
        targets = is_member[rows] * label_weights[rows]
        for values in (inputs, targets):
            values += (values[::-1] - values) * mixup_weights
        inputs += noise[noise_rows]
        compute_errors = partial(compute_cross_entropy_errors, targets)
        gradients = network.compute_gradients(inputs, compute_errors, dropout_factors[noise_rows])
        optimizer.apply_gradients(gradients, step)
    return network


def _choose_hyperparameters(columns: Floats, rng: np.random.Generator) -> _Hyperparameters:
    """Regularize less where the items of `columns` are many, or close together."""
    probe = columns[rng.permutation(len(columns))[:REFERENCE_ITEM_COUNT]]
    distances = compute_squared_distances(probe[:SPACING_QUERY_COUNT], probe)
    nearest_distances = np.partition(distances, 1, axis=1)[:, 1]
    relative_distance = np.sqrt(np.median(nearest_distances) / columns.shape[1])
    spacing = min(1, relative_distance / FULL_STRENGTH_DISTANCE)
    strength = float(spacing * (len(probe) / len(columns)) ** STRENGTH_EXPONENT) + MIN_STRENGTH
    return _Hyperparameters(
        input_noise=INPUT_NOISE * strength,
        dropout_rate=DROPOUT_RATE * strength,
        mixup_alpha=MIXUP_ALPHA * strength**2,
        weight_decay=WEIGHT_DECAY * strength,
        # Items that are close together need finer class boundaries.
        learning_rate=LEARNING_RATE / max(float(spacing), MIN_LEARNING_RATE_DIVISOR),
    )


def _count_steps(columns: Floats, class_count: int) -> int:
    item_count, column_count = columns.shape
    epoch_count = EPOCH_COUNT * min(1, REFERENCE_ITEM_COUNT / item_count) ** 0.5
    example_count = max(epoch_count * item_count, MIN_EXAMPLES_PER_CLASS * class_count)
    return int(min(example_count, MAX_INPUT_VALUES / column_count) / BATCH_SIZE)

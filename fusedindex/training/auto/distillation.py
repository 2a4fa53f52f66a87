"""Training a network to reproduce a teacher's logits, on crossovers of the training items."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from fusedindex.training.auto.network import AdamW, Perceptron, UnitGroup
from fusedindex.types import Floats, Rows

# The hidden units.
JOINT_UNIT_COUNT = 256
UNITS_PER_FEATURE = 192
MAX_FEATURE_UNITS = 960  # over all features
UNIT_COUNT_MULTIPLE = 32  # the single-item kernel computes this many at once
MAX_ITEMS_FOR_HALF_SIZE = 200
# With many columns, units are costly to encode, and few classes need fewer of them.
MIN_COLUMNS_FOR_REDUCED_SIZE = 512
MAX_CLASSES_FOR_REDUCED_SIZE = 16
REDUCED_SIZE_FACTOR = 2 / 3

# The duration of training.
BATCH_SIZE = 128
MAX_STEPS_PER_ITEM = 2
STEPS_PER_ROOT_ITEM = 25  # times the square root of the item count
MIN_STEP_COUNT = 150
MAX_STEP_COUNT = 1200
EPOCH_COUNT = 6  # over the examples, each of which costs an evaluation of the teacher

# The learning rates, for targets with a root mean square of 1.
HIDDEN_LEARNING_RATE = 0.16  # divided by the norm of a unit's inputs
BIAS_LEARNING_RATE = 0.04
OUTPUT_LEARNING_RATE = 0.045  # divided by the square root of the unit count
OUTPUT_BIAS_LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.002

MAX_CROSSOVER_RATE = 0.5
MASK_COUNT = 8 * BATCH_SIZE  # crossover masks are drawn once, and reused


def distil_teacher(
    compute_logits: Callable[[Floats], Floats],
    columns: Floats,
    widths: Sequence[int],
    rng: np.random.Generator,
) -> Perceptron:
    """Return a network that minimizes the squared difference from `compute_logits`.

    columns: (n_items, n_columns) float32, the concatenated features of `widths`.
    Like the teacher's kernel, the network has a group of units for each feature, then a joint one.
    """
    step_count = _count_steps(len(columns))
    examples = _Crossovers(columns, step_count * BATCH_SIZE // EPOCH_COUNT, rng)
    chunks = np.array_split(np.arange(len(examples)), len(examples) // MASK_COUNT + 1)
    targets = np.vstack([compute_logits(examples.create_inputs(rows)) for rows in chunks])
    target_mean = targets.mean(axis=0)
    targets -= target_mean
    target_scale = float(targets.std()) + 1e-20
    targets /= target_scale

    groups = _create_groups(widths, len(columns), targets.shape[1])
    squares = np.einsum("ij,ij->j", columns, columns) / len(columns)
    input_norms = [float(squares[group.columns].sum()) ** 0.5 + 1e-10 for group in groups]
    network = Perceptron.draw_initial(groups, input_norms, targets.shape[1], rng)
    learning_rates = [
        *(HIDDEN_LEARNING_RATE / norm for norm in input_norms),
        BIAS_LEARNING_RATE,
        OUTPUT_LEARNING_RATE / len(network.hidden_bias) ** 0.5,
        OUTPUT_BIAS_LEARNING_RATE,
    ]
    optimizer = AdamW(network, learning_rates, WEIGHT_DECAY, step_count)
    for step, rows in enumerate(rng.integers(len(examples), size=(step_count, BATCH_SIZE))):
        compute_errors = partial(np.add, -targets[rows])
        gradients = network.compute_gradients(examples.create_inputs(rows), compute_errors)
        optimizer.apply_gradients(gradients, step)

    network.output_weights[:] *= target_scale
    network.output_bias[:] = target_scale * network.output_bias + target_mean
    return network


def _count_steps(item_count: int) -> int:
    step_count = min(MAX_STEPS_PER_ITEM * item_count, STEPS_PER_ROOT_ITEM * item_count**0.5)
    return int(np.clip(step_count, MIN_STEP_COUNT, MAX_STEP_COUNT))


class _Crossovers:
    """`count` synthetic items. Each is an item of `columns` with some columns of another item.

    On the items alone a network would learn their labels, and not the function between them.
    """

    def __init__(self, columns: Floats, count: int, rng: np.random.Generator) -> None:
        self.columns = columns
        self.parent_rows = rng.integers(len(columns), size=(2, count))
        rates = rng.uniform(0, MAX_CROSSOVER_RATE, (MASK_COUNT, 1))
        is_swapped = rng.random((MASK_COUNT, columns.shape[1]), np.float32) < rates
        self.masks = is_swapped.astype(np.float32)

    def __len__(self) -> int:
        return int(self.parent_rows.shape[1])

    def create_inputs(self, rows: Rows) -> Floats:
        """Return the (len(rows), n_columns) columns of the synthetic items at `rows`."""
        inputs, differences = self.columns[self.parent_rows[:, rows]]
        differences -= inputs
        differences *= self.masks[rows % MASK_COUNT]
        inputs += differences
        return np.asarray(inputs)


def _create_groups(widths: Sequence[int], item_count: int, class_count: int) -> list[UnitGroup]:
    """Return a group for each feature of `widths` if there are several, then the joint group."""
    column_spans = [slice(*span) for span in pairwise(np.cumsum([0, *widths]).tolist())]
    if len(widths) == 1:
        unit_counts = [JOINT_UNIT_COUNT + UNITS_PER_FEATURE]
    else:
        column_spans.append(slice(0, sum(widths)))
        feature_units = min(UNITS_PER_FEATURE, MAX_FEATURE_UNITS // len(widths))
        unit_counts = [feature_units] * len(widths) + [JOINT_UNIT_COUNT]
    if item_count <= MAX_ITEMS_FOR_HALF_SIZE:
        unit_counts = [count // 2 for count in unit_counts]
    elif (
        sum(widths) >= MIN_COLUMNS_FOR_REDUCED_SIZE and class_count <= MAX_CLASSES_FOR_REDUCED_SIZE
    ):
        unit_counts = [round(REDUCED_SIZE_FACTOR * count) for count in unit_counts]
    unit_counts = [count + -count % UNIT_COUNT_MULTIPLE for count in unit_counts]
    unit_spans = [slice(*span) for span in pairwise(np.cumsum([0, *unit_counts]).tolist())]
    return list(map(UnitGroup, column_spans, unit_spans, strict=True))

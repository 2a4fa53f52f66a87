"""The cross-validation folds on which candidates are fitted and evaluated."""

from dataclasses import dataclass, replace

import numpy as np

from fusedindex.encoding.projection import Hashes, compute_squared_distances
from fusedindex.hashing.sample import Sample
from fusedindex.matching.labels import find_components
from fusedindex.metrics import DistanceHistogram
from fusedindex.training.auto.learner import Learner, TrainingSet
from fusedindex.training.auto.preprocessing import Preprocessing
from fusedindex.training.evaluator import RankingEvaluator
from fusedindex.training.sampling import sample_rows
from fusedindex.training.splits import assign_split_units, draw_seed, split_rows
from fusedindex.training.task import Task, TaskType
from fusedindex.types import Bits, Floats, Rows

MIN_ITEM_COUNT = 16
MAX_FOLD_ITEMS = 4000  # training and holdout items together
MAX_FOLD_COUNT = 4
MIN_HOLDOUT_ITEMS = 3
TARGET_UNIT_COUNT = 200  # held out, over all folds

# The final fit holds out this many items too, if the sample is so large that it does not need them.
HOLDOUT_ITEM_COUNT = 1000
MIN_SAMPLE_TO_HOLDOUT_RATIO = 20

# A near duplicate's squared distance is a small fraction of that to the neighbour of this rank.
REFERENCE_NEIGHBOUR_RANK = 24
MAX_DUPLICATE_DISTANCE_RATIO = 0.01
SKETCH_DIMENSION = 32  # of the random projection in which those distances are measured
CHUNK_DISTANCE_COUNT = 1 << 22


@dataclass(frozen=True, eq=False)
class Fold:
    """A training set, and the held-out items to evaluate on.

    query_units: the split unit of each query of `evaluator`. Different units are independent.
    fitted_count: the number of items that the learner is fitted to.
    holdout_points: if given, these replace the learner's outputs for `holdout`.
    """

    training_set: TrainingSet
    holdout: Sample
    evaluator: RankingEvaluator
    query_units: Rows
    fitted_count: int
    holdout_points: Floats | None = None

    def evaluate_code(self, parts: tuple[Hashes, ...]) -> DistanceHistogram:
        """Rank the held-out items by `parts`, of which the first is the learner's."""
        if self.holdout_points is None:
            return self.evaluator.evaluate_code(parts, self.holdout)
        activations = parts[0].apply_activation(self.holdout_points / (parts[0].temperature or 1))
        projections = parts[0].apply_rotation(activations)
        if parts[0].dither is not None:
            projections += self.holdout.compute_projections([parts[0].dither])
        bits = [projections > 0]
        bits += [self.holdout.compute_bits([part]) for part in parts[1:]]
        return self.evaluator.evaluate_bits(np.hstack(bits))


def create_leave_one_out_folds(final_set: TrainingSet, learner: Learner) -> list[Fold]:
    """Return at most one fold, on the held-out points of `learner`. It needs no second fit.

    The fold's training items only serve the binarizer.
    """
    embedding = final_set.get_embedding(learner)
    subset = final_set.subset
    holdout_count = min(len(subset) // 2, HOLDOUT_ITEM_COUNT)
    holdout_rows, training_rows = np.split(np.arange(len(subset)), [holdout_count])
    training_set = TrainingSet(
        subset.take_rows(training_rows), final_set.preprocessing, final_set.seed
    )
    points = embedding.points[training_rows[training_set.subset_rows]]
    training_set.set_embedding(learner, replace(embedding, points=points))
    fold = _create_fold(training_set, subset.take_rows(holdout_rows), holdout_rows)
    if fold is None:
        return []
    fitted_count = len(final_set.sample) - 1
    return [replace(fold, fitted_count=fitted_count, holdout_points=embedding.points[holdout_rows])]


def drop_near_duplicates(training_set: TrainingSet, rng: np.random.Generator) -> TrainingSet:
    """Drop the items that nearly repeat an earlier one with a label in common.

    Leaving out one item says nothing while its near duplicate remains.
    """
    sample = training_set.sample
    sketch = sample.compute_sketch(training_set.preprocessing.views, SKETCH_DIMENSION, rng)
    pairs = np.argwhere(_find_near_duplicates(sketch, np.arange(len(sample))))
    pairs = pairs[pairs[:, 0] < pairs[:, 1]]
    repeated_rows = pairs[training_set.labels.count_shared_labels(pairs) > 0, 1]
    if not len(repeated_rows):
        return training_set
    distinct = sample.take_rows(np.setdiff1d(np.arange(len(sample)), repeated_rows))
    if not distinct.is_trainable():
        return training_set
    return TrainingSet(distinct, training_set.preprocessing, training_set.seed)


def create_folds(
    task: Task, preprocessing: Preprocessing, max_count: int, rng: np.random.Generator
) -> list[Fold]:
    """Return enough folds to hold out `TARGET_UNIT_COUNT` units; none for too small a sample."""
    sample = task.sample
    if len(sample) < MIN_ITEM_COUNT:
        return []
    sample = sample.take_rows(sample_rows(len(sample), sample.labels, MAX_FOLD_ITEMS, rng))
    sketch = sample.compute_sketch(preprocessing.views, SKETCH_DIMENSION, rng)
    duplicate_pairs = np.argwhere(_find_near_duplicates(sketch, np.arange(len(sample))))
    duplicate_groups = find_components(duplicate_pairs, len(sample))
    units = _merge_groupings(_assign_units(task, sample), duplicate_groups)
    seed = draw_seed(rng)

    folds: list[Fold] = []
    for fold_index in range(MAX_FOLD_COUNT):
        fold_rng = np.random.default_rng(seed)
        training_rows, holdout_rows = split_rows(units, 1 / MAX_FOLD_COUNT, fold_rng, fold_index)
        if task.task_type is TaskType.CLASSES:  # retrieving a duplicate says nothing about a class
            first_indices = np.unique(duplicate_groups[holdout_rows], return_index=True)[1]
            holdout_rows = holdout_rows[first_indices]
        training = sample.take_rows(training_rows)
        if not training.is_trainable():
            continue
        training_set = TrainingSet(training, preprocessing, seed + fold_index)
        if fold := _create_fold(training_set, sample.take_rows(holdout_rows), units[holdout_rows]):
            folds.append(fold)
        unit_count = sum(len(np.unique(fold.query_units)) for fold in folds)
        if unit_count >= TARGET_UNIT_COUNT or len(folds) == max_count:
            break
    return folds


def create_final_split(
    task: Task, preprocessing: Preprocessing, rng: np.random.Generator
) -> tuple[TrainingSet, Fold | None]:
    """Return the final code's training set and, if the sample is large, a fold to test it on."""
    sample = task.sample
    full_set = TrainingSet(sample, preprocessing, draw_seed(rng))
    if len(sample) < MIN_SAMPLE_TO_HOLDOUT_RATIO * HOLDOUT_ITEM_COUNT:
        return full_set, None
    units = _assign_units(task, sample)
    training_rows, holdout_rows = split_rows(units, HOLDOUT_ITEM_COUNT / len(sample), rng)
    if len(holdout_rows) > 2 * HOLDOUT_ITEM_COUNT:
        return full_set, None

    sketch = sample.compute_sketch(preprocessing.views, SKETCH_DIMENSION, rng)
    is_leaked = _find_near_duplicates(sketch, holdout_rows)[:, training_rows].any(axis=1)
    holdout_rows = holdout_rows[~is_leaked]
    if len(holdout_rows) <= HOLDOUT_ITEM_COUNT / 2:
        return full_set, None
    training_set = replace(full_set, sample=sample.take_rows(training_rows))
    fold = _create_fold(training_set, sample.take_rows(holdout_rows), units[holdout_rows])
    return (training_set, fold) if fold else (full_set, None)


def _create_fold(training_set: TrainingSet, holdout: Sample, holdout_units: Rows) -> Fold | None:
    """Return None if `holdout` is too small, or has no query."""
    if len(holdout) < MIN_HOLDOUT_ITEMS:
        return None
    evaluator = RankingEvaluator.from_sample(holdout, training_set.views, training_set.create_rng())
    if not evaluator.query_count:
        return None
    query_units = holdout_units[evaluator.query_rows]
    return Fold(training_set, holdout, evaluator, query_units, len(training_set.sample))


def _assign_units(task: Task, sample: Sample) -> Rows:
    if task.task_type in (TaskType.NEIGHBOURS, TaskType.CLASSES):
        return np.arange(len(sample))
    return assign_split_units(sample.require_supervision("a split by groups"), sample.open_set)


def _find_near_duplicates(points: Floats, rows: Rows) -> Bits:
    """Return (len(rows), n_items): each row's near duplicates in `points`, including itself."""
    rank = min(REFERENCE_NEIGHBOUR_RANK, len(points) // 2)
    masks = []
    for chunk in np.array_split(rows, len(rows) * len(points) // CHUNK_DISTANCE_COUNT + 1):
        distances = compute_squared_distances(points[chunk], points)
        reference_distances = np.partition(distances, rank, axis=1)[:, rank, None]
        masks.append(distances < MAX_DUPLICATE_DISTANCE_RATIO * reference_distances)
    return np.vstack(masks)


def _merge_groupings(first: Rows, second: Rows) -> Rows:
    """Return a group index for each item, shared by the items that either grouping joins."""
    edges = np.c_[first, first.max() + 1 + second]
    return find_components(edges, int(edges.max()) + 1)[first]

"""The steps of `auto`: select a learner, then a binarizer, by cross-validation; then fit both."""

from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from fusedindex.encoding.projection import Hashes
from fusedindex.hashing.sample import Sample
from fusedindex.metrics import DistanceHistogram
from fusedindex.training.auto.binarizer import (
    Binarizer,
    choose_logit_binarizer,
)
from fusedindex.training.auto.candidates import CANDIDATES
from fusedindex.training.auto.folds import (
    Fold,
    create_final_split,
    create_folds,
    create_leave_one_out_folds,
    drop_near_duplicates,
)
from fusedindex.training.auto.learner import Embedding, Learner, TrainingSet
from fusedindex.training.auto.learners import Clustered
from fusedindex.training.auto.preprocessing import fit_preprocessing
from fusedindex.training.auto.recipes import Recipe, select_recipe
from fusedindex.training.auto.teacher import MAX_TEACHER_ITEMS
from fusedindex.training.methods import FitResult
from fusedindex.training.task import Task, TaskType, infer_task
from fusedindex.types import Progress

STEP_COUNT = 4
MAX_VALIDATION_BITS = 512
# If features are kept. A scorer can reorder any candidates, but unseen classes need bits that
# retrieve them.
UNSUPERVISED_FRACTION_WITH_SCORER = 1 / 2

MIN_REPORTED_QUERIES = 20
REPORTED_DECIMALS = 4


class _Selection(NamedTuple):
    """A `learner` that was selected for `task` on `folds`, and is to be fitted to `final_set`."""

    task: Task
    learner: Learner
    folds: list[Fold]
    final_set: TrainingSet


def fit_best_recipe(
    sample: Sample, n_bits: int, rng: np.random.Generator, progress: Progress
) -> FitResult:
    """Select among the `CANDIDATES` for the task of `sample`, and fit a code of `n_bits` bits."""
    progress("training", 0, STEP_COUNT)
    task = infer_task(sample, rng)
    has_teacher = task.task_type is TaskType.CLASSES and len(task.sample) <= MAX_TEACHER_ITEMS
    preprocessing = fit_preprocessing(task.sample, rng, for_classifier=has_teacher)
    final_set, test_fold = create_final_split(task, preprocessing, rng)

    progress("training", 1, STEP_COUNT)
    selection = _try_small_classes(task, final_set, rng) or _select_learner(task, final_set, rng)
    task, _, folds, final_set = selection

    progress("training", 2, STEP_COUNT)
    recipe, ranking = _select_binarizer(selection, n_bits)

    progress("training", 3, STEP_COUNT)
    final_recipe = recipe
    if task.partly_labelled_sample:  # selection saw only the items whose class the pairs give
        full_set = TrainingSet(task.partly_labelled_sample, preprocessing, final_set.seed)
        if Clustered().is_applicable(full_set):
            final_recipe = replace(recipe, learner=Clustered())
            final_set = full_set
    parts = final_recipe.fit_parts(final_set)
    if test_fold:
        folds = [test_fold]
        ranking = test_fold.evaluate_code(parts)
    summary = {
        "chosen": _summarize_recipe(final_recipe, parts),
        "held_out": _summarize_holdout(task, folds, ranking),
    }
    progress("training", STEP_COUNT, STEP_COUNT)

    def refit_recipe(subset: Sample) -> tuple[Hashes, ...]:
        training_set = TrainingSet(task.prepare_sample(subset), preprocessing, final_set.seed)
        return recipe.fit_parts(training_set)

    return FitResult(parts, summary, refit_recipe, ranking, task)


def _try_small_classes(
    task: Task, final_set: TrainingSet, rng: np.random.Generator
) -> _Selection | None:
    """Return a selection if what `task` takes for entities are better learned as classes."""
    if not task.may_have_classes or not Clustered().is_applicable(final_set):
        return None
    class_task = Task(task.sample, TaskType.SPARSE_PAIRS, has_complete_labels=False)
    selection = _select_learner(class_task, final_set, rng)
    return selection if selection.folds and selection.learner == Clustered() else None


def _select_learner(task: Task, final_set: TrainingSet, rng: np.random.Generator) -> _Selection:
    candidates = CANDIDATES[task.task_type]
    learners = [learner for learner in candidates.learners if learner.is_applicable(final_set)]
    if learners[0].predicts_held_out_points(final_set):
        final_set = drop_near_duplicates(final_set, rng)
        folds = create_leave_one_out_folds(final_set, learners[0])
        return _Selection(task, learners[0], folds, final_set)

    folds = create_folds(task, final_set.preprocessing, candidates.max_fold_count, rng)
    # Random planes are fast, and favour no learner.
    random_planes = Binarizer("random", _list_binarizers(task, final_set)[0].max_directions)
    recipes = [Recipe(learner, random_planes, MAX_VALIDATION_BITS) for learner in learners]
    learner = select_recipe(recipes, folds, task.task_type, final_set)[0].learner
    return _Selection(task, learner, folds, final_set)


def _select_binarizer(
    selection: _Selection, n_bits: int
) -> tuple[Recipe, DistanceHistogram | None]:
    """As `select_recipe`, among the recipes for `n_bits` bits of the selected learner."""
    task, learner, folds, final_set = selection
    binarizers = _list_binarizers(task, final_set)
    if learner.predicts_held_out_points(final_set):
        embedding = final_set.get_embedding(learner)
        binarizers = [choose_logit_binarizer(embedding, final_set.labels, n_bits)]
    elif folds:
        embedding = folds[0].training_set.get_embedding(learner)
        binarizers = _deduplicate_binarizers(binarizers, embedding)
    unsupervised_fraction = CANDIDATES[task.task_type].unsupervised_fraction
    if unsupervised_fraction and final_set.sample.keeps_features:
        unsupervised_fraction = UNSUPERVISED_FRACTION_WITH_SCORER
    recipes = [
        Recipe(learner, binarizer, min(n_bits, MAX_VALIDATION_BITS), unsupervised_fraction)
        for binarizer in binarizers
    ]
    recipe, ranking = select_recipe(recipes, folds, task.task_type, final_set)
    return replace(recipe, n_bits=n_bits), ranking


def _list_binarizers(task: Task, training_set: TrainingSet) -> list[Binarizer]:
    binarizers = CANDIDATES[task.task_type].binarizers
    return [binarizer for binarizer in binarizers if binarizer.is_applicable(training_set)]


def _deduplicate_binarizers(binarizers: list[Binarizer], embedding: Embedding) -> list[Binarizer]:
    """Keep the first of any `binarizers` that differ only in directions that `embedding` lacks."""
    distinct: dict[tuple[str, int], Binarizer] = {}
    for binarizer in binarizers:
        direction_count = embedding.truncate_outputs(binarizer.max_directions).points.shape[1]
        distinct.setdefault((binarizer.planes, direction_count), binarizer)
    return list(distinct.values())


def _summarize_recipe(recipe: Recipe, parts: tuple[Hashes, ...]) -> dict[str, Any]:
    """Return `info()["chosen"]`."""
    return {
        "learned_bits": parts[0].n_bits,
        "lsh_bits": recipe.n_bits - parts[0].n_bits,
        "learner": type(recipe.learner).__name__.lower(),
        **{name: value for name, value in asdict(recipe.learner).items() if value},
        "planes": recipe.binarizer.planes,
    }


def _summarize_holdout(
    task: Task, folds: list[Fold], ranking: DistanceHistogram | None
) -> dict[str, Any]:
    """Return `info()["held_out"]`."""
    if ranking is None or len(ranking.matching) < MIN_REPORTED_QUERIES:
        return {"withheld": "too few different items have a match"}
    summary: dict[str, Any] = {}
    if task.has_complete_labels:
        precision = ranking.compute_mean_average_precision()
        summary["mean_average_precision"] = round(precision, REPORTED_DECIMALS)
    summary["roc_area"] = round(ranking.compute_roc_area(), REPORTED_DECIMALS)
    summary["finding"] = task.task_type.value
    summary["among"] = len(folds[0].holdout)
    summary["fitted_on"] = folds[0].fitted_count
    if not task.has_complete_labels:
        summary["withheld"] = "a precision, since the pairs leave matches unlisted"
    return summary

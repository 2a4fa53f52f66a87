"""A recipe, which pairs a learner with a binarizer, and selecting one by cross-validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fusedindex import parallel
from fusedindex.encoding.projection import Hashes
from fusedindex.metrics import DistanceHistogram
from fusedindex.training.auto.binarizer import Binarizer, fit_unsupervised_hashes
from fusedindex.training.auto.folds import Fold
from fusedindex.training.auto.learner import Learner, TrainingSet
from fusedindex.training.evaluator import compute_log_rank_scores
from fusedindex.training.task import TaskType
from fusedindex.types import Floats, Rows

MAX_FULLY_SUPERVISED_BITS = 32  # so short a code has no room for unsupervised bits
MIN_SCORE_GAIN = 2e-4
SMALL_UNIT_COUNT = 16  # with this many units, a gain must be two standard errors rather than one


@dataclass(frozen=True)
class Recipe:
    """A complete configuration for a code of `n_bits` bits.

    unsupervised_fraction: the fraction of the bits that ignore the labels.
    """

    learner: Learner
    binarizer: Binarizer
    n_bits: int
    unsupervised_fraction: float = 0.0

    def fit_parts(self, training_set: TrainingSet) -> tuple[Hashes, ...]:
        """Fit the learner's bits to `training_set`, followed by any unsupervised bits."""
        embedding = training_set.get_embedding(self.learner)
        unsupervised_bits = 0
        if self.n_bits > MAX_FULLY_SUPERVISED_BITS:
            unsupervised_bits = round(self.n_bits * self.unsupervised_fraction)
        hashes = self.binarizer.fit_hashes(embedding, training_set, self.n_bits - unsupervised_bits)
        if not unsupervised_bits:
            return (hashes,)
        return hashes, fit_unsupervised_hashes(training_set, unsupervised_bits)


def select_recipe(
    recipes: Sequence[Recipe], folds: list[Fold], task_type: TaskType, final_set: TrainingSet
) -> tuple[Recipe, DistanceHistogram | None]:
    """Return the best of the `recipes` that significantly beat the first, or else the first.

    Also returns that recipe's ranking on `folds`, if there are any.
    final_set: the first recipe's learner may be fitted to it meanwhile, and cached there.
    """
    default, *alternatives = recipes
    if not folds:
        return default, None
    threads = final_set.sample.threads
    # The default learner is the likeliest. Until it is selected, its fit only fills an idle thread.
    is_selected = all(recipe.learner == default.learner for recipe in alternatives)
    fit_final = partial(final_set.get_embedding, default.learner)
    side_jobs = [fit_final] if is_selected or len(folds) % threads else []
    rankings = _cross_validate([default], folds, threads, side_jobs)
    if not alternatives or _is_perfect(rankings[0]):
        return default, rankings[0]
    rankings += _cross_validate(alternatives, folds, threads)

    scores = [
        _score_queries(ranking, task_type) - recipe.learner.score_penalty
        for recipe, ranking in zip(recipes, rankings, strict=True)
    ]
    query_units = np.concatenate([fold.query_units for fold in folds])
    unit_indices = np.unique(query_units, return_inverse=True)[1]
    improvements = [
        index
        for index, recipe_scores in enumerate(scores)
        if _is_significant_gain(recipe_scores - scores[0], unit_indices)
    ]
    best = max(improvements, key=lambda index: scores[index].mean(), default=0)
    return recipes[best], rankings[best]


def _cross_validate(
    recipes: Sequence[Recipe],
    folds: list[Fold],
    threads: int,
    side_jobs: Sequence[Callable[[], object]] = (),
) -> list[DistanceHistogram]:
    """Return each recipe's ranking of the queries of all `folds`. `side_jobs` run concurrently."""
    # Learners share caches on a fold, so they run in sequence. Binarizers can run in parallel.
    has_single_learner = len({recipe.learner for recipe in recipes}) == 1
    batches = [[recipe] for recipe in recipes] if has_single_learner else [recipes]
    jobs = [partial(_evaluate_recipes, batch, fold) for fold in folds for batch in batches]
    all_jobs: list[Callable[[], Any]] = [*side_jobs, *jobs]
    results = parallel.run_jobs(lambda job: job(), all_jobs, threads)
    # These are ordered by fold, then by recipe.
    rankings = [ranking for result in results[len(side_jobs) :] for ranking in result]
    return [
        DistanceHistogram.from_parts(rankings[index :: len(recipes)])
        for index in range(len(recipes))
    ]


def _evaluate_recipes(recipes: Sequence[Recipe], fold: Fold) -> list[DistanceHistogram]:
    return [fold.evaluate_code(recipe.fit_parts(fold.training_set)) for recipe in recipes]


def _is_perfect(ranking: DistanceHistogram) -> bool:
    """Return whether `ranking` leaves less to gain than `MIN_SCORE_GAIN`."""
    return ranking.compute_mean_average_precision() > 1 - MIN_SCORE_GAIN


def _score_queries(ranking: DistanceHistogram, task_type: TaskType) -> Floats:
    if task_type is TaskType.SPARSE_PAIRS:
        return compute_log_rank_scores(ranking)
    return ranking.compute_average_precisions()


def _is_significant_gain(gains: Floats, unit_indices: Rows) -> bool:
    """Test the mean of the queries' `gains` against its standard error, clustered by unit."""
    unit_residuals = np.bincount(unit_indices, gains - gains.mean())
    standard_error = np.sqrt(unit_residuals @ unit_residuals) / len(gains)
    min_z_score = 1 + SMALL_UNIT_COUNT / len(unit_residuals)
    return bool(gains.mean() > min_z_score * standard_error + MIN_SCORE_GAIN)

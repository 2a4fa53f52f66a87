"""The training steps that all methods share, from validated input to a model."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fusedindex.batch import Batch
from fusedindex.encoding.encoder import Encoder
from fusedindex.encoding.model import Model
from fusedindex.encoding.projection import Hashes
from fusedindex.encoding.serialization import (
    deserialize_encoder,
    round_large_matrices,
    serialize_encoder,
)
from fusedindex.errors import InputError
from fusedindex.features import check_features
from fusedindex.hashing.masking import mask_thresholds
from fusedindex.hashing.sample import Sample
from fusedindex.matching.labels import Pairs, Supervision, validate_supervision
from fusedindex.metrics import DistanceHistogram
from fusedindex.parallel import limit_blas_threads
from fusedindex.training.decoder_fitting import fit_class_decoder
from fusedindex.training.evaluator import RankingEvaluator, compute_roc_areas
from fusedindex.training.imputation import fit_predictors
from fusedindex.training.methods import FitResult, Method, Refit, resolve_method
from fusedindex.training.quantizers import fit_quantizers
from fusedindex.training.radius_calibration import calibrate_radius
from fusedindex.training.sampling import draw_sample, sample_rows
from fusedindex.training.scorer_fitting import fit_scorer
from fusedindex.training.settings import TrainingSettings
from fusedindex.training.splits import draw_seed, has_entity_groups
from fusedindex.training.task import TaskType, infer_task
from fusedindex.types import Floats, Progress, Rows

PROBE_ITEM_COUNT = 256
FINISHING_STEP_COUNT = 2
MIN_ROC_AREA = 0.53  # which a code must exceed by one standard error to be better than random
MIN_ROC_QUERIES = 20  # to test that
WARNING_STACK_LEVEL = 5


def train_model(
    method: str | Method,
    features: Any,
    *,
    n_bits: int,
    seed: int = 0,
    pairs: Any = None,
    labels: Any = None,
    ids: Any = None,
    open_set: bool | None = None,
    allow_missing: bool = False,
    keep_features: bool = False,
    threads: int = 1,
    progress: Progress | None = None,
) -> Model:
    """Validate the input and call `fit_model`. The parameters are those of `FusedIndex.train`."""
    batch = check_features(features, allow_missing=allow_missing)
    method = resolve_method(method)
    settings = TrainingSettings(method, n_bits, seed, open_set, keep_features, threads)
    supervision = validate_supervision(len(batch), pairs=pairs, labels=labels, ids=ids)
    return fit_model(settings, batch, supervision, progress)


# BLAS threads would make the rounding errors, and so the model, depend on the thread count.
@limit_blas_threads()
def fit_model(
    settings: TrainingSettings,
    batch: Batch,
    supervision: Supervision | None,
    progress: Progress | None,
    candidate_rows: Rows | None = None,
) -> Model:
    """Fit `settings.method` to a bounded sample of `batch`, and add the model's other components.

    candidate_rows: if given, the only rows of `batch` to train on.
    """
    method, n_bits = settings.method, settings.n_bits
    rng = np.random.default_rng(settings.seed)
    progress = progress or _discard_progress
    sample, bounds = draw_sample(batch, supervision, method.max_items, rng, candidate_rows)
    sample = replace(
        sample,
        open_set=settings.open_set,
        threads=settings.threads,
        keeps_features=settings.keep_features,
    )
    result = method.fit(sample, n_bits, rng, progress)
    _validate_parts(result.parts, settings, batch)

    progress("finishing", 0, FINISHING_STEP_COUNT)
    probe = sample.take_rows(sample_rows(len(sample), sample.supervision, PROBE_ITEM_COUNT, rng))
    parts = _finalize_parts(result.parts, sample, probe)
    predictors = fit_predictors(parts, sample, rng) if len(batch.widths) > 1 else None
    summary = {"method": method.name, "trained_on": len(sample), **result.summary}
    bits_per_feature = _count_bits_per_feature(parts, probe)
    summary["bits_per_feature"] = dict.fromkeys(batch.widths, 0) | bits_per_feature
    ranking = result.holdout_ranking
    if ranking is None:
        evaluator = RankingEvaluator.from_sample(probe, probe.fit_views(), rng)
        ranking = evaluator.evaluate_code(parts, probe)
    if messages := _collect_warnings(ranking, supervision):
        summary["warnings"] = messages
    for message in messages:
        warnings.warn(message, stacklevel=WARNING_STACK_LEVEL)

    progress("finishing", 1, FINISHING_STEP_COUNT)
    refit = _create_refit(result, settings, probe, draw_seed(rng))
    calibration = scorer = decoder = None
    if (
        supervision is not None
        and (result.task is None or result.task.task_type is TaskType.GROUPS)
        and has_entity_groups(supervision)
        and has_entity_groups(sample.require_supervision("training"))
    ):
        calibration = calibrate_radius(refit, sample, supervision, n_bits, rng)
    if settings.keep_features:
        quantizers = {**fit_quantizers(batch, sample), **settings.quantizers}
        task = result.task or infer_task(sample, rng)
        scorer = fit_scorer(quantizers, parts, refit, sample, task, rng, supervision)
    else:
        decoder = fit_class_decoder(parts, sample)
    progress("finishing", FINISHING_STEP_COUNT, FINISHING_STEP_COUNT)
    encoder = Encoder(batch.widths, parts, predictors, bounds)
    return Model(encoder, summary, calibration, scorer, decoder)


def _discard_progress(stage: str, done: int, total: int) -> None:
    pass


def _validate_parts(parts: tuple[Hashes, ...], settings: TrainingSettings, batch: Batch) -> None:
    """Check that `parts`, which may come from a user's family, are a code that can be loaded."""
    name = settings.method.name
    bit_count = sum(part.n_bits for part in parts)
    if bit_count != settings.n_bits:
        raise InputError(f"{name} can give {bit_count} bits here, not {settings.n_bits}")
    try:
        deserialize_encoder(*serialize_encoder(Encoder(batch.widths, parts)))
    except ValueError as error:
        raise InputError(f"{name} returned invalid hashes: {error}") from error


def _finalize_parts(parts: tuple[Hashes, ...], sample: Sample, probe: Sample) -> tuple[Hashes, ...]:
    """Return `parts` as they are stored: masked, normalized on `probe`, and rounded."""
    noise = sample.create_noise_generator("thresholds")
    masked_parts = [mask_thresholds(part, sample, noise) for part in parts]
    return tuple(round_large_matrices(_normalize_scale(part, probe)) for part in masked_parts)


def _create_refit(result: FitResult, settings: TrainingSettings, probe: Sample, seed: int) -> Refit:
    """Return a function that fits a code like that of `result` to a subset of the sample."""

    def refit_code(subset: Sample) -> tuple[Hashes, ...]:
        if result.refit:
            parts = result.refit(subset)
        else:
            rng = np.random.default_rng(seed)
            parts = settings.method.fit(subset, settings.n_bits, rng, _discard_progress).parts
        return tuple(_normalize_scale(part, probe) for part in parts)

    return refit_code


def _collect_warnings(ranking: DistanceHistogram, supervision: Supervision | None) -> list[str]:
    """Return messages about contradictory pairs, and about a `ranking` that is nearly random."""
    messages = []
    if isinstance(supervision, Pairs) and (count := supervision.contradiction_count):
        messages.append(
            f"pairs labelled both as a match and as a non-match were left out: {count:,}"
        )
    roc_areas = compute_roc_areas(ranking)
    if len(roc_areas) >= MIN_ROC_QUERIES:
        standard_error = roc_areas.std() / len(roc_areas) ** 0.5
        if roc_areas.mean() - standard_error < MIN_ROC_AREA:
            messages.append(
                "the code separates matches from non-matches hardly better than chance (ROC area "
                f"{roc_areas.mean():.2f}): check that the rows of features and labels are aligned"
            )
    return messages


def _normalize_scale(part: Hashes, probe: Sample) -> Hashes:
    """Scale `part` to a unit root mean square on `probe`, because rescoring sums over all parts."""
    scale = float(
        np.sqrt(np.square(part.compute_projections(probe.arrays), dtype=np.float64).mean())
    )
    return part.scale_projections(1 / scale) if scale else part


def _count_bits_per_feature(parts: tuple[Hashes, ...], probe: Sample) -> dict[str, int]:
    """Attribute the bits of each part to its features, in proportion to their importance."""
    fractional_counts = dict.fromkeys(probe.arrays, 0.0)
    for part in parts:
        importances = _compute_permutation_importances(part, probe.arrays) + 1e-30
        for feature, importance in zip(part.features, importances, strict=True):
            fractional_counts[feature] += part.n_bits * importance / importances.sum()
    # Rounding the cumulative sum preserves the total.
    cumulative_counts = np.rint(np.cumsum(list(fractional_counts.values())))
    counts = np.diff(cumulative_counts, prepend=0).astype(int)
    return dict(zip(fractional_counts, counts.tolist(), strict=True))


def _compute_permutation_importances(part: Hashes, arrays: Mapping[str, Floats]) -> Floats:
    """Return the mean squared change in the projections when each feature is another item's."""
    if len(part.features) == 1:
        return np.ones(1)
    projections = part.compute_projections(arrays)
    importances = []
    for name in part.features:
        permuted_arrays = {**arrays, name: np.roll(arrays[name], 1, axis=0)}
        importances.append(
            np.square(part.compute_projections(permuted_arrays) - projections).mean()
        )
    return np.array(importances, float)

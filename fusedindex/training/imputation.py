"""Imputing missing features in training items, and fitting predictors for items encoded later."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fusedindex import parallel
from fusedindex.batch import FeatureArrays
from fusedindex.encoding.imputation import Imputer, compute_partial_outputs
from fusedindex.encoding.projection import Hashes, compute_squared_distances, list_terms
from fusedindex.encoding.serialization import round_large_matrices
from fusedindex.errors import InputError
from fusedindex.hashing.linear_algebra import compute_inverse_root
from fusedindex.hashing.masking import mask_thresholds, mask_weights
from fusedindex.hashing.sample import Sample
from fusedindex.hashing.spaces import Space
from fusedindex.hashing.statistics import draw_mean_noise
from fusedindex.training.splits import draw_seed
from fusedindex.types import Floats

MAX_DONOR_COUNT = 1000
CHUNK_ITEM_COUNT = 2048
TYPICAL_SQUARED_DISTANCE = 2  # between two items, in a standardised feature
TIE_BREAKING_NOISE = 1e-3

MAX_PREDICTOR_ITEMS = 3000
MAX_PREDICTOR_COLUMNS = 1024  # a wider feature's own share of the outputs may stand in
MAX_PREDICTOR_UNITS = 2400  # of the random layers, over all features
PREDICTOR_UNIT_BOUNDS = (128, 768)  # for one feature
LOGIT_WEIGHT = 16  # logits decide the bits far more than their dither does
VALIDATION_ITEM_COUNT = 500
RIDGE_CANDIDATES = (0.01, 0.1, 1.0, 10.0)  # in units of an item's mean squared length
IMPUTATION_FREQUENCY = 8.0  # see `Imputer`


def impute_missing_features(items: FeatureArrays, rng: np.random.Generator) -> None:
    """Copy each missing feature of `items`, in place, from the nearest item that has it.

    Distances are measured on the features that both items have.
    """
    is_present = {
        name: ~items.missing_masks.get(name, np.zeros(len(items), bool)) for name in items.arrays
    }
    views = []
    for name, array in items.arrays.items():
        if not is_present[name].any():
            raise InputError(f"feature {name!r} is missing for every training item")
        views.append(Sample({name: array[is_present[name]]}).fit_view(name))

    for name, is_missing in items.missing_masks.items():
        donors = rng.permutation(np.flatnonzero(~is_missing))[:MAX_DONOR_COUNT]
        chunk_count = is_missing.sum() // CHUNK_ITEM_COUNT + 1
        for rows in np.array_split(np.flatnonzero(is_missing), chunk_count):
            distances = np.zeros((len(rows), len(donors)), np.float32)
            for view in views:
                array, has_feature = items.arrays[view.feature], is_present[view.feature]
                distances += np.where(
                    np.outer(has_feature[rows], has_feature[donors]),
                    compute_squared_distances(
                        view.compute_columns(array[rows]), view.compute_columns(array[donors])
                    ),
                    TYPICAL_SQUARED_DISTANCE,
                )
            distances += TIE_BREAKING_NOISE * rng.random(distances.shape, np.float32)
            items.arrays[name][rows] = items.arrays[name][donors[distances.argmin(axis=1)]]


def fit_predictors(parts: tuple[Hashes, ...], sample: Sample, rng: np.random.Generator) -> Imputer:
    """Regress the outputs of the terms of `parts` on each single feature of `sample`."""
    terms = list_terms(parts)
    rows = rng.permutation(len(sample))[:MAX_PREDICTOR_ITEMS]
    sample = replace(sample, supervision=None).take_rows(rows)
    targets = np.hstack([term.compute_outputs(sample.arrays) for term in terms])
    mean = targets.mean(axis=0)
    targets -= mean
    blocks = [block for term in terms for block in term.blocks]
    first_views = {view.feature: view for block in reversed(blocks) for view in block.views}
    seed = draw_seed(rng)
    unit_count = 0
    if not all(block.is_linear for block in blocks):
        unit_count = min(MAX_PREDICTOR_UNITS // len(sample.arrays), len(sample))
        unit_count = int(np.clip(unit_count, *PREDICTOR_UNIT_BOUNDS))
    has_logits = any(term.temperature for term in terms)

    def fit_predictor(feature: str) -> tuple[Hashes | str, Floats]:
        array = sample.arrays[feature]
        is_wide = array.shape[1] > MAX_PREDICTOR_COLUMNS
        if is_wide and not has_logits:
            outputs = compute_partial_outputs(terms, feature, array[:VALIDATION_ITEM_COUNT])
            return feature, outputs - mean
        views = (first_views.get(feature) or sample.fit_view(feature),)
        columns = sample.compute_columns(views)
        spaces = [Space.from_columns(views, columns, MAX_PREDICTOR_COLUMNS)]
        if unit_count and not is_wide:
            layer_rng = np.random.default_rng(seed)
            spaces.append(Space.from_random_layer(views, columns, unit_count, layer_rng))
        fits = [_fit_terms(space, terms, targets) for space in spaces]
        _, hashes, predictions = min(fits, key=lambda fit: fit[0])
        noise = sample.create_noise_generator("predictor", [feature])
        hashes = mask_thresholds(mask_weights(hashes, sample), sample, noise)
        return round_large_matrices(hashes), predictions

    features = [name for name in sample.arrays if sample.select_feature(name).has_variation()]
    results = parallel.run_jobs(fit_predictor, features, sample.threads)
    predictors, predictions = zip(*results, strict=True)
    moments = _compute_moments(terms, [*predictions, targets[:VALIDATION_ITEM_COUNT]])
    mean += draw_mean_noise(targets, len(sample), sample.create_noise_generator("predictor mean"))
    return Imputer(predictors, mean, moments, IMPUTATION_FREQUENCY)


def _fit_terms(
    space: Space, terms: tuple[Hashes, ...], targets: Floats
) -> tuple[float, Hashes, Floats]:
    """Regress each term's `targets` on `space`, with the ridge that suits it best.

    Returns the weighted leave-one-out error, the regression, and its leave-one-out predictions.
    """
    regressions = [fit_ridge_regression(space, targets, ridge) for ridge in RIDGE_CANDIDATES]
    coefficients, predictions = map(np.stack, zip(*regressions, strict=True))
    expected = targets[:VALIDATION_ITEM_COUNT]
    stops = np.cumsum([term.n_outputs for term in terms])
    total_error = 0.0
    for term, stop in zip(terms, stops, strict=True):
        span = slice(stop - term.n_outputs, stop)
        errors = np.square(predictions[..., span] - expected[:, span]).sum(axis=(1, 2))
        best = errors.argmin()
        coefficients[0, :, span] = coefficients[best, :, span]
        predictions[0, :, span] = predictions[best, :, span]
        weight = term.n_bits * (LOGIT_WEIGHT if term.temperature else 1)
        total_error += weight * errors[best] / (np.square(expected[:, span]).sum() + 1e-20)
    return total_error, space.create_hashes(coefficients[0]), predictions[0]


def fit_ridge_regression(space: Space, targets: Floats, ridge: float) -> tuple[Floats, Floats]:
    """Regress `targets`, (n_items, n_outputs), on the points of `space`.

    Returns the (n_axes, n_outputs) coefficients, and the leave-one-out predictions for the first
    `VALIDATION_ITEM_COUNT` items. In-sample predictions would be far more accurate than later ones.
    """
    scatter, points = space.scatter, space.points
    mean_squared_length = max(np.trace(scatter) / len(points), 1e-6)
    root = compute_inverse_root(scatter, ridge * mean_squared_length)
    coefficients = root.T @ (points.T @ targets)
    whitened = points[:VALIDATION_ITEM_COUNT] @ root
    leverage = np.vecdot(whitened, whitened)[:, None] + 1 / len(points)
    predictions = whitened @ coefficients - leverage * targets[:VALIDATION_ITEM_COUNT]
    return root @ coefficients, predictions / np.maximum(1 - leverage, 1e-3)


def _compute_moments(parts: tuple[Hashes, ...], arrays: Sequence[Floats]) -> Floats:
    """Return the (n_parts, n_arrays, n_arrays) second moments of (n_items, n_outputs) `arrays`."""
    moments = []
    for part_arrays in zip(*(_split_by_part(array, parts) for array in arrays), strict=True):
        flattened = np.stack(part_arrays).reshape(len(arrays), -1).astype(np.float64)
        moments.append(flattened @ flattened.T / flattened.shape[1])
    return np.stack(moments)


def _split_by_part(outputs: Floats, parts: tuple[Hashes, ...]) -> list[Floats]:
    return np.hsplit(outputs, np.cumsum([part.n_outputs for part in parts])[:-1])

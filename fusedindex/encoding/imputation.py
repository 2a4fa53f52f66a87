"""Imputing an encoder's outputs for items with missing features."""

from dataclasses import dataclass

import numpy as np

from fusedindex.batch import FeatureArrays
from fusedindex.encoding.projection import Hashes
from fusedindex.types import Floats

_SINGULAR_VALUE_CUTOFF = 1e-6
_MIN_BLEND_WEIGHT = 1e-3
_UNCERTAINTY_EXPONENT = 0.75  # applied to the unexplained fraction of the variance
_EPSILON = 1e-30


@dataclass(frozen=True, eq=False)
class Imputer:
    """Predicts the concatenated outputs of an encoder's terms from the features that are present.

    predictors: for each of n features, a map from that feature to the outputs minus `mean`. An
        entry is only the feature's name where `compute_partial_outputs` suffices and a map would
        double the encoder's size.
    mean: (n_outputs,), the mean of the outputs.
    moments: (n_parts, n + 1, n + 1), the covariances of the n predictions and, last, the true
        outputs. They determine the least-squares blend of any subset of the predictions.
    imputation_frequency: of the sinusoid in `_blend_predictions`.
    """

    predictors: tuple[Hashes | str, ...]
    mean: Floats
    moments: Floats
    imputation_frequency: float

    def impute_outputs(self, parts: tuple[Hashes, ...], items: FeatureArrays) -> list[Floats]:
        """Return the float64 outputs of each of `parts`. All `items` lack the same features."""
        present = [
            index
            for index, predictor in enumerate(self.predictors)
            if _get_feature_name(predictor) not in items.missing_masks
        ]
        predictions = np.zeros((len(items), len(self.mean), len(present)))
        for column, index in enumerate(present):
            predictor = self.predictors[index]
            if isinstance(predictor, str):
                outputs = compute_partial_outputs(parts, predictor, items.arrays[predictor])
                predictions[..., column] = outputs - self.mean
            else:
                predictions[..., column] = predictor.compute_outputs(items.arrays, np.float64)

        part_outputs = []
        start = 0
        for part, moments in zip(parts, self.moments, strict=True):
            span = slice(start, start + part.n_outputs)
            start = span.stop
            if items.missing_masks.keys().isdisjoint(part.features):
                part_outputs.append(part.compute_outputs(items.arrays, np.float64))
            else:
                present_moments = moments[np.ix_([*present, -1], [*present, -1])]
                # Uncertain logits need no sinusoid, because their dither has one.
                frequency = None if part.temperature else self.imputation_frequency
                blend = _blend_predictions(predictions[:, span], present_moments, frequency)
                part_outputs.append(self.mean[span] + blend)
        return part_outputs


def compute_partial_outputs(parts: tuple[Hashes, ...], feature: str, array: Floats) -> Floats:
    """Return the outputs of `parts` when `feature` is `array` and the others equal their centre."""
    return np.hstack([part.compute_outputs({feature: array}, np.float64) for part in parts])


def _get_feature_name(predictor: Hashes | str) -> str:
    return predictor if isinstance(predictor, str) else predictor.features[0]


def _blend_predictions(predictions: Floats, moments: Floats, frequency: float | None) -> Floats:
    """Return the least-squares blend of the (n_items, n_outputs, n) `predictions`.

    It is scaled to the standard deviation of the true outputs. `moments` is (n + 1, n + 1).
    With a `frequency` of None, no sinusoid is added.
    """
    covariances = moments[:-1, :-1]
    target_covariances = moments[:-1, -1]
    target_std = abs(moments[-1, -1]) ** 0.5
    weights = np.linalg.lstsq(covariances, target_covariances, rcond=_SINGULAR_VALUE_CUTOFF)[0]
    weights = np.maximum(weights, _MIN_BLEND_WEIGHT)
    blend_std = abs(weights @ covariances @ weights) ** 0.5 + _EPSILON
    blend = predictions @ (weights / blend_std)
    if frequency is None:
        return np.asarray(blend * target_std)
    correlation = np.clip(weights @ target_covariances / (blend_std * target_std + _EPSILON), 0, 1)

    # A weak prediction only repeats the present features, and would cluster the items that lack
    # the same feature. It is mixed with a sinusoid of itself, on which only near-duplicates agree.
    uncertainty = (1 - correlation**2) ** _UNCERTAINTY_EXPONENT
    mixture = correlation * blend + uncertainty * np.sqrt(2) * np.sin(frequency * blend)
    return np.asarray(mixture * (target_std / np.hypot(correlation, uncertainty)))

"""Weighing features without labels, by how much structure each has.

A feature is informative as far as an item's nearest neighbours are nearer than they would be if
its columns were independent. Shuffling each column gives that reference, which noise equals.
"""

from dataclasses import replace

import numpy as np

from fusedindex.batch import Batch
from fusedindex.encoding.model import Model
from fusedindex.extraction import Description
from fusedindex.items.application import get_application
from fusedindex.items.text import get_text_extractor
from fusedindex.matching.fusion import FusionWeights
from fusedindex.parallel import limit_blas_threads
from fusedindex.training.sampling import get_sample_size, sample_rows
from fusedindex.types import Floats

_MAX_SAMPLE_SIZE = 3000
_MAX_FEATURE_VALUES = 1 << 22  # in the sample
_MAX_QUERY_COUNT = 600
_MIN_ITEM_COUNT = 50  # of a feature; among fewer, it counts as structured
_NEIGHBOR_COUNTS = (1, 10)  # for pairs of items, and for larger groups
_SIGNIFICANT_ERRORS = 2.0  # standard errors, which are subtracted from an excess
_FULL_EXCESS = 0.4  # a greater one shows no better feature, only a more peaked one
_MIN_STRUCTURE = 0.005  # so that a feature still counts where a query has no other
_MAX_NOISE_STRUCTURE = 0.02
_MAX_COSINE = 0.9999
_TYPICAL_TOP_Z_SCORE = 3.0
# The share of a caller's fully structured vectors, beside an application's own features. Text is
# as good a guide to relevance as an embedding, but descriptors that were made to find copies not.
_SHARE_BESIDE_TEXT = 0.5
_SHARE_BESIDE_DESCRIPTORS = 0.95
_WEIGHT_DECIMALS = 3  # so that a weight is no exact statistic of the items


@limit_blas_threads()
def add_feature_weights(
    model: Model, batch: Batch, description: Description | None, seed: int
) -> Model:
    """Return `model` with a weight for each feature of `batch` that it compares, if several."""
    scorer = model.scorer
    if scorer is None or len(scorer.compared_features) < 2:
        return model
    extractor = get_text_extractor(description)
    extracted = (
        (extractor.feature,) if extractor else get_application(description).extracted_features
    )
    extracted_names = [name for name in scorer.compared_features if name in extracted]
    names = [name for name in scorer.compared_features if name not in extracted]
    if not names:
        return model

    rng = np.random.default_rng(seed)
    rows = sample_rows(len(batch), None, get_sample_size(batch, _MAX_SAMPLE_SIZE), rng)
    for name in extracted:
        batch = batch.replace_with_zeros(name)
    arrays = batch.read_rows(rows).arrays
    structures, top_z_scores = np.array([_measure_feature(arrays[name], rng) for name in names]).T
    # The best hits of a feature with a long tail would otherwise outweigh those of any other.
    shares = structures / top_z_scores**2
    shares /= shares.sum()
    weights = {}
    if extracted_names:
        shares *= structures.max() * (
            _SHARE_BESIDE_TEXT if extractor else _SHARE_BESIDE_DESCRIPTORS
        )
        weights = dict.fromkeys(extracted_names, (1 - shares.sum()) / len(extracted_names))
    weights |= dict(zip(names, shares.tolist(), strict=True))
    rounded = {
        name: max(round(float(weight), _WEIGHT_DECIMALS), 10.0**-_WEIGHT_DECIMALS)
        for name, weight in weights.items()
    }
    unstructured = tuple(
        name
        for name, structure in zip(names, structures, strict=True)
        if structure < _MAX_NOISE_STRUCTURE
    )
    fusion_weights = FusionWeights(rounded, unstructured=unstructured)
    return replace(model, scorer=replace(scorer, fusion_weights=fusion_weights))


def _measure_feature(values: Floats, rng: np.random.Generator) -> tuple[float, float]:
    """Return the structure of `values`, up to 1, and the mean z-score of an item's best hits."""
    # Missing rows are zero. Exact copies would make noise look structured.
    _, first_rows = np.unique(values @ rng.normal(size=values.shape[1]), return_index=True)
    values = values[rng.permutation(first_rows)]
    values = values[values.any(axis=1)][: _MAX_FEATURE_VALUES // values.shape[1]].astype(np.float64)
    if len(values) < _MIN_ITEM_COUNT:
        return 1.0, _TYPICAL_TOP_Z_SCORE
    cosines = _compute_cosines(values)
    top_z_scores = (_sort_best(cosines).mean(axis=1) - cosines.mean(axis=1)) / (
        cosines.std(axis=1) + 1e-9
    )
    centred = values - values.mean(axis=0)
    observed, expected = (
        -np.log1p(-(_sort_best(_compute_cosines(array)).clip(0, _MAX_COSINE) ** 2))
        for array in (centred, rng.permuted(centred, axis=0))
    )
    excess = 0.0
    for count in _NEIGHBOR_COUNTS:
        first, second = observed[:, -count:].mean(axis=1), expected[:, -count:].mean(axis=1)
        standard_error = np.sqrt((first.var() + second.var()) / len(first))
        difference = first.mean() - second.mean() - _SIGNIFICANT_ERRORS * standard_error
        excess = max(excess, difference / (second.mean() + 1e-9))
    structure = float(np.clip(excess / _FULL_EXCESS, _MIN_STRUCTURE, 1))
    return structure, max(float(top_z_scores.mean()), 1.0)


def _compute_cosines(values: Floats) -> Floats:
    """Return `(n_queries, n_others)`: the cosines of the first rows with all rows but their own."""
    units = (values / (np.linalg.norm(values, axis=1, keepdims=True) + 1e-30)).astype(np.float32)
    cosines = units[:_MAX_QUERY_COUNT] @ units.T
    np.fill_diagonal(cosines, cosines[:, -1].copy())
    return np.asarray(cosines[:, :-1])


def _sort_best(cosines: Floats) -> Floats:
    count = max(_NEIGHBOR_COUNTS)
    return np.sort(np.partition(cosines, -count, axis=1)[:, -count:], axis=1)

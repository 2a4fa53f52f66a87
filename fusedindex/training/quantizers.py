"""Fitting the quantizer with which each feature is stored."""

import numpy as np

from fusedindex.batch import FOLDED_WIDTH, Batch, is_sparse
from fusedindex.encoding.quantization import DenseQuantizer, Quantizer, SparseQuantizer
from fusedindex.hashing.sample import Sample

# One byte per value suffices for a wide feature without heavy tails.
MIN_SINGLE_BYTE_COLUMNS = 64
MAX_SINGLE_BYTE_Z_SCORE = 10
Z_SCORE_QUANTILE = 0.99  # of the items' largest z-scores
PROBE_ITEM_COUNT = 800


def fit_quantizers(batch: Batch, sample: Sample | None) -> dict[str, Quantizer]:
    """Return a quantizer for each feature of `batch`, fitted to `sample` if that has it."""
    return {name: _fit_quantizer(batch, sample, name) for name in batch.widths}


def create_unscaled_quantizer(width: int, bytes_per_value: int) -> DenseQuantizer:
    """Return a quantizer for `width` columns that neither centres nor scales them."""
    return DenseQuantizer(width, np.zeros(1), np.ones(1), bytes_per_value)


def _fit_quantizer(batch: Batch, sample: Sample | None, feature: str) -> Quantizer:
    width = batch.widths[feature]
    if is_sparse(batch.sources.get(feature)):
        return SparseQuantizer(width)
    if sample is None or feature not in sample.arrays or width > FOLDED_WIDTH:
        return create_unscaled_quantizer(width, 2)

    view = sample.fit_view(feature)
    is_used = view.scale > 0
    spread = np.divide(is_used.sum() ** -0.5, view.scale, np.zeros(width), where=is_used)
    spread[~is_used] = np.median(spread[is_used])
    probe = sample.arrays[feature][:: len(sample) // PROBE_ITEM_COUNT + 1]
    max_z_scores = np.abs((probe - view.centre) / spread).max(axis=1)
    fits_single_byte = (
        width >= MIN_SINGLE_BYTE_COLUMNS
        and np.quantile(max_z_scores, Z_SCORE_QUANTILE) < MAX_SINGLE_BYTE_Z_SCORE
    )
    return DenseQuantizer(width, view.centre, spread, 1 if fits_single_byte else 2)

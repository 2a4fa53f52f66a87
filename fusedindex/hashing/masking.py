"""Masking what fitted weights and thresholds would disclose of single training items."""

from dataclasses import replace

import numpy as np

from fusedindex.encoding.projection import (
    MIN_CENTRED_NORM,
    MIN_INPUT_NORM,
    Block,
    Hashes,
    View,
    compute_row_norms,
)
from fusedindex.hashing.linear_algebra import MIN_EIGENVALUE_RATIO
from fusedindex.hashing.sample import Sample
from fusedindex.hashing.statistics import draw_mean_noise
from fusedindex.types import Bits, Floats

PROBE_ITEM_COUNT = 256
MAX_SPAN_ITEMS = 512  # masking their span takes quadratic time


def mask_thresholds(hashes: Hashes, sample: Sample, noise: np.random.Generator) -> Hashes:
    """Add noise to `offset` and `bias`: they centre the outputs, and so encode the exact mean."""
    if hashes.dither is not None:
        term, dither = (mask_thresholds(term, sample, noise) for term in hashes.terms)
        return replace(term, dither=dither)
    rows = noise.permutation(len(sample))[:PROBE_ITEM_COUNT]
    outputs = hashes.compute_outputs({name: array[rows] for name, array in sample.arrays.items()})
    projections = hashes.apply_rotation(hashes.apply_activation(outputs))

    def add_noise(thresholds: Floats | float, values: Floats) -> Floats | float:
        if not np.any(thresholds):
            return thresholds
        return thresholds + draw_mean_noise(values, len(sample), noise)

    offset = add_noise(hashes.offset, outputs)
    return replace(hashes, offset=offset, bias=add_noise(hashes.bias, projections))


def mask_weights(hashes: Hashes, sample: Sample) -> Hashes:
    """Mask the matrix that reads the columns, in each block of `hashes` fitted to `sample`."""

    def mask_block(block: Block) -> Block:
        if block.hidden is not None:
            hidden = _mask_rare_rows(block.hidden[:-1], block.views, sample)
            return replace(block, hidden=np.vstack([hidden, block.hidden[-1]]))
        if block.is_linear:
            return replace(block, weights=mask_matrix(block.weights, block.views, sample))
        return block

    return replace(hashes, blocks=tuple(map(mask_block, hashes.blocks)))


def mask_matrix(matrix: Floats, views: tuple[View, ...], sample: Sample) -> Floats:
    """Return `matrix`, (n_columns, n_outputs) and fitted to `sample`, in a form for storing."""
    is_rare = np.concatenate([sample.rare_columns[view.feature] for view in views])
    is_used = np.concatenate([view.scale != 0 for view in views])
    if not matrix[is_rare].any():  # the fit ignored them, so random weights would only add noise
        is_used &= ~is_rare
    return _mask_rare_rows(_mask_span(matrix, views, is_used, sample), views, sample)


def _mask_span(matrix: Floats, views: tuple[View, ...], is_used: Bits, sample: Sample) -> Floats:
    """Give `matrix` random weights outside the span of the items, whose outputs stay the same.

    With more columns than items, fitted weights lie in that span. Projecting out all the items but
    one would leave a rank-one matrix along that item. The noise is scaled so that this rank-one
    term falls below the detection threshold of a singular value decomposition.

    is_used: (n_columns,), the columns that `matrix` was fitted to.
    """
    null_dimension = np.count_nonzero(is_used) - len(sample)
    if null_dimension <= 0 or len(sample) > MAX_SPAN_ITEMS or not sample.has_variation():
        return matrix
    columns = sample.compute_columns(views) * is_used
    columns -= columns.mean(axis=0)
    eigenvalues, eigenvectors = np.linalg.eigh((columns @ columns.T).astype(np.float64))
    is_significant = eigenvalues > MIN_EIGENVALUE_RATIO * eigenvalues[-1]
    whitening = eigenvectors[:, is_significant] / np.sqrt(eigenvalues[is_significant])

    # Row i: the weights along the unit direction in which item i leaves the span of the others.
    unit_rows = whitening / np.maximum(compute_row_norms(whitening), MIN_CENTRED_NORM)[:, None]
    gains = (unit_rows @ (whitening.T @ (columns @ matrix))).astype(np.float32)
    gram = (gains @ gains.T).astype(np.float64)
    effective_rank = np.trace(gram) ** 2 / (np.square(gram).sum() + MIN_INPUT_NORM)
    level = float(min(effective_rank / null_dimension, 1) ** 0.25)

    noise = sample.create_noise_generator("span", [view.feature for view in views])
    masked = level * _draw_mixtures(gains, len(matrix), noise) * is_used[:, None]
    coefficients = whitening @ (whitening.T @ (columns @ (matrix - masked)))
    return np.asarray(masked + columns.T @ coefficients.astype(np.float32))


def _mask_rare_rows(matrix: Floats, views: tuple[View, ...], sample: Sample) -> Floats:
    """Give `matrix` random rows for the rare columns.

    A fitted row would tell a column that a few items fill from one that none does. The new rows
    have the fitted ones' covariance, so items that share a rare column still get similar outputs.
    """
    is_rare = np.concatenate([sample.rare_columns[view.feature] for view in views])
    is_varying = np.concatenate([sample.varying_columns[view.feature] for view in views])
    is_used = np.concatenate([view.scale != 0 for view in views])
    is_masked = is_rare & is_used
    fitted_rows = matrix[is_masked & is_varying]
    if not len(fitted_rows):
        return matrix
    noise = sample.create_noise_generator("rare rows", [view.feature for view in views])
    masked = matrix.copy()
    masked[is_masked] = _draw_mixtures(fitted_rows, int(is_masked.sum()), noise)
    return masked


def _draw_mixtures(rows: Floats, count: int, noise: np.random.Generator) -> Floats:
    """Return `count` random combinations of `rows`, with the same second moments."""
    basis = rows.astype(np.float32) / len(rows) ** 0.5
    if len(rows) > rows.shape[1]:  # a square root of the moments has fewer rows to combine
        eigenvalues, eigenvectors = np.linalg.eigh((basis.T @ basis).astype(np.float64))
        basis = (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))).T.astype(np.float32)
    return np.asarray(noise.standard_normal((count, len(basis)), np.float32) @ basis)

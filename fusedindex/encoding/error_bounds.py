"""Float32 projections with rounding error bounds, which identify the bits that are certain.

Each step returns its values and, for each item, a bound on their error. The errors of many values
are independent, so a matrix product's bound grows with a column's L2 norm, not with its L1 norm.
Throughout, `arrays` maps each feature's name to its dense or sparse (n_items, n_columns) values.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fusedindex.batch import is_mostly_zero, to_dense
from fusedindex.encoding.projection import (
    Block,
    Hashes,
    View,
    apply_relu,
    apply_transform,
    compute_row_norms,
)
from fusedindex.types import Bits, Floats

FLOAT32_ERROR = 8 * float(np.finfo(np.float32).eps)
"""The error bound of a float32 inner product, relative to the product of its vectors' norms."""

# Outside these limits, folding a view's scale into the weights loses too many digits.
_MIN_FOLDED_SCALE = 1e-10
_MAX_FOLDED_SCALE = 1e10
_MAX_FOLDED_AMPLIFICATION = 100

type _ValuesAndErrors = tuple[Floats, Floats]  # (n_items, n_values) and (n_items,)
type _ViewCache = dict[View, tuple[Floats, Floats]]  # the results of `_apply_view` for one batch


class Float32Projector:
    """Evaluates `parts` in float32, with their weights preprocessed for speed."""

    def __init__(self, parts: tuple[Hashes, ...]) -> None:
        self._parts = [
            [_HashesProjector(term, list(map(_BlockProjector, term.blocks))) for term in part.terms]
            for part in parts
        ]

    def compute_projections(self, arrays: Mapping[str, Any]) -> Floats:
        """Return the (n_items, n_bits) projections of `arrays`."""
        cache: _ViewCache = {}
        return np.hstack([_project_part(part, arrays, cache)[0] for part in self._parts])

    def compute_bits(self, arrays: Mapping[str, Any]) -> tuple[Bits, Bits]:
        """Return the (n_items, n_bits) bits, and a mask of those that rounding cannot flip."""
        bits, is_certain = [], []
        cache: _ViewCache = {}
        for part in self._parts:
            projections, errors = _project_part(part, arrays, cache)
            bits.append(projections > 0)
            is_certain.append(np.abs(projections, out=projections) > errors[:, None])
        return np.concatenate(bits, axis=1), np.concatenate(is_certain, axis=1)


@dataclass(frozen=True)
class _HashesProjector:
    hashes: Hashes
    blocks: list[_BlockProjector]

    def project_arrays(self, arrays: Mapping[str, Any], cache: _ViewCache) -> _ValuesAndErrors:
        outputs, errors = _sum_terms([block.project_arrays(arrays, cache) for block in self.blocks])
        outputs += self.hashes.offset
        if self.hashes.activation != "none":
            errors = errors + FLOAT32_ERROR * (1 + np.abs(outputs).max(axis=1))
            outputs = self.hashes.apply_activation(outputs)
        if self.hashes.rotation is not None:
            errors = (errors + FLOAT32_ERROR * compute_row_norms(outputs)) * self._error_gain
        return self.hashes.apply_rotation(outputs), errors

    @cached_property
    def _error_gain(self) -> float:
        return compute_max_column_norm(np.asarray(self.hashes.rotation))


@dataclass(frozen=True)
class _BlockProjector:
    block: Block

    def project_arrays(self, arrays: Mapping[str, Any], cache: _ViewCache) -> _ValuesAndErrors:
        block = self.block
        if block.landmarks is not None:
            views = [_apply_view(view, arrays[view.feature], cache) for view in block.views]
            inputs = block.compute_inputs(np.concatenate([columns for columns, _ in views], axis=1))
            # The relative error of a kernel value is the absolute error of its exponent.
            exponents = 4 * block.gamma * sum(np.square(norms) for _, norms in views)
            amplification = 1 + exponents / len(block.landmarks) ** 0.5
            errors = FLOAT32_ERROR * compute_row_norms(inputs) * amplification
        else:
            terms = [view.project_arrays(arrays, cache) for view in self._view_projectors]
            inputs, errors = _sum_terms(terms)
            if block.hidden is None:
                return inputs, errors
            inputs = apply_relu(inputs, block.hidden[-1])
            errors = errors + FLOAT32_ERROR * compute_row_norms(inputs)
        return inputs @ block.weights, errors * self._error_gain

    @cached_property
    def _view_projectors(self) -> list[_ViewProjector]:
        """Each view with its rows of the block's first weight matrix."""
        block = self.block
        matrix = block.weights if block.hidden is None else block.hidden
        stops = np.cumsum([len(view.centre) for view in block.views])
        return list(map(_ViewProjector, block.views, np.split(matrix, stops)[:-1], strict=True))

    @cached_property
    def _error_gain(self) -> float:
        return compute_max_column_norm(self.block.weights)


@dataclass(frozen=True)
class _ViewProjector:
    """Multiplies the columns of `view` by the (n_columns, n_outputs) `weights`."""

    view: View
    weights: Floats

    def project_arrays(self, arrays: Mapping[str, Any], cache: _ViewCache) -> _ValuesAndErrors:
        array = arrays[self.view.feature]
        if type(array) is not np.ndarray:
            if is_mostly_zero(array) and self.view.transform != "unit":
                return self._project_sparse(array)
        elif self._folded_weights is not None:
            weights, unit_error, centre_error = self._folded_weights
            values = array.astype(np.float32, copy=False)
            products = values @ weights
            products -= self._projected_centre
            return products, unit_error * compute_row_norms(values) + centre_error
        columns, norms = _apply_view(self.view, array, cache)
        return columns @ self.weights, self._unit_error * norms

    def _project_sparse(self, array: Any) -> _ValuesAndErrors:
        """Subtract the centre after the product, since centring would make `array` dense."""
        view = self.view
        scaled = array.copy()
        scaled.data = apply_transform(array.data, view.transform) * view.scale[array.indices]
        products = scaled.astype(np.float32) @ self.weights
        products -= self._projected_centre
        squared_norms = scaled.power(2).sum(axis=1)
        errors = self._unit_error * (np.sqrt(squared_norms) + view.offset)
        if view.length:
            squared_norms += view.offset**2 - 2 * (scaled @ (view.centre * view.scale))
            factors = view.compute_norm_factors(np.sqrt(squared_norms))
            products *= factors[:, None].astype(np.float32)
            errors *= factors
        return products, errors

    @cached_property
    def _projected_centre(self) -> Floats:
        return np.asarray((self.view.centre * self.view.scale) @ self.weights, np.float32)

    @cached_property
    def _unit_error(self) -> float:
        """The error bound for an input of norm 1."""
        return FLOAT32_ERROR * compute_max_column_norm(self.weights)

    @cached_property
    def _folded_weights(self) -> tuple[Floats, float, float] | None:
        """The weights times the view's scale, which saves two passes over the input.

        They come with the error bounds for an input of norm 1 and for the centre. The result is
        None where large offsets or uneven scales would lose too many digits.
        """
        view = self.view
        scales = np.abs(view.scale[view.scale != 0])
        if view.transform != "none" or view.length or not len(scales):
            return None
        if scales.max() > _MAX_FOLDED_SCALE or scales.min() < _MIN_FOLDED_SCALE:
            return None
        expected_squared_norm = np.sum(np.square(view.centre)) + np.mean(scales**-2.0)
        if expected_squared_norm * np.mean(np.square(scales)) > _MAX_FOLDED_AMPLIFICATION:
            return None
        weights = (view.scale[:, None] * self.weights).astype(np.float32)
        centre_error = FLOAT32_ERROR * float(np.abs(self._projected_centre).max())
        return weights, FLOAT32_ERROR * compute_max_column_norm(weights), centre_error


def _project_part(
    terms: list[_HashesProjector], arrays: Mapping[str, Any], cache: _ViewCache
) -> _ValuesAndErrors:
    return _sum_terms([term.project_arrays(arrays, cache) for term in terms])


def _apply_view(view: View, array: Any, cache: _ViewCache) -> tuple[Floats, Floats]:
    """Return the float32 columns of `view`, and the row norms that determine their error."""
    if view not in cache:
        columns = view.standardize_values(to_dense(array), np.float32)
        norms = compute_row_norms(columns)
        factors = view.compute_norm_factors(norms)
        if view.length:
            columns *= factors[:, None]
        if view.transform == "sqrt" and columns.dtype == np.float32:
            # The roots were rounded before centring, by one of the 8 epsilons in `FLOAT32_ERROR`.
            norms += view.offset / 8
        cache[view] = columns.astype(np.float32, copy=False), norms * factors
    return cache[view]


def _sum_terms(terms: list[_ValuesAndErrors]) -> _ValuesAndErrors:
    """Return the sums of the values and of the errors, overwriting the first term's values."""
    total, total_errors = terms[0]
    for values, errors in terms[1:]:
        total += values
        total_errors = total_errors + errors
    return total, total_errors


def compute_max_column_norm(matrix: Floats) -> float:
    """Return the largest Euclidean norm of a column of `matrix`."""
    return float(np.einsum("ij,ij->j", matrix, matrix).max() ** 0.5)

"""The projection from features to bits: views, blocks and hashes.

Every hash family returns these types, which hold only plain arrays. Throughout, `arrays` maps each
feature's name to its (n_items, n_columns) values.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from fusedindex.types import Array, Floats

# These two are not `type` statements, since deserialization lists their values with `get_args`.
Transform = Literal["none", "sqrt", "unit"]
Activation = Literal["none", "cosine", "softmax"]
type Precision = type[np.float32] | type[np.float64]
type ColumnCache = dict[View, Floats]  # each view's columns, for one batch and one precision

MIN_INPUT_NORM = 1e-300  # the smallest divisor of the "unit" transform
MIN_CENTRED_NORM = 1e-12  # the smallest divisor when centred rows are scaled to `View.length`

# Exponents are clipped to these bounds, because arithmetic on denormal numbers is slow.
MIN_SOFTMAX_EXPONENT = -60.0
_MIN_KERNEL_EXPONENT = -40

_MAX_FLOAT32_OFFSET = 100  # the largest `View.offset` at which float32 roots keep enough digits
_MAX_FLOAT32_LOG_SCALE = 20  # the bound on |log10(scale)| within which float32 does not overflow


def apply_transform(
    array: Floats, transform: Transform, precision: Precision = np.float64
) -> Floats:
    """Return `array` itself, its signed square root, or its rows at unit norm.

    Square roots have at least `precision`, and unit rows are float64.
    """
    if transform == "none":
        return array
    if transform == "sqrt":
        roots = np.abs(array, dtype=np.promote_types(array.dtype, precision))
        return np.copysign(np.sqrt(roots, out=roots), array, out=roots)
    array = array.astype(np.float64)
    return array / np.maximum(compute_row_norms(array), MIN_INPUT_NORM)[:, None]


def compute_row_norms(rows: Floats) -> Floats:
    """Return the (n_rows,) Euclidean norms of `rows`."""
    squared_norms: Floats = np.vecdot(rows, rows)
    return np.sqrt(squared_norms)


def compute_squared_distances(rows: Floats, others: Floats) -> Floats:
    """Return the (len(rows), len(others)) squared Euclidean distances."""
    distances = (-2 * rows) @ others.T
    distances += np.vecdot(rows, rows)[:, None]
    distances += np.vecdot(others, others)
    return np.maximum(distances, 0, out=distances)


def compute_rbf_kernel(
    rows: Floats, landmarks: Floats, squared_norms: Floats, gamma: float
) -> Floats:
    """Return the (n_rows, n_landmarks) values `exp(-gamma * squared distance)`.

    `squared_norms` has the squared norm of each of `landmarks`.
    """
    exponents = (2 * gamma * rows) @ landmarks.T
    exponents -= gamma * np.vecdot(rows, rows)[:, None]
    exponents -= (gamma * squared_norms).astype(exponents.dtype)
    exponents.clip(_MIN_KERNEL_EXPONENT, 0, out=exponents)
    return np.exp(exponents, out=exponents)


def apply_relu(products: Floats, bias: Floats) -> Floats:
    """Return `max(products + bias, 0)`, overwriting `products`."""
    products += bias
    return np.maximum(products, np.zeros_like(bias), out=products)  # a scalar is 3 times slower


def apply_softmax(logits: Floats) -> Floats:
    """Return the softmax of each row of `logits`."""
    exponents = np.maximum(logits - logits.max(axis=1, keepdims=True), MIN_SOFTMAX_EXPONENT)
    weights = np.exp(exponents)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


@dataclass(frozen=True, eq=False)
class View:
    """One feature, standardized as `(transform(values) - centre) * scale`.

    centre, scale: (n_columns,).
    length: unless it is 0, each standardized row is then scaled to this norm.
    """

    feature: str
    centre: Floats
    scale: Floats
    transform: Transform = "none"
    length: float = 0.0

    def compute_columns(self, array: Floats, precision: Precision = np.float32) -> Floats:
        """Return the (n_items, n_columns) columns of this view of `array`, in `precision`."""
        columns = self.standardize_values(array, precision)
        if self.length:
            columns *= self.compute_norm_factors(compute_row_norms(columns))[:, None]
        return columns.astype(precision, copy=False)

    def standardize_values(self, array: Floats, precision: Precision) -> Floats:
        """Return the columns before they are scaled to `length`, in at least `precision`."""
        # Centring precedes rounding, or a column with a large offset would lose its digits.
        centre, scale = self._fast_moments if precision is np.float32 else self._exact_moments
        columns = apply_transform(array, self.transform, centre.dtype.type) - centre
        columns *= scale
        return columns

    def compute_norm_factors(self, norms: Floats) -> Floats:
        """Return the factors that scale standardized rows with these `norms` to `length`."""
        if not self.length:
            return np.ones_like(norms)
        # Adding `0 * norms` propagates an overflow as NaN.
        return np.asarray(self.length / np.maximum(norms, MIN_CENTRED_NORM) + 0 * norms)

    def scale_columns(self, factor: float) -> View:
        """Return a view whose columns are multiplied by `factor`."""
        return replace(self, scale=self.scale * factor, length=self.length * factor)

    @cached_property
    def offset(self) -> float:
        """The norm of `centre * scale`."""
        return float(np.linalg.norm(np.multiply(*self._exact_moments)))

    @cached_property
    def _exact_moments(self) -> tuple[Floats, Floats]:
        return np.asarray(self.centre, np.float64), np.asarray(self.scale, np.float64)

    @cached_property
    def _fast_moments(self) -> tuple[Floats, Floats]:
        """The centre and scale in float32, unless that rounds a centre or overflows a scale."""
        centre, scale = self._exact_moments
        log_scales = np.log10(np.abs(scale[scale != 0]))
        if (
            (centre.astype(np.float32) == centre).all()
            and (np.abs(log_scales) < _MAX_FLOAT32_LOG_SCALE).all()
            and (self.transform == "none" or self.offset < _MAX_FLOAT32_OFFSET)
        ):
            return centre.astype(np.float32), scale.astype(np.float32)
        return centre, scale


@dataclass(frozen=True, eq=False)
class Block:
    """`inputs @ weights`, where the inputs are the concatenated columns of `views`.

    weights: (n_inputs, n_outputs).
    landmarks: (n_landmarks, n_columns). If given, the inputs are instead the kernel values
        `exp(-gamma * squared distance)` from the columns to each landmark.
    hidden: (n_columns + 1, n_units). If given, the inputs are instead
        `max(columns @ hidden[:-1] + hidden[-1], 0)`.
    """

    views: tuple[View, ...]
    weights: Floats
    landmarks: Floats | None = None
    gamma: float = 0.0
    hidden: Floats | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "gamma", float(self.gamma))
        for name in ("weights", "landmarks", "hidden"):
            if (array := getattr(self, name)) is not None:
                object.__setattr__(self, name, np.ascontiguousarray(array, np.float32))

    @property
    def is_linear(self) -> bool:
        return self.landmarks is None and self.hidden is None

    def compute_outputs(
        self, arrays: Mapping[str, Floats], precision: Precision, cache: ColumnCache | None = None
    ) -> Floats:
        """Return the (n_items, n_outputs) outputs for `arrays`, in `precision`."""
        weights = self.weights if precision is np.float32 else self._float64_weights
        return self.compute_inputs(self.compute_columns(arrays, precision, cache)) @ weights

    def compute_columns(
        self, arrays: Mapping[str, Floats], precision: Precision, cache: ColumnCache | None = None
    ) -> Floats:
        """Return the views' columns. A feature missing from `arrays` is imputed by its centre."""
        item_count = len(next(iter(arrays.values())))
        cache = {} if cache is None else cache
        for view in self.views:
            if view not in cache:
                cache[view] = (
                    view.compute_columns(arrays[view.feature], precision)
                    if view.feature in arrays
                    else np.zeros((item_count, len(view.centre)), precision)
                )
        columns = [cache[view] for view in self.views]
        return columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)

    def compute_inputs(self, columns: Floats) -> Floats:
        """Return the (n_items, n_inputs) inputs for the views' `columns`."""
        if self.landmarks is not None:
            squared_norms = self._squared_landmark_norms
            return compute_rbf_kernel(columns, self.landmarks, squared_norms, self.gamma)
        if self.hidden is not None:
            hidden = self.hidden if columns.dtype == np.float32 else self._float64_hidden
            return apply_relu(columns @ hidden[:-1], hidden[-1])
        return columns

    # The float64 copies are cached because, for one item, conversion costs more than the product.
    @cached_property
    def _float64_weights(self) -> Floats:
        return self.weights.astype(np.float64)

    @cached_property
    def _float64_hidden(self) -> Floats:
        return np.asarray(self.hidden, np.float64)

    @cached_property
    def _squared_landmark_norms(self) -> Floats:
        landmarks = np.asarray(self.landmarks, np.float64)
        return np.asarray(np.vecdot(landmarks, landmarks))


@dataclass(frozen=True, eq=False)
class Hashes:
    """The bits `activation(sum of the blocks' outputs + offset) @ rotation + bias > 0`.

    offset: (n_outputs,), or a scalar.
    rotation: (n_outputs, n_bits), or None for one bit per output and no bias.
    bias: (n_bits,), or a scalar.
    dither: if given, its `n_bits` projections are added before the comparison with 0. Both must
        then have a `rotation`, and the dither no dither of its own.
    temperature: unless it is 0, the outputs times this are the calibrated logits of classes.
    """

    blocks: tuple[Block, ...]
    offset: Floats | float = 0.0
    activation: Activation = "none"
    rotation: Floats | None = None
    bias: Floats | float = 0.0
    dither: Hashes | None = None
    temperature: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "offset", np.full(self.n_outputs, self.offset, np.float32))
        object.__setattr__(self, "bias", np.full(self.n_bits, self.bias, np.float32))
        if self.rotation is not None:
            object.__setattr__(self, "rotation", np.ascontiguousarray(self.rotation, np.float32))

    @cached_property
    def n_outputs(self) -> int:
        return int(self.blocks[0].weights.shape[1])

    @cached_property
    def n_bits(self) -> int:
        return self.n_outputs if self.rotation is None else int(self.rotation.shape[1])

    @cached_property
    def terms(self) -> tuple[Hashes, ...]:
        """The hashes without a dither whose projections add up to those of these."""
        return (self,) if self.dither is None else (replace(self, dither=None), self.dither)

    @property
    def features(self) -> list[str]:
        """The sorted names of the features that the bits depend on."""
        blocks = (block for term in self.terms for block in term.blocks)
        return sorted({view.feature for block in blocks for view in block.views})

    def compute_outputs(
        self,
        arrays: Mapping[str, Floats],
        precision: Precision = np.float32,
        cache: ColumnCache | None = None,
    ) -> Floats:
        """Return the (n_items, n_outputs) sum before the activation, in `precision`."""
        item_count = len(next(iter(arrays.values())))
        total = np.zeros((item_count, self.n_outputs), precision)
        cache = {} if cache is None else cache
        for block in self.blocks:
            total += block.compute_outputs(arrays, precision, cache)
        total += self.offset
        return total

    def apply_activation(self, outputs: Floats) -> Floats:
        """Return the activation of the (n_items, n_outputs) `outputs`."""
        if self.activation == "cosine":
            return np.cos(outputs)
        return apply_softmax(outputs) if self.activation == "softmax" else outputs

    def apply_rotation(self, activations: Floats) -> Floats:
        """Return the (n_items, n_bits) projections of `activations`, without the dither."""
        if self.rotation is None:
            return activations
        projections = activations @ self.rotation
        projections += self.bias
        return projections

    def compute_projections(self, arrays: Mapping[str, Floats]) -> Floats:
        """Return the (n_items, n_bits) float32 projections of `arrays`."""
        projections = self.apply_rotation(self.apply_activation(self.compute_outputs(arrays)))
        if self.dither is not None:
            projections += self.dither.compute_projections(arrays)
        return projections

    def with_rotation(self, rotation: Floats, bias: Floats | float = 0.0) -> Hashes:
        """Return these unrotated hashes with `rotation` and `bias`.

        The rotation is folded into the weights, unless two matrix products cost less than one.
        """
        input_count = sum(len(block.weights) for block in self.blocks)
        separate_cost = input_count * self.n_outputs + rotation.size
        folded_cost = input_count * rotation.shape[1]
        if separate_cost < folded_cost or self.activation != "none":
            return replace(self, rotation=rotation, bias=bias)
        return self.map_outputs(rotation, bias)

    def map_outputs(self, matrix: Floats, bias: Floats | float) -> Hashes:
        """Return hashes whose outputs are `outputs @ matrix + bias`.

        These hashes must have no activation or rotation.
        """
        blocks = tuple(replace(block, weights=block.weights @ matrix) for block in self.blocks)
        return Hashes(blocks, np.asarray(self.offset) @ matrix + bias)

    def scale_projections(self, factor: float) -> Hashes:
        """Return hashes with the same bits, whose projections are multiplied by `factor`.

        An activation without a rotation cannot be scaled, and is returned unchanged.
        """
        if self.dither is not None:
            term, dither = (term.scale_projections(factor) for term in self.terms)
            return replace(term, dither=dither)
        if self.rotation is not None:
            return replace(self, rotation=self.rotation * factor, bias=self.bias * factor)
        if self.activation != "none":
            return self
        blocks = tuple(replace(block, weights=block.weights * factor) for block in self.blocks)
        return Hashes(blocks, self.offset * factor)

    def select_bits(self, bits: Array) -> Hashes:
        """Return hashes that compute only the bits at the indices `bits`."""
        if self.dither is not None:
            term, dither = (term.select_bits(bits) for term in self.terms)
            return replace(term, dither=dither)
        if self.rotation is not None:
            return replace(self, rotation=self.rotation[:, bits], bias=np.take(self.bias, bits))
        blocks = tuple(replace(block, weights=block.weights[:, bits]) for block in self.blocks)
        return Hashes(blocks, np.take(self.offset, bits), self.activation)


def list_terms(parts: tuple[Hashes, ...]) -> tuple[Hashes, ...]:
    """Return the `terms` of each of `parts`, in order."""
    return tuple(term for part in parts for term in part.terms)

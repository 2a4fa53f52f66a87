"""Conversion of a model's components to a JSON specification and named arrays, and back.

Every stored key is spelled out, so that renaming an attribute cannot change the format. A
specification that is read is untrusted: anything inconsistent raises `ValueError`.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, get_args

import numpy as np

from fusedindex.batch import FOLDED_WIDTH
from fusedindex.encoding.encoder import Encoder
from fusedindex.encoding.hasher import FeatureHasher
from fusedindex.encoding.imputation import Imputer
from fusedindex.encoding.projection import Activation, Block, Hashes, Transform, View, list_terms
from fusedindex.encoding.quantization import DenseQuantizer, Quantizer, SparseQuantizer
from fusedindex.extraction import get_implementation
from fusedindex.limits import MAX_BITS, MAX_DIMENSIONS, MAX_FEATURES
from fusedindex.types import Array, Floats

MAX_FULL_PRECISION_VALUES = 1 << 13  # a larger matrix is rounded to float16
MAX_ROUNDING_ERROR = 0.01  # relative to the matrix's standard deviation

type Spec = dict[str, Any]
"""JSON that describes a component, with the name of an array in place of the array."""


class ArrayWriter:
    """Collects the arrays of a specification after the existing `arrays`, and names them."""

    def __init__(self, arrays: Mapping[str, Array] | None = None) -> None:
        self.arrays = dict(arrays or {})

    def add_array(self, array: Array | float | None, dtype: str = "<f4") -> str | None:
        """Store `array` as `dtype`, or a matrix as float16 if that is lossless. Return its name."""
        if array is None:
            return None
        stored = np.ascontiguousarray(array, dtype)
        if stored.ndim == 2 and np.array_equal(half_precision := to_float16(array), array):
            stored = half_precision
        name = f"array{len(self.arrays)}"
        self.arrays[name] = stored
        return name

    def add_arrays(self, arrays: Mapping[str, Array]) -> Spec:
        """Store each of `arrays` as float32 unless it is float64. Return their names by key."""
        return {
            key: self.add_array(array, "<f8" if array.dtype == np.float64 else "<f4")
            for key, array in arrays.items()
        }


class ArrayReader:
    """Looks up and validates the `arrays` that a specification names."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays

    def read_array(self, name: str, *shape: int | None) -> Array:
        """Return the finite float array `name` of `shape`, in which None is any positive size."""
        array = np.asarray(self._arrays[name])
        require_valid(array.dtype in ("<f2", "<f4", "<f8") and array.ndim == len(shape), name)
        for size, expected_size in zip(array.shape, shape, strict=True):
            require_valid(size > 0 and expected_size in (None, size), f"shape of {name}")
        require_valid(bool(np.isfinite(array).all()), f"value in {name}")
        return array


@np.errstate(over="ignore")
def to_float16(array: Array | float) -> Array:
    """Return `array` in the type in which a matrix is saved if the conversion is lossless."""
    return np.ascontiguousarray(array, "<f2")


def round_large_matrices(part: Hashes) -> Hashes:
    """Round the large matrices of `part` to float16 precision, which halves their saved size."""

    def round_matrix(matrix: Floats) -> Floats:
        if matrix.size <= MAX_FULL_PRECISION_VALUES:
            return matrix
        rounded = to_float16(matrix)
        is_accurate = np.abs(rounded - matrix).max() < MAX_ROUNDING_ERROR * matrix.std()
        return rounded if is_accurate else matrix

    def round_block(block: Block) -> Block:
        if block.hidden is not None:
            return replace(
                block, weights=round_matrix(block.weights), hidden=round_matrix(block.hidden)
            )
        if block.is_linear:
            return replace(block, weights=round_matrix(block.weights))
        return block  # a kernel's weights cancel each other, and need full precision

    dither = part.dither and round_large_matrices(part.dither)
    return replace(part, blocks=tuple(map(round_block, part.blocks)), dither=dither)


def parse_non_negative(value: Any) -> float:
    require_valid(0 <= value < np.inf, "number")
    return float(value)


def require_valid(is_valid: bool, subject: str) -> None:
    if not is_valid:
        raise ValueError(f"the encoder has an impossible {subject}")


def serialize_encoder(encoder: Encoder) -> tuple[Spec, dict[str, Array]]:
    """Return the specification of `encoder`, and the arrays that it names."""
    writer = ArrayWriter()

    @cache  # blocks that share a view share its arrays, and so its computation once loaded
    def serialize_view(view: View) -> Spec:
        return {
            "feature": view.feature,
            "transform": view.transform,
            "length": float(view.length),
            "centre": writer.add_array(view.centre, "<f8"),
            "scale": writer.add_array(view.scale, "<f8"),
        }

    def serialize_block(block: Block) -> Spec:
        return {
            "views": [serialize_view(view) for view in block.views],
            "weights": writer.add_array(block.weights),
            "landmarks": writer.add_array(block.landmarks),
            "gamma": float(block.gamma),
            "hidden": writer.add_array(block.hidden),
        }

    def serialize_hashes(hashes: Hashes) -> Spec:
        spec = {
            "blocks": [serialize_block(block) for block in hashes.blocks],
            "offset": writer.add_array(hashes.offset),
            "activation": hashes.activation,
            "rotation": writer.add_array(hashes.rotation),
            "bias": writer.add_array(hashes.bias),
        }
        dither = {"dither": serialize_hashes(hashes.dither)} if hashes.dither else {}
        temperature = {"temperature": float(hashes.temperature)} if hashes.temperature else {}
        return spec | dither | temperature

    spec = {
        "widths": dict(encoder.widths),
        "folded_width": FOLDED_WIDTH,
        "bounds": {name: writer.add_array(bounds) for name, bounds in encoder.bounds.items()},
        "parts": [serialize_hashes(part) for part in encoder.parts],
    }
    if encoder.hasher is not None:
        spec["hasher"] = encoder.hasher.to_spec(writer)
    if (imputer := encoder.imputer) is not None:
        spec["imputer"] = {
            "predictors": [
                predictor if isinstance(predictor, str) else serialize_hashes(predictor)
                for predictor in imputer.predictors
            ],
            "mean": writer.add_array(imputer.mean),
            "moments": writer.add_array(imputer.moments, "<f8"),
            "imputation_frequency": imputer.imputation_frequency,
        }
    return spec, writer.arrays


def deserialize_encoder(spec: Any, arrays: Mapping[str, Array]) -> Encoder:
    """Invert `serialize_encoder`. Raise `ValueError` unless `spec` and `arrays` are consistent."""
    try:
        return _EncoderReader(arrays, dict(spec["widths"])).read_encoder(spec)
    except (LookupError, TypeError, OverflowError) as error:
        raise ValueError(f"the encoder's description is incomplete: {error!r}") from error


class _EncoderReader(ArrayReader):
    """Builds an encoder for features of `widths`."""

    def __init__(self, arrays: Mapping[str, Array], widths: dict[str, int]) -> None:
        super().__init__(arrays)
        self._widths = widths
        self._shared_views: dict[str, View] = {}

    def read_encoder(self, spec: Spec) -> Encoder:
        require_valid(0 < len(self._widths) <= MAX_FEATURES, "number of features")
        require_valid(spec["folded_width"] == FOLDED_WIDTH, "folded width")
        for width in self._widths.values():
            require_valid(type(width) is int and 0 < width <= MAX_DIMENSIONS, "width")
        parts = tuple(map(self._read_hashes, spec["parts"]))
        hasher = self._read_hasher(spec["hasher"], parts) if "hasher" in spec else None
        n_bits = sum(part.n_bits for part in parts) + (hasher.n_bits if hasher else 0)
        require_valid(0 < n_bits <= MAX_BITS and n_bits % 8 == 0, "number of bits")
        imputer = None
        if "imputer" in spec:
            imputer = self._read_imputer(spec["imputer"], list_terms(parts))
        bounds = {
            feature: self.read_array(name, 2, self._get_folded_width(feature)).astype(np.float32)
            for feature, name in dict(spec["bounds"]).items()
        }
        require_valid(hasher is None or not (imputer or bounds), "hasher")
        return Encoder(self._widths, parts, imputer, bounds, hasher)

    def _read_hasher(self, spec: Spec, parts: tuple[Hashes, ...]) -> FeatureHasher:
        subclass = get_implementation(FeatureHasher, spec["description"])  # type: ignore[type-abstract]
        require_valid(subclass is not FeatureHasher, "hasher")
        hasher = subclass.from_spec(spec, self)
        unread_features = set(self._widths).difference(*(part.features for part in parts))
        require_valid(hasher.feature in unread_features and hasher.n_bits % 8 == 0, "hasher")
        return hasher

    def _get_folded_width(self, feature: str) -> int:
        return min(self._widths[feature], FOLDED_WIDTH)

    def _read_view(self, spec: Spec) -> View:
        width = self._get_folded_width(spec["feature"])
        require_valid(spec["transform"] in get_args(Transform), "transform")
        centre = self.read_array(spec["centre"], width)
        scale = self.read_array(spec["scale"], width)
        length = parse_non_negative(spec["length"])
        view = View(spec["feature"], centre, scale, spec["transform"], length)
        return self._shared_views.setdefault(repr(spec), view)

    def _read_block(self, spec: Spec, output_count: int) -> Block:
        views = tuple(map(self._read_view, spec["views"]))
        width = sum(len(view.centre) for view in views)
        if spec.get("hidden") is not None:
            hidden = self.read_array(spec["hidden"], width + 1, None)
            weights = self.read_array(spec["weights"], hidden.shape[1], output_count)
            return Block(views, weights, hidden=hidden)
        if spec["landmarks"] is None:
            return Block(views, self.read_array(spec["weights"], width, output_count))
        landmarks = self.read_array(spec["landmarks"], None, width)
        gamma = parse_non_negative(spec["gamma"])
        weights = self.read_array(spec["weights"], len(landmarks), output_count)
        return Block(views, weights, landmarks, gamma)

    def _read_hashes(self, spec: Spec) -> Hashes:
        offset = self.read_array(spec["offset"], None)
        blocks = tuple(self._read_block(block, len(offset)) for block in spec["blocks"])
        require_valid(bool(blocks) and spec["activation"] in get_args(Activation), "part")
        rotation = None
        if spec["rotation"] is not None:
            rotation = self.read_array(spec["rotation"], len(offset), None)
        bias = self.read_array(spec["bias"], len(offset) if rotation is None else rotation.shape[1])
        dither = None
        if "dither" in spec:
            require_valid(rotation is not None and "dither" not in spec["dither"], "dither")
            dither = self._read_hashes(spec["dither"])
            require_valid(dither.rotation is not None and dither.n_bits == len(bias), "dither")
        temperature = parse_non_negative(spec.get("temperature", 0))
        return Hashes(blocks, offset, spec["activation"], rotation, bias, dither, temperature)

    def _read_imputer(self, spec: Spec, parts: tuple[Hashes, ...]) -> Imputer:
        predictors = tuple(
            entry if isinstance(entry, str) else self._read_hashes(entry)
            for entry in spec["predictors"]
        )
        output_count = sum(part.n_outputs for part in parts)
        require_valid(len(predictors) <= len(self._widths), "number of predictors")
        for predictor in predictors:
            if isinstance(predictor, str):
                require_valid(predictor in self._widths, "predictor")
            else:
                require_valid(predictor.n_outputs == output_count, "predictor")
        moment_size = len(predictors) + 1
        moments = self.read_array(spec["moments"], len(parts), moment_size, moment_size)
        frequency = parse_non_negative(spec["imputation_frequency"])
        mean = self.read_array(spec["mean"], output_count)
        return Imputer(predictors, mean, moments, frequency)


def serialize_quantizer(quantizer: Quantizer, writer: ArrayWriter) -> Spec:
    """Return the specification of a dense or sparse `quantizer`."""
    if isinstance(quantizer, SparseQuantizer):
        return {"width": quantizer.width}
    assert isinstance(quantizer, DenseQuantizer)
    return {
        "width": quantizer.width,
        **writer.add_arrays({"centre": quantizer.centre, "spread": quantizer.spread}),
        "n_bytes": quantizer.n_bytes,
    }


def deserialize_quantizer(spec: Spec, reader: ArrayReader, width: int) -> Quantizer:
    """Invert `serialize_quantizer`, for a feature of `width` columns."""
    if "centre" not in spec:
        return SparseQuantizer(width)
    centre = reader.read_array(spec["centre"], None)
    spread = reader.read_array(spec["spread"], len(centre))
    has_valid_sizes = len(centre) in (1, width) and spec["n_bytes"] in (1, 2)
    require_valid(has_valid_sizes and bool((spread > 0).all()), "quantizer")
    return DenseQuantizer(width, centre, spread, int(spec["n_bytes"]))

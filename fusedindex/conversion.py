"""Conversion of scalars, tensors, narrow floats and timestamps from other libraries' types."""

from collections.abc import Iterable, Sequence
from datetime import UTC
from typing import Any

import numpy as np

from fusedindex.errors import InputError
from fusedindex.types import Array

_MISSING_TYPE_NAMES = ("NAType", "NaTType", "MaskedConstant")
_NON_NUMPY_FLOAT_PREFIXES = ("bfloat", "float8")
_MAX_FLOAT32_DIGITS = 9  # significant digits that identify any float32
# Below this binary exponent, rounding to nine digits uses only powers of ten that are exact floats.
_MAX_EXACT_EXPONENT = 44
_MAX_FORMATTED_VALUES = 100  # arithmetic is faster for more
_WIDENING_CHUNK_SIZE = 1 << 16  # values; the temporary arrays take about 100 bytes for each


def to_object_array(values: Sequence[Any]) -> Array:
    """Return `values` as a 1-D object array, even if they are lists."""
    return np.fromiter(values, object, len(values))


def is_scalar(value: object) -> bool:
    """Return whether `value` is a string, a 0-D array or not iterable."""
    return (
        isinstance(value, str | bytes)
        or not isinstance(value, Iterable)
        or getattr(value, "shape", None) == ()
    )


def is_missing(value: object) -> bool:
    """Return whether `value` is None, NaN, NaT, `pandas.NA` or a masked entry."""
    if isinstance(value, float | np.floating | np.datetime64):
        return bool(value != value)
    return value is None or type(value).__name__ in _MISSING_TYPE_NAMES


def convert_tensor(value: Any) -> Any:
    """Return a tensor of any device, dtype or gradient state as an array, or else `value`."""
    if type(value) is np.ndarray and value.dtype.kind != "V":
        return value
    dtype_name = str(getattr(value, "dtype", "")).rpartition(".")[2]
    needs_float32 = dtype_name.startswith(_NON_NUMPY_FLOAT_PREFIXES)
    if hasattr(type(value), "detach"):
        tensor = value.detach().cpu()
        if getattr(tensor, "is_sparse", False):
            tensor = tensor.to_dense()
        return (tensor.float() if needs_float32 else tensor).numpy()
    return np.asarray(value).astype(np.float32) if needs_float32 else value


def widen_floats(values: Array) -> Array:
    """Return the float64 of each value's printed digits: 19.99 instead of 19.9899997."""
    if values.itemsize >= 8:
        return values.astype(np.float64)
    if values.size <= _MAX_FORMATTED_VALUES:
        return _parse_printed_values(values)
    flat_values = values.ravel()
    widened = np.empty(values.size, np.float64)
    for start in range(0, values.size, _WIDENING_CHUNK_SIZE):
        chunk = slice(start, start + _WIDENING_CHUNK_SIZE)
        widened[chunk] = _find_shortest_decimals(flat_values[chunk])
    return widened.reshape(values.shape)


def _parse_printed_values(values: Array) -> Array:
    return values.astype(str).astype(np.float64)


def _find_shortest_decimals(values: Array) -> Array:
    """Return the shortest decimal, as float64, that rounds to each of the 1-D `values`."""
    result = values.astype(np.float64)

    # Formatting is slow, so it is used only where arithmetic could give different digits.
    mantissas, exponents = np.frexp(np.abs(result))
    is_regular = (mantissas > 0.5) & (mantissas < 1) & (np.abs(exponents) < _MAX_EXACT_EXPONENT)
    distinct, inverse = np.unique(values[~is_regular], return_inverse=True)
    result[~is_regular] = _parse_printed_values(distinct)[inverse]

    pending = np.flatnonzero(is_regular)
    for digit_count in range(1, _MAX_FLOAT32_DIGITS + 1):
        exact = result[pending]
        power = digit_count - 1 - np.floor(np.log10(np.abs(exact)))
        multiplier = 10.0 ** np.maximum(power, 0)
        divisor = 10.0 ** np.maximum(-power, 0)
        rounded = np.rint(exact * multiplier / divisor) * divisor / multiplier
        with np.errstate(over="ignore"):
            is_round_trip = rounded.astype(values.dtype) == exact
        result[pending[is_round_trip]] = rounded[is_round_trip]
        pending = pending[~is_round_trip]
    return result


def to_datetime_objects(values: Array, is_utc: bool = False) -> Array:
    """Return datetime64 `values` as `date` or `datetime` objects, and NaT as None.

    The datetimes are naive unless `is_utc`.
    """
    unit, _ = np.datetime_data(values.dtype)
    dtype = "datetime64[D]" if unit in ("Y", "M", "W", "D") else "datetime64[us]"
    objects: Array = values.astype(dtype).astype(object)
    if int in map(type, objects.flat):  # NumPy's result outside the range of `datetime`
        raise InputError("dates must lie in the years 1 to 9999")
    if is_utc:
        return to_object_array([value and value.replace(tzinfo=UTC) for value in objects])
    return objects

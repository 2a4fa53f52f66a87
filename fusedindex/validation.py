"""Validation of the public API's arguments. `features.py` validates features."""

from collections.abc import Mapping, Sized
from itertools import pairwise
from typing import Any

import numpy as np

from fusedindex.conversion import convert_tensor
from fusedindex.errors import InputError, LimitError
from fusedindex.limits import MAX_BITS
from fusedindex.parallel import get_cpu_count
from fusedindex.types import Array, Codes

DEFAULT_FEATURE_NAME = "feature"  # of an array that is passed without a name

_CODE_FORMAT_HINT = (
    "pack bits with np.packbits, and pass whole hashes as hex or as an array of np.uint64"
)


def check_integer(value: object, name: str, minimum: int) -> int:
    """Return the argument `name` as an `int`, which must be at least `minimum`."""
    if type(value) is int and value >= minimum:
        return value
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < minimum:
        raise InputError(f"{name} must be an integer, {minimum} or more, but is {value!r:.80}")
    return int(value)


def check_n_bits(n_bits: object) -> int:
    """Return `n_bits` as an `int`, which must be a multiple of 8 up to `MAX_BITS`."""
    bit_count = check_integer(n_bits, "n_bits", 8)
    if bit_count > MAX_BITS:
        raise LimitError(f"a code has at most {MAX_BITS:,} bits, not {bit_count:,}")
    if bit_count % 8:
        raise InputError(f"n_bits must be a multiple of 8, but is {bit_count}")
    return bit_count


def check_threads(threads: object) -> int:
    """Return `threads` as a positive `int`, or the number of CPUs if it is None."""
    return get_cpu_count() if threads is None else check_integer(threads, "threads", 1)


def check_recall(recall: object) -> float | None:
    """Return `recall` as a `float` in (0, 1], or None."""
    if recall is None:
        return None
    if not isinstance(recall, int | float | np.floating) or not 0 < recall <= 1:
        raise InputError(f"recall must be above 0 and at most 1, but is {recall!r:.80}")
    return float(recall)


def check_codes(codes: Any, n_bits: int | None) -> Codes:
    """Return `codes` as contiguous uint8 `(n_items, n_bits // 8)`. 1-D bytes are one code.

    Any length is accepted if `n_bits` is None.
    """
    is_packed = type(codes) is np.ndarray and codes.dtype == np.uint8 and codes.ndim == 2
    array: Codes = codes if is_packed else _convert_codes(codes)
    if n_bits is not None and array.shape[1] * 8 != n_bits:
        raise InputError(
            f"codes have {array.shape[1]} bytes each, but this index's have {n_bits // 8}"
        )
    return np.ascontiguousarray(array)


def _convert_codes(codes: Any) -> Codes:
    """Convert hexadecimal strings, `bytes`, uint64 words or integer bytes to 2-D uint8."""
    if np.ma.is_masked(codes):
        raise InputError("codes cannot have masked entries")
    codes = [codes] if isinstance(codes, str | bytes) else convert_tensor(codes)
    array = _stack_codes(codes)
    if isinstance(codes, np.ndarray) and array.dtype.kind == "S":
        array = array.reshape(-1, 1).view(np.uint8)
    elif array.dtype.kind in "OSU" and array.ndim == 1:
        # Prefer the original elements, since NumPy strips trailing zero bytes.
        elements = codes if isinstance(codes, list | tuple) else array
        array = _stack_codes([_parse_code(element) for element in elements])

    if array.dtype == np.uint64 and array.ndim < 3 and hasattr(codes, "__array__"):
        words = array if array.ndim == 2 else array.reshape(-1, 1)
        return np.ascontiguousarray(words, "<u8").view(np.uint8)
    if array.dtype == np.int8:  # embedding models output each byte minus 128
        array = array.view(np.uint8) ^ 0x80
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise InputError(
            f"codes must be bytes shaped (items, bytes), but got {array.dtype} "
            f"shaped {array.shape}: {_CODE_FORMAT_HINT}"
        )
    packed = array.astype(np.uint8, copy=False)
    if packed is not array and (packed != array).any():
        raise InputError(
            f"codes must be bytes, 0 to 255, but hold other numbers: {_CODE_FORMAT_HINT}"
        )
    return np.atleast_2d(packed)


def _stack_codes(codes: Any) -> Array:
    try:
        return np.asarray(codes)
    except ValueError:
        raise InputError("codes must all have the same length") from None


def _parse_code(code: object) -> object:
    """Return a hexadecimal string or `bytes` as a uint8 array, and any other `code` unchanged."""
    if isinstance(code, str):
        try:
            code = bytes.fromhex(code.removeprefix("0x"))
        except ValueError:
            raise InputError(f"the code {code!r:.80} is not pairs of hexadecimal digits") from None
    return np.frombuffer(code, np.uint8) if isinstance(code, bytes) else code


def is_table(value: object) -> bool:
    """Return whether `value` is a data frame, Arrow table, Hugging Face dataset or dict list."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping)
    has_columns = hasattr(type(value), "columns") or hasattr(type(value), "column_names")
    return (
        has_columns
        and isinstance(value, Sized)
        and not (hasattr(value, "dask") or isinstance(value, Mapping))
    )


def check_row_alignment(**arguments: Any) -> None:
    """Raise if the pandas objects in `arguments`, or in their values, have different row indexes.

    Their rows might then be in different orders.
    """
    row_indexes = []
    for name, argument in arguments.items():
        members = argument.items() if isinstance(argument, Mapping) else [(None, argument)]
        for key, value in members:
            if hasattr(value, "iloc"):
                row_indexes.append((name if key is None else f"{name}[{key!r}]", value.index))
    for (first_name, first_index), (second_name, second_index) in pairwise(row_indexes):
        if not second_index.equals(first_index):
            raise InputError(
                f"the row indexes of {first_name} and {second_name} differ: "
                "align them, or pass plain arrays"
            )

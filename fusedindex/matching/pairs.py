"""The one parser of labelled pairs, and pairs of rows as integer keys.

Labelled pairs are an (n, 3) int64 array: two rows and a match label, which is `MATCH`, `NON_MATCH`
or `UNSURE`. Each entry point has its own way to find the row of an id, and shares everything else.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fusedindex.conversion import convert_tensor
from fusedindex.errors import InputError
from fusedindex.io.parsing import parse_number
from fusedindex.types import Array, Rows

type Id = int | str
type LabelledPair = tuple[Id, Id, bool | None]
type PairRows = Iterable[Sequence[object]] | ArrayLike
"""A caller's rows of (a, b, match), or of (a, b) where all pairs match."""
type IdGetter = Callable[[Rows], Array]
"""Returns the caller's id for each of some rows, for an error message."""

MATCH = 1
NON_MATCH = 0
UNSURE = -1  # the pair was asked about, and is not learned from
UNSURE_TEXT = "unsure"
MAX_CONTRADICTED_SHARE = 0.05  # of the pairs, which may be labelled both ways

_LABEL_BY_TEXT = {
    **dict.fromkeys(["true", "yes", "y", "t", "match", "same"], MATCH),
    **dict.fromkeys(["false", "no", "n", "f", "non-match", "different"], NON_MATCH),
    # Data frames and files turn None into one of these.
    **dict.fromkeys([UNSURE_TEXT, "", "none", "nan", "<na>"], UNSURE),
}
# These two are intermediate results of `_parse_match_label`.
_MINUS_ONE = -2
_INVALID = -3
_LABEL_BY_NUMBER: dict[float | None, int] = {1: MATCH, 0: NON_MATCH, -1: _MINUS_ONE}

_ROW_BITS = 32
_MAX_EXACT_FLOAT = 1 << 53


def parse_pairs(pairs: PairRows, find_rows: Callable[[Array], Rows]) -> Rows:
    """Return a caller's `pairs` as labelled pairs, in the same order.

    find_rows: maps the (n, 2) ids to rows, and raises `InputError` for an unknown id.
    """
    table = _to_pair_table(pairs)
    labelled_pairs = np.full((len(table), 3), MATCH, np.int64)
    if not len(table):
        return labelled_pairs

    def build_error(index: int, problem: str) -> InputError:
        return InputError(f"pair {index} has the match {table.item(index, 2)!r:.80}, but {problem}")

    labelled_pairs[:, :2] = find_rows(_restore_integers(table[:, :2]))
    if table.shape[1] == 3:
        labelled_pairs[:, 2] = parse_match_labels(table[:, 2], build_error)
    return labelled_pairs


def parse_match_labels(values: Array, build_error: Callable[[int, str], InputError]) -> Rows:
    """Return the match label for each of the 1-D `values`, of any dtype.

    In the input, -1 means a non-match, and a missing value means unsure.
    build_error: returns the error for the index of an invalid value and a description of the rule.
    """
    if values.dtype == object:
        texts = list(map(str, values.tolist()))
        label_by_text = {text: _parse_match_label(text) for text in set(texts)}
        labels = np.array([label_by_text[text] for text in texts], np.int64)
    else:
        distinct, inverse = np.unique(values, return_inverse=True)
        labels = np.array([_parse_match_label(str(value)) for value in distinct], np.int64)[inverse]

    if (is_invalid := labels == _INVALID).any():
        problem = "yes/no, true/false, 1/0, 1/-1 or unsure is expected"
        raise build_error(int(is_invalid.argmax()), problem)
    is_minus_one = labels == _MINUS_ONE
    if is_minus_one.any() and (labels == NON_MATCH).any():  # -1 may then be meant as unsure
        problem = "other pairs have another way to say no: do not use both 0 and -1"
        raise build_error(int(is_minus_one.argmax()), problem)
    labels[is_minus_one] = NON_MATCH
    return labels


def _parse_match_label(text: str) -> int:
    text = text.strip().lower()
    if text in _LABEL_BY_TEXT:
        return _LABEL_BY_TEXT[text]
    return _LABEL_BY_NUMBER.get(parse_number(text.replace(",", ".")), _INVALID)


def to_array(values: Any, name: str) -> Array:
    """Return a caller's rows, tensor or data frame as an array. `name` is for the error message."""
    if hasattr(values, "nlevels"):  # a pandas MultiIndex
        values = values.to_frame(index=False)
    try:
        array = np.asarray(convert_tensor(values))
    except ValueError as error:
        raise InputError(f"the rows of {name} differ in length") from error
    # NumPy would turn the number in ("a", "b", 1) into text.
    is_coerced = array.dtype.kind == "U" and not isinstance(values, np.ndarray)
    return np.array(values, dtype=object) if is_coerced else array


def _to_pair_table(pairs: PairRows) -> Array:
    """Return `pairs` as an (n, 2) or (n, 3) array, or an empty one."""
    rows = list(pairs) if isinstance(pairs, Iterator | Set) else pairs
    if isinstance(rows, np.ma.MaskedArray) and np.ma.is_masked(rows):
        rows = np.array(rows.tolist(), object)  # a masked value becomes None
    table = to_array(rows, "pairs")
    if table.shape == (0,):
        return table
    if table.ndim != 2 or table.shape[1] not in (2, 3):
        raise InputError(f"pairs must be rows of (a, b, match) or (a, b), not shape {table.shape}")
    if table.dtype.kind == "f" and isinstance(rows, Sequence):
        return np.array(rows, dtype=object)  # a match of 1.0 or NaN must not round large ids
    return table


def _restore_integers(ids: Array) -> Array:
    """Return `ids` as int64 if they are whole floats, as beside a match column that has NaN."""
    if ids.dtype.kind != "f":
        return ids
    is_exact = (ids == np.rint(ids)) & (np.abs(ids) < np.float64(_MAX_EXACT_FLOAT))
    return ids.astype(np.int64) if is_exact.all() else ids


def drop_self_pairs(labelled_pairs: Rows, get_ids: IdGetter) -> Rows:
    """Return `labelled_pairs` without those of an item with itself, which cannot be non-matches."""
    is_self_pair = labelled_pairs[:, 0] == labelled_pairs[:, 1]
    if (is_invalid := is_self_pair & (labelled_pairs[:, 2] == NON_MATCH)).any():
        index = is_invalid.argmax()
        item_id = get_ids(labelled_pairs[index, :1]).item()
        raise InputError(f"pair {index} says that an item does not match itself: {item_id!r:.80}")
    return np.asarray(labelled_pairs[~is_self_pair])


def merge_repeated_pairs(labelled_pairs: Rows, get_ids: IdGetter) -> tuple[Rows, int]:
    """Return each pair once, sorted and with the lower row first, and the contradiction count.

    A definite label overrides `UNSURE`. A pair labelled both ways is a contradiction and is left
    out, but more than `MAX_CONTRADICTED_SHARE` of those raise `InputError`.
    """
    keys, inverse = np.unique(pack_pairs(labelled_pairs[:, :2]), return_inverse=True)
    is_match, is_non_match = np.zeros((2, len(keys)), bool)
    is_match[inverse[labelled_pairs[:, 2] == MATCH]] = True
    is_non_match[inverse[labelled_pairs[:, 2] == NON_MATCH]] = True
    pairs = unpack_pairs(keys)

    is_contradicted = is_match & is_non_match
    contradiction_count = int(is_contradicted.sum())
    if contradiction_count > MAX_CONTRADICTED_SHARE * len(pairs):
        first_id, second_id = get_ids(pairs[is_contradicted.argmax()]).tolist()
        raise InputError(
            f"the pair ({first_id!r}, {second_id!r}) is labelled both as a match and as a "
            f"non-match, as are {contradiction_count:,} of the {len(pairs):,} pairs in all"
        )
    labels = np.select([is_match, is_non_match], [MATCH, NON_MATCH], UNSURE)
    return np.column_stack([pairs, labels])[~is_contradicted], contradiction_count


def split_by_label(labelled_pairs: Rows) -> tuple[Rows, Rows]:
    """Return the (n, 2) matches and the (n, 2) non-matches among `labelled_pairs`."""
    pairs, labels = labelled_pairs[:, :2], labelled_pairs[:, 2]
    return pairs[labels == MATCH], pairs[labels == NON_MATCH]


def to_optional_bool(match_label: int) -> bool | None:
    """Return `match_label` as callers see it, with None for `UNSURE`."""
    return None if match_label == UNSURE else match_label == MATCH


def pack_pairs(pairs: Rows) -> Rows:
    """Return an int64 key for each of the (n, 2) `pairs` of rows, whichever row comes first.

    Keys sort by the lower row, and then by the higher.
    """
    first, second = pairs.T
    keys: Rows = np.minimum(first, second, dtype=np.int64)
    keys <<= _ROW_BITS
    keys |= np.maximum(first, second)
    return keys


def unpack_pairs(keys: Rows) -> Rows:
    """Return the (n, 2) pairs, lower row first, that `pack_pairs` made into `keys`."""
    pairs = np.empty((len(keys), 2), np.int64)
    np.right_shift(keys, _ROW_BITS, out=pairs[:, 0])
    np.bitwise_and(keys, (1 << _ROW_BITS) - 1, out=pairs[:, 1])
    return pairs

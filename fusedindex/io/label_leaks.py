"""Detecting feature columns that hold labels or ids.

A model that is trained on such a column scores perfectly in validation, and does not generalize.
Throughout, `sample` is a feature's first chunk as float64, with NaN where the feature is missing.
"""

from collections.abc import Sequence

import numpy as np

from fusedindex.errors import InputError
from fusedindex.io.options import find_name_index, is_position
from fusedindex.io.sources import Source, compute_chunk_length, to_dense
from fusedindex.types import Array, Floats

_MAX_CHECKED_WIDTH = 1 << 16  # labels are not appended to wider features in practice
_MAX_PAIRS_PER_ROW = 4  # limits the pairs that are compared

# The numbers of observations from which a pattern is unlikely to be a coincidence.
_MIN_AGREEING_ROWS = 8
_MIN_AGREEING_PAIRS = 16
_MIN_CONSECUTIVE_IDS = 4
_MIN_INCREASING_IDS = 8
_MIN_UNORDERED_IDS = 64


def validate_no_leak(
    name: str,
    source: Source,
    labels: Array | None,
    pairs: Array | None,
    kept_columns: Sequence[str],
) -> None:
    """Raise `InputError` if a column of the feature `name` encodes `labels`, `pairs` or ids.

    `kept_columns` are exempt, since the user declared them to be measurements.
    """
    width = source.shape[1]
    if width > _MAX_CHECKED_WIDTH:
        return
    header = list(getattr(source, "titles", ()))
    sample = _to_float64(source[: compute_chunk_length(width)])
    reasons: dict[int, str] = {}  # by column
    if header:
        reasons |= dict.fromkeys(_find_id_columns(sample), "looks like ids or row numbers")
    if pairs is not None and pairs.shape[1] == 3:
        columns = _find_pair_columns(sample, np.ma.compress_rows(np.ma.asarray(pairs)))
        reasons |= dict.fromkeys(columns, "only repeats which pairs match")
    if labels is not None:
        classes = labels if labels.ndim == 2 else _encode_labels(labels)
        if _is_label_indicator(sample, classes):
            raise InputError(f"the feature {name!r} only repeats the labels: remove that leak")
        if classes.ndim == 1:
            columns = _find_class_columns(source, labels, classes)
            reasons |= dict.fromkeys(columns, "only repeats the labels")
    if len(reasons) == width > 1:  # the items of each class are exact duplicates
        return

    column_names = header or list(map(str, range(width)))
    exempt = {find_name_index(column_names, [column]) for column in kept_columns}
    exempt |= {int(column) + width for column in kept_columns if is_position(column)}
    if leaks := reasons.keys() - exempt:
        position = min(leaks)
        column_name = column_names[position]
        role_hint = "name it with --id-column, --label-column or --ignore-column"
        raise InputError(
            f"column {column_name!r} of the feature {name!r} {reasons[position]}, which is a leak: "
            f"{role_hint if header else 'remove it'}, or if it is a real measurement, "
            f"pass --keep-column {column_name}"
        )


def _to_float64(rows: Source) -> Floats:
    """Return `rows` as a dense array, with NaN where an item lacks the feature."""
    return np.asarray(np.ma.filled(to_dense(rows).astype(float), np.nan))


def _encode_labels(labels: Array) -> Array:
    """Return the index of each of `labels` among the sorted distinct labels."""
    values = labels.tolist()
    class_indices = {label: index for index, label in enumerate(sorted(set(values)))}
    return np.array([class_indices[label] for label in values])


def _is_label_indicator(sample: Floats, classes: Array) -> bool:
    """Return whether `sample` equals the indicator matrix of `classes`."""
    indicator = classes[: len(sample)]
    if indicator.ndim == 1 and sample.shape[1] == classes.max() + 1:
        indicator = indicator[:, None] == np.arange(sample.shape[1])
    return len(sample) >= _MIN_AGREEING_ROWS and np.array_equal(sample, indicator)


def _find_class_columns(source: Source, labels: Array, classes: Array) -> list[int]:
    """Return the columns of `source` whose values map one-to-one to `classes`.

    Reading stops when no candidate remains, which without a leak happens in the first chunk.
    """
    width = source.shape[1]
    chunk_length = compute_chunk_length(width)
    candidates = np.arange(width)
    seen_classes = classes[:0]
    class_values = np.empty((0, width))  # (len(seen_classes), len(candidates))
    for start in range(0, len(classes), chunk_length):
        span = slice(start, start + chunk_length)
        chunk = _to_float64(source[span][:, candidates])
        is_present = ~np.isnan(chunk).any(axis=1)
        rows = np.concatenate([class_values, chunk[is_present]])
        row_classes = np.concatenate([seen_classes, classes[span][is_present]])
        seen_classes, first_rows, class_indices = np.unique(
            row_classes, return_index=True, return_inverse=True
        )
        class_values = rows[first_rows]
        # A candidate is constant within each class, and differs between classes.
        is_candidate = (rows == class_values[class_indices]).all(axis=0)
        sorted_values = np.sort(class_values[:, is_candidate], axis=0)
        is_candidate[is_candidate] = np.diff(sorted_values, axis=0).all(axis=0)
        candidates = candidates[is_candidate]
        class_values = class_values[:, is_candidate]
        if not len(candidates) or class_values.size > chunk_length * width:
            return []

    if len(seen_classes) < 2 or len(seen_classes) == len(classes):
        return []
    # With so few repeated classes, only equality with the labels rules out a coincidence.
    if len(classes) - len(seen_classes) < _MIN_AGREEING_ROWS:
        first_items = np.unique(classes, return_index=True)[1]
        class_labels = labels[first_items[seen_classes]]
        candidates = candidates[(class_values == class_labels[:, None]).all(axis=0)]
    return list(candidates)


def _find_pair_columns(sample: Floats, pairs: Array) -> list[int]:
    """Return the columns that are equal in every match of `pairs`, and in no non-match."""
    pairs = pairs[pairs[:, :2].max(axis=1) < len(sample)]
    max_pair_count = _MAX_PAIRS_PER_ROW * len(sample)
    matches = pairs[pairs[:, 2] == 1][:max_pair_count]
    non_matches = pairs[pairs[:, 2] == 0][:max_pair_count]
    if min(len(matches), len(non_matches)) < _MIN_AGREEING_PAIRS:
        return []
    is_equal_in_matches = (sample[matches[:, 0]] == sample[matches[:, 1]]).all(axis=0)
    differs_in_non_matches = (sample[non_matches[:, 0]] != sample[non_matches[:, 1]]).all(axis=0)
    return list(np.flatnonzero(is_equal_in_matches & differs_in_non_matches))


def _find_id_columns(sample: Floats) -> list[int]:
    """Return the first or the last column, or both, if they are distinct integers like ids."""
    row_count, width = sample.shape
    if row_count < _MIN_CONSECUTIVE_IDS or width < 2:
        return []
    is_integer = (sample == np.round(sample)).all(axis=0)
    id_columns = []
    for column, neighbour in ((0, 1), (width - 1, width - 2)):
        values = sample[:, column]
        if not is_integer[column] or len(np.unique(values)) != row_count:
            continue
        # A range of consecutive integers is no evidence if the neighbour spans one too.
        is_consecutive = np.ptp(values) == row_count - 1 != np.ptp(sample[:, neighbour])
        is_only_integer = column == 0 and is_integer.sum() == 1
        is_increasing = row_count >= _MIN_INCREASING_IDS and (np.diff(values) > 0).all()
        has_enough_rows = is_increasing or row_count >= _MIN_UNORDERED_IDS
        if is_consecutive or (is_only_integer and has_enough_rows):
            id_columns.append(column)
    return id_columns

"""Drawing the bounded sample that a method is fitted to."""

from dataclasses import replace
from functools import partial

import numpy as np

from fusedindex.batch import Batch, is_mostly_zero
from fusedindex.encoding.encoder import Bounds, Encoder
from fusedindex.encoding.projection import Hashes
from fusedindex.errors import InputError
from fusedindex.hashing.bit_selection import count_bits_by_class
from fusedindex.hashing.sample import Sample
from fusedindex.matching.labels import Labels, Pairs, Supervision
from fusedindex.training.imputation import impute_missing_features
from fusedindex.training.outliers import clean_sample
from fusedindex.types import Array, Floats, Rows

MAX_SAMPLE_VALUES = 1 << 26
MIN_SAMPLE_SIZE = 256  # however wide the features are
MAX_COUNTED_CLASSES = 10_000
CHUNK_ITEM_COUNT = 8192
MIN_ITEMS_PER_LABEL = 8  # with more, a uniform sample contains enough matches


def draw_sample(
    batch: Batch,
    supervision: Supervision | None,
    max_items: int,
    rng: np.random.Generator,
    candidate_rows: Rows | None = None,
) -> tuple[Sample, Bounds]:
    """Return at most `max_items` imputed and cleaned items, and the bounds they were clipped to.

    candidate_rows: if given with `supervision`, the only rows of `batch` to draw from.
    """
    if len(batch) < 2:
        raise InputError(f"training needs at least 2 items, but got {len(batch)}")
    size = get_sample_size(batch, max_items)
    if candidate_rows is None or supervision is None:
        rows = sample_rows(len(batch), supervision, size, rng)
    else:
        candidate_supervision = supervision.take(candidate_rows)
        rows = candidate_rows[sample_rows(len(candidate_rows), candidate_supervision, size, rng)]
    is_subset = len(rows) < len(batch)

    items = batch.read_rows(rows)
    if items.missing_masks:
        impute_missing_features(items, rng)
    sample_supervision = supervision
    if supervision is not None and is_subset:
        sample_supervision = supervision.take(rows)
    arrays = {name: _narrow_dtype(array) for name, array in items.arrays.items()}
    sample, bounds = clean_sample(Sample(arrays, sample_supervision))
    sample = _drop_constant_features(sample)

    classes = supervision.classes if isinstance(supervision, Labels) else None
    can_count_all_items = is_subset and not (batch.allow_missing or batch.optional_features)
    if can_count_all_items and classes is not None and classes.max() < MAX_COUNTED_CLASSES:
        sample = replace(sample, count_bits=partial(_count_batch_bits, batch, bounds, classes))
    return sample, bounds


def get_sample_size(batch: Batch, max_items: int) -> int:
    """Return `max_items`, or as many items of `batch` as fit in `MAX_SAMPLE_VALUES` values."""
    return min(max_items, max(MAX_SAMPLE_VALUES // batch.n_values, MIN_SAMPLE_SIZE))


def sample_rows(
    item_count: int, supervision: Supervision | None, size: int, rng: np.random.Generator
) -> Rows:
    """Return at most `size` ascending rows below `item_count`, keeping matching items together."""
    if item_count <= size:
        return np.arange(item_count)
    if supervision is None:
        return np.sort(rng.choice(item_count, size, replace=False))

    # Among many small groups, uniformly drawn items would hardly ever match.
    matches, non_matches = supervision.sample_pairs(size, rng)
    paired_rows = rng.permutation(matches).ravel()
    if isinstance(supervision, Pairs):
        # Half the sample for matches and a quarter for non-matches, then the rest of either.
        non_match_rows = rng.permutation(non_matches).ravel()
        paired_rows = np.r_[
            paired_rows[: size // 2], non_match_rows[: size // 4], paired_rows, non_match_rows
        ]
    elif supervision.members.shape[1] * MIN_ITEMS_PER_LABEL < size:
        paired_rows = paired_rows[: size // MIN_ITEMS_PER_LABEL]
    rows_by_priority: Rows = np.r_[paired_rows, rng.choice(item_count, size, replace=False)]
    first_occurrences = np.sort(np.unique(rows_by_priority, return_index=True)[1])
    return np.sort(rows_by_priority[first_occurrences[:size]])


def _narrow_dtype(array: Floats) -> Floats:
    """Return `array` as float32 if that is harmless, so equal values train alike in any dtype."""
    narrowed = array.astype(np.float32, copy=False)
    is_harmless = narrowed is array or is_mostly_zero(array) or (narrowed == array).all()
    return narrowed if is_harmless else array


def _drop_constant_features(sample: Sample) -> Sample:
    arrays = {name: array for name, array in sample.arrays.items() if (array != array[0]).any()}
    if not arrays:
        raise InputError("every feature is the same for all items: there is nothing to learn from")
    return replace(sample, arrays=arrays)


def _count_batch_bits(
    batch: Batch, bounds: Bounds, classes: Rows, parts: tuple[Hashes, ...]
) -> Array:
    """Return `count_bits_by_class` of `parts` over all of `batch`, which may be distributed."""
    encoder = Encoder(batch.widths, parts, None, bounds)
    return batch.sum_over_chunks(
        partial(_count_partition_bits, encoder, int(classes.max()) + 1), classes
    )


def _count_partition_bits(
    encoder: Encoder, class_count: int, partition: Batch, classes: Rows
) -> Array:
    codes = encoder.encode_features(partition)
    counts = np.zeros((class_count, encoder.n_bits + 1), np.int64)
    for start in range(0, len(codes), CHUNK_ITEM_COUNT):
        rows = slice(start, start + CHUNK_ITEM_COUNT)
        bits = np.unpackbits(codes[rows], axis=1, count=encoder.n_bits, bitorder="little")
        counts += count_bits_by_class(bits.view(bool), classes[rows], class_count)
    return counts

"""A comparison of methods, code lengths and single features on held-out items."""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from fusedindex.batch import Batch, FeatureArrays, compute_fingerprints
from fusedindex.encoding.projection import apply_transform
from fusedindex.errors import InputError
from fusedindex.evaluation.plots import plot_comparison
from fusedindex.evaluation.retrieval import RetrievalTask, derive_ground_truth
from fusedindex.features import check_features, parse_features
from fusedindex.items.application import get_application
from fusedindex.matching.labels import Labels, Supervision, validate_supervision
from fusedindex.training.methods import Method, resolve_method
from fusedindex.training.pipeline import train_model
from fusedindex.training.sampling import draw_sample, get_sample_size, sample_rows
from fusedindex.training.splits import assign_split_units, split_rows
from fusedindex.types import Array, Progress, Rows
from fusedindex.validation import check_integer, check_n_bits, check_row_alignment, check_threads

DEFAULT_METHODS = ("auto", "fusion", "itq", "lsh")
DEFAULT_CODE_LENGTHS = (64, 256)
TEST_FRACTION = 0.3
MAX_TRAINING_ITEMS = 20_000
MAX_TEST_ITEMS = 4_000
_MIN_SPLIT_ITEMS = 3
_MAX_TEST_ITEMS_PER_UNSEEN = 20  # with fewer unseen items, repeats are typical of the data
_ANGLE_STEPS = 4096  # the resolution of the float baseline's angles, from 0 to pi


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    All `rows` have the same keys. If a method rejected the input, its row has the error message in
    `note` and None for each metric.
    """

    rows: list[dict[str, Any]]
    n_trained: int
    n_held_out: int

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Plot mean average precision and ROC area against the code length, to the file `path`."""
        title = f"Trained on {self.n_trained:,} items, evaluated on {self.n_held_out:,} others"
        plot_comparison(self.rows, title, path)


class _Variant(NamedTuple):
    """A method, and the only feature that it uses or None for all."""

    name: str
    method: Method
    feature: str | None


class _Split(NamedTuple):
    """Disjoint training and test items. `test_rows` are rows of the whole input."""

    training_items: FeatureArrays
    training_supervision: Supervision
    test_items: FeatureArrays
    test_rows: Rows


def compare(
    features: Any,
    *,
    pairs: Any = None,
    labels: Any = None,
    ids: Any = None,
    methods: Iterable[str | Method] | str | Method | None = None,
    bits: Iterable[int] | int | None = None,
    k: int = 10,
    open_set: bool | None = None,
    allow_missing: bool = False,
    seed: int = 0,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Train each of `methods` at each of `bits`, and evaluate it on held-out items.

    `features`, `pairs`, `labels`, `ids` and `open_set` are as for `FusedIndex.train`. The held-out
    items query each other, and `k` is the cutoff for precision and recall. `seed` sets the split.
    The first method also runs on each feature alone. The last row is cosine on the float features.
    """
    resolved_methods = [resolve_method(method) for method in _as_list(methods, DEFAULT_METHODS)]
    code_lengths = sorted({check_n_bits(n_bits) for n_bits in _as_list(bits, DEFAULT_CODE_LENGTHS)})
    k = check_integer(k, "k", 1)
    seed = check_integer(seed, "seed", 0)
    threads = check_threads(threads)
    batch, supervision = _validate_input(features, pairs, labels, ids, allow_missing)

    rng = np.random.default_rng(seed)
    split = _split_items(batch, supervision, open_set, rng)
    training_count, test_count = len(split.training_items), len(split.test_items)
    k = min(k, test_count)
    task = _create_test_task(supervision, split.test_rows, max(_ANGLE_STEPS, *code_lengths) + 1)
    angles = _compute_angles(split, rng)
    baseline_metrics = task.rank_by_distances(angles, _ANGLE_STEPS + 1).compute_metrics(k)

    supervision_arguments = _to_training_arguments(split.training_supervision)
    runs = list(product(_list_variants(resolved_methods, list(batch.widths)), code_lengths))
    rows: list[dict[str, Any]] = []
    for variant, n_bits in runs:
        if progress:
            progress("comparing", len(rows), len(runs))
        row = _create_row(variant.name, variant.feature, n_bits, dict.fromkeys(baseline_metrics))
        start_time = time.perf_counter()
        try:
            model = train_model(
                variant.method,
                _to_batch(split.training_items, variant.feature),
                n_bits=n_bits,
                seed=seed,
                open_set=open_set,
                threads=threads,
                **supervision_arguments,
            )
            row["train_seconds"] = time.perf_counter() - start_time
            test_batch = _to_batch(split.test_items, variant.feature)
            codes = model.encoder.encode_features(test_batch, threads=threads)
            row |= task.rank_by_codes(codes, threads).compute_metrics(k)
        except InputError as error:
            row["note"] = str(error)
        rows.append(row)
    if progress:
        progress("comparing", len(runs), len(runs))

    if all(row["note"] for row in rows):
        raise InputError(f"no method could be trained on {training_count} items: {rows[0]['note']}")
    rows.append(_create_row("float cosine", None, None, baseline_metrics))
    return Comparison(rows, training_count, test_count)


def _as_list(value: Any, default: Iterable[Any]) -> list[Any]:
    """Return `value`, a scalar or an iterable, as a list; or `default` if it is None or empty."""
    if value is None:
        return list(default)
    if isinstance(value, str) or not np.iterable(value):
        return [value]
    return list(value) or list(default)


def _validate_input(
    features: Any, pairs: Any, labels: Any, ids: Any, allow_missing: bool
) -> tuple[Batch, Supervision]:
    """Return the features that training would use, and the supervision, which is required."""
    check_row_alignment(features=features, labels=labels, ids=ids)
    parsed = parse_features(features)
    batch = check_features(parsed.features, allow_missing=allow_missing)
    # Training never uses what only verification reads, such as thumbnails.
    if unused_names := get_application(parsed.layout.get("described")).verification_features:
        sources = {name: x for name, x in batch.sources.items() if name not in unused_names}
        batch = check_features(sources, allow_missing=allow_missing)
    if pairs is not None:
        ids = parsed.resolve_ids(ids)
    supervision = validate_supervision(len(batch), pairs=pairs, labels=labels, ids=ids)
    if supervision is None:
        raise InputError("a comparison needs pairs or labels")
    return batch, supervision


def _split_items(
    batch: Batch, supervision: Supervision, open_set: bool | None, rng: np.random.Generator
) -> _Split:
    """Split `batch` into training and test items, each sampled down to what fits in memory."""

    def limit_rows(rows: Rows, max_count: int) -> Rows:
        count = get_sample_size(batch, max_count)
        return rows[sample_rows(len(rows), supervision.take(rows), count, rng)]

    training_rows, test_rows = split_rows(
        assign_split_units(supervision, open_set), TEST_FRACTION, rng
    )
    if min(len(training_rows), len(test_rows)) < _MIN_SPLIT_ITEMS:
        raise InputError(f"{len(batch)} items are too few to split into training and test items")
    training_rows = limit_rows(training_rows, MAX_TRAINING_ITEMS)
    test_rows = limit_rows(test_rows, MAX_TEST_ITEMS)
    training_items = batch.read_rows(training_rows)
    test_items = batch.read_rows(test_rows)

    # An exact copy of a training item is not held out.
    is_unseen = ~np.isin(
        compute_fingerprints(test_items.arrays), compute_fingerprints(training_items.arrays)
    )
    if np.count_nonzero(is_unseen) * _MAX_TEST_ITEMS_PER_UNSEEN >= len(test_items):
        test_rows = test_rows[is_unseen]
        test_items = test_items.take(is_unseen)
    return _Split(training_items, supervision.take(training_rows), test_items, test_rows)


def _create_test_task(supervision: Supervision, test_rows: Rows, bin_count: int) -> RetrievalTask:
    """Return the task in which the items at `test_rows` query each other."""
    try:
        ground_truth = derive_ground_truth(supervision).take(test_rows)
        return RetrievalTask.from_labels(
            ground_truth, len(test_rows), bin_count, supervision.take(test_rows)
        )
    except InputError as error:
        raise InputError(f"the {len(test_rows)} held-out items are too few: {error}") from None


def _list_variants(methods: list[Method], feature_names: list[str]) -> list[_Variant]:
    """Return each of `methods` on all features, then the first on each of `feature_names`.

    A repeated method name is numbered from its second use.
    """
    variants = []
    for method_index, method in enumerate(methods):
        repeat_count = sum(earlier.name == method.name for earlier in methods[:method_index])
        name = f"{method.name} {repeat_count + 1}" if repeat_count else method.name
        variants.append(_Variant(name, method, None))
    if len(feature_names) > 1:
        variants += [variants[0]._replace(feature=name) for name in feature_names]
    return variants


def _create_row(
    method_name: str, feature: str | None, n_bits: int | None, metrics: dict[str, Any]
) -> dict[str, Any]:
    return {
        "method": method_name,
        "feature": feature,
        "bits": n_bits,
        **metrics,
        "train_seconds": None,
        "note": None,
    }


def _to_training_arguments(supervision: Supervision) -> dict[str, Any]:
    """Convert `supervision` to the `labels` or the `pairs` argument of training."""
    if isinstance(supervision, Labels):
        return {"labels": supervision.members}
    non_matches = np.insert(supervision.non_matches, 2, 0, axis=1)
    matches = np.insert(supervision.matches, 2, 1, axis=1)
    return {"pairs": np.vstack([non_matches, matches])}


def _to_batch(items: FeatureArrays, feature: str | None = None) -> Batch:
    """Convert all features of `items`, or only `feature`, to a batch with missing rows masked."""
    arrays = dict(items.arrays) if feature is None else {feature: items.arrays[feature]}
    for name in arrays.keys() & items.missing_masks.keys():
        mask = np.broadcast_to(items.missing_masks[name][:, None], arrays[name].shape)
        arrays[name] = np.ma.masked_array(arrays[name], mask)
    return check_features(arrays, allow_missing=True)


def _standardize_columns(values: Array, reference: Array) -> Array:
    """Scale `values` by the exact statistics of `reference`; a sample's views use noisy ones."""
    is_varying = reference.max(axis=0) > reference.min(axis=0)
    scale = reference.std(axis=0, dtype=np.float64) * np.sqrt(is_varying.sum())
    centered = values - reference.mean(axis=0, dtype=np.float64)
    return np.asarray(centered / np.where(is_varying & (scale > 0), scale, np.inf))


def _compute_angles(split: _Split, rng: np.random.Generator) -> Array:
    """Return the angles between the standardized test items: uint16 `(n, n)`, in `_ANGLE_STEPS`."""
    training_batch = _to_batch(split.training_items)
    sample = draw_sample(training_batch, None, len(training_batch), rng)[0]
    blocks = []
    for name, reference in sample.arrays.items():
        block = _standardize_columns(split.test_items.arrays[name], reference)
        block[split.test_items.missing_masks.get(name, [])] = 0
        blocks.append(block)
    unit_vectors = apply_transform(np.hstack(blocks), "unit").astype(np.float32)
    cosines = np.clip(unit_vectors @ unit_vectors.T, -1, 1)
    return np.asarray(np.rint(np.arccos(cosines) * (_ANGLE_STEPS / np.pi)), np.uint16)

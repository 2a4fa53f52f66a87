"""Fitting a model to images: to their labels, or without labels to edited copies of them."""

from dataclasses import dataclass, replace
from typing import Any, override

import numpy as np
from scipy import sparse

from fusedindex.batch import Batch, is_sparse, to_dense
from fusedindex.encoding.projection import Hashes
from fusedindex.encoding.quantization import DenseQuantizer
from fusedindex.hashing.sample import Sample
from fusedindex.images.application import is_trained_on_copies
from fusedindex.images.descriptors import DESCRIPTORS, compute_descriptor
from fusedindex.images.stored_items import THUMBNAIL_FEATURE
from fusedindex.images.thumbnails import PLANES_WIDTH, is_blank
from fusedindex.items.snapshot import Snapshot
from fusedindex.matching.labels import Pairs
from fusedindex.parallel import limit_blas_threads
from fusedindex.training.auto import Auto
from fusedindex.training.auto.binarizer import Binarizer
from fusedindex.training.auto.learner import TrainingSet
from fusedindex.training.auto.learners import Whitened
from fusedindex.training.auto.preprocessing import fit_preprocessing
from fusedindex.training.auto.recipes import Recipe
from fusedindex.training.methods import FitResult
from fusedindex.training.task import Task, TaskType, deduplicate_sample
from fusedindex.training.trainer import (
    NO_LABELLED_PAIRS,
    Trainer,
    TrainingJob,
    TrainingResult,
    fit_vectors,
)
from fusedindex.types import Array, Progress, Rows

_MAX_SOURCE_IMAGES = 400
_MAX_PAIRS_PER_LABEL = 2000  # of the user's matches, and of the non-matches
_COPIES_PER_IMAGE = 4
_MIN_GROUP_COUNT = 250  # synthetic images make up any shortfall
_MIN_SUSPECT_COSINE = 0.6  # from this on, two images may be copies that nobody has labelled
_SUSPECT_DESCRIPTORS = ("gradients", "rings")
_DRIFT_RANGE = (0.2, 0.9)  # as shares of the distance to the nearest other image
_BYTE_CENTRE = 128.0

# The configuration that replaces the search of `auto`.
_SCORER_QUERY_COUNT = 200
_WHITENING_SHRINKAGE = 0.1
_MIN_DIRECTION_COUNT = 32


class ImageTrainer(Trainer):
    @override
    def train_model(self, job: TrainingJob) -> TrainingResult:
        return _fit_images(job, NO_LABELLED_PAIRS if job.supervision is None else None)

    @override
    def retrain_model(
        self, job: TrainingJob, previous: Snapshot, labelled_pairs: Rows
    ) -> TrainingResult:
        """Labelled pairs supplement the edited copies, whereas class labels replace them."""
        uses_copies = is_trained_on_copies(previous) and job.labelled_rows is None
        return _fit_images(job, labelled_pairs if uses_copies else None)


def _fit_images(job: TrainingJob, labelled_pairs: Rows | None) -> TrainingResult:
    """Fit to edited copies and `(n, 3)` `labelled_pairs`, or if that is None to the supervision."""
    if THUMBNAIL_FEATURE not in job.batch.sources:
        return fit_vectors(job)
    vector_job = job if labelled_pairs is None else _create_copy_job(job, labelled_pairs)
    model = fit_vectors(_mask_thumbnails(vector_job)).model
    description = {**job.layout["described"], "copies": labelled_pairs is not None}
    return TrainingResult(model, {**job.layout, "described": description}, job.batch)


def _mask_thumbnails(job: TrainingJob) -> TrainingJob:
    """Return a job whose model stores the thumbnails exactly, and learns nothing from them."""
    batch, settings = job.batch, job.settings
    width = batch.widths[THUMBNAIL_FEATURE]
    byte_quantizer = DenseQuantizer(width, np.full(1, _BYTE_CENTRE), np.ones(1), 1)
    settings = replace(
        settings, quantizers={THUMBNAIL_FEATURE: byte_quantizer, **settings.quantizers}
    )
    zeros = np.broadcast_to(np.float32(0), (len(batch), width))
    sources = batch.sources | {THUMBNAIL_FEATURE: zeros}
    masked_batch = Batch(
        sources, batch.widths, batch.allow_missing, optional_features=batch.optional_features
    )
    return replace(job, settings=settings, batch=masked_batch)


def _create_copy_job(job: TrainingJob, labelled_pairs: Rows) -> TrainingJob:
    if job.progress:
        job.progress("editing", 0, 1)
    method = _FixedAuto() if isinstance(job.settings.method, Auto) else job.settings.method
    settings = replace(job.settings, method=method, open_set=True)
    batch, pairs = _augment_batch(job.batch, labelled_pairs, settings.seed)
    return TrainingJob(settings, batch, pairs, job.layout, job.progress)


@dataclass(frozen=True)
class _FixedAuto(Auto):
    """`auto` without its model selection, which takes most of its time: the task never varies."""

    def fit(
        self, sample: Sample, n_bits: int, rng: np.random.Generator, progress: Progress
    ) -> FitResult:
        progress("training", 0, 1)
        task = Task(
            deduplicate_sample(sample), TaskType.GROUPS, max_scorer_queries=_SCORER_QUERY_COUNT
        )
        preprocessing = fit_preprocessing(task.sample, rng)
        seed = int(rng.integers(1 << 62))
        binarizer = Binarizer("random", max(n_bits // 2, _MIN_DIRECTION_COUNT))
        configuration = Recipe(Whitened(_WHITENING_SHRINKAGE), binarizer, n_bits)

        def fit_hashes(subset: Sample) -> tuple[Hashes, ...]:
            return configuration.fit_parts(
                TrainingSet(deduplicate_sample(subset), preprocessing, seed)
            )

        chosen = {"learner": "whitened", "planes": "random", "taught_by": "edited copies"}
        return FitResult(fit_hashes(sample), {"chosen": chosen}, fit_hashes, task=task)


@limit_blas_threads()
def _augment_batch(batch: Batch, labelled_pairs: Rows, seed: int) -> tuple[Batch, Pairs]:
    """Return a sample of `batch` with edited copies, then the labelled images; and their pairs."""
    rng = np.random.default_rng(seed)
    pairs_by_label = (labelled_pairs[labelled_pairs[:, 2] == label] for label in (0, 1))
    labelled_pairs = np.vstack(
        [rng.permutation(pairs)[:_MAX_PAIRS_PER_LABEL] for pairs in pairs_by_label]
    )
    labelled_rows, labelled_positions = np.unique(labelled_pairs[:, :2], return_inverse=True)
    unlabelled_rows = np.setdiff1d(np.arange(len(batch)), labelled_rows)
    source_rows = np.sort(rng.permutation(unlabelled_rows)[:_MAX_SOURCE_IMAGES])

    augmented, groups = _create_copies(_read_thumbnails(batch, source_rows), rng)
    thumbnails = np.r_[augmented, _read_thumbnails(batch, labelled_rows)]
    sources: dict[str, Any] = {THUMBNAIL_FEATURE: thumbnails}
    sources |= {name: compute_descriptor(name, thumbnails) for name in DESCRIPTORS}
    rows = np.r_[source_rows, labelled_rows]
    for name in sorted(batch.sources.keys() - sources.keys()):
        # `take` validates the values.
        Batch({name: batch.sources[name]}, {name: batch.widths[name]}, True).read_rows(
            np.sort(rows)
        )
        values = _read_rows(batch.sources[name], rows)
        sources[name] = _simulate_feature(values, len(source_rows), groups, rng)

    group_starts, members = groups.searchsorted(groups), np.arange(len(groups))
    copy_pairs = np.c_[group_starts, members][group_starts < members]
    user_pairs = len(augmented) + labelled_positions.reshape(-1, 2)
    matches = np.r_[copy_pairs, user_pairs[labelled_pairs[:, 2] == 1]]
    non_matches = user_pairs[labelled_pairs[:, 2] == 0]
    return Batch(sources, batch.widths, False), Pairs(len(thumbnails), matches, non_matches)


def _create_copies(thumbnails: Array, rng: np.random.Generator) -> tuple[Array, Rows]:
    """Return the thumbnails of groups of an image and its edited copies, and each one's group.

    The groups ascend. A group's number is its image's row in `thumbnails`, or past the last row
    for a synthetic image.
    """
    from fusedindex.images.augmentation import create_edited_copies, generate_scene

    rows = _select_distinct_images(thumbnails)
    synthetic_images = [generate_scene(rng) for _ in range(_MIN_GROUP_COUNT - len(rows))]
    members = []
    for image in [*thumbnails[rows, :PLANES_WIDTH], *synthetic_images]:
        members += [image, *create_edited_copies(image, _COPIES_PER_IMAGE, rng)]
    groups = np.r_[rows, len(thumbnails) + np.arange(len(synthetic_images))]
    profile_width = thumbnails.shape[1] - PLANES_WIDTH
    return np.pad(members, ((0, 0), (0, profile_width))), groups.repeat(1 + _COPIES_PER_IMAGE)


def _select_distinct_images(thumbnails: Array) -> Rows:
    """Return the rows that are neither blank nor similar to an earlier row.

    A similar one may be a copy, which training would take for a non-match.
    """
    rows = np.flatnonzero(~is_blank(thumbnails))
    if len(rows) < 2:
        return rows
    vectors = np.hstack(
        [compute_descriptor(name, thumbnails[rows]) for name in _SUSPECT_DESCRIPTORS]
    )
    vectors -= vectors.mean(axis=0)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6
    max_earlier_cosines = np.tril(vectors @ vectors.T, -1).max(axis=1)
    return np.asarray(rows[max_earlier_cosines < _MIN_SUSPECT_COSINE])


def _read_thumbnails(batch: Batch, rows: Rows) -> Array:
    values = _read_rows(batch.sources[THUMBNAIL_FEATURE], rows)
    return np.asarray(np.rint(np.ma.filled(values, 0)).clip(0, 255), np.uint8)


def _read_rows(source: Any, rows: Rows) -> Any:
    """Return `rows` of `source`, which supports only slices, as a sparse or a masked array."""
    slices = [source[row : row + 1] for row in rows.tolist()] or [source[:0]]
    if is_sparse(slices[0]):
        return sparse.vstack(slices, format="csr")
    return np.ma.masked_array(
        np.vstack([np.ma.getdata(values) for values in slices]),
        np.vstack([np.ma.getmaskarray(values) for values in slices]),
    )


def _simulate_feature(
    values: Any, source_count: int, groups: Rows, rng: np.random.Generator
) -> Any:
    """Return a user's feature for the members of `groups`, which the user's model never saw.

    A copy is assumed to drift from its image, in a random direction, by part of the distance to
    the nearest other image.

    values: those of the `source_count` images that `groups` numbers, and then further rows, which
        are appended to the result unchanged.
    """
    row_count, member_count = values.shape[0], len(groups)
    if not is_sparse(values):
        values = np.where(values.mask, values.mean(axis=0).filled(0), values.data).astype(float)
    is_copy = np.diff(groups, prepend=-1) == 0
    relative_distance = _estimate_relative_neighbor_distance(values[:_MAX_SOURCE_IMAGES])
    drifts = relative_distance * rng.uniform(*_DRIFT_RANGE, member_count) * is_copy

    # A member is its base row, plus its drift times the difference of two random rows.
    base_rows = np.where(groups < source_count, groups, groups % row_count)
    columns = np.r_[base_rows, rng.integers(row_count, size=2 * member_count)]
    coefficients = np.r_[np.ones(member_count), drifts, -drifts]
    members = np.tile(np.arange(member_count), 3)
    mixing = sparse.csr_array((coefficients, (members, columns)), (member_count, row_count))
    unchanged = sparse.eye_array(row_count, format="csr")[source_count:]
    return sparse.vstack([mixing, unchanged]) @ values


def _estimate_relative_neighbor_distance(values: Any) -> Any:
    """Return the median distance between nearest distinct rows, over the typical distance."""
    products = to_dense(values @ values.T)
    squared_distances = np.diag(products)[:, None] + np.diag(products) - 2 * products
    largest = squared_distances.max()
    squared_distances = np.where(squared_distances > 1e-6 * largest, squared_distances, largest)
    return np.sqrt(np.median(squared_distances.min(axis=1)) / (squared_distances.mean() + 1e-30))

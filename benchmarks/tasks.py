"""Retrieval tasks on the real data sets: the training items, the queries and the searched items."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fusedindex.metrics import DistanceHistogram, match_labels, pack_labels
from real_data import DataSet, load_dataset

MAX_EVALUATED_ITEMS = 2000
QUERY_COUNT = 1000
TRAINING_CLASS_FRACTION = 0.6
MAX_DISTANCE = 4096  # cosine distances are rounded to the integers up to this


@dataclass(frozen=True)
class Task:
    """By default half of the items are trained on, and the others query each other.

    training_count: if set, so many are trained on, and `QUERY_COUNT` unseen items query the rest.
    pair_count: if set, so many pairs, half of them matches, replace the labels.
    has_new_classes: whether training sees some classes only, and the others are evaluated.
    declares_open_set: whether `train` then receives `open_set=True`.
    """

    dataset_name: str
    training_count: int | None = None
    pair_count: int | None = None
    has_new_classes: bool = False
    declares_open_set: bool = True


TASKS = {
    "mfeat": Task("mfeat"),
    "mfeat, 150 pairs": Task("mfeat", pair_count=150),
    "mfeat, 2,000 pairs": Task("mfeat", pair_count=2000),
    "mfeat, new classes": Task("mfeat", has_new_classes=True),
    "CIFAR-10, 3,000 labels": Task("cifar10", training_count=3000),
    "CIFAR-10, 59,000 labels": Task("cifar10", training_count=59_000),
    "Banking77": Task("banking77"),
    "Banking77, new classes": Task("banking77", has_new_classes=True),
    "Banking77, new classes unannounced": Task(
        "banking77", has_new_classes=True, declares_open_set=False
    ),
    "100 Leaves": Task("leaves100"),
    "100 Leaves, new classes": Task("leaves100", has_new_classes=True),
    "Abt-Buy, new products": Task("abt_buy", has_new_classes=True),
    "NLU++": Task("nlupp"),
}


@dataclass(frozen=True)
class Split:
    """The rows of `data` in each role, and the keyword arguments of `train`."""

    data: DataSet
    training_rows: np.ndarray
    query_rows: np.ndarray
    item_rows: np.ndarray
    train_options: dict

    @property
    def training_features(self):
        return self.data.take_features(self.training_rows)

    @property
    def query_features(self):
        return self.data.take_features(self.query_rows)

    @property
    def item_features(self):
        return self.data.take_features(self.item_rows)

    def score_embedding(self, embed):
        """Return the mean average precision of ranking by the cosine of `embed(features)`."""
        query_vectors = normalize_rows(embed(self.query_features))
        item_vectors = normalize_rows(embed(self.item_features))
        cosine_distances = 1 - query_vectors @ item_vectors.T
        return self.score_distances(np.rint(cosine_distances * (MAX_DISTANCE / 2)))

    def score_distances(self, distances):
        """Return the mean average precision of (n_queries, n_items) integer `distances`."""
        query_labels = pack_labels(self.data.labels[self.query_rows])
        item_labels = pack_labels(self.data.labels[self.item_rows])
        is_self = self.query_rows[:, None] == self.item_rows
        is_match = match_labels(query_labels, item_labels) & ~is_self

        # A query's own item goes into an extra bin, which is then dropped.
        distances = np.where(is_self, MAX_DISTANCE + 1, distances).astype(np.int32)
        histogram = DistanceHistogram.from_distances(distances, is_match, MAX_DISTANCE + 2)
        histogram = DistanceHistogram(histogram.matching[:, :-1], histogram.non_matching[:, :-1])
        return histogram.compute_mean_average_precision()


def split_task(directory: Path, task: Task, seed: int) -> Split:
    """Load the data set of `task` from `directory`, and split it at random by `seed`."""
    data = load_dataset(directory, task.dataset_name)
    rng = np.random.default_rng(seed)
    rows = rng.permutation(len(data.labels))
    if task.has_new_classes:
        classes = np.unique(data.labels)
        class_count = int(TRAINING_CLASS_FRACTION * len(classes))
        training_classes = rng.choice(classes, class_count, replace=False)
        is_training = np.isin(data.labels[rows], training_classes)
    else:
        is_training = np.arange(len(rows)) < (task.training_count or len(rows) // 2)
    training_rows = rows[is_training]

    if task.training_count:
        item_rows, query_rows = np.split(rows, [-QUERY_COUNT])
    else:
        item_rows = query_rows = rows[~is_training][:MAX_EVALUATED_ITEMS]
    train_options = _build_train_options(data, task, training_rows, rng)
    return Split(data, training_rows, query_rows, item_rows, train_options)


def _build_train_options(data, task, training_rows, rng):
    """Return the supervision of `training_rows`, as keyword arguments of `train`."""
    if data.pairs is not None:
        is_training_pair = np.isin(data.pairs[:, :2], training_rows).all(axis=1)
        return {"pairs": data.pairs[is_training_pair], "ids": training_rows}
    labels = data.labels[training_rows]
    if task.pair_count:
        return {"pairs": _sample_balanced_pairs(labels, task.pair_count, rng)}
    is_open_set = task.has_new_classes and task.declares_open_set
    return {"labels": labels, "open_set": True if is_open_set else None}


def _sample_balanced_pairs(labels, pair_count, rng):
    """Return `pair_count` rows of (a, b, match), of which half are matches."""
    left, right = np.triu_indices(len(labels), 1)
    is_match = labels[left] == labels[right]
    pairs = np.column_stack([left, right, is_match])
    non_matches = rng.choice(pairs[~is_match], pair_count // 2, replace=False)
    matches = rng.choice(pairs[is_match], pair_count // 2, replace=False)
    return np.vstack([non_matches, matches])


def normalize_rows(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def unpack_signs(codes):
    """Return the bits of `codes` as float32 -1 and 1."""
    return np.unpackbits(codes, axis=1) * np.float32(2) - 1

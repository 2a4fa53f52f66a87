"""The default method on known classes: beside a kernel SVM, from pairs, and with one feature.

    python benchmarks/classes.py DATA_DIRECTORY COMPARISON [--data NAME ...] [--rounds N]

COMPARISON is svm, kept, pairs or features. Scores are mean average precision at 256 bits, and
times are CPU time.
"""

import argparse
import time
import warnings
from functools import partial
from itertools import product

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.model_selection import cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from fusedindex import FusedIndex
from tasks import MAX_DISTANCE, Task, split_task, unpack_signs
from timing import describe_machine, print_header, print_row

BIT_COUNT = 256
DEVELOPMENT_SETS = ("mfeat", "leaves100", "ccv", "proteinfold", "reuters")
TEST_SETS = ("outdoor", "nuswide", "wikipedia", "3sources", "dermatology")
PAIR_COUNTS = (100, 1000, 10_000)
MAX_QUERIED_FEATURES = 3

# The grid search of the SVM, which also tries the columns with and without standardization.
KERNEL_GAMMAS = (0.1, 0.4, 1.5)
PENALTIES = (1, 10)
FOLD_COUNT = 3


def build_index(split, seed, names=None, keep_features=False, open_set=None):
    """Return an index of the items of `split`, that is trained on the features in `names`."""

    def select_features(features):
        return {name: features[name] for name in names or features}

    index = FusedIndex(BIT_COUNT, seed=seed, keep_features=keep_features)
    options = split.train_options | {"open_set": open_set}
    index.train(select_features(split.training_features), **options)
    index.add(select_features(split.item_features))
    return index


def score_codes(index, split, names=None):
    """Return the score of Hamming distances, for queries that have the features in `names`."""
    queries = {name: split.query_features[name] for name in names or split.query_features}
    query_signs = unpack_signs(index.encode(queries, allow_missing=True))
    return split.score_distances((BIT_COUNT - query_signs @ unpack_signs(index.codes()).T) / 2)


def score_rescored(index, split):
    hits = index.search(split.query_features, len(split.item_rows), rescore=True)
    return split.score_distances(np.argsort(hits.ids, axis=1))


def compute_distances(split, with_std):
    """Return the squared distances of the training items, then the queries, to the former."""
    total = 0
    for name, array in split.training_features.items():
        scaler = StandardScaler(with_std=with_std).fit(array)
        columns = scaler.transform(np.vstack([array, split.query_features[name]]))
        variance = columns[: len(array)].var(axis=0).sum()
        total += euclidean_distances(columns, columns[: len(array)], squared=True) / variance
    return total / len(split.training_features)


def score_svm(split):
    """Return the score of the dot product of a tuned SVM's probabilities, and its seconds."""
    start = time.process_time()
    labels = split.train_options["labels"]
    distances = [compute_distances(split, with_std) for with_std in (True, False)]

    def cross_validate(parameters):
        matrix, gamma, penalty = parameters
        kernel = np.exp(-gamma * matrix[: len(labels)])
        classifier = SVC(C=penalty, kernel="precomputed")
        return cross_val_score(classifier, kernel, labels, cv=FOLD_COUNT).mean()

    with warnings.catch_warnings(action="ignore"):  # about small classes
        grid = product(distances, KERNEL_GAMMAS, PENALTIES)
        matrix, gamma, penalty = max(grid, key=cross_validate)
        training_kernel, query_kernel = np.split(np.exp(-gamma * matrix), [len(labels)])
        classifier = CalibratedClassifierCV(
            OneVsRestClassifier(SVC(C=penalty, kernel="precomputed")),
            method="temperature",
            cv=min(FOLD_COUNT, np.unique(labels, return_counts=True)[1].min()),
            ensemble=False,
        ).fit(training_kernel, labels)
    seconds = time.process_time() - start
    probabilities = classifier.predict_proba(query_kernel)
    distances = np.rint(MAX_DISTANCE * (1 - probabilities @ probabilities.T))
    return split.score_distances(distances), seconds


def compare_svm(split_data, seed):
    split = split_data()
    start = time.process_time()
    index = build_index(split, seed)
    seconds = time.process_time() - start
    svm_score, svm_seconds = score_svm(split)
    return {
        "Codes": score_codes(index, split),
        "Rescored": score_rescored(index, split),
        "SVM": svm_score,
        "Seconds": seconds,
        "SVM's seconds": svm_seconds,
    }


def compare_kept_features(split_data, seed):
    split = split_data()
    return {
        title: score_rescored(build_index(split, seed, None, True, open_set), split)
        for title, open_set in {"Kept features": None, "With `open_set=False`": False}.items()
    }


def compare_pair_counts(split_data, seed):
    splits = {f"{count:,} pairs": split_data(pair_count=count) for count in PAIR_COUNTS}
    return {title: score_codes(build_index(split, seed), split) for title, split in splits.items()}


def compare_single_features(split_data, seed):
    """Return the mean scores of queries with one feature, and the largest loss of any feature."""
    split = split_data()
    index = build_index(split, seed)
    scores = np.array(
        [
            [score_codes(each, split, [name]) for each in (index, build_index(split, seed, [name]))]
            for name in list(split.data.features)[:MAX_QUERIED_FEATURES]
        ]
    )
    return {
        "In the fused index": scores[:, 0].mean(),
        "In its own index": scores[:, 1].mean(),
        "Least difference": (scores[:, 0] - scores[:, 1]).min(),
    }


COMPARISONS = {
    "svm": compare_svm,
    "kept": compare_kept_features,
    "pairs": compare_pair_counts,
    "features": compare_single_features,
}


def split_dataset(directory, name, seed, pair_count=None):
    return split_task(directory, Task(name, pair_count=pair_count), seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("comparison", choices=COMPARISONS)
    parser.add_argument("--data", nargs="+", default=DEVELOPMENT_SETS + TEST_SETS)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()

    print(describe_machine())
    compare_methods = COMPARISONS[options.comparison]
    for position, name in enumerate(options.data):
        rounds = [
            compare_methods(partial(split_dataset, options.directory, name, seed), seed)
            for seed in range(options.rounds)
        ]
        if position == 0:
            print_header("Data", *rounds[0])
        means = np.mean([list(cells.values()) for cells in rounds], axis=0)
        print_row(name, *(f"{mean:.3f}" for mean in means))


if __name__ == "__main__":
    main()

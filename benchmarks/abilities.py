"""The default method's code collisions, queries with missing features, and duplicate detection.

python benchmarks/abilities.py DATA_DIRECTORY
"""

import argparse
from collections import defaultdict
from dataclasses import replace

import numpy as np
from sklearn.metrics import precision_recall_curve

from fusedindex import FusedIndex
from quality import fit_standardizer
from real_data import concatenate_features
from tasks import TASKS, normalize_rows, split_task, unpack_signs
from timing import print_header, print_row

ROUND_COUNT = 3
SHORT_BIT_COUNT = 64
LONG_BIT_COUNT = 256
MAX_ITEMS_PER_CODE = 10


def train_index(directory, task_name, n_bits, seed=0):
    """Return an index that is trained for the task `task_name`, and the task's split."""
    split = split_task(directory, TASKS[task_name], seed)
    index = FusedIndex(n_bits, seed=seed).train(split.training_features, **split.train_options)
    return index, split


def report_code_collisions(directory):
    print_header(
        f"{LONG_BIT_COUNT} bits", "Distinct items", "Sharing a code with fewer than ten others"
    )
    for task_name in ("mfeat", "CIFAR-10, 3,000 labels"):
        index, split = train_index(directory, task_name, LONG_BIT_COUNT)
        vectors = concatenate_features(split.data.features)
        _, distinct_rows = np.unique(vectors, axis=0, return_index=True)
        codes = index.encode(split.data.take_features(distinct_rows))
        _, items_per_code = np.unique(codes, axis=0, return_counts=True)
        separated_count = items_per_code[items_per_code <= MAX_ITEMS_PER_CODE].sum()
        print_row(task_name, f"{len(codes):,}", f"{separated_count / len(codes):.2%}")


def report_missing_features(directory):
    """Print the score of queries with all the features, and with each feature alone."""
    scores = defaultdict(list)
    for seed in range(ROUND_COUNT):
        index, split = train_index(directory, "mfeat", SHORT_BIT_COUNT, seed)
        split = replace(split, item_rows=split.training_rows)
        item_signs = unpack_signs(index.encode(split.item_features))
        queries = split.query_features
        single_features = {name: {name: array} for name, array in queries.items()}
        for title, features in {"all": queries, **single_features}.items():
            query_signs = unpack_signs(index.encode(features, allow_missing=True))
            distances = (SHORT_BIT_COUNT - query_signs @ item_signs.T) / 2
            scores[title].append(split.score_distances(distances))
    print_header("The query's features", *scores)
    cells = [f"{np.mean(round_scores):.3f}" for round_scores in scores.values()]
    print_row(f"mfeat, {SHORT_BIT_COUNT} bits", *cells)


def score_search(index, split, rescore):
    """Return the mean average precision of the items of `index` as queries of each other."""
    hits = index.search(split.item_features, len(index), rescore=rescore)
    ranks = np.argsort(hits.ids, axis=1)
    return split.score_distances(ranks)


def score_float_cosine(split):
    """Return the precision and recall of a cosine threshold, at its best F1 on the items."""
    labels = split.data.labels[split.item_rows]
    standardize_features = fit_standardizer(split.training_features)
    vectors = normalize_rows(standardize_features(split.item_features))
    left, right = np.triu_indices(len(labels), 1)
    cosines = (vectors @ vectors.T)[left, right]
    precision, recall, _ = precision_recall_curve(labels[left] == labels[right], cosines)
    best = np.argmax(precision * recall / (precision + recall + 1e-12))
    return precision[best], recall[best]


def score_products(directory, n_bits, seed):
    """Return the two scores of each column of the table of `report_products`."""
    index, split = train_index(directory, "Abt-Buy, new products", n_bits, seed)
    index.add(split.item_features)
    labels = split.data.labels[split.item_rows]
    match_count = np.triu(labels[:, None] == labels, 1).sum()
    pairs = index.duplicate_pairs()
    true_positive_count = np.count_nonzero(labels[pairs.a] == labels[pairs.b])
    return [
        (score_search(index, split, rescore=False), score_search(index, split, rescore=True)),
        (true_positive_count / len(pairs), true_positive_count / match_count),
        (pairs.precision, pairs.recall),
        score_float_cosine(split),
    ]


def report_products(directory):
    print_header(
        "Abt-Buy, bits", "Plain / rescored", "`duplicates`", "Its estimate", "Float cosine"
    )
    for n_bits in (SHORT_BIT_COUNT, LONG_BIT_COUNT):
        scores = [score_products(directory, n_bits, seed) for seed in range(ROUND_COUNT)]
        means = np.nanmean(np.array(scores, float), axis=0)  # a withheld estimate is NaN
        print_row(n_bits, *(f"{first:.3f} / {second:.3f}" for first, second in means))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    directory = parser.parse_args().directory
    report_code_collisions(directory)
    report_missing_features(directory)
    report_products(directory)


if __name__ == "__main__":
    main()

"""An index that keeps its features: its hits and its costs.

python benchmarks/kept.py quality DATA_DIRECTORY
python benchmarks/kept.py costs
"""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil

from fusedindex import FusedIndex
from real_data import load_dataset
from tasks import TASKS, normalize_rows, split_task
from timing import (
    call_for_each,
    describe_machine,
    format_duration,
    get_private_bytes,
    measure_medians,
    measure_seconds,
    print_header,
    print_row,
    use_kernels,
)

HIT_COUNT = 10
QUERY_COUNT = 1000
SINGLE_QUERY_COUNT = 100

# Quality.
ROUND_COUNT = 3
CALIBRATION_BIN_COUNT = 10
AVERAGE_PRECISION_DEPTH = 100
BANKING_CLASS_COUNT = 77
KNOWN_CLASS_COUNT = 54

# Costs, on random vectors in a subspace.
COST_ITEM_COUNT = 1_000_000
COST_COLUMN_COUNT = 384
SUBSPACE_DIMENSION = 48


# Quality


def compute_calibration_error(probabilities, is_relevant):
    """Return the expected calibration error of `probabilities`, in bins of equal width."""
    bins = np.minimum(CALIBRATION_BIN_COUNT * probabilities, CALIBRATION_BIN_COUNT - 1).astype(int)
    bin_errors = np.bincount(bins.ravel(), (probabilities - is_relevant).ravel())
    return np.abs(bin_errors).sum() / is_relevant.size


def compute_mean_average_precision(is_relevant, match_counts):
    """`is_relevant` is (n_queries, n_hits), and `match_counts` has each query's true matches."""
    ranks = np.arange(1, is_relevant.shape[1] + 1)
    precisions = is_relevant.cumsum(axis=1) / ranks
    precision_sums = (precisions * is_relevant).sum(axis=1)
    has_matches = match_counts > 0
    return (precision_sums[has_matches] / match_counts[has_matches]).mean()


def format_estimate(estimate):
    return "withheld" if estimate is None else f"{estimate:.2f}"


def score_new_products(directory, seed):
    """Return the cells of the row for `seed` in the table of `report_new_products`."""
    split = split_task(directory, TASKS["Abt-Buy, new products"], seed)
    index = FusedIndex(seed=seed, keep_features=True)
    index.train(split.training_features, **split.train_options)
    index.add(split.item_features)
    labels = split.data.labels[split.item_rows]
    match_counts = np.bincount(labels)[labels] - 1

    code_hits = index.neighbors(index.ids(), AVERAGE_PRECISION_DEPTH, rescore=False)
    scored_hits = index.neighbors(index.ids(), AVERAGE_PRECISION_DEPTH, rescore=True)
    code_relevance = labels[code_hits.ids] == labels[:, None]
    scored_relevance = labels[scored_hits.ids] == labels[:, None]
    calibration_error = compute_calibration_error(
        scored_hits.probabilities[:, :HIT_COUNT], scored_relevance[:, :HIT_COUNT]
    )

    pairs = index.duplicate_pairs()
    is_match = labels[pairs.a] == labels[pairs.b]
    true_pair_count = match_counts.sum() / 2
    return [
        f"{compute_mean_average_precision(code_relevance, match_counts):.3f}",
        f"{compute_mean_average_precision(scored_relevance, match_counts):.3f}",
        f"{calibration_error:.3f}",
        f"{is_match.mean():.2f} / {is_match.sum() / true_pair_count:.2f}",
        f"{format_estimate(pairs.precision)} / {format_estimate(pairs.recall)}",
    ]


def report_new_products(directory):
    print_header(
        "Abt-Buy, seed", "Codes", "Scored", "Calibration error", "`duplicates`", "Its estimate"
    )
    for seed in range(ROUND_COUNT):
        print_row(seed, *score_new_products(directory, seed))


def report_new_classes(directory):
    """Print the precision at `HIT_COUNT` for classes that training saw, and for the others."""
    data = load_dataset(directory, "banking77")
    rng = np.random.default_rng(0)
    query_rows, item_rows = np.split(rng.permutation(len(data.labels)), [2 * QUERY_COUNT])
    query_labels = data.labels[query_rows]
    item_labels = data.labels[item_rows]
    known_classes = rng.permutation(BANKING_CLASS_COUNT)[:KNOWN_CLASS_COUNT]
    is_known_query = np.isin(query_labels, known_classes)
    is_known_item = np.isin(item_labels, known_classes)

    def print_precision(title, hit_ids, probabilities=None):
        is_relevant = item_labels[hit_ids] == query_labels[:, None]
        known_precision = is_relevant[is_known_query].mean()
        new_precision = is_relevant[~is_known_query].mean()
        calibration_cell = ""
        if probabilities is not None:
            calibration_cell = f"{compute_calibration_error(probabilities, is_relevant):.3f}"
        print_row(title, f"{known_precision:.3f}", f"{new_precision:.3f}", calibration_cell)

    def report_index(title, index):
        hits = index.search(data.take_features(query_rows), HIT_COUNT)
        print_precision(title, hits.ids, hits.probabilities)

    def build_index(training_rows, keep_features):
        index = FusedIndex(keep_features=keep_features)
        index.train(data.take_features(training_rows), labels=data.labels[training_rows])
        index.add(data.take_features(item_rows))
        return index

    print_header("Banking77", "Known classes", "Unannounced", "Calibration error")
    cosines = sum(
        normalize_rows(array[query_rows]) @ normalize_rows(array[item_rows]).T
        for array in data.features.values()
    )
    print_precision("Mean cosine of the floats", np.argsort(-cosines, axis=1)[:, :HIT_COUNT])
    report_index("Codes alone", build_index(item_rows[is_known_item], keep_features=False))

    index = build_index(item_rows[is_known_item], keep_features=True)
    report_index("With kept features", index)
    new_ids = np.flatnonzero(~is_known_item)
    index.retrain(labels=item_labels[new_ids], ids=new_ids)
    report_index("After `retrain` with the new labels", index)
    report_index("A fresh build with all labels", build_index(item_rows, keep_features=True))


# Costs


def build_and_save(path, items, keep_features):
    with FusedIndex(keep_features=keep_features).train(items) as index:
        index.add(items)
        index.save(path)


def retrain_and_save(path):
    with FusedIndex.edit(path) as index:
        index.retrain()


def measure_memory_growth(path, queries):
    """Return the bytes of private memory that searching for each of `queries` adds."""
    index = FusedIndex.load(path)
    use_kernels()
    # The Hamming scan needs its memory with or without kept features.
    index.search(queries[:SINGLE_QUERY_COUNT], rescore=False)
    process = psutil.Process()
    initial_bytes = get_private_bytes(process)
    call_for_each(index.search, queries)
    return get_private_bytes(process) - initial_bytes


def print_cost(title, kept_cost, baseline_cost, format_cost):
    ratio = kept_cost / baseline_cost
    print_row(title, format_cost(kept_cost), format_cost(baseline_cost), f"{ratio:.2f}")


def report_costs():
    rng = np.random.default_rng(0)
    basis = rng.standard_normal((SUBSPACE_DIMENSION, COST_COLUMN_COUNT), np.float32)
    items = rng.standard_normal((COST_ITEM_COUNT, SUBSPACE_DIMENSION), np.float32) @ basis
    with tempfile.TemporaryDirectory() as directory:
        kept_path = Path(directory, "kept")
        plain_path = Path(directory, "plain")
        build_and_save(plain_path, items, keep_features=False)
        build_seconds = measure_seconds(partial(build_and_save, kept_path, items, True))
        retrain_seconds = measure_seconds(partial(retrain_and_save, kept_path))
        load_seconds = measure_medians(
            partial(FusedIndex.load, kept_path), partial(FusedIndex.load, plain_path), rounds=15
        )
        bytes_per_item = [
            FusedIndex.load(path).info()["bytes"] / len(items) for path in (kept_path, plain_path)
        ]
        queries = items[:QUERY_COUNT] + 0.1
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            growth_bytes = pool.submit(measure_memory_growth, kept_path, queries).result()

    title = f"{COST_ITEM_COUNT:,} items of {COST_COLUMN_COUNT} columns"
    print_header(title, "With kept features", "Against", "Ratio")
    print_cost("Bytes an item, against none kept", *bytes_per_item, "{:.0f}".format)
    print_cost("Opening, against none kept", *load_seconds, format_duration)
    print_cost(
        "`retrain` and save, against a fresh build", retrain_seconds, build_seconds, format_duration
    )
    growth_cell = f"{growth_bytes / 1e6:.0f} MB"
    print_row(f"Private memory that {QUERY_COUNT:,} searches add", growth_cell, "", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", choices=["quality", "costs"])
    parser.add_argument("directory", nargs="?")
    options = parser.parse_args()
    use_kernels()
    print(describe_machine())
    if options.report == "quality":
        report_new_products(options.directory)
        report_new_classes(options.directory)
    else:
        report_costs()


if __name__ == "__main__":
    main()

"""Every operation in Python but the scan, small and large, each beside its fastest peer.

python benchmarks/operations.py DATA_DIRECTORY
"""

import argparse
import itertools
import tempfile
from copy import copy
from functools import partial
from pathlib import Path

import faiss
import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score

from fusedindex import FusedIndex
from fusedindex.parallel import get_cpu_count
from real_data import concatenate_features, load_dataset
from storage import read_flat_index, write_flat_index
from synthetic import generate_codes
from tasks import unpack_signs
from timing import (
    call_for_each,
    describe_machine,
    format_duration,
    format_query_time,
    measure_medians,
    print_header,
    print_row,
    use_kernels,
)

BIT_COUNT = 256
HIT_COUNT = 10
TRAINING_COUNT = 3000
QUERY_COUNT = 256
BATCH_REPETITIONS = 10
COMMIT_ITEM_COUNT = 10

# The sizes at which each operation is measured.
SEARCH_ITEM_COUNTS = (1000, 10_000, 59_000)
EVALUATION_ITEM_COUNT = 4000
CODE_COUNTS = (1000, 10_000_000)


def train_index(data, method):
    rows = slice(TRAINING_COUNT)
    return FusedIndex(BIT_COUNT, method).train(data.take_features(rows), labels=data.labels[rows])


def time_feature_search(index, peer, queries):
    """Return the cells for one query at a time and for a batch, beside the `IndexLSH` `peer`."""
    peer_search = partial(peer.search, k=HIT_COUNT)
    peer_queries = concatenate_features(queries)
    single_queries = [
        {name: array[[row]] for name, array in queries.items()} for row in range(QUERY_COUNT)
    ]

    faiss.omp_set_num_threads(1)  # the fastest for one query
    single_seconds = measure_medians(
        partial(call_for_each, index.search, single_queries),
        partial(call_for_each, peer_search, peer_queries[:, None]),
        rounds=15,
    )
    faiss.omp_set_num_threads(get_cpu_count())
    batch_seconds = measure_medians(
        partial(call_for_each, index.search, [queries] * BATCH_REPETITIONS),
        partial(call_for_each, peer_search, [peer_queries] * BATCH_REPETITIONS),
    )
    return [
        format_query_time(*single_seconds, QUERY_COUNT),
        format_query_time(*batch_seconds, QUERY_COUNT * BATCH_REPETITIONS),
    ]


def report_feature_search(data):
    """The encoders of `fusion` and `itq` are linear, as FAISS's is. That of `auto` is a network."""
    print_header("Search by features", "Items", "One query", f"{QUERY_COUNT}, a query")
    queries = data.take_features(slice(-QUERY_COUNT, None))
    for method in ("fusion", "itq", "auto"):
        empty_index = train_index(data, method)
        for item_count in SEARCH_ITEM_COUNTS:
            items = data.take_features(slice(item_count))
            index = copy(empty_index)
            index.add(items)
            vectors = concatenate_features(items)
            peer = faiss.IndexLSH(vectors.shape[1], BIT_COUNT)
            peer.add(vectors)
            print_row(f"`{method}`", f"{item_count:,}", *time_feature_search(index, peer, queries))


def report_operation(operation, item_count, our_call, peer_name, peer_call, rounds=5):
    our_seconds, peer_seconds = measure_medians(our_call, peer_call, rounds=rounds)
    print_row(
        operation,
        f"{item_count:,} x {BIT_COUNT} bits",
        format_duration(our_seconds),
        peer_name,
        format_duration(peer_seconds),
        f"{peer_seconds / our_seconds:.1f}x",
    )


def evaluate_with_sklearn(index, features, labels):
    """Return the ROC area and the average precision over all pairs of the items."""
    signs = unpack_signs(index.encode(features))
    pairs = np.triu_indices(len(labels), 1)
    similarities = (signs @ signs.T)[pairs]
    is_match = (labels[:, None] == labels)[pairs]
    return roc_auc_score(is_match, similarities), average_precision_score(is_match, similarities)


def report_evaluation(data):
    index = train_index(data, "fusion")
    rows = slice(-EVALUATION_ITEM_COUNT, None)
    features = data.take_features(rows)
    labels = data.labels[rows]
    our_call = partial(index.evaluate, features, labels=labels)
    peer_call = partial(evaluate_with_sklearn, index, features, labels)
    report_operation("evaluate", len(labels), our_call, "scikit-learn", peer_call, rounds=1)


def report_code_operations(scratch_directory, code_count):
    codes = generate_codes(code_count, BIT_COUNT)
    index = FusedIndex.from_codes(codes)
    unsaved_index = copy(index)
    index_directory = scratch_directory / f"{code_count}"
    index.save(index_directory)
    flat_index = index.to_faiss()
    flat_path = scratch_directory / "flat"
    new_paths = (scratch_directory / f"{code_count}-{number}" for number in itertools.count())

    def add_to_flat_index():
        faiss.IndexBinaryFlat(BIT_COUNT).add(codes)

    def save_new_index():
        copy(unsaved_index).save(next(new_paths))

    def write_new_flat_index():
        write_flat_index(flat_index, next(new_paths))

    def commit_items():
        index.add_codes(codes[:COMMIT_ITEM_COUNT])
        index.save()

    add_codes = partial(FusedIndex.from_codes, codes)
    overwrite_flat_index = partial(write_flat_index, flat_index, flat_path)
    load_index = partial(FusedIndex.load, index_directory)
    load_flat_index = partial(read_flat_index, flat_path)
    for operation, our_call, peer_name, peer_call in [
        ("add codes", add_codes, "IndexBinaryFlat", add_to_flat_index),
        ("first save", save_new_index, "write, fsync", write_new_flat_index),
        (f"commit {COMMIT_ITEM_COUNT} items", commit_items, "write, fsync", overwrite_flat_index),
        ("open", load_index, "read, checksum", load_flat_index),
    ]:
        report_operation(operation, code_count, our_call, peer_name, peer_call)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    data = load_dataset(parser.parse_args().directory, "cifar10")
    use_kernels()
    print(describe_machine())
    report_feature_search(data)
    print_header("Operation", "Size", "fusedindex", "Peer", "Peer's time", "Ratio")
    report_evaluation(data)
    with tempfile.TemporaryDirectory() as scratch_path:
        for code_count in CODE_COUNTS:
            report_code_operations(Path(scratch_path), code_count)


if __name__ == "__main__":
    main()

"""Encoding speed beside FAISS's IndexLSH on the concatenated features.

python benchmarks/encode.py DATA_DIRECTORY
"""

import argparse
from functools import partial

import faiss

from fusedindex import FusedIndex
from real_data import concatenate_features, load_dataset
from timing import (
    call_for_each,
    describe_machine,
    format_duration,
    measure_medians,
    print_header,
    print_row,
    use_kernels,
)

BIT_COUNT = 256
TRAINING_COUNT = 3000
SINGLE_ITEM_COUNT = 500


def format_comparison(our_seconds, peer_seconds, call_count=1):
    """Return the cells for our time per call, the peer's, and their ratio."""
    return [
        format_duration(our_seconds / call_count),
        format_duration(peer_seconds / call_count),
        f"{peer_seconds / our_seconds:.2f}x",
    ]


def report_method(data, method):
    training_rows = slice(TRAINING_COUNT)
    index = FusedIndex(BIT_COUNT, method)
    index.train(data.take_features(training_rows), labels=data.labels[training_rows])
    vectors = concatenate_features(data.features)
    peer = faiss.IndexLSH(vectors.shape[1], BIT_COUNT)

    batch_seconds = measure_medians(
        partial(index.encode, data.features), partial(peer.sa_encode, vectors)
    )
    single_rows = [slice(row, row + 1) for row in range(SINGLE_ITEM_COUNT)]
    single_seconds = measure_medians(
        partial(call_for_each, index.encode, [data.take_features(row) for row in single_rows]),
        partial(call_for_each, peer.sa_encode, [vectors[row] for row in single_rows]),
    )
    print_row(
        method,
        BIT_COUNT,
        *format_comparison(*batch_seconds),
        *format_comparison(*single_seconds, SINGLE_ITEM_COUNT),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    data = load_dataset(parser.parse_args().directory, "cifar10")
    use_kernels()
    print(describe_machine())
    batch_title = f"{len(data.labels):,} items"
    print_header(
        "Method", "Bits", batch_title, "IndexLSH", "Ratio", "One item", "IndexLSH", "Ratio"
    )
    for method in ("fusion", "itq", "auto"):
        report_method(data, method)


if __name__ == "__main__":
    main()

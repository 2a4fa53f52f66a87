"""Building and searching on a local Dask cluster, beside one worker and one process.

python benchmarks/cluster.py [--items 100000000]
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Event

import dask.array as da
import numpy as np
import psutil

from fusedindex import FusedIndex, distributed, read_features
from timing import (
    describe_machine,
    format_duration,
    get_private_bytes,
    measure_medians,
    measure_seconds,
    print_header,
    print_row,
)

BUILD_WIDTHS = {"gist": 384, "sift": 300}
SEARCH_WIDTHS = {"vector": 32}
SCALING_ITEM_COUNT = 1_000_000
MEMORY_ITEM_COUNTS = (500_000, 5_000_000)
TRAINING_COUNT = 2000
QUERY_COUNT = 64
VALUES_PER_CHUNK = 1 << 23
POLL_INTERVAL_SECONDS = 0.02


def generate_dask_features(item_count, widths, seed=0):
    """Return uniform random Dask arrays, which the workers generate as they need them."""
    rng = da.random.default_rng(seed)
    chunk_rows = VALUES_PER_CHUNK // sum(widths.values())
    return {
        name: rng.random((item_count, width), dtype=np.float32, chunks=(chunk_rows, width))
        for name, width in widths.items()
    }


def generate_features(item_count, widths):
    """As `generate_dask_features`, in memory and with other values."""
    features = generate_dask_features(item_count, widths, seed=1)
    return {name: array.compute() for name, array in features.items()}


def train_index(widths):
    return FusedIndex(256, "lsh").train(generate_features(TRAINING_COUNT, widths))


def measure_memory_growth(call):
    """Return the peak growth in bytes of this process's private memory during `call()`."""
    process = psutil.Process()
    initial_bytes = get_private_bytes(process)
    finished = Event()

    def sample_peak_bytes():
        peak_bytes = initial_bytes
        while not finished.wait(POLL_INTERVAL_SECONDS):
            peak_bytes = max(peak_bytes, get_private_bytes(process))
        return peak_bytes

    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(sample_peak_bytes)
        try:
            call()
        finally:
            finished.set()
    return sampling.result() - initial_bytes


def build_index(client, index, directory, features):
    distributed.build(client, index, directory, features, overwrite=True)


def report_scaling(one_worker_client, two_worker_client, scratch_directory):
    index = train_index(BUILD_WIDTHS)
    index_directory = scratch_directory / "scaling"
    dask_features = generate_dask_features(SCALING_ITEM_COUNT, BUILD_WIDTHS)
    for name, array in dask_features.items():
        da.to_npy_stack(scratch_directory / name, array)
    file_features = read_features(
        {name: scratch_directory / name / "*.npy" for name in dask_features}
    )

    title = f"{SCALING_ITEM_COUNT / 1e6:g}M items of {sum(BUILD_WIDTHS.values())} columns"
    print_header(title, "One worker", "Two workers", "Ratio")
    for source, features in (("`.npy` shards", file_features), ("Dask arrays", dask_features)):
        one_worker_seconds, two_worker_seconds = measure_medians(
            partial(build_index, one_worker_client, index, index_directory, features),
            partial(build_index, two_worker_client, index, index_directory, features),
        )
        print_row(
            source,
            format_duration(one_worker_seconds),
            format_duration(two_worker_seconds),
            f"{one_worker_seconds / two_worker_seconds:.2f}x",
        )


def report_client_memory(client, index_directory):
    index = train_index(BUILD_WIDTHS)
    print_header("Items", "Features", "Growth of the client's private memory")
    for item_count in MEMORY_ITEM_COUNTS:
        features = generate_dask_features(item_count, BUILD_WIDTHS)
        feature_bytes = sum(array.nbytes for array in features.values())
        growth_bytes = measure_memory_growth(
            partial(build_index, client, index, index_directory, features)
        )
        print_row(
            f"{item_count:,}", f"{feature_bytes / 1e9:.1f} GB", f"{growth_bytes / 1e6:.0f} MB"
        )


def report_search(client, index_directory, item_count):
    index = train_index(SEARCH_WIDTHS)
    features = generate_dask_features(item_count, SEARCH_WIDTHS)
    build_seconds = measure_seconds(partial(build_index, client, index, index_directory, features))
    load_seconds = measure_seconds(partial(FusedIndex.load, index_directory))
    print(
        f"\n{item_count:,} items: built in {format_duration(build_seconds)}, "
        f"opened in {format_duration(load_seconds)}."
    )

    local_index = FusedIndex.load(index_directory)
    cluster_index = distributed.load(client, index_directory)
    codes = index.encode(generate_features(QUERY_COUNT, SEARCH_WIDTHS))
    np.testing.assert_array_equal(
        cluster_index.search_codes(codes).ids, local_index.search_codes(codes).ids
    )
    print_header("Queries", "One process, two threads", "Two workers", "Time ratio")
    for queries in (codes, codes[:1]):
        local_seconds, cluster_seconds = measure_medians(
            partial(local_index.search_codes, queries),
            partial(cluster_index.search_codes, queries),
            rounds=3,
        )
        print_row(
            len(queries),
            format_duration(local_seconds),
            format_duration(cluster_seconds),
            f"{cluster_seconds / local_seconds:.2f}x",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=100_000_000, help="in the searched index")
    item_count = parser.parse_args().items
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch_path, distributed.connect(workers=2) as client:
        scratch_directory = Path(scratch_path)
        with distributed.connect(workers=1) as one_worker_client:
            report_scaling(one_worker_client, client, scratch_directory)
        report_client_memory(client, scratch_directory / "memory")
        report_search(client, scratch_directory / "search", item_count)


if __name__ == "__main__":
    main()

"""The recall that `recall=0.95` gives under filters, and for queries unlike the stored items.

    python benchmarks/promise.py

The items are LSH codes of Gaussian clusters. Each recall is the lowest among the collections, and
among k of 1, 10 and 100. The case of one cluster is run for ten clusters of each collection.
"""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np

from fusedindex import FusedIndex
from timing import describe_machine, measure_medians, print_header, print_row, use_kernels

ITEM_COUNT = 300_000
QUERY_COUNT = 1000
BIT_COUNT = 256
REQUESTED_RECALL = 0.95
HIT_COUNTS = (1, 10, 100)
TIMED_HIT_COUNT = 10
SINGLE_CLUSTER_CASE_COUNT = 10


class Mixture(NamedTuple):
    cluster_count: int
    column_count: int
    standard_deviation: float  # within a cluster; that of the centres is 1


MIXTURES = (Mixture(10, 16, 1.0), Mixture(100, 32, 0.7), Mixture(1000, 64, 0.5))


def iter_cases(mixture):
    """Yield the name of each case and its search, a function of `k` and `recall`."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(mixture.cluster_count, mixture.column_count))
    planes = rng.normal(size=(mixture.column_count, BIT_COUNT)).astype(np.float32)

    def draw_points(point_count, cluster_count=mixture.cluster_count):
        """Return points of the first `cluster_count` clusters, and the cluster of each."""
        clusters = rng.integers(cluster_count, size=point_count)
        return rng.normal(centres[clusters], mixture.standard_deviation), clusters

    def encode_points(points):
        return np.packbits(points.astype(np.float32) @ planes > 0, axis=1)

    items, item_clusters = draw_points(ITEM_COUNT)
    metadata = {"cluster": item_clusters, "uniform": rng.random(ITEM_COUNT)}
    index = FusedIndex.from_codes(encode_points(items), metadata=metadata)
    index.compact()

    def create_search(queries, where=None):
        return partial(index.search_codes, encode_points(queries), where=where)

    subset_size = mixture.cluster_count // 10
    noise = rng.normal(size=(QUERY_COUNT, mixture.column_count))
    typical_queries, _ = draw_points(QUERY_COUNT)
    subset_queries, _ = draw_points(QUERY_COUNT, subset_size)

    yield "Like the items", create_search(typical_queries)
    for centre in centres[:SINGLE_CLUSTER_CASE_COUNT]:
        cluster_queries = rng.normal(centre, mixture.standard_deviation, noise.shape)
        yield "All from one cluster", create_search(cluster_queries)
    yield "Shifted", create_search(typical_queries + noise)
    other_queries, _ = draw_points(QUERY_COUNT)
    yield "Between two clusters", create_search(typical_queries + other_queries)
    yield "From new clusters", create_search(noise)

    yield "A random tenth filtered out", create_search(typical_queries, {"uniform": {">": 0.1}})
    inside_subset = {"cluster": {"<": subset_size}}
    yield "Filtered to their own clusters", create_search(subset_queries, inside_subset)
    outside_subset = {"cluster": {">=": subset_size}}
    yield "Their own clusters filtered out", create_search(subset_queries, outside_subset)


def measure_recall(search, k):
    """Return the fraction of approximate hits that are no farther than the exact `k`-th."""
    kth_distances = search(k).distances[:, -1:]
    return (search(k, recall=REQUESTED_RECALL).distances <= kth_distances).mean()


def measure_speedup(search):
    exact_seconds, approximate_seconds = measure_medians(
        partial(search, TIMED_HIT_COUNT),
        partial(search, TIMED_HIT_COUNT, recall=REQUESTED_RECALL),
        rounds=3,
    )
    return exact_seconds / approximate_seconds


def main():
    use_kernels()
    print(describe_machine())
    recalls = defaultdict(list)
    speedups = defaultdict(list)
    for mixture in MIXTURES:
        for name, search in iter_cases(mixture):
            speedups[name].append(measure_speedup(search))
            recalls[name] += [measure_recall(search, k) for k in HIT_COUNTS]
    print_header("Queries", "Lowest recall", f"Against our exact search, k = {TIMED_HIT_COUNT}")
    for name in recalls:
        speedup_range = f"{min(speedups[name]):.1f}x to {max(speedups[name]):.1f}x"
        print_row(name, f"{min(recalls[name]):.3f}", speedup_range)


if __name__ == "__main__":
    main()

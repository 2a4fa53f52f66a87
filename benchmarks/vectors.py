"""Cosine search with kept features, beside FAISS's HNSW, IVF-PQ fast scan and RaBitQ.

    python benchmarks/vectors.py DATA_DIRECTORY CACHE_DIRECTORY [--sets NAME ...]

Ours runs at `recall=0.95`. Each peer runs at its fastest setting that reaches our recall on the
measured queries. Recall at 10 is against exact cosine. All run on one thread, in CPU time. The
peers take some minutes to build, once.
"""

import time
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import faiss
from threadpoolctl import threadpool_limits

from fusedindex import FusedIndex
from synthetic import create_parser, load_or_create
from timing import (
    call_for_each,
    describe_machine,
    format_duration,
    measure_medians,
    print_header,
    print_row,
    use_kernels,
)
from vector_sets import HIT_COUNT, VECTOR_SOURCES, load_vector_set

REQUESTED_RECALL = 0.95
WARM_UP_ITEM_COUNT = 5000
ROUND_COUNT = 5
EFFORTS_PER_DOUBLING = 8
# Probe counts or queue sizes.
EFFORTS = sorted({round(2 ** (step / EFFORTS_PER_DOUBLING)) for step in range(76)})
TRAINING_ITEMS_PER_CELL = 64
MAX_PROBED_FRACTION = 0.2  # of the cells: a peer that needs more is shown at a lower recall
REFINEMENT_FACTORS = (2, 4, 8, 16, 32)  # of the candidates that are reranked, to the hits


class Finalist(NamedTuple):
    name: str
    setting: str
    build_seconds: float
    search_ids: Callable  # from (n_queries, width) queries


def list_peers(item_count, width):
    """Return the factory strings of the peers, HNSW first."""
    coarse, fine = (f"IVF{round(factor * item_count**0.5)}" for factor in (1, 2))
    fast_scan = f"PQ{width // 2}x4fs"
    return [
        "HNSW32,Flat",
        f"{coarse},{fast_scan},RFlat",
        f"{fine},{fast_scan}r,RFlat",
        f"{coarse},RaBitQfs,RFlat",
    ]


def build_peer(description, items):
    """Return the CPU seconds of building a FAISS index, and its serialized form."""
    start = time.process_time()
    # Residuals share one lookup table among the cells only by inner product.
    metric = faiss.METRIC_INNER_PRODUCT if "fsr" in description else faiss.METRIC_L2
    index = faiss.index_factory(items.shape[1], description, metric)
    if not index.is_trained:
        index.train(items[: TRAINING_ITEMS_PER_CELL * faiss.extract_index_ivf(index).nlist])
    index.add(items)
    return time.process_time() - start, faiss.serialize_index(index)


def configure_peer(index, effort, refinement_factor):
    """Set the parameters of `index`, and return its function from queries to ids."""
    if isinstance(index, faiss.IndexHNSW):
        index.hnsw.efSearch = effort
    else:
        faiss.extract_index_ivf(index).nprobe = effort
        index.k_factor = refinement_factor
    return lambda queries: index.search(queries, HIT_COUNT)[1]


def find_sufficient_settings(index, measure_recall, min_recall):
    """Return, for each refinement factor that can reach `min_recall`, the least effort."""

    def find_effort(factor, efforts):
        """Return the least sufficient of `efforts`, or None. High efforts are tried last."""

        def is_sufficient(effort):
            return measure_recall(effort, factor) >= min_recall

        for start in range(0, len(efforts), EFFORTS_PER_DOUBLING):
            span = efforts[start : start + EFFORTS_PER_DOUBLING]
            if is_sufficient(span[-1]):
                return span[bisect_left(span[:-1], True, key=is_sufficient)]
        return None

    if isinstance(index, faiss.IndexHNSW):
        return [(find_effort(1, EFFORTS) or EFFORTS[-1], 1)]
    # A smaller factor needs at least the effort of a larger one. Twice that effort would not pay.
    settings = []
    max_effort = MAX_PROBED_FRACTION * faiss.extract_index_ivf(index).nlist
    all_efforts = efforts = [effort for effort in EFFORTS if effort <= max_effort]
    for factor in reversed(REFINEMENT_FACTORS):
        if not (effort := find_effort(factor, efforts)):
            break
        settings.append((effort, factor))
        efforts = [other for other in efforts if effort <= other < 2 * settings[0][0]]
    return settings or [(all_efforts[-1], REFINEMENT_FACTORS[-1])]


def load_peer(description, vector_set, min_recall, cache_prefix):
    """Return the `Finalist` of a peer. Its index and its recall at each setting are cached."""
    build_path = cache_prefix.with_name(f"{cache_prefix.name}-{description}.pickle")
    build_seconds, serialized = load_or_create(
        build_path, partial(build_peer, description, vector_set.items)
    )
    index = faiss.deserialize_index(serialized)

    def search_batch(setting):
        return configure_peer(index, *setting)(vector_set.queries)

    def measure_recall(effort, factor):
        path = build_path.with_suffix("") / f"{effort}-{factor}.pickle"
        return load_or_create(
            path, lambda: vector_set.measure_recall(search_batch((effort, factor)))
        )

    settings = find_sufficient_settings(index, measure_recall, min_recall)
    calls = [partial(search_batch, setting) for setting in settings]
    seconds = measure_medians(*calls, rounds=1, warm_up=False, clock=time.process_time)
    effort, factor = settings[seconds.index(min(seconds))]
    setting_cell = f"{effort}, refining {factor}x" if factor > 1 else str(effort)
    return Finalist(description, setting_cell, build_seconds, configure_peer(index, effort, factor))


def build_fusedindex(vector_set):
    """Return our `Finalist`, and the CPU seconds of its training, which its build includes."""
    start = time.process_time()
    index = FusedIndex(keep_features=True, threads=1).train(vector_set.items)
    training_seconds = time.process_time() - start
    index.add(vector_set.items)

    def search_ids(queries):
        return index.search(queries, HIT_COUNT, recall=REQUESTED_RECALL).ids

    search_ids(vector_set.queries[:1])  # builds the inverted file
    build_seconds = time.process_time() - start
    return Finalist("fusedindex", REQUESTED_RECALL, build_seconds, search_ids), training_seconds


def report_vector_set(name, options):
    vector_set = load_vector_set(options.data, options.cache, name)
    queries = vector_set.queries
    build_fusedindex(vector_set._replace(items=vector_set.items[:WARM_UP_ITEM_COUNT]))
    ours, training_seconds = build_fusedindex(vector_set)
    recall = vector_set.measure_recall(ours.search_ids(queries))
    finalists = [ours] + [
        load_peer(description, vector_set, recall, options.cache / f"vectors-{name}")
        for description in list_peers(*vector_set.items.shape)
    ]

    calls = [
        partial(call_for_each, entry.search_ids, list(queries[:, None])) for entry in finalists
    ]
    calls += [partial(entry.search_ids, queries) for entry in finalists]
    seconds = measure_medians(*calls, rounds=ROUND_COUNT, clock=time.process_time)
    single_seconds, batch_seconds = seconds[: len(finalists)], seconds[len(finalists) :]

    def format_cost(cost, our_cost):
        return f"{format_duration(cost)} ({cost / our_cost:.1f}x)"

    title = "{}, {:,} x {}".format(name, *vector_set.items.shape)
    print_header(title, "Setting", "Recall", "One query", "Batch, a query", "Build")
    for entry, single, batch in zip(finalists, single_seconds, batch_seconds, strict=True):
        print_row(
            entry.name,
            entry.setting,
            f"{vector_set.measure_recall(entry.search_ids(queries)):.3f}",
            format_cost(single / len(queries), single_seconds[0] / len(queries)),
            format_cost(batch / len(queries), batch_seconds[0] / len(queries)),
            format_cost(entry.build_seconds, ours.build_seconds),
        )
    print(f"Our build includes {format_duration(training_seconds)} of `train`.")


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--sets", nargs="+", choices=VECTOR_SOURCES, default=list(VECTOR_SOURCES))
    options = parser.parse_args()
    use_kernels()
    print(describe_machine())
    with threadpool_limits(1):
        for name in options.sets:
            report_vector_set(name, options)


if __name__ == "__main__":
    main()

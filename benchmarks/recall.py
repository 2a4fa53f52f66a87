"""Approximate search on the synthetic collections, beside FAISS's IVF and HNSW and USearch.

    python benchmarks/recall.py DATA_DIRECTORY CACHE_DIRECTORY [--plot FILE] [--all]
        [--sets NAME ...] [--small] [--cpu-time]

Each peer runs at its cheapest setting that reaches a recall of 0.95 on the measured queries. A hit
counts when it is no farther than the true tenth. The peers take some minutes to build, once, and
`--all` of them an hour.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import faiss

from fusedindex import FusedIndex
from fusedindex.parallel import get_cpu_count
from synthetic import BIT_COUNT, SOURCE_DATASETS, create_parser, load_collection, load_or_create
from timing import (
    call_for_each,
    describe_machine,
    format_query_time,
    measure_medians,
    print_header,
    print_row,
    use_kernels,
)

HIT_COUNT = 10
TARGET_RECALL = 0.95
MAX_CURVE_RECALL = 0.995
BATCH_REPETITIONS = 15
WARM_UP_CODE_COUNT = 250_000
TRAINING_CODES_PER_CELL = 40

# By the number of codes.
PEERS = {1_000_000: ("IVF1024", "IVF2048"), 10_000_000: ("IVF4096",)}
SLOW_TO_BUILD_PEERS = {1_000_000: ("HNSW", "USearch"), 10_000_000: ("IVF8192",)}

PEER_SETTINGS = sorted({round(1.2**step) for step in range(40)})  # probe counts or queue sizes
REQUESTED_RECALLS = (0.5, 0.6, 0.7, 0.75, 0.8, 0.83, 0.86, 0.88, 0.9, 0.92, 0.94, 0.95, 0.97, 0.99)


class Searcher(NamedTuple):
    name: str
    build_cpu_seconds: float
    settings: Sequence  # in ascending order of cost and recall
    configure_search: Callable  # (setting, threads) -> a function from queries to distances


class Finalist(NamedTuple):
    """A searcher at a setting that the table shows."""

    searcher: Searcher
    setting: float


def build_peer(name, codes):
    """Return the CPU seconds of building the peer `name`, and its serialized index."""
    start = time.process_time()
    if name == "USearch":
        from usearch.index import Index

        index = Index(ndim=BIT_COUNT, metric="hamming", dtype="b1")
        index.add(None, codes, threads=faiss.omp_get_max_threads())
        return time.process_time() - start, index.save()
    index = faiss.index_binary_factory(BIT_COUNT, "BHNSW16" if name == "HNSW" else f"B{name}")
    if not index.is_trained:
        index.train(codes[: TRAINING_CODES_PER_CELL * index.nlist])
    index.add(codes)
    return time.process_time() - start, faiss.serialize_index_binary(index)


def configure_usearch(index, queue_size, threads):
    index.expansion_search = queue_size
    return lambda queries: index.search(queries, HIT_COUNT, threads=threads).distances


def configure_faiss(index, setting, threads):
    faiss.omp_set_num_threads(threads)
    if isinstance(index, faiss.IndexBinaryHNSW):
        index.hnsw.efSearch = setting
    else:
        index.nprobe = setting
    return lambda queries: index.search(queries, HIT_COUNT)[0]


def load_peer(name, codes, cache_path):
    """Return the `Searcher` of the peer `name`, which is built unless `cache_path` has it."""
    build_seconds, serialized = load_or_create(cache_path, partial(build_peer, name, codes))
    if name == "USearch":
        from usearch.index import Index

        configure_search = partial(configure_usearch, Index.restore(serialized))
    else:
        configure_search = partial(configure_faiss, faiss.deserialize_index_binary(serialized))
    return Searcher(name, build_seconds, PEER_SETTINGS, configure_search)


def build_fusedindex(codes):
    """Return our `Searcher`, whose setting is `recall`: None gives the exact hits."""
    start = time.process_time()
    index = FusedIndex.from_codes(codes)
    index.compact()
    build_seconds = time.process_time() - start

    def configure_search(recall, threads):
        return lambda queries: index.search_codes(queries, HIT_COUNT, recall=recall).distances

    return Searcher("fusedindex", build_seconds, REQUESTED_RECALLS, configure_search)


def measure_recall(searcher, setting, queries, kth_distances):
    """Return the fraction of the hits that are within the exact (n_queries, 1) `kth_distances`."""
    distances = searcher.configure_search(setting, get_cpu_count())(queries)
    is_hit = distances >= 0  # FAISS pads with negative distances
    return (is_hit & (distances <= kth_distances)).mean()


def measure_recalls(searcher, queries, kth_distances):
    """Return the recall by setting, up to the first that exceeds `MAX_CURVE_RECALL`."""
    recalls = {}
    for setting in searcher.settings:
        recalls[setting] = measure_recall(searcher, setting, queries, kth_distances)
        if recalls[setting] > MAX_CURVE_RECALL:
            break
    return recalls


def measure_throughput(searcher, setting, queries):
    """Return the queries per second in a batch."""
    search = searcher.configure_search(setting, get_cpu_count())
    [seconds] = measure_medians(partial(search, queries), rounds=3)
    return len(queries) / seconds


def select_setting(recalls):
    """Return the cheapest setting in `recalls` that reaches `TARGET_RECALL`, or else the last."""
    sufficient = [setting for setting, recall in recalls.items() if recall >= TARGET_RECALL]
    return min(sufficient, default=max(recalls))


def search_singly(finalist, queries):
    search = finalist.searcher.configure_search(finalist.setting, 1)  # the fastest for one query
    call_for_each(search, queries[:, None])


def search_batches(finalist, queries):
    # Repeated, since the previous index's idle threads hold a core for some milliseconds.
    search = finalist.searcher.configure_search(finalist.setting, get_cpu_count())
    call_for_each(search, [queries] * BATCH_REPETITIONS)


def time_finalists(finalists, run_searches, queries, query_count, clock):
    """Return a cell for each of `finalists`: its time per query, against the fastest peer's.

    `run_searches(finalist, queries)` makes `query_count` queries.
    """
    all_seconds = measure_medians(
        *(partial(run_searches, finalist, queries) for finalist in finalists), clock=clock
    )
    best_peer_seconds = min(
        seconds
        for finalist, seconds in zip(finalists, all_seconds, strict=True)
        if finalist.searcher.name != "fusedindex"
    )
    return [format_query_time(seconds, best_peer_seconds, query_count) for seconds in all_seconds]


def compare_searchers(title, our_searcher, peers, queries, clock):
    """Print each searcher's rows, and return its (recalls, queries per second) by its name."""
    search_exactly = our_searcher.configure_search(None, get_cpu_count())
    kth_distances = search_exactly(queries)[:, -1:]
    curves = {}
    finalists = []
    for searcher in (our_searcher, *peers):
        recalls = measure_recalls(searcher, queries, kth_distances)
        throughputs = [measure_throughput(searcher, setting, queries) for setting in recalls]
        curves[searcher.name] = list(recalls.values()), throughputs
        settings = {select_setting(recalls)}
        if searcher is our_searcher:
            settings.add(TARGET_RECALL)  # as a user requests it, without tuning
        finalists += [Finalist(searcher, setting) for setting in sorted(settings)]

    single_cells = time_finalists(finalists, search_singly, queries, len(queries), clock)
    batch_query_count = len(queries) * BATCH_REPETITIONS
    batch_cells = time_finalists(finalists, search_batches, queries, batch_query_count, clock)
    for (searcher, setting), *time_cells in zip(finalists, single_cells, batch_cells, strict=True):
        recall = measure_recall(searcher, setting, queries, kth_distances)
        build_cell = f"{searcher.build_cpu_seconds:.1f} s"
        print_row(title, searcher.name, setting, f"{recall:.3f}", *time_cells, build_cell)
    return curves


def report_collection(name, options):
    """Print the rows of the collection `name` at each size, and return the first size's curves."""
    collection = load_collection(options.data, options.cache, name)
    build_fusedindex(collection.codes[:WARM_UP_CODE_COUNT])  # compiles the kernels
    curves_by_size = []
    for code_count in [min(PEERS)] if options.small else PEERS:
        peer_names = PEERS[code_count]
        if options.all:
            peer_names += SLOW_TO_BUILD_PEERS[code_count]
        codes = collection.codes[:code_count]
        our_searcher = build_fusedindex(codes)
        peers = [
            load_peer(peer_name, codes, options.cache / f"{name}-{peer_name}.pickle")
            for peer_name in peer_names
        ]
        title = f"{name}, {code_count / 1e6:g}M"
        curves_by_size.append(
            compare_searchers(title, our_searcher, peers, collection.queries, options.clock)
        )
    return curves_by_size[0]


def plot_curves(curves_by_collection, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3), layout="constrained")
    panels = figure.subplots(1, len(curves_by_collection), sharey=True, squeeze=False)[0]
    for axes, (collection_name, curves) in zip(panels, curves_by_collection.items(), strict=True):
        for searcher_name, (recalls, throughputs) in curves.items():
            axes.semilogy(recalls, throughputs, ".-", label=searcher_name)
        axes.set(title=f"{collection_name}, 1M codes", xlabel="recall", xlim=(0.8, 1))
    panels[0].set_ylabel("queries a second, in batches")
    panels[0].legend(fontsize="small")
    figure.savefig(path, dpi=90)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--plot", help="a file for the curves of recall against speed")
    parser.add_argument("--all", action="store_true", help="also the peers that are slow to build")
    parser.add_argument("--sets", nargs="+", choices=SOURCE_DATASETS, default=list(SOURCE_DATASETS))
    parser.add_argument("--small", action="store_true", help="only the smallest collections")
    parser.add_argument(
        "--cpu-time",
        dest="clock",
        action="store_const",
        const=time.process_time,
        default=time.perf_counter,
        help="for a busy machine, with the process pinned to one core",
    )
    options = parser.parse_args()
    use_kernels()
    print(describe_machine())
    print_header(
        "Codes", "Index", "Setting", "Recall", "One query", "Batch, a query", "Build, one core"
    )
    curves_by_collection = {name: report_collection(name, options) for name in options.sets}
    if options.plot:
        plot_curves(curves_by_collection, options.plot)


if __name__ == "__main__":
    main()

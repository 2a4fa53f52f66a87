"""Exact search beside `faiss.IndexBinaryFlat`, in its faster mode and on the same threads.

python benchmarks/scan.py DATA_DIRECTORY CACHE_DIRECTORY
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import faiss
import numpy as np

from fusedindex import FusedIndex
from fusedindex.parallel import get_cpu_count
from synthetic import SOURCE_DATASETS, create_parser, generate_codes, load_collection
from timing import (
    call_for_each,
    describe_machine,
    format_duration,
    format_query_time,
    measure_medians,
    measure_seconds,
    print_header,
    print_row,
    use_kernels,
)

CODE_COUNT = 1_000_000
BIT_COUNT = 256
HIT_COUNT = 10
BATCH_SIZE = 256

# (code count, bits, k)
RANDOM_CASES = [
    (1000, 256, 10),
    (10_000, 256, 10),
    (100_000, 256, 10),
    (1_000_000, 256, 10),
    (10_000_000, 256, 10),
    (1_000_000, 64, 10),
    (1_000_000, 1024, 10),
    (1_000_000, 256, 1000),
]
PARTITIONED_CODE_COUNTS = (1_000_000, 10_000_000)
CONCURRENT_CODE_COUNTS = (10_000, 1_000_000)
CALLER_THREAD_COUNT = 4

# A small index gets more queries, so that each timing is long enough.
MIN_SINGLE_QUERIES = 32
COMPARISONS_PER_TIMING = 2_000_000
MIN_CODES_PER_CONCURRENT_TIMING = 100_000
TRIAL_BATCH_SIZE = 8  # of the queries that check the hits, and that select FAISS's mode


def search_singly(search, queries):
    call_for_each(search, queries[:, None])


def set_fastest_mode(flat_index, run_trial):
    """Give `flat_index` the mode (heap or counting) and threads that run `run_trial` fastest."""

    def set_mode(use_heap, thread_count):
        flat_index.use_heap = use_heap
        faiss.omp_set_num_threads(thread_count)

    def run_in_mode(mode):
        set_mode(*mode)
        run_trial()

    modes = list(product((True, False), (1, get_cpu_count())))
    trials = [partial(run_in_mode, mode) for mode in modes]
    seconds = measure_medians(*trials, rounds=3, warm_up=False)
    set_mode(*modes[np.argmin(seconds)])


def time_searches(index, flat_index, queries, k=HIT_COUNT, where=None, peer_parameters=None):
    """Return the cells for one query at a time and for a batch, beside `flat_index`.

    `peer_parameters` are FAISS's equivalent of `where`.
    """
    our_search = partial(index.search_codes, k=k, where=where)
    peer_search = partial(flat_index.search, k=k, params=peer_parameters)
    our_search(queries)  # loads the kernels
    trial_queries = queries[:TRIAL_BATCH_SIZE]
    _, expected_ids = peer_search(trial_queries)
    np.testing.assert_array_equal(our_search(trial_queries).ids, expected_ids)

    single_queries = queries[: max(MIN_SINGLE_QUERIES, COMPARISONS_PER_TIMING // len(index))]
    single_trial_queries = single_queries[: len(single_queries) // 8]
    set_fastest_mode(flat_index, partial(search_singly, peer_search, single_trial_queries))
    single_seconds = measure_medians(
        partial(search_singly, our_search, single_queries),
        partial(search_singly, peer_search, single_queries),
        rounds=7,
        warm_up=False,
    )

    set_fastest_mode(flat_index, partial(peer_search, trial_queries))
    batch_seconds = measure_medians(
        partial(our_search, queries), partial(peer_search, queries), rounds=3, warm_up=False
    )
    return [
        format_query_time(*single_seconds, len(single_queries)),
        format_query_time(*batch_seconds, len(queries)),
    ]


def report_random_codes():
    print_header("Random codes", "Bits", "k", "One query", "Batch, a query")
    for code_count, n_bits, k in RANDOM_CASES:
        index = FusedIndex.from_codes(generate_codes(code_count, n_bits))
        queries = generate_codes(BATCH_SIZE, n_bits, seed=1)
        print_row(f"{code_count:,}", n_bits, k, *time_searches(index, index.to_faiss(), queries, k))


def report_filters():
    """Print the searches under a filter, and the slowdown after removals."""
    title = f"{CODE_COUNT / 1e6:g}M random codes of {BIT_COUNT} bits"
    print_header(title, "One query", "Batch, a query")
    codes = generate_codes(CODE_COUNT, BIT_COUNT)
    queries = generate_codes(BATCH_SIZE, BIT_COUNT, seed=1)
    uniform_values = np.random.default_rng(2).random(CODE_COUNT)
    index = FusedIndex.from_codes(codes, metadata={"uniform": uniform_values})
    flat_index = index.to_faiss()
    for selectivity in (0.5, 0.01):
        bitmap = np.packbits(uniform_values < selectivity, bitorder="little")
        selector = faiss.IDSelectorBitmap(bitmap)
        parameters = faiss.SearchParameters(sel=selector)
        where = {"uniform": {"<": selectivity}}
        cells = time_searches(index, flat_index, queries, where=where, peer_parameters=parameters)
        print_row(f"filtered to {100 * selectivity:g}%", *cells)

    reduced_index = FusedIndex.from_codes(codes)
    reduced_index.remove(np.flatnonzero(uniform_values < 0.1))
    searches = index.search_codes, reduced_index.search_codes
    single_seconds = measure_medians(
        *(partial(search_singly, search, queries) for search in searches)
    )
    batch_seconds = measure_medians(*(partial(search, queries) for search in searches))
    cells = [f"{after / before - 1:+.0%}" for before, after in (single_seconds, batch_seconds)]
    print_row("10% removed, against none", *cells)


def search_concurrently(pool, search, queries):
    """Search for each of `queries` in every thread of `pool`."""
    list(pool.map(partial(search_singly, search), [queries] * CALLER_THREAD_COUNT))


def report_concurrent_callers():
    """Print the time of single queries from several threads at once, as in a web server."""
    title = f"{CALLER_THREAD_COUNT} threads at once, random codes of {BIT_COUNT} bits"
    print_header(title, "One query")
    for code_count in CONCURRENT_CODE_COUNTS:
        index = FusedIndex.from_codes(generate_codes(code_count, BIT_COUNT))
        peer_search = partial(index.to_faiss().search, k=HIT_COUNT)
        repetition_count = max(1, MIN_CODES_PER_CONCURRENT_TIMING // code_count)
        queries = np.tile(generate_codes(BATCH_SIZE, BIT_COUNT, seed=1), (repetition_count, 1))
        limit_faiss_threads = partial(faiss.omp_set_num_threads, 1)
        with ThreadPoolExecutor(CALLER_THREAD_COUNT, initializer=limit_faiss_threads) as pool:
            seconds = measure_medians(
                partial(search_concurrently, pool, index.search_codes, queries),
                partial(search_concurrently, pool, peer_search, queries),
            )
        query_count = CALLER_THREAD_COUNT * len(queries)
        print_row(f"{code_count:,}", format_query_time(*seconds, query_count))


def report_partitions(data_directory, cache_directory):
    print_header("Collection", "Codes", "One query", "Batch, a query", "Partitioning")
    for name in SOURCE_DATASETS:
        collection = load_collection(data_directory, cache_directory, name)
        for code_count in PARTITIONED_CODE_COUNTS:
            index = FusedIndex.from_codes(collection.codes[:code_count])
            flat_index = index.to_faiss()
            partitioning_seconds = measure_seconds(index.compact)
            cells = time_searches(index, flat_index, collection.queries[:BATCH_SIZE])
            print_row(name, f"{code_count:,}", *cells, format_duration(partitioning_seconds))


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--random-only", action="store_true", help="only the first table")
    options = parser.parse_args()
    use_kernels()
    print(describe_machine())
    report_random_codes()
    if not options.random_only:
        report_filters()
        report_concurrent_callers()
        report_partitions(options.data, options.cache)


if __name__ == "__main__":
    main()

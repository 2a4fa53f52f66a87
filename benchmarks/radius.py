"""Radius search and near pairs among 1M codes, beside FAISS's exact indexes, on the same threads.

    python benchmarks/radius.py DATA_DIRECTORY CACHE_DIRECTORY

FAISS's time for all pairs is its build plus its search, which is scaled up from 2,000 of the codes.
"""

import tracemalloc
from functools import partial

import faiss
import numpy as np

from fusedindex import FusedIndex
from synthetic import create_parser, generate_codes, load_collection
from timing import (
    describe_machine,
    format_duration,
    measure_medians,
    measure_seconds,
    print_header,
    print_row,
    use_kernels,
)

CODE_COUNT = 1_000_000
PEER_SAMPLE_SIZE = 2000
QUERY_COUNT = 256
MEAN_FLIPPED_BITS = 2
MAX_HASH_BITS = 62  # in a table of `IndexBinaryMultiHash`


def generate_near_copies(n_bits):
    """Return random codes, of which a tenth are another with `MEAN_FLIPPED_BITS` bits flipped."""
    rng = np.random.default_rng(1)
    codes = generate_codes(CODE_COUNT, n_bits)
    copy_count = CODE_COUNT // 10
    is_flipped = rng.random((copy_count, n_bits)) < MEAN_FLIPPED_BITS / n_bits
    codes[:copy_count] = codes[-copy_count:] ^ np.packbits(is_flipped, axis=1)
    return rng.permutation(codes)


def report_radius_search(name, codes, queries, radius):
    queries = queries[:QUERY_COUNT]
    index = FusedIndex.from_codes(codes)
    index.compact()
    our_search = partial(index.search_codes_radius, queries, radius)
    # The radius of FAISS is exclusive.
    peer_search = partial(index.to_faiss().range_search, queries, radius + 1)

    hit_count = sum(len(hits.ids) for hits in our_search())
    _, _, peer_ids = peer_search()
    np.testing.assert_equal(hit_count, len(peer_ids))

    our_seconds, peer_seconds = measure_medians(our_search, peer_search, rounds=3, warm_up=False)
    print_row(
        name,
        radius,
        f"{hit_count / len(queries):,.0f}",
        format_duration(our_seconds),
        format_duration(peer_seconds),
        f"{peer_seconds / our_seconds:.1f}x",
    )


def iter_exact_peers(n_bits, radius):
    """Yield the name and an empty instance of each FAISS index that is exact within `radius`."""
    yield "Flat", faiss.IndexBinaryFlat(n_bits)
    for flip_count in (0, 1):
        # With so many tables, two codes within `radius` differ by at most `flip_count` in one.
        table_count = radius // (flip_count + 1) + 1
        hash_bits = min(n_bits // table_count, MAX_HASH_BITS)
        index = faiss.IndexBinaryMultiHash(n_bits, table_count, hash_bits)
        index.nflip = flip_count
        yield f"MultiHash, {table_count} tables", index


def time_fastest_peer(codes, radius):
    """Return the name of FAISS's fastest exact index for all pairs of `codes`, and its seconds."""
    sample = codes[:PEER_SAMPLE_SIZE]
    seconds_by_name = {}
    for name, index in iter_exact_peers(8 * codes.shape[1], radius):
        build_seconds = measure_seconds(partial(index.add, codes))
        sample_seconds = measure_seconds(partial(index.range_search, sample, radius + 1))
        seconds_by_name[name] = build_seconds + sample_seconds * len(codes) / len(sample)
    fastest_name = min(seconds_by_name, key=seconds_by_name.get)
    return fastest_name, seconds_by_name[fastest_name]


def report_near_pairs(name, codes, radius):
    find_pairs = partial(FusedIndex.from_codes(codes).duplicate_pairs, radius)
    tracemalloc.start()
    pair_count = len(find_pairs())
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    our_seconds = measure_seconds(find_pairs)
    peer_name, peer_seconds = time_fastest_peer(codes, radius)
    print_row(
        name,
        radius,
        f"{pair_count:,}",
        f"{peak_bytes / 1e6:.0f} MB",
        format_duration(our_seconds),
        f"{format_duration(peer_seconds)} ({peer_name})",
        f"{peer_seconds / our_seconds:.1f}x",
    )


def main():
    options = create_parser(__doc__).parse_args()
    use_kernels()
    print(describe_machine())
    short_codes = generate_near_copies(64)
    long_codes = generate_near_copies(256)
    images = load_collection(options.data, options.cache, "images")
    products = load_collection(options.data, options.cache, "products")

    print_header(
        "Codes", "Radius", "Hits a query", f"{QUERY_COUNT} queries", "`range_search`", "Ratio"
    )
    report_radius_search("random, 64 bits", short_codes, short_codes, radius=14)
    report_radius_search("random, 256 bits", long_codes, long_codes, radius=96)
    report_radius_search("images", images.codes[:CODE_COUNT], images.queries, radius=16)
    report_radius_search("products", products.codes[:CODE_COUNT], products.queries, radius=40)

    print_header("Codes", "Radius", "Pairs", "Peak memory", "`duplicate_pairs`", "FAISS", "Ratio")
    report_near_pairs("random, 64 bits", short_codes, radius=3)
    report_near_pairs("random, 256 bits", long_codes, radius=8)
    report_near_pairs("images", images.codes[:CODE_COUNT], radius=4)
    report_near_pairs("products", products.codes[:CODE_COUNT], radius=8)


if __name__ == "__main__":
    main()

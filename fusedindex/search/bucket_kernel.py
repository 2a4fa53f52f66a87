"""The kernels of LSH blocking, which compare the queries and the codes that share a bucket.

A hit is the int64 `distance << 32 | index`. Each query's hits are a row of an ascending array.
"""

from typing import NamedTuple

from fusedindex.jit import inline, kernel
from fusedindex.jit.intrinsics import count_trailing_zeros, prefetch_bytes
from fusedindex.search.hamming import VECTOR_LENGTH, compute_distance, match_radius
from fusedindex.types import Array, Rows

CHUNK_BYTES = 64  # codes are padded to whole chunks, so one compilation serves every width
TILE_SIZE = 512  # in codes
_PREFETCH_DISTANCE = 16  # in hits
_INDEX_BITS = 32


class HashTable(NamedTuple):
    """Codes in the order of their buckets. Bucket i has those from `edges[i]` to `edges[i + 1]`.

    chunks: the padded codes, uint8 of shape (code_count * chunk_count, CHUNK_BYTES).
    """

    chunks: Array
    edges: Rows


@inline
def _insert_hit(hit: int, hits: Rows) -> None:
    """Insert `hit` into the ascending `hits`, unless they have it or all are lower."""
    rank = len(hits)
    while rank and hits[rank - 1] > hit:
        rank -= 1
    if rank < len(hits) and (rank == 0 or hits[rank - 1] != hit):
        for later_rank in range(len(hits) - 1, rank, -1):
            hits[later_rank] = hits[later_rank - 1]
        hits[rank] = hit


@kernel
def merge_hits(_: int, queries: Rows, new_hits: Rows, hits: Rows) -> None:
    """Insert each of `new_hits` into the row of `hits` of its entry of `queries`."""
    row_bytes = 8 * hits.shape[1]
    for index in range(len(queries)):
        next_query = queries[min(index + _PREFETCH_DISTANCE, len(queries) - 1)]
        prefetch_bytes(hits, next_query * row_bytes, row_bytes)
        _insert_hit(new_hits[index], hits[queries[index]])


@kernel
def scan_buckets(
    chunk_bytes: int, width: int, queries: HashTable, codes: HashTable, tile: Array, hits: Rows
) -> None:
    """Insert each query's hits in its bucket into `hits`, which is (query_count, k).

    A code is skipped if the distance of its first chunk exceeds that chunk's share of the k-th
    distance. That loses only some hits that are close to the k-th.

    tile: a (TILE_SIZE, chunk_bytes) uint8 workspace for the first chunks of the codes.
    """
    chunk_count = -(-width // chunk_bytes)
    chunk_fraction = min(chunk_bytes / width, 1.0)
    last_rank = hits.shape[1] - 1
    for bucket in range(len(codes.edges) - 1):
        for tile_start in range(codes.edges[bucket], codes.edges[bucket + 1], TILE_SIZE):
            code_count = min(codes.edges[bucket + 1] - tile_start, TILE_SIZE)
            for offset in range(code_count):
                source = codes.chunks[(tile_start + offset) * chunk_count]
                destination = tile[offset]
                for byte in range(chunk_bytes):
                    destination[byte] = source[byte]

            for query in range(queries.edges[bucket], queries.edges[bucket + 1]):
                query_chunk, query_hits = query * chunk_count, hits[query]
                for start in range(0, code_count, VECTOR_LENGTH):
                    kth_distance = query_hits[last_rank] >> _INDEX_BITS
                    radius = min(int(kth_distance * chunk_fraction), 8 * chunk_bytes)
                    flags = match_radius(
                        chunk_bytes, tile, start, queries.chunks, query_chunk, radius
                    )
                    flags &= (1 << min(code_count - start, VECTOR_LENGTH)) - 1
                    while flags:
                        index = tile_start + start + count_trailing_zeros(flags)
                        flags &= flags - 1
                        distance = 0
                        for chunk in range(chunk_count):
                            distance += compute_distance(
                                chunk_bytes, codes.chunks, index * chunk_count + chunk,
                                queries.chunks, query_chunk + chunk,
                            )  # fmt: skip
                        _insert_hit(distance << _INDEX_BITS | index, query_hits)

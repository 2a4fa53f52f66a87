"""Committing, opening and sharing an index with text ids, beside FAISS's own files.

python benchmarks/storage.py [--items 10000000]
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path

import faiss
import numpy as np
import psutil
from xxhash import xxh3_64_digest

from fusedindex import FusedIndex
from timing import (
    call_for_each,
    describe_machine,
    format_duration,
    measure_medians,
    measure_seconds,
    print_header,
    print_row,
)

BIT_COUNT = 256
CODE_BYTES = BIT_COUNT // 8
ROUND_COUNT = 15
COMMIT_ITEM_COUNT = 1000
SINGLE_COMMIT_COUNT = 10_000
SEARCHER_COUNT = 4
WARM_UP_CODE_COUNT = 1 << 20
SPAWN_CONTEXT = multiprocessing.get_context("spawn")


def generate_codes(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, CODE_BYTES), np.uint8)


def create_ids(start, stop):
    return [f"item-{number:011d}" for number in range(start, stop)]


def write_flat_index(flat_index, path):
    """Write the FAISS `flat_index` as durably as a commit."""
    faiss.write_index_binary(flat_index, str(path))
    with path.open("rb") as file:
        os.fsync(file.fileno())


def read_flat_index(path):
    """Read a FAISS index, and checksum its codes as `FusedIndex.load` does."""
    flat_index = faiss.read_index_binary(str(path))
    xxh3_64_digest(faiss.rev_swig_ptr(flat_index.xb.data(), flat_index.xb.size()))


def commit_codes(index, codes, ids, directory=None):
    index.add_codes(codes, ids)
    index.save(directory)


def commit_removal(index, ids):
    index.remove(ids)
    index.save()


def report_commit_and_load(index_directory, item_count):
    """Save `item_count` items at `index_directory`, and print the times of using that index."""
    index = FusedIndex.from_codes(generate_codes(item_count), create_ids(0, item_count))
    index.save(index_directory)
    flat_index = index.to_faiss()
    flat_path = index_directory.with_suffix(".faiss")

    batches = []
    for batch_index in range(ROUND_COUNT + 1):  # one more for the warm-up
        start = item_count + batch_index * COMMIT_ITEM_COUNT
        codes = generate_codes(COMMIT_ITEM_COUNT, seed=start)
        batches.append((codes, create_ids(start, start + COMMIT_ITEM_COUNT)))

    def commit_batch():
        commit_codes(index, *batches.pop())

    def report_task(task, our_call, peer_call):
        our_seconds, peer_seconds = measure_medians(our_call, peer_call, rounds=ROUND_COUNT)
        ratio = f"{peer_seconds / our_seconds:.1f}x"
        print_row(task, format_duration(our_seconds), format_duration(peer_seconds), ratio)

    print_header(f"{item_count:,} items, {BIT_COUNT} bits", "fusedindex", "FAISS", "Ratio")
    report_task(
        f"add {COMMIT_ITEM_COUNT:,} items and commit",
        commit_batch,
        partial(write_flat_index, flat_index, flat_path),
    )
    report_task(
        "open, with checksums",
        partial(FusedIndex.load, index_directory),
        partial(read_flat_index, flat_path),
    )
    index.close()


def wait_for_measurement(barrier):
    """In a searcher, wait until the parent has called `measure_total_memory`."""
    barrier.wait()
    barrier.wait()


def measure_total_memory(processes, barrier):
    """Return the summed proportional set size of `processes`, once each is waiting."""
    barrier.wait()
    total_bytes = sum(psutil.Process(process.pid).memory_full_info().pss for process in processes)
    barrier.wait()
    return total_bytes


def run_searcher(index_directory, barrier):
    """Search the index at `index_directory`, with a memory measurement before and after."""
    # The libraries and kernels are loaded first, so that they do not count as the index's memory.
    queries = generate_codes(256, seed=1)
    with FusedIndex.from_codes(generate_codes(WARM_UP_CODE_COUNT)) as warm_up_index:
        call_for_each(warm_up_index.search_codes, [queries] * 8 + [queries[0]] * 100)
    wait_for_measurement(barrier)

    index = FusedIndex.load(index_directory)
    index.search_codes(queries[:32])
    index.search_codes(queries[0])
    wait_for_measurement(barrier)


def report_shared_memory(index_directory, item_count):
    barrier = SPAWN_CONTEXT.Barrier(SEARCHER_COUNT + 1)
    processes = [
        SPAWN_CONTEXT.Process(target=run_searcher, args=(index_directory, barrier))
        for _ in range(SEARCHER_COUNT)
    ]
    for process in processes:
        process.start()
    bytes_before = measure_total_memory(processes, barrier)
    index_bytes = measure_total_memory(processes, barrier) - bytes_before

    [example_id] = create_ids(0, 1)
    payload_bytes = item_count * (CODE_BYTES + len(example_id))
    print(
        f"\n{SEARCHER_COUNT} searchers hold {index_bytes / 1e6:.0f} MB: "
        f"{index_bytes / payload_bytes:.2f}x the codes and ids."
    )


def time_first_commits(index_directory):
    """Return the seconds to commit one new id after loading, and then to commit one removal."""
    index = FusedIndex.load(index_directory)
    add_seconds = measure_seconds(partial(commit_codes, index, generate_codes(1), ["new"]))
    remove_seconds = measure_seconds(partial(commit_removal, index, create_ids(5, 6)))
    return add_seconds, remove_seconds


def report_first_commits(index_directory):
    with SPAWN_CONTEXT.Pool(1) as pool:
        add_seconds, remove_seconds = pool.apply(time_first_commits, [index_directory])
    print(
        f"A fresh process commits a new id in {format_duration(add_seconds)}, "
        f"a removal in {format_duration(remove_seconds)}."
    )


def report_single_commits(index_directory):
    """Print the cost of growing an index by one item per commit."""
    codes = generate_codes(SINGLE_COMMIT_COUNT)
    ids = create_ids(0, SINGLE_COMMIT_COUNT)
    grown_index = FusedIndex(BIT_COUNT)
    commit_seconds = [
        measure_seconds(partial(commit_codes, grown_index, code, [item_id], index_directory))
        for code, item_id in zip(codes, ids, strict=True)
    ]
    file_count = len(list(index_directory.iterdir()))

    fresh_index = FusedIndex.from_codes(codes, ids)
    queries = codes[:100]
    grown_seconds, fresh_seconds = measure_medians(
        partial(grown_index.search_codes, queries),
        partial(fresh_index.search_codes, queries),
        rounds=51,
    )
    print(
        f"\n{len(codes):,} one-item commits: {format_duration(statistics.mean(commit_seconds))} "
        f"each, {file_count} files; {len(queries)} queries then take "
        f"{grown_seconds / fresh_seconds:.2f}x as long as on an index built at once."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=10_000_000)
    item_count = parser.parse_args().items
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch_path:
        index_directory = Path(scratch_path, "index")
        report_commit_and_load(index_directory, item_count)
        report_shared_memory(index_directory, item_count)
        report_first_commits(index_directory)
        report_single_commits(Path(scratch_path, "small"))


if __name__ == "__main__":
    main()

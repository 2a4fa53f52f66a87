"""The queries of a new process while its kernels load or compile, and how soon it can exit.

python benchmarks/start.py
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time

from timing import describe_machine, format_duration, print_header, print_row

ITEM_COUNT = 500_000
SHORT_SCRIPT_QUERY_COUNT = 200

# It makes one query after another, until both kernels are loaded or it reaches `max_queries`.
SERVER_SCRIPT = """
import json, sys, time
import faiss, numpy as np
from fusedindex import FusedIndex
from fusedindex.encoding.encoder import single_item_kernel
from fusedindex.search.loading import scan_policy

item_count, max_queries = int(sys.argv[1]), float(sys.argv[2])
items = np.random.default_rng(0).standard_normal((item_count, 32), np.float32)
index = FusedIndex(method="lsh").train(items[:1000])
index.add(items)

latencies = []
start_time = time.time()
while len(latencies) < max_queries and not (scan_policy.loaded and single_item_kernel.loaded):
    query_start = time.perf_counter()
    index.search(items[len(latencies) % item_count])
    latencies.append(time.perf_counter() - query_start)
print(json.dumps([len(latencies), max(latencies), start_time, time.time()]))
"""


def report_server(title, cache_directory, max_queries=math.inf):
    """Run `SERVER_SCRIPT` with the kernel cache `cache_directory`, and print its row."""
    command = [sys.executable, "-c", SERVER_SCRIPT, str(ITEM_COUNT), str(max_queries)]
    environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
    process = subprocess.run(command, env=environment, capture_output=True, check=True)
    exit_time = time.time()
    query_count, max_latency, start_time, end_time = json.loads(process.stdout)
    print_row(
        title,
        f"{query_count:,}",
        format_duration(end_time - start_time),
        format_duration(max_latency),
        format_duration(exit_time - end_time),
    )


def main():
    print(describe_machine())
    print_header(f"{ITEM_COUNT:,} items", "Queries", "Which took", "The longest", "Exit")
    with tempfile.TemporaryDirectory() as cache_directory:
        report_server("Until the kernels are compiled", cache_directory)
        report_server("Until they are loaded, the next time", cache_directory)
    # The compiler process may still be writing to this directory.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache_directory:
        title = "A script that ends before the compiler"
        report_server(title, cache_directory, SHORT_SCRIPT_QUERY_COUNT)


if __name__ == "__main__":
    main()

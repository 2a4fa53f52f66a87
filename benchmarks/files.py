"""The command line on large files: its memory, its speed on CSV, and its start-up.

    python benchmarks/files.py SCRATCH [--gigabytes 4]

SCRATCH needs room for 2.5 times that size. The input files, of random numbers, are written there
once and kept for later runs.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from fusedindex import FusedIndex
from timing import (
    CLI_PATH,
    describe_machine,
    format_duration,
    get_private_bytes,
    measure_medians,
    print_header,
    print_row,
    run_command,
)

COLUMN_COUNT = 256
BIT_COUNT = 256
TRAINING_COUNT = 2000
MAX_CSV_ITEMS = 500_000
SEARCHED_ITEM_COUNT = 1_000_000
CHUNK_ROWS = 1 << 15
ROW_GROUP_ROWS = 1 << 20  # Arrow's default, which makes a row group of a gigabyte
POLL_INTERVAL_SECONDS = 0.005

PEER_ADD_SCRIPT = f"""
import sys, faiss, pandas
index = faiss.IndexLSH({COLUMN_COUNT}, {BIT_COUNT})
index.add(pandas.read_csv(sys.argv[1], dtype="float32").to_numpy())
faiss.write_index(index, sys.argv[2])
"""
PEER_SEARCH_SCRIPT = f"""
import sys, faiss, h5py
index = faiss.IndexBinaryFlat({BIT_COUNT})
with h5py.File(sys.argv[1]) as file:
    codes = file["codes"][:]
index.add(codes)
print(index.search(codes[:1], 10))
"""


def generate_chunks(item_count):
    """Yield `item_count` random rows, `CHUNK_ROWS` at a time."""
    rng = np.random.default_rng(0)
    for start in range(0, item_count, CHUNK_ROWS):
        row_count = min(CHUNK_ROWS, item_count - start)
        yield rng.standard_normal((row_count, COLUMN_COUNT), np.float32)


def write_npy(path, item_count):
    array = np.lib.format.open_memmap(path, "w+", np.float32, (item_count, COLUMN_COUNT))
    for chunk_index, chunk in enumerate(generate_chunks(item_count)):
        start = chunk_index * CHUNK_ROWS
        array[start : start + len(chunk)] = chunk
    array.flush()


def write_parquet(path, item_count):
    schema = pa.schema({"id": pa.string(), "x": pa.list_(pa.float32())})
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, item_count, ROW_GROUP_ROWS):
            row_count = min(ROW_GROUP_ROWS, item_count - start)
            ids = [f"item-{row}" for row in range(start, start + row_count)]
            vector_chunks = [
                pa.FixedSizeListArray.from_arrays(chunk.ravel(), COLUMN_COUNT)
                for chunk in generate_chunks(row_count)
            ]
            row_group = pa.table({"id": ids, "x": pa.chunked_array(vector_chunks)})
            writer.write_table(row_group.cast(schema))


def write_csv(path, item_count):
    names = [f"x{column}" for column in range(COLUMN_COUNT)]
    schema = pa.schema(dict.fromkeys(names, pa.float32()))
    with pyarrow.csv.CSVWriter(path, schema) as writer:
        for chunk in generate_chunks(item_count):
            writer.write(pa.table(list(chunk.T), names))


def ensure_file(path, write_file, item_count):
    """Return `path`, after writing `item_count` rows to it atomically unless it exists."""
    if not path.exists():
        temporary_path = path.with_stem("incomplete")
        write_file(temporary_path, item_count)
        temporary_path.rename(path)
    return path


def train_index():
    """Return an index with the encoder that `IndexLSH` has: one matrix of random planes."""
    return FusedIndex(BIT_COUNT, "lsh").train({"x": next(generate_chunks(TRAINING_COUNT))})


def measure_peak_memory(*command):
    """Run `command`, and return the peak of its private memory in bytes."""
    peak_bytes = 0
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, get_private_bytes(process))
            time.sleep(POLL_INTERVAL_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak_bytes


def report_memory(item_counts_by_path, index_directory):
    print_header("`add` from", "File", "Items", "Peak private memory")
    for path, item_count in item_counts_by_path.items():
        train_index().save(index_directory, overwrite=True)
        peak_bytes = measure_peak_memory(CLI_PATH, "add", index_directory, "-f", path)
        file_size = f"{path.stat().st_size / 1e9:.1f} GB"
        print_row(f"`{path.suffix}`", file_size, f"{item_count:,}", f"{peak_bytes / 1e6:.0f} MB")


def print_comparison(task, our_seconds, peer_name, peer_seconds):
    print_row(
        task,
        format_duration(our_seconds),
        peer_name,
        format_duration(peer_seconds),
        f"{our_seconds / peer_seconds:.2f}",
    )


def report_csv_speed(csv_path, index_directory):
    empty_index = train_index()
    peer_path = index_directory.with_suffix(".faiss")

    def add_csv():
        empty_index.save(index_directory, overwrite=True)
        run_command(CLI_PATH, "add", index_directory, "-f", csv_path)

    run_peer = partial(run_command, sys.executable, "-c", PEER_ADD_SCRIPT, csv_path, peer_path)
    our_seconds, peer_seconds = measure_medians(add_csv, run_peer, rounds=3)
    print_comparison("`add` from CSV", our_seconds, "`read_csv` and `IndexLSH`", peer_seconds)


def report_startup(query_path, index_directory):
    rng = np.random.default_rng(0)
    codes = rng.integers(256, size=(SEARCHED_ITEM_COUNT, BIT_COUNT // 8), dtype=np.uint8)
    index = train_index()
    index.add_codes(codes)
    index.save(index_directory, overwrite=True)
    peer_path = index_directory.with_suffix(".h5")
    with h5py.File(peer_path, "w") as file:
        file["codes"] = codes

    commands = {
        "`search -f`": partial(run_command, CLI_PATH, "search", index_directory, "-f", query_path),
        "`search --id`": partial(run_command, CLI_PATH, "search", index_directory, "--id", "0"),
        "`--help`": partial(run_command, CLI_PATH, "--help"),
    }
    run_peer = partial(run_command, sys.executable, "-c", PEER_SEARCH_SCRIPT, peer_path)
    *command_seconds, peer_seconds = measure_medians(*commands.values(), run_peer, rounds=11)
    for task, our_seconds in zip(commands, command_seconds, strict=True):
        print_comparison(task, our_seconds, "a bare script of FAISS and h5py", peer_seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--gigabytes", type=float, default=4)
    options = parser.parse_args()

    directory = options.scratch
    directory.mkdir(exist_ok=True)
    item_count = int(options.gigabytes * 1e9 / (COLUMN_COUNT * np.float32().nbytes))
    csv_item_count = min(MAX_CSV_ITEMS, item_count)
    npy_path = ensure_file(directory / f"{item_count}.npy", write_npy, item_count)
    parquet_path = ensure_file(directory / f"{item_count}.parquet", write_parquet, item_count)
    csv_path = ensure_file(directory / f"{csv_item_count}.csv", write_csv, csv_item_count)
    query_path = ensure_file(directory / "query.npy", write_npy, 1)
    index_directory = directory / "index"

    # An installed package has its bytecode, which a checkout may lack.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(directory.resolve() / "bytecode")

    print(describe_machine())
    item_counts = {npy_path: item_count, parquet_path: item_count, csv_path: csv_item_count}
    report_memory(item_counts, index_directory)
    print_header("Task", "Time", "Peer", "Its time", "Ours / its")
    report_csv_speed(csv_path, index_directory)
    report_startup(query_path, index_directory)
    shutil.rmtree(index_directory)


if __name__ == "__main__":
    main()

"""Each command in a new process, beside a script that does the same with FAISS or bm25s.

    python benchmarks/commands.py DATA [COUNT ...]

Times are CPU times. All but those of `build` are mostly imports.
"""

import argparse
import itertools
import resource
import statistics
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd

from people import generate_people
from real_data import load_dataset
from timing import describe_machine, format_duration, print_header, print_row, run_command

ROUND_COUNT = 5
TEXT_RECORD_COUNT = 5000

READ_VECTORS = """
import sys, faiss, numpy as np
vectors = np.hstack([np.load(path) for path in sys.argv[1:]])
"""
BUILD_SCRIPT = f"""{READ_VECTORS}
index = faiss.index_factory(vectors.shape[1], "ITQ256,LSH")
index.train(vectors)
index.add(vectors)
faiss.write_index(index, "peer")
"""
SEARCH_SCRIPT = f"{READ_VECTORS}print(faiss.read_index('peer').search(vectors, 10))"
ADD_SCRIPT = f"""{READ_VECTORS}
index = faiss.read_index("peer")
index.add(vectors)
faiss.write_index(index, "peer")
"""
REMOVE_SCRIPT = """
import faiss, numpy as np
index = faiss.read_index("peer")
index.remove_ids(np.array([0]))
faiss.write_index(index, "peer")
"""
INFO_SCRIPT = "import faiss; print(faiss.read_index('peer').ntotal)"
HELP_SCRIPT = "import argparse; argparse.ArgumentParser().print_help()"
BUILD_TEXT_SCRIPT = """
import bm25s
retriever = bm25s.BM25()
retriever.index(bm25s.tokenize(open("people.csv").readlines()[1:]))
retriever.save("peer-text")
"""
SEARCH_TEXT_SCRIPT = """
import sys, bm25s
print(bm25s.BM25.load("peer-text", mmap=True).retrieve(bm25s.tokenize(sys.argv[1]), k=10))
"""


def measure_python(*arguments):
    """Return the CPU seconds of a Python process with `arguments`."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run_command(sys.executable, *arguments)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure_command(*arguments):
    return measure_python("-m", "fusedindex_cli", *arguments)


def report_command(title, item_count, commands, script, *script_arguments):
    """Time each of `commands`, a list of argument lists, in turn with the peer's `script`."""
    rounds = [
        (measure_command(*arguments), measure_python("-c", script, *script_arguments))
        for arguments in commands
    ]
    ours, peers = map(statistics.median, zip(*rounds, strict=True))
    times = map(format_duration, (ours, peers))
    print_row(f"`{title}`", f"{item_count:,}", *times, f"{peers / ours:.1f}x")


def write_features(features, directory):
    """Write a .npy file for each of `features`. Return the paths, and the options to read them."""
    directory.mkdir(exist_ok=True)
    paths = [directory / f"{name}.npy" for name in features]
    for path, array in zip(paths, features.values(), strict=True):
        np.save(path, array)
    return paths, [*itertools.chain.from_iterable(("-f", path) for path in paths)]


def report_vectors(data, count):
    item_paths, item_options = write_features(data.take_features(slice(count)), Path("items"))
    query_paths, query_options = write_features(data.take_features(slice(1)), Path("query"))
    build = ["build", "index", *item_options, "--method", "itq", "--overwrite"]
    report_command("build --method itq", count, [build], BUILD_SCRIPT, *item_paths)
    for name, script in (("search", SEARCH_SCRIPT), ("add", ADD_SCRIPT)):
        commands = [[name, "index", *query_options]] * ROUND_COUNT
        report_command(name, count, commands, script, *query_paths)
    removals = [["remove", "index", str(item_id)] for item_id in range(ROUND_COUNT)]
    report_command("remove", count, removals, REMOVE_SCRIPT)
    report_command("info", count, [["info", "index"]] * ROUND_COUNT, INFO_SCRIPT)


def report_text():
    people = pd.DataFrame(generate_people(TEXT_RECORD_COUNT, np.random.default_rng(0)))
    people.to_csv("people.csv", index=False)
    measure_command("build", "text", "--records", "people.csv")
    measure_python("-c", BUILD_TEXT_SCRIPT)
    query = " ".join(people.loc[0, ["first", "last"]])
    commands = [["search", "text", "--text", query]] * ROUND_COUNT
    report_command("search --text", len(people), commands, SEARCH_TEXT_SCRIPT, query)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("counts", type=int, nargs="*", default=[1000, 60_000])
    arguments = parser.parse_args()
    data = load_dataset(arguments.directory, "cifar10")
    print(describe_machine())
    print_header("Command", "Items", "fusedindex", "The script", "Ratio")
    with tempfile.TemporaryDirectory() as scratch_path, chdir(scratch_path):
        report_command("--help", 0, [["--help"]] * ROUND_COUNT, HELP_SCRIPT)
        for count in arguments.counts:
            report_vectors(data, count)
        report_text()


if __name__ == "__main__":
    main()

"""Deduplicating many generated people, from a CSV file to groups: `link`, Splink and a cluster.

    python benchmarks/people_scale.py [--counts N ...] [--tools TOOL ...] [--worker-memory 2GB]

Each run is a process of its own, whose time includes its imports.

    link     one machine, without settings
    splink   told the columns, their comparisons and six blocking rules, at a probability of 0.5
    cluster  `link` on a local Dask cluster, whose workers Dask restarts above their memory limit
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import people

SPLINK_RULES = [
    ("first", "last"),
    ("born", "first"),
    ("born", "last"),
    ("born", "town"),
    ("last", "town"),
    ("street",),
]
SPLINK_RANDOM_PAIR_COUNT = 1e7  # as in its demo of 50,000 people
WORKER_COUNT = 2


def get_peak_bytes():
    """Return the peak resident memory of this process. Unlike `ru_maxrss`, `exec` resets it."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].split()[0])


def list_groups(links, count):
    """Return the group of each row."""
    groups = np.arange(count)
    groups[links.right] = links.left
    return groups


def run_link(path, count, _):
    from fusedindex import link

    return list_groups(link(path), count), None


def run_cluster(path, count, worker_memory):
    from distributed import Client, LocalCluster

    from fusedindex import distributed

    options = {"threads_per_worker": 1, "memory_limit": worker_memory, "dashboard_address": None}
    with (
        LocalCluster(n_workers=WORKER_COUNT, host="127.0.0.1", **options) as cluster,
        Client(cluster) as client,
    ):
        groups = list_groups(distributed.link(client, path), count)
        return groups, max(client.run(get_peak_bytes).values())


def run_splink(path, count, _):
    import duckdb
    import splink.comparison_library as compare
    from splink import DuckDBAPI, Linker, SettingsCreator, block_on

    connection = duckdb.connect()
    connection.execute(
        "create table people as select row_number() over () - 1 as unique_id, * "
        "from read_csv(?, all_varchar = true)",
        [str(path)],
    )
    comparisons = [
        compare.DamerauLevenshteinAtThresholds("born", 1),
        *(
            compare.JaroWinklerAtThresholds(name, [0.92, 0.8]).configure(
                term_frequency_adjustments=True
            )
            for name in ("first", "last", "street", "town")
        ),
    ]
    rules = [block_on(*columns) for columns in SPLINK_RULES]
    table = DuckDBAPI(connection).register("people")
    linker = Linker(table, SettingsCreator("dedupe_only", comparisons, rules), log_level="ERROR")
    certain_rules = [block_on("first", "last", "born"), block_on("street", "town")]
    linker.training.estimate_probability_two_random_records_match(certain_rules, recall=0.7)
    linker.training.estimate_u_using_random_sampling(SPLINK_RANDOM_PAIR_COUNT, seed=0)
    for rule in (block_on("first", "last"), block_on("born", "town")):
        linker.training.estimate_parameters_using_expectation_maximisation(
            rule, estimate_without_term_frequencies=True
        )
    found = linker.inference.predict(threshold_match_probability=0.5)
    clusters = linker.clustering.cluster_pairwise_predictions_at_threshold(found, 0.5)
    columns = clusters.as_duckdbpyrelation().select("unique_id, cluster_id").fetchnumpy()
    groups = np.arange(count)
    groups[columns["unique_id"]] = columns["cluster_id"]
    return groups, None


TOOLS = {"link": run_link, "splink": run_splink, "cluster": run_cluster}


def measure_tool(name, *arguments):
    """Return the groups, the seconds, and the peak bytes of this process and of any worker."""
    start = time.perf_counter()
    groups, worker_bytes = TOOLS[name](*arguments)
    return groups, time.perf_counter() - start, get_peak_bytes(), worker_bytes


def write_people(path, count):
    """Write a table of `count` people to `path`, and return the entity of each."""
    import pandas as pd

    table, entities = people.generate_one_table(count)
    pd.DataFrame(table).to_csv(path, index=False)
    return entities


def run_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def count_pairs(groups):
    sizes = np.unique(groups, return_counts=True)[1]
    return (sizes * (sizes - 1) // 2).sum()


def compute_f1(groups, entities):
    correct_count = count_pairs(groups * len(entities) + entities)
    return 2 * correct_count / (count_pairs(groups) + count_pairs(entities))


def format_bytes(byte_count):
    return "" if byte_count is None else f"{byte_count / 1e9:.2f} GB"


def main():
    from timing import describe_machine, format_duration, print_header, print_row

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--counts", nargs="+", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=["link", "splink"])
    parser.add_argument("--worker-memory", default="2GB")
    arguments = parser.parse_args()
    print(describe_machine())
    print_header("people", "tool", "F1", "time", "memory", "a worker's", "groups of `link`")
    with tempfile.TemporaryDirectory() as scratch_directory:
        path = Path(scratch_directory) / "people.csv"
        for count in arguments.counts:
            entities, groups_by_tool = run_in_new_process(write_people, path, count), {}
            for name in arguments.tools:
                groups, seconds, *peaks = run_in_new_process(
                    measure_tool, name, path, count, arguments.worker_memory
                )
                groups_by_tool[name] = groups
                is_same = np.array_equal(groups, groups_by_tool.get("link"))
                f1, duration = f"{compute_f1(groups, entities):.4f}", format_duration(seconds)
                print_row(f"{count:,}", name, f1, duration, *map(format_bytes, peaks), is_same)


if __name__ == "__main__":
    main()

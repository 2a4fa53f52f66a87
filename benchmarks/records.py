"""`link` beside TF-IDF, Splink, GoldenMatch and dedupe, from CSV files to matches.

    python benchmarks/records.py peers RECORDS_DIRECTORY [SET ...] [--tools TOOL ...]
    python benchmarks/records.py large [--tools TOOL ...] [--step N]
    python benchmarks/records.py batch

A set is a directory with left.csv, matches.csv and perhaps right.csv. "people" is generated.
A tool is skipped on the sets that it has no settings for.

    no_labels, asked  `link`, without labels and with 100 answers
    tfidf, splink     no labels, but the threshold that all the true matches show to be best
    splink_demo       Splink as its own demos configure it, at a match probability of 0.5
    splink_demo_95    the same at 0.95, where those demos cluster
    goldenmatch, goldenmatch_probabilistic
                      GoldenMatch's two automatic modes
    dedupe            100 answers to its own questions
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import people
from fusedindex import FusedIndex, link
from record_tools import SCHEMAS, SPLINK_DEMO_SETS, TOOLS, Case, list_pairs
from timing import describe_machine, format_duration, print_header, print_row

SETS = [*SCHEMAS, *SPLINK_DEMO_SETS, "childcare", "settlements", "patents"]
LARGE_TOOLS = ["no_labels", "tfidf", "splink"]
PEOPLE_COUNT = 5000  # in each table
LARGE_PEOPLE_COUNT = 200_000
BATCH_SIZE = 1000


def compute_f1(case, found):
    """Return the F1 score of the pairs `found`. If they have scores, use the best threshold."""
    scores = {
        case.build_key(a, b): score for a, b, *score in found if case.has_two_tables or a != b
    }
    if not scores:
        return 0.0
    ranked_pairs = sorted(scores, key=scores.get, reverse=True)
    correct_counts = np.cumsum([pair in case.matches for pair in ranked_pairs])
    f1_by_cutoff = 2 * correct_counts / (np.arange(1, len(scores) + 1) + len(case.matches))
    return f1_by_cutoff.max() if any(scores.values()) else f1_by_cutoff[-1]


def compute_group_f1(groups, entities):
    """Return the F1 score over all the pairs within `groups` of rows."""
    found, group_sizes = np.array(list_pairs(groups)), np.bincount(entities)
    match_count = (group_sizes * (group_sizes - 1) // 2).sum()
    correct_count = np.count_nonzero(entities[found[:, 0]] == entities[found[:, 1]])
    return 2 * correct_count / (len(found) + match_count)


def report_case(case, tool_names):
    """Print a row for each of `tool_names` that has settings for `case`."""
    for tool_name in tool_names:
        tool = TOOLS[tool_name]
        if tool.sets is not None and case.name not in tool.sets:
            continue
        start = time.perf_counter()
        found = list(tool.run(case))
        duration = format_duration(time.perf_counter() - start)
        f1 = compute_f1(case, found)
        print_row(case.name, tool_name, f"{f1:.3f}", duration, tool.count_lines(case))


def write_people(directory, count, step):
    """Write two tables of `count` people, the left with only every `step`-th, and their matches."""
    left, right, matches = people.generate_two_tables(count)
    pd.DataFrame(left).rename_axis("id")[::step].to_csv(directory / "left.csv")
    pd.DataFrame(right).rename_axis("id").to_csv(directory / "right.csv")
    pd.DataFrame(matches[matches[:, 0] % step == 0]).to_csv(directory / "matches.csv", index=False)


def report_peers(arguments, scratch_directory):
    print_header("set", "tool", "F1", "time", "lines")
    for name in arguments.sets:
        if name == "people":
            write_people(scratch_directory, arguments.people_count, arguments.step)
        directory = scratch_directory if name == "people" else arguments.directory / name
        report_case(Case(name, directory), arguments.tools)


def report_batch(arguments, scratch_directory):
    """Compare adding a batch to a saved index with a fresh `link` of all the records."""
    table, entities = people.generate_one_table(LARGE_PEOPLE_COUNT + BATCH_SIZE)
    table, path = pd.DataFrame(table), scratch_directory / "people.fidx"
    link(table[:LARGE_PEOPLE_COUNT]).index.save(path)

    index = FusedIndex.load(path)
    batch = table[LARGE_PEOPLE_COUNT:].reset_index(drop=True)

    def link_and_commit():
        with FusedIndex.edit(path) as edited:
            return link(batch, index=edited)

    runs = {
        "batch, with load and commit": link_and_commit,
        "batch": lambda: link(batch, index=index),
        "fresh": lambda: link(table),
    }
    print_header("run", "F1", "F1 of the batch's pairs", "time")
    for name, run in runs.items():
        start = time.perf_counter()
        groups = run().groups
        duration = format_duration(time.perf_counter() - start)
        found = {pair for pair in list_pairs(groups) if max(pair) >= LARGE_PEOPLE_COUNT}
        correct_count = sum(entities[a] == entities[b] for a, b in found)
        counts = [np.bincount(rows) for rows in (entities, entities[:LARGE_PEOPLE_COUNT])]
        all_count, old_count = ((sizes * (sizes - 1) // 2).sum() for sizes in counts)
        batch_f1 = 2 * correct_count / (len(found) + all_count - old_count)
        print_row(name, f"{compute_group_f1(groups, entities):.4f}", f"{batch_f1:.4f}", duration)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    peers = commands.add_parser("peers")
    peers.add_argument("directory", type=Path)
    peers.add_argument("sets", nargs="*", default=SETS)
    peers.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    peers.set_defaults(report=report_peers, people_count=PEOPLE_COUNT, step=1)
    large = commands.add_parser("large")
    large.add_argument("--tools", nargs="+", choices=TOOLS, default=LARGE_TOOLS)
    large.add_argument("--step", type=int, default=1, help="take only every n-th left record")
    large.set_defaults(report=report_peers, people_count=LARGE_PEOPLE_COUNT, sets=["people"])
    commands.add_parser("batch").set_defaults(report=report_batch)
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch_directory:
        arguments.report(arguments, Path(scratch_directory))


if __name__ == "__main__":
    main()

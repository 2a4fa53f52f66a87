"""Each tool that `records.py` measures, as a function from a `Case` to its matches.

A match is two ids, and a score if the tool leaves the threshold to its user. A peer is imported
only when it runs, so it need not be installed otherwise.
"""

import inspect
import os
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd

from fusedindex import link
from fusedindex.parallel import get_cpu_count

QUESTION_COUNT = 100
SPLINK_DEMO_SETS = ("fake-1000", "febrl3", "historical-50k", "transactions")
# What the peers must be told: the columns to compare, and rules by which Splink finds candidates.
WORD = "regexp_extract(lower(l.{0}), '{1}') = nullif(regexp_extract(lower(r.{0}), '{1}'), '')"
SCHEMAS = {
    "abt-buy-whole": (
        {"name": "long", "description": "long", "price": "exact"},
        [WORD.format("name", r"^\w+"), WORD.format("name", r"\w+$")],
    ),
    "cora": (
        {"author": "text", "title": "text", "venue": "text", "pages": "short", "year": "short"},
        [WORD.format("title", r"\w{5,}"), WORD.format("author", r"\w{4,}")],
    ),
    "films": (
        {"title": "text", "starring": "text", "writer": "text"},
        [WORD.format("title", r"\w{5,}"), "left(l.title, 10) = left(r.title, 10)"],
    ),
    "people": (
        {"first": "short", "last": "short", "street": "text", "town": "short", "born": "short"},
        [
            "l.born = r.born",
            "l.last = r.last",
            "l.street = r.street",
            "l.first = r.first and l.town = r.town",
        ],
    ),
}
RENAMED = {"actor name": "starring", "director name": "writer"}


class Case:
    """The tables and the true matches in `directory`."""

    def __init__(self, name, directory):
        self.name = name
        self.paths = [
            path for side in ("left", "right") if (path := directory / f"{side}.csv").exists()
        ]
        self.has_two_tables = len(self.paths) == 2
        matches = pd.read_csv(directory / "matches.csv", dtype=str).to_numpy().tolist()
        self.matches = {self.build_key(*pair) for pair in matches}

    def build_key(self, *ids):
        return tuple(map(str, ids)) if self.has_two_tables else tuple(sorted(map(str, ids)))

    def is_match(self, left_id, right_id):
        return self.build_key(left_id, right_id) in self.matches

    def read_frames(self):
        return [pd.read_csv(path, dtype=str).rename(columns=RENAMED) for path in self.paths]


def list_pairs(groups):
    return [pair for group in groups for pair in combinations(group, 2)]


def list_linked_pairs(links):
    if links.groups is None:
        return zip(links.left, links.right, strict=True)
    return list_pairs(links.groups)


def run_no_labels(case):
    links = link(*case.paths)
    return list_linked_pairs(links)


def run_with_answers(case):
    links = link(
        *case.paths, ask=lambda a, b: case.is_match(a["id"], b["id"]), budget=QUESTION_COUNT
    )
    return list_linked_pairs(links)


def run_tfidf(case):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sparse_dot_topn import sp_matmul_topn

    tables = [table.set_index("id").fillna("") for table in case.read_frames()]
    texts = [table.iloc[:, 0].str.cat(table.iloc[:, 1:], sep=" ") for table in tables]
    grams = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 3), dtype=np.float32)
    vectors = grams.fit_transform(pd.concat(texts))
    left, right = vectors[: len(texts[0])], vectors[-len(texts[-1]) :]
    best = sp_matmul_topn(
        left, right.T, 1 if case.has_two_tables else 100, 0.1, n_threads=get_cpu_count()
    ).tocoo()
    return zip(texts[0].index[best.row], texts[-1].index[best.col], best.data, strict=True)


def run_splink(case):
    import splink.comparison_library as compare
    from splink import DuckDBAPI, Linker, SettingsCreator

    columns, rules = SCHEMAS[case.name]
    levels = {
        "text": lambda name: compare.JaroWinklerAtThresholds(name, [0.95, 0.88, 0.8, 0.7]),
        "short": lambda name: compare.DamerauLevenshteinAtThresholds(name, [1, 2]),
        "exact": compare.ExactMatch,
    }
    levels["long"] = levels["text"]
    settings = SettingsCreator(
        "link_only" if case.has_two_tables else "dedupe_only",
        [
            levels[kind](name).configure(term_frequency_adjustments=True)
            for name, kind in columns.items()
        ],
        rules,
        unique_id_column_name="id",
    )
    database = DuckDBAPI()
    tables = [
        database.register(
            table[["id", *columns]].apply(lambda cells: cells.str.lower()),
            dataset_display_name=name,
        )
        for table, name in zip(case.read_frames(), "ab", strict=False)
    ]
    linker = Linker(tables, settings, log_level="ERROR")
    linker.training.estimate_probability_two_random_records_match([" and ".join(rules[:2])], 0.5)
    linker.training.estimate_u_using_random_sampling(1e6, seed=0)
    for rule in rules[:2]:
        linker.training.estimate_parameters_using_expectation_maximisation(rule)
    found = linker.inference.predict().query_sql("select id_l, id_r, match_weight from {this}")
    found = found.as_pandas_dataframe().sort_values("match_weight", ascending=False)
    return (found.drop_duplicates("id_l") if case.has_two_tables else found).itertuples(index=False)


def run_dedupe(case):
    import dedupe
    from dedupe import variables

    def to_records(table):
        table = table.apply(lambda cells: cells.str.lower()).astype(object)
        return table.where(table.notna(), None).set_index("id", drop=False).to_dict("index")

    tables = list(map(to_records, case.read_frames()))
    kinds = {"text": variables.String, "short": variables.ShortString, "exact": variables.Exact}
    kinds["long"] = lambda name, **options: variables.Text(
        name,
        [row[name] for table in tables for row in table.values() if row[name]],
        **options,
    )
    fields = [kinds[kind](name, has_missing=True) for name, kind in SCHEMAS[case.name][0].items()]
    matcher = (dedupe.RecordLink if case.has_two_tables else dedupe.Dedupe)(
        fields, num_cores=get_cpu_count()
    )
    matcher.prepare_training(*tables)
    for _ in range(QUESTION_COUNT):
        pair = matcher.uncertain_pairs()[0]
        label = "match" if case.is_match(pair[0]["id"], pair[1]["id"]) else "distinct"
        matcher.mark_pairs({"match": [], "distinct": [], label: [pair]})
    matcher.train()
    if case.has_two_tables:
        return [pair for pair, _ in matcher.join(*tables)]
    return list_pairs(group for group, _ in matcher.partition(*tables))


def run_splink_demo(case, threshold):
    from splink_demos import TRAINERS

    linker = TRAINERS[case.name](*case.read_frames())
    found = linker.inference.predict(threshold_match_probability=threshold)
    if case.has_two_tables:
        return found.as_pandas_dataframe()[["id_l", "id_r"]].itertuples(index=False)
    clusters = linker.clustering.cluster_pairwise_predictions_at_threshold(found, threshold)
    return list_pairs(clusters.as_pandas_dataframe().groupby("cluster_id")["id"].agg(list))


def run_goldenmatch(case, is_probabilistic):
    # It would otherwise reuse the settings of earlier runs, and might download a language model.
    os.environ.update(GOLDENMATCH_AUTOCONFIG_MEMORY="0", GOLDENMATCH_LOCAL_LLM="0")
    import goldenmatch
    import polars as pl

    frames = pd.concat(case.read_frames(), keys=range(len(case.paths)))
    ids = frames.pop("id").to_numpy()
    tables = [pl.from_pandas(frames.loc[side]) for side in range(len(case.paths))]
    # Without these two, it refuses to run when it doubts the settings that it chose.
    options = {"confidence_required": False, "allow_red_config": True}
    if is_probabilistic:
        options["config"] = goldenmatch.auto_configure_probabilistic_df(pl.concat(tables))
    if case.has_two_tables:
        found = goldenmatch.match_df(*tables, **options).matched
        rows = [found[f"__{side}_row_id__"] for side in ("target", "ref")] if found else []
        return zip(*(ids[np.asarray(side_rows)] for side_rows in rows), strict=True)
    clusters = goldenmatch.dedupe_df(*tables, **options).clusters
    return list_pairs(ids[cluster["members"]] for cluster in clusters.values())


@dataclass(frozen=True)
class Tool:
    """`run` takes a `Case`. `sets` names those that it has settings for, or is None for any."""

    run: Callable
    sets: Container[str] | None = None

    def count_lines(self, case):
        """Return the number of lines that set up and run the tool for `case`."""
        functions = [getattr(self.run, "func", self.run)]
        if functions[0] is run_splink_demo:
            from splink_demos import TRAINERS, create_linker

            functions += [TRAINERS[case.name], create_linker]
        bodies = [inspect.getsourcelines(function)[0][1:] for function in functions]
        return sum(bool(line.partition("#")[0].strip()) for body in bodies for line in body)


TOOLS = {
    "no_labels": Tool(run_no_labels),
    "asked": Tool(run_with_answers),
    "tfidf": Tool(run_tfidf),
    "splink": Tool(run_splink, SCHEMAS),
    "splink_demo": Tool(partial(run_splink_demo, threshold=0.5), SPLINK_DEMO_SETS),
    "splink_demo_95": Tool(partial(run_splink_demo, threshold=0.95), SPLINK_DEMO_SETS),
    "goldenmatch": Tool(partial(run_goldenmatch, is_probabilistic=False)),
    "goldenmatch_probabilistic": Tool(partial(run_goldenmatch, is_probabilistic=True)),
    "dedupe": Tool(run_dedupe, SCHEMAS),
}

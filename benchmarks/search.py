"""Text and hybrid search, beside bm25s and LanceDB.

    python benchmarks/search.py quality DATA   # DATA also has retrieval/cranfield and records/
    python benchmarks/search.py speed DATA [COUNT ...]

Times are CPU times, on one thread where the library has the option.
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

import bm25s
import faiss
import lancedb
import numpy as np
import pandas as pd
import pyarrow as pa
import Stemmer
from lancedb.index import FTS
from sklearn.metrics.pairwise import cosine_similarity

from fusedindex import FusedIndex, Records
from fusedindex.items.text import get_text_extractor
from people import generate_people
from real_data import load_dataset
from tasks import normalize_rows
from timing import describe_machine, format_duration, print_header, print_row

K = 10
DISCOUNTS = 1 / np.log2(np.arange(2, K + 2))
TIMED_QUERY_COUNT = 500  # more than the cache of parsed queries holds
ROUND_COUNT = 5
MAX_TRAINING_RECORDS = 3000
MIN_MISSPELT_LENGTH = 5
MAX_FUSION_ITEMS = 2100
MAX_FUSED_SPEED_ITEMS = 20_000
FUSED_QUERY_COUNT = 100
FUSION_QUERY_STEP = 7
# By table in records/, the columns that make a query.
QUERY_COLUMNS = {
    "films": ["title", "starring"],
    "transactions": ["memo"],
    "historical-50k": ["first_and_surname", "birth_place"],
}
FUSION_SETS = (
    "leaves100",
    "nuswide",
    "reuters",
    "outdoor",
    "cifar10",
    "ccv",
    "mfeat",
    "banking77",
    "proteinfold",
    "abt_buy",
)


class Task(NamedTuple):
    items: pd.DataFrame
    queries: list[str]
    is_relevant: np.ndarray  # (n_queries, n_items)


def read_table(path):
    return pd.read_csv(path, keep_default_na=False)


def create_task(items, queries, query_ids, item_ids):
    """`queries` is text by id. Those without a relevant item are left out."""
    is_relevant = np.zeros((len(queries), len(items)), bool)
    is_relevant[
        queries.index.get_indexer(query_ids), pd.Index(items["id"]).get_indexer(item_ids)
    ] = True
    rows = is_relevant.any(axis=1)
    return Task(items.drop(columns="id"), queries[rows].tolist(), is_relevant[rows])


def read_cranfield(directory):
    items, queries, pairs = (
        read_table(directory / f"{name}.csv") for name in ("documents", "queries", "relevant")
    )
    return create_task(items, queries["text"], pairs["query"], pairs["document"])


def read_linked_tables(directory):
    """Return the task of finding each left record's matches by its first column alone."""
    left, right = (read_table(directory / f"{name}.csv") for name in ("left", "right"))
    if (directory / "matches.csv").exists():
        pairs = read_table(directory / "matches.csv")
    else:
        pairs = pd.concat([read_table(directory / f"{name}.csv") for name in ("train", "test")])
        pairs = pairs[pairs["label"] == 1]
    return create_task(right, left.set_index("id").iloc[:, 0], pairs.iloc[:, 0], pairs.iloc[:, 1])


def misspell_queries(task):
    """Drop, double or swap a letter in every other long word."""
    rng = np.random.default_rng(0)

    def misspell_word(word):
        if len(word) < MIN_MISSPELT_LENGTH or rng.random() < 0.5:
            return word
        index = rng.integers(len(word) - 1)
        first, second = word[index : index + 2]
        return (
            word[:index]
            + rng.choice([second, first * 2 + second, second + first])
            + word[index + 2 :]
        )

    return task._replace(
        queries=[" ".join(map(misspell_word, text.split())) for text in task.queries]
    )


def join_columns(items):
    return [" ".join(map(str, row)) for row in items.itertuples(index=False)]


def build_fusedindex(features, training_features=None):
    index = FusedIndex(threads=1).train(training_features or features)
    index.add(features, ids=np.arange(len(features["record"])))
    index.warm_up()
    return index


def build_bm25s(items, stemmer=None):
    """Return a function from text to rows, on its compiled backend.

    It splits a query itself, since a call of `bm25s.tokenize` takes longer than the search.
    """
    retriever = bm25s.BM25(backend="numba")
    options = {"stopwords": "en", "stemmer": stemmer, "show_progress": False}
    retriever.index(bm25s.tokenize(join_columns(items), **options), show_progress=False)
    tokenizer = bm25s.tokenization.Tokenizer(stopwords="en")
    stop_words = set(tokenizer.stopwords)

    def search_text(text):
        words = [word for word in tokenizer.splitter(text.lower()) if word not in stop_words]
        stems = stemmer.stemWords(words) if stemmer else words
        if not (tokens := [stem for stem in stems if stem in retriever.vocab_dict]):
            return []
        return retriever.retrieve([tokens], k=K, show_progress=False, n_threads=1)[0][0]

    return search_text


def build_lancedb(directory, items, vectors):
    """Return a function from text and a vector to rows: exact cosine, and its default fusion."""
    columns = {
        "row": np.arange(len(items)),
        "text": join_columns(items),
        "vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]),
    }
    table = lancedb.connect(directory).create_table("items", pa.table(columns))
    table.create_index("text", config=FTS(stem=True, remove_stop_words=True))

    def search_both(query):
        search = table.search(query_type="hybrid").text(query[0]).vector(query[1])
        return search.distance_type("cosine").limit(K).to_arrow()["row"].to_pylist()

    return search_both


def compute_ndcg(search, queries, is_relevant):
    scores = []
    for query, relevance in zip(queries, is_relevant, strict=True):
        gains = relevance[np.asarray(search(query), int)]
        scores.append(gains @ DISCOUNTS[: len(gains)] / DISCOUNTS[: relevance.sum()].sum())
    return f"{np.mean(scores):.3f}"


def compare_times(our_search, peer_search, queries):
    """Return our CPU time for one of `queries`, the peer's, and their ratio."""
    queries = queries[:TIMED_QUERY_COUNT]

    def measure_cpu_seconds(search):
        start = time.process_time()
        for query in queries:
            search(query)
        return (time.process_time() - start) / len(queries)

    rounds = [list(map(measure_cpu_seconds, (our_search, peer_search))) for _ in range(ROUND_COUNT)]
    ours, peers = map(statistics.median, zip(*rounds, strict=True))
    return format_duration(ours), format_duration(peers), f"{peers / ours:.1f}x"


def measure_text(name, task):
    index = build_fusedindex(Records(task.items))
    searches = (
        (lambda text: index.search(text).ids[0]),
        build_bm25s(task.items, Stemmer.Stemmer("english")),
    )
    for title, variant in ((name, task), ("with typing errors", misspell_queries(task))):
        scores = [compute_ndcg(search, variant.queries, task.is_relevant) for search in searches]
        print_row(title, *scores, *compare_times(*searches, variant.queries))


def measure_hybrid(directory):
    task = read_cranfield(directory)
    with np.load(directory / "minilm.npz") as archive:
        item_vectors, query_vectors = (
            archive[name].astype("f4") for name in ("documents", "queries")
        )
    index = build_fusedindex({**Records(task.items), "minilm": item_vectors})
    queries = list(zip(task.queries, query_vectors, strict=True))

    def search_both(query):
        return index.search({"record": query[0], "minilm": query[1]}).ids[0]

    with tempfile.TemporaryDirectory() as peer_directory:
        searches = search_both, build_lancedb(peer_directory, task.items, item_vectors)
        print_header("Text and MiniLM", "nDCG", "LanceDB", "One query", "LanceDB", "Ratio")
        scores = [compute_ndcg(search, queries, task.is_relevant) for search in searches]
        print_row("Cranfield", *scores, *compare_times(*searches, queries))
        for title in ("its odd queries", "after clicks on the even ones"):
            print_row(
                title,
                *(
                    compute_ndcg(search, queries[1::2], task.is_relevant[1::2])
                    for search in searches
                ),
            )
            logged = {"record": task.queries[::2], "minilm": query_vectors[::2]}
            if "n_queries" not in index.info():
                index.retrain(queries=logged, query_pairs=np.argwhere(task.is_relevant[::2]))


def measure_fusion(directory, name):
    """Search a sample of the set `name` by held-out items, which match those of their class."""
    dataset = load_dataset(directory, name)
    rows = np.random.default_rng(0).permutation(len(dataset.labels))[:MAX_FUSION_ITEMS]
    query_rows, item_rows = np.split(rows, [len(rows) // FUSION_QUERY_STEP])
    is_relevant = dataset.labels[query_rows, None] == dataset.labels[item_rows]
    has_match = is_relevant.any(axis=1)
    items, queries = dataset.take_features(item_rows), dataset.take_features(query_rows[has_match])
    index = FusedIndex(method="lsh", keep_features=True, threads=1).train(items)
    index.add(items)

    def score_rankings(rankings):
        return compute_ndcg(lambda ranking: ranking, rankings, is_relevant[has_match])

    single_scores = [
        score_rankings(np.argsort(-cosine_similarity(queries[feature], values))[:, :K])
        for feature, values in items.items()
    ]
    print_row(name, score_rankings(index.search(queries).ids), max(single_scores))


def measure_quality(directory):
    print_header("Text", "nDCG", "bm25s", "One query", "bm25s", "Ratio")
    measure_text("Cranfield", read_cranfield(directory / "retrieval" / "cranfield"))
    for name in ("abt-buy-whole", "amazon-google", "dblp-acm"):
        measure_text(name, read_linked_tables(directory / "records" / name))
    measure_hybrid(directory / "retrieval" / "cranfield")
    print_header("Vectors without labels", "Fused", "Best single feature")
    for name in FUSION_SETS:
        measure_fusion(directory, name)


def measure_speed(name, items, query_columns):
    """Query `items` by the `query_columns` of some of them."""
    rng = np.random.default_rng(0)
    training_items = items.sample(min(MAX_TRAINING_RECORDS, len(items)), random_state=rng)
    index = FusedIndex(threads=1).train(Records(training_items))
    index.add(Records(items))
    snapshot = index.working_copy.snapshot
    start = time.process_time()
    postings = get_text_extractor(snapshot.description).get_postings(snapshot.segments[0])
    build_seconds = time.process_time() - start
    byte_count = sum(getattr(postings, field.name).nbytes for field in fields(postings))
    queries = join_columns(items[query_columns].sample(2 * TIMED_QUERY_COUNT, random_state=rng))
    queries = list(filter(str.strip, queries))
    print_row(
        name,
        f"{len(items):,}",
        *compare_times(index.search, build_bm25s(items), queries),
        f"{byte_count / len(items):.0f} bytes each",
        format_duration(build_seconds),
    )


def measure_fused_speed(directory, name):
    """Search the set `name` by all its features, beside an exact scan of their mean cosine."""
    dataset = load_dataset(directory, name)
    rows = np.random.default_rng(0).permutation(len(dataset.labels))
    query_rows, item_rows = np.split(rows[:MAX_FUSED_SPEED_ITEMS], [FUSED_QUERY_COUNT])
    index = FusedIndex(keep_features=True, threads=1)
    index.train(dataset.take_features(item_rows[:MAX_TRAINING_RECORDS]))
    index.add(items := dataset.take_features(item_rows))
    index.warm_up()

    def join_features(features):
        return np.hstack([normalize_rows(values) for values in features.values()], dtype="f4")

    faiss.omp_set_num_threads(1)
    peer = faiss.IndexFlatIP(sum(values.shape[1] for values in items.values()))
    peer.add(join_features(items))
    queries = [dataset.take_features([row]) for row in query_rows]
    times = compare_times(index.search, lambda query: peer.search(join_features(query), K), queries)
    print_row(name, len(items), f"{len(index):,}", *times)


def measure_speeds(directory, counts):
    print_header("Table", "Records", "One query", "bm25s", "Ratio", "Postings", "Built in")
    for name, query_columns in QUERY_COLUMNS.items():
        items = read_table(directory / "records" / name / "left.csv").drop(columns="id")
        measure_speed(name, items, query_columns)
    for count in counts:
        items = pd.DataFrame(generate_people(count, np.random.default_rng(0)))
        measure_speed("generated people", items, ["first", "last", "town"])
    print_header("Vectors", "Features", "Items", "One query", "IndexFlatIP", "Ratio")
    for name in ("mfeat", "cifar10"):
        measure_fused_speed(directory, name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("quality").add_argument("directory", type=Path)
    speed_command = commands.add_parser("speed")
    speed_command.add_argument("directory", type=Path)
    speed_command.add_argument("counts", type=int, nargs="*", default=[20_000, 200_000, 1_000_000])
    arguments = parser.parse_args()
    print(describe_machine())
    if arguments.command == "quality":
        measure_quality(arguments.directory)
    else:
        measure_speeds(arguments.directory, arguments.counts)

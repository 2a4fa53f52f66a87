"""Text queries on an index of records, alone and beside a vector."""

import pickle
from copy import copy
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedindex import CorruptIndexError, FusedIndex, InputError, Records, StateError, link
from fusedindex.items import text, text_signal, vector_signal
from fusedindex.records.normalization import normalize_column
from fusedindex.records.text_search import RecordTextExtractor

RNG = np.random.default_rng(0)
WORDS = ["".join(RNG.choice(list("bcdfghklmnprstvz"), 7)) for _ in range(150)]
COUNT = 300
TABLE = {
    "sku": [f"s{row}" for row in range(COUNT)],
    "name": [f"{' '.join(RNG.choice(WORDS, 3))} XK-{1000 + 7 * row}" for row in range(COUNT)],
    "notes": [" ".join(RNG.choice(WORDS, 12)) for _ in range(COUNT)],
}
VECTORS = RNG.normal(size=(30, 64))[np.arange(COUNT) % 30] + 0.7 * RNG.normal(size=(COUNT, 64))


def select_items(rows):
    table = {name: np.array(column)[rows].tolist() for name, column in TABLE.items()}
    return {**Records(table, id_column="sku"), "vector": VECTORS[rows]}


def list_ids_with(word):
    return {sku for sku, *cells in zip(*TABLE.values(), strict=True) if word in " ".join(cells)}


@pytest.fixture(scope="module")
def empty_index():
    return FusedIndex(threads=1).train(select_items(slice(None)))


@pytest.fixture
def index(empty_index):
    index = copy(empty_index)
    index.add(select_items(slice(None)))
    return index


def test_the_hits_are_the_records_that_have_the_word_in_any_column(index):
    hits = index.search(WORDS[0].upper(), k=COUNT)
    assert {hit.id for hit in hits} == list_ids_with(WORDS[0])
    assert hits.probabilities is None and (np.diff(hits.scores) <= 0).all()
    misspelt = WORDS[0][:3] + WORDS[0][4:]
    assert {hit.id for hit in index.search(misspelt, k=COUNT)} == list_ids_with(WORDS[0])


def test_every_form_of_a_text_query_gives_the_same_hits(index):
    query = f"{WORDS[1]}-{WORDS[2]}, {WORDS[3]}?"
    expected = index.search(query)
    forms = [[query], np.array([query]), pd.Series([query]), {"record": query}]
    for form in [*forms, Records({"question": [query]})]:
        assert list(index.search(form)) == list(expected)
    assert list(pickle.loads(pickle.dumps(index.search(query)))) == list(expected)


@pytest.mark.parametrize("query", ["", " ?! ", "zzzzzzzzzzzz", "\ud800", "\x1f\x00"])
def test_a_query_without_a_usable_word_has_no_hits(index, query):
    hits = index.search(query)
    assert hits.ids.shape == hits.distances.shape == (1, 0) and not list(hits)
    assert hits.to_arrow().num_rows == 0
    assert index.search([query, WORDS[0]], k=3).counts.tolist() == [0, 3]


def test_a_document_that_resembles_the_best_hits_ranks_higher(monkeypatch):
    rng = np.random.default_rng(0)
    topics = np.arange(100) % 5
    texts = [" ".join(rng.choice(WORDS[30 * topic : 30 * topic + 30], 60)) for topic in topics]
    # By its words alone, the document of another topic precedes the last one of the first topic.
    texts[0] += " target target target"
    texts[1] += " target"
    texts[5] += " target and more"
    records = Records({"text": texts})
    index = FusedIndex(threads=1).train(records)
    index.add(records)
    assert index.search("target").ids.tolist() == [[0, 5, 1]]
    assert index.search(["target"] * 2, offset=1).ids.tolist() == [[5, 1]] * 2
    monkeypatch.setattr(text_signal, "_MIN_DOCUMENT_LENGTH", 100)
    assert index.search("target").ids.tolist() == [[0, 1, 5]]


def test_a_blank_record_has_no_hits(index):
    assert index.search(Records({"name": ["?", WORDS[0]]}), k=3).counts.tolist() == [0, 3]


def test_a_record_finds_itself_first_with_a_probability(index):
    hits = index.search(Records({name: TABLE[name][:20] for name in ("name", "notes")}), k=2)
    assert hits.ids[:, 0].tolist() == TABLE["sku"][:20]
    assert (hits.probabilities[:, 0] > 0.5).all() and (hits.probabilities[:, 1] < 0.5).all()
    assert index.search(TABLE["name"][:20], k=1).ids.ravel().tolist() == TABLE["sku"][:20]
    assert index.search(TABLE["name"][4], min_probability=0.5).ids.tolist() == [["s4"]]


@pytest.mark.parametrize("max_exact_cost", [0, 1 << 22])
def test_candidates_come_from_both_features(index, monkeypatch, max_exact_cost):
    monkeypatch.setattr(vector_signal, "_MAX_EXACT_SCAN_COST", max_exact_cost)
    query = {"record": "xk1007", "vector": VECTORS[200]}
    assert set(index.search(query, k=2).ids[0]) == {"s1", "s200"}
    assert index.search(query, weights={"record": 1}).ids.tolist() == [["s1"]]
    assert index.search(query, k=1, weights={"vector": 1}).ids.tolist() == [["s200"]]
    assert index.search({**query, "record": "?"}, k=1).ids.tolist() == [["s200"]]


def test_results_do_not_depend_on_segments_or_saves(empty_index, tmp_path):
    whole, split = copy(empty_index), copy(empty_index)
    whole.add(select_items(slice(10, None)))
    for start, stop in ((0, 280), (280, 299), (299, 300)):
        split.add(select_items(slice(start, stop)))
        split.save(tmp_path / "index")
    split.remove(TABLE["sku"][:10])
    split.save()
    loaded = FusedIndex.load(tmp_path / "index")
    assert loaded.info()["segments"] > 1
    for query in (" ".join(WORDS[:4]), {"record": WORDS[5], "vector": VECTORS[0]}):
        assert list(loaded.search(query, k=40)) == list(whole.search(query, k=40))


def test_postings_are_built_once_and_never_by_link(tmp_path, monkeypatch):
    calls, build_postings = [], text.build_postings
    monkeypatch.setattr(
        text, "build_postings", lambda *args: calls.append(1) or build_postings(*args)
    )
    index = link({name: column[:40] for name, column in TABLE.items()}).index
    assert not calls
    index.search(WORDS[0])
    index.save(tmp_path / "index")
    FusedIndex.load(tmp_path / "index").search(WORDS[0])
    assert len(calls) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda postings: {"rows": postings.rows + 1},
        lambda postings: {"counts": postings.counts | 0xF0},
        lambda postings: {"starts": postings.starts[::-1].copy()},
        lambda postings: {"term_offsets": postings.term_offsets + 1},
        lambda postings: {"lengths": postings.lengths[1:]},
    ],
)
def test_postings_that_point_outside_their_arrays_are_rejected(
    index, change, tmp_path, monkeypatch
):
    build_postings = text.build_postings

    def build_invalid_postings(*arguments):
        postings = build_postings(*arguments)
        return replace(postings, **change(postings))

    monkeypatch.setattr(text, "build_postings", build_invalid_postings)
    with pytest.raises(CorruptIndexError, match="postings"):
        index.save(tmp_path / "index")  # which reads the segment back


def test_a_removed_record_leaves_no_term_and_no_query(index, tmp_path):
    index.add(
        {**Records({"sku": ["new"], "name": ["uniquesecret"]}), "vector": VECTORS[0]}, ["new"]
    )
    index.remember(queries=["private question", "other"], query_pairs=[(0, "new"), (1, "s1")])
    index.save(tmp_path / "index")

    def read_files():
        return b"".join(path.read_bytes() for path in (tmp_path / "index").glob("*.h5"))

    assert b"uniquesecret" in read_files() and b"private question" in read_files()
    index.remove(["new"])
    assert not len(index.search("uniquesecret"))
    index.compact()
    index.save()
    assert b"uniquesecret" not in read_files() and b"private question" not in read_files()
    [path] = (tmp_path / "index").glob("segment-*")
    with h5py.File(path) as file:
        assert len(file["postings.lengths"]) == COUNT


def test_a_logged_query_finds_its_click_until_it_is_forgotten(index, tmp_path):
    index.retrain(queries=["cold box", WORDS[0]], query_pairs=[(0, "s7"), (1, "s9", True)])
    index.save(tmp_path / "index")
    index = FusedIndex.load(tmp_path / "index")
    assert index.search("Cold box").ids.tolist() == [["s7"]]
    assert not len(index.search("cold box", ids=["s1"]))
    assert index.search(WORDS[0]).ids[0, 0] == "s9"
    index.forget_queries(["cold box"])
    index.save()
    assert not len(index.search("cold box")) and index.info()["n_queries"] == 1
    assert not any(b"cold box" in path.read_bytes() for path in (tmp_path / "index").iterdir())


def test_an_index_without_items_has_no_hits(empty_index, index):
    index.remove(index.ids())
    for query in (
        "xk1007",
        ["xk1007"] * 2,
        {"record": "a", "vector": VECTORS[0]},
        select_items([0]),
    ):
        assert not list(empty_index.search(query)) and not list(index.search(query))
    empty_index.warm_up()


def test_invalid_text_queries_are_rejected(index):
    with pytest.raises(InputError, match="query 1 is None"):
        index.search(["a", None])
    with pytest.raises(StateError, match="ranked by relevance"):
        index.search({"vector": VECTORS[0]}, min_probability=0.5)
    with pytest.raises(InputError, match="holds no records"):
        FusedIndex(16, "lsh").train(VECTORS).search("text")


@settings(max_examples=300)
@given(st.text("aZ09-/.,'(\")!?+#éЖ’½ß", min_size=1, max_size=7))  # noqa: RUF001
def test_a_query_token_is_normalized_as_a_cell_is(token):
    expected = normalize_column(np.array([token], object))[0].as_py().split()
    assert RecordTextExtractor({}).parse_query(token).words == expected


def test_product_names_find_their_matches_first(data_directory):
    directory = data_directory / "records" / "abt-buy-whole"
    left, matches = (pd.read_csv(directory / f"{name}.csv") for name in ("left", "matches"))
    records = Records(directory / "right.csv")
    index = FusedIndex().train(records)
    index.add(records)
    hits = index.search(left.set_index("id")["name"][matches["a"]].tolist(), k=1)
    assert (hits.ids[:, 0] == matches["b"]).mean() > 0.935

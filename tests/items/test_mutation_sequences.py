"""Any sequence of mutations, commits and reloads agrees with a dict and brute-force search."""

import operator
import shutil
import tempfile
from datetime import date
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from fusedindex import FusedIndex
from fusedindex.items import segment
from fusedindex.storage import filesystem

ORDER_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
OPERANDS = {
    "brand": st.sampled_from(["", "a", "a\0", "ab", "b", "猫", "007"]),
    "price": st.integers(-3, 3) | st.sampled_from([-0.5, 0.5, 2.0]),
    "sold": st.booleans(),
    "day": st.dates(date(1969, 12, 30), date(1970, 1, 2)),
    "tags": st.sampled_from(["", "a", "猫"]),
}
COLUMN_VALUES = {
    name: st.none() | (st.lists(operand, max_size=3) if name == "tags" else operand)
    for name, operand in OPERANDS.items()
}
COLUMN_NAMES = st.lists(st.sampled_from(list(OPERANDS)), unique=True)
IDS = {"text": st.text("07a猫\0/", max_size=2), "integer": st.integers(-3, 40)}
CODES = st.integers(0, 2**16 - 1).map(lambda code: code & 0x8307)  # few distinct, so many ties


def make_predicate_strategy(name):
    value = st.none() | OPERANDS[name]
    operators = ["!="] if name == "tags" else [*ORDER_OPERATORS, "!="]
    comparisons = st.dictionaries(st.sampled_from(operators), OPERANDS[name], max_size=2)
    return value | st.lists(value, max_size=3) | comparisons


PREDICATES = {name: make_predicate_strategy(name) for name in OPERANDS}


def pack_codes(codes):
    return np.array(codes, "<u2").view(np.uint8).reshape(-1, 2)


def draw_metadata(draw, row_count):
    return {
        name: draw(st.lists(COLUMN_VALUES[name], min_size=row_count, max_size=row_count))
        for name in draw(COLUMN_NAMES)
    }


def evaluate_predicate(value, predicate):
    elements = (value or [None]) if isinstance(value, list) else [value]
    if not isinstance(predicate, dict):
        operands = predicate if isinstance(predicate, list) else [predicate]
        return any(operand in elements for operand in operands)
    return all(
        operand not in elements
        if symbol == "!="
        else value is not None and ORDER_OPERATORS[symbol](value, operand)
        for symbol, operand in predicate.items()
    )


def evaluate_filter(metadata, where):
    if isinstance(where, list):
        return any(evaluate_filter(metadata, branch) for branch in where)
    return all(evaluate_predicate(metadata.get(name), where[name]) for name in where)


class MutationMachine(RuleBasedStateMachine):
    @initialize(id_type=st.sampled_from(list(IDS)), has_many_segments=st.booleans())
    def create_index(self, id_type, has_many_segments):
        self.patch = pytest.MonkeyPatch()
        self.patch.setattr(filesystem, "flush_file", lambda descriptor: None)  # for speed
        if has_many_segments:
            self.patch.setattr(segment, "SMALL_SEGMENT_COST", 0)
            self.patch.setattr(segment, "MERGE_RATIO", 0.5)
        self.id_type = id_type
        self.next_id = 0
        self.column_names = set()
        self.items = {}  # id -> (code, metadata), in insertion order
        self.directory = Path(tempfile.mkdtemp())
        self.index = FusedIndex(16)
        self.index.save(self.directory)
        self.reader = FusedIndex.load(self.directory)

    def teardown(self):
        if hasattr(self, "directory"):
            self.patch.undo()
            self.index = self.reader = None  # Windows cannot delete a mapped file
            shutil.rmtree(self.directory)

    def insert_items(self, draw, expected_ids, ids_argument, upsert):
        row_count = len(expected_ids)
        codes = draw(st.lists(CODES, min_size=row_count, max_size=row_count))
        metadata = draw_metadata(draw, row_count)
        self.index.add_codes(pack_codes(codes), ids_argument, metadata, upsert=upsert)
        for row, item_id in enumerate(expected_ids):
            self.items.pop(item_id, None)
            self.items[item_id] = (codes[row], {name: metadata[name][row] for name in metadata})
            self.column_names |= set(metadata)
            if self.id_type == "integer":
                self.next_id = max(self.next_id, item_id + 1)

    def draw_stored_ids(self, draw):
        return draw(st.lists(st.sampled_from(list(self.items)), min_size=1, unique=True))

    def draw_filter(self, draw):
        if branch_count := draw(st.sampled_from([None, None, 1, 2])):
            return [self.draw_conjunction(draw) for _ in range(branch_count)]
        return self.draw_conjunction(draw)

    def draw_conjunction(self, draw):
        names = sorted(self.column_names)
        return {name: draw(PREDICATES[name]) for name in names if draw(st.booleans())}

    def rank_items(self, query, where, excluded_id=None):
        """Return the (distance, id) of each item that matches `where`, nearest first."""
        hits = [
            ((query ^ code).bit_count(), item_id)
            for item_id, (code, metadata) in self.items.items()
            if item_id != excluded_id and evaluate_filter(metadata, where)
        ]
        return sorted(hits, key=operator.itemgetter(0))

    @rule(data=st.data(), upsert=st.booleans())
    def add_items(self, data, upsert):
        ids = data.draw(st.lists(IDS[self.id_type], unique=True, max_size=12))
        ids = [item_id for item_id in ids if upsert or item_id not in self.items]
        self.insert_items(data.draw, ids, ids, upsert)

    @precondition(lambda self: self.id_type == "integer")
    @rule(data=st.data(), count=st.integers(1, 12))
    def add_with_default_ids(self, data, count):
        self.insert_items(data.draw, range(self.next_id, self.next_id + count), None, False)

    @precondition(lambda self: self.items)
    @rule(data=st.data(), remove_all=st.sampled_from([False] * 5 + [True]))
    def remove_items(self, data, remove_all):
        ids = list(self.items) if remove_all else self.draw_stored_ids(data.draw)
        self.index.remove(ids)
        for item_id in ids:
            del self.items[item_id]
            assert item_id not in self.index

    @precondition(lambda self: self.items)
    @rule(data=st.data())
    def set_metadata(self, data):
        ids = self.draw_stored_ids(data.draw)
        metadata = draw_metadata(data.draw, len(ids))
        self.index.set_metadata(ids, metadata)
        self.column_names |= set(metadata)
        for name, values in metadata.items():
            for item_id, value in zip(ids, values, strict=True):
                _, item_metadata = self.items[item_id]
                item_metadata[name] = value

    @rule()
    def compact_index(self):
        self.index.compact()
        assert self.index.info()["segments"] == bool(self.items)

    @rule(reload=st.booleans())
    def save_index(self, reload):
        self.index.save()
        self.reader.refresh()
        self.assert_contents(self.reader)
        if reload:
            self.index = FusedIndex.load(self.directory)
            self.index.verify()

    @rule(data=st.data(), query=CODES, k=st.integers(1, 30), radius=st.integers(0, 6))
    def search_codes(self, data, query, k, radius):
        where = self.draw_filter(data.draw)
        ranking = self.rank_items(query, where)
        hits = self.index.search_codes(pack_codes([query]), k, where=where)
        assert list(zip(hits.distances[0], hits.ids[0], strict=True)) == ranking[:k]
        [hits] = self.index.search_codes_radius(pack_codes([query]), radius, where=where)
        expected = [(distance, item_id) for distance, item_id in ranking if distance <= radius]
        assert list(zip(hits.distances, hits.ids, strict=True)) == expected

    @precondition(lambda self: self.items)
    @rule(data=st.data(), k=st.integers(1, 30), radius=st.integers(0, 6))
    def search_neighbors(self, data, k, radius):
        ids = self.draw_stored_ids(data.draw)
        where = self.draw_filter(data.draw)
        rankings = [self.rank_items(self.items[item_id][0], where, item_id) for item_id in ids]
        width = min(k, *map(len, rankings))
        hits = self.index.neighbors(ids, k, where=where)
        assert hits.ids.tolist() == [[hit[1] for hit in ranking[:width]] for ranking in rankings]
        assert hits.distances.tolist() == [
            [hit[0] for hit in ranking[:width]] for ranking in rankings
        ]
        results = self.index.neighbors_radius(ids, radius, where=where)
        assert [result.ids.tolist() for result in results] == [
            [item_id for distance, item_id in ranking if distance <= radius] for ranking in rankings
        ]

    @rule(data=st.data(), radius=st.integers(0, 2))
    def find_duplicate_pairs(self, data, radius):
        where = self.draw_filter(data.draw)
        selected = [
            (item_id, code)
            for item_id, (code, metadata) in self.items.items()
            if evaluate_filter(metadata, where)
        ]
        expected = [
            (first_id, second_id, distance)
            for row, (first_id, first_code) in enumerate(selected)
            for second_id, second_code in selected[row + 1 :]
            if (distance := (first_code ^ second_code).bit_count()) <= radius
        ]
        assert sorted(self.index.duplicate_pairs(radius, where=where)) == sorted(expected)

    @invariant()
    def check_index(self):
        self.assert_contents(self.index)

    def assert_contents(self, index):
        ids = list(self.items)
        assert len(index) == len(ids)
        assert index.ids().tolist() == ids
        expected_codes = pack_codes([code for code, _ in self.items.values()])
        assert np.array_equal(index.codes(ids), expected_codes)
        assert index.metadata(ids) == {
            name: [metadata.get(name) for _, metadata in self.items.values()]
            for name in self.column_names
        }


TestMutations = MutationMachine.TestCase
TestMutations.settings = settings(max_examples=60, stateful_step_count=40)

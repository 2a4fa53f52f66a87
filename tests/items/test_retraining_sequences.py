"""With `keep_features`, any sequence of mutations and retrainings agrees with a dict."""

import shutil
import tempfile

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from scipy import sparse

from fusedindex import FusedIndex
from fusedindex.items import segment
from fusedindex.storage import filesystem

WIDTHS = {"dense": 5, "sparse": 9, "added": 3}
TRAINING_ITEM_COUNT = 30


def compute_cosine(first, second):
    return first @ second / (np.linalg.norm(first) * np.linalg.norm(second))


def stack_features(items, names):
    arrays = {name: np.array([item[name] for item in items]) for name in names}
    if "sparse" in arrays:
        arrays["sparse"] = sparse.csr_array(arrays["sparse"])
    return arrays


class RetrainingMachine(RuleBasedStateMachine):
    @initialize(has_many_segments=st.booleans())
    def create_index(self, has_many_segments):
        self.patch = pytest.MonkeyPatch()
        self.patch.setattr(filesystem, "flush_file", lambda descriptor: None)  # for speed
        if has_many_segments:
            self.patch.setattr(segment, "SMALL_SEGMENT_COST", 0)
            self.patch.setattr(segment, "MERGE_RATIO", 0.5)
        self.rng = np.random.default_rng(0)
        self.feature_names = ["dense", "sparse"]
        self.items = {}  # id -> every feature of `WIDTHS`, including one that the index lacks
        self.labelled_pairs = set()
        self.directory = tempfile.mkdtemp()
        training_items = [self.make_item() for _ in range(TRAINING_ITEM_COUNT)]
        self.index = FusedIndex(16, "lsh", keep_features=True)
        self.index.train(stack_features(training_items, self.feature_names))
        self.index.save(self.directory)
        self.reader = FusedIndex.load(self.directory)
        self.saved_state = ({}, list(self.feature_names))

    def teardown(self):
        if hasattr(self, "directory"):
            self.patch.undo()
            self.index.close()
            self.reader.close()
            shutil.rmtree(self.directory)

    def make_item(self):
        return {name: self.rng.normal(size=width) for name, width in WIDTHS.items()}

    @rule(ids=st.lists(st.integers(0, 30), min_size=1, max_size=8, unique=True))
    def upsert_items(self, ids):
        items = [self.make_item() for _ in ids]
        metadata = {"odd": [item_id % 2 for item_id in ids]}
        self.index.upsert(stack_features(items, self.feature_names), ids, metadata)
        for item_id, item in zip(ids, items, strict=True):
            self.items.pop(item_id, None)
            self.items[item_id] = item

    @precondition(lambda self: self.items)
    @rule(data=st.data())
    def remove_items(self, data):
        ids = data.draw(st.sets(st.sampled_from(list(self.items)), min_size=1))
        self.index.remove(ids)
        for item_id in ids:
            del self.items[item_id]
        self.labelled_pairs = {pair for pair in self.labelled_pairs if not pair & ids}

    @rule()
    def compact_index(self):
        self.index.compact()

    @precondition(lambda self: len(self.items) > 3)
    @rule(n_bits=st.sampled_from([None, 8, 64]), adds_feature=st.booleans())
    def retrain_index(self, n_bits, adds_feature):
        pairs = self.index.questions(2)
        self.labelled_pairs |= set(map(frozenset, pairs))
        added = stack_features(self.items.values(), ["added"]) if adds_feature else None
        self.index.retrain(pairs=[(*pair, None) for pair in pairs], features=added, n_bits=n_bits)
        if adds_feature:
            self.feature_names = list(WIDTHS)
        expected_codes = self.index.encode(self.index.features() | (added or {}))
        assert np.array_equal(self.index.codes(), expected_codes)

    @rule()
    def list_unlabelled_pairs(self):
        count = len(self.items)
        unlabelled_pairs = set(map(frozenset, self.index.questions(count**2)))
        assert len(unlabelled_pairs) + len(self.labelled_pairs) == count * (count - 1) // 2
        assert not unlabelled_pairs & self.labelled_pairs

    @rule(reload=st.booleans())
    def save_index(self, reload):
        self.index.save()
        self.assert_contents(self.reader, *self.saved_state)
        self.saved_state = (dict(self.items), list(self.feature_names))
        self.reader.refresh()
        self.assert_contents(self.reader, *self.saved_state)
        if reload:
            self.index = FusedIndex.load(self.directory)
            self.index.verify()

    @invariant()
    def check_index(self):
        self.assert_contents(self.index, self.items, self.feature_names)

    def assert_contents(self, index, items, feature_names):
        assert index.ids().tolist() == list(items)
        query = self.make_item()
        query_features = stack_features([query], feature_names)
        for where in (None, {"odd": 1}) if items else (None,):
            hits = index.search(query_features, 99, where=where)
            expected_scores = {
                item_id: np.mean(
                    [compute_cosine(item[name], query[name]) for name in feature_names]
                )
                for item_id, item in items.items()
                if item_id % 2 or not where
            }
            scores = dict(zip(hits.ids[0].tolist(), hits.scores[0], strict=True))
            assert scores == pytest.approx(expected_scores, abs=0.01)


TestRetraining = RetrainingMachine.TestCase
TestRetraining.settings = settings(max_examples=25, stateful_step_count=25)

"""The `Learner` base class, its input (`TrainingSet`) and its output (`Embedding`).

A new learner is one class in `learners.py`, and one line in `candidates.py`:

    @dataclass(frozen=True)
    class FirstColumns(Learner):
        count: int

        def fit(self, training_set: TrainingSet) -> Embedding:
            weights = np.eye(training_set.column_count)[:, : self.count]
            return training_set.create_embedding(Hashes((Block(training_set.views, weights),)))
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fusedindex.encoding.projection import Hashes, View, apply_softmax
from fusedindex.hashing.masking import mask_weights
from fusedindex.hashing.sample import Sample, count_columns
from fusedindex.hashing.spaces import Whitening
from fusedindex.matching.labels import Labels
from fusedindex.training.auto.preprocessing import Preprocessing
from fusedindex.training.sampling import sample_rows
from fusedindex.types import Floats, Rows

MAX_SUBSET_ITEMS = 4000
MAX_NARROW_COLUMNS = 3072  # with more, a hidden layer is too large and a `Space` omits too much


@dataclass(frozen=True)
class Learner(ABC):
    """An algorithm that learns a real-valued embedding, which a `Binarizer` turns into bits.

    A subclass is a frozen dataclass of its hyperparameters. If it is selected, `info()["chosen"]`
    shows its lowercased class name and its non-zero fields, and the index saves them.
    """

    @abstractmethod
    def fit(self, training_set: TrainingSet) -> Embedding:
        """Learn from `training_set`, and return the result of its `create_embedding`."""

    def is_applicable(self, training_set: TrainingSet) -> bool:
        """Return whether this learner should be tried on `training_set`."""
        return True

    def predicts_held_out_points(self, training_set: TrainingSet) -> bool:
        """Return whether the embedding's `points` are logits, each as if its item were left out.

        If so, the learner needs no fold. As the first of its task type, it is then not contested.
        """
        return False

    @property
    def score_penalty(self) -> float:
        """Subtracted from the holdout score, for costs or benefits that a fold cannot measure."""
        return 0.0


@dataclass(frozen=True)
class Embedding:
    """Real-valued outputs whose angles a code should preserve.

    hashes: the map from features to the outputs.
    points: (n_subset_items, n_outputs), the outputs of `TrainingSet.subset`.
    is_ordered: whether the outputs are in descending order of importance.
    temperature: unless it is 0, the outputs are logits, whose softmax is best cut at about this.
    """

    hashes: Hashes
    points: Floats
    is_ordered: bool = False
    temperature: float = 0.0

    @property
    def has_logits(self) -> bool:
        """Whether the outputs are the logits of classes."""
        return self.temperature > 0

    def soften_logits(self, temperature: float) -> Embedding:
        """Return the softmax of the logits at `temperature`."""
        hashes = self.hashes.scale_projections(1 / temperature)
        hashes = replace(hashes, activation="softmax", temperature=temperature)
        return replace(self, hashes=hashes, points=apply_softmax(self.points / temperature))

    def truncate_outputs(self, max_count: int) -> Embedding:
        """Return the first `max_count` outputs, or all if they are not ordered."""
        if not self.is_ordered or max_count >= self.points.shape[1]:
            return self
        hashes = self.hashes.select_bits(np.arange(max_count))
        return replace(self, hashes=hashes, points=self.points[:, :max_count])


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """A sample and its preprocessing, with caches for the results that candidates share."""

    sample: Sample
    preprocessing: Preprocessing
    seed: int
    whitening_cache: dict[int, Whitening] = field(default_factory=dict)  # by hidden unit count
    _embedding_cache: dict[Learner, Embedding] = field(default_factory=dict)

    @property
    def labels(self) -> Labels:
        return self.sample.require_supervision("this learner").as_labels()

    @property
    def views(self) -> tuple[View, ...]:
        """The views of the informative features."""
        informative_features = self.preprocessing.informative_features
        return tuple(
            view for view in self.preprocessing.views if view.feature in informative_features
        )

    @property
    def column_count(self) -> int:
        """The total number of columns of `views`."""
        return count_columns(self.views)

    @property
    def is_wide(self) -> bool:
        """Whether there are very many columns, as with word counts."""
        return self.column_count > MAX_NARROW_COLUMNS

    @cached_property
    def subset_rows(self) -> Rows:
        """At most `MAX_SUBSET_ITEMS` rows in random order, to which hyperplanes are fitted."""
        rng = self.create_rng()
        rows = sample_rows(len(self.sample), self.sample.labels, MAX_SUBSET_ITEMS, rng)
        return rng.permutation(rows)

    @cached_property
    def subset(self) -> Sample:
        """The items at `subset_rows`."""
        return self.sample.take_rows(self.subset_rows)

    def limit_items(self, max_count: int) -> TrainingSet:
        """Return this training set or, if it is larger, one of `max_count` of its items."""
        if len(self.sample) <= max_count:
            return self
        rows = sample_rows(len(self.sample), self.sample.labels, max_count, self.create_rng())
        return TrainingSet(self.sample.take_rows(rows), self.preprocessing, self.seed)

    def create_rng(self) -> np.random.Generator:
        """Return a generator in the same state on every call, so that candidates compare fairly."""
        return np.random.default_rng(self.seed)

    def get_embedding(self, learner: Learner) -> Embedding:
        """Return the embedding of `learner`, which is fitted on the first call."""
        if learner not in self._embedding_cache:
            self._embedding_cache[learner] = learner.fit(self)
        return self._embedding_cache[learner]

    def set_embedding(self, learner: Learner, embedding: Embedding) -> None:
        """Make `get_embedding` return `embedding` for `learner`."""
        self._embedding_cache[learner] = embedding

    def create_embedding(self, hashes: Hashes, is_ordered: bool = False) -> Embedding:
        """Mask the learned `hashes` and apply them, so that hyperplanes fit the stored weights."""
        hashes = mask_weights(hashes, self.sample)
        return Embedding(hashes, self.subset.compute_projections([hashes]), is_ordered)

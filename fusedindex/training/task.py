"""Inferring the type of retrieval task from the supervision. No other module decides that."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

import numpy as np

from fusedindex.batch import compute_fingerprints
from fusedindex.hashing.families import Discriminant
from fusedindex.hashing.sample import Sample
from fusedindex.matching.labels import Labels, Pairs
from fusedindex.training.evaluator import RankingEvaluator, normalize_rows
from fusedindex.training.sampling import sample_rows
from fusedindex.training.splits import MAX_ENTITY_SIZE, has_entity_groups, split_rows
from fusedindex.types import Bits, Floats, Rows

# The mean average precision below which matches are not each other's nearest neighbours.
MIN_ENTITY_PRECISION = 0.35
DOWNSAMPLED_GROUP_SIZE = 4 * MAX_ENTITY_SIZE
MAX_FRAGMENT_SIZE_RATIO = 0.25  # of a typical class: a smaller group may be a fragment of any class
MIN_SUBSET_SIZE = 20  # to train without the other items

# Beyond any of these, the items that pairs join into classes are trained on without the others.
MAX_MEMBER_FRACTION = 0.7
MAX_MEMBER_COUNT = 6000
MAX_FRAGMENT_COUNT = 256

PROBE_ITEM_COUNT = 1200
PROBE_DIMENSION = 256
PROBE_BIT_COUNT = 256
PROBE_HOLDOUT_FRACTION = 0.4
MIN_PROBE_QUERIES = 8  # few suffice, because entities and classes score far apart

MAX_RANKED_ITEMS = 8000
LEADING_RANK_COUNT = 6
MAX_FIRST_FRACTION = 0.5


class TaskType(Enum):
    """The values say what a holdout score measures, and are saved as `finding` in `info()`."""

    NEIGHBOURS = "nearest float vectors"  # there are no labels
    CLASSES = "new items"  # of the classes in the training set
    GROUPS = "new groups"  # entities, or classes that are not in the training set
    SPARSE_PAIRS = "listed matches"  # a few pairs out of broad classes


@dataclass(frozen=True)
class Task:
    """A task type, and the items to train on for it.

    sample: distinct items, with `Labels` or no supervision.
    has_complete_labels: whether most matches in `sample` are known. If not, a precision misleads.
    max_scorer_queries: the number of queries per fold that a scorer is fitted to.
    partly_labelled_sample: set if pairs leave the class of many items unknown, so that `sample`
        omits them. It has all the items.
    may_have_classes: whether what seem to be entities may be a few pairs out of small classes.
    """

    sample: Sample
    task_type: TaskType
    has_complete_labels: bool = True
    max_scorer_queries: int = 800
    partly_labelled_sample: Sample | None = None
    may_have_classes: bool = False

    def prepare_sample(self, other: Sample) -> Sample:
        """Return the items of `other` to train on for the same task."""
        sample = deduplicate_sample(other)
        if self.task_type is TaskType.CLASSES:
            return _select_class_members(sample, isinstance(other.supervision, Pairs))
        return sample


def infer_task(sample: Sample, rng: np.random.Generator) -> Task:
    """Return the task that the supervision of `sample` describes."""
    is_from_pairs = isinstance(sample.supervision, Pairs)
    sample = deduplicate_sample(sample)
    labels = sample.labels
    if labels is None or not labels.has_match.any():  # exact copies match under any code
        return Task(replace(sample, supervision=None), TaskType.NEIGHBOURS)

    if has_entity_groups(labels):
        group_sizes = _get_group_sizes(labels)
        is_in_class = group_sizes > MAX_ENTITY_SIZE
        is_in_entity = (group_sizes > 1) & ~is_in_class
        probe = _MatchProbe()
        if is_from_pairs:
            probe = _probe_matches(_select_items(sample, ~is_in_class), rng)
        if probe.are_near:
            # Drop most items of any group that would outweigh the others.
            is_retained = rng.random(len(sample)) * group_sizes < DOWNSAMPLED_GROUP_SIZE
            entities = _select_items(sample, is_retained)
            return Task(entities, TaskType.GROUPS, may_have_classes=probe.are_exchangeable)
        class_count = len(np.unique(labels.groups[is_in_class]))
        if is_in_class.sum() < is_in_entity.sum() or class_count < 2:
            return Task(sample, TaskType.SPARSE_PAIRS, has_complete_labels=False)

    if sample.open_set:
        return Task(_select_items(sample, labels.has_match), TaskType.GROUPS, not is_from_pairs)
    members = _select_class_members(sample, is_from_pairs)
    task = Task(members, TaskType.CLASSES, not is_from_pairs)
    if is_from_pairs and _needs_other_items(members, len(sample)):
        return replace(task, partly_labelled_sample=sample)
    return task


def deduplicate_sample(sample: Sample) -> Sample:
    """Return the first of each set of equal items in `sample`, with any pairs converted to labels.

    Repeated and blank items would otherwise outweigh the rest, and be on both sides of a split.
    """
    sample = replace(sample, supervision=sample.labels, count_bits=None)
    first_rows = np.sort(np.unique(compute_fingerprints(sample.arrays), return_index=True)[1])
    return sample if len(first_rows) == len(sample) else sample.take_rows(first_rows)


def _get_group_sizes(labels: Labels) -> Rows:
    """Return the size of each item's group."""
    return np.bincount(labels.groups)[labels.groups]


def _select_class_members(sample: Sample, is_from_pairs: bool) -> Sample:
    """Drop the items whose class is unknown: those without a match, and isolated pairs."""
    assert sample.labels is not None
    group_sizes = _get_group_sizes(sample.labels)
    is_in_class = group_sizes > MAX_ENTITY_SIZE
    typical_size = np.median(group_sizes[is_in_class]) if is_in_class.any() else np.inf
    is_small = ~is_in_class & (group_sizes < MAX_FRAGMENT_SIZE_RATIO * typical_size)
    is_fragment = is_small & is_from_pairs
    return _select_items(sample, sample.labels.has_match & ~is_fragment)


def _needs_other_items(members: Sample, item_count: int) -> bool:
    """Return whether the classes that `members` have from pairs are worth inferring for others."""
    assert members.labels is not None
    return (
        len(members) < min(MAX_MEMBER_FRACTION * item_count, MAX_MEMBER_COUNT)
        and members.labels.members.shape[1] <= MAX_FRAGMENT_COUNT
    )


def _select_items(sample: Sample, mask: Bits) -> Sample:
    """Return the items in `mask`, or all of `sample` if those are too few to train on."""
    if mask.all() or np.count_nonzero(mask) < MIN_SUBSET_SIZE:
        return sample
    subset = sample.take_rows(np.flatnonzero(mask))
    assert subset.labels is not None
    return subset if subset.labels.members.shape[1] > 1 else sample


class _MatchProbe(NamedTuple):
    """How a cheap code ranks held-out matches.

    are_near: they are among the nearest items, as an entity's records would be.
    are_exchangeable: they are no nearer than the other near items, which may be of their class.
    """

    are_near: bool = True
    are_exchangeable: bool = False


def _probe_matches(sample: Sample, rng: np.random.Generator) -> _MatchProbe:
    sample = sample.take_rows(sample_rows(len(sample), sample.labels, MAX_RANKED_ITEMS, rng))
    assert isinstance(sample.supervision, Labels)
    groups = sample.supervision.groups
    probe_rows = sample_rows(len(sample), sample.labels, PROBE_ITEM_COUNT, rng)
    training_rows, holdout_rows = (
        probe_rows[rows] for rows in split_rows(groups[probe_rows], PROBE_HOLDOUT_FRACTION, rng)
    )
    training = sample.take_rows(training_rows)
    holdout = sample.take_rows(holdout_rows)
    evaluator = RankingEvaluator.from_sample(holdout, (), rng)
    if evaluator.query_count < MIN_PROBE_QUERIES or not training.has_variation():
        return _MatchProbe()
    family = Discriminant(n_directions=PROBE_DIMENSION, n_landmarks=PROBE_DIMENSION)
    parts = (family.hashes(training, PROBE_BIT_COUNT, rng),)
    precision = evaluator.evaluate_code(parts, holdout).compute_mean_average_precision()
    if precision < MIN_ENTITY_PRECISION:
        return _MatchProbe(are_near=False)
    points = normalize_rows(sample.compute_projections(parts))
    query_rows = holdout_rows[evaluator.query_rows]
    return _MatchProbe(are_exchangeable=_are_matches_exchangeable(points, groups, query_rows))


def _are_matches_exchangeable(points: Floats, groups: Rows, query_rows: Rows) -> bool:
    """Return whether few of the matches among a query's nearest other items precede them all."""
    cosines = points[query_rows] @ points.T
    cosines[np.arange(len(query_rows)), query_rows] = -np.inf
    is_match = groups[query_rows, None] == groups
    leading_cosines = np.sort(np.where(is_match, -np.inf, cosines))[:, -LEADING_RANK_COUNT:]
    leading_count = np.count_nonzero(is_match & (cosines > leading_cosines[:, :1]))
    first_count = np.count_nonzero(is_match & (cosines > leading_cosines[:, -1:]))
    return bool(first_count < MAX_FIRST_FRACTION * leading_count)

"""The expected precision and recall of links or groups, over all their pairs of rows."""

from typing import NamedTuple

import numpy as np

from fusedindex.encoding.calibration import Estimate
from fusedindex.matching.clustering import Clustering
from fusedindex.matching.pairs import UNSURE
from fusedindex.matching.scorer import to_probabilities
from fusedindex.records.candidates import ScoredPairs
from fusedindex.types import Bits, Floats, Rows

MIN_ANSWERS = 20  # with which both estimates are given
_DOUBTFUL_LOG_ODDS = 2.0  # on either side of 0
_MAX_DOUBTFUL_SHARE = 0.15  # of the found pairs
_MIN_WARNING_PAIRS = 20
# Errors in several columns come together more often than the model assumes, so it is too sure that
# two groups differ.
_MISS_TEMPERATURE = 1.3
_INFORMATIVE_SHARE = 0.25  # of a table's records


class PairCounts(NamedTuple):
    """Numbers of pairs of rows.

    found: that are linked, or are in one group.
    correct, missed: the expected true matches among those, and among all the others.
    doubtful: that share a rare value, and may be either a match or merely related.
    """

    found: float
    correct: float
    missed: float
    doubtful: int

    @property
    def has_many_uncertain_pairs(self) -> bool:
        return self.doubtful > max(_MAX_DOUBTFUL_SHARE * self.found, _MIN_WARNING_PAIRS)

    def scale_to(self, found: float) -> PairCounts:
        """Return the counts for a part of the groups, which has `found` pairs."""
        share = found / self.found if self.found else 1
        correct, missed = self.correct * share, self.missed * share
        return PairCounts(found, correct, missed, round(self.doubtful * share))


def estimate_quality(counts: PairCounts, labelled_pairs: Rows) -> Estimate:
    """Return the precision and the recall, or the reason why they cannot be trusted."""
    if not counts.correct:
        return Estimate(withheld="no pair was found")
    answer_count = np.count_nonzero(labelled_pairs[:, 2] != UNSURE)
    if answer_count < MIN_ANSWERS and counts.doubtful > _MAX_DOUBTFUL_SHARE * counts.found:
        return Estimate(
            withheld=f"{counts.doubtful:,} pairs are in doubt, and an estimate then needs "
            f"{MIN_ANSWERS} labelled pairs"
        )
    return Estimate(
        counts.correct / counts.found, counts.correct / (counts.correct + counts.missed)
    )


def count_selected_pairs(
    scored: ScoredPairs, probabilities: Floats, is_one_to_one: bool = False
) -> PairCounts:
    """Return the counts for some pairs of rows of `scored`, which have these `probabilities`."""
    records = scored.records
    sizes = records.count_row_pairs(scored.pairs)
    if is_one_to_one:
        sizes = np.minimum(sizes, records.copy_counts[scored.pairs].min(axis=1))
    all_probabilities = to_probabilities(scored.log_odds)
    total = float(all_probabilities @ sizes)
    if records.left_count:
        total *= _estimate_undetected_factor(scored, all_probabilities)
    correct = float(probabilities.sum())
    doubtful = int(sizes @ (np.abs(scored.log_odds) < _DOUBTFUL_LOG_ODDS))
    return PairCounts(len(probabilities), correct, max(total - correct, 0), doubtful)


def _estimate_undetected_factor(scored: ScoredPairs, probabilities: Floats) -> float:
    """Return the ratio of all matches to those that the model sees.

    A record that says little may have a match that nothing reveals. So all of a table's records are
    assumed to have a match as often as its most informative ones.
    """
    records = scored.records
    comparator = scored.scorer.model.mixture.comparator
    information = np.concatenate(
        scored.reader.map_nodes(
            lambda batch, _: batch.get_comparer(comparator).compute_record_information()
        )
    )
    match_counts = np.bincount(scored.pairs.ravel(), probabilities.repeat(2), len(records))
    factor = 1.0
    for nodes in records.table_nodes:
        counts = np.minimum(match_counts[nodes[np.argsort(-information[nodes], kind="stable")]], 1)
        best = counts[: int(_INFORMATIVE_SHARE * len(nodes)) + 1]
        lowest_rate = best.mean() - 2 * best.std() / np.sqrt(len(best))
        factor *= max(lowest_rate / max(counts.mean(), 1e-9), 1)
    table_sizes = [len(nodes) for nodes in records.table_nodes]
    max_factor = min(table_sizes) / max(float(probabilities.sum()), 1e-9)
    return float(min(factor, max(max_factor, 1)))


def count_clustered_pairs(
    scored: ScoredPairs, clustering: Clustering, copy_probabilities: Floats, includes_copies: Bits
) -> tuple[PairCounts, Floats]:
    """Return the counts for `clustering`, and the probability that each node is in its group.

    copy_probabilities: (node_count,), that a node's copies match each other.
    includes_copies: (node_count,), whether they are in one group.
    """
    records = scored.records
    sizes = records.copy_counts.astype(float)
    copy_pair_counts = sizes * (sizes - 1) / 2
    found = copy_pair_counts @ includes_copies
    correct = copy_pair_counts @ (copy_probabilities * includes_copies)
    missed = copy_pair_counts @ (copy_probabilities * ~includes_copies)
    doubtful = 0.0
    node_probabilities = np.where(sizes > 1, copy_probabilities, 1.0)
    clusters = clustering.initial_clusters
    sizes = np.asarray(np.bincount(clusters, sizes, len(records)), float)
    certain_count = sizes @ (sizes - 1) / 2 - copy_pair_counts.sum()
    found, correct = found + certain_count, correct + certain_count

    # The pairs between two groups match with the probability at which the groups merged.
    for merges, log_odds in zip(clustering.merges, clustering.merge_log_odds, strict=True):
        probabilities, pair_counts = to_probabilities(log_odds), sizes[merges].prod(axis=1)
        found += pair_counts.sum()
        correct += pair_counts @ probabilities
        doubtful += pair_counts @ (log_odds < _DOUBTFUL_LOG_ODDS)
        # The doubt is about the members of the smaller group.
        smaller = np.take_along_axis(merges, sizes[merges].argmin(axis=1, keepdims=True), 1)[:, 0]
        cluster_probabilities = np.ones(len(records))
        cluster_probabilities[smaller] = probabilities
        node_probabilities = np.minimum(node_probabilities, cluster_probabilities[clusters])
        np.add.at(sizes, merges[:, 0], sizes[merges[:, 1]])
        targets = np.arange(len(records))
        targets[merges[:, 1]] = merges[:, 0]
        clusters = targets[clusters]

    pair_counts = sizes[clustering.neighbors].prod(axis=1)
    probabilities = to_probabilities(clustering.neighbor_log_odds / _MISS_TEMPERATURE)
    # A few large groups may decide the recall, so it is one standard deviation below its mean.
    variance = pair_counts**2 @ (probabilities * (1 - probabilities))
    missed += pair_counts @ probabilities + np.sqrt(variance)
    doubtful += pair_counts @ (clustering.neighbor_log_odds > -_DOUBTFUL_LOG_ODDS)
    return PairCounts(
        float(found), float(correct), float(missed), int(doubtful)
    ), node_probabilities

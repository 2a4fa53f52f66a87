"""The log-odds that two groups of records are one entity, from pairs of their members."""

from functools import partial
from typing import NamedTuple

import numpy as np

from fusedindex.matching.pairs import pack_pairs
from fusedindex.matching.scorer import to_probabilities
from fusedindex.records.batches import PairBatch
from fusedindex.records.candidates import ScoredPairs
from fusedindex.records.kernels import levels as level
from fusedindex.records.mixture import Evidence, to_match_log_odds
from fusedindex.records.model import PairScorer
from fusedindex.records.sorting import NODE_BITS, argsort_hashes
from fusedindex.types import Bits, Floats, Rows

_MAX_MEMBER_PAIRS = 9  # for two groups
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples are evenly spread
_POOLING_TEMPERATURE = 5.0  # at 0 a column counts by its best pair, and at infinity by the mean
_GROUP_PAIRS_PER_JOB = 2048
_MIN_PROBABILITY = 1e-7


class _MemberRuns(NamedTuple):
    """Consecutive pairs of members, with one run for each pair of groups.

    counts: the length of each run.
    known_log_odds: of each pair of members, or NaN where it is to be computed. None if all are.
    """

    counts: Rows
    known_log_odds: Floats | None


def score_groups(scored: ScoredPairs, group_pairs: Rows, groups: Rows) -> Floats:
    """Return the log-odds of the (n, 2) `group_pairs`, given the group of each node.

    They are those of the mean probability of the members' pairs. They are higher if pooling each
    column over those pairs gives more, since any member's value counts. A column in which all the
    members that have it conflict still counts in full. Groups that a constraint separates get -inf.
    """
    if not len(group_pairs):
        return np.empty(0)
    records, correction = scored.records, scored.scorer.model.correction
    # Only the scored candidates include competition.
    has_competition = correction is not None and correction.has_competition
    keys = pack_pairs(scored.pairs) if has_competition else None
    sizes = np.bincount(groups, minlength=len(groups))
    members, starts = argsort_hashes(groups, NODE_BITS), sizes.cumsum() - sizes

    def create_job(chunk: slice) -> tuple[Rows, _MemberRuns]:
        offsets, counts = _sample_members(sizes[group_pairs[chunk]])
        pairs = members[starts[group_pairs[chunk]].repeat(counts, axis=0) + offsets]
        if keys is None:
            return pairs, _MemberRuns(counts, None)
        indices = keys.searchsorted(pack_pairs(pairs)).clip(max=len(keys) - 1)
        is_scored = keys[indices] == pack_pairs(pairs)
        return pairs, _MemberRuns(counts, np.where(is_scored, scored.log_odds[indices], np.nan))

    chunks = scored.reader.list_pair_jobs(len(group_pairs), _GROUP_PAIRS_PER_JOB)
    score_members = partial(_score_member_pairs, scored.scorer)
    log_odds = np.concatenate(scored.reader.run_pair_jobs(score_members, chunks, create_job))
    return np.where(records.constraints.can_merge(group_pairs, groups), log_odds, -np.inf)


def _sample_members(sizes: Rows) -> tuple[Rows, Rows]:
    """Return the offsets of some pairs of members, and their number for each of (n, 2) `sizes`."""
    products = sizes.prod(axis=1)
    counts = np.minimum(products, _MAX_MEMBER_PAIRS)
    indices = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    first_sizes, second_sizes = sizes.repeat(counts, axis=0).T
    spread = (
        indices * first_sizes // _MAX_MEMBER_PAIRS,
        (indices * _GOLDEN_RATIO % 1 * second_sizes).astype(np.int64),
    )
    is_complete = (counts == products).repeat(counts)
    return np.where(is_complete, np.divmod(indices, second_sizes), spread).T, counts


def _score_member_pairs(scorer: PairScorer, batch: PairBatch, runs: _MemberRuns) -> Floats:
    """Return one log-odds for each of `runs`."""
    counts, known_log_odds = runs
    mixture, starts = scorer.model.mixture, counts.cumsum() - counts

    def pool_weights(weights: Floats, is_present: Bits) -> Floats:
        ratios = np.exp(weights / np.float32(_POOLING_TEMPERATURE)) * is_present
        totals = np.add.reduceat(ratios, starts, axis=-1)
        present_counts = np.add.reduceat(is_present, starts, axis=-1, dtype=np.float32)
        is_absent = present_counts == 0
        means = (totals + is_absent) / (present_counts + is_absent)
        return np.asarray(_POOLING_TEMPERATURE * np.log(means + np.float32(1e-30)))

    def average_log_odds(log_odds: Floats) -> Floats:
        means = np.add.reduceat(to_probabilities(log_odds.astype(float)), starts) / counts
        means = means.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        return np.asarray(np.log(means / (1 - means)))

    assessment = scorer.assess_pairs(batch)
    is_present = assessment.comparisons.levels != level.MISSING
    identity = mixture.comparator.profile.identity
    pooled = Evidence(
        pool_weights(assessment.evidence.weights, is_present),
        pool_weights(assessment.evidence.variant_weights, is_present[identity]),
        np.add.reduceat(assessment.evidence.source_weights, starts) / counts,
    )
    pooled_log_odds = to_match_log_odds(mixture.compute_class_log_odds(pooled))
    log_odds = average_log_odds(to_match_log_odds(assessment.class_log_odds))
    gains = np.maximum(pooled_log_odds - log_odds, 0)
    if scorer.model.correction is not None:
        pair_log_odds = scorer.compute_scores(batch, assessment)[1]
        if known_log_odds is not None:
            pair_log_odds = np.where(np.isnan(known_log_odds), pair_log_odds, known_log_odds)
        log_odds = average_log_odds(pair_log_odds)
    return np.asarray(log_odds + gains)

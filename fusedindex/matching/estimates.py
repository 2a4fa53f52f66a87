"""The precision and recall of scored pairs, in an index of another size than the training set.

The scorer's log-odds hold for the share of all pairs that matched in training. That share falls as
an index grows or has fewer duplicates. Expectation-maximization finds the present share, and with
it a correction to all log-odds. The scorer is least accurate where that correction is large, so an
estimate is only stated if it hardly depends on it.
"""

import numpy as np

from fusedindex.encoding.calibration import MATCHED_SHARE_BOUNDS, MAX_CALIBRATION_ITEMS, Estimate
from fusedindex.items.snapshot import Snapshot
from fusedindex.matching.scorer import to_probabilities
from fusedindex.types import Floats

LABELLED_LOG_ODDS = 30.0  # of a labelled match, and negated for a labelled non-match

_MIN_PAIR_COUNT = 20  # among fewer, a handful of chance pairs moves the precision too far
_MAX_PRECISION_CORRECTION = 0.08
_MAX_RECALL_CORRECTION = 0.12
_MAX_EM_ITERATIONS = 100
_CONVERGENCE_TOLERANCE = 0.01  # log-odds


def estimate_scored_pairs(snapshot: Snapshot, log_odds: Floats, item_count: int) -> Estimate:
    """Return the estimate for the pairs with positive `log_odds`, among `item_count` items.

    `log_odds` are those of all the candidate pairs, by the scorer of `snapshot`.
    """
    model = snapshot.trained_model
    found_count = int((log_odds > 0).sum())
    if model.calibration is None:
        return Estimate(withheld="training had too few matches to judge by")
    if found_count < _MIN_PAIR_COUNT:
        return Estimate(withheld=f"an estimate needs {_MIN_PAIR_COUNT} pairs, not {found_count}")
    # Labelled matches say nothing of how many of the other items have a match.
    is_labelled = log_odds >= LABELLED_LOG_ODDS
    unlabelled_count = max(item_count - 2 * int(is_labelled.sum()), 1)
    shift = _estimate_prior_shift(snapshot, log_odds[~is_labelled], unlabelled_count, item_count)
    precisions, recalls = _compute_accuracies(log_odds, shift)
    if np.ptp(precisions) > _MAX_PRECISION_CORRECTION or np.ptp(recalls) > _MAX_RECALL_CORRECTION:
        return Estimate(
            withheld=f"the match rate among these {item_count:,} items is too unlike training's "
            "for an estimate, and many pairs may be wrong: label some of questions(), and retrain"
        )
    # Both the found pairs and the matches that calibrated the scorer are samples.
    training_match_count = model.calibration.matches_per_item * model.summary["trained_on"]
    sample_size = 1 / (1 / found_count + 1 / max(training_match_count, 1))
    # The correction assumes that the candidates hold every match, so half of a gain counts.
    recall = float(min(recalls[1], recalls.mean()))
    return Estimate(
        _subtract_standard_error(float(precisions.min()), sample_size),
        _subtract_standard_error(recall, sample_size),
    )


def has_training_match_rate(snapshot: Snapshot, log_odds: Floats, item_count: int) -> bool:
    """Return whether the probabilities of the positive `log_odds` need hardly any correction."""
    if snapshot.trained_model.calibration is None or not (log_odds > 0).any():
        return True
    shift = _estimate_prior_shift(snapshot, log_odds, item_count, item_count)
    precisions, _ = _compute_accuracies(log_odds, shift)
    return bool(np.ptp(precisions) <= _MAX_PRECISION_CORRECTION)


def _subtract_standard_error(proportion: float, sample_size: float) -> float:
    return max(float(proportion - np.sqrt(proportion * (1 - proportion) / sample_size)), 0.0)


def _compute_accuracies(log_odds: Floats, shift: float) -> tuple[Floats, Floats]:
    """Return the precisions and recalls of the positive `log_odds`: without `shift`, and with."""
    probabilities = to_probabilities(np.array([log_odds, log_odds + shift]))
    found = probabilities[:, log_odds > 0]
    return found.mean(axis=1), found.sum(axis=1) / probabilities.sum(axis=1)


def _estimate_prior_shift(
    snapshot: Snapshot, log_odds: Floats, query_count: int, item_count: int
) -> float:
    """Return what to add to the `log_odds` of `query_count` items, out of `item_count`."""
    training_prior = _compute_training_prior(snapshot)
    shift = 0.0
    for _ in range(_MAX_EM_ITERATIONS):
        matched_count = max(2 * float(to_probabilities(log_odds + shift).sum()), 1)
        prior = _compute_prior_log_odds(matched_count / query_count, item_count)
        previous_shift, shift = shift, prior - training_prior
        if abs(shift - previous_shift) < _CONVERGENCE_TOLERANCE:
            break
    return shift


def _compute_training_prior(snapshot: Snapshot) -> float:
    """Return the prior log-odds to which the scorer of `snapshot` was fitted."""
    model = snapshot.trained_model
    assert model.calibration is not None
    training_count = model.summary["trained_on"]
    pool_count = min(training_count, MAX_CALIBRATION_ITEMS)
    # A sample of the training items prefers those that have matches.
    pool_share = 2 * model.calibration.matches_per_item * training_count / pool_count
    share = max(pool_share, _compute_reviewed_share(snapshot), MATCHED_SHARE_BOUNDS[0])
    return _compute_prior_log_odds(share, pool_count)


def _compute_reviewed_share(snapshot: Snapshot) -> float:
    """Return the share of the items in learned pairs that have a match, or 0 without a non-match.

    Given a non-match, the scorer is fitted to this share, not to that of all the training items.
    """
    if (store := snapshot.label_store) is None:
        return 0.0
    pairs = store.pairs[~np.isin(store.pairs[:, :2], store.unlearned_items).all(axis=1)]
    matched_items, non_match_items = (pairs[pairs[:, 2] == label, :2] for label in (1, 0))
    if not non_match_items.size:
        return 0.0
    return len(np.unique(matched_items)) / len(np.union1d(matched_items, non_match_items))


def _compute_prior_log_odds(matched_share: float, item_count: int) -> float:
    """Return the log-odds that an item has a match, per item that it could be confused with."""
    share = min(matched_share, MATCHED_SHARE_BOUNDS[1])
    return float(np.log(share / (1 - share) / item_count))

"""Whether the scorer's log-odds are true in an index as it is now."""

import math

from fusedindex.encoding.calibration import MAX_CALIBRATION_ITEMS
from fusedindex.items.application import get_application
from fusedindex.items.snapshot import Snapshot


def compute_log_growth(snapshot: Snapshot) -> float:
    """Return the logarithm of the number of items over the number that calibrated the scorer.

    A query's one match is that much less likely to be any given item. The result is 0 for classes,
    whose shares do not fall as an index grows, and for the verdicts of an application.
    """
    if not snapshot.scorer.has_competition or get_application(snapshot.description).is_verifying(
        snapshot
    ):
        return 0.0
    fitted_count = min(snapshot.trained_model.summary["trained_on"], MAX_CALIBRATION_ITEMS)
    return math.log(max(len(snapshot) / max(fitted_count, 1), 1))


def explain_missing_probabilities(snapshot: Snapshot) -> str | None:
    """Return why the hits of `snapshot`, which keeps features, have no probabilities, or None."""
    if not snapshot.scorer.is_calibrated:
        return "the index was not trained on enough pairs or labels to give any"
    if snapshot.scorer.has_partial_labels:
        return "the index's pairs list only some matches, and no non-match"
    return None

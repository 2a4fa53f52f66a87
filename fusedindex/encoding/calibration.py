"""The Hamming distances of duplicates: a default radius, and its precision and recall."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusedindex.types import Floats

MAX_CALIBRATION_ITEMS = 8000  # the size limit of the sample in which the scorer is fitted
MATCHED_SHARE_BOUNDS = (0.25, 0.9)  # of the queries that the scorer assumes to have a match
_MIN_MATCHES_FOR_ESTIMATE = 30  # held-out matches; a default radius needs fewer
_MAX_PRECISION_DIFFERENCE = 0.2  # between the two estimates, above which neither is reported
_F1_TOLERANCE = 1e-3  # relative to the best score, within which radii are tied


class Estimate(NamedTuple):
    """The estimated accuracy of a set of pairs. `withheld` is the reason why a value is None."""

    precision: float | None = None
    recall: float | None = None
    withheld: str | None = None


@dataclass(frozen=True, eq=False)
class Calibration:
    """The cumulative distributions of the Hamming distance, measured on held-out pairs.

    recall: (n_bits + 1,), the fraction of matches within each radius.
    false_positive_rate: (n_bits + 1,), the fraction of non-matches within each radius.
    n_matches: the number of matches that were measured.
    """

    matches_per_item: float
    recall: Floats
    false_positive_rate: Floats
    n_matches: int = _MIN_MATCHES_FOR_ESTIMATE

    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON values, under the keys of the file format."""
        fields = {
            "matches_per_item": self.matches_per_item,
            "recall": self.recall,
            "false_positive_rate": self.false_positive_rate,
            "n_matches": self.n_matches,
        }
        return {key: np.asarray(value).tolist() for key, value in fields.items()}

    @staticmethod
    def from_json(fields: Mapping[str, Any], n_bits: int) -> Calibration:
        """Invert `to_json`. Raises ValueError if `fields` is invalid for codes of `n_bits`."""
        rates = np.array([fields["recall"], fields["false_positive_rate"]], float)
        matches_per_item = float(fields["matches_per_item"])
        has_valid_rates = rates.shape == (2, n_bits + 1) and (rates >= 0).all()
        if not has_valid_rates or not 0 < matches_per_item < np.inf:
            raise ValueError(f"its calibration of duplicates is invalid for {n_bits}-bit codes")
        n_matches = int(fields.get("n_matches", _MIN_MATCHES_FOR_ESTIMATE))
        return Calibration(matches_per_item, rates[0], rates[1], n_matches)

    def choose_radius(self, n_items: int) -> int:
        """Return the radius with the best expected F1 score among `n_items` items."""
        true_counts, false_counts = self._predict_pair_counts(n_items)
        total_matches = self.matches_per_item * max(n_items, 1)
        scores = true_counts / (true_counts + false_counts + total_matches)
        # Where many radii separate the held-out pairs equally well, the median is the most robust.
        best_radii = np.flatnonzero(scores >= scores.max() * (1 - _F1_TOLERANCE))
        return int(best_radii[len(best_radii) // 2])

    def estimate_accuracy(self, n_items: int, radius: int, pair_count: int) -> Estimate:
        """Return the accuracy of the `pair_count` pairs found within `radius` among `n_items`.

        The expected numbers of true and of false pairs each imply a precision. The two agree
        unless the items are distributed differently from the training set.
        """
        if self.n_matches < _MIN_MATCHES_FOR_ESTIMATE:
            return Estimate(
                withheld=f"training had only {self.n_matches} matches, "
                f"and an estimate needs {_MIN_MATCHES_FOR_ESTIMATE}"
            )
        recall = float(self.recall[radius])
        if not pair_count:
            return Estimate(None, recall, "no pair was found")
        true_counts, false_counts = self._predict_pair_counts(n_items)
        true_count, false_count = float(true_counts[radius]), float(false_counts[radius])
        precision_from_true = min(true_count / pair_count, 1)
        precision_from_false = 1 - false_count / pair_count
        if abs(precision_from_true - precision_from_false) > _MAX_PRECISION_DIFFERENCE:
            reason = (
                f"{pair_count:,} pairs were found, but training predicts "
                f"{true_count + false_count:,.0f}, so these items have more or fewer copies than "
                "the labelled ones, or blanks"
            )
            return Estimate(None, recall, reason)
        return Estimate(max(precision_from_true + precision_from_false, 0) / 2, recall)

    def _predict_pair_counts(self, n_items: int) -> tuple[Floats, Floats]:
        """Return the expected numbers of true and of false pairs within each radius.

        The first is linear in `n_items`, and the second is quadratic.
        """
        total_matches = self.matches_per_item * max(n_items, 1)
        total_pairs = n_items * (n_items - 1) / 2
        return total_matches * self.recall, total_pairs * self.false_positive_rate

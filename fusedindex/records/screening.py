"""The jobs of EM, which compare a batch of candidates and drop the unlikely ones.

`node_labels` are (n, 3): two nodes and a label. A labelled pair is never dropped.
"""

from typing import NamedTuple

import numpy as np

from fusedindex.records.batches import PairBatch
from fusedindex.records.comparison import Comparisons
from fusedindex.records.distinct import get_match_labels
from fusedindex.records.mixture import NEGLIGIBLE_LOG_ODDS, MixtureModel
from fusedindex.types import Bits, Floats, Rows

IMPOSSIBLE_LOG_ODDS = -10.0
"""A pair whose classes all have lower log-odds after the first round is never compared again."""


class ComparedPairs(NamedTuple):
    pairs: Rows
    comparisons: Comparisons
    class_log_odds: Floats

    def drop_unlikely(self, node_labels: Rows, min_log_odds: float) -> ComparedPairs:
        """Return the pairs that are labelled, or are of some class with over `min_log_odds`."""
        match_labels = get_match_labels(self.pairs, node_labels)
        kept = np.flatnonzero(mask_likely_pairs(self.class_log_odds, match_labels, min_log_odds))
        return ComparedPairs(
            self.pairs[kept], self.comparisons.take_pairs(kept), self.class_log_odds[:, kept]
        )


def mask_likely_pairs(class_log_odds: Floats, match_labels: Floats, min_log_odds: float) -> Bits:
    return np.asarray((class_log_odds.max(axis=0) > min_log_odds) | np.isfinite(match_labels))


def compare_batch(
    model: MixtureModel, node_labels: Rows, min_log_odds: float, batch: PairBatch
) -> ComparedPairs:
    comparisons = batch.compare_pairs(model.comparator)
    compared = ComparedPairs(batch.pairs, comparisons, model.predict_class_log_odds(comparisons))
    return compared.drop_unlikely(node_labels, min_log_odds)


def screen_batch(
    model: MixtureModel, node_labels: Rows, batch: PairBatch
) -> tuple[Rows, ComparedPairs]:
    """Return the possible pairs of `batch`, and the fewer that are not negligible."""
    possible = compare_batch(model, node_labels, IMPOSSIBLE_LOG_ODDS, batch)
    return possible.pairs, possible.drop_unlikely(node_labels, NEGLIGIBLE_LOG_ODDS)

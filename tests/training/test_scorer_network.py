"""The expert for known classes scores a query unless its margin suggests an unseen class."""

import numpy as np
import pytest

from fusedindex.training.scorer_network import Examples, fit_class_networks

PAIR_COUNT = 2000
SEEN_MARGIN = 8.0


def create_examples(rng, unseen_margin):
    """The class odds predict matches of the seen classes, and the cosine those of the unseen."""
    is_unseen = rng.random(PAIR_COUNT) < 0.2
    features = rng.normal(size=(PAIR_COUNT, 3))  # a cosine, the class odds and the query's norm
    is_match = np.where(is_unseen, features[:, 0], features[:, 1]) > 0
    margins = np.where(is_unseen, unseen_margin, SEEN_MARGIN) + rng.normal(size=PAIR_COUNT)
    return Examples(features, is_match.astype(float), np.ones(PAIR_COUNT), is_unseen, margins)


def compute_expert_share(examples, margin, rng):
    _, expert = fit_class_networks(examples, False, rng)
    comparisons = examples.comparison_features[None, :1]
    log_odds = expert.weights.compute_log_odds(comparisons) - 1
    return (expert.blend_log_odds(log_odds, comparisons, np.array([margin])) - log_odds).item()


@pytest.mark.parametrize(
    ("unseen_margin", "margin", "is_scored_by_expert"),
    [(4.0, SEEN_MARGIN, True), (4.0, 4.0, False), (SEEN_MARGIN, SEEN_MARGIN - 1, True)],
)
def test_the_expert_yields_only_to_margins_that_indicate_an_unseen_class(
    rng, unseen_margin, margin, is_scored_by_expert
):
    share = compute_expert_share(create_examples(rng, unseen_margin), margin, rng)
    assert share > 0.6 if is_scored_by_expert else share < 0.05


def test_there_is_no_expert_without_unseen_classes(rng):
    examples = create_examples(rng, 4.0)
    assert fit_class_networks(examples.select_pairs(~examples.is_unseen), True, rng)[1] is None

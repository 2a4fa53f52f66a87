"""Deciding whether a search fuses features, with which weights, and how it uses the scorer."""

from enum import Enum, auto
from typing import NamedTuple

from fusedindex.errors import InputError
from fusedindex.items.application import get_application
from fusedindex.items.scope import SearchOptions
from fusedindex.items.snapshot import Snapshot
from fusedindex.items.text import get_text_extractor
from fusedindex.matching.fusion import FusionWeights
from fusedindex.matching.scorer import QueryValues


class MatchRole(Enum):
    """How a fused search uses the scorer's log-odds of a match."""

    NONE = auto()
    FIRST = auto()  # likely matches rank first
    SIGNAL = auto()  # they are one of the scores


class FusionPlan(NamedTuple):
    """How to rank some queries.

    weights: of the features that the queries have, and of other signals.
    uses_code: whether the queries' whole codes find candidates.
    """

    weights: FusionWeights
    match_role: MatchRole
    uses_code: bool


def create_fusion_plan(
    snapshot: Snapshot, values: QueryValues, options: SearchOptions, are_items: bool
) -> FusionPlan | None:
    """Return how to rank queries with these `values`, or None if the scorer alone does.

    are_items: whether the queries are stored items, to which labelled queries do not apply.
    """
    scorer = snapshot.scorer
    names = [name for name in scorer.compared_features if name in values]
    extractor = get_text_extractor(snapshot.description)
    if extractor:
        extractor.validate_model(snapshot.trained_model)
    is_record = bool(
        extractor
        and extractor.feature in values
        and (
            options.min_probability is not None
            or not extractor.is_free_text(values[extractor.feature])
        )
    )
    uses_code = extractor is None or is_record
    if options.weights is not None:
        overrides = {name: options.weights[name] for name in names if options.weights.get(name)}
        if not overrides:
            raise InputError(
                f"weights is 0 for every feature of the query: {', '.join(map(repr, names))}"
            )
        return FusionPlan(FusionWeights(overrides), MatchRole.NONE, uses_code)

    stored = scorer.fusion_weights
    weights = FusionWeights(
        {name: stored.features.get(name, 1.0) for name in names},
        {} if are_items else stored.signals,
        tuple(name for name in stored.unstructured if name in names and len(names) > 1),
    )
    application = get_application(snapshot.description)
    if application.is_verifying(snapshot):
        if not (weights.signals or set(names).difference(application.extracted_features)):
            return None
        can_verify = values.keys() >= set(application.verification_features)
        return FusionPlan(weights, MatchRole.FIRST if can_verify else MatchRole.NONE, uses_code)
    if extractor:
        return FusionPlan(weights, MatchRole.FIRST if is_record else MatchRole.NONE, uses_code)
    if scorer.has_partial_labels and not weights.signals:
        return FusionPlan(weights, MatchRole.FIRST, uses_code)
    if scorer.weights is not None:
        return FusionPlan(weights, MatchRole.SIGNAL, uses_code) if weights.signals else None
    if len(scorer.compared_features) > 1 or weights.signals:
        return FusionPlan(weights, MatchRole.NONE, uses_code)
    return None

"""The weights by which a search adds up standardized scores."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from fusedindex.encoding.serialization import Spec, parse_non_negative


@dataclass(frozen=True)
class FusionWeights:
    """features: the weight of each feature's z-score. If it is empty, they weigh equally.

    signals: the weights of the other scores, by the names in `items.signals`. Only labelled
        queries give any.
    unstructured: the features that look like noise among the items. One may still show that a
        query is a copy of an item, by a cosine that chance would not give.
    """

    features: Mapping[str, float] = field(default_factory=dict)
    signals: Mapping[str, float] = field(default_factory=dict)
    unstructured: tuple[str, ...] = ()

    def compute_shares(self) -> dict[str, float]:
        """Return `features` scaled to a sum of 1."""
        total = sum(self.features.values()) or 1
        return {name: weight / total for name, weight in self.features.items()}

    def to_spec(self) -> Spec:
        return {
            "features": dict(self.features),
            "signals": dict(self.signals),
            "unstructured": list(self.unstructured),
        }

    @classmethod
    def from_spec(cls, spec: Spec) -> Self:
        features, signals = (
            {name: parse_non_negative(weight) for name, weight in dict(spec[key]).items()}
            for key in ("features", "signals")
        )
        return cls(features, signals, tuple(map(str, spec.get("unstructured", ()))))

"""The base class of an application's own hashes of its extracted feature. See `extraction`."""

from abc import ABC, abstractmethod
from typing import Any, Self

from fusedindex.types import Array


class FeatureHasher(ABC):
    """Computes bits from the `ExtractedFeature` named `feature`, without reading it as vectors.

    `writer` and `reader` are the `ArrayWriter` and `ArrayReader` of `serialization`.
    """

    feature: str

    @property
    @abstractmethod
    def n_bits(self) -> int:
        """A multiple of 8."""

    @abstractmethod
    def compute_projections(self, values: Any) -> Array:
        """Return (n_items, n_bits) numbers, positive where a bit is set, the same in any batch."""

    @abstractmethod
    def to_spec(self, writer: Any) -> dict[str, Any]:
        """Return JSON whose "description" names the application, and add its arrays to `writer`."""

    @classmethod
    @abstractmethod
    def from_spec(cls, spec: dict[str, Any], reader: Any) -> Self:
        """Invert `to_spec`. Raise `ValueError` unless `spec` is consistent with its arrays."""

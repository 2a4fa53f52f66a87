"""Recovering an item's class probabilities from its projections, or from its bits alone."""

from dataclasses import dataclass

import numpy as np

from fusedindex.encoding.projection import apply_softmax
from fusedindex.encoding.serialization import ArrayReader, ArrayWriter, Spec, require_valid
from fusedindex.types import Floats


@dataclass(frozen=True, eq=False)
class ClassDecoder:
    """Linear maps from the leading bits of a code to the calibrated logits of its classes.

    The dot product of two items' probabilities is the probability that they are of one class.
    projection_weights, sign_weights: (n_leading_bits + 1, n_classes), the bias last.
    """

    projection_weights: Floats
    sign_weights: Floats

    def decode_projections(self, projections: Floats) -> Floats:
        """Return the (n_items, n_classes) float64 probabilities for (n_items, n_bits) values."""
        return apply_softmax(_compute_logits(projections, self.projection_weights))

    def decode_signs(self, signs: Floats) -> Floats:
        """As `decode_projections`, and less precisely, for bits as ±1."""
        return apply_softmax(_compute_logits(signs, self.sign_weights))

    def compute_margins(self, projections: Floats) -> Floats:
        """Return each item's largest logit minus its mean one. It is low for an unseen class."""
        logits = _compute_logits(projections, self.projection_weights)
        return np.asarray(logits.max(axis=1) - logits.mean(axis=1))

    def to_spec(self, writer: ArrayWriter) -> Spec:
        return writer.add_arrays(
            {"projection_weights": self.projection_weights, "sign_weights": self.sign_weights}
        )

    @staticmethod
    def from_spec(spec: Spec, reader: ArrayReader, n_bits: int) -> ClassDecoder:
        projection_weights = reader.read_array(spec["projection_weights"], None, None)
        require_valid(len(projection_weights) <= n_bits + 1, "class decoder")
        sign_weights = reader.read_array(spec["sign_weights"], *projection_weights.shape)
        return ClassDecoder(projection_weights.astype(np.float32), sign_weights.astype(np.float32))


def _compute_logits(values: Floats, weights: Floats) -> Floats:
    # In float64 the summation order does not affect a float32 score.
    leading_values = values[:, : len(weights) - 1].astype(np.float64, copy=False)
    return np.asarray(leading_values @ weights[:-1] + weights[-1])

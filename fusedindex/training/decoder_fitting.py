"""Fitting the `ClassDecoder` of a code that was cut from class probabilities."""

import numpy as np

from fusedindex.encoding.class_decoder import ClassDecoder
from fusedindex.encoding.projection import Hashes
from fusedindex.hashing.linear_algebra import compute_inverse_root
from fusedindex.hashing.sample import Sample
from fusedindex.types import Floats

MAX_ITEM_COUNT = 1000
EXAMPLES_PER_BIT = 16
MAX_DECODED_BITS = 1024
MIN_BITS_PER_CLASS = 1.2  # with fewer, a linear map cannot tell the classes apart
MIN_LOGIT_SCALE = 0.4
# Relative to the inputs' mean variance. The first allows for the projections' quantization.
PROJECTION_RIDGE = 1e-3
SIGN_RIDGE = 0.03


def fit_class_decoder(
    parts: tuple[Hashes, ...], sample: Sample, min_bits_per_class: float = MIN_BITS_PER_CLASS
) -> ClassDecoder | None:
    """Return None unless the first of `parts` has logits, and enough bits to recover them from."""
    part = parts[0]
    if not part.temperature or part.n_bits < min_bits_per_class * part.n_outputs:
        return None
    part = part.select_bits(np.arange(min(part.n_bits, MAX_DECODED_BITS)))
    rng = sample.create_noise_generator("class decoder")
    items = sample.take_rows(rng.permutation(len(sample))[:MAX_ITEM_COUNT])

    # New items are less certain of their class than training items, as mixtures of those are.
    first, second, third = rng.integers(len(items), size=(3, EXAMPLES_PER_BIT * part.n_bits))
    shares, scales = rng.random((2, len(first), 1), np.float32)
    outputs = part.compute_outputs(items.arrays)
    outputs -= outputs.mean(axis=1, keepdims=True)
    outputs = shares * outputs[first] + (1 - shares) * outputs[second]
    outputs *= MIN_LOGIT_SCALE + (1 - MIN_LOGIT_SCALE) * scales
    projections = part.apply_rotation(part.apply_activation(outputs))
    if part.dither is not None:
        projections += items.compute_projections([part.dither])[third]
    logits = part.temperature * outputs
    return ClassDecoder(
        _fit_linear_map(projections, logits, PROJECTION_RIDGE),
        _fit_linear_map(np.sign(projections), logits, SIGN_RIDGE),
    )


def _fit_linear_map(inputs: Floats, targets: Floats, ridge: float) -> Floats:
    """Return the (n_inputs + 1, n_targets) float32 ridge regression weights, the bias last."""
    mean = inputs.mean(axis=0)
    centred = inputs - mean
    scatter = centred.T @ centred
    root = compute_inverse_root(scatter, ridge * np.trace(scatter) / len(scatter) + 1e-20)
    weights = root @ (root.T @ (centred.T @ targets))
    return np.vstack([weights, targets.mean(axis=0) - mean @ weights], dtype=np.float32)

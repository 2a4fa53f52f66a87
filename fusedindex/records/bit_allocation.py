"""Selecting the bits of a code of records by their reliability and independence.

The criteria are those of Jhuo et al., section III. The pool has a hash family for each field, and
one for the whole record. The bits of one family are equally good in expectation, so what is
selected is how many each family contributes.

With shares `x` of the families, and `d` the share of each family's bits in which a pair differs,
the code's distance is `x . d`. The shares minimize

    log mean(exp(x . d) over matches) + log mean(exp(-x . d) over non-matches),

the Chernoff bound on the logarithm of the product of the false negative and false positive rates
of any radius. Its linear term is each family's reliability. Its quadratic term is the covariance
of the families' disagreements, which for weakly dependent bits is proportional to their mutual
information. The higher terms weigh the hardest pairs most, which offsets a bias to easy matches.
"""

import numpy as np

from fusedindex.records.hash_families import MAX_SEED, HashFamilies
from fusedindex.records.text import RecordText, TextReader
from fusedindex.types import Array, Floats, Rows

_MAX_MATCH_PAIRS = 500
_NON_MATCH_PAIR_COUNT = 10_000
_MIN_NON_MATCH_DISTANCE = 0.25  # in whole-record bits; a nearer random pair may be a match
_PROBE_BITS = 128  # of each family, by which its distances are estimated

# A field's family sees the other fields too, at a lower weight. So its bits still tell apart the
# records that lack the field, and still find a value that is in another field.
_PRIMARY_FIELD_WEIGHT = 4.0
_MAX_FIELD_BIT_SHARE = 0.5  # the other bits are of the whole record
_MIN_SQUARED_FIELD_WEIGHT = 0.2  # in those other bits, where the largest is 1

# What is learned has half its effect at each of these counts. A few matches say little. And among
# few records the whole-record bits suffice, so that a bias of the matches would only lose recall.
_HALF_EFFECT_MATCH_COUNT = 30
_HALF_EFFECT_RECORD_COUNT = 5000

_RIDGE_PENALTY = 0.01
_MAX_NEWTON_ITERATIONS = 30
_MIN_STEP_SIZE = 2**-10
_CONVERGENCE_TOLERANCE = 1e-4


def select_hash_families(
    read_text: TextReader,
    content_hashes: Array,
    sample: RecordText,
    match_pairs: Rows,
    n_bits: int,
    rng: np.random.Generator,
) -> HashFamilies:
    """Return families with `n_bits` in total. Without matches, all are of the whole record.

    content_hashes: (record_count,) uint64, of the records that `read_text` returns.
    sample: distinct records, in an order that follows from their content.
    match_pairs: (n, 2) rows of those records.
    """
    field_keys = sample.compute_field_keys()
    # The fields are taken in the order of their keys, which does not depend on the columns' order.
    fields = [field for field in field_keys.argsort() if sample.description["fields"][field]]
    family_weights = np.ones((1 + len(fields), len(field_keys)))
    family_weights[1 + np.arange(len(fields)), fields] = _PRIMARY_FIELD_WEIGHT
    seeds = rng.integers(MAX_SEED + 1, size=len(family_weights))
    whole_record = HashFamilies(family_weights[:1], seeds[:1], np.array([n_bits]))

    match_pairs = _sample_pairs(match_pairs, content_hashes)
    effect = len(match_pairs) / (len(match_pairs) + _HALF_EFFECT_MATCH_COUNT)
    effect *= len(content_hashes) ** 2 / (len(content_hashes) ** 2 + _HALF_EFFECT_RECORD_COUNT**2)
    field_bit_count = effect * _MAX_FIELD_BIT_SHARE * n_bits
    if len(fields) < 2 or field_bit_count < 1:
        return whole_record
    pool = HashFamilies(family_weights, seeds, np.full(len(seeds), _PROBE_BITS))
    shares = _fit_shares(*_measure_distances(pool, read_text, match_pairs, sample, rng))
    if not shares.any():
        return whole_record

    discounts = effect * (1 - _MIN_SQUARED_FIELD_WEIGHT) * (1 - shares / shares.max())
    family_weights[0, fields] = np.sqrt(1 - discounts).astype(np.float32)
    field_bits = (field_bit_count * shares / shares.sum()).astype(int)
    bit_counts = np.r_[n_bits - field_bits.sum(), field_bits]
    is_used = bit_counts > 0
    return HashFamilies(family_weights[is_used], seeds[is_used], bit_counts[is_used])


def _sample_pairs(pairs: Rows, content_hashes: Array) -> Rows:
    """Return some distinct `pairs` of unequal records, chosen and ordered by their content."""
    first_hashes, second_hashes = content_hashes[pairs].T
    is_unequal = first_hashes != second_hashes
    _, indices = np.unique((first_hashes + second_hashes)[is_unequal], return_index=True)
    return np.asarray(pairs[is_unequal][indices[:_MAX_MATCH_PAIRS]])


def _measure_distances(
    pool: HashFamilies,
    read_text: TextReader,
    match_pairs: Rows,
    sample: RecordText,
    rng: np.random.Generator,
) -> tuple[Floats, Floats]:
    """Return the distances of `match_pairs`, and of random pairs of `sample`, in each field's bits.

    Both are (pair_count, family_count - 1) shares of bits. Family 0 of `pool` is the whole record.
    """
    sample_projections = pool.compute_projections(sample)
    thresholds = sample_projections.mean(axis=0)

    def compute_distances(projections: Array, pairs: Rows) -> Floats:
        bits = (projections > thresholds).take(pool.bit_positions, axis=1)
        words = np.packbits(bits, axis=1).view(np.uint64).reshape(len(bits), len(pool.seeds), -1)
        counts = np.bitwise_count(words[pairs[:, 0]] ^ words[pairs[:, 1]])
        return np.asarray(counts @ np.full(counts.shape[2], 1 / _PROBE_BITS))

    rows, positions = np.unique(match_pairs, return_inverse=True)
    matches = compute_distances(pool.compute_projections(read_text(rows)), positions)
    random_pairs = rng.integers(len(sample_projections), size=(_NON_MATCH_PAIR_COUNT, 2))
    non_matches = compute_distances(sample_projections, random_pairs)
    return matches[:, 1:], non_matches[non_matches[:, 0] > _MIN_NON_MATCH_DISTANCE, 1:]


def _fit_shares(match_distances: Floats, non_match_distances: Floats) -> Floats:
    """Return the non-negative `x` that minimizes the bound, by the projected Newton method."""
    shares = np.zeros(match_distances.shape[1])
    if not len(non_match_distances):
        return shares
    terms = match_distances, -non_match_distances
    loss, gradient, hessian = _evaluate_bound(terms, shares)
    for _ in range(_MAX_NEWTON_ITERATIONS):
        is_free = (shares > 0) | (gradient < 0)
        step = np.zeros(len(shares))
        step[is_free] = np.linalg.solve(hessian[np.ix_(is_free, is_free)], -gradient[is_free])
        previous_shares, previous_loss, step_size = shares, loss, 1.0
        while loss >= previous_loss and step_size >= _MIN_STEP_SIZE:
            shares = np.maximum(previous_shares + step_size * step, 0)
            loss, gradient, hessian = _evaluate_bound(terms, shares)
            step_size /= 2
        if previous_loss - loss < _CONVERGENCE_TOLERANCE:
            break
    return shares


def _evaluate_bound(terms: tuple[Floats, Floats], shares: Floats) -> tuple[float, Floats, Floats]:
    """Return the penalized sum of `log mean(exp(term @ shares))`, its gradient and its Hessian."""
    loss = _RIDGE_PENALTY * float(shares @ shares)
    gradient = 2 * _RIDGE_PENALTY * shares
    hessian = 2 * _RIDGE_PENALTY * np.eye(len(shares))
    for distances in terms:
        exponents = distances @ shares
        pair_weights = np.exp(exponents - exponents.max())
        loss += exponents.max() + np.log(pair_weights.mean())
        pair_weights /= pair_weights.sum()
        mean = pair_weights @ distances
        gradient += mean
        hessian += (distances.T * pair_weights) @ distances - np.outer(mean, mean)
    return loss, gradient, hessian

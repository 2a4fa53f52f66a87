"""Pseudo-relevance feedback by codes: documents that resemble the best hits rank higher.

Documents on one topic are relevant together. Short records are not: there a query has one answer.
"""

from typing import Any

import numpy as np

from fusedindex.jit import inline, kernel
from fusedindex.types import Array, Codes, Floats

_SEED_COUNT = 10
_SEED_TEMPERATURE = 0.4  # in z-scores: a hit that is this far behind the best counts 1/e as much
_Z_SCORES_PER_SIMILARITY = 7.0
_WORD_BYTES = 8


def compute_feedback(codes: Codes, z_scores: Floats) -> Floats:
    """Return what to add to the `z_scores` of one query's candidates with `codes`: 0 or more."""
    n_bits = 8 * codes.shape[1]
    if padding := -codes.shape[1] % _WORD_BYTES:
        codes = np.pad(codes, [(0, 0), (0, padding)])
    seeds = (-z_scores).argsort(kind="stable")[:_SEED_COUNT]
    feedback = np.empty(len(codes))
    _compare_with_seeds(
        0, codes.view(np.uint64), n_bits, seeds, z_scores[seeds].astype(np.float64), feedback
    )
    return feedback


@kernel
def _compare_with_seeds(
    _: int, codes: Array, n_bits: int, seeds: Array, seed_scores: Floats, feedback: Floats
) -> None:
    """Fill `feedback` from the weighted mean distance of each of `codes` to the rows `seeds`."""
    total_weight = 0.0
    feedback[:] = 0
    for index in range(len(seeds)):
        weight = np.exp((seed_scores[index] - seed_scores[0]) / _SEED_TEMPERATURE)
        total_weight += weight
        seed = codes[seeds[index]]
        for row in range(len(codes)):
            distance = 0
            for word in range(len(seed)):
                distance += _count_bits(codes[row, word] ^ seed[word])
            feedback[row] += weight * distance
    for row in range(len(codes)):
        similarity = 1 - 2 * feedback[row] / (total_weight * n_bits)
        feedback[row] = _Z_SCORES_PER_SIMILARITY * max(similarity, 0.0)


@inline
def _count_bits(word: Any) -> int:
    """LLVM compiles this loop to a population count."""
    count = 0
    while word:
        word &= word - np.uint64(1)
        count += 1
    return count

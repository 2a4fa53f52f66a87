"""Learning from labels which words distinguish variants, such as "upgrade", and which do not."""

import numpy as np
from scipy import sparse

from fusedindex.records import tokenizer
from fusedindex.records.correction import Correction
from fusedindex.records.correction_training import CorrectionTrainer
from fusedindex.records.logistic import fit_logistic
from fusedindex.records.overlap import RECORD_COMPARISONS, TextQuantizer
from fusedindex.records.text import TextReader

_MIN_LABELS = 300
_MAX_LABELS = 20_000
_MIN_PAIRS_PER_WORD = 3
_MAX_WORDS = 1000
_PRIOR_PRECISION = 1.5
_MAX_LOG_ODDS = 12


def fit_word_weights(
    trainer: CorrectionTrainer, model: Correction, quantizer: TextQuantizer, read_text: TextReader
) -> tuple[Correction, TextQuantizer]:
    """Return `model` and `quantizer` with weights for common words that one record of a pair lacks.

    read_text: returns the records of nodes. With too few labels, nothing changes.
    """
    indices = np.flatnonzero(np.isfinite(trainer.match_labels))
    indices = indices[:: len(indices) // _MAX_LABELS + 1]
    labels = trainer.match_labels[indices]
    if len(labels) < _MIN_LABELS or not 0 < labels.mean() < 1:
        return model, quantizer

    rows, pairs = np.unique(trainer.pairs[indices], return_inverse=True)
    tokens = read_text(rows).compute_tokens()
    keys = tokens.values & tokenizer.KEY_MASK
    flags = tokens.values & (tokenizer.IS_WORD | tokenizer.REPEATS_IN_RECORD)
    is_common_word = (flags == tokenizer.IS_WORD) & (quantizer.vocabulary.idf_by_key[keys] < 1)
    coordinates = tokens.record_indices[is_common_word], keys[is_common_word]
    entries = np.ones(is_common_word.sum()), coordinates
    has_word = sparse.csr_array(entries, (len(rows), tokenizer.KEY_COUNT))
    is_one_sided = abs(has_word[pairs[:, 0]] - has_word[pairs[:, 1]])
    pair_counts = is_one_sided.sum(axis=0)
    # Key 0 is always listed, because a saved array cannot be empty.
    word_keys = np.union1d(np.argsort(-pair_counts, kind="stable")[:_MAX_WORDS], [0])
    word_keys = word_keys[(pair_counts[word_keys] >= _MIN_PAIRS_PER_WORD) | (word_keys == 0)]

    log_odds = trainer.log_odds[indices].clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)
    base_inputs = sparse.csr_array(np.c_[log_odds, np.ones(len(labels))])
    design = sparse.hstack([base_inputs, is_one_sided[:, word_keys]], format="csr")
    prior = np.eye(1, design.shape[1])[0], np.full(design.shape[1], _PRIOR_PRECISION)
    slope, bias, *word_weights = fit_logistic(design, labels, np.ones(len(labels)), prior)

    coefficients = model.coefficients * [[1], [slope]]
    coefficients[1, -1] += bias
    coefficients[1, RECORD_COMPARISONS.index("missing_word_weight")] = 1
    weights = np.array(word_weights, np.float32)
    return (
        Correction(
            coefficients,
            model.mean,
            slope * model.competition_weights,
            model.extra_match_odds,
            model.single_query_weights,
        ),
        TextQuantizer(quantizer.description, quantizer.vocabulary, word_keys, weights),
    )

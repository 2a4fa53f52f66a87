"""The part of a model of records that precedes its linkage models: the code and the quantizers.

Every sample is chosen and ordered by the records' content, so the order of rows has no effect.
"""

from dataclasses import replace

import numpy as np

from fusedindex.batch import FOLDED_WIDTH, Batch, compute_fingerprints
from fusedindex.encoding.encoder import Encoder
from fusedindex.encoding.model import Model
from fusedindex.encoding.projection import Block, Hashes, View
from fusedindex.encoding.quantization import Quantizer
from fusedindex.errors import InputError
from fusedindex.hashing.statistics import compute_noise_key, create_noise_generator, draw_mean_noise
from fusedindex.matching.scorer import CandidateBudget
from fusedindex.records.bit_allocation import select_hash_families
from fusedindex.records.feature_source import FeatureSource
from fusedindex.records.hash_families import HashFamilies
from fusedindex.records.hasher import RecordHasher
from fusedindex.records.overlap import TextQuantizer
from fusedindex.records.scorer import RecordScorer
from fusedindex.records.text import RECORD_FEATURE, SKETCH_WIDTH, RecordText
from fusedindex.records.tokenizer import Vocabulary
from fusedindex.training.quantizers import fit_quantizers
from fusedindex.training.settings import TrainingSettings
from fusedindex.types import Array, Rows

DEFAULT_RECORD_BITS = 1024  # rare n-grams carry the signal, and a shorter code loses them
_CANDIDATE_BUDGET = CandidateBudget(100, reference_item_count=20_000, growth_exponent=0.3)
_TEXT_SAMPLE_SIZE = 500  # distinct records
_EXTRA_SAMPLE_SIZE = 2000  # records
_MIN_RECORDS_TO_CENTRE = 100  # distinct ones: the mean of fewer would disclose them
_EXTRA_BIT_SHARE = 1 / 3  # if the records have further features


def create_initial_model(
    features: FeatureSource, vocabulary: Vocabulary, settings: TrainingSettings, match_pairs: Rows
) -> Model:
    """Return a code for `features` that is learned from `match_pairs`, and a scorer without models.

    match_pairs: (n, 2) rows of labelled or believed matches, in any order. There may be none.
    """

    def read_text(rows: Rows) -> RecordText:
        return replace(features.text.take_rows(rows), vocabulary=vocabulary)

    rng = np.random.default_rng(settings.seed)
    batch, content_hashes = features.batch, features.content_hashes
    widths = {RECORD_FEATURE: SKETCH_WIDTH} if batch is None else batch.widths
    quantizers: dict[str, Quantizer] = {
        RECORD_FEATURE: TextQuantizer.from_vocabulary(features.description, vocabulary)
    }
    views: list[View] = []
    if batch is not None and len(widths) > 1:
        views, extra_quantizers = _fit_extra_features(batch, content_hashes, settings, rng)
        quantizers |= extra_quantizers

    extra_bit_count = 8 * round(_EXTRA_BIT_SHARE * settings.n_bits / 8) if views else 0
    parts: tuple[Hashes, ...] = ()
    if extra_bit_count:
        column_count = sum(len(view.centre) for view in views)
        hyperplanes = _draw_hyperplanes(column_count, extra_bit_count, rng)
        parts = (Hashes((Block(tuple(views), hyperplanes),)),)

    text_bit_count = settings.n_bits - extra_bit_count
    sample = read_text(np.unique(content_hashes, return_index=True)[1][:_TEXT_SAMPLE_SIZE])
    families = select_hash_families(
        read_text, content_hashes, sample, match_pairs, text_bit_count, rng
    )
    hasher = RecordHasher(families, _estimate_thresholds(families, sample))
    summary = {
        "method": settings.method.name,
        "trained_on": len(features),
        "bits_per_feature": {
            RECORD_FEATURE: text_bit_count,
            **{view.feature: round(extra_bit_count / len(views)) for view in views},
        },
    }
    compared_features = (RECORD_FEATURE, *(view.feature for view in views))
    scorer = RecordScorer(quantizers, compared_features, _CANDIDATE_BUDGET)
    return Model(Encoder(widths, parts, hasher=hasher), summary, scorer=scorer)


def _estimate_thresholds(families: HashFamilies, sample: RecordText) -> Array:
    """Return the noised int32 mean of the projections of `sample`, or zeros if it is too small."""
    if len(sample) < _MIN_RECORDS_TO_CENTRE:
        return np.zeros(families.n_bits, np.int32)
    projections = families.compute_projections(sample).astype(np.float32)
    noise_key = compute_noise_key({RECORD_FEATURE: projections})
    noise = create_noise_generator(noise_key, "record thresholds")
    mean = projections.mean(axis=0, dtype=np.float64)
    return np.rint(mean + draw_mean_noise(projections, len(sample), noise)).astype(np.int32)


def _fit_extra_features(
    batch: Batch, content_hashes: Array, settings: TrainingSettings, rng: np.random.Generator
) -> tuple[list[View], dict[str, Quantizer]]:
    """Return views of unit length, and quantizers, of the features that accompany the text."""
    from fusedindex.training.sampling import draw_sample  # text alone does not need its imports

    widths = {name: width for name, width in batch.widths.items() if name != RECORD_FEATURE}
    reused = {name: settings.quantizers[name] for name in widths if name in settings.quantizers}
    sample_batch = _sample_features(batch, content_hashes)
    try:
        sample, _ = draw_sample(sample_batch, None, len(sample_batch), rng, None)
    except InputError:
        # The values are too few or all equal, so they have no statistics.
        if len(reused) < len(widths):  # they are stored, but neither encoded nor compared
            return [], fit_quantizers(replace(batch, widths=widths), None) | reused
        ones = {name: np.ones(min(width, FOLDED_WIDTH)) for name, width in widths.items()}
        return [View(name, 0 * scale, scale, length=1.0) for name, scale in ones.items()], reused
    views = [replace(sample.fit_view(name), length=1.0) for name in sample.arrays]
    return views, fit_quantizers(replace(batch, widths=widths), sample) | reused


def _sample_features(batch: Batch, content_hashes: Array) -> Batch:
    """Return the folded features but the text, of the rows with the lowest `content_hashes`."""
    from fusedindex.training.sampling import get_sample_size

    sample_size = get_sample_size(batch, _EXTRA_SAMPLE_SIZE)
    rows = np.sort(content_hashes.argsort(kind="stable")[:sample_size])
    items = batch.replace_with_zeros(RECORD_FEATURE).read_rows(rows)
    del items.arrays[RECORD_FEATURE]
    order = np.lexsort((compute_fingerprints(items.arrays), content_hashes[rows]))
    if len(items.missing_masks) == len(items.arrays):
        lacks_all = np.all(list(items.missing_masks.values()), axis=0)
        order = order[~lacks_all[order]]
    items = items.take(order)
    arrays = dict(items.arrays)
    for name, is_missing in items.missing_masks.items():
        mask = np.broadcast_to(is_missing[:, None], arrays[name].shape)
        arrays[name] = np.ma.masked_array(arrays[name], mask)
    widths = {name: array.shape[1] for name, array in arrays.items()}
    return replace(batch, sources=arrays, widths=widths)


def _draw_hyperplanes(column_count: int, n_bits: int, rng: np.random.Generator) -> Array:
    """Return `(column_count, n_bits)`: a random Hadamard submatrix, its rows with random signs."""
    size = 1 << (max(column_count, n_bits) - 1).bit_length()
    rows = rng.permutation(size)[:column_count, None]
    columns = rng.permutation(size)[:n_bits]
    row_flips = rng.integers(2, size=rows.shape, dtype=np.uint8)
    is_negative = (np.bitwise_count(rows & columns) + row_flips) & 1
    return np.asarray(1 - 2 * is_negative.astype(np.float32))

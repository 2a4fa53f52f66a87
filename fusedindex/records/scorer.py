"""The pair scorer of records."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fusedindex.batch import Batch
from fusedindex.encoding.model import Model
from fusedindex.encoding.quantization import Quantizer
from fusedindex.encoding.serialization import (
    ArrayReader,
    ArrayWriter,
    Spec,
    deserialize_quantizer,
    parse_non_negative,
    require_valid,
    serialize_quantizer,
)
from fusedindex.errors import CorruptIndexError, InputError
from fusedindex.extraction import find_extracted_features
from fusedindex.matching.scorer import Candidates, QueryValues, Scorer
from fusedindex.records.batches import RecordFormat, to_vector_distances
from fusedindex.records.cells import Cells
from fusedindex.records.comparison import ParsedRecords, RecordComparer
from fusedindex.records.correction import compute_mixture_features
from fusedindex.records.mixture import to_match_log_odds
from fusedindex.records.model import Assessment, LinkageModel, PairScorer
from fusedindex.records.overlap import TextQuantizer
from fusedindex.records.serialization import deserialize_linkage_model, serialize_linkage_model
from fusedindex.records.text import RECORD_FEATURE, RecordText
from fusedindex.records.tokenizer import KEY_COUNT, MAX_FIELDS, Vocabulary
from fusedindex.types import Array, Floats


@dataclass(frozen=True, eq=False)
class RecordScorer(Scorer):
    """Scores by `linkage_model`, which is None only during training, in place of `weights`."""

    linkage_model: LinkageModel | None = None

    @property
    def trained_model(self) -> LinkageModel:
        assert self.linkage_model is not None
        return self.linkage_model

    @property
    def vector_features(self) -> list[str]:
        return [name for name in self.compared_features if name != RECORD_FEATURE]

    @property
    def text_quantizer(self) -> TextQuantizer:
        quantizer = self.quantizers[RECORD_FEATURE]
        assert isinstance(quantizer, TextQuantizer)
        return quantizer

    @property
    def pair_scorer(self) -> PairScorer:
        return PairScorer(self.trained_model, self.text_quantizer)

    @property
    def record_format(self) -> RecordFormat:
        vector_quantizers = {name: self.quantizers[name] for name in self.vector_features}
        return RecordFormat(self.text_quantizer, vector_quantizers)

    def score_candidates(
        self, queries: QueryValues, candidates: Candidates, shape: tuple[int, ...]
    ) -> Floats:
        """Return the log-odds that each candidate is the same record as its query."""
        model = self.trained_model
        assessment = self._assess_candidates(queries, candidates, shape)
        if model.correction is None:
            return to_match_log_odds(assessment.class_log_odds).reshape(shape).astype(np.float32)
        features = list(compute_mixture_features(*assessment).reshape(-1, *shape))
        if model.uses_overlap:
            features[:0] = self.text_quantizer.compare_candidates(
                queries[RECORD_FEATURE], candidates[RECORD_FEATURE]
            )
        log_odds = model.correction.predict_query_log_odds(np.stack(features, axis=-1))
        return log_odds.astype(np.float32)

    def _assess_candidates(
        self, queries: QueryValues, candidates: Candidates, shape: tuple[int, ...]
    ) -> Assessment:
        """Return what the mixture says of each query and each of its candidates in turn."""
        mixture, stored = self.trained_model.query_mixture, candidates[RECORD_FEATURE]
        records, positions = self.text_quantizer.unpack_distinct(stored.stored_feature, stored.rows)
        parsed = mixture.comparator.parse_records(queries[RECORD_FEATURE].append_records(records))
        pairs = np.c_[np.arange(shape[0]).repeat(shape[1]), shape[0] + positions]
        distances = np.full((len(self.vector_features), len(pairs)), np.nan)
        for index, name in enumerate(self.vector_features):
            if name in queries:
                cosines = self.quantizers[name].compare_candidates(
                    queries[name], candidates[name], True
                )
                distances[index] = to_vector_distances(cosines).ravel()
        comparisons = RecordComparer(mixture.comparator, parsed).compare_pairs(pairs, distances)
        return Assessment.from_comparisons(comparisons, mixture)

    def resolve_layout(self, layout: Mapping[str, Any], features: object) -> Mapping[str, Any]:
        """Add the vocabulary to the description in `layout`, and reject a plain table."""
        has_known_names = (
            isinstance(features, Mapping) and features.keys() <= self.quantizers.keys()
        )
        if not (
            has_known_names or find_extracted_features(features) or isinstance(features, Batch)
        ):
            raise InputError("the index holds records: give it Records(table)")
        description = {**layout["described"], "vocabulary": self.text_quantizer.vocabulary}
        return {**layout, "described": description}

    @staticmethod
    def _serialize_quantizer(quantizer: Quantizer, writer: ArrayWriter) -> Spec:
        if not isinstance(quantizer, TextQuantizer):
            return serialize_quantizer(quantizer, writer)
        vocabulary = quantizer.vocabulary
        return {
            "description": quantizer.description,
            "vocabulary": {
                **writer.add_arrays({"keys": vocabulary.keys, "rarities": vocabulary.idf_values}),
                "usual": vocabulary.median_record_weight,
            },
            **writer.add_arrays(
                {"telling": quantizer.token_keys, "costs": quantizer.token_weights}
            ),
            "width": quantizer.width,
        }

    @staticmethod
    def _deserialize_quantizer(spec: Spec, reader: ArrayReader, width: int) -> Quantizer:
        if "vocabulary" not in spec:
            return deserialize_quantizer(spec, reader, width)
        description, vocabulary_spec = spec["description"], spec["vocabulary"]
        require_valid(0 <= description["main"] < len(description["fields"]) <= MAX_FIELDS, "field")
        keys, idf_values = _read_tokens(
            reader, vocabulary_spec["keys"], vocabulary_spec["rarities"]
        )
        vocabulary = Vocabulary(keys, idf_values, parse_non_negative(vocabulary_spec["usual"]))
        token_keys, token_weights = _read_tokens(reader, spec["telling"], spec["costs"])
        return TextQuantizer(description, vocabulary, token_keys, token_weights)

    def _serialize_application_models(self, writer: ArrayWriter) -> list[Spec]:
        return [serialize_linkage_model(self.trained_model, writer)]

    def _with_application_models(self, specs: list[Spec], reader: ArrayReader) -> Self:
        has_text = isinstance(self.quantizers.get(RECORD_FEATURE), TextQuantizer)
        require_valid(len(specs) == 1 and has_text, "scorer of records")
        quantizer = self.text_quantizer
        model = deserialize_linkage_model(
            specs[0],
            reader,
            len(quantizer.description["fields"]),
            len(self.vector_features),
            quantizer.comparison_feature_count,
        )
        return replace(self, linkage_model=model)


def get_record_scorer(model: Model) -> RecordScorer:
    """Return the scorer of `model`, which the layout of its index says is one of records."""
    if not isinstance(model.scorer, RecordScorer):
        raise CorruptIndexError("the index's layout describes records, but its scorer does not")
    return model.scorer


def replace_vocabulary(model: Model, vocabulary: Vocabulary) -> Model:
    """Return `model` with `vocabulary`, which changes the records' codes."""
    scorer = get_record_scorer(model)
    quantizers = scorer.quantizers | {
        RECORD_FEATURE: scorer.text_quantizer.replace_vocabulary(vocabulary)
    }
    # The copy releases the old encoder file, which Windows cannot delete while it is mapped.
    encoder = deepcopy(model.encoder)
    return replace(model, encoder=encoder, scorer=replace(scorer, quantizers=quantizers))


def restrict_frequencies(model: Model, records: RecordText) -> Model:
    """Return `model` without the keys of the words and values that are rare among `records`."""
    scorer = get_record_scorer(model)
    mixture = scorer.trained_model.mixture
    parsed = ParsedRecords(Cells(records), mixture.comparator.profile)
    mixture = replace(mixture, comparator=mixture.comparator.restrict_to(parsed))
    linkage_model = replace(scorer.trained_model, mixture=mixture)
    return replace(model, scorer=replace(scorer, linkage_model=linkage_model))


def _read_tokens(reader: ArrayReader, keys_name: str, values_name: str) -> tuple[Array, Array]:
    """Return int64 token keys, and one value for each."""
    keys = reader.read_array(keys_name, None).astype(np.int64)
    require_valid(keys.min().item() >= 0 and keys.max().item() < KEY_COUNT, "token")
    return keys, reader.read_array(values_name, len(keys))

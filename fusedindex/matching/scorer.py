"""The pair scorer, which scores a query's candidates by their stored features."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fusedindex.encoding.class_decoder import ClassDecoder
from fusedindex.encoding.encoder import Encoder
from fusedindex.encoding.projection import compute_row_norms
from fusedindex.encoding.quantization import DenseQuantizer, Quantizer, product_kernel
from fusedindex.encoding.serialization import (
    ArrayReader,
    ArrayWriter,
    Spec,
    deserialize_quantizer,
    parse_non_negative,
    require_valid,
    serialize_quantizer,
)
from fusedindex.encoding.stored_features import StoredRows
from fusedindex.extraction import get_implementation
from fusedindex.matching.fusion import FusionWeights
from fusedindex.types import Floats

PROJECTIONS = ""  # the name under which an item's real-valued bits are stored; no feature has it
REFERENCE_K = 10  # the number of hits for which a `CandidateBudget` is stated
_MAX_REFERENCE_CANDIDATES = 2000
_K_EXPONENT = 0.8  # later hits stand out less, but a smaller share of them lies at the boundary
COMPETITOR_COUNT = 24  # the first candidates, any of which may match another one, not the query
_NEAREST_COMPETITOR_COUNT = 3
_MIN_COPY_COSINE = 0.999  # of the projections
_COPY_COSINE_DISTANCE = 0.001  # the width of a copy's bonus
_COPY_LOG_ODDS = 10.0
_MAX_EXPERT_SHARE = 0.8  # an item of an unseen class can have a large margin too
_TYPICAL_SPARSE_VALUES = 4096  # in a row of a wider feature
_PROJECTION_FEATURE_COUNT = 4  # comparison features
_MARGIN_FEATURE_COUNT = 3
_NORM_EPSILON = 1e-6
_MIN_ODDS = 0.01  # of two items being of one class, or not
_COSINE_DISTANCE_OFFSET = 0.01  # keeps the logarithm of the distance finite

type QueryValues = Mapping[str, Any]
"""By feature name, the `(n_queries, n_columns)` values of the features that the queries have."""

type Candidates = Mapping[str, StoredRows]
"""By feature name, the candidates of one query after another, each query's nearest first."""


@dataclass(frozen=True)
class CandidateBudget:
    """How many candidates contain the best `REFERENCE_K` hits.

    That is `count` among `reference_item_count` items, and grows with the number of items to the
    power of `growth_exponent`.
    """

    count: int
    reference_item_count: int = 1
    growth_exponent: float = 0.0

    def count_candidates(self, k: int, item_count: int) -> int:
        growth = max(item_count / self.reference_item_count, 1) ** self.growth_exponent
        reference_count = min(self.count * growth, _MAX_REFERENCE_CANDIDATES)
        scaled_count = round(reference_count * max(k / REFERENCE_K, 1) ** _K_EXPONENT)
        return min(max(scaled_count, 2 * k), item_count)

    def to_spec(self) -> Spec:
        return {
            "count": self.count,
            "reference_item_count": self.reference_item_count,
            "growth_exponent": self.growth_exponent,
        }

    @classmethod
    def from_spec(cls, spec: Spec) -> Self:
        count = parse_non_negative(spec["count"])
        item_count = parse_non_negative(spec["reference_item_count"])
        exponent = parse_non_negative(spec["growth_exponent"])
        require_valid(count >= 1 and item_count >= 1 and exponent <= 1, "number of candidates")
        return cls(int(count), int(item_count), exponent)


@dataclass(frozen=True, eq=False)
class ScorerWeights:
    """A linear model plus one hidden tanh layer, from comparison features to log-odds of a match.

    mean, scale, coefficients: `(n_features,)`.
    hidden: `(n_features + 1, n_units)`, the bias last.
    output: `(n_units + 1,)`, the bias last.
    """

    mean: Floats
    scale: Floats
    coefficients: Floats
    hidden: Floats
    output: Floats

    def compute_log_odds(self, comparisons: Floats) -> Floats:
        inputs = standardize_comparisons(comparisons, self.mean, self.scale)
        units = np.tanh(inputs @ self.hidden[:-1] + self.hidden[-1])
        return np.asarray(inputs @ self.coefficients + units @ self.output[:-1] + self.output[-1])

    def to_spec(self, writer: ArrayWriter) -> Spec:
        return writer.add_arrays(
            {
                "mean": self.mean,
                "scale": self.scale,
                "coefficients": self.coefficients,
                "hidden": self.hidden,
                "output": self.output,
            }
        )

    @classmethod
    def from_spec(cls, spec: Spec, reader: ArrayReader, feature_count: int) -> Self:
        mean = reader.read_array(spec["mean"], feature_count)
        scale = reader.read_array(spec["scale"], feature_count)
        coefficients = reader.read_array(spec["coefficients"], feature_count)
        hidden = reader.read_array(spec["hidden"], feature_count + 1, None)
        output = reader.read_array(spec["output"], hidden.shape[1] + 1)
        return cls(mean, scale, coefficients, hidden, output)


@dataclass(frozen=True, eq=False)
class KnownClassExpert:
    """Weights for queries of the training classes, which rank mainly by the class probabilities.

    Their share of a query's log-odds is a logistic function of `gate_slope * margin + gate_bias`,
    where the margin is that of `ClassDecoder.compute_margins`.
    """

    weights: ScorerWeights
    gate_slope: float
    gate_bias: float

    def blend_log_odds(self, log_odds: Floats, comparisons: Floats, margins: Floats) -> Floats:
        """Move the (n_queries, n_candidates) `log_odds` towards the expert's for `comparisons`."""
        shares = _MAX_EXPERT_SHARE * to_probabilities(self.gate_slope * margins + self.gate_bias)
        return log_odds + shares[:, None] * (self.weights.compute_log_odds(comparisons) - log_odds)

    def to_spec(self, writer: ArrayWriter) -> Spec:
        gate = np.array([self.gate_slope, self.gate_bias])
        return {"weights": self.weights.to_spec(writer), **writer.add_arrays({"gate": gate})}

    @classmethod
    def from_spec(cls, spec: Spec, reader: ArrayReader, feature_count: int) -> Self:
        weights = ScorerWeights.from_spec(spec["weights"], reader, feature_count)
        return cls(weights, *reader.read_array(spec["gate"], 2).tolist())


@dataclass(frozen=True, eq=False)
class Scorer:
    """The scorer of plain vectors, and the base class of an application's scorer.

    quantizers: how each feature is stored, and compared with a query's.
    compared_features: the names of the features that affect a score.
    weights: if None, a score is the mean cosine of the features as they were given.
    has_competition: items match few others, so a candidate scores lower if another one is nearer
        to the query, or if it is nearer to another one.
    is_calibrated: scores are true log-odds.
    has_partial_labels: training had only some of the matches, and no non-match. So low log-odds
        say that a pair would not have been listed, not that it is no match.
    fusion_weights: for the searches that `items.fusion` ranks.
    class_decoder: if given, the probability that two items share a class is a comparison feature.
    known_class_expert: if given, it takes over from `weights` as far as a query has a known class.
    """

    quantizers: dict[str, Quantizer]
    compared_features: tuple[str, ...]
    candidate_budget: CandidateBudget
    weights: ScorerWeights | None = None
    has_competition: bool = False
    is_calibrated: bool = False
    has_partial_labels: bool = field(default=False, kw_only=True)
    fusion_weights: FusionWeights = field(default_factory=FusionWeights, kw_only=True)
    class_decoder: ClassDecoder | None = field(default=None, kw_only=True)
    known_class_expert: KnownClassExpert | None = field(default=None, kw_only=True)

    def score_candidates(
        self, queries: QueryValues, candidates: Candidates, shape: tuple[int, ...]
    ) -> Floats:
        """Return float32 scores of `shape`, which is `(n_queries, n_candidates)`."""
        if self.weights is not None:
            comparisons = self.compute_comparison_features(queries, candidates, shape)
            log_odds = self.weights.compute_log_odds(comparisons)
            if self.class_decoder is not None:
                if expert := self.known_class_expert:
                    margins = self.class_decoder.compute_margins(queries[PROJECTIONS])
                    log_odds = expert.blend_log_odds(log_odds, comparisons, margins)
                # A copy matches, however uncertain its class is.
                distances = 1 - comparisons[..., self._feature_comparison_count]
                log_odds += _COPY_LOG_ODDS * np.exp(-np.square(distances / _COPY_COSINE_DISTANCE))
            return log_odds.astype(np.float32)
        cosines = [
            self.quantizers[name].compare_candidates(queries[name], candidates[name], False)[0]
            for name in self.compared_features
            if name in queries
        ] or [np.zeros(shape)]
        mean = cosines[0] if len(cosines) == 1 else _compute_finite_mean(np.stack(cosines, axis=-1))
        return np.where(np.isfinite(mean), mean, 0).astype(np.float32, copy=False)

    def compute_comparison_features(
        self, queries: QueryValues, candidates: Candidates, shape: tuple[int, ...]
    ) -> Floats:
        """Return the inputs of `weights`: `(n_queries, n_candidates, comparison_feature_count)`.

        All but the last increase with the probability of a match.
        """
        comparisons = self._compare_features(queries, candidates, shape)
        quantizer = self.projection_quantizer
        query_projections, stored_projections = queries[PROJECTIONS], candidates[PROJECTIONS]
        cosines = quantizer.compare_candidates(query_projections, stored_projections, False)[0]
        # A network's projections have a large norm where it is confident of the class.
        query_norms = compute_row_norms(query_projections.astype(np.float64))
        query_log_norms = np.log(query_norms + _NORM_EPSILON)[:, None] + np.zeros(shape)
        candidate_norms = quantizer.get_norms(stored_projections)
        candidate_log_norms = np.log(candidate_norms + _NORM_EPSILON).reshape(shape)
        comparisons += [
            cosines,
            -np.log(np.maximum(1 - cosines, 0) + _COSINE_DISTANCE_OFFSET),
            np.minimum(query_log_norms, candidate_log_norms),
        ]
        if self.has_competition:
            comparisons += _compute_margins(
                cosines, quantizer.get_levels(stored_projections.copy_items())
            )
        if self.class_decoder is not None:
            values = quantizer.dequantize_values(stored_projections.copy_items())
            comparisons.append(_compare_classes(self.class_decoder, query_projections, values))
        return np.stack([*comparisons, query_log_norms], axis=-1)

    def _compare_features(
        self, queries: QueryValues, candidates: Candidates, shape: tuple[int, ...]
    ) -> list[Floats]:
        """Return the quantizers' comparison features, each of `shape`; NaN for an absent one."""
        comparisons: list[Floats] = []
        for name in self.compared_features:
            quantizer = self.quantizers[name]
            if name in queries:
                comparisons += quantizer.compare_candidates(queries[name], candidates[name], True)
            else:
                comparisons += [np.full(shape, np.nan)] * quantizer.comparison_feature_count
        return comparisons

    def resolve_layout(self, layout: Mapping[str, Any], features: object) -> Mapping[str, Any]:
        """Return the layout by which to parse a caller's `features`, given the saved `layout`.

        A subclass adds what its feature extractor has fitted, or rejects `features`.
        """
        return layout

    @cached_property
    def input_features(self) -> tuple[str, ...]:
        """The names of the stored features that scoring reads of a candidate."""
        return (
            (*self.compared_features, PROJECTIONS)
            if PROJECTIONS in self.quantizers
            else self.compared_features
        )

    @cached_property
    def input_value_count(self) -> int:
        """About how many values `input_features` hold for one item."""
        widths = (self.quantizers[name].width for name in self.input_features)
        return sum(min(width, _TYPICAL_SPARSE_VALUES) for width in widths)

    @property
    def is_zero_copy(self) -> bool:
        """Whether only a kernel reads the candidates' values, so that none are dequantized."""
        return bool(product_kernel.loaded) and self._supports_kernel

    @cached_property
    def _supports_kernel(self) -> bool:
        quantizers = (self.quantizers[name] for name in self.input_features)
        copies_projections = self.has_competition or self.class_decoder is not None
        return not copies_projections and all(
            isinstance(quantizer, DenseQuantizer) and quantizer.supports_kernel
            for quantizer in quantizers
        )

    @property
    def comparison_feature_count(self) -> int:
        return (
            self._feature_comparison_count
            + _PROJECTION_FEATURE_COUNT * (PROJECTIONS in self.quantizers)
            + _MARGIN_FEATURE_COUNT * self.has_competition
            + (self.class_decoder is not None)
        )

    @property
    def _feature_comparison_count(self) -> int:
        """The number of comparison features that precede the cosine of the projections."""
        quantizers = (self.quantizers[name] for name in self.compared_features)
        return sum(quantizer.comparison_feature_count for quantizer in quantizers)

    @property
    def projection_quantizer(self) -> DenseQuantizer:
        quantizer = self.quantizers[PROJECTIONS]
        assert isinstance(quantizer, DenseQuantizer)
        return quantizer

    def to_spec(self, writer: ArrayWriter) -> Spec:
        """Return the scorer's specification, and add the arrays that it names to `writer`."""
        return {
            "quantizers": {
                name: self._serialize_quantizer(quantizer, writer)
                for name, quantizer in self.quantizers.items()
            },
            "compared_features": list(self.compared_features),
            "candidate_budget": self.candidate_budget.to_spec(),
            "weights": None if self.weights is None else self.weights.to_spec(writer),
            "application_models": self._serialize_application_models(writer),
            "has_competition": self.has_competition,
            "is_calibrated": self.is_calibrated,
            "has_partial_labels": self.has_partial_labels,
            "fusion_weights": self.fusion_weights.to_spec(),
            "class_decoder": self.class_decoder and self.class_decoder.to_spec(writer),
            "known_class_expert": self.known_class_expert
            and self.known_class_expert.to_spec(writer),
        }

    @classmethod
    def from_spec(cls, spec: Spec, reader: ArrayReader, encoder: Encoder) -> Self:
        """Invert `to_spec`. Raise unless `spec` is consistent with its arrays and `encoder`."""
        widths = encoder.widths | ({PROJECTIONS: encoder.n_bits} if spec["weights"] else {})
        quantizers = {
            name: cls._deserialize_quantizer(spec["quantizers"][name], reader, width)
            for name, width in widths.items()
        }
        require_valid(encoder.widths.keys() >= set(spec["compared_features"]), "compared feature")
        scorer = cls(
            quantizers,
            tuple(spec["compared_features"]),
            CandidateBudget.from_spec(spec["candidate_budget"]),
            has_competition=bool(spec["has_competition"]),
            is_calibrated=bool(spec["is_calibrated"]),
            has_partial_labels=bool(spec.get("has_partial_labels")),
        )
        if "fusion_weights" in spec:
            scorer = replace(scorer, fusion_weights=FusionWeights.from_spec(spec["fusion_weights"]))
        if decoder_spec := spec.get("class_decoder"):
            decoder = ClassDecoder.from_spec(decoder_spec, reader, encoder.n_bits)
            scorer = replace(scorer, class_decoder=decoder)
        if spec["weights"]:
            weights = ScorerWeights.from_spec(
                spec["weights"], reader, scorer.comparison_feature_count
            )
            scorer = replace(scorer, weights=weights)
        if expert_spec := spec.get("known_class_expert"):
            expert = KnownClassExpert.from_spec(
                expert_spec, reader, scorer.comparison_feature_count
            )
            scorer = replace(scorer, known_class_expert=expert)
        return scorer._with_application_models(spec["application_models"], reader)

    # A subclass that has its own quantizer or models overrides these four.

    @staticmethod
    def _serialize_quantizer(quantizer: Quantizer, writer: ArrayWriter) -> Spec:
        return serialize_quantizer(quantizer, writer)

    @staticmethod
    def _deserialize_quantizer(spec: Spec, reader: ArrayReader, width: int) -> Quantizer:
        return deserialize_quantizer(spec, reader, width)

    def _serialize_application_models(self, writer: ArrayWriter) -> list[Spec]:
        return []

    def _with_application_models(self, specs: list[Spec], reader: ArrayReader) -> Self:
        require_valid(not specs, "scorer")
        return self


def deserialize_scorer(spec: Spec, reader: ArrayReader, encoder: Encoder) -> Scorer:
    """Return the scorer of `spec`: an application's if a quantizer has its `description`."""
    quantizer_specs = dict(spec["quantizers"]).values()
    descriptions = (entry["description"] for entry in quantizer_specs if "description" in entry)
    return get_implementation(Scorer, next(descriptions, None)).from_spec(spec, reader, encoder)


def to_probabilities(log_odds: Floats) -> Floats:
    return np.asarray((1 + np.tanh(log_odds / 2)) / 2)


def standardize_comparisons(comparisons: Floats, mean: Floats, scale: Floats) -> Floats:
    """Return z-scores. One that is NaN, because an item lacks a feature, gets the others' mean."""
    inputs = (comparisons - mean) / scale
    if not (is_finite := np.isfinite(inputs)).all():
        inputs = np.where(is_finite, inputs, _compute_finite_mean(inputs)[..., None])
    return inputs


def _compute_finite_mean(values: Floats) -> Floats:
    is_finite = np.isfinite(values)
    totals = np.where(is_finite, values, 0).sum(axis=-1)
    return np.asarray(totals / np.maximum(is_finite.sum(axis=-1), 1))


def _compare_classes(decoder: ClassDecoder, queries: Floats, candidates: Floats) -> Floats:
    """Return the (n_queries, n_candidates) log-odds of a common class, given both projections."""
    query_probabilities = decoder.decode_projections(queries)
    probabilities = decoder.decode_projections(candidates)
    probabilities = probabilities.reshape(len(queries), -1, probabilities.shape[1])
    products = np.vecdot(probabilities, query_probabilities[:, None])
    return np.asarray(np.log((products + _MIN_ODDS) / (1 - products + _MIN_ODDS)))


def _compute_margins(cosines: Floats, levels: Floats) -> list[Floats]:
    """Return by how much each of `cosines`, `(n_queries, n_candidates)`, exceeds three others.

    Those are the query's cosine with its best other candidate, and the candidate's with its nearest
    competitor and, on average, its nearest few. A copy of the query is no competitor, and has none.
    `levels` are the candidates' quantized projections.
    """
    vectors = levels.reshape(*cosines.shape, -1)
    norms = compute_row_norms(vectors) + _NORM_EPSILON
    # Products of integers this small are exact, and so the same in any batch.
    products = vectors @ vectors[:, :COMPETITOR_COUNT].mT
    mutual_cosines = products / (norms[:, :, None] * norms[:, None, :COMPETITOR_COUNT])
    is_distinct = cosines < _MIN_COPY_COSINE
    is_competitor = (
        is_distinct[:, :, None]
        & is_distinct[:, None, :COMPETITOR_COUNT]
        & (np.eye(products.shape[1], products.shape[2]) == 0)
    )
    ascending = np.sort(np.where(is_competitor, mutual_cosines, 0), axis=2)
    nearest = ascending[:, :, -_NEAREST_COMPETITOR_COUNT:]
    best_other = np.where(is_competitor, cosines[:, None, :COMPETITOR_COUNT], 0).max(axis=2)
    return [cosines - best_other, cosines - nearest[:, :, -1], cosines - nearest.mean(axis=2)]

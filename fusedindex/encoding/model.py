"""The result of training: an encoder, its calibration and a pair scorer."""

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusedindex import parallel
from fusedindex.batch import FOLDED_WIDTH, Batch, is_sparse
from fusedindex.encoding.calibration import Calibration
from fusedindex.encoding.class_decoder import ClassDecoder
from fusedindex.encoding.encoder import Encoder, pack_signs
from fusedindex.encoding.serialization import (
    ArrayReader,
    ArrayWriter,
    deserialize_encoder,
    serialize_encoder,
)
from fusedindex.encoding.stored_features import StoredFeature
from fusedindex.errors import InputError
from fusedindex.extraction import ExtractedFeature
from fusedindex.matching.scorer import PROJECTIONS, QueryValues, Scorer, deserialize_scorer
from fusedindex.parallel import limit_blas_threads
from fusedindex.types import Array, Codes, Progress, Rows

_ITEMS_PER_JOB = 512


class EncodedItems(NamedTuple):
    """The codes of some items, and their stored features by name."""

    codes: Codes
    stored_features: dict[str, StoredFeature]

    @staticmethod
    def concatenate(chunks: Sequence[EncodedItems]) -> EncodedItems:
        stored_features = {
            name: StoredFeature.concatenate_chunks(
                [chunk.stored_features[name] for chunk in chunks]
            )
            for name in chunks[0].stored_features
        }
        return EncodedItems(np.concatenate([chunk.codes for chunk in chunks]), stored_features)

    def take_rows(self, rows: Rows) -> EncodedItems:
        stored_features = {
            name: feature.take_rows(rows) for name, feature in self.stored_features.items()
        }
        return EncodedItems(self.codes[rows], stored_features)


@dataclass(frozen=True)
class Model:
    """All that an index has learned.

    summary: JSON values for `info()`.
    calibration: None unless training had enough matches that form small groups.
    scorer: None unless the index keeps features.
    class_decoder: None unless the code has class probabilities and there is no scorer.
    """

    encoder: Encoder
    summary: dict[str, Any]
    calibration: Calibration | None = None
    scorer: Scorer | None = None
    class_decoder: ClassDecoder | None = None

    def to_arrays(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return a JSON header, and the numeric arrays that it names."""
        spec, arrays = serialize_encoder(self.encoder)
        writer = ArrayWriter(arrays)
        calibration = {"calibration": self.calibration.to_json()} if self.calibration else {}
        header = {"spec": spec, "summary": self.summary | calibration}
        if self.scorer:
            header["scorer"] = self.scorer.to_spec(writer)
        if self.class_decoder:
            header["class_decoder"] = self.class_decoder.to_spec(writer)
        return header, writer.arrays

    @staticmethod
    def from_arrays(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Model:
        """Invert `to_arrays`. Raise `ValueError` unless `header` and `arrays` are consistent."""
        encoder = deserialize_encoder(header["spec"], arrays)
        summary = dict(header["summary"])
        calibration_json = summary.pop("calibration", None)
        calibration = calibration_json and Calibration.from_json(calibration_json, encoder.n_bits)
        scorer = None
        if "scorer" in header:
            # A retrained model reuses part of the scorer, which must not keep this file mapped.
            scorer = deepcopy(deserialize_scorer(header["scorer"], ArrayReader(arrays), encoder))
        decoder = None
        if decoder_spec := header.get("class_decoder"):
            decoder = ClassDecoder.from_spec(decoder_spec, ArrayReader(arrays), encoder.n_bits)
        return Model(encoder, summary, calibration, scorer, decoder)

    def describe(self) -> dict[str, Any]:
        """Return what training chose, as JSON values."""
        summary = deepcopy(self.summary)
        if self.scorer and self.scorer.is_calibrated:
            summary["scorer"] = "calibrated"
        elif self.scorer:
            summary["scorer"] = "learned" if self.scorer.weights else "cosine"
        return summary

    @property
    def required_calibration(self) -> Calibration:
        """`calibration`, which a caller who gives no radius needs."""
        if self.calibration is None:
            raise InputError(
                "give a radius: there is a default only after training on enough matches "
                "that form small groups of near copies, not on classes"
            )
        return self.calibration

    def encode_queries(self, batch: Batch, threads: int) -> tuple[Codes, QueryValues]:
        """Return the codes of `batch`, and the values by which the scorer compares its items."""
        assert self.scorer is not None
        if PROJECTIONS not in self.scorer.quantizers:
            return self.encoder.encode_features(batch, threads=threads), self._clip_values(batch)
        projections = self.encoder.compute_projections(batch, threads=threads)
        return pack_signs(projections), self._clip_values(batch) | {PROJECTIONS: projections}

    def encode_single_query(self, features: object) -> tuple[Codes, QueryValues] | None:
        """As `encode_queries` for one item, or None if the encoder's kernel rejects `features`."""
        if not self.scorer:
            return None
        result = self.encoder.project_single(features, PROJECTIONS in self.scorer.quantizers)
        if result is None:
            return None
        code, values, projections = result
        return code, values | {PROJECTIONS: projections}

    def encode_items(
        self,
        batch: Batch,
        threads: int,
        progress: Progress | None,
        excluded_features: Collection[str] = (),
    ) -> EncodedItems:
        """Return the codes of `batch`, and its stored features except for `excluded_features`."""
        if self.scorer is None or not len(batch):
            return EncodedItems(
                self.encoder.encode_features(batch, threads=threads, progress=progress), {}
            )
        quantizers = {
            name: quantizer
            for name, quantizer in self.scorer.quantizers.items()
            if name not in excluded_features
        }

        codes = np.empty((len(batch), self.encoder.n_bits // 8), np.uint8)

        def encode_job(items: Batch) -> dict[str, StoredFeature]:
            start = items.first_row - batch.first_row
            codes[start : start + len(items)], values = self.encode_queries(items, 1)
            return {
                name: quantizer.quantize_values(values[name])
                if name in values
                else quantizer.create_missing_items(len(items))
                for name, quantizer in quantizers.items()
            }

        results: list[dict[str, StoredFeature]] = []
        for chunk in batch.split_rows(batch.chunk_size):
            with limit_blas_threads():
                results += parallel.run_jobs(
                    encode_job, list(chunk.split_rows(_ITEMS_PER_JOB)), threads
                )
            if progress:
                progress("encoding", chunk.first_row - batch.first_row + len(chunk), len(batch))
        stored_features = {
            name: StoredFeature.concatenate_chunks([result[name] for result in results])
            for name in quantizers
        }
        return EncodedItems(codes, stored_features)

    def _clip_values(self, batch: Batch) -> dict[str, Any]:
        """Return the unfolded values of a fetched and validated `batch`, within their bounds."""
        values = {
            name: source
            if is_sparse(source) or isinstance(source, ExtractedFeature)
            else np.asanyarray(source)
            for name, source in batch.sources.items()
        }
        for name in values.keys() & self.encoder.bounds.keys():
            if isinstance(values[name], np.ndarray) and batch.widths[name] <= FOLDED_WIDTH:
                values[name] = values[name].clip(*self.encoder.bounds[name])
        return values

"""The bits of a record's text, and their stored form."""

from dataclasses import dataclass
from typing import Any, Self, override

import numpy as np

from fusedindex.encoding.hasher import FeatureHasher
from fusedindex.encoding.serialization import ArrayReader, ArrayWriter, Spec, require_valid
from fusedindex.errors import InputError
from fusedindex.limits import MAX_BITS
from fusedindex.records.hash_families import MAX_SEED, HashFamilies
from fusedindex.records.text import DESCRIPTION_VERSION, RECORD_FEATURE, RecordText
from fusedindex.records.tokenizer import MAX_FIELDS
from fusedindex.types import Array

_MAX_THRESHOLD = 1 << 24  # float32 represents smaller integers exactly


@dataclass(frozen=True, eq=False)
class RecordHasher(FeatureHasher):
    """thresholds: (n_bits,) int32. A bit is set if its projection by `families` is larger."""

    families: HashFamilies
    thresholds: Array
    feature = RECORD_FEATURE

    @property
    @override
    def n_bits(self) -> int:
        return len(self.thresholds)

    @override
    def compute_projections(self, values: Any) -> Array:
        if not isinstance(values, RecordText):
            raise InputError("the index holds records: give it Records(table)")
        projections = self.families.compute_projections(values)
        projections -= self.thresholds
        return projections

    @override
    def to_spec(self, writer: ArrayWriter) -> Spec:
        return {
            "description": {"kind": "records", "version": DESCRIPTION_VERSION},
            "field_weights": writer.add_array(self.families.field_weights, "<f8"),
            "seeds": self.families.seeds.tolist(),
            "bit_counts": self.families.bit_counts.tolist(),
            "thresholds": writer.add_array(self.thresholds),
        }

    @classmethod
    @override
    def from_spec(cls, spec: Spec, reader: ArrayReader) -> Self:
        seeds, bit_counts = list(spec["seeds"]), list(spec["bit_counts"])
        require_valid(all(type(seed) is int and 0 <= seed <= MAX_SEED for seed in seeds), "seed")
        are_counts_valid = all(type(count) is int and 0 < count <= MAX_BITS for count in bit_counts)
        require_valid(are_counts_valid and len(bit_counts) == len(seeds), "number of bits")
        field_weights = reader.read_array(spec["field_weights"], len(seeds), None).astype(float)
        require_valid(field_weights.shape[1] <= MAX_FIELDS, "number of fields")
        thresholds = reader.read_array(spec["thresholds"], sum(bit_counts))
        require_valid(np.abs(thresholds).max().item() <= _MAX_THRESHOLD, "threshold")
        families = HashFamilies(field_weights, np.array(seeds), np.array(bit_counts))
        return cls(families, thresholds.astype(np.int32))

"""The saved form of a `LinkageModel`. Keys are below 2**53, and so are saved as float64."""

import numpy as np

from fusedindex.encoding.serialization import (
    ArrayReader,
    ArrayWriter,
    Spec,
    parse_non_negative,
    require_valid,
)
from fusedindex.records.columns import ColumnProfile, Kind, Role
from fusedindex.records.comparison import Comparator
from fusedindex.records.competition import COMPETITION_FEATURE_COUNT
from fusedindex.records.correction import Correction, count_mixture_features
from fusedindex.records.frequencies import WordFrequencies
from fusedindex.records.kernels.levels import LEVEL_COUNT, NEAR_BIN_SHARES
from fusedindex.records.key_table import KeyTable
from fusedindex.records.mixture import CLASS_COUNT, MixtureModel
from fusedindex.records.model import LinkageModel
from fusedindex.records.source_effects import (
    MAX_MODELLED_SOURCES,
    SourceEffects,
    count_source_pairs,
)
from fusedindex.types import Array


def serialize_linkage_model(model: LinkageModel, writer: ArrayWriter) -> Spec:
    mixture, comparator = model.mixture, model.mixture.comparator
    profile, frequencies = comparator.profile, comparator.frequencies
    arrays = {
        "entity_counts": frequencies.entity_counts,
        "rare_counts": frequencies.rare_counts,
        "word_keys": frequencies.words.keys.astype(float),
        "word_counts": frequencies.words.values,
        "bigram_keys": frequencies.bigrams.keys.astype(float),
        "bigram_excess": frequencies.bigrams.values,
        "placeholder_keys": comparator.placeholder_keys.astype(float),
        "temperatures": comparator.temperatures,
        "distance_edges": comparator.distance_edges,
        "level_weights": mixture.level_weights,
        "variant_level_weights": mixture.variant_level_weights,
        "dependence": mixture.dependence,
        "sharing": mixture.sharing,
        "log_priors": mixture.log_priors,
    }
    if mixture.source_effects is not None:
        level_offsets = mixture.source_effects.level_offsets
        arrays |= {
            "source_level_offsets": level_offsets.reshape(-1, LEVEL_COUNT),
            "source_prior_offsets": mixture.source_effects.prior_offsets,
        }
    if model.correction is not None:
        arrays |= {
            "coefficients": model.correction.coefficients,
            "mean": model.correction.mean,
            "competition_weights": model.correction.competition_weights,
            "extra_match_odds": model.correction.extra_match_odds,
            "single_query_weights": model.correction.single_query_weights,
        }
    return {
        "kinds": list(map(str, profile.kinds)),
        "roles": list(map(str, profile.roles)),
        "identity": profile.identity,
        "name_information": comparator.name_information,
        "source_keys": comparator.source_keys.tolist(),
        "record_count": model.record_count,
        "links_two_tables": model.links_two_tables,
        **writer.add_arrays({key: array for key, array in arrays.items() if array.size}),
    }


def deserialize_linkage_model(
    spec: Spec, reader: ArrayReader, field_count: int, vector_count: int, overlap_count: int
) -> LinkageModel:
    """Invert `serialize_linkage_model`, for records with `overlap_count` overlap features."""

    def read_array(key: str, *shape: int | None) -> Array:
        return reader.read_array(spec[key], *shape).astype(float)

    def read_keys(key: str) -> Array:
        return (read_array(key, None) if key in spec else np.empty(0)).astype(np.int64)

    def read_table(keys_key: str, values_key: str) -> KeyTable:
        keys = read_keys(keys_key)
        values = read_array(values_key, len(keys)) if len(keys) else np.empty(0)
        return KeyTable(keys, values.astype(np.float32))

    column_count = field_count + vector_count
    kinds, roles = tuple(map(Kind, spec["kinds"])), tuple(map(Role, spec["roles"]))
    is_vector = [kind == Kind.VECTOR for kind in kinds]
    require_valid(is_vector == [False] * field_count + [True] * vector_count, "kinds of columns")
    require_valid((Kind.LATITUDE in kinds) == (Kind.LONGITUDE in kinds), "coordinates")
    require_valid(len(roles) == column_count and spec["identity"] in range(field_count), "roles")
    frequencies = WordFrequencies(
        read_array("entity_counts", field_count),
        read_array("rare_counts", field_count),
        read_table("word_keys", "word_counts"),
        read_table("bigram_keys", "bigram_excess"),
    )
    source_keys = np.array(spec["source_keys"], np.int64)
    require_valid(source_keys.ndim == 1 and len(source_keys) <= MAX_MODELLED_SOURCES, "sources")
    source_effects = None
    if "source_prior_offsets" in spec:
        pair_count = count_source_pairs(len(source_keys))
        level_offsets = read_array("source_level_offsets", column_count * pair_count, LEVEL_COUNT)
        source_effects = SourceEffects(
            level_offsets.reshape(column_count, pair_count, LEVEL_COUNT),
            read_array("source_prior_offsets", pair_count),
        )
    comparator = Comparator(
        ColumnProfile(kinds, roles, int(spec["identity"])),
        frequencies,
        read_array("temperatures", column_count),
        read_array("distance_edges", column_count, len(NEAR_BIN_SHARES)),
        read_keys("placeholder_keys"),
        parse_non_negative(spec["name_information"]),
        source_keys,
    )
    mixture = MixtureModel(
        comparator,
        read_array("level_weights", column_count, LEVEL_COUNT),
        read_array("variant_level_weights", LEVEL_COUNT),
        read_array("dependence", column_count, column_count),
        read_array("sharing", CLASS_COUNT - 1, column_count),
        read_array("log_priors", CLASS_COUNT),
        source_effects,
    )
    correction = None
    if "coefficients" in spec:
        mean = read_array("mean", None)
        extra_count = len(mean) - count_mixture_features(column_count)
        require_valid(extra_count in (0, overlap_count), "number of features")
        correction = Correction(
            read_array("coefficients", 2, len(mean) + 1),
            mean,
            read_array("competition_weights", COMPETITION_FEATURE_COUNT),
            read_array("extra_match_odds", 2),
            read_array("single_query_weights", 3),
        )
    record_count = int(parse_non_negative(spec["record_count"]))
    return LinkageModel(mixture, correction, record_count, bool(spec["links_two_tables"]))

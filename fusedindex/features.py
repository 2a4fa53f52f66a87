"""Parsing a caller's features, and validating their names, dtypes and shapes at the boundary.

`widths` maps each feature that the index was trained on to its column count. None accepts any.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fusedindex.batch import Batch, create_missing_feature_error, is_sparse
from fusedindex.conversion import convert_tensor
from fusedindex.errors import InputError, LimitError
from fusedindex.extraction import ExtractedFeature, find_extracted_features
from fusedindex.limits import MAX_DIMENSIONS, MAX_FEATURES
from fusedindex.types import Array
from fusedindex.validation import DEFAULT_FEATURE_NAME, check_row_alignment

# How the training tables were read. Its keys are "roles", each column's role; "columns", each
# feature's column names; and "described", the feature extractor's configuration.
type Layout = Mapping[str, Any]


@dataclass(frozen=True)
class ParsedFeatures:
    """A caller's features, with every table among them converted to arrays."""

    features: Any
    layout: Layout = field(default_factory=dict)
    id_column: Any = None  # of a table
    is_id_column_guessed: bool = False
    source_ids: Any = None  # the `ids` attribute of the input, such as `read_features` sets
    extracted_feature: ExtractedFeature | None = None
    records: Any = None  # the caller's `Records`, including columns that the index ignores

    def resolve_ids(self, explicit_ids: Any = None) -> Any:
        """Return the caller's `explicit_ids`, or else the input's own ids, or None."""
        if explicit_ids is not None:
            # The ids of `records` may come from a column that the index ignores.
            is_from_records = explicit_ids is getattr(self.records, "ids", None)
            return self.source_ids if is_from_records else explicit_ids
        if self.id_column is None:
            return None if self.extracted_feature is None else self.extracted_feature.ids
        from fusedindex.io.id_columns import parse_unique_ids, try_parse_unique_ids

        if self.is_id_column_guessed:
            return try_parse_unique_ids(self.id_column)
        return parse_unique_ids(self.id_column)

    def resolve_metadata(self, explicit_metadata: Any, kinds: Mapping[str, Any]) -> Any:
        """Return the metadata to store: `explicit_metadata`, or else the input's own."""
        if self.extracted_feature is None:
            return explicit_metadata
        if self.records is not None and explicit_metadata is vars(self.records).get("metadata"):
            explicit_metadata = None
        return self.extracted_feature.resolve_metadata(explicit_metadata, kinds)

    def get_query_ids(self) -> Any:
        """Return the input's ids, or None if they are invalid: queries do not need ids."""
        if self.id_column is None:
            return self.resolve_ids(self.source_ids)
        return replace(self, is_id_column_guessed=True).resolve_ids()


def parse_features(
    features: Any, widths: Mapping[str, int] | None = None, layout: Layout | None = None
) -> ParsedFeatures:
    """Convert the tables in `features` like files, selecting columns by the names in `layout`."""
    if isinstance(features, Batch):
        return ParsedFeatures(features, getattr(features, "layout", {}))
    if extracted := find_extracted_features(features):
        return _parse_extracted_features(extracted, features, widths, layout or {})
    inputs = features if isinstance(features, Mapping) else {None: features}
    if all(type(value) is np.ndarray and value.dtype.kind != "O" for value in inputs.values()):
        return ParsedFeatures(features)
    from fusedindex.io.frames import convert_frames

    check_row_alignment(features=features)
    arrays, table_layout, key = convert_frames(inputs, widths or {}, layout or {})
    return ParsedFeatures(
        features=arrays.get(None, arrays),
        layout=getattr(inputs, "layout", table_layout),
        id_column=key.column if key else None,
        is_id_column_guessed=bool(key and key.is_guessed),
        source_ids=getattr(inputs, "ids", None),
    )


def _parse_extracted_features(
    extracted: dict[str, ExtractedFeature],
    features: Mapping[str, Any],
    widths: Mapping[str, int] | None,
    layout: Layout,
) -> ParsedFeatures:
    """Configure the `extracted` members of `features` by `layout`, and parse the other members."""
    others = {name: value for name, value in features.items() if name not in extracted}
    # A collection from `read_features` has its own ids and metadata, and its pairs refer to rows.
    is_collection = hasattr(features, "layout")
    records = None if is_collection else getattr(next(iter(extracted.values())), "table", None)

    id_source, exclusions = features, {}
    if records is not None:
        from fusedindex.io.options import build_exclusion_layout

        id_source = filtered_records = records.apply_column_roles(layout)
        exclusions = build_exclusion_layout(filtered_records.excluded_columns)
        if filtered_records is not records:
            extracted = find_extracted_features(filtered_records)
            dropped_names = records.keys() - filtered_records.keys()
            others = {name: value for name, value in others.items() if name not in dropped_names}

    if saved_configuration := layout.get("described"):
        extracted = {
            name: feature.conform_to(saved_configuration) for name, feature in extracted.items()
        }
    first_feature = next(iter(extracted.values()))
    parsed = parse_features(others, widths, layout)
    return replace(
        parsed,
        features={**extracted, **parsed.features},
        layout={
            **parsed.layout,
            **exclusions,
            **getattr(features, "layout", {}),
            "described": first_feature.description,
        },
        extracted_feature=None if is_collection else first_feature,
        records=records,
        source_ids=getattr(id_source, "ids", None),
    )


def check_features(
    features: Any, widths: Mapping[str, int] | None = None, *, allow_missing: bool = False
) -> Batch:
    """Check the names, dtypes and shapes of `features` against `widths`, reading no values.

    `allow_missing` accepts absent features and masked rows.
    """
    if isinstance(features, Batch):
        if widths is None or widths == features.widths:
            return replace(features, allow_missing=True) if allow_missing else features
        allow_missing = allow_missing or features.allow_missing
        features = features.sources
    features = parse_features(features, widths).features
    if not isinstance(features, Mapping):
        if widths is not None and len(widths) > 1:
            names = _format_names(widths)
            raise InputError(f"got one bare array, but expected a mapping of {names}")
        features = {next(iter(widths or [DEFAULT_FEATURE_NAME])): features}
    if not features:
        raise InputError("no features were given")
    if len(features) > MAX_FEATURES:
        raise LimitError(f"got {len(features)} features, but the limit is {MAX_FEATURES}")

    sources = {name: _check_source(name, value, widths) for name, value in features.items()}
    _check_row_counts(sources)
    if widths is None:
        widths = {name: int(sources[name].shape[1]) for name in sorted(sources)}
    elif len(sources) < len(widths) and not allow_missing:
        names = _format_names(widths.keys() - sources.keys())
        raise create_missing_feature_error(f"feature {names} is missing")
    return Batch(sources, dict(widths), allow_missing)


def _check_source(name: object, value: Any, widths: Mapping[str, int] | None) -> Any:
    """Return the `value` of feature `name` as a 2-D numeric object that supports row slicing."""
    if not isinstance(name, str) or not name:
        raise InputError(f"a feature's name must be non-empty text, but got {name!r}")
    if widths is not None and name not in widths:
        names = _format_names(widths)
        raise InputError(f"unknown feature {name!r}: the index was trained on {names}")

    value = convert_tensor(value)
    if is_sparse(value):
        value = (value.reshape(1, -1) if value.ndim == 1 else value).tocsr()
    elif not isinstance(getattr(value, "dtype", None), np.dtype) or len(value.shape) != 2:
        value = _to_matrix(name, value)

    if value.dtype.kind not in "biuf":
        raise InputError(f"feature {name!r} must hold real numbers, but its type is {value.dtype}")
    if len(value.shape) != 2 or not value.shape[1]:
        raise InputError(f"feature {name!r} must be items x columns, but has shape {value.shape}")
    width = value.shape[1]
    if width > MAX_DIMENSIONS:
        raise LimitError(f"feature {name!r} has {width} columns; the limit is {MAX_DIMENSIONS}")
    if widths is not None and width != widths[name]:
        raise InputError(
            f"feature {name!r} has {width} columns, but the index was trained on {widths[name]}"
        )
    return value


def _to_matrix(name: str, value: Any) -> Array:
    """Convert a list to an array, a `(d,)` vector to `(1, d)`, and `(n, 1, d)` to `(n, d)`."""
    try:
        if isinstance(value, list | tuple) and value and hasattr(value[0], "dtype"):
            value = list(map(convert_tensor, value))
        array: Array = np.asanyarray(value)
        if array.dtype == object and not any(isinstance(cell, str | bytes) for cell in array.flat):
            array = array.astype(np.float64)  # a data frame with several numeric dtypes
    except (TypeError, ValueError) as error:
        raise InputError(f"feature {name!r} is not a table of numbers: {error}") from error
    if array.ndim > 2 and sum(size > 1 for size in array.shape[1:]) == 1:
        return array.reshape(len(array), max(array.shape[1:]))
    return array[None] if array.ndim == 1 else array


def _check_row_counts(sources: dict[str, Any]) -> None:
    first_name = next(iter(sources))
    expected_count = sources[first_name].shape[0]
    for name, source in sources.items():
        row_count = source.shape[0]
        if row_count != expected_count:
            raise InputError(
                f"feature {name!r} has {row_count} rows, but {first_name!r} has {expected_count}"
            )


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(names)))

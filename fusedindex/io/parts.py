"""The contents of one feature argument, in any format, and the naming of its features."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from fusedindex.errors import InputError
from fusedindex.io.columns import InputColumn
from fusedindex.io.options import ReadOptions, build_exclusion_layout, format_names
from fusedindex.io.paths import InputLocation
from fusedindex.io.sources import Source
from fusedindex.types import Array


@dataclass
class InputPart:
    """The features and columns of one input, in its own row order."""

    path: Path | str
    features: dict[str, Source]
    id_column: InputColumn | None = None
    has_inferred_ids: bool = False  # whether the id column's name only suggests ids
    labels: InputColumn | None = None
    metadata: Sequence[InputColumn] = ()
    unused_options: Sequence[str] = ()  # the options that would read its labels or pairs
    has_codes: bool = False  # whether its only feature is precomputed codes
    layout: Mapping[str, Any] = field(default_factory=dict)  # entries for the index's layout

    def __len__(self) -> int:
        return int(next(iter(self.features.values())).shape[0])


class ExtractedItems(Protocol):
    """The features that a feature extractor produced, by name: `Images` or `Records`."""

    @property
    def ids(self) -> Array | None: ...

    @property
    def metadata(self) -> Mapping[str, Array]: ...

    def items(self) -> Iterable[tuple[str, Any]]: ...


def build_extracted_part(items: ExtractedItems, layout: Mapping[str, Any] | None) -> InputPart:
    """Return `items` as a part, so that files can be joined to them by id.

    `layout` is that of the index that the items are for, or None before training.
    """
    if layout is not None and hasattr(items, "apply_column_roles"):
        items = items.apply_column_roles(layout)
    features = dict(items.items())
    extracted = [name for name, feature in features.items() if hasattr(feature, "description")]
    kind = features[extracted[0]].description["kind"]
    if layout is not None:
        saved_description = layout.get("described", {})
        if saved_description.get("kind") != kind:
            raise InputError(f"the index was not trained on {kind}")
        features |= {name: features[name].conform_to(saved_description) for name in extracted}

    def build_column(name: str, values: Array) -> InputColumn:
        return InputColumn(name, values, lambda row: f"the {kind}, row {row}")

    exclusions = build_exclusion_layout(getattr(items, "excluded_columns", ()))
    return InputPart(
        f"the {kind}",
        features,
        None if items.ids is None else build_column("id", items.ids),
        metadata=[build_column(name, values) for name, values in items.metadata.items()],
        layout={"described": features[extracted[0]].description, **exclusions},
    )


def assign_feature_names(
    locations: list[InputLocation], parts: list[InputPart], options: ReadOptions
) -> None:
    """Rename the features of `parts` in place, and validate them against the index."""
    schema = options.index_schema
    name_counts = Counter(name for part in parts for name in part.features)
    part_by_name: dict[str, InputPart] = {}
    for location, part in zip(locations, parts, strict=True):
        array_name, source = next(iter(part.features.items()))
        if len(part.features) == 1:
            is_unique = name_counts[array_name] == 1
            name = _choose_feature_name(location, array_name, is_unique, options)
            if not location.name and len(parts) == 1:
                name = _match_only_feature(part, name, options)
            part.features = {name: source}
        elif location.name:
            raise InputError(
                f"{part.path} holds the features {format_names(part.features)}: select the one to "
                f"name {location.name!r}, as {location.name}={part.path}:{array_name}"
            )

        part.features = {
            schema.match_feature_name(name): source for name, source in part.features.items()
        }
        for name, source in part.features.items():
            if part_by_name.setdefault(name, part) is not part:
                raise InputError(
                    f"{part_by_name[name].path} and {part.path} both give a feature {name!r}: "
                    "give them distinct names as NAME=FILE, or read shards with a quoted glob"
                )
            if schema.widths and not options.new_features:
                _validate_feature(part.path, name, source, schema.widths)


def _choose_feature_name(
    location: InputLocation, array_name: str, is_unique: bool, options: ReadOptions
) -> str:
    """Return the name of a file's only feature: the user's, else the array's, else the file's.

    `is_unique` is whether no other file has an array called `array_name`.
    """
    widths = options.index_schema.widths
    index_uses_stem = location.stem in widths and array_name not in widths
    default_name = array_name if array_name and is_unique and not index_uses_stem else location.stem
    return options.index_schema.match_feature_name(location.name or default_name)


def _match_only_feature(part: InputPart, name: str, options: ReadOptions) -> str:
    """Return the name of the index's only feature for `part`, the only input, or else `name`.

    If new features are allowed, a different width marks `part` as a new feature.
    """
    widths = options.index_schema.widths
    if len(widths) != 1 or name in widths:
        return name
    ((trained_name, trained_width),) = widths.items()
    if options.new_features:
        (source,) = part.features.values()
        if source.shape[1] != trained_width:
            return name
        options.add_remark(
            f"{part.path} is taken for {trained_name!r}: add a new feature as NAME=FILE"
        )
    return trained_name


def _validate_feature(
    path: Path | str, name: str, source: Source, widths: Mapping[str, int]
) -> None:
    """Raise unless the index's `widths` has the feature `name` with the width of `source`."""
    if name not in widths:
        raise InputError(
            f"{path} gives a feature {name!r}, but the index has {format_names(widths)}: "
            f"specify which it is, as NAME={path}"
        )
    width = source.shape[1]
    if width != widths[name]:
        hint = ""
        if getattr(source, "titles", ()) and width > widths[name]:
            hint = ": name the others with --id-column, --label-column or --ignore-column"
        raise InputError(
            f"{path}: feature {name!r} has {width} columns, but the index was trained "
            f"on {widths[name]}{hint}"
        )

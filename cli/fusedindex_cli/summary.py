"""Human-readable summaries, such as that of an index's `info()`."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from fusedindex_cli.output import format_count

_MAX_BAR_WIDTH = 20
_LINE_WIDTH = 80
_UNIT_FACTOR = 1000
_FLOAT32_BYTES = 4
_MIN_REPORTED_COMPRESSION = 2


def format_byte_count(byte_count: float) -> str:
    """Return `byte_count` with three significant digits and a decimal unit: `1.23 MB`."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if byte_count < _UNIT_FACTOR - 0.5:  # any more would round to four digits
            return f"{byte_count:.3g} {unit}"
        byte_count /= _UNIT_FACTOR
    return f"{byte_count:,.1f} TB"


def format_shares(shares: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {share:.0%}" for name, share in shares.items())


def format_fields(fields: Mapping[str, object]) -> Iterator[str]:
    """Yield the lines of `fields` in two columns: the names, and the wrapped values."""
    name_width = max(map(len, fields)) + 2
    for name, value in fields.items():
        for line_index, line in enumerate(textwrap.wrap(str(value), _LINE_WIDTH - name_width)):
            yield ("" if line_index else name).ljust(name_width) + line


def format_index_info(info: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines for `info`: the size, the result of training, and each feature's bits."""
    id_description = f", with {info['id_type']} ids" if info["id_type"] else ""
    metadata_columns = (
        f"{name} ({column_type or 'empty'})" for name, column_type in info["columns"].items()
    )
    fields = {
        "items": f"{info['n_items']:,}{id_description}",
        "code": f"{info['n_bits']} bits",
        "method": info["method"] or "none: the codes were made elsewhere",
        "chosen": _format_value(info.get("chosen")),
        "trained on": info.get("trained_on") and format_count(info["trained_on"], "item"),
        "held out": _format_value(info.get("held_out")),
        "warnings": " ".join(info.get("warnings", ())),
        "scorer": info.get("scorer") and f"{info['scorer']}, on kept features",
        "feature weights": format_shares(info.get("feature_weights", {})),
        "labelled queries": info.get("n_queries"),
        "columns": format_shares(info.get("columns_that_count", {})),
        "kernel weights": _format_value(info.get("kernel_weights")),
        "metadata": ", ".join(metadata_columns),
        "size": _format_storage_size(info),
    }
    yield from format_fields({name: value for name, value in fields.items() if value})
    if bits_per_feature := info.get("bits_per_feature"):
        yield ""
        yield from _format_feature_table(info["features"], bits_per_feature)


def _format_feature_table(
    column_counts: Mapping[str, int], bits_per_feature: Mapping[str, float]
) -> Iterator[str]:
    name_width = max(len("feature"), *map(len, column_counts))
    max_bit_count = max(bits_per_feature.values())
    yield f"{'feature':<{name_width}}  columns  bits"
    for name, column_count in column_counts.items():
        bit_count = bits_per_feature.get(name, 0)
        bar = "#" * round(_MAX_BAR_WIDTH * bit_count / max_bit_count)
        yield f"{name:<{name_width}}  {column_count:>7}  {bit_count:>4.0f}  {bar}".rstrip()


def _format_value(value: object) -> str:
    """Return the JSON `value` as plain text."""
    if isinstance(value, Mapping):
        return ", ".join(
            f"{key.replace('_', ' ')} {_format_value(item)}" for key, item in value.items()
        )
    if isinstance(value, list):
        return " ".join(map(_format_value, value))
    if isinstance(value, float):
        return f"{value:.3g}"
    return "" if value is None else str(value)


def _format_storage_size(info: Mapping[str, Any]) -> str:
    """Return the size on disk, and that of the codes beside that of the features as float32."""
    disk_size = f"{format_byte_count(info['bytes'])} on disk"
    if not info["n_items"] or not info["features"]:
        return disk_size
    code_bytes = info["n_bits"] // 8
    feature_bytes = _FLOAT32_BYTES * sum(info["features"].values())
    ratio = feature_bytes / code_bytes
    compression = f" ({ratio:.0f}x smaller)" if ratio >= _MIN_REPORTED_COMPRESSION else ""
    codes_size = format_byte_count(code_bytes * info["n_items"])
    features_size = format_byte_count(feature_bytes * info["n_items"])
    return f"{codes_size} of codes for {features_size} of float32{compression}; {disk_size}"

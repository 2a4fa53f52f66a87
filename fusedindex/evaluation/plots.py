"""Figure files, and the plots that show user-defined names. matplotlib is imported on first use."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusedindex.errors import InputError, MissingExtraError, StorageError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

type ComparisonRow = Mapping[str, Any]
type SeriesKey = tuple[str, str | None]  # the method, and the feature if it ran on only one

_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_MAX_FEATURE_COUNT = 12  # more names are illegible in one panel
_MIN_BAR_SLOTS = 4  # so that one or two bars do not fill the panel
_MAX_LABEL_LENGTH = 32
_LABEL_SUFFIX_LENGTH = 11  # characters after the ellipsis of a truncated label
_COMPARISON_INCHES = (11, 5)
_COMPARISON_METRICS = {"mean_average_precision": "mean average precision", "roc_area": "ROC area"}
_COLOR_CYCLE_LENGTH = 10  # matplotlib's default; the marker changes when the colors repeat
_MARKERS = "osD"
_STYLE: Any = {
    "text.parse_math": False,  # a feature's name may contain dollar signs
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "legend.frameon": False,
}


def validate_plot_path(path: str | os.PathLike[str]) -> None:
    """Raise if no plot could be written to `path`. Call it before a long computation."""
    if find_spec("matplotlib") is None:
        raise MissingExtraError("a plot needs matplotlib: install fusedindex with the extra [plot]")
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise InputError(f"a plot's path must end in .png, .svg, .pdf or .jpg: {str(path)!r}")
    if not Path(path).parent.is_dir():
        raise StorageError(f"cannot write {str(path)!r}: its directory does not exist")


@contextmanager
def open_figure(path: str | os.PathLike[str], size_inches: tuple[float, float]) -> Iterator[Figure]:
    """Yield an empty figure of `size_inches`, then save it to `path`, in its suffix's format."""
    validate_plot_path(path)
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE):
        new_figure = Figure(size_inches, layout="constrained")
        yield new_figure
        try:
            new_figure.savefig(path)
        except OSError as error:
            raise StorageError(f"cannot write {str(path)!r}: {error.strerror}") from error


def format_label(name: str, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Return `name` as one printable line, truncated in the middle to `max_length` characters."""
    label = "".join(char if char.isprintable() else repr(char)[1:-1] for char in name)
    if len(label) <= max_length:
        return label
    prefix_length = max_length - _LABEL_SUFFIX_LENGTH - 1
    return f"{label[:prefix_length]}…{label[-_LABEL_SUFFIX_LENGTH:]}"


def plot_feature_shares(axes: Axes, shares: Mapping[str, float]) -> None:
    """Plot a bar for each of `shares`, largest first. Too many small ones become one bar."""
    ranked = sorted(shares.items(), key=lambda entry: -entry[1])
    if len(ranked) > _MAX_FEATURE_COUNT:
        smallest = ranked[_MAX_FEATURE_COUNT - 1 :]
        total_share = sum(share for _, share in smallest)
        ranked[_MAX_FEATURE_COUNT - 1 :] = [(f"{len(smallest)} others", total_share)]
    positions = range(len(ranked))
    bars = axes.barh(positions, [share for _, share in ranked], height=0.6)
    axes.bar_label(bars, fmt="{:.0%}", padding=3)
    axes.set_yticks(positions, [format_label(name) for name, _ in ranked])
    axes.set(title="Share of each feature in the code", xticks=[])
    axes.set_ylim(max(len(ranked), _MIN_BAR_SLOTS) - 0.5, -0.5)
    axes.margins(x=0.12)
    axes.spines["bottom"].set_visible(False)


def plot_comparison(
    rows: Sequence[ComparisonRow], title: str, path: str | os.PathLike[str]
) -> None:
    """Plot the metrics of `rows` against the code length, to the file `path`."""
    scored_rows = [row for row in rows if row["mean_average_precision"] is not None]
    series = _group_series(scored_rows)
    code_lengths = sorted({row["bits"] for row in scored_rows} - {None})

    with open_figure(path, _COMPARISON_INCHES) as comparison_figure:
        comparison_figure.suptitle(title)
        panels = comparison_figure.subplots(1, len(_COMPARISON_METRICS))
        for axes, (metric, metric_label) in zip(panels, _COMPARISON_METRICS.items(), strict=True):
            _plot_series(axes, series, metric)
            axes.set_xscale("log", base=2)
            axes.set_xticks(code_lengths, map(str, code_lengths))
            axes.set(xlabel="bits", ylabel=metric_label)
            axes.minorticks_off()
        handles, labels = panels[-1].get_legend_handles_labels()
        comparison_figure.legend(handles, labels, loc="outside right center")


def _group_series(rows: Sequence[ComparisonRow]) -> dict[SeriesKey, list[ComparisonRow]]:
    """Group `rows` by method and feature, best first. Only the best single features are kept."""
    series: dict[SeriesKey, list[ComparisonRow]] = {}
    for row in sorted(rows, key=lambda row: -row["mean_average_precision"]):
        series.setdefault((row["method"], row["feature"]), []).append(row)
    single_feature_keys = [(method, feature) for method, feature in series if feature is not None]
    for key in single_feature_keys[_MAX_FEATURE_COUNT:]:
        del series[key]
    return series


def _plot_series(axes: Axes, series: Mapping[SeriesKey, list[ComparisonRow]], metric: str) -> None:
    """Plot `metric` as a line for each of `series`. The float baseline's line is horizontal."""
    for series_index, ((method, feature), rows) in enumerate(series.items()):
        label = method if feature is None else f"{method}, only {format_label(feature)}"
        if rows[0]["bits"] is None:
            axes.axhline(rows[0][metric], color="black", linestyle=":", label=label)
            continue
        points = sorted((row["bits"], row[metric]) for row in rows)
        is_fused = feature is None
        axes.plot(
            *zip(*points, strict=True),
            marker=_MARKERS[series_index // _COLOR_CYCLE_LENGTH % len(_MARKERS)],
            linestyle="-" if is_fused else "--",
            linewidth=2 if is_fused else 1,
            fillstyle="full" if is_fused else "none",
            label=label,
        )

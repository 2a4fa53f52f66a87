"""The retrieval quality of a trained index, on items whose matches are known."""

import os
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING

import numpy as np

from fusedindex.evaluation.inputs import EvaluationInput, prepare_evaluation
from fusedindex.evaluation.plots import open_figure, plot_feature_shares
from fusedindex.evaluation.retrieval import RetrievalTask
from fusedindex.evaluation.search_quality import measure_search
from fusedindex.items.scope import SearchScope
from fusedindex.items.snapshot import Snapshot
from fusedindex.types import Floats, Progress, Rows
from fusedindex.validation import check_integer

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FIGURE_INCHES = (10, 7.5)
_RATE_LIMITS = (-0.02, 1.02)  # with a margin, so that a curve along an edge is visible


@dataclass(frozen=True, eq=False)
class Report:
    """Retrieval metrics and curves. docs/evaluation.md defines them."""

    roc_area: float
    pr_area: float
    mean_average_precision: float
    precision_at_k: float
    recall_at_k: float
    ndcg: float
    reciprocal_rank: float
    k: int
    n_bits: int
    n_items: int
    n_queries: int  # fewer than were given, if they were sampled
    from_pairs: bool = field(repr=False)  # if so, a match that no pair implies is a non-match
    feature_shares: dict[str, float] = field(repr=False)
    roc_curve: tuple[Floats, Floats] = field(repr=False)  # false and true positive rates
    pr_curve: tuple[Floats, Floats] = field(repr=False)  # recall and precision
    matching_distances: Rows = field(repr=False)  # the number of pairs at each distance
    other_distances: Rows = field(repr=False)

    def to_dict(self) -> dict[str, float]:
        """Return the scalar metrics and the sizes."""
        return {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.repr}

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Plot both curves, the pairs' distances and the features' shares to the file `path`."""
        with open_figure(path, _FIGURE_INCHES) as figure:
            (roc_axes, pr_axes), (distance_axes, share_axes) = figure.subplots(2, 2)
            figure.suptitle(_format_title(self))
            _plot_roc_curve(roc_axes, self)
            _plot_pr_curve(pr_axes, self)
            _plot_distances(distance_axes, self)
            plot_feature_shares(share_axes, self.feature_shares)


def evaluate_snapshot(
    snapshot: Snapshot,
    inputs: EvaluationInput,
    k: int,
    allow_missing: bool,
    threads: int,
    progress: Progress | None,
) -> Report:
    """Measure how well the model of `snapshot` retrieves matches. `k` is the cutoff."""
    model, k = snapshot.trained_model, check_integer(k, "k", 1)
    snapshot, truth = prepare_evaluation(snapshot, inputs, allow_missing, threads, progress)
    rows, n_bits = snapshot.select_rows(), snapshot.n_bits
    task = RetrievalTask.from_labels(truth.labels, len(rows), n_bits + 1, truth.supervision)

    codes = snapshot.read_codes(rows)
    if truth.queries is not None:
        query_codes = model.encoder.encode_features(
            truth.queries, threads=threads, progress=progress
        )
        codes = np.vstack([codes, query_codes])
    result = task.rank_by_codes(codes, threads, progress)
    code_metrics = result.compute_metrics(min(k, len(rows)))
    search_metrics = measure_search(SearchScope(snapshot, (), threads), rows, truth, k)
    # Where the hits are those of the codes, their figures are exact over every order of ties.
    metrics = code_metrics | search_metrics if model.scorer else search_metrics | code_metrics
    bits_per_feature = model.summary["bits_per_feature"]
    return Report(
        **metrics,
        k=k,
        n_bits=n_bits,
        n_items=len(rows),
        n_queries=len(task.query_rows),
        from_pairs=inputs.pairs is not None or inputs.query_pairs is not None,
        feature_shares={name: count / n_bits for name, count in bits_per_feature.items()},
        roc_curve=result.pooled.compute_roc_curve(),
        pr_curve=result.pooled.compute_pr_curve(),
        matching_distances=result.pooled.matching[0],
        other_distances=result.pooled.non_matching[0],
    )


def _format_title(report: Report) -> str:
    title = (
        f"{report.n_bits}-bit codes, {report.n_queries:,} queries on {report.n_items:,} items\n"
        f"mean average precision {report.mean_average_precision:.3f}; in the top {report.k}, "
        f"precision {report.precision_at_k:.3f} and recall {report.recall_at_k:.3f}"
    )
    if report.from_pairs:
        title += "\n(a match that the pairs do not imply counts as a non-match)"
    return title


def _plot_roc_curve(axes: Axes, report: Report) -> None:
    axes.plot(*report.roc_curve)
    axes.plot([0, 1], [0, 1], ":", color="grey", label="chance")
    axes.set(xlabel="false positive rate", ylabel="true positive rate")
    axes.set(xlim=_RATE_LIMITS, ylim=_RATE_LIMITS)
    axes.set_title(f"ROC: area {report.roc_area:.4f}")
    axes.legend(loc="lower right")


def _plot_pr_curve(axes: Axes, report: Report) -> None:
    recall, precision = report.pr_curve
    base_rate = precision[-1]
    axes.step(np.r_[0, recall], np.r_[precision[0], precision], where="pre")
    axes.plot([0, 1], [base_rate, base_rate], ":", color="grey")
    axes.set(xlabel="recall", ylabel="precision", xlim=_RATE_LIMITS, ylim=_RATE_LIMITS)
    axes.set_title(f"Precision-recall: area {report.pr_area:.4f}")


def _plot_distances(axes: Axes, report: Report) -> None:
    histograms = {"matching": report.matching_distances, "non-matching": report.other_distances}
    bin_edges = np.arange(report.n_bits + 2) - 0.5
    for name, counts in histograms.items():
        label = f"{counts.sum():,} {name}"
        axes.stairs(counts / counts.sum(), bin_edges, fill=True, alpha=0.6, label=label)
    max_distance = np.flatnonzero(report.matching_distances + report.other_distances)[-1]
    axes.set(xlabel="Hamming distance", ylabel="share of its kind of pair")
    axes.set_xlim(-0.5, max_distance + 1.5)
    axes.set_title("Distances of pairs")
    axes.margins(y=0.25)
    axes.legend(loc="upper right")

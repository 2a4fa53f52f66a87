"""Rerun the experiments of Jhuo et al. and of the MFKH poster. See docs/papers.md.

python benchmarks/papers.py DATA_DIRECTORY --plots docs/images
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fusedindex import FusedIndex
from fusedindex.encoding.projection import View
from fusedindex.evaluation.plots import open_figure
from fusedindex.hashing.families import Itq, Lsh, Spectral
from fusedindex.hashing.sample import Sample
from fusedindex.training.methods import resolve_method
from fusedindex.training.methods.pooled import Pooled
from real_data import load_dataset
from timing import describe_machine, print_header, print_row

CODE_LENGTHS = (32, 64, 128, 256)
COMPARED_METHODS = ("itq", "mfkh", "spectral", "lsh", "ndom", "random", "fusion")
SELECTION_METHODS = ("fusion", "reliability", "ndom", "random")
POSTER_METHODS = ("mfkh", "mfh", "chms")
POOL_BITS = 512  # per feature; on two features this is smaller than our default
LONGEST_CODE_BITS = 512
EVALUATION_DEPTH = 1000  # k of the precision and the recall at k
CURVE_GRID = np.geomspace(1e-3, 1, 300)

PUBLISHED_BITS = {  # Tables I and II
    "mfeat": {"fac": 133, "fou": 10, "kar": 1, "mor": 312, "pix": 33, "zer": 23},
    "cifar10": {"gist": 270, "sift": 242},
}
PUBLISHED_AREAS = {  # Tables III and IV: CODE_LENGTHS x COMPARED_METHODS
    "mfeat": (
        (0.8830, 0.7568, 0.7860, 0.6328, 0.9300, 0.8577, 0.9542),
        (0.8542, 0.8364, 0.7517, 0.8362, 0.9398, 0.9032, 0.9666),
        (0.8491, 0.8298, 0.6998, 0.8698, 0.9384, 0.9357, 0.9691),
        (0.8495, 0.8553, 0.6561, 0.8821, 0.9375, 0.9461, 0.9673),
    ),
    "cifar10": (
        (0.1520, 0.1307, 0.1293, 0.1110, 0.1486, 0.1274, 0.1730),
        (0.1252, 0.1367, 0.1139, 0.1188, 0.1575, 0.1361, 0.1830),
        (0.1277, 0.1391, 0.1159, 0.1220, 0.1642, 0.1500, 0.1896),
        (0.1279, 0.1386, 0.1160, 0.1225, 0.1683, 0.1587, 0.1906),
    ),
}


class Protocol(NamedTuple):
    """The paper's experiment on one data set.

    query_count: of unseen items that query all the others. If None, the items that were not
        trained on query each other.
    curve: "roc" or "pr", the curve whose area is the score.
    """

    training_count: int
    query_count: int | None
    curve: str


PROTOCOLS = {"mfeat": Protocol(1000, None, "roc"), "cifar10": Protocol(3000, 1000, "pr")}
AXIS_LABELS = {"roc": ("false positive rate", "true positive rate"), "pr": ("recall", "precision")}


@dataclass(frozen=True)
class Unscaled:
    """`family` on the features in their own units, to show what standardizing changes."""

    family: object
    is_centred: bool = True

    def hashes(self, sample, n_bits, rng):
        is_centred = self.is_centred

        class UnscaledSample(Sample):
            def fit_view(self, feature, transform="none"):
                mean = self.arrays[feature].mean(axis=0, dtype=float)
                centre = mean if is_centred else np.zeros_like(mean)
                return View(feature, centre, scale=np.ones_like(mean))

        return self.family.hashes(UnscaledSample(sample.arrays), n_bits, rng)


UNSCALED_METHODS = {
    "unscaled itq": Pooled([Unscaled(Itq())], None),
    "unscaled spectral": Pooled([Unscaled(Spectral())], None),
    "unscaled lsh": Pooled([Unscaled(Lsh(), is_centred=False)], None),
}


def resolve_paper_method(name):
    """Return the method `name` as the paper configures it."""
    if name in SELECTION_METHODS:
        return replace(resolve_method(name), pool_bits=POOL_BITS)
    return UNSCALED_METHODS.get(name, name)


class Experiment:
    """The data set `name` under its protocol. Each run is cached, since tables share them.

    Where a method takes a `feature`, it uses that feature alone, or all of them for None.
    """

    def __init__(self, directory, name, round_count):
        self.name = name
        self.data = load_dataset(directory, name)
        self.protocol = PROTOCOLS[name]
        self.area_metric = f"{self.protocol.curve}_area"
        self.round_count = round_count
        self._report_cache = {}

    def get_reports(self, method, n_bits, feature=None):
        """Return the `Report` of each round."""
        key = method, n_bits, feature
        if key not in self._report_cache:
            seeds = range(self.round_count)
            self._report_cache[key] = [self._run_round(*key, seed) for seed in seeds]
        return self._report_cache[key]

    def _run_round(self, method, n_bits, feature, seed):
        data = self.data
        if feature is not None:
            data = data._replace(features={feature: data.features[feature]})
        rows = np.random.default_rng(seed).permutation(len(data.labels))
        training_rows, item_rows = np.split(rows, [self.protocol.training_count])
        index = FusedIndex(n_bits, resolve_paper_method(method), seed)
        index.train(data.take_features(training_rows), labels=data.labels[training_rows])

        queries = query_labels = None
        if self.protocol.query_count:
            item_rows, query_rows = np.split(rows, [-self.protocol.query_count])
            queries = data.take_features(query_rows)
            query_labels = data.labels[query_rows]
        return index.evaluate(
            data.take_features(item_rows),
            labels=data.labels[item_rows],
            queries=queries,
            query_labels=query_labels,
            k=EVALUATION_DEPTH,
        )

    def format_mean(self, method, n_bits, feature=None, metric=None):
        """Return the mean over the rounds of the `Report` field `metric`, by default the area."""
        reports = self.get_reports(method, n_bits, feature)
        scores = [getattr(report, metric or self.area_metric) for report in reports]
        return f"{np.mean(scores):.4f}"

    def compute_mean_curve(self, method, n_bits, feature=None):
        """Return the mean over the rounds of the protocol's curve, at `CURVE_GRID`."""
        reports = self.get_reports(method, n_bits, feature)
        curves = [getattr(report, f"{self.protocol.curve}_curve") for report in reports]
        return np.mean([np.interp(CURVE_GRID, *curve) for curve in curves], axis=0)


def report_selected_bits(experiment):
    features = list(experiment.data.features)
    print_header(f"{experiment.name}: bits of {LONGEST_CODE_BITS}", *features)
    print_row("published", *(PUBLISHED_BITS[experiment.name][feature] for feature in features))
    for method in ("fusion", "reliability"):
        reports = experiment.get_reports(method, LONGEST_CODE_BITS)
        mean_shares = [
            np.mean([report.feature_shares[feature] for report in reports]) for feature in features
        ]
        print_row(method, *(round(LONGEST_CODE_BITS * share) for share in mean_shares))


def report_areas(experiment):
    print_header(f"{experiment.name}: {experiment.area_metric} (published)", *COMPARED_METHODS)
    for n_bits, areas in zip(CODE_LENGTHS, PUBLISHED_AREAS[experiment.name], strict=True):
        cells = [
            f"{experiment.format_mean(method, n_bits)} ({published_area:.4f})"
            for method, published_area in zip(COMPARED_METHODS, areas, strict=True)
        ]
        print_row(n_bits, *cells)


def report_variants(experiment):
    """Print the variants that may explain where our areas differ from the published ones."""
    runs = [*((method, 64) for method in UNSCALED_METHODS), ("mfkh", 8)]
    titles = [f"{method}, {n_bits} bits" for method, n_bits in runs]
    print_header(f"{experiment.name}: {experiment.area_metric}", *titles)
    print_row("", *(experiment.format_mean(method, n_bits) for method, n_bits in runs))


def report_single_features(experiment):
    features = list(experiment.data.features)
    print_header(f"{experiment.name}: {experiment.area_metric}", "fused", *features)
    for n_bits in (*CODE_LENGTHS, LONGEST_CODE_BITS):
        cells = [experiment.format_mean("fusion", n_bits, feature) for feature in (None, *features)]
        print_row(n_bits, *cells)


def report_poster(experiment):
    methods = (*POSTER_METHODS, "fusion")
    metrics = ("mean_average_precision", "precision_at_k", "recall_at_k")
    print_header(f"{experiment.name}: {' / '.join(metrics)}", *methods)
    for n_bits in CODE_LENGTHS:
        cells = []
        for method in methods:
            means = [experiment.format_mean(method, n_bits, metric=metric) for metric in metrics]
            cells.append(" / ".join(means))
        print_row(n_bits, *cells)


def compute_panels(experiment):
    """Return the curves by panel title, then by legend label."""
    longest_curves = {
        method: experiment.compute_mean_curve(method, LONGEST_CODE_BITS)
        for method in ("fusion", "random")
    }
    for feature in experiment.data.features:
        curve = experiment.compute_mean_curve("fusion", LONGEST_CODE_BITS, feature)
        longest_curves[f"only {feature}"] = curve
    panels = {f"{LONGEST_CODE_BITS} bits": longest_curves}
    for n_bits in (64, 128):
        panels[f"{n_bits} bits"] = {
            method: experiment.compute_mean_curve(method, n_bits)
            for method in reversed(COMPARED_METHODS)
        }
    return panels


def plot_curves(experiment, path):
    """Draw the paper's figures 2, 4 and 5 for mfeat, or 3, 6 and 7 for CIFAR-10."""
    panels = compute_panels(experiment)
    x_label, y_label = AXIS_LABELS[experiment.protocol.curve]
    with open_figure(path, (12, 4)) as figure:
        all_axes = figure.subplots(1, len(panels))
        for axes, (title, curves) in zip(all_axes, panels.items(), strict=True):
            for label, curve in curves.items():
                line_width = 2.5 if label == "fusion" else 1
                axes.plot(CURVE_GRID, curve, label=label, linewidth=line_width)
            axes.set(title=f"{experiment.name}, {title}", xlabel=x_label, ylabel=y_label)
            axes.legend(fontsize="small")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="holds mfeat/ and cifar10.npz")
    parser.add_argument("--plots", type=Path, default=Path(), help="the directory for the curves")
    parser.add_argument("--mfeat-rounds", type=int, default=10, help="0 skips the data set")
    parser.add_argument("--cifar-rounds", type=int, default=3, help="the paper has 10")
    options = parser.parse_args()
    options.plots.mkdir(parents=True, exist_ok=True)
    print(describe_machine())
    round_counts = {"mfeat": options.mfeat_rounds, "cifar10": options.cifar_rounds}
    for name, round_count in round_counts.items():
        if not round_count:
            continue
        experiment = Experiment(options.directory, name, round_count)
        report_selected_bits(experiment)
        report_areas(experiment)
        report_variants(experiment)
        report_single_features(experiment)
        plot_curves(experiment, options.plots / f"{name}.png")
        if name == "cifar10":
            report_poster(experiment)


if __name__ == "__main__":
    main()

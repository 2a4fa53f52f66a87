"""Retrieval reports of an index, and comparisons of methods."""

from fusedindex.evaluation.plots import validate_plot_path

__all__ = ["validate_plot_path"]

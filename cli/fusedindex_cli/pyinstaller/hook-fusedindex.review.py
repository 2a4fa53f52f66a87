"""Bundles the templates, style sheets and scripts of the review pages."""

from importlib.resources import files

datas = [(str(files("fusedindex.review") / "assets"), "fusedindex/review/assets")]

"""Bundles the tables of anyascii, which are resources of a package that it never imports."""

from importlib.resources import files

hiddenimports = ["anyascii._data"]
datas = [(str(files("anyascii._data")), "anyascii/_data")]

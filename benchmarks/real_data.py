"""The real data sets, read from a directory. docs/papers.md says how to get them."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

MFEAT_FEATURES = ("fac", "fou", "kar", "mor", "pix", "zer")


class DataSet(NamedTuple):
    features: dict  # name -> float32 (n_items, width)
    labels: np.ndarray  # a class per item, or an items x labels 0/1 matrix
    pairs: np.ndarray | None  # rows of (a, b, match), where the data set has labelled pairs

    def take_features(self, rows):
        """Return the features of the items at `rows`, a slice or an array of indices."""
        return {name: array[rows] for name, array in self.features.items()}


@cache
def load_dataset(directory, name):
    """Read `directory/name.npz`, or for mfeat the CSV files in `directory/mfeat`."""
    if name == "mfeat":
        arrays = _read_mfeat(Path(directory, name))
    else:
        with np.load(Path(directory, f"{name}.npz")) as archive:
            arrays = dict(archive)
    labels = arrays.pop("labels")
    pairs = arrays.pop("pairs", None)
    features = {feature: array.astype(np.float32) for feature, array in arrays.items()}
    return DataSet(features, labels, pairs)


def concatenate_features(features):
    """Return the columns of all `features` as one array, as a single-vector peer takes them."""
    return np.hstack(list(features.values()))


def _read_mfeat(directory):
    arrays = {}
    for feature in MFEAT_FEATURES:
        # The first row numbers the columns, and the last column is the digit.
        table = np.loadtxt(directory / f"mfeat-{feature}.csv", delimiter=",", skiprows=1)
        arrays[feature] = table[:, :-1]
        arrays["labels"] = table[:, -1].astype(int)
    return arrays

"""Plug in a hash family of your own, then search the saved index in a process that lacks it."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from fusedindex import Block, FusedIndex, Hashes, Lsh, Pooled


class Bisectors:
    """Each bit asks which of two random training items is nearer."""

    def hashes(self, sample, n_bits, rng):
        views, columns = sample.standardised()
        a, b = columns[rng.integers(len(columns), size=(2, n_bits))]
        return Hashes((Block(views, (a - b).T),), offset=(b * b - a * a).sum(axis=1) / 2)


rng = np.random.default_rng(0)
labels = np.arange(600) % 12
features = {
    name: rng.normal(size=(12, width))[labels] + rng.normal(size=(600, width))
    for name, width in {"colour": 16, "shape": 24}.items()
}

index = FusedIndex(n_bits=64, method=Pooled([Bisectors(), Lsh()]))
index.train(features, labels=labels)
index.add(features)
print("here:     ", index.search({name: array[0] for name, array in features.items()}, k=5).ids)

OTHER_PROCESS_SCRIPT = """
import numpy as np
from fusedindex import FusedIndex
print("elsewhere:", FusedIndex.load("shapes.fidx").search(dict(np.load("query.npz")), k=5).ids)
"""
with tempfile.TemporaryDirectory() as directory:
    index.save(Path(directory, "shapes.fidx"))
    np.savez(Path(directory, "query.npz"), **{name: array[0] for name, array in features.items()})
    sys.stdout.flush()
    subprocess.run([sys.executable, "-c", OTHER_PROCESS_SCRIPT], cwd=directory, check=True)
    index.close()  # Windows deletes no file that is mapped

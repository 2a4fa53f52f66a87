"""Train on labelled pairs, save, reopen and search. Needs scikit-learn, for its digits."""

import numpy as np
from sklearn.datasets import load_digits

from fusedindex import FusedIndex

digits = load_digits()
features = {"pixels": digits.data, "rows": digits.images.sum(2), "columns": digits.images.sum(1)}
a, b = np.random.default_rng(0).integers(len(digits.data), size=(2, 5000))
pairs = np.column_stack([a, b, digits.target[a] == digits.target[b]])  # row, row, match

index = FusedIndex(n_bits=64).train(features, pairs=pairs)
index.add(features, metadata={"digit": digits.target})
index.save("digits.fidx", overwrite=True)

index = FusedIndex.load("digits.fidx")
hits = index.search({name: rows[3] for name, rows in features.items()}, k=5)
print("ids", hits.ids[0], "distances", hits.distances[0], index.metadata(hits.ids[0]))

"""Real vectors of unit length, with queries and their nearest items by exact cosine."""

from functools import partial
from typing import NamedTuple

import faiss
import numpy as np

from real_data import load_dataset
from synthetic import load_or_create
from tasks import normalize_rows

HIT_COUNT = 10
QUERY_COUNT = 1000
PHOTO_ENLARGEMENT = 3
QUERY_PHOTO_COUNT = 20


class VectorSet(NamedTuple):
    items: np.ndarray
    queries: np.ndarray
    nearest_rows: np.ndarray  # (n_queries, HIT_COUNT)

    def measure_recall(self, hit_rows):
        """Return the fraction of `nearest_rows` that are in their query's `hit_rows`."""
        return (hit_rows[:, None] == self.nearest_rows[:, :, None]).sum() / self.nearest_rows.size


def _split_vectors(vectors):
    vectors = np.unique(normalize_rows(vectors), axis=0)
    queries, items = np.split(np.random.default_rng(0).permutation(vectors), [QUERY_COUNT])
    return items, queries


def _split_feature(dataset_name, feature_name, data_directory):
    return _split_vectors(load_dataset(data_directory, dataset_name).features[feature_name])


def _extract_sift(data_directory):
    """Return the descriptors of the enlarged photos, and queries from photos that gave no item."""
    import cv2

    extractor = cv2.SIFT_create()
    descriptors = []
    for path in sorted((data_directory / "photos").glob("*.jpg")):
        pixels = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        scale = PHOTO_ENLARGEMENT
        pixels = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
        descriptors.append(extractor.detectAndCompute(pixels, None)[1])
    descriptors = [normalize_rows(array) for array in descriptors if array is not None]
    rng = np.random.default_rng(0)
    order = rng.permutation(len(descriptors))
    queries = np.vstack([descriptors[index] for index in order[:QUERY_PHOTO_COUNT]])
    items = np.vstack([descriptors[index] for index in order[QUERY_PHOTO_COUNT:]])
    return rng.permutation(np.unique(items, axis=0)), rng.permutation(queries)[:QUERY_COUNT]


# Each takes the directory of the real data sets, and returns items and queries.
VECTOR_SOURCES = {
    "sift": _extract_sift,
    "sentences": partial(_split_feature, "banking77", "minilm"),
    "gist": partial(_split_feature, "cifar10", "gist"),
}


def load_vector_set(data_directory, cache_directory, name):
    """Return the `VectorSet` for `name`, a key of `VECTOR_SOURCES`."""

    def create_arrays():
        items, queries = VECTOR_SOURCES[name](data_directory)
        _, nearest_rows = faiss.knn(queries, items, HIT_COUNT, faiss.METRIC_INNER_PRODUCT)
        return items, queries, nearest_rows

    return VectorSet(*load_or_create(cache_directory / f"vectors-{name}.pickle", create_arrays))

"""Large synthetic collections of 256-bit codes, made from real rows through a trained encoder.

    python benchmarks/synthetic.py DATA_DIRECTORY CACHE_DIRECTORY

Encoding ten million rows through a network takes too long, so rows are mixed and perturbed
after projection. For a linear encoder that is the same as doing it to the features.
"""

import argparse
import pickle
from functools import partial
from pathlib import Path
from typing import NamedTuple

import faiss
import numpy as np

from fusedindex.parallel import get_cpu_count
from fusedindex.training.pipeline import train_model
from real_data import load_dataset
from timing import print_header, print_row

SOURCE_DATASETS = {"images": "cifar10", "sentences": "banking77", "products": "abt_buy"}
BIT_COUNT = 256
COLLECTION_SIZE = 10_000_000
QUERY_COUNT = 500
TRAINING_COUNT = 10_000
CHUNK_SIZE = 4096
NEIGHBOUR_COUNT = 10
NOISE_NEIGHBOUR_RANK = 4  # from 0, of the neighbour whose difference shapes the noise
NOISE_POOL_SIZE = 1 << 16
NOISE_LEVELS = np.linspace(0.2, 1, 9, dtype=np.float32)


class Collection(NamedTuple):
    codes: np.ndarray  # any prefix of them is a collection too
    queries: np.ndarray  # of real rows that neither trained the encoder nor were a source
    source_codes: np.ndarray  # of the real rows that were mixed


class CodeGenerator:
    """Generates codes by mixing two of the (n_rows, BIT_COUNT) `projections`, and adding noise.

    mixes_neighbours: whether the second row is a near neighbour of the first, or a random row.
    """

    def __init__(self, projections, mixes_neighbours, rng):
        self.projections = projections
        self.mixes_neighbours = mixes_neighbours
        self.rng = rng
        codes = pack_signs(projections)
        _, nearest_rows = faiss.knn_hamming(codes, codes, NEIGHBOUR_COUNT + 1)
        self.neighbour_rows = nearest_rows[:, 1:]  # the first is the row itself

        # The noise is Gaussian, with the covariance of the differences between neighbours.
        differences = projections - projections[self.neighbour_rows[:, NOISE_NEIGHBOUR_RANK]]
        variances, axes = np.linalg.eigh(np.cov(differences.T))
        covariance_root = axes * np.sqrt(variances.clip(0))
        noise = rng.normal(size=(NOISE_POOL_SIZE, BIT_COUNT)) @ covariance_root.T
        self.noise_pool = noise.astype(np.float32)

    def generate_codes(self, count, noise_level):
        chunks = [self._generate_chunk(noise_level) for _ in range(0, count, CHUNK_SIZE)]
        return np.vstack(chunks)[:count]

    def _generate_chunk(self, noise_level):
        rng = self.rng
        first_rows = rng.integers(len(self.projections), size=CHUNK_SIZE)
        first_weights = rng.random((CHUNK_SIZE, 1), np.float32)
        second_weights = 1 - first_weights
        if self.mixes_neighbours:
            ranks = rng.integers(NEIGHBOUR_COUNT, size=CHUNK_SIZE)
            second_rows = self.neighbour_rows[first_rows, ranks]
        else:
            second_rows = rng.integers(len(self.projections), size=CHUNK_SIZE)
            # Square roots preserve the variance of independent rows.
            first_weights = np.sqrt(first_weights)
            second_weights = np.sqrt(second_weights)
        mixtures = self.projections[first_rows] * first_weights
        mixtures += self.projections[second_rows] * second_weights
        noise = self.noise_pool[rng.integers(NOISE_POOL_SIZE, size=CHUNK_SIZE)]
        return pack_signs(mixtures + noise_level * noise)


def create_parser(description):
    """Return a parser of the two directories that `load_collection` takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory of the real data sets")
    parser.add_argument("cache", type=Path, help="a directory for results that are slow to compute")
    return parser


def load_or_create(path, create_value):
    """Return the value that is pickled at `path`, after writing `create_value()` if none is."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(create_value()))
    return pickle.loads(path.read_bytes())


def load_collection(data_directory, cache_directory, name):
    """Return the `Collection` for `name`, a key of `SOURCE_DATASETS`."""
    generate_arrays = partial(_generate_collection, data_directory, name)
    return Collection(*load_or_create(cache_directory / f"{name}.pickle", generate_arrays))


def generate_codes(count, n_bits, seed=0):
    """Return `count` uniform random codes."""
    return np.random.default_rng(seed).integers(256, size=(count, n_bits // 8), dtype=np.uint8)


def pack_signs(projections):
    return np.packbits(projections > 0, axis=1, bitorder="little")


def compute_tenth_distance(queries, codes):
    """Return the mean distance from each of `queries` to its tenth nearest among `codes`."""
    distances, _ = faiss.knn_hamming(queries, codes, 10)
    return distances[:, -1].mean()


def _project_dataset(data, rng):
    """Train an encoder on `data`, and return the projections of the queries and of the rest."""
    rows = rng.permutation(len(data.labels))
    training_rows = rows[QUERY_COUNT:][:TRAINING_COUNT]
    model = train_model(
        "auto",
        data.take_features(training_rows),
        labels=data.labels[training_rows],
        n_bits=BIT_COUNT,
        threads=get_cpu_count(),
    )
    projections = model.encoder.compute_projections(data.features)[rows]
    return projections[:QUERY_COUNT], projections[QUERY_COUNT:]


def _calibrate_noise_level(generator, queries, source_codes):
    """Return the level at which a collection of the real one's size is as hard as the real one."""
    distances = [
        compute_tenth_distance(queries, generator.generate_codes(len(source_codes), level))
        for level in NOISE_LEVELS
    ]
    real_distance = compute_tenth_distance(queries, source_codes)
    return np.float32(np.interp(real_distance, distances, NOISE_LEVELS))


def _generate_collection(data_directory, name):
    """Return the fields of the `Collection` for `name`."""
    rng = np.random.default_rng(0)
    data = load_dataset(data_directory, SOURCE_DATASETS[name])
    query_projections, source_projections = _project_dataset(data, rng)
    queries = pack_signs(query_projections)
    source_codes = pack_signs(source_projections)
    # A larger catalogue has more products, not more copies of each.
    generator = CodeGenerator(source_projections, mixes_neighbours=name != "products", rng=rng)
    noise_level = _calibrate_noise_level(generator, queries, source_codes)
    return generator.generate_codes(COLLECTION_SIZE, noise_level), queries, source_codes


def main():
    options = create_parser(__doc__).parse_args()
    print_header("Collection", "Real rows", "Real", "Synthetic, as many", "1M", "10M")
    for name in SOURCE_DATASETS:
        codes, queries, source_codes = load_collection(options.data, options.cache, name)
        searched_sets = source_codes, codes[: len(source_codes)], codes[:1_000_000], codes
        cells = [f"{compute_tenth_distance(queries, searched):.0f}" for searched in searched_sets]
        print_row(name, f"{len(source_codes):,}", *cells)


if __name__ == "__main__":
    main()

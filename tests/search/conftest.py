import numpy as np
import pytest

from fusedindex.search import loading, partitions, scanner, store


class Oracle:
    """Test codes, and brute-force results that share no code with the package."""

    @staticmethod
    def generate_codes(seed, count, width, centre_count=12, flip_rate=0.04):
        """Return (count, width) noisy copies of a few centres, which do not depend on `seed`."""
        centres = np.random.default_rng(width).random((centre_count, 8 * width)) < 0.5
        rng = np.random.default_rng(seed)
        noise = rng.random((count, 8 * width), np.float32) < flip_rate
        return np.packbits(centres[rng.integers(centre_count, size=count)] ^ noise, axis=1)

    @staticmethod
    def compute_distances(queries, codes):
        """Return the (query_count, code_count) Hamming distances."""
        query_signs = np.unpackbits(queries, axis=1) * np.float32(2) - 1
        code_signs = np.unpackbits(codes, axis=1) * np.float32(2) - 1
        return ((query_signs.shape[1] - query_signs @ code_signs.T) / 2).astype(int)

    @classmethod
    def rank_codes(cls, queries, codes, allowed=None):
        """Return each query's (distances, rows) of all allowed codes, by distance and then row."""
        rows = np.arange(len(codes)) if allowed is None else np.flatnonzero(allowed)
        distances = cls.compute_distances(queries, codes[rows])
        order = np.argsort(distances.astype(np.int16), axis=1, kind="stable")  # a radix sort
        return np.take_along_axis(distances, order, axis=1), rows[order]


@pytest.fixture(autouse=True)
def disable_store_copying(monkeypatch):
    """Stores this small would be copied into one, which would leave masks untested."""
    monkeypatch.setattr(scanner, "MAX_COPIED_BYTES", 0)


@pytest.fixture(scope="session")
def oracle():
    return Oracle


@pytest.fixture(scope="module", params=["faiss", "numba"])
def backend(request):
    """Run a test with each scan, whatever the size of its searches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "should_use_numba", lambda *_: request.param == "numba")
        yield request.param


@pytest.fixture
def numba_backend(monkeypatch):
    monkeypatch.setattr(loading, "should_use_numba", lambda *_: True)


@pytest.fixture(scope="session")
def create_partitioned_store():
    """Return a function that partitions any codes, however few or unclustered."""

    def create_store(codes, thread_count=1, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(store, "MIN_PARTITIONED_CODES", 1)
            patch.setattr(partitions, "is_clustered", lambda codes: True)
            return store.CodeStore.from_codes(codes).with_partition(thread_count, **options)

    return create_store

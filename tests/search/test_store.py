import pickle

import faiss
import numpy as np
import pytest

from fusedindex.search import store
from fusedindex.search.scanner import Scanner
from fusedindex.search.store import CodeStore, create_faiss_index


@pytest.fixture(scope="module")
def codes(oracle):
    return oracle.generate_codes(0, 3000, 32)


@pytest.fixture(scope="module")
def arrays(create_partitioned_store, codes):
    return create_partitioned_store(codes).to_arrays()


@pytest.mark.parametrize("count", [0, 1, 50])
def test_the_stored_bytes_are_what_faiss_writes(codes, count):
    blob = CodeStore.from_codes(codes[:count]).to_arrays()["faiss"]
    assert blob.ctypes.data % 64 == 0
    serialized = faiss.serialize_index_binary(create_faiss_index(codes[:count]))
    assert blob.tobytes() == bytes(31) + serialized.tobytes()


def test_mapped_arrays_are_searched_in_place(backend, oracle, codes, arrays, tmp_path):
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    mapped = {name: np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in arrays}
    opened = CodeStore.from_arrays(mapped, 256)
    assert all(np.shares_memory(array, mapped[name]) for name, array in opened.to_arrays().items())
    assert int(opened.faiss_index.xb.data()) == mapped["faiss"].ctypes.data + 64
    rows = Scanner([opened], [None], 1).search_nearest(codes[:9], 5)[1]
    np.testing.assert_array_equal(rows, oracle.rank_codes(codes[:9], codes)[1][:, :5])


def test_rows_keep_their_order_through_partitioning_and_pickling(codes, arrays):
    copy = pickle.loads(pickle.dumps(CodeStore.from_arrays(arrays, 256)))
    np.testing.assert_array_equal(copy.take_codes(), codes)
    np.testing.assert_array_equal(copy.take_codes(np.array([7, 0, 7])), codes[[7, 0, 7]])
    assert copy.with_partition(1) is copy


def test_only_many_clustered_codes_are_partitioned(codes, monkeypatch):
    assert CodeStore.from_codes(codes).with_partition(1).partition is None
    monkeypatch.setattr(store, "MIN_PARTITIONED_CODES", len(codes))
    assert CodeStore.from_codes(codes).with_partition(1).partition is not None
    biased = np.packbits(np.random.default_rng(0).random((5000, 256)) < 0.3, axis=1)
    assert CodeStore.from_codes(biased).with_partition(1).partition is None


def test_threads_do_not_change_the_partition(create_partitioned_store, codes, arrays):
    np.testing.assert_equal(create_partitioned_store(codes, thread_count=2).to_arrays(), arrays)


def test_a_missing_truncated_or_mistyped_array_is_rejected(arrays):
    for name, array in arrays.items():
        other_arrays = {other: arrays[other] for other in arrays if other != name}
        for invalid in (array[:-1], array[:0], array[None], array.astype(np.int64), array.flat[0]):
            with pytest.raises(ValueError, match=r"partition|codes"):
                CodeStore.from_arrays(other_arrays | {name: np.asarray(invalid)}, 256)
        with pytest.raises(ValueError, match=r"partition|codes"):
            CodeStore.from_arrays(other_arrays, 256)
    with pytest.raises(ValueError, match="128 bits"):
        CodeStore.from_arrays(arrays, 128)


@pytest.mark.parametrize("name", ["rows", "positions", "starts", "group_starts"])
@pytest.mark.parametrize("index", [0, 3, -1])
@pytest.mark.parametrize("value", [-1, 3001, -(2**31)])
def test_an_index_out_of_bounds_is_rejected(arrays, name, index, value):
    invalid = arrays[name].copy()
    invalid[index] = value
    with pytest.raises(ValueError, match="outside"):
        CodeStore.from_arrays(arrays | {name: invalid}, 256)

"""Validation and chunked reading of features."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from fusedindex import batch as batch_module
from fusedindex.batch import FOLDED_WIDTH
from fusedindex.errors import InputError, LimitError
from fusedindex.features import check_features

WIDTHS = {"a": 3, "b": 2}
A = np.arange(15.0).reshape(5, 3)
B = np.ones((5, 2))


def read_all_rows(features, widths=None, **options):
    batch = check_features(features, widths, **options)
    return batch.read_rows(np.arange(len(batch)))


def mask_rows(array, *rows):
    result = np.ma.masked_array(array, np.zeros(array.shape, bool))
    result[list(rows)] = np.ma.masked
    return result


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"a": A[:, :2], "b": B}, "'a' has 2 columns, but the index was trained on 3"),
        ({"a": A, "b": B[:4]}, "'b' has 4 rows, but 'a' has 5"),
        ({"a": A, "c": B}, "unknown feature 'c'"),
        ({"a": A}, "'b' is missing.*allow_missing"),
        ({"a": mask_rows(A, 2), "b": B}, "'a' is missing in row 2"),
        ({"a": np.ma.masked_equal(A, 4), "b": B}, "partly masked in row 1"),
        ({"a": A.astype(str), "b": B}, "'a' must hold real numbers"),
        ({"a": A + 1j, "b": B}, "'a' must hold real numbers"),
        ({"a": [[1, 2, 3], [1]], "b": B}, "'a' is not a table"),
        ({"a": A[None], "b": B}, "items x columns"),
        ({"a": pd.DataFrame(A), "b": pd.DataFrame(B).iloc[::-1]}, "row indexes"),
        ({0: A}, "name must be"),
        ({}, "no features"),
        (A, "bare array"),
    ],
)
def test_invalid_features_raise_with_the_cause(features, message):
    with pytest.raises(InputError, match=message):
        read_all_rows(features, WIDTHS)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e300])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_an_invalid_value_is_located_in_a_later_chunk(value, convert, monkeypatch):
    monkeypatch.setattr(batch_module, "MAX_CHUNK_VALUES", 10)
    invalid = A.copy()
    invalid[3, 1] = value
    with pytest.raises(InputError, match=r"'a' has .* in row 3, column 1"):
        read_all_rows({"a": convert(invalid), "b": B})


def test_an_item_needs_one_feature():
    features = {"a": mask_rows(A, 1, 2), "b": mask_rows(B, 2)}
    with pytest.raises(InputError, match="row 2 lacks every feature"):
        read_all_rows(features, allow_missing=True)


def test_masked_rows_and_absent_features_are_missing_regardless_of_their_data():
    items = read_all_rows(
        {"a": mask_rows(np.where(A == 3, np.nan, A), 1), "b": B}, allow_missing=True
    )
    assert {name: mask.nonzero()[0].tolist() for name, mask in items.missing_masks.items()} == {
        "a": [1]
    }
    assert read_all_rows({"b": B}, WIDTHS, allow_missing=True).missing_masks["a"].all()


def test_limits_are_checked_without_reading_values():
    with pytest.raises(LimitError, match="features"):
        check_features({str(number): B for number in range(257)})
    with pytest.raises(LimitError, match="columns"):
        check_features(sparse.csr_array((2, 1 << 25)))


def test_a_bare_vector_is_one_item_of_the_only_feature():
    assert read_all_rows([1, 2, 3], {"a": 3}).arrays["a"].tolist() == [[1, 2, 3]]


def test_a_source_is_read_in_ascending_chunks_and_only_where_needed(monkeypatch):
    class Source:
        shape, dtype = (100, 2), np.dtype(np.int64)

        def __getitem__(self, rows):
            requested_ranges.append((rows.start, rows.stop))
            return np.arange(200).reshape(100, 2)[rows]

    requested_ranges = []
    monkeypatch.setattr(batch_module, "MAX_CHUNK_VALUES", 60)
    items = check_features({"a": Source()}).read_rows(np.array([3, 29, 61, 99]))
    assert requested_ranges == [(0, 30), (60, 90), (90, 100)]
    assert items.arrays["a"][:, 0].tolist() == [6, 58, 122, 198]


def test_folding_preserves_inner_products_for_dense_and_sparse_input():
    rng = np.random.default_rng(0)
    wide = sparse.csr_array(rng.random((40, 50_000)) * (rng.random((40, 50_000)) < 0.004))
    wide = wide + wide[np.arange(40) // 2]
    folded = read_all_rows(wide).arrays["feature"]
    products = (wide @ wide.T).toarray()
    assert folded.shape == (40, FOLDED_WIDTH)
    assert np.abs(folded @ folded.T - products).max() < 0.08 * products.max()
    assert np.array_equal(folded, read_all_rows(wide.toarray()).arrays["feature"])


class MockTensor:
    """The used subset of `torch.Tensor`, whose `numpy` rejects bfloat16 and gradients."""

    def __init__(self, values, dtype="torch.bfloat16", requires_grad=True):
        self.values, self.dtype, self.requires_grad = values, dtype, requires_grad

    def detach(self):
        return MockTensor(self.values, self.dtype, False)

    def cpu(self):
        return self

    def float(self):
        return MockTensor(self.values, "torch.float32", self.requires_grad)

    def numpy(self):
        assert self.dtype == "torch.float32" and not self.requires_grad
        return self.values


@pytest.mark.parametrize(
    "convert",
    [
        MockTensor,
        lambda rows: list(map(MockTensor, rows)),
        lambda rows: pd.Series(list(map(MockTensor, rows))),
        lambda rows: rows[:, None],
        lambda rows: pd.Series(list(rows)),
        lambda rows: pd.Series(list(rows)).to_numpy(),
        lambda rows: pl.Series(rows),
        lambda rows: pl.Series(rows.tolist()),
        lambda rows: pa.chunked_array([rows[:2].tolist(), rows[2:].tolist()]),
        lambda rows: pa.FixedShapeTensorArray.from_numpy_ndarray(rows),
    ],
)
def test_vectors_are_accepted_in_every_container(convert):
    np.testing.assert_array_equal(read_all_rows(convert(A)).arrays["feature"], A)
    np.testing.assert_array_equal(read_all_rows({"a": convert(A), "b": B}, WIDTHS).arrays["a"], A)

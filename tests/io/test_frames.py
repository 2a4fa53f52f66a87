"""A pandas row index that is named like ids gives the ids, as such a column does."""

import pandas as pd
import pytest

from fusedindex import FusedIndex, InputError


@pytest.mark.parametrize("name", ["id", "sku"])
@pytest.mark.parametrize("layout", ["numbers", "vectors", "series"])
def test_a_named_row_index_gives_the_ids(matrix, name, layout):
    ids = pd.Index([f"item{row}" for row in range(len(matrix))], name=name)
    series = pd.Series(list(matrix), ids, name="vector")
    frames = {"numbers": pd.DataFrame(matrix, ids), "vectors": series.to_frame(), "series": series}
    frame = frames[layout]
    index = FusedIndex(32, "lsh").train(frame)
    index.add(frame)
    index.upsert(frame[:2])
    assert index.ids().tolist() == [*ids[2:], *ids[:2]]
    assert (index.codes(ids) == index.encode(matrix)).all()
    assert index.search(frame[3:4], k=1).to_arrow()["query"].to_pylist() == ["item3"]


def test_other_row_indexes_give_no_ids_and_duplicate_ids_are_rejected(matrix):
    index = FusedIndex(32, "lsh").train(matrix)
    index.add(pd.DataFrame(matrix[:2], [7, 9]))
    index.add(pd.DataFrame(matrix[:2], pd.Index([7, 9], name="year")))
    assert index.ids().tolist() == [0, 1, 2, 3]
    with pytest.raises(InputError, match="ids must differ"):
        index.add(pd.DataFrame(matrix[:2], pd.Index([7, 7], name="id")))

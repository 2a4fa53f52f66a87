"""Indexes of format version 2 load completely. The directory `version-2` must never change.

`write_fixtures` created it: an index of vectors with stored features, labels and each kind of
metadata, an index of two linked tables, and an index of images.
"""

import shutil
from datetime import UTC, date, datetime
from hashlib import shake_128
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import sparse

from fusedindex import FusedIndex, Images, Records, link

FIXTURE_DIRECTORY = Path(__file__).with_name("version-2")
ROWS = np.arange(160)
LIVE_ROWS = np.setdiff1d(ROWS, [2, 3])


def make_vectors(rows):
    """Items 2n and 2n + 1 are near-duplicates."""
    frequencies = np.sqrt([2, 3, 5, 7, 11, 13, 17, 19])
    shape = np.sin(np.outer(rows // 2 + 1, frequencies)) + 0.05 * np.cos(
        np.outer(rows, frequencies * 7)
    )
    return {"shape": shape, "words": sparse.csr_array(np.eye(20)[rows // 2 % 20])}


def make_metadata(rows):
    return {
        "day": [date(2024, 1, 1 + row % 28) for row in rows],
        "seen": [datetime(2024, 1, 1, row % 24, tzinfo=UTC) for row in rows],
        "tags": [["red", "blue"][: row % 3] for row in rows],
    }


def make_left_table():
    products = ["kettle", "Café lamp", "тостер", "電子レンジ"]
    names = [f"{products[n % 4]} {chr(65 + n % 23)}X-{n * 37 + 100}" for n in range(40)]
    return {"name": names, "price": [n * 2.5 for n in range(40)]}


def make_right_table():
    titles = [
        " ".join(name.replace("-", "").upper().split()[::-1]) for name in make_left_table()["name"]
    ]
    return {
        "id": [f"c{n}" for n in range(40)],
        "title": titles,
        "price": make_left_table()["price"],
    }


def make_images():
    """Return eight random images, and a mirrored copy of image 5."""
    random_bytes = shake_128(b"blots").digest(8 * 9 * 12 * 3)
    arrays = np.frombuffer(random_bytes, np.uint8).reshape(8, 9, 12, 3)
    images = [
        Image.fromarray(pixels).resize((120, 90), Image.Resampling.BILINEAR) for pixels in arrays
    ]
    return [*images, images[5].transpose(Image.Transpose.FLIP_LEFT_RIGHT)]


def write_fixtures():
    index = FusedIndex(32, keep_features=True).train(make_vectors(ROWS), pairs=ROWS.reshape(-1, 2))
    index.add(make_vectors(ROWS), metadata=make_metadata(ROWS.tolist()))
    index.save(FIXTURE_DIRECTORY / "vectors.fidx")
    index.remove([2, 3])
    index.remember(pairs=[(4, 5, False)])
    index.save()
    link(make_left_table(), make_right_table(), n_bits=64).index.save(
        FIXTURE_DIRECTORY / "records.fidx"
    )
    index = FusedIndex(32).train(photos := Images(make_images()))
    index.add(photos)
    index.save(FIXTURE_DIRECTORY / "photos.fidx")


def test_the_vector_index_loads():
    index = FusedIndex.load(FIXTURE_DIRECTORY / "vectors.fidx")
    assert index.metadata() == make_metadata(LIVE_ROWS.tolist())
    assert np.array_equal(index.encode(make_vectors(LIVE_ROWS)), index.codes())
    assert index.features()["shape"] == pytest.approx(make_vectors(LIVE_ROWS)["shape"], abs=1e-3)
    assert (index.features()["words"] != make_vectors(LIVE_ROWS)["words"]).nnz == 0
    assert (index.neighbors(LIVE_ROWS, 1).probabilities > 0.5).all()
    assert index.duplicates() == [
        pair for pair in LIVE_ROWS.reshape(-1, 2).tolist() if pair != [4, 5]
    ]


def test_the_record_index_loads():
    index = FusedIndex.load(FIXTURE_DIRECTORY / "records.fidx")
    records = Records(make_right_table())
    assert np.array_equal(index.encode(records), index.codes())
    assert np.array_equal(index.features()["record"].text, records["record"].text)
    hits = index.search(Records(make_left_table()), k=1)
    assert hits.to_arrow()["title"].to_pylist() == make_right_table()["title"]
    assert (hits.probabilities > 0.5).all()


def test_the_image_index_loads():
    index = FusedIndex.load(FIXTURE_DIRECTORY / "photos.fidx")
    photos = Images(make_images())
    assert np.bitwise_count(index.encode(photos) ^ index.codes()).sum() <= 2  # Pillow may round
    for name, stored in index.features().items():
        expected = np.asarray(photos[name].conform_to(index.info()["layout"]["described"]))
        assert np.abs(stored - expected).mean() < 0.02 * stored.std()
    assert index.duplicates() == [[5, 8]]


@pytest.mark.usefixtures("few_synthetic_photos")
@pytest.mark.parametrize("name", ["vectors", "records", "photos"])
def test_each_index_accepts_further_commits(name, tmp_path):
    with FusedIndex.edit(
        shutil.copytree(FIXTURE_DIRECTORY / f"{name}.fidx", tmp_path / "copy")
    ) as index:
        index.verify()
        ids = index.ids().tolist()
        index.remove(ids[:1])
        index.retrain().compact()
    assert FusedIndex.load(tmp_path / "copy").ids().tolist() == ids[1:]

"""After `remove`, `compact` and `save`, no stored value discloses a removed item.

The checks walk every dataset and JSON value of the saved index, so they also cover new ones.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image
from scipy import sparse

from fusedindex import Discriminant, FusedIndex, Fusion, Images, Kernel, Pooled, Records, link
from fusedindex.records import tokenizer
from fusedindex.training.methods import METHODS, resolve_method

pytestmark = pytest.mark.filterwarnings("ignore:the code tells matches")

VERSION_2_DIRECTORY = Path(__file__).with_name("version-2")
ITEM_COUNT = 120
WIDTH = 48
LABELS = np.arange(ITEM_COUNT) % 4
MAX_CORRELATION = 0.7  # an exact statistic gives 1
SYLLABLES = ["ka", "ro", "mi", "ta", "len", "bor", "sha", "vin", "del", "mar", "so", "ne"]
SMALL_FUSION = Fusion(pool_bits=96)  # trains much faster than with the default pool
METHOD_CASES = {name: name for name in METHODS} | {
    "fusion": SMALL_FUSION,
    "ndom": replace(resolve_method("ndom"), pool_bits=SMALL_FUSION.pool_bits),
    "kernel": Pooled([Discriminant(Kernel(), n_landmarks=64)], None),
}


def flatten_json(value, prefix):
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {prefix: np.asarray(value)}
    return {
        name: leaf
        for key, child in value.items()
        for name, leaf in flatten_json(child, f"{prefix}/{key}").items()
    }


def read_stored_values(directory):
    """Return every dataset, header value and manifest value, except file names and checksums."""
    manifest = json.loads((directory / "manifest.json").read_text())
    del manifest["uuid"], manifest["checksum"]
    files = {
        kind: manifest.pop(kind) for kind in ("encoder", "lessons") if manifest[kind] is not None
    }
    files |= {f"segment{n}": entry.pop("seal") for n, entry in enumerate(manifest["segments"])}
    expected_names = {"manifest.json", *(file["name"] for file in files.values())}
    assert {path.name for path in directory.iterdir()} - {"writer.lock"} == expected_names
    values = flatten_json(manifest, "manifest")
    for kind, file in files.items():
        with h5py.File(directory / file["name"]) as datasets:
            values |= {f"{kind}/{name}": dataset[()] for name, dataset in datasets.items()}
        values |= flatten_json(json.loads(values.pop(f"{kind}/header").tobytes()), kind)
    return values


def erase_items(index, removed_ids, directory, **retrain_options):
    index.save(directory)
    index.remove(removed_ids)
    index.save()
    with FusedIndex.edit(directory) as reopened:
        if retrain_options:
            reopened.retrain(**retrain_options)
        reopened.compact()
    return read_stored_values(directory)


def build_index(features, method="auto", labels=LABELS, keep_features=True, n_bits=32):
    index = FusedIndex(n_bits, method, keep_features=keep_features, threads=1)
    index.train(features, labels=labels)
    index.add(features)
    return index


def make_vectors(seed=0, width=WIDTH):
    rng = np.random.default_rng(seed)
    return 5 + rng.normal(size=(4, width))[LABELS] + rng.normal(size=(ITEM_COUNT, width))


def make_people(count=150):
    words = np.random.default_rng(0).choice(SYLLABLES, (count, 3, 3))
    rows = [["".join(word) for word in row] for row in words]
    return [{"name": f"{first} {last}", "city": city} for first, last, city in rows]


def make_spellings(name):
    return [{"name": name, "city": f"{name[::-1]} {number}"} for number in range(3)]


def compute_token_keys(records):
    return np.unique(Records(records)["record"].compute_tokens().values & tokenizer.KEY_MASK)


def iter_vectors(values, width):
    """Yield the name and the (n, width) vectors of each float dataset with an axis of `width`."""
    for name, array in values.items():
        for axis in np.flatnonzero(np.equal(array.shape, width)) if array.dtype.kind == "f" else ():
            yield name, np.moveaxis(array, axis, -1).reshape(-1, width).astype(float)


def compute_correlation(estimates, expected):
    """Return the largest absolute correlation of a row of `estimates` with `expected`."""
    estimates = np.atleast_2d(estimates) - np.mean(estimates, axis=-1, keepdims=True)
    expected = expected - expected.mean()
    norms = np.linalg.norm(estimates, axis=1) * np.linalg.norm(expected) + 1e-300
    return (np.abs(estimates @ expected) / norms).max()


def find_disclosing_datasets(values, remaining, removed):
    """Return the datasets that hold `removed`, or a mean or spread from which it follows."""
    count = len(remaining) + 1
    mean = (remaining.sum(axis=0) + removed) / count
    other_squares = np.square(remaining - mean).sum(axis=0)
    names = []
    for name, vectors in iter_vectors(values, len(removed)):
        inverses = 1 / np.maximum(np.abs(vectors), 1e-30) / len(removed) ** 0.5
        attempts = [
            (vectors, (removed - mean) / np.maximum(remaining.std(axis=0), 1e-9)),
            (count * vectors - remaining.sum(axis=0) - mean, removed - mean),
            (count * vectors**2 - other_squares, np.square(removed - mean)),
            (count * inverses**2 - other_squares, np.square(removed - mean)),
        ]
        if max(compute_correlation(*attempt) for attempt in attempts) > MAX_CORRELATION:
            names.append(name)
    return names


def find_differences(first, second):
    names = first.keys() | second.keys()
    return sorted(name for name in names if not np.array_equal(first.get(name), second.get(name)))


def assert_codes_match(directory, features):
    index = FusedIndex.load(directory)
    assert np.array_equal(index.encode(features), index.codes())


@pytest.mark.parametrize("method", METHOD_CASES)
def test_no_dataset_or_threshold_discloses_a_removed_vector(method, tmp_path):
    vectors = make_vectors()
    index = build_index({"a": vectors}, METHOD_CASES[method], n_bits=WIDTH - 8)
    values = erase_items(index, [0], tmp_path)
    assert find_disclosing_datasets(values, vectors[1:], vectors[0]) == []
    assert_codes_match(tmp_path, {"a": vectors[1:]})

    # Exactly centred projections would sum to minus those of the removed item.
    projections = index.working_copy.snapshot.model.encoder.compute_projections({"a": vectors})
    assert compute_correlation(projections[1:].sum(axis=0), projections[0]) < MAX_CORRELATION


@pytest.mark.parametrize("method", ["auto", "itq", "spectral", "mfh", "chms"])
def test_no_matrix_spans_a_removed_vector_with_more_columns_than_items(method, tmp_path):
    rng = np.random.default_rng(1)
    # With these factors, `auto` prefers principal directions to random ones.
    factors = rng.normal(size=(ITEM_COUNT, 8)) @ rng.normal(size=(8, 400))
    vectors = make_vectors(width=400) + factors
    index = build_index(vectors, method, labels=None, keep_features=False)
    datasets = list(iter_vectors(erase_items(index, [0], tmp_path), 400))
    [view] = index.working_copy.snapshot.model.encoder.parts[0].blocks[0].views
    columns = view.compute_columns(vectors, np.float64)
    basis = np.linalg.qr(columns[1:].T).Q
    assert datasets
    for name, rows in datasets:
        direction = np.linalg.svd(rows - rows @ basis @ basis.T, full_matrices=False).Vh[0]
        expected = columns[0] - basis @ (basis.T @ columns[0])
        assert compute_correlation(direction, expected) < MAX_CORRELATION, name


def test_imputation_does_not_disclose_a_removed_vector(tmp_path):
    features = {"a": make_vectors(), "b": make_vectors(seed=1)}
    index = build_index(features, labels=None, keep_features=False, n_bits=128)
    erase_items(index, [0], tmp_path)
    encoder = FusedIndex.load(tmp_path).working_copy.snapshot.model.encoder
    outputs = [encoder.parts[0].compute_outputs(features) - encoder.imputer.mean]
    outputs += [predictor.compute_outputs(features) for predictor in encoder.imputer.predictors]
    for output in outputs:
        assert compute_correlation(output[1:].sum(axis=0), output[0]) < MAX_CORRELATION


@pytest.mark.parametrize(
    ("method", "labels", "keep_features"),
    [("auto", None, False), (SMALL_FUSION, LABELS, True), ("spectral", None, True)],
)
def test_no_stored_value_is_a_smooth_function_of_a_removed_vector(
    method, labels, keep_features, tmp_path
):
    """Any exact statistic, of whatever kind, moves in equal steps when the item does."""
    snapshots = []
    for step in range(3):
        features = {"a": make_vectors(), "b": make_vectors(seed=1, width=8)}
        features["b"][0] = 11  # the maximum of each column
        features["b"][50, :4] = -9999  # a fill value, for which training stores bounds
        for array in features.values():
            array[0] += 0.05 * step
        index = build_index(features, method, labels, keep_features)
        assert "b" in index.working_copy.snapshot.model.encoder.bounds
        snapshots.append(erase_items(index, [0], tmp_path / str(step)))

    smooth_names = []
    for name in set.intersection(*map(set, snapshots)):
        arrays = [values[name] for values in snapshots]
        if arrays[0].dtype.kind == "f" and len({array.shape for array in arrays}) == 1:
            first, second = np.diff(np.array(arrays, float).reshape(3, -1), axis=0)
            is_smooth = np.abs(second - first) < 0.02 * np.abs(first)
            if is_smooth.sum() > 1 and is_smooth.sum() > 0.5 * np.count_nonzero(first):
                smooth_names.append(name)
    assert smooth_names == []


@pytest.mark.parametrize(
    ("method", "labels"),
    [("auto", None), ("auto", LABELS), ("lsh", None), ("itq", None), ("mfh", None), ("mfkh", None)],
)
def test_columns_that_only_removed_items_filled_look_unused(method, labels, tmp_path):
    rng = np.random.default_rng(0)
    counts = np.zeros((ITEM_COUNT, 150))
    counts[:, :100] = rng.random((ITEM_COUNT, 100)) < 0.04
    counts[np.arange(ITEM_COUNT), LABELS] = 1
    counts[:3, 100:110] = 1
    index = build_index(sparse.csr_array(counts), method, labels)
    datasets = list(iter_vectors(erase_items(index, [0, 1, 2], tmp_path), 150))
    assert datasets
    for name, vectors in datasets:
        norms = np.linalg.norm(vectors, axis=0)
        assert norms[100:110].mean() == pytest.approx(norms[110:].mean(), rel=0.5), name
    assert_codes_match(tmp_path, sparse.csr_array(counts[3:]))


@pytest.mark.parametrize("table_count", [1, 2])
def test_no_dataset_lists_tokens_that_only_removed_records_had(table_count, tmp_path):
    people, spellings = make_people(), make_spellings("Xqzjuv Wyyphk")
    index = link(*[people + spellings] * table_count, n_bits=64).index
    secret_keys = np.setdiff1d(compute_token_keys(spellings), compute_token_keys(people))
    index.save(tmp_path / "before")

    def find_listing_datasets(values):
        numeric = {name: array for name, array in values.items() if array.dtype.kind in "fiu"}
        return [name for name, array in numeric.items() if np.isin(secret_keys, array).any()]

    assert find_listing_datasets(read_stored_values(tmp_path / "before"))
    assert find_listing_datasets(erase_items(index, [150, 151, 152], tmp_path / "after")) == []
    assert_codes_match(tmp_path / "after", Records(people))
    hits = FusedIndex.load(tmp_path / "after").search(Records(people), k=1)
    assert hits.ids[:, 0].tolist() == list(range(150))


def test_no_dataset_discloses_a_removed_record(tmp_path):
    index = link(make_people(), n_bits=64).index
    vectors = np.asarray(index.features()["record"])
    values = erase_items(index, [0], tmp_path)
    assert find_disclosing_datasets(values, vectors[1:], vectors[0]) == []


def test_the_thresholds_of_records_do_not_disclose_a_removed_record(tmp_path):
    index = link(make_people(), n_bits=256).index
    hasher = index.working_copy.snapshot.model.encoder.hasher
    projections = hasher.families.compute_projections(index.features()["record"]).astype(float)
    erase_items(index, [0], tmp_path)
    thresholds = FusedIndex.load(tmp_path).working_copy.snapshot.model.encoder.hasher.thresholds
    assert thresholds.any()
    residual = len(projections) * thresholds - projections[1:].sum(axis=0)
    assert abs(np.corrcoef(residual, projections[0])[0, 1]) < MAX_CORRELATION


@pytest.mark.parametrize("change", ["upsert", "remove all"])
def test_compact_recounts_the_vocabulary_only_after_a_removal(change, tmp_path):
    people, spellings = make_people(), make_spellings("Xqzjuv Wyyphk")
    index = link(people[:50], people + spellings, n_bits=64).index
    codes = index.codes()
    index.compact()
    assert np.array_equal(index.codes(), codes)

    if change == "upsert":
        index.upsert(Records(people[:3]), [150, 151, 152])
    else:
        index.remove(index.ids())
    index.compact()
    index.save(tmp_path)
    keys = FusedIndex.load(tmp_path).working_copy.snapshot.scorer.text_quantizer.vocabulary.keys
    assert not np.isin(compute_token_keys([{"name": "Xqzjuv"}]), keys).any()


def test_removed_ids_metadata_and_labels_leave_no_difference(tmp_path):
    vectors = make_vectors()
    snapshots = []
    for secret in (1, 2):
        index = FusedIndex(32, "lsh").train(vectors)
        metadata = {
            "text": [f"secret {secret}", f"old {secret}", f"replaced {secret}", "kept"],
            "number": [secret, secret + 0.5, -secret, 7],
            "tags": [[f"tag {secret}"], [f"old {secret}"], [f"replaced {secret}"], ["kept"]],
        }
        ids = [f"id {secret}", "patched", "replaced", "kept"]
        index.add(vectors[[secret, 10, 20 + secret, 30]], ids, metadata)
        index.remember(labels=[secret, 0, 0, 0], pairs=[(ids[0], ids[secret], True)])
        index.set_metadata(["patched"], {"text": ["new"], "number": [None], "tags": [["new"]]})
        index.upsert(vectors[40:41], ["replaced"])
        snapshots.append(erase_items(index, ids[:1], tmp_path / str(secret)))
    assert find_differences(*snapshots) == []


def test_upsert_drops_the_hash_of_the_replaced_values(tmp_path):
    vectors, ids = make_vectors(), np.arange(ITEM_COUNT)
    index = FusedIndex(32, "lsh").train(vectors, labels=LABELS, ids=ids)
    index.add(vectors, ids)
    old_hashes = index.working_copy.snapshot.label_store.keys[0, 1:]
    index.upsert(vectors[1:2] + 1, [0])
    index.save(tmp_path)
    assert old_hashes.all()
    assert not np.isin(old_hashes, read_stored_values(tmp_path)["lessons/keys"]).any()


def make_secret_case(kind, secret):
    """Return an index whose item 0 depends on `secret`, and `retrain` options for the others."""
    if kind == "records":
        return link([{"name": f"Xqzjuv {secret}", "city": "x"}, *make_people()]).index, {}
    if kind == "photos":
        pixels = np.random.default_rng(0).integers(256, size=(8, 9, 12, 3), dtype=np.uint8)
        pixels[0] //= secret
        images = [Image.fromarray(array).resize((120, 90)) for array in pixels]
        index = build_index(Images(images), labels=None)
        return index, {"features": Images(images[1:]), "ids": np.arange(1, 8)}
    vectors = make_vectors()
    vectors[0] += secret
    if kind == "sparse":
        return build_index(sparse.csr_array(vectors * (vectors > 6)), labels=None), {}
    index = build_index(vectors, SMALL_FUSION, keep_features=kind == "kept")
    return index, {"features": vectors[1:]}


@pytest.mark.usefixtures("few_synthetic_photos")
@pytest.mark.parametrize("kind", ["plain", "kept", "sparse", "records", "photos"])
def test_after_retrain_nothing_stored_depends_on_a_removed_item(kind, tmp_path):
    snapshots = []
    for secret in (1, 2):
        index, options = make_secret_case(kind, secret)
        snapshots.append(erase_items(index, [0], tmp_path / str(secret), n_bits=32, **options))
    assert find_differences(*snapshots) == []


@pytest.mark.usefixtures("few_synthetic_photos")
@pytest.mark.parametrize("name", ["vectors", "records", "photos"])
def test_retrain_replaces_the_exact_statistics_of_a_version_2_index(name, tmp_path):
    directory = shutil.copytree(VERSION_2_DIRECTORY / f"{name}.fidx", tmp_path / "index")

    def read_statistics():
        values = read_stored_values(directory)
        keys = [key for key in values if key.endswith(("/centre", "/spread", "/rarities"))]
        arrays = [values[f"encoder/{values[key]}"] for key in keys]
        return {array.astype(float).tobytes() for array in arrays if np.ptp(array)}

    old_statistics = read_statistics()
    with FusedIndex.edit(directory) as index:
        index.retrain().compact()
    assert old_statistics
    assert old_statistics.isdisjoint(read_statistics())


def test_a_save_without_changes_deletes_the_files_of_an_interrupted_one(tmp_path):
    index = build_index(make_vectors(), "lsh")
    index.save(tmp_path)
    [old_segment] = tmp_path.glob("segment-*")
    content = old_segment.read_bytes()
    erase_items(index, [0], tmp_path)
    index.close()
    old_segment.write_bytes(content)
    with FusedIndex.edit(tmp_path) as reopened:
        reopened.compact()
    assert not old_segment.exists()

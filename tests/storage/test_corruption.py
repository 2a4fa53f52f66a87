"""Loading rejects corrupt files, and malformed files whose checksums are valid."""

import json
import os

import h5py
import numpy as np
import pytest
from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from fusedindex import CorruptIndexError, FusedIndex, StorageError

CODES = np.random.default_rng(0).integers(0, 256, (500, 8), np.uint8)
SYMLINK_FAULT = pytest.param(
    "symlink", marks=pytest.mark.skipif(os.name == "nt", reason="needs a privilege on Windows")
)
PIPE_FAULT = pytest.param(
    "pipe", marks=pytest.mark.skipif(os.name == "nt", reason="Windows has no mkfifo")
)


@pytest.fixture
def directory(tmp_path):
    """An index with a segment of items and a segment of removals."""
    ids = [f"i{row}" for row in range(500)]
    index = FusedIndex.from_codes(CODES, ids, {"n": np.arange(500) % 7})
    index.remove(["i3", "i4"])
    index.save(tmp_path / "index")
    return tmp_path / "index"


def get_manifest_path(directory):
    return directory / "manifest.json"


def read_manifest(directory):
    return json.loads(get_manifest_path(directory).read_text())


def get_segment_path(directory, segment_index=0):
    return directory / read_manifest(directory)["segments"][segment_index]["seal"]["name"]


def rewrite_manifest(directory, modify=lambda body: None):
    """Apply `modify`, and recompute every checksum as docs/format.md specifies."""
    body = read_manifest(directory)
    for entry in body["segments"]:
        content = (directory / entry["seal"]["name"]).read_bytes()
        entry["seal"].update(size=len(content), checksum=xxh3_64_hexdigest(xxh3_64_digest(content)))
    modify(body)
    del body["checksum"]
    body["checksum"] = xxh3_64_hexdigest(json.dumps(body, separators=(",", ":")).encode())
    get_manifest_path(directory).write_text(json.dumps(body))


def assert_load_fails(directory, corrupt_path, message):
    with pytest.raises(CorruptIndexError, match=message) as raised:
        FusedIndex.load(directory)
    assert corrupt_path.name in str(raised.value)


def test_checksums_follow_the_documented_format(directory):
    rewrite_manifest(directory)
    assert len(FusedIndex.load(directory)) == 498


def test_a_path_without_an_index_raises(tmp_path):
    with pytest.raises(StorageError, match="there is no index"):
        FusedIndex.load(tmp_path / "absent")
    assert_load_fails(tmp_path, tmp_path, "not an index")


@pytest.mark.parametrize("get_path", [get_segment_path, get_manifest_path])
@pytest.mark.parametrize("fault", ["missing", "empty", "truncated", SYMLINK_FAULT, PIPE_FAULT])
def test_the_error_names_the_corrupt_file(directory, get_path, fault):
    path = get_path(directory)
    moved_path = path.rename(directory.parent / "moved")
    match fault:
        case "empty":
            path.touch()
        case "truncated":
            path.write_bytes(moved_path.read_bytes()[:-1])
        case "symlink":
            path.symlink_to(moved_path)
        case "pipe":
            os.mkfifo(path)
    assert_load_fails(directory, path, "damaged|missing|has no")


def test_verify_reads_the_files_again(directory):
    index = FusedIndex.load(directory)
    path = get_segment_path(directory)
    with path.open("r+b") as file:
        file.seek(3000)
        file.write(b"damage")
    with pytest.raises(CorruptIndexError, match=path.name):
        index.verify()


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda body: body.update(version=99), "upgrade"),
        (lambda body: body.update(format="other"), "another format"),
        (lambda body: body.update(n_bits=10**9), "n_bits"),
        (lambda body: body.update(unknown_key=1), "unknown_key"),
        (lambda body: body.update(segments=body["segments"] * 2), "twice"),
        (lambda body: body["segments"][0]["seal"].update(name="../moved"), "invalid file name"),
        (lambda body: body["segments"][0].update(first_id=2**63 - 5), "range"),
    ],
)
def test_a_malformed_manifest_is_rejected(directory, modify, message):
    rewrite_manifest(directory, modify)
    assert_load_fails(directory, get_manifest_path(directory), message)


def write_external_link(file, name, external_path):
    file[name] = h5py.ExternalLink(external_path, "data")


def write_soft_link(file, name, external_path):
    file[name] = h5py.SoftLink("header")


def write_external_dataset(file, name, external_path):
    file.create_dataset(name, (9,), "u1", external=[(external_path, 0, 9)])


def write_virtual_dataset(file, name, external_path):
    layout = h5py.VirtualLayout((2,), np.uint8)
    layout[:] = h5py.VirtualSource(external_path, "data", (2,))
    file.create_virtual_dataset(name, layout)


def write_group(file, name, external_path):
    file.create_group(name)


def make_writer(**dataset_options):
    return lambda file, name, external_path: file.create_dataset(name, **dataset_options)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("ids", write_external_link, "is a link"),
        ("ids", write_soft_link, "is a link"),
        ("ids", write_external_dataset, "not stored contiguously"),
        ("ids", write_virtual_dataset, "not stored contiguously"),
        ("ids", make_writer(shape=(9,), dtype="u1", compression="gzip"), "not stored contiguously"),
        ("ids", make_writer(shape=(2**42,), dtype="u1"), "invalid offset"),
        ("ids", write_group, "damaged"),
        ("ids", make_writer(data=["text"]), "has dtype object"),
        ("ids.offsets", make_writer(data=np.arange(501)[::-1]), "out of order"),
        ("ids.keys", make_writer(data=np.full(500, 500, np.uint64)), "row out of range"),
        ("column0.ranks", make_writer(data=np.full(500, 8, np.uint8)), "rank out of range"),
        ("scan.faiss", make_writer(data=np.zeros(64 + CODES.size, np.uint8)), "FAISS"),
        ("removed", make_writer(data=[3, 500]), "not in an earlier segment"),
        ("removed", make_writer(data=[-1, 3]), "out of order"),
    ],
)
def test_a_malformed_segment_is_rejected(directory, name, write, message):
    external_path = str(directory.parent / "external.h5")
    with h5py.File(external_path, "w") as file:
        file["data"] = np.ones(2, np.uint8)
    path = get_segment_path(directory, 1 if name == "removed" else 0)
    with h5py.File(path) as file:
        other_datasets = {key: file[key][()] for key in file if key != name}
    with h5py.File(path, "w", alignment_threshold=1, alignment_interval=64) as file:
        file.update(other_datasets)
        write(file, name, external_path)
    rewrite_manifest(directory)
    assert_load_fails(directory, path, message)

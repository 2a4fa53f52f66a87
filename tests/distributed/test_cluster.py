"""A cluster of real processes gives the codes and hits of one machine."""

import os

import dask.array as da
import numpy as np
import psutil
import pytest

import fusedindex
from fusedindex import (
    ClusterError,
    ConflictError,
    FusedIndex,
    Fusion,
    InputError,
    LimitError,
    Records,
    distributed,
)
from fusedindex.distributed import building

ITEM_COUNT = 24_000  # more than training's sample
RNG = np.random.default_rng(0)
LABELS = RNG.integers(6, size=ITEM_COUNT)
FEATURES = {
    "a": (RNG.normal(size=(6, 12))[LABELS] + RNG.normal(size=(ITEM_COUNT, 12))).astype(np.float32),
    "b": RNG.normal(size=(6, 4))[LABELS] + RNG.normal(size=(ITEM_COUNT, 4)),
}
QUERIES = {name: array[:40] + 0.1 for name, array in FEATURES.items()}
IDS = [f"item {row}" for row in range(ITEM_COUNT)]
SMALL_FUSION = Fusion(pool_bits=128)  # trains much faster than with the default pool


def select_rows(rows):
    return {name: array[rows] for name, array in FEATURES.items()}


def create_dask_features(rows=slice(None), chunks=2500):
    return {
        name: da.from_array(array[rows], chunks=(chunks, 5)) for name, array in FEATURES.items()
    }


@pytest.fixture(scope="module")
def trained_path(tmp_path_factory):
    """The path of a trained index without items."""
    directory = tmp_path_factory.mktemp("trained")
    FusedIndex(16, SMALL_FUSION).train(FEATURES, labels=LABELS).save(
        directory
    )  # 16 bits: many ties
    return directory


def assert_same_hits(actual, expected):
    assert np.array_equal(actual.ids, expected.ids)
    assert np.array_equal(actual.distances, expected.distances)


def assert_same_items(directory, expected):
    index = FusedIndex.load(directory)
    index.verify()
    assert np.array_equal(index.ids(), expected.ids())
    assert np.array_equal(index.codes(), expected.codes())
    assert index.metadata() == expected.metadata()
    files = {path.name for path in directory.iterdir()} - {"manifest.json", "writer.lock"}
    assert all(name.endswith(".h5") for name in files)
    assert (
        len(files) == index.info()["segments"] + 2 or os.name == "nt"
    )  # which deletes no mapped file


def test_a_local_cluster_listens_on_loopback_only(client):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    live_processes = [process for process in processes if process.status() != "zombie"]
    sockets = [socket for process in live_processes for socket in process.net_connections()]
    assert "dashboard" not in client.cluster.scheduler.http_application.applications
    addresses = {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"}
    if not addresses:
        pytest.skip("this system, such as Wine, does not report which process listens on a socket")
    assert addresses == {"127.0.0.1"}


def test_fusion_trains_the_same_encoder(client, trained_path):
    features = distributed.spread(client, create_dask_features())
    remote = FusedIndex(16, SMALL_FUSION).train(features, labels=LABELS)
    assert np.array_equal(remote.encode(FEATURES), FusedIndex.load(trained_path).encode(FEATURES))


def test_auto_trains_the_same_encoder(client):
    rows = slice(60)
    local = FusedIndex(16, "auto").train(select_rows(rows), labels=LABELS[rows])
    features = distributed.spread(client, create_dask_features(rows))
    remote = FusedIndex(16, "auto").train(features, labels=LABELS[rows])
    assert np.array_equal(remote.encode(FEATURES), local.encode(FEATURES))


@pytest.mark.parametrize("ids", [None, IDS])
def test_build_change_and_search(client, trained_path, tmp_path, ids):
    expected = FusedIndex.load(trained_path)
    expected.add(FEATURES, ids, {"label": LABELS})
    metadata = {"label": da.from_array(LABELS)}
    distributed.build(
        client, FusedIndex.load(trained_path), tmp_path, create_dask_features(), ids, metadata
    )
    assert_same_items(tmp_path, expected)

    remote, changed = distributed.load(client, tmp_path), expected.ids()[::7]
    assert_same_hits(remote.search(QUERIES, 500), expected.search(QUERIES, 500))
    with FusedIndex.edit(tmp_path) as saved:
        for index in (saved, expected):
            index.remove(changed[::5])
            index.set_metadata(changed[1::5], {"label": 9})
    assert remote.refresh()
    for where in (None, {"label": [2, 9]}, {"label": 77}):
        for call in (
            lambda index, where=where: [index.search(QUERIES, 30, where=where, rescore=True)],
            lambda index, where=where: [index.neighbors(changed[2:4], 10**6, where=where)],
            lambda index, where=where: index.search_radius(QUERIES, 1, where=where),
        ):
            for actual, expected_hits in zip(call(remote), call(expected), strict=True):
                assert_same_hits(actual, expected_hits)
    assert len(client.who_has([shard.future for shard in remote.shards.assignments])) == 2


def test_upsert_from_sharded_files(client, trained_path, tmp_path):
    for name, array in FEATURES.items():
        (tmp_path / name).mkdir()
        for number, shard in enumerate(np.array_split(array, 11)):
            np.save(tmp_path / name / f"{number}.npy", shard)
    expected = FusedIndex.load(trained_path)
    expected.add(QUERIES, [*IDS[:39], "other"])
    expected.save(tmp_path / "index")
    files = fusedindex.read_features({name: tmp_path / name for name in FEATURES})
    distributed.add(client, tmp_path / "index", files, IDS, upsert=True)
    expected.upsert(FEATURES, IDS)
    assert_same_items(tmp_path / "index", expected)


def test_another_writer_commits_during_a_build(client, trained_path, tmp_path):
    def commit_concurrently(stage, done, total):
        if done == total:  # the segments are staged
            with FusedIndex.edit(tmp_path) as index:
                index.add(QUERIES)

    expected = FusedIndex.load(trained_path)
    expected.save(tmp_path)
    distributed.add(client, tmp_path, create_dask_features(), progress=commit_concurrently)
    expected.add(QUERIES)
    expected.add(FEATURES)
    assert_same_items(tmp_path, expected)
    with pytest.raises(InputError, match="already in the index"):
        distributed.add(
            client,
            tmp_path,
            create_dask_features(slice(9)),
            range(ITEM_COUNT + 40, ITEM_COUNT + 49),
            progress=commit_concurrently,
        )


def test_a_failed_build_leaves_the_old_index(client, trained_path, tmp_path):
    index = FusedIndex.load(trained_path)
    old = distributed.build(client, index, tmp_path, create_dask_features(slice(100)))
    invalid_features = create_dask_features()
    invalid_features["b"][20_000, 3] = np.nan
    with pytest.raises(InputError, match="'b' has nan in row 20000"):
        distributed.build(client, index, tmp_path, invalid_features, overwrite=True)
    with pytest.raises(InputError, match="twice"):
        distributed.add(
            client, tmp_path, create_dask_features(), [*range(100, 99 + ITEM_COUNT), 100]
        )
    with pytest.raises(ConflictError):
        distributed.build(client, index, tmp_path, create_dask_features())
    with pytest.raises(LimitError, match="through the client"):
        distributed.spread(client, np.broadcast_to(0.0, (10**6, 100)))
    assert_same_items(tmp_path, old)


def test_a_worker_is_killed_during_a_build(client, trained_path, tmp_path):
    marker = tmp_path / "killed"

    def kill_worker_once(block, block_id=None):
        if block_id[0] == 7 and not marker.exists():
            marker.touch()
            os._exit(1)
        return block

    features = create_dask_features()
    features["b"] = features["b"].map_blocks(kill_worker_once, meta=np.empty((0, 0)))
    expected = FusedIndex.load(trained_path)
    distributed.build(client, expected, tmp_path / "index", features)
    assert marker.exists()
    expected.add(FEATURES)
    assert_same_items(tmp_path / "index", expected)


def test_a_worker_is_killed_during_a_search(client, trained_path, tmp_path):
    def patch_scan_to_exit():
        from fusedindex.distributed.searching import _Shard

        _Shard.snapshot = property(lambda _: os._exit(1))
        return os.getpid()

    expected = distributed.build(
        client, FusedIndex.load(trained_path), tmp_path, create_dask_features()
    )
    remote = distributed.load(client, tmp_path)
    remote.search(QUERIES)
    [worker_pid] = client.run(patch_scan_to_exit, workers=list(client.nthreads())[:1]).values()
    assert_same_hits(remote.search(QUERIES, 500), expected.search(QUERIES, 500))
    assert worker_pid not in client.run(os.getpid).values()


@pytest.mark.skipif(os.name == "nt", reason="Windows deletes no mapped file")
def test_a_lost_segment_is_an_error_not_a_partial_result(client, trained_path, tmp_path):
    distributed.build(client, FusedIndex.load(trained_path), tmp_path, create_dask_features())
    remote = distributed.load(client, tmp_path)
    next(tmp_path.glob("segment-*")).unlink()
    with pytest.raises(OSError, match="missing"):
        remote.search(QUERIES)


def test_search_survives_a_compaction_by_another_writer(client, trained_path, tmp_path):
    distributed.build(
        client,
        FusedIndex.load(trained_path),
        tmp_path,
        create_dask_features(),
        None,
        {"label": LABELS},
    )
    with FusedIndex.edit(tmp_path) as index:
        index.remove(range(0, ITEM_COUNT, 50))
    remote, expected = distributed.load(client, tmp_path), FusedIndex.load(tmp_path)
    with FusedIndex.edit(tmp_path) as index:
        index.add(QUERIES)
        index.compact()
    for _ in ("the loaded commit", "the latest commit"):
        for where in (None, {"label": 2}):
            assert_same_hits(
                remote.search(QUERIES, 99, where=where), expected.search(QUERIES, 99, where=where)
            )
        assert remote.refresh() == expected.refresh()


@pytest.mark.parametrize("size", [100, 9000])
def test_adds_merge_as_on_one_machine(client, trained_path, tmp_path, size):
    expected = FusedIndex.load(trained_path)
    expected.save(tmp_path)
    for first in range(0, 800, 100):
        rows = slice(first, first + size)
        expected.add(select_rows(rows))
        added = distributed.add(client, tmp_path, create_dask_features(rows))
        # Until an add is merged, it has one segment for each worker.
        assert 0 <= added.info()["segments"] - expected.info()["segments"] <= (size > 100)
        added.close()
    assert_same_items(tmp_path, expected)


def test_an_address_with_an_unknown_scheme_is_rejected(client):
    address = client.scheduler.address.replace("tcp://", "nonsense://")
    with pytest.raises(ClusterError, match="nonsense"), distributed.connect(address):
        pass


def test_workers_keep_features_as_one_machine_does(client, tmp_path, monkeypatch):
    monkeypatch.setattr(building, "MIN_SEGMENT_ITEMS", 100)  # so that each worker writes one
    rows = slice(600)
    features = select_rows(rows)
    index = FusedIndex(16, SMALL_FUSION, keep_features=True).train(features, labels=LABELS[rows])
    built = distributed.build(client, index, tmp_path, create_dask_features(rows, 100), IDS[rows])
    assert built.info()["segments"] == 2
    index.add(features, IDS[rows])
    assert_same_items(tmp_path, index)
    assert np.array_equal(built.features()["b"], index.features()["b"])
    actual, expected = distributed.load(client, tmp_path).search(QUERIES), index.search(QUERIES)
    assert_same_hits(actual, expected)
    assert np.array_equal(actual.probabilities, expected.probabilities)
    assert built.retrain().info()["trained_on"] == index.info()["trained_on"]


def test_upsert_requires_ids(client, trained_path):
    with pytest.raises(InputError, match="upsert needs the items' ids"):
        distributed.add(client, trained_path, QUERIES, upsert=True)


@pytest.mark.filterwarnings("error:Sending large graph")
def test_records_keep_their_columns_as_metadata(client, tmp_path):
    names = [f"street {row % 17} house {row}" for row in range(60)]
    records = Records({"name": names})
    index = FusedIndex().train(records)
    built = distributed.build(client, index, tmp_path, records)
    assert list(built.metadata()["name"]) == names

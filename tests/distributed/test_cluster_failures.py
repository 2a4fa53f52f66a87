"""After any failure of a cluster, a call returns the complete result or raises `ClusterError`."""

import os
import time

import dask
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster
from distributed.core import Status

from fusedindex import ClusterError, FusedIndex, distributed
from fusedindex.distributed import cluster

FEATURES = np.random.default_rng(0).normal(size=(300, 16)).astype(np.float32)


@pytest.fixture
def index(tmp_path):
    index = FusedIndex(64, "lsh").train({"x": FEATURES})
    index.add({"x": FEATURES})
    index.save(tmp_path / "index")
    return index


def can_find_item(remote):
    """Return whether a stored item is the nearest hit of its own features."""
    return remote.search({"x": FEATURES[7]}, 1).ids.item() == 7


def test_search_survives_worker_restarts_and_the_environment_is_restored(index, tmp_path):
    original_environment = dict(os.environ)
    with distributed.connect("local", workers=1) as client:
        assert dict(os.environ) == original_environment
        assert list(client.run(os.getenv, "OMP_NUM_THREADS").values()) != [None]
        remote = distributed.load(client, tmp_path / "index")
        assert can_find_item(remote)
        [worker_pid] = client.run(os.getpid).values()
        psutil.Process(worker_pid).kill()
        assert can_find_item(remote)
        client.restart()
        assert can_find_item(remote)
    assert dict(os.environ) == original_environment
    for call in (
        lambda: can_find_item(remote),
        lambda: distributed.add(client, tmp_path / "index", {"x": FEATURES}),
        lambda: FusedIndex(8, "lsh").train(distributed.spread(client, FEATURES)),
    ):
        with pytest.raises(ClusterError, match="closed"):
            call()


@pytest.fixture
def client(monkeypatch):
    """A client of a cluster that runs in threads of this process, with short timeouts."""
    monkeypatch.setattr(cluster, "TIMEOUT_SECONDS", 2)
    options = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "3s"}),
        LocalCluster(
            n_workers=1, processes=False, host="tcp://127.0.0.1", memory_limit=0, **options
        ) as local_cluster,
        Client(local_cluster, set_as_default=False) as client,
    ):
        yield client


def test_a_paused_worker_is_reported_and_used_again_after_it_resumes(client, index, tmp_path):
    def set_status(status, dask_worker):
        dask_worker.status = status

    remote = distributed.load(client, tmp_path / "index")
    assert can_find_item(remote)
    client.run(set_status, Status.paused)
    with pytest.raises(ClusterError, match="memory limit"):
        can_find_item(remote)
    client.run(set_status, Status.running)
    assert can_find_item(remote)


@pytest.mark.parametrize("closed_component", ["workers", "scheduler"])
def test_a_search_raises_after_the_cluster_closes(client, index, tmp_path, closed_component):
    remote = distributed.load(client, tmp_path / "index")
    assert can_find_item(remote)
    servers = {"workers": client.cluster.workers[0], "scheduler": client.cluster.scheduler}
    client.sync(servers[closed_component].close)
    with pytest.raises(ClusterError):
        can_find_item(remote)


def test_a_task_may_take_longer_than_the_timeout(client, monkeypatch):
    monkeypatch.setattr(cluster, "TIMEOUT_SECONDS", 1)
    assert cluster.gather_results(client, [client.submit(time.sleep, 1.5)]) == [None]


def test_a_feature_file_may_exceed_a_workers_memory_limit(run_python, tmp_path):
    """Dask counts the pages of a mapped file as the worker's memory."""
    np.lib.format.open_memmap(
        tmp_path / "x.npy", "w+", np.float32, (150_000, 1024)
    )  # a sparse file
    script = """
    import numpy as np
    from distributed import Client, LocalCluster
    from fusedindex import FusedIndex, distributed, read_features

    distributed.dask_batch.MAX_PARTITION_VALUES = 1 << 21  # scaled down with the memory limit
    index = FusedIndex(8, "lsh").train({"x": np.eye(256, 1024)})
    options = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, memory_limit="500MB", **options) as cluster,
        Client(cluster) as client,
    ):
        print(len(distributed.build(client, index, "index", read_features({"x": "x.npy"}))))
    """
    assert run_python(script, cwd=tmp_path) == ["150000"]

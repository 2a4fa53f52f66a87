import pytest

from fusedindex import distributed


@pytest.fixture(scope="module")
def cluster():
    with distributed.connect("local", workers=2) as client:
        yield client


@pytest.fixture
def client(cluster):
    cluster.wait_for_workers(2, timeout=120)
    return cluster

"""Training, building, searching and linking on a Dask cluster with a shared file system."""

from importlib.util import find_spec

from fusedindex.errors import MissingExtraError

if find_spec("distributed") is None:
    raise MissingExtraError("a cluster needs Dask: install fusedindex with the extra [distributed]")

from fusedindex.distributed.building import add, build
from fusedindex.distributed.cluster import connect
from fusedindex.distributed.dask_batch import spread
from fusedindex.distributed.decoding import decode_photos, images
from fusedindex.distributed.linking import link, read_records
from fusedindex.distributed.searching import load

__all__ = [
    "add",
    "build",
    "connect",
    "decode_photos",
    "images",
    "link",
    "load",
    "read_records",
    "spread",
]

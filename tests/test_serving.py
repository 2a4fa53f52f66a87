"""The example server on loopback beside a writer, and `warm_up`."""

import json
import runpy
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest

from fusedindex import FusedIndex, Records

TIMEOUT_SECONDS = 120  # a kernel may have to be compiled
NAMES = [f"{colour} {noun}" for colour in ("red", "blue", "green") for noun in ("lamp", "chair")]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_server_answers_while_a_writer_commits(tmp_path, monkeypatch):
    pytest.importorskip("fastapi")
    uvicorn = pytest.importorskip("uvicorn")
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "server.py"))
    monkeypatch.setattr("fusedindex.search.loading.try_load_scan", lambda width: False)

    def create_features(names):
        return {**Records({"name": names}), "embedding": example["embed_texts"](names)}

    path = tmp_path / "index"
    index = FusedIndex().train(create_features(NAMES))
    index.add(create_features(NAMES))
    index.save(path)

    def fetch_hits(**parameters):
        connection = HTTPConnection(*listener.getsockname(), timeout=TIMEOUT_SECONDS)
        connection.request("GET", f"/search?{urlencode(parameters)}")
        response = connection.getresponse()
        body = json.load(response)
        connection.close()
        return response.status, body

    def search_until_done():
        while not is_done.is_set():
            status, hits = fetch_hits(q="blue chiar", k=1)
            assert (status, hits[0]["metadata"]) == (200, {"name": "blue chair"})

    app = example["create_app"](path, refresh_seconds=0.01)
    server, is_done = uvicorn.Server(uvicorn.Config(app, log_config=None)), threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(2) as pool:
        serving = pool.submit(server.run, [listener])
        try:
            wait_until(lambda: server.started or serving.done())
            searching = pool.submit(search_until_done)
            for item_id, name in enumerate(["quiet fridge", "oak table"], len(NAMES)):
                with FusedIndex.edit(path) as writer:
                    writer.add(create_features([name]))
                    writer.remove([item_id - len(NAMES)])
                wait_until(lambda: fetch_hits(q=name)[1][0]["id"] == item_id)  # noqa: B023
            is_done.set()
            searching.result()
            pages = [fetch_hits(q="lamp", k=4, offset=offset)[1] for offset in (0, 4)]
            assert sorted(hit["id"] for page in pages for hit in page) == list(range(2, 8))
            assert fetch_hits(q="lamp", offset=-1)[0] == 400
        finally:
            is_done.set()
            server.should_exit = True


@pytest.mark.parametrize("has_text", [False, True])
def test_no_search_loads_a_kernel_after_warm_up(has_text, tmp_path, run_python):
    features = {"vector": np.random.default_rng(0).normal(size=(len(NAMES) * 50, 64))}
    if has_text:
        features = Records({"name": NAMES * 50})
    index = FusedIndex(256, "auto" if has_text else "lsh", keep_features=True).train(features)
    index.add(features)
    index.save(tmp_path / "index")
    script = """
        import sys
        from fusedindex import FusedIndex
        from fusedindex.jit.loader import KernelLoader

        index = FusedIndex.load(sys.argv[1])
        index.warm_up()
        KernelLoader.load = KernelLoader.poll = lambda loader: print("loaded")
        queries = ["blu lamp x-200.5", ["red", "chair"]]
        if sys.argv[2] == "False":
            queries = [index.features([0]), index.features([0, 1])]
        for _ in range(40):
            for query in queries:
                index.search(query, 30)
            index.neighbors([0])
    """
    assert run_python(script, tmp_path / "index", has_text) == []

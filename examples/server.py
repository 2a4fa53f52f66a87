"""Serve hybrid search with FastAPI, while another process changes the index.

    pip install fastapi uvicorn
    python examples/server.py shop.fidx 8000
    curl 'http://127.0.0.1:8000/search?q=quiet+fridge&offset=10'

The index holds records, and the vectors of `embed_texts` as the feature "embedding".
"""

import asyncio
import logging
import sys
import zlib
from contextlib import asynccontextmanager
from copy import copy
from typing import Annotated

import numpy as np
import uvicorn
from fastapi import FastAPI, Query
from fastapi.responses import JSONResponse

from fusedindex import FusedIndex, InputError, StorageError

EMBEDDING_WIDTH = 64
MAX_PAGE_SIZE = 100
MAX_OFFSET = 1000
MAX_QUERY_LENGTH = 1000


def embed_texts(texts):
    """Count hashed trigrams. Replace this by a model, such as `SentenceTransformer.encode`."""
    vectors = np.zeros((len(texts), EMBEDDING_WIDTH), np.float32)
    for vector, text in zip(vectors, texts, strict=True):
        for start in range(len(text) - 2):
            vector[zlib.crc32(text[start : start + 3].lower().encode()) % EMBEDDING_WIDTH] += 1
    return vectors


def create_app(path, refresh_seconds=1.0):
    def load_latest(index):
        """Return a warm copy of `index` with the latest commit, or `index` if that has it."""
        latest = copy(index)
        if not latest.refresh():
            return index
        latest.warm_up()
        return latest

    async def refresh_forever(app):
        while True:
            await asyncio.sleep(refresh_seconds)
            try:
                app.state.index = await asyncio.to_thread(load_latest, app.state.index)
            except StorageError:
                logging.exception("cannot refresh %s, so serving its previous commit", path)

    @asynccontextmanager
    async def manage_index(app):
        app.state.index = FusedIndex.load(path, threads=1)
        app.state.index.warm_up()
        task = asyncio.create_task(refresh_forever(app))
        yield
        task.cancel()

    app = FastAPI(lifespan=manage_index)

    @app.exception_handler(InputError)
    def reject_input(request, error):
        return JSONResponse({"detail": str(error)}, status_code=400)

    @app.get("/search")
    def search_items(  # not `async`, so that FastAPI runs it in a thread
        q: Annotated[str, Query(max_length=MAX_QUERY_LENGTH)],
        k: Annotated[int, Query(le=MAX_PAGE_SIZE)] = 10,
        offset: Annotated[int, Query(le=MAX_OFFSET)] = 0,
    ):
        query = {"record": q, "embedding": embed_texts([q])}
        hits = app.state.index.search(query, k, offset=offset)
        return [{"id": hit.id, "score": hit.score, "metadata": hit.metadata} for hit in hits]

    return app


if __name__ == "__main__":
    uvicorn.run(create_app(sys.argv[1]), host="127.0.0.1", port=int(sys.argv[2]))

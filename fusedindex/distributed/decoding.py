"""Decoding photos on the workers. Only the thumbnails are sent to the client."""

from collections.abc import Iterator, Sequence
from itertools import batched, chain
from typing import Any

from distributed import Client

from fusedindex.distributed.cluster import gather_results, translate_errors
from fusedindex.images.dataset import DecodingResult, Images, decode_source
from fusedindex.images.discovery import ImageSource, Photo, find_photos
from fusedindex.types import Progress

_FILES_PER_TASK = 64


def images(client: Client, source: ImageSource, *, progress: Progress | None = None) -> Images:
    """Return `Images(source)`, decoded by the workers of `client`."""
    photos, skipped = find_photos(source)
    return Images.from_decoded(
        photos, decode_photos(client, photos, progress), skipped
    ).warn_skipped()


def decode_photos(
    client: Client, photos: Sequence[Photo], progress: Progress | None
) -> Iterator[DecodingResult]:
    """Decode `photos` on the workers of `client`, and return the results in order."""
    sources = (photo.source for photo in photos)
    # Lists, since Dask takes a tuple for a task or a key.
    chunks = [list(chunk) for chunk in batched(sources, _FILES_PER_TASK, strict=False)]
    with translate_errors(client):
        futures = client.map(_decode_chunk, chunks, pure=False)
    return chain.from_iterable(gather_results(client, futures, progress, "decoding"))


def _decode_chunk(sources: list[Any]) -> list[DecodingResult]:
    return list(map(decode_source, sources))

"""`--images` and `--plot`: reading photos, and drawing their groups and hits."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fusedindex import Collection, FusedIndex, Hits, Images, InputError, images
from fusedindex_cli.options import get_extractor_kind
from fusedindex_cli.output import ProgressCallback, format_count, print_message
from fusedindex_cli.summary import format_byte_count


def read_photos(
    paths: list[str],
    index: FusedIndex | None,
    upsert: bool,
    threads: int | None,
    client: Any,
    progress: ProgressCallback | None,
) -> tuple[Images, set[int | str]]:
    """Return the photos at `paths` and the ids that `index` holds unchanged; print the skipped."""
    decode = partial(images.decode_photos, threads=threads, progress=progress)
    if client is not None:
        from fusedindex import distributed

        decode = partial(distributed.decode_photos, client, progress=progress)
    photos, unchanged_ids = images.read_photos(paths, decode, index, upsert)
    for item_id, reason in photos.skipped.items():
        print_message(f"warning: skipped {item_id}: {reason}")
    if unchanged_ids:
        print_message(
            f"note: the index has {format_count(len(unchanged_ids), 'photo')} already, unchanged"
        )
    return photos, unchanged_ids


class ContactSheet:
    """Draws photos of `index` at `path`. A path that cannot be written is refused at once."""

    def __init__(self, path: Path, index: FusedIndex) -> None:
        if get_extractor_kind(index.info()["layout"]) != "images":
            raise InputError("--plot draws photos, and the index was not built with --images")
        images.validate_sheet_path(path)
        self._path = path
        self._index = index

    def draw_groups(self, groups: Sequence[Sequence[Any]], noun: str, has_keepers: bool) -> None:
        """Draw `groups` of ids, numbered as `noun`. With `has_keepers`, mark each one's first."""
        max_tiles = images.MAX_GROUP_TILES
        cards = []
        for number, group in enumerate(groups[: images.MAX_SHEET_GROUPS], 1):
            notes = [f"{noun} {number}", *[""] * (len(group) - 1)]
            if len(group) > max_tiles:
                notes[max_tiles - 1] = f"and {len(group) - max_tiles:,} more"
            first, *others = self._create_tiles(group[:max_tiles], notes)
            cards.append([first._replace(is_keeper=has_keepers), *others])
        self._write_sheet(cards, format_count(len(groups), noun), len(groups))

    def draw_hits(
        self, batches: Iterable[list[Hits]], queries: Collection | list[Any]
    ) -> Iterator[list[Hits]]:
        """Yield `batches` of the hits of `queries` unchanged, and then draw the first of them."""
        cards: list[list[images.Tile]] = []
        for batch in batches:
            for hits in batch:
                has_probabilities = hits.probabilities is not None
                template = "probability {:.2f}" if has_probabilities else "{} bits"
                values = hits.distances if hits.probabilities is None else hits.probabilities
                id_rows = np.atleast_2d(hits.ids)[: images.MAX_SHEET_GROUPS - len(cards)]
                for ids, row_values in zip(id_rows, np.atleast_2d(values), strict=False):
                    ids, row_values = np.ma.compressed(ids), np.ma.compressed(row_values)
                    notes = list(map(template.format, row_values))
                    tiles = self._create_tiles(ids[: images.MAX_GROUP_TILES - 1].tolist(), notes)
                    cards.append([self._create_query_tile(queries, len(cards)), *tiles])
            yield batch
        query_count = len(queries) if isinstance(queries, list) else queries.n_items
        title = f"The hits of {query_count:,} {'query' if query_count == 1 else 'queries'}"
        self._write_sheet(cards, title, query_count)

    def _create_query_tile(self, queries: Collection | list[Any], row: int) -> images.Tile:
        if isinstance(queries, list):
            return self._create_tiles([queries[row]], ["query"])[0]
        files = (queries.metadata or {}).get("file")
        name = row if queries.ids is None else queries.ids[row]
        return images.Tile(str(name), "query", None if files is None else files[row])

    def _create_tiles(self, ids: Sequence[Any], notes: Sequence[str]) -> list[images.Tile]:
        tiles = []
        stored_images = images.read_stored_images(self._index, ids)
        for item_id, note, image in zip(ids, notes, stored_images, strict=False):
            thumbnail = image.row if image.row.size else None
            size_text = _format_size(image)
            tiles.append(images.Tile(str(item_id), note, image.stamp.file, thumbnail, size_text))
        return tiles

    def _write_sheet(self, cards: list[list[images.Tile]], title: str, total_count: int) -> None:
        suffix = f": the first {len(cards)}" if len(cards) < total_count else ""
        images.draw_sheet(self._path, title + suffix, cards)
        print_message(f"Drew {self._path}{suffix}.")


def _format_size(image: images.StoredImage) -> str:
    """Return the dimensions and the file size of `image`, as far as they are known."""
    dimensions = image.read_dimensions()
    byte_count = image.stamp.file_bytes or int(image.profile["byte_count"])
    parts = ["{} x {}".format(*dimensions)] if dimensions else []
    return ", ".join(parts + [format_byte_count(byte_count)] * bool(byte_count))

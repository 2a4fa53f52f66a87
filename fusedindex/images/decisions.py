"""Reading the decisions that the review page of photos saves.

The file is JSON Lines of `{"keep": photo, "drop": [photo, ...]}`, where a photo is
`{"id": text, "hash": text}`.
"""

import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import xxhash

from fusedindex.errors import InputError
from fusedindex.images.library import ItemId, read_stored_images
from fusedindex.images.stored import StoredImage
from fusedindex.index import FusedIndex
from fusedindex.io.paths import translate_read_errors


class Decisions(NamedTuple):
    """`groups` each have a keeper, then its copies. `skipped` has the reason for any other copy."""

    groups: list[list[ItemId]]
    skipped: dict[ItemId, str]


def compute_photo_hash(image: StoredImage) -> str:
    """Return a hash that changes if the item of `image` is replaced by another file or content."""
    return xxhash.xxh3_64_hexdigest(ascii(tuple(image.stamp)).encode() + image.row.tobytes())


def read_decisions(path: Path, index: FusedIndex) -> Decisions:
    """Return the decisions at `path` that are about photos as `index` holds them now.

    A copy that is not in `index` is omitted, as it is once it has been moved.
    """
    id_by_text = {str(item_id): item_id for item_id in index.ids().tolist()}
    decisions = Decisions([], {})
    for photos in _parse_groups(path):
        hashes = {id_by_text[text]: hash for text, hash in photos if text in id_by_text}
        if not hashes:
            continue
        images = zip(hashes, read_stored_images(index, list(hashes)), strict=True)
        unchanged_ids = {id for id, image in images if compute_photo_hash(image) == hashes[id]}
        keeper_id = id_by_text.get(photos[0][0], photos[0][0])
        group = [keeper_id]
        for item_id in (id for id in hashes if id != keeper_id):
            if item_id not in unchanged_ids:
                decisions.skipped[item_id] = "it has changed since the review"
            elif keeper_id not in unchanged_ids:
                decisions.skipped[item_id] = (
                    f"its keeper {keeper_id!r} has changed or left the index since the review"
                )
            else:
                group.append(item_id)
        if len(group) > 1:
            decisions.groups.append(group)
    return decisions


def _parse_groups(path: Path) -> list[list[tuple[str, str]]]:
    """Return the id and the hash of each photo of each line at `path`, with the keeper first."""
    with translate_read_errors(path):
        lines = path.read_bytes().splitlines()
    groups = []
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            decision = json.loads(line)
            photos = [decision["keep"], *decision["drop"]]
            groups.append([(str(photo["id"]), str(photo["hash"])) for photo in photos])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path}, line {line_number}: expected a decision that a review page has saved"
            ) from error
    for text, count in Counter(text for group in groups for text, _ in group).items():
        if count > 1:
            raise InputError(f"{path} has {count} decisions about {text!r}, expected one")
    return groups

"""What the rest of this package knows of the images in an index."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from fusedindex.types import Array, Rows

THUMBNAIL_FEATURE = "thumbnail"
"""The uint8 feature from which all descriptors follow.

An index stores it exactly and never learns from it, so it can retrain without the files.
"""


class StoredItems(NamedTuple):
    """Read access to `item_count` images of an index, by their positions from 0.

    `read_thumbnails` returns rows of `THUMBNAIL_FEATURE`, with no columns if it is not stored.
    """

    item_count: int
    read_thumbnails: Callable[[Rows], Array]
    read_metadata: Callable[[Rows], Mapping[str, Array]]

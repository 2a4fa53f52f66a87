"""An indexed image together with its file, which may have changed since it was added."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fusedindex.errors import InputError, MissingExtraError
from fusedindex.images.discovery import Stamp, compute_file_digest, get_stamps, read_stamp
from fusedindex.images.profile import NO_DIGEST, read_profiles
from fusedindex.types import Array


@dataclass(frozen=True, eq=False)
class StoredImage:
    """`row` is the kept uint8 thumbnail, which is empty in an index that keeps no features."""

    row: Array
    stamp: Stamp

    @property
    def path(self) -> Path | None:
        return None if self.stamp.file is None else Path(self.stamp.file)

    @cached_property
    def profile(self) -> Any:
        return read_profiles(self.row[None])[0]

    @cached_property
    def is_unchanged(self) -> bool:
        """Whether the file has the stored size and time, or else the stored bytes."""
        if self.path is None:
            return False
        return self.has_stamp(self.path) or self.has_content(self.path)

    def has_stamp(self, path: Path) -> bool:
        """Return whether the file at `path` has the stored size and modification time."""
        stamp = read_stamp(path)
        return stamp.file_bytes is not None and stamp[1:] == self.stamp[1:]

    def has_content(self, path: Path) -> bool:
        """Return whether the file at `path` has the stored digest; without one, the stamp."""
        digest = bytes(self.profile["file_digest"])
        if digest == NO_DIGEST:
            return self.has_stamp(path)
        try:
            return path.is_file() and compute_file_digest(path) == digest
        except OSError:
            return False

    def read_dimensions(self) -> tuple[int, int] | None:
        """Return the width and height in pixels, from the file if the index lacks them."""
        profile = self.profile if self.profile["width"] else read_profiles(self.full_row[None])[0]
        return (int(profile["width"]), int(profile["height"])) if profile["width"] else None

    @cached_property
    def full_row(self) -> Array:
        """`row`, or the file's own where that adds a missing or partial profile."""
        if self.profile["decoded_scale"] < 1 and self.path is not None and self.is_unchanged:
            with suppress(InputError, MissingExtraError):
                from fusedindex.images.decoding import decode_row  # needs Pillow

                return decode_row(self.path, full_size=True)
        return self.row


def create_stored_images(rows: Array, metadata: Mapping[str, Any]) -> list[StoredImage]:
    """Return the images of some items, from their uint8 thumbnail `rows` and their `metadata`."""
    return list(map(StoredImage, rows, get_stamps(metadata, len(rows)), strict=True))

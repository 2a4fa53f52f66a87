"""Moving redundant copies out of a photo library, and out of its index."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from fusedindex.errors import InputError
from fusedindex.images.cleanup import RedundantCopy
from fusedindex.images.discovery import get_stamps, read_stamp
from fusedindex.images.library import ItemId, read_stored_images
from fusedindex.images.moving import is_destination_free, move_file
from fusedindex.images.sidecars import SidecarFinder
from fusedindex.index import FusedIndex


@dataclass
class RelocationReport:
    """`failures` has the reason for each copy that stayed where it was."""

    moved_ids: list[ItemId] = field(default_factory=list)
    sidecar_count: int = 0
    failures: dict[ItemId, InputError | OSError] = field(default_factory=dict)


class Relocation:
    """Moves files of `index` below `directory`, and removes their items. The caller saves it."""

    def __init__(self, index: FusedIndex, directory: Path) -> None:
        self._index = index
        self._directory = directory.resolve()
        self._sidecar_finder = SidecarFinder()
        ids = index.ids().tolist()
        stamps = get_stamps(index.metadata(), len(ids))
        self._files = {
            id: Path(stamp.file) for id, stamp in zip(ids, stamps, strict=True) if stamp.file
        }
        self._library_root = _find_common_directory(self._files.values())
        self._validate_directory()

    def finish_interrupted(self) -> list[ItemId]:
        """Remove the items whose files an interrupted run has moved already; return their ids."""
        gone_ids = [id for id, path in self._files.items() if not os.path.lexists(path)]
        arrived_ids = [id for id in gone_ids if self._get_destination(id).is_file()]
        moved_ids = [
            id
            for id in arrived_ids
            if read_stored_images(self._index, [id])[0].has_content(self._get_destination(id))
        ]
        self._index.remove(moved_ids)
        return moved_ids

    def move_copies(self, copies: Iterable[RedundantCopy]) -> RelocationReport:
        """Move `copies` with their sidecars. One that cannot be moved stops no other."""
        report = RelocationReport()
        for copy in copies:
            try:
                report.sidecar_count += self._move_copy(copy)
                report.moved_ids.append(copy.id)
            except (InputError, OSError) as error:
                report.failures[copy.id] = error
        self._index.remove(report.moved_ids)
        return report

    def _validate_directory(self) -> None:
        """Users empty that directory, so it must hold no photo that could be a keeper."""
        if not self._directory.exists():
            return
        if not self._directory.is_dir():
            raise InputError(
                f"cannot move copies to {str(self._directory)!r}: it is not a directory"
            )
        files_by_parent = {path.parent: path for path in self._files.values() if path.exists()}
        for path in files_by_parent.values():
            if any(map(self._directory.samefile, path.parents)):
                raise InputError(
                    f"cannot move copies to {str(self._directory)!r}: it holds the indexed photo "
                    f"{str(path)!r}. Choose a directory without any."
                )

    def _get_destination(self, item_id: ItemId) -> Path:
        """Return the new path: by the id if that ends the old path, else by the library's root."""
        path = self._files[item_id]
        id_parts = PurePosixPath(str(item_id)).parts
        if 0 < len(id_parts) < len(path.parts) and path.parts[-len(id_parts) :] == id_parts:
            return self._directory.joinpath(*id_parts)
        return self._directory / path.relative_to(self._library_root or path.anchor)

    def _move_copy(self, copy: RedundantCopy) -> int:
        """Move the file of `copy`, and return the number of sidecars that went with it."""
        if copy.stamp.file is None or copy.keeper_stamp.file is None:
            raise InputError("the index does not know its file")
        for stamp in (copy.stamp, copy.keeper_stamp):
            if read_stamp(Path(str(stamp.file))) != stamp:
                raise InputError(f"{stamp.file!r} has changed since it was checked")
        source, destination = self._files[copy.id], self._get_destination(copy.id)
        sidecars = self._sidecar_finder.find_sidecars(source)
        # The photo goes last: while it remains, another run finds the rest of its sidecars.
        moves = [(path, destination.with_name(path.name)) for path in (*sidecars, source)]
        for old_path, new_path in moves:
            if not is_destination_free(old_path, new_path):
                raise InputError(f"{str(new_path)!r} exists")
        for old_path, new_path in moves:
            move_file(old_path, new_path)
        return len(sidecars)


def _find_common_directory(files: Iterable[Path]) -> Path | None:
    """Return the deepest directory that holds all `files`, or None across several drives."""
    try:
        return Path(os.path.commonpath({path.parent for path in files}))
    except ValueError:
        return None

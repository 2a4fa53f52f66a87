"""Deciding which copies of photos can be removed without losing anything."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fusedindex import parallel
from fusedindex.errors import InputError
from fusedindex.images.decoding import decode_row
from fusedindex.images.discovery import Stamp, read_stamp
from fusedindex.images.library import ItemId, read_stored_images
from fusedindex.images.profile import NO_DIGEST
from fusedindex.images.ranking import find_missing_content
from fusedindex.images.stored import StoredImage
from fusedindex.images.verification import verify_pairs
from fusedindex.index import FusedIndex
from fusedindex.parallel import limit_blas_threads
from fusedindex.types import Array

# The scorer may add this much to the log-odds of a pair that a group was formed by.
_MIN_VERIFICATION_LOG_ODDS = -1.0


@dataclass(frozen=True)
class RedundantCopy:
    """An item whose keeper holds all that it holds, with the two files as they were checked."""

    id: ItemId
    stamp: Stamp
    keeper_stamp: Stamp


@dataclass
class CleanupPlan:
    """`retained` has the reason for each copy that is neither a keeper nor `redundant`.

    The files of `reference_ids` and of `reference_keeper_ids` are in a reference directory.
    """

    redundant: list[RedundantCopy] = field(default_factory=list)
    retained: dict[ItemId, str] = field(default_factory=dict)
    reference_ids: list[ItemId] = field(default_factory=list)
    reference_keeper_ids: list[ItemId] = field(default_factory=list)


def plan_cleanup(
    index: FusedIndex,
    groups: Sequence[Sequence[ItemId]],
    reference_directories: Iterable[Path] = (),
    *,
    is_reviewed: bool = False,
) -> CleanupPlan:
    """Check the files of `groups`, from `index.duplicates()`, and return which can be removed.

    The files below `reference_directories` never can. If `is_reviewed`, a person has chosen each
    keeper, so the files are checked but their pictures are not compared.
    """
    reference_files = _identify_files(reference_directories)

    def plan_group(ids: Sequence[ItemId]) -> CleanupPlan:
        return _plan_group(ids, read_stored_images(index, ids), reference_files, is_reviewed)

    plan = CleanupPlan()
    with limit_blas_threads():
        for group_plan in parallel.run_jobs(plan_group, groups, index.working_copy.threads):
            plan.redundant += group_plan.redundant
            plan.retained |= group_plan.retained
            plan.reference_ids += group_plan.reference_ids
            plan.reference_keeper_ids += group_plan.reference_keeper_ids
    _retain_shared_files(plan)
    return plan


def _identify_files(directories: Iterable[Path]) -> set[tuple[int, int]]:
    """Return the identities of the files below `directories`, and of those that they link to."""

    def raise_error(error: OSError) -> None:
        raise InputError(
            f"cannot list the reference directory {error.filename!r}: {error.strerror}"
        )

    identities = set()
    for directory in directories:
        for parent, directory_names, file_names in os.walk(
            directory, onerror=raise_error, followlinks=True
        ):
            identity = _identify_file(Path(parent))
            if identity in identities:  # links to directories may form a cycle
                directory_names.clear()
            identities |= {identity, *(_identify_file(Path(parent, name)) for name in file_names)}
    return {identity for identity in identities if identity is not None}


def _identify_file(path: Path | None) -> tuple[int, int] | None:
    """Return the device and inode of `path`, which no other spelling of it changes."""
    try:
        status = path.stat() if path else None
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status else None


def _plan_group(
    ids: Sequence[ItemId],
    images: Sequence[StoredImage],
    reference_files: set[tuple[int, int]],
    is_reviewed: bool,
) -> CleanupPlan:
    plan = CleanupPlan()
    keeper = _CheckedFile(ids[0], images[0])
    if _identify_file(images[0].path) in reference_files:
        plan.reference_keeper_ids.append(keeper.id)
    for item_id, image in zip(ids[1:], images[1:], strict=True):
        if _identify_file(image.path) in reference_files:
            plan.reference_ids.append(item_id)
            continue
        copy = _CheckedFile(item_id, image)
        if reason := _find_retention_reason(keeper, copy, is_reviewed):
            plan.retained[item_id] = reason
        else:
            plan.redundant.append(RedundantCopy(item_id, copy.stamp, keeper.stamp))
    return plan


class _CheckedFile:
    """An item's file as it is now. `problem` says how that differs from the index, if it does."""

    def __init__(self, item_id: ItemId, image: StoredImage) -> None:
        self.id = item_id
        self.stamp = read_stamp(image.path) if image.path else Stamp()
        self.problem = _check_file(item_id, image)
        self.image = image
        if not self.problem and image.path and not image.profile["width"]:
            try:
                self.image = StoredImage(decode_row(image.path), image.stamp)
            except InputError as error:
                self.problem = f"cannot be read: {error}"

    @property
    def digest(self) -> bytes:
        return bytes(self.image.profile["file_digest"])

    @property
    def pixel_count(self) -> int:
        return int(self.image.profile["width"]) * int(self.image.profile["height"])


def _check_file(item_id: ItemId, image: StoredImage) -> str | None:
    """Return why the file of `image` cannot be relied on, or None."""
    if image.path is None:
        # An integer id names an item only, whereas a text id may be taken for a path.
        is_in_memory = isinstance(item_id, int) and image.row.size > 0
        return None if is_in_memory else "has no `file` in its metadata, so it cannot be checked"
    if not os.path.lexists(image.path):
        return "is gone"
    if image.path.is_symlink() or not image.has_content(image.path):
        return "has changed since it was added"
    return None


def _find_retention_reason(
    keeper: _CheckedFile, copy: _CheckedFile, is_reviewed: bool
) -> str | None:
    """Return why `copy` must stay beside `keeper`, or None if nothing would be lost with it."""
    if copy.problem:
        return f"it {copy.problem}"
    if keeper.problem:
        return f"its keeper {keeper.id!r} {keeper.problem}"
    if copy.image.profile["is_link"]:
        return "it is a symbolic link"
    if _is_same_entry(keeper.image.path, copy.image.path):
        return f"it is the same file as its keeper {keeper.id!r}"
    if is_reviewed or copy.digest == keeper.digest != NO_DIGEST or not copy.pixel_count:
        return None
    rows: Array = np.array([keeper.image.row, copy.image.row])
    if verify_pairs(rows, rows[::-1]).max() < _MIN_VERIFICATION_LOG_ODDS:
        return f"it does not show the same picture as {keeper.id!r}"
    if copy.pixel_count > keeper.pixel_count:
        rows[1] = copy.image.full_row
    content = find_missing_content(rows[0], rows[1])
    return content and f"it has {content}, unlike its keeper {keeper.id!r}"


def _is_same_entry(first: Path | None, second: Path | None) -> bool:
    """Return whether removing one path would remove the other. Hard links are separate entries."""
    if first is None or second is None or not first.samefile(second):
        return False
    return first.parent.samefile(second.parent) and first.name.casefold() == second.name.casefold()


def _retain_shared_files(plan: CleanupPlan) -> None:
    """Retain the copies whose file is, under another id, the keeper of some group."""
    keeper_files = {copy.keeper_stamp.file for copy in plan.redundant} - {None}
    for copy in plan.redundant:
        if copy.stamp.file in keeper_files:
            plan.retained[copy.id] = "it is also the keeper of another group"
    plan.redundant = [copy for copy in plan.redundant if copy.id not in plan.retained]

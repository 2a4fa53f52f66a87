"""Finding the files that describe a photo, such as its edits, ratings and captions."""

from collections import defaultdict
from itertools import takewhile
from pathlib import Path

# After a photo's whole name (`a.jpg.xmp`) or its stem (`a.xmp`).
_SIDECAR_SUFFIXES = frozenset(
    {".aae", ".dop", ".json", ".on1", ".pp3", ".supplemental-metadata.json", ".thm", ".txt", ".xmp"}
)
_APPLE_DOUBLE_PREFIX = "._"  # macOS keeps extended attributes in such files on other file systems


class SidecarFinder:
    """Lists each directory once, however many of its photos are looked up."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[Path]]] = {}

    def find_sidecars(self, photo: Path) -> list[Path]:
        """Return the sidecars of `photo`, but none that another file with its stem still needs."""
        name, stem = photo.name.casefold(), photo.stem.casefold()
        sidecars: dict[str, list[Path]] = {name: [], stem: []}
        is_stem_shared = False
        for path in self._list_directory(photo.parent).get(_get_listing_key(photo), []):
            if path == photo or not path.is_file():
                continue
            owner = _get_owner_name(path)
            if owner is None:
                is_stem_shared |= path.stem.casefold() == stem
            elif owner in sidecars:
                sidecars[owner].append(path)
        if is_stem_shared:
            del sidecars[stem]
        return [path for paths in sidecars.values() for path in paths]

    def _list_directory(self, directory: Path) -> dict[str, list[Path]]:
        if directory not in self._listings:
            listing = defaultdict(list)
            for path in sorted(directory.iterdir()):
                listing[_get_listing_key(path)].append(path)
            self._listings[directory] = listing
        return self._listings[directory]


def _get_owner_name(path: Path) -> str | None:
    """Return the case-folded name or stem that the sidecar `path` is for; None if it is none."""
    name = path.name.casefold()
    if name.startswith(_APPLE_DOUBLE_PREFIX):
        return name.removeprefix(_APPLE_DOUBLE_PREFIX)
    owners = [name.removesuffix(suffix) for suffix in _SIDECAR_SUFFIXES if name.endswith(suffix)]
    return min(owners, key=len, default=None)


def _get_listing_key(path: Path) -> str:
    """Return the stem of `path`, less any further suffixes that are not numbers."""
    first, *others = path.name.removeprefix(_APPLE_DOUBLE_PREFIX).casefold().split(".")
    return ".".join([first, *takewhile(lambda part: part[:1].isdigit(), others)])

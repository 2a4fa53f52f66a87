"""Drawing groups of photos side by side, since people judge photos by looking."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fusedindex import parallel
from fusedindex.errors import InputError, StorageError
from fusedindex.evaluation.plots import format_label, open_figure, validate_plot_path
from fusedindex.images.decoding import Image, decode_preview  # which says if Pillow is missing
from fusedindex.images.rendering import render_image
from fusedindex.types import Array
from fusedindex.validation import check_threads

MAX_SHEET_GROUPS = 60
MAX_GROUP_TILES = 11

_MIN_COLUMN_COUNT = 8  # tiles in a line, unless a group has more
_MAX_NAME_LENGTH = 26
_DOTS_PER_INCH = 100
_CARD_COLOUR = (232, 232, 232)
_KEEPER_COLOUR = (0, 128, 64)

# Pixels.
_TILE_WIDTH = 176
_TILE_HEIGHT = 132
_CAPTION_HEIGHT = 48
_TITLE_HEIGHT = 40
_MARGIN = 8
_KEEPER_OUTLINE = 4
_COLUMN_WIDTH = _TILE_WIDTH + 2 * _MARGIN
_LINE_HEIGHT = _TILE_HEIGHT + _CAPTION_HEIGHT + 3 * _MARGIN


class Tile(NamedTuple):
    """One photo and its caption. `thumbnail` is shown where `file` cannot be read."""

    name: str
    note: str
    file: str | None
    thumbnail: Array | None = None
    size_text: str = ""
    is_keeper: bool = False


class _Caption(NamedTuple):
    x: int
    y: int
    text: str


def validate_sheet_path(path: Path) -> None:
    """Raise unless a sheet can be written at `path` without replacing a photo."""
    validate_plot_path(path)
    if path.suffix.lower() in (".svg", ".pdf") or not path.is_file() or not path.stat().st_size:
        return
    with suppress(OSError, Image.DecompressionBombError), Image.open(path, "r", ["PNG"]) as old:
        if str(old.info.get("Software")).startswith("Matplotlib"):
            return
    raise StorageError(f"{str(path)!r} exists and may be a photo: give the sheet another name")


def draw_sheet(
    path: Path, title: str, groups: Sequence[Sequence[Tile]], threads: int | None = None
) -> None:
    """Write `groups` to `path`, each on a grey card. The cards wrap into lines."""
    validate_sheet_path(path)
    column_count = max([_MIN_COLUMN_COUNT, *map(len, groups)])
    corners = _compute_card_corners(groups, column_count)
    height = corners[-1][1] + _LINE_HEIGHT if corners else _TITLE_HEIGHT
    sheet = Image.new("RGB", (column_count * _COLUMN_WIDTH + _MARGIN, height), "white")
    captions = []
    for group, (left, top) in zip(groups, corners, strict=True):
        captions += _paste_card(sheet, group, (left, top), check_threads(threads))

    inches = sheet.width / _DOTS_PER_INCH, sheet.height / _DOTS_PER_INCH
    with warnings.catch_warnings(), open_figure(path, inches) as drawing:
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        drawing.set(dpi=_DOTS_PER_INCH, layout_engine="none")
        axes = drawing.add_axes((0, 0, 1, 1))
        axes.set_axis_off()
        axes.imshow(np.asarray(sheet), interpolation="none")
        axes.text(_MARGIN, _TITLE_HEIGHT / 2, title, va="center", size=11)
        for caption in captions:
            axes.text(caption.x, caption.y, caption.text, ha="center", va="top", size=7.5)


def _compute_card_corners(
    groups: Sequence[Sequence[Tile]], column_count: int
) -> list[tuple[int, int]]:
    """Return the left and top pixel of each group's card."""
    corners = []
    line = column = 0
    for group in groups:
        if column + len(group) > column_count:
            line, column = line + 1, 0
        corners.append((_MARGIN + column * _COLUMN_WIDTH, _TITLE_HEIGHT + line * _LINE_HEIGHT))
        column += len(group)
    return corners


def _paste_card(
    sheet: Image.Image, tiles: Sequence[Tile], corner: tuple[int, int], threads: int
) -> list[_Caption]:
    """Paste the card of `tiles` on `sheet` at `corner`, and return their captions."""
    left, top = corner
    width = len(tiles) * _COLUMN_WIDTH - 2 * _MARGIN
    sheet.paste(_CARD_COLOUR, (left, top, left + width, top + _LINE_HEIGHT - 2 * _MARGIN))
    previews = parallel.run_jobs(_render_tile, tiles, threads)
    captions = []
    for index, (tile, preview) in enumerate(zip(tiles, previews, strict=True)):
        centre = left + (2 * index + 1) * width // (2 * len(tiles))
        preview_top = top + _MARGIN + (_TILE_HEIGHT - preview.height) // 2
        sheet.paste(preview, (centre - preview.width // 2, preview_top))
        note = f"{tile.note}: keep" if tile.is_keeper else tile.note
        text = "\n".join(
            filter(None, [format_label(tile.name, _MAX_NAME_LENGTH), tile.size_text, note])
        )
        captions.append(_Caption(centre, top + _MARGIN + _TILE_HEIGHT + _KEEPER_OUTLINE + 2, text))
    return captions


def _render_tile(tile: Tile) -> Image.Image:
    image = Image.new("RGB", (_TILE_HEIGHT, _TILE_HEIGHT), "grey")
    if tile.thumbnail is not None:
        image = render_image(tile.thumbnail, _TILE_HEIGHT)
    if tile.file is not None:
        with suppress(InputError):
            image = decode_preview(Path(tile.file), _TILE_WIDTH)
    scale = min(_TILE_WIDTH / image.width, _TILE_HEIGHT / image.height)
    preview = image.resize(
        (max(round(image.width * scale), 1), max(round(image.height * scale), 1))
    )
    if not tile.is_keeper:
        return preview
    size = preview.width + 2 * _KEEPER_OUTLINE, preview.height + 2 * _KEEPER_OUTLINE
    outlined = Image.new("RGB", size, _KEEPER_COLOUR)
    outlined.paste(preview, (_KEEPER_OUTLINE, _KEEPER_OUTLINE))
    return outlined

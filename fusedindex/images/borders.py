"""Locating a picture inside what surrounds it: plain borders, or the rest of a screenshot."""

from typing import NamedTuple

import numpy as np

from fusedindex.types import Array, Bits

_BORDER_NOISE = 10  # grey levels
_MAX_BORDER_ROUNDS = 4
_BORDER_END_SHARE = 0.35  # of a line that differs from the border, where the border ends
_PICTURE_START_SHARE = 0.7  # of a line that differs from the border, just after its end
_RINGING_LINE_COUNT = 8  # JPEG's ringing reaches this far into a border

_BACKGROUND_NOISE = 2  # grey levels
_MIN_BACKGROUND_SHARE = 0.15  # of a screenshot
_MIN_BACKGROUND_TONE_SHARE = 0.07  # toolbars have a tone of their own
_MIN_EMBEDDED_SHARE = 0.08  # of a screenshot's area
_MIN_EMBEDDED_SIDE = 32  # pixels
_MAX_SURROUNDING_INK_SHARE = 0.2
_MIN_EDGE_CONTRAST = 0.6  # the rise in a line's share of foreground, across a photo's edge
_EDGE_WIDTH = 2  # pixels that resampling blends


class Box(NamedTuple):
    """Pixel bounds in Pillow's order; `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def area(self) -> int:
        return (self.right - self.left) * (self.bottom - self.top)


def find_content_box(luminance: Array) -> Box:
    """Return the part of the uint8 `luminance` image inside its plain frames and bars."""
    box = Box(0, 0, luminance.shape[1], luminance.shape[0])
    for _ in range(_MAX_BORDER_ROUNDS):  # a frame's sides may hide its top, or another frame
        content = luminance[box.top : box.bottom, box.left : box.right]
        top, bottom = _find_span_between_bars(content)
        left, right = _find_span_between_bars(content[top:bottom].T)
        box = Box(box.left + left, box.top + top, box.left + right, box.top + bottom)
        if box.area == content.size:
            break
    return box


def _find_span_between_bars(lines: Array) -> tuple[int, int]:
    """Return the start and stop of `lines` without the plain bar at either end."""
    start = _count_bar_lines(lines)
    stop = len(lines) - _count_bar_lines(lines[::-1])
    return (start, stop) if stop - start >= len(lines) / 4 else (0, len(lines))


def _count_bar_lines(lines: Array) -> int:
    """Return how many leading `lines` have one tone, if the picture then begins abruptly.

    A clear sky is plain too, and so is the paper around an object, but these end gradually.
    """
    if np.ptp(lines[0]) > 2 * _BORDER_NOISE:
        return 0
    first_half = lines[: len(lines) // 2 + 1].astype(np.int16)
    differing_shares = (np.abs(first_half - int(first_half[0].mean())) > _BORDER_NOISE).mean(axis=1)
    end = int((differing_shares > _BORDER_END_SHARE).argmax())
    is_plain = (
        end > 0
        and differing_shares[:end].mean() < 0.05
        and differing_shares[: max(end - _RINGING_LINE_COUNT, 1)].max() < 0.02
    )
    is_abrupt = differing_shares[end : end + 3].max() > _PICTURE_START_SHARE
    return end if is_plain and is_abrupt else 0


def find_embedded_box(luminance: Array) -> Box | None:
    """Return the one filled rectangle on a plain background with a little text, or None.

    That is how a screenshot shows a photo. `luminance` is a uint8 image.
    """
    tone_counts = np.bincount(luminance[::2, ::2].ravel())
    tone_shares = tone_counts / tone_counts.sum()
    background_tones = np.flatnonzero(tone_shares >= _MIN_BACKGROUND_TONE_SHARE)
    if tone_shares[background_tones].sum() < _MIN_BACKGROUND_SHARE:
        return None
    tone_distances = np.abs(np.arange(256) - background_tones[:, None]).min(axis=0)
    is_foreground = (tone_distances > _BACKGROUND_NOISE)[luminance]
    top, bottom = _find_longest_filled_span(is_foreground)
    left, right = _find_longest_filled_span(is_foreground[top:bottom].T)
    box = Box(left, top, right, bottom)
    surrounding_area = luminance.size - box.area
    if (
        min(right - left, bottom - top) < _MIN_EMBEDDED_SIDE
        or box.area < _MIN_EMBEDDED_SHARE * luminance.size
        or surrounding_area < _MIN_BACKGROUND_SHARE * luminance.size
    ):
        return None
    ink_count = is_foreground.sum() - is_foreground[top:bottom, left:right].sum()
    if ink_count > _MAX_SURROUNDING_INK_SHARE * surrounding_area:
        return None
    edge_counts = (
        _count_straight_edges(is_foreground[:, left:right], top, bottom),
        _count_straight_edges(is_foreground[top:bottom].T, left, right),
    )
    # A horizon under a blank sky is one edge. Where a photo's sky is blank, its sides are two.
    return box if sum(edge_counts) >= 2 else None


def _find_longest_filled_span(is_foreground: Bits) -> tuple[int, int]:
    """Return the longest run of lines with at least half the foreground of the typical full one."""
    shares = is_foreground.mean(axis=1)
    is_filled = shares >= np.quantile(shares, 1 - _MIN_EMBEDDED_SHARE * 2) / 2
    starts, stops = np.flatnonzero(np.diff(is_filled, prepend=False, append=False)).reshape(-1, 2).T
    longest = (stops - starts).argmax()
    return int(starts[longest]), int(stops[longest])


def _count_straight_edges(is_foreground: Bits, start: int, stop: int) -> int:
    """Return at how many of the two ends of `start:stop` the foreground gives way abruptly."""
    shares = is_foreground.mean(axis=1)
    edges = ((start - _EDGE_WIDTH, start + _EDGE_WIDTH), (stop + _EDGE_WIDTH, stop - _EDGE_WIDTH))
    return sum(
        0 <= outside < len(shares) and shares[inside] - shares[outside] > _MIN_EDGE_CONTRAST
        for outside, inside in edges
    )

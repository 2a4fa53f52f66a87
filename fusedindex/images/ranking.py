"""Deciding which of two copies of a picture is nearer to the original.

Every edit and every save loses something or leaves a trace. Each defect below measures one of
those in an image, relative to the other image of its pair, mostly from 0 to 1. The weighted
difference of the two images' defects is the log-odds that the first is the better copy.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fusedindex.images import thumbnails
from fusedindex.images.alignment import align_images, warp_images
from fusedindex.images.profile import (
    NO_DIGEST,
    PROFILE_DTYPE,
    get_periodicities,
    get_strongest_periodicities,
    measure_band_energies,
    read_profiles,
)
from fusedindex.images.thumbnails import LUMINANCE_SIDE, resample_planes
from fusedindex.types import Array, Bits, Floats

# Rounded from a logistic regression on originals and their edited copies, but for the last four.
DEFECT_WEIGHTS = {
    "cropped": 5.0,
    "framed": 3.0,
    "bordered": 8.0,
    "painted_over": 3.0,
    "drawn_on": 1.0,
    "desaturated": 5.0,
    "clipped": 3.0,
    "flattened": 1.0,
    "shrunk": 3.5,
    "attenuated": 1.7,
    "blurred": 3.0,
    "sharpened": 2.0,
    "resampled": 4.5,
    "smaller": 0.6,
    "compressed": 1.7,
    "compressed_and_resized": 1.6,
    "lossy": 0.5,
    "converted_for_web": 2.5,
    "saved_again": 2.5,
    "inflated": 2.5,
    "lacks_camera_exif": 1.5,
    "lacks_frames": 2.0,
    "lacks_transparency": 3.0,
    "lacks_bit_depth": 3.0,
}
_ADDITIONS = ("bordered", "framed", "painted_over", "drawn_on")

# Cycles per pixel of the smaller image of a pair.
_LOW_BAND = (0.02, 0.08)
_MIDDLE_BAND = (0.125, 0.25)
_HIGH_BAND = (0.25, 0.5)
_FINEST_BAND = (0.38, 0.5)
_MIN_SCALE_DIFFERENCE = 0.1  # a logarithm; alignment measures no smaller one reliably
_MAX_UNCOVERED_SHARE = 0.01  # of a thumbnail, between copies with the same framing
_INTERPOLATED_FALLOFF = -2.2  # log energy per octave, beyond the source of an enlarged image
_NATURAL_FALLOFF = -1.0
_ROUNDING_NOISE = 0.3  # squared grey levels
_NOISE_PER_SQUARED_STEP = 0.015
_SHARPENED_SLOPES = (-1.5, -0.6)  # log energy of the middle and high bands over the low one
_VISIBLE_ENERGY = 2.0  # squared grey levels
_INVISIBLE_QUANTIZATION_STEP = 4.2  # that of JPEG quality 85
_FLAT_RANGE = 2.5  # grey levels
_EXPOSURE_FIT_ROUNDS = 3
_COMMON_LOG_ENLARGEMENT = 0.7  # beyond it, a thumbnail is likelier than an enlargement
_NOTABLE_AREA = 0.1  # of a picture
_NOTABLE_LOG_SCALE = 0.3

type Defects = dict[str, Array]


@dataclass(frozen=True)
class AlignedCopies:
    """One image of each of n pairs, with the other image's thumbnail laid over its own."""

    profiles: Array
    luminance: Floats  # (n, LUMINANCE_SIDE, LUMINANCE_SIDE)
    other_luminance: Floats
    is_covered: Bits  # where `other_luminance` has a value
    chroma_spread: Floats  # (n,)
    log_scale: Floats  # (n,) the logarithm of its pixels per pixel of the other image

    @property
    def uncovered_share(self) -> Floats:
        return np.asarray(1 - self.is_covered.mean(axis=(1, 2)))


def compare_quality(first_rows: Array, second_rows: Array) -> Floats:
    """Return, for `(n, width)` thumbnail rows of copies, the log-odds that the first is better."""
    differences = measure_defect_differences(first_rows, second_rows)
    return np.sum([DEFECT_WEIGHTS[name] * values for name, values in differences.items()], axis=0)


def measure_defect_differences(first_rows: Array, second_rows: Array) -> dict[str, Floats]:
    """Return each defect of `second_rows` less the same defect of `first_rows`."""
    first, second = _align_copies(first_rows, second_rows)
    first_defects, second_defects = _measure_defects(first, second)
    return {name: second_defects[name] - first_defects[name] for name in DEFECT_WEIGHTS}


def find_missing_content(keeper_row: Array, copy_row: Array) -> str | None:
    """Return what the image of `copy_row` holds and that of `keeper_row` lacks, or None."""
    keeper, copy = _align_copies(keeper_row[None], copy_row[None])
    defects, _ = _measure_defects(keeper, copy)
    frames_digest = copy.profiles["frames_digest"]
    has_same_frames = frames_digest == keeper.profiles["frames_digest"]
    has_same_frames &= frames_digest != np.void(NO_DIGEST)
    extra_detail = _measure_extra_detail(copy) * (1 - _measure_resampling(copy))
    contents = {
        "other frames or pages": (copy.profiles["frame_count"] > 1) & ~has_same_frames,
        "more of the scene": (defects["cropped"] > 0.75) & (copy.uncovered_share > _NOTABLE_AREA),
        "finer detail": (copy.log_scale > _NOTABLE_LOG_SCALE) & (extra_detail > 0.75),
        "colour": defects["desaturated"] == 1,
        "transparency": copy.profiles["has_transparency"] > keeper.profiles["has_transparency"],
        "more than 8 bits a pixel": copy.profiles["has_high_bit_depth"]
        > keeper.profiles["has_high_bit_depth"],
    }
    return next((name for name, is_missing in contents.items() if is_missing[0]), None)


def _align_copies(first_rows: Array, second_rows: Array) -> tuple[AlignedCopies, AlignedCopies]:
    """Return both sides of the pairs. A pair that cannot be aligned is compared as it lies."""
    first_luminance, second_luminance = (
        thumbnails.get_luminance(first_rows),
        thumbnails.get_luminance(second_rows),
    )
    first_profiles, second_profiles = read_profiles(first_rows), read_profiles(second_rows)
    pair_indices, is_swapped, fitted_maps = align_images(first_luminance, second_luminance)
    maps = np.tile(np.eye(3, dtype=np.float32), (len(first_rows), 1, 1, 1))
    maps[pair_indices] = fitted_maps
    maps[pair_indices[is_swapped]] = np.linalg.inv(fitted_maps[is_swapped])
    second_over_first = warp_images(second_luminance, maps)
    first_over_second = warp_images(first_luminance, np.linalg.inv(maps))

    # Equal placeholders cancel, which leaves the thumbnails to decide.
    lacks_profile = (first_profiles["width"] == 0) | (second_profiles["width"] == 0)
    first_profiles[lacks_profile] = second_profiles[lacks_profile] = np.ones((), PROFILE_DTYPE)
    log_scale = np.log(_count_pixels(first_profiles) / _count_pixels(second_profiles)) / 2
    content_ratio = first_profiles["content_share"] / second_profiles["content_share"]
    reframing = np.log(content_ratio / np.abs(np.linalg.det(maps[:, 0, :2, :2]))) / 2
    covered_share = np.minimum(second_over_first[1].mean((1, 2)), first_over_second[1].mean((1, 2)))
    is_reframed = (covered_share < 1 - _MAX_UNCOVERED_SHARE) | (np.abs(reframing) > 0.025)
    log_scale = np.where(is_reframed, log_scale + reframing, log_scale)
    log_scale[is_reframed & (np.abs(log_scale) < _MIN_SCALE_DIFFERENCE)] = 0

    first_spread, second_spread = (
        thumbnails.get_chroma(rows).std(axis=(1, 2, 3)) for rows in (first_rows, second_rows)
    )
    return (
        AlignedCopies(first_profiles, first_luminance, *second_over_first, first_spread, log_scale),
        AlignedCopies(
            second_profiles, second_luminance, *first_over_second, second_spread, -log_scale
        ),
    )


def _count_pixels(profiles: Array) -> Floats:
    return np.asarray(profiles["width"].astype(np.float64) * profiles["height"])


def _measure_defects(first: AlignedCopies, second: AlignedCopies) -> tuple[Defects, Defects]:
    """Return the defects of `first`, and those of `second`."""
    first_edits = _measure_framing_defects(first, second) | _measure_retouching_defects(
        first, second
    )
    second_edits = _measure_framing_defects(second, first) | _measure_retouching_defects(
        second, first
    )
    # The edges of a frame or a caption would pass for detail that the other image has lost.
    additions = [edits[name] for edits in (first_edits, second_edits) for name in _ADDITIONS]
    reliability = 1 - _apply_ramp(np.max(additions, axis=0), 0.3, 1)

    def add_other_defects(edits: Defects, image: AlignedCopies, other: AlignedCopies) -> Defects:
        details = _measure_detail_defects(image, other)
        details = {name: reliability * values for name, values in details.items()}
        return edits | details | _measure_encoding_defects(image, other)

    return add_other_defects(first_edits, first, second), add_other_defects(
        second_edits, second, first
    )


def _measure_framing_defects(image: AlignedCopies, other: AlignedCopies) -> Defects:
    """What only one image shows is either more of the scene, or something put around it."""
    # A border that was trimmed from one thumbnail alone is in both images.
    log_border_ratio = np.log(other.profiles["content_share"] / image.profiles["content_share"])
    log_extra, other_log_extra = (
        -np.log1p(-each.uncovered_share * 0.99) for each in (image, other)
    )
    has_extra = np.tanh(np.maximum(log_extra - 1.3 * np.maximum(-log_border_ratio, 0), 0) / 0.04)
    other_has_extra = np.tanh(
        np.maximum(other_log_extra - 1.3 * np.maximum(log_border_ratio, 0), 0) / 0.04
    )
    is_artificial = _measure_artificial_margin(image)
    has_border = _apply_ramp(log_border_ratio - other_log_extra, 0.04, 0.12)
    has_more_scene = has_extra * (1 - is_artificial)
    return {
        "cropped": other_has_extra * (1 - _measure_artificial_margin(other)),
        "framed": has_extra * is_artificial,
        "bordered": np.maximum(has_border * (1 - has_more_scene), image.profiles["is_embedded"]),
    }


def _measure_artificial_margin(image: AlignedCopies) -> Floats:
    """Return how surely the uncovered part of `image` is a frame: abrupt, smooth or plain."""
    luminance, is_covered = image.luminance, image.is_covered
    seam = _find_boundary(is_covered, 0.6)
    beside_seam = _find_boundary(is_covered, 2.5) & ~seam
    slopes = _measure_slopes(luminance)
    abruptness = np.log(
        (_compute_masked_mean(slopes, seam) + 1) / (_compute_masked_mean(slopes, beside_seam) + 1)
    )

    texture = np.abs(luminance - resample_planes(luminance, LUMINANCE_SIDE, 0.7))
    margin = ~_dilate_mask(is_covered, 1.0)
    inner_texture = _compute_masked_mean(texture, beside_seam & is_covered)
    smoothness = np.log((inner_texture + 0.3) / (_compute_masked_mean(texture, margin) + 0.3))
    smoothness *= margin.sum(axis=(1, 2)) > LUMINANCE_SIDE / 4

    plain_share = _compute_masked_mean(np.abs(luminance - luminance[:, :1, :1]) < 6, ~is_covered)
    # A clear sky is smooth and plain too, so only an abrupt seam is evidence by itself.
    is_abrupt = _apply_ramp(abruptness, 0.15, 0.6)
    is_featureless = np.maximum(
        _apply_ramp(smoothness, 0.8, 1.4), _apply_ramp(plain_share, 0.3, 0.6)
    )
    return np.asarray(np.minimum(is_abrupt + 0.55 * is_featureless, 1))


def _measure_retouching_defects(image: AlignedCopies, other: AlignedCopies) -> Defects:
    """Captions and stickers are flat or add outlines; tone edits clip or flatten the range."""
    gain, is_changed = _fit_exposure(image)
    flat_excess = _find_flat_pixels(image.luminance) * 1.0 - _find_flat_pixels(
        image.other_luminance
    )
    painted_over = np.tanh((flat_excess * is_changed).sum(axis=(1, 2)) / 40)
    slope_excess = _measure_slopes(image.luminance) - _measure_slopes(
        gain[:, None, None] * image.other_luminance
    )
    outline = _find_boundary(is_changed, 0.6) & image.is_covered
    drawn_on = np.tanh((slope_excess * outline).sum(axis=(1, 2)) / 300) * (1 - np.abs(painted_over))
    # Blurring also changes a few pixels, at the strongest edges.
    drawn_on *= _apply_ramp(is_changed.sum(axis=(1, 2)), 10, 45)
    chroma_loss = np.log((other.chroma_spread + 0.5) / (image.chroma_spread + 0.5))
    return {
        "painted_over": np.maximum(painted_over, 0),
        "drawn_on": np.maximum(drawn_on, 0),
        "desaturated": _apply_ramp(chroma_loss, 0.3, 1.3),
        "clipped": np.tanh(np.sqrt(image.profiles["clipped_share"]) / 0.4) * (image.log_scale == 0),
        "flattened": _apply_ramp(-np.log(gain), 0.02, 0.25),
    }


def _fit_exposure(image: AlignedCopies) -> tuple[Floats, Bits]:
    """Return the contrast of `image` over the other's, and the pixels that it does not explain."""
    overlap = ~_dilate_mask(~image.is_covered, 1.0)
    both = resample_planes(np.array([image.luminance, image.other_luminance]), LUMINANCE_SIDE, 0.7)
    inliers = overlap
    for _ in range(_EXPOSURE_FIT_ROUNDS):
        centred, other_centred = (
            each - _compute_masked_mean(each, inliers)[:, None, None] for each in both
        )
        gain = np.sqrt(
            (_compute_masked_mean(centred**2, inliers) + 1)
            / (_compute_masked_mean(other_centred**2, inliers) + 1)
        )
        residuals = np.abs(centred - gain[:, None, None] * other_centred)
        noise = _compute_masked_mean(residuals, inliers)[:, None, None]
        inliers = overlap & (residuals <= 2 * noise + 1)
    shared_slopes = np.minimum(*map(_measure_slopes, (image.luminance, image.other_luminance)))
    return gain, overlap & (residuals > 7 + 3 * noise + 0.3 * shared_slopes)


def _measure_detail_defects(image: AlignedCopies, other: AlignedCopies) -> Defects:
    """Resizing in either direction weakens the finest detail that both images could hold.

    Only a larger image whose spectrum continues naturally beyond that holds more.
    """
    is_measured = (image.profiles["decoded_scale"] == 1) & (other.profiles["decoded_scale"] == 1)
    step = np.maximum(image.profiles["quantization_step"], other.profiles["quantization_step"])
    noise = _ROUNDING_NOISE + _NOISE_PER_SQUARED_STEP * step**2
    finest_loss, high_loss, middle_loss = (
        is_measured
        * (
            _measure_relative_energy(other, band, noise)
            - _measure_relative_energy(image, band, noise)
        )
        for band in (_FINEST_BAND, _HIGH_BAND, _MIDDLE_BAND)
    )
    is_smaller, is_resized = image.log_scale < 0, image.log_scale != 0
    resampled, other_resampled = _measure_resampling(image), _measure_resampling(other)
    # An enlargement of a third, smaller image leaves a period of its own.
    peak, other_peak = (
        get_strongest_periodicities(image.profiles),
        get_strongest_periodicities(other.profiles),
    )
    pixelated, other_pixelated = (
        _apply_ramp(excess, 1.0, 1.8) * ~is_resized
        for excess in (peak - other_peak, other_peak - peak)
    )
    resampled = np.maximum(resampled, pixelated)
    other_resampled = np.maximum(other_resampled, other_pixelated)
    sharpened = _measure_sharpening(image, -middle_loss, -high_loss) * (1 - other_resampled)
    other_sharpened = _measure_sharpening(other, middle_loss, high_loss) * (1 - resampled)
    other_blurred = _apply_ramp(-middle_loss, 0.15, 0.35) * (1 - sharpened)
    lost_detail = _measure_extra_detail(other) * (1 - other_resampled) * (1 - other_blurred)
    return {
        "smaller": is_smaller * np.maximum(-image.log_scale / _COMMON_LOG_ENLARGEMENT, 1) ** 2,
        "shrunk": is_smaller * lost_detail * (1 - image.log_scale),
        "attenuated": is_resized * _apply_ramp(finest_loss, 0, 0.3) * (1 - other_sharpened),
        "resampled": resampled,
        "blurred": _apply_ramp(middle_loss, 0.25, 0.6) * (1 - other_sharpened),
        "sharpened": sharpened,
    }


def _measure_resampling(image: AlignedCopies) -> Floats:
    """Return how surely `image` was interpolated from the other image's pixel grid."""
    periodicities = get_periodicities(image.profiles, np.exp(-image.log_scale))
    return np.asarray((image.log_scale != 0) * _apply_ramp(periodicities, 0.7, 1.3))


def _measure_sharpening(image: AlignedCopies, middle_gain: Floats, high_gain: Floats) -> Floats:
    """Return how well sharpening explains the gains of `image` in log energy over its copy.

    It lifts both bands moderately and alike. The gains over a blurred copy are larger, and far
    larger in the high band, unless blocks fill that band of the copy.
    """
    is_moderate = _apply_ramp(middle_gain, 0.15, 0.3) * (1 - _apply_ramp(high_gain, 1.3, 1.6))
    slope = _measure_relative_energy(image, (_MIDDLE_BAND[0], _HIGH_BAND[1]), np.zeros(1))
    is_moderate *= _apply_ramp(slope, *_SHARPENED_SLOPES)
    gain_ratio = middle_gain / np.maximum(high_gain, 0.01)
    return (
        is_moderate * _apply_ramp(gain_ratio, 0.45, 0.55) * (1 - _apply_ramp(gain_ratio, 1.0, 1.1))
    )


def _measure_relative_energy(
    image: AlignedCopies, band: tuple[float, float], noise: Floats
) -> Floats:
    """Return the log energy in `band` over that in the low band, which contrast does not change.

    Energies well below `noise`, which compression can add, all give about the same result.
    """
    frequency_scale = np.minimum(np.exp(-image.log_scale), 1)
    energy, low_energy = (
        measure_band_energies(image.profiles, low * frequency_scale, high * frequency_scale)
        for low, high in (band, _LOW_BAND)
    )
    return np.asarray(np.log((energy + noise) / (low_energy + noise)))


def _measure_extra_detail(image: AlignedCopies) -> Floats:
    """Return how surely `image` holds detail in the octave beyond the other's resolution."""
    cutoff = 0.5 * np.minimum(np.exp(-image.log_scale), 1)
    beyond = measure_band_energies(image.profiles, cutoff, 2 * cutoff)
    below = measure_band_energies(image.profiles, cutoff / 2, cutoff)
    octave_share = np.clip(image.log_scale / np.log(2), 0.05, 1)  # that the image has at all
    falloff = np.log(beyond / below / octave_share**0.7)
    is_visible = _apply_ramp(beyond, 0, _VISIBLE_ENERGY)
    is_natural = _apply_ramp(falloff, _INTERPOLATED_FALLOFF, _NATURAL_FALLOFF)
    # Pixels that were never decoded are presumed to be real.
    return np.where(
        image.profiles["decoded_scale"] < np.minimum(4 * cutoff, 1), 1, is_visible * is_natural
    )


def _measure_encoding_defects(image: AlignedCopies, other: AlignedCopies) -> Defects:
    """Between images of one size, the format decides. Otherwise it matters less than the size."""
    profiles, other_profiles = image.profiles, other.profiles
    is_same_scale = image.log_scale == 0
    is_same_size = _count_pixels(profiles) == _count_pixels(other_profiles)
    coarseness = np.log(np.maximum(profiles["quantization_step"] / _INVISIBLE_QUANTIZATION_STEP, 1))
    requantization = profiles["requantization"] / (profiles["requantization"] + 0.01)
    coarseness_loss = np.abs(
        np.log(other_profiles["quantization_step"] / profiles["quantization_step"])
    )
    has_same_pixels = (profiles["tail_energies"] == other_profiles["tail_energies"]).all(axis=1)
    return {
        "compressed": is_same_scale * coarseness,
        "compressed_and_resized": ~is_same_scale * (coarseness + profiles["is_web_format"]),
        "lossy": is_same_scale * ~profiles["is_lossless"] * 1.0,
        "converted_for_web": is_same_scale * ~has_same_pixels * profiles["is_web_format"] * 1.0,
        "saved_again": is_same_size * requantization * (1 - _apply_ramp(coarseness_loss, 0.2, 0.5)),
        "inflated": has_same_pixels * (profiles["byte_count"] > other_profiles["byte_count"]) * 1.0,
        "lacks_camera_exif": 1.0 - profiles["has_camera_exif"],
        "lacks_frames": (profiles["frame_count"] < other_profiles["frame_count"]) * 1.0,
        "lacks_transparency": 1.0 - profiles["has_transparency"],
        "lacks_bit_depth": 1.0 - profiles["has_high_bit_depth"],
    }


def _apply_ramp(values: Array, start: float, stop: float) -> Floats:
    """Return 0 for `values` up to `start`, 1 from `stop` on, and a straight line between."""
    return np.asarray(np.clip((values - start) / (stop - start), 0, 1))


def _compute_masked_mean(planes: Array, mask: Bits) -> Floats:
    """Return the mean of each of `planes` within `mask`, or 0 where that is empty."""
    return np.asarray((planes * mask).sum(axis=(1, 2)) / np.maximum(mask.sum(axis=(1, 2)), 1))


def _measure_slopes(planes: Floats) -> Floats:
    return np.asarray(np.hypot(*np.gradient(planes, axis=(1, 2))))


def _dilate_mask(mask: Bits, radius: float) -> Bits:
    return resample_planes(mask.astype(np.float32), LUMINANCE_SIDE, radius) > 0.1


def _find_boundary(mask: Bits, radius: float) -> Bits:
    return _dilate_mask(mask, radius) & _dilate_mask(~mask, radius)


def _find_flat_pixels(planes: Floats) -> Bits:
    windows = sliding_window_view(np.pad(planes, ((0, 0), (1, 1), (1, 1)), "edge"), (3, 3), (1, 2))
    return np.asarray(np.ptp(windows, axis=(3, 4)) <= _FLAT_RANGE)

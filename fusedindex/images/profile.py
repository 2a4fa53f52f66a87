"""What a thumbnail cannot show of its image: size, frames, identity and the finest detail.

A profile ends each row of the `thumbnail` feature, in Base64, because a kept row has no zero byte.
"""

from base64 import b64decode, b64encode
from collections.abc import Iterator
from functools import lru_cache
from itertools import product

import numpy as np

from fusedindex.images.thumbnails import PLANES_WIDTH
from fusedindex.types import Array, Floats

DIGEST_BYTES = 16
NO_DIGEST = bytes(DIGEST_BYTES)
# Cycles per pixel, in steps of a third of an octave from the Nyquist frequency down.
SPECTRUM_FREQUENCIES = 0.5 * 2 ** (-np.arange(31) / 3)
_PERIODICITY_BIN_COUNT = 128  # from 0 to 0.5 cycles per pixel

PROFILE_DTYPE = np.dtype(
    [
        ("width", "<u4"),  # pixels, upright; 0 marks an absent profile
        ("height", "<u4"),
        ("decoded_scale", "<f4"),  # below 1 where a JPEG was decoded at a reduced size
        ("content_share", "<f4"),  # of the area, inside borders
        ("frame_count", "<u4"),
        ("byte_count", "<u8"),  # 0 for an image in memory
        ("file_digest", f"V{DIGEST_BYTES}"),  # NO_DIGEST for an image in memory
        ("frames_digest", f"V{DIGEST_BYTES}"),  # of all pixels; NO_DIGEST for a still image
        ("is_embedded", "?"),  # the content is a photo within a screenshot
        ("is_link", "?"),  # the file was reached through a symbolic link to it
        ("is_lossless", "?"),
        ("is_web_format", "?"),
        ("has_camera_exif", "?"),
        ("has_transparency", "?"),
        ("has_high_bit_depth", "?"),
        ("quantization_step", "<f4"),  # see `measure_quantization`
        ("periodicities", "u1", _PERIODICITY_BIN_COUNT),
        ("clipped_share", "<f4"),  # of the channel values, at either end of their range
        ("requantization", "<f4"),
        ("tail_energies", "<f4", len(SPECTRUM_FREQUENCIES) - 1),
    ]
)
ROW_WIDTH = PLANES_WIDTH + len(b64encode(bytes(PROFILE_DTYPE.itemsize)))

_SAMPLED_LINE_COUNT = 128
_MIN_ENERGY = 1e-3  # squared grey levels, far below the noise of rounding
_TREND_WIDTH = 9  # pixels
# The bins around 1/8, 2/8, 3/8 and 4/8 cycles per pixel.
_BLOCK_BINS = np.minimum(
    np.arange(1, 5)[:, None] * _PERIODICITY_BIN_COUNT // 4 + np.arange(-2, 2),
    _PERIODICITY_BIN_COUNT - 1,
)
_BLOCK_PEAK_MARGIN = 1.2
_DOMINANCE_MARGIN = 0.5
_PERIODICITY_UNITS = 40  # per unit of a natural logarithm
_BLOCK_SIDE = 8  # pixels, as in JPEG
_SAMPLED_BLOCKS_PER_SIDE = 48
_BLOCK_INDICES = np.arange(_BLOCK_SIDE)
_DCT_BASIS = np.cos(np.outer(_BLOCK_INDICES, _BLOCK_INDICES + 0.5) * np.pi / _BLOCK_SIDE)
_DCT_BASIS /= np.linalg.norm(_DCT_BASIS, axis=1, keepdims=True)
_DCT_MATRIX = np.kron(_DCT_BASIS, _DCT_BASIS).astype(np.float32)
_LOW_FREQUENCY_INDICES = [1, 2, 3, 8, 9, 10, 11, 16, 17, 18, 24, 25]  # in a block, row by row
_LEVEL_COUNT = 32  # of a coefficient's histogram
_HISTOGRAM_NOISE = 1.4  # two standard deviations of a difference between roots of counts


def create_profile() -> Array:
    """Return an absent profile, as a 0-D array of `PROFILE_DTYPE` whose fields can be set."""
    return np.zeros((), PROFILE_DTYPE)


def append_profile(planes: Array, profile: Array) -> Array:
    """Return the uint8 `(ROW_WIDTH,)` row of a thumbnail's `planes` and its `profile`."""
    return np.concatenate([planes, np.frombuffer(b64encode(profile.tobytes()), np.uint8)])


def read_profiles(rows: Array) -> Array:
    """Return the `(n,)` profiles of `(n, width)` thumbnail rows.

    A profile is absent, all zeros, where its item lacks the feature, and in the rows of version 1
    of the description, which end after the planes.
    """
    profiles = np.zeros(len(rows), PROFILE_DTYPE)
    for index, encoded in enumerate(rows[:, PLANES_WIDTH:].astype(np.uint8)):
        if encoded.any():
            profiles[index] = np.frombuffer(b64decode(encoded.tobytes()), PROFILE_DTYPE)[0]
    return profiles


def measure_tail_energies(luminance: Array) -> Floats:
    """Return the variance of `luminance` above each of `SPECTRUM_FREQUENCIES[1:]`.

    It is the mean over rows and columns at fixed relative positions, so copies of different sizes
    and quarter turns sample the same content.
    """
    energies = np.zeros(len(SPECTRUM_FREQUENCIES) - 1)
    for sample in _sample_lines(luminance):
        length = sample.shape[1]
        # A step between a line's two ends would leak into every frequency.
        sample -= (sample[:, -1:] - sample[:, :1]) * (
            np.arange(length, dtype=np.float32) / max(length - 1, 1)
        )
        spectra = np.fft.rfft(sample, norm="forward")[:, 1:]
        power = np.vecdot(spectra.T, spectra.T).real / len(sample)
        tail_sums = np.append(np.cumsum(power[::-1], dtype=np.float64)[::-1], 0)
        bin_edges = (np.arange(len(tail_sums)) + 0.5) / length
        energies += np.interp(SPECTRUM_FREQUENCIES[1:], bin_edges, tail_sums)
    return energies.astype(np.float32)


def measure_band_energies(profiles: Array, low: Floats, high: Floats) -> Floats:
    """Return each image's variance from `low` to `high` cycles per pixel of its full size."""
    energies = np.empty(len(profiles))
    log_frequencies = np.log(SPECTRUM_FREQUENCIES[::-1])
    for index, profile in enumerate(profiles):
        bounds = np.log(np.array([low[index], high[index]]) / profile["decoded_scale"])
        tails = np.interp(bounds, log_frequencies, np.append(profile["tail_energies"][::-1], 0))
        energies[index] = tails[0] - tails[1]
    return energies + _MIN_ENERGY


def measure_periodicities(luminance: Array) -> Array:
    """Return how far each frequency stands out in the differences between adjacent lines.

    Interpolation makes those vary with the period of the source's pixels. The
    result is uint8 `(_PERIODICITY_BIN_COUNT,)`, for `get_periodicities`.
    """
    if min(luminance.shape) < 2 * _BLOCK_SIDE:
        return np.zeros(_PERIODICITY_BIN_COUNT, np.uint8)
    spectra = 1e-6 + sum(map(_compute_step_spectra, _sample_lines(luminance)))
    quarters = np.sort(np.reshape(spectra, (2, 4, -1)))
    medians = quarters[:, :, _PERIODICITY_BIN_COUNT // 8]
    baselines = medians.repeat(_PERIODICITY_BIN_COUNT // 4, axis=1)
    # JPEG's blocks add similar peaks at all the multiples of 1/8.
    block_peaks = np.take(spectra, _BLOCK_BINS[::2], axis=1).max(axis=(1, 2)) * _BLOCK_PEAK_MARGIN
    baselines[:, _BLOCK_BINS] = np.maximum(baselines[:, _BLOCK_BINS], block_peaks[:, None, None])
    log_ratios = np.log(spectra / baselines).max(axis=0)
    return np.asarray(np.clip(log_ratios * _PERIODICITY_UNITS, 0, 255), np.uint8)


def _compute_step_spectra(lines: Floats) -> Floats:
    """Return `(2, bins)` spectra of the mean first and second differences along `lines`."""
    first = lines[:, 1:] - lines[:, :-1]
    differences = np.stack([first[:, 1:], first[:, 1:] - first[:, :-1]])
    log_steps = np.log(np.abs(differences).sum(axis=1) / len(lines) + 0.05)
    sums = log_steps.cumsum(axis=1, dtype=np.float64)
    trend = (sums[:, _TREND_WIDTH:] - sums[:, :-_TREND_WIDTH]) / _TREND_WIDTH
    length = trend.shape[1]
    residuals = log_steps[:, _TREND_WIDTH // 2 + 1 :][:, :length] - trend
    padded_length = 2 * _PERIODICITY_BIN_COUNT * (length // _PERIODICITY_BIN_COUNT + 1)
    magnitudes = np.abs(np.fft.rfft(residuals * _create_window(length), padded_length))[:, 1:]
    return np.asarray(magnitudes.reshape(2, _PERIODICITY_BIN_COUNT, -1).max(axis=2))


@lru_cache(maxsize=64)
def _create_window(length: int) -> Floats:
    return np.hanning(length) / length


def get_periodicities(profiles: Array, frequencies: Floats) -> Floats:
    """Return the log height of image i's peak at `frequencies[i]` cycles per pixel."""
    aliased = np.abs(frequencies - np.rint(frequencies))
    bins = (aliased * 2 * _PERIODICITY_BIN_COUNT).astype(np.intp)[:, None] + np.arange(-1, 2)
    peaks = np.take_along_axis(
        profiles["periodicities"], bins.clip(0, _PERIODICITY_BIN_COUNT - 1), 1
    )
    heights = peaks.max(axis=1) / _PERIODICITY_UNITS
    # The harmonics of an earlier, stronger enlargement must not pass for a peak of their own.
    is_dominant = heights > get_strongest_periodicities(profiles) - _DOMINANCE_MARGIN
    return np.asarray(heights * is_dominant)


def get_strongest_periodicities(profiles: Array) -> Floats:
    """Return the log height of each image's highest peak, at any frequency."""
    return np.asarray(profiles["periodicities"].max(axis=1) / _PERIODICITY_UNITS)


def _sample_lines(luminance: Array) -> Iterator[Floats]:
    """Yield evenly spaced rows of `luminance`, and then columns, as `(n, length)` arrays."""
    for lines in (luminance, luminance.T):
        if len(lines) > _SAMPLED_LINE_COUNT:
            positions = (np.arange(_SAMPLED_LINE_COUNT) + 0.5) * len(lines) / _SAMPLED_LINE_COUNT
            lines = lines[positions.astype(np.intp)]
        yield lines.astype(np.float32, order="C")


def measure_quantization(luminance: Array, steps: Array) -> tuple[float, float]:
    """Return the coarsest JPEG quantization that `luminance` has had, and its trace of a re-save.

    After one compression, the histogram of each DCT coefficient's magnitudes only falls. Saving
    it again leaves peaks at the multiples of the earlier step. The results are the geometric mean
    of the low frequencies' steps, and the share of their coefficients that lie in such peaks.
    `steps` is the file's own `(64,)` luminance table row by row, or ones for another format.
    """
    low_steps = steps[_LOW_FREQUENCY_INDICES]
    peak_share, peak_levels = 0.0, np.ones(len(low_steps))
    # A mirror image or a quarter turn starts the block grid from another corner.
    row_offset, column_offset = (side % _BLOCK_SIDE for side in luminance.shape)
    offsets = sorted(set(product((0, row_offset), (0, column_offset))))
    for top, left in offsets if min(luminance.shape) >= _BLOCK_SIDE else ():
        coefficients = _sample_coefficients(luminance[top:, left:])
        levels = np.rint(np.abs(coefficients) / low_steps).astype(np.intp)
        bins = np.minimum(levels, _LEVEL_COUNT) + (_LEVEL_COUNT + 1) * np.arange(len(low_steps))
        counts = np.bincount(bins.ravel(), minlength=(_LEVEL_COUNT + 1) * len(low_steps))
        histograms = counts.reshape(len(low_steps), -1)[:, 1:_LEVEL_COUNT]
        # The square root of a count has the same sampling noise at every size.
        rises = np.maximum(np.diff(np.sqrt(histograms)) - _HISTOGRAM_NOISE, 0)
        share = float(np.square(rises).sum() / (histograms.sum() + 1))
        if share > peak_share:
            is_peak = rises > _HISTOGRAM_NOISE
            peak_share = share
            peak_levels = np.where(is_peak.any(axis=1), is_peak.argmax(axis=1) + 2, 1)
    return float(np.exp(np.log(low_steps * peak_levels).mean())), peak_share


def _sample_coefficients(luminance: Array) -> Floats:
    """Return the low-frequency DCT coefficients of evenly spaced 8 x 8 blocks of `luminance`."""
    row_count, column_count = (side // _BLOCK_SIDE for side in luminance.shape)
    grid = luminance[: row_count * _BLOCK_SIDE, : column_count * _BLOCK_SIDE]
    blocks = grid.reshape(row_count, _BLOCK_SIDE, column_count, _BLOCK_SIDE).swapaxes(1, 2)
    row_step, column_step = (-(-count // _SAMPLED_BLOCKS_PER_SIDE) for count in blocks.shape[:2])
    sample = blocks[::row_step, ::column_step].astype(np.float32, order="C")
    return np.asarray(sample.reshape(-1, _BLOCK_SIDE**2) @ _DCT_MATRIX[_LOW_FREQUENCY_INDICES].T)

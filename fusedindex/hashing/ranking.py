"""A differentiable loss for ranking matches first, and hyperplanes that minimize it."""

from collections.abc import Iterator

import numpy as np

from fusedindex.types import Bits, Floats, Rows

MIN_LOG_ODDS = -40  # relative to a query's best score
BATCH_SIZE = 256
MIN_STEP_COUNT = 30
MAX_STEP_COUNT = 120
ITEMS_PER_STEP = 5  # few items gain nothing from more passes over them
MOMENTUM_UPDATE_RATE = 0.1
INITIAL_BIAS_RANGE = 0.3  # relative to a hyperplane's mean absolute projection
BIAS_INPUT_SCALE = 0.5  # relative to a point's typical length
INPUT_NOISE = 0.3  # relative to the points' standard deviation; it makes the planes leave a margin
NOISE_ROW_COUNT = 2048  # the noise is drawn once, and reused

# A bit is relaxed to tanh(slope * projection), which approaches the sign as the slope grows.
INITIAL_TANH_SLOPE = 1.5
TANH_SLOPE_INCREASE = 2.5

# The score of two equal codes is learned. The higher it is, the more only near non-matches count.
INITIAL_SCORE_SCALE = 8.0
MIN_SCORE_SCALE = 2
MAX_SCORE_SCALE = 24
MAX_SCORE_SCALE_CHANGE = 0.1  # relative, in one step


def compute_ranking_loss(
    scores: Floats, is_match: Bits, is_non_match: Bits
) -> tuple[float, Floats]:
    """Return the loss and its gradient in `scores`. All arrays are (n_queries, n_items).

    Each match competes in a softmax with its query's non-matches. Their odds are divided by the
    number of matches, so that a probability of 0.5 corresponds to a precision of about 0.5.
    """
    odds = scores - scores.max(axis=1, keepdims=True)
    np.maximum(odds, np.full(odds.shape[1], MIN_LOG_ODDS, odds.dtype), out=odds)
    np.exp(odds, out=odds)
    # Matches are few, so they are handled as a list of cells.
    match_cells = np.flatnonzero(is_match)
    match_rows = match_cells // odds.shape[1]
    match_odds = odds.take(match_cells)
    match_counts = np.bincount(match_rows, minlength=len(odds)).astype(odds.dtype)[match_rows]
    odds *= is_non_match
    non_match_totals = odds @ np.ones(odds.shape[1], odds.dtype) + 1e-30
    probabilities = match_odds / (match_odds + non_match_totals[match_rows] / match_counts)
    weights = 1 / (match_counts * len(scores))
    errors = weights * (1 - probabilities)
    factors = np.bincount(match_rows, errors, len(odds)) / non_match_totals
    gradient = np.multiply(odds, factors.astype(odds.dtype)[:, None], out=odds)
    gradient.put(match_cells, -errors)
    return -float(weights @ np.log(probabilities)), gradient


def refine_hyperplanes(
    points: Floats, is_match: Bits, planes: Floats, learning_rate: float, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Minimize the ranking loss of the signs of `points @ planes + bias` by gradient descent.

    points: (n_items, n_directions), centred.
    is_match: (n_items, n_items), False on the diagonal.
    planes: (n_directions, n_bits), the initial hyperplanes.
    learning_rate: the size of the first step, relative to the root mean square of `planes`.
    Returns the refined planes and their bias, (n_bits,).
    """
    n_bits = planes.shape[1]
    plane_scale = float(np.sqrt(np.square(planes).mean()))
    point_spread = float(points.std())
    noise_scale = INPUT_NOISE * point_spread

    # The bias is the weight of an additional, constant input.
    bias_input = BIAS_INPUT_SCALE * point_spread * points.shape[1] ** 0.5 + 1e-12
    relative_bias = rng.uniform(-INITIAL_BIAS_RANGE, INITIAL_BIAS_RANGE, n_bits)
    initial_bias = relative_bias * np.abs(points @ planes).mean(axis=0)
    planes = np.vstack([planes, initial_bias / bias_input], dtype=np.float32)
    points = np.pad(points, ((0, 0), (0, 1)), constant_values=bias_input)

    momentum = np.zeros_like(planes)
    second_moment = 0.0
    score_scale = INITIAL_SCORE_SCALE
    noise = noise_scale * rng.standard_normal((NOISE_ROW_COUNT, points.shape[1]), np.float32)
    noise[:, -1] = 0
    step_count = min(max(len(points) // ITEMS_PER_STEP, MIN_STEP_COUNT), MAX_STEP_COUNT)
    for step, rows in enumerate(_iter_batches(is_match, step_count, rng)):
        batch = points[rows] + noise[rng.integers(NOISE_ROW_COUNT, size=len(rows))]
        tanh_slope = INITIAL_TANH_SLOPE + TANH_SLOPE_INCREASE * step / step_count
        gradient, scale_gradient = _compute_gradients(
            batch, is_match[rows].take(rows, axis=1), planes, tanh_slope, score_scale
        )
        score_scale = min(max(score_scale * (1 - scale_gradient), MIN_SCORE_SCALE), MAX_SCORE_SCALE)
        momentum += MOMENTUM_UPDATE_RATE * (gradient - momentum)
        mean_square = float(np.vdot(gradient, gradient)) / gradient.size
        second_moment += (mean_square - second_moment) / (step + 1)
        step_size = learning_rate * plane_scale * (1 - step / step_count)
        planes -= step_size / (second_moment + 1e-30) ** 0.5 * momentum

    bits = points @ planes > 0
    is_varying = bits.any(axis=0) & ~bits.all(axis=0)
    return planes[:-1], bias_input * planes[-1] * is_varying


def _compute_gradients(
    batch: Floats, is_match: Bits, planes: Floats, tanh_slope: float, score_scale: float
) -> tuple[Floats, float]:
    """Return the loss's gradient in `planes`, and its clipped gradient in log(`score_scale`)."""
    projections = batch @ planes
    spreads = np.sqrt(np.einsum("ij,ij->j", projections, projections) / len(batch)) + 1e-12
    projections /= spreads
    soft_bits = np.tanh(tanh_slope * projections)
    scores = (soft_bits * (score_scale / planes.shape[1])) @ soft_bits.T
    is_non_match = ~is_match
    np.fill_diagonal(is_non_match, False)
    score_gradient = compute_ranking_loss(scores, is_match, is_non_match)[1]

    scale_gradient = float(np.vdot(score_gradient, scores)) / 2
    scale_gradient = min(max(scale_gradient, -MAX_SCORE_SCALE_CHANGE), MAX_SCORE_SCALE_CHANGE)
    gradient = ((score_gradient + score_gradient.T) @ soft_bits) * (1 - soft_bits * soft_bits)
    # Through the normalization.
    gradient -= projections * (np.einsum("ij,ij->j", gradient, projections) / len(batch))
    return batch.T @ gradient / spreads, scale_gradient


def _iter_batches(is_match: Bits, step_count: int, rng: np.random.Generator) -> Iterator[Rows]:
    """Yield each step's rows: anchors and one match of each, which a uniform batch might lack."""
    anchors = np.flatnonzero(is_match.any(axis=1))
    if not len(anchors):
        return
    match_counts = is_match.sum(axis=1)
    match_cells = np.flatnonzero(is_match)
    offsets = match_counts.cumsum() - match_counts
    for _ in range(step_count):
        rows = anchors[rng.integers(len(anchors), size=BATCH_SIZE // 2)]
        match_rows = match_cells[offsets[rows] + rng.integers(match_counts[rows])] % len(is_match)
        yield np.flatnonzero(np.bincount(np.concatenate([rows, match_rows])))

"""Principal directions, rotations and matrix roots, shared by hash families and learners."""

import numpy as np
from scipy.linalg import eigh, get_lapack_funcs

from fusedindex.encoding.projection import Precision
from fusedindex.types import Floats, Rows

MIN_EIGENVALUE_RATIO = 1e-6  # a smaller fraction of the largest is float32 rounding error
MAX_EIGENPROBLEM_SIZE = 3000
MAX_EXACT_PCA_COLUMNS = 2048  # with more, an exact solution costs far more than it gains
MAX_PARTIAL_SPECTRUM_FRACTION = 0.15  # with more eigenvectors, computing all of them is faster
DEFAULT_ITQ_ITERATIONS = 50
RIDGE_RETRY_FACTOR = 10


def compute_principal_directions(columns: Floats, max_count: int) -> Floats:
    """Return the orthonormal directions in which `columns` vary most, by descending variance.

    columns: (n_items, n_columns), centred.
    Returns (n_columns, at most `max_count`) float32.
    """
    max_size = max(MAX_EIGENPROBLEM_SIZE, max_count + 1)
    if min(columns.shape) > max_size:
        columns = columns[np.linspace(0, len(columns) - 1, max_size).astype(int)]
    if columns.shape[1] > MAX_EXACT_PCA_COLUMNS and len(columns) > 2 * max_count:
        # One step of subspace iteration (Halko et al., 2011), starting from sums of the items.
        starts = np.linspace(0, len(columns), max_count, endpoint=False).astype(int)
        sums = np.add.reduceat(columns, starts)
        columns = compute_principal_directions(sums @ columns.T, max_count).T @ columns

    is_wide = columns.shape[1] > len(columns)
    gram = columns @ columns.T if is_wide else columns.T @ columns
    if max_count < MAX_PARTIAL_SPECTRUM_FRACTION * len(gram):
        subset = len(gram) - max_count, len(gram) - 1
        eigenvalues, eigenvectors = eigh(gram.astype(np.float64), subset_by_index=subset)
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(gram.astype(np.float64))
    leading = find_leading_eigenvalues(eigenvalues, max_count)
    if is_wide:
        coefficients = eigenvectors[:, leading] / np.sqrt(eigenvalues[leading])
        return np.asarray(columns.T @ coefficients, np.float32)
    return eigenvectors[:, leading].astype(np.float32)


def find_leading_eigenvalues(eigenvalues: Floats, max_count: int) -> Rows:
    """Return the indices of the `max_count` largest significant `eigenvalues`, which ascend."""
    is_significant = eigenvalues > MIN_EIGENVALUE_RATIO * eigenvalues[-1]
    return np.flatnonzero(is_significant)[::-1][:max_count]


def compute_inverse_root(matrix: Floats, ridge: float, precision: Precision = np.float64) -> Floats:
    """Return an upper triangular float32 `root`: `root @ root.T == inv(matrix + ridge * I)`.

    matrix: symmetric. It is factorized in `precision`.
    """
    regularized: Floats = matrix.T.astype(precision, order="F")
    factorize, invert = get_lapack_funcs(("potrf", "trtri"), (regularized,))
    regularized[np.diag_indices(len(matrix))] += ridge
    factor, error_code = factorize(regularized, overwrite_a=True)
    if error_code:  # rounding has left the matrix not quite positive definite
        return compute_inverse_root(matrix, RIDGE_RETRY_FACTOR * ridge, precision)
    return np.asarray(invert(factor, overwrite_c=True)[0], np.float32)


def draw_rotation(direction_count: int, n_bits: int, rng: np.random.Generator) -> Floats:
    """Return a uniform (direction_count, n_bits) matrix with orthonormal rows or columns."""
    return _solve_procrustes(rng.standard_normal((direction_count, n_bits)))


def fit_itq_rotation(
    points: Floats,
    n_bits: int,
    rng: np.random.Generator,
    iteration_count: int = DEFAULT_ITQ_ITERATIONS,
) -> Floats:
    """Rotate `points` towards a hypercube's corners: ITQ (Gong and Lazebnik, 2011).

    points: (n_items, n_directions), centred.
    Returns (n_directions, n_bits). While `n_directions` is at most `n_bits`, no iteration increases
    the distance from `points @ rotation` to its signs.
    """
    rotation = draw_rotation(points.shape[1], n_bits, rng).astype(points.dtype)
    for _ in range(iteration_count):
        rotation = _solve_procrustes(points.T @ np.copysign(1, points @ rotation))
    return rotation


def _solve_procrustes(matrix: Floats) -> Floats:
    """Return the matrix with orthonormal rows or columns that is closest to `matrix`."""
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    return np.asarray(left @ right)

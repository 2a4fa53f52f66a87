"""The `demo` command: training, saving and searching on scikit-learn's handwritten digits."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import fusedindex
from fusedindex_cli.output import open_progress_bar, write_lines, write_rows

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from fusedindex import FusedIndex

type Array = NDArray[Any]
type Features = dict[str, Array]

_CODE_LENGTH = 64
_STORED_COUNT = 1200  # the other digits are the queries
_PAIR_COUNT = 6000
_HIT_COUNT = 5
_ORIENTATION_COUNT = 8
_ORIENTATION_SHARPNESS = 4  # the exponent of the cosine
_SHADES = " .:+#"
_INTENSITIES_PER_SHADE = 4  # a pixel's intensity is from 0 to 16
_COLUMN_WIDTH = 12


def run_demo(
    path: Annotated[
        Path | None, Argument(metavar="[INDEX]", help="Keep the index in this directory.")
    ] = None,
) -> None:
    """Train, save and search on handwritten digits.

    \b
    Example:
      fusedindex demo digits.fidx
    """
    if path:
        fusedindex.check_destination(path)
    images, labels = _load_digits()
    features = _extract_features(images)
    query_count = len(images) - _STORED_COUNT
    write_lines(
        [
            f"{len(images):,} handwritten digits, each described by {len(features)} features.",
            f"Learning {_CODE_LENGTH}-bit codes from {_PAIR_COUNT:,} pairs, marked as the same "
            "digit or not.",
            f"{_STORED_COUNT:,} digits are stored, and {query_count} unseen ones query them.",
            "",
        ]
    )
    index = _compare_features(features, labels)
    stored = {name: values[:_STORED_COUNT] for name, values in features.items()}
    index.add(stored, metadata={"digit": labels[:_STORED_COUNT]})

    query = {name: values[_STORED_COUNT] for name, values in features.items()}
    with tempfile.TemporaryDirectory() as temporary_directory:
        index_path = path or Path(temporary_directory, "digits.fidx")
        index.save(index_path)
        with fusedindex.FusedIndex.load(index_path) as reopened:
            write_lines(["", "Saved and reopened. One query, and its nearest items:", ""])
            write_lines(_render_search(reopened, query, images))
    next_command = f"fusedindex search {path} --id 0" if path else "fusedindex build --help"
    write_lines(["", f"Next: {next_command}"])


def _load_digits() -> tuple[Array, Array]:
    """Return the images `(n, 8, 8)` and their digits `(n,)`."""
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise fusedindex.MissingExtraError(
            "the demo needs scikit-learn: install fusedindex with the extra [demo]"
        ) from error
    digits = load_digits()
    return digits.images, digits.target


def _extract_features(images: Array) -> Features:
    """Return four features of `images` `(n, 8, 8)`, each of which loses some information."""
    import numpy as np

    vertical_gradient, horizontal_gradient = np.gradient(images, axis=(1, 2))
    angle = np.arctan2(vertical_gradient, horizontal_gradient)
    magnitude = np.hypot(vertical_gradient, horizontal_gradient)
    edge_histograms = []
    for orientation in range(_ORIENTATION_COUNT):
        alignment = np.cos(angle - orientation * 2 * np.pi / _ORIENTATION_COUNT).clip(0)
        response = magnitude * alignment**_ORIENTATION_SHARPNESS
        edge_histograms.append(_sum_blocks(response, block_size=4))
    return {
        "blocks": _sum_blocks(images, block_size=2),
        "profiles": np.hstack([images.sum(axis=1), images.sum(axis=2)]),
        "edges": np.hstack(edge_histograms),
        "spectrum": np.abs(np.fft.rfft2(images)).reshape(len(images), -1),
    }


def _sum_blocks(images: Array, block_size: int) -> Array:
    """Sum square `images` over blocks of `block_size` pixels a side, giving `(n, n_blocks)`."""
    image_count, side_length, _ = images.shape
    grid_size = side_length // block_size
    blocks = images.reshape(image_count, grid_size, block_size, grid_size, block_size)
    sums: Array = blocks.sum(axis=(2, 4))
    return sums.reshape(image_count, -1)


def _compare_features(features: Features, labels: Array) -> FusedIndex:
    """Train on each of `features` and then on all, print the scores, and return the last index."""
    import numpy as np

    stored_labels, query_labels = labels[:_STORED_COUNT], labels[_STORED_COUNT:]
    left_rows, right_rows = np.random.default_rng(0).integers(_STORED_COUNT, size=(2, _PAIR_COUNT))
    pairs = np.column_stack([left_rows, right_rows, labels[left_rows] == labels[right_rows]])
    subsets = {f"{name} alone": [name] for name in features} | {"all fused": list(features)}
    rows: list[tuple[str, str]] = []
    with open_progress_bar() as progress:
        for title, names in subsets.items():
            if progress:
                progress("training", len(rows), len(subsets))
            stored = {name: features[name][:_STORED_COUNT] for name in names}
            queries = {name: features[name][_STORED_COUNT:] for name in names}
            index = fusedindex.FusedIndex(_CODE_LENGTH).train(stored, pairs=pairs)
            report = index.evaluate(
                stored, labels=stored_labels, queries=queries, query_labels=query_labels
            )
            rows.append((title, f"{report.mean_average_precision:.3f}"))
    write_rows(["features", "mean average precision"], rows, "table")
    return index


def _render_search(index: FusedIndex, query: Features, images: Array) -> Iterator[str]:
    """Yield lines that show `query`, which is the first unseen one of `images`, and its hits."""
    hits = index.search(query, k=_HIT_COUNT)
    hit_ids, distances = hits.ids[0], hits.distances[0]
    for pixel_rows in zip(images[_STORED_COUNT], *images[hit_ids], strict=True):
        yield _join_columns(map(_render_pixels, pixel_rows))
    yield _join_columns(["query", *(f"id {hit_id}" for hit_id in hit_ids)])
    yield _join_columns(["distance", *map(str, distances)])


def _render_pixels(intensities: Array) -> str:
    return "".join(_SHADES[int(intensity) // _INTENSITIES_PER_SHADE] for intensity in intensities)


def _join_columns(cells: Iterable[str]) -> str:
    return "".join(cell.ljust(_COLUMN_WIDTH) for cell in cells).rstrip()

"""A persistent search index that fuses several feature vectors into one short binary code."""

from fusedindex.lazy_exports import create_lazy_getter

TYPE_CHECKING = False  # avoids importing `typing`
if TYPE_CHECKING:
    import fusedindex.bundled_modules  # noqa: F401

__version__ = "0.3.0"

# Each is imported at its first use, so that importing the package loads no numerical library.
_EXPORTS = {
    "encoding.projection": ["Block", "Hashes"],
    "errors": [
        "ClusterError",
        "ConflictError",
        "CorruptIndexError",
        "FusedIndexError",
        "InputError",
        "KernelError",
        "LimitError",
        "MissingExtraError",
        "StateError",
        "StorageError",
        "UndoAnswer",
    ],
    "evaluation.comparison": ["compare"],
    "evaluation.report": ["Report"],
    "hashing.bit_selection": [
        "DominantSets",
        "MostReliable",
        "RandomShares",
        "SimilarityPreserving",
    ],
    "hashing.families": ["Discriminant", "Itq", "Lsh", "Spectral"],
    "hashing.spaces": ["Kernel"],
    "images.dataset": ["Images"],
    "index": ["FusedIndex"],
    "io.reader": ["Collection", "read_features"],
    "items.results": ["DuplicateGroups", "DuplicatePairs", "Hit", "Hits"],
    "records.link": ["link"],
    "records.links": ["Links"],
    "records.pair_evaluation": ["PairEvaluation"],
    "records.table": ["Records"],
    "storage.directory": ["check_destination"],
    "training.methods.multiview": ["Chms", "Mfh", "Mfkh"],
    "training.methods.pooled": ["Fusion", "Pooled"],
}

__all__ = [name for names in _EXPORTS.values() for name in names]
__getattr__ = create_lazy_getter(__name__, _EXPORTS)


def __dir__() -> list[str]:
    return __all__

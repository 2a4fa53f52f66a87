"""The exceptions that the package raises, and one that it catches."""

PACKAGE_PREFIXES = (__file__.removesuffix("errors.py"),)
"""As `skip_file_prefixes`, makes a warning name the line that called the package."""


class FusedIndexError(Exception):
    """The base class. The message names the cause, and nothing was changed."""


class InputError(FusedIndexError, ValueError):
    """An argument or the contents of an input file cannot be used."""


class LimitError(InputError):
    """An input or a result exceeds a documented limit."""


class StateError(FusedIndexError, ValueError):
    """The operation is invalid while the index is untrained, closed or non-empty."""


class MissingExtraError(FusedIndexError, ImportError):
    """The call needs an optional dependency that is not installed."""


class KernelError(FusedIndexError, RuntimeError):
    """The call needs a compiled kernel, which this process cannot compile or execute."""


class StorageError(FusedIndexError, OSError):
    """A file or directory cannot be read or written."""


class CorruptIndexError(StorageError):
    """A saved index is corrupt, in another format, or from a newer release."""


class ConflictError(StorageError):
    """Saving would destroy another writer's commit, another index or unrelated files."""


class ClusterError(FusedIndexError, OSError):
    """A Dask cluster cannot be reached, or cannot finish a job."""


class UndoAnswer(Exception):
    """Raised by the `ask` of `link` to withdraw the previous answer, and be asked it again."""

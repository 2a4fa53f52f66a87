"""The policy for loading optional kernels, whose callers have a slower FAISS or NumPy fallback.

The counters are shared between threads without a lock: a race only shifts the time of loading.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from fusedindex.errors import KernelError
from fusedindex.jit.kernels import KernelSpec

# The cost of each step to the caller, in seconds.
LOAD_SECONDS = 0.04  # loading from the cache
START_COMPILER_SECONDS = 0.4  # starting a compiler process, which competes for the CPU
COMPILE_SECONDS = 8.0  # waiting for the compiler

_logger = logging.getLogger("fusedindex")


class LoadPolicy:
    """Loads a set of kernels once the time that they would have saved exceeds the cost of loading.

    list_kernels: imports the kernels, and returns those that are needed for a width.
    loaded: the widths whose kernels are loaded.
    """

    def __init__(self, list_kernels: Callable[[int], Sequence[KernelSpec]]) -> None:
        self.loaded: set[int] = set()
        self._list_kernels = list_kernels
        self._specs: dict[int, Sequence[KernelSpec]] = {}
        self._job_counts: Counter[int] = Counter()
        self._lost_seconds: defaultdict[int, float] = defaultdict(float)
        self._uncached_widths: set[int] = set()
        self._failed_widths: set[int] = set()

    def try_load(self, width: int, saved_seconds: float) -> bool:
        """Return whether the kernels are loaded for a job that they speed up by `saved_seconds`.

        After a `KernelError`, the result for `width` is False for the life of the process.
        """
        if width in self.loaded:
            return True
        if width in self._failed_widths:
            return False
        try:
            return self._advance_loading(width, saved_seconds)
        except KernelError as error:
            _logger.info("falling back to FAISS and NumPy: %s", error)
            self._failed_widths.add(width)
            return False

    def _advance_loading(self, width: int, saved_seconds: float) -> bool:
        """Record a job, and take each step whose cost the expected saving now covers."""
        self._job_counts[width] += 1
        self._lost_seconds[width] += saved_seconds
        # A process that has run many jobs is likely to run many more.
        expected_saving = self._job_counts[width] * self._lost_seconds[width]
        threshold = START_COMPILER_SECONDS if width in self._uncached_widths else LOAD_SECONDS
        if expected_saving < threshold:
            return False
        if width not in self._specs:
            self._specs[width] = self._list_kernels(width)
            # A small job pays for the import or the load, not both.
            if saved_seconds < LOAD_SECONDS:
                return False
        if saved_seconds >= COMPILE_SECONDS:
            for spec in self._specs[width]:
                spec.load()
        missing_specs = [spec for spec in self._specs[width] if not spec.load_if_compiled()]
        if not missing_specs:
            self.loaded.add(width)
            return True
        self._uncached_widths.add(width)
        if expected_saving >= START_COMPILER_SECONDS:
            for spec in missing_specs:
                spec.start_compiler()
        return False

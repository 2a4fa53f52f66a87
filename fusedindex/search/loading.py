"""When to load the numba scan. FAISS returns the same hits, and needs no loading."""

import math
from functools import partial

from fusedindex.jit import LoadPolicy, import_kernel_module

# The time that FAISS takes in excess of the numba scan.
_SECONDS_PER_CALL = 1e-5
_SECONDS_PER_BYTE = 2**-35
_SECONDS_PER_HIT = 1e-7
_MIN_COST_WIDTH = 16  # shorter codes cost as much as codes of this many bytes

import_numba_scan = partial(import_kernel_module, "search.numba_scan")
import_threshold_scan = partial(import_kernel_module, "search.threshold_scan")

scan_policy = LoadPolicy(lambda width: import_numba_scan().list_kernels(width))
probe_policy = LoadPolicy(lambda width: import_numba_scan().list_kernels(width, has_cells=True))


def try_load_scan(width: int) -> bool:
    """Return whether the numba scan can run for `width`, waiting for the compiler if necessary."""
    return scan_policy.try_load(width, saved_seconds=math.inf)


def should_use_numba(
    width: int, query_count: int, code_count: int, k: int = 1, has_cells: bool = False
) -> bool:
    """Return whether the numba scan is loaded for a search, which counts towards loading it."""
    policy = probe_policy if has_cells else scan_policy
    if width in policy.loaded:
        return True
    scanned_bytes = code_count * max(width, _MIN_COST_WIDTH)
    seconds_per_query = scanned_bytes * _SECONDS_PER_BYTE + k * _SECONDS_PER_HIT
    return policy.try_load(width, _SECONDS_PER_CALL + query_count * seconds_per_query)

"""Hamming search over packed codes. No other package imports FAISS.

`scanner` dispatches each search to `faiss_scan` or `numba_scan`. The modules that define or call
kernels import llvmlite, so the others reach them only lazily, through `loading`.

Throughout the package, `width` is the number of bytes in a code, and `codes` and `queries` are
C-contiguous uint8 arrays of shape (count, width).
"""

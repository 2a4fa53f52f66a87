"""Static imports of the modules that the package imports by name at run time.

This module is never executed. Bundlers such as PyInstaller find modules by following import
statements, so without it they would omit these.
"""

# ruff: noqa: F401

import fusedindex.encoding.products
import fusedindex.encoding.single.program
import fusedindex.evaluation.comparison
import fusedindex.images.application
import fusedindex.images.training
import fusedindex.index
import fusedindex.jit.background
import fusedindex.records.application
import fusedindex.records.hasher
import fusedindex.records.link
import fusedindex.records.migration
import fusedindex.records.scorer
import fusedindex.records.text_search
import fusedindex.records.training
import fusedindex.search.bucket_kernel
import fusedindex.search.cosine.kernel
import fusedindex.search.numba_scan
import fusedindex.search.threshold_scan
import fusedindex.training.auto
import fusedindex.training.methods.multiview
import fusedindex.training.methods.pooled

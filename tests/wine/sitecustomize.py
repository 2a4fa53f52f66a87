"""Gives Wine the coarse clock of Windows. Dask waits for five equal readings of it in a row."""

import time

_fine = time.time
time.time = lambda: _fine() // (1 / 64) / 64

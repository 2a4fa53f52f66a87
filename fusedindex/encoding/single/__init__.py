"""Encoding one item in one kernel call, since NumPy's call overhead would exceed the arithmetic."""

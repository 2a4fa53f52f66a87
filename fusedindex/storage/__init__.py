"""The on-disk format of an index. No module outside this package depends on it."""

"""The disk cache of object code: one checksummed file per kernel and width.

numba's own cache maps an index file to numbered data files, and verifies neither. After a full disk
or two concurrent writers, the index can name another kernel's code, which returns wrong results.
"""

import os
import secrets
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from fusedindex.jit import machine
from fusedindex.jit.source import KernelSource, get_module_directory

_CHECKSUM_BYTES = 16


class CacheEntry:
    """The cache file of `source`, compiled for the constant `width` and the types of `examples`.

    The checksum covers the code and the cache key, so a corrupt or foreign file is a miss.
    """

    def __init__(self, source: KernelSource, width: int, examples: tuple[Any, ...]) -> None:
        versions = llvmlite.__version__, np.__version__, sys.implementation.cache_tag
        code = source.qualified_name, source.digest, source.collect_constants()
        key = code, width, examples, versions, machine.detect_cpu()
        self._key = repr(key).encode()
        file_name = f"{xxh3_128_hexdigest(self._key)}.kernel"
        self._paths = [directory / file_name for directory in _list_cache_directories(source)]

    def serialize(self, object_code: bytes) -> bytes:
        return xxh3_128_digest(self._key + object_code) + object_code

    def deserialize(self, content: bytes) -> bytes | None:
        """Return the object code in `content`, or None if the checksum does not match."""
        object_code = content[_CHECKSUM_BYTES:]
        return object_code if content == self.serialize(object_code) else None

    def read(self) -> bytes | None:
        """Return the cached object code, or None on a miss."""
        for path in self._paths:
            with suppress(OSError):
                # Reading a FIFO or a device could block indefinitely.
                if path.is_file() and (object_code := self.deserialize(path.read_bytes())):
                    return object_code
        return None

    def write(self, object_code: bytes) -> None:
        """Store `object_code` atomically in the first writable cache directory, if there is one."""
        for path in self._paths:
            temporary_path = path.with_name(f"{secrets.token_hex(8)}.tmp")
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    temporary_path.write_bytes(self.serialize(object_code))
                    temporary_path.replace(path)
                    return
                finally:
                    temporary_path.unlink(missing_ok=True)


def _list_cache_directories(source: KernelSource) -> list[Path]:
    """Return the directories in order of preference.

    Relative paths are ignored: they would load machine code from under the current directory.
    """
    configured_directory = Path(os.environ.get("NUMBA_CACHE_DIR", ""))
    if configured_directory.is_absolute():
        return [configured_directory]
    directories = []
    # A frozen program may be extracted to a new temporary directory on each run.
    if not getattr(sys, "frozen", False):
        directories.append(get_module_directory(source.function.__module__) / "__pycache__")
    with suppress(RuntimeError):  # raised if the user has no home directory
        directories.append(_get_user_cache_directory() / "fusedindex")
    return [directory for directory in directories if directory.is_absolute()]


def _get_user_cache_directory() -> Path:
    xdg_directory = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return xdg_directory if xdg_directory.is_absolute() else Path.home() / ".cache"

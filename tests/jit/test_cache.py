"""No state of the cache causes the wrong kernel to run."""

import importlib.util
import os
import py_compile
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite
import numba
import pytest

from fusedindex import limits
from fusedindex.jit import machine, source
from fusedindex.jit.cache import CacheEntry

TRIPLE = machine.detect_cpu().triple
MODULE_SOURCE = """
from fusedindex.jit import kernel

@kernel
def double(width):
    return 2 * width
"""
IMPORTING_MODULE_SOURCE = """
from fusedindex.jit import inline, kernel
from fusedindex.jit.intrinsics import INT64, intrinsic
from fusedindex.limits import MAX_FEATURES

@kernel
def double(width):
    return 2 * {expression}

@inline
def get_limit():
    return MAX_FEATURES

@intrinsic
def emit_limit(builder, width):
    return INT64(MAX_FEATURES)
"""


def create_cache_entry():
    """Return an entry of a kernel in this module, without compiling anything."""
    return CacheEntry(source.KernelSource(create_cache_entry, "digest"), 4, ())


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    (tmp_path / "example.py").write_text(MODULE_SOURCE)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def call_kernel(cache_directory, monkeypatch):
    """Return a function from a width to (result, was_compiled), as in a new process."""

    def reload_and_call(width):
        source._hash_directory.cache_clear()
        spec = importlib.util.spec_from_file_location(
            "example", cache_directory.with_name("example.py")
        )
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "example", module)
        spec.loader.exec_module(module)
        with numba.core.event.install_recorder("numba:compile") as compilations:
            return module.double(width), bool(compilations.buffer)

    return reload_and_call


def test_each_code_length_is_compiled_once(call_kernel):
    assert [call_kernel(width) for width in (4, 5, 4, 5)] == [
        (8, True),
        (10, True),
        (8, False),
        (10, False),
    ]


@pytest.mark.parametrize("fault", ["foreign", "empty", "truncated", "flipped"])
def test_a_corrupt_file_is_recompiled_and_replaced(call_kernel, cache_directory, fault):
    call_kernel(4)
    [other_path] = cache_directory.rglob("*.kernel")
    call_kernel(5)
    [path] = set(cache_directory.rglob("*.kernel")) - {other_path}
    flipped = bytearray(content := path.read_bytes())
    flipped[len(content) // 3] ^= 1
    corrupt_contents = {
        "foreign": other_path.read_bytes(),
        "empty": b"",
        "truncated": content[:-1],
        "flipped": flipped,
    }
    path.write_bytes(corrupt_contents[fault])
    assert [call_kernel(5), call_kernel(5)] == [(10, True), (10, False)]


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (source, "__version__", "another release"),
        (llvmlite, "__version__", "0.1"),
        (machine, "detect_cpu", lambda: machine.Cpu(TRIPLE, "generic", "")),
    ],
)
def test_the_cache_key_covers_versions_and_the_cpu(call_kernel, monkeypatch, owner, name, value):
    call_kernel(4)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, value)
        assert call_kernel(4) == (8, True)
    assert call_kernel(4) == (8, False)


def test_a_full_disk_leaves_no_file(call_kernel, cache_directory, monkeypatch):
    def write_half(path, content, write=Path.write_bytes):
        write(path, content[: len(content) // 2])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert call_kernel(4) == (8, True)
    assert not [path for path in cache_directory.rglob("*") if path.is_file()]


def test_an_edited_kernel_is_compiled_again(call_kernel, cache_directory):
    call_kernel(4)
    cache_directory.with_name("example.py").write_text(MODULE_SOURCE.replace("2 *", "30 *"))
    assert call_kernel(4) == (120, True)


@pytest.mark.parametrize("expression", ["MAX_FEATURES", "get_limit()", "emit_limit(width)"])
def test_the_cache_key_covers_imported_constants(
    call_kernel, cache_directory, monkeypatch, expression
):
    module_source = IMPORTING_MODULE_SOURCE.format(expression=expression)
    cache_directory.with_name("example.py").write_text(module_source)
    monkeypatch.setattr(limits, "MAX_FEATURES", 3)
    assert [call_kernel(4), call_kernel(4)] == [(6, True), (6, False)]
    monkeypatch.setattr(limits, "MAX_FEATURES", 5)
    assert call_kernel(4) == (10, True)


def test_a_kernel_loads_without_a_writable_directory(call_kernel, cache_directory):
    cache_directory.touch()
    assert [call_kernel(4), call_kernel(4)] == [(8, True), (8, True)]


def test_a_read_only_install_uses_the_cache_of_the_user(call_kernel, cache_directory, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_directory))
    cache_directory.with_name("__pycache__").touch()
    assert [call_kernel(4), call_kernel(4)] == [(8, True), (8, False)]
    assert len(list(cache_directory.glob("fusedindex/*.kernel"))) == 1


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("variable", ["NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"])
def test_relative_cache_directories_are_ignored(tmp_path, monkeypatch, variable, is_frozen):
    working_directory, home = tmp_path / "working", tmp_path / "home"
    working_directory.mkdir()
    monkeypatch.chdir(working_directory)
    monkeypatch.setattr(sys, "frozen", is_frozen, raising=False)
    monkeypatch.setattr(sys.modules[__name__], "__file__", "package/module.py")
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv(variable, "relative")
    monkeypatch.setenv("USERPROFILE", os.environ["HOME"])
    entry = create_cache_entry()
    entry.write(b"object code")
    assert list(working_directory.iterdir()) == []
    assert entry.read() == (None if variable == "HOME" else b"object code")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no FIFOs")
def test_a_fifo_in_the_cache_is_a_miss(cache_directory):
    entry = create_cache_entry()
    entry.write(b"object code")
    [path] = cache_directory.iterdir()
    path.unlink()
    os.mkfifo(path)
    assert entry.read() is None


def test_the_digest_of_a_sourceless_package_covers_its_bytecode(tmp_path, monkeypatch):
    def hash_package(name, source_code):
        directory = tmp_path / name
        directory.mkdir()
        source_path = tmp_path / "module.py"
        source_path.write_text(source_code)
        py_compile.compile(source_path, directory / "module.pyc")
        monkeypatch.syspath_prepend(tmp_path)
        return source._hash_directory(directory, name)

    source_code = "def select(values): return values[1:2] in {'a', 'b'}"
    digest = hash_package("sourceless_original", source_code)
    assert hash_package("sourceless_copy", source_code) == digest
    assert hash_package("sourceless_edited", source_code.replace("1:2", "1:3")) != digest


def test_concurrent_processes_ignore_a_corrupt_numba_cache(run_python, cache_directory):
    options = {
        "cwd": cache_directory.parent,
        "env": os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)},
    }
    numba_cache_script = """
    import numba, example
    function = example.double.source.function
    for width in (4, 5):
        numba.njit(cache=True)(function).compile((numba.types.literal(width),))
    """
    run_python(numba_cache_script, **options)
    shutil.copy(*sorted(cache_directory.rglob("*.nbc")))

    def call_in_subprocess(width):
        return run_python(f"import example; print(example.double({width}))", **options)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(call_in_subprocess, [4, 5, 5, 4])) == [["8"], ["10"], ["10"], ["8"]]

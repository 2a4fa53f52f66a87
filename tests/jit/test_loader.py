"""When the compiler fails, an optional kernel is skipped and a required one raises KernelError."""

import os
import sys

import numba
import pytest

from fusedindex.errors import KernelError
from fusedindex.jit import KernelSpec, LoadPolicy, background, import_kernel_module, kernel, loader

requires_shell = pytest.mark.skipif(os.name == "nt", reason="the mock compiler is a shell script")


def multiply_by_two(width):
    return 2 * width


@pytest.fixture
def unloaded_kernel(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    return kernel(multiply_by_two)


@pytest.fixture
def set_compiler_script(monkeypatch, tmp_path):
    """Return a function that replaces the compiler process by a shell command."""

    def set_script(command):
        path = tmp_path / "compiler"
        path.write_text(f"#!/bin/sh\n{command}\n")
        path.chmod(0o755)
        monkeypatch.setattr(background, "find_interpreter", lambda: path)

    return set_script


def wait_for_compiler(spec):
    return loader._jobs[spec._loader].result(timeout=60)


@requires_shell
@pytest.mark.parametrize(
    ("command", "cause"), [("kill -KILL $$", "status -9"), ("exec sleep 60", "timed out")]
)
def test_a_killed_compiler_affects_only_optional_callers(
    unloaded_kernel, set_compiler_script, monkeypatch, caplog, command, cause
):
    set_compiler_script(command)
    monkeypatch.setattr(background, "COMPILER_TIMEOUT_SECONDS", 0.5)
    caplog.set_level("INFO", "fusedindex")
    spec = KernelSpec(unloaded_kernel, 4, ())
    policy = LoadPolicy(lambda width: [spec])
    assert not policy.try_load(4, 1)
    wait_for_compiler(spec)
    assert not policy.try_load(4, 1)
    assert cause in caplog.text
    assert unloaded_kernel(4) == 8


@requires_shell
@pytest.mark.parametrize("command", ["exit 1", "echo not object code"])
def test_a_failed_compiler_process_is_replaced_by_this_one(
    unloaded_kernel, set_compiler_script, command
):
    set_compiler_script(command)
    spec = KernelSpec(unloaded_kernel, 4, ())
    spec.start_compiler()
    wait_for_compiler(spec)
    assert spec.load_if_compiled()
    assert unloaded_kernel(4) == 8


@requires_shell
def test_a_required_kernel_stops_waiting_for_a_hung_compiler(
    unloaded_kernel, set_compiler_script, monkeypatch, tmp_path
):
    set_compiler_script("while [ ! -e stop ]; do sleep 0.05; done")
    monkeypatch.setattr(loader, "JOB_TIMEOUT_SECONDS", 0.1)
    spec = KernelSpec(unloaded_kernel, 4, ())
    spec.start_compiler()
    try:
        assert unloaded_kernel(4) == 8
        assert not loader._jobs[spec._loader].done()
    finally:
        (tmp_path / "stop").touch()
        wait_for_compiler(spec)


def test_waiting_for_another_thread_times_out(unloaded_kernel, monkeypatch):
    monkeypatch.setattr(loader, "LOAD_TIMEOUT_SECONDS", 0.1)
    with loader._llvm_lock, pytest.raises(KernelError, match="timed out"):
        unloaded_kernel(4)


def test_disabled_jit_is_reported_without_a_compiler_process(unloaded_kernel, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    assert not LoadPolicy(lambda width: [KernelSpec(unloaded_kernel, width, ())]).try_load(4, 60)
    with pytest.raises(KernelError, match=r"NUMBA_DISABLE_JIT.*no Python executable"):
        unloaded_kernel(4)


def test_a_failed_import_is_not_repeated():
    attempted_widths = []

    def list_kernels(width):
        attempted_widths.append(width)
        return import_kernel_module("missing_module")

    policy = LoadPolicy(list_kernels)
    assert [policy.try_load(4, 60), policy.try_load(4, 60)] == [False, False]
    assert attempted_widths == [4]

"""On a cache miss, a child process compiles an optional kernel, and the caller does not wait."""

import os
import time

import pytest

MODULE_SOURCE = """
import os, sys, time
from pathlib import Path
from fusedindex.jit import KernelSpec, LoadPolicy, kernel

@kernel
def double(width):
    return 2 * width

policy = LoadPolicy(lambda width: [KernelSpec(double, width, ())])

def wait_and_call():
    while not policy.try_load(4, 1):
        time.sleep(0.01)
    return double(4)

# The compiler process blocks until the test creates the file "unblock".
while sys.flags.safe_path and not Path(__file__).with_name("unblock").exists():
    time.sleep(0.01)
"""


@pytest.fixture
def run_statements(run_python, tmp_path):
    """Return a function that runs statements after importing MODULE_SOURCE, with an empty cache."""
    (tmp_path / "example.py").write_text(MODULE_SOURCE)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    def run_script(*statements):
        script = "\n".join(["from example import *", *statements])
        return run_python(script, cwd=tmp_path, env=environment)

    yield run_script
    (tmp_path / "unblock").touch()


def test_a_compiler_that_outlives_its_parent_fills_the_cache(run_statements, tmp_path):
    assert run_statements("print(policy.try_load(4, 1)); time.sleep(0.5)") == ["False"]
    (tmp_path / "unblock").touch()
    deadline = time.monotonic() + 120
    while not any(tmp_path.glob("cache/*.kernel")) and time.monotonic() < deadline:
        time.sleep(0.05)
    statement = "print(policy.try_load(4, 0.1), double(4), 'numba' in sys.modules)"
    assert run_statements(statement) == ["True", "8", "False"]


def test_a_kernel_loads_without_a_writable_directory(run_statements, tmp_path):
    (tmp_path / "cache").touch()
    (tmp_path / "unblock").touch()
    assert run_statements("print(wait_and_call(), 'numba' in sys.modules)") == ["8", "False"]


def test_a_kernel_compiles_in_process_if_no_child_can_start(run_statements):
    output = run_statements("sys.frozen = True", "print(wait_and_call(), 'numba' in sys.modules)")
    assert output == ["8", "True"]


def test_a_job_that_is_slower_without_the_kernel_waits_for_it(run_statements):
    assert run_statements("print(policy.try_load(4, 60))") == ["True"]


def test_disabled_jit_does_not_reach_the_compiler_process(run_statements, tmp_path):
    (tmp_path / "unblock").touch()
    assert run_statements("os.environ['NUMBA_DISABLE_JIT'] = '1'", "print(double(4))") == ["8"]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no fork")
def test_parent_and_child_load_a_kernel_after_a_fork_during_compilation(run_statements):
    fork_statement = "policy.try_load(4, 1); child = os.fork(); Path('unblock').touch()"
    exit_statement = "os.waitpid(child, 0) if child else os._exit(0)"
    assert run_statements(
        fork_statement, "os.write(1, b'%d ' % wait_and_call())", exit_statement
    ) == ["8", "8"]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no fork")
def test_a_fork_times_out_on_a_blocked_compilation_and_the_child_falls_back(run_statements):
    output = run_statements(
        "from fusedindex.jit import importing, loader",
        "importing.FORK_TIMEOUT_SECONDS = 0.1",
        "with loader._llvm_lock:",
        "    if not (child := os.fork()):",
        "        print(policy.try_load(4, 60), flush=True)",
        "        os._exit(0)",
        "    os.waitpid(child, 0)",
        "print(policy.try_load(4, 60))",
    )
    assert output == ["False", "True"]

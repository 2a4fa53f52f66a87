"""What the benchmarks share: interleaved timing, the machine's description, and Markdown tables."""

import statistics
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding as llvm

from fusedindex.jit import policy
from fusedindex.parallel import get_cpu_count

CPU_FEATURES = ("popcnt", "avx2", "avx512f", "avx512vpopcntdq", "neon")
CLI_PATH = Path(sys.executable).with_name("fusedindex")


def describe_machine():
    """Return one line with the CPU, its core count and the library versions."""
    import faiss

    host_features = llvm.get_host_cpu_features()
    features = " ".join(name for name in CPU_FEATURES if host_features.get(name))
    cpu = f"{llvm.get_host_cpu_name()} ({features})"
    simd_level = faiss.SIMDConfig.get_level_name()
    versions = ", ".join(f"{name} {version(name)}" for name in ("faiss-cpu", "numba", "numpy"))
    return f"{cpu}, {get_cpu_count()} cores, FAISS at {simd_level}; {versions}"


def use_kernels():
    """Make the first call load its kernels, which a long-running process has done already."""
    policy.LOAD_SECONDS = 0
    policy.COMPILE_SECONDS = 0


def get_private_bytes(process):
    """Return the resident memory of the psutil `process`, without its memory-mapped files."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def run_command(*command):
    subprocess.run(command, check=True, capture_output=True)


def call_for_each(function, arguments):
    """Call `function` on each of `arguments`, to time one query at a time."""
    for argument in arguments:
        function(argument)


def measure_seconds(call, clock=time.perf_counter):
    """Return the seconds of `call()` on `clock`."""
    start = clock()
    call()
    return clock() - start


def measure_medians(*calls, rounds=5, warm_up=True, clock=time.perf_counter):
    """Return the median seconds of each of `calls`, interleaved so that noise affects all alike."""
    if warm_up:
        for call in calls:
            call()
    seconds_by_round = [[measure_seconds(call, clock) for call in calls] for _ in range(rounds)]
    return [statistics.median(seconds) for seconds in zip(*seconds_by_round, strict=True)]


def format_duration(seconds):
    if seconds >= 1:
        return f"{seconds:.3g} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} µs"


def format_query_time(our_seconds, peer_seconds, query_count):
    """Return our time for one of `query_count` queries, and the speed-up over the peer."""
    return f"{format_duration(our_seconds / query_count)} ({peer_seconds / our_seconds:.1f}x)"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names):
    print()
    print_row(*names)
    print_row(*["---"] * len(names))

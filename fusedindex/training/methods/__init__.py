"""The `Method` protocol, and the registry of named methods.

Cheap to import, because opening an index imports it: a method's module is loaded on first use.
An index saves a method by its name, or by class name and fields, so none of these may be renamed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from fusedindex.encoding.projection import Hashes
from fusedindex.errors import InputError
from fusedindex.hashing.sample import Sample
from fusedindex.metrics import DistanceHistogram
from fusedindex.types import Progress

if TYPE_CHECKING:
    from fusedindex.training.task import Task

# Each value is "module:factory". The module is in `training`, and the factory takes no arguments.
METHODS = {
    "auto": "auto:Auto",
    "fusion": "methods.pooled:Fusion",
    "reliability": "methods.pooled:create_reliability_method",
    "ndom": "methods.pooled:create_ndom_method",
    "random": "methods.pooled:create_random_method",
    "lsh": "methods.pooled:create_lsh_method",
    "itq": "methods.pooled:create_itq_method",
    "spectral": "methods.pooled:create_spectral_method",
    "mfkh": "methods.multiview:Mfkh",
    "mfh": "methods.multiview:Mfh",
    "chms": "methods.multiview:Chms",
}

type Refit = Callable[[Sample], tuple[Hashes, ...]]


@dataclass(frozen=True)
class FitResult:
    """The result of `Method.fit`.

    parts: hashes with exactly the requested number of bits in total.
    summary: JSON-serializable entries for `info()`.
    refit: for a method with model selection, fits the selected model to another sample.
    holdout_ranking: how the code ranked held-out items, if the method measured that.
    task: the task, if the method inferred it.
    """

    parts: tuple[Hashes, ...]
    summary: dict[str, Any] = field(default_factory=dict)
    refit: Refit | None = None
    holdout_ranking: DistanceHistogram | None = None
    task: Task | None = None


@runtime_checkable
class Method(Protocol):
    """An algorithm that learns a code."""

    @property
    def name(self) -> str:
        """The name that `info()` shows."""
        ...

    @property
    def max_items(self) -> int:
        """The maximum size of the sample that is passed to `fit`."""
        ...

    def fit(
        self, sample: Sample, n_bits: int, rng: np.random.Generator, progress: Progress
    ) -> FitResult:
        """Learn a code of `n_bits` bits from `sample`."""
        ...


def resolve_method(method: str | Method) -> Method:
    """Return the method named `method`, or `method` itself if it is a method object."""
    if isinstance(method, Method):
        return method
    if not isinstance(method, str) or method not in METHODS:
        raise InputError(f"unknown method {method!r}: expected one of {', '.join(METHODS)}")
    module_name, factory_name = METHODS[method].split(":")
    module = import_module(f"fusedindex.training.{module_name}")
    factory: Callable[[], Method] = getattr(module, factory_name)
    return factory()


def validate_bit_count(method_name: str, n_bits: int, max_bits: int, reason: str) -> None:
    """Raise an `InputError` that gives `reason` if `n_bits` exceeds `max_bits`."""
    if n_bits > max_bits:
        raise InputError(
            f"{method_name} can give at most {max_bits} bits here, not {n_bits}: {reason}"
        )

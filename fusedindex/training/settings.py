"""The parameters of a training run. Cheap to import, because `link` needs none of the solvers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fusedindex.encoding.quantization import Quantizer
from fusedindex.errors import InputError
from fusedindex.training.methods import Method


@dataclass(frozen=True)
class TrainingSettings:
    """The parameters of `fit_model`.

    open_set: whether searches will meet unseen classes, or None if that is unknown.
    keep_features: whether to fit quantizers and a scorer too.
    quantizers: existing quantizers, for the features that an index already stores.
    """

    method: Method
    n_bits: int
    seed: int
    open_set: bool | None
    keep_features: bool
    threads: int
    quantizers: Mapping[str, Quantizer] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.open_set not in (None, True, False):
            raise InputError(f"open_set must be True, False or None, but is {self.open_set!r:.80}")

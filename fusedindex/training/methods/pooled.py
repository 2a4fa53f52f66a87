"""The framework of Jhuo et al.: hash families fill a pool, and a selector chooses the code's bits.

`fusion` and the baselines are configurations of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil
from numbers import Integral, Real

import numpy as np

from fusedindex.encoding.projection import Hashes
from fusedindex.errors import InputError
from fusedindex.hashing.bit_selection import (
    DominantSets,
    MostReliable,
    Pool,
    RandomShares,
    Selector,
    SimilarityPreserving,
)
from fusedindex.hashing.families import Family, Itq, Lsh, Spectral
from fusedindex.hashing.sample import Sample
from fusedindex.limits import MAX_BITS
from fusedindex.training.methods import FitResult, validate_bit_count
from fusedindex.types import Progress

MIN_DEFAULT_POOL_BITS = 512  # for each family on each feature
MIN_DEFAULT_POOL_SIZE = 3072  # the paper's, on six features: fewer features need as many candidates
MAX_POOL_BITS = 4 * MAX_BITS
MAX_FUSION_PARAMETER = 100


@dataclass(frozen=True)
class Pooled:
    """Any hash families with any selector.

    families: the generators of the candidate bits.
    selector: chooses the code's bits. With None, the single family generates the code directly.
    pool_bits: the bits requested from each family on each feature. The default is 512, or more if
        the pool would otherwise be smaller than 3,072 bits or twice the code.
    per_feature: with False, each family gets all features at once.
    name: the name that `info()` shows.
    max_items: the maximum size of the training sample.
    """

    families: Sequence[Family] = (Lsh(),)
    selector: Selector | None = DominantSets()  # noqa: RUF009 (it is frozen)
    pool_bits: int | None = None
    per_feature: bool = True
    name: str = "custom"
    max_items: int = 20_000

    def __post_init__(self) -> None:
        pool_bits = self.pool_bits
        is_in_range = isinstance(pool_bits, Integral) and 0 < pool_bits <= MAX_POOL_BITS
        if pool_bits is not None and not is_in_range:
            raise InputError(f"pool_bits must be from 1 to {MAX_POOL_BITS}, but got {pool_bits!r}")
        if not self.families or (self.selector is None and len(self.families) > 1):
            raise InputError("a method needs one hash family, or several and a selector")

    def fit(
        self, sample: Sample, n_bits: int, rng: np.random.Generator, progress: Progress
    ) -> FitResult:
        if self.selector is None:
            return FitResult((self.families[0].hashes(sample, n_bits, rng),))

        sources = list(map(sample.select_feature, sample.arrays)) if self.per_feature else [sample]
        jobs = [(family, source) for family in self.families for source in sources]
        step_count = len(jobs) + 1
        min_pool_size = max(MIN_DEFAULT_POOL_SIZE, 2 * n_bits)
        pool_bits = self.pool_bits or max(MIN_DEFAULT_POOL_BITS, ceil(min_pool_size / len(jobs)))
        parts: list[Hashes] = []
        for step, (family, source) in enumerate(jobs):
            progress("training", step, step_count)
            parts.append(family.hashes(source, pool_bits, rng))

        pool = Pool.from_parts(sample, parts)
        pool_size = pool.bits.shape[1]
        if pool_size < n_bits:
            raise InputError(f"the pool has {pool_size} usable bits, but the code needs {n_bits}")
        selected = pool.take_bits(self.selector.select(pool, n_bits, rng))
        progress("training", step_count, step_count)
        return FitResult(selected.parts, {"pool_bits": pool_size})


def Fusion(
    *,
    pool_bits: int | None = None,
    false_positive_weight: float = 0.5,
    false_negative_weight: float = 0.5,
    reliability_scale: float = 1.5,
    information_scale: float = 4.0,
) -> Pooled:
    """The method of Jhuo et al.: an LSH pool per feature, bit reliability and dominant sets.

    pool_bits: see `Pooled`.
    false_positive_weight, false_negative_weight: of the two error rates, in a bit's reliability.
    reliability_scale: how strongly unreliable bits are penalized.
    information_scale: how strongly the mutual information between bits is penalized.
    """
    parameters = false_positive_weight, false_negative_weight, reliability_scale, information_scale
    if not all(
        isinstance(value, Real) and 0 <= value <= MAX_FUSION_PARAMETER for value in parameters
    ):
        raise InputError(
            f"Fusion's weights and scales must be from 0 to {MAX_FUSION_PARAMETER}, "
            f"but got {parameters}"
        )
    return Pooled((Lsh(),), DominantSets(*parameters), pool_bits, name="fusion")


class _ItqMethod(Pooled):
    """ITQ without a selector, which rejects too long a code before it trains."""

    def fit(
        self, sample: Sample, n_bits: int, rng: np.random.Generator, progress: Progress
    ) -> FitResult:
        reason = "each bit needs a column of the features and a training item"
        validate_bit_count(self.name, n_bits, Itq().get_max_bits(sample), reason)
        return super().fit(sample, n_bits, rng, progress)


# The baselines: one family without a selector, or the paper's pool with another selector.
create_lsh_method = partial(Pooled, [Lsh()], None, name="lsh")
create_itq_method = partial(_ItqMethod, [Itq()], None, name="itq", max_items=10_000)
create_spectral_method = partial(Pooled, [Spectral()], None, name="spectral", max_items=10_000)
create_reliability_method = partial(Pooled, [Lsh()], MostReliable(), name="reliability")
create_ndom_method = partial(Pooled, [Lsh()], SimilarityPreserving(), name="ndom", max_items=5_000)
create_random_method = partial(Pooled, [Lsh()], RandomShares(), name="random")

"""The options of a search, and the items that it may return."""

import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from fusedindex.errors import InputError
from fusedindex.items.filters import Condition
from fusedindex.items.queries import RowScanner
from fusedindex.items.snapshot import Snapshot
from fusedindex.types import Bits
from fusedindex.validation import check_integer, check_recall


class SearchOptions(NamedTuple):
    """The validated arguments of `FusedIndex.search` that have these names."""

    k: int
    offset: int = 0
    rescore: bool | None = None
    recall: float | None = None
    weights: Mapping[str, float] | None = None
    min_probability: float | None = None


def check_search_options(
    k: object,
    offset: object,
    rescore: bool | None,
    recall: object,
    weights: object,
    min_probability: object,
) -> SearchOptions:
    """Validate a caller's arguments, as far as that needs no index."""
    return SearchOptions(
        check_integer(k, "k", 1),
        check_integer(offset, "offset", 0),
        rescore,
        check_recall(recall),
        None if weights is None else _check_weights(weights),
        None if min_probability is None else _check_number(min_probability, "min_probability", 1),
    )


def _check_weights(weights: object) -> dict[str, float]:
    if not isinstance(weights, Mapping):
        raise InputError(f"weights must map feature names to numbers, but is {weights!r:.80}")
    checked = {name: _check_number(value, f"weights[{name!r}]") for name, value in weights.items()}
    if not (largest := max(checked.values(), default=0)):
        raise InputError(f"weights must be above 0 for some feature, but is {weights!r:.80}")
    return {name: value / largest for name, value in checked.items()}


def _check_number(value: object, name: str, maximum: float = sys.float_info.max) -> float:
    if isinstance(value, int | float | np.integer | np.floating) and 0 <= value <= maximum:
        return float(value)
    expected = "from 0 to 1" if maximum == 1 else "finite, and 0 or more"
    raise InputError(f"{name} must be a number that is {expected}, but is {value!r:.80}")


class SearchScope:
    """The items of `snapshot` that meet `conditions`.

    create_scanner: is called at most once, and not for a query that needs no scan.
    """

    __slots__ = ("_count", "_create_scanner", "_scanner", "conditions", "snapshot", "threads")

    def __init__(
        self,
        snapshot: Snapshot,
        conditions: tuple[Condition, ...],
        threads: int,
        create_scanner: Callable[[Snapshot, tuple[Condition, ...]], RowScanner] | None = None,
    ) -> None:
        self.snapshot = snapshot
        self.conditions = conditions
        self.threads = threads
        self._create_scanner = create_scanner
        self._scanner: RowScanner | None = None
        self._count: int | None = None

    @property
    def scanner(self) -> RowScanner:
        if self._scanner is None:
            create = self._create_scanner
            self._scanner = (
                create(self.snapshot, self.conditions)
                if create
                else self.snapshot.get_scanner(self.conditions, self.threads)
            )
        return self._scanner

    @property
    def mask(self) -> Bits | None:
        """Which rows are in the scope. None stands for all."""
        return self.snapshot.get_mask(self.conditions)

    @property
    def count(self) -> int:
        if self._count is None:
            mask = self.mask
            self._count = self.snapshot.row_count if mask is None else int(np.count_nonzero(mask))
        return self._count

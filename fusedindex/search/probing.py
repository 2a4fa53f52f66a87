"""Search at a given recall in one partitioned target: by a calibrated probe, or else exactly.

A mask may be correlated with the codes, so it may change a probe's recall. The probe therefore
ignores the mask, and its hits are filtered afterwards. If fewer than k remain, the query is probed
for K > k hits at a recall of 1 - (1 - recall) k / K. That misses no more hits than `recall` permits
of k, so the guarantee holds even if every miss is an allowed code.
"""

from typing import NamedTuple, cast

from fusedindex.limits import MAX_BITS
from fusedindex.search.loading import import_numba_scan
from fusedindex.search.recall import ProbeParameters
from fusedindex.search.target import EMPTY_KEY, NO_BITMAP, ROW_MASK, ScanTarget
from fusedindex.types import Array, Bits, Codes, Distances, Rows


class _Attempt(NamedTuple):
    """One probe for `probed_k` hits, of which the first `usable_k` have the required recall."""

    probed_k: int
    usable_k: int
    stages: Array


class Probe:
    """Searches `target` for `k` hits at `recall`.

    allowed: the mask of `target`, indexed by row, or None.
    attempts: the probes to try in order. It is empty if `parameters` cannot provide `recall`.
    """

    def __init__(
        self,
        target: ScanTarget,
        allowed: Bits | None,
        parameters: ProbeParameters,
        k: int,
        recall: float,
    ) -> None:
        self._target = target
        self._unmasked_target = target._replace(allowed_bitmap=NO_BITMAP)
        self._allowed = allowed
        self._k = k
        self.attempts: list[_Attempt] = []

        def add_attempt(k_index: int, usable_k: int, required_recall: float) -> None:
            stages = parameters.compute_stages(k_index, usable_k, required_recall)
            if stages is not None:
                self.attempts.append(_Attempt(calibrated_ks[k_index], usable_k, stages))

        calibrated_ks = parameters.ks.tolist()
        k_indices = [index for index, probed_k in enumerate(calibrated_ks) if probed_k >= k]
        if k_indices:
            add_attempt(k_indices[0], k, recall)
        if allowed is not None:
            for k_index, probed_k in enumerate(calibrated_ks):
                if probed_k > k:
                    add_attempt(k_index, probed_k, 1 - (1 - recall) * k / probed_k)

    def try_search_single(self, query: Codes) -> tuple[Distances, Rows] | None:
        """Return one query's (1, k) hits, or None if there is a mask or the first attempt fails."""
        if self._allowed is not None:
            return None
        probed_k, k, stages = self.attempts[0]
        distances, rows = import_numba_scan().probe_single(self._target, query, probed_k, stages)
        if distances.item(0) > MAX_BITS:
            return None
        return (distances, rows) if k == probed_k else (distances[:, :k], rows[:, :k])

    def search_keys(self, queries: Codes, thread_count: int, attempt_index: int = 0) -> Rows:
        """Return the (query_count, k) sorted keys. After the last attempt, the search is exact."""
        numba_scan = import_numba_scan()
        if attempt_index == len(self.attempts):
            keys = numba_scan.search_nearest([self._target], queries, self._k, thread_count)
            return cast(Rows, keys)
        probed_k, usable_k, stages = self.attempts[attempt_index]
        target = self._unmasked_target
        keys = numba_scan.probe_target(target, queries, probed_k, stages, thread_count)
        keys.sort()
        if self._allowed is not None:
            keys = keys[:, :usable_k]
            rows = (keys & ROW_MASK) - target.first_row
            keys[~self._allowed.take(rows, mode="clip")] = EMPTY_KEY
            keys.sort()
        if probed_k > self._k:
            keys = keys[:, : self._k].copy()
        is_incomplete = keys[:, -1] == EMPTY_KEY
        if is_incomplete.any():
            retried = queries[is_incomplete]
            keys[is_incomplete] = self.search_keys(retried, thread_count, attempt_index + 1)
        return cast(Rows, keys)

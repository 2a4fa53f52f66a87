"""The partition of codes into cells and groups of cells, by two levels of k-majority clustering.

Every random draw is seeded, so the same codes give the same partition on any number of threads.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fusedindex import parallel
from fusedindex.limits import MAX_BITS
from fusedindex.search.loading import import_numba_scan
from fusedindex.search.target import DISTANCE_BITS, MAX_FANOUT, ScanTarget, split_keys
from fusedindex.types import Array, Bits, Codes, Rows

_CELL_COUNT_FACTOR = 16  # n codes get this many times sqrt(n) cells
_MAX_CELLS = 1 << 18
_MAX_GROUP_CELLS_FACTOR = 4  # a group's cell count, relative to the mean
_SAMPLES_PER_CELL = 16
_SAMPLES_PER_GROUP = 128
_CANDIDATES_PER_CENTRE = 4  # sampled codes, among which distinct initial centres are chosen
_ITERATION_COUNT = 5
_MAX_VOTES = 255  # per centre, so that one uint64 addition counts the votes on eight bits
_CHUNK_SIZE = 1 << 16  # in codes
# The stages of the probe for a code's nearest cell, which tries more groups the farther that cell
# is: each stage's slack, and its maximum distance as a fraction of the bit count.
_ASSIGNMENT_STAGES = (9, 1 / 14), (15, 1 / 9), (24, 1)

# `is_clustered` compares the mean nearest-neighbour distance with that of independent bits.
_TEST_SAMPLE_SIZE = 4096
_TEST_QUERY_COUNT = 256
_MAX_DISTANCE_RATIO = 0.85

# A sort key is `cell << _CELL_SHIFT | (MAX_BITS - distance from the centre) << _ROW_BITS | row`.
_ROW_BITS = 31
_CELL_SHIFT = _ROW_BITS + DISTANCE_BITS

# The saved name of each field of `Partition`, in order.
_ARRAY_NAMES = ("rows", "positions", "centres", "radii", "starts", "groups", "group_starts")


class Partition(NamedTuple):
    """The cells of a store. `ScanTarget` describes the order of the codes, and the other fields.

    positions: int32, the position of each row, which is the inverse of `rows`.
    """

    rows: Array
    positions: Array
    cell_centres: Codes
    cell_radii: Array
    cell_starts: Array
    group_centres: Codes
    group_starts: Array

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array], code_count: int, width: int) -> Partition:
        """Return the partition in untrusted `arrays`, as `to_arrays` names them.

        Raises ValueError unless they keep a kernel within the bounds of `code_count` codes.
        """
        if set(arrays) != set(_ARRAY_NAMES):
            raise ValueError(
                f"the partition has the arrays {sorted(arrays)}, expected {sorted(_ARRAY_NAMES)}"
            )
        partition = Partition(*(arrays[name] for name in _ARRAY_NAMES))
        cell_count = len(partition.cell_centres)
        group_count = len(partition.group_centres)
        expected_types = {
            "rows": ("int32", (code_count,)),
            "positions": ("int32", (code_count,)),
            "centres": ("uint8", (cell_count, width)),
            "radii": ("int32", (cell_count,)),
            "starts": ("int32", (cell_count + 1,)),
            "groups": ("uint8", (group_count, width)),
            "group_starts": ("int32", (group_count + 1,)),
        }
        for name, array in arrays.items():
            dtype, shape = expected_types[name]
            if array.dtype != dtype or array.shape != shape:
                raise ValueError(
                    f"the partition's {name} are {array.dtype} {array.shape}, "
                    f"expected {dtype} {shape}"
                )
        if not (
            0 < group_count <= MAX_FANOUT
            and _is_valid_offsets(partition.cell_starts, code_count, max_size=code_count)
            and _is_valid_offsets(partition.group_starts, cell_count, max_size=MAX_FANOUT)
            # As unsigned integers, negative indices are too large.
            and partition.rows.view(np.uint32).max() < code_count
            and partition.positions.view(np.uint32).max() < code_count
        ):
            raise ValueError("the partition points outside its codes")
        return partition

    def to_arrays(self) -> dict[str, Array]:
        return dict(zip(_ARRAY_NAMES, self, strict=True))

    def create_target(self, codes: Codes, first_row: int, allowed: Bits | None) -> ScanTarget:
        """Return the target for `codes` in their stored order. `allowed` is indexed by row."""
        target = ScanTarget(
            codes,
            first_row,
            rows=self.rows,
            cell_centres=self.cell_centres,
            cell_radii=self.cell_radii,
            cell_starts=self.cell_starts,
            group_centres=self.group_centres,
            group_starts=self.group_starts,
        )
        if allowed is None:
            return target
        # Scattering is slow, so only the less frequent value of the mask is scattered.
        minority_value = 2 * np.count_nonzero(allowed) < len(allowed)
        position_mask = np.full(len(allowed), not minority_value)
        position_mask[self.positions[np.flatnonzero(allowed == minority_value)]] = minority_value
        return target.with_mask(position_mask)


def _is_valid_offsets(offsets: Array, total: int, max_size: int) -> bool:
    """Return whether `offsets` divides `range(total)` into ranges of 1 to `max_size` elements."""
    sizes = np.diff(offsets.astype(np.int64))
    has_valid_sizes = np.all((sizes > 0) & (sizes <= max_size))
    return bool(offsets[0] == 0 and offsets[-1] == total and has_valid_sizes)


def is_clustered(codes: Codes) -> bool:
    """Return whether `codes` have much nearer neighbours than codes of independent bits would."""
    rng = np.random.default_rng(0)
    sample = _sample_codes(codes, _TEST_SAMPLE_SIZE, rng)
    bit_means = np.unpackbits(sample, axis=1).mean(axis=0, dtype=np.float32)
    independent_bits = rng.random((len(sample), len(bit_means)), np.float32) < bit_means

    def compute_mean_distance(codes: Codes) -> float:
        _, distances = _assign_centres(codes[:_TEST_QUERY_COUNT], codes[_TEST_QUERY_COUNT:])
        return float(distances.mean())

    baseline_distance = compute_mean_distance(np.packbits(independent_bits, axis=1))
    return compute_mean_distance(sample) <= _MAX_DISTANCE_RATIO * baseline_distance


def build_partition(codes: Codes, sorted_codes: Codes, thread_count: int) -> Partition:
    """Return the partition of `codes`, and write them to `sorted_codes` in its order."""
    centres = _fit_cell_centres(codes, thread_count)
    keys = _compute_sort_keys(codes, centres, thread_count)
    keys.sort()
    rows = keys.astype(np.int32) & (1 << _ROW_BITS) - 1
    positions = np.empty_like(rows)

    def permute_chunk(start: int) -> None:
        chunk = slice(start, start + _CHUNK_SIZE)
        chunk_rows = rows[chunk]
        codes.take(chunk_rows, axis=0, out=sorted_codes[chunk], mode="clip")
        positions[chunk_rows] = np.arange(start, start + len(chunk_rows), dtype=np.int32)

    parallel.run_jobs(permute_chunk, range(0, len(codes), _CHUNK_SIZE), thread_count)

    # Empty cells and groups are dropped.
    cell_starts = keys.searchsorted(np.arange(len(centres.codes)) << _CELL_SHIFT)
    used_cells = np.flatnonzero(np.diff(cell_starts, append=len(codes)))
    cell_starts = cell_starts[used_cells]
    group_starts = used_cells.searchsorted(centres.cell_starts)
    # A cell's first code is its farthest.
    cell_radii = MAX_BITS - (keys[cell_starts] >> _ROW_BITS & (1 << DISTANCE_BITS) - 1)
    return Partition(
        rows=rows,
        positions=positions,
        cell_centres=centres.codes[used_cells],
        cell_radii=cell_radii.astype(np.int32),
        cell_starts=np.append(cell_starts, len(codes)).astype(np.int32),
        group_centres=centres.cell_centres[np.diff(group_starts) > 0],
        group_starts=np.unique(group_starts).astype(np.int32),
    )


def _compute_sort_keys(codes: Codes, centres: ScanTarget, thread_count: int) -> Rows:
    """Assign each code to a cell. Its key sorts by cell, descending centre distance and row."""
    bit_count = 8 * codes.shape[1]
    stages = np.array(
        [(0, slack, bit_count * fraction) for slack, fraction in _ASSIGNMENT_STAGES], np.float64
    )
    keys = np.empty(len(codes), np.int64)

    def assign_chunk(start: int) -> None:
        chunk = codes[start : start + _CHUNK_SIZE]
        hit_keys = import_numba_scan().probe_target(
            centres, chunk, 1, stages, thread_count=1, max_visits=len(centres.cell_radii)
        )
        distances, cells = split_keys(hit_keys[:, 0])
        rows = np.arange(start, start + len(chunk))
        cell_keys = cells << DISTANCE_BITS | (MAX_BITS - distances)
        keys[start : start + _CHUNK_SIZE] = cell_keys << _ROW_BITS | rows

    parallel.run_jobs(assign_chunk, range(0, len(codes), _CHUNK_SIZE), thread_count)
    return keys


def _fit_cell_centres(codes: Codes, thread_count: int) -> ScanTarget:
    """Return a target to probe, whose codes are the cell centres and whose cells are the groups."""
    cell_count = min(_CELL_COUNT_FACTOR * len(codes) ** 0.5, _MAX_CELLS)
    group_count = round(cell_count**0.5)
    group_centres = _fit_k_majority(codes, group_count, _SAMPLES_PER_GROUP)
    sample = _sample_codes(codes, round(_SAMPLES_PER_CELL * cell_count), np.random.default_rng(0))
    labels, _ = _assign_centres(sample, group_centres, thread_count)
    used_groups, sizes = np.unique(labels, return_counts=True)
    members = np.split(sample[np.argsort(labels, kind="stable")], _compute_offsets(sizes)[1:-1])

    def split_group(index: int) -> Codes:
        proportional_count = round(cell_count * sizes[index] / len(sample))
        # Many copies of one code form a huge group, whose share of the cells would be slow to fit.
        centre_count = np.clip(proportional_count, 1, _MAX_GROUP_CELLS_FACTOR * group_count)
        centres = _fit_k_majority(members[index], centre_count, _SAMPLES_PER_CELL)
        _, distances = _assign_centres(centres, group_centres[used_groups[index]][None])
        return centres[np.argsort(-distances, kind="stable")]

    centres_by_group = parallel.run_jobs(split_group, range(len(used_groups)), thread_count)
    return ScanTarget(
        np.vstack(centres_by_group),
        cell_centres=group_centres[used_groups],
        cell_radii=np.full(len(used_groups), MAX_BITS, np.int32),
        cell_starts=_compute_offsets(np.array([len(centres) for centres in centres_by_group])),
        group_centres=group_centres[:1],
        group_starts=np.array([0, len(used_groups)], np.int32),
    )


def _fit_k_majority(codes: Codes, centre_count: int, samples_per_centre: int) -> Codes:
    """Return up to `centre_count` centres, each the bitwise majority of its nearest samples."""
    sample = _sample_codes(codes, centre_count * samples_per_centre, np.random.default_rng(0))
    candidates = sample[: _CANDIDATES_PER_CENTRE * centre_count].view(f"V{codes.shape[1]}")
    _, distinct_indices = np.unique(candidates, return_index=True)
    centres = sample[np.sort(distinct_indices)[:centre_count]]
    for _ in range(_ITERATION_COUNT):
        labels = _assign_centres(sample, centres)[0]
        order = np.argsort(labels, kind="stable")
        used, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
        ranks = np.arange(len(order)) - starts.repeat(sizes)
        voters = sample.take(order[ranks < _MAX_VOTES], axis=0)
        sizes = np.minimum(sizes, _MAX_VOTES)
        bits = np.unpackbits(voters, axis=1).view(np.uint64)
        votes = np.add.reduceat(bits, _compute_offsets(sizes)[:-1]).view(np.uint8)
        centres[used] = np.packbits(votes > (sizes[:, None] // 2).astype(np.uint8), axis=1)
    return centres


def _assign_centres(codes: Codes, centres: Codes, thread_count: int = 1) -> tuple[Array, Array]:
    """Return the uint16 index of each code's nearest centre, and the int32 distance to it."""
    import faiss

    from fusedindex.search.faiss_scan import call_single_threaded

    labels = np.empty((len(codes), 1), np.uint16)
    distances = np.empty((len(codes), 1), np.int32)

    def assign_chunk(start: int) -> None:
        chunk = slice(start, start + _CHUNK_SIZE)
        distances[chunk], labels[chunk] = call_single_threaded(
            faiss.knn_hamming, codes[chunk], centres, 1
        )

    parallel.run_jobs(assign_chunk, range(0, len(codes), _CHUNK_SIZE), thread_count)
    return labels[:, 0], distances[:, 0]


def _compute_offsets(sizes: Array) -> Array:
    """Return the int32 start of each of consecutive ranges of `sizes`, then their total."""
    return np.cumulative_sum(sizes, dtype=np.int32, include_initial=True)


def _sample_codes(codes: Codes, size: int, rng: np.random.Generator) -> Codes:
    return codes.take(rng.choice(len(codes), min(size, len(codes)), replace=False), axis=0)

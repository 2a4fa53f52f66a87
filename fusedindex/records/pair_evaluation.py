"""The precision and recall of links or groups against pairs whose labels are known."""

from dataclasses import dataclass, field

import numpy as np

from fusedindex.errors import InputError, LimitError
from fusedindex.limits import MAX_LINKS
from fusedindex.matching.pairs import Id, pack_pairs, split_by_label, unpack_pairs
from fusedindex.records.group_tables import find_oldest_rows
from fusedindex.records.linked_tables import LinkedTables
from fusedindex.types import Bits, Rows


@dataclass(frozen=True)
class PairEvaluation:
    """How links compare with labelled pairs. A score whose denominator is 0 is None.

    is_complete: whether every pair that the labels do not imply counted as a non-match.
    correct_count: the matches that are linked.
    false_matches: the ids of the non-matches that are linked.
    missed_matches: the ids of the matches that are not linked.
    """

    precision: float | None
    recall: float | None
    f1: float | None
    is_complete: bool
    correct_count: int
    false_matches: list[tuple[Id, Id]] = field(repr=False)
    missed_matches: list[tuple[Id, Id]] = field(repr=False)


def evaluate_links(
    tables: LinkedTables, linked_pairs: Rows, labelled_pairs: Rows, is_complete: bool | None
) -> PairEvaluation:
    """Compare the (n, 2) `linked_pairs` of rows with the sorted (n, 3) `labelled_pairs`.

    is_complete: as for `Links.evaluate_pairs`.
    """
    matches, non_matches = split_by_label(labelled_pairs)
    if not len(matches) and not len(non_matches):
        raise InputError("pairs has no match or non-match to evaluate the links against")
    if is_complete is None:
        is_complete = not len(non_matches)

    groups = None if tables.left_count else find_oldest_rows(linked_pairs, tables.row_count)

    def is_linked(pairs: Rows) -> Bits:
        if groups is None:
            return np.isin(pack_pairs(pairs), pack_pairs(linked_pairs))
        return np.asarray(groups[pairs[:, 0]] == groups[pairs[:, 1]])

    if is_complete:
        predicted_pairs = linked_pairs
        if groups is not None:
            predicted_pairs = _list_group_pairs(groups)
            matches = _list_group_pairs(find_oldest_rows(matches, tables.row_count))
        unlabelled_keys = np.setdiff1d(pack_pairs(predicted_pairs), pack_pairs(matches))
        non_matches = unpack_pairs(np.union1d(unlabelled_keys, pack_pairs(non_matches)))

    false_matches, missed_matches = (
        non_matches[is_linked(non_matches)],
        matches[~is_linked(matches)],
    )
    correct_count = len(matches) - len(missed_matches)
    linked_count = correct_count + len(false_matches)
    return PairEvaluation(
        precision=_divide_counts(correct_count, linked_count),
        recall=_divide_counts(correct_count, len(matches)),
        f1=_divide_counts(2 * correct_count, linked_count + len(matches)),
        is_complete=bool(is_complete),
        correct_count=correct_count,
        false_matches=_list_id_pairs(tables, false_matches),
        missed_matches=_list_id_pairs(tables, missed_matches),
    )


def _list_group_pairs(groups: Rows) -> Rows:
    """Return the sorted (n, 2) pairs of rows that have the same entry in `groups`."""
    rows = groups.argsort(kind="stable")
    sorted_groups = groups[rows]
    positions = np.arange(len(rows))
    later_counts = sorted_groups.searchsorted(sorted_groups, "right") - positions - 1
    if later_counts.sum() > MAX_LINKS:
        raise LimitError(
            f"the groups have {later_counts.sum():,} pairs, but the limit is {MAX_LINKS:,}: "
            "evaluate a sample of labelled matches and non-matches"
        )
    first = positions.repeat(later_counts)
    offsets = np.arange(len(first)) - (later_counts.cumsum() - later_counts)[first]
    return unpack_pairs(np.sort(pack_pairs(np.c_[rows[first], rows[first + 1 + offsets]])))


def _divide_counts(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None


def _list_id_pairs(tables: LinkedTables, pairs: Rows) -> list[tuple[Id, Id]]:
    left_ids, right_ids = tables.get_pair_ids(pairs)
    return list(zip(left_ids.tolist(), right_ids.tolist(), strict=True))

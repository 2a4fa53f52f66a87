"""`Links`, the result of `link`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from fusedindex.conversion import widen_floats
from fusedindex.encoding.model import EncodedItems, Model
from fusedindex.index import FusedIndex
from fusedindex.io.output_file import validate_output_path
from fusedindex.io.table_writer import write_table
from fusedindex.matching.constraints import Constraints
from fusedindex.matching.pairs import Id, LabelledPair
from fusedindex.records.candidates import ScoredPairs
from fusedindex.records.estimates import estimate_quality
from fusedindex.records.explanation_table import JointLogOdds, explain_linked_pair
from fusedindex.records.group_tables import GroupTable, build_assigned_table, build_merged_table
from fusedindex.records.linked_tables import LinkedTables, PairSource
from fusedindex.records.matches import Matches
from fusedindex.records.pair_evaluation import PairEvaluation, evaluate_links
from fusedindex.records.review import write_review_page
from fusedindex.records.scorer import get_record_scorer
from fusedindex.types import Array, Floats, Rows


@dataclass(frozen=True, eq=False)
class LinkState:
    """What the methods of `Links` need of a `link` call. It omits the candidates' comparisons.

    constraints, labelled_pairs, matches: of the rows of `tables`.
    has_one_partner: whether no record may have two matches.
    pairs_paths: the files of the labelled pairs.
    read_items: returns the encoded records at some rows.
    score_candidates: returns the candidates, found and scored again, and the rows of their graph.
    """

    tables: LinkedTables
    model: Model
    constraints: Constraints
    labelled_pairs: Rows
    has_one_partner: bool
    matches: Matches
    joint_log_odds: JointLogOdds
    pairs_paths: list[Path]
    read_items: Callable[[Rows], EncodedItems]
    score_candidates: Callable[[], tuple[ScoredPairs, Rows]]
    get_index: Callable[[], FusedIndex]

    @property
    def input_paths(self) -> list[Path]:
        return [*self.tables.paths, *self.pairs_paths]


@dataclass(frozen=True, eq=False)
class Links:
    """Record `left[i]` matches `right[i]` with `probabilities[i]`, in the order of the left table.

    Within groups, `left` is the oldest record of a group and `right` each of the others.

    left, right: (link_count,) ids.
    probabilities: (link_count,) float32.
    groups: lists of ids with the oldest first, or None for links between two tables.
    merged_groups: with `index`, the id of each group that joined another, and that other's id.
    pairs: every labelled pair, including the answers to `ask`. A match of None is unsure.
    precision, recall: estimates over all linked or grouped pairs, or None for the reason in
        `withheld`.
    columns: each column's share in what separates matches from other candidates.
    """

    left: Array
    right: Array
    probabilities: Floats
    groups: list[list[Id]] | None = field(repr=False)
    merged_groups: list[tuple[Id, Id]] = field(repr=False)
    pairs: list[LabelledPair] = field(repr=False)
    precision: float | None
    recall: float | None
    withheld: str | None
    columns: dict[str, float]
    _state: LinkState = field(repr=False)

    @classmethod
    def from_state(cls, state: LinkState, merged_rows: Rows) -> Self:
        """Return the result for `state`. `merged_rows` are the (n, 2) rows of `merged_groups`."""
        tables, matches = state.tables, state.matches
        groups = None if tables.left_count else matches.list_groups(tables.left.ids_or_rows)
        left_ids, right_ids = tables.get_pair_ids(matches.pairs)
        old_ids, surviving_ids = tables.get_pair_ids(merged_rows)
        estimate = estimate_quality(matches.counts, state.labelled_pairs)
        return cls(
            left=left_ids,
            right=right_ids,
            probabilities=matches.probabilities.astype(np.float32),
            groups=groups,
            merged_groups=list(zip(old_ids.tolist(), surviving_ids.tolist(), strict=True)),
            pairs=tables.list_id_pairs(state.labelled_pairs),
            precision=estimate.precision,
            recall=estimate.recall,
            withheld=estimate.withheld,
            columns=state.model.summary["columns_that_count"],
            _state=state,
        )

    @cached_property
    def index(self) -> FusedIndex:
        """An index of the right table, or of all the records and their groups."""
        return self._state.get_index()

    def __len__(self) -> int:
        return len(self.left)

    def as_columns(self) -> dict[str, Array]:
        """Return one row per link; or for one table, one per record, with its group's oldest id."""
        probabilities = widen_floats(self.probabilities)
        if self.groups is None:
            return {"left": self.left, "right": self.right, "probability": probabilities}
        starts = np.cumsum([0, *(len(group) - 1 for group in self.groups)])[:-1]
        oldest_ids = self.left[starts]
        oldest_probabilities = np.maximum.reduceat(probabilities, starts)
        return {
            "group": np.insert(self.left, starts, oldest_ids),
            "id": np.insert(self.right, starts, oldest_ids),
            "probability": np.insert(probabilities, starts, oldest_probabilities),
        }

    def to_arrow(self) -> pa.Table:
        """Return the table that the command line prints."""
        return pa.table(
            {
                name: pa.array(values, pa.string() if values.dtype == object else None)
                for name, values in self.as_columns().items()
            }
        )

    def assign_groups(self) -> pa.Table:
        """Return all the input rows in order, with all their columns, and then these.

        group: the id of the first record that links connect the row with, or else its own. If an
            id is in both tables, all are qualified, as `source:id`.
        probability: of the row's most probable link, or null if it has none.
        source: for several tables or sources, that of the row.

        If the table has one of those names, the added column gets the prefix `link_`.
        """
        return self._build_group_table(merge=False).collect()

    def merge_groups(self) -> pa.Table:
        """Return one row for each group of `assign_groups`, and then `group` and `record_count`.

        Each column has its most frequent non-empty value, and the oldest record's on a tie.
        """
        return self._build_group_table(merge=True).collect()

    def write_groups(self, path: str | PathLike[str], *, merge: bool = False) -> None:
        """Write `assign_groups`, or with `merge` `merge_groups`, atomically to `path`.

        Its suffix selects CSV, Parquet, JSON Lines or Excel. It must not be one of the inputs.
        """
        table = self._build_group_table(merge)
        write_table(
            table.iter_tables(), len(table), Path(path).expanduser(), self._state.input_paths
        )

    def _build_group_table(self, merge: bool) -> GroupTable:
        tables, pairs = self._state.tables, self._state.matches.pairs
        if merge:
            return build_merged_table(tables, pairs)
        return build_assigned_table(tables, pairs, self.probabilities)

    def write_review(self, path: str | PathLike[str], count: int = 100) -> int:
        """Write an HTML page of up to `count` pairs to label, and return their number.

        The page saves a file of answers, which `link` takes as `pairs`.
        """
        state, page_path = self._state, Path(path).expanduser()
        validate_output_path(page_path, state.input_paths)
        scored, rows = state.score_candidates()
        return write_review_page(
            page_path,
            state.tables,
            state.labelled_pairs,
            scored,
            rows,
            count,
            state.has_one_partner,
        )

    def explain_pair(self, left_id: Id, right_id: Id) -> pa.Table:
        """Return `column`, `left`, `right` and `weight` for any two records, linked or not.

        Each compared column has a row. The rows "prior" and "context" follow, and for a pair
        that a label or a rule decides, an infinite one. The weights add up to the natural log-odds.
        """
        state = self._state
        rows = state.tables.find_pair_rows(left_id, right_id)
        return explain_linked_pair(
            state.tables,
            get_record_scorer(state.model),
            rows,
            state.read_items(rows),
            state.constraints.take_items(rows),
            state.joint_log_odds.get_log_odds(rows),
        )

    def evaluate_pairs(
        self, pairs: PairSource, *, is_complete: bool | None = None
    ) -> PairEvaluation:
        """Compare the links, or all the pairs within the groups, with the labelled `pairs`.

        pairs: as for `link`.
        is_complete: whether `pairs` has all the matches, so that any other link is false. Within
            one table, matches are then transitive. By default it does, unless it has a non-match.
        """
        tables = self._state.tables
        labelled_pairs = tables.parse_labelled_pairs(pairs)
        return evaluate_links(tables, self._state.matches.pairs, labelled_pairs, is_complete)

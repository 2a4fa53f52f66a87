"""The explanation of one pair as a table, for the records of a `link` call or of an index."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from fusedindex.encoding.model import EncodedItems
from fusedindex.errors import InputError
from fusedindex.index import FusedIndex
from fusedindex.io import arrow
from fusedindex.io.cell_text import format_stored_value, to_text_column
from fusedindex.io.options import fold_name
from fusedindex.matching.constraints import Constraints
from fusedindex.matching.pairs import MATCH, NON_MATCH, UNSURE, Id, pack_pairs
from fusedindex.records.candidates import CandidateGraph, ScoredPairs
from fusedindex.records.distinct import get_match_labels
from fusedindex.records.explanation import Explanation, explain_pairs
from fusedindex.records.linked_tables import LinkedTables
from fusedindex.records.row_store import LocalStore
from fusedindex.records.rules import read_constraints
from fusedindex.records.scorer import RecordScorer, get_record_scorer
from fusedindex.records.stored_graph import create_stored_graph
from fusedindex.records.text import assign_columns
from fusedindex.training.trainer import NO_LABELLED_PAIRS
from fusedindex.types import Floats, Rows

_LOG_ODDS_BY_LABEL: dict[float, float] = {MATCH: np.inf, NON_MATCH: -np.inf}


@dataclass(frozen=True, eq=False)
class JointLogOdds:
    """The log-odds that two records alone do not determine: those of labels and of competition.

    rows: the ascending rows of the records of a candidate graph, and `nodes` their nodes.
    keys: (n,) sorted pairs of nodes, from `pack_pairs`.
    values: (n,) float32.
    labelled_pairs: (n, 3), of all the rows.
    """

    rows: Rows
    nodes: Rows
    keys: Rows
    values: Floats
    labelled_pairs: Rows

    @classmethod
    def from_scored_pairs(cls, scored: ScoredPairs, rows: Rows, labelled_pairs: Rows) -> Self:
        records, correction = scored.records, scored.scorer.model.correction
        has_competition = correction is not None and correction.has_competition
        is_kept = has_competition & ~records.constraints.is_required(scored.pairs)
        is_kept |= np.isinf(scored.log_odds)
        values = scored.log_odds[is_kept].astype(np.float32)
        return cls(rows, records.nodes, pack_pairs(scored.pairs[is_kept]), values, labelled_pairs)

    def get_log_odds(self, rows: Rows) -> float:
        """Return the log-odds of the (2,) `rows`, or NaN if their records alone determine it."""
        if not np.isin(rows, self.rows).all():
            is_same_pair = pack_pairs(self.labelled_pairs[:, :2]) == pack_pairs(rows[None])
            return _LOG_ODDS_BY_LABEL.get(
                self.labelled_pairs[is_same_pair, 2].max(initial=UNSURE), np.nan
            )
        key = pack_pairs(self.nodes[self.rows.searchsorted(rows)][None])[0]
        index = self.keys.searchsorted(key)
        is_present = index < len(self.keys) and self.keys[index] == key
        return float(self.values[index]) if is_present else np.nan


def explain_linked_pair(
    tables: LinkedTables,
    scorer: RecordScorer,
    rows: Rows,
    encoded: EncodedItems,
    constraints: Constraints,
    log_odds: float,
) -> pa.Table:
    """Return the table of `Links.explain_pair` for the (2,) `rows` of `tables`.

    encoded, constraints: those of the two records.
    log_odds: the result of `JointLogOdds.get_log_odds`.
    """
    model = scorer.trained_model
    graph = CandidateGraph(
        LocalStore(encoded),
        scorer,
        NO_LABELLED_PAIRS,
        left_count=min(tables.left_count, 1),
        comparator=model.mixture.comparator,
        constraints=constraints,
    )
    records = [tables.left.get_cells(rows[0]), tables.right.get_cells(rows[1] - tables.left_count)]
    pairs = _get_node_pairs(graph, np.arange(2))
    explanation = explain_pairs(
        scorer.pair_scorer, graph.reader.read_pairs(pairs), np.array([log_odds])
    )
    return _build_table(explanation, _find_decision(constraints, log_odds), scorer, records)


def explain_stored_pair(index: FusedIndex, left_id: Id, right_id: Id) -> pa.Table:
    """Return the table of `Links.explain_pair` for two records of `index`.

    The model is the one that `index.duplicates` applies, and the values are the stored metadata.
    """
    snapshot = index.working_copy.snapshot
    if (snapshot.description or {}).get("kind") != "records":
        raise InputError("the index holds no records, so its pairs have no columns to explain")
    scorer = get_record_scorer(snapshot.trained_model)
    model = scorer.trained_model
    try:
        rows = snapshot.get_rows([left_id, right_id])
    except InputError as error:
        if not model.links_two_tables:
            raise
        raise InputError(
            f"{error}: the index of two linked tables holds only the right one, so add the left "
            "one to it, or call Links.explain_pair"
        ) from None

    graph_rows = snapshot.select_rows()
    if model.can_deduplicate(len(snapshot)):
        # The labelled records stay, since a label applies to exact copies too.
        graph_rows = np.union1d(rows, graph_rows[snapshot.get_labelled_pairs(graph_rows)[:, :2]])
    constraints = read_constraints(snapshot, graph_rows)
    graph, pair_scorer, _ = create_stored_graph(
        snapshot, graph_rows, constraints, len(snapshot), index.working_copy.threads
    )

    pairs = _get_node_pairs(graph, graph_rows.searchsorted(rows))
    label = get_match_labels(pairs, graph.records.to_node_labels(graph.labelled_pairs)).item()
    pair_constraints = constraints.take_items(graph_rows.searchsorted(rows))
    decision = _find_decision(pair_constraints, _LOG_ODDS_BY_LABEL.get(label, np.nan))
    metadata = snapshot.read_metadata([left_id, right_id])
    records = [{name: values[side] for name, values in metadata.items()} for side in range(2)]
    explanation = explain_pairs(pair_scorer, graph.reader.read_pairs(pairs))
    return _build_table(explanation, decision, scorer, records)


def _find_decision(constraints: Constraints, log_odds: float) -> tuple[str, float] | None:
    """Return the name and the infinite weight of a label or rule that decides a pair, if any.

    constraints: those of its two records.
    """
    pair = np.array([[0, 1]])
    if np.isinf(log_odds):
        return "pair label", log_odds
    if not replace(constraints, has_distinct_sources=False).is_compatible(pair).item():
        return "require_equal", -np.inf
    if not constraints.is_compatible(pair).item():
        return "one_to_one", -np.inf
    return ("match_on", np.inf) if constraints.is_required(pair).item() else None


def _get_node_pairs(graph: CandidateGraph, rows: Rows) -> Rows:
    """Return (1, 2): the nodes of the (2,) `rows`, in the order in which `graph` scores them."""
    return np.sort(graph.records.nodes[rows])[None]


def _build_table(
    explanation: Explanation,
    decision: tuple[str, float] | None,
    scorer: RecordScorer,
    records: Sequence[Mapping[str, Any]],
) -> pa.Table:
    """Return a row for each term of the `explanation` of one pair of `records`."""
    description = scorer.text_quantizer.description
    fields = description["fields"]
    left_fields, right_fields = (
        assign_columns(list(record), description) if record else fields for record in records
    )
    weights = explanation.weights[:, 0].tolist()
    rows: list[tuple[str, str | None, str | None, float]] = []
    for field, left_names, right_names, weight in zip(
        fields, left_fields, right_fields, weights, strict=False
    ):
        names = {fold_name(name): name for name in [*left_names, *right_names] or field}
        if names or weight:
            left, right = map(_join_values, records, (left_names, right_names), strict=True)
            rows.append((" / ".join(names.values()), left, right, weight))
    for name, weight in zip(scorer.vector_features, weights[len(fields) :], strict=True):
        rows.append((name, None, None, weight))
    rows.append(("prior", None, None, float(explanation.priors[0])))
    rows.append(("context", None, None, float(explanation.context[0])))
    if decision:
        rows.append((decision[0], None, None, decision[1]))

    *text_columns, weight_column = map(list, zip(*rows, strict=True))
    columns = [*map(to_text_column, text_columns), arrow.from_numbers(np.array(weight_column))]
    return pa.table(columns, ["column", "left", "right", "weight"])


def _join_values(record: Mapping[str, Any], names: list[str]) -> str | None:
    """Return the text of the columns `names` of `record`, or None if they are all empty."""
    values = [record.get(name) for name in names]
    texts = [format_stored_value(value) for value in values if value == value]  # NaN is missing
    return " / ".join(filter(None, texts)) or None

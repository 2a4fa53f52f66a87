"""`link` with an index: adding tables to it, and extending its groups."""

from dataclasses import replace
from functools import partial

import numpy as np

from fusedindex.encoding.model import EncodedItems
from fusedindex.errors import InputError
from fusedindex.features import check_features
from fusedindex.index import FusedIndex
from fusedindex.io.options import is_covered
from fusedindex.items.snapshot import Snapshot
from fusedindex.matching.constraints import Constraints
from fusedindex.records.active_learner import ActiveLearner
from fusedindex.records.candidates import CandidateGraph, ScoredPairs
from fusedindex.records.estimates import PairCounts
from fusedindex.records.explanation_table import JointLogOdds
from fusedindex.records.index_writing import (
    append_stacked_tables,
    mark_labels_learned,
    store_labels,
)
from fusedindex.records.link_job import LinkJob
from fusedindex.records.linked_tables import LinkedTables
from fusedindex.records.links import Links, LinkState
from fusedindex.records.questions import ask_questions
from fusedindex.records.regrouping import (
    Neighborhood,
    extend_groups,
    find_neighborhood,
    list_merged_rows,
    release_split_groups,
)
from fusedindex.records.row_store import LocalStore
from fusedindex.records.rules import (
    Rules,
    read_constraints,
    validate_labels,
    warn_of_absent_columns,
)
from fusedindex.records.scorer import get_record_scorer
from fusedindex.records.stacked_table import StackedTable
from fusedindex.records.stored_graph import read_encoded_items
from fusedindex.records.stored_groups import has_groups, read_groups, write_groups
from fusedindex.storage.working_copy import WorkingCopy
from fusedindex.types import Rows


def link_into_index(job: LinkJob, index: FusedIndex) -> tuple[Links, PairCounts]:
    """Apply all of `job` to `index` or none of it, and return the result for all its records."""
    threads = job.settings.threads
    with index.working_copy.lock:
        snapshot = index.working_copy.snapshot
        tables = job.stack_tables(snapshot)
        snapshot = _append_tables(_add_rules(snapshot, job, tables), job, tables)
        constraints = read_constraints(snapshot, snapshot.select_rows())
        snapshot = _update_labels_and_model(snapshot, job, tables, constraints)

        rows = snapshot.select_rows()
        labelled_pairs, old_groups = snapshot.get_labelled_pairs(rows), read_groups(snapshot, rows)
        groups = release_split_groups(old_groups, constraints, labelled_pairs)
        grouped = replace(constraints, groups=groups.numbers)
        neighborhood = find_neighborhood(snapshot, grouped, labelled_pairs, threads)
        scored = neighborhood.score_candidates(threads, job.progress)
        groups = extend_groups(groups, neighborhood.positions, scored, job.min_probability)
        snapshot = write_groups(snapshot, old_groups, groups)

        scorer = replace(
            get_record_scorer(snapshot.trained_model), linkage_model=scored.scorer.model
        )
        state = LinkState(
            tables=tables,
            model=replace(snapshot.trained_model, scorer=scorer),
            constraints=constraints,
            labelled_pairs=labelled_pairs,
            has_one_partner=False,
            matches=groups.to_matches(),
            joint_log_odds=JointLogOdds.from_scored_pairs(
                scored, neighborhood.positions, labelled_pairs
            ),
            pairs_paths=job.pairs_paths,
            read_items=partial(_read_items, neighborhood.snapshot),
            score_candidates=partial(_score_neighborhood, neighborhood, threads),
            get_index=lambda: index,
        )
        links = Links.from_state(state, list_merged_rows(old_groups, groups))
        index.working_copy.snapshot = snapshot
    return links, groups.counts


def _add_rules(snapshot: Snapshot, job: LinkJob, tables: LinkedTables) -> Snapshot:
    """Return `snapshot` with the rules of `job`. Only an index without groups takes new ones."""
    stored, given = Rules.from_layout(snapshot.layout), job.rules
    if given.one_to_one and not stored.one_to_one:
        raise InputError(
            "one_to_one (--one-to-one) is no rule of the index: link all the records with it again"
        )
    new = Rules(
        [column for column in given.require_equal if not is_covered(column, stored.require_equal)],
        [column for column in given.match_on if not is_covered(column, stored.match_on)],
    )
    tables.validate_rule_columns(new)
    if new.columns and has_groups(snapshot):
        option, column = new.list_columns()[0]
        raise InputError(
            f"{option} names {column!r:.80}, but the index's groups were formed without that "
            "rule: link all the records with it again"
        )
    stored = replace(
        stored,
        require_equal=[*stored.require_equal, *new.require_equal],
        match_on=[*stored.match_on, *new.match_on],
    )
    warn_of_absent_columns(stored, tables.new_tables, snapshot.layout["described"])
    return replace(snapshot, layout={**snapshot.layout, **stored.to_layout()})


def _append_tables(snapshot: Snapshot, job: LinkJob, tables: LinkedTables) -> Snapshot:
    model, chunks = snapshot.trained_model, []
    fields = snapshot.layout["described"]["fields"]
    known_names = [name for field in fields for name in field]
    for features, table in zip(job.tables.features, tables.new_tables, strict=True):
        if not any(is_covered(name, known_names) for name in table.plain):
            raise InputError(
                f"{table.whole_table.source.path} has none of the columns that the index compares: "
                f"{', '.join(map(repr, known_names)):.400}"
            )
        parsed = snapshot.parse_features(features)
        batch = check_features(parsed.features, model.encoder.widths, allow_missing=True)
        chunks.append(model.encode_items(batch, job.settings.threads, job.progress))
    assert isinstance(tables.right, StackedTable)
    return append_stacked_tables(snapshot, tables.right, EncodedItems.concatenate(chunks), {})


def _update_labels_and_model(
    snapshot: Snapshot, job: LinkJob, tables: LinkedTables, constraints: Constraints
) -> Snapshot:
    """Return `snapshot` with the labels of `job`. Questions or growth have it retrained."""
    snapshot = store_labels(snapshot, tables.list_id_pairs(tables.parse_labelled_pairs(job.pairs)))
    rows = snapshot.select_rows()
    labelled_pairs = snapshot.get_labelled_pairs(rows)
    rules = Rules.from_layout(snapshot.layout)
    validate_labels(labelled_pairs, constraints, rules, tables.get_ids)

    scorer = get_record_scorer(snapshot.trained_model)
    if job.ask is not None:
        graph = CandidateGraph(
            LocalStore(read_encoded_items(snapshot, rows), job.settings.threads),
            scorer,
            labelled_pairs,
            progress=job.progress,
            constraints=constraints,
        )
        learner = ActiveLearner(graph, snapshot.seed)
        ask_questions(learner, job.ask, job.budget, tables, False)
        answers = learner.labelled_pairs[len(labelled_pairs) :]
        snapshot = store_labels(snapshot, tables.list_id_pairs(answers))
    elif scorer.trained_model.can_deduplicate(len(snapshot)):
        return snapshot
    return _retrain_model(mark_labels_learned(snapshot), job)


def _retrain_model(snapshot: Snapshot, job: LinkJob) -> Snapshot:
    """Return `snapshot` retrained. It keeps the labels of absent items, which `retrain` refuses."""
    store = snapshot.label_store
    assert store is not None
    is_stored = store.find_positions(snapshot.read_ids(snapshot.select_rows())) >= 0
    snapshot = replace(snapshot, label_store=store.select_items(is_stored))
    working_copy = WorkingCopy(snapshot, job.settings.threads)
    FusedIndex.from_working_copy(working_copy).retrain(allow_missing=True, progress=job.progress)
    if is_stored.all():
        return working_copy.snapshot
    return replace(working_copy.snapshot, label_store=store)


def _read_items(snapshot: Snapshot, positions: Rows) -> EncodedItems:
    return read_encoded_items(snapshot, snapshot.select_rows()[positions])


def _score_neighborhood(neighborhood: Neighborhood, threads: int) -> tuple[ScoredPairs, Rows]:
    return neighborhood.score_candidates(threads), np.asarray(neighborhood.positions)

"""`link` without an index: fitting a model to the tables, and applying it to them."""

from dataclasses import replace
from functools import partial

import numpy as np

from fusedindex.encoding.model import EncodedItems, Model
from fusedindex.errors import InputError
from fusedindex.extraction import Description
from fusedindex.index import FusedIndex
from fusedindex.io.options import build_exclusion_layout, is_covered
from fusedindex.items.snapshot import Snapshot
from fusedindex.matching.constraints import Constraints
from fusedindex.matching.label_store import LabelStore
from fusedindex.matching.pairs import MATCH
from fusedindex.records.active_learner import ActiveLearner
from fusedindex.records.candidates import CandidateGraph, ScoredPairs
from fusedindex.records.column_alignment import align_columns
from fusedindex.records.estimates import PairCounts
from fusedindex.records.explanation_table import JointLogOdds
from fusedindex.records.index_writing import (
    append_stacked_tables,
    append_table,
    mark_labels_learned,
    store_labels,
)
from fusedindex.records.link_job import LinkJob
from fusedindex.records.linked_tables import LinkedTables
from fusedindex.records.links import Links, LinkState
from fusedindex.records.matches import (
    Matches,
    match_all_pairs,
    match_by_clustering,
    match_one_to_one,
)
from fusedindex.records.questions import ask_questions
from fusedindex.records.regrouping import prepare_neighborhood_scan
from fusedindex.records.row_store import RowStore
from fusedindex.records.rules import (
    Rules,
    build_constraints,
    validate_labels,
    warn_of_absent_columns,
)
from fusedindex.records.scorer import get_record_scorer
from fusedindex.records.stacked_table import StackedTable
from fusedindex.records.stored_groups import StoredGroups
from fusedindex.records.table import Records
from fusedindex.records.training import add_linkage_model, find_likely_matches, fit_record_encoder
from fusedindex.storage.working_copy import WorkingCopy
from fusedindex.training.settings import TrainingSettings
from fusedindex.types import Rows


def link_tables(job: LinkJob) -> tuple[Links, PairCounts]:
    """Return the result of `job`, and the counts behind its estimates."""
    settings, threads = job.settings, job.settings.threads
    tables = job.stack_tables()
    tables.validate_rule_columns(job.rules)
    # With sources, `one_to_one` is a constraint on groups. Without, it selects among the links.
    has_one_partner = job.rules.one_to_one and tables.source_spec is None
    rules = replace(job.rules, one_to_one=job.rules.one_to_one and not has_one_partner)
    source_column = tables.source_spec.column if tables.source_spec else None
    description = align_columns(tables.new_tables, source_column)
    warn_of_absent_columns(rules, tables.new_tables, description)
    constraints = build_constraints(rules, tables.new_tables, tables.sources, description)
    labelled_pairs = tables.parse_labelled_pairs(job.pairs)
    validate_labels(labelled_pairs, constraints, rules, tables.get_ids)
    if has_one_partner:
        _validate_one_to_one(labelled_pairs, tables)

    if not tables.left_count:
        prepare_neighborhood_scan(tables.row_count)  # for later batches
    features = job.load_features(tables.new_tables, description)
    match_pairs = find_likely_matches(features, labelled_pairs, tables.left_count, settings)
    model = fit_record_encoder(features, settings, None, job.progress, match_pairs)
    store = features.encode_items(model, threads, job.progress)
    del features
    graph = CandidateGraph(
        store,
        get_record_scorer(model),
        labelled_pairs,
        tables.left_count,
        job.progress,
        constraints=constraints,
    )
    learner = ActiveLearner(graph, settings.seed)
    if job.ask is not None:
        ask_questions(learner, job.ask, job.budget, tables, has_one_partner)
    model = add_linkage_model(model, learner)
    labelled_pairs, possible_pairs = learner.labelled_pairs, learner.possible_pairs
    del learner  # frees its comparison features before all pairs are scored

    scored = graph.score_pairs(get_record_scorer(model).pair_scorer, possible_pairs, labelled_pairs)
    del possible_pairs
    if has_one_partner:
        matches = match_one_to_one(scored, job.min_probability)
    elif tables.left_count:
        matches = match_all_pairs(scored, job.min_probability)
    else:
        matches = match_by_clustering(scored, job.min_probability)

    state = LinkState(
        tables=tables,
        model=model,
        constraints=constraints,
        labelled_pairs=labelled_pairs,
        has_one_partner=has_one_partner,
        matches=matches,
        joint_log_odds=JointLogOdds.from_scored_pairs(
            scored, np.arange(tables.row_count), labelled_pairs
        ),
        pairs_paths=job.pairs_paths,
        read_items=store.take_rows,
        score_candidates=partial(
            _score_candidates, model, store, labelled_pairs, tables, constraints
        ),
        get_index=partial(
            _build_index, tables, model, store, settings, rules, matches, labelled_pairs
        ),
    )
    return Links.from_state(state, merged_rows=np.empty((0, 2), np.int64)), matches.counts


def _validate_one_to_one(labelled_pairs: Rows, tables: LinkedTables) -> None:
    matched_rows = labelled_pairs[labelled_pairs[:, 2] == MATCH, :2].ravel()
    match_counts = np.bincount(matched_rows, minlength=1)
    if match_counts.max() > 1:
        record_id = tables.get_ids(match_counts.argmax(keepdims=True)).item()
        raise InputError(
            f"record {record_id!r:.80} has {match_counts.max()} labelled matches, "
            "but one_to_one (--one-to-one) allows one"
        )


def _score_candidates(
    model: Model,
    store: RowStore[EncodedItems],
    labelled_pairs: Rows,
    tables: LinkedTables,
    constraints: Constraints,
) -> tuple[ScoredPairs, Rows]:
    """Find and score the candidate pairs again, for `LinkState.score_candidates`."""
    scorer = get_record_scorer(model)
    graph = CandidateGraph(
        store, scorer, labelled_pairs, tables.left_count, constraints=constraints
    )
    scored = graph.score_pairs(scorer.pair_scorer, graph.find_pairs(), labelled_pairs)
    return scored, np.arange(tables.row_count)


def _build_index(
    tables: LinkedTables,
    model: Model,
    store: RowStore[EncodedItems],
    settings: TrainingSettings,
    rules: Rules,
    matches: Matches,
    labelled_pairs: Rows,
) -> FusedIndex:
    """Return an index of the right table, or of all the grouped records with their groups."""
    description: Description = get_record_scorer(model).text_quantizer.description
    layout = {
        "described": description,
        **build_exclusion_layout(_merge_excluded_columns(tables.new_tables)),
        **rules.to_layout(),
        **(tables.source_spec.to_layout() if tables.source_spec else {}),
    }
    group_columns = {}
    encoded = store.take_rows(np.arange(tables.left_count, tables.row_count))
    if not tables.left_count:
        groups = StoredGroups.from_matches(matches, tables.row_count)
        layout |= groups.to_layout()
        group_columns = groups.to_columns(slice(None))

    snapshot = Snapshot(
        settings.n_bits, model, seed=settings.seed, layout=layout, label_store=LabelStore()
    )
    if isinstance(tables.right, StackedTable):
        snapshot = append_stacked_tables(snapshot, tables.right, encoded, group_columns)
    else:
        table = tables.new_tables[-1]
        snapshot = append_table(snapshot, table, table.ids, encoded, group_columns)
    if not tables.left_count:
        snapshot = mark_labels_learned(store_labels(snapshot, tables.list_id_pairs(labelled_pairs)))
    return FusedIndex.from_working_copy(WorkingCopy(snapshot, settings.threads))


def _merge_excluded_columns(tables: list[Records]) -> list[str]:
    """Return the columns that the last table ignores, or that another ignores and it lacks."""
    *others, last = tables
    last_columns = [*last, *last.column_names, *filter(None, [last.id_column])]
    other_columns = [
        column
        for table in others
        for column in table.excluded_columns
        if not any(is_covered(name, [column]) for name in last_columns)
    ]
    return [*last.excluded_columns, *other_columns]

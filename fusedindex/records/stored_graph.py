"""The candidate graph of records in an index, and the model that scores it."""

from typing import NamedTuple

from fusedindex.encoding.model import EncodedItems
from fusedindex.items.snapshot import Snapshot
from fusedindex.matching.constraints import Constraints
from fusedindex.records.active_learner import ActiveLearner
from fusedindex.records.candidates import CandidateGraph, ScoredPairs
from fusedindex.records.model import PairScorer
from fusedindex.records.row_store import LocalStore
from fusedindex.records.scorer import get_record_scorer
from fusedindex.types import Progress, Rows


def read_encoded_items(snapshot: Snapshot, rows: Rows) -> EncodedItems:
    """Return the codes and the compared features of `rows`."""
    names = snapshot.scorer.compared_features
    stored_features = {name: snapshot.read_stored_feature(name, rows) for name in names}
    return EncodedItems(snapshot.read_codes(rows), stored_features)


class StoredGraph(NamedTuple):
    """fitted_pairs: the candidates, if they were found to fit the model of `scorer`."""

    graph: CandidateGraph
    scorer: PairScorer
    fitted_pairs: Rows | None

    def score_candidates(self) -> ScoredPairs:
        pairs = self.graph.find_pairs() if self.fitted_pairs is None else self.fitted_pairs
        return self.graph.score_pairs(self.scorer, pairs, self.graph.labelled_pairs)


def create_stored_graph(
    snapshot: Snapshot,
    rows: Rows,
    constraints: Constraints,
    record_count: int,
    threads: int,
    progress: Progress | None = None,
) -> StoredGraph:
    """Return the graph of `rows`, which are among `record_count` records, and its scorer.

    The saved model applies unless it links two tables, or the records have outgrown it. Then one
    is fitted to `rows` and their labels.
    """
    scorer = get_record_scorer(snapshot.trained_model)
    model, quantizer = scorer.trained_model, scorer.text_quantizer
    comparator = model.mixture.comparator if model.can_deduplicate(record_count) else None
    graph = CandidateGraph(
        LocalStore(read_encoded_items(snapshot, rows), threads),
        scorer,
        snapshot.get_labelled_pairs(rows),
        progress=progress,
        comparator=comparator,
        constraints=constraints,
    )
    fitted_pairs = None
    if comparator is None:
        learner = ActiveLearner(graph, snapshot.seed)
        (model, quantizer), fitted_pairs = learner.finalize_model(), learner.possible_pairs
    return StoredGraph(graph, PairScorer(model.scale_priors(record_count), quantizer), fitted_pairs)

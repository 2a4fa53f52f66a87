"""Training the linkage model on a candidate graph, and selecting the pairs to ask about."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from fusedindex.matching.labels import Labels
from fusedindex.matching.pairs import UNSURE, pack_pairs
from fusedindex.matching.scorer import to_probabilities
from fusedindex.parallel import limit_blas_threads
from fusedindex.records.batches import PairBatch
from fusedindex.records.candidates import CandidateGraph
from fusedindex.records.comparison import Comparisons
from fusedindex.records.correction_training import CorrectionTrainer
from fusedindex.records.distinct import get_match_labels
from fusedindex.records.expectation_maximization import ROUND_COUNT, MixtureTrainer
from fusedindex.records.mixture import NEGLIGIBLE_LOG_ODDS
from fusedindex.records.model import Assessment, LinkageModel, PairScorer
from fusedindex.records.overlap import TextQuantizer
from fusedindex.records.word_weights import fit_word_weights
from fusedindex.types import Bits, Floats, Rows

# Approximate limits on what is held in memory for training.
_MAX_TRAINING_PAIRS = 60_000
_MAX_LABELS = 20_000

_MIN_COMPETITOR_LOG_ODDS = -3.0  # of a pair outside that sample
_MAX_OVERLAP_RECORDS = 20_000  # in a larger single table, overlap features would take too long

_UNLABELLED_EM_ROUNDS = 6
_LABELLED_EM_ROUNDS = 4
_FINAL_EM_ROUNDS = 2
_QUERIES_PER_FIT = 2


class ActiveLearner:
    """Fits the mixture to `graph`, and a correction to labels and to competition.

    The attribute `labelled_pairs` holds those of `graph`, followed by those from `add_label`.
    `possible_pairs` has the candidates but those that no model could match.
    """

    @limit_blas_threads()
    def __init__(self, graph: CandidateGraph, seed: int) -> None:
        self._graph = graph
        self._records = records = graph.records
        self._rng = np.random.default_rng(seed)
        self.labelled_pairs = graph.labelled_pairs
        self._mixture = MixtureTrainer(graph.reader, graph.find_pairs(), self.labelled_pairs, seed)
        for _ in range(ROUND_COUNT):
            self._mixture.run_round()
        self.possible_pairs = self._mixture.possible_pairs
        self._model = LinkageModel(
            self._mixture.model, None, len(records.nodes), bool(records.left_count)
        )
        self._has_class_labels = False

    @cached_property
    def _trainer(self) -> CorrectionTrainer:
        """The trainer of the correction, on all plausible pairs or on those of some records."""
        records, mixture_trainer = self._records, self._mixture
        pairs, comparisons = mixture_trainer.pairs, mixture_trainer.comparisons
        match_labels = get_match_labels(pairs, self._node_labels)
        labelled = self._rng.permutation(np.flatnonzero(np.isfinite(match_labels)))[:_MAX_LABELS]
        is_sampled, is_selected, tables = self._sample_pairs(labelled)
        indices = np.flatnonzero(is_selected)
        reader, scorer = self._graph.reader, PairScorer(self._model, self._graph.quantizer)
        chunks = reader.run_pair_jobs(
            partial(_compute_features, scorer, self._uses_overlap),
            [indices[chunk] for chunk in reader.list_pair_jobs(len(indices))],
            lambda chunk: (pairs[chunk], comparisons.take_pairs(chunk)),
        )
        features = np.vstack(chunks)
        match_rates = mixture_trainer.match_rates if records.has_competition else None
        trainer = CorrectionTrainer(
            pairs[indices],
            records.to_endpoints(pairs[indices]),
            features,
            is_sampled[indices],
            records.list_sides(tables),
            match_rates,
        )
        trainer.run_em(_UNLABELLED_EM_ROUNDS)
        if len(labelled):
            trainer.match_labels = match_labels[indices]
            trainer.run_em(_LABELLED_EM_ROUNDS)
        return trainer

    @property
    def _uses_overlap(self) -> bool:
        return self._records.has_competition or len(self._records) <= _MAX_OVERLAP_RECORDS

    def _sample_pairs(self, labelled: Rows) -> tuple[Bits, Bits, list[Rows]]:
        """Return masks of a sample of the mixture's pairs and of all to keep, and its records."""
        pairs, tables = self._mixture.pairs, self._records.table_nodes
        is_plausible = self._mixture.related_log_odds > NEGLIGIBLE_LOG_ODDS
        is_sampled, is_selected = is_plausible, is_plausible.copy()
        share = _MAX_TRAINING_PAIRS / max(int(is_plausible.sum()), 1)
        if share < 1:
            # Nodes are in the order of their hashes, so the first ones are a random sample.
            tables = [nodes[: int(share / 2 * len(nodes)) + 1] for nodes in tables]
            is_sampled = is_plausible & _is_incident(pairs, np.hstack(tables))
            is_selected = is_sampled.copy()
            if self._records.has_competition:
                nodes = np.r_[pairs[is_sampled], pairs[labelled]]
                is_selected |= _is_incident(pairs, nodes) & (
                    self._mixture.log_odds > _MIN_COMPETITOR_LOG_ODDS
                )
        is_selected[labelled] = True
        return is_sampled, is_selected, tables

    @limit_blas_threads()
    def add_class_labels(self, labels: Labels) -> None:
        """Label a sample of the pairs whose two records have `labels`, and train on them."""
        pairs = self._records.rows[self._trainer.pairs]
        has_label = np.diff(labels.members.indptr) > 0
        is_known = has_label[pairs].all(axis=1) & (pairs[:, 0] != pairs[:, 1])
        indices = self._rng.permutation(np.flatnonzero(is_known))[:_MAX_LABELS]
        self._trainer.match_labels[indices] = labels.count_shared_labels(pairs[indices]) > 0
        self._trainer.run_em(_LABELLED_EM_ROUNDS)
        self._has_class_labels = bool(len(indices))

    def iter_queries(self, one_to_one: bool) -> Iterator[tuple[int, int]]:
        """Yield pairs of rows to label. Call `add_label` after each, which affects the next.

        No pair's label follows from the earlier ones, given `one_to_one`.
        """
        with limit_blas_threads():
            trainer = self._trainer
        records, mixture = self._records, self._mixture
        selector = records.create_query_selector(mixture.pairs, mixture.log_odds, one_to_one)
        asked_keys = pack_pairs(records.nodes[self.labelled_pairs[:, :2]])
        is_open = trainer.is_sampled & ~np.isin(self._trainer_keys, asked_keys)
        is_open &= trainer.pairs[:, 0] != trainer.pairs[:, 1]
        is_open &= ~records.constraints.is_required(trainer.pairs)
        query_count = 0
        while is_open.any():
            indices = np.flatnonzero(is_open)
            ranking = selector.rank_pairs(
                trainer.pairs[indices], trainer.log_odds[indices], self._node_labels
            )
            for index in indices[ranking].tolist():
                is_open[index] = False
                if not selector.is_undetermined(trainer.pairs[[index]], self._node_labels).item():
                    continue
                first, second = sorted(records.rows[trainer.pairs[index]].tolist())
                yield first, second
                query_count += 1
                if query_count % _QUERIES_PER_FIT == 0:
                    break
            with limit_blas_threads():
                trainer.run_em(1)

    @property
    def _node_labels(self) -> Rows:
        return self._records.to_node_labels(self.labelled_pairs)

    def add_label(self, rows: tuple[int, int], is_match: bool | None) -> None:
        """Record `is_match` for `rows`, which `iter_queries` yielded. None is unsure."""
        label = UNSURE if is_match is None else is_match
        self.labelled_pairs = np.r_[self.labelled_pairs, [(*rows, label)]]
        self._set_match_label(rows, np.nan if is_match is None else is_match)
        self._trainer.query_count += 1

    def remove_last_label(self) -> tuple[int, int]:
        """Undo the last `add_label`, and return its rows."""
        first, second, _ = self.labelled_pairs[-1].tolist()
        self.labelled_pairs = self.labelled_pairs[:-1]
        self._set_match_label((first, second), np.nan)
        self._trainer.query_count -= 1
        return first, second

    def _set_match_label(self, rows: tuple[int, int], label: float) -> None:
        key = pack_pairs(self._records.nodes[[rows]])
        self._trainer.match_labels[self._trainer_keys.searchsorted(key)] = label

    @cached_property
    def _trainer_keys(self) -> Rows:
        return pack_pairs(self._trainer.pairs)

    @limit_blas_threads()
    def finalize_model(self) -> tuple[LinkageModel, TextQuantizer]:
        """Return the trained model, and the quantizer with any learned weights of words."""
        quantizer = self._graph.quantizer
        has_labels = self._has_class_labels or (self.labelled_pairs[:, 2] != UNSURE).any()
        if not (has_labels or self._records.has_competition) or not len(self._trainer.pairs):
            return self._model, quantizer
        if len(self.labelled_pairs) > len(self._graph.labelled_pairs):
            self._trainer.run_em(_FINAL_EM_ROUNDS)
        correction = self._trainer.build_correction()
        if self._uses_overlap:
            correction, quantizer = fit_word_weights(
                self._trainer, correction, quantizer, self._graph.reader.read_text
            )
        return replace(self._model, correction=correction), quantizer

    def compute_field_importances(self) -> dict[str, float]:
        """Return each field's share in the evidence for the matches."""
        trainer, fields = self._mixture, self._graph.quantizer.description["fields"]
        indices = np.argsort(-trainer.log_odds, kind="stable")[:_MAX_TRAINING_PAIRS]
        weights = trainer.model.compute_evidence(trainer.comparisons.take_pairs(indices)).weights
        gains = (weights[: len(fields)] @ to_probabilities(trainer.log_odds[indices])).clip(1e-9)
        names = [" / ".join(columns) for columns in fields]
        shares = zip(names, (gains / gains.sum()).round(2).tolist(), strict=True)
        return {name: share for name, share in sorted(shares, key=lambda item: -item[1]) if name}


def _compute_features(
    scorer: PairScorer, uses_overlap: bool, batch: PairBatch, comparisons: Comparisons
) -> Floats:
    assessment = Assessment.from_comparisons(comparisons, scorer.model.mixture)
    return scorer.compute_features(batch, assessment, uses_overlap)


def _is_incident(pairs: Rows, nodes: Rows) -> Bits:
    """Return which of the (n, 2) `pairs` contain any of `nodes`."""
    return np.asarray(np.isin(pairs, nodes, kind="table").any(axis=1))

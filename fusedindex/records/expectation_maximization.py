"""Fitting a `MixtureModel` to a table by expectation maximization (EM), with or without labels.

Each round counts the words among the entities found so far, measures chance agreement on random
pairs, compares the candidates, and runs a few iterations of EM on them.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fusedindex.matching.labels import find_components
from fusedindex.matching.pairs import pack_pairs
from fusedindex.matching.scorer import to_probabilities
from fusedindex.records.batches import PairBatch, RecordBatch
from fusedindex.records.columns import Role
from fusedindex.records.comparison import (
    Comparator,
    Comparisons,
    fit_distance_edges,
)
from fusedindex.records.competition import INITIAL_MATCH_RATES, MatchRates, compute_competition
from fusedindex.records.distinct import get_match_labels
from fusedindex.records.kernels import levels as level
from fusedindex.records.kernels.alignment import Alignment
from fusedindex.records.mixture import (
    CLASS_COUNT,
    MATCH,
    NAMESAKE,
    NEGLIGIBLE_LOG_ODDS,
    VARIANT,
    MixtureModel,
    compute_posteriors,
    to_match_log_odds,
)
from fusedindex.records.mixture_parameters import MixtureParameters
from fusedindex.records.node_reader import NodeReader
from fusedindex.records.random_agreement import (
    RandomAgreement,
    draw_random_pairs,
    fit_temperatures,
    measure_random_agreement,
)
from fusedindex.records.row_store import run_in_threads
from fusedindex.records.screening import (
    IMPOSSIBLE_LOG_ODDS,
    ComparedPairs,
    compare_batch,
    mask_likely_pairs,
    screen_batch,
)
from fusedindex.records.source_effects import (
    find_sources,
    fit_source_effects,
    select_source_keys,
    to_source_pairs,
)
from fusedindex.types import Array, Bits, Floats, Rows

ROUND_COUNT = 3
_ITERATIONS_PER_ROUND = 10
_SAMPLE_SIZE = 6000  # pairs of one table, for the iterations of one round
# Of more candidates, the first round compares only a part, since the priors rule out few.
_MAX_FIRST_ROUND_PAIRS = 1 << 20
_FIRST_ROUND_SAMPLE_SIZE = 1 << 18
_SAMPLING_FLOOR = 0.02  # added to a pair's probability of not being unrelated

# Log-odds.
_FIRST_NEGLIGIBLE_LOG_ODDS = -14.0  # of being related, by the priors alone
_MIN_VARIANT_LOG_ODDS = -4.0
_LABEL_LOG_ODDS = 1000.0  # which outweighs any evidence
_ENTITY_LOG_ODDS = 2.5  # from which two records count as one entity

# The sizes of the classes, in pairs.
_INITIAL_MATCHES_PER_RECORD = 0.1
_MIN_MATCHES_PER_RECORD = 0.003
_MIN_MATCH_COUNT = 0.5
_MIN_RELATED_COUNT = 5
_MIN_RELATED_PER_MATCH = 0.05
_RANDOM_PAIR_NOISE = 3  # matches among the random pairs that are put down to chance

_MIN_FIRST_PAIR_WEIGHT = 0.1  # of a random pair that the priors alone take for a match
_MIN_MENTION_COUNT = 5  # the rows with the median row's name, in a table of mentions

# A column is volatile if it disagrees in nearly all pairs that several other columns corroborate.
_MIN_CORROBORATING_COLUMNS = 3
_MIN_CORROBORATING_WEIGHT = 2.0
_MIN_CORROBORATED_LOG_ODDS = 5.0
_MIN_CORROBORATED_PAIRS = 10
_MAX_VOLATILE_AGREEMENT = 0.05


class MixtureTrainer:
    """Starts from the priors. Each `run_round` refines `model`.

    pairs: sorted candidate pairs of nodes, which include those of `labelled_pairs`.
    labelled_pairs: (n, 3), two rows and a label.

    After a round, the attribute `pairs` has the candidates that are not negligible. `comparisons`,
    `log_odds` of a match, and `related_log_odds` of the likeliest class describe them.
    `possible_pairs` has those that the first round does not rule out, by a wider margin.
    """

    _random_agreement: RandomAgreement

    def __init__(self, reader: NodeReader, pairs: Rows, labelled_pairs: Rows, seed: int) -> None:
        self.pairs = self.possible_pairs = pairs
        self.match_rates = INITIAL_MATCH_RATES
        self._reader = reader
        self._records = records = reader.records
        self._node_labels = records.to_node_labels(labelled_pairs)
        self._rng = np.random.default_rng(seed)
        self._is_first_round = True
        self._random_pairs = draw_random_pairs(records, self._rng)
        keys, random_keys = pack_pairs(pairs), pack_pairs(self._random_pairs)
        is_candidate = keys.searchsorted(random_keys) < keys.searchsorted(random_keys, "right")
        self._is_outside = ~is_candidate & records.constraints.is_compatible(self._random_pairs)
        source_keys = select_source_keys(records.constraints.source_keys)
        sources = find_sources(source_keys, records.constraints.source_keys)
        self._random_source_pairs = to_source_pairs(sources[self._random_pairs])
        self._source_shares = np.bincount(sources + 1, records.copy_counts)[1:] / len(records.nodes)

        profile, name_counts = reader.profile, self._count_mentions()
        chunks = reader.map_pairs(PairBatch.compute_distances, self._random_pairs)
        distances = {column: np.hstack([each[column] for each in chunks]) for column in chunks[0]}
        self._comparator = Comparator(
            profile,
            reader.initial_frequencies,
            np.ones(len(profile.kinds)),
            fit_distance_edges(distances, len(profile.kinds)),
            reader.placeholder_keys,
            name_information=float(np.log(max(len(name_counts), 1))),
            source_keys=source_keys,
        )
        self._align_random_pairs()
        self._measure_random_agreement(np.ones(len(self._random_pairs)))

        if records.has_competition:
            table_size = max(map(len, records.table_nodes)) / max(len(source_keys), 1)
            match_share = float(self.match_rates.rates.mean()) / table_size
        else:
            same_name_count = float(name_counts @ (name_counts - 1) / 2)
            match_count = max(_INITIAL_MATCHES_PER_RECORD * len(records), same_name_count)
            match_share = match_count / (records.row_pair_count + 1)
        class_shares = np.full(CLASS_COUNT, match_share)
        self._parameters = MixtureParameters.from_priors(
            profile, bool(records.left_count), self._random_agreement, class_shares
        )

    @property
    def model(self) -> MixtureModel:
        return self._parameters.build_model(self._comparator, self._random_agreement)

    def _count_mentions(self) -> Rows:
        """Return the number of rows with each name, if the table lists mentions of things.

        In such a table a frequent name is a large group, and not a common name.
        """
        if not self._reader.profile.has_named_things or self._records.has_competition:
            return np.empty(0, np.int64)
        keys = np.concatenate(self._reader.map_nodes(_get_name_keys))
        is_filled = keys >= 0
        if not is_filled.any():
            return np.empty(0, np.int64)
        indices = np.unique(keys[is_filled], return_inverse=True)[1]
        counts = np.bincount(indices, self._records.copy_counts[is_filled]).astype(np.int64)
        return counts if np.median(counts.repeat(counts)) >= _MIN_MENTION_COUNT else counts[:0]

    def _align_random_pairs(self) -> None:
        align_batch = partial(PairBatch.align_pairs, comparator=self._comparator)
        chunks = self._reader.map_pairs(align_batch, self._random_pairs)
        self._random_alignment = Alignment(*map(np.hstack, zip(*chunks, strict=True)))

    def _measure_random_agreement(self, weights: Floats) -> None:
        """Fit the temperatures and the u probabilities to the random pairs with these `weights`."""
        temperatures = fit_temperatures(self._reader, self._random_alignment, weights)
        self._comparator = replace(self._comparator, temperatures=temperatures)
        self._random_comparisons = self._comparator.temper_information(
            self._random_alignment, self._random_source_pairs
        )
        max_information = np.log(self._comparator.frequencies.entity_counts.max())
        self._random_agreement = measure_random_agreement(
            self._random_comparisons, weights, max_information
        )

    def run_round(self) -> None:
        if self._is_first_round:
            self._run_first_round()
            self._is_first_round = False
        else:
            del self.comparisons  # frees their memory for the new ones
            self._count_entities()
            self._run_iterations(self._compare_candidates(self.pairs, NEGLIGIBLE_LOG_ODDS))
            self._update_log_odds(self._predict_class_log_odds())

    def _run_first_round(self) -> None:
        model = replace(self.model, dependence=np.zeros_like(self._random_agreement.dependence))
        weights = to_probabilities(-model.predict_log_odds(self._random_comparisons))
        self._measure_random_agreement(np.maximum(weights, _MIN_FIRST_PAIR_WEIGHT))

        candidate_count = len(self.possible_pairs)
        is_sampled = candidate_count > _MAX_FIRST_ROUND_PAIRS
        # Nodes are in the order of their hashes, so the first pairs are a random sample.
        sample_size = _FIRST_ROUND_SAMPLE_SIZE if is_sampled else candidate_count
        class_log_odds = self._compare_candidates(
            self.possible_pairs[:sample_size], _FIRST_NEGLIGIBLE_LOG_ODDS
        )
        self._parameters = replace(self._parameters, volatile_columns=self._find_volatile_columns())
        self._run_iterations(class_log_odds, candidate_count / max(sample_size, 1))
        if is_sampled:
            class_log_odds = self._screen_possible_pairs()
        else:
            class_log_odds = self._predict_class_log_odds()
            is_possible = mask_likely_pairs(class_log_odds, self._match_labels, IMPOSSIBLE_LOG_ODDS)
            self.possible_pairs = self.pairs[is_possible]
        self._update_log_odds(class_log_odds)

    def _run_iterations(self, class_log_odds: Floats, pair_weight: float = 1) -> None:
        """Run EM on a sample of `pairs`, each of which stands for `pair_weight` candidates."""
        indices, weights = self._sample_pairs(class_log_odds)
        outside = self._select_outside_pairs()
        for _ in range(_ITERATIONS_PER_ROUND):
            self._run_iteration(indices, weights * pair_weight, outside)

    def _count_entities(self) -> None:
        """Count the words and measure chance agreement again, without the matches found so far."""
        node_count = len(self._records)
        entities = find_components(self.pairs[self.log_odds > _ENTITY_LOG_ODDS], node_count)
        probabilities = to_probabilities(self.log_odds) * (self.pairs[:, 0] != self.pairs[:, 1])
        degrees = np.bincount(self.pairs.ravel(), probabilities.repeat(2), node_count)
        sizes = np.maximum(np.bincount(entities)[entities], 1 + degrees)
        first, second = entities[self._random_pairs.T]
        weights = (first != second).astype(float)
        if not self._records.has_competition:
            weights *= to_probabilities(-self.model.predict_log_odds(self._random_comparisons))
        frequencies = self._reader.compute_frequencies(1 / sizes)
        self._comparator = replace(self._comparator, frequencies=frequencies)
        self._align_random_pairs()
        self._measure_random_agreement(weights)

    def _compare_candidates(self, candidates: Rows, min_log_odds: float) -> Floats:
        """Set `pairs` to those of `candidates` that are kept, and return their class log-odds.

        An unlabelled pair is dropped if they are all below `min_log_odds`.
        """
        compare = partial(compare_batch, self.model, self._node_labels, min_log_odds)
        return self._set_pairs(self._reader.map_pairs(compare, candidates))

    def _screen_possible_pairs(self) -> Floats:
        """As `_compare_candidates` for `possible_pairs`, from which it drops the impossible."""
        screen = partial(screen_batch, self.model, self._node_labels)
        possible, chunks = zip(*self._reader.map_pairs(screen, self.possible_pairs), strict=True)
        self.possible_pairs = np.vstack(possible)
        return self._set_pairs(chunks)

    def _set_pairs(self, chunks: Sequence[ComparedPairs]) -> Floats:
        pairs, comparisons, log_odds = zip(*chunks, strict=True)
        self.pairs = np.vstack(pairs)
        self.comparisons = Comparisons.concatenate(comparisons)
        self._match_labels = get_match_labels(self.pairs, self._node_labels)
        return np.hstack(log_odds)

    def _predict_class_log_odds(self) -> Floats:
        """Return those of all `pairs`, by the present model."""
        model = self.model
        chunks = run_in_threads(
            lambda chunk: model.predict_class_log_odds(self.comparisons.slice_pairs(chunk)),
            self._reader.list_pair_jobs(len(self.pairs)),
            self._reader.threads,
        )
        return np.hstack(chunks)

    def _update_log_odds(self, class_log_odds: Floats) -> None:
        """Score all `pairs` by their `class_log_odds`, and drop the negligible ones."""
        log_odds = to_match_log_odds(class_log_odds)
        log_odds = log_odds + self._compute_context(slice(None), log_odds)
        related_log_odds = class_log_odds.max(axis=0)
        kept = np.flatnonzero(
            mask_likely_pairs(class_log_odds, self._match_labels, NEGLIGIBLE_LOG_ODDS)
        )
        self.pairs, self.comparisons = self.pairs[kept], self.comparisons.take_pairs(kept)
        self.log_odds, self.related_log_odds = log_odds[kept], related_log_odds[kept]

    def _compute_context(self, indices: Rows | slice, log_odds: Floats) -> Floats:
        """Return what labels and competition add to the `log_odds` of the pairs `indices`."""
        labels, rates = self._match_labels[indices], self.match_rates
        context = np.nan_to_num(2 * labels - 1) * _LABEL_LOG_ODDS
        if self._records.has_competition:
            competition = compute_competition(
                self._records.to_endpoints(self.pairs[indices]),
                log_odds + rates.bias,
                labels,
                rates.extra_match_odds,
            )
            context += rates.bias - competition.sum(axis=0)
        return np.asarray(context)

    def _find_volatile_columns(self) -> Bits:
        """Return the columns that differ between otherwise equal records."""
        profile, model = self._reader.profile, self.model
        is_similar = level.IS_AGREEMENT[self.comparisons.levels[profile.identity]]
        indices = np.flatnonzero(is_similar & (self.pairs[:, 0] != self.pairs[:, 1]))
        comparisons = self.comparisons.take_pairs(indices[:_SAMPLE_SIZE])
        weights = model.compute_evidence(comparisons).weights
        is_corroborated = (weights > _MIN_CORROBORATING_WEIGHT).sum(
            axis=0
        ) >= _MIN_CORROBORATING_COLUMNS
        is_corroborated &= (
            model.log_priors[MATCH] + weights.clip(0).sum(axis=0) > _MIN_CORROBORATED_LOG_ODDS
        )
        levels = comparisons.levels[:, is_corroborated]
        compared_counts = (levels != level.MISSING).sum(axis=1)
        agreeing_counts = level.IS_AGREEMENT[levels].sum(axis=1)
        return np.asarray(
            (compared_counts >= _MIN_CORROBORATED_PAIRS)
            & (agreeing_counts < _MAX_VOLATILE_AGREEMENT * compared_counts)
            & (np.array(profile.roles) == Role.NONE)
        )

    def _sample_pairs(self, class_log_odds: Floats) -> tuple[Rows, Floats]:
        """Return the indices of some `pairs`, mostly related ones, and each one's weight."""
        if self._records.has_competition:  # a sample would lack the competitors of its pairs
            log_odds = to_match_log_odds(class_log_odds)
            is_possible = (
                log_odds + self._compute_context(slice(None), log_odds) > NEGLIGIBLE_LOG_ODDS
            )
            indices = np.flatnonzero(
                is_possible | (class_log_odds[VARIANT] > _MIN_VARIANT_LOG_ODDS)
            )
            return indices, np.ones(len(indices))
        rates = to_probabilities(class_log_odds.max(axis=0)) + _SAMPLING_FLOOR
        rates = np.minimum(rates * _SAMPLE_SIZE / (rates.sum() + 1), 1)
        indices = np.flatnonzero(self._rng.random(len(rates)) < rates)
        return indices, 1 / rates[indices]

    def _select_outside_pairs(self) -> Comparisons:
        """Return the random pairs that may match but are no candidates, as in a large group."""
        is_agreeing = level.IS_AGREEMENT.take(self._random_comparisons.levels).any(axis=0)
        is_selected = self._is_outside & is_agreeing & (not self._records.has_competition)
        outside = self._random_comparisons.take_pairs(np.flatnonzero(is_selected))
        log_odds = self.model.predict_class_log_odds(outside)[:NAMESAKE].max(axis=0)
        return outside.take_pairs(np.flatnonzero(log_odds > _MIN_VARIANT_LOG_ODDS))

    def _run_iteration(self, indices: Rows, sample_weights: Floats, outside: Comparisons) -> None:
        """Run the expectation and the maximization on the pairs `indices`."""
        records, model = self._records, self.model
        pairs, comparisons = self.pairs[indices], self.comparisons.take_pairs(indices)
        evidence = model.compute_evidence(comparisons)
        class_log_odds = model.compute_class_log_odds(evidence)
        context = self._compute_context(indices, to_match_log_odds(class_log_odds))
        posteriors = compute_posteriors(class_log_odds, context) * sample_weights
        matches = posteriors[MATCH]
        # Until the m probabilities are known, they cannot tell a record's candidates apart.
        if records.has_competition and not self._is_first_round:
            sides = records.list_sides(records.table_nodes)
            self.match_rates = MatchRates.from_probabilities(
                records.to_endpoints(pairs), matches, sides
            )

        # Weak variants are like chance pairs, and counting them in full would inflate their class.
        certainties = np.ones(posteriors.shape)
        certainties[VARIANT] = posteriors[VARIANT] / sample_weights
        counts = (posteriors * certainties) @ records.count_row_pairs(pairs)
        if outside.levels.size:
            outside_counts = compute_posteriors(model.predict_class_log_odds(outside), 0).sum(
                axis=1
            )
            pairs_per_draw = records.row_pair_count / len(self._random_pairs)
            counts[:NAMESAKE] += (outside_counts[:NAMESAKE] - _RANDOM_PAIR_NOISE).clip(
                0
            ) * pairs_per_draw
        counts[VARIANT:] += _MIN_RELATED_COUNT + _MIN_RELATED_PER_MATCH * counts[MATCH]
        counts[MATCH] += _MIN_MATCH_COUNT + _MIN_MATCHES_PER_RECORD * len(records)

        # Each entity counts alike, so that one large group does not set the m probabilities.
        degrees = np.bincount(pairs.ravel(), matches.repeat(2))
        match_weights = matches / np.maximum((degrees[pairs[:, 0]] + degrees[pairs[:, 1]]) / 2, 1)
        parameters = self._parameters.fit_matches(
            comparisons.levels, match_weights, self._random_agreement
        )
        parameters = parameters.fit_related(comparisons.levels, evidence, posteriors)
        if len(self._comparator.source_keys) and not self._is_first_round:
            source_effects = fit_source_effects(
                comparisons.levels,
                comparisons.source_pairs,
                match_weights,
                matches * records.count_row_pairs(pairs),
                self._source_shares,
                self._reader.profile.identity,
            )
            parameters = replace(parameters, source_effects=source_effects)
        self._parameters = replace(parameters, class_shares=counts / (records.row_pair_count + 1))


def _get_name_keys(batch: RecordBatch, _: Array) -> Rows:
    """Return the key of the identity column of each record of `batch`, or -1 if it is empty."""
    cells, identity = batch.parsed.cells, batch.parsed.profile.identity
    keys = cells.words.value_keys[:, identity].astype(np.int64)
    return np.where(cells.is_filled[:, identity], keys, -1)

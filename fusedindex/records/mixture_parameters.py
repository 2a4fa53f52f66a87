"""The probabilities of a mixture model during training, and the maximization step."""

from dataclasses import dataclass, replace

import numpy as np

from fusedindex.records import priors
from fusedindex.records.columns import ColumnProfile, Kind
from fusedindex.records.comparison import Comparator
from fusedindex.records.kernels import levels as level
from fusedindex.records.mixture import MATCH, NAMESAKE, VARIANT, Evidence, MixtureModel
from fusedindex.records.random_agreement import RandomAgreement
from fusedindex.records.source_effects import SourceEffects
from fusedindex.types import Array, Bits, Floats

_MATCH_PSEUDO_COUNT = 30  # pairs that follow the prior m probabilities
_MATCH_PSEUDO_SHARE = 0.05  # of the matches, in addition
_RELATED_PSEUDO_COUNT = 10  # pairs that follow the prior of a related class
_IMPOSSIBLE_LOG_ODDS = -100.0
_MIN_VARIANT_SHARE = 1e-6
_MAX_CLASS_SHARE = (
    0.05  # of all pairs; more come from a few large groups, and say nothing of others
)

# Without these bounds, the matches of one table could become a class of related records.
_MAX_DISAGREEMENT = 0.25  # in any column but long text
_MIN_IDENTITY_DISAGREEMENT = 0.02
_MIN_COMPARED_SHARE = 0.3  # of the matches, for a column to bound the identity's disagreement

_MIN_RANDOM_SHARE = 0.4  # of the matches, whose long texts agree only by chance


@dataclass(frozen=True, eq=False)
class MixtureParameters:
    """What EM estimates for one table, or for two if `links_two_tables`.

    match_shares: (column_count, LEVEL_COUNT), the m probabilities.
    variant_shares: (LEVEL_COUNT,), those of variants in the identity column.
    sharing: as in `MixtureModel`.
    class_shares: (CLASS_COUNT,), of all pairs.
    volatile_columns: (column_count,), those whose disagreement does not count.
    source_effects: as in `MixtureModel`.
    """

    profile: ColumnProfile
    links_two_tables: bool
    match_shares: Floats
    variant_shares: Floats
    sharing: Floats
    class_shares: Floats
    volatile_columns: Bits
    source_effects: SourceEffects | None = None

    @staticmethod
    def from_priors(
        profile: ColumnProfile,
        links_two_tables: bool,
        random_agreement: RandomAgreement,
        class_shares: Floats,
    ) -> MixtureParameters:
        return MixtureParameters(
            profile,
            links_two_tables,
            priors.build_match_shares(profile, random_agreement.shares),
            priors.build_variant_shares(profile),
            priors.build_sharing(profile)[0],
            class_shares,
            np.zeros(len(profile.kinds), bool),
        )

    def build_model(
        self, comparator: Comparator, random_agreement: RandomAgreement
    ) -> MixtureModel:
        profile, normalizers = self.profile, random_agreement.normalizers.copy()
        non_text = np.flatnonzero(~profile.is_text)
        normalizers[non_text, level.TYPO] = random_agreement.shares[non_text, level.TYPO]
        if comparator.name_information:
            normalizers[profile.identity, level.TYPO] = 1
        level_weights = np.log(self.match_shares / normalizers)
        level_weights[self.volatile_columns] *= ~level.IS_DISAGREEMENT
        level_weights[:, level.MISSING] = 0

        variant_shares = self.variant_shares
        if not self.links_two_tables:  # between two tables, competition reveals such variants
            variant_shares = priors.add_partial_variants(profile, variant_shares)
        variant_ratios = (variant_shares + _MIN_VARIANT_SHARE) / self.match_shares[profile.identity]
        variant_ratios[[level.MISSING, level.ELSEWHERE]] = 1

        class_shares = np.minimum(self.class_shares, _MAX_CLASS_SHARE)
        log_priors = np.log(class_shares / (1 - class_shares[MATCH]))
        # Competition tells namesakes from matches, and in a single column nothing could.
        if self.links_two_tables or np.count_nonzero(random_agreement.is_compared) < 2:
            log_priors[NAMESAKE] = _IMPOSSIBLE_LOG_ODDS
        return MixtureModel(
            comparator,
            level_weights,
            np.log(variant_ratios),
            random_agreement.dependence,
            self.sharing,
            log_priors,
            self.source_effects,
        )

    def fit_matches(
        self, levels: Array, weights: Floats, random_agreement: RandomAgreement
    ) -> MixtureParameters:
        """Return the parameters with the m probabilities of pairs at (column_count, n) `levels`.

        weights: (n,), how much each pair counts as a match.
        """
        counts = np.array([np.bincount(row, weights, level.LEVEL_COUNT) for row in levels], float)
        counts[:, level.MISSING] = 0
        totals = counts.sum(axis=1, keepdims=True)
        pseudo_counts = _MATCH_PSEUDO_COUNT + _MATCH_PSEUDO_SHARE * totals
        prior_shares = priors.build_match_shares(self.profile, random_agreement.shares)
        shares = (counts + pseudo_counts * prior_shares) / (totals + pseudo_counts)
        is_long = np.array(self.profile.kinds) == Kind.LONG_TEXT
        shares[is_long] = np.maximum(shares, _MIN_RANDOM_SHARE * random_agreement.shares)[is_long]
        if not self.links_two_tables:
            shares = self._bound_disagreement(shares, is_long, totals[:, 0])
            # Another number in a name or an address is another thing, unless labels say otherwise.
            conflicts = np.outer(~is_long, level.IS_NUMBER_CONFLICT)
            shares[conflicts] = np.minimum(shares[conflicts], prior_shares[conflicts])
        return replace(self, match_shares=shares)

    def _bound_disagreement(self, shares: Floats, is_long: Bits, match_counts: Floats) -> Floats:
        """Return the m probabilities `shares`, with less disagreement where there is too much."""
        identity = self.profile.identity
        actual = shares @ level.IS_DISAGREEMENT
        bounded = np.where(is_long, actual, np.minimum(actual, _MAX_DISAGREEMENT))
        # Matches differ in the identity no more often than in some other column.
        is_peer = match_counts > _MIN_COMPARED_SHARE * match_counts[identity]
        is_peer &= ~self.volatile_columns
        is_peer[identity] = False
        peer_limit = bounded[is_peer].max(initial=_MIN_IDENTITY_DISAGREEMENT)
        bounded[identity] = min(bounded[identity], peer_limit)
        lowered, raised = bounded / actual, (1 - bounded) / (1 - actual)
        return np.asarray(
            shares * np.where(level.IS_DISAGREEMENT, lowered[:, None], raised[:, None])
        )

    def fit_related(
        self, levels: Array, evidence: Evidence, posteriors: Floats
    ) -> MixtureParameters:
        """Return the parameters with related classes fitted to (CLASS_COUNT, n) `posteriors`."""
        initial_sharing, max_sharing = priors.build_sharing(self.profile)
        is_present = (levels != level.MISSING).astype(np.float32)
        # Only agreement shows sharing, and a shared column agrees only as often as a match's.
        ratios = np.exp(evidence.weights) * level.IS_OVERLAP.take(levels)
        overlap_shares = self.match_shares @ level.IS_OVERLAP
        sharing = np.empty(self.sharing.shape)
        for index, weights in enumerate(posteriors[VARIANT:].astype(np.float32)):
            previous = self.sharing[index, :, None].astype(np.float32)
            shared_odds = previous / (1 - previous) * ratios
            shared_counts = (shared_odds / (1 + shared_odds)) @ weights / overlap_shares
            shared_counts += _RELATED_PSEUDO_COUNT * initial_sharing[index]
            sharing[index] = shared_counts / (is_present @ weights + _RELATED_PSEUDO_COUNT)

        counts = np.bincount(levels[self.profile.identity], posteriors[VARIANT], level.LEVEL_COUNT)
        counts = counts * level.IS_DISAGREEMENT
        counts = counts + _RELATED_PSEUDO_COUNT * priors.build_variant_shares(self.profile)
        return replace(
            self, sharing=np.minimum(sharing, max_sharing), variant_shares=counts / counts.sum()
        )

"""The learners and binarizers that `auto` tries for each task type.

To add a learner, subclass `Learner` in `learners.py` and add one line below. The first applicable
entry of each tuple is the default, which another replaces only by scoring significantly better.
"""

from dataclasses import dataclass

from fusedindex.training.auto import learners
from fusedindex.training.auto.binarizer import Binarizer
from fusedindex.training.auto.folds import MAX_FOLD_COUNT
from fusedindex.training.auto.learner import Learner
from fusedindex.training.task import TaskType


@dataclass(frozen=True)
class Candidates:
    """The search space for one task type.

    unsupervised_fraction: the fraction of the bits that ignore the labels.
    max_fold_count: the number of folds that the learners are fitted to, at most.
    """

    learners: tuple[Learner, ...]
    binarizers: tuple[Binarizer, ...]
    unsupervised_fraction: float = 0.0
    max_fold_count: int = MAX_FOLD_COUNT


CANDIDATES = {
    TaskType.NEIGHBOURS: Candidates(
        learners=(
            learners.Principal(),
            learners.Unlearned(),
        ),
        binarizers=(
            Binarizer("itq", 256),
            Binarizer("itq", 64),
            Binarizer("random", 512),
        ),
    ),
    # Up to `MAX_TEACHER_ITEMS`, the network is uncontested and `choose_logit_binarizer` decides.
    TaskType.CLASSES: Candidates(
        learners=(
            learners.Network(),
            learners.Whitened(shrinkage=0.3),
            learners.Whitened(shrinkage=0.01),
            learners.Unlearned(),
        ),
        binarizers=(
            Binarizer("itq", 32),
            Binarizer("refined", 32),
            Binarizer("refined", 128),
        ),
        unsupervised_fraction=1 / 8,
    ),
    TaskType.GROUPS: Candidates(
        learners=(
            learners.Whitened(shrinkage=0.3),
            learners.Whitened(shrinkage=0.1),
            learners.Whitened(shrinkage=1.0),
            learners.Whitened(shrinkage=0.01),
            learners.Whitened(shrinkage=0.3, n_units=512),
            learners.Unlearned(),
        ),
        binarizers=(
            Binarizer("refined", 80, for_new_groups=True),
            Binarizer("refined", 160, for_new_groups=True),
            Binarizer("refined", 32, for_new_groups=True),
            Binarizer("random", 32),
            Binarizer("itq", 32),
            Binarizer("random", 512),
        ),
    ),
    TaskType.SPARSE_PAIRS: Candidates(
        learners=(
            learners.Clustered(),
            learners.Whitened(shrinkage=0.3),
            learners.Whitened(shrinkage=0.03),
            learners.Unlearned(),
        ),
        binarizers=(
            Binarizer("itq", 32),
            Binarizer("itq", 16),
            Binarizer("itq", 8),
            Binarizer("refined", 32),
        ),
        unsupervised_fraction=1 / 8,
        max_fold_count=1,
    ),
}

"""What an application contributes to training. See `extraction`."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fusedindex.batch import Batch
from fusedindex.encoding.model import Model
from fusedindex.features import Layout
from fusedindex.items.snapshot import Snapshot
from fusedindex.matching.labels import Supervision
from fusedindex.training.settings import TrainingSettings
from fusedindex.types import Progress, Rows

NO_LABELLED_PAIRS = np.empty((0, 3), np.int64)


@dataclass(frozen=True)
class TrainingJob:
    """The validated input of one training.

    labelled_rows: the rows of `batch` that have class labels, if not all of them need to.
    """

    settings: TrainingSettings
    batch: Batch
    supervision: Supervision | None
    layout: Layout
    progress: Progress | None
    labelled_rows: Rows | None = None


class TrainingResult(NamedTuple):
    """A model, the layout to save with it, and the job's items in the form that it encodes."""

    model: Model
    layout: Layout
    batch: Batch


class Trainer:
    """The training of plain vectors, and the base class of an application's. It has no state."""

    default_n_bits: int | None = None
    """The code length if the caller chose none. None leaves the index's."""

    def train_model(self, job: TrainingJob) -> TrainingResult:
        """Fit the first model of an index."""
        return fit_vectors(job)

    def retrain_model(
        self, job: TrainingJob, previous: Snapshot, labelled_pairs: Rows
    ) -> TrainingResult:
        """Fit a model to replace that of `previous`.

        labelled_pairs: `(n, 3)` rows of `job.batch` and labels, from the label store.
        """
        return fit_vectors(job)


def fit_vectors(job: TrainingJob) -> TrainingResult:
    """Fit a model by the method of `job.settings`."""
    from fusedindex.training.pipeline import fit_model

    model = fit_model(job.settings, job.batch, job.supervision, job.progress, job.labelled_rows)
    return TrainingResult(model, job.layout, job.batch)

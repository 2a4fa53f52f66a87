"""`auto`, the default method: it selects a learner and a binarizer on held-out items.

To add a learner, subclass `Learner` in `learners.py` and list it in `candidates.py`.

| Module | Job |
| --- | --- |
| `model_selection.py` | the steps of `Auto.fit` |
| `candidates.py` | the learners and binarizers that are tried for each task type |
| `recipes.py` | selecting among those by cross-validation |
| `learner.py` | the `Learner` base class, its input and its output |
| `learners.py` | the learners |
| `classifier.py` | from classes to a network that holds no item |
| `teacher.py`, `distillation.py` | fitting its teacher; training on the teacher's logits |
| `fused_kernel.py`, `kernel_ridge.py` | the teacher's kernel; its regression and tuning |
| `label_training.py`, `network.py` | training on many labels; the gradients and the optimizer |
| `latent_classes.py` | from a few pairs to classes |
| `binarizer.py` | from a learner's embedding to bits |
| `preprocessing.py` | each feature's transform and weight |
| `folds.py` | cross-validation splits |

Cheap to import, because opening an index imports it: the other modules are loaded by `fit`.
"""

from dataclasses import dataclass

import numpy as np

from fusedindex.hashing.sample import Sample
from fusedindex.training.methods import FitResult
from fusedindex.types import Progress


@dataclass(frozen=True)
class Auto:
    """The learner and the binarizer that score best on held-out items."""

    name: str = "auto"
    max_items: int = 65_536

    def fit(
        self, sample: Sample, n_bits: int, rng: np.random.Generator, progress: Progress
    ) -> FitResult:
        from fusedindex.training.auto.model_selection import fit_best_recipe

        return fit_best_recipe(sample, n_bits, rng, progress)

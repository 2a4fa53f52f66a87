"""The interface between the core and an application, such as records or images.

An application's feature extractor is a mapping of `ExtractedFeature`. Each feature carries the
extractor's description, so it is still recognized in `{**images, "clip": vectors}`. Training saves
the description in the layout, under `described`.

The `kind` of that description selects the application. It may subclass six classes of the core,
whose own behaviour is that for plain vectors:

- `encoding.hasher.FeatureHasher` computes bits from the extracted feature. Vectors have none.
- `matching.scorer.Scorer` scores the candidates of a query.
- `items.application.Application` verifies candidates, and takes part in changes of the items.
- `items.text.TextExtractor` gives the text of items and queries. Vectors have none.
- `matching.duplicates.DuplicateFinder` finds and groups duplicates.
- `training.trainer.Trainer` fits the model.

`get_implementation` imports a subclass at its first use, so the core imports no application.

An earlier version of a description may be outdated: this release reads its items, but not its
model. It then has its own subclasses, and `Application.migrate_snapshot` converts it on loading.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, Self

import numpy as np

from fusedindex.errors import CorruptIndexError
from fusedindex.types import Array, Rows

type Description = Mapping[str, Any]
"""JSON. `kind` and `version` identify the feature extractor; the other keys are its own."""


class _Registration(NamedTuple):
    """An application.

    versions: of its feature extractor, that this release reproduces.
    subclasses: `module:class` of each of its subclasses, by the name of the base class.
    outdated_versions: those that this release migrates.
    outdated_subclasses: as `subclasses`, which they override for `outdated_versions`.
    """

    versions: tuple[int, ...]
    subclasses: Mapping[str, str]
    outdated_versions: tuple[int, ...] = ()
    outdated_subclasses: Mapping[str, str] = {}


# A module that is named here must also be imported in `bundled_modules.py`.
_APPLICATIONS = {
    "images": _Registration(
        versions=(1, 2),
        subclasses={
            "Application": "fusedindex.images.application:ImageApplication",
            "DuplicateFinder": "fusedindex.images.application:ImageDuplicateFinder",
            "Trainer": "fusedindex.images.training:ImageTrainer",
        },
    ),
    "records": _Registration(
        versions=(2,),
        subclasses={
            "FeatureHasher": "fusedindex.records.hasher:RecordHasher",
            "Scorer": "fusedindex.records.scorer:RecordScorer",
            "Application": "fusedindex.records.application:RecordApplication",
            "DuplicateFinder": "fusedindex.records.application:RecordDuplicateFinder",
            "TextExtractor": "fusedindex.records.text_search:RecordTextExtractor",
            "Trainer": "fusedindex.records.training:RecordTrainer",
        },
        outdated_versions=(1,),
        outdated_subclasses={
            "Scorer": "fusedindex.records.migration:Version1Scorer",
            "Application": "fusedindex.records.migration:Version1Application",
        },
    ),
}


class ExtractedFeature(ABC):
    """A feature that a feature extractor made: `(n_items, n_columns)`, read by slices of rows."""

    dtype: np.dtype[Any] = np.dtype(np.float32)
    shape: tuple[int, int]
    description: Description
    ids: Array | None

    @abstractmethod
    def __getitem__(self, rows: Any) -> Any: ...

    @abstractmethod
    def select_items(self, rows: slice | Rows) -> Self:
        """Return the feature of the items at `rows` only, small enough to send to a worker."""

    def conform_to(self, saved: Description) -> Self:
        """Return the feature as an index with the description `saved` extracts it.

        An extractor that is fitted to its items overrides this.
        """
        return self

    def resolve_metadata(self, given: Any, kinds: Mapping[str, Any], /) -> Any:
        """Return the metadata to store, from the caller's `given` and the index's column types."""
        return given

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)


def find_extracted_features(features: object) -> dict[str, ExtractedFeature]:
    """Return those of a caller's `features` that a feature extractor made."""
    entries = features.items() if isinstance(features, Mapping) else ()
    return {name: value for name, value in entries if isinstance(value, ExtractedFeature)}


def validate_description(description: Description | None) -> None:
    """Raise `CorruptIndexError` if this release lacks the extractor that `description` names."""
    if description is None:
        return
    registration = _find_registration(description)
    if registration is None or description.get("version") not in registration.versions:
        raise CorruptIndexError(
            "the index's features were extracted by a newer release of fusedindex"
        )


def is_outdated(description: Any) -> bool:
    """Return whether an index with `description` must be migrated before it is used."""
    registration = _find_registration(description)
    return registration is not None and description.get("version") in registration.outdated_versions


def get_implementation[T](base: type[T], description: Description | None) -> type[T]:
    """Return the subclass of `base` for the application of `description`, or else `base`."""
    registration = _find_registration(description)
    if registration is None:
        return base
    paths = registration.subclasses
    if is_outdated(description):
        paths = {**paths, **registration.outdated_subclasses}
    subclass: type[T] = _import_class(paths[base.__name__]) if base.__name__ in paths else base
    return subclass


@cache
def _import_class(path: str) -> Any:
    module_name, class_name = path.split(":")
    return getattr(import_module(module_name), class_name)


def _find_registration(description: object) -> _Registration | None:
    """`description` may come from a file, and so be any JSON value."""
    if not isinstance(description, Mapping):
        return None
    return _APPLICATIONS.get(str(description.get("kind")))

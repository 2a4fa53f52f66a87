"""An index finds its application by the description of its feature extractor."""

import pytest

from fusedindex import CorruptIndexError
from fusedindex.extraction import get_implementation, validate_description
from fusedindex.items.application import Application
from fusedindex.matching.duplicates import DuplicateFinder
from fusedindex.matching.scorer import Scorer
from fusedindex.training.trainer import Trainer

BASE_CLASSES = [Scorer, Application, DuplicateFinder, Trainer]


@pytest.mark.parametrize("base", BASE_CLASSES)
def test_plain_vectors_use_the_base_class(base):
    assert get_implementation(base, None) is base


@pytest.mark.parametrize("kind", ["records", "images"])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("base", BASE_CLASSES)
def test_an_application_supplies_subclasses_from_its_package(base, kind, version):
    implementation = get_implementation(base, {"kind": kind, "version": version})
    if (base, kind) == (Scorer, "images"):
        assert implementation is base
    else:
        assert issubclass(implementation, base)
        assert implementation.__module__.startswith(f"fusedindex.{kind}.")


@pytest.mark.parametrize(
    "description",
    [
        {"kind": "audio", "version": 1},
        {"kind": "records", "version": 3},
        {"kind": ["records"], "version": [1]},
        {},
        "records",
    ],
)
def test_an_unsupported_description_is_rejected(description):
    with pytest.raises(CorruptIndexError, match="newer release"):
        validate_description(description)

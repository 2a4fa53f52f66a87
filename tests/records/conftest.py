import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from fusedindex import link


@pytest.fixture(scope="session")
def synthetic():
    """The benchmarks' generator of person records with typing errors."""
    return SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "people.py"))


@pytest.fixture(scope="session")
def two_tables(synthetic):
    """Two tables of 300 records, and the set of their matching pairs of rows."""
    left, right, matches = synthetic.generate_two_tables(300)
    return left, right, set(map(tuple, matches.tolist()))


@pytest.fixture(scope="session")
def one_table(synthetic):
    """A table of 300 records, and the entity of each."""
    return synthetic.generate_one_table(300)


@pytest.fixture(scope="session")
def two_table_links(two_tables):
    """The links of `two_tables`. Tests share their index, so must not change its items."""
    left, right, _ = two_tables
    return link(left, right)

"""On generated people, `link` finds the duplicates and knows how well it did."""

import random
import runpy
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from fusedindex import link

generator = SimpleNamespace(**runpy.run_path(Path(__file__).with_name("generated_tables.py")))
Settings = generator.TableSettings

MIN_F1 = 0.9
MIN_F1_WITH_ANSWERS = 0.93
MAX_F1_LOSS_FROM_ANSWERS = 0.02
MAX_FALSE_PAIRS = 3  # in a table without duplicates
MAX_ESTIMATE_ERROR = 0.15
QUESTION_COUNT = 20

CASES = {
    "no duplicates": Settings(1000, 0, seed=1),
    "no duplicates, with every hazard": Settings(
        1000, 0, household_rate=0.3, placeholder_rate=0.05, has_dependent_columns=True, seed=2
    ),
    "rare duplicates": Settings(2000, 0.015, (2,), seed=3),
    "pairs only": Settings(500, 0.5, (2,), seed=4),
    "nine tenths duplicates": Settings(1000, 0.9, (5, 10, 20, 40), seed=5),
    "a group of 500": Settings(1000, 0.6, large_group_size=500, seed=6),
    "households": Settings(1000, 0.15, household_rate=0.5, seed=7),
    "well-known placeholders": Settings(800, 0.15, placeholder_rate=0.1, seed=8),
    "arbitrary placeholders": Settings(
        800, 0.15, placeholder_rate=0.1, placeholders="arbitrary", seed=9
    ),
    "dependent columns": Settings(1000, 0.1, has_dependent_columns=True, seed=10),
    "many errors and moves": Settings(
        600,
        0.4,
        typo_rate=0.3,
        initial_rate=0.15,
        swap_rate=0.1,
        move_rate=0.2,
        missing_rate=0.1,
        seed=11,
    ),
    "every hazard": Settings(
        1500,
        0.3,
        (2, 2, 3, 5, 12),
        household_rate=0.3,
        placeholder_rate=0.05,
        placeholders="arbitrary",
        has_dependent_columns=True,
        seed=12,
    ),
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # `link` warns of doubtful pairs


@cache
def link_case(name, budget):
    """Return the table of case `name`, its links after up to `budget` answers, and their score."""
    table = generator.generate_table(CASES[name])
    links = link(table.rows, ask=table.is_match if budget else None, budget=budget)
    return table, links, table.score_groups(links.groups)


def assert_accurate(table, groups, min_f1):
    score = table.score_groups(groups)
    if not score.match_count:
        assert score.found_count <= MAX_FALSE_PAIRS
        return
    assert score.f1 >= min_f1, score


@pytest.mark.parametrize("name", CASES)
def test_duplicates_are_found_without_labels(name):
    table, links, _ = link_case(name, 0)
    assert_accurate(table, links.groups, MIN_F1)


@pytest.mark.parametrize("name", CASES)
def test_estimates_are_accurate_or_withheld(name):
    _, links, score = link_case(name, 0)
    for estimate, expected in [(links.precision, score.precision), (links.recall, score.recall)]:
        if estimate is None:
            assert links.withheld
        elif expected is not None:
            assert estimate == pytest.approx(expected, abs=MAX_ESTIMATE_ERROR), score


@pytest.mark.parametrize("name", CASES)
def test_answers_keep_or_raise_the_score(name):
    table, links, _ = link_case(name, QUESTION_COUNT)
    unlabelled_f1 = link_case(name, 0)[2].f1 or 0
    min_f1 = max(MIN_F1_WITH_ANSWERS, unlabelled_f1 - MAX_F1_LOSS_FROM_ANSWERS)
    assert_accurate(table, links.groups, min_f1)


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].duplicate_rate])
def test_answers_give_both_estimates(name):
    _, links, score = link_case(name, QUESTION_COUNT)
    assert links.precision == pytest.approx(score.precision, abs=MAX_ESTIMATE_ERROR), score
    assert links.recall == pytest.approx(score.recall, abs=MAX_ESTIMATE_ERROR), score


@pytest.mark.parametrize("axis", ["rows", "columns"])
@pytest.mark.parametrize("name", CASES)
def test_order_does_not_change_the_result(name, axis):
    table, expected, _ = link_case(name, 0)
    rows, columns = list(table.rows), list(table.rows[0])
    random.Random(0).shuffle(rows if axis == "rows" else columns)
    actual = link([{column: row[column] for column in columns} for row in rows])
    assert set(map(frozenset, actual.groups)) == set(map(frozenset, expected.groups))
    assert actual.precision == pytest.approx(expected.precision, abs=0.01)
    assert actual.recall == pytest.approx(expected.recall, abs=0.01)


def test_a_large_group_hides_no_small_one():
    """Pairwise F1 is dominated by the large group, so the two are checked apart."""
    table, links, _ = link_case("a group of 500", 0)
    largest, *others = sorted(links.groups, key=len, reverse=True)
    assert 490 <= len(largest) <= 502
    members = set(largest)
    entities = {id: entity for id, entity in table.entities.items() if id not in members}
    assert_accurate(generator.GeneratedTable([], entities), others, MIN_F1)


@pytest.mark.parametrize("name", CASES)
def test_the_generator_follows_its_settings(name):
    settings = CASES[name]
    table = generator.generate_table(settings)
    assert table == generator.generate_table(settings)
    assert len(table.rows) == settings.row_count
    entity_count = len(set(table.entities.values()))
    assert 1 - entity_count / settings.row_count == pytest.approx(settings.duplicate_rate)

"""Tables on which a plausible model is confident and wrong, or misses what a reader would see."""

import random
import runpy
from datetime import date, timedelta
from itertools import combinations, product
from pathlib import Path
from types import SimpleNamespace

import pytest

from fusedindex import FusedIndex, Records, link
from fusedindex.records import AnswerFiles

generator = SimpleNamespace(**runpy.run_path(Path(__file__).with_name("generated_tables.py")))
add_typo, generate_words = generator.add_typo, generator.generate_words

PERSON_COLUMNS = ("first_name", "last_name", "birth_date", "street", "city", "phone")
MAX_OVERESTIMATE = 0.15

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # `link` warns of doubtful pairs


@pytest.fixture
def rng():
    return random.Random(0)


@pytest.fixture
def population(rng):
    return generator.Population(rng)


@pytest.fixture
def people(population, rng):
    """600 people, and then a copy of each of the first 80 with one typing error."""
    originals = [population.generate_person() | {"ssn": generate_ssn(rng)} for _ in range(600)]
    columns = rng.choices(["first_name", "last_name", "street"], k=80)
    return originals + [
        person | {column: add_typo(person[column], rng)}
        for person, column in zip(originals, columns, strict=False)
    ]


def generate_ssn(rng):
    return f"{rng.randint(900, 999)}-{rng.randint(10, 99)}-{rng.randint(1000, 9999)}"


def select_columns(rows, columns=PERSON_COLUMNS):
    return [{column: row[column] for column in columns} for row in rows]


def collect_pairs(links):
    """Return the linked pairs of ids. Within one table, the lower id is first."""
    if links.groups is None:
        return set(zip(links.left.tolist(), links.right.tolist(), strict=True))
    return {pair for group in links.groups for pair in combinations(sorted(group), 2)}


def build_pairs(left_start, right_start, count):
    return {(left_start + index, right_start + index) for index in range(count)}


def assert_found(links, expected, min_recall=0.9, min_precision=0.9):
    actual = collect_pairs(links)
    correct_count = len(actual & expected)
    assert correct_count >= min_recall * len(expected)
    assert correct_count >= min_precision * len(actual)
    assert (links.precision or 0) <= correct_count / len(actual) + MAX_OVERESTIMATE


def generate_products(rng, count, categories):
    """Return products of a few brands, each with its own model number."""
    brands, series = generate_words(rng, 15), generate_words(rng, 60)
    return [
        {
            "brand": rng.choice(brands),
            "series": rng.choice(series),
            "category": rng.choice(categories),
            "model": "".join(rng.choices("ABCDHKLMPRSTVX", k=3)) + f"-{rng.randint(100, 9999)}",
            "price": rng.choice([19, 29, 49, 79, 99, 149, 199, 299, 499]) + 0.99,
        }
        for _ in range(count)
    ]


def test_spouses_are_not_merged(people, population, rng):
    spouses = [population.generate_relative(row, rng.randint(90, 2000)) for row in people[300:340]]
    links = link(select_columns(people + spouses))
    assert len(collect_pairs(links) & build_pairs(300, 680, 40)) <= 2
    assert_found(links, build_pairs(0, 600, 80))


def test_twins_with_their_own_identifiers_are_not_merged(people, population, rng):
    twins = [
        population.generate_relative(row, 0) | {"ssn": generate_ssn(rng)} for row in people[300:340]
    ]
    links = link(select_columns(people + twins, [*PERSON_COLUMNS, "ssn"]))
    assert len(collect_pairs(links) & build_pairs(300, 680, 40)) <= 2
    assert_found(links, build_pairs(0, 600, 80))


def test_twins_that_differ_only_in_first_name_are_not_certain(people, population):
    twins = [population.generate_relative(row, 0) for row in people[300:320]]
    links = link(select_columns(people + twins))
    assert (links.probabilities[links.right >= 680] > 0.9).sum() <= 2
    assert_found(links, build_pairs(0, 600, 80), min_precision=0.75)


def test_people_who_moved_are_found(people, population):
    moved = [row | population.generate_address() for row in people[300:340]]
    links = link(select_columns(people + moved, [*PERSON_COLUMNS, "ssn"]))
    assert len(collect_pairs(links) & build_pairs(300, 680, 40)) >= 36
    assert_found(links, build_pairs(0, 600, 80) | build_pairs(300, 680, 40))


@pytest.mark.parametrize(
    "placeholders",
    [
        dict.fromkeys(PERSON_COLUMNS[2:], "unknown"),
        {"birth_date": "1900-01-01", "street": "Not given", "city": "-", "phone": "999-999-9999"},
        {
            "birth_date": "1971-06-15",
            "street": "1 Depot Way",
            "city": "Hub",
            "phone": "415-555-0132",
        },
    ],
    ids=["one word", "well-known", "arbitrary"],
)
@pytest.mark.parametrize("count", [12, 60])
def test_placeholders_do_not_merge_strangers(people, population, placeholders, count):
    strangers = [population.generate_person() | placeholders for _ in range(count)]
    links = link(select_columns(people + strangers))
    assert sum(second >= 680 for _, second in collect_pairs(links)) <= 1
    assert_found(links, build_pairs(0, 600, 80))


@pytest.mark.parametrize("columns", [PERSON_COLUMNS[2:], PERSON_COLUMNS], ids=["named", "blank"])
def test_placeholders_do_not_link_two_tables(people, population, columns):
    placeholders = dict.fromkeys(columns, "not provided") | {"phone": "000-000-0000"}
    left, right = (
        select_columns(rows + [population.generate_person() | placeholders for _ in range(40)])
        for rows in (people[:400], people[:150] + people[400:600])
    )
    assert_found(link(left, right), build_pairs(0, 0, 150))
    assert max(map(len, link(left).groups), default=0) <= 2


def test_a_typo_is_found_beside_a_birth_date_in_three_columns(population, rng):
    rows = []
    for _ in range(2000):
        person = population.generate_person()
        parts = zip(
            ["year", "month", "day"], map(int, person["birth_date"].split("-")), strict=True
        )
        rows.append({"given": person["first_name"], "family": person["last_name"], **dict(parts)})
    copies = [row | {"family": add_typo(row["family"], rng)} for row in rows[:200]]
    assert_found(link(rows + copies), build_pairs(0, 2000, 200))


def test_case_and_strokes_hide_no_duplicate(population):
    spellings = {"Strauß": "STRAUSS", "Işıl": "ISIL", "Jørgen": "Jorgen", "Michał": "Michal"}  # noqa: RUF001
    people = [population.generate_person() for _ in range(300)]
    names = sorted({f"{person['first_name']} {person['last_name']}" for person in people})
    spelled = [f"{name} Okonkwo" for name in [*spellings, *spellings.values()]]
    assert build_pairs(0, 4, 4) <= collect_pairs(link({"name": spelled + names}))


def test_filler_words_hide_no_duplicate(rng):
    partners = rng.sample(list(combinations(generate_words(rng, 300), 2)), 400)
    suffixes = ["LLP", "Partners", "Associates", "Group", ""]
    names = [f"{first} {second} {rng.choice(suffixes)}" for first, second in partners]
    formats = ["{} & {}", "{} and {}", "The {} {} Company"]
    names += [rng.choice(formats).format(*pair) for pair in partners[:60]]
    assert_found(link({"firm": names}), build_pairs(0, 400, 60))


def test_marks_in_numbers_tell_products_apart(rng):
    variants = {
        "Bisoprolol capsules {} mg": ("1.5", "15"),
        "Brass elbow {} inch": ("3/4", "34"),
        "Mineral water {} l": ("0.5", "5"),
        "Effective {} handbook": ("C++", "C#"),
        "Redmi Note {} handset": ("13+", "13"),
    }
    names = [text.format(value) for text, values in variants.items() for value in values]
    names += [f"{word} capsules {rng.randint(1, 400)} mg" for word in generate_words(rng, 200)]
    assert [group for group in link({"name": names}).groups if min(group) < 10] == []


def test_other_houses_of_a_street_are_not_linked(rng):
    towns = generate_words(rng, 3)
    streets = [(word, rng.choice(towns)) for word in generate_words(rng, 15)]
    houses = rng.sample(list(product(range(1, 50), streets)), 450)
    left, right = (
        [
            {"address": spelling.format(number, street), "town": town}
            for number, (street, town) in rows
        ]
        for spelling, rows in [
            ("{} {} Street", houses[:300]),
            ("{} {} ST", houses[:150] + houses[300:]),
        ]
    )
    assert_found(link(left, right), build_pairs(0, 0, 150))


def test_recurring_payments_are_not_all_linked_with_confidence(rng):
    debits, credits = [], []
    for payer in generate_words(rng, 100):
        amount = rng.randint(500, 90_000) / 100
        for month in range(3, 9):
            day = date(2025, month, rng.randint(1, 4))
            debits.append({"reference": f"{payer} subscription", "amount": amount, "booked": day})
            credits.append(debits[-1] | {"booked": day + timedelta(rng.randint(1, 3))})
    order = rng.sample(range(600), 600)
    links = link(debits, [credits[index] for index in order])
    expected = {(index, row) for row, index in enumerate(order)}
    assert_found(links, expected, min_recall=0.8, min_precision=0.8)


def test_nearby_coordinates_support_a_match(rng):
    rows, countries = [], generate_words(rng, 5)
    for name in generate_words(rng, 300):
        latitude, longitude = rng.uniform(-55, 70), rng.uniform(-180, 180)
        country = rng.choice(countries)
        for label in (name, f"{name}, {country}", f"{name.upper()} ({country})"):
            position = [round(rng.gauss(value, 0.003), 4) for value in (latitude, longitude)]
            cells = [label, *(position if rng.random() < 0.75 else [None, None])]
            rows.append(dict(zip(["place", "latitude", "longitude"], cells, strict=True)))
    expected = {pair for row in range(0, 900, 3) for pair in combinations(range(row, row + 3), 2)}
    assert_found(link(rows), expected, min_recall=0.85)


def test_a_shared_footer_does_not_make_duplicates(rng):
    words = generate_words(rng, 2500)
    footer, *bodies = (" ".join(rng.choices(words, k=count)) for count in [90] + [100] * 200)
    resent = [f"Fwd: {body}" for body in bodies[:25]]
    signed = [" ".join([*rng.choices(words, k=45), footer]) for _ in range(30)]
    assert collect_pairs(link({"message": bodies + resent + signed})) == build_pairs(0, 200, 25)


def test_a_small_overlap_is_found(rng):
    products = generate_products(rng, 760, ["Speaker", "Camera", "Monitor", "Router", "Printer"])
    left = [
        {"name": "{brand} {series} {category} - {model}".format(**row), "price": row["price"]}
        for row in products[:400]
    ]
    right = [
        {
            "name": " ".join(
                [row["brand"], row["model"].replace("-", " "), row["category"], extra]
            ),
            "price": round(row["price"] * rng.uniform(0.75, 1.1), 2),
        }
        for row in products[:40] + products[400:]
        for extra in [rng.choice(["", "Black", "with Remote", "Retail Pack", row["series"]])]
    ]
    assert_found(link(left, right), build_pairs(0, 0, 40), min_recall=0.7, min_precision=0.8)


def test_unrelated_catalogues_are_not_linked_by_price(rng):
    left, right = (
        [
            {"name": "{brand} {series} {category} {model}".format(**row), "price": price}
            for row in generate_products(rng, 400, categories)
            for price in [rng.randint(5, 900) + 0.99]
        ]
        for categories in (["Speaker", "Camera", "Monitor"], ["Antivirus", "Tax Suite", "Game"])
    )
    assert len(link(left, right)) <= 4


def test_equal_values_in_other_columns_are_no_evidence(rng):
    answers = sorted({tuple(rng.choices(range(1, 6), k=14)) for _ in range(250)})
    rng.shuffle(answers)
    survey = [{f"item_{index}": value for index, value in enumerate(row)} for row in answers]
    assert len(link(survey)) <= 3
    assert_found(link(survey, survey), build_pairs(0, 0, len(survey)), min_recall=0.98)


@pytest.mark.parametrize("budget", [0, 30])
def test_the_saved_index_has_the_groups_of_the_links(tmp_path, budget):
    settings = generator.TableSettings(600, 0.5, typo_rate=0.35, missing_rate=0.25, move_rate=0.3)
    table = generator.generate_table(settings)
    links = link(table.rows, ask=table.is_match, budget=budget)
    links.index.save(tmp_path / "people.fidx")
    for index in (links.index, FusedIndex.load(tmp_path / "people.fidx")):
        assert set(map(frozenset, index.duplicates())) == set(map(frozenset, links.groups))


def test_saved_answers_follow_their_rows_in_python(tmp_path):
    path, names = tmp_path / "answers.csv", ["sony tv", "sony t.v.", "bose hifi", "canon eos"]
    answer_files = AnswerFiles([Records({"name": names})])
    answer_files.append_answer(path, (0, 1, True))
    answer_files.append_answer(path, (2, 3, False))
    with pytest.warns(UserWarning, match="rows that have changed"):
        links = link({"name": ["canon eos 5", "bose hifi", "sony tv", "sony t.v."]}, pairs=path)
    assert links.pairs == [(2, 3, True)]

"""A seeded generator of tables of people, and the scoring of links against its truth."""

import random
from collections import Counter
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import accumulate
from math import comb
from string import ascii_lowercase, digits

COMMON_FIRST_NAMES = """James Mary John Patricia Robert Jennifer Michael Linda William Elizabeth
David Susan Maria Jose Sarah Daniel Karen Thomas Anna Paul Laura Mark Emma Peter Olivia Ahmed
Wei Priya Kevin Nancy Brian Sofia George Helen Carlos Grace Ivan Fatima Oscar Ruth"""
COMMON_LAST_NAMES = """Smith Johnson Williams Brown Jones Garcia Miller Davis Rodriguez Martinez
Wilson Anderson Taylor Thomas Moore Jackson Martin Lee Nguyen Patel Kim Clark Lewis Walker Young"""
ONSETS = [*"bcdfghjklmnprstvwz", "br", "ch", "cl", "dr", "gr", "sh", "st", "th"]
RIMES = "a al an ar e el en er i in is o ol on or ock u um ley ton"
STREET_TYPES = {"Street": "St", "Road": "Rd", "Avenue": "Ave", "Lane": "Ln", "Drive": "Dr"}
EMAIL_DOMAINS = ["example.com", "example.com", "example.com", "example.org", "mail.example"]
ADDRESS_COLUMNS = ("street", "city", "postcode", "state", "phone")
DEPENDENT_COLUMNS = ("full_name", "postcode", "state")
WELL_KNOWN_PLACEHOLDERS = {
    "birth_date": "1900-01-01",
    "street": "Unknown",
    "phone": "000-000-0000",
    "email": "none@example.com",
}

OLDEST_BIRTH_DATE = date(1940, 1, 1)
DAYS_PER_YEAR = 365
PLACEHOLDER_CELL_RATE = 0.8  # of the cells that have a placeholder, in a row that has any
NAMESAKE_RATE = 0.05  # of children, who have a parent's first name
ABBREVIATION_RATE = 0.2  # of the streets of copies


@dataclass(frozen=True)
class TableSettings:
    """What `generate_table` makes. Each rate is from 0 to 1.

    duplicate_rate: the share of rows that repeat another row's person.
    group_sizes: a repeated person has one of these numbers of rows, chosen uniformly.
    large_group_size: the number of rows of one more person, within `duplicate_rate`, or 0.
    household_rate: the share of addresses with a spouse and up to two children.
    placeholder_rate: the share of rows with placeholders.
    placeholders: "well-known", or "arbitrary" for plausible values that many rows repeat.
    has_dependent_columns: whether there is a full name, and a postcode and a state for each city.
    typo_rate: of the cells of copies.
    initial_rate, swap_rate, move_rate: of copies.
    missing_rate: of the cells of all rows.
    """

    row_count: int = 1000
    duplicate_rate: float = 0.2
    group_sizes: tuple[int, ...] = (2, 2, 2, 3, 4)
    large_group_size: int = 0
    household_rate: float = 0.0
    placeholder_rate: float = 0.0
    placeholders: str = "well-known"
    has_dependent_columns: bool = False
    typo_rate: float = 0.12
    initial_rate: float = 0.05
    swap_rate: float = 0.04
    move_rate: float = 0.05
    missing_rate: float = 0.05
    seed: int = 0


@dataclass(frozen=True)
class GeneratedTable:
    """`rows` are dicts that begin with an "id". `entities` maps each id to its person's number."""

    rows: list[dict]
    entities: dict[str, int]

    def is_match(self, left, right):
        """Return whether two records are one person. This is valid as `ask`."""
        return self.entities[left["id"]] == self.entities[right["id"]]

    def score_groups(self, groups):
        """Return the pairwise `Score` of `groups`, which are lists of ids."""
        return Score(
            sum(count_equal_pairs(map(self.entities.get, group)) for group in groups),
            sum(comb(len(group), 2) for group in groups),
            count_equal_pairs(self.entities.values()),
        )


@dataclass(frozen=True)
class Score:
    """Counts of pairs. A share is None if its denominator is 0."""

    correct_count: int
    found_count: int
    match_count: int

    @property
    def precision(self):
        return self.correct_count / self.found_count if self.found_count else None

    @property
    def recall(self):
        return self.correct_count / self.match_count if self.match_count else None

    @property
    def f1(self):
        total = self.found_count + self.match_count
        return 2 * self.correct_count / total if total else None


class ZipfSampler:
    """Draws from `values`. The weight of each is 1 / (its index + `offset`)."""

    def __init__(self, values, offset):
        self.values = list(values)
        self._totals = list(accumulate(1 / (index + offset) for index in range(len(self.values))))

    def draw_value(self, rng):
        return rng.choices(self.values, cum_weights=self._totals)[0]


class Population:
    """Generates people. The commonest first name has about 3% of them, and last name 1.5%."""

    def __init__(self, rng):
        self._rng = rng
        self._first_names = ZipfSampler(COMMON_FIRST_NAMES.split() + generate_words(rng, 800), 7)
        self._last_names = ZipfSampler(COMMON_LAST_NAMES.split() + generate_words(rng, 5000), 10)
        streets = [f"{word} {rng.choice(list(STREET_TYPES))}" for word in generate_words(rng, 600)]
        self._streets = ZipfSampler(streets, 20)
        states = generate_words(rng, 5)
        cities = [
            (word, rng.choice(states), rng.randrange(10_000, 99_000), rng.randrange(201, 990))
            for word in generate_words(rng, 60)
        ]
        self._cities = ZipfSampler(cities, 2)

    def generate_address(self):
        rng = self._rng
        city, state, first_postcode, area_code = self._cities.draw_value(rng)
        return {
            "street": f"{rng.randint(1, 400)} {self._streets.draw_value(rng)}",
            "city": city,
            "postcode": str(first_postcode + rng.randrange(2)),
            "state": state,
            "phone": f"{area_code}-{rng.randint(200, 999)}-{rng.randrange(10_000):04}",
        }

    def generate_person(self):
        birth_date = OLDEST_BIRTH_DATE + timedelta(self._rng.randrange(60 * DAYS_PER_YEAR))
        names = self._first_names.draw_value(self._rng), self._last_names.draw_value(self._rng)
        return self._build_person(*names, birth_date, self.generate_address())

    def generate_relative(self, person, age_gap_days, is_namesake=False):
        """Return someone with the last name and address of `person`, `age_gap_days` younger."""
        first_name = person["first_name"]
        while first_name == person["first_name"] and not is_namesake:
            first_name = self._first_names.draw_value(self._rng)
        birth_date = date.fromisoformat(person["birth_date"]) + timedelta(age_gap_days)
        address = {name: person[name] for name in ADDRESS_COLUMNS}
        return self._build_person(first_name, person["last_name"], birth_date, address)

    def generate_household(self):
        """Return a person, a spouse and up to two children."""
        rng, head = self._rng, self.generate_person()
        spouse_gap_days = rng.choice([-1, 1]) * rng.randrange(30, 6 * DAYS_PER_YEAR)
        members = [head, self.generate_relative(head, spouse_gap_days)]
        for _ in range(rng.randrange(3)):
            gap_days = rng.randrange(20 * DAYS_PER_YEAR, 27 * DAYS_PER_YEAR)
            members.append(self.generate_relative(head, gap_days, rng.random() < NAMESAKE_RATE))
        return members

    def _build_person(self, first_name, last_name, birth_date, address):
        rng = self._rng
        account = rng.choice([f"{first_name}.{last_name}", first_name[0] + last_name, first_name])
        return {
            "first_name": first_name,
            "last_name": last_name,
            "birth_date": birth_date.isoformat(),
            **address,
            "email": f"{account}{rng.randrange(1000)}@{rng.choice(EMAIL_DOMAINS)}".lower(),
        }


def count_equal_pairs(values):
    return sum(comb(count, 2) for count in Counter(values).values())


def generate_words(rng, count):
    """Return `count` distinct capitalized words of two or three syllables."""
    words, rimes = {}, RIMES.split()
    while len(words) < count:
        syllables = [rng.choice(ONSETS) + rng.choice(rimes) for _ in range(rng.choice([2, 2, 3]))]
        words["".join(syllables).title()] = None
    return list(words)


def add_typo(text, rng):
    """Return `text` with a digit replaced, or a letter replaced, dropped, added or transposed."""
    index = rng.choice([index for index, character in enumerate(text) if character.isalnum()])
    before, character, after = text[:index], text[index], text[index + 1 :]
    alphabet = digits if character.isdigit() else ascii_lowercase
    typed = rng.choice(alphabet.replace(character.lower(), ""))
    edits = [typed + after]
    if character.isalpha() and before:
        edits += [after, character + typed + after, after[:1] + character + after[1:]]
    return before + rng.choice([edit for edit in edits if edit != character + after])


def generate_table(settings):
    """Return the `GeneratedTable` for `settings`, with its rows in random order."""
    rng = random.Random(settings.seed)
    population = Population(rng)
    group_sizes = _choose_group_sizes(settings, rng)
    people = []
    while len(people) < len(group_sizes):
        is_household = rng.random() < settings.household_rate
        people += (
            population.generate_household() if is_household else [population.generate_person()]
        )

    placeholders = WELL_KNOWN_PLACEHOLDERS
    if settings.placeholders == "arbitrary":  # such as the details of an agency or of a clerk
        agent = population.generate_person()
        placeholders = {name: agent[name] for name in placeholders}

    records = []
    for entity, (person, size) in enumerate(zip(people, group_sizes, strict=False)):
        new_address = population.generate_address()
        copies = [_generate_copy(person, new_address, settings, rng) for _ in range(size - 1)]
        records += [
            (entity, _finish_row(row, placeholders, settings, rng)) for row in [person, *copies]
        ]
    rng.shuffle(records)
    return GeneratedTable(
        [{"id": f"r{index}", **row} for index, (_, row) in enumerate(records)],
        {f"r{index}": entity for index, (entity, _) in enumerate(records)},
    )


def _choose_group_sizes(settings, rng):
    """Return each person's number of rows, in random order."""
    copy_count = round(settings.duplicate_rate * settings.row_count)
    sizes = [settings.large_group_size] if settings.large_group_size else []
    while (remaining_count := copy_count - sum(sizes) + len(sizes)) > 0:
        sizes.append(min(rng.choice(settings.group_sizes), remaining_count + 1))
    if remaining_count < 0 or sum(sizes) > settings.row_count:
        raise ValueError(f"the group sizes do not fit duplicate_rate and row_count: {settings}")
    sizes += [1] * (settings.row_count - sum(sizes))
    rng.shuffle(sizes)
    return sizes


def _generate_copy(person, new_address, settings, rng):
    """Return `person` as entered another time, perhaps after moving to `new_address`."""
    row = person | (new_address if rng.random() < settings.move_rate else {})
    if rng.random() < ABBREVIATION_RATE:
        name, _, street_type = row["street"].rpartition(" ")
        row["street"] = f"{name} {STREET_TYPES[street_type]}"
    for name, cell in row.items():
        if rng.random() < settings.typo_rate:
            row[name] = add_typo(cell, rng)
    if rng.random() < settings.initial_rate:
        row["first_name"] = f"{row['first_name'][0]}."
    if rng.random() < settings.swap_rate:
        row["first_name"], row["last_name"] = row["last_name"], row["first_name"]
    return row


def _finish_row(person, placeholders, settings, rng):
    """Return `person` with placeholders and missing values, in the columns of `settings`."""
    row = dict(person)
    if rng.random() < settings.placeholder_rate:
        row |= {
            name: cell
            for name, cell in placeholders.items()
            if rng.random() < PLACEHOLDER_CELL_RATE
        }
    row = {
        name: None if rng.random() < settings.missing_rate else cell for name, cell in row.items()
    }
    row["full_name"] = " ".join(filter(None, [row["first_name"], row["last_name"]])) or None
    omitted_columns = () if settings.has_dependent_columns else DEPENDENT_COLUMNS
    return {name: cell for name, cell in row.items() if name not in omitted_columns}

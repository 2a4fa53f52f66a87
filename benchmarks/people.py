"""Generated customer records, and copies of them with typing errors."""

import numpy as np

_ONSETS = [*"bcdfghjklmnprstvw", "br", "ch", "st"]
_RIMES = ["a", "an", "ar", "e", "el", "en", "er", "i", "in", "is", "o", "on", "or", "u", "um", "ey"]
_STREET_TYPES = ["Street", "Road", "Lane", "Avenue", "Close", "Drive"]


def _generate_words(rng, size, n_distinct):
    """Drawn as unevenly as real names are."""
    syllables = np.array([onset + rime for onset in _ONSETS for rime in _RIMES])
    first, second, third = rng.choice(syllables, (3, n_distinct))
    words = np.strings.title(first + second + np.where(rng.random(n_distinct) < 0.5, third, ""))
    shares = 1 / (np.arange(n_distinct) + 20)
    return words.astype(object)[rng.choice(n_distinct, size, p=shares / shares.sum())]


def generate_people(count, rng):
    numbers, street_types = rng.integers(1, 200, count), rng.choice(_STREET_TYPES, count)
    streets = zip(numbers, _generate_words(rng, count, 20_000), street_types, strict=True)
    days = np.datetime64("1940-01-01") + rng.integers(25_000, size=count)
    return {
        "first": _generate_words(rng, count, 3000),
        "last": _generate_words(rng, count, 40_000),
        "street": np.array(["{} {} {}".format(*each) for each in streets], object),
        "town": _generate_words(rng, count, 2000),
        "born": days.astype(str).astype(object),
    }


def add_typos(table, rows, rng):
    """One cell in four has a typing error, and one in twenty is empty."""

    def add_typo(text, kind, where, key):
        position = int(where * (len(text) - 1))
        typed = "0123456789"[key % 10] if text[position].isdigit() else chr(ord("a") + key)
        middle = (
            text[position + 1],
            typed + text[position + 1],
            typed + text[position : position + 2],
            text[position + 1] + text[position],
        )
        return text[:position] + middle[kind] + text[position + 2 :]

    copies = {}
    for name, column in table.items():
        cells, draws_per_cell = column[rows], rng.random(len(rows))
        mistyped_rows = np.flatnonzero(draws_per_cell < 0.25)
        draws = (
            rng.integers(4, size=len(mistyped_rows)),
            rng.random(len(mistyped_rows)),
            rng.integers(26, size=len(mistyped_rows)),
        )
        cells[mistyped_rows] = list(map(add_typo, cells[mistyped_rows], *draws, strict=True))
        cells[draws_per_cell > 0.95] = None
        copies[name] = cells
    return copies


def generate_two_tables(count, seed=0):
    """Half of each table is in the other. Returns both, and the matching rows."""
    rng = np.random.default_rng(seed)
    population = generate_people(count + count // 2, rng)
    order = rng.permutation(np.arange(count // 2, count + count // 2))
    left = {name: column[:count] for name, column in population.items()}
    shared = np.flatnonzero(order < count)
    return left, add_typos(population, order, rng), np.c_[order[shared], shared]


def generate_one_table(count, seed=0):
    """A fifth of the records repeat another. Returns the table, and each record's person."""
    rng = np.random.default_rng(seed)
    population = generate_people(n_people := count - count // 5, rng)
    copied = rng.integers(n_people, size=count // 5)
    copies, order = add_typos(population, copied, rng), rng.permutation(count)
    table = {name: np.r_[column, copies[name]][order] for name, column in population.items()}
    return table, np.r_[np.arange(n_people), copied][order]

"""Splink with the comparisons, blocking rules and training steps of its own demos.

The settings are from `docs/demos/examples/duckdb` in its repository. For fake-1000 they are those
of `accuracy_analysis_from_labels_column`, which beat the quickstart's. Each function takes the
tables as text, and returns a trained `Linker`.
"""

import pyarrow as pa
import splink.comparison_level_library as levels
import splink.comparison_library as compare
from splink import DuckDBAPI, Linker, SettingsCreator, block_on


def create_linker(tables, comparisons, rules, **options):
    settings = SettingsCreator(
        "link_only" if tables[1:] else "dedupe_only",
        comparisons,
        rules,
        unique_id_column_name="id",
        **options,
    )
    database = DuckDBAPI()
    registered = [
        database.register(table, dataset_display_name=name)
        for table, name in zip(tables, "ab", strict=False)
    ]
    return Linker(registered, settings, log_level="ERROR")


def compare_exactly(column):
    return compare.ExactMatch(column).configure(term_frequency_adjustments=True)


def train_fake_1000(table):
    comparisons = [
        compare.ForenameSurnameComparison("first_name", "surname"),
        compare.DateOfBirthComparison("dob", input_is_string=True),
        compare_exactly("city"),
        compare.EmailComparison("email"),
    ]
    blocking_columns = ["first_name", "surname", "dob", "email"]
    linker = create_linker([table], comparisons, list(map(block_on, blocking_columns)))
    deterministic_rules = [
        "l.first_name = r.first_name and levenshtein(r.dob, l.dob) <= 1",
        "l.surname = r.surname and levenshtein(r.dob, l.dob) <= 1",
        "l.first_name = r.first_name and levenshtein(r.surname, l.surname) <= 2",
        "l.email = r.email",
    ]
    linker.training.estimate_probability_two_random_records_match(deterministic_rules, recall=0.7)
    linker.training.estimate_u_using_random_sampling(1e6, seed=5)
    for rule in (block_on("dob"), block_on("email"), block_on("first_name", "surname")):
        linker.training.estimate_parameters_using_expectation_maximisation(
            rule, estimate_without_term_frequencies=True
        )
    return linker


def train_febrl3(table):
    comparisons = [
        compare.NameComparison("given_name"),
        compare.NameComparison("surname"),
        compare.DateOfBirthComparison(
            "date_of_birth", input_is_string=True, datetime_format="%Y%m%d"
        ),
        compare.DamerauLevenshteinAtThresholds("soc_sec_id", [2]),
        compare_exactly("street_number"),
        compare_exactly("postcode"),
    ]
    blocking_columns = ["soc_sec_id", "given_name", "surname", "date_of_birth", "postcode"]
    linker = create_linker([table], comparisons, list(map(block_on, blocking_columns)))
    deterministic_rules = [
        block_on("soc_sec_id"),
        block_on("given_name", "surname", "date_of_birth"),
        "l.given_name = r.surname and l.surname = r.given_name "
        "and l.date_of_birth = r.date_of_birth",
    ]
    linker.training.estimate_probability_two_random_records_match(deterministic_rules, recall=0.9)
    linker.training.estimate_u_using_random_sampling(1e6, seed=2)
    for column in ("date_of_birth", "postcode"):
        linker.training.estimate_parameters_using_expectation_maximisation(block_on(column))
    return linker


def train_historical_50k(table):
    table = table.assign(both_names=table["first_name"] + " " + table["surname"])
    comparisons = [
        compare.ForenameSurnameComparison(
            "first_name", "surname", forename_surname_concat_col_name="both_names"
        ),
        compare.DateOfBirthComparison("dob", input_is_string=True),
        compare.PostcodeComparison("postcode_fake"),
        compare_exactly("birth_place"),
        compare_exactly("occupation"),
    ]
    rules = [
        block_on("substr(first_name,1,3)", "substr(surname,1,4)"),
        block_on("surname", "dob"),
        block_on("first_name", "dob"),
        block_on("postcode_fake", "first_name"),
        block_on("postcode_fake", "surname"),
        block_on("dob", "birth_place"),
        block_on("substr(postcode_fake,1,3)", "dob"),
        block_on("substr(postcode_fake,1,3)", "first_name"),
        block_on("substr(postcode_fake,1,3)", "surname"),
        block_on("substr(first_name,1,2)", "substr(surname,1,2)", "substr(dob,1,4)"),
    ]
    linker = create_linker([table], comparisons, rules)
    deterministic_rules = [
        block_on("first_name", "surname", "dob"),
        block_on("substr(first_name,1,2)", "surname", "substr(postcode_fake,1,2)"),
        block_on("dob", "postcode_fake"),
    ]
    linker.training.estimate_probability_two_random_records_match(deterministic_rules, recall=0.6)
    linker.training.estimate_u_using_random_sampling(1e7, seed=0)
    for rule in (block_on("first_name", "surname"), block_on("dob")):
        linker.training.estimate_parameters_using_expectation_maximisation(
            rule, estimate_without_term_frequencies=True
        )
    return linker


def train_transactions(*tables):
    """The demo also blocks on the id that true matches share. That rule is left out."""
    types = {"amount": float, "transaction_date": "date32[pyarrow]"}
    tables = [pa.Table.from_pandas(table.astype(types)) for table in tables]
    amount_levels = [
        levels.NullLevel("amount"),
        levels.ExactMatchLevel("amount"),
        *(levels.PercentageDifferenceLevel("amount", share) for share in (0.01, 0.03, 0.1, 0.3)),
        levels.ElseLevel(),
    ]
    delay = "transaction_date_r - transaction_date_l between 0 and {}"
    date_levels = [
        levels.NullLevel("transaction_date"),
        *(levels.CustomLevel(delay.format(days)) for days in (1, 4, 10, 30)),
        levels.ElseLevel(),
    ]
    comparisons = [
        compare.CustomComparison(amount_levels, "amount"),
        compare.LevenshteinAtThresholds("memo", [2, 6, 10]),
        compare.CustomComparison(date_levels, "transaction_date"),
    ]
    same_month = (
        "strftime(l.transaction_date + {}, '%Y%m') = strftime(r.transaction_date, '%Y%m') "
        "and substr(l.memo, 1, 3) = substr(r.memo, 1, 3) "
        "and l.amount / r.amount > 0.7 and l.amount / r.amount < 1.3"
    )
    same_week = (
        "round(l.amount / 2, 0) = round((r.amount + {}) / 2, 0) "
        "and yearweek(r.transaction_date) = yearweek(l.transaction_date + {})"
    )
    rules = [same_month.format(0), same_month.format(15), block_on("substr(memo, 1, 9)")]
    rules += [same_week.format(0, 0), same_week.format(1, 4)]
    prior = 1 / len(tables[0])
    linker = create_linker(tables, comparisons, rules, probability_two_random_records_match=prior)
    linker.training.estimate_u_using_random_sampling(1e6, seed=0)
    for column in ("memo", "amount"):
        linker.training.estimate_parameters_using_expectation_maximisation(block_on(column))
    return linker


TRAINERS = {
    "fake-1000": train_fake_1000,
    "febrl3": train_febrl3,
    "historical-50k": train_historical_50k,
    "transactions": train_transactions,
}

"""Row counters, keys and timestamps get the same role in any order of the rows."""

import numpy as np
import pandas as pd
import pytest

from fusedindex import Records, link


def list_orders(frame):
    return [frame, frame[::-1], frame.sample(frac=1, random_state=0)]


@pytest.mark.parametrize("start", [1, 10_001])
@pytest.mark.parametrize(
    ("name", "is_compared"),
    [
        *((name, False) for name in ("no", "Row", "customer_no", "sort_order", "laufnummer")),
        *((name, True) for name in ("invoice", "InvoiceNo", "Order #", "ticket_number", "year")),
    ],
)
def test_the_name_gives_a_running_number_its_role(name, is_compared, start):
    numbers = np.delete(np.arange(start, start + 50), [3, 20])
    for frame in list_orders(pd.DataFrame({name: numbers, "item": "tv"})):
        assert (name in Records(frame.reset_index(drop=True)).compared_columns) == is_compared


def test_the_first_rows_do_not_decide_a_role():
    rng = np.random.default_rng(0)
    keys = [rng.bytes(16).hex() for _ in range(2500)]
    table = {
        "no": np.r_[:2500, :2500],
        "ref": keys * 2,
        "created": ["2024-01-31"] * 2500 + ["by hand"] * 2500,
    }
    for frame in list_orders(pd.DataFrame(table)):
        assert Records(frame.reset_index(drop=True)).uncompared_columns == []


def test_distinctness_does_not_depend_on_row_order():
    frames = list_orders(pd.DataFrame({"size": np.arange(30_000) // 3 * 7}))
    tables = [Records(frame.reset_index(drop=True)) for frame in frames]
    assert len({table.plain.estimate_distinctness("size") for table in tables}) == 1


def test_invoices_with_different_numbers_are_not_duplicates():
    rng = np.random.default_rng(0)
    invoices = {
        "invoice": np.arange(5001, 5201),
        "customer": rng.choice(["Acme Ltd", "Borealis AG", "Cobalt Inc", "Dunmore plc"], 200),
        "amount": rng.choice([9.5, 120.0, 310.0], 200),
    }
    for frame in list_orders(pd.DataFrame(invoices)):
        assert link(frame.reset_index(drop=True)).groups == []

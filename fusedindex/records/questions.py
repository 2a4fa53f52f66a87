"""Asking a caller about the pairs that an active learner selects."""

from collections.abc import Callable
from typing import Any

from fusedindex.errors import InputError, UndoAnswer
from fusedindex.records.active_learner import ActiveLearner
from fusedindex.records.linked_tables import LinkedTables

type Labeller = Callable[[dict[str, Any], dict[str, Any]], bool | None]


def ask_questions(
    learner: ActiveLearner, ask: Labeller, budget: int, tables: LinkedTables, one_to_one: bool
) -> None:
    """Give `learner` the answers of `ask` about up to `budget` pairs that it selects."""
    queries = learner.iter_queries(one_to_one)
    answer_count = 0
    rows = None  # of the pair to ask about next, if it is chosen already
    while answer_count < budget and (rows := rows or next(queries, None)):
        try:
            answer = ask(
                tables.left.get_record(rows[0]),
                tables.right.get_record(rows[1] - tables.left_count),
            )
        except StopIteration:
            return
        except UndoAnswer:
            if answer_count:
                rows = learner.remove_last_label()
                answer_count -= 1
                queries = learner.iter_queries(one_to_one)  # starts after the next answer
            continue
        if answer not in (True, False, None):
            raise InputError(f"ask must return True, False or None, but gave {answer!r:.80}")
        learner.add_label(rows, answer)
        answer_count += 1
        rows = None

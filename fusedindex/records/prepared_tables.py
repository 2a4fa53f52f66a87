"""The tables of a `link` call after they are read, so that a caller can use their ids before it."""

from collections.abc import Mapping, Sequence
from typing import Any

from fusedindex.errors import InputError
from fusedindex.index import FusedIndex
from fusedindex.items.snapshot import Snapshot
from fusedindex.records.answer_files import AnswerFiles
from fusedindex.records.linked_tables import LinkedTables
from fusedindex.records.table import Records
from fusedindex.records.text import RECORD_FEATURE


class PreparedTables:
    """Tables that `link` takes as its only positional argument, and that are stacked only once.

    features: `Records`, or `{**Records(table), "name": vectors}`, for each table.
    """

    def __init__(self, features: Sequence[Mapping[str, Any]]) -> None:
        self.features = list(features)
        self.records: list[Records] = [
            each if isinstance(each, Records) else each[RECORD_FEATURE].table for each in features
        ]
        executors = {table.whole_table.executor for table in self.records}
        if len(executors) != 1:
            raise InputError("link needs tables that are all on one cluster, or all in memory")
        self.executor = executors.pop()
        self._stacked: tuple[object, Snapshot | None, LinkedTables] | None = None

    def stack_records(
        self, source_column: str | None, rule_columns: Sequence[str], snapshot: Snapshot | None
    ) -> LinkedTables:
        """Return the tables with consecutive rows, which follow those of any `snapshot`."""
        key = source_column, list(rule_columns)
        if self._stacked and self._stacked[0] == key and self._stacked[1] is snapshot:
            return self._stacked[2]
        if snapshot is None:
            tables = LinkedTables.from_records(self.records, source_column, rule_columns)
        else:
            tables = LinkedTables.from_index(snapshot, self.records, source_column)
        self._stacked = key, snapshot, tables
        return tables

    def create_answer_files(
        self,
        *,
        source_column: str | None = None,
        rule_columns: Sequence[str] = (),
        index: FusedIndex | None = None,
    ) -> AnswerFiles:
        """Return the files of answers about the records that `link` has with these arguments.

        rule_columns: those of `require_equal`, and then those of `match_on`.
        """
        snapshot = None if index is None else index.working_copy.snapshot
        return AnswerFiles(self.stack_records(source_column, rule_columns, snapshot).sides)

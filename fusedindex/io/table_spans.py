"""Splitting a table into spans of rows, each of which one task reads as a partition."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, zip_longest
from operator import itemgetter

import pyarrow as pa

from fusedindex.io import arrow
from fusedindex.io.cell_dictionary import CellDictionary, PartitionedColumn
from fusedindex.io.columns import locate_shard_row
from fusedindex.io.fields import Field
from fusedindex.io.partitions import Executor, compute_boundaries
from fusedindex.io.paths import translate_read_errors
from fusedindex.io.table import ScanRequest, Table, expand_virtual_column


@dataclass(frozen=True, eq=False)
class TableSpan:
    """The rows of `shard` from `start` to `stop`, or to its end if that is None."""

    shard: Table
    start: int = 0
    stop: int | None = None

    def iter_batches(self, positions: Sequence[int]) -> Iterator[pa.Table]:
        for first_row, batch in self.shard.scan(ScanRequest(positions, start_row=self.start)):
            stop = None if self.stop is None else self.stop - first_row
            if len(selected := batch[max(self.start - first_row, 0) : stop]):
                yield selected
            if stop is not None and stop <= len(batch):
                return

    def get_virtual_values(self, name: str) -> range | str:
        values = self.shard.virtual_columns[name]
        return values[self.start : self.stop] if isinstance(values, range) else values

    def locate_row(self, row: int) -> str:
        return self.shard.locate_row(self.start + row)


@dataclass(frozen=True, eq=False)
class SplitTable:
    """The `spans_by_shard` of the shards of `table`, which `executor` reads."""

    table: Table
    executor: Executor
    spans_by_shard: list[list[TableSpan]]

    @classmethod
    def from_table(cls, table: Table, executor: Executor) -> SplitTable:
        shards = [replace(table, other_shards=()), *table.other_shards]
        split_shard = partial(_split_shard, max_rows=executor.partition_rows)
        return cls(table, executor, executor.compute_all(split_shard, shards))

    @property
    def spans(self) -> list[TableSpan]:
        return list(chain.from_iterable(self.spans_by_shard))

    def read_columns(self, fields: Sequence[Field]) -> list[PartitionedColumn]:
        """Read the `fields` of all the shards, with a partition for each span."""
        table, executor = self.table, self.executor
        position_lists = []
        for shard, spans in zip([table, *table.other_shards], self.spans_by_shard, strict=True):
            order = table.align_shard(shard, fields)
            positions = [order[field.position] for field in fields]
            shard.validate_readable([shard.fields[position] for position in positions])
            position_lists += [positions] * len(spans)
        if not fields:
            return []
        parts = executor.submit_all(_read_span, self.spans, position_lists)
        boundaries = compute_boundaries(executor.compute_all(lambda part: len(part[0]), parts))
        locators = [span.locate_row for span in self.spans]
        return [
            PartitionedColumn(
                executor,
                executor.submit_all(itemgetter(index), parts),
                boundaries,
                field.name,
                partial(locate_shard_row, locators, boundaries),
                table.is_untyped or not field.is_stored,
                table.decimal,
            )
            for index, field in enumerate(fields)
        ]


def _split_shard(shard: Table, max_rows: int | None) -> list[TableSpan]:
    if max_rows is None:
        return [TableSpan(shard)]
    if shard.split_scan is None:
        scans = dict.fromkeys(range(0, shard.row_count or 1, max_rows), shard.scan)
    else:
        with translate_read_errors(shard.path):
            scans = shard.split_scan(max_rows)
    return [
        TableSpan(replace(shard, scan=scans[start]), start, stop)
        for start, stop in zip_longest(scans, list(scans)[1:])
    ]


def _read_span(span: TableSpan, positions: list[int]) -> list[CellDictionary]:
    shard = span.shard
    stored_positions = [position for position in positions if position < shard.head.num_columns]
    # At least one column is scanned, to count the rows.
    chunks: dict[int, list[arrow.ArrowColumn]] = {each: [] for each in stored_positions or [0]}
    row_count = 0
    with translate_read_errors(shard.path):
        for batch in span.iter_batches(list(chunks)):
            row_count += len(batch)
            for column_chunks, values in zip(chunks.values(), batch.columns, strict=True):
                column_chunks.append(values)

    def encode_column(position: int) -> CellDictionary:
        name = shard.names[position]
        if position not in chunks:
            values = expand_virtual_column(span.get_virtual_values(name), row_count)
            return CellDictionary.from_cells(values)
        try:
            return CellDictionary.from_arrow(chunks.pop(position), shard.is_untyped)
        except arrow.CONVERSION_ERRORS as error:
            raise shard.build_column_error(name, error) from error

    return list(map(encode_column, positions))

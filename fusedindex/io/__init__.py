"""Input: formats to Arrow batches or arrays, then each column's role, then the join.

`table_loader.open_table` opens every table, and `reader.read_features` assembles the items.

The exports are lazy, because the CLI uses `parsing` without loading NumPy or PyArrow.
"""

from typing import TYPE_CHECKING

from fusedindex.lazy_exports import create_lazy_getter

if TYPE_CHECKING:
    from fusedindex.io.options import get_excluded_columns, is_covered
    from fusedindex.io.output_file import validate_output_path
    from fusedindex.io.parsing import escape_formula, is_integer, parse_amount
    from fusedindex.io.query_pairs import read_query_pairs
    from fusedindex.io.reader import read_ids, read_supervision
    from fusedindex.io.table_writer import validate_table_path
else:
    __getattr__ = create_lazy_getter(
        __name__,
        {
            "options": ["get_excluded_columns", "is_covered"],
            "output_file": ["validate_output_path"],
            "parsing": ["escape_formula", "is_integer", "parse_amount"],
            "query_pairs": ["read_query_pairs"],
            "reader": ["read_ids", "read_supervision"],
            "table_writer": ["validate_table_path"],
        },
    )

__all__ = [
    "escape_formula",
    "get_excluded_columns",
    "is_covered",
    "is_integer",
    "parse_amount",
    "read_ids",
    "read_query_pairs",
    "read_supervision",
    "validate_output_path",
    "validate_table_path",
]

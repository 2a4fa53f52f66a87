"""The contents of an index: ids, metadata and codes, in immutable segments."""

from typing import TYPE_CHECKING

from fusedindex.lazy_exports import create_lazy_getter

if TYPE_CHECKING:
    from fusedindex.items.results import append_metadata_columns, build_hit_columns
else:
    __getattr__ = create_lazy_getter(
        __name__,
        {
            "results": ["append_metadata_columns", "build_hit_columns"],
        },
    )

__all__ = ["append_metadata_columns", "build_hit_columns"]

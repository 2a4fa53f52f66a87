"""Review pages: self-contained HTML files on which a person checks pairs or groups."""

from fusedindex.review.differences import Span, mark_differences
from fusedindex.review.pages import validate_page_path

__all__ = ["Span", "mark_differences", "validate_page_path"]

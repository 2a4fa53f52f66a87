"""Photo deduplication: the feature extractor, the verification of copies, and their clean-up."""

from typing import TYPE_CHECKING

from fusedindex.lazy_exports import create_lazy_getter

if TYPE_CHECKING:
    from fusedindex.images.cleanup import CleanupPlan, plan_cleanup
    from fusedindex.images.contact_sheet import (
        MAX_GROUP_TILES,
        MAX_SHEET_GROUPS,
        Tile,
        draw_sheet,
        validate_sheet_path,
    )
    from fusedindex.images.dataset import decode_photos
    from fusedindex.images.decisions import read_decisions
    from fusedindex.images.library import (
        IndexedFiles,
        get_directory_labels,
        read_photos,
        read_stored_images,
        remove_unchanged,
    )
    from fusedindex.images.relocation import Relocation, RelocationReport
    from fusedindex.images.review import write_review_page
    from fusedindex.images.stored import StoredImage
else:
    __getattr__ = create_lazy_getter(
        __name__,
        {
            "cleanup": ["CleanupPlan", "plan_cleanup"],
            "contact_sheet": [
                "MAX_GROUP_TILES",
                "MAX_SHEET_GROUPS",
                "Tile",
                "draw_sheet",
                "validate_sheet_path",
            ],
            "dataset": ["decode_photos"],
            "decisions": ["read_decisions"],
            "library": [
                "IndexedFiles",
                "get_directory_labels",
                "read_photos",
                "read_stored_images",
                "remove_unchanged",
            ],
            "relocation": ["Relocation", "RelocationReport"],
            "review": ["write_review_page"],
            "stored": ["StoredImage"],
        },
    )

__all__ = [
    "MAX_GROUP_TILES",
    "MAX_SHEET_GROUPS",
    "CleanupPlan",
    "IndexedFiles",
    "Relocation",
    "RelocationReport",
    "StoredImage",
    "Tile",
    "decode_photos",
    "draw_sheet",
    "get_directory_labels",
    "plan_cleanup",
    "read_decisions",
    "read_photos",
    "read_stored_images",
    "remove_unchanged",
    "validate_sheet_path",
    "write_review_page",
]

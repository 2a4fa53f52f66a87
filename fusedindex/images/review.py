"""The review page of photos: every group, whose keeper the user can change."""

import io
from base64 import b64encode
from collections.abc import Sequence
from contextlib import suppress
from os import PathLike

import xxhash

from fusedindex import parallel
from fusedindex.errors import InputError
from fusedindex.images.cleanup import CleanupPlan
from fusedindex.images.decisions import compute_photo_hash
from fusedindex.images.decoding import decode_preview
from fusedindex.images.library import ItemId, read_stored_images
from fusedindex.images.rendering import render_image
from fusedindex.images.stored import StoredImage
from fusedindex.index import FusedIndex
from fusedindex.review.pages import validate_page_path, write_page

_PREVIEW_SIDE = 224  # pixels
_PREVIEW_QUALITY = 60
_REFERENCE_REASON = "it is in a reference directory"


def write_review_page(
    path: str | PathLike[str],
    index: FusedIndex,
    groups: Sequence[Sequence[ItemId]],
    plan: CleanupPlan,
) -> None:
    """Write a page of `groups`, from `index.duplicates()`, to the HTML file at `path`.

    plan: that of `groups`. The page never drops a photo that it retains, or a reference photo.
    """
    page_path = validate_page_path(path)
    reference_ids = [*plan.reference_ids, *plan.reference_keeper_ids]
    reasons = plan.retained | dict.fromkeys(reference_ids, _REFERENCE_REASON)

    def describe_group(ids: Sequence[ItemId]) -> list[tuple[dict[str, object], str]]:
        return [
            (_describe_photo(item_id, image, reasons.get(item_id)), _encode_preview(image))
            for item_id, image in zip(ids, read_stored_images(index, ids), strict=True)
        ]

    preview_indices: dict[str, int] = {}  # identical files share one preview
    page_groups = [
        [
            photo | {"preview": preview_indices.setdefault(preview, len(preview_indices))}
            for photo, preview in group
        ]
        for group in parallel.run_jobs(describe_group, groups, index.working_copy.threads)
    ]
    data = {
        "pageHash": xxhash.xxh3_64_hexdigest(ascii(page_groups).encode()),
        "fileName": f"{page_path.stem}.decisions.jsonl",
        "groups": page_groups,
        "previews": list(preview_indices),
    }
    write_page(page_path, "photos", data=data)


def _describe_photo(item_id: ItemId, image: StoredImage, reason: str | None) -> dict[str, object]:
    return {
        "id": str(item_id),  # JavaScript would round a large integer
        "hash": compute_photo_hash(image),
        "dimensions": image.read_dimensions(),
        "byteCount": int(image.stamp.file_bytes or image.profile["byte_count"]),
        "reason": reason,
    }


def _encode_preview(image: StoredImage) -> str:
    """Return a data URL of the file of `image`, or else of its thumbnail, or else ""."""
    preview = None
    if image.path is not None and image.is_unchanged:
        with suppress(InputError):
            preview = decode_preview(image.path, _PREVIEW_SIDE)
    if preview is None:
        if not image.row.size:
            return ""
        preview = render_image(image.row, _PREVIEW_SIDE)
    preview.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    content = io.BytesIO()
    preview.save(content, "WEBP", quality=_PREVIEW_QUALITY, method=2)
    return f"data:image/webp;base64,{b64encode(content.getvalue()).decode()}"

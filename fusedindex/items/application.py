"""What an application contributes to searching and changing the items. See `extraction`."""

from collections.abc import Iterable

from fusedindex.errors import InputError
from fusedindex.extraction import Description, get_implementation, is_outdated
from fusedindex.items.snapshot import Snapshot
from fusedindex.matching.scorer import QueryValues
from fusedindex.types import Floats, Rows


class Application:
    """The behaviour for plain vectors, and the base class of an application. It has no state."""

    verification_features: tuple[str, ...] = ()
    """The features that the index stores for `verify_candidates`, and never learns from."""

    extracted_features: tuple[str, ...] = ()
    """The names of the vectors that the feature extractor makes, as opposed to a caller's own."""

    def is_verifying(self, snapshot: Snapshot) -> bool:
        """Return whether `verify_candidates` reads `verification_features` in `snapshot`."""
        return False

    def verify_candidates(
        self, snapshot: Snapshot, queries: QueryValues, rows: Rows, scores: Floats
    ) -> Floats:
        """Return the final scores of the candidate `rows`, given the scorer's `scores`.

        `rows` and the float32 scores are `(n_queries, n_candidates)`.
        """
        return scores

    def is_compared_column(self, snapshot: Snapshot, rows: Rows, name: str) -> bool:
        """Return whether a feature of any of `rows` was extracted from metadata column `name`."""
        return False

    def list_inherited_columns(self, snapshot: Snapshot) -> list[str]:
        """Return the metadata columns that an item keeps if it is replaced without them."""
        return []

    def erase_removed_items(self, snapshot: Snapshot, threads: int) -> Snapshot:
        """Return `snapshot`, which has at most one segment, without traces of removed items."""
        return snapshot

    def migrate_snapshot(self, snapshot: Snapshot, threads: int) -> Snapshot:
        """Return the items of `snapshot`, whose description is outdated, under a current model."""
        return snapshot


_VECTOR_APPLICATION = Application()


def get_application(description: Description | None) -> Application:
    """Return the application of the feature extractor that `description` names."""
    if description is None:
        return _VECTOR_APPLICATION
    return get_implementation(Application, description)()


def erase_removed_items(snapshot: Snapshot, threads: int) -> Snapshot:
    """Return the merged `snapshot` without what its application derived from removed items."""
    return get_application(snapshot.layout.get("described")).erase_removed_items(snapshot, threads)


def migrate_snapshot(snapshot: Snapshot, threads: int) -> Snapshot:
    """Return the loaded `snapshot` itself, or its migration if its description is outdated."""
    description = snapshot.layout.get("described")
    if not is_outdated(description):
        return snapshot
    return get_application(description).migrate_snapshot(snapshot, threads)


def validate_metadata_update(snapshot: Snapshot, rows: Rows, columns: Iterable[str]) -> None:
    """Raise `InputError` if the index ignores one of `columns`, or compares it in `rows`."""
    # A search must not import the file readers.
    from fusedindex.io.options import get_excluded_columns, is_covered

    application = get_application(snapshot.layout.get("described"))
    excluded_columns = get_excluded_columns(snapshot.layout)
    for name in columns:
        if is_covered(name, excluded_columns):
            raise InputError(f"the index ignores column {name!r}, so it cannot be stored")
        if application.is_compared_column(snapshot, rows, name):
            raise InputError(
                f"column {name!r} is compared in searches, which set_metadata would not update: "
                "upsert the whole records instead"
            )

"""The options that several commands share.

The aliases are assignments, not `type` statements, because Typer inspects them at run time. A
dataclass is a group of options: `app.py` turns each of its fields into one.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from fusedindex import InputError
from fusedindex_cli.output import OutputFormat

if TYPE_CHECKING:
    from distributed import Client

DEFAULT_ENCODING = "utf-8"

IndexPath = Annotated[
    Path, Argument(metavar="INDEX", help="The index's directory.", show_default=False)
]
Format = Annotated[OutputFormat, Option("--format", help="The output format.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the destination if it exists.")]
PlotPath = Annotated[
    Path | None, Option("--plot", metavar="FILE", help="Write a figure: .png, .svg or .pdf.")
]
ContactSheetPath = Annotated[
    Path | None, Option("--plot", metavar="FILE", help="Draw the photos: .png, .svg or .pdf.")
]
Seed = Annotated[int, Option(metavar="N", help="The same seed and input give the same codes.")]
Threads = Annotated[int | None, Option(metavar="N", help="Use at most this many cores.")]
OpenSet = Annotated[
    bool | None,
    Option(
        "--open-set/--closed-set",
        help="Whether the items to search will be of classes that are absent from training.",
    ),
]
ClusterAddress = Annotated[
    str | None,
    Option("--cluster", metavar="local|ADDRESS", help="Run on a new or a running Dask cluster."),
]
Where = Annotated[
    list[str] | None,
    Option(metavar="TEST", help="Filter the items: brand=acme, 'price<100 or tags=sale'."),
]
MetadataPath = Annotated[
    str | None,
    Option("--metadata", metavar="FILE", help="A table of values to show and filter by."),
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="Of text files, such as cp1252.  [default: utf-8]")
]
AllowMissing = Annotated[bool, Option("--allow-missing", help="Accept items that lack a feature.")]


def _create_column_option(name: str, help_text: str) -> Any:
    return Option(name, metavar="COL", help=help_text)


@dataclass(frozen=True)
class TableOptions:
    """How to parse tables. The fields are named as the library's keyword arguments."""

    id_column: Annotated[
        str | None,
        _create_column_option("--id-column", "The tables' ids: a name, or a position from 0."),
    ] = None
    metadata_columns: Annotated[
        list[str] | None,
        _create_column_option(
            "--metadata-column", "A column to store and show, but not compare. Repeatable."
        ),
    ] = None
    ignore_columns: Annotated[
        list[str] | None,
        _create_column_option(
            "--ignore-column", "A column to neither compare nor store. Repeatable."
        ),
    ] = None
    keep_columns: Annotated[
        list[str] | None,
        _create_column_option(
            "--keep-column", "A column that only looks like ids, labels or dates."
        ),
    ] = None
    header: Annotated[
        bool | None,
        Option("--header/--no-header", help="Whether a first row of numbers names the columns."),
    ] = None
    decimal: Annotated[
        Literal[".", ","] | None, Option(metavar=".|,", help="The decimal mark, if ambiguous.")
    ] = None
    day_first: Annotated[
        bool | None, Option("--day-first/--month-first", help="How to read a date like 01/02/2024.")
    ] = None
    encoding: Encoding = None

    def get_table_arguments(self) -> dict[str, Any]:
        """Return the fields of `TableOptions` that are set, as keyword arguments."""
        values = {field.name: getattr(self, field.name) for field in fields(TableOptions)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class InputOptions(TableOptions):
    """The feature files, records and photos to read."""

    feature_paths: Annotated[
        list[str] | None,
        Option(
            "-f",
            "--feature",
            metavar="[NAME=]FILE",
            help="A feature file, FILE:ARRAY, or a directory or quoted glob of shards. Repeatable.",
        ),
    ] = None
    records_path: Annotated[
        str | None, Option("--records", metavar="FILE", help="A table of text, numbers and dates.")
    ] = None
    image_paths: Annotated[
        list[str] | None,
        Option("--images", metavar="PATH...", help="Photo files, or directories of them."),
    ] = None
    ids_path: Annotated[str | None, Option("--ids", metavar="FILE", help="The items' ids.")] = None
    label_column: Annotated[
        str | None,
        _create_column_option("--label-column", "The tables' classes; -1 is the last column."),
    ] = None
    has_codes: Annotated[
        bool, Option("--codes", help="The file holds ready codes, such as perceptual hashes.")
    ] = False

    @property
    def has_paths(self) -> bool:
        return bool(self.feature_paths or self.image_paths or self.records_path)

    def to_command_line(self) -> list[str]:
        """Return the command-line arguments that name the same records, photos and features."""
        arguments = ["--records", self.records_path] if self.records_path else []
        for path in self.image_paths or ():
            arguments += ["--images", path]
        for path in self.feature_paths or ():
            arguments += ["-f", path]
        return arguments


@dataclass(frozen=True)
class SupervisionOptions:
    """The source of the pairs or labels that define which items match."""

    pairs_path: Annotated[
        str | None,
        Option("--pairs", metavar="FILE", help="Rows of a, b, match: by id, or by row from 0."),
    ] = None
    labels_path: Annotated[
        str | None,
        Option("--labels", metavar="FILE", help="One class per item, or a 0/1 column per label."),
    ] = None
    use_directory_labels: Annotated[
        bool, Option("--folder-labels", help="Use each photo's directory as its class.")
    ] = False

    def __post_init__(self) -> None:
        if self.pairs_path and self.labels_path:
            raise InputError("give --pairs or --labels, not both")
        if self.use_directory_labels and (self.pairs_path or self.labels_path):
            raise InputError("--folder-labels cannot be combined with --pairs or --labels")

    @property
    def has_source(self) -> bool:
        return bool(self.pairs_path or self.labels_path or self.use_directory_labels)


def get_extractor_kind(layout: Mapping[str, Any]) -> str | None:
    """Return "records" or "images" if the features of `layout` were extracted from those."""
    kind: str | None = layout.get("described", {}).get("kind")
    return kind


def connect_cluster(address: str | None) -> AbstractContextManager[Client | None]:
    """Return a context of the Dask client for `--cluster address`, or of None without one."""
    if address is None:
        return nullcontext()
    from fusedindex.distributed import connect

    return connect(address)

"""The table of commands, their dispatch, and the conversion of exceptions to exit statuses."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from functools import wraps
from typing import Annotated, Any

import typer

from fusedindex import FusedIndexError, __version__
from fusedindex_cli import (
    build,
    demo,
    duplicates,
    evaluate,
    explain,
    link,
    maintenance,
    retrain,
    search,
)
from fusedindex_cli.output import print_message

type Command = Callable[..., None]

COMMANDS: dict[str, Command] = {
    "demo": demo.run_demo,
    "link": link.link_tables,
    "explain": explain.explain_pair,
    "build": build.build_index,
    "search": search.search_index,
    "duplicates": duplicates.find_duplicates,
    "train": build.train_index,
    "add": build.add_items,
    "remove": build.remove_items,
    "retrain": retrain.retrain_index,
    "evaluate": evaluate.evaluate_index,
    "compare": evaluate.compare_methods,
    "info": maintenance.show_info,
    "verify": maintenance.verify_index,
    "compact": maintenance.compact_index,
    "export": maintenance.export_items,
}

_FAILURE_STATUS = 1
_USAGE_ERROR_STATUS = 2
_CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


def run_command(arguments: Sequence[str]) -> int:
    """Run `arguments` and return the exit status. An expected error is one line, no traceback."""
    arguments = _expand_image_paths(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_message(f"warning: {message}")
            app = _create_app(arguments[0] if arguments else "")
            return app(arguments, prog_name="fusedindex", standalone_mode=False) or 0
    except typer.TyperException as error:
        print_message(f"error: {_format_usage_error(error)}")
        return _USAGE_ERROR_STATUS
    except (FusedIndexError, OSError) as error:
        print_message(f"error: {error}")
    except MemoryError:
        print_message("error: out of memory")
    return _FAILURE_STATUS


def handle_global_options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Search items by several features at once, through short binary codes learned from examples.

    \b
    Example:
      fusedindex build photos.fidx -f gist.npy -f sift.npy --labels labels.csv
      fusedindex search photos.fidx --id 0
    """
    if version:
        print(f"fusedindex {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def _create_app(command_name: str) -> typer.Typer:
    """Register the command `command_name`, or all commands if there is none of that name.

    Start-up is most of a search's time, which is also why the help is plain text.
    """
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback(invoke_without_command=True, context_settings=_CONTEXT_SETTINGS)(
        handle_global_options
    )
    for name in [command_name] if command_name in COMMANDS else COMMANDS:
        app.command(name)(_flatten_option_groups(COMMANDS[name]))
    return app


def _flatten_option_groups(command: Command) -> Command:
    """Return `command` with each dataclass parameter replaced by its fields, which Typer parses."""
    flat_parameters: list[inspect.Parameter] = []
    groups: dict[str, tuple[Any, list[str]]] = {}  # the class and the field names, by parameter
    for name, parameter in inspect.signature(command).parameters.items():
        group_class: Any = parameter.annotation
        if is_dataclass(parameter.annotation):
            group_fields = inspect.signature(group_class).parameters
            groups[name] = group_class, list(group_fields)
            flat_parameters += group_fields.values()
        else:
            flat_parameters.append(parameter)

    @wraps(command)
    def call_command(**values: Any) -> None:
        for name, (group_class, field_names) in groups.items():
            values[name] = group_class(**{field: values.pop(field) for field in field_names})
        command(**values)

    call_command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat_parameters]
    )
    call_command.__annotations__ = {
        parameter.name: parameter.annotation for parameter in flat_parameters
    }
    return call_command


def _expand_image_paths(arguments: Sequence[str]) -> list[str]:
    """Rewrite `--images a b`, which a shell makes of `--images *.jpg`, as `--images a --images b`.

    If an option precedes INDEX, `b` could be INDEX, so `arguments` are left as they are.
    """
    expanded = list(arguments[:2])
    takes_index = expanded[:1] != ["compare"]
    if takes_index and any(argument.startswith("-") for argument in expanded):
        return list(arguments)
    for argument in arguments[2:]:
        if expanded[-2] == "--images" and not argument.startswith("-"):
            expanded.append("--images")
        expanded.append(argument)
    return expanded


def _format_usage_error(error: typer.TyperException) -> str:
    message = " ".join(error.format_message().split())
    if "extra argument" in message:  # the result of an unquoted `-f *.npy`
        message += ": give each file its own -f, and quote a glob of shards"
    context = getattr(error, "ctx", None)
    command_path = context.command_path if context else "fusedindex"
    return f"{message} (see {command_path} --help)"

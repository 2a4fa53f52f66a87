"""A bundler such as PyInstaller finds every module by following import statements."""

import ast
from pathlib import Path

import fusedindex
import fusedindex_cli

PACKAGE_DIRECTORY = Path(fusedindex.__file__).parent
CLI_DIRECTORY = Path(fusedindex_cli.__file__).parent
ENTRY_MODULES = ["fusedindex", "fusedindex.distributed"]


def get_module_name(path):
    parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


def iter_imported_names(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_module_is_reachable_by_import_statements():
    unreached = {get_module_name(path): path for path in PACKAGE_DIRECTORY.rglob("*.py")}
    pending = list(ENTRY_MODULES)
    for path in CLI_DIRECTORY.rglob("*.py"):
        pending += iter_imported_names(path)
    while pending:
        name = pending.pop()
        if name in unreached:
            parent_name = name.rpartition(".")[0]
            pending += [parent_name, *iter_imported_names(unreached.pop(name))]
    assert sorted(unreached) == [], "import these in fusedindex/bundled_modules.py"

"""Imports point down the layers, and the command line uses only exported names."""

import ast
import re
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import numpy as np

import fusedindex
import fusedindex_cli

PACKAGE_DIRECTORY = Path(fusedindex.__file__).parent
PATHS = {
    ".".join(path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for path in PACKAGE_DIRECTORY.rglob("*.py")
}
# From the top. A module belongs to the longest name that it starts with.
LAYERS = [
    "__init__ bundled_modules",
    "distributed",
    "records images",
    "index review",
    "evaluation",
    "training matching.label_conversion matching.query_conversion",
    "matching.active_learning matching.duplicates matching.estimates",
    "storage",
    "items matching.label_store matching.query_log",
    "lexical search",
    "hashing",
    "encoding matching.fusion matching.scorer matching.query_selection",
    "features matching.labels matching.clustering matching.constraints",
    "io",
    "matching matching.pairs",
    "batch conversion extraction input_types io.parsing metrics validation",
    "jit",
    "errors lazy_exports limits parallel types",
]
DEPTHS = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}
APPLICATIONS = {"records", "images"}


def get_depth(module):
    prefixes = [name for name in DEPTHS if f"{module}.".startswith(f"{name}.")]
    return DEPTHS[max(prefixes, key=len)]


def iter_imported_names(path):
    """Yield what `path` imports: in functions, for annotations and as kernels by name too."""
    source = path.read_text("utf-8")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
    for name in re.findall(r'import_kernel_module[(,]\s*"([\w.]+)"', source):
        yield f"fusedindex.{name}"


def find_imported_modules(path):
    names = (
        name.removeprefix("fusedindex.")
        for name in iter_imported_names(path)
        if name.startswith("fusedindex.")
    )
    return {name if name in PATHS else name.rpartition(".")[0] for name in names} & PATHS.keys()


IMPORTS = {module: find_imported_modules(path) for module, path in PATHS.items()}


def test_no_modules_import_each_other_in_a_cycle():
    graph = IMPORTS | {"jit.loader": IMPORTS["jit.loader"] - {"jit.background"}}
    assert len(list(TopologicalSorter(graph).static_order())) == len(PATHS) > 100


def test_no_module_imports_a_higher_layer():
    depths = {module: get_depth(module) for module in PATHS}
    upward = [(a, b) for a in IMPORTS for b in IMPORTS[a] if depths[b] < depths[a]]
    assert upward == []


def test_the_applications_do_not_import_each_other():
    packages = {(a.split(".")[0], b.split(".")[0]) for a in IMPORTS for b in IMPORTS[a]}
    assert [pair for pair in packages if set(pair) == APPLICATIONS] == []


def test_only_the_table_loader_imports_the_table_formats():
    formats = {"io.formats", "io.csv.reader"}
    importers = {module for module in IMPORTS if IMPORTS[module] & formats}
    assert importers - formats == {"io.table_loader"}


def test_the_command_line_uses_only_exported_names():
    private_names = []
    for path in Path(fusedindex_cli.__file__).parent.glob("*.py"):
        assert "working_copy" not in path.read_text("utf-8")
        for name in iter_imported_names(path):
            package, _, attribute = name.rpartition(".")
            if package.split(".")[0] != "fusedindex" or name == "fusedindex.__version__":
                continue
            is_package = hasattr(import_module(package), "__path__")
            exported = getattr(import_module(package), "__all__", []) if is_package else []
            if attribute not in exported and name not in (
                "fusedindex.distributed",
                "fusedindex.images",
            ):
                private_names.append(name)
    assert private_names == []


def test_a_search_of_plain_vectors_imports_neither_application(run_python, tmp_path):
    vectors = np.random.default_rng(0).normal(size=(60, 8))
    index = fusedindex.FusedIndex(16, "lsh", keep_features=True).train(vectors)
    index.add(vectors)
    index.save(tmp_path / "index")
    script = (
        "import sys, fusedindex\n"
        "fusedindex.FusedIndex.load(sys.argv[1]).search([1.0] * 8)\n"
        "print(*sys.modules)"
    )
    modules = run_python(script, tmp_path / "index")
    assert "fusedindex.items.reranking" in modules
    assert {f"fusedindex.{name}" for name in APPLICATIONS}.isdisjoint(modules)

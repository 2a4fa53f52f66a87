"""Package attributes that are imported at their first use."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module


def create_lazy_getter(
    package: str, names_by_module: Mapping[str, Sequence[str]]
) -> Callable[[str], object]:
    """Return a module `__getattr__` for `package`, whose submodules define the exported names."""
    modules_by_name = {name: module for module, names in names_by_module.items() for name in names}

    def get_attribute(name: str) -> object:
        if name not in modules_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules_by_name[name]}"), name)

    return get_attribute

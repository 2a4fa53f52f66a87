"""Serializing a method to the JSON that an index saves: a name, or class names and their fields."""

import math
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

import fusedindex
from fusedindex.errors import InputError, StateError
from fusedindex.training.methods import Method, resolve_method


def serialize_method(value: Any) -> Any:
    """Return JSON for `value`: a method, its name, or the value of one of its fields.

    Of an object whose class `fusedindex` does not export, only the class name is saved.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list | tuple):
        return [serialize_method(element) for element in value]
    class_name = type(value).__name__
    exported_class = _find_exported_dataclass(class_name)
    if type(value) is not exported_class:
        return {"foreign": class_name}
    field_values = {
        field.name: serialize_method(getattr(value, field.name))
        for field in fields(value)
        if field.init
    }
    return {"class": class_name, "fields": field_values}


def deserialize_method(description: object) -> Method:
    """Return the method for which `serialize_method` returned `description`."""
    try:
        return resolve_method(_deserialize_value(description))
    except (InputError, TypeError, LookupError, AttributeError) as error:
        raise StateError(
            f"the method that this index was saved with cannot be restored ({error}): "
            "pass the method to a new FusedIndex and train that"
        ) from error


def _deserialize_value(value: object) -> Any:
    if isinstance(value, list):
        return tuple(map(_deserialize_value, value))
    if not isinstance(value, dict):
        return value
    class_name = value.get("foreign") or value["class"]
    exported_class = None if "foreign" in value else _find_exported_dataclass(class_name)
    if exported_class is None:
        raise LookupError(f"this {class_name} is not part of fusedindex")
    field_values = {name: _deserialize_value(field) for name, field in value["fields"].items()}
    return exported_class(**field_values)


def _find_exported_dataclass(name: str) -> Any:
    """Return the dataclass that `fusedindex` exports as `name`, or None."""
    export = getattr(fusedindex, name) if name in dir(fusedindex) else None
    return export if is_dataclass(export) else None

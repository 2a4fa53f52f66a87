"""Translating the header of an encoder file of an earlier format version to the current keys.

A commit reuses the files that did not change, so a manifest of the current version may list an
older encoder file. The header's own "version" decides: it is absent before version 3.
"""

from typing import Any

# The path of a JSON object in the new header, and the new name of each of its old keys.
_RENAMED_KEYS = {
    ("spec",): {"predictors": "imputer"},
    ("spec", "imputer"): {"each": "predictors", "ripple": "imputation_frequency"},
    ("summary", "calibration"): {"false_rate": "false_positive_rate"},
    ("scorer",): {
        "packings": "quantizers",
        "compared": "compared_features",
        "reach": "candidate_budget",
        "rivalries": "application_models",
        "has_rivals": "has_competition",
    },
    ("scorer", "candidate_budget"): {"among": "reference_item_count", "growth": "growth_exponent"},
    ("scorer", "weights"): {"spread": "scale", "line": "coefficients"},
}
# The path of a JSON object, and the values of the keys that it lacks in format version 1.
_VERSION_1_DEFAULTS: dict[tuple[str, ...], dict[str, Any]] = {
    ("spec",): {"folded_width": 4096, "bounds": {}},
    ("spec", "imputer"): {"imputation_frequency": 8.0},
}


def migrate_encoder_header(header: dict[str, Any]) -> None:
    """Give `header` the keys of the current format version, in place."""
    if "version" in header:
        return
    for path, new_keys in _RENAMED_KEYS.items():
        fields = _find_object(header, path)
        for old_key in new_keys.keys() & fields.keys():
            fields[new_keys[old_key]] = fields.pop(old_key)
        for key, value in _VERSION_1_DEFAULTS.get(path, {}).items():
            fields.setdefault(key, value)


def _find_object(header: dict[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    """Return the JSON object at `path`, or a new empty one if `header` has none there."""
    fields = header
    for key in path:
        child = fields.get(key)
        fields = child if isinstance(child, dict) else {}
    return fields

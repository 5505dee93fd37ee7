"""Between nested configs and values by dotted key."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def nested(values: Mapping[str, Any]) -> ConfigDict:
    """Locked, so that a misspelt key is an error."""
    tree: dict[str, Any] = {}
    for name, value in values.items():
        *sections, last = name.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[last] = value
    return ConfigDict(tree).lock()

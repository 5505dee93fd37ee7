"""Collects the keys that the parts declare."""

import functools
import importlib
import inspect
from collections.abc import Mapping
from typing import Any

from caem_jax.config import parts
from caem_jax.config.keys import Key, Settings, declared_by, options_of

# The modules whose dataclasses declare keys. They lie above this one, so they are named and not imported.
# Every command with a config loads them all, so none may import TFDS, Orbax or matplotlib.
_OWNERS = (
    "config.keys",
    "data.sources",
    "data.corpus",
    "data.words",
    "data.benchmarks",
    "inputs.assembly",
    "inputs.augmentation",
    "models.build",
    "models.evidence",
    "models.terms",
    "inference.grounder",
    "inference.ranking",
    "training.cadence",
    "training.optimizer",
    "training.fine_tuning",
)


@functools.cache
def _owners() -> tuple[type, ...]:
    modules = (importlib.import_module(f"caem_jax.{name}") for name in _OWNERS)
    return tuple(dict.fromkeys(kind for module in modules for kind in vars(module).values() if inspect.isclass(kind)))


@functools.cache
def declared_keys() -> dict[str, Key]:
    found: dict[str, Key] = {}
    for key in (key for kind in _owners() for key in declared_by(kind)):
        if found.setdefault(key.name, key) is not key:
            raise TypeError(f"The config key {key.name} is declared twice. Use same_as() in one of the places.")
    return found


def settings_classes() -> list[type[Settings]]:
    return [kind for kind in _owners() if issubclass(kind, Settings)]


def named_paths(values: Mapping[str, Any]) -> list[str]:
    """The import paths in a flat config."""
    return [path for name, key in declared_keys().items() for path in parts.paths_in(key, values[name])]


def named_classes(values: Mapping[str, Any]) -> list[type]:
    """The user's classes in a flat config, as far as they are loaded."""
    return [kind for path in named_paths(values) if (kind := parts.loaded(path))]


def keys_of(values: Mapping[str, Any]) -> dict[str, Key]:
    """The declared keys, and the options of the user's classes in a flat config.

    The options of a class that is not loaded are known only by their stored values.
    """
    keys = dict(declared_keys())
    for path in named_paths(values):
        if kind := parts.loaded(path):
            keys |= options_of(kind)
        else:
            prefix = f"options.{parts.class_name(path)}."
            keys |= {name: Key(name, value) for name, value in values.items() if name.startswith(prefix)}
    return keys


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Key]:
    """The keys on which two flat configs differ. A class is the same wherever its file lies."""

    def meaning(key: Key, values: Mapping[str, Any]) -> Any:
        value = values.get(key.name, key.default)
        return [parts.class_name(path) for path in parts.paths_in(key, value)] or value

    return [key for key in (keys_of(old) | keys_of(new)).values() if meaning(key, old) != meaning(key, new)]


def keys_with(on_resume: str) -> list[str]:
    return [name for name, key in declared_keys().items() if key.on_resume == on_resume]

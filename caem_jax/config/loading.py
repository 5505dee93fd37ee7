"""Loads config files, applies overrides and checks values."""

import difflib
import pathlib
import traceback
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from caem_jax import files
from caem_jax.config import parts, schema, variants
from caem_jax.config.flat import flatten, nested
from caem_jax.config.keys import OPTIONS, Key, declared_by, read_by
from caem_jax.errors import CaemError, quoted, some_of


def _bundled_configs() -> dict[str, pathlib.Path]:
    package = pathlib.Path(__file__).parent.parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def load_config(spec: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Loads a config, and checks it.

    Args:
        spec: A bundled config's name or a Python file, perhaps with variants, as in "charades_cd:small,robust".
        overrides: Values by dotted key, as in {"train.epochs": 5}. A key that takes a part, such as
            `model.backbone`, takes your class or its import path.

    Returns:
        A locked `ConfigDict`.
    """
    from_file, overrides = _read_file(spec), dict(overrides or {})
    values = _overridden(_overridden(flatten(variants.base_config().to_dict()), from_file), overrides)
    validate(config := nested(values))
    warn_of_unused(values, [*overrides, *(name for name, v in from_file.items() if not variants.is_preset(name, v))])
    return config


def _read_file(spec: str) -> dict[str, Any]:
    name, _, variant = spec.partition(":")
    path, bundled = pathlib.Path(name).expanduser(), _bundled_configs()
    if not path.is_file():
        if path.stem not in bundled or str(path.parent) not in (".", "configs"):
            raise CaemError(f"There is no config {name!r}. Give a Python file, or one of {', '.join(bundled)}.")
        path = bundled[path.stem]
    try:
        get_config = parts.run_file(path).get_config
        return flatten((get_config(variant) if variant else get_config()).to_dict())
    except CaemError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path.resolve())]
        if any(frame.name != "get_config" for frame in frames):
            raise  # The file holds more than a config, and that code failed.
        raise CaemError(
            f"{path}{f', line {frames[-1].lineno}' if frames else ''}: {type(error).__name__}: {error}. "
            "A config file defines get_config(variant); see configs/custom.py."
        ) from error


def from_stored(values: Mapping[str, Any]) -> ConfigDict:
    """A stored config, for which no code is imported. Keys added since it was written take their defaults."""
    keys, stored = schema.declared_keys(), flatten(values)
    base = {name: key.default if key.formerly is None else key.formerly for name, key in keys.items()}
    validate(config := nested(_merged(base | stored, stored)), together=False)
    return config


def with_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """A checked copy of `config`. Text is converted to each key's type, and a class that is named is loaded."""
    validate(config := nested(_overridden(flatten(config.to_dict()), overrides)))
    return config


def with_parts_loaded(config: ConfigDict) -> ConfigDict:
    """Loads the classes that were set on a config by hand. Call it only for a config that the user asks to train."""
    values = flatten(config.to_dict())
    unloaded = {
        name: values[name]
        for name, key in schema.declared_keys().items()
        if not all(map(parts.loaded, parts.paths_in(key, values[name])))
    }
    return with_overrides(config, unloaded)


def with_absolute_paths(config: ConfigDict) -> ConfigDict:
    """A copy that means the same from any working directory."""
    values, paths = flatten(config.to_dict()), {}
    for name, key in schema.declared_keys().items():
        if key.is_path:
            paths[name] = ",".join(map(str, files.path_list(values[name])))
        elif key.base and not key.built_in and values[name] and files.absolute(values[name]).is_dir():
            paths[name] = str(files.absolute(values[name]))  # a pretrained encoder's folder
    return with_overrides(config, paths)


def _overridden(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    keys = schema.declared_keys()
    named = {
        name: parts.load(keys[name], value) for name, value in overrides.items() if name in keys and keys[name].base
    }
    return _merged(values | named, {**overrides, **named})


def _merged(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Every key that goes with the parts in `values`, and no other."""
    keys = schema.keys_of(values)
    merged = {name: values.get(name, key.default) for name, key in keys.items()}
    for name, value in overrides.items():
        if name not in keys:
            raise CaemError(f"There is no config key {name!r}. {_remedy(name, keys)}")
        merged[name] = keys[name].converted(value)
    return merged


def _remedy(name: str, keys: Mapping[str, Key]) -> str:
    options = [other for other in keys if other.startswith(f"{OPTIONS}.")]
    if name.startswith(f"{OPTIONS}."):
        return f"The options of this config's own classes are: {some_of(options, 20) or 'none'}."
    close = [other for other in options if other.split(".")[-1] == name.split(".")[-1]]
    close = close or difflib.get_close_matches(name, keys, n=1)
    return f"Did you mean {close[0]}?" if close else "See docs/configuration.md."


def validate(config: ConfigDict, together: bool = True) -> None:
    """Checks each value, and with `together` that they go together."""
    values = flatten(config.to_dict())
    keys = schema.keys_of(values)
    for name, key in keys.items():
        if rule := key.unmet_rule(value := values.get(name, key.default)):
            takers = [other.name for other in keys.values() if value in other.choices]
            hint = f" That is a value of {takers[0]}." if takers else ""
            raise CaemError(f"The config key {name} must be {rule}, not {quoted(value)}.{hint}")
    for kind in schema.settings_classes() if together else ():
        kind.check(config)


def warn_of_unused(values: Mapping[str, Any], chosen: Iterable[str]) -> None:
    backbones, name = schema.declared_keys()["model.backbone"].built_in or {}, values["model.backbone"]
    of_backbones = {key.name for kind in backbones.values() for key in declared_by(kind)}
    if unused := sorted(
        of_backbones.intersection(chosen) - read_by(backbones.get(name) or parts.loaded(name) or object)
    ):
        message = f"The backbone {parts.class_name(name)} does not use {', '.join(unused)}, so that changes nothing."
        warnings.warn(message, stacklevel=3)


def input_paths(config: ConfigDict) -> list[files.Path]:
    """The files and folders that a config names, none of which may become an output."""
    keys = [key for key in schema.declared_keys().values() if key.is_path or key.base]
    named = [path.rpartition(":")[0] for key in keys for path in parts.paths_in(key, config[key.name])]
    values = [config[key.name] for key in keys if not key.built_in] + named
    return [path for value in values for path in files.path_list(value) if files.is_remote(path) or path.exists()]

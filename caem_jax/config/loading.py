"""Loads a config file as the `ConfigDict` that users see, and reads that into settings."""

import pathlib
import traceback
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from caem_jax.config import parts, variants
from caem_jax.config.settings import Settings, flatten
from caem_jax.errors import CaemError
from caem_jax.keys import class_name, declared_by, read_by
from caem_jax.models.build import BACKBONES


def load_config(spec: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Loads a config, and checks it.

    Args:
        spec: A bundled config's name or a Python file, perhaps with variants, as in "charades_cd:small,robust".
        overrides: Values by dotted key, as in {"train.epochs": 5}. A key that takes a part, such as
            `model.backbone`, takes your class or its import path.

    Returns:
        A locked `ConfigDict`.

    Example:
        config = caem_jax.load_config("demo:robust", {"train.epochs": 4})
        config.tca.probability = 0.8
    """
    return ConfigDict(read_settings(spec, overrides).to_json()).lock()


def read_settings(config: ConfigDict | str, overrides: Mapping[str, Any] | None = None) -> Settings:
    """The checked settings of a config, or of what `load_config` takes. This loads the classes that it names."""
    overrides = overrides or {}
    chosen = list(overrides)
    if isinstance(config, str):
        values = flatten(_run_config_file(config))
        chosen += [name for name, value in values.items() if not variants.is_preset(name, value)]
    else:
        values = flatten(config.to_dict())
    settings = Settings.defaults().changed(values).changed(overrides).checked()
    if not (settings.text.features or settings.text.word_vectors) and (folder := settings.data.published_text()):
        settings = settings.changed({"data.text_features": str(folder)})
    warn_of_unused(settings, chosen)
    return settings


def warn_of_unused(settings: Settings, chosen: Iterable[str]) -> None:
    backbone = settings.model.backbone
    of_backbones = {key.name for kind in BACKBONES.values() for key in declared_by(kind)}
    if unused := sorted(of_backbones.intersection(chosen) - read_by(backbone.kind or object)):
        message = f"The backbone {class_name(backbone.name)} does not use {', '.join(unused)}, so that changes nothing."
        warnings.warn(message, stacklevel=4)


def bundled_configs() -> dict[str, pathlib.Path]:
    package = pathlib.Path(__file__).parent.parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def _run_config_file(spec: str) -> dict[str, Any]:
    name, _, variant = spec.partition(":")
    path = pathlib.Path(name).expanduser()
    if not path.is_file():
        bundled = bundled_configs()
        if path.stem not in bundled or str(path.parent) not in (".", "configs"):
            raise CaemError(f"There is no config {name!r}. Give a Python file, or one of {', '.join(bundled)}.")
        path = bundled[path.stem]
    try:
        get_config = parts.run_file(path).get_config
        config = get_config(variant) if variant else get_config()
        return config.to_dict()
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

"""Loads a config file as the `ConfigDict` that users see, and reads that into settings."""

import dataclasses
import pathlib
import re
import traceback
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from caem_jax.config import parts, variants
from caem_jax.config.settings import Layer, Settings, flatten, merged
from caem_jax.errors import CaemError
from caem_jax.keys import class_name

_OVERRIDES = "an override"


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
    return variants.config_of(read_settings(spec, overrides)).lock()


def read_settings(config: ConfigDict | str, overrides: Mapping[str, Any] | None = None) -> Settings:
    """The checked settings of a config, or of what `load_config` takes. This loads the classes that it names."""
    overrides = overrides or {}
    is_file = isinstance(config, str)
    settings = _read_file(config) if is_file else _read_config(config, "your program")
    settings = settings.under(Layer(_OVERRIDES, overrides, is_chosen=True)).checked()
    if not (settings.text.features or settings.text.word_vectors) and (folder := settings.data.published_text()):
        settings = settings.under(Layer("the published features", {"data.text_features": str(folder)}))
    warn_of_unused(settings, settings.chosen_keys() if is_file else overrides)
    return settings


def warn_of_unused(settings: Settings, chosen: Iterable[str]) -> None:
    backbone = settings.model.backbone
    if unused := sorted(settings.unused_keys().intersection(chosen)):
        message = f"The backbone {class_name(backbone.name)} does not use {', '.join(unused)}, so that changes nothing."
        warnings.warn(message, stacklevel=4)


def bundled_configs() -> dict[str, pathlib.Path]:
    package = pathlib.Path(__file__).parent.parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def _read_config(config: ConfigDict, editor: str) -> Settings:
    """What was assigned to the config after it was made is the last layer, whose source is `editor`."""
    layers = variants.layers_of(config)
    before = flatten(Settings.defaults().to_json()) | merged(layers)
    values = flatten(config.to_dict())
    edits = {name: value for name, value in values.items() if value != before.get(name)}
    settings = dataclasses.replace(Settings.defaults().changed(values), layers=layers)
    return settings.under(Layer(editor, edits, is_chosen=True))


def _named_after(path: pathlib.Path, settings: Settings) -> Settings:
    """The file becomes the source of all that it wrote, and names the run unless it gives a name of its own."""
    *made, assigned = [
        layer._replace(source=path.name) if layer.source in (variants.CONFIG_FILE, _OVERRIDES) else layer
        for layer in settings.layers
    ]
    bundled = bundled_configs()
    stem, colon, variant = settings.name.partition(":")
    if stem in bundled:  # A stock name is no choice, even where demo.py has shortened it.
        assigned = assigned._replace(values={key: value for key, value in assigned.values.items() if key != "name"})
    settings = dataclasses.replace(settings, layers=(*made, assigned))
    if "name" in settings.chosen_keys():
        return settings
    stem = path.stem
    if stem in bundled:
        is_copy = path.read_bytes() != bundled[stem].read_bytes()
        if any(layer.is_chosen and layer.values for layer in made) or (is_copy and assigned.values):
            stem += "_edited"
    return settings.under(Layer(path.name, {"name": stem + colon + variant}, formerly={"name": settings.name}))


def _read_file(spec: str) -> Settings:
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
        return _named_after(path, _read_config(config, path.name))
    except CaemError as error:
        raise CaemError(f"{name}: {error}") from error
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path.resolve())]
        if any(frame.name != "get_config" for frame in frames):
            raise  # The file holds more than a config, and that code failed.
        reason = re.sub(r'Other fields present: ".*}"', "", str(error), flags=re.S)  # ConfigDict's dump of itself
        raise CaemError(
            f"{path}{f', line {frames[-1].lineno}' if frames else ''}: {type(error).__name__}: {reason}. "
            "A config file defines get_config(variant); see configs/custom.py."
        ) from error

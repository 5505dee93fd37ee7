"""Loads config files, applies overrides and checks values."""

import copy
import difflib
import math
import pathlib
import runpy
import traceback
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from caem_jax import files
from caem_jax.config import variants
from caem_jax.errors import CaemError, quoted

_CHOICES = {
    "model.backbone": ("matcher", *variants.BACKBONE_VARIANTS),
    "model.positions": ("absolute", "convolution", "none"),
    "model.dtype": ("float32", "bfloat16"),
    "model.precision": ("default", "high", "highest"),
    "data.placement": ("auto", "host", "device"),
    "tca.rule": ("paper", "release", "anywhere"),
    "caf.offsets": ("average", "factual"),
    "train.schedule": ("constant", "cosine", "linear"),
    "train.select": ("mIoU", "balanced_recall"),
}
_AT_MOST_ONE = ("tca.probability", "demo.bias", "loss.mask_probability", "eval.nms", "train.rarity")
_BELOW_ONE = ("model.dropout", "data.val_fraction", "data.test_fraction")
_POSITIVE_FLOATS = ("train.learning_rate", "loss.temperature", "data.val_fraction")
_INTEGERS_FROM_ZERO = (
    "seed",
    "data.extra_words",
    "model.word_classes",
    "train.checkpoint_every",
    "train.keep_checkpoints",
)
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
PATH_KEYS = ("data.annotations", "data.durations", "data.features", "data.word_vectors")


def _bundled_configs() -> dict[str, pathlib.Path]:
    package = pathlib.Path(__file__).parent.parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def load_config(spec: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """The config that `FILE.py[:variants]` or `NAME[:variants]` gives, with overrides by dotted key."""
    name, _, variant = spec.partition(":")
    path, bundled = pathlib.Path(name).expanduser(), _bundled_configs()
    if not path.is_file():
        if path.stem not in bundled or str(path.parent) not in (".", "configs"):
            raise CaemError(f"There is no config {name!r}. Give a Python file, or one of {', '.join(bundled)}.")
        path = bundled[path.stem]
    try:
        get_config = runpy.run_path(str(path))["get_config"]
        values = (get_config(variant) if variant else get_config()).to_dict()
    except CaemError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise CaemError(
            f"{path}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}. "
            "A config file defines get_config(variant); see configs/custom.py."
        ) from error
    return with_overrides(variants.base_config(), flatten(values) | dict(overrides or {}))


def from_stored(values: Mapping[str, Any]) -> ConfigDict:
    """A stored config. Keys added since it was written take their defaults."""
    return with_overrides(variants.base_config(), flatten(values))


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def with_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """A checked copy of `config`. Text is converted to each key's type."""
    known = flatten(variants.base_config().to_dict())
    config = copy.deepcopy(config)
    for key, value in overrides.items():
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            remedy = f"Did you mean {close[0]}?" if close else "See docs/configuration.md."
            raise CaemError(f"There is no config key {key!r}. {remedy}")
        config.update_from_flattened_dict({key: _converted(key, value, type(known[key]))})
    validate(config)
    return config


def with_absolute_paths(config: ConfigDict) -> ConfigDict:
    """A copy that means the same from any working directory."""
    flat = flatten(config.to_dict())
    paths = {key: ",".join(map(str, files.path_list(flat[key]))) for key in PATH_KEYS}
    if (encoder := config.data.text_encoder) and files.absolute(encoder).is_dir():
        paths["data.text_encoder"] = str(files.absolute(encoder))
    return with_overrides(config, paths)


def _converted(key: str, value: Any, kind: type) -> Any:
    try:
        if kind is bool:
            return _BOOLEANS[str(value).lower()]
        return kind(str(value))
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise CaemError(f"The config key {key} must be {wanted}, not {quoted(value)}.") from None


def _unmet_rule(key: str, value: Any) -> str | None:
    if key in _CHOICES:
        return None if value in _CHOICES[key] else f"one of {', '.join(_CHOICES[key])}"
    if isinstance(value, bool | str):
        return None
    if isinstance(value, int):
        least = 0 if key in _INTEGERS_FROM_ZERO else 1
        return None if least <= value < 2**31 else f"from {least} to {2**31 - 1}"
    if not math.isfinite(value) or value < 0 or (value == 0 and key in _POSITIVE_FLOATS):
        return "a finite number above 0" if key in _POSITIVE_FLOATS else "a finite number, 0 or more"
    if key in _AT_MOST_ONE and value > 1:
        return "from 0 to 1"
    return "below 1" if key in _BELOW_ONE and value >= 1 else None


def validate(config: ConfigDict) -> None:
    for key, value in flatten(config.to_dict()).items():
        if rule := _unmet_rule(key, value):
            is_dtype = key == "model.precision" and value in _CHOICES["model.dtype"]
            hint = " That is a value of model.dtype." if is_dtype else ""
            raise CaemError(f"The config key {key} must be {rule}, not {quoted(value)}.{hint}")
    model = config.model
    if model.backbone != "tan2d" and model.hidden % model.heads:
        raise CaemError(f"model.heads ({model.heads}) must divide model.hidden ({model.hidden}). Change one.")
    if model.backbone == "tan2d" and model.bins % model.clips:
        raise CaemError(f"model.clips ({model.clips}) must divide model.bins ({model.bins}). Change one.")
    if model.kernel % 2 == 0 or model.clips < 2:
        raise CaemError("model.kernel must be odd, and model.clips at least 2.")
    if model.backbone == "release" and config.data.center:
        raise CaemError("The authors' network reads features that are not centred. Set data.center=false.")

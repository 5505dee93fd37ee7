"""The variants, as changes to the keys' defaults, which are the paper's values.

A config file's `get_config(variant)` returns `variants.benchmark_config(benchmark, variant, values)`, where `values`
are its own by key. configs/custom.py is one to copy.
"""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from caem_jax.config.settings import Settings, declared_keys
from caem_jax.data.benchmarks import BENCHMARKS
from caem_jax.errors import CaemError

BACKBONE_VARIANTS = ("release", "tan2d", "vslnet", "curves", "detr")
VARIANTS = (*BACKBONE_VARIANTS, "small", "robust", "aligned", "highlights", "clip")

_BACKBONES: dict[str, dict[str, Any]] = {
    "matcher": {},
    "release": {
        "model.hidden": 512,
        "model.layers": 6,
        "model.heads": 16,
        "model.head_hidden": 512,
        "model.word_classes": 10_728,
        "data.tokeniser": "release",
        "tca.rule": "release",
        "caf.weight": 1.0,
        "caf.offsets": "factual",
        "train.learning_rate": 1e-4,
        "train.clip_norm": 10.0,
    },
    "tan2d": {
        "model.hidden": 512,
        "model.layers": 8,
        "model.clips": 16,
        "model.dropout": 0.0,
        "train.learning_rate": 1e-4,
        "train.batch_size": 32,
        "eval.nms": 0.45,
    },
    "vslnet": {
        "model.hidden": 128,
        "model.clips": 128,
        "model.kernel": 7,
        "model.dropout": 0.2,
        "train.learning_rate": 1e-4,
        "train.schedule": "linear",
        "train.weight_decay": 0.01,
        "train.clip_norm": 1.0,
        "train.batch_size": 16,
    },
    "curves": {
        "model.hidden": 128,
        "model.layers": 2,
        "model.kernel": 5,
        "model.dropout": 0.6,
        "loss.score": 1.0,
        "loss.word": 0.0,
        "loss.consistency": 0.0,
        "loss.presence": 1.0,
        "data.excerpts": True,
        "tca.probability": 0.5,
        "tca.rule": "anywhere",
        "tca.surround": 0.15,
        "tca.absent": 0.15,
        "caf.weight": 1.0,
        "train.epochs": 8,
        "train.learning_rate": 4e-3,
        "train.schedule": "cosine",
        "train.warmup_epochs": 1.0,
        "train.weight_decay": 0.1,
        "train.keep_initial": True,
    },
    "detr": {
        "model.layers": 2,
        "model.clips": 75,
        "model.feed_forward": 1024,
        "loss.word": 0.0,
        "train.epochs": 200,
        "train.batch_size": 32,
        "train.learning_rate": 1e-4,
        "train.weight_decay": 1e-4,
        "train.clip_norm": 0.1,
        "eval.nms": 0.7,
    },
}
_ALIGNED = {"model.aligned": True, "data.text_unit": "direction"}
_HIGHLIGHTS: dict[str, Any] = {
    "model.clips": 75,
    "model.layers": 3,
    "model.dilation": 2,
    "model.context": True,
    "model.hit_iou": 0.7,
    "train.select": "mAP",
    # Edits and presence each cost mAP on QVHighlights' captions. Without them the branches are a plain ensemble.
    "tca.probability": 0.0,
    "tca.surround": 0.0,
    "tca.absent": 0.0,
    "loss.presence": 0.0,
    "data.excerpts": False,
}
# X-CLIP's text tower is CLIP ViT-B/32's, in a format that needs no PyTorch.
_CLIP = {"data.clip_subset": True, "data.skip_missing": True, "data.text_encoder": "microsoft/xclip-base-patch32"}

_SMALL_TRAINING = {
    "train.epochs": 20,
    "train.batch_size": 64,
    "train.learning_rate": 1e-3,
    "train.schedule": "cosine",
    "train.warmup_epochs": 1.0,
    "train.weight_decay": 0.01,
}
_SMALL_TRANSFORMER = {
    "model.hidden": 64,
    "model.layers": 2,
    "model.heads": 4,
    "model.feed_forward": 128,
    "model.head_hidden": 64,
    "model.embedding": 32,
}
_SMALL_MODELS: dict[str, dict[str, Any]] = {
    "curves": _BACKBONES["curves"] | {"model.hidden": 64, "model.clips": 32, "data.center": False},
    "matcher": _SMALL_TRANSFORMER | {"train.learning_rate": 3e-3, "model.dropout": 0.2},
    "detr": {
        "model.hidden": 64,
        "model.heads": 4,
        "model.feed_forward": 128,
        "model.clips": 32,
        "model.layers": 1,
        "model.query_gate": True,
        "model.input_dropout": 0.2,
        "train.batch_size": 32,
        "train.learning_rate": 2e-3,
    },
    "release": _SMALL_TRANSFORMER | {"model.word_classes": 0},
    "tan2d": {
        "model.hidden": 32,
        "model.clips": 16,
        "model.bins": 32,
        "model.layers": 3,
        "model.kernel": 3,
        "model.text_layers": 1,
    },
    "vslnet": {
        "model.hidden": 32,
        "model.clips": 32,
        "model.layers": 2,
        "model.heads": 2,
        "model.character_embedding": 8,
        "model.dropout": 0.1,
        "train.batch_size": 16,
        "train.learning_rate": 3e-3,
    },
}

_ROBUST: dict[str, Any] = {
    "model.positions": "none",
    "model.query_gate": True,
    "model.pooled_cells": True,
    "model.consensus": True,
    "loss.score": 2.0,
    "tca.rule": "anywhere",
    "caf.weight": 1.0,
    "train.average_epochs": 1.0,
    "train.select": "balanced_recall",
}
_SMALL_ROBUST: dict[str, Any] = {
    "model.clips": 16,
    "model.layers": 1,
    "model.dropout": 0.3,
    "train.epochs": 10,
    "train.learning_rate": 4e-3,
}


def base_config() -> ConfigDict:
    """The paper's values, locked so that a misspelt key is an error."""
    return ConfigDict(Settings.defaults().to_json()).lock()


def is_preset(name: str, value: Any) -> bool:
    """Whether a config may have this value without the user's asking for it."""
    keys = declared_keys()
    presets = [*_BACKBONES.values(), *_SMALL_MODELS.values(), _SMALL_TRAINING, _ROBUST, _SMALL_ROBUST]
    presets += [_ALIGNED, _HIGHLIGHTS]
    return (name in keys and keys[name].default == value) or any(preset.get(name) == value for preset in presets)


def benchmark_config(benchmark: str, variant: str = "", values: Mapping[str, Any] | None = None) -> ConfigDict:
    """The config of a benchmark: the defaults, then `values` by key, then comma-separated variants in any order."""
    asked = {name.strip() for name in variant.split(",")} - {""}
    if unknown := sorted(asked - set(VARIANTS)):
        raise CaemError(f"There is no variant {unknown[0]!r}. Choose among {', '.join(VARIANTS)}.")
    backbones = [name for name in BACKBONE_VARIANTS if name in asked]
    if "aligned" in asked and not asked & {"curves", "detr"}:
        backbones.append("aligned")
    if len(backbones) > 1:
        raise CaemError(f"The variants {' and '.join(backbones)} each choose a backbone. Give one of them.")
    if "robust" in asked and backbones:
        raise CaemError(
            f"The variant robust changes the paper's matcher, which {backbones[0]} replaces. Give one of them."
        )
    if "highlights" in asked and backbones not in (["curves"], ["aligned"]):
        raise CaemError("The variant highlights changes the curves backbone. Add the variant aligned or curves.")
    if "clip" in asked and not benchmark.startswith("charades"):
        raise CaemError("The variant clip brings features of Charades' videos. Use it as in charades_cd:small,clip.")
    backbone = "curves" if backbones == ["aligned"] else next(iter(backbones), "matcher")

    values = {**(values or {}), "data.benchmark": benchmark, "model.backbone": backbone} | _BACKBONES[backbone]
    if known := BENCHMARKS.get(benchmark):
        values |= known.backbone_values.get(backbone, {})
    if "small" in asked:
        values |= _SMALL_TRAINING | {"data.center": backbone != "release"} | _SMALL_MODELS[backbone]
    if "aligned" in asked:
        values |= _ALIGNED
    if "highlights" in asked:
        values |= _HIGHLIGHTS
    if "clip" in asked:
        values |= _CLIP
    if "robust" in asked:
        values |= _ROBUST | (_SMALL_ROBUST if "small" in asked else {})
    variants = ",".join(name for name in VARIANTS if name in asked)
    config = base_config()
    config.update_from_flattened_dict(values | {"name": f"{benchmark}:{variants}".rstrip(":")})
    return config

"""The variants, and the order in which a config takes its values.

A config file's `get_config(variant)` returns `variants.benchmark_config(benchmark, variant, values)`, where `values`
are its own by key. configs/custom.py is one to copy.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from caem_jax.config.settings import Layer, Settings, flatten, merged
from caem_jax.data.benchmarks import BENCHMARKS
from caem_jax.errors import CaemError
from caem_jax.paper.losses import PRINTED_WEIGHTS

BACKBONE_VARIANTS = ("release", "tan2d", "vslnet", "curves", "detr")
VARIANTS = (*BACKBONE_VARIANTS, "small", "robust", "printed", "aligned", "highlights", "clip")
CONFIG_FILE = "the config"  # the source of a file's values, until the loader puts the file's name there

# Where the bundled configs leave the defaults. Their files show the same, and are not read for it, so that an edit to
# one of them counts as the user's too.
_BUNDLED: dict[str, dict[str, Any]] = {
    "qvhighlights": {"model.clips": 75, "train.select": "mAP", "eval.inclusive": True},
    "tacos": {"model.clips": 128, "train.batch_size": 32, "eval.ious": "0.1,0.3,0.5,0.7"},
}
# The paper prints equations 5 to 7, plain sums of its terms, and no boundary loss. The defaults follow its code.
PRINTED: dict[str, Any] = {"loss.as_printed": True} | {f"loss.{term}": each for term, each in PRINTED_WEIGHTS.items()}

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
    # Edits and presence cost mAP on QVHighlights' captions. Without them the branches are a plain ensemble.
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


def benchmark_config(benchmark: str, variant: str = "", values: Mapping[str, Any] | None = None) -> ConfigDict:
    """The defaults, the benchmark's bundled config, the variants, and last the `values` that differ from that config.

    Variants are joined by commas, in any order. A backbone among `values` brings what its variant would.
    """
    asked = {name.strip() for name in variant.split(",")} - {""}
    if unknown := sorted(asked - set(VARIANTS)):
        raise CaemError(f"There is no variant {unknown[0]!r}. Choose among {', '.join(VARIANTS)}.")
    values = flatten(values or {})
    bundled = Settings.defaults().changed({"data.benchmark": benchmark} | _BUNDLED.get(benchmark, {}))
    edits = {key.name: new for key, _, new in bundled.differences(bundled.changed(values))}
    chosen = edits.get("data.benchmark", benchmark)
    with_backbone = asked | ({edits.get("model.backbone", "")} & set(BACKBONE_VARIANTS))
    _require_compatible(chosen, with_backbone, with_backbone - asked)

    name = f"{benchmark}:{','.join(name for name in VARIANTS if name in asked)}".rstrip(":")
    stock = {"name": name, "data.benchmark": benchmark, "model.backbone": _backbone(asked)}
    formerly = flatten(Settings.defaults().to_json()) | values | merged(_variant_layers(benchmark, asked)) | stock
    settings = Settings.defaults().under(
        Layer(f"the benchmark {chosen}", stock | _BUNDLED.get(chosen, {})),
        Layer(CONFIG_FILE, values),
        *_variant_layers(chosen, with_backbone),
        Layer(CONFIG_FILE, edits, is_chosen=True, formerly=formerly),
    )
    return config_of(settings)


def config_of(settings: Settings) -> ConfigDict:
    """Beside its keys it carries their sources, which `layers_of` gives back."""
    config = ConfigDict(settings.to_json())
    vars(config)["_layers"] = settings.layers
    return config


def layers_of(config: ConfigDict) -> tuple[Layer, ...]:
    return vars(config).get("_layers", ())


def _backbone(asked: set[str]) -> str:
    named = (name for name in BACKBONE_VARIANTS if name in asked)
    return next(named, "curves" if "aligned" in asked else "matcher")


def _require_compatible(benchmark: str, asked: set[str], in_the_file: set[str]) -> None:
    backbones = [name for name in BACKBONE_VARIANTS if name in asked]
    if "aligned" in asked and not asked & {"curves", "detr"}:
        backbones.append("aligned")
    remedy = "".join(f"The file's model.backbone counts as the variant {name}. " for name in in_the_file)
    remedy += "Give one of them."
    if len(backbones) > 1:
        raise CaemError(f"The variants {' and '.join(backbones)} each choose a backbone. {remedy}")
    if "robust" in asked and backbones:
        raise CaemError(f"The variant robust changes the paper's matcher, which {backbones[0]} replaces. {remedy}")
    if "printed" in asked and (others := sorted({*backbones, *asked & {"robust"}} - {"release"})):
        raise CaemError(f"The variant printed has the paper's losses, which {others[0]} replaces. {remedy}")
    if "highlights" in asked and backbones not in (["curves"], ["aligned"]):
        raise CaemError("The variant highlights changes the curves backbone. Add the variant aligned or curves.")
    if "clip" in asked and not benchmark.startswith("charades"):
        raise CaemError("The variant clip brings features of Charades' videos. Use it as in charades_cd:small,clip.")


def _variant_layers(benchmark: str, asked: set[str]) -> Iterator[Layer]:
    backbone = _backbone(asked)
    yield Layer(f"the backbone {backbone}", {"model.backbone": backbone} | _BACKBONES[backbone])
    if known := BENCHMARKS.get(benchmark):
        yield Layer(f"{backbone} on {benchmark}", known.backbone_values.get(backbone, {}))
    in_order = {
        "small": _SMALL_TRAINING | {"data.center": backbone != "release"} | _SMALL_MODELS[backbone],
        "aligned": _ALIGNED,
        "highlights": _HIGHLIGHTS,
        "clip": _CLIP,
        "robust": _ROBUST | (_SMALL_ROBUST if "small" in asked else {}),
        "printed": PRINTED,
    }
    yield from (Layer(f":{name}", values) for name, values in in_order.items() if name in asked)

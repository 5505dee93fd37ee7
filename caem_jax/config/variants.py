"""The order in which a config takes its values, and which variants go together. variants.toml has their values.

A config file's `get_config(variant)` returns `variants.benchmark_config(benchmark, variant, values)`, where `values`
are its own by key. configs/custom.py is one to copy.
"""

import pathlib
import tomllib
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
_VALUES = tomllib.loads(pathlib.Path(__file__).with_suffix(".toml").read_text())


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
    own = flatten(_VALUES["backbones"][backbone])
    yield Layer(f"the backbone {backbone}", {"model.backbone": backbone} | own)
    if known := BENCHMARKS.get(benchmark):
        yield Layer(f"{backbone} on {benchmark}", known.backbone_values.get(backbone, {}))
    values = {name: flatten(_VALUES[name]) for name in ("small", "aligned", "highlights", "clip", "robust")}
    values["small"]["data.center"] = backbone != "release"
    if backbone == "curves":  # Its own training is short already.
        values["small"] |= own
    values["small"] |= flatten(_VALUES["small_backbones"][backbone])
    if "small" in asked:
        values["robust"] |= flatten(_VALUES["small_robust"])
    values["printed"] = PRINTED
    yield from (Layer(f":{name}", given) for name, given in values.items() if name in asked)

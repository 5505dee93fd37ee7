"""From a config to a model and its initial weights."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from ml_collections import ConfigDict

from caem_jax.batch import CHARACTERS_PER_WORD, AnyVideo, Text
from caem_jax.config import parts
from caem_jax.config.keys import Settings, fill, key, same_as
from caem_jax.models.backbone import Backbone
from caem_jax.models.counterfactual import Counterfactual
from caem_jax.models.curves import Curves
from caem_jax.models.matcher import Matcher
from caem_jax.models.release import Release
from caem_jax.models.tan2d import Tan2d
from caem_jax.models.vslnet import VslNet
from caem_jax.storage.model_folder import Sizes

BACKBONES: dict[str, type[Backbone]] = {
    "matcher": Matcher,
    "release": Release,
    "tan2d": Tan2d,
    "vslnet": VslNet,
    "curves": Curves,
}

Params = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    backbone: str = key(
        "model.backbone", "matcher", "The network, which a variant usually sets.", base=Backbone, built_in=BACKBONES
    )
    has_two_branches: bool = key("caf.enabled", True, "Whether there are two branches, as in CAF, or one.")
    dtype: str = key(
        "model.dtype",
        "float32",
        "The type in which the network computes. Weights and losses stay float32.",
        choices=("float32", "bfloat16"),
        at_inference=True,
    )
    precision: str = same_as("model.precision")
    temperature: float = same_as("loss.temperature")
    word_classes: int = same_as("model.word_classes")

    @property
    def branches(self) -> int:
        return 2 if self.has_two_branches else 1

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        if (name := cls.of(config).backbone) in BACKBONES or parts.loaded(name):
            _backbone(config).check()


def _backbone(config: ConfigDict, **given: Any) -> Backbone:
    name = ModelSettings.of(config).backbone
    if name not in BACKBONES:
        return fill(parts.named("model.backbone", name), config, **given)
    # A class that a program has put into BACKBONES may name its fields after the keys, and declare nothing.
    return fill(BACKBONES[name], config, **config.loss.to_dict() | config.model.to_dict() | given)


def build_model(config: ConfigDict, sizes: Sizes, platform: str | None = None) -> Counterfactual:
    """`platform` is where the model will run fastest, by default JAX's own. It runs on any."""
    settings, on_cpu = ModelSettings.of(config), (platform or jax.default_backend()) == "cpu"
    backbone = _backbone(config, word_classes=sizes.word_classes, on_cpu=on_cpu)
    return Counterfactual(backbone, settings.branches, settings.temperature, settings.dtype)


def blank_inputs(model: Counterfactual, sizes: Sizes, batch: int = 1, words: int = 1) -> tuple[AnyVideo, Text]:
    """Inference inputs of the right shapes and types."""
    sampling = model.backbone.sampling
    return (
        sampling.video(
            np.zeros((batch, sampling.tokens, sizes.feature_width), np.float32),
            np.full(batch, sampling.tokens, np.int32),
            np.ones(batch, np.float32),
        ),
        Text(
            np.zeros((batch, words, sizes.word_width), np.float32),
            np.full(batch, words, np.int32),
            np.zeros((batch, words, CHARACTERS_PER_WORD), np.uint8),
            np.full((batch, 1), -1, np.int32),
        ),
    )


def init_params(model: Counterfactual, sizes: Sizes, key: PRNGKeyArray) -> Params:
    return model.init(key, *blank_inputs(model, sizes))["params"]


def param_shapes(model: Counterfactual, sizes: Sizes) -> Params:
    return jax.eval_shape(lambda: init_params(model, sizes, jax.random.key(0)))

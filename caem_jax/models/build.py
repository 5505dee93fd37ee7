"""From a config to a model and its initial weights."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from ml_collections import ConfigDict

from caem_jax.batch import CHARACTERS_PER_WORD, Text, Video
from caem_jax.models.backbone import Backbone
from caem_jax.models.counterfactual import Counterfactual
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
}

Params = dict[str, Any]


def build_model(config: ConfigDict, sizes: Sizes, platform: str | None = None) -> Counterfactual:
    """`platform` is where the model will run fastest, by default JAX's own. It runs on any."""
    values = config.loss.to_dict() | config.model.to_dict()
    values |= {"word_classes": sizes.word_classes, "max_words": config.data.max_words}
    values["on_cpu"] = (platform or jax.default_backend()) == "cpu"
    kind = BACKBONES[config.model.backbone]
    backbone = kind(**{field.name: values[field.name] for field in dataclasses.fields(kind)})
    return Counterfactual(backbone, 2 if config.caf.enabled else 1, config.loss.temperature, config.model.dtype)


def blank_inputs(model: Counterfactual, sizes: Sizes, batch: int = 1, words: int = 1) -> tuple[Video, Text]:
    """Inference inputs of the right shapes and types."""
    tokens = model.backbone.sampling.tokens
    return (
        Video(np.zeros((batch, tokens, sizes.feature_width), np.float32), np.full(batch, tokens, np.int32)),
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

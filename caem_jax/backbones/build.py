"""From settings to a model, its objective and its initial weights."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from caem_jax.backbones.backbone import Backbone
from caem_jax.backbones.counterfactual import Counterfactual
from caem_jax.backbones.curves import Curves
from caem_jax.backbones.detr import Detr
from caem_jax.backbones.losses import REPORTED, Consistency, Loss
from caem_jax.backbones.matcher import Matcher
from caem_jax.backbones.release import Release
from caem_jax.backbones.tan2d import Tan2d
from caem_jax.backbones.vslnet import VslNet
from caem_jax.batch import CHARACTERS_PER_WORD, AnyVideo, Batch, Sizes, Text
from caem_jax.errors import CaemError
from caem_jax.keys import Part, key, same_as
from caem_jax.paper.losses import weighted_sum

BACKBONES: dict[str, type[Backbone]] = {
    "matcher": Matcher,
    "release": Release,
    "tan2d": Tan2d,
    "vslnet": VslNet,
    "curves": Curves,
    "detr": Detr,
}

Params = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSettings:
    backbone: Part[Backbone] = key(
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
    word_classes: int = same_as("model.word_classes")
    consistency: Consistency
    extra_losses: tuple[Part[Loss], ...] = key(
        "loss.extra", "", "Import paths of your own losses, joined by commas.", base=Loss, many=True
    )

    @property
    def branches(self) -> int:
        return 2 if self.has_two_branches else 1

    @property
    def is_aligned(self) -> bool:
        """Whether sentences must lie in the space of the features."""
        return self.backbone.name in BACKBONES and self.backbone.values.get("aligned", False)


def build_model(settings: ModelSettings, sizes: Sizes, platform: str | None = None) -> Counterfactual:
    """`platform` is where the model will run fastest, by default JAX's own. It runs on any."""
    backbone = settings.backbone.make(word_classes=sizes.word_classes, footage=sizes.footage)
    return Counterfactual(backbone, settings.branches, settings.dtype, platform)


class Objective:
    """The backbone's terms and the further ones, with their weights."""

    def __init__(self, settings: ModelSettings, model: Counterfactual) -> None:
        self._model = model
        self.further = [settings.consistency, *(part.make() for part in settings.extra_losses)]
        self.weights = model.backbone.loss_weights
        for term in self.further:
            if term.name in (*self.weights, *REPORTED):
                raise CaemError(
                    f"There is already a term named {term.name}. Rename {type(term).__name__}, or give it once."
                )
            self.weights[term.name] = term.weight

    def terms(self, params: Params, batch: Batch, dropout_key: PRNGKeyArray) -> Any:
        rngs = {"dropout": dropout_key}
        return self._model.apply({"params": params}, batch, self.further, rngs=rngs, method="loss_terms")

    def __call__(
        self, params: Params, batch: Batch, dropout_key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        return weighted_sum(self.terms(params, batch, dropout_key), self.weights)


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

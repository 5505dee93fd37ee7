"""What the two-branch wrapper asks of a backbone."""

import abc
import dataclasses
from typing import Any, ClassVar

import flax.linen as nn
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from caem_jax.batch import Labels, Sampling, Text
from caem_jax.errors import CaemError
from caem_jax.keys import key
from caem_jax.paper.caf import CAEM
from caem_jax.paper.heads import Proposals

AttentionLabels = dict[str, tuple[list[str], list[str]]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backbone(abc.ABC):
    """A network's sizes and behaviour. Name a subclass in `model.backbone`.

    A subclass is a frozen dataclass. It defines `sampling`, `encoder`, `head`, `losses` and `propose`, and has
    a field `NAME_weight` for each term of `losses`. Its other fields with defaults are its options. `outputs` below is
    whatever the head returns for one branch, which must have `query` and `event`, each [batch, embedding].

    Attributes:
        hidden: The value of `model.hidden`.
        layers: The value of `model.layers`.
        clips: The value of `model.clips`.
        dropout: The value of `model.dropout`.
        vectorises_well: Set this class variable to False to run branches and seeds in turn, and not through `vmap`.
    """

    hidden: int = key("model.hidden", CAEM.hidden, "The width of the network.", least=1)
    layers: int = key(
        "model.layers", CAEM.layers, "Transformer layers, in each half of DETR, or else convolutions.", least=1
    )
    clips: int = key(
        "model.clips", CAEM.tokens - 1, "The steps of the map. The matcher has one video token more.", least=2
    )
    dropout: float = key(
        "model.dropout",
        CAEM.dropout,
        "The rate of dropout, also on feature tokens and attention weights.",
        least=0,
        below=1,
    )
    precision: str = key(
        "model.precision",
        "default",
        "How exactly an accelerator multiplies float32 matrices.",
        choices=("default", "high", "highest"),
        at_inference=True,
    )

    vectorises_well: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def sampling(self) -> Sampling:
        """How feature rows become this backbone's video tokens."""

    @property
    def cells(self) -> Int[np.ndarray, "cells 2"] | None:
        """Each proposal's row and column in a map, if they lie on a grid. With None, CAF pairs them by their spans."""
        return None

    @abc.abstractmethod
    def encoder(self, name: str) -> nn.Module:
        """Maps (Video, Text) to an encoding. Each branch has its own."""

    @abc.abstractmethod
    def head(self, name: str) -> nn.Module:
        """Maps (encoding, moment) to outputs, whose `event` embeds that moment. The branches share it."""

    @abc.abstractmethod
    def losses(self, outputs: Any, labels: Labels) -> dict[str, Float[Array, "*batch"]]:
        """Unweighted terms by name, each with one value for each example, or one for the batch."""

    @abc.abstractmethod
    def propose(self, outputs: Any) -> Proposals:
        """Decodes outputs into a fixed number of proposals."""

    def presence(self, outputs: Any) -> Float[Array, " batch"]:
        """From 0 to 1, how likely each video holds its moment at all. By default it is the best proposal's score."""
        return self.propose(outputs).scores.max(axis=-1)

    def saliency(self, outputs: Any) -> Float[Array, "batch parts"] | None:
        """From 0 to 1, how well each of the video's equal parts shows the query. With None, the spans tell."""
        return None

    @property
    def fitted_weights(self) -> tuple[str, ...]:
        """The paths of the weights that `fit_weights` gives, and that training leaves alone. By default none."""
        return ()

    def fit_weights(
        self, text: Text, moments: Float[np.ndarray, "labels width"], others: Float[np.ndarray, "rows width"]
    ) -> dict[str, np.ndarray]:
        """Weights by path, from some labels' `text`, their `moments`' mean unit rows, and `others` from anywhere."""
        return {}

    def attention_labels(self, clips: list[str], words: list[str]) -> AttentionLabels:
        """For each pattern of modules' paths, the labels of the tokens that they attend from, and to.

        `clips` and `words` label the inputs' tokens. The first pattern that fits counts, and other modules get numbers.
        """
        return {}

    def check(self) -> None:  # noqa: B027
        """Raises a `CaemError` if the fields' values do not go together."""

    @property
    def loss_weights(self) -> dict[str, float]:
        names = (field.name for field in dataclasses.fields(self) if field.name.endswith("_weight"))
        return {name.removesuffix("_weight"): getattr(self, name) for name in names}

    def anchors(self, outputs: Any) -> Float[Any, "*batch cells 2"]:
        """The proposals' spans before offsets."""
        return self.propose(outputs).spans


def require_whole_heads(hidden: int, heads: int) -> None:
    if hidden % heads:
        raise CaemError(f"model.heads ({heads}) must divide model.hidden ({hidden}). Change one.")


def require_odd_kernel(kernel: int) -> None:
    if kernel % 2 == 0:
        raise CaemError(f"model.kernel must be odd, not {kernel}.")

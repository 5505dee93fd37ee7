"""What the two-branch wrapper asks of a backbone."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from caem_jax.batch import Labels, Sampling


class Proposals(NamedTuple):
    """Spans as fractions of the video, not yet clipped, with scores from 0 to 1."""

    spans: Float[Any, "*b c 2"]
    scores: Float[Any, "*b c"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backbone(abc.ABC):
    """A network's sizes and behaviour. Its fields are filled from the config keys of the same names.

    `outputs` below is whatever the head returns for one branch; it has the embeddings `query` and `event`.
    """

    hidden: int
    layers: int
    clips: int
    dropout: float
    precision: str = "default"  # of float32 products; the wrapper applies it
    on_cpu: bool = False  # It may choose another order of the same arithmetic.

    # Otherwise the branches run one after the other.
    vectorises_well: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def sampling(self) -> Sampling:
        """How feature rows become this backbone's video tokens."""

    @property
    @abc.abstractmethod
    def cells(self) -> Int[np.ndarray, "c 2"]:
        """The row and column of each proposal when scores are drawn as a map."""

    @abc.abstractmethod
    def encoder(self, name: str) -> nn.Module:
        """Maps (Video, Text) to an encoding. Each branch has its own."""

    @abc.abstractmethod
    def head(self, name: str) -> nn.Module:
        """Maps (encoding, moment) to outputs, whose `event` embeds that moment. The branches share it."""

    @abc.abstractmethod
    def losses(self, outputs: Any, labels: Labels) -> dict[str, Float[Array, "*b"]]:
        """Unweighted terms, named as their weights in the config are."""

    @abc.abstractmethod
    def propose(self, outputs: Any) -> Proposals:
        """Decodes outputs into a fixed number of proposals."""

    def anchors(self, outputs: Any) -> Float[Any, "*b c 2"]:
        """The proposals' spans before offsets."""
        return self.propose(outputs).spans

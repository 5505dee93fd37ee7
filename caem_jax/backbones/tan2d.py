"""2D-TAN (Zhang et al., AAAI 2020): convolutions over a map of max-pooled clips."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from caem_jax.backbones import event_map, losses
from caem_jax.backbones.backbone import Backbone, require_odd_kernel
from caem_jax.backbones.layers import Lstm
from caem_jax.batch import Labels, Sampling, Text, Video
from caem_jax.errors import CaemError
from caem_jax.keys import key, same_as
from caem_jax.paper import layers
from caem_jax.paper.event_map import best_cell
from caem_jax.paper.heads import Proposals
from caem_jax.paper.layers import Dense, Dropout
from caem_jax.paper.losses import printed_score_loss
from caem_jax.spans import span_iou


class Tan2dEncoding(NamedTuple):
    events: Float[Array, "batch cells hidden"]
    query: Float[Array, "batch hidden"]


class Tan2dOutputs(NamedTuple):
    logits: Float[Array, "batch cells"]
    event: Float[Array, "batch hidden"]
    query: Float[Array, "batch hidden"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tan2d(Backbone):
    """2D-TAN as a backbone."""

    bins: int = key("model.bins", 256, "The bins into which 2D-TAN pools a video before its clips.", least=1)
    kernel: int = same_as("model.kernel")
    text_layers: int = key("model.text_layers", 3, "The layers of 2D-TAN's LSTM.", least=1)
    keeps_scale: bool = key(
        "model.keep_scale",
        False,
        "Whether 2D-TAN's convolutions keep their input's scale. As published, each divides it by its kernel's size.",
    )
    overlap_weight: float = key("loss.overlap", 1.0, "The weight of 2D-TAN's loss.", least=0)

    vectorises_well = False  # Mapped convolutions become grouped ones, six times slower on a CPU.

    def check(self) -> None:
        require_odd_kernel(self.kernel)
        if self.bins % self.clips:
            raise CaemError(f"model.clips ({self.clips}) must divide model.bins ({self.bins}). Change one.")

    @property
    def sampling(self) -> Sampling:
        return Sampling("clips", self.bins)

    @property
    def cells(self) -> Int[np.ndarray, "cells 2"]:
        return event_map.sparse_clip_pairs(self.clips)

    @property
    def spans(self) -> Float[Array, "1 cells 2"]:
        return jnp.asarray((self.cells + np.array([0, 1])) / self.clips, jnp.float32)[None]

    def encoder(self, name: str) -> nn.Module:
        return Tan2dEncoder(self, name=name)

    def head(self, name: str) -> nn.Module:
        return Tan2dHead(self, name=name)

    def losses(self, outputs: Tan2dOutputs, labels: Labels) -> dict[str, Float[Array, "*batch"]]:
        iou = losses.best_iou(self.spans, labels.moments)
        return {"overlap": printed_score_loss(outputs.logits, jnp.clip(2 * iou - 1, 0, 1))}

    def propose(self, outputs: Tan2dOutputs) -> Proposals:
        return Proposals(jnp.broadcast_to(self.spans, (*outputs.logits.shape, 2)), jax.nn.sigmoid(outputs.logits))


def max_pooled_map(clips: Float[Array, "batch clips hidden"]) -> Float[Array, "batch clips clips hidden"]:
    """Cell (a, b) is the maximum over clips a..b, which must not be negative, and 0 where b < a."""
    count = clips.shape[1]
    pooled = jnp.where(np.triu(np.ones((count, count), bool))[None, ..., None], clips[:, None], 0)
    reach = 1
    while reach < count:
        earlier = jnp.pad(pooled[:, :, :-reach], ((0, 0), (0, 0), (reach, 0), (0, 0)))
        pooled = jnp.where(earlier > pooled, earlier, pooled)
        reach = 2 * reach
    return pooled


def damp_while_short(x: Float[Array, "batch hidden"]) -> Float[Array, "batch hidden"]:
    """The same values, with the gradient scaled by the squared length, up to 1.

    Cells start near zero, where a cosine's gradient is so large that L_CCL would drown the overlap loss.
    """
    fixed = jax.lax.stop_gradient(x)
    return fixed + (x - fixed) * jnp.minimum(jnp.sum(fixed * fixed, axis=-1, keepdims=True), 1)


class MapConvolution(nn.Module):
    """An unpadded convolution and ReLU, divided by the number of valid cells under the kernel."""

    width: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch clips clips hidden"], valid: Bool[np.ndarray, "clips clips"], gain: float = 1.0
    ) -> tuple[Float[Array, "batch side side hidden"], Bool[np.ndarray, "side side"]]:
        seen = np.lib.stride_tricks.sliding_window_view(valid, (self.width, self.width)).sum(axis=(2, 3))
        scale = np.where(seen > 0, gain / np.maximum(seen, 1), 0).astype(x.dtype)
        x = nn.Conv(x.shape[-1], (self.width, self.width), padding="VALID", dtype=x.dtype, name="filter")(x)
        return nn.relu(x) * scale[None, ..., None], seen > 0


class Tan2dEncoder(nn.Module):
    config: Tan2d

    @nn.compact
    def __call__(self, video: Video, text: Text) -> Tan2dEncoding:
        config = self.config
        (first, last) = self.config.cells.T
        bins = nn.relu(Dense(config.hidden, name="video_input")(Dropout(config.dropout)(video.tokens)))
        clips = bins.reshape(-1, config.clips, config.bins // config.clips, config.hidden).mean(axis=2)

        words = text.vectors
        for layer in range(config.text_layers):
            words = Lstm(config.hidden, name=f"lstm_{layer}")(words)
        query = Dense(config.hidden, name="sentence")(layers.take_places(words, text.length[:, None] - 1)[:, 0])

        valid = np.zeros((config.clips, config.clips), bool)
        valid[first, last] = True
        fused = Dense(config.hidden, name="cell")(max_pooled_map(clips)) * query[:, None, None]
        x = jnp.where(valid[None, ..., None], layers.unit_length(fused), 0)
        margin = config.layers * (config.kernel // 2)
        x = jnp.pad(x, ((0, 0), (margin, margin), (margin, margin), (0, 0)))
        valid = np.pad(valid, margin)
        # This undoes the count of a whole kernel, and the ReLU.
        gain = 2**0.5 * config.kernel**2 if config.keeps_scale else 1.0
        for layer in range(config.layers):
            x, valid = MapConvolution(config.kernel, name=f"map_{layer}")(x, valid, gain)
        return Tan2dEncoding(x[:, first, last], query)


class Tan2dHead(nn.Module):
    config: Tan2d

    @nn.compact
    def __call__(self, encoding: Tan2dEncoding, moment: Float[Array, "batch 2"]) -> Tan2dOutputs:
        target = best_cell(span_iou(self.config.spans, moment[:, None]))
        event = jnp.sum(jnp.where(target[..., None], encoding.events, 0), axis=1)
        return Tan2dOutputs(
            Dense(1, name="classifier")(encoding.events)[..., 0], damp_while_short(event), encoding.query
        )

"""The paper's event-query matcher: one vision-language transformer and a 2D map."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from caem_jax.batch import Sampling, Text, Video
from caem_jax.keys import key
from caem_jax.models import layers, losses
from caem_jax.models.backbone import require_odd_kernel
from caem_jax.models.event_map import MapBackbone, MapOutputs, fill_map, incidence_matrix, mix_parts, pooling_matrix
from caem_jax.models.layers import Dense, Dropout, layer_norm

_SMALL_WEIGHTS = nn.initializers.normal(0.02)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Matcher(MapBackbone):
    """The paper's matcher. Subclass it to change one part, such as `encoder` or `losses`, and keep the rest."""

    positions: str = key(
        "model.positions",
        "absolute",
        "What the matcher's video tokens know of their place. A convolution gives order but no absolute position.",
        choices=("absolute", "convolution", "none"),
    )
    kernel: int = key("model.kernel", 5, "The width of convolutions, which must be odd.", least=1)
    query_gate: bool = key("model.query_gate", False, "Whether the matcher or DETR scales its clips by the mean word.")
    pooled_cells: bool = key(
        "model.pooled_cells",
        False,
        "Whether the matcher scores a cell by its ends, mean and length, in place of equation 2's three tokens.",
    )

    def check(self) -> None:
        super().check()
        require_odd_kernel(self.kernel)

    @property
    def sampling(self) -> Sampling:
        return Sampling("instants", self.clips + 1)

    def encoder(self, name: str) -> nn.Module:
        return Encoder(self, name=name)

    def head(self, name: str) -> nn.Module:
        return (PooledHead if self.pooled_cells else Head)(self, name=name)


class Encoding(NamedTuple):
    tokens: Float[Array, "batch tokens hidden"]
    parts: Float[Array, "batch tokens 3 hidden"]  # W1, W2 and W3 of equation 2, applied to every token
    sentence: Float[Array, "batch hidden"]
    masked_words: Float[Array, "batch masked hidden"]


def _numbered(x: Float[Array, "batch places hidden"]) -> Float[Array, "batch places hidden"]:
    return x + layers.sinusoids(np.arange(x.shape[1]), x.shape[2]).astype(x.dtype)


class Encoder(nn.Module):
    size: Matcher

    @nn.compact
    def __call__(self, video: Video, text: Text) -> Encoding:
        size = self.size
        count = video.tokens.shape[1]
        # Made first: Flax names modules in order, and a dropout's random bits follow its name.
        dropout = Dropout(size.dropout)
        clips = self._video(video)
        words = self._text(text)
        if size.query_gate:
            clips *= layers.query_gate(words[:, 1:], text.length)
        x = dropout(jnp.concatenate([self._ordered(clips), _numbered(words)], axis=1))
        mask = layers.length_mask(count + 1 + text.length, x.shape[1])
        stack = layers.stacked(layers.TransformerLayer, size.layers)
        x, _ = stack(size.heads, size.feed_forward, size.dropout, name="layers")(x, mask)
        x = layer_norm(x, "final_norm")
        tokens = x[:, :count]
        parts = Dense(3 * size.hidden, name="map")(tokens).reshape(-1, count, 3, size.hidden)
        return Encoding(tokens, parts, x[:, count], layers.take_places(x[:, count + 1 :], text.masked))

    def _video(self, video: Video) -> Float[Array, "batch tokens hidden"]:
        size = self.size
        x = Dense(size.hidden, name="video_input")(Dropout(size.dropout)(video.tokens))
        return layer_norm(x, "video_norm")

    def _ordered(self, x: Float[Array, "batch tokens hidden"]) -> Float[Array, "batch tokens hidden"]:
        size = self.size
        if size.positions == "none":
            return x
        if size.positions == "convolution":
            # Order comes from neighbours alone, so there is no absolute position to be biased by.
            local = layers.DepthwiseConvolution(size.kernel, name="neighbours")(x)
            return x + Dense(size.hidden, name="neighbours_output")(nn.gelu(local))
        return _numbered(x)

    def _text(self, text: Text) -> Float[Array, "batch _ hidden"]:
        width = self.size.hidden
        words = Dense(width, name="word_input")(text.vectors)
        words = layers.hide_words(words, text.masked, self.param("mask", nn.initializers.normal(1.0), (width,)))
        cls = self.param("cls", nn.initializers.normal(1.0), (width,)).astype(words.dtype)
        x = jnp.concatenate([jnp.broadcast_to(cls, (words.shape[0], 1, width)), words], axis=1)
        return layer_norm(x, "word_norm")


class Boundaries(nn.Module):
    """A dense layer that gives each token's logits of being a start, an end and a centre.

    It is written as a sum. As a matrix product, XLA on a GPU fuses the transpose of its result into its gradient, and
    without autotuning then finds no tiles for an odd number of tokens.
    """

    @nn.compact
    def __call__(self, tokens: Float[Array, "batch tokens width"]) -> Float[Array, "batch 3 tokens"]:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (tokens.shape[-1], 3))
        bias = self.param("bias", nn.initializers.zeros, (3,))
        products = tokens[:, None] * kernel.T[None, :, None]
        return products.sum(axis=-1) + bias[None, :, None]


class Head(nn.Module):
    size: Matcher

    @nn.compact
    def __call__(self, encoding: Encoding, moment: Float[Array, "batch 2"]) -> MapOutputs:
        size = self.size

        # A cell is a sum of three parts, so a dense layer can run on 99 parts instead of 428 cells.
        parts = encoding.parts.transpose(2, 1, 0, 3)
        cell = self._classify(parts).swapaxes(0, 1)
        event_parts = Dense(size.embedding, name="event_projection")(parts)
        target = self._shares() @ size.target_cell(moment).T.astype(parts.dtype)
        query = Dense(size.embedding, name="query_projection")(encoding.sentence)
        words = layers.Mlp(size.head_hidden, size.word_classes, size.dropout, name="word_classifier")
        return MapOutputs(
            logits=cell[..., 2],
            offsets=cell[..., :2],
            boundaries=Boundaries(name="boundary")(encoding.tokens),
            similarity=losses.cosine(self._fill(event_parts), query),
            event=jnp.sum(event_parts * target[..., None], axis=(0, 1)),
            query=query,
            word_logits=words(encoding.masked_words),
        )

    def _shares(self) -> Float[np.ndarray, "3 tokens cells"]:
        return incidence_matrix(self.size.cells, self.size.clips + 1)

    def _fill(self, parts: Float[Array, "3 tokens batch hidden"]) -> Float[Array, "cells batch hidden"]:
        return fill_map(parts, self.size.cells)

    def _classify(self, parts: Float[Array, "3 tokens batch hidden"]) -> Float[Array, "cells batch 3"]:
        hidden = nn.relu(self._fill(Dense(self.size.head_hidden, name="classifier_hidden")(parts)))
        return Dense(3, _SMALL_WEIGHTS, name="classifier_output")(Dropout(self.size.dropout)(hidden))


class PooledHead(Head):
    """Linear in a cell's start, end, mean and length. Tokens without positions could not tell it the last two."""

    def _shares(self) -> Float[np.ndarray, "3 tokens cells"]:
        return pooling_matrix(self.size.cells, self.size.clips + 1)

    def _fill(self, parts: Float[Array, "3 tokens batch hidden"]) -> Float[Array, "cells batch hidden"]:
        return mix_parts(parts, self._shares())

    def _classify(self, parts: Float[Array, "3 tokens batch hidden"]) -> Float[Array, "cells batch 3"]:
        size = self.size
        lengths = layers.sinusoids(np.diff(size.cells)[:, 0], size.head_hidden).swapaxes(0, 1)
        by_length = Dense(3, _SMALL_WEIGHTS, name="length_output")(jnp.asarray(lengths, parts.dtype))
        return self._fill(Dense(3, _SMALL_WEIGHTS, name="classifier_output")(parts)) + by_length

"""The paper's event-query matcher as a backbone of the trainer, with the options of our robust recipe."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from caem_jax.backbones.backbone import AttentionLabels, require_odd_kernel
from caem_jax.backbones.event_map import MapBackbone, pooling_matrix
from caem_jax.backbones.layers import DepthwiseConvolution, query_gate
from caem_jax.batch import Sampling, Text, Video
from caem_jax.keys import key
from caem_jax.paper.event_map import Parts, fill_map, mix_parts
from caem_jax.paper.heads import SMALL_WEIGHTS, Heads
from caem_jax.paper.layers import Dense, sinusoids
from caem_jax.paper.transformer import Encoding, Tokens, Transformer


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

    @property
    def is_the_papers(self) -> bool:
        """Whether no option of our recipes is set."""
        return self.positions == "absolute" and not (self.query_gate or self.pooled_cells or self.consensus)

    def attention_labels(self, clips: list[str], words: list[str]) -> AttentionLabels:
        tokens = [*clips, "CLS", *words]
        return {"encoders/layers": (tokens, tokens)}

    def encoder(self, name: str) -> nn.Module:
        return MatcherEncoder(self.hidden, self.layers, self.heads, self.feed_forward, self.dropout, self, name=name)

    def head(self, name: str) -> nn.Module:
        sizes = (self.head_hidden, self.embedding, self.word_classes, self.dropout, self.cells / self.clips)
        if not self.pooled_cells:
            return Heads(*sizes, functools.partial(fill_map, cells=self.cells), name=name)
        pool_cells = functools.partial(mix_parts, shares=pooling_matrix(self.cells, self.clips + 1))
        return PooledHeads(*sizes, pool_cells, np.diff(self.cells)[:, 0], name=name)


class MatcherEncoder(Transformer):
    config: Matcher

    def __call__(self, video: Video, text: Text) -> Encoding:  # type: ignore[override]
        return super().__call__(video.tokens, text.vectors, text.length, text.masked)

    def video_tokens(self, clips: Tokens, words: Tokens, word_counts: Int[Any, " batch"]) -> Tokens:
        if self.config.query_gate:
            clips *= query_gate(words[:, 1:], word_counts)
        if self.config.positions == "none":
            return clips
        if self.config.positions == "convolution":
            # Order comes from neighbours alone, so there is no absolute position to be biased by.
            local = DepthwiseConvolution(self.config.kernel, name="neighbours")(clips)
            return clips + Dense(self.hidden, name="neighbours_output")(nn.gelu(local))
        return super().video_tokens(clips, words, word_counts)


class PooledHeads(Heads):
    """Linear in a cell's start, end, mean and length. Tokens without positions could not tell it the last two."""

    lengths: Int[np.ndarray, " cells"]

    def classify(self, parts: Parts) -> Float[Array, "cells batch 3"]:
        lengths = sinusoids(self.lengths, self.hidden).swapaxes(0, 1)
        by_length = Dense(3, SMALL_WEIGHTS, name="length_output")(jnp.asarray(lengths, parts.dtype))
        return self.fill_map(Dense(3, SMALL_WEIGHTS, name="classifier_output")(parts)) + by_length

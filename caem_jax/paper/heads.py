"""Section 3.3: the matcher's heads, which both branches share.

f_s scores a candidate and f_r moves its ends. f_v and f_q embed events and queries, and one more head guesses words.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from caem_jax.paper.event_map import Cells, Parts, best_cell
from caem_jax.paper.layers import Dense, Dropout, Mlp, inverse_norm, unit_length
from caem_jax.paper.transformer import Encoding
from caem_jax.spans import span_iou

SMALL_WEIGHTS = nn.initializers.normal(0.02)


class MapOutputs(NamedTuple):
    logits: Float[Array, "batch cells"]
    offsets: Float[Array, "batch cells 2"]  # in steps between tokens
    boundaries: Float[Array, "batch 3 tokens"]
    similarity: Float[Array, "batch cells"]  # the cosine of the query's and each cell's embedding
    event: Float[Array, "batch embedding"]
    query: Float[Array, "batch embedding"]
    word_logits: Float[Array, "batch masked classes"]


class Proposals(NamedTuple):
    """The candidate moments of each query.

    Attributes:
        spans: [batch, cells, 2], start and end as fractions of the video. They need not be clipped.
        scores: [batch, cells], from 0 to 1.
    """

    spans: Float[Any, "*batch cells 2"]
    scores: Float[Any, "*batch cells"]


class Heads(nn.Module):
    hidden: int
    embedding: int
    word_classes: int
    dropout: float
    anchors: Float[np.ndarray, "cells 2"]  # each cell's span before offsets
    fill_map: Callable[[Parts], Cells]

    @nn.compact
    def __call__(self, encoding: Encoding, moment: Float[Array, "batch 2"]) -> MapOutputs:
        # A cell is a sum of three parts, so a dense layer can run on 99 parts instead of 428 cells.
        parts = encoding.parts.transpose(2, 1, 0, 3)
        cell = self.classify(parts).swapaxes(0, 1)
        events = self.fill_map(Dense(self.embedding, name="event_projection")(parts))
        query = Dense(self.embedding, name="query_projection")(encoding.sentence)
        words = Mlp(self.hidden, self.word_classes, self.dropout, name="word_classifier")
        return MapOutputs(
            logits=cell[..., 2],
            offsets=cell[..., :2],
            boundaries=Boundaries(name="boundary")(encoding.tokens),
            similarity=cosine(events, query),
            event=target_event(events, self.anchors, moment),
            query=query,
            word_logits=words(encoding.masked_words),
        )

    def classify(self, parts: Parts) -> Float[Array, "cells batch 3"]:
        """f_r's two offsets and f_s's logit, for each cell."""
        hidden = nn.relu(self.fill_map(Dense(self.hidden, name="classifier_hidden")(parts)))
        return Dense(3, SMALL_WEIGHTS, name="classifier_output")(Dropout(self.dropout)(hidden))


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


def cosine(events: Cells, query: Float[Array, "batch hidden"]) -> Float[Array, "batch cells"]:
    events = events.astype(jnp.float32)
    return (jnp.sum(events * unit_length(query.astype(jnp.float32))[None], axis=-1) * inverse_norm(events)).T


def target_event(events: Cells, anchors: Float[Any, "cells 2"], moment: Array) -> Float[Array, "batch hidden"]:
    """e⁺, the embedding of the cell that overlaps the moment most."""
    is_target = best_cell(span_iou(moment[:, None], jnp.asarray(anchors, jnp.float32)[None]))
    return jnp.sum(jnp.where(is_target.T[..., None], events, 0), axis=0)


def moved_spans(
    outputs: MapOutputs, cells: Int[np.ndarray, "cells 2"], offsets: bool
) -> Float[Array, "*batch cells 2"]:
    """Each candidate's ends in steps between tokens, after its offsets if those count."""
    ends = jnp.broadcast_to(cells.astype(np.float32), outputs.offsets.shape)
    return ends + outputs.offsets if offsets else ends


def proposals_of(spans: Float[Array, "*batch cells 2"], scores: Float[Array, "*batch cells"]) -> Proposals:
    """A span that its offsets have reversed scores 0."""
    return Proposals(spans, jnp.where(spans[..., 1] > spans[..., 0], scores, 0))

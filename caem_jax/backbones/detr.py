"""A backbone in the manner of Moment-DETR (Lei et al., NeurIPS 2021): learned queries each regress one span."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Bool, Float, Int

from caem_jax.backbones import evidence
from caem_jax.backbones.backbone import AttentionLabels, Backbone, require_whole_heads
from caem_jax.backbones.layers import query_gate
from caem_jax.batch import Labels, Sampling, Text, Video
from caem_jax.errors import CaemError
from caem_jax.keys import key, same_as
from caem_jax.paper import layers
from caem_jax.paper.heads import Proposals
from caem_jax.paper.layers import Dense, Dropout, layer_norm
from caem_jax.paper.losses import masked_mean
from caem_jax.spans import covered_shares

BACKGROUND_WEIGHT = 0.1
SALIENCY_MARGIN = 0.2
LEAST_DIFFERENCE = 1e-3  # between two clips' levels. Less is rounding.
MOST_PAIRS = 14  # The matcher's work doubles with each.


class DetrEncoding(NamedTuple):
    memory: Float[Array, "batch places hidden"]  # the video's tokens, and then the words
    mask: Bool[Array, "batch places"]


class DetrOutputs(NamedTuple):
    spans: Float[Array, "batch layers queries 2"]
    logits: Float[Array, "batch layers queries"]
    saliency: Float[Array, "batch tokens"]
    event: Float[Array, "batch hidden"]  # the mean of the moment's encoded tokens
    query: Float[Array, "batch hidden"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Detr(Backbone):
    """A backbone whose learned queries each regress one span."""

    queries: int = key(
        "model.queries",
        10,
        f"DETR's learned queries, one for each span. This or train.moments must be at most {MOST_PAIRS}.",
        least=1,
    )
    input_dropout: float = key("model.input_dropout", 0.5, "The rate of dropout on DETR's inputs.", least=0, below=1)
    heads: int = same_as("model.heads")
    feed_forward: int = same_as("model.feed_forward")
    aligned: bool = same_as("model.aligned", False)
    query_gate: bool = same_as("model.query_gate", False)
    l1_weight: float = key("loss.l1", 10.0, "The weight of DETR's error in a span's centre and width.", least=0)
    giou_weight: float = key("loss.giou", 1.0, "The weight of DETR's generalised IoU loss.", least=0)
    foreground_weight: float = key("loss.foreground", 4.0, "The weight of DETR's loss on its spans' scores.", least=0)
    saliency_weight: float = key("loss.saliency", 1.0, "The weight of DETR's hinge loss on saliency.", least=0)

    def check(self) -> None:
        require_whole_heads(self.hidden, self.heads)

    @property
    def sampling(self) -> Sampling:
        return Sampling("clips", self.clips)

    def attention_labels(self, clips: list[str], words: list[str]) -> AttentionLabels:
        both = clips + words
        slots = [f"slot {n}" for n in range(self.queries)]
        return {
            "encoders/layers": (both, both),
            "head/decoder_*/queries": (slots, slots),
            "head/decoder_*": (slots, both),
        }

    def encoder(self, name: str) -> nn.Module:
        return DetrEncoder(self, name=name)

    def head(self, name: str) -> nn.Module:
        return DetrHead(self, name=name)

    def losses(self, outputs: DetrOutputs, labels: Labels) -> dict[str, Float[Array, "*batch"]]:
        """Each layer of the decoder is matched on its own, and their terms are summed."""
        spans = outputs.spans[:, :, :, None]
        moments = labels.moments[:, None, None]
        is_moment = labels.is_moment[:, None, None]
        l1 = jnp.abs(centre_and_width(spans) - centre_and_width(moments)).mean(axis=-1)
        giou = 1 - generalised_iou(spans, moments)
        chance = nn.sigmoid(outputs.logits)[..., None]
        cost = self.l1_weight * l1 + self.giou_weight * giou - self.foreground_weight * chance
        pairs = jnp.vectorize(matched, signature="(q,m),(m)->(q,m)")(cost, is_moment[:, :, 0])

        def of_pairs(errors: Float[Array, "batch layers queries moments"]) -> Float[Array, " batch"]:
            return jnp.sum(jnp.where(pairs, errors, 0), axis=(1, 2, 3)) / jnp.maximum(pairs[:, 0].sum(axis=(1, 2)), 1)

        is_foreground = pairs.any(axis=-1)
        errors = optax.sigmoid_binary_cross_entropy(outputs.logits, is_foreground)
        inside = covered_shares(labels.moments, self.clips).sum(axis=1)
        return {
            "l1": of_pairs(l1),
            "giou": of_pairs(giou),
            "foreground": (errors * jnp.where(is_foreground, 1, BACKGROUND_WEIGHT)).mean(axis=2).sum(axis=1),
            "saliency": saliency_loss(outputs.saliency, inside, labels.saliency),
        }

    def propose(self, outputs: DetrOutputs) -> Proposals:
        return Proposals(outputs.spans[:, -1], nn.sigmoid(outputs.logits[:, -1]))

    def saliency(self, outputs: DetrOutputs) -> Float[Array, "batch tokens"]:
        return nn.sigmoid(outputs.saliency)


def centre_and_width(spans: Float[Array, "*shape 2"]) -> Float[Array, "*shape 2"]:
    return jnp.stack([spans.mean(axis=-1), spans[..., 1] - spans[..., 0]], axis=-1)


def generalised_iou(a: Float[Array, "*#shape 2"], b: Float[Array, "*#shape 2"]) -> Float[Array, "*shape"]:
    """The IoU, less the share of the hull that neither covers. On a line that is the signed overlap over the hull."""
    lengths = (a[..., 1] - a[..., 0]) + (b[..., 1] - b[..., 0])
    distance = jnp.abs(a - b).sum(axis=-1)
    return (lengths - distance) / (lengths + distance + 1e-9)


def matched(
    cost: Float[Array, "queries moments"], is_moment: Bool[Array, " moments"]
) -> Bool[Array, "queries moments"]:
    """Marks the pairs of the cheapest one-to-one matching of queries to true moments."""
    if min(cost.shape) > MOST_PAIRS:
        raise CaemError(
            f"DETR matches at most {MOST_PAIRS} moments of a query. Set train.moments or model.queries to that or less."
        )
    # A run that diverges must be able to say so, and not match a NaN.
    cost = jnp.where(is_moment[None], jnp.nan_to_num(jax.lax.stop_gradient(cost)).clip(-1e3, 1e3), jnp.inf)
    count = jnp.minimum(is_moment.sum(), len(cost))
    if cost.shape[1] == 1:
        return (jnp.arange(len(cost)) == cost.argmin())[:, None] & is_moment[None]
    return _cheapest(cost, count) if cost.shape[1] <= cost.shape[0] else _cheapest(cost.T, count).T


def _cheapest(cost: Float[Array, "rows columns"], count: Int[Array, ""]) -> Bool[Array, "rows columns"]:
    """The cheapest `count` pairs, by dynamic programming over the subsets of the columns, with one trip for each row.

    The Hungarian algorithm's loops have no fixed length, so a GPU would wait for the host at each of their trips.
    """
    bits = np.append(1 << np.arange(cost.shape[1]), 0)  # The last choice leaves a row unmatched.
    subsets = np.arange(1 << cost.shape[1])[:, None]
    can_end_with = (subsets & bits) == bits

    def add_row(least: Array, row: Array) -> tuple[Array, Array]:
        totals = jnp.where(can_end_with, least[subsets ^ bits] + jnp.append(row, 0)[None], jnp.inf)
        return totals.min(axis=1), totals.argmin(axis=1)

    def undo_row(subset: Array, choices: Array) -> tuple[Array, Array]:
        return subset ^ jnp.asarray(bits)[choices[subset]], choices[subset]

    least, choices = jax.lax.scan(add_row, jnp.where(subsets[:, 0] == 0, 0.0, jnp.inf).astype(cost.dtype), cost)
    best = jnp.where(np.bitwise_count(subsets[:, 0]) == count, least, jnp.inf).argmin()
    _, chosen = jax.lax.scan(undo_row, best, choices, reverse=True)
    return chosen[:, None] == jnp.arange(cost.shape[1])[None]


def saliency_loss(
    scores: Float[Array, "batch tokens"],
    inside: Float[Array, "batch tokens"],
    levels: Float[Array, "batch tokens"] | None,
) -> Float[Array, " batch"]:
    """Two hinges, each a mean over pairs: a clip inside above one outside, and a higher level inside above a lower."""
    shortfall = nn.relu(SALIENCY_MARGIN + scores[:, None] - scores[:, :, None]).reshape(scores.shape[0], -1)

    def hinge(is_above: Bool[Array, "batch tokens tokens"]) -> Float[Array, " batch"]:
        return masked_mean(shortfall, is_above.reshape(shortfall.shape))

    is_inside = inside > inside.max(axis=1, keepdims=True) / 2
    loss = hinge(is_inside[:, :, None] & ~is_inside[:, None])
    if levels is None:
        return loss
    is_higher = levels[:, :, None] > levels[:, None] + LEAST_DIFFERENCE
    return loss + hinge(is_higher & is_inside[:, :, None] & is_inside[:, None])


class InputProjection(nn.Module):
    config: Detr

    @nn.compact
    def __call__(self, x: Float[Array, "batch places inputs"]) -> Float[Array, "batch places hidden"]:
        config = self.config
        x = layer_norm(Dense(config.hidden, name="hidden")(Dropout(config.input_dropout)(x)), "hidden_norm")
        return layer_norm(Dense(config.hidden, name="output")(Dropout(config.dropout)(nn.relu(x))), "output_norm")


class DetrEncoder(nn.Module):
    config: Detr

    @nn.compact
    def __call__(self, video: Video, text: Text) -> DetrEncoding:
        config = self.config
        clips = InputProjection(config, name="video_input")(video.tokens)
        words = InputProjection(config, name="word_input")(text.vectors)
        if config.query_gate:
            clips *= query_gate(words, text.length)
        clips += layers.sinusoids(np.arange(config.clips), config.hidden).astype(clips.dtype)
        clips += Dense(config.hidden, name="curves")(self._curves(video, text).astype(clips.dtype))
        x = jnp.concatenate([clips, words], axis=1)
        mask = layers.length_mask(config.clips + text.length, x.shape[1])
        stack = layers.stacked(layers.TransformerLayer, config.layers)
        x, _ = stack(config.heads, config.feed_forward, config.dropout, name="layers")(x, mask)
        return DetrEncoding(layer_norm(x, "final_norm"), mask)

    @nn.nowrap
    def _curves(self, video: Video, text: Text) -> Float[Array, "batch tokens curves"]:
        """Each clip's place from -1 to 1, and its similarity to the sentence if they share a space."""
        curves = [jnp.broadcast_to(jnp.linspace(-1, 1, self.config.clips), video.tokens.shape[:2])]
        if self.config.aligned:
            sentence = layers.unit_length(text.vectors[:, :1].astype(jnp.float32))
            curves.append(evidence.standardised(jnp.sum(video.tokens * sentence, axis=2)))
        return jnp.stack(curves, axis=2)


class DecoderLayer(nn.Module):
    config: Detr

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch queries hidden"], encoding: DetrEncoding
    ) -> Float[Array, "batch queries hidden"]:
        config = self.config
        query = Dense(config.hidden, name="query")(layer_norm(x, "query_norm"))
        key_value = jnp.split(Dense(2 * config.hidden, name="key_value")(encoding.memory), 2, axis=-1)
        attended = layers.Attention(config.heads, config.dropout, name="attention")(
            [[query, *key_value]], encoding.mask
        )
        x += Dropout(config.dropout)(Dense(config.hidden, name="attention_output")(attended))
        among_queries = layers.TransformerLayer(config.heads, config.feed_forward, config.dropout, name="queries")
        return among_queries(x, jnp.ones(x.shape[:2], bool))[0]


class DetrHead(nn.Module):
    """The decoder and the three heads."""

    config: Detr

    @nn.compact
    def __call__(self, encoding: DetrEncoding, moment: Float[Array, "batch 2"]) -> DetrOutputs:
        config = self.config
        clips, words = jnp.split(encoding.memory, [config.clips], axis=1)
        queries = self.param("queries", nn.initializers.normal(1.0), (config.queries, config.hidden))
        x = jnp.broadcast_to(queries.astype(clips.dtype), (clips.shape[0], *queries.shape))
        by_layer = []
        for layer in range(config.layers):
            x = DecoderLayer(config, name=f"decoder_{layer}")(x, encoding)
            by_layer.append(x)
        states = layer_norm(jnp.stack(by_layer, axis=1), "final_norm")
        hidden = nn.relu(Dense(config.hidden, name="span_input")(states))
        shape = layers.Mlp(config.hidden, 2, 0.0, name="span")(hidden)
        centre, width = jnp.split(nn.sigmoid(shape.astype(jnp.float32)), 2, axis=-1)
        inside = covered_shares(moment, config.clips)[..., None]
        return DetrOutputs(
            spans=jnp.concatenate([centre - width / 2, centre + width / 2], axis=-1),
            logits=Dense(1, name="foreground")(states)[..., 0],
            saliency=nn.Dense(1, use_bias=False, dtype=clips.dtype, name="saliency")(clips)[..., 0],
            event=jnp.sum(inside * clips, axis=1) / jnp.maximum(inside.sum(axis=1), 1e-6),
            query=jnp.mean(words, axis=1, where=encoding.mask[:, config.clips :, None]),
        )

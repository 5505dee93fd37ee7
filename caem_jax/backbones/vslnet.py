"""VSLNet (Zhang et al., ACL 2020): start and end distributions over highlighted clips, with no map."""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Bool, Float, Int, Integer

from caem_jax.backbones import event_map, losses
from caem_jax.backbones.backbone import AttentionLabels, Backbone, require_odd_kernel, require_whole_heads
from caem_jax.backbones.layers import DepthwiseConvolution
from caem_jax.batch import ALPHABET_SIZE, Labels, Sampling, Text, Video
from caem_jax.keys import key, same_as
from caem_jax.paper import layers
from caem_jax.paper.heads import Proposals
from caem_jax.paper.layers import MASKED, Dense, Dropout, layer_norm
from caem_jax.paper.losses import masked_mean

HIGHLIGHT_MARGIN = 0.1


class VslNetEncoding(NamedTuple):
    clips: Float[Array, "batch tokens hidden"]
    query: Float[Array, "batch hidden"]
    length: Int[Array, " batch"]


class VslNetOutputs(NamedTuple):
    start_logits: Float[Array, "batch tokens"]
    end_logits: Float[Array, "batch tokens"]
    highlight_logits: Float[Array, "batch tokens"]
    event: Float[Array, "batch hidden"]  # the mean of the moment's query-aware clips
    query: Float[Array, "batch hidden"]
    length: Int[Array, " batch"]


def clip_range(
    moment: Float[Array, "batch 2"], length: Int[Array, " batch"]
) -> tuple[Int[Array, " batch"], Int[Array, " batch"]]:
    """The first and last clip: the clip edges nearest to the moment's ends, at least one clip apart."""
    edges = jnp.round(moment * length[:, None]).astype(jnp.int32)
    first = jnp.minimum(edges[:, 0], length - 1)
    return first, jnp.clip(edges[:, 1] - 1, first, length - 1)


def _between(first: Int[Array, " batch"], last: Int[Array, " batch"], count: int) -> Bool[Array, "batch tokens"]:
    return layers.length_mask(last + 1, count) & ~layers.length_mask(first, count)


@dataclasses.dataclass(frozen=True, kw_only=True)
class VslNet(Backbone):
    """VSLNet as a backbone."""

    heads: int = same_as("model.heads")
    kernel: int = same_as("model.kernel")
    character_embedding: int = key("model.character_embedding", 50, "The width of VSLNet's characters.", least=1)
    max_words: int = same_as("data.max_words")
    span_weight: float = key("loss.span", 1.0, "The weight of VSLNet's loss on starts and ends.", least=0)
    highlight_weight: float = key("loss.highlight", 5.0, "The weight of VSLNet's highlight loss.", least=0)

    def check(self) -> None:
        require_whole_heads(self.hidden, self.heads)
        require_odd_kernel(self.kernel)

    @property
    def sampling(self) -> Sampling:
        return Sampling("padded", self.clips)

    @property
    def cells(self) -> Int[np.ndarray, "cells 2"]:
        return event_map.clip_pairs(self.clips)

    def attention_labels(self, clips: list[str], words: list[str]) -> AttentionLabels:
        return {"encoders/features/0": (words, words), "*/features/*": (clips, clips)}

    def encoder(self, name: str) -> nn.Module:
        return VslNetEncoder(self, name=name)

    def head(self, name: str) -> nn.Module:
        return VslNetHead(self, name=name)

    def losses(self, outputs: VslNetOutputs, labels: Labels) -> dict[str, Float[Array, "*batch"]]:
        def highlighted(moment: Float[Array, "batch 2"]) -> Float[Array, "batch tokens"]:
            first, last = clip_range(moment, outputs.length)
            margin = jnp.round(HIGHLIGHT_MARGIN * (last - first + 1)).astype(jnp.int32)
            return _between(first - margin, last + margin, self.clips).astype(jnp.float32)

        def span_loss(moment: Float[Array, "batch 2"]) -> Float[Array, " batch"]:
            first, last = clip_range(moment, outputs.length)
            pick = optax.softmax_cross_entropy_with_integer_labels
            return pick(outputs.start_logits, first) + pick(outputs.end_logits, last)

        inside = losses.mean_over_moments(highlighted, labels) > 0
        errors = optax.sigmoid_binary_cross_entropy(outputs.highlight_logits, inside) * (1 + inside)
        return {
            "span": losses.mean_over_moments(span_loss, labels),
            "highlight": masked_mean(errors, layers.length_mask(outputs.length, self.clips)),
        }

    def propose(self, outputs: VslNetOutputs) -> Proposals:
        first, last = self.cells.T
        scores = jax.nn.softmax(outputs.start_logits)[:, first] * jax.nn.softmax(outputs.end_logits)[:, last]
        length = outputs.length[:, None, None]
        spans = (self.cells + np.array([0, 1]))[None] / length
        # Pairs that reach into the padding become empty, and NMS drops them.
        return Proposals(jnp.where(last[None, :, None] < length, spans, 0), scores)


class ConvolutionBlock(nn.Module):
    config: VslNet

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch places hidden"], mask: Bool[Array, "batch places"]
    ) -> tuple[Float[Array, "batch places hidden"], None]:
        local = DepthwiseConvolution(self.config.kernel, name="filter")(layer_norm(x, "norm") * mask[..., None])
        return x + Dropout(self.config.dropout)(nn.relu(Dense(self.config.hidden, name="mix")(local))), None


class FeatureEncoder(nn.Module):
    config: VslNet

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch places hidden"], mask: Bool[Array, "batch places"]
    ) -> Float[Array, "batch places hidden"]:
        config = self.config
        shape = (max(config.clips, config.max_words), config.hidden)
        x += self.param("positions", nn.initializers.normal(0.02), shape)[None, : x.shape[1]].astype(x.dtype)
        x, _ = layers.stacked(ConvolutionBlock, config.layers)(config, name="convolutions")(x, mask)
        qkv = Dense(3 * config.hidden, name="qkv")(Dropout(config.dropout)(layer_norm(x, "attention_norm")))
        mixed = layers.Attention(config.heads, config.dropout, name="attention")([jnp.split(qkv, 3, axis=-1)], mask)
        x += Dropout(config.dropout)(mixed)
        output = Dense(config.hidden, name="output")(Dropout(config.dropout)(layer_norm(x, "output_norm")))
        return x + Dropout(config.dropout)(output)


class CharacterEncoder(nn.Module):
    embedding: int

    @nn.compact
    def __call__(self, characters: Integer[Any, "batch words places"], dtype: Any) -> Float[Array, "batch words 100"]:
        x = nn.Embed(ALPHABET_SIZE, self.embedding, dtype=dtype, name="embedding")(characters)
        present = (characters > 0)[..., None]
        count = characters.shape[-1]
        padded = jnp.pad(x * present, ((0, 0), (0, 0), (0, 3), (0, 0)))
        pooled = []
        for width in (1, 2, 3, 4):
            windows = jnp.concatenate([padded[:, :, tap : tap + count] for tap in range(width)], axis=-1)
            pooled.append(jnp.max(nn.relu(Dense(10 * width, name=f"width_{width}")(windows)) * present, axis=2))
        return jnp.concatenate(pooled, axis=-1)


def _masked_softmax(logits: Array, mask: Array, axis: int) -> Array:
    return jax.nn.softmax(jnp.where(mask, logits.astype(jnp.float32), MASKED), axis=axis).astype(logits.dtype)


class VslNetEncoder(nn.Module):
    config: VslNet

    @nn.compact
    def __call__(self, video: Video, text: Text) -> VslNetEncoding:
        config = self.config
        clip_mask = layers.length_mask(video.length, config.clips)
        word_mask = layers.length_mask(text.length, text.vectors.shape[1])
        spelling = CharacterEncoder(config.character_embedding, name="characters")(text.characters, text.vectors.dtype)
        words = Dropout(config.dropout)(jnp.concatenate([text.vectors, spelling], axis=-1))
        encode = FeatureEncoder(config, name="features")
        q = encode(Dense(config.hidden, name="word_input")(words), word_mask)
        v = encode(Dense(config.hidden, name="video_input")(Dropout(config.dropout)(video.tokens)), clip_mask)

        joint = self.param("joint", nn.initializers.normal(config.hidden**-0.5), (config.hidden,)).astype(v.dtype)
        similarity = Dense(1, name="clip_weight")(v) + Dense(1, name="word_weight")(q).swapaxes(1, 2)
        similarity += jnp.einsum("bth,blh->btl", v * joint[None, None], q)
        over_words = _masked_softmax(similarity, word_mask[:, None], axis=2)
        over_clips = _masked_softmax(similarity, clip_mask[..., None], axis=1)
        a = over_words @ q
        b = over_words @ (over_clips.swapaxes(1, 2) @ v)
        fused = Dense(config.hidden, name="fuse")(jnp.concatenate([v, a, v * a, v * b], axis=-1))

        sentence = jnp.sum(q * _masked_softmax(Dense(1, name="pool")(q), word_mask[..., None], axis=1), axis=1)
        joined = jnp.concatenate([fused, jnp.broadcast_to(sentence[:, None], fused.shape)], axis=-1)
        return VslNetEncoding(Dense(config.hidden, name="join")(joined), sentence, video.length)


class VslNetHead(nn.Module):
    config: VslNet

    @nn.compact
    def __call__(self, encoding: VslNetEncoding, moment: Float[Array, "batch 2"]) -> VslNetOutputs:
        config = self.config
        mask = layers.length_mask(encoding.length, config.clips)
        highlight = Dense(1, name="highlight")(encoding.clips)
        x = state = encoding.clips * nn.sigmoid(highlight)
        encode = FeatureEncoder(config, name="features")
        logits = []
        for name in ("start", "end"):
            state = encode(state, mask)
            both = jnp.concatenate([layer_norm(state, f"{name}_norm"), x], axis=-1)
            logits.append(jnp.where(mask, layers.Mlp(config.hidden, 1, 0.0, name=name)(both)[..., 0], MASKED))
        inside = _between(*clip_range(moment, encoding.length), config.clips)[..., None]
        event = jnp.sum(encoding.clips * inside, axis=1) / inside.sum(axis=1)
        return VslNetOutputs(logits[0], logits[1], highlight[..., 0], event, encoding.query, encoding.length)

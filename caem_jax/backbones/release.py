"""The network of the authors' PyTorch release: a two-stream post-norm transformer and its heads."""

import dataclasses
import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from caem_jax.backbones.backbone import AttentionLabels
from caem_jax.backbones.event_map import MapBackbone
from caem_jax.batch import Sampling, Text, Video
from caem_jax.errors import CaemError
from caem_jax.keys import key, same_as
from caem_jax.paper import layers
from caem_jax.paper.event_map import fill_map
from caem_jax.paper.heads import MapOutputs, cosine, target_event
from caem_jax.paper.layers import Dense, Dropout, project

_INIT = nn.initializers.normal(0.02)
_dense = functools.partial(Dense, kernel_init=_INIT)
_norm = functools.partial(layers.layer_norm, epsilon=1e-12)

Stream = tuple[Float[Array, "batch places hidden"], Bool[Array, "batch places"]]
OtherStream = tuple[Float[Array, "batch others hidden"], Bool[Array, "batch others"]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Release(MapBackbone):
    """The backbone of the authors' released code."""

    unimodal_layers: int = key("model.unimodal_layers", 1, "The release's layers before the streams meet.", least=1)
    position_period: int = key("model.position_period", 194, "The length of the release's position table.", least=1)
    is_centred: bool = same_as("data.center", False)

    def check(self) -> None:
        super().check()
        if self.is_centred:
            raise CaemError("The authors' network reads features that are not centred. Set data.center=false.")

    @property
    def sampling(self) -> Sampling:
        return Sampling("release", self.clips + 1)

    def attention_labels(self, clips: list[str], words: list[str]) -> AttentionLabels:
        return {
            "encoders/video_layers/*": (clips, clips),
            "encoders/word_layers/*": (words, words),
            "encoders/layers/visual/0": (words, words + words),
            "encoders/layers/visual/1": (clips, clips + words),
            "encoders/layers/text": (words, words + clips),
        }

    def encoder(self, name: str) -> nn.Module:
        return ReleaseEncoder(self, name=name)

    def head(self, name: str) -> nn.Module:
        return ReleaseHead(self, name=name)


def position_table(count: int, period: int, width: int) -> Float[np.ndarray, "1 count width"]:
    return layers.sinusoids(2 * np.pi * np.arange(count) / period, width)


def _gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The exact GELU, through erf as in PyTorch. JAX's goes through erfc, which takes several times as long."""
    return 0.5 * x * (1 + jax.lax.erf(x * 2**-0.5))


class ReleaseEncoding(NamedTuple):
    tokens: Float[Array, "batch tokens hidden"]
    first_word: Float[Array, "batch hidden"]
    masked_words: Float[Array, "batch masked hidden"]


class StreamBlock(nn.Module):
    """One stream's half of a layer. It attends to itself and, when given, to the other stream."""

    config: Release

    @nn.compact
    def __call__(self, own: Stream, other: OtherStream | None = None) -> Float[Array, "batch places hidden"]:
        config = self.config
        (x, mask) = own

        def project(source: Array, *names: str) -> list[Array]:
            return [_dense(config.hidden, name=name)(source) for name in names]

        streams = [project(x, "query", "key", "value")]
        if other is not None:
            streams.append(project(x, "query_other") + project(other[0], "key_other", "value_other"))
            mask = jnp.concatenate([mask, other[1]], axis=1)
        mixed = layers.Attention(config.heads, config.dropout, name="attention")(streams, mask)
        x += Dropout(config.dropout)(_dense(config.hidden, name="attention_output")(mixed))
        x = _norm(x, "attention_norm")
        wide = _gelu(_dense(config.feed_forward, name="expand")(x))
        return _norm(x + Dropout(config.dropout)(_dense(config.hidden, name="contract")(wide)), "output_norm")


class OneStreamLayer(nn.Module):
    config: Release

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch places hidden"], mask: Bool[Array, "batch places"]
    ) -> tuple[Float[Array, "batch places hidden"], None]:
        return StreamBlock(self.config, name="block")((x, mask)), None


class TwoStreamLayer(nn.Module):
    config: Release

    def setup(self) -> None:
        self.text = StreamBlock(self.config)
        self.visual = StreamBlock(self.config)

    def words_alone(
        self, words: Float[Array, "batch words hidden"], mask: Bool[Array, "batch words"]
    ) -> tuple[Array, None]:
        return self.visual((words, mask), (words, mask)), None

    def together(
        self, state: tuple[Array, Array], mask: Bool[Array, "batch words"]
    ) -> tuple[tuple[Array, Array], None]:
        tokens = (state[0], jnp.ones(state[0].shape[:2], bool))
        words = (state[1], mask)
        return (self.visual(tokens, words), self.text(words, tokens)), None


class ReleaseEncoder(nn.Module):
    config: Release

    @nn.compact
    def __call__(self, video: Video, text: Text) -> ReleaseEncoding:
        config = self.config
        tokens = video.tokens
        if tokens.shape[-1] != config.hidden:
            tokens = _dense(config.hidden, name="video_input")(tokens)
        words = _dense(config.hidden, name="word_input")(text.vectors)
        words = layers.hide_words(words, text.masked, self.param("mask", _INIT, (config.hidden,)))
        count = tokens.shape[1]
        mask = layers.length_mask(text.length, words.shape[1])
        positions = position_table(count + words.shape[1], config.position_period, config.hidden).astype(words.dtype)
        tokens = Dropout(config.dropout)(_norm(tokens + positions[:, :count], "video_norm"))
        words = Dropout(config.dropout)(_norm(words + positions[:, count:], "word_norm"))

        alone = layers.stacked(OneStreamLayer, config.unimodal_layers)
        tokens, _ = alone(config, name="video_layers")(tokens, jnp.ones(tokens.shape[:2], bool))
        words, _ = alone(config, name="word_layers")(words, mask)
        both = layers.stacked(TwoStreamLayer, config.layers, methods=["words_alone", "together"])(config, name="layers")
        words, _ = both.words_alone(words, mask)
        (tokens, words), _ = both.together((tokens, words), mask)
        return ReleaseEncoding(tokens, words[:, 0], layers.take_places(words, text.masked))


class CellMlp(nn.Module):
    """An MLP on each cell's [start, middle, end], with its first layer applied to the tokens."""

    config: Release
    features: int

    @nn.compact
    def __call__(
        self,
        start: Float[Array, "batch tokens hidden"],
        middle: Float[Array, "batch tokens hidden"],
        end: Float[Array, "batch tokens hidden"],
        cells: Int[np.ndarray, "cells 2"],
    ) -> Float[Array, "cells batch outputs"]:
        config = self.config
        shape = (3 * config.hidden, config.head_hidden)
        kernel = self.param("hidden_kernel", nn.initializers.xavier_uniform(), shape).astype(start.dtype)
        bias = self.param("hidden_bias", nn.initializers.zeros, shape[1:]).astype(start.dtype)
        on_start, on_middle, on_end = jnp.split(kernel, 3)
        parts = jnp.stack(
            [project(start, on_start) + bias[None, None], project(end, on_end), project(middle, on_middle)]
        )
        return through_cells(config, cells, parts.swapaxes(1, 2), Dense(self.features, name="output"))


class ReleaseHead(nn.Module):
    config: Release

    @nn.compact
    def __call__(self, encoding: ReleaseEncoding, moment: Float[Array, "batch 2"]) -> MapOutputs:
        config = self.config
        tokens = encoding.tokens
        first_word = encoding.first_word

        def mlp(features: int, name: str, x: Array) -> Array:
            return layers.Mlp(config.head_hidden, features, config.dropout, name=name)(x)

        parts = nn.relu(Dense(3 * config.hidden, name="parts")(Dropout(config.dropout)(tokens)))
        start, end, centre = jnp.split(Dropout(config.dropout)(parts), 3, axis=-1)
        cell = CellMlp(config, 3, name="classifier")(start, centre, end, config.cells).swapaxes(0, 1)
        concepts = CellMlp(config, config.embedding, name="event_concept")(start, tokens, end, config.cells)
        agreement = cosine(concepts, mlp(config.embedding, "query_concept", first_word))
        events = CellMlp(config, config.embedding, name="event_projection")(start, tokens, end, config.cells)
        query = mlp(config.embedding, "query_projection", first_word)
        boundaries = [mlp(1, "start", start), mlp(1, "end", end), mlp(1, "centre", centre)]
        masked_words = Dropout(config.dropout)(encoding.masked_words)
        return MapOutputs(
            logits=0.8 * cell[..., 2].astype(jnp.float32) + 0.2 * agreement,
            offsets=cell[..., :2],
            boundaries=jnp.stack(boundaries, axis=1)[..., 0],
            similarity=cosine(events, query),
            event=target_event(events, config.cells / config.clips, moment),
            query=query,
            word_logits=mlp(config.word_classes, "word_classifier", masked_words),
        )


_CACHED_VALUES = 1 << 20  # 4 MB


def through_cells(
    config: MapBackbone, cells: Int[np.ndarray, "cells 2"], parts: Float[Array, "3 tokens batch hidden"], output: Dense
) -> Float[Array, "cells batch outputs"]:
    """Fills the map, and applies ReLU, dropout and `output`. For use inside a compact method.

    A CPU takes a few examples at a time, which stay in its cache, and computes them again for the gradient.
    """
    batch, width = parts.shape[2:]
    dropout = Dropout(config.dropout)
    at_once = max(_CACHED_VALUES // (len(cells) * width), 1)
    if layers.platform() != "cpu" or batch < 4 * at_once or batch % at_once or output.is_initializing():
        return output(dropout(nn.relu(fill_map(parts, cells))))

    weights = jax.tree.map(lambda x: x.astype(parts.dtype), output.variables["params"])
    kernel = weights["kernel"]
    keep = None
    if config.dropout and dropout.has_rng("dropout"):
        kernel = kernel / (1 - config.dropout)
        keep = dropout(jnp.ones((len(cells), batch, width))) > 0

    @jax.checkpoint
    def of_few(
        few: tuple[Float[Array, "3 tokens few hidden"], Bool[Array, "cells few hidden"] | None],
    ) -> Float[Array, "cells few outputs"]:
        hidden = nn.relu(fill_map(few[0], cells))
        return project(hidden if few[1] is None else jnp.where(few[1], hidden, 0), kernel)

    groups = jax.tree.map(lambda x: jnp.moveaxis(x.reshape(*x.shape[:-2], -1, at_once, width), -3, 0), (parts, keep))
    return jax.lax.map(of_few, groups).swapaxes(0, 1).reshape(len(cells), batch, -1) + weights["bias"][None, None]

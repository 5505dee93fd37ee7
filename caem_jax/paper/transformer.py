"""Section 3.3, equation 1: E_V, E_Q = VLTrans(F_V, [h_cls; Mask(F_Q)])."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from caem_jax.errors import CaemError
from caem_jax.paper import layers
from caem_jax.paper.event_map import project_parts
from caem_jax.paper.layers import Dense, Dropout, layer_norm

Tokens = Float[Array, "batch _ hidden"]


def mask_slots(words: Any) -> Any:
    """The most words that a query of this length has masked. The word head runs on these slots only."""
    return (3 * words + 9) // 10 + 1


def masked_places(draws: Float[Any, "batch words"], counts: Int[Any, " batch"], chance: Any) -> Int[Any, "batch _"]:
    """Mask(·), in NumPy or JAX, masks each word with `chance`: at least one, and never all. -1 pads."""
    xp = draws.__array_namespace__()
    draws = xp.where(xp.arange(draws.shape[1])[None] < counts[:, None], draws, xp.inf)
    count = xp.clip((draws < chance).sum(axis=1), chance > 0, xp.minimum(counts - 1, mask_slots(counts)))
    lowest = xp.argsort(draws, axis=1)[:, : mask_slots(draws.shape[1])]
    return xp.where(xp.arange(lowest.shape[1])[None] < count[:, None], lowest, -1).astype(xp.int32)


class Encoding(NamedTuple):
    tokens: Float[Array, "batch tokens hidden"]  # E_V
    parts: Float[Array, "batch tokens 3 hidden"]  # of equation 2, whose matrices each branch has for itself
    sentence: Float[Array, "batch hidden"]  # e_cls
    masked_words: Float[Array, "batch masked hidden"]


class Transformer(nn.Module):
    """The vision-language transformer of one branch."""

    hidden: int
    layers: int
    heads: int
    feed_forward: int
    dropout: float

    @nn.compact
    def __call__(
        self, clips: Array, words: Array, word_counts: Int[Any, " batch"], masked: Int[Any, "batch masked"]
    ) -> Encoding:
        count = clips.shape[1]
        # Made first: Flax names modules in order, and a dropout's random bits follow its name.
        dropout = Dropout(self.dropout)
        clips = layer_norm(
            self._project(Dropout(self.dropout)(clips), "video_input", "features or clips"), "video_norm"
        )
        words = self._project(words, "word_input", "words")
        words = layers.hide_words(words, masked, self.param("mask", nn.initializers.normal(1.0), (self.hidden,)))
        cls = self.param("cls", nn.initializers.normal(1.0), (self.hidden,)).astype(words.dtype)
        words = jnp.concatenate([jnp.broadcast_to(cls, (words.shape[0], 1, self.hidden)), words], axis=1)
        words = layer_norm(words, "word_norm")
        x = dropout(jnp.concatenate([self.video_tokens(clips, words, word_counts), _with_positions(words)], axis=1))
        stack = layers.stacked(layers.TransformerLayer, self.layers)
        is_token = layers.length_mask(count + 1 + word_counts, x.shape[1])
        x, _ = stack(self.heads, self.feed_forward, self.dropout, name="layers")(x, is_token)
        x = layer_norm(x, "final_norm")
        tokens = x[:, :count]
        return Encoding(tokens, project_parts(tokens), x[:, count], layers.take_places(x[:, count + 1 :], masked))

    def video_tokens(self, clips: Tokens, words: Tokens, word_counts: Int[Any, " batch"]) -> Tokens:
        """What the layers get of the video. The `words` begin with h_cls."""
        return _with_positions(clips)

    def _project(self, x: Float[Any, "batch places _"], name: str, argument: str) -> Tokens:
        if self.has_variable("params", name) and (width := len(self.variables["params"][name]["kernel"])) != x.shape[2]:
            raise CaemError(f"The {argument} are {x.shape[2]} wide, but the model's variables were made for {width}.")
        return Dense(self.hidden, name=name)(x)


def _with_positions(x: Tokens) -> Tokens:
    return x + layers.sinusoids(np.arange(x.shape[1]), x.shape[2]).astype(x.dtype)

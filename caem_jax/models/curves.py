"""Our backbone for few labels: the query picks directions in the features' space, and spans are read off their curves.

Every learned term starts at zero, so the untrained network gives the zero-shot answer.
"""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float, Int

from caem_jax.batch import Labels, Sampling, Text, TimedVideo
from caem_jax.keys import key, same_as
from caem_jax.models import event_map, evidence
from caem_jax.models.backbone import Backbone, Proposals, require_odd_kernel
from caem_jax.models.layers import Dense, Dropout, length_mask
from caem_jax.models.losses import unit_length
from caem_jax.spans import span_iou

CURVES = 3  # inside, start and end
CHANNELS = 16
SHARPNESS = 15
QUERY_DROPOUT = 0.5
# Adam moves every weight at one pace, so these factors act as learning rates of their own.
DIRECTION_PACE = 15
GAIN_PACE = 5
HABIT_PACE = 20
HABIT_KNOTS = 9
_zeros = nn.initializers.zeros


class Outputs(NamedTuple):
    logits: Float[Array, "batch cells"]
    event: Float[Array, "batch embedding"]
    query: Float[Array, "batch hidden"]


class Encoding(NamedTuple):
    logits: Float[Array, "batch cells"]
    states: Float[Array, "batch tokens embedding"]
    query: Float[Array, "batch hidden"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Curves(Backbone):
    aligned: bool = key(
        "model.aligned", False, "Whether sentences and features share a space, whose similarity the curves build on."
    )
    learns_directions: bool = key(
        "model.directions", True, "Whether the curves backbone learns directions in the features' space."
    )
    uses_change: bool = key("model.change", True, "Whether the curves backbone sees how fast the features change.")
    learns_habit: bool = key(
        "model.habit", True, "Whether the curves backbone learns, in a term of its own, where moments usually lie."
    )
    habit_share: float = key(
        "model.habit_share",
        0.5,
        "How much of that term counts in an answer: 1 trusts the positions of training, and 0 ignores them.",
        least=0,
        most=1,
        at_inference=True,
    )
    moment_seconds: float = same_as("model.moment_seconds")
    moment_spread: float = same_as("model.moment_spread")
    kernel: int = same_as("model.kernel")
    score_weight: float = same_as("loss.score")

    def check(self) -> None:
        require_odd_kernel(self.kernel)

    @property
    def sampling(self) -> Sampling:
        return Sampling("clips", self.clips, timed=True)

    @property
    def cells(self) -> Int[np.ndarray, "cells 2"]:
        return event_map.clip_pairs(self.clips)

    @property
    def spans(self) -> Float[np.ndarray, "cells 2"]:
        return ((self.cells + np.array([0, 1])) / self.clips).astype(np.float32)

    def encoder(self, name: str) -> nn.Module:
        return Encoder(self, name=name)

    def head(self, name: str) -> nn.Module:
        return Head(name=name)

    def losses(self, outputs: Outputs, labels: Labels) -> dict[str, Float[Array, "*batch"]]:
        iou = span_iou(jnp.asarray(self.spans)[None], labels.moment[:, None])
        return {"score": optax.softmax_cross_entropy(outputs.logits, jax.nn.softmax(SHARPNESS * jnp.log(iou + 1e-3)))}

    def propose(self, outputs: Outputs) -> Proposals:
        """Every span votes, with its probability, for the spans that would count as a hit if it were the truth."""
        agree = evidence.agreement(span_iou(self.spans[:, None], self.spans[None]))
        scores = jnp.matmul(jax.nn.softmax(outputs.logits), agree, precision="highest")
        return Proposals(jnp.broadcast_to(self.spans, (*scores.shape, 2)), scores)

    def span_shares(self) -> Float[np.ndarray, "tokens 3 cells"]:
        """What each step of each curve adds to each span's logit."""
        step = np.arange(self.clips)[:, None]
        (first, last) = self.cells.T
        inside = ((first <= step) & (step <= last)) / np.sqrt((last - first + 1) * self.clips / evidence.USUAL_STEPS)
        return np.stack([inside, step == first, step == last], axis=1).astype(np.float32)


class Encoder(nn.Module):
    size: Curves

    @nn.compact
    def __call__(self, video: TimedVideo, text: Text) -> Encoding:
        size = self.size
        dtype = video.tokens.dtype
        sentence = self._sentence(text)
        tokens = video.tokens.astype(jnp.float32)
        tokens -= tokens.mean(axis=1, keepdims=True)
        blank = jnp.zeros(tokens.shape[:2])
        similarity = evidence.standardised(jnp.sum(tokens * sentence[:, None], axis=2)) if size.aligned else blank
        change = evidence.change_curve(tokens) if size.uses_change else blank
        energy = jnp.sum(tokens**2, axis=2) + 1e-9

        words = Dropout(QUERY_DROPOUT)(sentence * sentence.shape[1] ** 0.5).astype(dtype)
        query = jnp.tanh(Dense(size.hidden, _uniform, name="query")(words))
        learned = jnp.zeros((*blank.shape, CURVES))
        if size.learns_directions:
            products = jnp.einsum("btd,bkd->btk", tokens.astype(dtype), self._directions(query, tokens.shape[2]))
            learned = products * jax.lax.rsqrt(energy.mean(axis=1))[:, None, None]

        given = jnp.stack([similarity, change, evidence.standardised(jnp.sqrt(energy))], axis=2)
        states = self._states(jnp.concatenate([given, learned], axis=2).astype(dtype), query)
        curves = learned + Dense(CURVES, _zeros, name="curves")(states)

        shared = GAIN_PACE * self.param("gains", _zeros, (1, 4))
        of_similarity, of_change, longer, surer = (shared + 0.3 * Dense(4, _zeros, name="gain")(query)).T[..., None]
        known = (1 + of_similarity) * similarity + (evidence.CHANGE_SHARE + of_change) * change
        curves += (known / evidence.TEMPERATURE)[..., None] * jnp.eye(CURVES)[None, :1]
        if size.learns_habit:
            curves += self._habit(query) * (1 if self.has_rng("dropout") else size.habit_share)
        prior = evidence.LengthPrior(moment_seconds=size.moment_seconds, moment_spread=size.moment_spread)
        deviations = prior.deviations(video.seconds[:, None].astype(jnp.float32) * np.diff(size.spans).T)
        logits = jnp.tensordot(curves, size.span_shares(), axes=2, precision="highest")
        return Encoding(logits - 0.5 * (deviations - longer / size.moment_spread) ** 2 * jnp.exp(surer), states, query)

    @nn.nowrap
    def _sentence(self, text: Text) -> Float[Array, "batch embedding"]:
        """The sentence's own vector, or the mean of its words, at unit length."""
        vectors = text.vectors.astype(jnp.float32)
        if self.size.aligned:
            return unit_length(vectors[:, 0])
        return unit_length(jnp.where(length_mask(text.length, vectors.shape[1])[..., None], vectors, 0).sum(axis=1))

    @nn.nowrap
    def _directions(self, query: Float[Array, "batch hidden"], width: int) -> Float[Array, "batch 3 width"]:
        """The last input is constant, and learns what any described moment looks like."""
        inputs = jnp.concatenate([query * (3 / query.shape[1]) ** 0.5, jnp.full_like(query[:, :1], 2)], axis=1)
        kernel = self.param("directions", _zeros, (inputs.shape[1], CURVES * width)).astype(query.dtype)
        directions = (inputs @ kernel).reshape(-1, CURVES, width) * (DIRECTION_PACE * (512 / width) ** 0.5)
        return Dropout(self.size.dropout)(directions)

    @nn.nowrap
    def _habit(self, query: Float[Array, "batch hidden"]) -> Float[Array, "batch tokens 3"]:
        """Where such moments usually start and end. It sees no video, and takes that bias off the other terms."""
        place = np.linspace(0, 1, self.size.clips)[:, None]
        knots = np.linspace(0, 1, HABIT_KNOTS)[None]
        shapes = np.hstack([np.maximum(1 - (HABIT_KNOTS - 1) * abs(place - knots), 0), place == 0, place == 1])
        count = 2 * shapes.shape[1]
        amounts = self.param("habit", _zeros, (1, count)) + 0.1 * Dense(count, _zeros, name="own_habit")(query)
        ends = jnp.einsum("bek,tk->bte", HABIT_PACE * amounts.reshape(-1, 2, count // 2), shapes.astype(np.float32))
        return jnp.pad(ends, ((0, 0), (0, 0), (1, 0)))

    @nn.nowrap
    def _states(
        self, curves: Float[Array, "batch tokens curves"], query: Float[Array, "batch hidden"]
    ) -> Float[Array, "batch tokens embedding"]:
        """Small convolutions along the curves, whose channels the query scales and shifts."""
        scale, shift = jnp.split(Dense(2 * CHANNELS, _uniform, name="film")(query)[:, None], 2, axis=2)
        states = Dense(CHANNELS, _uniform, name="input")(curves) * (1 + scale) + shift
        reach = self.size.kernel // 2
        for layer in range(self.size.layers):
            padded = jnp.pad(nn.gelu(states), ((0, 0), (reach, reach), (0, 0)))
            taps = jnp.concatenate([padded[:, tap : tap + curves.shape[1]] for tap in range(self.size.kernel)], axis=2)
            states += Dense(CHANNELS, _uniform, name=f"convolution_{layer}")(taps)
        return nn.gelu(states)


_uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class Head(nn.Module):
    """It has no weights: the branches share only the rule that they start from."""

    def __call__(self, encoding: Encoding, moment: Float[Array, "batch 2"]) -> Outputs:
        edges = jnp.linspace(0, 1, encoding.states.shape[1] + 1)[None]
        inside = jnp.diff(jnp.clip(edges, moment[:, :1], moment[:, 1:]), axis=1)
        return Outputs(encoding.logits, jnp.sum(inside[..., None] * encoding.states, axis=1), encoding.query)

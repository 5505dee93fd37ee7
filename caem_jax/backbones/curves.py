"""Our backbone for few labels: the query picks directions in the features' space, and spans are read off their curves.

Every learned term starts at zero, so the untrained network follows the similarity and the change between steps.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Bool, Float, Int

from caem_jax.backbones import event_map, evidence
from caem_jax.backbones.backbone import Backbone, require_odd_kernel
from caem_jax.backbones.losses import mean_over_moments
from caem_jax.backbones.presence import FITTED, Presence, PresenceLogits, fit, presence_loss
from caem_jax.batch import Footage, Labels, Sampling, Text, TimedVideo
from caem_jax.keys import key, same_as
from caem_jax.paper.heads import Proposals
from caem_jax.paper.layers import Dense, Dropout, length_mask, unit_length
from caem_jax.spans import span_iou

CURVES = 3  # inside, start and end
CHANNELS = 16
SHARPNESS = 15
QUERY_DROPOUT = 0.5
# Adam moves every weight about equally fast, so these factors act as learning rates of their own.
DIRECTION_RATE = 15
GAIN_RATE = 5
PRIOR_RATE = 20
PRIOR_KNOTS = 9
REPEAT_SHARE = 0.7
RIVAL_IOU = 0.2
GAP_COST = 6
SIMILARITY_SLOPE = 40  # of presence, for a model that has not learnt it
_zeros = nn.initializers.zeros


class CurvesOutputs(NamedTuple):
    logits: Float[Array, "batch cells"]
    event: Float[Array, "batch embedding"]
    query: Float[Array, "batch hidden"]
    evidence: PresenceLogits | None


class CurvesEncoding(NamedTuple):
    logits: Float[Array, "batch cells"]
    states: Float[Array, "batch tokens embedding"]
    query: Float[Array, "batch hidden"]
    tokens: Float[Array, "batch tokens width"]
    sentence: Float[Array, "batch words_width"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Curves(Backbone):
    """Our backbone for few labels, which scores spans on curves over time."""

    aligned: bool = key(
        "model.aligned", False, "Whether sentences and features share a space, whose similarity the model reads."
    )
    learns_directions: bool = key(
        "model.directions", True, "Whether the curves backbone learns directions in the features' space."
    )
    uses_change: bool = key("model.change", True, "Whether the curves backbone sees how fast the features change.")
    change_share: float = key(
        "model.change_share", 0.5, "What that change counts before training, where the similarity counts 1.", least=0
    )
    temperature: float = key("model.temperature", 0.78, "What both are divided by before training.", above=0)
    uses_context: bool = key(
        "model.context",
        False,
        "Whether the curves backbone also sees scenes' edges, and likeness to the best steps.",
    )
    dilation: int = key(
        "model.dilation", 1, "How many times further each of its convolutions reaches than the one before.", least=1
    )
    hit_iou: float = key(
        "model.hit_iou",
        evidence.HIT_IOU,
        "The IoU at which its spans vote for each other. 0.55 suits R@1 at IoU 0.5, and 0.7 suits mAP.",
        above=0,
        below=1,
        at_inference=True,
    )
    learns_prior: bool = key(
        "model.habit", True, "Whether the curves backbone learns a position prior: where moments usually lie."
    )
    prior_share: float = key(
        "model.habit_share",
        0.5,
        "How much of that prior counts in an answer: 1 trusts the positions of training, and 0 ignores them.",
        least=0,
        most=1,
        at_inference=True,
    )
    moment_seconds: float = same_as("model.moment_seconds")
    moment_spread: float = same_as("model.moment_spread")
    kernel: int = same_as("model.kernel")
    score_weight: float = same_as("loss.score")
    presence_weight: float = key(
        "loss.presence",
        0.0,
        "The weight of the curves backbone's term for whether the moment is there. With 0 it has no such part.",
        least=0,
        formerly=0.0,
    )
    footage: Footage = Footage()  # noqa: RUF009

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
        return CurvesEncoder(self, name=name)

    def head(self, name: str) -> nn.Module:
        return CurvesHead(self, name=name)

    def losses(self, outputs: CurvesOutputs, labels: Labels) -> dict[str, Float[Array, "*batch"]]:
        def shares(moment: Float[Array, "batch 2"]) -> Float[Array, "batch cells"]:
            iou = span_iou(jnp.asarray(self.spans)[None], moment[:, None])
            return jax.nn.softmax(SHARPNESS * jnp.log(iou + 1e-3))

        terms = {"score": optax.softmax_cross_entropy(outputs.logits, mean_over_moments(shares, labels))}
        if outputs.evidence and self.presence_weight:
            terms["presence"] = presence_loss(outputs.evidence.whole, labels.present)
        return terms

    def propose(self, outputs: CurvesOutputs) -> Proposals:
        """Every span votes, with its probability, for the spans that would count as a hit if it were the truth."""
        iou = span_iou(self.spans[:, None], self.spans[None])
        chances = jax.nn.softmax(outputs.logits)
        scores = jnp.matmul(chances, evidence.agreement(iou, self.hit_iou), precision="highest")
        if outputs.evidence and self.presence_weight:
            repeats = jax.lax.stop_gradient(self._repeats(chances, iou, outputs.evidence))
            scores = jnp.maximum(scores, REPEAT_SHARE * repeats * scores.max(axis=1, keepdims=True))
        return Proposals(jnp.broadcast_to(self.spans, (*scores.shape, 2)), scores)

    def _repeats(
        self, chances: Float[Array, "batch cells"], iou: Float[np.ndarray, "cells cells"], found: PresenceLogits
    ) -> Float[Array, "batch cells"]:
        """The softmax expects one moment. This is near 1 for a span that leads in its own place and matches as well."""
        matmul = functools.partial(jnp.matmul, precision="highest")
        inside = self.inside.astype(np.float32)
        steps = jnp.minimum(nn.log_sigmoid(found.steps) - nn.log_sigmoid(found.whole)[:, None], 0)
        likeness = matmul(jnp.exp(steps), inside / inside.sum(axis=0, keepdims=True))
        # A step that is under half as likely is a gap, and a span that joins two repeats over one is no rival.
        chances *= jnp.exp(GAP_COST * matmul(jnp.minimum(steps + math.log(2), 0), inside))
        rivals = (iou > RIVAL_IOU).astype(np.float32)
        return (
            likeness
            * matmul(chances, rivals * evidence.agreement(iou, self.hit_iou))
            / (matmul(chances, rivals) + 1e-30)
        )

    def presence(self, outputs: CurvesOutputs) -> Float[Array, " batch"]:
        return nn.sigmoid(outputs.evidence.whole) if outputs.evidence else super().presence(outputs)

    @property
    def fitted_weights(self) -> tuple[str, ...]:
        return tuple(f"head/presence/{name}" for name in FITTED) if self.presence_weight else ()

    def fit_weights(
        self, text: Text, moments: Float[np.ndarray, "labels width"], others: Float[np.ndarray, "rows width"]
    ) -> dict[str, np.ndarray]:
        arrays = fit(np.asarray(self.sentence(text)), moments, others, self.aligned)
        return dict(zip(self.fitted_weights, arrays, strict=True))

    @property
    def inside(self) -> Bool[np.ndarray, "tokens cells"]:
        step = np.arange(self.clips)[:, None]
        return (self.cells[:, 0] <= step) & (step <= self.cells[:, 1])

    def sentence(self, text: Text) -> Float[Array, "batch embedding"]:
        """The sentence's own vector, or the mean of its words, at unit length."""
        vectors = jnp.asarray(text.vectors, jnp.float32)
        if self.aligned:
            return unit_length(vectors[:, 0])
        return unit_length(
            jnp.where(length_mask(jnp.asarray(text.length), vectors.shape[1])[..., None], vectors, 0).sum(axis=1)
        )

    def span_shares(self) -> Float[np.ndarray, "tokens 3 cells"]:
        """What each step of each curve adds to each span's logit."""
        step = np.arange(self.clips)[:, None]
        (first, last) = self.cells.T
        inside = self.inside / np.sqrt((last - first + 1) * self.clips / evidence.USUAL_STEPS)
        return np.stack([inside, step == first, step == last], axis=1).astype(np.float32)


class CurvesEncoder(nn.Module):
    config: Curves

    @nn.compact
    def __call__(self, video: TimedVideo, text: Text) -> CurvesEncoding:
        config = self.config
        dtype = video.tokens.dtype
        sentence = config.sentence(text)
        raw = video.tokens.astype(jnp.float32)
        tokens = raw - raw.mean(axis=1, keepdims=True)
        blank = jnp.zeros(tokens.shape[:2])
        similarity = evidence.standardised(jnp.sum(tokens * sentence[:, None], axis=2)) if config.aligned else blank
        change = evidence.change_curve(tokens) if config.uses_change else blank
        energy = jnp.sum(tokens**2, axis=2) + 1e-9

        words = Dropout(QUERY_DROPOUT)(sentence * sentence.shape[1] ** 0.5).astype(dtype)
        query = jnp.tanh(Dense(config.hidden, _uniform, name="query")(words))
        learned = jnp.zeros((*blank.shape, CURVES))
        if config.learns_directions:
            projections = jnp.einsum("btd,bkd->btk", tokens.astype(dtype), self._directions(query, tokens.shape[2]))
            learned = projections * jax.lax.rsqrt(energy.mean(axis=1))[:, None, None]

        given = [similarity, change, evidence.standardised(jnp.sqrt(energy))]
        if config.uses_context:
            given += [evidence.likeness_curve(tokens, similarity), *evidence.edge_curves(tokens)]
        states = self._states(jnp.concatenate([jnp.stack(given, axis=2), learned], axis=2).astype(dtype), query)
        curves = learned + Dense(CURVES, _zeros, name="curves")(states)

        shared = GAIN_RATE * self.param("gains", _zeros, (1, 4))
        of_similarity, of_change, longer, surer = (shared + 0.3 * Dense(4, _zeros, name="gain")(query)).T[..., None]
        known = (1 + of_similarity) * similarity + (config.change_share + of_change) * change
        curves += (known / config.temperature)[..., None] * jnp.eye(CURVES)[None, :1]
        if config.learns_prior:
            curves += self._position_prior(query) * (1 if self.has_rng("dropout") else config.prior_share)
        usual = config.moment_seconds or config.footage.moment_seconds
        spread = config.moment_spread or config.footage.moment_spread
        deviations = jnp.log(video.seconds[:, None].astype(jnp.float32) * np.diff(config.spans).T / usual) / spread
        logits = jnp.tensordot(curves, config.span_shares(), axes=2, precision="highest")
        logits -= 0.5 * (deviations - longer / spread) ** 2 * jnp.exp(surer)
        return CurvesEncoding(logits, states, query, raw, sentence)

    @nn.nowrap
    def _directions(self, query: Float[Array, "batch hidden"], width: int) -> Float[Array, "batch 3 width"]:
        """The last input is constant, and learns what any described moment looks like."""
        inputs = jnp.concatenate([query * (3 / query.shape[1]) ** 0.5, jnp.full_like(query[:, :1], 2)], axis=1)
        kernel = self.param("directions", _zeros, (inputs.shape[1], CURVES * width)).astype(query.dtype)
        directions = (inputs @ kernel).reshape(-1, CURVES, width) * (DIRECTION_RATE * (512 / width) ** 0.5)
        return Dropout(self.config.dropout)(directions)

    @nn.nowrap
    def _position_prior(self, query: Float[Array, "batch hidden"]) -> Float[Array, "batch tokens 3"]:
        """Where such moments usually start and end. It sees no video, and takes that bias off the other terms."""
        place = np.linspace(0, 1, self.config.clips)[:, None]
        knots = np.linspace(0, 1, PRIOR_KNOTS)[None]
        shapes = np.hstack([np.maximum(1 - (PRIOR_KNOTS - 1) * abs(place - knots), 0), place == 0, place == 1])
        count = 2 * shapes.shape[1]
        amounts = self.param("habit", _zeros, (1, count)) + 0.1 * Dense(count, _zeros, name="own_habit")(query)
        ends = jnp.einsum("bek,tk->bte", PRIOR_RATE * amounts.reshape(-1, 2, count // 2), shapes.astype(np.float32))
        return jnp.pad(ends, ((0, 0), (0, 0), (1, 0)))

    @nn.nowrap
    def _states(
        self, curves: Float[Array, "batch tokens curves"], query: Float[Array, "batch hidden"]
    ) -> Float[Array, "batch tokens embedding"]:
        """Small convolutions along the curves, whose channels the query scales and shifts."""
        scale, shift = jnp.split(Dense(2 * CHANNELS, _uniform, name="film")(query)[:, None], 2, axis=2)
        states = Dense(CHANNELS, _uniform, name="input")(curves) * (1 + scale) + shift
        for layer in range(self.config.layers):
            gap = self.config.dilation**layer
            reach = self.config.kernel // 2 * gap
            padded = jnp.pad(nn.gelu(states), ((0, 0), (reach, reach), (0, 0)))
            firsts = range(0, 2 * reach + 1, gap)
            taps = jnp.concatenate([padded[:, first : first + curves.shape[1]] for first in firsts], axis=2)
            states += Dense(CHANNELS, _uniform, name=f"convolution_{layer}")(taps)
        return nn.gelu(states)


_uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class CurvesHead(nn.Module):
    """The branches share only what tells whether the moment is there."""

    config: Curves

    @nn.compact
    def __call__(self, encoding: CurvesEncoding, moment: Float[Array, "batch 2"]) -> CurvesOutputs:
        edges = jnp.linspace(0, 1, encoding.states.shape[1] + 1)[None]
        inside = jnp.diff(jnp.clip(edges, moment[:, :1], moment[:, 1:]), axis=1)
        found = None
        if self.config.presence_weight:
            found = Presence(name="presence")(encoding.tokens, encoding.sentence)
        elif self.config.aligned:
            found = PresenceLogits.of(SIMILARITY_SLOPE * jnp.sum(encoding.tokens * encoding.sentence[:, None], axis=2))
        return CurvesOutputs(
            encoding.logits, jnp.sum(inside[..., None] * encoding.states, axis=1), encoding.query, found
        )

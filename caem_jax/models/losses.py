"""The terms of the objective, and the seam for further ones.

Moments and spans are in steps between video tokens, unless a function says otherwise.
"""

import abc
import dataclasses
import re
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Bool, Float, Int

from caem_jax.batch import Labels
from caem_jax.keys import key, option
from caem_jax.models.backbone import Proposals
from caem_jax.spans import span_iou

NEGATIVE_IOU = 0.1
CHOICE_SHARPNESS = 6


def unit_length(x: Float[Array, "*shape embedding"]) -> Float[Array, "*shape embedding"]:
    return x * inverse_norm(x)[..., None]


def inverse_norm(x: Float[Array, "*shape embedding"]) -> Float[Array, "*shape"]:
    """1 / length, with a finite value and gradient at zero."""
    return jax.lax.rsqrt(jnp.maximum(jnp.sum(x * x, axis=-1), 1e-12))


def cosine(
    events: Float[Array, "cells batch embedding"], query: Float[Array, "batch embedding"]
) -> Float[Array, "batch cells"]:
    events = events.astype(jnp.float32)
    query = query.astype(jnp.float32)
    return (jnp.sum(events * unit_length(query)[None], axis=-1) * inverse_norm(events)).T


def masked_mean(values: Float[Array, "*batch items"], mask: Bool[Array, "*#batch items"]) -> Float[Array, "*batch"]:
    return jnp.sum(jnp.where(mask, values, 0), axis=-1) / jnp.maximum(jnp.sum(mask, axis=-1), 1)


def mean_over_moments(
    loss: Callable[[Float[Array, "batch 2"]], Float[Array, "..."]], labels: Labels
) -> Float[Array, "..."]:
    """For a term that knows one moment: its mean over each example's, weighted by length. They are fractions here."""
    values = jax.vmap(loss, in_axes=1, out_axes=-1)(labels.moments)
    lengths = labels.moments[..., 1] - labels.moments[..., 0]
    lengths = jnp.where(lengths.any(axis=1, keepdims=True), lengths, 1)
    shares = lengths / lengths.sum(axis=1, keepdims=True)
    return jnp.sum(values * jnp.expand_dims(shares, range(1, values.ndim - 1)), axis=-1)


def best_iou(
    spans: Float[Array, "#batch cells 2"], moments: Float[Array, "batch moments 2"]
) -> Float[Array, "batch cells"]:
    """Each span's IoU with the moment that it overlaps most."""
    return span_iou(spans[:, None], moments[:, :, None]).max(axis=1)


def focal(logits: Float[Array, "*shape"], targets: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return optax.sigmoid_binary_cross_entropy(logits, targets) * (jax.nn.sigmoid(logits) - targets) ** 2


def boundary_targets(moments: Float[Array, "batch 2"], tokens: int) -> Float[Array, "batch 3 tokens"]:
    """Bumps over the tokens at a moment's start, end and centre, with flat tops and cut tails."""
    start = moments[:, 0]
    end = moments[:, 1]
    positions = jnp.arange(tokens)[None]

    def bump(at: Array, spread: float, top: float, tail: float, enough: float) -> Array:
        distance = jnp.abs(positions - at[:, None])
        sigma = jnp.maximum(spread * (end - start), 1e-6)[:, None]
        height = jnp.exp(-0.5 * (distance / sigma) ** 2)
        height = jnp.where(height >= top, 1.0, jnp.where(height < tail, 0.0, height))
        # A moment shorter than a token would otherwise have no target.
        missed = height.max(axis=1, keepdims=True) <= enough
        return jnp.where(missed & (positions == distance.argmin(axis=1, keepdims=True)), 1.0, height)

    ends = [bump(at, 0.25, 0.6, 0.1353, 0.4) for at in (start, end)]
    return jnp.stack([*ends, bump((start + end) / 2, 0.21233, 0.78, 0.0625, 0.0)], axis=1)


def boundary_loss(
    logits: Float[Array, "batch 3 tokens"], targets: Float[Array, "batch 3 tokens"]
) -> Float[Array, " batch"]:
    """The released code's term, which the paper does not print: focal loss against `boundary_targets`."""
    return focal(logits, targets).sum(axis=-1).mean(axis=-1)


def offset_loss(
    moved: Float[Array, "batch cells 2"], moments: Float[Array, "batch #cells 2"], near: Bool[Array, "batch cells"]
) -> Float[Array, " batch"]:
    """L_rlm, equation 7: the mean of |moved end - true end|, here only over the cells `near` their own moment."""
    return masked_mean(jnp.abs(moved - moments).mean(axis=-1), near)


def score_loss(
    logits: Float[Array, "batch cells"], moved: Float[Array, "batch cells 2"], moments: Float[Array, "batch moments 2"]
) -> Float[Array, " batch"]:
    """L_ms, equations 5 and 6, in focal form: each moved span's target is its IoU, where below 0.5 counts as 0."""
    iou = best_iou(jax.lax.stop_gradient(moved), moments)
    return masked_mean(focal(logits, jnp.where(iou < 0.5, 0, iou)), moved[..., 1] > moved[..., 0])


def choice_loss(logits: Float[Array, "batch cells"], iou: Float[Array, "batch cells"]) -> Float[Array, " batch"]:
    """Cross-entropy of one softmax over the candidates, against shares that rise steeply with IoU."""
    return optax.softmax_cross_entropy(logits, jax.nn.softmax(CHOICE_SHARPNESS * jnp.log(iou + 1e-9)))


def overlap_loss(logits: Float[Array, "batch cells"], targets: Float[Array, "batch cells"]) -> Float[Array, " batch"]:
    """L_ms as equation 5 prints it, and 2D-TAN's loss: the mean of -y log s - (1 - y) log(1 - s)."""
    return optax.sigmoid_binary_cross_entropy(logits, targets).mean(axis=-1)


def printed_offset_loss(
    moved: Float[Array, "batch cells 2"], moments: Float[Array, "batch #cells 2"]
) -> Float[Array, " batch"]:
    """L_rlm as equation 7 prints it: |start - true start| + |end - true end| for every candidate, in fractions."""
    return jnp.abs(moved - moments).sum(axis=-1).mean(axis=-1)


def word_loss(logits: Float[Array, "batch masked classes"], classes: Int[Array, "batch masked"]) -> Float[Array, ""]:
    """L_mlm, equation 4: -log p(word | the others), summed over masked words (class >= 0), per query that has one."""
    masked = classes >= 0
    errors = optax.softmax_cross_entropy(logits, jax.nn.one_hot(classes, logits.shape[-1]))
    return jnp.sum(jnp.where(masked, errors, 0)) / jnp.maximum(masked.any(axis=1).sum(), 1)


def info_nce(
    positive: Float[Array, " batch"],
    negatives: Float[Array, "batch items"],
    counts: Bool[Array, "batch items"],
    temperature: float,
) -> Float[Array, " batch"]:
    """-log(exp(positive / τ) / Σ exp(cosine / τ)), where the sum has the positive and the negatives that count."""
    logits = jnp.concatenate([positive[:, None], jnp.where(counts, negatives, -1e4)], axis=1) / temperature
    return jax.nn.logsumexp(logits, axis=1) - logits[:, 0]


def best_cell(iou: Float[Array, "batch cells"]) -> Bool[Array, "batch cells"]:
    """Marks each row's target cell. A mask, since a gather's gradient is a slow scatter."""
    return jnp.arange(iou.shape[1])[None] == iou.argmax(axis=1, keepdims=True)


def contrast_loss(
    query: Float[Array, "batch embedding"],
    event: Float[Array, "batch embedding"],
    own: Float[Array, "batch cells"],
    iou: Float[Array, "batch moments cells"],
    video_id: Int[Array, " batch"],
    temperature: float,
) -> Float[Array, " batch"]:
    """L_cl, equation 3: the query against its target `event`, its video's far cells and other videos' targets.

    `own` holds the query's cosine with each cell of its video. The target is the first moment's, and a far cell is far
    from all.
    """
    across = unit_length(query) @ unit_length(event).T
    target = best_cell(iou[:, 0])
    is_far = (iou < NEGATIVE_IOU).all(axis=1) & ~target
    counts = jnp.concatenate([is_far, video_id[:, None] != video_id[None]], axis=1)
    positive = jnp.sum(jnp.where(target, own, 0), axis=1)
    return info_nce(positive, jnp.concatenate([own, across], axis=1), counts, temperature)


def consistency_loss(
    factual: Float[Array, "batch embedding"],
    counterfactual: Float[Array, "batch embedding"],
    event_id: Int[Array, " batch"],
    temperature: float,
) -> Float[Array, " batch"]:
    """L_CCL, equation 9: a counterfactual event against its factual self and the batch's other events."""
    factual = unit_length(factual)
    counterfactual = unit_length(counterfactual)
    positive = jnp.sum(factual * counterfactual, axis=-1)
    return info_nce(positive, counterfactual @ factual.T, event_id[:, None] != event_id[None], temperature)


REPORTED = ("loss", "gradient_norm", "learning_rate")  # by every step, beside the terms


class Forward(NamedTuple):
    """What a loss sees of one training step, which has a view of each example for each branch.

    Attributes:
        outputs: The head's outputs for each view. They hold `event` and `query`, each [views, batch, embedding].
        proposals: The spans [views, batch, cells, 2], as fractions of the video, and their scores.
        labels: The true `moment` [views, batch, 2] in the video that each branch saw, and the other `Labels`.
    """

    outputs: Any
    proposals: Proposals
    labels: Labels


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loss(abc.ABC):
    """A further term of the objective. Name a subclass, or several, in `loss.extra`.

    A subclass is a frozen dataclass, whose fields are its options. It defines `__call__(forward)`, which takes a
    `Forward` and returns [views, batch] values, one for each branch and example, or one value for the batch. The
    log shows the term under the class's name in snake case.

    Attributes:
        weight: The term's weight, which is the key `options.CLASS.weight`. 0 removes the term.
        least_branches: With fewer branches than this class variable says, the term is left out.
    """

    weight: float = option(1.0, "The term's weight.", least=0)

    least_branches: ClassVar[int] = 1

    @property
    def name(self) -> str:
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    @abc.abstractmethod
    def __call__(self, forward: Forward) -> Float[Array, "..."]:
        """The unweighted term."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Consistency(Loss):
    weight: float = key("loss.consistency", 0.01, "The weight of L_CCL, which ties the branches' events.", least=0)
    temperature: float = key("loss.temperature", 0.1, "τ, the temperature of the contrastive losses.", above=0)

    least_branches = 2

    def __call__(self, forward: Forward) -> Float[Array, ""]:
        events = forward.outputs.event
        terms = consistency_loss(events[0], events[1], forward.labels.event_id, self.temperature)
        return masked_mean(terms, forward.labels.present[1])

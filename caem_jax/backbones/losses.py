"""What our recipes add to the paper's losses, and the seam for further ones."""

import abc
import dataclasses
import re
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float, Int

from caem_jax.batch import Labels
from caem_jax.keys import key, option
from caem_jax.paper.heads import Proposals
from caem_jax.paper.losses import TEMPERATURE, WEIGHTS, Targets, consistency_loss, masked_mean, targets_of
from caem_jax.spans import span_iou

CHOICE_SHARPNESS = 6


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


def targets_of_all(
    labels: Labels, moved: Float[Array, "batch cells 2"], cells: Int[np.ndarray, "cells 2"], tokens: int
) -> Targets:
    """The paper's targets, over all of a query's moments. The target cell is the first moment's."""
    each = jax.vmap(lambda moment: targets_of(moment, moved, cells, tokens), 1, 1)(labels.moments)
    is_moment = labels.is_moment[..., None]
    # A cell moves to the moment that it overlaps most, or else to the nearest.
    gap = jnp.abs(cells[None, None] - each.moments).sum(axis=-1)
    fit = jnp.where(is_moment, jnp.where(each.iou > 0, each.iou, -gap), -jnp.inf)
    return Targets(
        iou=each.iou.max(axis=1),
        moved_iou=each.moved_iou.max(axis=1),
        moments=jnp.take_along_axis(each.moments[:, :, 0], fit.argmax(axis=1)[..., None], axis=1),
        is_target=each.is_target[:, 0],
        is_near=(each.is_near & is_moment).any(axis=1),
        boundaries=jnp.where(is_moment[..., None], each.boundaries, 0).max(axis=1),
    )


def choice_loss(logits: Float[Array, "batch cells"], iou: Float[Array, "batch cells"]) -> Float[Array, " batch"]:
    """Cross-entropy of one softmax over the candidates, against shares that rise steeply with IoU."""
    return optax.softmax_cross_entropy(logits, jax.nn.softmax(CHOICE_SHARPNESS * jnp.log(iou + 1e-9)))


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
    """The paper's L_CCL, for any backbone."""

    weight: float = key(
        "loss.consistency", WEIGHTS["consistency"], "The weight of L_CCL, which ties the branches' events.", least=0
    )
    temperature: float = key("loss.temperature", TEMPERATURE, "τ, the temperature of the contrastive losses.", above=0)

    least_branches = 2

    def __call__(self, forward: Forward) -> Float[Array, ""]:
        events = forward.outputs.event
        terms = consistency_loss(events[0], events[1], forward.labels.event_id, self.temperature)
        return masked_mean(terms, forward.labels.present[1])

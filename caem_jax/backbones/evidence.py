"""The curves that the curves backbone starts from, and how spans vote. Stored models depend on them as they are."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from caem_jax.keys import key

USUAL_STEPS = 32
HIT_IOU = 0.55
EDGE_REACHES = (1, 4)  # tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class LengthPrior:
    """A log-normal belief about how long a moment lasts."""

    moment_seconds: float = key(
        "model.moment_seconds",
        0.0,
        "How long a typical moment lasts, as a hint. With 0, the curves backbone starts from the labels' median.",
        least=0,
        formerly=8.0,
    )
    moment_spread: float = key(
        "model.moment_spread",
        0.0,
        "The standard deviation of the logarithm of a moment's length, as a hint. With 0, it is that of the labels.",
        least=0,
        formerly=0.4,
    )


def standardised(curve: Float[Any, "*batch tokens"]) -> Float[Any, "*batch tokens"]:
    """With mean 0 and variance 1 over the video. A curve that is flat but for rounding stays flat."""
    centred = curve - curve.mean(axis=-1, keepdims=True)
    return centred / ((centred**2).mean(axis=-1, keepdims=True) + 1e-9) ** 0.5


def change_curve(tokens: Float[Any, "*batch tokens width"]) -> Float[Any, "*batch tokens"]:
    """How far each token lies from its neighbours, standardised. People describe the parts where something happens."""
    xp = tokens.__array_namespace__()
    steps = xp.sqrt(((tokens[..., 1:, :] - tokens[..., :-1, :]) ** 2).sum(axis=-1) + 1e-12)
    steps = xp.concatenate([steps[..., :1], steps, steps[..., -1:]], axis=-1)
    return standardised(steps[..., 1:] + steps[..., :-1])


def likeness_curve(
    tokens: Float[Array, "batch tokens width"], similarity: Float[Array, "batch tokens"]
) -> Float[Array, "batch tokens"]:
    """How like each centred token is to those that match best, standardised. They say more than the sentence does."""
    best = jnp.einsum("bt,btd->bd", jax.nn.softmax(2 * smoothed(similarity)), tokens)
    return standardised(jnp.sum(tokens * best[:, None], axis=2))


def edge_curves(tokens: Float[Array, "batch tokens width"]) -> list[Float[Array, "batch tokens"]]:
    """For each reach, how unlike the centred footage is on the two sides of each token's start, and of its end."""
    count = tokens.shape[1]
    gram = jnp.einsum("bsd,btd->bst", tokens, tokens)
    offset = np.arange(count)[None] - np.arange(count + 1)[:, None]  # of each token from each edge

    def between(first: Bool[np.ndarray, "edges tokens"], second: Bool[np.ndarray, "edges tokens"]) -> Array:
        return jnp.sum(jnp.tensordot(gram, first.T.astype(np.float32), axes=1) * second.T[None], axis=1)

    curves = []
    for reach in EDGE_REACHES:
        before = (offset < 0) & (offset >= -reach)
        after = (offset >= 0) & (offset < reach)
        energy = jnp.maximum(between(before, before) * between(after, after), 0)
        edges = standardised(-between(before, after) * jax.lax.rsqrt(energy + 1e-12))
        curves += [edges[:, :-1], edges[:, 1:]]
    return curves


def smoothed(curve: Float[Array, "batch tokens"]) -> Float[Array, "batch tokens"]:
    padded = jnp.pad(curve, ((0, 0), (1, 1)), "edge")
    return (padded[:, :-2] + 2 * curve + padded[:, 2:]) / 4


def agreement(iou: Float[np.ndarray, "*shape"], hit_iou: float = HIT_IOU) -> Float[np.ndarray, "*shape"]:
    """What an answer is worth if the truth overlaps it by `iou`: a soft step at `hit_iou`."""
    return np.where(iou > 0, 1 / (1 + np.exp((hit_iou - iou) / 0.07)), 0).astype(np.float32)

"""Whether footage holds a sentence's moment at all, from evidence that is on one scale for all footage."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from caem_jax.backbones import evidence
from caem_jax.paper.event_map import best_cell
from caem_jax.paper.losses import masked_mean

FITTED = ("fitted_map", "fitted_row")  # the weights that `fit` gives
RIDGE = 0.01  # of the total variance
TRUSTED_LABELS = 300  # With so many, the fitted map counts half as much as the encoder's own similarity.
SLOPE = 1.5
LEVEL = 1.2
GAIN_RATE = 5


class PresenceLogits(NamedTuple):
    """Logits that the sentence happens."""

    steps: Float[Array, "batch tokens"]
    whole: Float[Array, " batch"]

    @classmethod
    def of(cls, curve: Float[Array, "batch tokens"]) -> "PresenceLogits":
        smoothed = evidence.smoothed(curve)
        # The gradient of `max` compares values, and is NaN where the compiler computes them twice and rounds otherwise.
        return cls(curve, jnp.sum(jnp.where(best_cell(smoothed), smoothed, 0), axis=1))


class Presence(nn.Module):
    """A fitted map gives each step's match. Counterfactuals without the moment teach how much of it is enough."""

    @nn.compact
    def __call__(
        self, tokens: Float[Array, "batch tokens width"], sentence: Float[Array, "batch embedding"]
    ) -> PresenceLogits:
        zeros = nn.initializers.zeros
        kernel = self.param("fitted_map", zeros, (sentence.shape[1], tokens.shape[2]))
        usual = self.param("fitted_row", zeros, (1, 1, tokens.shape[2]))
        steeper, higher, of_surroundings = GAIN_RATE * self.param("gains", zeros, (3,))
        direction = jnp.matmul(sentence, kernel, precision="highest")
        match = jnp.sum((tokens - usual) * direction[:, None], axis=2)
        match -= 0.5 * of_surroundings * match.mean(axis=1, keepdims=True)
        return PresenceLogits.of(SLOPE * jnp.exp(steeper) * (match - LEVEL - higher))


def presence_loss(logits: Float[Array, " batch"], present: Bool[Array, " batch"]) -> Float[Array, ""]:
    """Both branches see moments and only one sees none, so a moment counts half."""
    return masked_mean(nn.softplus(-logits), present) / 2 + masked_mean(nn.softplus(logits), ~present)


def fit(
    sentences: Float[np.ndarray, "labels embedding"],
    moments: Float[np.ndarray, "labels width"],
    others: Float[np.ndarray, "rows width"],
    aligned: bool,
) -> tuple[Float[np.ndarray, "embedding width"], Float[np.ndarray, "1 1 width"]]:
    """Ridge regression from the sentences to their moments' whitened mean rows. `others` are rows from anywhere.

    The match of a sentence with such a row has a variance of 1.
    """
    usual = others.mean(axis=0, dtype=np.float64)
    centred = others - usual

    def precision(rows: Float[np.ndarray, "rows width"]) -> Float[np.ndarray, "width width"]:
        moment = rows.T.astype(np.float64) @ rows / len(rows)
        return np.linalg.inv(moment + (RIDGE * np.trace(moment) + 1e-9) * np.eye(len(moment)))

    def scaled(kernel: Float[np.ndarray, "embedding width"]) -> Float[np.ndarray, "embedding width"]:
        directions = sentences @ kernel
        variance = np.sum(directions.T @ directions * (centred.T @ centred)) / len(sentences) / len(centred)
        return kernel / np.sqrt(variance + 1e-12)

    kernel = scaled(precision(sentences) @ (sentences.T @ (moments - usual) / len(moments)) @ precision(centred))
    if aligned:
        trust = len(moments) / (len(moments) + TRUSTED_LABELS)
        kernel = scaled(scaled(np.eye(len(kernel))) + trust * kernel)
    return kernel.astype(np.float32), usual[None, None].astype(np.float32)

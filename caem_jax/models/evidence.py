"""The curves that the curves backbone starts from, and how spans vote. Stored models depend on them as they are."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from caem_jax.keys import key

USUAL_STEPS = 32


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


def agreement(iou: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """What an answer is worth if the truth overlaps it by `iou`: a soft step a little above 0.5."""
    return np.where(iou > 0, 1 / (1 + np.exp((0.55 - iou) / 0.07)), 0).astype(np.float32)

"""Temporal counterfactual augmentation of a whole batch, as a re-mapping of time. Times are fractions of a video.

Cuts fall anywhere, not only between rows, so a label moves by exactly what its footage moved.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

LONG_EVENT = 0.5
PIECES = 4
NEGLIGIBLE = 1e-12

Moment = tuple[float, float]
Moments = Float[np.ndarray, "b 2"]


class Piece(NamedTuple):
    """The footage from `start` to `end`, filling `share` of the edited video."""

    start: float
    end: float
    share: float
    borrowed: bool = False  # from another video


WHOLE_VIDEO = (Piece(0.0, 1.0, 1.0),)


class Edits(NamedTuple):
    """Edited videos, each as the same number of pieces. A piece that is not needed has no share."""

    pieces: Float[np.ndarray, "b p 3"]  # start, end and share, as in `Piece`
    borrowed: Bool[np.ndarray, "b p"]
    moment: Moments
    stretch: Float[np.ndarray, " b"]  # the edited video's length over the original's


def repeated(pieces: Sequence[Piece], moment: Moments, stretch: float = 1.0) -> Edits:
    """The same pieces for every example."""
    table = np.tile(np.array(pieces, np.float64), (len(moment), 1, 1))
    return Edits(table[..., :3], table[..., 3] > 0, moment, np.full(len(moment), stretch))


def unedited(moment: Moments) -> Edits:
    return repeated([*WHOLE_VIDEO, *[Piece(0.0, 0.0, 0.0)] * (PIECES - 1)], moment)


def where(condition: Bool[np.ndarray, " b"], first: Edits, second: Edits) -> Edits:
    """For each example, the first edit where the condition holds and else the second."""
    return Edits(
        *(np.where(condition.reshape(-1, *[1] * (a.ndim - 1)), a, b) for a, b in zip(first, second, strict=True))
    )


def shifted(moment: Moments, by: Float[np.ndarray, " b"]) -> Edits:
    """Moves each event; the footage that it passes takes its place. Nothing is lost or repeated."""
    start, end = moment.T
    a, b, c = np.where(by >= 0, (start, end, end + by), (start + by, start, end))
    low, high = np.stack([np.zeros_like(a), b, a, c], axis=1), np.stack([a, c, b, np.ones_like(a)], axis=1)
    pieces = np.stack([low, high, high - low], axis=2)
    return Edits(pieces, np.zeros(low.shape, bool), moment + by[:, None], np.ones(len(by)))


def prepended(moment: Moments, other_event: Moments, length: Float[np.ndarray, " b"]) -> Edits:
    """Puts another video's event, stretched to `length`, in front."""
    total = 1 + length
    pieces, borrowed = np.zeros((len(moment), PIECES, 3)), np.zeros((len(moment), PIECES), bool)
    pieces[:, 0, :2], pieces[:, 0, 2], borrowed[:, 0] = other_event, length / total, True
    pieces[:, 1, 1], pieces[:, 1, 2] = 1, 1 / total
    return Edits(pieces, borrowed, (moment + length[:, None]) / total[:, None], total)


def counterfactuals(
    rule: str, moment: Moments, amount: Float[np.ndarray, " b"], other_event: Moments
) -> tuple[Edits, Bool[np.ndarray, " b"]]:
    """The edits that `rule` makes with the uniform draws `amount`, and where it applies.

    `other_event` is NaN where there is no other video to borrow from.
    """
    start, end = moment.T
    if rule == "release":
        return shifted(moment, 0.1 + 0.35 * amount), (start < 0.12) & (end < 0.55)
    by = amount * (1 - (end - start)) - start if rule == "anywhere" else amount * (1 - end)
    is_long = end - start >= LONG_EVENT
    edits = where(is_long, prepended(moment, other_event, amount * 3 * (end - start)), shifted(moment, by))
    return edits, ~(is_long & np.isnan(other_event[:, 0]))

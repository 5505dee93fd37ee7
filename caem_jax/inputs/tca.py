"""Temporal counterfactual augmentation of a whole batch, as a re-mapping of time. Times are fractions of a video.

Cuts fall anywhere, not only between rows, so a label moves by exactly what its footage moved.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from caem_jax.errors import CaemError

LONG_EVENT = 0.5
PIECES = 4
NEGLIGIBLE = 1e-12

Moment = tuple[float, float]
Moments = Float[np.ndarray, "b 2"]


class Piece(NamedTuple):
    """A stretch of footage in an edited video. Each field is one value, or [b] for a batch.

    Attributes:
        start: Where the footage begins, as a fraction of its own video.
        end: Where it ends.
        share: The fraction of the edited video that it fills. Footage is sped up or slowed down to fit.
        borrowed: Whether it comes from the other video.
    """

    start: Any
    end: Any
    share: Any
    borrowed: Any = False


WHOLE_VIDEO = (Piece(0.0, 1.0, 1.0),)


class Edits(NamedTuple):
    """Edited videos, each as the same number p of pieces. `Edits.of(pieces, moment)` makes them.

    Attributes:
        pieces: [b, p, 3], the start, end and share of each `Piece`. A piece that is not needed has no share.
        borrowed: [b, p], whether the piece is of the other video.
        moment: [b, 2], the label in the edited video. NaN leaves that example as it is.
        stretch: [b], the edited video's length over the original's.
    """

    pieces: Float[np.ndarray, "b p 3"]
    borrowed: Bool[np.ndarray, "b p"]
    moment: Moments
    stretch: Float[np.ndarray, " b"]

    @classmethod
    def of(cls, pieces: Sequence[Piece], moment: Moments, stretch: Any = 1.0) -> "Edits":
        """Edits from up to four pieces in their order, whose shares add up to 1."""
        if len(pieces) > PIECES:
            raise CaemError(f"An edit has {len(pieces)} pieces, and the most is {PIECES}. Join some of them.")
        table = np.zeros((len(moment), PIECES, len(Piece._fields)))
        for place, piece in enumerate(pieces):
            table[:, place] = np.column_stack([np.broadcast_to(field, len(moment)) for field in piece])
        return cls(table[..., :3], table[..., 3] > 0, moment, np.broadcast_to(np.float64(stretch), len(moment)))


def repeated(pieces: Sequence[Piece], moment: Moments, stretch: float = 1.0) -> Edits:
    """The same pieces for every example."""
    table = np.tile(np.array(pieces, np.float64), (len(moment), 1, 1))
    return Edits(table[..., :3], table[..., 3] > 0, moment, np.full(len(moment), stretch))


def unedited(moment: Moments) -> Edits:
    return Edits.of(WHOLE_VIDEO, moment)


def where(condition: Bool[np.ndarray, " b"], first: Edits, second: Edits) -> Edits:
    """For each example, the first edit where the condition holds and else the second."""
    return Edits(
        *(np.where(condition.reshape(-1, *[1] * (a.ndim - 1)), a, b) for a, b in zip(first, second, strict=True))
    )


def shifted(moment: Moments, by: Float[np.ndarray, " b"]) -> Edits:
    """Moves each event; the footage that it passes takes its place. Nothing is lost or repeated."""
    start, end = moment.T
    a, b, c = np.where(by >= 0, (start, end, end + by), (start + by, start, end))
    pieces = [Piece(low, high, high - low) for low, high in ((0, a), (b, c), (a, b), (c, 1))]
    return Edits.of(pieces, moment + by[:, None])


def prepended(moment: Moments, other_event: Moments, length: Float[np.ndarray, " b"]) -> Edits:
    """Puts another video's event, stretched to `length`, in front."""
    total = 1 + length
    pieces = [Piece(other_event[:, 0], other_event[:, 1], length / total, borrowed=True), Piece(0, 1, 1 / total)]
    return Edits.of(pieces, (moment + length[:, None]) / total[:, None], total)

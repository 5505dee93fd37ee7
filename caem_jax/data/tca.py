"""Temporal counterfactual augmentation: edits of a batch's videos, and the rules that choose them.

Times are fractions of a video. Cuts fall anywhere, not only between rows, so a label moves by exactly what its footage
moved.
"""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from caem_jax.errors import CaemError

LONG_EVENT = 0.5
PIECES = 4
NEGLIGIBLE = 1e-12

Moment = tuple[float, float]
Moments = Float[np.ndarray, "batch 2"]


class Piece(NamedTuple):
    """A stretch of footage in an edited video. Each field is one value, or [batch] for a batch.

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
        pieces: [batch, pieces, 3], the start, end and share of each `Piece`. A piece that is not needed has no share.
        borrowed: [batch, pieces], whether the piece is of the other video.
        moment: [batch, 2], the label in the edited video. NaN leaves that example as it is.
        stretch: [batch], the edited video's length over the original's.
    """

    pieces: Float[np.ndarray, "batch pieces 3"]
    borrowed: Bool[np.ndarray, "batch pieces"]
    moment: Moments
    stretch: Float[np.ndarray, " batch"]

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


def where(condition: Bool[np.ndarray, " batch"], first: Edits, second: Edits) -> Edits:
    """For each example, the first edit where the condition holds and else the second."""
    return Edits(
        *(np.where(condition.reshape(-1, *[1] * (a.ndim - 1)), a, b) for a, b in zip(first, second, strict=True))
    )


def shifted(moment: Moments, by: Float[np.ndarray, " batch"]) -> Edits:
    """Moves each event; the footage that it passes takes its place. Nothing is lost or repeated."""
    start, end = moment.T
    a, b, c = np.where(by >= 0, (start, end, end + by), (start + by, start, end))
    pieces = [Piece(low, high, high - low) for low, high in ((0, a), (b, c), (a, b), (c, 1))]
    return Edits.of(pieces, moment + by[:, None])


def prepended(moment: Moments, other_event: Moments, length: Float[np.ndarray, " batch"]) -> Edits:
    """Puts another video's event, stretched to `length`, in front."""
    total = 1 + length
    pieces = [Piece(other_event[:, 0], other_event[:, 1], length / total, borrowed=True), Piece(0, 1, 1 / total)]
    return Edits.of(pieces, (moment + length[:, None]) / total[:, None], total)


Draws = Float[np.ndarray, "batch draws"]
_SLACK = 1e-6


class Augmentation(abc.ABC):
    """A rule that makes counterfactual videos. Name a subclass in `tca.rule`; as a dataclass, its fields are options.

    It defines `__call__(moment, draws, other_event)`, which runs in NumPy for a whole batch and returns `Edits`.
    `moment` is [batch, 2], each example's label as fractions of its video. `draws` is [batch, draws], uniform from 0 to
    1, and must be the only source of chance. `other_event` is [batch, 2], an event in the video that a borrowed piece
    comes from, and NaN if there is no other video. The trainer applies each edit with the chance `tca.probability`.

    Attributes:
        draw_count: The class variable n, which is 1 unless you set it.
    """

    draw_count: ClassVar[int] = 1

    @abc.abstractmethod
    def __call__(self, moment: Moments, draws: Draws, other_event: Moments) -> Edits:
        """Each example's edit."""


class Delay(Augmentation):
    """The paper's rule: a short event moves later, and a long one gets another video's event in front."""

    def __call__(self, moment: Moments, draws: Draws, other_event: Moments) -> Edits:
        length = moment[:, 1] - moment[:, 0]
        amount = draws[:, 0]
        in_front = prepended(moment, other_event, amount * 3 * length)
        return where(length >= LONG_EVENT, in_front, shifted(moment, self.shift(moment, amount)))

    def shift(self, moment: Moments, amount: Float[np.ndarray, " batch"]) -> Float[np.ndarray, " batch"]:
        return amount * (1 - moment[:, 1])


class Anywhere(Delay):
    """Short events move earlier as well as later."""

    def shift(self, moment: Moments, amount: Float[np.ndarray, " batch"]) -> Float[np.ndarray, " batch"]:
        return amount * (1 - (moment[:, 1] - moment[:, 0])) - moment[:, 0]


class DelayEarly(Augmentation):
    """The authors' code delays only events near the start."""

    def __call__(self, moment: Moments, draws: Draws, other_event: Moments) -> Edits:
        edits = shifted(moment, 0.1 + 0.35 * draws[:, 0])
        is_early = (moment[:, 0] < 0.12) & (moment[:, 1] < 0.55)
        return edits._replace(moment=np.where(is_early[:, None], edits.moment, np.nan))


RULES: dict[str, type[Augmentation]] = {"paper": Delay, "release": DelayEarly, "anywhere": Anywhere}


def counterfactuals(
    rule: Augmentation, moment: Moments, draws: Draws, other_event: Moments
) -> tuple[Edits, Bool[np.ndarray, " batch"]]:
    """The rule's edits, checked, and where they apply. Nothing is borrowed where there is no other video."""
    edits = rule(moment.copy(), draws, other_event)
    if not isinstance(edits, Edits) or edits.pieces.shape != (len(moment), PIECES, 3):
        raise CaemError(f"{type(rule).__name__} must return an edit for every example. Use Edits.of(pieces, moment).")
    applies = ~np.isnan(edits.moment).any(axis=1) & ~(edits.borrowed.any(axis=1) & np.isnan(other_event[:, 0]))
    start, end, share = np.moveaxis(edits.pieces, 2, 0)
    first, last = edits.moment.T
    demands = {
        "pieces that run forwards inside their video": (start > -_SLACK) & (start < end + _SLACK) & (end < 1 + _SLACK),
        "footage in every piece that has a share": (share < _SLACK) | (end > start),
        "shares that add up to 1": (share > -_SLACK) & (np.abs(share.sum(axis=1, keepdims=True) - 1) < _SLACK),
        "a moment inside the edited video": ((first > -_SLACK) & (first <= last) & (last < 1 + _SLACK))[:, None],
        "a stretch above 0": edits.stretch[:, None] > 0,
    }
    for demand, is_met in demands.items():
        rows = np.flatnonzero(applies & ~is_met.all(axis=1))
        if len(rows):
            row = rows[0]
            raise CaemError(
                f"{type(rule).__name__} must give {demand}. For the moment {moment[row].round(3).tolist()} it gave "
                f"the pieces {edits.pieces[row].round(3).tolist()} and the moment "
                f"{edits.moment[row].round(3).tolist()}. See docs/extending.md."
            )
    return edits, applies

"""Temporal counterfactual augmentation, as a re-mapping of time. Times are fractions of a video.

Cuts fall anywhere, not only between rows, so a label moves by exactly what its footage moved.
"""

from typing import NamedTuple

LONG_EVENT = 0.5

Moment = tuple[float, float]


class Piece(NamedTuple):
    """The footage from `start` to `end`, filling `share` of the edited video."""

    start: float
    end: float
    share: float
    borrowed: bool = False  # from another video


class Edit(NamedTuple):
    pieces: tuple[Piece, ...]
    moment: Moment
    stretch: float = 1.0  # the edited video's length over the original's


WHOLE_VIDEO = (Piece(0.0, 1.0, 1.0),)


def shift(moment: Moment, by: float) -> Edit:
    """Moves the event; the footage that it passes takes its place. Nothing is lost or repeated."""
    start, end = moment
    a, b, c = (start, end, end + by) if by >= 0 else (start + by, start, end)
    cuts = ((0.0, a), (b, c), (a, b), (c, 1.0))
    return Edit(tuple(Piece(low, high, high - low) for low, high in cuts if high - low > 1e-12), (start + by, end + by))


def prepend(moment: Moment, other_event: Moment, length: float) -> Edit:
    """Puts another video's event, stretched to `length`, in front."""
    total = 1 + length
    pieces = (Piece(*other_event, length / total, borrowed=True), Piece(0.0, 1.0, 1 / total))
    moved = ((moment[0] + length) / total, (moment[1] + length) / total)
    return Edit(tuple(piece for piece in pieces if piece.share > 1e-12), moved, total)


def counterfactual(rule: str, moment: Moment, amount: float, other_event: Moment | None) -> Edit | None:
    """The edit that `rule` makes with the uniform draw `amount`, or None where it does not apply."""
    start, end = moment
    if rule == "release":
        return shift(moment, 0.1 + 0.35 * amount) if start < 0.12 and end < 0.55 else None
    if end - start >= LONG_EVENT:
        return None if other_event is None else prepend(moment, other_event, amount * 3 * (end - start))
    if rule == "anywhere":
        return shift(moment, amount * (1 - (end - start)) - start)
    return shift(moment, amount * (1 - end))

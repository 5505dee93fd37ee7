"""TCA for one example at a time, on top of the edits of a batch."""

from typing import NamedTuple

import numpy as np

from caem_jax.inputs import augmentation, tca
from caem_jax.inputs.tca import Moment, Piece


class Edit(NamedTuple):
    pieces: tuple[Piece, ...]
    moment: Moment
    stretch: float = 1.0


def _only(edits: tca.Edits) -> Edit:
    pieces = map(Piece, *edits.pieces[0].T.tolist(), edits.borrowed[0].tolist())
    kept = tuple(piece for piece in pieces if piece.share > tca.NEGLIGIBLE)
    return Edit(kept, tuple(edits.moment[0].tolist()), float(edits.stretch[0]))


def shift(moment: Moment, by: float) -> Edit:
    return _only(tca.shifted(np.array([moment], float), np.array([by], float)))


def prepend(moment: Moment, other_event: Moment, length: float) -> Edit:
    return _only(tca.prepended(np.array([moment], float), np.array([other_event], float), np.array([length], float)))


def counterfactual(rule: str, moment: Moment, amount: float, other_event: Moment | None) -> Edit | None:
    other = np.array([(np.nan, np.nan) if other_event is None else other_event], float)
    kind = augmentation.RULES.get(rule, augmentation.Delay)
    edits, applies = augmentation.counterfactuals(kind(), np.array([moment], float), np.array([[amount]], float), other)
    return _only(edits) if applies[0] else None

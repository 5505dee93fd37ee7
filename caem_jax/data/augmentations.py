"""The rules that `tca.rule` can name: the paper's, two others, and the seam for the user's own."""

import abc
from typing import ClassVar

import numpy as np
from jaxtyping import Bool, Float

from caem_jax.errors import CaemError
from caem_jax.paper.tca import LONG_EVENT, PIECES, Edits, Moments, delayed, shifted, where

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
    """The paper's rule, which moves an event later."""

    def __call__(self, moment: Moments, draws: Draws, other_event: Moments) -> Edits:
        return delayed(moment, draws[:, 0], other_event)


class Anywhere(Augmentation):
    """Short events move earlier as well as later."""

    def __call__(self, moment: Moments, draws: Draws, other_event: Moments) -> Edits:
        length = moment[:, 1] - moment[:, 0]
        anywhere = shifted(moment, draws[:, 0] * (1 - length) - moment[:, 0])
        return where(length >= LONG_EVENT, delayed(moment, draws[:, 0], other_event), anywhere)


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

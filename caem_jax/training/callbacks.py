"""What a run tells the user's own code while it trains."""

from collections.abc import Callable
from typing import NamedTuple


class LogRow(NamedTuple):
    """A row of a run's log, as each callback receives it.

    Attributes:
        seed: Whose row it is, since several seeds may train together.
        split: "train" for mean losses since the row before, or "val" for an epoch's scores.
        step: The steps taken so far.
        epoch: The same in epochs.
        values: The numbers by name, such as "loss" or "mIoU".
    """

    seed: int
    split: str
    step: int
    epoch: float
    values: dict[str, float]


class StopTraining(Exception):
    """Raise it in a callback to end that seed's training with the current epoch. The run then finishes as usual."""


Callback = Callable[[LogRow], object]

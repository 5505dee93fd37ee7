"""Tells whether the picture has changed, for skipping the idle hours of a fixed camera."""

import numpy as np
from jaxtyping import UInt8

# A change is a square of this side whose mean colour moves by this many of 255 levels. Noise averages out in it.
_SIDE, _LEVELS = 8, 12


class Stillness:
    """Compares each frame with the last one that had changed, so a slow drift adds up."""

    def __init__(self) -> None:
        self._last: np.ndarray | None = None

    def is_broken_by(self, frame: UInt8[np.ndarray, "h w 3"]) -> bool:
        down, across = frame.shape[0] // _SIDE, frame.shape[1] // _SIDE
        squares = frame[: down * _SIDE, : across * _SIDE].reshape(down, _SIDE, across, _SIDE, 3).mean(axis=(1, 3))
        if self._last is not None and np.abs(squares - self._last).max() < _LEVELS:
            return False
        self._last = squares
        return True

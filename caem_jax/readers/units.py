"""The units that times come in, and the signs that times were taken in the wrong one."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from caem_jax.errors import CaemError, quoted
from caem_jax.readers.fields import reading_argument

CHOICES = "seconds, ms, percent, fraction or frames:RATE"
_SCALES = {"seconds": 1.0, "ms": 0.001, "minutes": 60.0, "percent": 0.01, "fraction": 1.0}

# Charades' moments often pass their video's end by a second or so, and that is no sign of another unit.
FAR_PAST = 1.25


@dataclasses.dataclass(frozen=True)
class Unit:
    name: str  # empty where none was given
    scale: float | None = 1.0  # seconds, or a share of the video. None for frames at the rate that each row gives

    @classmethod
    def parse(cls, text: str) -> "Unit":
        name, colon, rate = text.strip().lower().partition(":")
        if not colon and name in ("", "frames", *_SCALES):
            return cls(name, None if name == "frames" else _SCALES.get(name, 1.0))
        frames, _, seconds = rate.partition("/")
        try:
            scale = float(seconds or 1) / float(frames)
        except (ValueError, ZeroDivisionError):
            scale = 0.0
        if name != "frames" or not 1e-6 < scale < 1e6:
            raise CaemError(f"{quoted(text)} is not a unit of time. Choose {CHOICES}, as in frames:25.")
        return cls(name, scale)

    @property
    def relative(self) -> bool:
        return self.name in ("percent", "fraction")


class UnitDoubt(NamedTuple):
    sign: str
    likely: str  # the units that would explain it
    certain: bool

    def message(self) -> str:
        return (
            f"The times do not look like seconds: {self.sign}. They may be in {self.likely}. Give their unit with "
            f"{reading_argument('unit', 'UNIT')}, which is seconds if they are right as they stand."
        )


def doubt_about(ends: Float[np.ndarray, " moments"], durations: Float[np.ndarray, " moments"]) -> UnitDoubt | None:
    """Why moments that end at `ends` do not look like seconds. A duration of NaN is unknown."""
    if not len(ends):
        return None
    known = durations > 0
    last = ends.max()
    far = int((ends > FAR_PAST * durations)[known].sum())
    if far >= max(0.2 * known.sum(), 1):
        sign = (
            f"{(ends > durations)[known].sum():,} of {known.sum():,} moments end after their video, {far:,} far after"
        )
        share = np.median((ends / np.where(known, durations, 1))[known])
        likely = "percent or frames:RATE" if last <= 100 else "ms" if share > 150 else "frames:RATE"
        return UnitDoubt(sign, likely, bool(far >= max(0.5 * known.sum(), 2)))
    if 0 < last <= 1 and not np.median(np.nan_to_num(durations, nan=np.inf)) < 3:
        return UnitDoubt("no time is above 1", "fraction", len(ends) >= 4)
    if 90 <= last <= 100 and ((durations > 150).sum() >= 10 or ((ends == 100) & (durations != 100)).sum() >= 2):
        return UnitDoubt("the times reach 100 and never pass it, whatever the video's length", "percent", False)
    if known.sum() >= 10 and (ends < durations / 20)[known].all():
        return UnitDoubt("every moment lies in the first twentieth of its video", "minutes", False)
    return None

"""Where a moment starts and ends: the evidence for each span over a peak of the curve, and the spans' vote."""

import math

import numpy as np
from jaxtyping import Bool, Float, Int

from caem_jax.backbones.evidence import agreement
from caem_jax.paper.nms import suppress
from caem_jax.spans import span_iou

STEPS_PER_MOMENT = 8
REACH = 150  # the steps on each side of a peak that are looked at

_LEAST_SPREAD = 0.008  # of similarities. Smaller differences are no evidence.
_FAINT_SPREAD = 0.025
_FAINT_LEAD = 0.04
_LEVEL_SPREADS = 1.4
_LEVEL_MARGIN = 0.035
_LIKENESS_LEVEL = 0.27
_LENGTH_SPREAD = 0.2  # of the prior, where the curve is faint
_CHANCE_STEPS = 3  # Some span fits so few steps by chance.
_MOST_DOUBT = 5.0  # the most that an unusual length can cost

# The weights of a span's evidence.
_HEIGHT = 0.08
_FIT = 3.4
_LIKENESS = 0.65
_CHANGE = 0.4
_CUT = 1.8
_IN_STATIC = 2.0

_SHARPEST_EDGES = 4
_VOTERS = 100
_OTHER_READINGS = 3

Steps = Float[np.ndarray, " steps"]
Edges = Int[np.ndarray, " edges"]


def _offsets() -> Edges:
    """How far from its peak a span may end: at every step nearby, and ever more sparsely beyond."""
    offsets = [0]
    while offsets[-1] < REACH:
        offsets.append(offsets[-1] + max(int(0.15 * offsets[-1] + 0.3), 1))
    return np.array(offsets)


_OFFSETS = _offsets()


class SpanEvidence:
    """For the spans over one peak, from the steps near it.

    Args:
        similarity: Of each step with the sentence.
        change: How far each step lies from its nearer neighbour.
        likeness: How much each step looks like those at the peak.
        shows: False for the steps that are only static.
        cuts: From 0 to 1 for each edge of a step: whether the picture jumps there.
        peak: The step that every span covers.
        height: The smoothed similarity there.
        typical_steps: The length on which the prior is centred, unless the footage is shorter.
        length_spread: The prior's spread, if the user gave one.

    Attributes:
        lead: How far the peak rises above the steps' mean.
    """

    def __init__(
        self,
        similarity: Steps,
        change: Steps,
        likeness: Steps,
        shows: Bool[np.ndarray, " steps"],
        cuts: Float[np.ndarray, " edges"],
        peak: int,
        height: float,
        typical_steps: float,
        length_spread: float | None,
    ) -> None:
        self._peak = peak
        self._cuts = cuts
        self._rises = np.pad(np.diff(similarity), 1)
        self._typical_steps = min(typical_steps, len(shows))
        self._step_weight = STEPS_PER_MOMENT / typical_steps
        mean = similarity[shows].mean()
        spread = math.sqrt(similarity[shows].var() + _LEAST_SPREAD**2)
        self.lead = max(height - mean, _LEAST_SPREAD)
        # A curve that swings widely has long plateaus, unless all its swing is this one peak's.
        breadth = max(spread / _FAINT_SPREAD, 1) ** 2.6 / max(self.lead / _FAINT_LEAD, 1) ** 1.2
        self._length_spread = length_spread or _LENGTH_SPREAD * max(breadth, 1)

        level = height - _LEVEL_SPREADS * spread + _LEVEL_MARGIN
        likeness = likeness - likeness[shows].mean()
        gains = _HEIGHT * (similarity - level) / spread + _LIKENESS * (likeness - _LIKENESS_LEVEL * likeness[peak])
        activity = (change - change[shows].mean()) / math.sqrt(change[shows].var() + 1e-3)
        alone = _without_repeats(similarity, shows, peak, mean + self.lead / 2)
        deviations = (alone - alone[shows].mean()) / math.sqrt(alone[shows].var() + 1e-5)
        terms = [
            np.where(shows, gains * self._step_weight, -_IN_STATIC),
            activity.clip(-3, 3) * shows,
            deviations * shows,
            shows,
        ]
        self._sums = np.zeros((len(terms), len(shows) + 1))
        np.cumsum(terms, axis=1, out=self._sums[:, 1:])

    def logits(
        self, starts: Int[np.ndarray, " starts"], ends: Int[np.ndarray, " ends"]
    ) -> Float[np.ndarray, "starts ends"]:
        gains, activity, deviations, inside = self._sums[:, None, ends] - self._sums[:, starts, None]
        steps = ends[None] - starts[:, None]
        # How well a step of this shape correlates with the curve. A clear event thereby keeps its own length.
        shown = self._sums[-1, -1]
        correlation = deviations / np.sqrt(np.maximum(inside * (shown - inside), 1))
        trust = max(1 - _CHANCE_STEPS / shown, 0)
        fit = -trust * np.log1p(-(correlation.clip(0, 0.999) ** 2))
        unusual = np.log(steps / self._typical_steps) / self._length_spread
        prior = np.logaddexp(-(unusual**2) / 2, -_MOST_DOUBT)
        at_cuts = self._cuts[starts, None] + self._cuts[None, ends]
        return gains + _FIT * fit + _CHANGE * activity * np.sqrt(self._step_weight / steps) + _CUT * at_cuts + prior

    def voted(self, room: tuple[int, int], overlap: float | None) -> list[tuple[int, int, float]]:
        """The span that agrees best with the likely ones, and with `overlap` others, each with its share of votes."""
        starts = _edges(self._peak, room[0], self._rises)
        ends = _edges(self._peak + 1, room[1], -self._rises)
        logits = self.logits(starts, ends)
        chances = (np.exp(logits - logits.max()) * _widths(starts)[:, None] * _widths(ends)[None]).ravel()
        voters = np.argsort(-chances, kind="stable")[:_VOTERS]
        spans = np.column_stack([starts[voters // len(ends)], ends[voters % len(ends)]])
        votes = chances[voters] @ agreement(span_iou(spans[:, None], spans[None]))
        if overlap is None:
            start, end = spans[votes.argmax()].tolist()
            return [(start, end, 1.0)]
        kept = suppress(spans[None].astype(float), votes[None] / votes.max(), overlap, 1 + _OTHER_READINGS)[0]
        return [(int(start), int(end), share) for start, end, share in kept[~np.isnan(kept[:, 0])].tolist()]


def _without_repeats(similarity: Steps, shows: Bool[np.ndarray, " steps"], peak: int, level: float) -> Steps:
    """Flattens what else rises above the level, so that an event is no less clear for happening again."""
    is_high = similarity > level
    dips = np.cumsum(~is_high)
    return np.where(is_high & (np.abs(dips - dips[peak]) > 1), similarity[shows & ~is_high].mean(), similarity)


def _widths(edges: Edges) -> Float[np.ndarray, " edges"]:
    """How many steps each of the sparse edges stands for."""
    return np.gradient(edges) if len(edges) > 1 else np.ones(1)


def _edges(nearest: int, furthest: int, jumps: Float[np.ndarray, " every_edge"]) -> Edges:
    """Where a span may end on one side of its peak: at the offsets, and wherever the curve jumps the most."""
    every = np.arange(min(nearest, furthest), max(nearest, furthest) + 1)
    sharpest = every[np.argsort(-jumps[every], kind="stable")[:_SHARPEST_EDGES]]
    spaced = nearest + np.sign(furthest - nearest) * _OFFSETS
    return np.union1d(spaced.clip(every[0], every[-1]), sharpest)

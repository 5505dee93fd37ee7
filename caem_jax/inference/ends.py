"""Where a moment starts and ends: the evidence for each span over a peak of the curve, and the spans' vote."""

import functools
import math

import numpy as np
from jaxtyping import Bool, Float, Int

from caem_jax.backbones.evidence import agreement
from caem_jax.inference.rule import Rule
from caem_jax.paper.nms import suppress
from caem_jax.spans import span_iou

Steps = Float[np.ndarray, " steps"]
Edges = Int[np.ndarray, " edges"]


@functools.cache
def _offsets(reach: int) -> Edges:
    """How far from its peak a span may end: at every step nearby, and ever more sparsely beyond."""
    offsets = [0]
    while offsets[-1] < reach:
        offsets.append(offsets[-1] + max(int(0.15 * offsets[-1] + 0.3), 1))
    return np.array(offsets)


class SpanEvidence:
    """For the spans over one peak, from the steps near it.

    Args:
        similarity: Of each step with the sentence.
        change: How far each step lies from its nearer neighbour.
        likeness: How much each step looks like those at the peak.
        generic: How close each step is to sentences that only say that something goes on.
        shows: False for the steps that are only static.
        cuts: From 0 to 1 for each edge of a step: whether the picture jumps there.
        peak: The step that every span covers.
        height: The smoothed similarity there.
        typical_steps: The length on which the prior is centred, unless the footage is shorter.
        length_spread: The prior's spread, if the user gave one.
        rule: The constants.

    Attributes:
        lead: How far the peak rises above the steps' mean.
    """

    def __init__(
        self,
        similarity: Steps,
        change: Steps,
        likeness: Steps,
        generic: Steps,
        shows: Bool[np.ndarray, " steps"],
        cuts: Float[np.ndarray, " edges"],
        peak: int,
        height: float,
        typical_steps: float,
        length_spread: float | None,
        rule: Rule,
    ) -> None:
        self._rule = rule
        self._peak = peak
        self._cuts = cuts
        self._rises = np.pad(np.diff(similarity), 1)
        self._typical_steps = min(typical_steps, len(shows))
        self._step_weight = rule.steps_per_moment / typical_steps
        mean = similarity[shows].mean()
        spread = math.sqrt(similarity[shows].var() + rule.least_spread**2)
        self.lead = max(height - mean, rule.least_spread)
        # A curve that swings widely has long plateaus, unless all its swing is this one peak's.
        breadth = max(spread / rule.faint_spread, 1) ** rule.spread_power
        breadth /= max(self.lead / rule.faint_lead, 1) ** rule.lead_power
        self._length_spread = length_spread or rule.length_spread * max(breadth, 1)

        bar = height - rule.bar_spreads * spread + rule.bar_margin
        likeness = likeness - likeness[shows].mean()
        gains = rule.height * (similarity - bar) / spread
        gains += rule.likeness * (likeness - rule.likeness_bar * likeness[peak])
        emptiness = _emptiness(generic, change, shows, _spike(similarity / spread, peak, rule), rule)
        gains -= rule.in_emptiness * emptiness
        activity = (change - change[shows].mean()) / math.sqrt(change[shows].var() + 1e-3)
        alone = _without_repeats(similarity, shows, peak, mean + self.lead / 2)
        deviations = (alone - alone[shows].mean()) / math.sqrt(alone[shows].var() + 1e-5)
        terms = [
            np.where(shows, gains * self._step_weight, -rule.in_static),
            activity.clip(-3, 3) * shows,
            deviations * shows,
            shows,
        ]
        self._sums = np.zeros((len(terms), len(shows) + 1))
        np.cumsum(terms, axis=1, out=self._sums[:, 1:])

    def logits(
        self, starts: Int[np.ndarray, " starts"], ends: Int[np.ndarray, " ends"]
    ) -> Float[np.ndarray, "starts ends"]:
        rule = self._rule
        gains, activity, deviations, inside = self._sums[:, None, ends] - self._sums[:, starts, None]
        steps = ends[None] - starts[:, None]
        # How well a step of this shape correlates with the curve. A clear event thereby keeps its own length.
        shown = self._sums[-1, -1]
        correlation = deviations / np.sqrt(np.maximum(inside * (shown - inside), 1))
        trust = max(1 - rule.chance_steps / shown, 0)
        fit = -trust * np.log1p(-(correlation.clip(0, 0.999) ** 2))
        unusual = np.log(steps / self._typical_steps) / self._length_spread
        prior = np.logaddexp(-(unusual**2) / 2, -rule.most_doubt)
        at_cuts = self._cuts[starts, None] + self._cuts[None, ends]
        change = activity * np.sqrt(self._step_weight / steps)
        return gains + rule.fit * fit + rule.change * change + rule.cut * at_cuts + prior

    def voted(self, room: tuple[int, int], overlap: float | None) -> list[tuple[int, int, float]]:
        """The span that agrees best with the likely ones, and with `overlap` others, each with its share of votes."""
        rule = self._rule
        starts = _edges(self._peak, room[0], self._rises, rule)
        ends = _edges(self._peak + 1, room[1], -self._rises, rule)
        logits = self.logits(starts, ends)
        chances = (np.exp(logits - logits.max()) * _widths(starts)[:, None] * _widths(ends)[None]).ravel()
        voters = np.argsort(-chances, kind="stable")[: rule.voters]
        spans = np.column_stack([starts[voters // len(ends)], ends[voters % len(ends)]])
        votes = chances[voters] @ agreement(span_iou(spans[:, None], spans[None]))
        if overlap is None:
            start, end = spans[votes.argmax()].tolist()
            return [(start, end, 1.0)]
        kept = suppress(spans[None].astype(float), votes[None] / votes.max(), overlap, 1 + rule.other_readings)[0]
        return [(int(start), int(end), share) for start, end, share in kept[~np.isnan(kept[:, 0])].tolist()]


def _spike(heights: Steps, peak: int, rule: Rule) -> tuple[int, float]:
    """The best step near the peak, and from 0 to 1 how far it juts out of the `heights` on both its sides."""
    first = max(peak - rule.spike_reach, 0)
    best = first + int(heights[first : peak + rule.spike_reach + 1].argmax())
    around = heights[max(best - 2 * rule.spike_reach, 0) : best + 2 * rule.spike_reach + 1]
    return best, float(np.clip(heights[best] - np.median(around) - 1, 0, 1))


def _emptiness(
    generic: Steps, change: Steps, shows: Bool[np.ndarray, " steps"], spike: tuple[int, float], rule: Rule
) -> Steps:
    """Beside a spike the curve cannot tell which way to grow. Still steps where less goes on are the wrong way."""
    step, sharpness = spike
    usual = min(generic[step], generic[shows].mean())
    lack = np.maximum(usual - generic, 0) / math.sqrt(generic[shows].var() + rule.least_spread**2)
    return sharpness * lack * np.clip(1 - change / rule.still, 0, 1)


def _without_repeats(similarity: Steps, shows: Bool[np.ndarray, " steps"], peak: int, level: float) -> Steps:
    """Flattens what else rises above the level, so that an event is no less clear for happening again."""
    is_high = similarity > level
    dips = np.cumsum(~is_high)
    return np.where(is_high & (np.abs(dips - dips[peak]) > 1), similarity[shows & ~is_high].mean(), similarity)


def _widths(edges: Edges) -> Float[np.ndarray, " edges"]:
    """How many steps each of the sparse edges stands for."""
    return np.gradient(edges) if len(edges) > 1 else np.ones(1)


def _edges(nearest: int, furthest: int, jumps: Float[np.ndarray, " every_edge"], rule: Rule) -> Edges:
    """Where a span may end on one side of its peak: at the offsets, and wherever the curve jumps the most."""
    every = np.arange(min(nearest, furthest), max(nearest, furthest) + 1)
    sharpest = every[np.argsort(-jumps[every], kind="stable")[: rule.sharpest_edges]]
    spaced = nearest + np.sign(furthest - nearest) * _offsets(rule.reach)
    return np.union1d(spaced.clip(every[0], every[-1]), sharpest)

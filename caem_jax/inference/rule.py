"""The constants of the zero-shot rule. docs/recipes.md explains its terms, and `profiling/fit_rule.py` fits them."""

import dataclasses
from typing import Any


def _term(weight: float) -> Any:
    """The weight of a term, which 0 takes out of the rule."""
    return dataclasses.field(default=weight, metadata={"factors": (0, 0.7, 1.4)})


def _fitted(value: float) -> Any:
    return dataclasses.field(default=value, metadata={"factors": (0.7, 1.4)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule:
    """Lengths count in steps, unless their names say seconds. The fitter tries a field's `factors`, if it has any."""

    usual_seconds: float = 8.0  # of a moment
    steps_per_moment: int = 8
    reach: int = 150  # the steps on each side of a peak that are looked at

    # The curve's height
    flicker_share: float = _term(1.0)
    steady: float = 0.1  # the mean squared change within one shot
    flicker_steps: int = 21
    best_step_share: float = _term(0.7)
    best_step_reach: int = 2
    change_share: float = _term(0.05)
    most_bonus: float = 0.05  # which keeps it small where similarities differ widely, as those of texts do

    # Static, empty footage and cuts
    static: float = 1.32  # Unit rows so far apart have next to nothing in common.
    in_static: float = 2.0  # what a span loses for each step of it
    in_emptiness: float = 0.5  # the same for empty footage beside a spike
    still: float = 0.3  # A step that changes by more is not empty.
    spike_reach: int = 2
    cut_ratio: float = _fitted(1.4)  # of a change to the changes around it
    cut_neighbours: int = 5

    # A span's evidence
    height: float = _term(0.08)
    bar_spreads: float = _fitted(1.4)  # how far below the peak a step still counts for the span
    bar_margin: float = _term(0.035)
    least_spread: float = 0.008  # of similarities. Smaller differences are no evidence.
    fit: float = _term(3.4)
    chance_steps: float = 3.0  # Some span fits so few steps by chance.
    likeness: float = _term(0.65)
    likeness_bar: float = _fitted(0.27)
    look_steps: float = _fitted(2.5)  # around the peak, which say what it looks like
    change: float = _term(0.4)
    cut: float = _term(1.8)

    # The prior on a span's length
    length_spread: float = _fitted(0.28)  # where the curve is faint
    faint_spread: float = _fitted(0.025)
    spread_power: float = _term(2.6)
    faint_lead: float = _fitted(0.04)
    lead_power: float = _term(1.2)
    most_doubt: float = _fitted(5.0)  # the most that an unusual length can cost

    # The vote
    sharpest_edges: int = 4
    voters: int = 100
    other_readings: int = 3
    shortest_rest: int = 3  # Fewer steps than this beside a moment are only its fringe.

    # Whether a moment is there, in similarities. docs/search_method.md says how these were chosen.
    score_width: float = 0.05  # the lead over the level that scores 0.85
    clip_seconds: float = 15.0  # of the footage for which an encoder states its level
    rise: float = 0.0055  # for each factor of e in footage, since the best of more frames is higher by chance
    most_clips: int = 300  # The rise stops at the most footage on which it was checked.
    things_rise: float = 0.015  # for each factor of e in the things named, since more of them come closer to a picture
    unknown_words_rise: float = 0.2  # Nonsense lies close to the generic sentences, so its direction points anywhere.
    support: float = -0.01  # what a word must be borne out by, less the lead of its step over the level
    near: float = 0.03  # So far below the level, one unseen word may still be all that is amiss.
    unseen_drop: float = 0.002  # A step with an unseen word stays so far short of the level, and scores about 0.48.
    unseen_slope: float = 0.002  # which keeps such steps in their order
    example_level: float = 0.82
    speech_level: float = 0.48
    talk_seconds: float = 300.0  # for which that level holds
    speech_rise: float = 0.02
    most_talks: int = 120


RULE = Rule()

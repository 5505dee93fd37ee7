"""Lets a trained model place and rank the moments around those that zero-shot found."""

import collections
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from caem_jax.inference.moments import MatchScale
from caem_jax.search.index.summaries import Searchable, stretches
from caem_jax.search.query.ranking import ScoredSpan, best_first

if TYPE_CHECKING:
    from caem_jax.inference.grounder import Grounder

FEWEST_CANDIDATES = 20
_SPARE_MOMENTS = 5  # for each candidate, since many of the model's overlap each other


def ask_model(
    model: "Grounder", query: str, videos: Sequence[Searchable], candidates: Sequence[ScoredSpan], rate: float
) -> list[ScoredSpan]:
    """The model's moments around the candidates. They may overlap, and their scores compare across videos."""
    reach = model.reach_seconds / 2
    places = collections.defaultdict(list)
    for number, start, end, *_ in candidates:
        places[number].append((math.floor((start - reach) * rate), math.ceil((end + reach) * rate)))
    origins = []
    excerpts = []
    for number, own in places.items():
        rows = videos[number].rows
        for first, last in stretches(own, len(rows)):
            until = videos[number].duration if last == len(rows) else last / rate
            origins.append((number, first / rate))
            excerpts.append(model.encode(np.array(rows[first:last]), until - first / rate))
    if not excerpts:
        return []
    answers = model.ground_across(excerpts, query, _SPARE_MOMENTS * max(map(len, places.values())))
    return [
        ScoredSpan(number, offset + start, min(offset + end, videos[number].duration), score)
        for (number, offset), moments in zip(origins, answers, strict=True)
        for start, end, score in moments
    ]


def combined(trained: Sequence[ScoredSpan], candidates: Sequence[ScoredSpan], scale: MatchScale) -> list[ScoredSpan]:
    """Spans that never overlap, best first: the model's, and then the candidates that it left room for.

    The model says where, and the encoder's level says whether. So each confident candidate keeps a span of its own,
    with a score in the upper half.
    """
    found = collections.defaultdict(list)
    for span in candidates:
        found[span.video].append(span)
    kept: dict[int, list[ScoredSpan]] = collections.defaultdict(list)
    answered: set[ScoredSpan] = set()
    for span in [*best_first(trained), *(span._replace(score=0.0) for span in candidates)]:
        near = [other for other in found[span.video] if span.overlaps(other.start, other.end)]
        met = [other for other in near if scale.is_confident(other.score)]
        is_taken = any(span.overlaps(other.start, other.end) for other in kept[span.video])
        if len(met) > 1 or answered.intersection(met) or is_taken:
            continue
        answered.update(met)
        score = _halved(span.score, bool(met)) if scale.is_measured else span.score
        kept[span.video].append(span._replace(score=score, unseen=near[0].unseen if near and not met else ()))
    return best_first(span for own in kept.values() for span in own)


def _halved(score: float, is_match: bool) -> float:
    return (1 + score) / 2 if is_match else min(score, 0.99) / 2

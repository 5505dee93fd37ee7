"""Lets a trained model rank and trim the moments that the index found."""

import collections
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from caem_jax.search.ranking import Searchable, Span, span_score, unit

if TYPE_CHECKING:
    from caem_jax.inference.grounder import Grounder

FEWEST_CANDIDATES = 20
_UNKNOWN_LONGEST = 60.0


def rerank(
    model: "Grounder",
    query: str,
    direction: Float[np.ndarray, " d"],
    videos: Sequence[Searchable],
    candidates: Sequence[Span],
    rate: float,
    per_video: int,
) -> list[Span]:
    """The model's moments around the candidates, best first and without overlaps.

    A model has only learnt to compare the moments of one video. So it ranks those, and the index's score for the
    best of them places them among other videos'.
    """
    # The model sees no more at once than it saw in training.
    reach = max(math.ceil((model.saved.features.get("longest_video") or _UNKNOWN_LONGEST) * rate), 1)
    seen: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
    found = []
    for number, start, end, _ in candidates:
        if any(
            first <= start * rate and min(end * rate, len(videos[number].rows)) <= last for first, last in seen[number]
        ):
            continue
        video = videos[number]
        first = max(min(round((start + end) / 2 * rate - reach / 2), len(video.rows) - reach), 0)
        rows = np.array(video.rows[first : first + reach])
        seen[number].append((first, first + len(rows)))
        until = video.duration if first + len(rows) == len(video.rows) else (first + len(rows)) / rate
        moments = model.ground(rows, query, until - first / rate, top_k=2 * per_video)
        lead = min(int(moments[0].start * rate), len(rows) - 1)
        until_row = min(max(math.ceil(moments[0].end * rate), lead + 1), len(rows))
        level = span_score(unit(rows) @ direction, lead, until_row, rate)
        for moment in moments:
            share = moment.score / moments[0].score if moments[0].score > 0 else 1.0
            found.append(Span(number, first / rate + moment.start, first / rate + moment.end, level * share))
    return _apart(found, per_video)


def _apart(spans: Sequence[Span], per_video: int) -> list[Span]:
    kept: dict[int, list[Span]] = collections.defaultdict(list)
    for span in sorted(spans, key=lambda span: -span.score):
        others = kept[span.video]
        if len(others) < per_video and all(span.end <= other.start or other.end <= span.start for other in others):
            others.append(span)
    return sorted((span for others in kept.values() for span in others), key=lambda span: -span.score)

"""A system's answers to a list of queries, and all their scores. Files, models and zero-shot are scored here alike."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from caem_jax import metrics
from caem_jax.readers.annotations import Query
from caem_jax.readers.layouts import Window
from caem_jax.readers.predictions import EXTRAS

Ranked = Float[np.ndarray, "queries ranks 3"]  # start and end in seconds, and score; NaN where there is none

AFTER_REJECTION = " after rejection"


class Answers(NamedTuple):
    """Each field but the first is None from a system that does not give it."""

    ranked: Ranked
    presence: Float[np.ndarray, " queries"] | None = None
    saliency: Sequence[Sequence[float]] | None = None  # for each clip
    videos: Sequence[Sequence[str]] | None = None  # across a corpus, each span's video
    ranked_videos: Sequence[Sequence[str]] | None = None

    def only(self, kept: Bool[np.ndarray, " queries"]) -> "Answers":
        rows = np.flatnonzero(kept).tolist()
        parts: Any = (part[kept] if isinstance(part, np.ndarray) else part and [part[n] for n in rows] for part in self)
        return Answers(*parts)

    def in_own_video(self, queries: Sequence[Query]) -> Ranked:
        """The spans of the first `queries`. One in another video keeps its rank and score, and overlaps nothing."""
        ranked = self.ranked[: len(queries)].copy()
        for top, query, videos in zip(ranked, queries, self.videos or (), strict=False):
            top[[rank for rank, video in enumerate(videos) if video != query.video], :2] = 0
        return ranked

    def lines(self, queries: Sequence[Query]) -> list[dict[str, Any]]:
        """As a file of predictions has them."""
        lines = []
        for row, (query, top) in enumerate(zip(queries, self.ranked, strict=True)):
            line = {"qid": query.qid, "vid": query.video, "query": query.sentence}
            extras = {name: part[row] for role, name in EXTRAS.items() if (part := getattr(self, role)) is not None}
            lines.append(line | {"pred_relevant_windows": top[~np.isnan(top[:, 0])].tolist()} | extras)
        return lines


def with_saliency(answers: Answers, queries: Sequence[Query]) -> Answers:
    """Answers that have no saliency get that of their spans."""
    if answers.saliency is not None:
        return answers
    pairs = zip(answers.ranked, queries, strict=True)
    return answers._replace(saliency=[metrics.saliency_from_spans(top, query.clips).tolist() for top, query in pairs])


def has_scores(ranked: Ranked) -> bool:
    is_blank = np.isnan(ranked[..., 0])
    return not is_blank.all() and bool((np.isnan(ranked[..., 2]) == is_blank).all())


def score_answers(
    answers: Answers,
    queries: Sequence[Query],
    rules: metrics.Rules = metrics.USUAL,
    unclipped: Mapping[str | int, tuple[Window, ...]] | None = None,
) -> metrics.PerQuery:
    """Every metric that the labels and the answers allow. mAP takes a query's `unclipped` moments, if it has such."""
    is_there = np.array([not query.absent for query in queries])
    if not is_there.all():
        present = [query for query in queries if not query.absent]
        scores = metrics.spread(score_answers(answers.only(is_there), present, rules, unclipped), is_there)
        return scores | _rejection(answers, queries, scores, rules)
    ranked = answers.in_own_video(queries)
    durations = np.array([query.duration for query in queries])
    scores = metrics.score_queries(ranked[..., :2], [query.windows for query in queries], durations, rules)
    if has_scores(ranked):
        precision = metrics.average_precision(ranked, [(unclipped or {}).get(q.qid, q.windows) for q in queries])
        at = dict(zip(metrics.AP_THRESHOLDS, precision.T, strict=True))
        scores |= {"mAP": precision.mean(axis=1), "mAP@0.5": at[0.5], "mAP@0.75": at[0.75]}
    if answers.ranked_videos is not None:
        for k in rules.ranks:
            found = [query.video in videos[:k] for query, videos in zip(queries, answers.ranked_videos, strict=True)]
            scores[f"video R@{k}"] = 100.0 * np.array(found)
    is_rated = np.array([bool(query.saliency) and query.duration > 0 for query in queries])
    if answers.saliency is not None and is_rated.any():
        rows = [
            metrics.highlights(np.array(answers.saliency[row], float), queries[row].clip_ratings())
            for row in np.flatnonzero(is_rated).tolist()
        ]
        scores |= metrics.spread({name: np.array([row[name] for row in rows]) for name in rows[0]}, is_rated)
    return scores


def _rejection(
    answers: Answers, queries: Sequence[Query], scores: metrics.PerQuery, rules: metrics.Rules
) -> metrics.PerQuery:
    """A query is rejected if it gets no span, or too low a presence."""
    best = answers.ranked[:, 0]
    stated = np.full(len(best), np.nan) if answers.presence is None else answers.presence
    is_blank = np.isnan(best[:, 0])
    rejected = 100.0 * (is_blank | (stated < rules.reject_below))
    # A system without a presence is as sure as its best span's score, or else wholly sure of whatever it answers.
    guessed = np.where(is_blank, -np.inf, np.nan_to_num(best[:, 2], nan=1))
    presence = np.where(np.isnan(stated), guessed, stated)
    sets = np.array([query.absent for query in queries])
    is_there = sets == ""
    found = {"false_rejection": np.where(is_there, rejected, np.nan)}
    names = list(dict.fromkeys(query.absent for query in queries if query.absent))
    parts = {"": ~is_there} | {f",{name}": sets == name for name in names if len(names) > 1}
    for suffix, is_absent in parts.items():
        found[f"rejection{suffix}"] = np.where(is_absent, rejected, np.nan)
        both = is_there | is_absent
        found |= metrics.spread({metrics.PRESENCE + suffix: metrics.auroc(presence[both], is_there[both])}, both)
    recalls = [name for name in scores if name.startswith("R@1,")]
    return found | {name + AFTER_REJECTION: scores[name] * (rejected == 0) for name in recalls}

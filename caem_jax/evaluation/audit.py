"""How much of a score the training set's position bias explains, for anyone's predictions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from caem_jax import metrics
from caem_jax.data import positions
from caem_jax.data.positions import every_moment
from caem_jax.errors import aligned
from caem_jax.readers.annotations import Query
from caem_jax.spans import span_iou

PRIOR_DRAWS = 100
PRIOR = "a random training moment"
_SHOWN = ("R@1,IoU=0.3", "R@1,IoU=0.5", "R@1,IoU=0.7", "mIoU")


def blind_windows(train: Sequence[Query]) -> dict[str, tuple[float, float]]:
    """Answers that look at neither the video nor the query, as fractions of the video."""
    fixed, _ = positions.best_fixed_window(*every_moment(train))
    return {"whole video": (0.0, 1.0), "best fixed window": fixed}


def score_window(window: Any, queries: Sequence[Query], rules: metrics.Rules) -> metrics.PerQuery:
    durations = np.array([query.duration for query in queries])
    spans = np.multiply.outer(durations, window)[:, None]
    return metrics.score_queries(spans, [query.windows for query in queries], durations, rules)


def _score_prior(
    moments: Float[np.ndarray, "moments 2"], queries: Sequence[Query], rules: metrics.Rules
) -> metrics.PerQuery:
    """Evenly spaced training moments, ordered by start, give the expected score with less noise than random ones."""
    places = (np.arange(PRIOR_DRAWS) + 0.5) / PRIOR_DRAWS * len(moments)
    drawn = moments[np.lexsort(moments.T[::-1])][places.astype(int)]
    return metrics.over_seeds([score_window(window, queries, rules) for window in drawn])


class Audit:
    """The training prior, set against the queries of one test split."""

    def __init__(self, train: Sequence[Query], queries: Sequence[Query], rules: metrics.Rules) -> None:
        self._prior, _ = every_moment(train)
        self._truth, owner = every_moment(queries)
        self._durations = np.array([query.duration for query in queries])
        self._windows = blind_windows(train)
        self._blind = {name: score_window(window, queries, rules) for name, window in self._windows.items()}
        self._blind[PRIOR] = _score_prior(self._prior, queries, rules)
        density = positions.position_density(self._prior)
        counts = np.bincount(owner)  # A query with several moments takes their mean.
        self._weights = np.bincount(owner, positions.rarity(self._truth, density)) / counts
        order = np.argsort(np.bincount(owner, positions.density_at(self._truth, density)) / counts, kind="stable")
        third = max(len(order) // 3, 1)
        self._rare = order[:third]
        self._common = order[-third:]
        seen = {query.video for query in train}
        self._seen = sum(query.video in seen for query in queries)

    def _by_position(self, scores: metrics.PerQuery) -> dict[str, float]:
        hits = scores[metrics.HEADLINE][: len(self._weights)]  # Absent queries come last.
        return {
            "common": float(hits[self._common].mean()),
            "rare": float(hits[self._rare].mean()),
            "balanced_recall": float(np.average(hits, weights=self._weights)),
        }

    def _closeness(self, moments: Float[np.ndarray, "moments 2"]) -> dict[str, float]:
        if not len(moments):
            return {"prior_overlap": 0.0, "on_fixed_window": 0.0}
        on_window = span_iou(moments, np.array(self._windows["best fixed window"])) > 0.5 + metrics.TIE
        return {
            "prior_overlap": 100 * positions.overlap(moments, self._prior),
            "on_fixed_window": float(100 * on_window.mean()),
        }

    def context(self) -> dict[str, Any]:
        """What does not depend on the predictions."""
        return {
            "baselines": {
                name: {"window": self._windows.get(name)} | metrics.summarise(scores) | self._by_position(scores)
                for name, scores in self._blind.items()
            },
            "truth": self._closeness(self._truth),
            "queries_in_a_third": len(self._rare),
            "seen_in_training": self._seen,
        }

    def of(self, scores: metrics.PerQuery, top_spans: Float[np.ndarray, "seeds queries 2"]) -> dict[str, float]:
        """One system's audit, from its scores and its best spans in seconds."""
        moments = np.clip(top_spans / self._durations[:, None], 0, 1).reshape(-1, 2)
        return self._by_position(scores) | self._closeness(moments[moments[:, 1] > moments[:, 0]])


def blind_label(name: str, window: Sequence[float] | None) -> str:
    return f"blind: {name}" + (" [{:g}, {:g}]".format(*window) if window else "")


def audit_rows(context: dict[str, Any]) -> dict[str, metrics.Scores]:
    """What stands below the systems' own rows, by label."""
    blind = {blind_label(name, scores["window"]): scores for name, scores in context["baselines"].items()}
    return blind | {"the true moments": context["truth"]}


def describe_audit(context: dict[str, Any], systems: dict[str, dict[str, Any]]) -> str:
    """`systems` holds each one's scores and audit, by its name."""
    keys = (*_SHOWN, "common", "rare", "balanced_recall", "prior_overlap", "on_fixed_window")
    rows = [["Bias audit", "R@1 0.3", "R@1 0.5", "R@1 0.7", "mIoU", "common", "rare", "balanced", "prior", "window"]]
    for name, scores in (systems | audit_rows(context)).items():
        rows.append([name, *(f"{scores[key]:.2f}" if key in scores else "" for key in keys)])
    lines = [
        aligned(rows),
        "",
        f"  common, rare: R@1 at 0.5 on the {context['queries_in_a_third']:,} queries (a third) whose positions are "
        "most and least common in training",
        "  balanced: R@1 at 0.5, with each query weighted by how rare its position is",
        "  prior: how far the spread of positions overlaps that of training, from 0 to 100",
        "  window: the share of moments that overlap the best fixed window by an IoU above 0.5",
        "  Where either of the last two exceeds that of the true moments, the predictions lean on the training prior.",
    ]
    if context["seen_in_training"]:
        lines.append(f"  {context['seen_in_training']:,} of the queries are on videos of the training annotations.")
    return "\n".join(lines)

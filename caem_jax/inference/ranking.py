"""The one place where the branches' proposals are fused and ranked, and a caller's request is checked."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from caem_jax.config.settings import RankingSettings
from caem_jax.encoders.queries import require_list
from caem_jax.errors import CaemError, quoted
from caem_jax.inference.windows import EncodedVideo, WindowLayout
from caem_jax.metrics import AP_DEPTH
from caem_jax.paper.caf import fuse
from caem_jax.paper.heads import Proposals
from caem_jax.paper.nms import suppress
from caem_jax.spans import span_iou

TOP_K = AP_DEPTH
# Of many windows, few hold the moment. Weights then follow the odds where presence is doubtful, and level off where it
# is sure, so that repeats count alike.
PRIOR_ODDS = 0.1
CANDIDATES_PER_RANK = 20
OWN_SHARE = 0.2  # of a span's score is its own window's, which decides among spans that agree
_SLACK = np.array([[-1e-6, 1e-6, -1e-6]])


def best_in_windows(
    settings: RankingSettings, branches: Proposals, weight: Any, limits: Float[Any, "batch 3"], top_k: int = TOP_K
) -> Float[Any, "batch ranks 3"]:
    """Each window's best spans within its `limits`, as fractions of it, with λ = `weight`. On NumPy or JAX arrays."""
    spans, scores = fuse(branches, weight, settings.offsets)
    # Limits come after NMS, so that a moment that the window cuts off takes its near copies with it.
    top = suppress(spans.clip(0, 1), scores, settings.nms, top_k)
    return top.__array_namespace__().where(_allowed(top[..., :2], limits)[..., None], top, np.nan)


def _allowed(spans: Float[Any, "windows spans 2"], limits: Float[Any, "windows 3"]) -> Bool[Any, "windows spans"]:
    start = spans[..., 0]
    end = spans[..., 1]
    return (start >= limits[:, :1]) & (end <= limits[:, 1:2]) & (end - start >= limits[:, 2:])


def window_weights(presence: Float[np.ndarray, " windows"]) -> Float[np.ndarray, " windows"]:
    """What each window's scores count beside the others'. The likeliest one's count in full."""
    chance = presence.astype(np.float64).clip(1e-12, 1)
    weights = chance / (chance + (1 - chance) / PRIOR_ODDS)
    return weights / weights.max()


def merge_windows(
    tops: Float[np.ndarray, "windows ranks 3"],
    weights: Float[np.ndarray, " windows"],
    layout: WindowLayout | EncodedVideo,
    nms: float,
    top_k: int,
) -> Float[np.ndarray, "kept 3"]:
    """A video's best moments in seconds, from those of its windows."""
    start, end = layout.windows.T[..., None, None]
    spans = np.minimum(start + tops[..., :2] * (end - start), end)
    scores = np.nan_to_num(tops[..., 2]) * weights[:, None]
    top = np.dstack([spans, scores])[~np.isnan(spans[..., 0])]
    if not len(top):  # An untrained model can reverse every span. The whole video is then the honest answer.
        return np.array([[start.min(), end.max(), 0]])
    if len(tops) == 1:
        return top[:top_k]
    top = top[np.argsort(-top[:, 2], kind="stable")[: CANDIDATES_PER_RANK * max(top_k, TOP_K)]]
    # Every window that could have given a span has a say, so what only one edge or one size suggests falls back.
    could = _allowed((top[None, :, :2] - start) / (end - start), layout.limits + _SLACK)
    window, candidate = np.nonzero(could)
    agrees = span_iou(spans[window], top[candidate, None, :2]) > 0.5
    says = np.bincount(candidate, (agrees * scores[window]).max(axis=1), len(top)) / could.sum(axis=0).clip(1)
    top = suppress(top[None, :, :2], (says + OWN_SHARE * (top[:, 2] - says))[None], nms, top_k)[0]
    return top[~np.isnan(top[:, 0])]


def saliency_of_clips(
    curves: Float[np.ndarray, "windows parts"],
    weights: Float[np.ndarray, " windows"],
    layout: WindowLayout | EncodedVideo,
    edges: Float[np.ndarray, " edges"],
) -> Float[np.ndarray, " clips"]:
    """The mean saliency between `edges` in seconds, over the windows that show it. It is 0 where none does."""
    total = np.zeros(len(edges) - 1)
    shown = np.zeros(len(edges) - 1)
    for curve, weight, (start, end) in zip(curves, weights, layout.windows, strict=True):
        areas = np.r_[0, np.cumsum(curve, dtype=np.float64)] * (end - start) / len(curve)
        total += weight * np.diff(np.interp(edges, np.linspace(start, end, len(areas)), areas))
        shown += np.diff(np.clip(edges, start, end))
    return total / np.maximum(shown, 1e-9)


def require_seconds(value: Any, name: str) -> float:
    if not isinstance(value, int | float | np.number) or not 0 < value < 1e9:
        raise CaemError(f"The {name} must be a number of seconds above 0 and below 1e9, not {quoted(value)}.")
    return float(value)


def require_duration(features: Any, duration: float | None) -> float:
    if isinstance(features, str | os.PathLike):
        raise CaemError(f"{features} is a name, and no feature rows. For a video file, give encode_file(NAME).")
    return require_seconds(duration, "duration")


def require_queries(queries: Sequence[Any], top_k: int) -> None:
    require_list(queries)
    if top_k < 1:
        raise CaemError("Give a top_k of 1 or more.")

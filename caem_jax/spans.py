"""Arithmetic on (start, end) pairs. It never imports JAX, so scoring starts quickly."""

from typing import Any, TypeVar

import numpy as np
from jaxtyping import Float, Real

AnyArray = TypeVar("AnyArray", bound=Any)


def span_iou(a: AnyArray, b: AnyArray) -> AnyArray:
    """The overlap of spans over their union, which is 0 where they are disjoint or reversed.

    Args:
        a: [..., 2], starts and ends, in NumPy or JAX.
        b: [..., 2], which broadcasts with `a`.

    Returns:
        [...], from 0 to 1.

    Example:
        caem_jax.span_iou(np.array([0, 2]), np.array([1, 4]))  # 0.25
    """
    xp = (b if isinstance(a, np.ndarray) else a).__array_namespace__()  # JAX's, if either is JAX's
    overlap = xp.minimum(a[..., 1], b[..., 1]) - xp.maximum(a[..., 0], b[..., 0])
    hull = xp.maximum(a[..., 1], b[..., 1]) - xp.minimum(a[..., 0], b[..., 0])
    return xp.maximum(overlap, 0) / xp.maximum(hull, 1e-12)


def covered_shares(spans: Float[Any, "*shape 2"], parts: int) -> Float[Any, "*shape parts"]:
    """How much of each of a video's equal parts lies in each span, from 0 to 1."""
    xp = spans.__array_namespace__()
    edges = xp.broadcast_to(xp.arange(parts + 1), (*spans.shape[:-1], parts + 1))
    return xp.diff(xp.clip(edges, parts * spans[..., :1], parts * spans[..., 1:]), axis=-1)


def suppress(
    spans: Float[Any, "batch cells 2"], scores: Float[Any, "batch cells"], threshold: float, top_k: int
) -> Float[Any, "batch ranks 3"]:
    """Greedy NMS for a batch of NumPy or JAX spans: (start, end, score), best first, and NaN where spans run out."""
    xp = spans.__array_namespace__()
    moments = xp.concatenate([spans, scores[..., None]], axis=2, dtype=float)
    remaining = xp.where((spans[..., 1] > spans[..., 0]) & xp.isfinite(scores), scores, -xp.inf)
    kept = []
    for _ in range(min(top_k, spans.shape[1])):
        best = remaining.argmax(axis=1, keepdims=True)
        moment = xp.take_along_axis(moments, best[..., None], axis=1)
        kept.append(xp.where(xp.isfinite(remaining.max(axis=1))[:, None, None], moment, xp.nan))
        overlap = span_iou(spans, xp.take_along_axis(spans, best[..., None], axis=1))
        remaining = xp.where((overlap > threshold) | (xp.arange(spans.shape[1])[None] == best), -xp.inf, remaining)
    return xp.concatenate(kept, axis=1) if kept else moments[:, :0]


def in_seconds(
    top: Float[np.ndarray, "batch ranks 3"], durations: Real[np.ndarray, " batch"]
) -> Float[np.ndarray, "batch ranks 3"]:
    """Converts what `suppress` kept of spans that are fractions of the video."""
    ranked = top.astype(np.float64)
    # An untrained model can reverse every span. The whole video is then the honest answer.
    ranked[np.isnan(ranked[:, 0, 0]), 0] = (0, 1, 0)
    ranked[..., :2] *= durations[:, None, None]
    return ranked


def rank_moments(
    fractions: Float[np.ndarray, "batch cells 2"],
    scores: Float[np.ndarray, "batch cells"],
    durations: Real[np.ndarray, " batch"],
    nms: float,
    top_k: int,
) -> Float[np.ndarray, "batch ranks 3"]:
    """Clips proposals to the video, applies NMS and converts to seconds."""
    clipped = np.clip(np.asarray(fractions, np.float64), 0, 1)
    return in_seconds(suppress(clipped, np.asarray(scores), nms, top_k), durations)

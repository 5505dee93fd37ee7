"""Arithmetic on (start, end) pairs. It never imports JAX, so scoring starts quickly."""

from typing import Any, TypeVar

import numpy as np
from jaxtyping import Float

AnyArray = TypeVar("AnyArray", bound=Any)


def span_iou(a: AnyArray, b: AnyArray) -> AnyArray:
    """Overlap over union of [*n 2] NumPy or JAX spans; 0 where they are disjoint or reversed."""
    xp = (b if isinstance(a, np.ndarray) else a).__array_namespace__()  # JAX's, if either is JAX's
    overlap = xp.minimum(a[..., 1], b[..., 1]) - xp.maximum(a[..., 0], b[..., 0])
    hull = xp.maximum(a[..., 1], b[..., 1]) - xp.minimum(a[..., 0], b[..., 0])
    return xp.maximum(overlap, 0) / xp.maximum(hull, 1e-12)


def suppress(
    spans: Float[np.ndarray, "b c 2"], scores: Float[np.ndarray, "b c"], threshold: float, top_k: int
) -> Float[np.ndarray, "b k 3"]:
    """Greedy NMS for a whole batch: (start, end, score), best first, and NaN where spans run out."""
    rows = np.arange(len(spans))
    remaining = np.where((spans[..., 1] > spans[..., 0]) & np.isfinite(scores), scores, -np.inf)
    kept = np.full((len(spans), min(top_k, spans.shape[1]), 3), np.nan)
    for rank in range(kept.shape[1]):
        best = remaining.argmax(axis=1)
        found = np.isfinite(remaining[rows, best])
        kept[found, rank] = np.column_stack([spans[rows, best], scores[rows, best]])[found]
        remaining[span_iou(spans, spans[rows, best, None]) > threshold] = -np.inf
        remaining[rows, best] = -np.inf
    return kept


def rank_moments(
    fractions: Float[np.ndarray, "b c 2"],
    scores: Float[np.ndarray, "b c"],
    durations: Float[np.ndarray, " b"],
    nms: float,
    top_k: int,
) -> Float[np.ndarray, "b k 3"]:
    """Clips proposals to the video, applies NMS and converts to seconds."""
    ranked = suppress(np.clip(fractions.astype(np.float64), 0, 1), scores, nms, top_k)
    # An untrained model can reverse every span. The whole video is then the honest answer.
    ranked[np.isnan(ranked[:, 0, 0]), 0] = (0, 1, 0)
    ranked[..., :2] *= durations[:, None, None]
    return ranked

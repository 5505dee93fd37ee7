"""The ranking of candidates by their fused scores, with non-maximum suppression (NMS)."""

from typing import Any

from jaxtyping import Float

from caem_jax.errors import CaemError, require_shapes
from caem_jax.paper.caf import CAEM
from caem_jax.paper.heads import Proposals
from caem_jax.spans import span_iou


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


def top_moments(output: Any, k: int = 5) -> Proposals:
    """The best moments inside the video, best first: `spans` [batch, k, 2] and `scores` [batch, k].

    Args:
        output: What the model gave, or one branch's, such as `output.counterfactual`.
        k: How many to give. Places that NMS leaves empty hold NaN.

    Example:
        spans, scores = caem_jax.top_moments(model.apply(variables, clips, words, word_counts), k=5)
    """
    require_shapes(**{"output.spans": (output.spans, "batch cells 2"), "output.scores": (output.scores, "batch cells")})
    if not 1 <= k <= output.scores.shape[1]:
        raise CaemError(f"k must be from 1 to the {output.scores.shape[1]} candidates, not {k}.")
    top = suppress(output.spans.clip(0, 1), output.scores, getattr(output, "nms", CAEM.nms), k)
    return Proposals(top[..., :2], top[..., 2])

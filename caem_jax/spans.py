"""Arithmetic on (start, end) pairs. It never imports JAX, so scoring starts quickly."""

from typing import Any, TypeVar

import numpy as np
from jaxtyping import Float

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

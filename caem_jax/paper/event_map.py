"""Section 3.3, equation 2: the 2D map, whose cell (i, j) is the candidate event from instant i to instant j."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from caem_jax.paper.layers import Dense, platform

Parts = Float[Array, "3 tokens batch hidden"]
Cells = Float[Array, "cells batch hidden"]


def instant_pairs(clips: int) -> Int[np.ndarray, "cells 2"]:
    """The candidates, which are pairs of instants i < j: all up to half the video, then even ones (428 at 32 clips)."""
    start, end = np.indices((clips + 1, clips + 1))
    return np.argwhere((start < end) & ((end - start <= clips // 2) | ((start % 2 == 0) & (end % 2 == 0))))


def project_parts(tokens: Float[Array, "batch tokens hidden"]) -> Float[Array, "batch tokens 3 hidden"]:
    """W₁, W₂ and W₃, applied to every token. For use inside a compact method."""
    return Dense(3 * tokens.shape[2], name="map")(tokens).reshape(*tokens.shape[:2], 3, -1)


def _places(cells: Int[np.ndarray, "cells 2"]) -> Int[np.ndarray, "3 cells"]:
    return np.stack([cells[:, 0], cells[:, 1], cells.sum(axis=1) // 2])


def incidence_matrix(cells: Int[np.ndarray, "cells 2"], tokens: int) -> Float[np.ndarray, "3 tokens cells"]:
    """1 where a token is a cell's start, end or middle."""
    return (np.arange(tokens)[None, :, None] == _places(cells)[:, None]).astype(np.float32)


def mix_parts(parts: Parts, shares: Float[np.ndarray, "3 tokens cells"]) -> Cells:
    """For each cell, the sum of all parts weighted by its shares."""
    return jnp.tensordot(shares.transpose(2, 0, 1).astype(parts.dtype), parts, axes=2)


def fill_map(parts: Parts, cells: Int[np.ndarray, "cells 2"]) -> Cells:
    """Equation 2 for all cells at once: W₁ e_i + W₂ e_j + W₃ e_⌊(i+j)/2⌋.

    Cells lead, so that neither this nor its gradient transposes the model's largest arrays.
    """
    places = _places(cells)
    incidence = incidence_matrix(cells, parts.shape[1])

    def gather(parts: Array) -> Array:
        start, end, middle = (jnp.take(parts[n], at, axis=0, mode="clip") for n, at in enumerate(places))
        return start + end + middle

    # The gradient of a gather is a slow scatter, so it is a product with the cells' incidence matrix. In training only
    # a GPU fuses the gathers themselves into what follows, so elsewhere they are such a product too.
    in_training = gather if platform() == "gpu" else functools.partial(mix_parts, shares=incidence)
    fill = jax.custom_vjp(gather)
    fill.defvjp(
        lambda parts: (in_training(parts), None),
        lambda _, gradient: (jnp.tensordot(incidence.astype(gradient.dtype), gradient, axes=1),),
    )
    with jax.named_scope("map"):
        return fill(parts)


def best_cell(iou: Float[Any, "batch cells"]) -> Bool[Array, "batch cells"]:
    """Marks each row's target cell. A mask, since a gather's gradient is a slow scatter."""
    return jnp.arange(iou.shape[1])[None] == iou.argmax(axis=1, keepdims=True)

"""A model's inner values: its maps, its embeddings and its attention."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array
from jaxtyping import Float, Int

from caem_jax.batch import AnyVideo, Text
from caem_jax.models.counterfactual import BRANCH_NAMES, Counterfactual, answer_of
from caem_jax.paper.caf import fuse, mixed
from caem_jax.paper.heads import Proposals
from caem_jax.paper.layers import unit_length


def analyse_batch(
    model: Counterfactual, weight: float, offsets: str, variables: Any, video: AnyVideo, text: Text
) -> dict[str, Array]:
    """Arrays with a leading batch axis. Times are fractions. Proposals on a grid come as maps, and others as lists."""
    backbone = model.backbone
    outputs = model.apply(variables, video, text)
    branches, _, saliency = answer_of(backbone, outputs)
    fused = fuse(branches, weight, offsets)
    names = BRANCH_NAMES[: model.branches]
    proposals = {name: Proposals(branches.spans[n], branches.scores[n]) for n, name in enumerate(names)}
    proposals["fused"] = fused
    arrays = {f"{name}_scores": own.scores for name, own in proposals.items()}
    if backbone.cells is None:
        anchors = fused.spans
        arrays |= {f"{name}_spans": own.spans for name, own in proposals.items()}
    else:
        anchors = jnp.asarray(jax.vmap(backbone.anchors)(outputs))[0]
        arrays |= {f"{name}_offsets": own.spans - anchors for name, own in proposals.items()} | {"anchors": anchors}
        arrays = {name: _as_map(values, backbone.cells) for name, values in arrays.items()}
    if saliency is not None:
        arrays["saliency"] = mixed(saliency, weight)

    best = jnp.argmax(jnp.where(fused.spans[..., 1] > fused.spans[..., 0], fused.scores, -1), axis=1)
    chosen = anchors[jnp.arange(len(best)), best]
    focused = model.apply(variables, video, text, jnp.broadcast_to(chosen, (model.branches, *chosen.shape)))
    for branch, name in enumerate(names):
        arrays[f"{name}_event"] = unit_length(focused.event[branch])  # type: ignore[union-attr]
        arrays[f"{name}_query"] = unit_length(outputs.query[branch])  # type: ignore[union-attr]
    return arrays


def _as_map(values: Float[Any, "batch cells *more"], cells: Int[np.ndarray, "cells 2"]) -> Array:
    """NaN off the candidates."""
    side = cells.max() + 1
    return jnp.full((len(values), side, side, *values.shape[2:]), jnp.nan).at[:, cells[:, 0], cells[:, 1]].set(values)


def attention_weights(model: Counterfactual, variables: Any, video: AnyVideo, text: Text) -> dict[str, Array]:
    """For a batch of one: [branch, (layer,) head, query, key] by module path, with /N for a repeated call."""
    _, state = model.apply(variables, video, text, mutable="intermediates")
    found = {}
    for path, calls in traverse_util.flatten_dict(state.get("intermediates", {}), sep="/").items():
        for call, weights in enumerate(calls):
            name = path.removesuffix("/attention/weights") + (f"/{call}" if len(calls) > 1 else "")
            # The head sees the branches as its batch.
            found[name] = weights if path.startswith("head") else weights.squeeze(-4)
    return found

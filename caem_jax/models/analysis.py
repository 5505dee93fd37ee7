"""A model's inner values for analysis: maps, embeddings and attention weights."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array

from caem_jax import losses
from caem_jax.batch import AnyVideo, Text
from caem_jax.models.counterfactual import Counterfactual, fuse

BRANCH_NAMES = ("factual", "counterfactual")


def analyse_batch(
    model: Counterfactual, weight: float, offsets: str, variables: Any, video: AnyVideo, text: Text
) -> dict[str, Array]:
    """Arrays with a leading batch axis. Maps are NaN off the candidates, and times are fractions."""
    backbone, outputs = model.backbone, model.apply(variables, video, text)
    branches = jax.vmap(backbone.propose)(outputs)
    fused, anchors = fuse(branches, weight, offsets), jnp.asarray(jax.vmap(backbone.anchors)(outputs))[0]
    rows, columns = backbone.cells.T

    def as_map(values: Any) -> Array:
        side = backbone.cells.max() + 1
        return jnp.full((len(values), side, side, *values.shape[2:]), jnp.nan).at[:, rows, columns].set(values)

    best = jnp.argmax(jnp.where(fused.spans[..., 1] > fused.spans[..., 0], fused.scores, -1), axis=1)
    chosen = anchors[jnp.arange(len(best)), best]
    focused = model.apply(variables, video, text, jnp.broadcast_to(chosen, (model.branches, *chosen.shape)))
    arrays = {
        "anchors": as_map(anchors),
        "fused_scores": as_map(fused.scores),
        "fused_offsets": as_map(fused.spans - anchors),
    }
    for branch, name in enumerate(BRANCH_NAMES[: model.branches]):
        arrays[f"{name}_scores"] = as_map(branches.scores[branch])
        arrays[f"{name}_offsets"] = as_map(branches.spans[branch] - anchors)
        arrays[f"{name}_event"] = losses.unit_length(focused.event[branch])  # type: ignore[union-attr]
        arrays[f"{name}_query"] = losses.unit_length(outputs.query[branch])  # type: ignore[union-attr]
    return arrays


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

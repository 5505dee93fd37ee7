"""A model's inner values: its maps, its embeddings and its attention."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array
from jaxtyping import Float, Int

from caem_jax.backbones.backbone import Backbone
from caem_jax.backbones.counterfactual import BRANCH_NAMES, Counterfactual, predictions_of
from caem_jax.batch import AnyVideo, Text
from caem_jax.paper.caf import fuse, mixed
from caem_jax.paper.heads import Proposals
from caem_jax.paper.layers import unit_length


def analyse_batch(
    model: Counterfactual,
    weight: float,
    offsets: str,
    variables: Any,
    video: AnyVideo,
    text: Text,
    truth: Float[Any, "batch 2"] | None = None,
) -> dict[str, Array]:
    """Arrays with a leading batch axis. Times are fractions. Proposals on a grid come as maps, and others as lists."""
    backbone = model.backbone
    outputs = model.apply(variables, video, text, None if truth is None else jnp.stack([truth] * model.branches))
    branches, _, saliency = predictions_of(backbone, outputs)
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
        if truth is not None:
            arrays[f"{name}_true_event"] = unit_length(outputs.event[branch])  # type: ignore[union-attr]
    return arrays


def _as_map(values: Float[Any, "batch cells *more"], cells: Int[np.ndarray, "cells 2"]) -> Array:
    """NaN off the candidates."""
    side = cells.max() + 1
    return jnp.full((len(values), side, side, *values.shape[2:]), jnp.nan).at[:, cells[:, 0], cells[:, 1]].set(values)


def attention_weights(model: Counterfactual, variables: Any, video: AnyVideo, text: Text) -> dict[str, Array]:
    """[batch, branch, (layer,) head, from, to] by module path, with /N for a repeated call."""
    _, state = model.apply(variables, video, text, mutable="intermediates")
    found = {}
    for path, calls in traverse_util.flatten_dict(state.get("intermediates", {}), sep="/").items():
        for call, weights in enumerate(calls):
            name = path.removesuffix("/attention/weights") + (f"/{call}" if len(calls) > 1 else "")
            if path.startswith("head"):  # It sees an example's branches side by side in its batch.
                found[name] = weights.reshape(-1, model.branches, *weights.shape[1:])
            else:
                found[name] = jnp.moveaxis(weights, -4, 0)
    return found


def labelled_attention(
    backbone: Backbone, attention: dict[str, np.ndarray], clips: int, words: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """One query's weights without padding, and their tokens' labels. In `words`, an empty one pads."""
    clip_labels = [f"clip {n}" if n < clips else "" for n in range(backbone.sampling.tokens)]
    modules = backbone.attention_labels(clip_labels, list(words))
    found = {}
    for name, weights in attention.items():
        labels = next(([*axes] for pattern, axes in modules.items() if fnmatchcase(name, pattern)), [])
        if tuple(map(len, labels)) != weights.shape[-2:]:  # A module of the user's own.
            labels = [[f"place {n}" for n in range(size)] for size in weights.shape[-2:]]
        rows, columns = (np.flatnonzero([bool(label) for label in axis]) for axis in labels)
        sources, targets = ([label for label in axis if label] for axis in labels)
        found[name] = {"weights": weights[..., rows[:, None], columns], "from": sources, "to": targets}
    return found

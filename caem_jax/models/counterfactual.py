"""CAF for any backbone: unshared encoders, a shared head, the fusion, and their inner values for analysis."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array
from jaxtyping import Float

from caem_jax.batch import AnyVideo, Batch, Labels, Text
from caem_jax.devices import products_at
from caem_jax.models import losses
from caem_jax.models.backbone import Backbone, Proposals
from caem_jax.models.losses import Forward, Loss

BRANCH_NAMES = ("factual", "counterfactual")


def _cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)


class Counterfactual(nn.Module):
    """One or two branches of a backbone. With two, the first is factual and the second counterfactual."""

    backbone: Backbone
    branches: int = 2
    dtype: str = "float32"

    @nn.compact
    def __call__(self, video: AnyVideo, text: Text, moment: Float[Array, "branch batch 2"] | None = None) -> Any:
        """The head's float32 outputs, with a leading axis of branches.

        `video` has one view a branch, or no view axis, and then every branch sees the same.
        The outputs' `event` embeds `moment`, by default the whole video.
        """
        video, text = _cast((video, text), self.dtype)
        with products_at(self.backbone.precision):
            encoding = self._encode(video, text)
        if moment is None:
            moment = jnp.broadcast_to(jnp.array([0.0, 1.0]), (self.branches, text.length.shape[0], 2))
        # The head sees one batch, with an example's branches side by side so that shards stay whole.
        joined = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), (encoding, moment))
        with products_at(self.backbone.precision):
            outputs = _cast(self.backbone.head("head")(*joined), jnp.float32)
        return jax.tree.map(lambda x: x.reshape(-1, self.branches, *x.shape[1:]).swapaxes(0, 1), outputs)

    @nn.nowrap
    def _encode(self, video: AnyVideo, text: Text) -> Any:
        encoder = self.backbone.encoder("encoders")
        has_views = video.tokens.ndim == 4
        unshared: dict[str, Any] = {
            "variable_axes": {"params": 0, "intermediates": 0},
            "split_rngs": {"params": True, "dropout": True},
        }
        # On a CPU, mapped branches answer a third slower. Random bits follow the mapping, so training keeps it.
        answers_on_cpu = self.backbone.on_cpu and not self.has_rng("params") and not self.has_rng("dropout")
        if self.backbone.vectorises_well and not answers_on_cpu:
            both = nn.vmap(
                lambda module, view, words: module(view, words),
                in_axes=(0 if has_views else None, 0),
                axis_size=self.branches,
                **unshared,
            )
            # Given one text, the branches' kernels join in one product, for whose gradient XLA may find no GPU tiles.
            texts = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.branches, *x.shape)), text)
            return both(encoder, video, texts)
        in_turn = nn.scan(
            lambda module, _, view: (None, module(view, text)),
            in_axes=0 if has_views else nn.broadcast,
            length=self.branches,
            unroll=0,  # No loop, even for one branch: in one, a convolution's gradient is 25 times slower on a CPU.
            **unshared,
        )
        return in_turn(encoder, None, video)[1]

    def loss_terms(self, batch: Batch, further: Sequence[Loss]) -> dict[str, Float[Array, "..."]]:
        """Unweighted terms: the backbone's, with one value a branch, and the `further` ones."""
        outputs = self(batch.video, batch.text, batch.labels.moment)
        labels = batch.labels

        def of_branch(outputs: Any, labels: Labels) -> dict[str, Array]:
            terms = self.backbone.losses(outputs, labels)
            return {name: jnp.mean(term * labels.weight) if term.ndim else term for name, term in terms.items()}

        by_view = Labels(0, 0, None, None, None)
        terms = jax.vmap(of_branch, in_axes=(0, by_view))(outputs, labels)
        forward = Forward(outputs, jax.vmap(self.backbone.propose)(outputs), labels)
        for loss in further:
            if self.branches >= loss.least_branches:
                term = loss(forward)
                terms[loss.name] = jnp.mean(term * labels.weight, axis=1) if term.ndim else term
        return terms

    def propose(self, video: AnyVideo, text: Text) -> Proposals:
        """Each branch's proposals for the real video."""
        return jax.vmap(self.backbone.propose)(self(video, text))

    def answer(self, video: AnyVideo, text: Text) -> tuple[Proposals, Float[Array, " batch"]]:
        """As `propose`, and the branches' mean presence."""
        outputs = self(video, text)
        return jax.vmap(self.backbone.propose)(outputs), jax.vmap(self.backbone.presence)(outputs).mean(axis=0)


def fuse(branches: Proposals, weight: float | Float[Array, ""], offsets: str = "average") -> Proposals:
    """(s + λ·s*) / (1 + λ), on NumPy or JAX arrays. Spans are averaged likewise, or stay the factual ones."""
    spans, scores = branches
    if len(scores) == 1:
        return Proposals(spans[0], scores[0])
    share = weight / (1 + weight)
    return Proposals(
        spans[0] if offsets == "factual" else spans[0] + share * (spans[1] - spans[0]),
        scores[0] + share * (scores[1] - scores[0]),
    )


def analyse_batch(
    model: Counterfactual, weight: float, offsets: str, variables: Any, video: AnyVideo, text: Text
) -> dict[str, Array]:
    """Arrays with a leading batch axis. Maps are NaN off the candidates, and times are fractions."""
    backbone = model.backbone
    outputs = model.apply(variables, video, text)
    branches = jax.vmap(backbone.propose)(outputs)
    fused = fuse(branches, weight, offsets)
    anchors = jnp.asarray(jax.vmap(backbone.anchors)(outputs))[0]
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
